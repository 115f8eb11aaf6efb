//! The strategies for weighted quantiles: a few lanes, a block or a series of launches for each row.

use super::ranks::{self, MOST_UPLOADED};
use super::{Context, Launch, Plan, Strategy, rows, select, team};
use crate::cuda::kernels::{self, Kernel};
use crate::cuda::params::select::Targets;
use crate::cuda::params::weighted::*;
use crate::problem::{DType, Quantiles, Select};
use bytemuck::Zeroable;

pub const STRATEGIES: &[Strategy<Select>] = &[
    Strategy { name: "lanes", preferred: prefers_lanes, plan: lanes },
    Strategy { name: "block", preferred: prefers_block, plan: block },
    Strategy { name: "passes", preferred: |_, _| true, plan: passes },
];

const RUN: u64 = WEIGHTED_RUN as u64;
/// The longest row that a warp holds.
const MOST_IN_LANES: u64 = 32 * RUN;
/// The q that lanes look for in a row that they have loaded. More are shared out among blocks.
const LANE_BATCH: u64 = 256;
/// What the block kernel's collectives take.
const STATIC_SHARED_BYTES: u64 = 512;
/// A long row's digits have from the fewest to the most bits, but the first has a byte at least.
const FEWEST_BITS: u32 = 4;
const MOST_BITS: u32 = WEIGHTED_CACHED_BINS.ilog2();
/// A pass's histograms stay in L2.
const MOST_BINS: u64 = 1 << 20;
/// With no more state than this, a grid has a block for each search.
const MOST_GROUP_BYTES: u64 = 1 << 38;
/// A sweep has about so many blocks for each SM, which runs half of them at a time.
const SWEEP_BLOCKS: u64 = 8;

fn kernel(step: &str, problem: &Select) -> Kernel {
    kernels::WEIGHTED_QUANTILE.variant(&[step, "_", rows::width(problem.rows.dtype)])
}

fn key_bytes(problem: &Select) -> u64 {
    problem.rows.dtype.size().max(4)
}

fn log_ceil(count: u64) -> u32 {
    count.next_power_of_two().ilog2()
}

/// A table of prefixes is at most a quarter full, so most keys miss at once.
fn log_slots(batch: u64) -> u32 {
    (log_ceil(batch) + 2).max(5)
}

fn params(problem: &Select, quantiles: &Quantiles, targets: Targets, batch: u64) -> WeightedParams {
    let weights = &quantiles.weights.as_ref().expect("only weighted calls have this table").rows;
    WeightedParams {
        input: select::input(problem),
        weights: rows::input(weights, rows::ascending(weights.dtype, false)),
        targets,
        batches: u64::from(targets.count).div_ceil(batch).into(),
        batch: batch as u32,
        weight_bytes: weights.dtype.size() as u32,
        log_n: log_ceil(problem.rows.n()),
        single_q: (quantiles.dtype == DType::F32).into(),
        log_slots: log_slots(batch),
        ..Zeroable::zeroed()
    }
}

fn prefers_lanes(problem: &Select, cx: &Context) -> bool {
    let limits = &cx.tuning.select.weighted_lanes_max_row;
    limits.iter().find(|(q, _)| problem.target.count() <= *q).is_some_and(|(_, n)| problem.rows.n() <= *n)
}

fn lanes(problem: &Select, _: &Context, plan: &mut Plan) -> Option<()> {
    let rows = &problem.rows;
    let quantiles = ranks::quantiles(problem).filter(|_| rows.n() <= MOST_IN_LANES)?;
    let room = ranks::room_for_q(quantiles, &mut plan.arena);
    let log_lanes = log_ceil(rows.n().div_ceil(RUN));
    let launch = |targets| {
        let p = WeightedParams { log_lanes, ..params(problem, quantiles, targets, LANE_BATCH) };
        let blocks = rows.count().div_ceil((WEIGHTED_LANE_THREADS >> log_lanes).into()) * p.batches.value;
        vec![Launch::new(kernel("lanes", problem), blocks, WEIGHTED_LANE_THREADS, &p)]
    };
    plan.add(|| ranks::in_batches(problem, u64::MAX, room, launch));
    Some(())
}

fn prefers_block(problem: &Select, cx: &Context) -> bool {
    problem.rows.n() <= cx.tuning.select.weighted_block_max_row
}

fn block(problem: &Select, cx: &Context, plan: &mut Plan) -> Option<()> {
    let (rows, quantiles, key_bytes) = (&problem.rows, ranks::quantiles(problem)?, key_bytes(problem));
    // With a thread for each q, its histogram has a run of bins. More threads save fewer passes than they cost.
    let batch = |threads: u64| quantiles.count.min(threads);
    let shared_bytes = |threads| {
        let table = (key_bytes + 4) << log_slots(batch(threads));
        8 * (RUN + 1) * threads + (8 + key_bytes) * rows.n() + key_bytes * batch(threads) + table
    };
    let wanted = rows.n().div_ceil(cx.tuning.select.weighted_thread_values).max(quantiles.count);
    let most = log_ceil(wanted.clamp(32, WEIGHTED_BLOCK_THREADS.into()));
    let fits = |&threads: &u64| shared_bytes(threads) + STATIC_SHARED_BYTES <= cx.gpu.shared_bytes.into();
    let threads = (most.min(7)..=most).rev().map(|log| 1 << log).find(fits)?;
    let room = ranks::room_for_q(quantiles, &mut plan.arena);
    let first_bits = (RUN * threads).ilog2();
    let bits = first_bits - log_ceil(batch(threads));
    let launch = |targets| {
        let p = WeightedParams { first_bits, bits, ..params(problem, quantiles, targets, batch(threads)) };
        let launch =
            Launch::new(kernel("block", problem), rows.count() * p.batches.value, threads as u32, &p);
        vec![launch.shared(shared_bytes(threads) as u32)]
    };
    plan.add(|| ranks::in_batches(problem, u64::MAX, room, launch));
    Some(())
}

