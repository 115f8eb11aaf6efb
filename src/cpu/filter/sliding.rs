//! Any window: a tile is sorted once, and the window, as a set of bits in that order, snakes through it. A step
//! flips the bits of the values that leave and enter, and finds the answer from where the last one was.

use super::results::{self, Ranked};
use super::tile::{Tile, Tiling, even_share};
use crate::cpu::select::key::{Key, Order};
use crate::cpu::{Cpu, scratch};
use crate::error::Result;
use crate::problem::{Filter, MAX_DIMS};
use fearless_simd::{Level, dispatch};

/// The words in a page of the set. In a large tile, a search skips whole pages.
const PAGE: usize = 64;

/// Tiles with about three times as many values as a window's box. Larger ones would sort fewer values twice, but
/// spread a window's bits more thinly.
pub fn tiling(cpu: Cpu, filter: &Filter) -> Tiling<'_> {
    let mut outputs = vec![1; filter.axes.len() + filter.batch.len()];
    let span = |outputs: &[usize], i: usize| outputs[i] + filter.axes[i].reach.size as usize - 1;
    let values = |outputs: &[usize]| (0..filter.axes.len()).map(|i| span(outputs, i)).product::<usize>();
    let window = values(&outputs);
    let enough = (window * if window < 1 << 14 { 6 } else { 2 }).max(cpu.tuning.sliding_tile);
    while values(&outputs) < enough {
        // Growth gains the most where the windows' overlap is the largest share.
        let open = (0..filter.axes.len()).filter(|&i| (outputs[i] as u64) < filter.axes[i].extent);
        let Some(i) = open.max_by_key(|&i| 1024 * span(&outputs, i) / outputs[i]) else { break };
        outputs[i] += outputs[i].div_ceil(4);
    }
    // Small images go together, to share what starting a tile costs.
    let mut images = cpu.tuning.sliding_tile / values(&outputs);
    for (outputs, axis) in outputs[filter.axes.len()..].iter_mut().zip(&filter.batch) {
        *outputs = images.clamp(1, axis.extent as usize);
        images /= *outputs;
    }
    for (outputs, axis) in outputs.iter_mut().zip(filter.axes.iter().chain(&filter.batch)) {
        *outputs = even_share(axis.extent, *outputs, 1);
    }
    Tiling::new(filter, outputs, 0)
}

#[derive(Default)]
pub struct Scratch<K> {
    /// The leading bits of a key above its place, in two buffers between which the sort moves them.
    pub entries: Vec<u64>,
    /// Of the key at each place.
    ranks: Vec<u32>,
    sorted: Vec<K>,
    words: Vec<u64>,
    pages: Vec<u32>,
}

/// Orders the places by their keys, in the low halves of the result. Those of equal keys rise.
pub fn sort<'a, K: Key>(keys: &[K], entries: &'a mut [u64]) -> &'a [u64] {
    let (mut from, mut to) = entries.split_at_mut(keys.len());
    let digits = size_of::<K>().min(4);
    // Of 64 bits, the first 32 in which the keys differ.
    let (mut least, mut dropped) = (K::MIN.into(), 0);
    if size_of::<K>() == 8 {
        least = keys.iter().fold(i64::MAX, |least, &key| least.min(key.into()));
        let spread = keys.iter().fold(0, |bits, &key| bits | key.into().wrapping_sub(least));
        dropped = 32u32.saturating_sub(spread.leading_zeros());
    }
    let mut starts = [[0u32; 256]; 4];
    for (place, (entry, &key)) in from.iter_mut().zip(keys).enumerate() {
        let leading = key.into().wrapping_sub(least) as u64 >> dropped;
        *entry = leading << 32 | place as u64;
        (0..digits).for_each(|digit| starts[digit][(leading >> (8 * digit)) as u8 as usize] += 1);
    }
    for (digit, starts) in starts[..digits].iter_mut().enumerate() {
        starts.iter_mut().fold(0, |sum, start| sum + std::mem::replace(start, sum));
        for &entry in &*from {
            let start = &mut starts[(entry >> (32 + 8 * digit)) as u8 as usize];
            to[*start as usize] = entry;
            *start += 1;
        }
        std::mem::swap(&mut from, &mut to);
    }
    if dropped > 0 {
        for alike in from.chunk_by_mut(|a, b| a >> 32 == b >> 32).filter(|alike| alike.len() > 1) {
            alike.sort_unstable_by_key(|&entry| (keys[entry as u32 as usize].into(), entry));
        }
    }
    from
}

/// The place of the n-th set bit in each byte.
static NTH_IN_BYTE: [[u8; 8]; 256] = {
    let (mut table, mut i) = ([[0; 8]; 256], 0usize);
    while i < 256 * 8 {
        let (byte, bit) = (i / 8, i % 8);
        if byte >> bit & 1 == 1 {
            table[byte][(byte & ((1 << bit) - 1)).count_ones() as usize] = bit as u8;
        }
        i += 1;
    }
    table
};

