//! Ranks in long rows, by a histogram of each byte of the keys.

use super::{Arena, Gpu, Launch, bracket, rows, team};
use crate::cuda::kernels;
use crate::cuda::params::common::Input;
use crate::cuda::params::select::*;
use crate::problem::{DType, Select};

const SUM_BYTES: u64 = DIGIT_SUM_WORDS as u64 * 4;
const LEAST_LIST_BYTES: u64 = 16 << 10;
/// More would leave the loads in flight too little of L1.
const USUAL_SHARED_BYTES: u64 = 163 << 10;

/// A key's bytes in a register or a list.
fn key_bytes(dtype: DType) -> u64 {
    dtype.size().max(4)
}

/// The kernel's static shared memory, rounded up.
fn static_bytes(dtype: DType) -> u64 {
    if dtype.size() == 8 { 19 << 9 } else { 7 << 10 }
}

/// The values that a thread loads at a time.
fn batch(dtype: DType) -> u64 {
    u64::from(DIGIT_BATCH_BYTES) / key_bytes(dtype)
}

fn histogram_lines(dtype: DType) -> u64 {
    (DIGIT_LINES + if dtype.size() == 8 { DIGIT_UNION_LINES } else { 0 }).into()
}

fn histogram_bytes(dtype: DType) -> u64 {
    histogram_lines(dtype) * 32 * 4
}

fn most_targets(problem: &Select, gpu: &Gpu) -> u64 {
    let dtype = problem.rows.dtype;
    let spare = u64::from(gpu.shared_bytes).saturating_sub(static_bytes(dtype) + LEAST_LIST_BYTES);
    (spare / (histogram_bytes(dtype) + SUM_BYTES)).min(MOST_DIGIT_TARGETS.into()).min(problem.target.count())
}

/// Whether shared memory holds so few targets that one bracket for all of them beats several launches.
pub fn are_cramped(problem: &Select, gpu: &Gpu) -> bool {
    problem.rows.dtype.size() >= 4
        && !rows::are_interleaved(&problem.rows)
        && most_targets(problem, gpu) < problem.target.count().min(MOST_BRACKETS.into())
}

/// Teams of blocks that each take a row tile of rows.
pub struct Digits {
    dtype: DType,
    pub most_targets: u64,
    teams: u64,
    width: u64,
    parts: u64,
    shared_bytes: u64,
    patience: u32,
}

impl Digits {
    /// Unless the kernel cannot serve the rows on this GPU, or needs too much workspace.
    pub fn new(problem: &Select, gpu: &Gpu) -> Option<Self> {
        let (rows, most_targets) = (&problem.rows, most_targets(problem, gpu));
        let shared_bytes = u64::from(gpu.shared_bytes).saturating_sub(static_bytes(rows.dtype));
        let teams = if rows::are_interleaved(rows) { rows.count().div_ceil(32) } else { rows.count() };
        // The kernel counts in 32 bits, and each team is at least one block.
        let fits = rows.reduced.len() == 1 && rows.n() <= 1 << 31 && teams <= 1 << 30;
        if !fits || most_targets == 0 {
            return None;
        }
        let width = rows.count().div_ceil(teams);
        let batches = (rows.n() * width).div_ceil(u64::from(DIGIT_THREADS) * batch(rows.dtype));
        let parts = (team::members(gpu.sms.into()) / teams).clamp(1, batches);
        let patience = team::patience(rows);
        let digits = Self { dtype: rows.dtype, most_targets, teams, width, parts, shared_bytes, patience };
        (Arena::measure(|arena| digits.totals(arena)) <= bracket::workspace_share(rows)).then_some(digits)
    }

    /// A row's slots.
    fn replicas(&self) -> u64 {
        32 / self.width
    }

    fn row_threads(&self) -> u64 {
        u64::from(DIGIT_THREADS) / (self.replicas() * self.width) * self.replicas()
    }

    fn team_words(&self) -> u64 {
        let histograms = 1 + (self.dtype.size() - 1).min(DIGIT_TURNS.into()) * self.most_targets;
        (u64::from(DIGIT_COUNTER_WORDS) + histograms * histogram_lines(self.dtype) * self.width)
            .next_multiple_of(32)
    }

    pub fn totals(&self, arena: &mut Arena) -> u64 {
        if self.parts > 1 { arena.take(self.teams * self.team_words() * 4) } else { 0 }
    }

    pub fn launches(&self, input: Input, targets: Targets, totals: u64) -> impl Iterator<Item = Launch> {
        let (count, has_one_round) = (u64::from(targets.count), self.dtype.size() == 1);
        let fixed = if has_one_round { 1 } else { count } * histogram_bytes(self.dtype) + count * SUM_BYTES;
        // After two rounds, more 64-bit keys are left.
        let list_bytes = if self.dtype.size() == 8 { 75 << 10 } else { 2 * LEAST_LIST_BYTES };
        let most =
            self.shared_bytes.min((USUAL_SHARED_BYTES - static_bytes(self.dtype)).max(fixed + list_bytes));
        let entry_bytes = 32 * (key_bytes(self.dtype) + if targets.indices == 0 { 0 } else { 4 });
        let capacity = if has_one_round { 0 } else { (most - fixed) / entry_bytes };
        let (replicas, row_threads) = (self.replicas(), self.row_threads());
        let is_aligned =
            input.address.is_multiple_of(16) && input.kept.strides.iter().all(|stride| stride % 16 == 0);
        let is_packed = self.width == 1 && input.contiguous != 0 && is_aligned;
        // Room for five standard deviations, if the keys fall evenly among the slots.
        let listed = capacity.saturating_sub(5 * capacity.isqrt()) * replicas;
        let p = DigitParams {
            input,
            targets,
            totals,
            width: self.width.into(),
            slots: (replicas * self.width).into(),
            teams: self.teams as u32,
            patience: self.patience,
            row_threads: row_threads as u32,
            is_packed: is_packed.into(),
            team_words: self.team_words() as u32,
            list_capacity: capacity as u32,
            most_listed: listed as u32,
            unused: 0,
        };
        let first_words = u64::from(DIGIT_COUNTER_WORDS) + histogram_lines(self.dtype) * self.width;
        let clear =
            (totals != 0).then(|| team::clear(totals, 4 * self.team_words(), self.teams, 4 * first_words));
        let kernel = kernels::SELECT_DIGITS.variant(&[rows::width(self.dtype)]);
        let launch = Launch::new(kernel, self.teams * self.parts, DIGIT_THREADS, &p);
        clear.into_iter().chain([launch.shared((fixed + capacity * entry_bytes) as u32)])
    }
}
