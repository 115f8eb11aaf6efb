//! Top-k by lane minima.
//!
//! One pass cuts a row into chunks of some vectors, and keeps the best key in each lane of each chunk. The k-th
//! best of those is a threshold that at least k elements reach. Only the lanes that reach it are read again, and
//! there are about k of them whatever the data is. The elements that reach it are the candidates.

use super::bracket;
use super::kernels::{self, Flagged};
use super::key::{Key, Order};
use super::quick::Query;
use super::results::Winners;
use super::short;
use super::source::{Group, Source};
use crate::cpu::{Cpu, number, scratch};
use crate::error::Result;
use crate::problem::{NanRule, Rows, Target, TopK};
use std::sync::OnceLock;

/// Reading an element again costs about as much as selecting among this many minima.
const REREAD_COST: usize = 4;
/// The most vectors in a chunk when rows are read across, so that a tile of whole chunks stays in cache.
const DEEPEST_ACROSS: usize = 64;
/// Short rows take one round for each winner. Past this many bytes of winners, the general method is faster.
pub const MOST_ROUND_BYTES: usize = 64;

#[derive(Default)]
pub struct Scratch<K> {
    minima: Vec<K>,
    buffer: Vec<K>,
    row: RowScratch<K>,
}

#[derive(Default)]
struct RowScratch<K> {
    select: bracket::Scratch<K>,
    flagged: Vec<Flagged>,
    /// The candidates, in the order of their indices.
    keys: Vec<K>,
    indices: Vec<usize>,
    spare: (Vec<K>, Vec<usize>),
    packed: Vec<u64>,
    pairs: Vec<(i64, usize)>,
}

/// Only [`by_minima`] makes one, so the problem's buffers are there.
struct Call<'a, K> {
    problem: &'a TopK,
    source: Source<'a, K>,
    order: Order<K>,
    winners: Winners<'a>,
    lanes: usize,
}

/// # Safety
/// As for [`crate::cpu::run`], and an element is as wide as `K`.
pub unsafe fn run<K: Key>(cpu: Cpu, problem: &TopK) -> Result<()> {
    let winners = Winners::new(problem);
    if short::suits(cpu, &problem.rows, Some(problem.k))
        && problem.lengths == 0
        && winners.k * size_of::<K>() <= MOST_ROUND_BYTES
    {
        // SAFETY: passed on from the caller.
        return unsafe { short::topk(cpu, &problem.rows, order::<K>(problem), &winners) };
    }
    // SAFETY: passed on from the caller.
    unsafe { by_minima::<K>(cpu, problem, &problem.rows, winners, &mut Scratch::default()) }
}

pub fn order<K: Key>(problem: &TopK) -> Order<K> {
    let ascending = Order::ascending(problem.rows.dtype, problem.by_magnitude);
    if problem.smallest { ascending } else { ascending.reversed() }
}

/// Selects from the problem's rows, or from a part of them. They may be shorter than k.
///
/// # Safety
/// As for [`run`], and no other thread has these rows' results.
pub unsafe fn by_minima<K: Key>(
    cpu: Cpu,
    problem: &TopK,
    rows: &Rows,
    winners: Winners,
    scratch: &mut Scratch<K>,
) -> Result<()> {
    // SAFETY: passed on from the caller.
    let (source, order) = (unsafe { Source::new(rows, false) }, order(problem));
    let call = Call { problem, source, order, winners, lanes: kernels::lanes::<K>(cpu.level) };
    call.source.each_group_with(cpu, true, scratch, |cpu, scratch, group| call.group(cpu, scratch, group))
}

