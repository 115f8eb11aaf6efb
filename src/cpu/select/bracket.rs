//! Ranks in long rows, in one pass.
//!
//! A sample gives two keys that most likely lie on either side of each rank. The pass counts the keys outside
//! that bracket and on its ends, and keeps those inside, so ties cost nothing. The counts then show whether the
//! bracket held. If not, the row is selected from as a whole: the sample only ever affects the time.

use super::kernels::{self, Counts};
use super::key::Key;
use super::quick::{Answer, Query, Quick, scattered};
use super::source::{Group, Source};
use crate::cpu::{Cpu, scratch};
use crate::error::Result;
use crate::problem::NanRule;
use fearless_simd::Level;

/// Each bracket looks at every block again. With more than this, one copy of the row is faster.
const MOST_BRACKETS: usize = 10;
/// A larger sample costs more in cache misses than its narrower bracket saves.
const LARGEST_SAMPLE: usize = 1 << 16;

/// Gets a group's member, its answer, and an index before which the answer's first key does not occur.
pub type Emit<'e, K> = &'e (dyn Fn(usize, &Answer<K>, usize, &mut Vec<K>) -> Result<()> + Sync);

#[derive(Default)]
pub struct Scratch<K> {
    pub worker: Worker<K>,
    /// For each member.
    brackets: Vec<Vec<[K; 2]>>,
    /// For each segment, member and bracket.
    tallies: Vec<Tally<K>>,
}

/// What one thread needs.
#[derive(Default)]
pub struct Worker<K> {
    pub quick: Quick<K>,
    pub answer: Answer<K>,
    pub buffer: Vec<K>,
    sifted: Vec<K>,
}

/// What the pass found for one bracket in one segment of a row.
#[derive(Default)]
struct Tally<K> {
    total: Counts,
    between: Vec<K>,
    /// Each block's start and counts, if an index is wanted.
    blocks: Vec<(usize, Counts)>,
}

/// Answers a query about each member of a group. `locate` says that an index will be looked for.
pub fn solve<K: Key>(
    cpu: Cpu,
    (source, group): (&Source<K>, Group),
    query: &Query<K>,
    locate: bool,
    scratch: &mut Scratch<K>,
    emit: Emit<K>,
) -> Result<()> {
    let Scratch { worker, brackets, tallies } = scratch;
    let brackets = scratch::take(brackets, group.len)?;
    cpu.each(brackets.iter_mut().enumerate(), worker, |worker, (member, brackets)| {
        worker.choose(cpu, query, source.n, source.elements(group, member), brackets)
    })?;

    let most = brackets.iter().map(Vec::len).max().unwrap_or(0);
    let segments = cpu.split(if most == 0 { 0 } else { source.n }, source.block());
    let per_segment = (group.len * most).max(1);
    let tallies = scratch::take(tallies, segments.len() * per_segment)?;
    cpu.each(segments.zip(tallies.chunks_mut(per_segment)), worker, |worker, (segment, tallies)| {
        tallies.iter_mut().for_each(Tally::clear);
        let sifted = scratch::take(&mut worker.sifted, source.block())?;
        source.scan(
            cpu.level,
            group,
            (segment, source.block()),
            &mut worker.buffer,
            &mut |member, start, raw| {
                brackets[member].iter().zip(&mut tallies[member * most..]).try_for_each(
                    |(&bracket, tally)| {
                        let counts = kernels::sift(cpu.level, query.order, raw, bracket, sifted);
                        tally.record(counts, sifted, locate.then_some(start))
                    },
                )
            },
        )
    })?;

    cpu.each(0..group.len, worker, |worker, member| {
        let of_bracket = |i: usize| tallies.iter().skip(member * most + i).step_by(per_segment);
        let mut from = 0;
        if !worker.resolve(cpu.level, query, source.n, &brackets[member], of_bracket)? {
            let raw = source.read(group, member, 0..source.n, &mut worker.buffer)?;
            worker.quick.solve(cpu.level, query, raw, &mut worker.answer)?;
        } else if locate {
            let key = if worker.answer.members == 0 { K::MAX } else { worker.answer.keys[0] };
            from = of_bracket(0).find_map(|tally| tally.first_block(brackets[member][0], key)).unwrap_or(0);
        }
        emit(member, &worker.answer, from, &mut worker.buffer)
    })
}

