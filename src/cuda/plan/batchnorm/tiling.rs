//! How to cut a tensor into slices of channels, and slices into blocks' parts.

use super::super::Gpu;
use crate::cuda::params::batchnorm::*;
use crate::problem::BatchNorm;
use bytemuck::Zeroable;

const THREADS: u64 = NORM_THREADS as u64;
/// A thread sums in float32, so it gets no more packets than keep that accurate.
pub const MAX_STEPS: u64 = 4096;
/// The passes' slices are up to 1 KB wide: enough for DRAM, with few coefficients for a block to work out.
const PASS_WIDTH: u64 = 64;

fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

impl Tiling {
    /// Shares each slice among at most `parts` blocks, in groups of `items` packets for each thread.
    pub fn split(mut self, parts: u64, items: u32) -> Self {
        let groups = self.all_groups(items);
        self.groups = groups.div_ceil(parts.max(1)) as u32;
        self.parts = groups.div_ceil(self.groups.into()) as u32;
        self
    }

    /// The groups in a slice.
    pub fn all_groups(&self, items: u32) -> u64 {
        self.packets.div_ceil(u64::from(self.loaders * items)).max(1)
    }
}

fn tiling(
    problem: &BatchNorm,
    slice_channels: u64,
    width: u64,
    pitch: u64,
    packets: u64,
    run: u64,
) -> Tiling {
    // With one channel to a slice, it does not matter which column a thread meets next.
    let single = slice_channels == 1;
    Tiling {
        width: width.into(),
        run: if single { 1 } else { run }.into(),
        gap: (pitch - width) as u32,
        packets,
        folds: 1,
        slice_channels: slice_channels.into(),
        slices: problem.channels.div_ceil(slice_channels) as u32,
        parts: 1,
        loaders: if single { THREADS } else { THREADS / width * width } as u32,
        ..Zeroable::zeroed()
    }
}

/// Single elements, with neighbouring threads along the input's fastest dimension.
pub fn strided(problem: &BatchNorm) -> Tiling {
    let even = |most: u64| problem.channels.div_ceil(problem.channels.div_ceil(most));
    let width = if problem.inner() == 1 { even(THREADS / 2) } else { 1 };
    tiling(problem, width, width, width, problem.positions() * width, 1)
}

fn is_aligned(problem: &BatchNorm) -> bool {
    let BatchNorm { input, output, residual, grad_output, grad_input, grad_residual, .. } = problem;
    [input, output, residual, grad_output, grad_input, grad_residual]
        .iter()
        .all(|tensor| tensor.address % 16 == 0)
}

/// The kernels count packets in 32 bits, with room to run past the end.
fn is_countable(packets: u64) -> bool {
    packets < (1 << 31) - (1 << 27)
}

/// The aligned packets that cover each row of a slice, if that leaves most of their lanes in use.
pub fn ragged(problem: &BatchNorm) -> Option<(Tiling, Ragged)> {
    let (lanes, inner, channels) = (16 / problem.dtype.size(), problem.inner(), problem.channels);
    let (pitch, has_mask) = (channels * inner, problem.mask.is_present());
    if lanes < 4
        || !(lanes..1 << 31).contains(&pitch)
        || !(is_aligned(problem) && problem.is_dense() && problem.has_dense_mask())
    {
        return None;
    }
    // The rows' leads repeat after so many, and a block takes a multiple of that at a time.
    let (phases, step) = (lanes / gcd(pitch, lanes), lanes / gcd(inner, lanes));
    let room = PASS_WIDTH.min(THREADS / phases) * lanes;
    let is_even = phases == 1 && step * inner <= room;
    let (step, most) =
        if is_even { (step, room / inner / step * step) } else { (1, ((room - (lanes - 1)) / inner).max(1)) };
    let cut_into = |slices: u64| {
        let slice_channels = channels.div_ceil(slices).next_multiple_of(step);
        let span = slice_channels * inner;
        let longest_lead = lanes - gcd(gcd(pitch, span), lanes);
        let width = (span + longest_lead).div_ceil(lanes);
        let mut tiling = tiling(problem, slice_channels, width, width, problem.outer() * width, inner);
        if slice_channels > 1 {
            tiling.loaders = (THREADS / width / phases * phases * width) as u32;
        }
        (tiling, span, width, longest_lead)
    };
    // A few more slices may keep more lanes busy. An edge costs about a packet.
    let fewest = channels.div_ceil(most);
    let (tiling, span, width, longest_lead) = (fewest..fewest + 4)
        .rev()
        .map(cut_into)
        .max_by_key(|&(tiling, span, width, _)| u64::from(tiling.loaders) * span / (width + 1))?;
    let wraps_twice = has_mask && (2..lanes).contains(&inner);
    if 3 * width * lanes > 4 * span || wraps_twice || !is_countable(tiling.packets * u64::from(tiling.slices))
    {
        return None;
    }
    let ragged = Ragged {
        inner: inner.into(),
        span: span as u32,
        pitch: pitch as u32,
        whole_packets: (problem.outer() * pitch / lanes) as u32,
        shares_packets: (longest_lead > 0).into(),
        mask_in_words: (inner.is_multiple_of(lanes) && problem.mask.address.is_multiple_of(4)).into(),
        unused: 0,
    };
    Some((tiling, ragged))
}

