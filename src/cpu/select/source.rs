//! Reading rows of any layout as dense blocks.
//!
//! Rows go in groups of neighbours. Where those lie closer together than a row's own elements do, a group is read
//! across, one tile at a time, so that each cache line is fetched once.

use super::kernels;
use super::key::Key;
use crate::cpu::strided::CACHE_LINE;
use crate::cpu::threads::pieces;
use crate::cpu::{Cpu, number, scratch, strided};
use crate::error::Result;
use crate::problem::{Dim, Dims, Rows};
use fearless_simd::Level;
use std::marker::PhantomData;
use std::ops::Range;

/// A block of one row, or a group of short rows. It stays in the L1 cache while it is looked at again.
const BLOCK_BYTES: usize = 16 << 10;
/// A group read across is this wide. Memory gives much less in narrower strips.
const STRIP_BYTES: usize = 256;
/// A tile, unless it must hold whole rows. It stays in the L2 cache.
const TILE_BYTES: usize = 128 << 10;

/// Rows that are readable for `'a`.
pub struct Source<'a, K> {
    address: usize,
    kept: Dims,
    reduced: Dims,
    pub n: usize,
    /// The kept dimension along which rows are grouped.
    along: Dim,
    /// How far apart the numbers of neighbouring rows in a group are.
    row_step: usize,
    /// The most rows in a group.
    width: usize,
    across: bool,
    elements: PhantomData<&'a [K]>,
}

#[derive(Clone, Copy)]
pub struct Group {
    first_row: usize,
    offset: isize,
    pub len: usize,
}

/// Gets a group's member, the index of a block's first element, and the block.
pub type Visit<'v, K> = &'v mut dyn FnMut(usize, usize, &[K]) -> Result<()>;

impl<'a, K: Key> Source<'a, K> {
    /// `whole` says that each row will be read as one block.
    ///
    /// # Safety
    /// There are rows, of elements as wide as `K`. They are readable for `'a`, and nothing writes them.
    pub unsafe fn new(rows: &Rows, whole: bool) -> Self {
        let (n, size) = (rows.n() as usize, size_of::<K>());
        let own = rows.reduced.innermost().stride.abs();
        let closest = (0..rows.kept.len()).rev().min_by_key(|&dim| rows.kept[dim].stride.abs());
        let closer = closest.filter(|&dim| own > 1 && rows.kept[dim].stride.abs() < own);
        let (along, row_step) = closer.map_or((rows.kept.innermost(), 1), |dim| {
            (rows.kept[dim], rows.kept[dim + 1..].iter().map(|dim| dim.extent as usize).product())
        });
        let width = match closer {
            None => (BLOCK_BYTES / (n * size)).max(1),
            Some(_) if whole && n * STRIP_BYTES > 4 * TILE_BYTES => CACHE_LINE / size,
            Some(_) => STRIP_BYTES / size,
        };
        let Rows { address, kept, reduced, .. } = *rows;
        let (width, across) = (width.min(along.extent as usize), closer.is_some());
        Self { address, kept, reduced, n, along, row_step, width, across, elements: PhantomData }
    }

    /// One dense row, and its group.
    pub fn of(row: &'a [K]) -> (Self, Group) {
        let source = Self {
            address: row.as_ptr().expose_provenance(),
            kept: Dims::default(),
            reduced: [Dim { extent: row.len() as u64, stride: 1 }].into_iter().collect(),
            n: row.len(),
            along: Dim { extent: 1, stride: 0 },
            row_step: 1,
            width: 1,
            across: false,
            elements: PhantomData,
        };
        (source, Group { first_row: 0, offset: 0, len: 1 })
    }

    /// Works on every group. Threads take different groups, or, where that would leave some idle, `work` gets
    /// them all. That needs work that is `divisible`.
    pub fn each_group<W: Default>(
        &self,
        cpu: Cpu,
        divisible: bool,
        work: impl Fn(Cpu, &mut W, Group) -> Result<()> + Sync,
    ) -> Result<()> {
        self.each_group_with(cpu, divisible, &mut W::default(), work)
    }

    /// Likewise, with the calling thread's scratch.
    pub fn each_group_with<W: Default>(
        &self,
        cpu: Cpu,
        divisible: bool,
        scratch: &mut W,
        work: impl Fn(Cpu, &mut W, Group) -> Result<()> + Sync,
    ) -> Result<()> {
        let (rows, extent) = (self.kept.count() as usize, self.along.extent as usize);
        let strips = extent.div_ceil(self.width);
        let groups = rows / extent * strips;
        let (mut outside, mut inside) = (cpu.sized(rows * self.n), cpu.sized(self.width * self.n));
        // About a fifth of a group's work stays on one thread.
        if divisible && 4 * inside.threads * groups.div_ceil(outside.threads) > 5 * groups {
            outside = cpu.alone();
        } else {
            inside = cpu.alone();
        }
        outside.each(outside.split(groups, 1), scratch, |scratch, mut groups| {
            groups.try_for_each(|group| {
                let (line, start) = (group / strips, group % strips * self.width);
                let first_row =
                    (line / self.row_step * extent + start) * self.row_step + line % self.row_step;
                let offset = self.kept.offset(first_row as u64) as isize;
                work(inside, scratch, Group { first_row, offset, len: self.width.min(extent - start) })
            })
        })
    }

