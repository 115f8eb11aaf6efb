//! Teams of blocks that keep slices on the chip between the sums and the result.

use super::parameters::{has_extras, is_backward};
use super::tiling::{Dense, MAX_STEPS, gcd};
use super::{Planner, SumSpace, has_good_slices, plan_with};
use crate::cuda::kernels;
use crate::cuda::params::batchnorm::*;
use crate::cuda::params::team::{CLEAR_THREADS, Stripes};
use crate::cuda::plan::strategy::{Context, Strategy};
use crate::cuda::plan::tuning::TUNING;
use crate::cuda::plan::{Arena, Gpu, Launch};
use crate::problem::{Activation, BatchNorm, DType, Stage};

const GROUP_BYTES: u32 = GROUP_PACKETS * NORM_THREADS * 16;
/// Few blocks clear the slots, since the resident kernel cannot start on their SMs meanwhile.
const SLOTS_CLEARED_BY_BLOCK: u64 = 8 * CLEAR_THREADS as u64;

pub const STRATEGY: Strategy<BatchNorm> = Strategy {
    name: "resident",
    preferred: is_preferred,
    plan: |problem, cx, plan| {
        serves(problem, cx.gpu)
            .then(|| plan_with(problem, cx, plan, true, |planner, arena| planner.resident(arena)))?
    },
};

fn is_preferred(problem: &BatchNorm, cx: &Context) -> bool {
    // A slice that is narrower than a cache line wastes DRAM's bursts.
    let run_bytes = problem.inner() * problem.dtype.size();
    let row_bytes = problem.channels * run_bytes;
    let slice_bytes = problem.outer() * if row_bytes < 256 { row_bytes } else { run_bytes.max(128) };
    let held_bytes = slice_bytes * if is_backward(problem) { 2 } else { 1 };
    let mostly_fits = held_bytes <= cx.tuning.batchnorm.resident_max_bytes_per_sm * u64::from(cx.gpu.sms);
    // Backward, the passes choose the other activations for each packet.
    let is_favoured = matches!(problem.activation, Activation::None | Activation::Relu);
    let beats_passes = mostly_fits || (is_backward(problem) && !is_favoured) || problem.max_sms != 0;
    beats_passes && has_good_slices(problem, &cx.tuning.batchnorm)
}

fn serves(problem: &BatchNorm, gpu: &Gpu) -> bool {
    let is_whole_call = matches!(problem.stage, Stage::Forward | Stage::Backward) && problem.training;
    let writes = problem.output.is_present() || problem.grad_input.is_present();
    let takes_extras =
        matches!(problem.activation, Activation::None | Activation::Relu | Activation::LeakyRelu(_));
    let has_fusion = takes_extras || !has_extras(problem);
    let has_room = gpu.shared_bytes >= 2 * GROUP_BYTES;
    is_whole_call && writes && has_fusion && has_room && problem.dtype != DType::F64
}