/// How the passes cut a key into digits for a batch of q, and the workspace that a row then takes.
struct Digits {
    batch: u64,
    first_bits: u32,
    bits: u32,
    passes: u32,
    sets: u64,
    set_bytes: u64,
}

impl Digits {
    fn new(problem: &Select, batch: u64, most_bits: u32) -> Self {
        let width = 8 * problem.rows.dtype.size() as u32;
        // Bins that far outnumber the values take more time than another pass, unless they are few in all.
        let first_bits = (problem.rows.n() / 16).max(1).ilog2().clamp(8, MOST_BITS).min(width);
        let bins = (problem.rows.n() / 8).max(MOST_BINS / 2 / problem.rows.count()).clamp(256, MOST_BINS);
        let most_bits = (bins / batch).max(1).ilog2().clamp(FEWEST_BITS, most_bits);
        let later = (width - first_bits).div_ceil(most_bits);
        let bits = (width - first_bits).div_ceil(later.max(1));
        Self {
            batch,
            first_bits,
            bits,
            passes: 1 + later,
            sets: u64::from(WEIGHTED_SURVEY_BYTES) + batch * u64::from(WEIGHTED_SEARCH_BYTES),
            set_bytes: ((key_bytes(problem) + 4) << log_slots(batch))
                + 8 * (batch << bits).max(1 << first_bits),
        }
    }

    /// As many q as fit, and then the widest digits.
    fn within(problem: &Select, bytes: u64) -> Option<Self> {
        let most = problem.target.count().min(MOST_UPLOADED);
        let batches = (0..=log_ceil(most)).map(|halvings| most.div_ceil(1 << halvings));
        batches
            .flat_map(|batch| {
                (FEWEST_BITS..=MOST_BITS).rev().map(move |bits| Self::new(problem, batch, bits))
            })
            .find(|digits| digits.state_bytes() <= bytes)
    }

    fn state_bytes(&self) -> u64 {
        self.sets + 2 * self.set_bytes
    }

    /// All steps for one group of rows.
    fn launches(&self, problem: &Select, cx: &Context, p: WeightedParams) -> Vec<Launch> {
        let rows = u64::from(p.rows);
        let tiles = problem.rows.n().div_ceil(RUN * u64::from(WEIGHTED_SWEEP_THREADS));
        let parts = (SWEEP_BLOCKS * u64::from(cx.gpu.sms) / rows).clamp(1, tiles);
        let launch = |step, pass, blocks, threads| {
            Launch::new(kernel(step, problem), blocks, threads, &WeightedParams { pass, ..p })
        };
        let sweep = |step, pass| launch(step, pass, rows * parts, WEIGHTED_SWEEP_THREADS);
        let clear = team::clear(p.states, self.state_bytes(), rows, self.sets + self.set_bytes);
        let mut launches = vec![clear, sweep("survey", 0), sweep("survey", 1)];
        for pass in 0..self.passes {
            let bins = 1 << if pass == 0 { self.first_bits } else { self.bits };
            launches.push(sweep("count", pass));
            launches.push(launch(
                "choose",
                pass,
                rows * u64::from(p.targets.count),
                (bins / WEIGHTED_RUN).max(32),
            ));
        }
        launches
    }
}

fn passes(problem: &Select, cx: &Context, plan: &mut Plan) -> Option<()> {
    // The states of shorter rows would dwarf them.
    let quantiles = ranks::quantiles(problem).filter(|_| problem.rows.n() > MOST_IN_LANES)?;
    let room = ranks::room_for_q(quantiles, &mut plan.arena);
    let share = ranks::workspace_share(problem, quantiles).min(MOST_GROUP_BYTES);
    let (digits, all) = (Digits::within(problem, share)?, problem.rows.count());
    let group = all.div_ceil(all.div_ceil(share / digits.state_bytes()));
    let states = plan.arena.take(group * digits.state_bytes());
    let launches = |targets| {
        let p = WeightedParams {
            first_bits: digits.first_bits,
            bits: digits.bits,
            states,
            state_bytes: digits.state_bytes() as u32,
            sets: digits.sets as u32,
            set_bytes: digits.set_bytes as u32,
            ..params(problem, quantiles, targets, digits.batch)
        };
        let of_group = |first_row| WeightedParams { first_row, rows: group.min(all - first_row) as u32, ..p };
        (0..all)
            .step_by(group as usize)
            .flat_map(|first| digits.launches(problem, cx, of_group(first)))
            .collect()
    };
    plan.add(|| ranks::in_batches(problem, digits.batch, room, launches));
    Some(())
}
