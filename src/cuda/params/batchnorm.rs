use super::common::{Divisor, Layout, SmallDivisor};
use bytemuck::{Pod, Zeroable};

pub const NORM_THREADS: u32 = 256;
/// The resident kernel moves its input in groups of this many 16-byte packets for each thread.
pub const GROUP_PACKETS: u32 = 8;
/// Groups that it keeps in registers: as many as fit beside 4 lanes' sums, and beside 8 lanes'. Fusions cost one.
pub const REGISTER_GROUPS_WIDE: u32 = 5;
pub const REGISTER_GROUPS_NARROW: u32 = 4;
/// Packets that a thread of the two-pass kernels loads before it uses the first.
pub const PASS_PACKETS: u32 = 4;
/// A 16-bit forward pass with no fusion but an activation loads more, to repay its lanes' coefficients.
pub const PLAIN_PACKETS: u32 = 8;
/// The elements in a strided packet. A backward pass or a fusion halves them, and so does f64.
pub const STRIDED_LANES: u32 = 16;
/// Channels of up to so many elements have a kernel of their own.
pub const SHORT_LANES: u32 = 4;
/// The most threads in a block of the strided kernels. A fusion halves them.
pub const STRIDED_THREADS: u32 = 512;
/// Their shared memory for each channel's coefficients.
pub const STRIDED_NOTICE_BYTES: u32 = 80;
/// The most members in a block that takes whole channels, and the packets that each loads at a time.
pub const WHOLE_MEMBERS: u32 = 512;
pub const WHOLE_PACKETS: u32 = 4;
/// The most channels that a cluster of such blocks takes.
pub const MOST_CLUSTER_CHANNELS: u32 = 32;
/// The columns of a block of the flat kernel, and the rows that it loads at a time.
pub const FLAT_WIDTH: u32 = 1024;
pub const FLAT_ROWS: u32 = 4;
/// Elements that a block moves from one layout to another at a time.
pub const RELAYOUT_TILE: u32 = 4096;
/// Bytes of one channel's partial sums.
pub const SLOT_BYTES: u32 = 32;
/// The resident kernel's slots for each channel besides the blocks': for the sum of those, and for its totals.
pub const SHARED_SLOTS: u32 = 2;
/// Its slots hold float32.
pub const EXCHANGE_SLOT_BYTES: u32 = 16;
/// The most blocks that share one of its slices.
pub const MOST_TEAM_BLOCKS: u32 = 256;

pub const ACTIVATION_RELU: u32 = 1;
pub const ACTIVATION_RELU6: u32 = 2;
pub const ACTIVATION_LEAKY_RELU: u32 = 4;
pub const ACTIVATION_SILU: u32 = 8;
pub const ACTIVATION_HARDSWISH: u32 = 16;
pub const ACTIVATION_GELU: u32 = 32;

pub const REAL_F16: u32 = 0;
pub const REAL_BF16: u32 = 1;
pub const REAL_F32: u32 = 2;
pub const REAL_F64: u32 = 3;

/// How blocks share a tensor. A slice is a run of channels, and each of `parts` blocks takes a share of its
/// packets. A thread's lanes keep their channels from one packet to the next. If that takes more threads than a
/// block has, the slice's rows are cut into strips. A part is a band of one strip's packets.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Tiling {
    /// Packets of a strip that lie side by side.
    pub width: SmallDivisor,
    pub strips: SmallDivisor,
    /// Neighbouring lanes that have the same channel.
    pub run: SmallDivisor,
    /// The most of them in a strip.
    pub reach: SmallDivisor,
    pub slice_channels: SmallDivisor,
    /// No slice reaches from one sample into the next.
    pub sample_slices: SmallDivisor,
    pub sample_packets: u32,
    /// That the slices of a sample share.
    pub channels: u32,
    /// Packets of a slice that lie side by side.
    pub slice_width: u32,
    /// After so many of a block's lanes the channels repeat. At most `entries` lanes have the same one.
    pub period: u32,
    pub entries: u32,
    pub bands: u32,

    /// Whole packets in a strip.
    pub packets: u64,
    /// Packets between one row of a strip and the next.
    pub gap: u32,
    /// So many of the tensor's rows are taken as one, to fill whole packets. The slices count each channel as often.
    pub folds: u32,
    /// Of dense tensors, and the elements that follow them.
    pub whole_packets: u32,
    pub tail: u32,
    /// Whose lanes have the tail's channels.
    pub tail_slice: u32,
    pub tail_thread: u32,

    /// Of all samples.
    pub slices: u32,
    pub parts: u32,
    /// The threads of a block that load.
    pub loaders: u32,
    /// Groups that each block goes through.
    pub groups: u32,
}

