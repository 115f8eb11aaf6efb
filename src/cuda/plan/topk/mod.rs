//! Top-k's strategies.

mod choose;
mod cluster;
mod filter;
pub mod sort;
mod tournament;

use super::sort::BlockSort;
use super::spread::Spread;
use super::tuning::TUNING;
use super::{Context, Launch, Plan, Strategy, rows, strategy};
use crate::cuda::kernels;
use crate::cuda::params::common::Input;
use crate::cuda::params::topk::*;
use crate::problem::{DType, TopK};
use bytemuck::Zeroable;
use choose::Choose;
use cluster::Cluster;
use filter::Filter;
use sort::Sort;
use tournament::Tournament;

pub const STRATEGIES: &[Strategy<TopK>] = &[
    Strategy { name: "tiny", preferred: |_, _| true, plan: tiny },
    Strategy { name: "tournament", preferred: prefers_tournament, plan: tournament },
    Strategy { name: "sort", preferred: prefers_sort, plan: sort },
    Strategy { name: "cluster", preferred: prefers_cluster, plan: cluster },
    Strategy { name: "spread", preferred: prefers_spread, plan: spread },
    Strategy { name: "chunks", preferred: prefers_chunks, plan: chunks },
    Strategy { name: "whole", preferred: |_, _| true, plan: whole },
    Strategy { name: "filter", preferred: |_, _| false, plan: filter },
];

/// The longest row that one thread can rank.
const LONGEST_TINY: u64 = 16;

pub fn workspace_size(problem: &TopK, forced: Option<&str>) -> u64 {
    strategy::workspace_size(STRATEGIES, problem, forced, |bytes| {
        bytes == 0 && problem.rows.n() <= TUNING.small_call_row
    })
}

fn tiny(problem: &TopK, _: &Context, plan: &mut Plan) -> Option<()> {
    let rows = &problem.rows;
    (rows.n() <= LONGEST_TINY).then(|| {
        plan.add(|| {
            let length = if rows.n() <= 4 { "4_" } else { "16_" };
            let kernel = kernels::TOPK_TINY.variant(&[length, rows::width(rows.dtype)]);
            let p = ChooseParams { input: input(problem), results: results(problem), ..Zeroable::zeroed() };
            [Launch::new(kernel, rows.count().div_ceil(STREAM_THREADS.into()), STREAM_THREADS, &p)]
        })
    })
}

fn prefers_tournament(problem: &TopK, cx: &Context) -> bool {
    Tournament::new(problem).is_some_and(|tournament| tournament.beats_blocks(problem, cx))
}

fn tournament(problem: &TopK, _: &Context, plan: &mut Plan) -> Option<()> {
    let tournament = Tournament::new(problem)?;
    plan.add(|| [tournament.launch(problem, input(problem), results(problem))]);
    Some(())
}

fn prefers_sort(problem: &TopK, cx: &Context) -> bool {
    let (rows, tuning) = (&problem.rows, &cx.tuning.topk);
    let is_large = |&(size, k, percent): &(u64, u64, u64)| {
        rows.dtype.size() <= size && problem.k >= k && 100 * problem.k >= percent * rows.n()
    };
    problem.sorted && tuning.sort_from.iter().any(is_large)
}

fn sort(problem: &TopK, cx: &Context, plan: &mut Plan) -> Option<()> {
    let rows = &problem.rows;
    let interleaved = rows::are_interleaved(rows) || problem.inner > 1;
    let block = BlockSort::new(rows.count(), rows.n(), rows.dtype.size(), interleaved, cx.gpu)?;
    plan.add(|| [sort::in_block(block, problem, input(problem), results(problem), Zeroable::zeroed())]);
    Some(())
}