impl<K: Key> Worker<K> {
    /// Samples a row and brackets the wanted ranks, in ascending order. Gives none if too many are needed.
    fn choose(
        &mut self,
        cpu: Cpu,
        query: &Query<K>,
        n: usize,
        element: impl Fn(usize) -> K,
        brackets: &mut Vec<[K; 2]>,
    ) -> Result<()> {
        // The cost of the sample and that of the keys in the bracket balance at a multiple of n^(2/3).
        let step = n.div_ceil((((n as f64).cbrt().powi(2) / 3.0) as usize).clamp(1, LARGEST_SAMPLE));
        let (len, size) = (n.div_ceil(step), n as f64 / step as f64);
        let raw = scratch::take(&mut self.sifted, len)?;
        raw.iter_mut().enumerate().for_each(|(i, raw)| *raw = element(scattered(i, step).min(n - 1)));
        let greatest = kernels::to_keys(cpu.level, query.order, raw, self.quick.load(len)?);
        let skipped = query.nan == NanRule::Skipped;
        let members = if skipped { query.members(n, (greatest * step).min(n - 1)) } else { n };
        self.answer.ask(query.target, members)?;

        // Ranks in the sample, two for each bracket. Brackets that touch become one.
        let (mut ends, mut count) = ([0; 2 * MOST_BRACKETS], 0);
        brackets.clear();
        for &rank in &self.answer.ranks {
            let centre = rank as f64 / step as f64;
            // The 1 covers the far tails, where the deviation says too little.
            let reach = cpu.tuning.margin * ((centre * (1.0 - centre / size)).sqrt() + 1.0);
            let (low, high) = ((centre - reach) as usize, ((centre + reach) as usize).min(len - 1));
            if count > 0 && low <= ends[count - 1] {
                ends[count - 1] = high.max(ends[count - 1]);
            } else if count == ends.len() {
                return Ok(());
            } else {
                (ends[count], ends[count + 1], count) = (low.min(high), high, count + 2);
            }
        }
        let mut keys = [K::MIN; 2 * MOST_BRACKETS];
        self.quick.select(cpu.level, 0, &ends[..count], &mut keys);
        // The row goes on past the ends of its sample.
        if ends[0] == 0 {
            keys[0] = K::MIN;
        }
        if ends[count - 1] == len - 1 {
            keys[count - 1] = K::MAX;
        }
        scratch::extend(brackets, keys[..count].as_chunks().0)
    }

    /// Fills in the answer from each bracket's tallies. Returns whether the brackets held every rank.
    fn resolve<'t, T: Iterator<Item = &'t Tally<K>>>(
        &mut self,
        level: Level,
        query: &Query<K>,
        n: usize,
        brackets: &[[K; 2]],
        tallies: impl Fn(usize) -> T,
    ) -> Result<bool> {
        let mut done = 0;
        for (i, &[low, high]) in brackets.iter().enumerate() {
            let total = tallies(i).fold(Counts::default(), |total, tally| total.plus(tally.total));
            if i == 0 {
                self.answer.ask(query.target, query.members(n, total.greatest))?;
            }
            let (ranks, keys) = (&self.answer.ranks[done..], &mut self.answer.keys[done..]);
            let [missed, on_low, inside, on_high] =
                [total.below, total.through_low, total.through_low + total.between, total.through_high]
                    .map(|end| ranks.partition_point(|&rank| rank < end));
            if missed > 0 {
                return Ok(false);
            }
            keys[..on_low].fill(low);
            keys[inside..on_high].fill(high);
            if on_low < inside {
                let mut room = self.quick.load(total.between)?;
                for tally in tallies(i) {
                    let part;
                    (part, room) = room.split_at_mut(tally.between.len());
                    part.copy_from_slice(&tally.between);
                }
                self.quick.select(level, total.through_low, &ranks[on_low..inside], &mut keys[on_low..]);
            }
            done += on_high;
        }
        Ok(!brackets.is_empty() && done == self.answer.ranks.len())
    }
}

impl Counts {
    fn plus(self, other: Self) -> Self {
        Self {
            below: self.below + other.below,
            through_low: self.through_low + other.through_low,
            between: self.between + other.between,
            through_high: self.through_high + other.through_high,
            greatest: self.greatest + other.greatest,
        }
    }
}

impl<K: Key> Tally<K> {
    fn clear(&mut self) {
        self.total = Counts::default();
        self.between.clear();
        self.blocks.clear();
    }

    fn record(&mut self, counts: Counts, sifted: &[K], start: Option<usize>) -> Result<()> {
        self.total = self.total.plus(counts);
        scratch::extend(&mut self.between, &sifted[..counts.between])?;
        start.map_or(Ok(()), |start| scratch::push(&mut self.blocks, (start, counts)))
    }

    /// The start of the first block that has a key, which is in the bracket or is the greatest.
    fn first_block(&self, [low, high]: [K; 2], key: K) -> Option<usize> {
        let mut rest = self.between.as_slice();
        let holds = |(_, counts): &&(usize, Counts)| {
            let between;
            (between, rest) = rest.split_at(counts.between);
            (key == K::MAX && counts.greatest > 0)
                || (key == low && counts.through_low > counts.below)
                || (key == high && counts.through_high > counts.through_low + counts.between)
                || between.contains(&key)
        };
        self.blocks.iter().find(holds).map(|&(start, _)| start)
    }
}
