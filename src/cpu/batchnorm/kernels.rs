//! Batchnorm's loops, compiled for each SIMD level. None fuses a multiply and an add, so all levels agree.

use super::block::{Block, Pass};
use super::element::{Element, LANES};
use super::vectors::{FUSED, GENERAL, Kernel, Options, PLAIN, Place};
use crate::cpu::strided::{AHEAD, prefetch_all};
use crate::problem::Activation;
use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, f64x8};

/// The rows that are summed in registers. More would crowd one cache set when rows are a power of two apart.
pub const DEPTH: usize = 4;

fn options<T: Element>(block: &Block<T>) -> Options {
    let has_fusions =
        block.mask.is_present() || block.residual.is_present() || block.grad_residual.is_present();
    match block.settings.activation {
        Activation::None if !block.settings.has_units && !has_fusions => PLAIN,
        Activation::None | Activation::Relu if !block.settings.has_units => FUSED,
        _ => GENERAL,
    }
}

macro_rules! run_pass {
    ($level:ident, $pass:ident, $block:ident, $options:ident, $runs:literal) => {
        match $pass {
            Pass::Moments => run_pass!(@ $level, $block, $options, $runs, sum, false),
            Pass::GradientSums => run_pass!(@ $level, $block, $options, $runs, sum, true),
            Pass::Normalise => run_pass!(@ $level, $block, $options, $runs, write, false),
            Pass::Gradients => run_pass!(@ $level, $block, $options, $runs, write, true),
        }
    };
    (@ $level:ident, $block:ident, $options:ident, $runs:literal, $method:ident, $gradient:literal) => {
        // SAFETY: passed on from the caller.
        dispatch!($level, simd => unsafe { Kernel::<T, _, $options, $runs> { simd, block: *$block }.$method::<$gradient>() })
    };
}

/// # Safety
/// The block is what its type says, with a channel for each column, and has the planes that the pass needs.
pub unsafe fn on_columns<T: Element>(level: Level, pass: Pass, block: &Block<T>) {
    match options(block) {
        PLAIN => run_pass!(level, pass, block, PLAIN, false),
        FUSED => run_pass!(level, pass, block, FUSED, false),
        _ => run_pass!(level, pass, block, GENERAL, false),
    }
}

/// # Safety
/// As for [`on_columns`], but the block is one of runs, with no mask and no bits.
pub unsafe fn on_runs<T: Element>(level: Level, pass: Pass, block: &Block<T>) {
    match options(block) {
        PLAIN => run_pass!(level, pass, block, PLAIN, true),
        _ => run_pass!(level, pass, block, GENERAL, true),
    }
}

impl<T: Element, S: Simd, const OPTIONS: Options, const RUNS: bool> Kernel<T, S, OPTIONS, RUNS> {
    /// Asks for so many elements of what the pass reads. The place may lie beyond the block.
    #[inline(always)]
    fn prefetch<const GRADIENT: bool>(&self, (row, column): Place, len: usize) {
        prefetch_all(self.block.input.at::<T>(row, column), len);
        if GRADIENT {
            prefetch_all(self.block.grad_output.at::<T>(row, column), len);
        }
    }
}

