//! Quantiles with the indices of their neighbours, by quickselect on keys and indices together.

use super::key::{Key, Order};
use super::quick::{Answer, Query};
use super::results::Results;
use super::source::Source;
use crate::cpu::{Cpu, scratch};
use crate::error::Result;
use crate::problem::{NanRule, Rows};

#[derive(Default)]
struct Scratch<K> {
    buffer: Vec<K>,
    /// Each key and its index. No two are equal, so their order is the stable sort's.
    elements: Vec<(K, usize)>,
    answer: Answer<K>,
}

/// Puts the elements of some ascending ranks in their places. The first element has rank `base`.
fn place<K: Key>(elements: &mut [(K, usize)], base: usize, ranks: &[usize]) {
    let middle = ranks.len() / 2;
    let Some(&rank) = ranks.get(middle) else { return };
    if ranks.len() == elements.len() {
        return elements.sort_unstable();
    }
    let (lower, _, upper) = elements.select_nth_unstable(rank - base);
    place(lower, base, &ranks[..middle]);
    place(upper, rank + 1, &ranks[middle + 1..]);
}

fn load<K: Key>(order: Order<K>, raw: &[K], elements: &mut Vec<(K, usize)>) -> Result<()> {
    elements.clear();
    scratch::reserve(elements, raw.len())?;
    elements.extend(raw.iter().enumerate().map(|(index, &raw)| (order.key(raw), index)));
    Ok(())
}

/// # Safety
/// The rows are readable, the outputs are writable, and an element is as wide as `K`.
pub unsafe fn run<K: Key>(cpu: Cpu, rows: &Rows, query: &Query<K>, results: &Results<K>) -> Result<()> {
    let n = rows.n() as usize;
    // A result that is NaN takes the rank that PyTorch sends its gradient to.
    let rank_of_nan = if query.nan == NanRule::Skipped { 0 } else { n - 1 };
    // SAFETY: passed on from the caller.
    let source = unsafe { Source::<K>::new(rows, true) };
    source.each_group(cpu, false, |cpu, Scratch { buffer, elements, answer }, group| {
        source.scan(cpu.level, group, (0..n, n), buffer, &mut |member, _, raw| {
            load(query.order, raw, elements)?;
            let members = query.members(n, elements.iter().filter(|(key, _)| *key == K::MAX).count());
            answer.ask(query.target, members)?;
            place(elements, 0, if members == 0 { std::slice::from_ref(&rank_of_nan) } else { &answer.ranks });
            let row = source.row(group, member);
            // SAFETY: passed on from the caller, and one thread has each member.
            unsafe {
                results.write(row, members, |rank| elements[rank].0);
                results.write_neighbours(row, members, rank_of_nan, |rank| elements[rank].1);
            }
            Ok(())
        })
    })
}