/// The place of a word's n-th set bit, without a branch.
#[inline(always)]
fn nth_bit(word: u64, n: u64) -> usize {
    const ONES: u64 = u64::MAX / 255;
    let pairs = word - (word >> 1 & (0x55 * ONES));
    let nibbles = (pairs & (0x33 * ONES)) + (pairs >> 2 & (0x33 * ONES));
    let running = ((nibbles + (nibbles >> 4)) & (0x0f * ONES)).wrapping_mul(ONES);
    let shift = ((((n * ONES) | (0x80 * ONES)) - running) & (0x80 * ONES)).count_ones() * 8 % 64;
    let before = (running << 8 >> shift) & 0xff;
    shift as usize + usize::from(NTH_IN_BYTE[(word >> shift) as u8 as usize][(n - before) as usize % 8])
}

/// A window's ranks. Only with `FULL` does it count its NaNs and the bits of each page.
struct Members<'a, K, const FULL: bool> {
    sorted: &'a [K],
    words: &'a mut [u64],
    pages: &'a mut [u32],
    /// The word of the last answer, and the members before it.
    cursor: usize,
    below: i64,
    /// The first rank that is skipped, and the members from there on.
    first_skipped: u32,
    skipped: i64,
}

impl<K: Key, const FULL: bool> Members<'_, K, FULL> {
    /// Adds (1) or removes (-1) the ranks at some places.
    ///
    /// # Safety
    /// The taps are below the number of ranks, which the words and pages cover.
    #[inline(always)]
    unsafe fn change(&mut self, ranks: &[u32], taps: &[u32], by: i64) {
        let (mut below, mut skipped) = (0, 0);
        for &tap in taps {
            // SAFETY: passed on from the caller.
            unsafe {
                let rank = *ranks.get_unchecked(tap as usize);
                let word = rank as usize / 64;
                *self.words.get_unchecked_mut(word) ^= 1 << (rank % 64);
                below += i64::from(word < self.cursor);
                if FULL {
                    let page = self.pages.get_unchecked_mut(word / PAGE);
                    *page = page.wrapping_add(by as u32);
                    skipped += i64::from(rank >= self.first_skipped);
                }
            }
        }
        self.below += by * below;
        self.skipped += by * skipped;
    }
}

impl<K: Key, const FULL: bool> Ranked<K> for Members<'_, K, FULL> {
    #[inline(always)]
    fn skipped(&self) -> u64 {
        if FULL { self.skipped as u64 } else { 0 }
    }

    #[inline(always)]
    fn nth(&mut self, n: u64) -> K {
        let n = n as i64;
        while self.below > n {
            if FULL
                && self.cursor.is_multiple_of(PAGE)
                && self.below - i64::from(self.pages[self.cursor / PAGE - 1]) > n
            {
                self.cursor -= PAGE;
                self.below -= i64::from(self.pages[self.cursor / PAGE]);
            } else {
                self.cursor -= 1;
                self.below -= i64::from(self.words[self.cursor].count_ones());
            }
        }
        while self.below + i64::from(self.words[self.cursor].count_ones()) <= n {
            if FULL
                && self.cursor.is_multiple_of(PAGE)
                && self.below + i64::from(self.pages[self.cursor / PAGE]) <= n
            {
                self.below += i64::from(self.pages[self.cursor / PAGE]);
                self.cursor += PAGE;
            } else {
                self.below += i64::from(self.words[self.cursor].count_ones());
                self.cursor += 1;
            }
        }
        self.sorted[64 * self.cursor + nth_bit(self.words[self.cursor], (n - self.below) as u64)]
    }
}

/// The window's elements that a step along an axis changes.
struct Edges {
    axis: usize,
    /// Those without a neighbour before them, and those without one after them.
    sides: [Vec<u32>; 2],
}

pub struct Slide {
    /// From a window's corner, the places of its elements in row-major order.
    taps: Vec<u32>,
    /// For the axes that a tile extends along, the cheapest first.
    edges: Vec<Edges>,
}

impl Slide {
    pub fn new(tiling: &Tiling) -> Result<Self> {
        let pitches: Vec<_> = tiling.filtered.iter().map(|&axis| tiling.pitches[axis]).collect();
        let (mut taps, mut is_tap) = (Vec::new(), Vec::<bool>::new());
        scratch::reserve(&mut taps, tiling.filter.count as usize)?;
        taps.extend(tiling.filter.taps(&pitches).map(|tap| tap as u32));
        let is_tap = scratch::take(&mut is_tap, tiling.values())?;
        taps.iter().for_each(|&tap| is_tap[tap as usize] = true);
        let mut edges = Vec::new();
        for axis in (0..tiling.axes.len()).filter(|&axis| axis == 0 || tiling.outputs[axis] > 1) {
            let mut sides = [Vec::new(), Vec::new()];
            for (side, step) in sides.iter_mut().zip([-tiling.pitches[axis], tiling.pitches[axis]]) {
                let is_outermost = |&&tap: &&u32| is_tap.get((i64::from(tap) + step) as usize) != Some(&true);
                taps.iter().filter(is_outermost).try_for_each(|&tap| scratch::push(side, tap))?;
            }
            edges.push(Edges { axis, sides });
        }
        edges.sort_by_key(|edges| edges.sides[0].len());
        Ok(Self { taps, edges })
    }

