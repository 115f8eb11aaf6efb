//! The median family's strategies: a thread, some lanes, a group or a team of blocks for each row, by its length.

use super::bracket::{self, Bracket};
use super::digits::{self, Digits};
use super::merge::Merge;
use super::onchip::OnChip;
use super::spread::Spread;
use super::tuning::{Point, TUNING};
use super::{Context, Launch, Plan, Strategy, ranks, rows, strategy, weighted};
use crate::cuda::kernels;
use crate::cuda::params::common::Input;
use crate::cuda::params::select::*;
use crate::problem::{DType, NanRule, Places, Rounding, Select, Target};
use bytemuck::Zeroable;

const STRATEGIES: &[Strategy<Select>] = &[
    Strategy { name: "network", preferred: |_, _| true, plan: network },
    Strategy { name: "merge", preferred: prefers_merge, plan: merge },
    ranks::SORT,
    ranks::RADIX,
    Strategy { name: "digits", preferred: prefers_digits, plan: digits },
    Strategy { name: "histogram", preferred: prefers_histogram, plan: histogram },
    Strategy { name: "spread", preferred: |_, _| true, plan: spread },
    Strategy { name: "bracket", preferred: |_, _| true, plan: bracket },
];

pub fn strategies(problem: &Select) -> &'static [Strategy<Select>] {
    if problem.weights().is_some() {
        return weighted::STRATEGIES;
    }
    if problem.neighbours().is_some() { &[ranks::SORT, ranks::RADIX] } else { STRATEGIES }
}

const NETWORK_THREADS: u32 = 128;
const ANY_NETWORKS: [(u64, &str); 2] = [(8, "_any8"), (16, "_any16")];
const MEDIAN_NETWORKS: [(u64, &str); 7] = [
    (6, "_median6"),
    (10, "_median10"),
    (16, "_median16"),
    (20, "_median20"),
    (26, "_median26"),
    (32, "_median32"),
    (50, "_median50"),
];

pub fn workspace_size(problem: &Select, forced: Option<&str>) -> u64 {
    let is_small = problem.rows.n() <= TUNING.small_call_row;
    // Only the teams of several targets can take more than a bracket.
    let is_most = |bytes| problem.target.count() == 1 && bytes >= bracket::workspace_share(&problem.rows);
    let suits_any_card = |bytes| (is_small && bytes == 0) || is_most(bytes);
    let size = |problem| strategy::workspace_size(strategies(problem), problem, forced, suits_any_card);
    if problem.rows.reduced.len() <= 1 {
        return size(problem);
    }
    // A query does not say whether indices are wanted. Without them, the rows' dimensions may merge.
    let mut unordered = problem.clone();
    unordered.rows.forget_order();
    size(problem).max(size(&unordered))
}

fn network(problem: &Select, cx: &Context, plan: &mut Plan) -> Option<()> {
    let (rows, dtype, n) = (&problem.rows, problem.rows.dtype, problem.rows.n());
    let median = matches!(problem.target, Target::LowerMedian | Target::MeanMedian)
        && (problem.nan == NanRule::Spreads || !dtype.is_float())
        && matches!(dtype.size(), 2 | 4);
    let medians = if median { &MEDIAN_NETWORKS[..if dtype.size() == 2 { 6 } else { 7 }] } else { &[] };
    let others = &ANY_NETWORKS[..if dtype.size() == 8 { 1 } else { 2 }];
    let (_, name) = medians.iter().chain(others).find(|(most, _)| n <= *most)?;
    plan.add(|| {
        let (kernel, input) = (kernels::SELECT_NETWORK.variant(&[rows::width(dtype), name]), input(problem));
        let offset = |i| if i < n { rows.reduced.offset(i) * dtype.size() as i64 } else { 0 };
        let offsets = std::array::from_fn(|i| offset(i as u64));
        // A thread takes up to four rows, as long as that leaves the GPU full.
        let blocks = input.rows.div_ceil(NETWORK_THREADS.into());
        let blocks = blocks.div_ceil((blocks / (32 * u64::from(cx.gpu.sms))).clamp(1, 4));
        batches(problem, u64::MAX).map(move |targets| {
            Launch::new(kernel, blocks, NETWORK_THREADS, &NetworkParams { input, targets, offsets })
        })
    });
    Some(())
}

fn prefers_merge(problem: &Select, cx: &Context) -> bool {
    let (rows, n, tuning) = (&problem.rows, problem.rows.n(), &cx.tuning.select);
    let is_short = |&(_, bytes): &(u64, u64)| n <= bytes / rows.dtype.size().max(2);
    let most_bytes = tuning.merge_max_bytes.iter().find(|(targets, _)| problem.target.count() <= *targets);
    n <= tuning.merge_always_row
        || (results(problem) >= tuning.merge_min_results && most_bytes.is_some_and(is_short))
}

fn merge(problem: &Select, cx: &Context, plan: &mut Plan) -> Option<()> {
    let merge = Merge::new(&problem.rows)?;
    plan.add(|| batches(problem, u64::MAX).map(|targets| merge.launch(cx.gpu, input(problem), targets)));
    Some(())
}

