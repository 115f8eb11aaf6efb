//! Launches that read single elements, and so serve any strides, alignment and mask.

use super::parameters::is_backward;
use super::teams::{Cut, Cutter, MOST_PACKETS, Walk, is_fused};
use super::tiling::Dense;
use super::{
    Planner, has_good_slices, has_hidden_bits, has_short_slices, is_small, needs_sums, plan_with, writes,
};
use crate::cuda::kernels;
use crate::cuda::params::batchnorm::*;
use crate::cuda::plan::strategy::{Context, Strategy};
use crate::cuda::plan::tuning::TUNING;
use crate::cuda::plan::{MAX_BLOCKS, Schedule};
use crate::problem::BatchNorm;

/// The most packets for a thread of each pass. Short blocks keep DRAM's reads and writes close together.
const SUMMED_PACKETS: u64 = 64;
const WRITTEN_PACKETS: u64 = 3;

/// One launch, in which a block or a cluster takes whole channels. It needs no workspace.
pub const STRATEGY: Strategy<BatchNorm> = Strategy {
    name: "strided",
    preferred: is_preferred,
    plan: |problem, cx, plan| {
        // Reading a small tensor through its strides costs less than another launch.
        (needs_sums(problem) && problem.elements() > 0)
            .then(|| plan_with(problem, cx, plan, !is_small(problem), |planner, _| planner.strided()))?
    },
};

fn is_preferred(problem: &BatchNorm, cx: &Context) -> bool {
    if is_small(problem) || !needs_sums(problem) || problem.elements() == 0 {
        return is_small(problem);
    }
    let (tuning, cutter) = (&cx.tuning.batchnorm, Cutter::new(problem, cx.gpu));
    let cut = cutter.whole_channels(tuning.strided_thread_bytes);
    let is_one_wave = cutter.waves(&cut) == 1;
    let is_quick = is_one_wave && cut.packets() <= tuning.strided_quick_packets;
    if is_quick && (cut.parts == 1 || problem.elements() <= tuning.strided_quick_elements) {
        return true;
    }
    // Long columns visit each page of DRAM for one line. Forward, that costs more than a second read.
    let has_columns = cut.width > 1 && cut.parts > 1;
    let has_long_columns = has_columns && !is_one_wave && !is_backward(problem);
    let stays_on_chip = cut.packets() * cutter.packet_bytes() <= 2 * tuning.strided_thread_bytes;
    let fills_card = 4 * cutter.tiles(cut.width) * cut.parts * cut.threads() >= cutter.card_threads;
    if !is_quick && (!stays_on_chip || !fills_card || has_long_columns) {
        return false;
    }
    // Whole packets are quicker, where the resident kernel or the passes can read them.
    let is_short = has_short_slices(problem, tuning) || problem.positions() <= tuning.strided_short_positions;
    let is_light = problem.elements() * problem.dtype.size() <= tuning.strided_light_bytes;
    let dense = Dense::packets(problem);
    let has_few_rows = problem.outer() <= tuning.strided_light_rows;
    let is_awkward = is_light && has_few_rows && dense.as_ref().is_some_and(Dense::has_only_wide_slices);
    let is_resident = has_good_slices(problem, tuning) && problem.dtype.size() < 8 && problem.training;
    let is_tall = has_columns && !is_light && problem.outer() >= tuning.passes_min_rows && dense.is_some();
    let is_ragged = problem.mask.is_present() && super::tiling::ragged(problem).is_some();
    is_short || !((is_resident && !is_awkward) || is_tall || is_ragged)
}

