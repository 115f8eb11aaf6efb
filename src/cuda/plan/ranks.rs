//! The strategies for many q, which alone can say where a quantile's neighbours lie.

use super::onchip::OnChip;
use super::radix::Radix;
use super::select::{batches, input, spread_of};
use super::sort::BlockSort;
use super::{ALIGNMENT, Arena, Context, Launch, Plan, Strategy, rows};
use crate::cuda::kernels;
use crate::cuda::params::select::*;
use crate::problem::{Quantiles, Select, Target};
use bytemuck::Zeroable;

pub const SORT: Strategy<Select> = Strategy { name: "sort", preferred: are_many, plan: sort };
pub const RADIX: Strategy<Select> = Strategy { name: "radix", preferred: prefers_radix, plan: radix };

/// The q that go to the workspace at a time, and so are looked for together.
pub const MOST_UPLOADED: u64 = 1 << 16;

pub fn quantiles(problem: &Select) -> Option<&Quantiles> {
    match &problem.target {
        Target::Quantiles(quantiles) => Some(quantiles),
        _ => None,
    }
}

fn neighbours(problem: &Select) -> Neighbours {
    let found = problem.neighbours().unwrap_or_default();
    let results = problem.rows.count() * problem.target.count();
    Neighbours { indices: found.indices as u64, weights: found.weights as u64, results }
}

/// Room for host q that are too many to travel in one launch's parameters.
pub fn room_for_q(quantiles: &Quantiles, arena: &mut Arena) -> u64 {
    let is_needed = quantiles.on_host && quantiles.count > MOST_HOST_Q as u64;
    if is_needed { arena.take(8 * quantiles.count.min(MOST_UPLOADED)) } else { 0 }
}

/// The launches for each batch of at most `most` q, after those that bring it to `room`.
pub fn in_batches(
    problem: &Select,
    most: u64,
    room: u64,
    launches: impl Fn(Targets) -> Vec<Launch>,
) -> Vec<Launch> {
    let Some(quantiles) = quantiles(problem).filter(|_| room != 0) else {
        return batches(problem, most).flat_map(launches).collect();
    };
    let (common, most) = (batches(problem, 1).next().unwrap(), most.min(MOST_UPLOADED) as usize);
    let mut all = Vec::new();
    for (batch, first) in quantiles.host.chunks(most).zip((0u32..).step_by(most)) {
        for (piece, to) in batch.chunks(UPLOADED_Q).zip((room..).step_by(8 * UPLOADED_Q)) {
            let mut p = UploadParams { to, count: piece.len() as u64, ..Zeroable::zeroed() };
            p.q[..piece.len()].copy_from_slice(piece);
            all.push(Launch::new(kernels::SELECT_SORT.variant(&["upload"]), 1, UPLOADED_Q as u32, &p));
        }
        // A kernel counts the q from the call's first.
        let device_q = room.wrapping_sub(8 * u64::from(first));
        all.extend(launches(Targets { device_q, wide_q: 1, first, count: batch.len() as u32, ..common }));
    }
    all
}

/// Whether the histograms of a row on the chip take less time than a sort, though they serve one q at a time.
fn takes_few_turns(problem: &Select, cx: &Context) -> bool {
    let (rows, tuning, sms) = (&problem.rows, &cx.tuning.select, u64::from(cx.gpu.sms));
    // SMs that would be idle take some of a launch's q.
    let is_from_host = quantiles(problem).is_some_and(|quantiles| quantiles.on_host);
    let most_copies = if is_from_host { MOST_HOST_Q as u64 / 2 } else { sms };
    let copies = if rows::are_interleaved(rows) { 1 } else { (sms / rows.count()).clamp(1, most_copies) };
    let (few, values) = tuning.lone_sort_turns;
    let alone = if rows.count() <= 2 * sms {
        few * rows.dtype.size().div_ceil(4) + rows.n() / values
    } else {
        u64::MAX
    };
    problem.target.count().div_ceil(copies) < tuning.sort_turns.min(alone)
        && OnChip::new(rows, cx.gpu).is_some()
}

fn are_many(problem: &Select, cx: &Context) -> bool {
    problem.neighbours().is_some()
        || (problem.target.count() > MOST_BRACKETS.into() && !takes_few_turns(problem, cx))
}

fn sort(problem: &Select, cx: &Context, plan: &mut Plan) -> Option<()> {
    let (rows, interleaved) = (&problem.rows, rows::are_interleaved(&problem.rows));
    let block = BlockSort::new(rows.count(), rows.n(), rows.dtype.size(), interleaved, cx.gpu)?;
    let room = room_for_q(quantiles(problem)?, &mut plan.arena);
    let launch = |targets| {
        let p = SortedSelectParams {
            input: input(problem),
            targets,
            neighbours: neighbours(problem),
            pitch: block.pitch.into(),
            block_rows: block.block_rows as u32,
            interleaved: interleaved.into(),
        };
        vec![block.launch(kernels::SELECT_SORT.variant(&[rows::width(rows.dtype)]), &p)]
    };
    plan.add(|| in_batches(problem, u64::MAX, room, launch));
    Some(())
}

fn prefers_radix(problem: &Select, cx: &Context) -> bool {
    let (few, values, most) = cx.tuning.select.radix_min_targets;
    let least = (few + problem.rows.count() * problem.rows.n() / values).min(most);
    let beats_the_rest = || problem.target.count() >= least && spread_of(problem, cx).is_none();
    problem.neighbours().is_some() || (are_many(problem, cx) && beats_the_rest())
}

/// The workspace's bound, less the q and the alignment of two pieces.
pub fn workspace_share(problem: &Select, quantiles: &Quantiles) -> u64 {
    let rows = &problem.rows;
    let outputs = rows.count().saturating_mul(quantiles.count * problem.result_bytes());
    let bound = rows.count() * rows.n() * rows.dtype.size() / 8 + 2 * outputs + (4 << 20);
    bound - 2 * ALIGNMENT - if quantiles.on_host { 8 * MOST_UPLOADED } else { 0 }
}

fn radix(problem: &Select, cx: &Context, plan: &mut Plan) -> Option<()> {
    let quantiles = quantiles(problem)?;
    let room = room_for_q(quantiles, &mut plan.arena);
    let most_targets = if quantiles.on_host { MOST_UPLOADED } else { u64::MAX };
    let radix = Radix::new(problem, most_targets, workspace_share(problem, quantiles), &mut plan.arena)?;
    let launches = |targets| radix.launches(problem, cx.gpu, input(problem), targets, neighbours(problem));
    plan.add(|| in_batches(problem, radix.most_targets, room, launches));
    Some(())
}
