//! Weighted quantiles. A histogram of the weights shows which values may be a result, and quickselect finds it there.

mod row;
mod units;

use super::key::Key;
use super::results::Results;
use crate::cpu::{Cpu, scratch};
use crate::error::Result;
use crate::problem::{DType, Quantiles, Rows, Select};
use row::{Block, WeightedRows};
use units::{Unit, wanted_sum};

/// A histogram has about this many values for each bin, and at most so many bits, which stay in the L2 cache.
const VALUES_PER_BIN: usize = 4;
const MOST_BITS: u32 = 14;
/// Up to so many candidates are put in order, and a row that is no longer needs no histogram.
const FEW: usize = 16;

/// What one read of a row finds.
#[derive(Clone, Copy)]
struct Survey<K> {
    /// A weight that is negative, infinite or NaN has greater bits than any other.
    heaviest: u64,
    least: K,
    greatest: K,
}

impl<K: Key> Survey<K> {
    const EMPTY: Self = Self { heaviest: 0, least: K::MAX, greatest: K::MIN };

    fn merge(&mut self, other: Self) {
        self.heaviest = self.heaviest.max(other.heaviest);
        self.least = self.least.min(other.least);
        self.greatest = self.greatest.max(other.greatest);
    }

    /// A key's distance from the least.
    #[inline(always)]
    fn offset(&self, key: K) -> u64 {
        key.into().wrapping_sub(self.least.into()) as u64
    }
}

/// A value that may be a result, and its units.
type Candidate<K> = (K, u64);

#[derive(Default)]
struct Scratch<K> {
    block: Block<K>,
    bins: Vec<u64>,
    candidates: Vec<Candidate<K>>,
    /// For each q, in rising order: the sum that it wants, and its number.
    searches: Vec<(u64, usize)>,
}

struct Job<'a, K> {
    rows: WeightedRows<'a, K>,
    quantiles: &'a Quantiles,
    /// The numbers of the q, in their rising order.
    rising: Vec<usize>,
}

/// Gives each search the least key up to which the units reach its sum. `before` units precede these candidates.
fn select<K: Key>(
    candidates: &mut [Candidate<K>],
    mut before: u64,
    mut searches: &[(u64, usize)],
    found: &mut impl FnMut(usize, K),
) {
    if searches.is_empty() {
        return;
    }
    let mut settle = |before: &mut u64, searches: &mut &[(u64, usize)], (key, units): Candidate<K>| {
        *before += units;
        while let Some((&(_, t), rest)) = searches.split_first().filter(|((wanted, _), _)| wanted <= before) {
            found(t, key);
            *searches = rest;
        }
    };
    if candidates.len() <= FEW {
        candidates.sort_unstable_by_key(|&(key, _)| key);
        return candidates.iter().for_each(|&candidate| settle(&mut before, &mut searches, candidate));
    }
    let (lower, &mut middle, upper) =
        candidates.select_nth_unstable_by_key(candidates.len() / 2, |&(key, _)| key);
    let mut through = before + lower.iter().map(|&(_, units)| units).sum::<u64>();
    let (in_lower, mut rest) = searches.split_at(searches.partition_point(|&(wanted, _)| wanted <= through));
    settle(&mut through, &mut rest, middle);
    select(lower, before, in_lower, found);
    select(upper, through, rest, found);
}