impl Planner<'_> {
    fn strided(&mut self) -> Option<()> {
        let problem = self.problem;
        let cutter = Cutter::new(problem, self.gpu);
        let cut = cutter.whole_channels(TUNING.batchnorm.strided_thread_bytes);
        // Such bits need the statistics before the result is written.
        let needs_bits_first = !self.backward && problem.relu_bits != 0 && has_hidden_bits(problem);
        let has_too_many_clusters = cut.parts > 1 && cutter.tiles(cut.width) * cut.parts > MAX_BLOCKS;
        if needs_bits_first || has_too_many_clusters || cut.packets() > MOST_PACKETS {
            return None;
        }
        self.push_strided(cut, true, writes(problem), cut.parts > 1);
        self.bits_from_output();
        Some(())
    }

    /// The pass that sums, into so many `slots` of each channel at most. Returns how many it fills.
    pub(super) fn sum_strided(&mut self, slots: u64) -> u64 {
        let cutter = Cutter::new(self.problem, self.gpu);
        let cut = cutter.parts(cutter.team(SUMMED_PACKETS), slots);
        self.push_strided(cut, true, false, false);
        cut.parts
    }

    pub(super) fn write_strided(&mut self) {
        let cutter = Cutter::new(self.problem, self.gpu);
        self.push_strided(cutter.parts(cutter.team(WRITTEN_PACKETS), MAX_BLOCKS), false, true, false);
    }

    fn strands(&self, walk: Walk) -> Strands {
        let extent = self.p.extents[walk.dim].value.max(1);
        let size = self.problem.dtype.size();
        let units = [size, size, size, size, size, 1, 1];
        let step = |t: usize| self.p.strides[t].position[walk.dim].wrapping_mul((walk.gap * units[t]) as i64);
        Strands {
            gap: walk.gap.into(),
            count: walk.strands,
            longer: extent % walk.gap,
            length: (extent / walk.gap) as u32,
            dim: walk.dim as u32,
            steps: std::array::from_fn(step),
        }
    }

    /// The packets for which a thread has room in shared memory, with the SM full of such blocks.
    fn kept_packets(&self, cut: &Cut, packet_bytes: u64, table_bytes: u64) -> u64 {
        /// For the kernel's own variables, and the driver's.
        const RESERVED: u64 = 2048;
        if is_fused(self.problem) {
            return 0;
        }
        let of_block = u64::from(self.gpu.shared_bytes) * cut.threads() / u64::from(2 * STRIDED_THREADS);
        let room = of_block.saturating_sub(table_bytes + RESERVED) / cut.threads();
        (room.min(TUNING.batchnorm.strided_kept_bytes) / packet_bytes).min(cut.packets() - 1)
    }

    fn push_strided(&mut self, cut: Cut, sums: bool, writes: bool, is_cluster: bool) {
        let problem = self.problem;
        let Cut { width, members, parts, walk } = cut;
        let (tiles, run) = (problem.statistics().div_ceil(width), walk.run.next_power_of_two().min(members));
        let member_lanes = 31 & !((width - 1) * run);
        let warps = if sums { members >> member_lanes.count_ones() } else { 0 };
        let of_blocks = if is_cluster { parts * u64::from(SLOT_BYTES) } else { 0 };
        let each_channel = warps * 4 * problem.dtype.size().max(4) + of_blocks;
        let table_bytes = width.max(2) * u64::from(STRIDED_NOTICE_BYTES) + width * each_channel;
        let packet_bytes = Cutter::new(problem, self.gpu).packet_bytes();
        let kept = if sums && writes { self.kept_packets(&cut, packet_bytes, table_bytes) } else { 0 };
        self.p.strands = self.strands(walk);
        self.p.strided = Teams {
            neighbours: if is_cluster { parts } else { tiles }.into(),
            share: 1.0 / problem.positions() as f64,
            turns: (tiles * parts) as u32,
            parts: parts as u32,
            rounds: walk.rounds as u32,
            steps: walk.steps as u32,
            log_width: width.ilog2(),
            log_members: members.ilog2(),
            log_run: run.ilog2(),
            member_lanes: member_lanes as u32,
            sums: sums.into(),
            writes: writes.into(),
            is_cluster: is_cluster.into(),
            kept: kept as u32,
        };
        let is_short = members * parts == 1 && walk.strands == 1 && problem.positions() <= SHORT_LANES.into();
        let form = if is_fused(problem) {
            "_fused"
        } else if is_short {
            "_short"
        } else {
            ""
        };
        let variant = [self.direction(), self.type_name(), form];
        let launch = self.push(kernels::BATCHNORM_STRIDED.variant(&variant), tiles * parts);
        launch.threads = cut.threads() as u32;
        launch.shared_bytes = (table_bytes + kept * packet_bytes * cut.threads()) as u32;
        if is_cluster {
            launch.schedule = Schedule::Cluster(parts as u32);
        }
    }
}