/// A problem whose tensors can all be read in the same packets.
pub struct Dense<'a> {
    problem: &'a BatchNorm,
    lanes: u64,
    inner: u64,
    /// The fewest channels that fill whole packets.
    step: u64,
}

impl<'a> Dense<'a> {
    /// Packets of 16 bytes.
    pub fn packets(problem: &'a BatchNorm) -> Option<Self> {
        Self::new(problem, 16 / problem.dtype.size())
            .filter(|_| is_aligned(problem) && !problem.mask.is_present())
    }

    /// Packets of one element.
    pub fn scalars(problem: &'a BatchNorm) -> Option<Self> {
        Self::new(problem, 1).filter(|_| problem.has_dense_mask())
    }

    fn new(problem: &'a BatchNorm, lanes: u64) -> Option<Self> {
        let (inner, elements) = (problem.inner(), problem.positions() * problem.channels);
        let countable = elements > 0 && is_countable(elements / lanes);
        (countable && problem.is_dense()).then(|| Self {
            problem,
            lanes,
            inner,
            step: lanes / gcd(inner, lanes),
        })
    }

    /// Slices of `channels`, if a block's threads cover a row of one and its scratch holds their coefficients.
    fn sliced(&self, channels: u64, folds: u64) -> Option<Tiling> {
        let Self { problem, lanes, inner, step } = *self;
        let (elements, row) = (problem.positions() * problem.channels, problem.channels * inner);
        let whole_packets = elements / lanes;
        let (tiling, tail_slice, tail_thread) = if channels >= problem.channels && folds == 1 {
            // One slice is the whole tensor, so rows can be taken together until they fill whole packets.
            let width = if problem.channels == 1 { 1 } else { row / gcd(row, lanes) };
            let whole = tiling(problem, problem.channels, width, width, whole_packets, inner);
            (whole, 0, whole_packets % u64::from(whole.loaders.max(1)))
        } else if (problem.channels * folds).is_multiple_of(step) {
            let (width, pitch) = (channels * inner / lanes, row * folds / lanes);
            let mut sliced =
                tiling(problem, channels, width, pitch, problem.outer().div_ceil(folds) * width, inner);
            sliced.slices = (problem.channels * folds).div_ceil(channels) as u32;
            (sliced, whole_packets % pitch / width, whole_packets % pitch % width)
        } else {
            return None;
        };
        let fits = tiling.loaders > 0 && u64::from(tiling.slice_channels.value) <= THREADS * lanes / 2;
        fits.then_some(Tiling {
            folds: folds as u32,
            whole_packets: whole_packets as u32,
            tail: (elements % lanes) as u32,
            tail_slice: tail_slice as u32,
            tail_thread: tail_thread as u32,
            ..tiling
        })
    }

    /// Slices as even as they can be, at most `width` packets wide unless the narrowest is wider.
    fn up_to(&self, width: u64, folds: u64) -> Option<Tiling> {
        let most = (width * self.lanes / self.inner / self.step).max(1);
        let steps = (self.problem.channels * folds).div_ceil(self.step);
        self.sliced(steps.div_ceil(steps.div_ceil(most)) * self.step, folds)
            .or_else(|| self.sliced(u64::MAX, 1))
    }

    pub fn for_passes(&self, slots: u64) -> Option<Tiling> {
        self.folded(if self.lanes == 1 { THREADS / 2 } else { PASS_WIDTH }, slots)
    }

    /// Each of the writing pass's short blocks works out its slice's coefficients, so its slices are narrower:
    /// a channel for each thread at most, and two cache lines where rows divide into those.
    pub fn for_writing(&self, slots: u64, backward: bool) -> Option<Tiling> {
        const TWO_LINES: u64 = 16;
        let divides = self.inner == 1 && self.problem.channels.is_multiple_of(TWO_LINES * self.lanes);
        // Backward, 16-bit types have too few blocks on an SM for that.
        let narrow = divides && !(backward && self.lanes == 8);
        self.folded(if narrow { TWO_LINES } else { PASS_WIDTH.min(THREADS * self.inner / self.lanes) }, slots)
    }

