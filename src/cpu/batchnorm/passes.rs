//! One pass over the tensors, on threads.

use super::block::{Block, Coefficients, Pass, Settings};
use super::element::{Element, LANES};
use super::staging::{Bits, View};
use super::table::Table;
use super::tiling::{Tile, Tiling};
use super::{kernels, runs};
use crate::cpu::{Cpu, scratch};
use crate::error::Result;
use crate::problem::{Activation, BatchNorm, Tensor};
use std::ops::Range;

/// The tiles of a summing pass. Their sums are added in order, so their number must not follow the threads'.
/// This many keep a large machine busy, and adding them up takes no time to speak of.
pub const SUMMING_TILES: usize = 256;

/// Each channel's two sums.
pub type Sums = Table<f64, 2>;

/// What one thread needs.
#[derive(Default)]
struct Scratch<T: Element> {
    tables: Vec<T::Real>,
    /// The columns that `tables` were made for.
    columns: Range<usize>,
    tensors: [Vec<T>; 5],
    mask: Vec<u8>,
    bits: Vec<u8>,
}

struct Sweep<'a, T: Element> {
    cpu: Cpu,
    pass: Pass,
    channels: Coefficients<&'a [T::Real]>,
    tiling: Tiling,
    settings: Settings,
    /// In the order of a block's planes.
    tensors: [View; 5],
    mask: View,
    bits: Bits,
}

/// Runs a pass, and returns its sums if it has any. The coefficients that it does not read may be empty.
///
/// # Safety
/// The problem's buffers are there, hold `T`, and include those that the pass needs.
pub unsafe fn run<T: Element>(
    cpu: Cpu,
    problem: &BatchNorm,
    pass: Pass,
    channels: Coefficients<&[T::Real]>,
) -> Result<Sums> {
    let summing = pass.sums();
    let len = problem.statistics() as usize;
    let mut totals = Table::zeros(if summing { len } else { 0 })?;
    if problem.positions() == 0 {
        return Ok(totals);
    }
    let cpu = cpu.sized(problem.positions() as usize * len);
    let (p, none) = (problem, &Tensor::default());
    let tensors = match pass {
        Pass::Moments => [&p.input, none, none, none, none],
        Pass::GradientSums => [&p.input, &p.residual, &p.grad_output, none, none],
        Pass::Normalise => [&p.input, &p.residual, none, &p.output, none],
        Pass::Gradients => [&p.input, &p.residual, &p.grad_output, &p.grad_input, &p.grad_residual],
    };
    let tensors = tensors.map(|tensor| View::new(problem, tensor));
    let tasks = if summing { SUMMING_TILES } else { cpu.tasks() };
    let transposes = tensors.iter().any(View::is_transposed);
    let tiling = Tiling::new(problem, cpu.tuning.long_run, tasks, cpu.tuning.tile, transposes);
    let settings = Settings {
        activation: if pass == Pass::Moments { Activation::None } else { p.activation },
        has_units: channels.unit.iter().fold(false, |any, &unit| any | (unit.into() != 1.0)),
        is_deep: tiling.is_deep(),
        training: p.training,
    };
    tensors[3..].iter().try_for_each(|output| output.populate::<T>(cpu))?;
    if runs::suit(problem, pass, cpu.tuning.long_run) {
        // SAFETY: passed on from the caller.
        unsafe {
            runs::Runs::<T> { cpu, problem, pass, settings, tensors: &tensors, channels }.run(&mut totals)
        }?;
        return Ok(totals);
    }
    let sweep = Sweep::<T> {
        cpu,
        pass,
        channels,
        tiling,
        settings,
        tensors,
        mask: View::new(problem, &p.mask),
        bits: Bits {
            address: if pass == Pass::Moments { 0 } else { p.relu_bits },
            per_byte: 16 / size_of::<T>(),
        },
    };
    let tiling = &sweep.tiling;
    if !summing {
        // SAFETY: passed on from the caller. Tiles do not overlap.
        cpu.each(tiling.tiles(), &mut Scratch::default(), |scratch, tile| unsafe {
            sweep.tile(scratch, &tile, [std::ptr::null_mut(); 2])
        })?;
        return Ok(totals);
    }
    // SAFETY: passed on from the caller.
    unsafe { sweep.sum(&mut totals) }?;
    Ok(totals)
}

