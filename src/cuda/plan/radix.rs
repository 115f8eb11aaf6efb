//! Any number of q of long rows, by histograms of their keys' digits.

use super::{Arena, Gpu, Launch, rows};
use crate::cuda::kernels;
use crate::cuda::params::common::Input;
use crate::cuda::params::select::*;
use crate::problem::Select;
use bytemuck::Zeroable;

/// A digit's bits. A search's lanes read up to 64 bins each, and a histogram has room for one candidate.
const BITS: std::ops::RangeInclusive<u32> = 4..=11;
/// Positions take 32 bits, with room for a block's last batch.
pub const LONGEST_ROW_WITH_NEIGHBOURS: u64 = (1 << 32) - (1 << 16);
/// More than a GPU's memory holds. Rows that overlap could otherwise take millions of launches.
pub const MOST_VALUES_WITH_NEIGHBOURS: u64 = 1 << 37;
/// A shorter row is much smaller than its state. Every card can sort one.
const SHORTEST_ROW: u64 = 2048;
/// Few searches then share a slot of the table.
const SLOTS_PER_SEARCH: u64 = 4;
/// With few searches and so many slots, most warps find no entry for any of their values.
const SPARSE_SLOTS: u64 = 512;
/// Clearing and searching so many counters takes less time than a launch.
const FREE_COUNTERS: u64 = 1 << 18;
/// Beyond those, a counter must serve so many values to repay its clearing and searching.
const VALUES_PER_COUNTER: u64 = 4;
const SECTOR_BYTES: u64 = 32;
/// The kernels count words of the workspace in 32 bits.
const MOST_BYTES: u64 = 1 << 30;

/// Where the parts of a row's state start, in words.
#[derive(Clone, Copy)]
struct State {
    log_slots: u32,
    first_bits: u32,
    bits: u32,
    tables: u64,
    histograms: u64,
    histogram_words: u64,
}

impl State {
    fn new(n: u64, targets: u64, first_bits: u32, bits: u32) -> Self {
        let searches = 2 * targets;
        let slots = (SLOTS_PER_SEARCH * searches).max(SPARSE_SLOTS.min(n / 32)).next_power_of_two();
        let tables = u64::from(RADIX_HEADER_WORDS) + searches * u64::from(RADIX_SEARCH_BYTES) / 4;
        let histogram_words = (searches << bits).max(1 << first_bits);
        Self {
            log_slots: slots.ilog2(),
            first_bits,
            bits,
            tables,
            histograms: tables + 2 * slots,
            histogram_words,
        }
    }

    fn bytes(&self) -> u64 {
        4 * (self.histograms + 2 * self.histogram_words)
    }
}

pub struct Radix {
    /// The q and the rows that the workspace has room for at a time.
    pub most_targets: u64,
    group_rows: u64,
    /// The rows that a block reads together.
    width: u64,
    state: State,
    states: u64,
}

struct Digit {
    of_index: bool,
    shift: u32,
    bits: u32,
}

/// Cuts the lowest `width` bits into equal digits of at most `most` bits. The last may repeat some bits.
fn cut(of_index: bool, width: u32, most: u32) -> impl Iterator<Item = Digit> {
    let count = width.div_ceil(most);
    let bits = width.div_ceil(count.max(1)).max(*BITS.start());
    (1..=count).map(move |taken| Digit { of_index, shift: width.saturating_sub(taken * bits), bits })
}

impl Radix {
    /// It takes at most `room` bytes.
    pub fn new(problem: &Select, most_targets: u64, room: u64, arena: &mut Arena) -> Option<Self> {
        let (rows, n, size) = (problem.rows.count(), problem.rows.n(), problem.rows.dtype.size());
        if !(SHORTEST_ROW..=LONGEST_ROW_WITH_NEIGHBOURS).contains(&n)
            || rows * n > MOST_VALUES_WITH_NEIGHBOURS
        {
            return None;
        }
        let (room, key_bits) = (room.min(MOST_BYTES), 8 * size as u32);
        let width = if rows::are_interleaved(&problem.rows) {
            (SECTOR_BYTES / size).min(rows.next_power_of_two())
        } else {
            1
        };
        let counters = (n / VALUES_PER_COUNTER).max(FREE_COUNTERS / rows);
        let state = |targets: u64, bits: u32| {
            // All searches read the first histogram, though it is there only once.
            let first_bits = (8 * counters / targets).max(1).ilog2().clamp(8, *BITS.end()).min(key_bits);
            State::new(n, targets, first_bits, bits)
        };
        let all = problem.target.count().min(most_targets);
        let most_targets = (0..)
            .map(|halvings| all.div_ceil(1 << halvings))
            .find(|&targets| state(targets, *BITS.start()).bytes() <= room)?;
        let suits = |&bits: &u32| {
            (2 * most_targets) << bits <= counters
                && state(most_targets, bits).bytes() * width.min(rows) <= room
        };
        let bits = BITS.rev().find(suits).unwrap_or(*BITS.start()).min(key_bits);
        let state = state(most_targets, bits);
        let group_rows = rows.div_ceil(rows.div_ceil(room / state.bytes()));
        Some(Self { most_targets, group_rows, width, state, states: arena.take(group_rows * state.bytes()) })
    }

