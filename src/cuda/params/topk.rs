use super::common::{Divisor, Grouping, Input};
use bytemuck::{Pod, Zeroable};

pub const MOST_LEVELS: usize = 6;
/// The packets that a warp reads at a time for its chunks' best keys.
pub const TILE_PACKETS: u32 = 256;
pub const LONGEST_CHUNK_PACKETS: u32 = 128;
pub const STREAM_THREADS: u32 = 256;
/// The packets that a thread takes at a time when it filters a row.
pub const FILTER_PACKETS: u32 = 4;
/// The results that a block sorts by itself.
pub const SORT_TILE: u32 = 2048;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Results {
    pub values: u64,
    pub indices: u64,
    pub k: u64,
    pub inner: Divisor,
    pub wide_indices: u32,
    pub sorted: u32,
}

/// The best key of each chunk of the level below, which for the first level is the input.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Level {
    /// 0 for a top level that the choosing block works out for itself.
    pub address: u64,
    /// Bytes from one row to the next.
    pub pitch: u64,
    pub log_chunk: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ChunkParams {
    pub input: Input,
    /// The kernel writes the last of `depth` levels.
    pub levels: [Level; MOST_LEVELS],
    pub depth: u32,
    /// Whether L2 should keep what is read.
    pub cached: u32,
    /// Pieces of work in a row.
    pub spans: Divisor,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ChooseParams {
    pub input: Input,
    pub results: Results,
    pub levels: [Level; MOST_LEVELS],
    pub depth: u32,
    /// Whether L2 should keep the row while the block works out its top level.
    pub cached: u32,
    pub grouping: Grouping,
}

/// Keys and their indices, `k` for each row. The indices are as wide as the results'.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Entries {
    pub keys: u64,
    pub indices: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct FilterParams {
    pub input: Input,
    pub results: Results,
    /// Each row's k-th key, in ascending order's terms, and what turns that into the input's order.
    pub thresholds: u64,
    pub invert: u64,
    /// For each segment: how many keys beat the threshold, and how many equal it.
    pub counts: u64,
    pub segments: Divisor,
    pub segment_packets: u64,
    /// Absent if the results need no sorting.
    pub entries: Entries,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct SortParams {
    pub input: Input,
    pub results: Results,
    pub from: Entries,
    /// Absent in the last pass, which writes the results.
    pub to: Entries,
    /// Pieces of work in a row.
    pub tiles: Divisor,
    /// The length of the sorted runs that a pass merges.
    pub run: u64,
}