impl<K: Key> Call<'_, K> {
    /// How many leading elements of a member take part.
    fn length(&self, group: Group, member: usize) -> usize {
        let TopK { lengths, length_dtype, .. } = *self.problem;
        if lengths == 0 {
            return self.source.n;
        }
        // SAFETY: there is a length for each row. Any that is not clamped is exact as float64.
        let length = unsafe { number::load(length_dtype, lengths, self.source.row(group, member) as i64) };
        (length as usize).min(self.source.n)
    }

    fn group(&self, cpu: Cpu, scratch: &mut Scratch<K>, group: Group) -> Result<()> {
        let Self { source, order, winners: winners @ Winners { k, .. }, lanes, .. } = self;
        let longest = (0..group.len).map(|member| self.length(group, member)).max().unwrap_or(0);
        // This balances the n / depth minima against the k * depth elements that are read again.
        let deepest = if source.is_across() { DEEPEST_ACROSS } else { usize::MAX };
        let depth = (longest / (k * REREAD_COST)).isqrt().clamp(1, deepest);
        let chunk = depth * lanes;
        let minima_of = |len: usize| len.div_ceil(chunk) * lanes;
        let (pitch, block) = (minima_of(longest), source.block().next_multiple_of(chunk));
        let minima = scratch::take(&mut scratch.minima, group.len * pitch)?;

        let address = minima.as_mut_ptr().expose_provenance();
        cpu.each(cpu.split(longest, block), &mut scratch.buffer, |buffer, segment| {
            source.scan(cpu.level, group, (segment, block), buffer, &mut |member, start, raw| {
                let raw = &raw[..raw.len().min(self.length(group, member).saturating_sub(start))];
                let first = number::at(address, (member * pitch + start / depth) as i64);
                // SAFETY: blocks are whole chunks up to `longest`, so each has its own part of `minima`.
                let minima = unsafe { std::slice::from_raw_parts_mut(first, minima_of(raw.len())) };
                kernels::lane_minima(cpu.level, *order, raw, depth, minima);
                Ok(())
            })
        })?;

        let inside = if group.len == 1 { cpu } else { cpu.alone() };
        cpu.each(0..group.len, &mut scratch.row, |row, member| {
            let (len, element) = (self.length(group, member), source.elements(group, member));
            let minima = &minima[member * pitch..][..minima_of(len)];
            if len <= k * REREAD_COST && depth == 1 {
                // The minima are the keys themselves.
                row.take_best(inside, &minima[..len], *k)?;
            } else {
                let threshold =
                    if minima.len() < *k { K::MAX } else { kth(inside, &mut row.select, minima, k - 1)? };
                let flagged = scratch::take(&mut row.flagged, (2 * k).min(minima.len() / lanes) + 1)?;
                let count = kernels::flag(cpu.level, minima, threshold, *k, flagged);
                row.gather(count, [chunk, *lanes, len], threshold, |i| order.key(element(i)))?;
                // Sorting a few candidates too many is cheaper than dropping them first.
                if row.keys.len() > if self.problem.sorted { k + k / 4 + 4 } else { *k } {
                    row.keep_best(inside, *k)?;
                }
            }
            if self.problem.sorted {
                row.sort(len)?;
            }
            // SAFETY: one of this group's rows.
            unsafe { winners.write_row(source.row(group, member), &row.indices, element) };
            Ok(())
        })
    }
}

impl<K: Key> RowScratch<K> {
    /// Makes candidates of the elements that reach the threshold, in the first `count` flagged chunks.
    fn gather(
        &mut self,
        count: usize,
        [chunk, lanes, len]: [usize; 3],
        threshold: K,
        key_at: impl Fn(usize) -> K,
    ) -> Result<()> {
        self.keys.clear();
        self.indices.clear();
        for &(number, flagged) in &self.flagged[..count] {
            scratch::reserve(&mut self.keys, chunk)?;
            scratch::reserve(&mut self.indices, chunk)?;
            let (keys, indices) = (self.keys.spare_capacity_mut(), self.indices.spare_capacity_mut());
            let (start, end, mut kept) = (number * chunk, len.min((number + 1) * chunk), 0);
            let mut offer = |i| {
                let key = key_at(i);
                keys[kept].write(key);
                indices[kept].write(i);
                kept += usize::from(key <= threshold);
            };
            if flagged.is_power_of_two() {
                let mut i = start + flagged.trailing_zeros() as usize;
                while i < end {
                    offer(i);
                    i += lanes;
                }
            } else {
                let mut vector = start;
                while vector < end {
                    let mut rest = flagged & u64::MAX >> (64 - lanes.min(end - vector));
                    while rest != 0 {
                        offer(vector + rest.trailing_zeros() as usize);
                        rest &= rest - 1;
                    }
                    vector += lanes;
                }
            }
            // SAFETY: `kept` more items of each were written.
            unsafe {
                self.keys.set_len(self.keys.len() + kept);
                self.indices.set_len(self.indices.len() + kept);
            }
        }
        Ok(())
    }

