//! One plain launch, in which a block or a cluster takes whole channels. It needs no workspace.

use super::teams::is_fused;
use super::tiling::{is_aligned, is_countable};
use super::{Planner, has_short_slices, is_small, needs_sums, plan_with};
use crate::cuda::kernels;
use crate::cuda::params::batchnorm::*;
use crate::cuda::params::common::MOST_CLUSTER_BLOCKS;
use crate::cuda::plan::strategy::{Context, Strategy};
use crate::cuda::plan::{Gpu, MAX_BLOCKS, Schedule};
use crate::problem::BatchNorm;

const MEMBERS: u64 = WHOLE_MEMBERS as u64;
/// As many as have room for their registers.
const THREADS_IN_SM: u64 = 640;
const ITEMS: u64 = WHOLE_PACKETS as u64;
/// A thread sums about a shift that is not its own, so it gets few values.
const MOST_BATCHES: u64 = 16;

pub const STRATEGY: Strategy<BatchNorm> = Strategy {
    name: "whole",
    preferred: is_preferred,
    plan: |problem, cx, plan| {
        // Reading a small tensor through its strides costs less than a launch that copies it.
        needs_sums(problem)
            .then(|| plan_with(problem, cx, plan, !is_small(problem), |planner, _| planner.whole()))?
    },
};

fn is_preferred(problem: &BatchNorm, cx: &Context) -> bool {
    let (tuning, size) = (&cx.tuning.batchnorm, problem.dtype.size());
    let is_light = problem.elements() * size <= tuning.whole_max_bytes;
    let is_quick = |layout: Layout| {
        let has_planes = layout.form.spread < layout.form.lanes;
        let has_lone_planes = has_planes && layout.columns.log_parts == 0;
        let most_waves = if has_lone_planes { tuning.whole_max_plane_waves } else { is_light.into() };
        let most_batches = if has_lone_planes && size == 2 { 2 } else { 1 };
        let is_brief =
            (layout.columns.batches <= most_batches || is_small(problem)) && layout.waves <= most_waves;
        // Short planes and narrow types gain most from whole packets.
        let needs_packets = size == 2 || problem.inner() * size <= tuning.whole_max_plane_bytes;
        let suits_planes =
            (needs_packets && has_short_slices(problem, tuning)) || beats_resident(problem, &layout, cx);
        is_brief || (has_planes && suits_planes)
    };
    Layout::new(problem, cx.gpu).is_some_and(is_quick)
}

/// Whether planes are quicker in many short blocks than in the resident kernel's few rounds.
fn beats_resident(problem: &BatchNorm, layout: &Layout, cx: &Context) -> bool {
    let (tuning, size) = (&cx.tuning.batchnorm, problem.dtype.size());
    let (bytes, packets) = (problem.elements() * size, u64::from(layout.columns.packets));
    let is_light = bytes <= tuning.whole_light_planes_bytes && packets <= 2 * tuning.whole_narrow_packets;
    let has_long_planes = problem.inner() >= tuning.whole_narrow_long_plane;
    let is_narrow = size == 2
        && packets <= tuning.whole_narrow_packets
        && (has_long_planes || bytes <= tuning.whole_narrow_planes_bytes);
    let fills_card = 2 * layout.blocks >= cx.gpu.sms.into() && problem.max_sms == 0;
    (is_light || is_narrow) && size < 8 && fills_card && !is_fused(problem)
}

/// How the threads reach their elements.
struct Form {
    name: &'static str,
    /// Elements in a packet, and channels.
    lanes: u64,
    spread: u64,
}

impl Form {
    fn of(problem: &BatchNorm) -> Option<Self> {
        let (lanes, inner) = (16 / problem.dtype.size(), problem.inner());
        let in_packets = problem.is_dense()
            && is_aligned(problem)
            && !problem.mask.is_present()
            && is_countable(problem.elements() / lanes);
        if in_packets && inner.is_multiple_of(lanes) {
            Some(Self { name: "_planes", lanes, spread: 1 })
        } else if in_packets && inner == 1 && problem.channels.is_multiple_of(lanes) {
            Some(Self { name: "_rows", lanes, spread: lanes })
        } else {
            None
        }
    }
}

/// The blocks of such a launch.
struct Layout {
    form: Form,
    columns: Columns,
    threads: u64,
    blocks: u64,
    /// How often they fill the card.
    waves: u64,
}

/// How the threads of a block, and the blocks of a cluster, share `count` columns of so many `packets`.
struct Team {
    width: u64,
    members: u64,
    parts: u64,
}

