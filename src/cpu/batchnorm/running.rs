//! Moving the running buffers. They change last, so that a call that ran out of memory can be made again.

use super::arrays::{Array, Arrays};
use super::part::Record;
use super::parts::Totals;
use super::statistics::{Moments, inverse_deviation};
use super::table::Table;
use crate::cpu::Cpu;
use crate::cpu::threads::pieces;
use crate::error::Result;
use crate::problem::{BatchNorm, DType, Stage};
use std::ops::Range;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

/// The channels that are finished at a time.
const ON_STACK: usize = 256;

pub struct Running<'a> {
    cpu: Cpu,
    arrays: &'a Arrays,
    samples: f64,
    batches: i64,
    momentum: f64,
    eps: f64,
    channels: usize,
    pending: Pending,
}

/// Where the buffers' next values wait.
enum Pending {
    /// The next means and variances, in the buffers' own type, each with its memory.
    Copies([(Array, Vec<u64>); 2]),
    /// Copies of very many channels could outweigh the tensors. Their sums of squares then take the place of the
    /// saved inverse deviations until the end.
    InSaved { count: AtomicI64 },
}

impl<'a> Running<'a> {
    pub fn new(cpu: Cpu, problem: &BatchNorm, arrays: &'a Arrays) -> Result<Self> {
        let counter = &arrays.batches_tracked;
        let batches = if counter.is_present() { counter.count(0).wrapping_add(1) } else { 1 };
        let momentum = problem.momentum.unwrap_or(1.0 / batches as f64);
        let channels = problem.channels as usize;
        let is_whole_batch = problem.stage == Stage::Forward && problem.samples == 1;
        // A float64 input's squares may not fit.
        let saved_has_room =
            problem.saved.is_present() && problem.saved.dtype == DType::F64 && problem.dtype != DType::F64;
        let has_both = arrays.running_mean.is_present() && arrays.running_var.is_present();
        let pending = if is_whole_batch && saved_has_room && has_both && channels > cpu.tuning.part {
            Pending::InSaved { count: AtomicI64::new(0) }
        } else {
            Pending::Copies([arrays.running_mean.twin(cpu)?, arrays.running_var.twin(cpu)?])
        };
        let (samples, eps) = (problem.samples as f64, problem.eps);
        Ok(Self { cpu, arrays, samples, batches, momentum, eps, channels, pending })
    }

    /// A sample's share of the step towards the mean of all. Taking the share first keeps a small one finite.
    /// For what waits in the saved statistics, it is the means and the sums of squares themselves.
    pub fn steps(&self, moments: &Record<3>) -> Result<Option<Totals>> {
        if !self.buffers().iter().any(|buffer| buffer.is_present()) {
            return Ok(None);
        }
        let count = moments.count;
        let (share, freedom) = match &self.pending {
            Pending::Copies(_) => (self.momentum / self.samples, (count - 1).max(1) as f64),
            Pending::InSaved { count: kept } => {
                kept.store(count, Relaxed);
                (1.0, 1.0)
            }
        };
        let channels = Table::map(
            self.cpu.level,
            moments.channels.columns(),
            #[inline(always)]
            move |[mean, squares, unit]| {
                let moments = Moments { mean, squares, unit };
                let variance = moments.unscaled(moments.unscaled(share * (squares / freedom)));
                [moments.unscaled(share * mean), variance]
            },
        )?;
        Ok(Some(Totals { samples: [count >= 1, count >= 2].map(usize::from), channels }))
    }

    /// Takes the steps of every sample, for the channels from `first`. Their statistics must have been saved.
    pub fn advance(&self, first: usize, steps: &Totals) -> Result<()> {
        let Pending::Copies(next) = &self.pending else {
            self.arrays.saved_inverse_deviation.write(first, steps.channels.columns()[1]);
            return Ok(());
        };
        for (which, buffer) in self.buffers().into_iter().enumerate().filter(|(_, it)| it.is_present()) {
            let (samples, steps) = (steps.samples[which], steps.channels.columns()[which]);
            let mut values = buffer.read(first..first + steps.len(), 0.0)?;
            // A sample with too few values takes no part.
            if samples > 0 {
                let (kept, scale) = (1.0 - self.momentum, self.samples / samples as f64);
                values.iter_mut().zip(steps).for_each(|(value, step)| *value = kept * *value + scale * step);
            }
            next[which].0.write(first, &values);
        }
        Ok(())
    }

    /// Every channel must have advanced. It can fail only before it changes a buffer.
    pub fn commit(self) -> Result<()> {
        match &self.pending {
            Pending::Copies(next) => {
                self.buffers().into_iter().zip(next).for_each(|(buffer, (next, _))| buffer.copy_from(next));
            }
            Pending::InSaved { count } => {
                let cpu = self.cpu.sized(self.channels);
                cpu.each(
                    pieces(0..self.channels, self.channels.div_ceil(cpu.tasks())),
                    &mut (),
                    |(), own| {
                        pieces(own, ON_STACK)
                            .for_each(|channels| self.finish_saved(channels, count.load(Relaxed)));
                        Ok(())
                    },
                )?;
            }
        }
        if self.arrays.batches_tracked.is_present() {
            self.arrays.batches_tracked.set_count(0, self.batches);
        }
        Ok(())
    }

    /// Moves some channels' buffers by the moments that wait in the saved statistics, and completes those.
    fn finish_saved(&self, channels: Range<usize>, count: i64) {
        let Arrays { saved_mean, saved_inverse_deviation, running_mean, running_var, .. } = self.arrays;
        let (first, mut stack) = (channels.start, [[0.0; ON_STACK]; 3]);
        let [means, squares, values] = stack.each_mut().map(|column| &mut column[..channels.len()]);
        saved_mean.read_into(first, means);
        saved_inverse_deviation.read_into(first, squares);
        for (buffer, sums, divisor) in
            [(running_mean, &*means, count.min(1)), (running_var, &*squares, count - 1)]
        {
            // With too few values, the buffer stays as it is.
            if divisor > 0 {
                buffer.read_into(first, values);
                for (value, sum) in values.iter_mut().zip(sums) {
                    *value = (1.0 - self.momentum) * *value + self.momentum * (sum / divisor as f64);
                }
                buffer.write(first, values);
            }
        }
        squares.iter_mut().for_each(|sum| *sum = inverse_deviation(*sum / count.max(1) as f64, self.eps));
        saved_inverse_deviation.write(first, squares);
    }

    fn buffers(&self) -> [&Array; 2] {
        [&self.arrays.running_mean, &self.arrays.running_var]
    }
}
