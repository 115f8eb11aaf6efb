//! Batchnorm: the choice among its strategies, and the small launches that they share.

mod flat;
mod parameters;
mod passes;
mod relayout;
mod resident;
mod strided;
mod teams;
mod tiling;
mod whole;

use super::strategy::{Context, Plan, Strategy};
use super::tuning::{BatchNormTuning, TUNING};
use super::{Arena, Gpu, Launch};
use crate::cuda::kernels::{self, Kernel};
use crate::cuda::params::batchnorm::*;
use crate::problem::{Activation, BatchNorm, Stage};
use parameters::{is_backward, is_cumulative, parameters, running_buffers, type_name};

pub const STRATEGIES: &[Strategy<BatchNorm>] =
    &[whole::STRATEGY, strided::STRATEGY, resident::STRATEGY, passes::STRATEGY];

/// Where the blocks that share a channel leave their sums.
#[derive(Default)]
struct SumSpace {
    totals: u64,
    slots: u64,
    slots_per_channel: u64,
}

impl SumSpace {
    fn new(problem: &BatchNorm, arena: &mut Arena) -> Self {
        let (channels, positions) = (problem.statistics(), problem.positions());
        let affordable = ((3 << 20) + problem.elements() * problem.dtype.size() / 16) / u64::from(SLOT_BYTES);
        // Enough to fill any GPU, and to keep each thread's sums short.
        let useful = (positions + u64::from(SHARED_SLOTS)).min(600 + positions / 1024);
        Self {
            totals: arena.take(16 * channels),
            slots: arena.take((useful * channels).min(affordable) * u64::from(SLOT_BYTES)),
            slots_per_channel: useful.min(affordable / channels.max(1)),
        }
    }
}

/// Where instance norm leaves what is to be added up over the samples.
fn take_shares(problem: &BatchNorm, arena: &mut Arena) -> u64 {
    if problem.samples > 1 { arena.take(16 * problem.statistics()) } else { 0 }
}

/// A query knows neither the stage nor the layouts, so this follows from the shape and the options alone.
pub fn workspace_size(problem: &BatchNorm, forced: Option<&str>) -> u64 {
    Arena::measure(|arena| {
        take_shares(problem, arena);
        if forced.is_some() || !is_small(problem) {
            SumSpace::new(problem, arena);
        }
    })
}

/// Whether a gate's bits cannot be told from the output.
fn has_hidden_bits(problem: &BatchNorm) -> bool {
    problem.activation.is_gate() && problem.activation != Activation::Relu
}

/// Whether blocks take whole channels in any layout and on any card, so that no sums need a workspace.
fn is_small(problem: &BatchNorm) -> bool {
    let tuning = &TUNING.batchnorm;
    let is_short = problem.positions() <= tuning.small_positions;
    is_short && problem.elements() <= tuning.small_elements && !has_hidden_bits(problem)
}

/// Whether slices of channels are too short to repay the work on each channel.
fn has_short_slices(problem: &BatchNorm, tuning: &BatchNormTuning) -> bool {
    // The resident kernel's slices are a packet wide for each thread, unless a channel is wider.
    let run_bytes = problem.inner() * problem.dtype.size();
    let row_bytes = run_bytes.max((problem.channels * run_bytes).min(16 * u64::from(NORM_THREADS)));
    problem.outer() * row_bytes / 16 < tuning.resident_min_slice
}

/// Whether threads can read whole packets that keep their channels, in slices or in strips that are tall enough.
fn has_good_slices(problem: &BatchNorm, tuning: &BatchNormTuning) -> bool {
    let Some(dense) = tiling::Dense::packets(problem) else { return false };
    let strips = || dense.in_strips(NORM_THREADS.into());
    dense.for_passes(1).is_some()
        || strips().is_some_and(|strips| {
            strips.packets >= tuning.resident_min_strip && strips.strips.value <= tuning.resident_max_strips
        })
}

fn needs_sums(problem: &BatchNorm) -> bool {
    match problem.stage {
        Stage::Forward => problem.training,
        Stage::Backward => problem.training || problem.grad_weight != 0 || problem.grad_bias != 0,
        Stage::Statistics | Stage::BackwardReduce => true,
        Stage::Merge | Stage::Apply | Stage::BackwardApply => false,
    }
}