    /// Whether groups are read across.
    pub fn is_across(&self) -> bool {
        self.across
    }

    /// The number of a member's row.
    #[inline]
    pub fn row(&self, group: Group, member: usize) -> usize {
        group.first_row + member * self.row_step
    }

    #[inline]
    fn start(&self, group: Group, member: usize) -> *const K {
        assert!(member < group.len);
        number::at::<K>(self.address, group.offset as i64 + member as i64 * self.along.stride)
    }

    /// Reads single elements of a member.
    #[inline]
    pub fn elements(&self, group: Group, member: usize) -> impl Fn(usize) -> K {
        let (start, n) = (self.start(group, member), self.n);
        let stride = (self.reduced.len() <= 1).then_some(self.reduced.innermost().stride);
        move |i| {
            assert!(i < n);
            let offset = stride.map_or_else(|| self.reduced.offset(i as u64), |stride| i as i64 * stride);
            // SAFETY: an element of one of the rows.
            unsafe { *start.offset(offset as isize) }
        }
    }

    /// A good length for the blocks of a long row.
    pub fn block(&self) -> usize {
        (TILE_BYTES / if self.across { self.width } else { 1 }).min(BLOCK_BYTES) / size_of::<K>()
    }

    /// Part of one member: in place if it is dense, or else copied to `buffer`.
    #[inline]
    pub fn read<'b>(
        &'b self,
        group: Group,
        member: usize,
        range: Range<usize>,
        buffer: &'b mut Vec<K>,
    ) -> Result<&'b [K]> {
        assert!(range.end <= self.n);
        let start = self.start(group, member);
        // SAFETY: elements of one of the rows.
        unsafe {
            if let Some(offset) = strided::dense_offset(&self.reduced, range.start, range.len()) {
                return Ok(std::slice::from_raw_parts(start.offset(offset), range.len()));
            }
            let dense = scratch::take(buffer, range.len())?;
            strided::gather(start, &self.reduced, range.start, dense);
            Ok(dense)
        }
    }

    /// Visits a range of every member, in blocks of `block` elements. Each member's come in order.
    pub fn scan(
        &self,
        level: Level,
        group: Group,
        (range, block): (Range<usize>, usize),
        buffer: &mut Vec<K>,
        visit: Visit<K>,
    ) -> Result<()> {
        for range in pieces(range, block) {
            if self.across && self.along.stride == 1 && group.len >= kernels::square::<K>() {
                // An odd number of cache lines, so that the rows do not share cache sets.
                let pitch =
                    ((range.len() * size_of::<K>()).div_ceil(CACHE_LINE) | 1) * CACHE_LINE / size_of::<K>();
                let tile = scratch::take(buffer, group.len * pitch)?;
                self.transpose(level, group, range.clone(), tile, pitch);
                for (member, row) in tile.chunks_exact(pitch).enumerate() {
                    visit(member, range.start, &row[..range.len()])?;
                }
            } else {
                for member in 0..group.len {
                    visit(member, range.start, self.read(group, member, range.clone(), buffer)?)?;
                }
            }
        }
        Ok(())
    }

    /// Copies a range of members that are adjacent in memory to the lines of a tile.
    fn transpose(&self, level: Level, group: Group, range: Range<usize>, tile: &mut [K], pitch: usize) {
        assert!(range.end <= self.n);
        let (side, stride) = (kernels::square::<K>(), self.reduced.innermost().stride as isize);
        for (offset, run) in strided::runs(&self.reduced, range.start, range.len()) {
            let (rows, len) = (group.len / side * side, run.len() / side * side);
            let (first, tile) = (self.start(group, 0).wrapping_offset(offset), &mut tile[run.start..]);
            // SAFETY: the run's elements in the group's members, which are 1 apart.
            unsafe {
                kernels::transpose(level, (first, stride), [rows, len], (tile, pitch));
                for member in 0..group.len {
                    for i in if member < rows { len } else { 0 }..run.len() {
                        tile[member * pitch + i] = *first.offset(member as isize + i as isize * stride);
                    }
                }
            }
        }
    }
}
