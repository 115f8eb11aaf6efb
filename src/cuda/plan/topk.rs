//! Top-k: a thread for a tiny row; a group for a row on chip, or for its best chunks; and for a k too large
//! for that, the k-th key and a filter.

use super::bracket::Bracket;
use super::rows::{self, OnChip};
use super::{Arena, Gpu, Launch};
use crate::cuda::kernels;
use crate::cuda::params::common::{Input, MOST_KEYS_PER_THREAD};
use crate::cuda::params::select::{NAN_RANKS_LAST, TARGET_RANK, TARGET_RANK_FROM_TOP, Targets};
use crate::cuda::params::topk::*;
use crate::problem::{DType, TopK};
use bytemuck::Zeroable;

/// A strategy assumes the largest of these that the GPU has, so that the workspace can be sized for each.
const SHARED_CLASSES: [u32; 3] = [227 << 10, 96 << 10, 48 << 10];
/// Shorter chunks' keys would outgrow the workspace.
const SHORTEST_CHUNK: u64 = 16;
/// Past this many keys, another level costs less than the time that one block would spend on them.
const LONGEST_TOP: u64 = 24_576;

const PER_THREAD: u64 = MOST_KEYS_PER_THREAD as u64;

enum Strategy {
    Tiny,
    /// With each level's chunk length, as a logarithm. Without levels the row is loaded whole.
    Choose {
        log_chunks: Vec<u32>,
        chip: OnChip,
    },
    Filter,
}

fn chunked(problem: &TopK, gpu: &Gpu) -> Option<Strategy> {
    let TopK { rows, k, .. } = problem;
    let n = rows.n();
    let longest = u64::from(LONGEST_CHUNK_PACKETS) * 16 / rows.dtype.size();
    // Chunks are numbered in 32 bits.
    let shortest = SHORTEST_CHUNK.max(n >> 31).next_power_of_two();
    (1..=MOST_LEVELS as u32).find_map(|depth| {
        // The top level and each level's k chunks are then about as long as each other.
        let ideal = ((n as f64 / *k as f64).log2() / f64::from(depth + 1)).round() as u32;
        (shortest.ilog2()..=ideal.max(shortest.ilog2()).min(longest.ilog2())).rev().find_map(|log_chunk| {
            let (top, gathered) = ((0..depth).fold(n, |n, _| n.div_ceil(1 << log_chunk)), k << log_chunk);
            let chip = OnChip::new(rows, gpu, top.max(gathered), PER_THREAD, 10 * k, false)?;
            (top <= LONGEST_TOP.max(gathered))
                .then(|| Strategy::Choose { log_chunks: vec![log_chunk; depth as usize], chip })
        })
    })
}

fn strategy(problem: &TopK, gpu: &Gpu) -> Strategy {
    let TopK { rows, k, .. } = problem;
    let n = rows.n();
    if n <= 16 {
        return Strategy::Tiny;
    }
    let whole = OnChip::new(rows, gpu, n, PER_THREAD, 2 * k, true);
    // Chunks pay once they spare most of a row from being ranked.
    let prefer_whole = n < 4096 || k * SHORTEST_CHUNK * 4 > n;
    let whole = whole.map(|chip| Strategy::Choose { log_chunks: Vec::new(), chip });
    match whole {
        Some(whole) if prefer_whole => whole,
        whole => chunked(problem, gpu).or(whole).unwrap_or(Strategy::Filter),
    }
}

fn levels(problem: &TopK, log_chunks: &[u32], arena: &mut Arena) -> [Level; MOST_LEVELS] {
    let mut levels = [Level::zeroed(); MOST_LEVELS];
    let mut n = problem.rows.n();
    for (level, &log_chunk) in levels.iter_mut().zip(log_chunks) {
        n = n.div_ceil(1 << log_chunk);
        let pitch = (n * problem.rows.dtype.size()).next_multiple_of(16);
        *level =
            Level { address: arena.take(problem.rows.count() * pitch), pitch, log_chunk: log_chunk.into() };
    }
    levels
}

pub fn workspace_size(problem: &TopK) -> u64 {
    let size = |shared_bytes| match strategy(problem, &Gpu { shared_bytes, ..Gpu::PORTABLE }) {
        Strategy::Tiny => 0,
        Strategy::Choose { log_chunks, .. } => Arena::measure(|arena| levels(problem, &log_chunks, arena)),
        Strategy::Filter => Arena::measure(|arena| Filter::new(problem, arena)),
    };
    SHARED_CLASSES.into_iter().map(size).max().unwrap_or(0)
}