fn prefers_cluster(problem: &TopK, cx: &Context) -> bool {
    let (rows, tuning) = (&problem.rows, &cx.tuning.topk);
    if rows.n() <= tuning.whole_max_row {
        return false;
    }
    let Some(cluster) = Cluster::new(problem, cx.gpu) else { return false };
    let is_slow = |&(size, k): &(u64, u64)| rows.dtype.size() <= size && problem.k > k;
    let block_sorts_slowly = problem.sorted && tuning.slow_block_sort.iter().any(is_slow);
    let is_quick =
        rows.n() >= tuning.cluster_min_row.get(problem.sorted) && cluster.all_run_at_once(problem, cx.gpu);
    let beats_one_block = rows.count() <= tuning.cluster_max_rows.get(problem.sorted)
        && problem.k >= tuning.cluster_min_k.get(problem.sorted)
        && (is_quick || block_sorts_slowly);
    // Sorting whole rows, the next resort, takes many times as long.
    let has_no_rival = || !prefers_chunks(problem, cx) && Choose::whole(problem, cx.gpu).is_none();
    let loses_to_spread =
        || prefers_spread(problem, cx) && Spread::new(rows, rows.count(), problem.k, cx.gpu).is_some();
    (beats_one_block || has_no_rival()) && !loses_to_spread()
}

fn cluster(problem: &TopK, cx: &Context, plan: &mut Plan) -> Option<()> {
    let cluster = Cluster::new(problem, cx.gpu)?;
    let sort = Sort::new(problem, &mut plan.arena);
    plan.add(|| [cluster.launch(problem, input(problem), results(problem), sort.unsorted())]);
    plan.add(|| sort.launches(problem, cx.gpu, input(problem), results(problem)));
    Some(())
}

fn prefers_spread(problem: &TopK, cx: &Context) -> bool {
    let (rows, tuning) = (&problem.rows, &cx.tuning.topk);
    problem.k >= tuning.spread_min_k.get(problem.sorted)
        && rows.n() >= tuning.spread_min_row
        && !rows::are_interleaved(rows)
}

fn spread(problem: &TopK, cx: &Context, plan: &mut Plan) -> Option<()> {
    let rows = &problem.rows;
    let spread = Spread::new(rows, rows.count(), problem.k, cx.gpu)?;
    let (sort, sharing) = (Sort::new(problem, &mut plan.arena), spread.sharing(rows, &mut plan.arena));
    plan.add(|| {
        let (input, results) = (input(problem), results(problem));
        let p = TogetherParams { input, results, entries: sort.unsorted(), sharing };
        spread
            .launches(&kernels::TOPK_SPREAD, rows, sharing, &p)
            .into_iter()
            .chain(sort.launches(problem, cx.gpu, input, results))
    });
    Some(())
}

fn prefers_chunks(problem: &TopK, cx: &Context) -> bool {
    let (rows, n, tuning) = (&problem.rows, problem.rows.n(), &cx.tuning.topk);
    let spares_most = n >= tuning.chunks_min_row && problem.k <= n / tuning.chunks_min_values_per_result;
    let are_few_and_short =
        || n <= tuning.whole_max_row && rows.count() <= tuning.whole_max_rows && !rows::are_interleaved(rows);
    spares_most && !are_few_and_short()
}

fn chunks(problem: &TopK, cx: &Context, plan: &mut Plan) -> Option<()> {
    Choose::chunked(problem, cx.gpu).map(|choose| choose_with(&choose, problem, cx, plan))
}

fn whole(problem: &TopK, cx: &Context, plan: &mut Plan) -> Option<()> {
    Choose::whole(problem, cx.gpu).map(|choose| choose_with(&choose, problem, cx, plan))
}

fn choose_with(choose: &Choose, problem: &TopK, cx: &Context, plan: &mut Plan) {
    let levels = choose.levels(problem, &mut plan.arena);
    plan.add(|| choose.launches(problem, cx.gpu, input(problem), results(problem), levels));
}

fn filter(problem: &TopK, cx: &Context, plan: &mut Plan) -> Option<()> {
    let filter = Filter::new(problem, &mut plan.arena)?;
    plan.add(|| filter.launches(problem, cx.gpu, input(problem), results(problem)));
    Some(())
}

pub fn input(problem: &TopK) -> Input {
    let mut order = rows::ascending(problem.rows.dtype, problem.by_magnitude);
    if !problem.smallest {
        order.always = !order.always;
    }
    Input {
        lengths: problem.lengths as u64,
        wide_lengths: (problem.length_dtype == DType::I64).into(),
        ..rows::input(&problem.rows, order)
    }
}

pub fn results(problem: &TopK) -> Results {
    Results {
        values: problem.values as u64,
        indices: problem.indices as u64,
        k: problem.k,
        inner: problem.inner.into(),
        wide_indices: (problem.index_dtype == DType::I64).into(),
        sorted: problem.sorted.into(),
    }
}
