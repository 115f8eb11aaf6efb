//! Many short rows, one in each lane: a sorting network for medians, and k rounds of a search for top-k.

use super::kernels::{self, LINE_BYTES};
use super::key::{Key, Order};
use super::quick::Query;
use super::results::{Results, Winners};
use super::target::Position;
use crate::cpu::threads::pieces;
use crate::cpu::{Cpu, number, scratch, strided};
use crate::error::Result;
use crate::problem::Rows;
use std::ops::Range;

/// With fewer rows, most lanes would be idle.
const FEWEST_ROWS: u64 = 32;
/// But top-k's few rounds cost less than starting each of so many rows does.
const FEW_ROUNDS: u64 = 4;
const ROWS_FOR_FEW_ROUNDS: u64 = 12;

/// `k` is top-k's.
pub fn suits(cpu: Cpu, rows: &Rows, k: Option<u64>) -> bool {
    let fewest = if k.is_some_and(|k| k <= FEW_ROUNDS) { ROWS_FOR_FEW_ROUNDS } else { FEWEST_ROWS };
    rows.n() as usize <= cpu.tuning.lane_row && rows.count() >= fewest
}

/// Line i holds element i of each of some rows. Lanes past the last row hold anything.
struct Tile<'a, K> {
    rows: Range<usize>,
    /// The lanes in a line.
    line: usize,
    raw: &'a [K],
    keys: &'a mut [K],
    /// How many keys are the greatest possible.
    greatest: usize,
    /// Two lines to work in.
    spare: &'a mut [K],
}

/// # Safety
/// The rows are readable, and an element is as wide as `K`.
unsafe fn each_tile<K: Key>(
    cpu: Cpu,
    rows: &Rows,
    order: Order<K>,
    work: &(dyn Fn(Tile<K>) + Sync),
) -> Result<()> {
    let (n, count, line) = (rows.n() as usize, rows.count() as usize, LINE_BYTES / size_of::<K>());
    let offsets = scratch::collect((0..n).map(|i| rows.reduced.offset(i as u64)))?;
    let cpu = cpu.sized(count * n);
    cpu.each(cpu.split(count, line), &mut Vec::new(), |buffer, task| {
        let (raw, rest) = scratch::take(buffer, (2 * n + 2) * line)?.split_at_mut(n * line);
        let (keys, spare) = rest.split_at_mut(n * line);
        for tile in pieces(task, line) {
            let next = (tile.end < count).then(|| strided::dense_offset(&rows.kept, tile.end, 2)).flatten();
            for (&offset, raw) in offsets.iter().zip(raw.chunks_exact_mut(line)) {
                let base = number::at::<K>(rows.address, offset);
                // There are more streams here than hardware follows.
                next.inspect(|&next| strided::prefetch_all(base.wrapping_offset(next), line));
                // SAFETY: one element of each of the tile's rows.
                unsafe { strided::gather(base, &rows.kept, tile.start, &mut raw[..tile.len()]) };
            }
            let greatest = kernels::to_keys(cpu.level, order, raw, keys);
            work(Tile { rows: tile, line, raw, keys, greatest, spare });
        }
        Ok(())
    })
}

/// # Safety
/// As for [`each_tile`], and the outputs are writable.
pub unsafe fn topk<K: Key>(cpu: Cpu, rows: &Rows, order: Order<K>, winners: &Winners) -> Result<()> {
    let work = |Tile { rows, line, raw, keys, spare, .. }: Tile<K>| {
        let (best, numbers) = spare.split_at_mut(line);
        best.fill(K::MIN);
        numbers.fill(K::wrap(-1));
        let mut places = [0; LINE_BYTES];
        let places = &mut places[..rows.len()];
        rows.zip(&mut *places).for_each(|(row, place)| *place = winners.first_place(row));
        for j in 0..winners.k {
            kernels::next_best(cpu.level, keys, best, numbers);
            for (lane, &first) in places.iter().enumerate() {
                let index = numbers[lane].bits() as usize;
                // SAFETY: one of this tile's rows.
                unsafe { winners.write(first, j, index as i64, raw[index * line + lane]) };
            }
        }
    };
    // SAFETY: passed on from the caller.
    unsafe { each_tile(cpu, rows, order, &work) }
}

/// # Safety
/// As for [`topk`].
pub unsafe fn median<K: Key>(cpu: Cpu, rows: &Rows, query: &Query<K>, results: &Results<K>) -> Result<()> {
    let n = rows.n() as usize;
    let pairs = comparators(n)?;
    let work = |Tile { rows, line, raw, keys, greatest, spare }: Tile<K>| {
        kernels::exchange(cpu.level, keys, &pairs);
        let (sorted, wanted) = (&*keys, &mut spare[..line]);
        let key_of = |lane: usize| move |rank: usize| sorted[rank * line + lane];
        let members = |lane| match greatest {
            0 => n,
            _ => query.members(n, (0..n).rev().map(key_of(lane)).take_while(|&key| key == K::MAX).count()),
        };
        if !results.has_indices() {
            // SAFETY: this tile's rows.
            return rows
                .enumerate()
                .for_each(|(lane, row)| unsafe { results.write(row, members(lane), key_of(lane)) });
        } else if greatest == 0 {
            wanted.copy_from_slice(&sorted[Position::new(query.target, 0, n).low * line..][..line]);
        } else {
            (0..line).for_each(|lane| wanted[lane] = results.key(0, members(lane), key_of(lane)));
        }
        kernels::find_lines(cpu.level, query.order, raw, wanted);
        for (lane, row) in rows.enumerate() {
            let index = wanted[lane].bits() as usize;
            // SAFETY: one of this tile's rows.
            unsafe { results.write_element(0, row, index, raw[index * line + lane]) };
        }
    };
    // SAFETY: passed on from the caller.
    unsafe { each_tile(cpu, rows, query.order, &work) }
}

/// Batcher's merge exchange for `n` lines, each pair with the lower line first.
pub fn comparators(n: usize) -> Result<Vec<[u8; 2]>> {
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
