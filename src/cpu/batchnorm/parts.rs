//! Cutting a problem into parts that have statistics of their own: some samples, or some channels of one.
//!
//! A part has enough channels to pay for starting its passes, and so few that their numbers stay in the cache.
//! Where channels lie in runs, its second pass also finds its elements there.
//! The cuts do not depend on the threads, and so the results do not either.

use super::element::LANES;
use super::table::Table;
use crate::cpu::number::at;
use crate::cpu::{Cpu, Tuning, pages, scratch};
use crate::error::Result;
use crate::problem::{BatchNorm, Stage};

/// With this many parts for each thread, the threads stay evenly busy though each takes whole parts.
const PARTS_PER_THREAD: usize = 4;
/// Threads share one part only if each gets as much as this many of the smallest tiles, which is one wide tile.
const TILES_PER_THREAD: usize = 8;
/// With more values in a channel, its own numbers are small beside them, and the channels stay together.
const FEW_POSITIONS: u64 = 256;
/// The most elements in a part of several samples, so that its second pass finds them in the cache.
const JOINED_ELEMENTS: usize = 1 << 14;
/// Samples whose channels are not outermost are copied to lie side by side. A larger one is quicker alone.
const COPIED_SAMPLE: usize = 1024;

/// A part of long runs has at least this many elements together, so that starting a block costs little.
const STRETCH: usize = 2048;

/// Where a part starts among the channels, and in the saved statistics.
#[derive(Clone, Copy, Default)]
pub struct Origin {
    pub channel: usize,
    pub statistic: usize,
}

/// Two sums over samples for each channel, and how many samples count in each.
pub struct Totals {
    pub samples: [usize; 2],
    pub channels: Table<f64, 2>,
}

impl Totals {
    fn new(channels: usize) -> Result<Self> {
        Ok(Self { samples: [0; 2], channels: Table::zeros(channels)? })
    }

    /// From a row for each of a part's samples and channels, and the counts of one sample.
    fn over_samples(self, part: &BatchNorm) -> Result<Self> {
        if part.samples == 1 {
            return Ok(self);
        }
        let (width, mut channels) = (part.channels as usize, Table::zeros(part.channels as usize)?);
        for (totals, terms) in channels.columns_mut().into_iter().zip(self.channels.columns()) {
            for sample in terms.chunks_exact(width) {
                totals.iter_mut().zip(sample).for_each(|(total, term)| *total += term);
            }
        }
        Ok(Self { samples: self.samples.map(|each| each * part.samples as usize), channels })
    }
}

pub type Work<'a> = &'a (dyn Fn(Cpu, &BatchNorm, Origin) -> Result<Option<Totals>> + Sync);
/// Gets the totals over all samples for some channels, and the first of those.
pub type Finish<'a> = &'a (dyn Fn(usize, &Totals) -> Result<()> + Sync);

/// Works on each part as a problem of its own. If that gives totals, each channel's are finished once.
///
/// # Safety
/// The problem's buffers are there.
pub unsafe fn each(cpu: Cpu, problem: &BatchNorm, work: Work, finish: Finish) -> Result<()> {
    let (samples, channels) = (problem.samples as usize, problem.channels as usize);
    let [depth, width] = shape(problem, cpu.tuning);
    let (strips, elements) = (channels.div_ceil(width), problem.elements() as usize);
    let parts = samples.div_ceil(depth) * strips;
    if parts == 1 {
        let totals = work(cpu, problem, Origin::default())?;
        return totals.map_or(Ok(()), |totals| finish(0, &totals.over_samples(problem)?));
    }
    let most_within = (elements / parts / (TILES_PER_THREAD * cpu.tuning.tile)).max(1);
    let (whole, within) = (cpu.sized(elements), Cpu { threads: cpu.threads.min(most_within), ..cpu });
    let shares_parts = parts >= PARTS_PER_THREAD * whole.threads || within.threads < whole.threads.min(parts);
    let (across, within) = if shares_parts { (whole, cpu.alone()) } else { (cpu.alone(), within) };
    for output in [problem.output, problem.grad_input, problem.grad_residual] {
        if output.is_present() && problem.is_dense() {
            pages::populate(
                whole,
                output.address..output.address + elements * problem.dtype.size() as usize,
            )?;
        }
    }
    // SAFETY: passed on from the caller.
    let mut bits = unsafe { SampleBits::new(problem) }?;
    let (first_bits, bits_pitch) = (bits.address(), bits.pitch);
    let mut results = scratch::collect((0..parts).map(|_| None))?;
    let share = parts.div_ceil(across.tasks());
    across.each(results.chunks_mut(share).enumerate(), &mut (), |(), (task, results)| {
        for (index, result) in (task * share..).zip(results) {
            let (sample, channel) = (index / strips * depth, index % strips * width);
            let mut part = cut(problem, [sample, channel], [depth, width]);
            part.relu_bits = if first_bits == 0 { 0 } else { first_bits + sample * bits_pitch };
            match work(within, &part, Origin { channel, statistic: sample * channels + channel })? {
                Some(totals) if samples == 1 => finish(channel, &totals)?,
                Some(totals) => *result = Some(totals.over_samples(&part)?),
                None => {}
            }
        }
        Ok(())
    })?;
    bits.finish();
    for strip in (0..strips).filter(|&strip| results[strip].is_some()) {
        let mut all = Totals::new(width.min(channels - strip * width))?;
        for part in results[strip..].iter().step_by(strips).flatten() {
            all.samples = [0, 1].map(|which| all.samples[which] + part.samples[which]);
            all.channels.add(0, part.channels.columns());
        }
        finish(strip * width, &all)?;
    }
    Ok(())
}

