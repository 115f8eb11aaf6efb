//! A pass that sums and a pass that writes, in plain launches. They serve every call.

use super::parameters::{array_pair, has_extras};
use super::tiling::{self, Dense, MAX_STEPS};
use super::{Planner, SumSpace, needs_sums, plan_with, writes};
use crate::cuda::kernels;
use crate::cuda::params::batchnorm::*;
use crate::cuda::plan::strategy::Strategy;
use crate::cuda::plan::tuning::TUNING;
use crate::cuda::plan::{Arena, MAX_BLOCKS};
use crate::problem::{Activation, BatchNorm, DType, Stage};
use bytemuck::Zeroable;

pub const STRATEGY: Strategy<BatchNorm> = Strategy {
    name: "passes",
    preferred: |_, _| true,
    plan: |problem, cx, plan| {
        plan_with(problem, cx, plan, true, |planner, arena| {
            planner.passes(arena);
            Some(())
        })
    },
};

/// How the threads reach their elements.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Access {
    Packets,
    Ragged,
}

impl Planner<'_> {
    fn passes(&mut self, arena: &mut Arena) {
        let problem = self.problem;
        if problem.stage == Stage::Merge {
            return self.merge("ranks", problem.channels, problem.ranks);
        }
        if problem.positions() == 0 {
            if needs_sums(problem) || problem.stage == Stage::Forward {
                self.conclude(0);
            }
            return;
        }
        let space = if needs_sums(problem) { SumSpace::new(problem, arena) } else { SumSpace::default() };
        let cut = self.cut(if needs_sums(problem) { space.slots_per_channel } else { u64::MAX });
        let writes = writes(problem);
        if needs_sums(problem) {
            self.p.totals = if writes && problem.training { space.totals } else { 0 };
            self.p.slots = space.slots;
            let entries = match cut {
                Some((access, summing, _)) => self.sum(access, summing, space.slots_per_channel),
                None => self.sum_strided(space.slots_per_channel),
            };
            if entries > 1 {
                self.conclude(entries);
            }
            self.p.reversed = 1;
            if !self.backward {
                let (means, channels) = (self.p.totals, problem.statistics());
                self.p.given = array_pair(means, means + 8 * channels, DType::F64);
                self.p.given_is_running = 0;
                self.p.results = ArrayPair::zeroed();
            }
        }
        if !writes {
            return;
        }
        let has_whole_bytes =
            cut.is_some_and(|(access, ..)| access == Access::Packets || self.p.ragged.shares_packets == 0);
        if !has_whole_bytes {
            self.bits_from_input();
        }
        match cut {
            Some((access, _, writing)) => self.write(access, writing),
            None => self.write_flat().unwrap_or_else(|| self.write_strided()),
        }
        if !has_whole_bytes {
            self.bits_from_output();
        }
    }

    /// An access in whole packets with a tiling for each pass, unless the strided kernels are needed or quicker.
    /// A channel has so many `slots`.
    fn cut(&mut self, slots: u64) -> Option<(Access, Tiling, Tiling)> {
        let problem = self.problem;
        let both = |dense: Dense| dense.for_passes(slots).zip(dense.for_writing(slots, self.backward));
        let tuning = &TUNING.batchnorm;
        if let Some((summing, writing)) = Dense::packets(problem).and_then(both) {
            let has_short_slices = writing.slices > 1 && writing.packets < tuning.passes_min_slice;
            return (!has_short_slices).then_some((Access::Packets, summing, writing));
        }
        let is_tall = |strips: &Tiling| strips.packets >= tuning.passes_min_slice;
        let strips = Dense::packets(problem).and_then(|dense| dense.in_strips(NORM_THREADS.into()));
        if let Some(strips) =
            strips.filter(|strips| is_tall(strips) && u64::from(strips.strips.value) <= slots)
        {
            return Some((Access::Packets, strips, strips));
        }
        let (tiling, ragged) = tiling::ragged(problem)?;
        let is_large = problem.elements() >= tuning.ragged_min_elements;
        if tiling.packets < tuning.passes_min_slice || !(is_large || problem.mask.is_present()) {
            return None;
        }
        self.p.ragged = ragged;
        Some((Access::Ragged, tiling, tiling))
    }

    fn sum(&mut self, access: Access, tiling: Tiling, slots: u64) -> u64 {
        let items = PASS_PACKETS;
        let (strips, groups) = (tiling.all_strips(), tiling.all_groups(items));
        // As many blocks as fit at once, each of which sums at least two groups to repay its merge.
        let per_sm = if self.backward || access == Access::Ragged { 2 } else { 3 };
        let to_fill = (u64::from(self.gpu.sms) * per_sm / strips).min(groups / 2);
        let bands = to_fill.max(groups.div_ceil(MAX_STEPS / 4 / u64::from(items)));
        self.p.tiling = tiling.split(bands.min(slots / u64::from(tiling.folds * tiling.strips.value)), items);
        self.push_pass(false, access, false);
        u64::from(self.p.tiling.parts * tiling.folds)
    }

    fn write(&mut self, access: Access, tiling: Tiling) {
        let problem = self.problem;
        let has_plain_backward =
            problem.activation == Activation::None && problem.training && problem.dtype.size() > 2;
        let plain =
            access == Access::Packets && !has_extras(problem) && (!self.backward || has_plain_backward);
        // Short blocks keep DRAM's reads and writes close together.
        let items = if plain && problem.dtype.size() == 2 { PLAIN_PACKETS } else { PASS_PACKETS };
        // Wide slices, folded rows and the slower ways take a few groups to repay the coefficients.
        let channels_repaid = u64::from(items) * if tiling.folds == 1 { 32 } else { 16 };
        let each = match access {
            Access::Packets => u64::from(tiling.slice_channels.value).div_ceil(channels_repaid),
            Access::Ragged => 8,
        };
        let bands = tiling.all_groups(items).div_ceil(each);
        self.p.tiling = tiling.split(bands.min(MAX_BLOCKS / tiling.all_strips()), items);
        self.push_pass(true, access, plain);
    }

    fn push_pass(&mut self, applies: bool, access: Access, plain: bool) {
        let (direction, dtype) = (self.direction(), self.type_name());
        let module = if applies { &kernels::BATCHNORM_APPLY } else { &kernels::BATCHNORM_REDUCE };
        let kernel = match access {
            Access::Ragged => kernels::BATCHNORM_RAGGED.variant(&[
                if applies { "apply_" } else { "reduce_" },
                direction,
                dtype,
            ]),
            Access::Packets => module.variant(&[direction, dtype, if plain { "_plain" } else { "" }]),
        };
        self.push(kernel, u64::from(self.p.tiling.slices) * u64::from(self.p.tiling.parts));
    }
}
