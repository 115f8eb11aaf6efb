use super::common::{Divisor, Grouping, Input, Sharing, SmallDivisor, SurvivorTable};
use bytemuck::{Pod, Zeroable};

pub const MOST_LEVELS: usize = 6;
/// The packets that a warp reads at a time for its chunks' best keys.
pub const TILE_PACKETS: u32 = 256;
pub const LONGEST_CHUNK_PACKETS: u32 = 128;
pub const STREAM_THREADS: u32 = 256;
/// The packets that a thread takes at a time when it filters a row.
pub const FILTER_PACKETS: u32 = 4;
pub const TILE_COUNT_BYTES: u32 = 16;
pub const MOST_PICKED_SEGMENTS: u32 = 512;
pub const LEAST_CLUSTER_THREADS: u32 = 256;
pub const TOURNAMENT_THREADS: u32 = 128;
pub const LONGEST_TOURNAMENT: u32 = 1024;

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
    /// The kernel writes level `depth`.
    pub levels: [Level; MOST_LEVELS],
    pub depth: u32,
    /// Whether L2 should keep what is read.
    pub cached: u32,
    /// Pieces of work in a row.
    pub spans: Divisor,
    /// Whether it writes the next level too. A chunk of that then lies within a span.
    pub writes_next: u32,
    /// Across rows, whether a thread takes a whole packet of chunks.
    pub writes_packets: u32,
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
    /// How much later the row comes that a group asks L2 to fetch. 0 for none.
    pub rows_ahead: u32,
    /// Room for positions. Sorting picks the best k of them.
    pub most_chosen: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct TogetherParams {
    pub input: Input,
    pub results: Results,
    /// Absent if the results need no sorting.
    pub entries: Entries,
    pub sharing: Sharing,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct TournamentParams {
    pub input: Input,
    pub results: Results,

    /// What a row is loaded in: packets, or single values.
    pub pieces: u32,
    pub in_packets: u32,
    pub interleaved: u32,
    /// The rows that a warp takes, as a logarithm.
    pub log_rows: u32,
    /// Packets from one row's tree to the next.
    pub pitch: u32,
    pub levels: u32,
    /// The first packet of each level, from the row's own up, then of the winners' keys and of their indices.
    pub starts: [u32; 12],
}

/// Keys and their indices, `k` for each row.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Entries {
    pub keys: u64,
    pub indices: u64,
    /// Whether the indices take 64 bits, not 32.
    pub wide: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct FilterParams {
    pub input: Input,
    pub results: Results,
    /// Each row's k-th key, in ascending order's terms, and what turns that into the input's order.
    pub thresholds: u64,
    pub invert: u64,
    pub survivors: SurvivorTable,
    /// For each segment: how many keys beat the threshold, and how many equal it. With survivors, each tile's follow.
    pub counts: u64,
    pub segments: Divisor,
    /// In packets, or with survivors in tiles.
    pub segment_length: u64,
    /// Absent if the results need no sorting.
    pub entries: Entries,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct SortRowsParams {
    pub input: Input,
    pub results: Results,
    /// Absent if the input's rows are sorted.
    pub entries: Entries,
    /// The places for each row in shared memory, and a block's rows.
    pub pitch: SmallDivisor,
    pub block_rows: u32,
    pub interleaved: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct SortPassParams {
    pub input: Input,
    pub results: Results,
    /// The pass of an even byte reads the first, and writes the second.
    pub entries: [Entries; 2],
    /// For each segment, the count of each digit. Absent if a row is one segment.
    pub counts: u64,
    pub segments: Divisor,
    pub segment_length: u64,
    /// The entries that a block moves at a time.
    pub tile: u32,
    pub byte: u32,
}