impl<T: Element> Sweep<'_, T> {
    /// Adds each channel's sums to `totals`.
    ///
    /// # Safety
    /// As for [`run`], and the pass is one that sums.
    unsafe fn sum(&self, totals: &mut Sums) -> Result<()> {
        let (tiling, len) = (&self.tiling, self.channels.centre.len());
        let sum_tile = |scratch: &mut Scratch<T>, tile: &Tile, sums: [&mut [f64]; 2]| {
            // SAFETY: passed on from the caller, and each use below has a sum for each column.
            unsafe { self.tile(scratch, tile, sums.map(|sums| sums.as_mut_ptr())) }
        };
        let only = tiling.tiles().next().filter(|_| tiling.tiles().len() == 1);
        if let Some(tile) = only.filter(|tile| tiling.own_channels(tile, len).is_some()) {
            return sum_tile(&mut Scratch::default(), &tile, totals.columns_mut());
        }
        let (width, runs) = (tiling.table_width(), tiling.most_runs());
        let mut partial = Sums::zeros(tiling.tiles().len() * runs)?;
        let [firsts, seconds] = partial.columns_mut().map(|partial| partial.chunks_mut(runs));
        let tasks = tiling.tiles().zip(firsts.zip(seconds));
        self.cpu.each(tasks, &mut (Scratch::default(), Vec::new()), |(scratch, sums), (tile, partial)| {
            if tiling.has_single_columns() {
                return sum_tile(scratch, &tile, partial.into());
            }
            sums.clear();
            let (firsts, seconds) = scratch::take(sums, 2 * width)?.split_at_mut(width);
            sum_tile(scratch, &tile, [&mut *firsts, &mut *seconds])?;
            for (partial, (_, run)) in partial.0.iter_mut().zip(partial.1).zip(tiling.runs(&tile, len)) {
                let terms = firsts[run.clone()].iter().zip(&seconds[run]);
                (*partial.0, *partial.1) =
                    terms.fold((0.0, 0.0), |sums, terms| (sums.0 + terms.0, sums.1 + terms.1));
            }
            Ok(())
        })?;
        for (totals, partial) in totals.columns_mut().into_iter().zip(partial.columns()) {
            for (tile, partial) in tiling.tiles().zip(partial.chunks(runs)) {
                if !tiling.has_single_columns() {
                    tiling
                        .runs(&tile, len)
                        .zip(partial)
                        .for_each(|((channel, _), sum)| totals[channel] += sum);
                    continue;
                }
                for [channels, columns] in tiling.stretches(&tile, len) {
                    totals[channels].iter_mut().zip(&partial[columns]).for_each(|(total, sum)| *total += sum);
                }
            }
        }
        Ok(())
    }

    /// The tables that give each of a tile's columns its channel's coefficients.
    fn tables(&self, scratch: &mut Scratch<T>, tile: &Tile) -> Result<[*const T::Real; 6]> {
        let (tiling, len) = (&self.tiling, self.channels.centre.len());
        let unit = if self.settings.has_units { self.channels.unit } else { &[] };
        let given = Coefficients { unit, ..self.channels }.all();
        if let Some(own) = tiling.own_channels(tile, len) {
            return Ok(given.map(|table| table.as_ptr().wrapping_add(own.start)));
        }
        // Runs are filled with whole vectors, of which the next run overwrites what is too much.
        let pitch = tiling.table_width() + LANES;
        let tables = scratch::take(&mut scratch.tables, given.len() * pitch)?;
        if scratch.columns != tile.columns {
            scratch.columns = tile.columns.clone();
            for (table, given) in tables.chunks_mut(pitch).zip(given).filter(|(_, given)| !given.is_empty()) {
                if tiling.has_single_columns() {
                    for [channels, columns] in tiling.stretches(tile, len) {
                        table[columns].copy_from_slice(&given[channels]);
                    }
                    continue;
                }
                for (channel, mut run) in tiling.runs(tile, len) {
                    while !run.is_empty() {
                        table[run.start..run.start + LANES].fill(given[channel]);
                        run.start += LANES;
                    }
                }
            }
        }
        Ok(std::array::from_fn(|table| tables[table * pitch..].as_ptr()))
    }

    /// # Safety
    /// As for [`run`], and no other thread has the tile. A summing pass adds to two tables of `sums`.
    unsafe fn tile(&self, scratch: &mut Scratch<T>, tile: &Tile, sums: [*mut f64; 2]) -> Result<()> {
        let tables = self.tables(scratch, tile)?;
        let [input, residual, grad_output, output, grad_residual] = &self.tensors;
        let [inputs, residuals, grad_outputs, outputs, grad_residuals] = &mut scratch.tensors;
        let writes_bits = self.pass == Pass::Normalise;
        // A ragged span's padding computes on whatever the buffers hold, so its results and its sums are dropped.
        self.tiling.spans(tile, self.bits.address != 0, |span| {
            let tables = tables.map(|table| table.wrapping_add(span.column));
            let sums = sums.map(|table| table.wrapping_add(span.column));
            let mut ragged = [[0.0; LANES]; 2];
            let is_ragged = span.width < LANES;
            // SAFETY: the span is this thread's part of the tensors, and its columns are in the tables.
            unsafe {
                let block = Block {
                    rows: span.rows,
                    width: span.width.max(LANES),
                    input: input.read(span, inputs)?,
                    residual: residual.read(span, residuals)?,
                    grad_output: grad_output.read(span, grad_outputs)?,
                    output: output.write(span, outputs)?,
                    grad_residual: grad_residual.write(span, grad_residuals)?,
                    mask: self.mask.read(span, &mut scratch.mask)?,
                    bits: self.bits.plane(span, !writes_bits, &mut scratch.bits)?,
                    tables: Coefficients::from_all(tables),
                    sums: if is_ragged { ragged.each_mut().map(|sums| sums.as_mut_ptr()) } else { sums },
                    settings: self.settings,
                };
                kernels::on_columns(self.cpu.level, self.pass, &block);
                output.flush(span, outputs);
                grad_residual.flush(span, grad_residuals);
                if writes_bits {
                    self.bits.flush(span, &scratch.bits);
                } else if is_ragged && self.pass != Pass::Gradients {
                    for (sums, ragged) in sums.into_iter().zip(ragged) {
                        (0..span.width).for_each(|lane| *sums.add(lane) += ragged[lane]);
                    }
                }
            }
            Ok(())
        })
    }
}