fn writes(problem: &BatchNorm) -> bool {
    [problem.output, problem.grad_input, problem.grad_residual].iter().any(|tensor| tensor.is_present())
}

fn capped(problem: &BatchNorm, blocks: u64) -> u64 {
    if problem.max_sms == 0 { blocks } else { blocks.min(problem.max_sms.into()) }
}

struct Planner<'a> {
    problem: &'a BatchNorm,
    gpu: &'a Gpu,
    backward: bool,
    /// What the next launch gets.
    p: NormParams,
    launches: Vec<Launch>,
}

/// Plans a call around the launches of a strategy. With `relayouts`, a tensor of another layout is copied first.
fn plan_with(
    problem: &BatchNorm,
    cx: &Context,
    plan: &mut Plan,
    relayouts: bool,
    strategy: impl FnOnce(&mut Planner, &mut Arena) -> Option<()>,
) -> Option<()> {
    let relayout = if relayouts { relayout::plan(problem) } else { None };
    let (copy, rest) = relayout.unzip();
    let problem = rest.as_ref().unwrap_or(problem);
    let mut p = parameters(problem);
    let shares = take_shares(problem, &mut plan.arena);
    let adds_up_samples = problem.running_mean != 0 || problem.grad_weight != 0 || problem.grad_bias != 0;
    p.shares = if adds_up_samples { shares } else { 0 };
    let launches = Vec::from_iter(copy);
    let mut planner = Planner { problem, gpu: cx.gpu, backward: is_backward(problem), p, launches };
    strategy(&mut planner, &mut plan.arena)?;
    plan.add(|| planner.finish());
    Some(())
}

impl Planner<'_> {
    /// Adds what must wait until all channels are concluded.
    fn finish(mut self) -> Vec<Launch> {
        if self.p.shares != 0 {
            if !self.backward {
                self.p.given = running_buffers(self.problem);
            }
            self.merge("samples", 2 * self.problem.channels, self.problem.samples);
        }
        if is_cumulative(self.problem) {
            self.p.channels = 0;
            self.p.advances = 1;
            self.conclude(0);
        }
        self.launches
    }

    fn capped(&self, blocks: u64) -> u64 {
        capped(self.problem, blocks)
    }

    fn direction(&self) -> &'static str {
        if self.backward { "backward_" } else { "forward_" }
    }

    fn type_name(&self) -> &'static str {
        type_name(self.problem.dtype)
    }

    fn push(&mut self, kernel: Kernel, blocks: u64) -> &mut Launch {
        let index = self.launches.len();
        self.launches.push(Launch::new(kernel, self.capped(blocks), NORM_THREADS, &self.p));
        self.p.advances = 0;
        &mut self.launches[index]
    }

    /// Merges `entries` slots for each channel.
    fn conclude(&mut self, entries: u64) {
        self.merge(self.type_name(), self.p.channels.into(), entries);
    }

    fn merge(&mut self, variant: &str, items: u64, entries: u64) {
        let each = (u64::from(NORM_THREADS) / entries.max(1).next_power_of_two()).max(1);
        self.p.tiling.slice_channels = each.into();
        self.p.tiling.parts = entries as u32;
        self.push(kernels::BATCHNORM_CONCLUDE.variant(&[self.direction(), variant]), items.div_ceil(each));
    }

    /// For a forward pass whose threads share the bytes of the bits: comes before it.
    fn bits_from_input(&mut self) {
        if has_hidden_bits(self.problem) {
            self.bits();
        }
    }

    /// The same, after it.
    fn bits_from_output(&mut self) {
        if !has_hidden_bits(self.problem) {
            self.bits();
        }
    }

    fn bits(&mut self) {
        let problem = self.problem;
        if self.backward || problem.relu_bits == 0 {
            return;
        }
        self.p.inner = problem.inner().into();
        self.p.channel_count = problem.channels.into();
        self.p.sample_elements = (problem.positions() * problem.channels).into();
        self.p.tiling.packets = problem.elements();
        let blocks = problem.relu_bits_size().div_ceil(NORM_THREADS.into());
        self.push(kernels::BATCHNORM_BITS.variant(&[self.type_name()]), blocks);
    }
}
