//! Short segments, with one feature of one segment in each lane of a tile.

use super::{Segment, Selector};
use crate::cpu::select::kernels::{self, LINE_BYTES};
use crate::cpu::select::key::Key;
use crate::cpu::{Cpu, number, scratch, strided};
use crate::error::Result;
use crate::problem::Rows;
use std::ops::Range;

/// From this many features, a segment is copied line by line, and not lane by lane.
const WIDE: usize = 8;

/// Line i holds element i of each lane's segment. Past a segment's end, its keys are the greatest possible.
pub struct Tile<'a, K> {
    runs: &'a [Run],
    /// The lanes in a line.
    pub line: usize,
    pub raw: &'a [K],
    pub keys: &'a mut [K],
    /// Two lines to work in.
    pub spare: &'a mut [K],
}

impl<'a, K> Tile<'a, K> {
    /// Each lane that is in use, with its row of results and its segment.
    #[inline(always)]
    pub fn lanes(&self) -> impl Iterator<Item = (usize, (usize, Segment))> + use<'a, K> {
        let rows =
            |run: &'a Run| run.features.clone().map(|feature| (run.segment.first_row + feature, run.segment));
        self.runs.iter().flat_map(rows).enumerate()
    }
}

/// Some features of a segment, in neighbouring lanes.
struct Run {
    segment: Segment,
    features: Range<usize>,
}

/// A tile that is being filled.
#[derive(Default)]
struct Waiting {
    runs: Vec<Run>,
    lanes: usize,
}

#[derive(Default)]
pub struct Tiles<K> {
    /// By their number of lines.
    waiting: Vec<Waiting>,
    buffer: Vec<K>,
}

/// The lines of a tile for segments of this length. Under a fifth of them are padding.
#[inline]
fn lines_for(len: usize) -> usize {
    let spare = (1 << len.ilog2().saturating_sub(2)) - 1;
    (len + spare) & !spare
}

impl<K: Key> Tiles<K> {
    pub const LINE: usize = LINE_BYTES / size_of::<K>();

    /// Gives some features of a segment a lane each, and selects from the tiles that this fills.
    ///
    /// # Safety
    /// The segment is not empty, has at most 128 elements, and lies in the readable `input`. No other thread has
    /// its results, which are writable.
    #[inline]
    pub unsafe fn add<S: Selector<K>>(
        &mut self,
        cpu: Cpu,
        input: &Rows,
        (segment, features): (Segment, Range<usize>),
        selector: &S,
        scratch: &mut S::Scratch,
    ) -> Result<()> {
        let (lines, mut done) = (lines_for(segment.len), features.start);
        while done < features.end {
            let waiting = &mut scratch::take(&mut self.waiting, lines + 1)?[lines];
            let count = (features.end - done).min(Self::LINE - waiting.lanes);
            scratch::push(&mut waiting.runs, Run { segment, features: done..done + count })?;
            (waiting.lanes, done) = (waiting.lanes + count, done + count);
            if waiting.lanes == Self::LINE {
                // SAFETY: passed on from the caller, now and before.
                unsafe { self.select(cpu, input, lines, selector, scratch) }?;
            }
        }
        Ok(())
    }

    /// Selects from the tiles that are not full.
    ///
    /// # Safety
    /// As for each [`Self::add`] so far.
    pub unsafe fn finish<S: Selector<K>>(
        &mut self,
        cpu: Cpu,
        input: &Rows,
        selector: &S,
        scratch: &mut S::Scratch,
    ) -> Result<()> {
        for lines in 0..self.waiting.len() {
            if self.waiting[lines].lanes > 0 {
                // SAFETY: passed on from the caller.
                unsafe { self.select(cpu, input, lines, selector, scratch) }?;
            }
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Self::finish`].
    unsafe fn select<S: Selector<K>>(
        &mut self,
        cpu: Cpu,
        input: &Rows,
        lines: usize,
        selector: &S,
        scratch: &mut S::Scratch,
    ) -> Result<()> {
        let (line, stride, waiting) =
            (Self::LINE, input.reduced.innermost().stride, &mut self.waiting[lines]);
        let (raw, rest) = scratch::take(&mut self.buffer, (2 * lines + 2) * line)?.split_at_mut(lines * line);
        let (keys, spare) = rest.split_at_mut(lines * line);
        let mut lane = 0;
        for Run { segment, features } in &waiting.runs {
            let first = number::at::<K>(input.address, segment.start as i64 * stride);
            let lines = (0..segment.len)
                .map(|i| (i * line + lane, first.wrapping_offset(i as isize * stride as isize)));
            // SAFETY: elements of the segment.
            unsafe {
                if features.len() < WIDE {
                    for (step, feature) in features.clone().enumerate() {
                        let offset = input.kept.offset(feature as u64) as isize;
                        lines.clone().for_each(|(place, base)| raw[place + step] = *base.offset(offset));
                    }
                } else {
                    for (place, base) in lines {
                        strided::gather(
                            base,
                            &input.kept,
                            features.start,
                            &mut raw[place..][..features.len()],
                        );
                    }
                }
            }
            lane += features.len();
        }
        kernels::to_keys(cpu.level, selector.order(), raw, keys);
        lane = 0;
        for Run { segment, features } in &waiting.runs {
            (segment.len..lines).for_each(|i| keys[i * line + lane..][..features.len()].fill(K::MAX));
            lane += features.len();
        }
        // SAFETY: passed on from the caller.
        unsafe { selector.tile(cpu, scratch, Tile { runs: &waiting.runs, line, raw, keys, spare }) }?;
        waiting.runs.clear();
        waiting.lanes = 0;
        Ok(())
    }
}
