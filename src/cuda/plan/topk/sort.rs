//! Sorts results that arrive in the row's order, in launches of their own.

use crate::cuda::kernels;
use crate::cuda::params::common::Input;
use crate::cuda::params::sort::*;
use crate::cuda::params::topk::*;
use crate::cuda::plan::sort::{BlockSort, counter_bytes};
use crate::cuda::plan::{Arena, Gpu, Launch, rows};
use crate::problem::TopK;
use bytemuck::Zeroable;

/// The entries that a block of a pass moves at a time, if it has the room.
const TILE: u64 = 8192;
/// With too few entries to fill the GPU, shorter tiles shorten the wait.
const SHORTEST_TILE: u64 = 2048;
/// The pass's static shared memory, rounded up.
const STATIC_BYTES: u64 = 4096;
/// The segments of all rows, unless each has one. Their counts take a megabyte.
const MOST_SEGMENTS: u64 = 1024;
/// Every block adds up all counts of its row. That stays a small part of its work with so many entries for each.
const ENTRIES_PER_SEGMENT_PAIR: u64 = 16;
/// A segment counts its entries in 32 bits.
const LONGEST_SEGMENT: u64 = 1 << 31;
/// One block takes longer over more entries than the passes do, if the GPU has SMs to spare.
const LONGEST_FOR_FEW_ROWS: u64 = 16_384;

pub struct Sort {
    /// The passes go back and forth between them. Both are absent if the results need no sorting.
    entries: [Entries; 2],
    counts: u64,
}

/// The most segments that a row has on any GPU.
fn most_segments(problem: &TopK) -> u64 {
    let balanced = (problem.k / ENTRIES_PER_SEGMENT_PAIR).isqrt().min(problem.k.div_ceil(SHORTEST_TILE));
    balanced.min(MOST_SEGMENTS / problem.rows.count()).max(problem.k.div_ceil(LONGEST_SEGMENT))
}

/// Sorts each row's entries, or without any the whole row.
pub fn in_block(
    block: BlockSort,
    problem: &TopK,
    input: Input,
    results: Results,
    entries: Entries,
) -> Launch {
    let interleaved = entries.keys == 0 && rows::are_interleaved(&problem.rows);
    let p = SortRowsParams {
        input,
        results,
        entries,
        pitch: block.pitch.into(),
        block_rows: block.block_rows as u32,
        interleaved: interleaved.into(),
    };
    block.launch(kernels::TOPK_SORT.variant(&["rows_", rows::width(problem.rows.dtype)]), &p)
}

impl Sort {
    pub fn new(problem: &TopK, arena: &mut Arena) -> Self {
        if !problem.sorted {
            return Self { entries: Zeroable::zeroed(), counts: 0 };
        }
        let (rows, segments) = (problem.rows.count(), most_segments(problem));
        let (count, wide) = (rows * problem.k, problem.rows.n() > 1 << 32);
        let entries = [(); 2].map(|()| Entries {
            keys: arena.take(count * problem.rows.dtype.size()),
            indices: arena.take(count * if wide { 8 } else { 4 }),
            wide: wide.into(),
        });
        let counts = if segments > 1 { arena.take(rows * segments * u64::from(SORT_DIGITS) * 4) } else { 0 };
        Self { entries, counts }
    }

    /// Where the first pass expects them.
    pub fn unsorted(&self) -> Entries {
        self.entries[0]
    }

    pub fn launches(&self, problem: &TopK, gpu: &Gpu, input: Input, results: Results) -> Vec<Launch> {
        if !problem.sorted {
            return Vec::new();
        }
        let is_slow = problem.k > LONGEST_FOR_FEW_ROWS && 4 * input.rows <= gpu.sms.into();
        let interleaved = problem.inner > 1;
        match BlockSort::new(input.rows, problem.k, problem.rows.dtype.size(), interleaved, gpu) {
            Some(block) if !is_slow => vec![in_block(block, problem, input, results, self.unsorted())],
            _ => self.passes(problem, gpu, input, results),
        }
    }

    fn passes(&self, problem: &TopK, gpu: &Gpu, input: Input, results: Results) -> Vec<Launch> {
        let (k, size, width) = (problem.k, problem.rows.dtype.size(), rows::width(problem.rows.dtype));
        // An SM holds two blocks. Whole waves of them end together.
        let at_once = 2 * u64::from(gpu.sms);
        let wanted = if 4 * input.rows <= at_once { at_once } else { 3 * at_once } / input.rows;
        let segments = wanted.min(most_segments(problem)).max(k.div_ceil(LONGEST_SEGMENT));
        let segment_length = k.div_ceil(segments).next_multiple_of(32);
        // A tile has keys, indices and positions.
        let (counters, entry_bytes) = (counter_bytes(SORT_PASS_THREADS.into()), size + 4 + 2);
        let room = (u64::from(gpu.shared_bytes) / 2).max(48 << 10) - STATIC_BYTES - counters;
        let longest = TILE.min(room / entry_bytes / 512 * 512);
        let tile = segment_length.div_ceil(segment_length.div_ceil(longest)).next_multiple_of(512);
        let launch = |name, byte| {
            let p = SortPassParams {
                input,
                results,
                entries: self.entries,
                counts: self.counts,
                segments: segments.into(),
                segment_length,
                tile: tile as u32,
                byte,
            };
            Launch::new(
                kernels::TOPK_SORT.variant(&[name, width]),
                input.rows * segments,
                SORT_PASS_THREADS,
                &p,
            )
        };
        let moving = |byte| launch("move_", byte).shared((counters + tile * entry_bytes) as u32);
        if segments == 1 {
            return vec![moving(0)];
        }
        (0..size as u32).flat_map(|byte| [launch("count_", byte), moving(byte)]).collect()
    }
}