impl<K: Key> Job<'_, K> {
    /// Surveys a row, and refuses its weights unless they have a positive sum or all values are skipped.
    fn survey(&self, cpu: Cpu, row: usize, block: &mut Block<K>) -> Result<Survey<K>> {
        let mut survey = Survey::EMPTY;
        let add = |survey: &mut Survey<K>, keys: &[K], weights: &[u64]| {
            let unless_skipped = |&key: &K| if self.rows.skips_nan && key == K::MAX { K::MIN } else { key };
            survey.merge(Survey {
                heaviest: weights.iter().copied().fold(0, u64::max),
                least: keys.iter().copied().fold(K::MAX, K::min),
                greatest: keys.iter().map(unless_skipped).fold(K::MIN, K::max),
            });
            Ok(())
        };
        let merge = |survey: &mut Survey<K>, other| {
            survey.merge(other);
            Ok(())
        };
        self.rows.fold((cpu, row, block), &mut survey, || Ok(Survey::EMPTY), add, merge)?;
        let (heaviest, is_empty) = (f64::from_bits(survey.heaviest), survey.least > survey.greatest);
        // Programs look for NumPy's words.
        require!(
            heaviest >= 0.0 || heaviest.is_nan(),
            "Weights must be non-negative, but input_weights has {heaviest:?} in row {row}"
        );
        require!(
            (heaviest > 0.0 && heaviest.is_finite()) || is_empty,
            "Weights included NaN, inf or were all zero: the greatest of input_weights in row {row} is {heaviest}"
        );
        Ok(survey)
    }

    fn unit(&self, cpu: Cpu, row: usize, block: &mut Block<K>, heaviest: u64) -> Result<Unit> {
        let (coarse, mut total) = (Unit::coarse(heaviest, self.rows.n), 0);
        let merge = |total: &mut u64, units| {
            *total += units;
            Ok(())
        };
        let add = |total: &mut u64, _: &[K], weights: &[u64]| {
            merge(total, weights.iter().map(|&weight| coarse.count(weight)).sum())
        };
        self.rows.fold((cpu, row, block), &mut total, || Ok(0), add, merge)?;
        Ok(Unit::fine(heaviest, self.rows.n, total))
    }

    fn ask(&self, total: u64, searches: &mut Vec<(u64, usize)>) -> Result<()> {
        let is_single = self.quantiles.dtype == DType::F32;
        searches.clear();
        scratch::reserve(searches, self.rising.len())?;
        searches
            .extend(self.rising.iter().map(|&t| (wanted_sum(self.quantiles.host[t], is_single, total), t)));
        Ok(())
    }

    /// Lists the values with a weight that `keeps` takes.
    fn gather(
        &self,
        (cpu, row, block): (Cpu, usize, &mut Block<K>),
        unit: Unit,
        keeps: impl Fn(K) -> bool + Sync,
        candidates: &mut Vec<Candidate<K>>,
    ) -> Result<()> {
        let add = |candidates: &mut Vec<Candidate<K>>, keys: &[K], weights: &[u64]| {
            scratch::reserve(candidates, keys.len())?;
            let kept = keys.iter().zip(weights).filter(|&(&key, &weight)| keeps(key) && weight != 0);
            candidates.extend(kept.map(|(&key, &weight)| (key, unit.count(weight))));
            Ok(())
        };
        candidates.clear();
        self.rows.fold(
            (cpu, row, block),
            candidates,
            || Ok(Vec::new()),
            add,
            |all, own| scratch::extend(all, &own),
        )
    }

    /// Gives `found` each q's number and key, or nothing for NaN.
    fn solve(
        &self,
        cpu: Cpu,
        row: usize,
        Scratch { block, bins, candidates, searches }: &mut Scratch<K>,
        mut found: impl FnMut(usize, Option<K>),
    ) -> Result<()> {
        let survey = self.survey(cpu, row, block)?;
        let is_nan =
            survey.least > survey.greatest || (self.rows.order.has_nan() && survey.greatest == K::MAX);
        if is_nan || survey.least == survey.greatest {
            self.rising.iter().for_each(|&t| found(t, (!is_nan).then_some(survey.least)));
            return Ok(());
        }
        let unit = self.unit(cpu, row, block, survey.heaviest)?;
        if self.rows.n <= FEW {
            self.gather((cpu, row, block), unit, |_| true, candidates)?;
            self.ask(candidates.iter().map(|&(_, units)| units).sum(), searches)?;
        } else {
            let width = survey.offset(survey.greatest).ilog2() + 1;
            let bits = (self.rows.n / VALUES_PER_BIN).ilog2().min(MOST_BITS).min(width);
            // A skipped value lies beyond the greatest.
            let bin = |key| (survey.offset(key) >> (width - bits)) as usize & ((1 << bits) - 1);
            let zeros = || scratch::collect(std::iter::repeat_n(0, 1 << bits));
            let add = |bins: &mut Vec<u64>, keys: &[K], weights: &[u64]| {
                keys.iter().zip(weights).for_each(|(&key, &weight)| bins[bin(key)] += unit.count(weight));
                Ok(())
            };
            let merge = |bins: &mut Vec<u64>, own: Vec<u64>| {
                bins.iter_mut().zip(own).for_each(|(bin, units)| *bin += units);
                Ok(())
            };
            bins.clear();
            scratch::take(bins, 1 << bits)?;
            self.rows.fold((cpu, row, block), bins, zeros, add, merge)?;
            self.ask(bins.iter().sum(), searches)?;
            drop_unwanted(bins, searches);
            if bits < width {
                self.gather((cpu, row, block), unit, |key| bins[bin(key)] != 0, candidates)?;
            } else {
                let key = |bin| K::wrap(survey.least.into() + bin as i64);
                candidates.clear();
                scratch::reserve(candidates, bins.len())?;
                let kept = bins.iter().enumerate().filter(|&(_, &units)| units != 0);
                candidates.extend(kept.map(|(bin, &units)| (key(bin), units)));
            }
        }
        select(candidates, 0, searches, &mut |t, key| found(t, Some(key)));
        Ok(())
    }
}

/// Empties the bins in which no search ends, and takes their units off the later searches.
fn drop_unwanted(bins: &mut [u64], searches: &mut [(u64, usize)]) {
    let (mut through, mut dropped, mut searches) = (0, 0, searches.iter_mut().peekable());
    for units in bins {
        through += *units;
        let mut is_wanted = false;
        while let Some((wanted, _)) = searches.next_if(|(wanted, _)| *wanted <= through) {
            *wanted -= dropped;
            is_wanted = true;
        }
        if !is_wanted {
            dropped += std::mem::take(units);
        }
    }
}

/// # Safety
/// As for [`crate::cpu::run`], and an element is as wide as `K`.
pub unsafe fn run<K: Key>(cpu: Cpu, problem: &Select, quantiles: &Quantiles, weights: &Rows) -> Result<()> {
    let mut rising = scratch::collect(0..quantiles.host.len())?;
    rising.sort_unstable_by(|&a, &b| quantiles.host[a].total_cmp(&quantiles.host[b]));
    // SAFETY: passed on from the caller.
    let job = Job { rows: unsafe { WeightedRows::<K>::new(problem, weights) }, quantiles, rising };
    let results = Results::new(problem, job.rows.order);
    let (count, n) = (problem.rows.count() as usize, job.rows.n);
    // Threads take different rows, unless that would leave some idle.
    let (across, within) = (cpu.sized(count * (n + job.rising.len())), cpu.sized(n));
    let (across, within) = if count < within.threads { (cpu.alone(), within) } else { (across, cpu.alone()) };
    let scratch = &mut Scratch::default();
    // A refused call writes nothing.
    if count > 1 {
        across.each(across.split(count, 1), scratch, |scratch, mut rows| {
            rows.try_for_each(|row| job.survey(within, row, &mut scratch.block).map(drop))
        })?;
    }
    across.each(across.split(count, 1), scratch, |scratch, mut rows| {
        rows.try_for_each(|row| {
            // SAFETY: passed on from the caller, and one thread has each row.
            job.solve(within, row, scratch, |t, key| unsafe { results.write_key(row, t, key) })
        })
    })
}