    /// It folds rows only if each fold can have one of a channel's `slots`.
    fn folded(&self, width: u64, slots: u64) -> Option<Tiling> {
        let (channels, outer) = (self.problem.channels, self.problem.outer());
        let folds = self.step / gcd(channels, self.step);
        let may_fold = folds <= slots.min(outer) && channels * folds < 1 << 31;
        self.up_to(width, 1).or_else(|| self.up_to(width, folds).filter(|_| may_fold))
    }

    /// The tiling and the number of teams with which the resident kernel should be fastest.
    pub fn for_resident(&self, gpu: &Gpu, chip: &Chip) -> Option<(Tiling, u64)> {
        let mut best: Option<(f64, Tiling, u64)> = None;
        let mut previous = 0;
        for width in [256, 128, 64, 32, 16, 8, 4] {
            let Some(whole) = self.up_to(width, 1).filter(|tiling| tiling.slices != previous) else {
                continue;
            };
            previous = whole.slices;
            let most_teams = u64::from(whole.slices).min(chip.sms);

            // Each count of parts is tried once, with as many teams as it allows, and no more parts than groups.
            let mut teams = (chip.sms / whole.all_groups(chip.items)).clamp(1, most_teams) - 1;
            while teams < most_teams {
                teams = (chip.sms / (chip.sms / (teams + 1))).min(most_teams);
                let tiling = whole.split((chip.sms / teams).min(chip.most_parts), chip.items);
                let cost = chip.cost(gpu, &tiling, teams);
                let accurate = u64::from(tiling.groups) * u64::from(chip.items) <= MAX_STEPS;
                if accurate && best.is_none_or(|(least, ..)| cost < least) {
                    best = Some((cost, tiling, teams));
                }
            }
        }
        best.map(|(_, tiling, teams)| (tiling, teams))
    }
}

/// What the resident kernel has to work with.
pub struct Chip {
    pub sms: u64,
    pub most_parts: u64,
    /// Packets of each tensor in a group.
    pub items: u32,
    /// Groups that a block holds in registers and shared memory.
    pub held_groups: u32,
    /// The tensors that are read or written only once.
    pub streams: u32,
}

impl Chip {
    /// An estimate of the time, as the bytes that DRAM would move in it. The constants are fitted on an H200.
    fn cost(&self, gpu: &Gpu, tiling: &Tiling, teams: u64) -> f64 {
        /// One SM draws at most this share of the bandwidth.
        const SM_SHARE: f64 = 1.0 / 90.0;
        /// The time between the two phases, for a block that is alone, each hop of an exchange, and each channel.
        const PAUSE: f64 = 6e6;
        const HOP: f64 = 3e6;
        const CHANNEL: f64 = 16e3;
        let packet_bytes = f64::from(tiling.loaders * 16);
        let group_bytes = packet_bytes * f64::from(GROUP_PACKETS);
        let moved =
            f64::from(tiling.groups) * packet_bytes * f64::from(GROUP_PACKETS + self.streams * self.items);
        let again = f64::from(tiling.groups.saturating_sub(self.held_groups)) * group_bytes;
        // A narrow slice wastes DRAM bursts, and one that cuts through lines or sectors moves them twice.
        // Teams on neighbouring slices make up for some of that.
        let row_bytes = f64::from(tiling.width.value) * 16.0;
        let narrow = (52.0 / (row_bytes * (teams.min(9) as f64).sqrt())).powi(2);
        let ragged = match (tiling.width.value | tiling.gap).trailing_zeros() {
            _ if teams == u64::from(tiling.slices) && again == 0.0 => 0.0,
            0 => 256.0,
            1 | 2 => 64.0,
            _ => 0.0,
        };
        let waste = if tiling.slices == 1 { 1.0 } else { 1.0 + narrow + ragged / row_bytes };
        let hops = match tiling.parts {
            1 => 0.0,
            parts if parts * tiling.slice_channels.value <= 2 * NORM_THREADS => 1.0,
            _ => 2.0,
        };
        let round = |teams: u64| {
            let blocks = (teams * u64::from(tiling.parts)) as f64;
            // About half of L2 still holds what was read last, and serves it at a third of the cost.
            let cached = again.min(gpu.l2_bytes as f64 / 2.0 / blocks);
            let each = moved + again - cached * 2.0 / 3.0;
            each * blocks.max(1.0 / SM_SHARE) * waste
                + PAUSE
                + hops * HOP
                + f64::from(tiling.slice_channels.value) * CHANNEL
        };
        let (full, rest) = (u64::from(tiling.slices) / teams, u64::from(tiling.slices) % teams);
        full as f64 * round(teams) + if rest > 0 { round(rest) } else { 0.0 }
    }
}
