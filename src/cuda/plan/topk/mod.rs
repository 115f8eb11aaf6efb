//! Top-k: which algorithm takes a problem.

mod choose;
mod cluster;
mod filter;
mod sort;
mod tournament;

use super::spread::Spread;
use super::{Arena, Gpu, Launch, rows};
use crate::cuda::kernels;
use crate::cuda::params::common::Input;
use crate::cuda::params::topk::*;
use crate::problem::{DType, TopK};
use bytemuck::Zeroable;
use choose::Choose;
use cluster::Cluster;
use filter::Filter;
use tournament::Tournament;

/// A strategy assumes the largest of these that the GPU has, so that the workspace can be sized for each.
const SHARED_CLASSES: [u32; 3] = [227 << 10, 96 << 10, 48 << 10];

/// The longest row that one thread ranks.
const TINY: u64 = 16;

enum Strategy {
    Tiny,
    Tournament(Tournament),
    Choose(Choose),
    Cluster(Cluster),
    Spread(Spread),
    Filter,
}

/// The GPU's size decides only between strategies that need no workspace, and whether a row can be spread.
fn strategy(problem: &TopK, gpu: &Gpu) -> Strategy {
    let (rows, n, k) = (problem.rows.count(), problem.rows.n(), problem.k);
    if n <= TINY {
        return Strategy::Tiny;
    }
    if let Some(tournament) = Tournament::new(problem, gpu) {
        return Strategy::Tournament(tournament);
    }

    let chunked = || Choose::chunked(problem, gpu).map(Strategy::Choose);
    let whole = || Choose::whole(problem, gpu).map(Strategy::Choose);
    let cluster = || Cluster::new(problem, gpu).map(Strategy::Cluster);
    let spread = || Spread::new(&problem.rows, rows, k, gpu).map(Strategy::Spread);
    // Chunks pay once they spare most of a row from being ranked. With few rows their second choice takes longer
    // than that saves, up to a length that one block, or for a large k a cluster, ranks at once.
    let is_short = n < 4096 || (n <= 16_384 && rows <= 256 && !rows::lie_side_by_side(&problem.rows));
    let shares = n > 16_384 && rows <= 24 && k >= if problem.sorted { 1024 } else { 256 };
    let chunks_pay = !is_short && k <= n / 64;
    let first = is_spread_first(problem).then(spread).flatten().or_else(|| shares.then(cluster).flatten());
    let first = first.or_else(|| chunks_pay.then(chunked).flatten());
    first.or_else(whole).or_else(cluster).or_else(spread).or_else(chunked).unwrap_or(Strategy::Filter)
}

/// Whether many blocks take less time over the whole row than a cluster does, or one block over its chunks.
fn is_spread_first(problem: &TopK) -> bool {
    let is_large = problem.k >= if problem.sorted { 512 } else { 128 };
    is_large && problem.rows.n() > 65_536 && !rows::lie_side_by_side(&problem.rows)
}

pub fn workspace_size(problem: &TopK) -> u64 {
    let sort = || Arena::measure(|arena| sort::Sort::new(problem, arena));
    let spread =
        || Spread::workspace_size(&problem.rows, problem.rows.count()).map_or(0, |bytes| bytes + sort());
    let size = |gpu: Gpu| match strategy(problem, &gpu) {
        Strategy::Tiny | Strategy::Tournament(_) => 0,
        Strategy::Choose(choose) => {
            let levels = Arena::measure(|arena| choose.levels(problem, arena));
            if levels > 0 || is_spread_first(problem) { levels.max(spread()) } else { 0 }
        }
        Strategy::Cluster(_) | Strategy::Spread(_) => sort().max(spread()),
        Strategy::Filter => Arena::measure(|arena| Filter::new(problem, arena)).max(spread()),
    };
    let kinds = |shared_bytes| [false, true].map(|clusters| Gpu { shared_bytes, clusters, ..Gpu::PORTABLE });
    SHARED_CLASSES.into_iter().flat_map(kinds).map(size).max().unwrap_or(0)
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
    let shared_bytes = SHARED_CLASSES.into_iter().find(|&class| class <= gpu.shared_bytes).unwrap_or(0);
    match strategy(problem, &Gpu { shared_bytes, ..*gpu }) {
        Strategy::Tiny => {
            let kernel = kernels::TOPK_TINY
                .variant(&[if input.n <= 4 { "4_" } else { "16_" }, rows::width(rows.dtype)]);
            let p = ChooseParams { input, results, ..Zeroable::zeroed() };
            vec![Launch::new(kernel, input.rows.div_ceil(STREAM_THREADS.into()), STREAM_THREADS, &p)]
        }
        Strategy::Tournament(tournament) => vec![tournament.launch(problem, input, results)],
        Strategy::Choose(choose) => choose.launches(problem, gpu, input, results, arena),
        Strategy::Cluster(cluster) => cluster.launches(problem, input, results, arena),
        Strategy::Spread(spread) => {
            let (sort, sharing) = (sort::Sort::new(problem, arena), spread.sharing(rows, arena));
            let p = TogetherParams { input, results, entries: sort.unsorted(), sharing };
            let mut launches = vec![spread.launch(&kernels::TOPK_SPREAD, rows, &p)];
            sort.append(problem, input, results, &mut launches);
            launches
        }
        Strategy::Filter => Filter::new(problem, arena).launches(problem, gpu, input, results),
    }
}
