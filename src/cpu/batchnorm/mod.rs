//! Batchnorm's stages: passes over the tensors, and float64 arithmetic on each channel between them.

mod activation;
mod arrays;
mod block;
mod element;
mod kernels;
mod part;
mod parts;
mod passes;
mod running;
mod runs;
mod staging;
mod statistics;
mod table;
mod tiling;
mod vectors;

use super::Cpu;
use crate::error::Result;
use crate::problem::{BatchNorm, DType, Stage};
use arrays::Arrays;
use element::Element;
use half::{bf16, f16};
use part::{GradientSums, Part, Record, Standards};
use parts::{Finish, Origin, Totals};
use running::Running;
use statistics::{Moments, two_to};
use std::marker::PhantomData;
use table::Table;

/// # Safety
/// As for [`super::run`].
pub unsafe fn run(cpu: Cpu, problem: &BatchNorm) -> Result<()> {
    // SAFETY: passed on from the caller. Each stage sets only its outputs.
    let arrays = unsafe { Arrays::new(cpu.level, problem) };
    match problem.dtype {
        DType::F16 => Call::<f16> { cpu, problem, arrays, element: PhantomData }.run(),
        DType::BF16 => Call::<bf16> { cpu, problem, arrays, element: PhantomData }.run(),
        DType::F32 => Call::<f32> { cpu, problem, arrays, element: PhantomData }.run(),
        _ => Call::<f64> { cpu, problem, arrays, element: PhantomData }.run(),
    }
}

/// Only [`run`] makes one, so the buffers that the stage uses are there, and the tensors hold `T`.
struct Call<'a, T> {
    cpu: Cpu,
    problem: &'a BatchNorm,
    arrays: Arrays,
    element: PhantomData<T>,
}

