//! From a window in order to its output.

use super::tile::Tile;
use crate::cpu::number;
use crate::cpu::select::key::{Key, Order};
use crate::problem::DType;

/// A window's keys, as far as they are in order.
pub trait Ranked<K> {
    /// How many of them are NaNs that take no part.
    fn skipped(&self) -> u64;
    /// The n-th least.
    fn nth(&mut self, n: u64) -> K;
}

/// Writes the result of the window that is the tile's `x`-th along the first axis.
///
/// # Safety
/// The output is this thread's to write, and `K` is as wide as an input.
#[inline(always)]
pub unsafe fn write<K: Key>(order: Order<K>, tile: &Tile, window: &mut impl Ranked<K>, x: usize, index: i64) {
    let filter = tile.tiling.filter;
    let present = filter.count - window.skipped();
    let Some(min_count) = filter.min_count else {
        let rank = if present == filter.count { filter.rank } else { filter.rank_among(present) };
        // SAFETY: passed on from the caller.
        return unsafe { number::at::<K>(filter.output, index).write(order.raw(window.nth(rank))) };
    };
    let present = present.min(tile.corner[0] as u64 + x as u64 + 1);
    let mut mean = f64::NAN;
    if present >= min_count {
        mean = number_of(filter.dtype, order, window.nth((present - 1) / 2));
        if present.is_multiple_of(2) {
            let upper = number_of(filter.dtype, order, window.nth(present / 2));
            mean = if (mean + upper).is_infinite() { mean / 2.0 + upper / 2.0 } else { (mean + upper) / 2.0 };
        }
    }
    // SAFETY: passed on from the caller.
    unsafe {
        // Adding zero makes a zero positive. The usual types are spared a call.
        match filter.output_dtype() {
            DType::F64 if !mean.is_nan() => number::at::<f64>(filter.output, index).write(mean + 0.0),
            DType::F32 if !mean.is_nan() => number::at::<f32>(filter.output, index).write(mean as f32 + 0.0),
            dtype => number::store_bits(dtype, filter.output, index, number::canonical(dtype, mean)),
        }
    }
}

#[inline(always)]
fn number_of<K: Key>(dtype: DType, order: Order<K>, key: K) -> f64 {
    let bits = order.raw(key).bits();
    match dtype {
        DType::F64 => f64::from_bits(bits),
        DType::F32 => f32::from_bits(bits as u32).into(),
        _ => number::to_f64(dtype, bits),
    }
}