    pub fn launches(
        &self,
        problem: &Select,
        gpu: &Gpu,
        input: Input,
        targets: Targets,
        neighbours: Neighbours,
    ) -> Vec<Launch> {
        let State { log_slots, bits, tables, histograms, histogram_words, .. } = self.state;
        let common = RadixParams {
            input,
            targets,
            neighbours,
            states: self.states,
            state_words: (self.state.bytes() / 4) as u32,
            tables: tables as u32,
            histograms: histograms as u32,
            histogram_words: histogram_words as u32,
            log_slots,
            log_pitch: bits,
            log_width: self.width.ilog2(),
            ..Zeroable::zeroed()
        };
        let groups = (0..input.rows).step_by(self.group_rows as usize).flat_map(|first_row| {
            let rows = self.group_rows.min(input.rows - first_row) as u32;
            self.group(problem, gpu, RadixParams { first_row, rows, ..common })
        });
        groups.collect()
    }

    fn digits(&self, problem: &Select) -> Vec<Digit> {
        let State { first_bits, bits: most, .. } = self.state;
        let rest = 8 * problem.rows.dtype.size() as u32 - first_bits;
        let mut digits = vec![Digit { of_index: false, shift: rest, bits: first_bits }];
        digits.extend(cut(false, rest, most));
        if problem.neighbours().is_some() {
            digits.extend(cut(true, problem.rows.n().next_power_of_two().ilog2(), most));
        }
        digits
    }

    fn group(&self, problem: &Select, gpu: &Gpu, mut p: RadixParams) -> Vec<Launch> {
        let (n, rows, dtype) = (p.input.n, u64::from(p.rows), problem.rows.dtype);
        let (threads, width) = (u64::from(RADIX_THREADS), rows::width(dtype));
        let launch = |variant: &[&str], blocks, p: &RadixParams| {
            Launch::new(kernels::SELECT_RADIX.variant(variant), blocks, RADIX_THREADS, p)
        };
        // A block flushes its counters once, so the blocks are as few as fill the GPU evenly.
        let row_tiles = rows.div_ceil(self.width);
        let parts = (if dtype.size() == 8 { 2 } else { 3 } * u64::from(gpu.sms) / row_tiles).max(1);
        let stretch = n.div_ceil(parts).next_multiple_of(threads * u64::from(RADIX_IN_FLIGHT) / self.width);
        p.stretch = stretch as u32;

        let (digits, results) = (self.digits(problem), rows * u64::from(p.targets.count));
        p.bits = digits[0].bits;
        let cleared_packets = u64::from(p.histograms + (1 << p.bits) - p.tables) / 4;
        let mut launches = vec![launch(&["clear"], (rows * cleared_packets).div_ceil(threads), &p)];
        for (pass, &Digit { of_index, shift, bits }) in digits.iter().enumerate() {
            (p.pass, p.of_index, p.shift, p.bits) = (pass as u32, of_index.into(), shift, bits);
            p.next_bits = digits.get(pass + 1).map_or(0, |next| next.bits);
            // A lane takes 16 bins, or up to 64 if the warp has too few lanes or the GPU is full anyway.
            let to_fill = (u64::from(gpu.sms) * 512 / results).max(1).ilog2();
            p.log_lanes = to_fill.clamp(bits.saturating_sub(6), bits - 4).min(5);
            launches.push(launch(&["count_", width], row_tiles * n.div_ceil(stretch), &p));
            let blocks = ((2 * results) << p.log_lanes).div_ceil(RADIX_NARROW_THREADS.into());
            launches.push(Launch::new(
                kernels::SELECT_RADIX.variant(&["narrow"]),
                blocks,
                RADIX_NARROW_THREADS,
                &p,
            ));
            if of_index {
                p.known_index = u32::MAX << shift;
            } else {
                p.known_key = u64::MAX >> (64 - 8 * dtype.size()) >> shift << shift;
            }
        }
        launches.push(launch(&["write_", width], results.div_ceil(threads), &p));
        launches
    }
}
