//! One pass over tensors whose channels lie in runs, as planes do, in the order of memory.
//!
//! Each run takes its channel's coefficients as they are, so there are no tables to fill or to read.

use super::block::{Block, Coefficients, Pass, Plane, Settings};
use super::element::{Element, LANES};
use super::kernels;
use super::passes::{SUMMING_TILES, Sums};
use super::staging::View;
use super::tiling::Span;
use crate::cpu::{Cpu, number};
use crate::error::Result;
use crate::problem::BatchNorm;

/// Starting and ending a run costs as much as filling this many columns of the tables.
const RUN_COST: u64 = 4;
/// From these lengths, runs are quicker to write and to sum however often the tables would be used.
const LONG_RUNS: [u64; 2] = [32, 64];
/// From this many elements in all channels' runs together, starting a block costs little.
const LONG_BLOCK: u64 = 2048;

pub fn suit(problem: &BatchNorm, pass: Pass, long_run: usize) -> bool {
    let (outer, inner) = (problem.outer(), problem.inner());
    // Tables would take runs of `long_run` one by one.
    let has_long_blocks = problem.statistics() * inner >= LONG_BLOCK || inner >= long_run as u64;
    let beats_tables =
        inner >= RUN_COST * outer || (inner >= LONG_RUNS[usize::from(pass.sums())] && has_long_blocks);
    beats_tables && inner >= LANES as u64 && !problem.mask.is_present() && problem.relu_bits == 0
}

pub struct Runs<'a, T: Element> {
    pub cpu: Cpu,
    pub problem: &'a BatchNorm,
    pub pass: Pass,
    pub settings: Settings,
    /// In the order of a block's planes.
    pub tensors: &'a [View; 5],
    pub channels: Coefficients<&'a [T::Real]>,
}

impl<T: Element> Runs<'_, T> {
    /// Runs the pass, and adds any sums to `totals`.
    ///
    /// # Safety
    /// The problem [`suit`]s, and the tensors are there and hold `T`.
    pub unsafe fn run(&self, totals: &mut Sums) -> Result<()> {
        let (cpu, p) = (self.cpu, self.problem);
        let (outer, inner, len) = (p.outer() as usize, p.inner() as usize, p.statistics() as usize);
        // A long run is cut into pieces, of which the last takes the rest. Each piece of all channels is a layer.
        let piece = cpu.tuning.tile.clamp(LANES, inner);
        let pieces = inner / piece;
        // A tile is a strip of channels in a band of layers. The sums' order follows the bands alone.
        let size = (outer * len * inner).div_ceil(SUMMING_TILES).max(cpu.tuning.tile);
        let strip = len.div_ceil(len.div_ceil((cpu.tuning.tile / inner).max(1)));
        let band = if self.pass.sums() { size.div_ceil(strip * piece) } else { 1 };
        let (strips, bands) = (len.div_ceil(strip), (outer * pieces).div_ceil(band));
        // Where each is a tile, a run's pieces follow each other, as they do in memory.
        let in_turn = if band == 1 { pieces } else { 1 };
        let mut later_bands = Sums::zeros(if self.pass.sums() { (bands - 1) * len } else { 0 })?;
        let [first, later] = [&mut *totals, &mut later_bands]
            .map(|sums| sums.columns_mut().map(|column| column.as_mut_ptr().expose_provenance()));
        cpu.each(cpu.split(bands * strips, 1), &mut Default::default(), |buffers, mut tiles| {
            tiles.try_for_each(|tile| {
                let number = tile / in_turn / strips * in_turn + tile % in_turn;
                let channel = tile / in_turn % strips * strip;
                let (columns, row) =
                    if number == 0 { (first, channel) } else { (later, (number - 1) * len + channel) };
                let sums = columns.map(|column| number::at(column, row as i64));
                (number * band..(outer * pieces).min((number + 1) * band)).try_for_each(|layer| {
                    let (position, from) = (layer / pieces, layer % pieces * piece);
                    let width = if layer % pieces + 1 == pieces { inner - from } else { piece };
                    let (start, rows) = ((position * len + channel) * inner + from, strip.min(len - channel));
                    // SAFETY: passed on from the caller. Each tile has its own runs, and in a summing pass its sums.
                    unsafe {
                        self.block(buffers, Span { start, rows, pitch: inner, width, column: channel }, sums)
                    }
                })
            })
        })?;
        let [firsts, seconds] = later_bands.columns().map(|column| column.chunks(len));
        firsts.zip(seconds).for_each(|band| totals.add(0, band.into()));
        Ok(())
    }

    /// # Safety
    /// As for [`Self::run`]. The span has a row for each channel from its `column` on, and no other thread has it or
    /// their `sums`.
    unsafe fn block(&self, buffers: &mut [Vec<T>; 5], span: Span, sums: [*mut f64; 2]) -> Result<()> {
        let tables = self.channels.all().map(|table| table.as_ptr().wrapping_add(span.column));
        let [input, residual, grad_output, output, grad_residual] = self.tensors;
        let [inputs, residuals, grad_outputs, outputs, grad_residuals] = buffers;
        // SAFETY: passed on from the caller, and each run has its coefficients.
        unsafe {
            let block = Block {
                rows: span.rows,
                width: span.width,
                input: input.read(span, inputs)?,
                residual: residual.read(span, residuals)?,
                grad_output: grad_output.read(span, grad_outputs)?,
                output: output.write(span, outputs)?,
                grad_residual: grad_residual.write(span, grad_residuals)?,
                mask: Plane::ABSENT,
                bits: Plane::ABSENT,
                tables: Coefficients::from_all(tables),
                sums,
                settings: self.settings,
            };
            kernels::on_runs(self.cpu.level, self.pass, &block);
            output.flush(span, outputs);
            grad_residual.flush(span, grad_residuals);
        }
        Ok(())
    }
}
