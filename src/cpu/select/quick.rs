//! Quickselect, for any number of ranks, on keys that are already in scratch memory.

use super::kernels::{self, FEW};
use super::key::{Key, Order};
use super::target::Position;
use crate::cpu::scratch;
use crate::error::Result;
use crate::problem::{NanRule, Target};
use fearless_simd::Level;

/// From this many keys, a pivot from a sample saves more than it costs.
const SAMPLED: usize = 256;

/// With a result for every few values, it is quicker to find all ranks than to list and look up those wanted.
const VALUES_PER_RESULT: usize = 4;

/// What is asked of each row.
#[derive(Clone, Copy)]
pub struct Query<'a, K> {
    pub order: Order<K>,
    pub target: &'a Target,
    pub nan: NanRule,
}

impl<K: Key> Query<'_, K> {
    /// How many of `n` values take part, when `greatest` of them have the greatest key. With none, the result
    /// is NaN.
    #[inline]
    pub fn members(&self, n: usize, greatest: usize) -> usize {
        match self.nan {
            _ if greatest == 0 || !self.order.has_nan() => n,
            NanRule::RanksLast => n,
            NanRule::Skipped => n - greatest,
            NanRule::Spreads => 0,
        }
    }
}

/// The ranks that a row's results need, and their keys.
#[derive(Default)]
pub struct Answer<K> {
    pub members: usize,
    results: usize,
    /// Ascending and distinct.
    pub ranks: Vec<usize>,
    pub keys: Vec<K>,
}

impl<K: Key> Answer<K> {
    /// Lists the ranks that `target` needs among `members` values, and makes room for their keys.
    pub fn ask(&mut self, target: &Target, members: usize) -> Result<()> {
        let results = if members == 0 { 0 } else { target.count() as usize };
        // Only the call's own quantiles have several results, so their ranks are still those of the last row.
        if results > 1 && (results, members) == (self.results, self.members) {
            return Ok(());
        }
        (self.results, self.members) = (results, members);
        self.ranks.clear();
        if results > 1 && results * VALUES_PER_RESULT >= members {
            scratch::reserve(&mut self.ranks, members)?;
            self.ranks.extend(0..members);
            return scratch::take(&mut self.keys, members).map(drop);
        }
        scratch::reserve(&mut self.ranks, 2 * results)?;
        for t in 0..results {
            let Position { low, high, .. } = Position::new(target, t, members);
            self.ranks.extend(low..=high);
        }
        if results > 1 {
            self.ranks.sort_unstable();
            self.ranks.dedup();
        }
        scratch::take(&mut self.keys, self.ranks.len()).map(drop)
    }

    /// The key of one of the ranks.
    #[inline]
    pub fn key(&self, rank: usize) -> K {
        let has_all = self.ranks.len() == self.members;
        self.keys[if has_all { rank } else { self.ranks.partition_point(|&other| other < rank) }]
    }
}

/// Room to select in.
#[derive(Default)]
pub struct Quick<K> {
    keys: Vec<K>,
    spare: Vec<K>,
    len: usize,
}

impl<K: Key> Quick<K> {
    /// Room for `len` keys, for the caller to fill.
    pub fn load(&mut self, len: usize) -> Result<&mut [K]> {
        self.len = len;
        scratch::take(&mut self.spare, len)?;
        scratch::take(&mut self.keys, len)
    }

    /// Finds ascending `ranks`, counted from `base`, among the loaded keys, which it uses up.
    pub fn select(&mut self, level: Level, base: usize, ranks: &[usize], found: &mut [K]) {
        // Random pivots stay well within three rounds for each halving.
        let rounds = 3 * (self.len + 1).ilog2();
        let part = Part { keys: &mut self.keys[..self.len], spare: &mut self.spare, base, rounds };
        part.select(level, ranks, &mut found[..ranks.len()]);
    }

    /// Answers a query about a whole row.
    pub fn solve(&mut self, level: Level, query: &Query<K>, raw: &[K], answer: &mut Answer<K>) -> Result<()> {
        let greatest = kernels::to_keys(level, query.order, raw, self.load(raw.len())?);
        answer.ask(query.target, query.members(raw.len(), greatest))?;
        self.select(level, 0, &answer.ranks, &mut answer.keys);
        Ok(())
    }
}

/// The keys of the ranks from `base` on.
struct Part<'a, K> {
    keys: &'a mut [K],
    /// At least as long as `keys`.
    spare: &'a mut [K],
    base: usize,
    /// The partitions left before sorting takes over, so that no input is quadratic.
    rounds: u32,
}

impl<K: Key> Part<'_, K> {
    fn select(self, level: Level, ranks: &[usize], found: &mut [K]) {
        let Self { keys, spare, base, rounds } = self;
        if ranks.is_empty() {
            return;
        } else if keys.len() <= FEW {
            return kernels::rank_few(level, keys, base, ranks, found);
        } else if rounds == 0 {
            keys.sort_unstable();
            return ranks.iter().zip(found).for_each(|(rank, found)| *found = keys[rank - base]);
        }
        let pivot = pivot(level, keys, ranks[ranks.len() / 2] - base);
        let (under, over) = kernels::partition(level, keys, spare, pivot);
        let (rounds, upper_base) = (rounds - 1, base + keys.len() - over);
        let lower_end = ranks.partition_point(|&rank| rank < base + under);
        let upper_start = ranks.partition_point(|&rank| rank < upper_base);
        found[lower_end..upper_start].fill(pivot);
        // Each side's spare room is what the other side left free.
        let ((lower, upper_spare), (upper, lower_spare)) =
            (keys.split_at_mut(under), spare.split_at_mut(over));
        let lower = Part { keys: lower, spare: lower_spare, base, rounds };
        lower.select(level, &ranks[..lower_end], &mut found[..lower_end]);
        let upper = Part { keys: upper, spare: upper_spare, base: upper_base, rounds };
        upper.select(level, &ranks[upper_start..], &mut found[upper_start..]);
    }
}

/// A key a little nearer the middle than `rank`, so that the rank most likely falls on the smaller side.
fn pivot<K: Key>(level: Level, keys: &[K], rank: usize) -> K {
    let n = keys.len();
    if n < SAMPLED {
        let [a, b, c] = std::array::from_fn(|i| keys[scattered(i, n / 3)]);
        let (least, most) = (a.min(b).min(c), a.max(b).max(c));
        return [least, a ^ b ^ c ^ least ^ most, a ^ b ^ c ^ least ^ most, most][4 * rank / n];
    }
    let sample: [K; FEW] = std::array::from_fn(|i| keys[scattered(i, n / FEW)]);
    let place = 2 + rank * (FEW - 4) / n;
    let mut found = [K::MIN];
    kernels::rank_few(level, &sample, 0, &[place], &mut found);
    found[0]
}

/// A place in the `i`-th stretch of `step`, which follows no period that data is likely to have.
#[inline]
pub fn scattered(i: usize, step: usize) -> usize {
    // The fractional part of i^2 times the golden ratio.
    let fraction = ((i as u64 + 1).pow(2)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    i * step + ((u128::from(fraction) * step as u128) >> 64) as usize
}
