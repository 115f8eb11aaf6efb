//! Top-k and the median family, for a segment that is empty, in a tile, or on its own.

use super::tiles::Tile;
use super::{Segment, Selector};
use crate::cpu::select::key::{Key, Order};
use crate::cpu::select::quick::Query;
use crate::cpu::select::results::{Results, Winners};
use crate::cpu::select::{bracket, kernels, median, short, topk};
use crate::cpu::{Cpu, scratch};
use crate::error::Result;
use crate::problem::{Rows, Segments, Select, Target, TopK};

pub struct Top<'a, K> {
    problem: &'a TopK,
    order: Order<K>,
    winners: Winners<'a>,
}

impl<'a, K: Key> Top<'a, K> {
    pub fn new(problem: &'a TopK) -> Self {
        Self { problem, order: topk::order(problem), winners: Winners::new(problem) }
    }

    /// # Safety
    /// As for [`Selector::empty`].
    #[inline]
    unsafe fn pad(&self, first_place: usize, from: usize) {
        // SAFETY: passed on from the caller.
        (from..self.winners.k).for_each(|j| unsafe { self.winners.write(first_place, j, -1, K::wrap(0)) });
    }
}

impl<K: Key> Selector<K> for Top<'_, K> {
    type Scratch = (topk::Scratch<K>, Vec<K>);

    fn order(&self) -> Order<K> {
        self.order
    }

    fn suits_tile(&self, len: usize) -> bool {
        self.winners.k.min(len) * size_of::<K>() <= topk::MOST_ROUND_BYTES
    }

    unsafe fn empty(&self, row: usize) {
        // SAFETY: passed on from the caller.
        unsafe { self.pad(self.winners.first_place(row), 0) };
    }

    unsafe fn tile(&self, cpu: Cpu, (_, found): &mut Self::Scratch, tile: Tile<K>) -> Result<()> {
        let (lanes, Tile { line, raw, keys, spare, .. }) = (tile.lanes(), tile);
        let (best, numbers) = spare.split_at_mut(line);
        best.fill(K::MIN);
        numbers.fill(K::wrap(-1));
        let found = scratch::take(found, (self.winners.k * line).min(keys.len()))?;
        for found in found.chunks_exact_mut(line) {
            kernels::next_best(cpu.level, keys, best, numbers);
            found.copy_from_slice(numbers);
        }
        lanes.for_each(|(lane, (row, segment))| {
            let (first, count) = (self.winners.first_place(row), self.winners.k.min(segment.len));
            // SAFETY: passed on from the caller.
            unsafe {
                for j in 0..count {
                    let index = found[j * line + lane].bits() as usize;
                    self.winners.write(first, j, (segment.start + index) as i64, raw[index * line + lane]);
                }
                self.pad(first, count);
            }
        });
        Ok(())
    }

    unsafe fn rows(
        &self,
        cpu: Cpu,
        scratch: &mut Self::Scratch,
        segment: Segment,
        rows: &Rows,
    ) -> Result<()> {
        let winners = self.winners.of_part(segment.first_row, segment.start);
        // SAFETY: passed on from the caller.
        unsafe { topk::by_minima(cpu, self.problem, rows, winners, &mut scratch.0) }
    }
}

pub struct Ranks<'a, K> {
    problem: &'a Select,
    query: Query<'a, K>,
    results: Results<'a, K>,
    rows: usize,
    fill: u64,
}

#[derive(Default)]
pub struct RanksScratch<K> {
    rows: bracket::Scratch<K>,
    /// The sorting network for each number of lines, once it is needed.
    networks: Vec<Vec<[u8; 2]>>,
    members: Vec<usize>,
}

impl<'a, K: Key> Ranks<'a, K> {
    pub fn new(segments: &Segments, problem: &'a Select) -> Self {
        Self::of_rows(problem, (segments.count * segments.features()) as usize, segments.fill)
    }

    fn of_rows(problem: &'a Select, rows: usize, fill: u64) -> Self {
        let order = Order::ascending(problem.rows.dtype, false);
        let query = Query { order, target: &problem.target, nan: problem.nan };
        Self { problem, query, results: Results::new(problem, order).among(rows), rows, fill }
    }
}

impl<K: Key> Selector<K> for Ranks<'_, K> {
    type Scratch = RanksScratch<K>;

    fn order(&self) -> Order<K> {
        self.query.order
    }

    fn suits_tile(&self, _: usize) -> bool {
        true
    }

    unsafe fn empty(&self, row: usize) {
        // SAFETY: passed on from the caller.
        unsafe { self.results.write_absent(row, self.fill) };
    }

    unsafe fn tile(&self, cpu: Cpu, scratch: &mut Self::Scratch, tile: Tile<K>) -> Result<()> {
        let (Self { query, results, .. }, line) = (self, tile.line);
        let lines = tile.keys.len() / line;
        let network = &mut scratch::take(&mut scratch.networks, lines + 1)?[lines];
        if network.is_empty() {
            *network = short::comparators(lines)?;
        }
        kernels::exchange(cpu.level, tile.keys, network);
        let (sorted, members) = (&*tile.keys, scratch::take(&mut scratch.members, line)?);
        let key_of = |lane: usize| move |rank: usize| sorted[rank * line + lane];
        tile.lanes().for_each(|(lane, (row, Segment { len, .. }))| {
            let greatest = (0..len).rev().map(key_of(lane)).take_while(|&key| key == K::MAX).count();
            members[lane] = query.members(len, greatest);
            if !results.has_indices() {
                // SAFETY: passed on from the caller.
                unsafe { results.write(row, members[lane], key_of(lane)) };
            }
        });
        let used = tile.lanes().count();
        for t in (0..results.count()).take_while(|_| results.has_indices()) {
            let (lanes, wanted) = (tile.lanes(), &mut tile.spare[..line]);
            (0..used).for_each(|lane| wanted[lane] = results.key(t, members[lane], key_of(lane)));
            kernels::find_lines(cpu.level, query.order, tile.raw, wanted);
            lanes.for_each(|(lane, (row, segment))| {
                let index = wanted[lane].bits() as usize;
                // SAFETY: passed on from the caller.
                unsafe {
                    results.write_element(t, row, segment.start + index, tile.raw[index * line + lane])
                };
            });
        }
        Ok(())
    }

    unsafe fn rows(
        &self,
        cpu: Cpu,
        scratch: &mut Self::Scratch,
        segment: Segment,
        rows: &Rows,
    ) -> Result<()> {
        if let Target::Quantiles(quantiles) = &self.problem.target
            && quantiles.single_precision
            && segment.len > 1 << 24
        {
            let mut quantiles = quantiles.clone();
            quantiles.single_precision = false;
            let problem = Select { target: Target::Quantiles(quantiles), ..*self.problem };
            // SAFETY: passed on from the caller.
            return unsafe {
                Ranks::of_rows(&problem, self.rows, self.fill).rows(cpu, scratch, segment, rows)
            };
        }
        let results = self.results.of_part(segment.first_row, segment.start);
        // SAFETY: passed on from the caller.
        unsafe { median::by_row(cpu, rows, &self.query, &results, &mut scratch.rows) }
    }
}
