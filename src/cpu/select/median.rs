//! Median, k-th value and quantile: the choice of a method by the length of a row.

use super::bracket::{self, Scratch, Worker};
use super::key::{Key, Order};
use super::quick::{Answer, Query};
use super::results::Results;
use super::source::Source;
use super::target::Position;
use super::{kernels, neighbours, short, weighted};
use crate::cpu::threads::pieces;
use crate::cpu::{Cpu, scratch};
use crate::error::Result;
use crate::problem::{Quantiles, Rows, Select, Target};

/// From this many rows, a list of the results' positions repays its memory.
const ROWS_FOR_A_LIST: u64 = 8;

/// # Safety
/// As for [`crate::cpu::run`], and an element is as wide as `K`.
pub unsafe fn run<K: Key>(cpu: Cpu, problem: &Select) -> Result<()> {
    let Select { rows, target, nan, .. } = problem;
    if let Target::Quantiles(quantiles @ Quantiles { weights: Some(weights), .. }) = target {
        // SAFETY: passed on from the caller.
        return unsafe { weighted::run::<K>(cpu, problem, quantiles, &weights.rows) };
    }
    let order = Order::<K>::ascending(rows.dtype, false);
    let query = Query { order, target, nan: *nan };
    let (n, listed) =
        (rows.n() as usize, if rows.count() < ROWS_FOR_A_LIST { 0 } else { target.count() as usize });
    let positions = scratch::collect((0..listed).map(|t| Position::new(target, t, n)))?;
    let results = Results::new(problem, order).knowing(n, &positions);
    if problem.neighbours().is_some() {
        // SAFETY: passed on from the caller.
        return unsafe { neighbours::run(cpu, rows, &query, &results) };
    }
    if short::suits(cpu, rows, None) {
        // SAFETY: passed on from the caller.
        return unsafe { short::median(cpu, rows, &query, &results) };
    }
    // SAFETY: passed on from the caller.
    unsafe { by_row(cpu, rows, &query, &results, &mut Scratch::default()) }
}

/// Selects from one row at a time.
///
/// # Safety
/// The rows are readable, their results are writable, and an element is as wide as `K`.
pub unsafe fn by_row<K: Key>(
    cpu: Cpu,
    rows: &Rows,
    query: &Query<K>,
    results: &Results<K>,
    scratch: &mut Scratch<K>,
) -> Result<()> {
    let (n, order) = (rows.n() as usize, query.order);
    // Without indices, all of a row's results are written at once.
    let searches = if results.has_indices() { results.count() } else { 1 };
    let cached = n <= cpu.tuning.cached_row;
    // SAFETY: passed on from the caller.
    let source = unsafe { Source::<K>::new(rows, cached) };
    source.each_group_with(cpu, !cached, scratch, |cpu, scratch, group| {
        // Looks for result `t` in one block of a member, and writes it unless it must look further.
        let finish = |member, t, answer: &Answer<K>, start, raw: &[K]| {
            let (row, key_of) = (source.row(group, member), |rank| answer.key(rank));
            if !results.has_indices() {
                // SAFETY: passed on from the caller, and one thread finishes each member.
                unsafe { results.write(row, answer.members, key_of) };
                return true;
            }
            let found = kernels::find(cpu.level, order, raw, results.key(t, answer.members, key_of));
            // SAFETY: likewise.
            found.inspect(|&i| unsafe { results.write_element(t, row, start + i, raw[i]) }).is_some()
        };
        if cached {
            let Worker { quick, answer, buffer, .. } = &mut scratch.worker;
            return source.scan(cpu.level, group, (0..n, n), buffer, &mut |member, _, raw| {
                quick.solve(cpu.level, query, raw, answer)?;
                (0..searches).all(|t| finish(member, t, answer, 0, raw)).then_some(()).ok_or_else(changed)
            });
        }
        let locate = results.has_indices() && searches == 1;
        bracket::solve(cpu, (&source, group), query, locate, scratch, &|member, answer, from, buffer| {
            (0..searches).try_for_each(|t| {
                for block in pieces(from..n, source.block()) {
                    if finish(member, t, answer, block.start, source.read(group, member, block, buffer)?) {
                        return Ok(());
                    }
                }
                Err(changed())
            })
        })
    })
}

fn changed() -> crate::error::Error {
    error!(Invalid, "input changed during the call; nothing may write it until the call returns")
}
