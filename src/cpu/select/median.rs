//! Median, k-th value and quantile: the choice of a method by the length of a row, and the results.

use super::bracket::{self, Scratch, Worker};
use super::key::{Key, Order};
use super::quick::{Answer, Query};
use super::source::Source;
use super::target::Position;
use super::{kernels, short};
use crate::cpu::threads::pieces;
use crate::cpu::{Cpu, number};
use crate::error::Result;
use crate::problem::{DType, Select};

/// # Safety
/// As for [`crate::cpu::run`], and an element is as wide as `K`.
pub unsafe fn run<K: Key>(cpu: Cpu, problem: &Select) -> Result<()> {
    let Select { rows, target, nan, .. } = problem;
    let (n, order) = (rows.n() as usize, Order::<K>::ascending(rows.dtype, false));
    let query = Query { order, target, nan: *nan };
    let results = Results { problem, order, dtype: problem.value_dtype(), rows: rows.count() as usize };
    if short::suits(cpu, rows) {
        // SAFETY: passed on from the caller.
        return unsafe { short::median(cpu, rows, &query, &results) };
    }
    let cached = n <= cpu.tuning.cached_row;
    // SAFETY: passed on from the caller.
    let source = unsafe { Source::<K>::new(rows, cached) };
    source.each_group(cpu, !cached, |cpu, scratch: &mut Scratch<K>, group| {
        // Looks for the answer in one block of a member, and writes the results unless it must look further.
        let finish = |member, answer: &Answer<K>, start, raw: &[K]| {
            let (row, key_of) = (source.row(group, member), |rank| answer.key(rank));
            if !results.has_indices() {
                results.write(row, answer.members, key_of);
                return true;
            }
            let found = kernels::find(cpu.level, order, raw, results.key(answer.members, key_of));
            found.inspect(|&i| results.write_element(row, start + i, raw[i])).is_some()
        };
        if cached {
            let Worker { quick, answer, buffer, .. } = &mut scratch.worker;
            return source.scan(cpu.level, group, (0..n, n), buffer, &mut |member, _, raw| {
                quick.solve(cpu.level, &query, raw, answer)?;
                finish(member, answer, 0, raw).then_some(()).ok_or_else(changed)
            });
        }
        let locate = results.has_indices();
        bracket::solve(cpu, (&source, group), &query, locate, scratch, &|member, answer, from, buffer| {
            for block in pieces(from..n, source.block()) {
                if finish(member, answer, block.start, source.read(group, member, block, buffer)?) {
                    return Ok(());
                }
            }
            Err(changed())
        })
    })
}

fn changed() -> crate::error::Error {
    error!(Invalid, "input changed during the call; nothing may write it until the call returns")
}

/// The outputs. Only [`run`] makes one, so they are writable. Each row is written by one thread.
pub struct Results<'a, K> {
    problem: &'a Select,
    order: Order<K>,
    dtype: DType,
    rows: usize,
}

impl<K: Key> Results<'_, K> {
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
    #[inline(always)]
    pub fn write_element(&self, row: usize, index: usize, raw: K) {
        assert!(row < self.rows);
        // SAFETY: this row's place in the outputs. An element is as wide as `K`.
        unsafe {
            *number::at(self.problem.values, row as i64) = raw;
            number::store_bits(self.problem.index_dtype, self.problem.indices, row as i64, index as u64);
        }
    }

    /// Writes a row's results where there are no indices.
    #[inline(always)]
    pub fn write(&self, row: usize, members: usize, key_of: impl Fn(usize) -> K) {
        let Select { target, rows, values, .. } = self.problem;
        if !target.interpolates() {
            return self.write_element(row, 0, self.order.raw(self.key(members, key_of)));
        }
        assert!(row < self.rows);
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
}