    pub fn taps(&self) -> &[u32] {
        &self.taps
    }

    /// # Safety
    /// The tile has the tiling that this was made for, `keys` are its box, and its outputs are this thread's to write.
    pub unsafe fn run<K: Key>(
        &self,
        level: Level,
        order: Order<K>,
        tile: &Tile,
        keys: &[K],
        scratch: &mut Scratch<K>,
    ) -> Result<()> {
        let (filter, count) = (tile.tiling.filter, keys.len());
        let (ranks, sorted) =
            (scratch::take(&mut scratch.ranks, count)?, scratch::take(&mut scratch.sorted, count)?);
        let entries = sort(keys, scratch::take(&mut scratch.entries, 2 * count)?);
        for (rank, (&entry, key)) in entries.iter().zip(&mut *sorted).enumerate() {
            ranks[entry as u32 as usize] = rank as u32;
            // An entry has the whole of a narrower key, which spares a long tile a miss in the cache.
            let whole = K::wrap((entry >> 32) as i64) ^ K::MIN;
            *key = if size_of::<K>() < 8 { whole } else { keys[entry as u32 as usize] };
        }
        let words = scratch::take(&mut scratch.words, count.div_ceil(64))?;
        let pages = scratch::take(&mut scratch.pages, count.div_ceil(64 * PAGE))?;
        words.fill(0);
        pages.fill(0);
        let first_skipped =
            if filter.skips_nan { sorted.partition_point(|&key| key != K::MAX) } else { count } as u32;
        // SAFETY: passed on from the caller.
        unsafe {
            if first_skipped as usize == count && pages.len() <= 4 {
                let members = Members::<K, false> {
                    sorted,
                    words,
                    pages,
                    cursor: 0,
                    below: 0,
                    first_skipped,
                    skipped: 0,
                };
                dispatch!(level, _ => self.snake(members, ranks, order, tile));
            } else {
                let members = Members::<K, true> {
                    sorted,
                    words,
                    pages,
                    cursor: 0,
                    below: 0,
                    first_skipped,
                    skipped: 0,
                };
                dispatch!(level, _ => self.snake(members, ranks, order, tile));
            }
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Self::run`], and `members` is empty and covers the ranks.
    #[inline(always)]
    unsafe fn snake<K: Key, const FULL: bool>(
        &self,
        mut members: Members<K, FULL>,
        ranks: &[u32],
        order: Order<K>,
        tile: &Tile,
    ) {
        let tiling = tile.tiling;
        let (mut place, mut x, mut index) = (0, 0usize, tile.first_output());
        // For each of the edges' axes, the steps so far in its present direction, and whether that is backwards.
        let (mut taken, mut is_back) = ([0; MAX_DIMS], [false; MAX_DIMS]);
        let mut turning = Some(0);
        // SAFETY: every window that is visited lies in the box, and the caller vouches for the rest.
        unsafe {
            members.change(ranks, &self.taps, 1);
            results::write(order, tile, &mut members, x, index);
            while let Some(i) = turning {
                let Edges { axis, sides } = &self.edges[i];
                let (leaving, entering) =
                    (&sides[usize::from(is_back[i])][..], &sides[usize::from(!is_back[i])][..]);
                let sign = if is_back[i] { -1 } else { 1 };
                let (pitch, stride) =
                    (sign * tiling.pitches[*axis], sign * tiling.axes[*axis].output_stride as i64);
                let steps = if i == 0 { tile.outputs[*axis] - 1 } else { 1 };
                for _ in 0..steps {
                    members.change(&ranks[place..], leaving, -1);
                    (place, index) = (place.wrapping_add_signed(pitch as isize), index + stride);
                    members.change(&ranks[place..], entering, 1);
                    x = x.wrapping_add_signed(if *axis == 0 { sign as isize } else { 0 });
                    results::write(order, tile, &mut members, x, index);
                }
                taken[i] += steps;
                turning = (0..self.edges.len()).find(|&i| taken[i] + 1 < tile.outputs[self.edges[i].axis]);
                for i in 0..turning.unwrap_or(0) {
                    (taken[i], is_back[i]) = (0, !is_back[i]);
                }
            }
        }
    }
}
