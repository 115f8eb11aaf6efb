//! Writing the outputs of top-k and of the median family.

use super::key::{Key, Order};
use super::target::Position;
use crate::cpu::number;
use crate::problem::{DType, Neighbours, Select, TopK};

/// Top-k's outputs.
#[derive(Clone, Copy)]
pub struct Winners<'a> {
    problem: &'a TopK,
    pub k: usize,
    first_row: usize,
    first_index: i64,
}

impl<'a> Winners<'a> {
    pub fn new(problem: &'a TopK) -> Self {
        Self { problem, k: problem.k as usize, first_row: 0, first_index: 0 }
    }

    /// For a part of the input whose rows and indices are counted from these.
    pub fn of_part(&self, first_row: usize, first_index: usize) -> Self {
        Self { first_row, first_index: first_index as i64, ..*self }
    }

    #[inline]
    pub fn first_place(&self, row: usize) -> usize {
        let (inner, row) = (self.problem.inner as usize, self.first_row + row);
        if inner == 1 { row * self.k } else { row / inner * self.k * inner + row % inner }
    }

    /// Writes a row's j-th result. An index of -1 is padding.
    ///
    /// # Safety
    /// The outputs are writable, `first` is the first place of a row that no other thread has, `j` is under k, and
    /// `K` is an element's width.
    #[inline]
    pub unsafe fn write<K>(&self, first: usize, j: usize, index: i64, raw: K) {
        let TopK { values, indices, index_dtype, inner, .. } = *self.problem;
        let place = (first + j * inner as usize) as i64;
        let index = if index < 0 { index } else { self.first_index + index };
        // SAFETY: passed on from the caller.
        unsafe {
            if values != 0 {
                number::at::<K>(values, place).write(raw);
            }
            number::store_bits(index_dtype, indices, place, index as u64);
        }
    }

    /// Writes the elements at the first k of some indices as a row's results, and pads them if there are fewer.
    ///
    /// # Safety
    /// As for [`Self::write`].
    #[inline]
    pub unsafe fn write_row<K: Key>(&self, row: usize, found: &[usize], element: impl Fn(usize) -> K) {
        let TopK { values, indices, index_dtype, inner, .. } = *self.problem;
        let (first, first_index, found) =
            (self.first_place(row), self.first_index, &found[..found.len().min(self.k)]);
        let places = found.iter().enumerate().map(|(j, &index)| ((first + j * inner as usize) as i64, index));
        // SAFETY: passed on from the caller. Each loop has one type, and nothing to test.
        unsafe {
            if values != 0 {
                places.clone().for_each(|(place, index)| *number::at(values, place) = element(index));
            }
            let places = places.map(|(place, index)| (place, first_index + index as i64));
            match index_dtype {
                _ if indices == 0 => {}
                DType::I32 => places.for_each(|(place, index)| *number::at(indices, place) = index as i32),
                _ => places.for_each(|(place, index)| *number::at(indices, place) = index),
            }
            (found.len()..self.k).for_each(|j| self.write(first, j, -1, K::wrap(0)));
        }
    }
}

/// The median family's outputs.
#[derive(Clone, Copy)]
pub struct Results<'a, K> {
    problem: &'a Select,
    order: Order<K>,
    dtype: DType,
    rows: usize,
    first_row: usize,
    first_index: usize,
    /// A number of values, and each result's position among so many.
    known: (usize, &'a [Position]),
}

impl<'a, K: Key> Results<'a, K> {
    pub fn new(problem: &'a Select, order: Order<K>) -> Self {
        let (dtype, rows) = (problem.value_dtype(), problem.rows.count() as usize);
        Self { problem, order, dtype, rows, first_row: 0, first_index: 0, known: (0, &[]) }
    }

    /// For rows of which most have `members` values that take part.
    pub fn knowing(self, members: usize, positions: &'a [Position]) -> Self {
        Self { known: (members, positions), ..self }
    }

    #[inline(always)]
    fn position(&self, t: usize, members: usize) -> Position {
        match self.known {
            (usual, positions) if usual == members && t < positions.len() => positions[t],
            _ => Position::new(&self.problem.target, t, members),
        }
    }

    /// For outputs that have this many rows, which the input does not.
    pub fn among(self, rows: usize) -> Self {
        Self { rows, ..self }
    }

    /// For a part of the input whose rows and indices are counted from these.
    pub fn of_part(&self, first_row: usize, first_index: usize) -> Self {
        Self { first_row, first_index, ..*self }
    }