pub fn plan(problem: &TopK, gpu: &Gpu, arena: &mut Arena) -> Vec<Launch> {
    let rows = &problem.rows;
    let mut order = rows::ascending(rows.dtype, problem.by_magnitude);
    if !problem.smallest {
        order.always = !order.always;
    }
    let input = Input {
        lengths: problem.lengths as u64,
        wide_lengths: (problem.length_dtype == DType::I64).into(),
        ..rows::input(rows, order)
    };
    let results = Results {
        values: problem.values as u64,
        indices: problem.indices as u64,
        k: problem.k,
        inner: problem.inner.into(),
        wide_indices: (problem.index_dtype == DType::I64).into(),
        sorted: problem.sorted.into(),
    };
    let mut p = ChooseParams { input, results, ..Zeroable::zeroed() };
    let width = rows::width(rows.dtype);
    let shared_bytes = SHARED_CLASSES.into_iter().find(|&class| class <= gpu.shared_bytes).unwrap_or(0);
    match strategy(problem, &Gpu { shared_bytes, ..*gpu }) {
        Strategy::Tiny => {
            let kernel = kernels::TOPK_TINY.variant(&[if input.n <= 4 { "4_" } else { "16_" }, width]);
            vec![Launch::new(kernel, input.rows.div_ceil(STREAM_THREADS.into()), STREAM_THREADS, &p)]
        }
        Strategy::Choose { log_chunks, chip } => {
            (p.levels, p.depth, p.grouping) =
                (levels(problem, &log_chunks, arena), log_chunks.len() as u32, chip.grouping);
            // A group can work out its own chunks' keys, so that its choosing overlaps the others' reading. That pays
            // for many short rows, and for very long ones that keep the GPU full to the end.
            let (row_bytes, at_once) = (input.n * rows.dtype.size(), chip.rows_at_once(gpu));
            let many_short = row_bytes <= 1 << 18 && input.rows >= at_once;
            let even_long = row_bytes >= 1 << 22 && (input.rows - 1) % at_once >= at_once * 3 / 4;
            let fused = p.depth == 1 && input.contiguous != 0 && (many_short || even_long);
            p.cached = (input.rows * row_bytes <= gpu.l2_bytes / 2).into();
            let mut launches = Vec::new();
            if fused {
                p.levels[0].address = 0;
            } else {
                launches.extend((1..=p.depth).map(|depth| write_level(problem, &p, depth)));
            }
            launches.push(chip.launch(kernels::TOPK_CHOOSE.variant(&[width]), rows, &p));
            launches
        }
        Strategy::Filter => Filter::new(problem, arena).launches(problem, gpu, input, results),
    }
}

fn write_level(problem: &TopK, choose: &ChooseParams, depth: u32) -> Launch {
    let ChooseParams { input, levels, .. } = *choose;
    let length = |depth: u32| {
        levels[..depth as usize].iter().fold(input.n, |n, level| n.div_ceil(1 << level.log_chunk))
    };

    let (variant, spans, blocks) = if depth == 1 && rows::lie_side_by_side(&problem.rows) {
        ("across_", input.rows, (input.rows * length(1)).div_ceil(STREAM_THREADS.into()))
    } else {
        let span_bytes = u64::from(TILE_PACKETS * 16 * STREAM_THREADS / 32);
        let spans = (length(depth - 1) * problem.rows.dtype.size()).div_ceil(span_bytes);
        ("along_", spans, input.rows * spans)
    };
    let kernel = kernels::TOPK_CHUNKS.variant(&[variant, rows::width(problem.rows.dtype)]);
    let p = ChunkParams {
        input,
        levels,
        depth,
        cached: choose.cached | u32::from(depth > 1),
        spans: spans.into(),
    };
    Launch::new(kernel, blocks, STREAM_THREADS, &p)
}

struct Filter {
    bracket: Bracket,
    thresholds: u64,
    counts: u64,
    segments: u64,
    segment_packets: u64,
    entries: [Entries; 2],
}

impl Filter {
    fn new(problem: &TopK, arena: &mut Arena) -> Self {
        /// Enough segments to keep any GPU evenly busy, and few enough for each block to add up a row's counts.
        const SEGMENTS: u64 = 2048;
        let (rows, size) = (problem.rows.count(), problem.rows.dtype.size());
        let packets = (problem.rows.n() * size).div_ceil(16);
        let segment_packets = packets
            .div_ceil(SEGMENTS.div_ceil(rows))
            .next_multiple_of((STREAM_THREADS * FILTER_PACKETS).into());
        let segments = packets.div_ceil(segment_packets);
        let mut entries = [Entries::zeroed(); 2];
        if problem.sorted {
            for entry in &mut entries {
                entry.keys = arena.take(rows * problem.k * size);
                entry.indices = arena.take(rows * problem.k * problem.index_dtype.size());
            }
        }
        let (thresholds, counts) = (arena.take(rows * size), arena.take(rows * segments * 16));
        Self {
            bracket: Bracket::new(&problem.rows, arena),
            thresholds,
            counts,
            segments,
            segment_packets,
            entries,
        }
    }

    fn launches(&self, problem: &TopK, gpu: &Gpu, input: Input, results: Results) -> Vec<Launch> {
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
        let mut launches = self.bracket.launches(gpu, Input { order, ..input }, targets);
        let width = rows::width(problem.rows.dtype);
        let p = FilterParams {
            input,
            results,
            thresholds: self.thresholds,
            invert: order.always ^ input.order.always,
            counts: self.counts,
            segments: self.segments.into(),
            segment_packets: self.segment_packets,
            entries: self.entries[0],
        };
        for pass in ["count_", "write_"] {
            let kernel = kernels::TOPK_FILTER.variant(&[pass, width]);
            launches.push(Launch::new(kernel, input.rows * self.segments, STREAM_THREADS, &p));
        }
        if !problem.sorted {
            return launches;
        }
        let tiles = problem.k.div_ceil(SORT_TILE.into());
        let merges = tiles.next_power_of_two().ilog2() as usize;
        for pass in 0..=merges {
            let to = if pass == merges { Entries::zeroed() } else { self.entries[1 - pass % 2] };
            let run = u64::from(SORT_TILE) << pass >> 1;
            let p = SortParams { input, results, from: self.entries[pass % 2], to, tiles: tiles.into(), run };
            let kernel = kernels::TOPK_SORT.variant(&[if pass == 0 { "tiles_" } else { "merge_" }, width]);
            launches.push(Launch::new(kernel, input.rows * tiles, SORT_TILE / 4, &p));
        }
        launches
    }
}