impl Team {
    fn new(problem: &BatchNorm, gpu: &Gpu, form: &Form, count: u64, packets: u64) -> Self {
        let sms = u64::from(gpu.sms);
        let most_parts = if gpu.clusters && problem.max_sms == 0 { MOST_CLUSTER_BLOCKS.into() } else { 1 };
        let wanted = packets.div_ceil(ITEMS).next_power_of_two().max(form.spread);
        // Two smaller blocks share an SM, and one reads while the other adds up its sums.
        let has_many_planes = form.spread == 1 && problem.dtype.size() == 2 && count > sms;
        if has_many_planes && packets <= MEMBERS / 2 * ITEMS * MOST_BATCHES {
            return Self { width: 1, members: wanted.min(MEMBERS / 2), parts: 1 };
        }
        // Threads with several channels have many sums to shuffle, which more SMs do sooner.
        let prefers_cluster = form.spread > 1 && most_parts > 1;
        let most_threads = if prefers_cluster { MEMBERS / 2 } else { MEMBERS };

        // Neighbouring threads take neighbouring columns if those are neighbours in memory: as many as
        // leave each thread one batch and each SM a block, and a whole sector if they can.
        let widest = if problem.inner() == 1 { u64::from(MOST_CLUSTER_CHANNELS) / form.spread } else { 1 };
        let sector = 32 / (form.lanes * problem.dtype.size());
        let suits = |width: u64| {
            let parts = (width * wanted / most_threads).max(1);
            let fills_card = count.div_ceil(width) * parts * 2 > sms;
            width * wanted <= MEMBERS * most_parts && (fills_card || width <= sector)
        };
        let mut width = widest.min(count.next_power_of_two());
        while width > 1 && !suits(width) {
            width /= 2;
        }
        let threads = (width * wanted / most_parts).clamp(most_threads, MEMBERS);
        let members = wanted.min(threads / width);
        Self { width, members, parts: (wanted / members).min(most_parts) }
    }
}

impl Layout {
    fn new(problem: &BatchNorm, gpu: &Gpu) -> Option<Self> {
        let form = Form::of(problem)?;
        let run = problem.inner() * form.spread / form.lanes;
        let (in_sample, packets) = (problem.channels / form.spread, problem.outer() * run);
        let count = problem.samples * in_sample;
        if packets == 0 || count == 0 {
            return None;
        }
        let Team { width, members, parts } = Team::new(problem, gpu, &form, count, packets);
        let batches = packets.div_ceil(parts * members * ITEMS);
        let sms = u64::from(gpu.sms);
        let to_fill = (count * members / sms).next_power_of_two().clamp(32, 128);
        let all_members = if parts > 1 { width * members } else { to_fill.max(width * members) };
        let in_block = all_members / members;
        let blocks = count.div_ceil(in_block) * parts;
        if batches > MOST_BATCHES || blocks > MAX_BLOCKS {
            return None;
        }
        let threads = all_members + (in_block * form.spread).next_multiple_of(32);
        let waves = blocks.div_ceil(sms * (THREADS_IN_SM / threads));
        let columns = Columns {
            in_sample: in_sample.into(),
            run: run.into(),
            gap: ((in_sample - 1) * run) as u32,
            sample_packets: (in_sample * packets) as u32,
            count: count as u32,
            packets: packets as u32,
            log_width: width.ilog2(),
            log_members: members.ilog2(),
            log_parts: parts.ilog2(),
            batches: batches as u32,
            in_block: in_block as u32,
            first_clerk: all_members as u32,
            positions: problem.positions() as f64,
            share: 1.0 / problem.positions() as f64,
        };
        Some(Self { form, columns, threads, blocks, waves })
    }
}

impl Planner<'_> {
    fn whole(&mut self) -> Option<()> {
        let problem = self.problem;
        let Layout { form, columns, threads, blocks, .. } = Layout::new(problem, self.gpu)?;
        self.p.columns = columns;
        let kernel = kernels::BATCHNORM_WHOLE.variant(&[self.direction(), self.type_name(), form.name]);
        let launch = self.push(kernel, blocks);
        launch.threads = threads as u32;
        if columns.log_parts > 0 {
            let parts = 1 << columns.log_parts;
            launch.schedule = Schedule::Cluster(parts);
            // Three sums from each block, for each channel.
            launch.shared_bytes = parts * MOST_CLUSTER_CHANNELS * 3 * 8;
        }
        Some(())
    }
}