impl<T: Element> Call<'_, T> {
    fn run(self) -> Result<()> {
        let (p, arrays) = (self.problem, &self.arrays);
        match p.stage {
            Stage::Forward if p.training => {
                let running = Running::new(self.cpu, p, arrays)?;
                arrays.saved_mean.populate(self.cpu)?;
                arrays.saved_inverse_deviation.populate(self.cpu)?;
                let work = |part: &Part<T>| {
                    let moments = part.moments()?;
                    let standards = part.standards(&moments)?;
                    part.normalise(&standards)?;
                    part.save(&standards)?;
                    running.steps(&moments)
                };
                self.each_part(work, &|first, steps| running.advance(first, steps))?;
                running.commit()?;
            }
            Stage::Forward => {
                let work = |part: &Part<T>| {
                    let standards = part.running_standards()?;
                    part.normalise(&standards)?;
                    part.save(&standards).map(|()| None)
                };
                self.each_part(work, &|_, _| Ok(()))?;
            }
            Stage::Statistics => {
                let Record { count, channels } = self.batch().moments()?;
                let [means, squares, units] = channels.columns();
                let moments = |c: usize| Moments { mean: means[c], squares: squares[c], unit: units[c] };
                self.write_record(count, |c| moments(c).to_record(count as f64));
            }
            Stage::Merge => {
                let (running, moments, batch) =
                    (Running::new(self.cpu, p, arrays)?, self.merged_moments()?, self.batch());
                batch.save(&batch.standards(&moments)?)?;
                running.steps(&moments)?.map_or(Ok(()), |steps| running.advance(0, &steps))?;
                running.commit()?;
            }
            Stage::Apply => {
                self.each_part(|part| part.normalise(&part.saved_standards()?).map(|()| None), &|_, _| {
                    Ok(())
                })?;
            }
            Stage::Backward => {
                arrays.grad_weight.populate(self.cpu)?;
                arrays.grad_bias.populate(self.cpu)?;
                self.each_part(|part| self.backward(part), &|first, sums| {
                    self.write_parameter_gradients(first, &sums.channels);
                    Ok(())
                })?;
            }
            Stage::BackwardReduce => {
                let batch = self.batch();
                let standards = batch.saved_standards()?;
                let Record { count, channels } =
                    batch.gradient_sums(&standards, &batch.coefficients(&standards)?)?;
                let [sums, dots] = channels.columns();
                self.write_record(count, |c| [sums[c], dots[c] / record_factor(&standards, c)]);
                self.write_parameter_gradients(0, &channels);
            }
            Stage::BackwardApply => {
                let batch = self.batch();
                let standards = batch.saved_standards()?;
                batch.gradients(
                    &standards,
                    &batch.coefficients(&standards)?,
                    Some(&self.merged_sums(&standards)?),
                )?;
            }
        }
        Ok(())
    }

    /// The whole problem as one part, for the stages whose records hold every channel.
    fn batch(&self) -> Part<'_, T> {
        assert_eq!(self.problem.samples, 1);
        // SAFETY: the problem's own tensors, and each stage runs its own passes.
        unsafe { Part::new(self.cpu, self.problem, &self.arrays, Origin::default()) }
    }

    fn each_part(
        &self,
        work: impl Fn(&Part<T>) -> Result<Option<Totals>> + Sync,
        finish: Finish,
    ) -> Result<()> {
        // SAFETY: as in `batch`, and each part has its elements to itself.
        unsafe {
            parts::each(
                self.cpu,
                self.problem,
                &|cpu, problem, origin| work(&Part::new(cpu, problem, &self.arrays, origin)),
                finish,
            )
        }
    }

    /// One part's whole backward pass. It gives the sums if the parameters' gradients are wanted.
    fn backward(&self, part: &Part<T>) -> Result<Option<Totals>> {
        let p = self.problem;
        let standards = if p.saved.is_present() { part.saved_standards() } else { part.running_standards() }?;
        let forward = part.coefficients(&standards)?;
        let rest = part.through_curve(&forward)?;
        // SAFETY: the same tensors as `part`'s, and the same passes.
        let part = &unsafe { part.with(rest.as_ref()) };
        let is_wanted = p.grad_weight != 0 || p.grad_bias != 0;
        let sums = (p.training || is_wanted).then(|| part.gradient_sums(&standards, &forward)).transpose()?;
        part.gradients(&standards, &forward, sums.as_ref())?;
        Ok(sums.filter(|_| is_wanted).map(|sums| Totals { samples: [1; 2], channels: sums.channels }))
    }

    fn write_parameter_gradients(&self, first: usize, sums: &Table<f64, 2>) {
        self.arrays.grad_bias.write(first, sums.columns()[0]);
        self.arrays.grad_weight.write(first, sums.columns()[1]);
    }

    fn write_record(&self, count: i64, pair: impl Fn(usize) -> [f64; 2]) {
        let channels = self.channels();
        self.arrays.records.set_count(0, count);
        for c in 0..channels {
            let [first, second] = pair(c);
            self.arrays.records.write(1 + c, &[first]);
            self.arrays.records.write(1 + channels + c, &[second]);
        }
    }

    /// The count and a channel's two numbers in each record that is not empty.
    fn records(&self, c: usize) -> impl Iterator<Item = (i64, [f64; 2])> {
        let (records, channels) = (&self.arrays.records, self.channels());
        let starts = (0..self.problem.ranks as usize).map(move |rank| rank * (1 + 2 * channels));
        starts
            .map(move |start| {
                (records.count(start), [1 + c, 1 + channels + c].map(|i| records.get(start + i)))
            })
            .filter(|&(count, _)| count > 0)
    }

    fn merged_count(&self) -> i64 {
        self.records(0).fold(0, |all, (count, _)| all.saturating_add(count))
    }

    fn merged_moments(&self) -> Result<Record<3>> {
        let merged = |c, unit| {
            let parts = self
                .records(c)
                .map(|(count, pair)| (count as f64, Moments::from_record(pair, count as f64, unit)));
            let whole = parts.reduce(|(had, all), (added, part)| (had + added, all.joined(had, part, added)));
            whole.map_or(Moments::EMPTY, |(_, all)| all)
        };
        let channels = Table::from_fn(self.channels(), |c| {
            let plain = merged(c, 1.0);
            let Moments { mean, squares, unit } =
                plain.better_unit(self.problem.eps).map_or(plain, |unit| merged(c, unit));
            [mean, squares, unit]
        })?;
        Ok(Record { count: self.merged_count(), channels })
    }

    fn merged_sums(&self, standards: &Standards) -> Result<GradientSums> {
        let channels = Table::from_fn(self.channels(), |c| {
            let [sum, dot] = self.records(c).fold([0.0; 2], |[a, b], (_, [c, d])| [a + c, b + d]);
            [sum, dot * record_factor(standards, c)]
        })?;
        Ok(Record { count: self.merged_count(), channels })
    }

    fn channels(&self) -> usize {
        self.problem.channels as usize
    }
}

/// What turns a backward record's sum of gradient * (input - mean) into that of the standardised input. Where
/// float64 may not hold the first, and without a deviation, the record has the second.
fn record_factor(standards: &Standards, c: usize) -> f64 {
    let [_, inverses, units] = standards.columns();
    let inverse = inverses[c] * units[c];
    if (two_to(-600)..=two_to(600)).contains(&inverse) { inverse } else { 1.0 }
}