impl<T: Element, S: Simd, const OPTIONS: Options> Kernel<T, S, OPTIONS, false> {
    #[inline(always)]
    unsafe fn sum<const GRADIENT: bool>(&self) {
        let Block { rows, width, settings, .. } = self.block;
        // Going down the columns confuses the hardware, so later rows are prefetched in the order of memory.
        let ahead = self.rows_ahead().max(DEPTH);
        for top in (0..rows).step_by(DEPTH) {
            let mut next = (top + ahead, 0);
            for column in (0..width / LANES).map(|vector| vector * LANES) {
                if settings.is_deep {
                    self.prefetch::<GRADIENT>(next, DEPTH * LANES);
                }
                next.1 += DEPTH * LANES;
                if next.1 >= width {
                    next = (next.0 + 1, next.1 - width);
                }
                // SAFETY: rows of the block, and a column that starts a vector.
                unsafe {
                    // With a constant number of rows, the loop down them is unrolled.
                    if OPTIONS == PLAIN && rows - top >= DEPTH {
                        self.sum_down::<GRADIENT>(top, DEPTH, column);
                    } else {
                        self.sum_down::<GRADIENT>(top, DEPTH.min(rows - top), column);
                    }
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn sum_down<const GRADIENT: bool>(&self, top: usize, rows: usize, column: usize) {
        let Block { tables, sums, .. } = self.block;
        // SAFETY: the tables and the planes have a vector at each of the caller's places.
        unsafe {
            let totals = [sums[0].add(column).cast::<[f64; LANES]>(), sums[1].add(column).cast()];
            let mut first = f64x8::load_array(self.simd, *totals[0]);
            let mut products = f64x8::load_array(self.simd, *totals[1]);
            let centre = self.table(tables.centre, (top, column));
            for place in (0..rows).map(|row| (top + row, column)) {
                let terms = self.terms::<GRADIENT>(place, centre);
                first += terms[0];
                products += terms[1];
            }
            (*totals[0], *totals[1]) = (first.to_array(), products.to_array());
        }
    }

    #[inline(always)]
    unsafe fn write<const GRADIENT: bool>(&self) {
        let Block { rows, width, settings, .. } = self.block;
        // With few rows, what is needed next lies further along each.
        let ahead = if settings.is_deep { (self.rows_ahead(), 0) } else { (0, width) };
        for row in 0..rows {
            let mut column = 0;
            // SAFETY: the tables and the planes have such a vector at each place.
            unsafe {
                while OPTIONS == PLAIN && column + Self::WIDE <= width {
                    self.prefetch::<GRADIENT>((row + ahead.0, column + ahead.1), Self::WIDE);
                    self.write_wide::<GRADIENT>(
                        (row, column),
                        self.wide_coefficients::<GRADIENT>((row, column)),
                    );
                    column += Self::WIDE;
                }
                while column < width {
                    self.prefetch::<GRADIENT>((row + ahead.0, column + ahead.1), LANES);
                    self.store::<GRADIENT>((row, column), self.results::<GRADIENT>((row, column)));
                    column += LANES;
                }
            }
        }
    }

    #[inline(always)]
    fn rows_ahead(&self) -> usize {
        AHEAD.div_ceil(self.block.width * size_of::<T>())
    }
}

/// A run's last vector ends with the run, and so may repeat some lanes of the one before.
impl<T: Element, S: Simd, const OPTIONS: Options> Kernel<T, S, OPTIONS, true> {
    #[inline(always)]
    unsafe fn sum<const GRADIENT: bool>(&self) {
        let Block { rows, width, tables, sums, .. } = self.block;
        let (zero, last) = (f64x8::splat(self.simd, 0.0), width - LANES);
        let repeated = width.next_multiple_of(LANES) - width;
        let is_repeated = f64x8::from_fn(self.simd, |lane| lane as f64).simd_lt(repeated as f64);
        for row in 0..rows {
            // SAFETY: each place starts a vector within the run, and the run has two sums.
            unsafe {
                let centre = self.table(tables.centre, (row, 0));
                let [first, products] = self.terms::<GRADIENT>((row, last), centre);
                let mut totals = [is_repeated.select(zero, first), is_repeated.select(zero, products)];
                let mut column = 0;
                // Pairs halve the chain of additions that wait for each other.
                while OPTIONS == PLAIN && column + LANES < last {
                    self.prefetch::<GRADIENT>((row, column + AHEAD / size_of::<T>()), 2 * LANES);
                    let left = self.terms::<GRADIENT>((row, column), centre);
                    let right = self.terms::<GRADIENT>((row, column + LANES), centre);
                    totals = [totals[0] + (left[0] + right[0]), totals[1] + (left[1] + right[1])];
                    column += 2 * LANES;
                }
                while column < last {
                    let terms = self.terms::<GRADIENT>((row, column), centre);
                    totals = [totals[0] + terms[0], totals[1] + terms[1]];
                    column += LANES;
                }
                *sums[0].add(row) += add_lanes(totals[0]);
                *sums[1].add(row) += add_lanes(totals[1]);
            }
        }
    }

    #[inline(always)]
    unsafe fn write<const GRADIENT: bool>(&self) {
        let last = self.block.width - LANES;
        for row in 0..self.block.rows {
            // SAFETY: each place starts a vector within the run.
            unsafe {
                // First, since an output may take the place of what it is made from.
                let last_results = self.results::<GRADIENT>((row, last));
                let mut column = 0;
                let coefficients = self.wide_coefficients::<GRADIENT>((row, 0));
                while OPTIONS == PLAIN && column + Self::WIDE <= self.block.width {
                    self.prefetch::<GRADIENT>((row, column + AHEAD / size_of::<T>()), Self::WIDE);
                    self.write_wide::<GRADIENT>((row, column), coefficients);
                    column += Self::WIDE;
                }
                while column < last {
                    self.store::<GRADIENT>((row, column), self.results::<GRADIENT>((row, column)));
                    column += LANES;
                }
                self.store::<GRADIENT>((row, last), last_results);
            }
        }
    }
}

/// In the same order at every level.
#[inline(always)]
fn add_lanes<S: Simd>(vector: f64x8<S>) -> f64 {
    let (low, high) = vector.split();
    let (low, high) = (low + high).split();
    let pair = low + high;
    pair[0] + pair[1]
}
