//! Passes over a row's keys and weights, a block at a time.

use crate::cpu::select::key::{Key, Order};
use crate::cpu::threads::pieces;
use crate::cpu::{Cpu, number, scratch, strided};
use crate::error::Result;
use crate::problem::{DType, NanRule, Rows, Select};
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

/// The keys and the weights of some elements.
#[derive(Default)]
pub struct Block<K> {
    keys: Vec<K>,
    weights: Vec<u64>,
    /// The row that it holds whole.
    holds: Option<usize>,
}

/// Rows and weights that are readable for `'a`.
pub struct WeightedRows<'a, K> {
    values: &'a Rows,
    weights: &'a Rows,
    pub order: Order<K>,
    pub skips_nan: bool,
    pub n: usize,
}

/// Fills `wide` with the float64 bits of a row's weights from `start`. A zero is +0.
///
/// # Safety
/// Those weights are readable, and of type `T`.
unsafe fn widen<T: Copy>(rows: &Rows, row: usize, start: usize, wide: &mut [u64], value: impl Fn(T) -> f64) {
    let first = number::at::<T>(rows.address, rows.kept.offset(row as u64));
    let stride = rows.reduced.innermost().stride as isize;
    for (offset, run) in strided::runs(&rows.reduced, start, wide.len()) {
        for (i, bits) in wide[run].iter_mut().enumerate() {
            // SAFETY: passed on from the caller.
            *bits = (value(unsafe { *first.offset(offset + i as isize * stride) }) + 0.0).to_bits();
        }
    }
}

impl<'a, K: Key> WeightedRows<'a, K> {
    /// # Safety
    /// The problem's rows and their weights are readable for `'a`, and an element is as wide as `K`.
    pub unsafe fn new(problem: &'a Select, weights: &'a Rows) -> Self {
        let order = Order::ascending(problem.rows.dtype, false);
        let skips_nan = order.has_nan() && problem.nan == NanRule::Skipped;
        Self { values: &problem.rows, weights, order, skips_nan, n: problem.rows.n() as usize }
    }

    /// A skipped value gets no weight, unless that is negative.
    fn load(&self, row: usize, range: Range<usize>, block: &mut Block<K>) -> Result<()> {
        assert!(range.end <= self.n && (row as u64) < self.values.count());
        let keys = scratch::take(&mut block.keys, range.len())?;
        let wide = scratch::take(&mut block.weights, range.len())?;
        let (values, weights, start) = (self.values, self.weights, range.start);
        // SAFETY: elements of one of the rows, and their weights, each read as wide as it is.
        unsafe {
            let first = number::at::<K>(values.address, values.kept.offset(row as u64));
            strided::gather(first, &values.reduced, start, keys);
            let value = |bits| number::to_f64(weights.dtype, bits);
            match (weights.dtype, weights.dtype.size()) {
                (DType::F64, _) => widen(weights, row, start, wide, |weight: f64| weight),
                (DType::F32, _) => widen(weights, row, start, wide, |weight: f32| weight.into()),
                (_, 1) => widen(weights, row, start, wide, |bits: u8| value(bits.into())),
                (_, 2) => widen(weights, row, start, wide, |bits: u16| value(bits.into())),
                (_, 4) => widen(weights, row, start, wide, |bits: u32| value(bits.into())),
                _ => widen(weights, row, start, wide, value),
            }
        }
        keys.iter_mut().for_each(|key| *key = self.order.key(*key));
        if self.skips_nan {
            for (&key, weight) in keys.iter().zip(wide) {
                let stays = key != K::MAX || f64::from_bits(*weight) < 0.0;
                *weight = if stays { *weight } else { 0 };
            }
        }
        Ok(())
    }

    /// Adds each block of a row to `total`. Where threads share the row, each task has a total of its own, from
    /// `start`, which `merge` then adds to that.
    pub fn fold<T: Send>(
        &self,
        (cpu, row, block): (Cpu, usize, &mut Block<K>),
        total: &mut T,
        start: impl Fn() -> Result<T> + Sync,
        add: impl Fn(&mut T, &[K], &[u64]) -> Result<()> + Sync,
        merge: impl Fn(&mut T, T) -> Result<()> + Sync,
    ) -> Result<()> {
        let add_range = |block: &mut Block<K>, total: &mut T, range| {
            pieces(range, cpu.tuning.cached_row).try_for_each(|piece| {
                let (len, whole) = (piece.len(), (piece.len() == self.n).then_some(row));
                if whole.is_none() || block.holds != whole {
                    self.load(row, piece, block)?;
                    block.holds = whole;
                }
                add(total, &block.keys[..len], &block.weights[..len])
            })
        };
        if cpu.threads == 1 {
            return add_range(block, total, 0..self.n);
        }
        let total = Mutex::new(total);
        cpu.each(cpu.split(self.n, cpu.tuning.cached_row), block, |block, range| {
            let mut own = start()?;
            add_range(block, &mut own, range)?;
            merge(&mut total.lock().unwrap_or_else(PoisonError::into_inner), own)
        })
    }
}
