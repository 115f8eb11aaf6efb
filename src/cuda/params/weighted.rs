use super::common::{Divisor, Input};
use super::select::Targets;
use bytemuck::{Pod, Zeroable};

/// The values that a thread loads at a time, and the bins that it adds up.
pub const WEIGHTED_RUN: u32 = 8;
pub const WEIGHTED_LANE_THREADS: u32 = 128;
pub const WEIGHTED_BLOCK_THREADS: u32 = 512;
/// The threads that read a stretch of a long row, and the bins that they keep in shared memory.
pub const WEIGHTED_SWEEP_THREADS: u32 = 256;
pub const WEIGHTED_CACHED_BINS: u32 = 2048;
/// A long row's state starts with its survey, which a search for each q follows.
pub const WEIGHTED_SURVEY_BYTES: u32 = 32;
pub const WEIGHTED_SEARCH_BYTES: u32 = 32;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct WeightedParams {
    pub input: Input,
    pub weights: Input,
    pub targets: Targets,
    /// A row on the chip is taken so many times, each for `batch` of the launch's q.
    pub batches: Divisor,
    pub batch: u32,
    pub weight_bytes: u32,
    /// Of the row's length, rounded up.
    pub log_n: u32,
    /// The caller's q are float32.
    pub single_q: u32,
    /// The lanes that share a short row, as a logarithm.
    pub log_lanes: u32,
    /// The bits of the first digit, and of each later one.
    pub first_bits: u32,
    pub bits: u32,
    /// Of the table that leads from a key to its histogram.
    pub log_slots: u32,
    /// For each long row of the group that the workspace holds: its survey, its searches, and two sets of a table
    /// and histograms, which the passes use in turn.
    pub states: u64,
    pub first_row: u64,
    pub rows: u32,
    pub state_bytes: u32,
    /// Where the sets start in a state.
    pub sets: u32,
    pub set_bytes: u32,
    /// Counted from 0, among the surveys and again among the digits.
    pub pass: u32,
    pub unused: u32,
}
