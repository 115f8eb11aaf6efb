//! A k too large for the chip: the k-th key, and then a filter.

use super::sort::Sort;
use crate::cuda::kernels;
use crate::cuda::params::common::{Input, MOST_SURVIVORS, SurvivorTable};
use crate::cuda::params::select::{NAN_RANKS_LAST, TARGET_RANK, TARGET_RANK_FROM_TOP, Targets};
use crate::cuda::params::topk::*;
use crate::cuda::plan::bracket::{Bracket, tile};
use crate::cuda::plan::{Arena, Gpu, Launch, MAX_BLOCKS, rows};
use crate::problem::TopK;
use bytemuck::Zeroable;

/// Enough segments to keep any GPU evenly busy, and few enough for each block to add up a row's counts.
const SEGMENTS: u64 = 2048;
/// With survivors a segment has so little to read that all should run at once.
const PICKED_SEGMENTS: u64 = 384;
const _: () = assert!(PICKED_SEGMENTS <= MOST_PICKED_SEGMENTS as u64);
/// A shorter row's counts could outgrow the workspace.
const LEAST_ROW_BYTES: u64 = 4096;
const COUNT_BYTES: u64 = TILE_COUNT_BYTES as u64;

pub struct Filter {
    bracket: Bracket,
    sort: Sort,
    thresholds: u64,
    survivors: SurvivorTable,
    counts: u64,
}

/// How many segments a row has, and their length.
fn segments(problem: &TopK, survivors: &SurvivorTable) -> (u64, u64) {
    let rows = problem.rows.count();
    if survivors.room > 0 {
        // A block takes 64 tiles at a time.
        let each = survivors.tiles.div_ceil((PICKED_SEGMENTS / rows).max(1)).next_multiple_of(64);
        return (survivors.tiles.div_ceil(each), each);
    }
    let packets = (problem.rows.n() * problem.rows.dtype.size()).div_ceil(16);
    let each =
        packets.div_ceil(SEGMENTS.div_ceil(rows)).next_multiple_of((STREAM_THREADS * FILTER_PACKETS).into());
    (packets.div_ceil(each), each)
}

/// A table, if k is so small a share that most tiles' survivors fit, and the bytes of it that the input's
/// share of the workspace must pay for.
fn survivors(problem: &TopK, arena: &mut Arena) -> (SurvivorTable, u64) {
    let (rows, n, size) = (problem.rows.count(), problem.rows.n(), problem.rows.dtype.size());
    // A row may start in the middle of a packet.
    let tile = tile(problem.rows.dtype);
    let (tiles, winners) = ((n + 15).div_ceil(tile), (problem.k * tile).div_ceil(n));
    // A 14th of the input, and the results' share unless their sorting takes that. Places fill whole sectors.
    let paid = tile * size / 14 / (size + 2) / 16 * 16;
    let room =
        (paid + if problem.sorted { 0 } else { (winners - 1) * 3 / 2 }).min(MOST_SURVIVORS.into()) / 16 * 16;
    let needed = 1.25 * winners as f64 + 4.0 * (winners as f64).sqrt();
    // A segment counts its values in 32 bits.
    let is_countable = n / (PICKED_SEGMENTS / rows).max(1) < 1 << 31;
    // A short row's last tile may be nearly empty, and would take what the bracket needs.
    let row_bytes = tiles * (paid * (size + 2) + 1 + COUNT_BYTES) + 1;
    if (room as f64) < needed || rows > MAX_BLOCKS || !is_countable || row_bytes > n * size / 11 {
        return (Zeroable::zeroed(), 0);
    }
    let slots = rows * tiles * room;
    let [counts, values, places] =
        [rows * (1 + tiles), slots * size, slots * 2].map(|bytes| arena.take(bytes));
    (SurvivorTable { counts, values, places, tiles, room }, rows * row_bytes)
}

impl Filter {
    pub fn new(problem: &TopK, arena: &mut Arena) -> Option<Self> {
        let (rows, size) = (problem.rows.count(), problem.rows.dtype.size());
        if problem.rows.n() * size < LEAST_ROW_BYTES {
            return None;
        }
        let misses = Bracket::miss_counter(arena);
        let (survivors, spared) = survivors(problem, arena);
        let picked = if survivors.room > 0 { segments(problem, &survivors).0 + survivors.tiles } else { 0 };
        let counts = segments(problem, &Zeroable::zeroed()).0.max(picked);
        Some(Self {
            sort: Sort::new(problem, arena),
            thresholds: arena.take(rows * size),
            counts: arena.take(rows * counts * COUNT_BYTES),
            bracket: Bracket::new(&problem.rows, misses, spared, arena)?,
            survivors,
        })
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
        let survivors = if self.bracket.sweeps(&input) { self.survivors } else { Zeroable::zeroed() };
        let mut launches = self.bracket.launches(gpu, Input { order, ..input }, targets, survivors);
        let (segments, segment_length) = segments(problem, &survivors);
        let p = FilterParams {
            input,
            results,
            thresholds: self.thresholds,
            invert: order.always ^ input.order.always,
            survivors,
            counts: self.counts,
            segments: segments.into(),
            segment_length,
            entries: self.sort.unsorted(),
        };
        for pass in ["count_", "write_"] {
            let kernel = if survivors.room > 0 { &kernels::TOPK_PICK } else { &kernels::TOPK_FILTER }
                .variant(&[pass, rows::width(problem.rows.dtype)]);
            launches.push(Launch::new(kernel, input.rows * segments, STREAM_THREADS, &p));
        }
        launches.extend(self.sort.launches(problem, gpu, input, results));
        launches
    }
}