impl Planner<'_> {
    fn resident(&mut self, arena: &mut Arena) -> Option<()> {
        let Self { problem, gpu, backward, .. } = *self;
        let dense = Dense::packets(problem)?;
        let space = SumSpace::new(problem, arena);
        let most_parts =
            space.slots_per_channel.checked_sub(SHARED_SLOTS.into()).filter(|&parts| parts > 0)?;
        let lanes = 16 / problem.dtype.size() as u32;
        // Three floats for each lane, a count for each thread, and a little for the warps' totals and the parts.
        let scratch_bytes = NORM_THREADS * (12 * lanes + 4) + 1536;
        let ring = (gpu.shared_bytes - scratch_bytes) / GROUP_BYTES;
        let extra_tensors =
            u32::from(problem.residual.is_present()) + u32::from(problem.grad_residual.is_present());
        let fused = problem.activation != Activation::None || extra_tensors > 0;
        let register_groups = if lanes == 4 { REGISTER_GROUPS_WIDE } else { REGISTER_GROUPS_NARROW };
        let chip = Chip {
            sms: self.capped(gpu.sms.into()),
            most_parts: most_parts.min(MOST_TEAM_BLOCKS.into()),
            items: GROUP_PACKETS / if backward { 2 } else { 1 },
            held_groups: ring + register_groups - u32::from(fused),
            streams: 1 + extra_tensors,
        };
        let (tiling, teams) = chip.best_cut(gpu, &dense)?;
        let tiling = self.deal(tiling, &chip, teams);
        self.p.tiling = tiling;
        self.p.teams = teams.into();
        self.p.relays = relays(&tiling).into();
        self.p.position_share = 1.0 / problem.positions() as f64;
        self.p.slots = space.slots;
        self.p.ring_groups = ring.min(tiling.groups);
        // A lone team's backward pass needs all of L2 for what it reads again.
        self.p.prefetch_groups = if backward && teams == 1 { 0 } else { tiling.groups.min(2) };
        self.p.stagger_nanoseconds = stagger_nanoseconds(&tiling, teams);
        let module = if backward { &kernels::BATCHNORM_BACKWARD } else { &kernels::BATCHNORM_FORWARD };
        let kernel = module.variant(&[self.type_name(), if fused { "_fused" } else { "" }]);
        if tiling.parts > 1 {
            self.clear_slots(teams);
        }
        self.push(kernel, teams * u64::from(tiling.parts)).shared_bytes = self.p.ring_groups * GROUP_BYTES;
        Some(())
    }

    /// Deals a strip's packets to its bands. Where a block's row of packets is not whole cache lines, the bands take
    /// turns after each row, so that all of a block's rows lie alike in their lines.
    fn deal(&mut self, mut tiling: Tiling, chip: &Chip, teams: u64) -> Tiling {
        const LINE: u64 = 8;
        let (width, loaders) = (u64::from(tiling.width.value), u64::from(tiling.loaders));
        let (period, multiple) = (width * LINE / gcd(width, LINE), LINE / gcd(loaders, LINE));
        let most_bands = (chip.sms / teams).min(chip.most_parts).min(tiling.all_groups(chip.items));
        let bands = most_bands / multiple * multiple;
        let can_align = tiling.gap == 0 && multiple > 1 && 2 * period <= loaders;
        let groups = tiling.all_groups(chip.items).div_ceil(bands.max(1));
        let keeps_pace = bands > 0 && 16 * groups <= 17 * u64::from(tiling.groups);
        if can_align && keeps_pace {
            (tiling.bands, tiling.parts, tiling.groups) = (bands as u32, bands as u32, groups as u32);
            (self.p.band_step, self.p.item_step) = (tiling.loaders, tiling.bands * tiling.loaders);
            self.p.line_period = period.into();
        } else {
            (self.p.band_step, self.p.item_step) = (chip.items * tiling.loaders, tiling.loaders);
            self.p.line_period = 1.into();
        }
        tiling
    }

    /// Clears the channels' slots and the teams' rolls. Those fit behind, since there is room for sums in float64.
    fn clear_slots(&mut self, teams: u64) {
        let each = u64::from(self.p.tiling.parts + SHARED_SLOTS);
        let slots = self.problem.statistics() * each;
        self.p.roll = self.p.slots + slots * u64::from(EXCHANGE_SLOT_BYTES);
        let blocks = self.capped(slots.div_ceil(SLOTS_CLEARED_BY_BLOCK));
        let p = Stripes {
            address: self.p.slots,
            pitch: 0,
            blocks: blocks.into(),
            packets: (slots + teams * each) as u32,
            unused: 0,
        };
        self.launches.push(Launch::new(
            kernels::COMMON_CLEAR.variant(&["stripes"]),
            blocks,
            CLEAR_THREADS,
            &p,
        ));
    }
}

/// Teams that are out of step lose some time at both ends, and gain some in each round that keeps the memory busy.
fn stagger_nanoseconds(tiling: &Tiling, teams: u64) -> u32 {
    let tuning = &TUNING.batchnorm;
    let rounds = u64::from(tiling.slices).div_ceil(teams);
    let pays = teams > 1 && rounds >= tuning.stagger_min_rounds && tiling.groups >= tuning.stagger_min_groups;
    let all = (rounds * tuning.stagger_round_nanoseconds).min(tuning.stagger_most_nanoseconds);
    if pays { (all / teams) as u32 } else { 0 }
}

/// Whether a block would take longer to read all of its team's sums than a second hop takes.
fn relays(tiling: &Tiling) -> bool {
    tiling.parts > 1 && tiling.parts * tiling.slice_channels.value > 2 * NORM_THREADS
}

/// What the resident kernel has to work with.
struct Chip {
    sms: u64,
    most_parts: u64,
    /// Packets of each tensor in a group.
    items: u32,
    /// Groups that a block holds in registers and shared memory.
    held_groups: u32,
    /// The tensors that are read or written only once.
    streams: u32,
}

/// The time between the two phases, for a block that is alone, and for each of its channels.
const PAUSE: f64 = 6e6;
const CHANNEL: f64 = 16e3;