/// The samples and the channels of a part, which together give at most about `tuning.part` statistics.
fn shape(p: &BatchNorm, tuning: &Tuning) -> [usize; 2] {
    let most = tuning.part;
    let (channels, each) = (p.channels as usize, (p.positions() * p.channels) as usize);
    // A gate's bits follow the order of the whole, which a part must then keep.
    if channels > most && p.positions() <= FEW_POSITIONS && p.relu_bits == 0 {
        return [1, most];
    }
    let reads_twice = p.stage == Stage::Backward || (p.stage == Stage::Forward && p.training);
    let bytes = (p.positions() * p.dtype.size()) as usize;
    if reads_twice && channels * bytes > 4 * tuning.cached_part && p.relu_bits == 0 && !p.mask.is_present() {
        let width = (tuning.cached_part / bytes).max(STRETCH.min(tuning.tile).div_ceil(p.inner() as usize));
        if p.inner() >= LANES as u64 && 2 * width <= channels {
            return [1, width];
        }
    }
    let keeps_order = p.outer() == 1;
    let joins = match p.relu_bits {
        // A mask gives each sample its own count.
        _ if p.mask.is_present() => false,
        0 => keeps_order || each <= COPIED_SAMPLE,
        _ => keeps_order && each.is_multiple_of(16 / p.dtype.size() as usize),
    };
    let depth = if joins { (most / channels).min(JOINED_ELEMENTS / each.max(1)).max(1) } else { 1 };
    // Rows of whole vectors are quicker.
    [if depth < LANES { depth } else { depth / LANES * LANES }, channels]
}

fn cut(problem: &BatchNorm, [sample, channel]: [usize; 2], [depth, width]: [usize; 2]) -> BatchNorm {
    let mut part = problem.clone();
    part.samples = (problem.samples - sample as u64).min(depth as u64);
    part.channels = (problem.channels - channel as u64).min(width as u64);
    part.extents[part.channel_dim] = part.channels;
    let BatchNorm { input, output, residual, grad_output, grad_input, grad_residual, mask, dtype, .. } =
        &mut part;
    let tensors = [input, output, residual, grad_output, grad_input, grad_residual];
    for (tensor, size) in tensors.into_iter().map(|tensor| (tensor, dtype.size())).chain([(mask, 1)]) {
        if tensor.is_present() {
            let offset =
                sample as i64 * tensor.sample_stride + channel as i64 * tensor.strides[problem.channel_dim];
            tensor.address = tensor.address.wrapping_add_signed((offset * size as i64) as isize);
        }
    }
    part
}

/// A gate's bits, with each sample's starting a byte. If they do not in the caller's buffer, this is a copy.
struct SampleBits<'a> {
    problem: &'a BatchNorm,
    /// The bytes of one sample.
    pitch: usize,
    copy: Vec<u8>,
}

impl<'a> SampleBits<'a> {
    /// # Safety
    /// The problem's bits are there, if it has any.
    unsafe fn new(problem: &'a BatchNorm) -> Result<Self> {
        let (each, per_byte) = (problem.positions() * problem.channels, 16 / problem.dtype.size());
        let mut bits = Self { problem, pitch: each.div_ceil(per_byte) as usize, copy: Vec::new() };
        if problem.relu_bits != 0 && !each.is_multiple_of(per_byte) {
            scratch::take(&mut bits.copy, bits.pitch * problem.samples as usize)?;
            if problem.stage == Stage::Backward {
                // SAFETY: passed on from the caller.
                let given = unsafe { &*bits.given() };
                for (packed, spread) in bits.places() {
                    copy_bit(given, packed, &mut bits.copy, spread);
                }
            }
        }
        Ok(bits)
    }

    fn address(&mut self) -> usize {
        if self.copy.is_empty() { self.problem.relu_bits } else { self.copy.as_mut_ptr().expose_provenance() }
    }

    fn finish(self) {
        if !self.copy.is_empty() && self.problem.stage == Stage::Forward {
            // SAFETY: the bits are there, and a forward pass writes them.
            let given = unsafe { &mut *self.given() };
            given.fill(0);
            for (packed, spread) in self.places() {
                copy_bit(&self.copy, spread, given, packed);
            }
        }
    }

    fn given(&self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(
            at(self.problem.relu_bits, 0),
            self.problem.relu_bits_size() as usize,
        )
    }

    /// Each element's place in the caller's buffer and in the copy.
    fn places(&self) -> impl Iterator<Item = (Place, Place)> + use<> {
        let (each, pitch) = ((self.problem.positions() * self.problem.channels) as usize, self.pitch);
        let log_per_byte = (16 / self.problem.dtype.size()).ilog2();
        let place = move |index: usize| (index >> log_per_byte, index & ((1 << log_per_byte) - 1));
        (0..self.problem.samples as usize).flat_map(move |sample| {
            (0..each).map(move |i| (place(sample * each + i), place(((sample * pitch) << log_per_byte) + i)))
        })
    }
}

/// A byte, and a bit in it.
type Place = (usize, usize);

fn copy_bit(from: &[u8], source: Place, to: &mut [u8], target: Place) {
    to[target.0] |= (from[source.0] >> source.1 & 1) << target.1;
}