fn prefers_digits(problem: &Select, cx: &Context) -> bool {
    let (point, tuning) = (Point::of(problem), &cx.tuning.select);
    let (beats_chip, beats_bracket) =
        (point.is_in(tuning.digits_over_chip), point.is_in(tuning.digits_over_bracket));
    let fits_chip = || OnChip::new(&problem.rows, cx.gpu).is_some() || spread_of(problem, cx).is_some();
    let is_faster = if beats_chip == beats_bracket || fits_chip() { beats_chip } else { beats_bracket };
    is_faster && !digits::are_cramped(problem, cx.gpu)
}

fn digits(problem: &Select, cx: &Context, plan: &mut Plan) -> Option<()> {
    let digits = Digits::new(problem, cx.gpu)?;
    let totals = digits.totals(&mut plan.arena);
    plan.add(|| {
        batches(problem, digits.most_targets)
            .flat_map(|targets| digits.launches(input(problem), targets, totals))
    });
    Some(())
}

fn prefers_histogram(problem: &Select, cx: &Context) -> bool {
    let has_sms_to_spare =
        || spread_of(problem, cx).is_some_and(|spread| spread.has_short_runs(&problem.rows));
    problem.rows.n() <= cx.tuning.select.histogram_max_row || !has_sms_to_spare()
}

fn histogram(problem: &Select, cx: &Context, plan: &mut Plan) -> Option<()> {
    let (rows, chip) = (&problem.rows, OnChip::new(&problem.rows, cx.gpu)?);
    plan.add(|| batches(problem, u64::MAX).map(|targets| chip.launch(rows, cx.gpu, input(problem), targets)));
    Some(())
}

/// A team for each result, all in one launch.
pub fn spread_of(problem: &Select, cx: &Context) -> Option<Spread> {
    Spread::new(&problem.rows, results(problem), 0, cx.gpu)
        .filter(|_| problem.target.count() <= MOST_HOST_Q as u64)
}

fn spread(problem: &Select, cx: &Context, plan: &mut Plan) -> Option<()> {
    let (rows, spread) = (&problem.rows, spread_of(problem, cx)?);
    let sharing = spread.sharing(rows, &mut plan.arena);
    let params = |targets| SpreadParams { input: input(problem), targets, sharing };
    plan.add(|| {
        batches(problem, u64::MAX)
            .flat_map(|targets| spread.launches(&kernels::SELECT_SPREAD, rows, sharing, &params(targets)))
    });
    Some(())
}

fn bracket(problem: &Select, cx: &Context, plan: &mut Plan) -> Option<()> {
    let misses = Bracket::miss_counter(&mut plan.arena);
    let bracket = Bracket::new(&problem.rows, misses, 0, &mut plan.arena)?;
    let launches = |targets| bracket.launches(cx.gpu, input(problem), targets, Zeroable::zeroed());
    plan.add(|| batches(problem, bracket.most_targets()).flat_map(launches));
    Some(())
}

fn results(problem: &Select) -> u64 {
    problem.rows.count().saturating_mul(problem.target.count())
}

pub fn input(problem: &Select) -> Input {
    rows::input(&problem.rows, rows::ascending(problem.rows.dtype, false))
}

/// The targets, in batches of at most `most`.
pub fn batches(problem: &Select, most: u64) -> impl Iterator<Item = Targets> {
    let mut targets = Targets {
        values: problem.values as u64,
        values_f64: (problem.target.interpolates() && problem.value_dtype() == DType::F64).into(),
        indices: problem.indices as u64,
        wide_indices: (problem.index_dtype == DType::I64).into(),
        nan: match problem.nan {
            NanRule::Spreads => NAN_SPREADS,
            NanRule::Skipped => NAN_SKIPPED,
            NanRule::RanksLast => NAN_RANKS_LAST,
        },
        ..Zeroable::zeroed()
    };
    let mut host_q: &[f64] = &[];
    match &problem.target {
        Target::LowerMedian => targets.kind = TARGET_LOWER_MEDIAN,
        Target::MeanMedian => targets.kind = TARGET_MEAN_MEDIAN,
        Target::Rank(rank) => (targets.kind, targets.rank) = (TARGET_RANK, *rank),
        Target::Quantiles(quantiles) => {
            let (places, rounding) = quantiles.interpolation.rule();
            targets.kind = match rounding {
                Rounding::Linear => TARGET_LINEAR,
                Rounding::Lower => TARGET_LOWER,
                Rounding::Higher => TARGET_HIGHER,
                Rounding::Nearest => TARGET_NEAREST,
                Rounding::Midpoint => TARGET_MIDPOINT,
            };
            (targets.places, targets.alpha, targets.slope) = match places {
                Places::FromZero => (PLACES_FROM_ZERO, 0.0, 0.0),
                Places::FromOne { alpha, slope } => (PLACES_FROM_ONE, alpha, slope),
                Places::Averaged => (PLACES_AVERAGED, 0.0, 0.0),
            };
            targets.device_q = quantiles.device as u64;
            targets.wide_q = (quantiles.dtype == DType::F64).into();
            targets.single_precision = quantiles.single_precision.into();
            host_q = &quantiles.host;
        }
    }
    let (all, most) =
        (problem.target.count(), if host_q.is_empty() { most } else { most.min(MOST_HOST_Q as u64) });
    (0..all).step_by(most as usize).map(move |first| {
        let mut batch = targets;
        (batch.first, batch.count) = (first as u32, most.min(all - first) as u32);
        batch.host_q.iter_mut().zip(host_q.iter().skip(first as usize)).for_each(|(to, q)| *to = *q);
        batch
    })
}