/// How blocks take whole channels. A column is a channel, or the channels that share a packet. A thread's
/// index has the bits of its column among `width` neighbours, then of its place among the column's members,
/// then of further columns.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Columns {
    pub in_sample: SmallDivisor,
    /// Packets of a column that lie side by side, and those between one such run and the next.
    pub run: SmallDivisor,
    pub gap: u32,
    pub sample_packets: u32,
    /// Of all samples.
    pub count: u32,
    /// In each column.
    pub packets: u32,
    pub log_width: u32,
    pub log_members: u32,
    /// Of the blocks in a cluster.
    pub log_parts: u32,
    /// How often a thread loads `WHOLE_PACKETS`.
    pub batches: u32,
    /// The columns that a block takes at a time.
    pub in_block: u32,
    /// The first of the threads that each look after a channel. Those before it are members.
    pub first_clerk: u32,
    /// In a channel, and one over that.
    pub positions: f64,
    pub share: f64,
}

/// How the strided kernels cut a channel into strands. One dimension is cut to its first `gap` places, and each
/// element that is left starts a strand. That goes on along the same dimension, in steps of `gap`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Strands {
    pub gap: Divisor,
    /// In each channel.
    pub count: u64,
    /// The strands that start at the first so many places have one more than `length` elements.
    pub longer: u64,
    pub length: u32,
    pub dim: u32,
    /// From one element to the next in each tensor: in bytes, but for a gate's bits in elements.
    pub steps: [i64; 7],
}

/// How the strided kernels' threads share the strands. A block takes a tile of channels, or one of its parts. A
/// thread's index has the low bits of its place in a channel's team, then its channel, then the high bits.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Teams {
    /// Neighbouring blocks take the parts of a tile if they are a cluster, and otherwise the tiles of a part.
    pub neighbours: SmallDivisor,
    /// One over the positions in a channel.
    pub share: f64,
    /// The parts of all tiles.
    pub turns: u32,
    pub parts: u32,
    /// The strands that a thread takes, and the packets of each.
    pub rounds: u32,
    pub steps: u32,
    /// Of a tile's channels, of a team's members, and of those that are neighbours.
    pub log_width: u32,
    pub log_members: u32,
    pub log_run: u32,
    /// The bits of a warp's lanes in which the members of a team differ.
    pub member_lanes: u32,
    pub sums: u32,
    pub writes: u32,
    pub is_cluster: u32,
    /// The packets that a thread keeps in shared memory between summing and writing.
    pub kept: u32,
}

/// How the flat kernel's blocks share rows of columns. Each takes `FLAT_WIDTH` columns of a band of rows.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Flat {
    /// The columns of a channel, and of a line, within which the input's stride is even.
    pub inner: SmallDivisor,
    pub line: SmallDivisor,
    /// Of each band.
    pub tiles: SmallDivisor,
    pub columns: u32,
    pub rows: u32,
    pub band_rows: u32,
    /// The tiles of all bands.
    pub turns: u32,
    /// Strides, in bytes. The output's columns are contiguous.
    pub from_row: i64,
    pub from_channel: i64,
    pub from_line: i64,
    pub from_element: i64,
    pub to_row: i64,
}

/// Two optional arrays of one type, with an entry for each channel.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ArrayPair {
    pub first: u64,
    pub second: u64,
    /// Of an entry, or 0 if the array is absent.
    pub first_size: u32,
    pub second_size: u32,
    pub real_type: u32,
    pub unused: u32,
}

/// What a tiling of ragged packets needs besides. It counts elements.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Ragged {
    pub inner: SmallDivisor,
    /// The length of a slice's row, and of the tensor's.
    pub span: u32,
    pub pitch: u32,
    /// Of the whole tensor.
    pub whole_packets: u32,
    pub shares_packets: u32,
    /// Whether a packet's mask is whole, aligned words.
    pub mask_in_words: u32,
    pub unused: u32,
}

