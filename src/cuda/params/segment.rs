use super::common::{Divisor, Input, SmallDivisor};
use super::select::Targets;
use super::topk::{Entries, Results};
use bytemuck::{Pod, Zeroable};

/// A short segment has up to 32 lanes, each with a run of keys.
pub const SHORT_THREADS: u32 = 256;
pub const SHORT_RUN: u32 = 16;
/// The most segments, features and targets that a block takes at a time.
pub const BATCH_SEGMENTS: u32 = 512;
pub const BATCH_FEATURES: u32 = 128;
pub const BATCH_TARGETS: u32 = 512;
/// Up to this k, a short segment's own lanes pad its results.
pub const MOST_PADDED_BY_LANES: u32 = 8;
/// Otherwise a warp pads up to so many results at a time.
pub const PADDED_PIECE: u32 = 512;

/// The classes that have a list. Those below `CLASS_LONE` are medium, and each has longer rows than the last.
pub const CLASS_LONE: usize = 5;
pub const CLASS_TEAM: usize = 6;
pub const CLASSES: usize = 7;
pub const MOST_HOLDING_THREADS: u32 = 512;
pub const STREAMED_THREADS: u32 = 256;
/// For the candidates of a row whose keys are counted. Each takes twice a key's bytes, and at least 8.
pub const COUNTED_LIST_BYTES: u32 = 2048;

pub const LONG_THREADS: u32 = 256;
pub const LONG_BINS: u32 = 2048;
/// The ranks that a read of a long row looks for, and the elements that its last read may collect.
pub const MOST_SEARCHES: u32 = 128;
pub const MOST_COLLECTED: u32 = 1024;
/// Up to this k, a long row's winners are collected and sorted on the chip.
pub const MOST_COLLECTED_WINNERS: u32 = MOST_COLLECTED / 2;
pub const MOST_PARTS: u32 = 1024;
/// A team's memory has a total for each bin, a header, and its searches.
pub const SEARCH_HEADER_BYTES: u32 = 48;
pub const SEARCH_BYTES: u32 = 112;

/// A segment in the list of its class.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ListedSegment {
    pub start: u64,
    /// The number is above the lowest 16 bits. They hold the length of a medium segment.
    pub number_and_length: u64,
}

/// A stretch of a segment that a team shares.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ListedPart {
    /// Of the whole segment.
    pub start: u64,
    pub length: u64,
    pub number: u64,
    /// The segment's place in its list.
    pub team: u32,
    pub part: u32,
}

/// The capacity suffices unless segments overlap.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct SegmentList {
    pub address: u64,
    pub capacity: u64,
}

/// They start at zero. A `TeamProgress` for each team's row follows them.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct SegmentCounters {
    /// Also those that did not fit their list.
    pub listed: [u64; CLASSES],
    pub parts: u64,
    pub tickets: u64,
    /// The teams' rows that have their results.
    pub finished: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct TeamProgress {
    /// The round that may start, and the parts that have ended it.
    pub round: u32,
    pub arrivals: u32,
    pub collected: u32,
    pub unused: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct SegmentParams {
    /// A row for each segment and feature, which spans the whole first axis.
    pub input: Input,
    /// The second are for a segment whose positions are too large for float32.
    pub targets: [Targets; 2],
    /// k is 0 unless the call is a top-k.
    pub results: Results,
    /// Where long rows' winners wait for later launches to sort them, and how many each row has. Both may be absent.
    pub entries: Entries,
    pub entry_counts: u64,
    pub offsets: u64,
    pub segments: u64,
    pub features: Divisor,
    /// In a segment's results.
    pub padded_pieces: Divisor,
    pub fill: u64,
    /// The bits of a value that no other follows in the input's order.
    pub worst: u64,

    pub counters: u64,
    pub lists: [SegmentList; CLASSES],
    pub parts: SegmentList,
    pub team_memory: u64,
    /// The longest segment for one block, and the shortest part of a longer one as a logarithm.
    pub longest_lone: u64,
    pub log_part: u32,
    pub team_bytes: u32,
    pub longest_short: u32,
    pub longest_medium: u32,

    /// How the short kernel's work is cut up.
    pub feature_batches: Divisor,
    pub target_batches: Divisor,
    pub batch_features: SmallDivisor,
    pub batches: u64,
    pub batch_segments: u32,

    pub wide_offsets: u32,
    /// A medium row's room for chosen positions, unless it has fewer values.
    pub most_chosen: u32,
    pub unused: u32,
}
