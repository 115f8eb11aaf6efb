//! The forward pass that writes single elements in the output's order.

use super::Planner;
use crate::cuda::kernels;
use crate::cuda::params::batchnorm::*;
use crate::cuda::plan::MAX_BLOCKS;

/// The values of each channel that repay a block's work on its coefficients.
const REPAYING_VALUES: u64 = 16;
/// In fewer rows than a block loads at a time, planes of this length are quicker in strands.
const LONG_PLANE: u64 = 256;
/// The blocks for each SM that even out their ends.
const BLOCKS_PER_SM: u64 = 8;

impl Planner<'_> {
    /// `None` if the call has further tensors, or its rows are too narrow or too intricate.
    pub(super) fn write_flat(&mut self) -> Option<()> {
        let problem = self.problem;
        let (axis, size) = (problem.channel_dim, problem.dtype.size() as i64);
        let (inner, rows) = (problem.inner(), problem.outer());
        let columns = problem.channels * inner;
        let is_plain = !self.backward && !problem.residual.is_present() && !problem.mask.is_present();
        let is_simple = problem.samples == 1 && axis <= 1 && problem.ndim - axis <= 3;
        let has_contiguous_columns = (axis..problem.ndim).all(|dim| {
            let faster: u64 = problem.extents[dim + 1..problem.ndim].iter().product();
            problem.extents[dim] == 1 || problem.output.strides[dim] == faster as i64
        });
        let tiles = columns.div_ceil(FLAT_WIDTH.into());
        let fills_tiles = 4 * columns >= 3 * tiles * u64::from(FLAT_WIDTH);
        let fills_rows = rows >= FLAT_ROWS.into() || (rows > 1 && inner < LONG_PLANE);
        // Float64's coefficients take so many registers that few rows of single values are quicker in strands.
        let is_repaid = size < 8 || rows >= LONG_PLANE || inner > 1;
        let rows_to_spare = tiles * rows / (BLOCKS_PER_SM * u64::from(self.gpu.sms));
        let band_rows =
            REPAYING_VALUES.div_ceil(inner).min(rows_to_spare).max(1).next_multiple_of(FLAT_ROWS.into());
        let turns = tiles * rows.div_ceil(band_rows);
        let is_countable = columns.max(rows) < 1 << 31 && turns <= MAX_BLOCKS;
        if !(is_plain
            && is_simple
            && has_contiguous_columns
            && fills_tiles
            && fills_rows
            && is_repaid
            && is_countable)
        {
            return None;
        }
        let last = problem.ndim - 1;
        let from = |dim: usize| problem.input.strides[dim].wrapping_mul(size);
        self.p.flat = Flat {
            inner: inner.into(),
            line: if last > axis { problem.extents[last] } else { 1 }.into(),
            tiles: tiles.into(),
            columns: columns as u32,
            rows: rows as u32,
            band_rows: band_rows as u32,
            turns: turns as u32,
            from_row: from(0),
            from_channel: from(axis),
            from_line: from(last.saturating_sub(1)),
            from_element: from(last),
            to_row: problem.output.strides[0].wrapping_mul(size),
        };
        self.push(kernels::BATCHNORM_FLAT.variant(&[self.type_name()]), turns);
        Some(())
    }
}