/// Where a tensor's elements are, for the strided kernels.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Strides {
    pub sample: i64,
    pub channel: i64,
    /// Fastest first.
    pub position: [i64; 7],
}

/// Each sample's channels count as channels of their own: channel `c` of sample `n` is `n * sample_channels + c`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct NormParams {
    pub columns: Columns,
    /// The input; the residual, or backward the output's gradient; the output, or the input's gradient; the
    /// residual's gradient; the residual in a backward pass; the mask; and a gate's bits.
    pub tensors: [u64; 7],
    /// The weight and the bias.
    pub parameters: ArrayPair,
    /// The running buffers, or the saved statistics. A launch that concludes a training forward pass updates them.
    pub given: ArrayPair,
    /// The statistics to save, or the gradients of the weight and the bias.
    pub results: ArrayPair,
    pub sample_channels: SmallDivisor,
    pub batches_tracked: u64,
    pub records_in: u64,
    pub record_out: u64,
    /// Where instance norm leaves two float64 for each channel, to be added up over the samples.
    pub shares: u64,
    pub eps: f64,
    pub momentum: f64,
    pub negative_slope: f64,
    pub narrow_negative_slope: f32,
    pub activation: u32,
    /// Whether there is more to it than the activation: see `FixedFusion`.
    pub has_extras: u32,
    pub unused: u32,
    pub given_is_running: u32,
    pub training: u32,
    pub cumulative: u32,
    /// Whether this launch advances `batches_tracked`.
    pub advances: u32,
    /// Of all samples.
    pub channels: u32,
    pub ranks: u32,

    pub tiling: Tiling,
    /// The resident kernel works on so many slices at a time.
    pub teams: SmallDivisor,
    /// The packets from one of its bands to the next, and from one of a thread's packets in a group to the next.
    pub band_step: u32,
    pub item_step: u32,
    /// The fewest packets that are whole rows and whole cache lines, or 1 if threads are to keep their places.
    pub line_period: SmallDivisor,
    /// Where blocks that share slices sign for their parts: `parts + SHARED_SLOTS` slots for each team.
    pub roll: u64,
    /// One over `positions`, for the resident kernel.
    pub position_share: f64,
    /// Whether its exchange takes two hops.
    pub relays: u32,
    /// How much later each team starts than the one before it.
    pub stagger_nanoseconds: u32,
    /// Partial sums: `parts` slots for each channel, and in the resident kernel `SHARED_SLOTS` more.
    pub slots: u64,
    /// Two arrays of float64, from the pass that sums to the one that writes: the statistics, or the
    /// gradient's means.
    pub totals: u64,
    /// Groups that the resident kernel keeps in shared memory.
    pub ring_groups: u32,
    /// Groups of the next slice that it asks L2 to fetch while it waits for the other blocks.
    pub prefetch_groups: u32,
    /// Whether a pass goes from the end, where L2 still holds what the one before it read last.
    pub reversed: u32,
    pub position_dims: u32,
    pub ragged: Ragged,
    pub flat: Flat,
    /// In each channel.
    pub positions: u64,
    /// Fastest first.
    pub extents: [Divisor; 7],
    /// For the kernel that writes a gate's bits.
    pub inner: Divisor,
    pub channel_count: Divisor,
    pub sample_elements: Divisor,
    pub strided: Teams,
    pub strands: Strands,
    /// Of `tensors`.
    pub strides: [Strides; 7],
}

/// A copy of planes of `height` rows of `width` elements. In the output, a row's elements are contiguous.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct RelayoutParams {
    pub from: u64,
    pub to: u64,
    pub width: u64,
    pub height: u64,
    /// The last row may be shorter, unless it transposes.
    pub last_width: u64,
    pub tiles: u64,
    pub tiles_across: Divisor,
    pub tiles_down: Divisor,
    pub from_planes: Layout,
    pub to_planes: Layout,
    /// Strides, in bytes.
    pub from_column: i64,
    pub from_row: i64,
    pub to_row: i64,
    /// Of a tile.
    pub log_width: u32,
    /// Whether to read down the columns.
    pub transposes: u32,
}
