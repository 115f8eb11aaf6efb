//! How to cut a tensor into slices of channels, and slices into blocks' parts.

use crate::cuda::params::batchnorm::*;
use crate::problem::BatchNorm;
use bytemuck::Zeroable;

const THREADS: u64 = NORM_THREADS as u64;
/// A thread sums in float32, so it gets no more packets than keep that accurate.
pub const MAX_STEPS: u64 = 4096;
/// The passes' slices are up to 1 KB wide: enough for DRAM, with few coefficients for a block to work out.
const PASS_WIDTH: u64 = 64;

pub fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

impl Tiling {
    /// Shares each strip among at most `bands` blocks, in groups of `items` packets for each thread.
    pub fn split(mut self, bands: u64, items: u32) -> Self {
        let groups = self.all_groups(items);
        self.groups = groups.div_ceil(bands.max(1)) as u32;
        self.bands = groups.div_ceil(self.groups.into()) as u32;
        self.parts = self.bands * self.strips.value;
        self
    }

    /// Of all slices.
    pub fn all_strips(&self) -> u64 {
        u64::from(self.slices) * u64::from(self.strips.value)
    }

    /// The groups in a strip.
    pub fn all_groups(&self, items: u32) -> u64 {
        self.packets.div_ceil(u64::from(self.loaders * items)).max(1)
    }
}

/// Dense tensors in memory order.
#[derive(Clone, Copy)]
struct Extents {
    samples: u64,
    outer: u64,
    channels: u64,
    inner: u64,
}

impl Extents {
    fn of(problem: &BatchNorm) -> Self {
        Self {
            samples: problem.samples,
            outer: problem.outer(),
            channels: problem.channels,
            inner: problem.inner(),
        }
    }

    /// Samples that are one row each make one long row, unless each has its own mask.
    fn joined(problem: &BatchNorm) -> Self {
        let extents = Self::of(problem);
        let joins = extents.outer == 1 && !problem.mask.is_present();
        if joins { Self { samples: 1, channels: problem.statistics(), ..extents } } else { extents }
    }

    fn sample_elements(self) -> u64 {
        self.outer * self.channels * self.inner
    }
}

/// Cuts `channels` of each of so many `samples`.
fn tiling(
    (samples, channels): (u64, u64),
    slice_channels: u64,
    width: u64,
    pitch: u64,
    packets: u64,
    run: u64,
) -> Tiling {
    // With one channel to a slice, it does not matter which column a thread meets next.
    let single = slice_channels == 1;
    let run = if single { 1 } else { run };
    Tiling {
        width: width.into(),
        strips: 1.into(),
        run: run.into(),
        reach: run.into(),
        slice_width: width as u32,
        period: (slice_channels * run) as u32,
        gap: (pitch - width) as u32,
        packets,
        folds: 1,
        slice_channels: slice_channels.into(),
        sample_slices: channels.div_ceil(slice_channels).into(),
        channels: channels as u32,
        slices: (samples * channels.div_ceil(slice_channels)) as u32,
        loaders: if single { THREADS } else { THREADS / width * width } as u32,
        ..Zeroable::zeroed()
    }
}

pub fn is_aligned(problem: &BatchNorm) -> bool {
    let BatchNorm { input, output, residual, grad_output, grad_input, grad_residual, .. } = problem;
    [input, output, residual, grad_output, grad_input, grad_residual]
        .iter()
        .all(|tensor| tensor.address % 16 == 0)
}

/// The kernels count packets in 32 bits, with room to run past the end.
pub fn is_countable(packets: u64) -> bool {
    packets < (1 << 31) - (1 << 27)
}

/// The aligned packets that cover each row of a slice, if that leaves most of their lanes in use.
pub fn ragged(problem: &BatchNorm) -> Option<(Tiling, Ragged)> {
    let Extents { samples, outer, channels, inner } = Extents::joined(problem);
    let lanes = 16 / problem.dtype.size();
    let (pitch, has_mask) = (channels * inner, problem.mask.is_present());
    if lanes < 4
        || samples > 1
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
        let mut tiling = tiling((1, channels), slice_channels, width, width, outer * width, inner);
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
        whole_packets: (outer * pitch / lanes) as u32,
        shares_packets: (longest_lead > 0).into(),
        mask_in_words: (inner.is_multiple_of(lanes) && problem.mask.address.is_multiple_of(4)).into(),
        unused: 0,
    };
    Some((tiling, ragged))
}

/// A problem whose tensors can all be read in the same packets.
pub struct Dense {
    extents: Extents,
    lanes: u64,
    /// The fewest channels that fill whole packets.
    step: u64,
}

impl Dense {
    /// Packets of 16 bytes.
    pub fn packets(problem: &BatchNorm) -> Option<Self> {
        Self::new(problem, 16 / problem.dtype.size())
            .filter(|_| is_aligned(problem) && !problem.mask.is_present())
    }

    fn new(problem: &BatchNorm, lanes: u64) -> Option<Self> {
        let (extents, elements) = (Extents::joined(problem), problem.elements());
        let countable = elements >= lanes && is_countable(elements / lanes);
        let samples_are_packets = extents.samples == 1 || extents.sample_elements().is_multiple_of(lanes);
        let step = lanes / gcd(extents.inner, lanes);
        (countable && samples_are_packets && problem.is_dense()).then_some(Self { extents, lanes, step })
    }