    /// Makes candidates of the best `k` of a whole row's keys. Among equal keys, those are the first.
    fn take_best(&mut self, cpu: Cpu, keys: &[K], k: usize) -> Result<()> {
        let k = k.min(keys.len());
        let last = if k == keys.len() { K::MAX } else { kth(cpu, &mut self.select, keys, k - 1)? };
        let mut ties = k - kernels::count_under(cpu.level, keys, last);
        let (places, mut kept, mut i) = (scratch::take(&mut self.indices, k + 1)?, 0, 0);
        while ties > 0 {
            places[kept] = i;
            kept += usize::from(keys[i] <= last);
            ties -= usize::from(keys[i] == last);
            i += 1;
        }
        while kept < k {
            places[kept] = i;
            kept += usize::from(keys[i] < last);
            i += 1;
        }
        self.indices.truncate(k);
        self.keys.clear();
        scratch::reserve(&mut self.keys, k)?;
        self.keys.extend(self.indices.iter().map(|&i| keys[i]));
        Ok(())
    }

    /// Drops all but the best `k` candidates.
    fn keep_best(&mut self, cpu: Cpu, k: usize) -> Result<()> {
        let (mut keys, mut indices) = std::mem::take(&mut self.spare);
        std::mem::swap(&mut keys, &mut self.keys);
        std::mem::swap(&mut indices, &mut self.indices);
        self.take_best(cpu, &keys, k)?;
        self.indices.iter_mut().for_each(|place| *place = indices[*place]);
        self.spare = (keys, indices);
        Ok(())
    }

    /// Puts the candidates' indices, which are under `len`, in the order of their ranks.
    fn sort(&mut self, len: usize) -> Result<()> {
        let candidates = self.keys.iter().zip(&self.indices);
        let index_bits = 64 - K::BITS;
        if len >> index_bits == 0 {
            let packed = scratch::take(&mut self.packed, self.keys.len())?;
            for (packed, (&key, &index)) in packed.iter_mut().zip(candidates) {
                *packed = (key ^ K::MIN).bits() << index_bits | index as u64;
            }
            packed.sort_unstable();
            let mask = (1 << index_bits) - 1;
            self.indices.iter_mut().zip(packed).for_each(|(index, packed)| *index = *packed as usize & mask);
        } else {
            let pairs = scratch::take(&mut self.pairs, self.keys.len())?;
            pairs.iter_mut().zip(candidates).for_each(|(pair, (&key, &index))| *pair = (key.into(), index));
            pairs.sort_unstable_by_key(|&(key, index)| i128::from(key) << 64 | index as i128);
            self.indices.iter_mut().zip(pairs).for_each(|(index, pair)| *index = pair.1);
        }
        Ok(())
    }
}

/// The key of one rank.
fn kth<K: Key>(cpu: Cpu, scratch: &mut bracket::Scratch<K>, keys: &[K], rank: usize) -> Result<K> {
    if keys.len() <= cpu.tuning.cached_row {
        let (quick, mut found) = (&mut scratch.worker.quick, [K::MIN]);
        quick.load(keys.len())?.copy_from_slice(keys);
        quick.select(cpu.level, 0, &[rank], &mut found);
        return Ok(found[0]);
    }
    let query =
        Query { order: Order::identity(), target: &Target::Rank(rank as u64), nan: NanRule::RanksLast };
    let ((source, group), found) = (Source::of(keys), OnceLock::new());
    bracket::solve(cpu.sized(keys.len()), (&source, group), &query, false, scratch, &|_, answer, _, _| {
        found.get_or_init(|| answer.keys[0]);
        Ok(())
    })?;
    found.into_inner().ok_or_else(|| error!(Internal, "a selection gave no result; please report this"))
}
