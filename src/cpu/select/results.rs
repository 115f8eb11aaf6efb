//! Writing the outputs of top-k and of the median family.

use super::key::{Key, Order};
use super::target::Position;
use crate::cpu::number;
use crate::problem::{DType, Neighbours, Select, TopK};

/// Top-k's outputs.
pub struct Winners<'a> {
    problem: &'a TopK,
    pub k: usize,
}

impl<'a> Winners<'a> {
    pub fn new(problem: &'a TopK) -> Self {
        Self { problem, k: problem.k as usize }
    }

    #[inline]
    pub fn first_place(&self, row: usize) -> usize {
        let inner = self.problem.inner as usize;
        if inner == 1 { row * self.k } else { row / inner * self.k * inner + row % inner }
    }

    /// Writes a row's j-th result.
    ///
    /// # Safety
    /// The outputs are writable, `first` is the first place of a row that no other thread has, `j` is under k, and
    /// `K` is an element's width.
    #[inline]
    pub unsafe fn write<K>(&self, first: usize, j: usize, index: i64, raw: K) {
        let TopK { values, indices, index_dtype, inner, .. } = *self.problem;
        let place = (first + j * inner as usize) as i64;
        // SAFETY: passed on from the caller.
        unsafe {
            if values != 0 {
                number::at::<K>(values, place).write(raw);
            }
            number::store_bits(index_dtype, indices, place, index as u64);
        }
    }
}

/// The median family's outputs.
pub struct Results<'a, K> {
    problem: &'a Select,
    order: Order<K>,
    dtype: DType,
    rows: usize,
}

impl<'a, K: Key> Results<'a, K> {
    pub fn new(problem: &'a Select, order: Order<K>) -> Self {
        Self { problem, order, dtype: problem.value_dtype(), rows: problem.rows.count() as usize }
    }

    #[inline]
    pub fn has_indices(&self) -> bool {
        self.problem.indices != 0
    }

    /// The key of a result that is an element, given how many values take part and the key of any rank.
    #[inline(always)]
    pub fn key(&self, members: usize, key_of: impl Fn(usize) -> K) -> K {
        if members == 0 { K::MAX } else { key_of(Position::new(&self.problem.target, 0, members).low) }
    }

    /// Writes a row's result and its index.
    ///
    /// # Safety
    /// The outputs are writable, no other thread has the row, and `K` is an element's width.
    #[inline(always)]
    pub unsafe fn write_element(&self, row: usize, index: usize, raw: K) {
        assert!(row < self.rows);
        // SAFETY: passed on from the caller.
        unsafe {
            *number::at(self.problem.values, row as i64) = raw;
            number::store_bits(self.problem.index_dtype, self.problem.indices, row as i64, index as u64);
        }
    }

    /// Writes a row's results where there are no indices.
    ///
    /// # Safety
    /// As for [`Self::write_element`].
    #[inline(always)]
    pub unsafe fn write(&self, row: usize, members: usize, key_of: impl Fn(usize) -> K) {
        let Select { target, rows, values, .. } = self.problem;
        assert!(row < self.rows);
        if !target.interpolates() {
            for t in 0..target.count() as usize {
                let key = if members == 0 { K::MAX } else { key_of(Position::new(target, t, members).low) };
                // SAFETY: this result's place in the output.
                unsafe { *number::at(*values, (t * self.rows + row) as i64) = self.order.raw(key) };
            }
            return;
        }
        let value = |rank| number::to_f64(rows.dtype, self.order.raw(key_of(rank)).bits());
        for t in 0..target.count() as usize {
            let mut result = f64::NAN;
            if members > 0 {
                let position = Position::new(target, t, members);
                result = position.interpolate(value(position.low), value(position.high));
            }
            let bits = number::canonical(self.dtype, result);
            // SAFETY: this result's place in the output.
            unsafe { number::store_bits(self.dtype, *values, (t * self.rows + row) as i64, bits) };
        }
    }

    /// Writes where a row's quantiles came from, given the index of any rank. Without members, that is `rank_of_nan`.
    ///
    /// # Safety
    /// As for [`Self::write_element`].
    pub unsafe fn write_neighbours(
        &self,
        row: usize,
        members: usize,
        rank_of_nan: usize,
        index_of: impl Fn(usize) -> usize,
    ) {
        let Some(Neighbours { indices, weights }) = self.problem.neighbours() else { return };
        let (target, count) = (&self.problem.target, self.problem.target.count() as usize);
        let results = (count * self.rows) as i64;
        assert!(row < self.rows);
        for t in 0..count {
            let position =
                if members == 0 { Position::exactly(rank_of_nan) } else { Position::new(target, t, members) };
            let place = (t * self.rows + row) as i64;
            // SAFETY: this result's places in the outputs.
            unsafe {
                *number::at(indices, place) = index_of(position.low) as i64;
                *number::at(weights, place) = 1.0 - position.upper_share();
                *number::at(indices, place + results) = index_of(position.high) as i64;
                *number::at(weights, place + results) = position.upper_share();
            }
        }
    }
}
