//! Selection by segment: sharing segments of any lengths between threads.
//!
//! Tasks are runs of segments of equal cost. In a task, short segments gather in tiles with others of about their
//! length, and each longer one is a call of the code for rows. A segment that would hold up its task is left out of it,
//! and afterwards gets all threads.

mod selectors;
mod tiles;

use super::key::{Key, Order};
use crate::cpu::{Cpu, number, scratch};
use crate::error::Result;
use crate::problem::{DType, Dim, Rows, Segments, Selection};
use selectors::{Ranks, Top};
use std::ops::Range;
use std::sync::{Mutex, PoisonError};
use tiles::{Tile, Tiles};

/// A row costs about as much as this many elements, before any is read or written.
const ROW_COST: usize = 4;

#[derive(Clone, Copy)]
struct Segment {
    /// The row of results of its first feature.
    first_row: usize,
    start: usize,
    len: usize,
}

/// What is selected. Each method writes results that no other thread has.
trait Selector<K: Key>: Sync {
    type Scratch: Default;

    fn order(&self) -> Order<K>;

    /// Whether a tile is the quicker way for a segment that fits one.
    fn suits_tile(&self, len: usize) -> bool;

    /// # Safety
    /// The outputs are writable, and no other thread has the row.
    unsafe fn empty(&self, row: usize);

    /// # Safety
    /// Likewise, for the tile's rows.
    unsafe fn tile(&self, cpu: Cpu, scratch: &mut Self::Scratch, tile: Tile<K>) -> Result<()>;

    /// # Safety
    /// Likewise, for the segment, whose elements are the readable `rows`.
    unsafe fn rows(&self, cpu: Cpu, scratch: &mut Self::Scratch, segment: Segment, rows: &Rows)
    -> Result<()>;
}

/// # Safety
/// As for [`crate::cpu::run`], and an element is as wide as `K`.
pub unsafe fn run<K: Key>(cpu: Cpu, problem: &Segments) -> Result<()> {
    let call = Call { problem, n: problem.rows().n() as usize, features: problem.features() as usize };
    call.check()?;
    // SAFETY: passed on from the caller.
    unsafe {
        match &problem.selection {
            Selection::TopK(topk) => call.run(cpu, &Top::<K>::new(topk)),
            Selection::Select(select) => call.run(cpu, &Ranks::<K>::new(problem, select)),
        }
    }
}

/// Only [`run`] makes one, so the problem's buffers are there.
struct Call<'a> {
    problem: &'a Segments,
    n: usize,
    features: usize,
}

impl Call<'_> {
    #[inline]
    fn offset(&self, i: usize) -> i64 {
        let Segments { offsets, offset_dtype, count, .. } = *self.problem;
        assert!(i as u64 <= count);
        // SAFETY: one of the offsets.
        unsafe {
            match offset_dtype {
                DType::I32 => number::at::<i32>(offsets, i as i64).read().into(),
                _ => number::at::<i64>(offsets, i as i64).read(),
            }
        }
    }

    fn check(&self) -> Result<()> {
        let (n, mut last) = (self.n as i64, 0);
        for i in 0..=self.problem.count as usize {
            let offset = self.offset(i);
            require!(
                (0..=n).contains(&offset),
                "offsets[{i}] is {offset}; it must be from 0 to {n}, the extent of the first axis"
            );
            require!(offset >= last, "offsets[{i}] is {offset}, after {last}; offsets must not fall");
            last = offset;
        }
        Ok(())
    }

    /// It lies in the input even if another thread has written the offsets since they were checked.
    #[inline]
    fn segment(&self, i: usize) -> Segment {
        let start = (self.offset(i) as usize).min(self.n);
        let end = (self.offset(i + 1) as usize).clamp(start, self.n);
        Segment { first_row: i * self.features, start, len: end - start }
    }

    fn rows(&self, segment: Segment) -> Rows {
        let whole = self.problem.rows();
        let stride = whole.reduced.innermost().stride;
        let skipped = segment.start as i64 * stride * whole.dtype.size() as i64;
        Rows {
            address: whole.address.wrapping_add_signed(skipped as isize),
            reduced: [Dim { extent: segment.len as u64, stride }].into_iter().collect(),
            ..*whole
        }
    }

    /// Cuts the segments into runs of about equal cost, given the cost of all before any one.
    fn tasks(&self, cpu: Cpu, cost_before: impl Fn(usize) -> usize) -> Result<Vec<Range<usize>>> {
        let count = self.problem.count as usize;
        let (share, mut start) = (cost_before(count).div_ceil(cpu.tasks()), 0);
        scratch::collect((1..cpu.tasks() + 1).map(|task| {
            let (mut low, mut high) = (if task == cpu.tasks() { count } else { start }, count);
            while low < high {
                let middle = low.midpoint(high);
                (low, high) =
                    if cost_before(middle) < task * share { (middle + 1, high) } else { (low, middle) };
            }
            std::mem::replace(&mut start, low)..low
        }))
    }

    /// # Safety
    /// As for [`run`].
    unsafe fn run<K: Key, S: Selector<K>>(&self, cpu: Cpu, selector: &S) -> Result<()> {
        let count = self.problem.count as usize;
        let each = ROW_COST + self.problem.results() as usize / (count * self.features);
        let cost_before = |i: usize| self.offset(i).saturating_sub(self.offset(0)).max(0) as usize + i * each;
        let team = cpu.sized(cost_before(count).saturating_mul(self.features));
        let (share, input) = (cost_before(count) / team.tasks(), self.problem.rows());
        let is_shared = |len: usize| len > share && team.sized(len * self.features).threads > 1;
        let is_short = |len: usize| len <= cpu.tuning.lane_row && selector.suits_tile(len);
        let (alone, shared) = (cpu.alone(), Mutex::new(Vec::new()));

        let mut scratch = (Tiles::default(), S::Scratch::default());
        team.each(self.tasks(team, cost_before)?.into_iter(), &mut scratch, |(tiles, scratch), task| {
            for segment in task.map(|i| self.segment(i)) {
                let Segment { first_row, len, .. } = segment;
                // SAFETY: passed on from the caller. Each segment is in one task, and lies in the input.
                unsafe {
                    if len == 0 {
                        (first_row..first_row + self.features).for_each(|row| selector.empty(row));
                    } else if is_shared(len) {
                        scratch::push(&mut shared.lock().unwrap_or_else(PoisonError::into_inner), segment)?;
                    } else if is_short(len) {
                        tiles.add(alone, input, (segment, 0..self.features), selector, scratch)?;
                    } else {
                        selector.rows(alone, scratch, segment, &self.rows(segment))?;
                    }
                }
            }
            // SAFETY: likewise.
            unsafe { tiles.finish(alone, input, selector, scratch) }
        })?;

        for segment in shared.into_inner().unwrap_or_else(PoisonError::into_inner) {
            if !is_short(segment.len) {
                // SAFETY: passed on from the caller, and the segment's task left it out.
                unsafe { selector.rows(cpu, &mut scratch.1, segment, &self.rows(segment)) }?;
                continue;
            }
            let strips = team.split(self.features, Tiles::<K>::LINE);
            // SAFETY: likewise, and each feature is in one strip.
            team.each(strips, &mut scratch, |(tiles, scratch), features| unsafe {
                tiles.add(alone, input, (segment, features), selector, scratch)?;
                tiles.finish(alone, input, selector, scratch)
            })?;
        }
        Ok(())
    }
}
