//! Many short rows: a sorting network, with one row in each lane.

use super::kernels::{self, LINE_BYTES};
use super::key::Key;
use super::median::Results;
use super::quick::Query;
use super::target::Position;
use crate::cpu::threads::pieces;
use crate::cpu::{Cpu, number, scratch, strided};
use crate::error::Result;
use crate::problem::Rows;

/// # Safety
/// The rows are readable, and an element is as wide as `K`.
pub unsafe fn run<K: Key>(cpu: Cpu, rows: &Rows, query: &Query<K>, results: &Results<K>) -> Result<()> {
    let (n, count, line) = (rows.n() as usize, rows.count() as usize, LINE_BYTES / size_of::<K>());
    let pairs = comparators(n)?;
    let offsets = scratch::collect((0..n).map(|i| rows.reduced.offset(i as u64)))?;
    let cpu = cpu.sized(count * n);
    cpu.each(cpu.split(count, line), &mut Vec::new(), |buffer, task| {
        // Line i of a tile holds element i of each of its rows.
        let (raw, rest) = scratch::take(buffer, (2 * n + 1) * line)?.split_at_mut(n * line);
        let (sorted, wanted) = rest.split_at_mut(n * line);
        for tile in pieces(task, line) {
            let next = (tile.end < count).then(|| strided::dense_offset(&rows.kept, tile.end, 2)).flatten();
            for (&offset, raw) in offsets.iter().zip(raw.chunks_exact_mut(line)) {
                let base = number::at::<K>(rows.address, offset);
                // There are more streams here than hardware follows.
                next.inspect(|&next| strided::prefetch_all(base.wrapping_offset(next), line));
                // SAFETY: one element of each of the tile's rows.
                unsafe { strided::gather(base, &rows.kept, tile.start, &mut raw[..tile.len()]) };
            }
            let greatest = kernels::to_keys(cpu.level, query.order, raw, sorted);
            kernels::exchange(cpu.level, sorted, &pairs);
            let sorted = &*sorted;
            let key_of = |lane: usize| move |rank: usize| sorted[rank * line + lane];
            let members = |lane| match greatest {
                0 => n,
                _ => {
                    query.members(n, (0..n).rev().map(key_of(lane)).take_while(|&key| key == K::MAX).count())
                }
            };
            if results.has_indices() {
                if greatest == 0 {
                    wanted.copy_from_slice(&sorted[Position::new(query.target, 0, n).low * line..][..line]);
                } else {
                    for (lane, wanted) in wanted.iter_mut().enumerate() {
                        *wanted = results.key(members(lane), key_of(lane));
                    }
                }
                kernels::find_lines(cpu.level, query.order, raw, wanted);
                for (lane, row) in tile.enumerate() {
                    let index = wanted[lane].bits() as usize;
                    results.write_element(row, index, raw[index * line + lane]);
                }
            } else {
                tile.enumerate().for_each(|(lane, row)| results.write(row, members(lane), key_of(lane)));
            }
        }
        Ok(())
    })
}

/// Batcher's merge exchange for `n` lines, each pair with the lower line first.
fn comparators(n: usize) -> Result<Vec<[u8; 2]>> {
    let mut pairs = Vec::new();
    let halves =
        |from: usize| std::iter::successors(Some(from), |half| Some(half / 2)).take_while(|&half| half > 0);
    let top = n.next_power_of_two() / 2;
    for bit in halves(top) {
        let merges = halves(top).take_while(|&span| span > bit).map(|span| (span - bit, bit));
        for (distance, side) in std::iter::once((bit, 0)).chain(merges) {
            for low in (0..n - distance).filter(|low| low & bit == side) {
                scratch::push(&mut pairs, [low as u8, (low + distance) as u8])?;
            }
        }
    }
    Ok(pairs)
}
