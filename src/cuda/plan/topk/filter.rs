//! A k too large for the chip: the k-th key, and then a filter.

use super::sort::Sort;
use crate::cuda::kernels;
use crate::cuda::params::common::{Input, MarkTable};
use crate::cuda::params::select::{NAN_RANKS_LAST, TARGET_RANK, TARGET_RANK_FROM_TOP, Targets};
use crate::cuda::params::topk::*;
use crate::cuda::plan::bracket::Bracket;
use crate::cuda::plan::{Arena, Gpu, Launch, MAX_BLOCKS, rows};
use crate::problem::TopK;
use bytemuck::Zeroable;

/// Enough segments to keep any GPU evenly busy, and few enough for each block to add up a row's counts.
const SEGMENTS: u64 = 2048;
/// With marks a segment has so little to read that all should run at once.
const MARKED_SEGMENTS: u64 = 384;

pub struct Filter {
    bracket: Bracket,
    sort: Sort,
    thresholds: u64,
    marks: MarkTable,
    counts: u64,
}

/// How many segments a row has, and their packets.
fn segments(problem: &TopK, marked: bool) -> (u64, u64) {
    let packets = (problem.rows.n() * problem.rows.dtype.size()).div_ceil(16);
    // With marks a warp takes a word of them for each lane.
    let (wanted, step) = if marked { (MARKED_SEGMENTS, 32) } else { (SEGMENTS, FILTER_PACKETS) };
    let each = packets
        .div_ceil(wanted.div_ceil(problem.rows.count()))
        .next_multiple_of((STREAM_THREADS * step).into());
    (packets.div_ceil(each), each)
}

impl Filter {
    pub fn new(problem: &TopK, arena: &mut Arena) -> Self {
        let (rows, size) = (problem.rows.count(), problem.rows.dtype.size());
        let packets = (problem.rows.n() * size).div_ceil(16);
        // Marks pay if they leave most packets unread.
        let marked = problem.k <= packets / 4 && rows <= MAX_BLOCKS / MARKED_SEGMENTS;
        // A flag, and whole tiles of a row that may start in the middle of a packet.
        let pitch = 4 + (packets + 1).next_multiple_of(256) / 8;
        let marks =
            if marked { MarkTable { address: arena.take(rows * pitch), pitch } } else { Zeroable::zeroed() };
        let tallies = segments(problem, false).0.max(if marked {
            segments(problem, true).0 * u64::from(1 + STREAM_THREADS / 32)
        } else {
            0
        });
        Self {
            sort: Sort::new(problem, arena),
            thresholds: arena.take(rows * size),
            counts: arena.take(rows * tallies * 16),
            bracket: Bracket::new(&problem.rows, rows * marks.pitch, arena),
            marks,
        }
    }

    pub fn launches(&self, problem: &TopK, gpu: &Gpu, input: Input, results: Results) -> Vec<Launch> {
        let targets = Targets {
            values: self.thresholds,
            kind: if problem.smallest { TARGET_RANK } else { TARGET_RANK_FROM_TOP },
            rank: problem.k - 1,
            nan: NAN_RANKS_LAST,
            count: 1,
            as_keys: 1,
            ..Zeroable::zeroed()
        };
        let order = rows::ascending(problem.rows.dtype, problem.by_magnitude);
        let marked = self.marks.pitch != 0 && self.bracket.sweeps(gpu, &input);
        let marks = if marked { self.marks } else { Zeroable::zeroed() };
        let mut launches = self.bracket.launches(gpu, Input { order, ..input }, targets, marks);
        let (segments, segment_packets) = segments(problem, marked);
        let p = FilterParams {
            input,
            results,
            thresholds: self.thresholds,
            invert: order.always ^ input.order.always,
            marks,
            counts: self.counts,
            segments: segments.into(),
            segment_packets,
            entries: self.sort.unsorted(),
        };
        for pass in ["count_", "write_"] {
            let kernel = if marked { &kernels::TOPK_PICK } else { &kernels::TOPK_FILTER }
                .variant(&[pass, rows::width(problem.rows.dtype)]);
            launches.push(Launch::new(kernel, input.rows * segments, STREAM_THREADS, &p));
        }
        self.sort.append(problem, input, results, &mut launches);
        launches
    }
}
