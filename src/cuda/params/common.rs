use bytemuck::{Pod, Zeroable};

/// Division by multiplication.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Divisor {
    pub value: u64,
    /// `u64::MAX / value`
    pub inverse: u64,
}

impl From<u64> for Divisor {
    fn from(value: u64) -> Self {
        Self { value, inverse: u64::MAX / value.max(1) }
    }
}

/// A quicker division, for numbers below 2^31.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct SmallDivisor {
    pub value: u32,
    pub multiplier: u32,
    pub shift: u32,
    pub unused: u32,
}

impl From<u64> for SmallDivisor {
    fn from(value: u64) -> Self {
        let shift = value.next_power_of_two().ilog2();
        let multiplier = (1u128 << (31 + shift)).div_ceil(value.max(1).into()) as u32;
        Self { value: value as u32, multiplier, shift, unused: 0 }
    }
}

/// What must be done to a value before its bits can be mapped to a key.
pub const KIND_INTEGER: u32 = 0;
pub const KIND_ABSOLUTE_INTEGER: u32 = 1;
pub const KIND_F16: u32 = 2;
pub const KIND_BF16: u32 = 3;
pub const KIND_F32: u32 = 4;
pub const KIND_F64: u32 = 5;

/// Maps bits to an unsigned key that sorts as the value should. The masks repeat for each lane of 64 bits.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Order {
    /// The bits to invert in a value whose sign bit is set.
    pub if_negative: u64,
    /// The bits to invert in every value.
    pub always: u64,
    pub kind: u32,
    pub by_magnitude: u32,
}

/// Maps a row-major index to an offset in bytes. The fastest dimension is first, and there is at least one.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Layout {
    pub dims: u64,
    pub extents: [Divisor; 8],
    pub strides: [i64; 8],
}

/// The rows that a selection reads.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Input {
    pub address: u64,
    pub rows: u64,
    pub n: u64,
    pub lengths: u64,
    pub wide_lengths: u32,
    /// Whether a row's elements are contiguous.
    pub contiguous: u32,
    pub order: Order,
    pub kept: Layout,
    pub reduced: Layout,
}

/// The values of each tile of each row that may be among the top k.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct SurvivorTable {
    /// For each row a flag, and then a byte for each tile.
    pub counts: u64,
    pub values: u64,
    pub places: u64,
    /// In a row.
    pub tiles: u64,
    /// For each tile. 0 if there is no table.
    pub room: u64,
}

pub const MOST_SURVIVORS: u32 = 128;

/// How a block's shared memory is divided among its groups, each of which works on one row.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Grouping {
    /// 32, or the whole block.
    pub threads: u32,
    pub bytes: u32,
    /// The row's keys come first, then the group's scratch.
    pub key_bytes: u32,
    /// 0, or who loads rows together, because they are neighbours in memory.
    pub interleaved: u32,
}

pub const LOADED_BY_BLOCK: u32 = 1;
pub const LOADED_BY_CLUSTER: u32 = 2;
/// The largest cluster that every GPU with clusters can run.
pub const MOST_CLUSTER_BLOCKS: u32 = 8;

/// A group's scratch: a header, 8 bins for each thread up to `MOST_BINS`, and a list.
pub const SCRATCH_HEADER_BYTES: u32 = 32;
pub const SCRATCH_WARP_BYTES: u32 = 16;
pub const MOST_BINS: u32 = 2048;
pub const LIST_BYTES_PER_THREAD: u32 = 8;

/// A thread's bins, where it holds a long run of keys and a short one.
pub const LONG_RUN_BINS: u32 = 8;
pub const SHORT_RUN_BINS: u32 = 4;

/// How a team of blocks holds a row.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Sharing {
    /// For each team that is no cluster: a slot for each block, then each round's histogram.
    pub memory: u64,
    pub blocks: SmallDivisor,
    /// Bytes from one team's memory to the next.
    pub pitch: u32,
    /// The values of the row that each block takes.
    pub stretch: u32,
}

pub const SPREAD_BINS: u32 = 2048;
/// A histogram, and a line for what announces it.
pub const SPREAD_ROUND_BYTES: u32 = 4 * SPREAD_BINS + 128;
pub const SPREAD_SLOT_BYTES: u32 = 64;