    /// Slices of `channels`, if a block's threads cover a row of one and its scratch holds their coefficients.
    fn sliced(&self, channels: u64, folds: u64) -> Option<Tiling> {
        let Self { extents, lanes, step } = *self;
        let Extents { samples, outer, inner, .. } = extents;
        let (elements, row) = (extents.sample_elements(), extents.channels * inner);
        let whole_packets = elements / lanes;
        let to_cut = (samples, extents.channels * folds);
        let (tiling, tail_slice, tail_thread) = if channels >= extents.channels && folds == 1 {
            // One slice is the whole sample, so rows can be taken together until they fill whole packets.
            let width = if extents.channels == 1 { 1 } else { row / gcd(row, lanes) };
            let whole = tiling(to_cut, extents.channels, width, width, whole_packets, inner);
            (whole, 0, whole_packets % u64::from(whole.loaders.max(1)))
        } else if (extents.channels * folds).is_multiple_of(step) {
            let (width, pitch) = (channels * inner / lanes, row * folds / lanes);
            let sliced = tiling(to_cut, channels, width, pitch, outer.div_ceil(folds) * width, inner);
            (sliced, whole_packets % pitch / width, whole_packets % pitch % width)
        } else {
            return None;
        };
        let fits = tiling.loaders > 0 && u64::from(tiling.slice_channels.value) <= THREADS * lanes / 2;
        fits.then_some(Tiling {
            entries: tiling.loaders * lanes as u32 / tiling.slice_channels.value,
            folds: folds as u32,
            sample_packets: whole_packets as u32,
            whole_packets: (samples * whole_packets) as u32,
            tail: (elements % lanes) as u32,
            tail_slice: tail_slice as u32,
            tail_thread: tail_thread as u32,
            ..tiling
        })
    }

    /// The narrowest slices, in strips of at most `width` packets that keep the most threads busy.
    pub fn in_strips(&self, width: u64) -> Option<Tiling> {
        let Self { extents, lanes, step } = *self;
        let Extents { samples, outer, channels, inner } = extents;
        let (slice_width, pitch) = (step * inner / lanes, channels * inner / lanes);
        if step == 1 || !channels.is_multiple_of(step) || step * inner >= 1 << 30 {
            return None;
        }
        let fewest = slice_width.div_ceil(width);
        let widths = (fewest..fewest + fewest.min(3)).rev().map(|strips| slice_width.div_ceil(strips));
        // Whole rows of a strip fill a block, so a gain of a few threads is not worth more strips.
        let width = widths.max_by_key(|width| THREADS / width * width / 32)?;
        let (whole_packets, reach) = (extents.sample_elements() / lanes, inner.min(width * lanes));
        Some(Tiling {
            strips: slice_width.div_ceil(width).into(),
            reach: reach.into(),
            slice_width: slice_width as u32,
            period: (width * lanes) as u32,
            entries: (THREADS / width * reach) as u32,
            sample_packets: whole_packets as u32,
            whole_packets: (samples * whole_packets) as u32,
            ..tiling((samples, channels), step, width, pitch, outer * width, inner)
        })
    }

    /// Slices as even as they can be, at most `width` packets wide unless the narrowest is wider.
    pub fn up_to(&self, width: u64, folds: u64) -> Option<Tiling> {
        let most = (width * self.lanes / self.extents.inner / self.step).max(1);
        let steps = (self.extents.channels * folds).div_ceil(self.step);
        self.sliced(steps.div_ceil(steps.div_ceil(most)) * self.step, folds)
            .or_else(|| self.sliced(u64::MAX, 1))
    }

    /// Whether whole packets take strips, or dozens of channels in one slice. Both make a long exchange.
    pub fn has_only_wide_slices(&self) -> bool {
        self.up_to(1, 1).is_none_or(|narrowest| narrowest.slice_channels.value > 32)
    }

    pub fn for_passes(&self, slots: u64) -> Option<Tiling> {
        self.folded(PASS_WIDTH, slots)
    }

    /// Each of the writing pass's short blocks works out its slice's coefficients, so its slices are narrower:
    /// a channel for each thread at most, and two cache lines where rows divide into those.
    pub fn for_writing(&self, slots: u64, backward: bool) -> Option<Tiling> {
        const TWO_LINES: u64 = 16;
        let divides = self.extents.inner == 1 && self.extents.channels.is_multiple_of(TWO_LINES * self.lanes);
        // Backward, 16-bit types have too few blocks on an SM for that.
        let narrow = divides && !(backward && self.lanes == 8);
        self.folded(
            if narrow { TWO_LINES } else { PASS_WIDTH.min(THREADS * self.extents.inner / self.lanes) },
            slots,
        )
    }

    /// It folds rows only if each fold can have one of a channel's `slots`.
    fn folded(&self, width: u64, slots: u64) -> Option<Tiling> {
        let Extents { samples, outer, channels, .. } = self.extents;
        let folds = self.step / gcd(channels, self.step);
        let may_fold = samples == 1 && folds <= slots.min(outer) && channels * folds < 1 << 31;
        self.up_to(width, 1).or_else(|| self.up_to(width, folds).filter(|_| may_fold))
    }
}