    /// Results for each row.
    #[inline]
    pub fn count(&self) -> usize {
        self.problem.target.count() as usize
    }

    #[inline(always)]
    fn place(&self, t: usize, row: usize) -> i64 {
        assert!(self.first_row + row < self.rows);
        (t * self.rows + self.first_row + row) as i64
    }

    #[inline]
    pub fn has_indices(&self) -> bool {
        self.problem.indices != 0
    }

    /// The key of result `t`, which is an element, given how many values take part and the key of any rank.
    #[inline(always)]
    pub fn key(&self, t: usize, members: usize, key_of: impl Fn(usize) -> K) -> K {
        if members == 0 { K::MAX } else { key_of(self.position(t, members).low) }
    }

    /// Writes a row's result `t` and its index.
    ///
    /// # Safety
    /// The outputs are writable, `t` is a result, no other thread has the row, and `K` is an element's width.
    #[inline(always)]
    pub unsafe fn write_element(&self, t: usize, row: usize, index: usize, raw: K) {
        let (place, index) = (self.place(t, row), self.first_index + index);
        // SAFETY: passed on from the caller.
        unsafe {
            *number::at(self.problem.values, place) = raw;
            number::store_bits(self.problem.index_dtype, self.problem.indices, place, index as u64);
        }
    }

    /// Writes these bits, and the index -1, as each of a row's results.
    ///
    /// # Safety
    /// As for [`Self::write_element`].
    pub unsafe fn write_absent(&self, row: usize, bits: u64) {
        for place in (0..self.count()).map(|t| self.place(t, row)) {
            // SAFETY: passed on from the caller.
            unsafe {
                number::store_bits(self.dtype, self.problem.values, place, bits);
                number::store_bits(self.problem.index_dtype, self.problem.indices, place, u64::MAX);
            }
        }
    }

    /// Writes a row's results where there are no indices.
    ///
    /// # Safety
    /// As for [`Self::write_element`].
    #[inline(always)]
    pub unsafe fn write(&self, row: usize, members: usize, key_of: impl Fn(usize) -> K) {
        let Select { target, rows, values, .. } = self.problem;
        if !target.interpolates() {
            for t in 0..target.count() as usize {
                let key = self.key(t, members, &key_of);
                // SAFETY: this result's place in the output.
                unsafe { *number::at(*values, self.place(t, row)) = self.order.raw(key) };
            }
            return;
        }
        // SAFETY: passed on from the caller.
        unsafe {
            // The usual types are constants, which spares each result several jumps.
            match (size_of::<K>(), rows.dtype, self.dtype) {
                (4, DType::F32, DType::F32) => self.interpolate([DType::F32; 2], row, members, key_of),
                (8, DType::F64, DType::F64) => self.interpolate([DType::F64; 2], row, members, key_of),
                _ => self.interpolate([rows.dtype, self.dtype], row, members, key_of),
            }
        }
    }

    /// # Safety
    /// As for [`Self::write_element`], and the types are the input's and the output's.
    #[inline(always)]
    unsafe fn interpolate(
        &self,
        [from, to]: [DType; 2],
        row: usize,
        members: usize,
        key_of: impl Fn(usize) -> K,
    ) {
        let value = |rank| number::to_f64(from, self.order.raw(key_of(rank)).bits());
        for t in 0..self.count() {
            let mut result = f64::NAN;
            if members > 0 {
                let position = self.position(t, members);
                result = position.interpolate(value(position.low), value(position.high));
            }
            // SAFETY: this result's place in the output.
            unsafe {
                number::store_bits(to, self.problem.values, self.place(t, row), number::canonical(to, result))
            };
        }
    }

    /// Writes a row's result `t`, which is the value of a key, or NaN.
    ///
    /// # Safety
    /// As for [`Self::write_element`].
    #[inline]
    pub unsafe fn write_key(&self, row: usize, t: usize, key: Option<K>) {
        let Select { rows, values, .. } = self.problem;
        let mut bits = self.order.raw(key.unwrap_or(K::MAX)).bits();
        if self.dtype != rows.dtype {
            bits = number::canonical(self.dtype, number::to_f64(rows.dtype, bits));
        }
        // SAFETY: this result's place in the output.
        unsafe { number::store_bits(self.dtype, *values, self.place(t, row), bits) };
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
        let count = self.count();
        let results = (count * self.rows) as i64;
        for t in 0..count {
            let position =
                if members == 0 { Position::exactly(rank_of_nan) } else { self.position(t, members) };
            let place = self.place(t, row);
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
