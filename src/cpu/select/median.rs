//! Median, k-th value and quantile: the choice of a method by the length of a row.

use super::bracket::{self, Scratch, Worker};
use super::key::{Key, Order};
use super::quick::{Answer, Query};
use super::results::Results;
use super::source::Source;
use super::{kernels, neighbours, short};
use crate::cpu::Cpu;
use crate::cpu::threads::pieces;
use crate::error::Result;
use crate::problem::Select;

/// # Safety
/// As for [`crate::cpu::run`], and an element is as wide as `K`.
pub unsafe fn run<K: Key>(cpu: Cpu, problem: &Select) -> Result<()> {
    let Select { rows, target, nan, .. } = problem;
    let (n, order) = (rows.n() as usize, Order::<K>::ascending(rows.dtype, false));
    let query = Query { order, target, nan: *nan };
    let results = Results::new(problem, order);
    if problem.neighbours().is_some() {
        // SAFETY: passed on from the caller.
        return unsafe { neighbours::run(cpu, rows, &query, &results) };
    }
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
                // SAFETY: passed on from the caller, and one thread finishes each member.
                unsafe { results.write(row, answer.members, key_of) };
                return true;
            }
            let found = kernels::find(cpu.level, order, raw, results.key(answer.members, key_of));
            // SAFETY: likewise.
            found.inspect(|&i| unsafe { results.write_element(row, start + i, raw[i]) }).is_some()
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