impl Chip {
    /// The tiling and the number of teams that should be fastest.
    fn best_cut(&self, gpu: &Gpu, dense: &Dense) -> Option<(Tiling, u64)> {
        let mut least = f64::INFINITY;
        let mut best = None;
        let mut previous = 0;
        for width in [256, 128, 64, 32, 16, 8, 4] {
            let whole = dense.up_to(width, 1).or_else(|| dense.in_strips(width));
            let Some(whole) = whole.filter(|tiling| tiling.all_strips() != previous) else { continue };
            previous = whole.all_strips();
            let strips = whole.strips.value;
            let most_bands = self.most_parts / u64::from(strips);
            let each_packet = f64::from(16 * (GROUP_PACKETS / self.items + self.streams));
            let traffic = whole.all_strips() as f64 * whole.packets as f64 * each_packet;
            let each_round = PAUSE + f64::from(whole.slice_channels.value) * CHANNEL;
            let groups = whole.all_groups(self.items);

            // Each count of parts is tried once, with as many teams as it allows. Fewer teams take more
            // rounds, so the search ends when those alone cost too much.
            let sms = if most_bands == 0 { 0 } else { self.sms as u32 / strips };
            let mut teams = whole.slices.min(sms);
            while teams > 0 && traffic + f64::from(whole.slices.div_ceil(teams)) * each_round < least {
                let bands = u64::from(sms / teams);
                let tiling = whole.split(bands.min(most_bands), self.items);
                let cost = self.cost(gpu, &tiling, teams.into());
                let is_accurate = u64::from(tiling.groups) * u64::from(self.items) <= MAX_STEPS;
                if is_accurate && cost < least {
                    least = cost;
                    best = Some((tiling, teams.into()));
                }
                if bands >= groups.min(most_bands) {
                    break;
                }
                teams = sms / (sms / teams + 1);
            }
        }
        best
    }

    /// An estimate of the time, as the bytes that DRAM would move in it. The constants are fitted on an H100 and an H200.
    fn cost(&self, gpu: &Gpu, tiling: &Tiling, teams: u64) -> f64 {
        /// One SM draws at most this share of the bandwidth.
        const SM_SHARE: f64 = 1.0 / 90.0;
        /// Each hop of an exchange.
        const HOP: f64 = 3e6;
        /// Each further turn that a block's threads need to go through a slice's channels.
        const TURN: f64 = 10e6;
        /// Between a lone team's slices, no other team keeps the memory busy.
        const LONE_PAUSE: f64 = 2e6;
        let packet_bytes = f64::from(tiling.loaders * 16);
        let group_bytes = packet_bytes * f64::from(GROUP_PACKETS);
        let moved =
            f64::from(tiling.groups) * packet_bytes * f64::from(GROUP_PACKETS + self.streams * self.items);
        let again = f64::from(tiling.groups.saturating_sub(self.held_groups)) * group_bytes;
        // A narrow slice wastes DRAM bursts, and one that cuts through lines or sectors moves them twice.
        // Teams on neighbouring slices make up for some of that.
        let row_bytes = f64::from(tiling.width.value) * 16.0;
        let narrow = (52.0 / (row_bytes * (teams as f64).clamp(1.2, 9.0).sqrt())).powi(2);
        let is_one_round = teams == u64::from(tiling.slices);
        let is_forward = self.items == GROUP_PACKETS;
        let ragged = match (tiling.width.value | tiling.gap).trailing_zeros() {
            _ if is_one_round && again == 0.0 => 0.0,
            0 if is_one_round && is_forward => 96.0,
            0 if is_one_round => 48.0,
            0 => 256.0,
            1 | 2 if is_one_round => 8.0,
            1 | 2 => 64.0,
            _ => 0.0,
        };
        let waste = if tiling.slices == 1 { 1.0 } else { 1.0 + narrow + ragged / row_bytes };
        let hops = match tiling.parts {
            1 => 0.0,
            _ if relays(tiling) => 2.0,
            _ => 1.0,
        };
        let turns = f64::from((tiling.slice_channels.value - 1) / NORM_THREADS);
        let round = |teams: u64| {
            let blocks = (teams * u64::from(tiling.parts)) as f64;
            // About half of L2 still holds what was read last, and serves it at a third of the cost.
            let cached = again.min(gpu.l2_bytes as f64 / 2.0 / blocks);
            let each = moved + again - cached * 2.0 / 3.0;
            each * blocks.max(1.0 / SM_SHARE) * waste
                + PAUSE
                + hops * HOP
                + turns * TURN
                + f64::from(tiling.slice_channels.value) * CHANNEL
        };
        let (full, rest) = (u64::from(tiling.slices) / teams, u64::from(tiling.slices) % teams);
        let idle = if teams == 1 && full > 1 { full as f64 * LONE_PAUSE } else { 0.0 };
        idle + full as f64 * round(teams) + if rest > 0 { round(rest) } else { 0.0 }
    }
}
