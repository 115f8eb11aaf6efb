//! Every number by which one strategy is preferred to another. They were measured on an H100 and an H200.

use super::rows;
use crate::problem::Select;
use std::ops::RangeInclusive;

pub struct Tuning {
    /// Up to this row length, no card gains from a workspace unless the portable plan needs one.
    pub small_call_row: u64,
    pub topk: TopKTuning,
    pub select: SelectTuning,
    pub batchnorm: BatchNormTuning,
    pub filter: FilterTuning,
}

pub struct FilterTuning {
    /// A network's tiles may cover this many times the outputs. Tiny images leave more of a tile unused.
    pub network_max_spread: u64,
    /// A block of the wavelet strategy holds at least this many windows' lengths, if it can.
    pub wavelet_windows: u64,
    /// A block that trims holds one value for so many of a window's, within these bounds. A larger one reads less for
    /// each output, but leaves its SM idle at its barriers.
    pub window_per_trimmed_value: u64,
    pub trimmed_values: (u64, u64),
    /// For its index, an output reads a window of up to so many values again. Larger ones share a sort.
    pub most_reread_values: u64,
    pub count: CountCosts,
    pub direct: DirectCosts,
}

/// The work of counting bits, in instructions of a thread. It decides the size of a tile.
pub struct CountCosts {
    /// For each value: to read it, to sort by one of its bytes, and to enter it in the sets.
    pub read: f64,
    pub sort_byte: f64,
    pub sets: f64,
    /// For each pair of a value and an output.
    pub box_bit: f64,
    pub footprint_bit: f64,
    /// For each output of a box.
    pub answer: f64,
    /// With batches: to read a value once more, and to tally a value or an output.
    pub reread: f64,
    pub tally: f64,
    /// For each value near a footprint's edge and each run that may have it.
    pub run: f64,
    /// The batches in which a warp's outputs of a tallied footprint find their answers.
    pub footprint_batches: f64,
    /// How much longer all that takes with batches, of which an SM runs fewer warps.
    pub batches: f64,
}

/// The work of a thread that reads a whole window, in the same units.
pub struct DirectCosts {
    /// For each byte of a network's keys.
    pub sorted_byte: f64,
    /// For each read of a search: of a value, and of a bit of the footprint.
    pub value: f64,
    pub box_bit: f64,
    /// The reads of a window that a thread cannot hold.
    pub reads: f64,
    /// How much longer a warp takes at the input's border.
    pub border: f64,
    /// Counting bits never takes more for each element of the box, so its tiles need not be asked.
    pub most_per_box_bit: f64,
}

pub struct BatchNormTuning {
    /// Up to so many values in a channel, and in all, every card takes whole channels. That needs no workspace.
    pub small_positions: u64,
    pub small_elements: u64,
    /// Up to this size, whole channels beat the resident kernel's exchange, if the card holds them all at once.
    pub whole_max_bytes: u64,
    /// Blocks that read planes in packets, without a cluster, may fill the card so often.
    pub whole_max_plane_waves: u64,
    /// Up to this length, and in 16 bits at any, a few rows of planes are quicker in whole packets than in strands.
    pub whole_max_plane_bytes: u64,
    /// Up to this size, so are more rows of planes, in channels of up to twice the next count.
    pub whole_light_planes_bytes: u64,
    /// In 16 bits that holds for channels of so many packets up to a larger size, and for long planes at any.
    pub whole_narrow_packets: u64,
    pub whole_narrow_planes_bytes: u64,
    pub whole_narrow_long_plane: u64,
    /// With up to so many packets for each thread and all blocks running at once, the strided kernel beats the
    /// resident one: without a cluster always, and with one up to so many elements.
    pub strided_quick_packets: u64,
    pub strided_quick_elements: u64,
    /// It does so too for channels of up to so many values, however many there are.
    pub strided_short_positions: u64,
    /// And up to this size and so many rows, where only wide slices or strips fill whole packets.
    pub strided_light_bytes: u64,
    pub strided_light_rows: u64,
    /// Above that size and from so many rows, the dense passes beat a cluster that reads narrow columns.
    pub passes_min_rows: u64,
    /// What a thread of the strided kernel reads between its start and its result, so that L2 holds it all.
    pub strided_thread_bytes: u64,
    /// What it keeps in shared memory. The rest of that memory is L1, through which its loads go.
    pub strided_kept_bytes: u64,
    /// With fewer packets in a slice, most threads of the dense passes are idle.
    pub passes_min_slice: u64,
    /// Without a mask, smaller tensors give the ragged passes too few blocks.
    pub ragged_min_elements: u64,
    /// With fewer packets in its widest slice, the resident kernel spends most of its time between the slices.
    pub resident_min_slice: u64,
    /// The same for a strip of planes that do not fill whole packets, which the other kernels read more slowly.
    pub resident_min_strip: u64,
    /// With more strips in a slice, its teams are too large to share the card evenly.
    pub resident_max_strips: u32,
    /// From so many rounds of so many groups, its teams gain by starting one after the other: within this time
    /// for each round, and that in all.
    pub stagger_min_rounds: u64,
    pub stagger_min_groups: u32,
    pub stagger_round_nanoseconds: u64,
    pub stagger_most_nanoseconds: u64,
    /// With so many bytes of the narrowest good slice for each SM, little of it stays on the chip, and the passes'
    /// short blocks make better use of DRAM.
    pub resident_max_bytes_per_sm: u64,
}

/// A number for results that are sorted, and one for those that are not.
pub struct ByOrder {
    pub sorted: u64,
    pub unsorted: u64,
}

impl ByOrder {
    pub fn get(&self, sorted: bool) -> u64 {
        if sorted { self.sorted } else { self.unsorted }
    }
}

pub struct TopKTuning {
    pub cycles: Cycles,
    /// Sorting whole rows beats choosing first: up to these bytes of a value, from this k and this percentage of a row.
    pub sort_from: [(u64, u64, u64); 4],
    /// From this row length and this k, many blocks beat both a cluster and one block over the row's chunks.
    pub spread_min_row: u64,
    pub spread_min_k: ByOrder,
    /// Up to this many rows, and from this k, clusters beat chunks, if the card runs them all at once.
    pub cluster_max_rows: ByOrder,
    pub cluster_min_k: ByOrder,
    /// From this length they beat one block, which can sort its results without another launch.
    pub cluster_min_row: ByOrder,
    /// Ties make that sort slow: up to these bytes of a value, beyond this k.
    pub slow_block_sort: [(u64, u64); 2],
    /// Chunks pay once they spare most of a row from being ranked: from this length, and this many values a result.
    pub chunks_min_row: u64,
    pub chunks_min_values_per_result: u64,
    /// With so few contiguous rows, the chunks' second choice takes longer than it saves, up to this length.
    pub whole_max_rows: u64,
    pub whole_max_row: u64,
}

/// An SM's cycles for one short row, in a tournament and in a block.
pub struct Cycles {
    /// A warp's step, for all its rows: a fixed part, and a part that is divided by the bytes of a value.
    pub step: u64,
    pub step_for_bytes: u64,
    /// The latency of a step, which the first rows wait for.
    pub step_wait: u64,
    /// A block's row of up to `block_short_row` values, and a longer one.
    pub block_short_row: u64,
    pub block_short: u64,
    pub block_long: u64,
    pub block_interleaved: u64,
    /// Sorting takes k squared over this, and at most `sort_per_result` times k.
    pub sort_pairs_per_cycle: u64,
    pub sort_per_result: u64,
    pub block_wait: u64,
}

pub struct SelectTuning {
    /// Up to this length, sorting across lanes always beats histograms.
    pub merge_always_row: u64,
    /// Sorting does more for each value, and less for each row and target. With fewer results, its wait shows.
    pub merge_min_results: u64,
    /// The bytes of the longest row that is sorted, for up to so many targets.
    pub merge_max_bytes: [(u64, u64); 3],
    /// Sorting a row takes as long as histograms for so many q. A block that has an SM to itself takes as long as for
    /// a few q for each 4 bytes of a value, and one more for each so many values.
    pub sort_turns: u64,
    pub lone_sort_turns: (u64, u64),
    /// Counting digits for all q at once beats launches for four each: from so many q, and one more for each so many values, up to a most.
    pub radix_min_targets: (u64, u64, u64),
    /// One block takes longer over more values than several do, if the GPU has them to spare.
    pub histogram_max_row: u64,
    /// Where counting digits beats the kernels that hold rows on the chip, which use only part of each sector.
    pub digits_over_chip: &'static [Region],
    /// Where it beats a bracket. That reads the input once, but its sample takes time, and it does more work for
    /// each value and target.
    pub digits_over_bracket: &'static [Region],
    /// With weights: the longest row for which comparing all pairs in lanes beats histograms, for up to so many q.
    pub weighted_lanes_max_row: [(u64, u64); 3],
    /// Up to this length a block beats launches for each digit. Each of its threads takes so many values.
    pub weighted_block_max_row: u64,
    pub weighted_thread_values: u64,
}

/// Some problems of the median family.
pub struct Region {
    interleaved: bool,
    value_bytes: RangeInclusive<u64>,
    targets: RangeInclusive<u64>,
    rows: RangeInclusive<u64>,
    row_length: RangeInclusive<u64>,
    values: RangeInclusive<u64>,
}

/// What a [`Region`] sees of a problem.
pub struct Point {
    interleaved: bool,
    value_bytes: u64,
    targets: u64,
    rows: u64,
    row_length: u64,
}

impl Point {
    #[inline]
    pub fn of(problem: &Select) -> Self {
        let rows = &problem.rows;
        Self {
            interleaved: rows::are_interleaved(rows),
            value_bytes: rows.dtype.size(),
            targets: problem.target.count(),
            rows: rows.count(),
            row_length: rows.n(),
        }
    }

    #[inline]
    pub fn is_in(&self, regions: &[Region]) -> bool {
        regions.iter().any(|region| {
            region.interleaved == self.interleaved
                && region.value_bytes.contains(&self.value_bytes)
                && region.targets.contains(&self.targets)
                && region.rows.contains(&self.rows)
                && region.row_length.contains(&self.row_length)
                && region.values.contains(&(self.rows * self.row_length))
        })
    }
}

const fn from(least: u64) -> RangeInclusive<u64> {
    least..=u64::MAX
}

const fn up_to(most: u64) -> RangeInclusive<u64> {
    0..=most
}

const fn contiguous(value_bytes: RangeInclusive<u64>) -> Region {
    Region {
        interleaved: false,
        value_bytes,
        targets: from(0),
        rows: from(0),
        row_length: from(0),
        values: from(0),
    }
}

const fn interleaved(value_bytes: RangeInclusive<u64>) -> Region {
    Region { interleaved: true, ..contiguous(value_bytes) }
}

pub static TUNING: Tuning = Tuning {
    small_call_row: 16_384,
    batchnorm: BatchNormTuning {
        small_positions: 2048,
        small_elements: 1 << 19,
        whole_max_bytes: 2560 << 10,
        whole_max_plane_waves: 2,
        whole_max_plane_bytes: 1024,
        whole_light_planes_bytes: 6 << 20,
        whole_narrow_packets: 4096,
        whole_narrow_planes_bytes: 14 << 20,
        whole_narrow_long_plane: 256,
        strided_quick_packets: 3,
        strided_quick_elements: 200_000,
        strided_short_positions: 192,
        strided_light_bytes: 10 << 20,
        strided_light_rows: 12_288,
        passes_min_rows: 4096,
        strided_thread_bytes: 256,
        strided_kept_bytes: 192,
        passes_min_slice: 1024,
        ragged_min_elements: 12 << 20,
        resident_min_slice: 5000,
        resident_min_strip: 6144,
        resident_max_strips: 8,
        stagger_min_rounds: 4,
        stagger_min_groups: 10,
        stagger_round_nanoseconds: 2000,
        stagger_most_nanoseconds: 12_000,
        resident_max_bytes_per_sm: 1536 << 10,
    },
    topk: TopKTuning {
        cycles: Cycles {
            step: 7,
            step_for_bytes: 20,
            step_wait: 230,
            block_short_row: 256,
            block_short: 190,
            block_long: 290,
            block_interleaved: 60,
            sort_pairs_per_cycle: 30,
            sort_per_result: 2,
            block_wait: 3000,
        },
        sort_from: [(2, 256, 51), (2, 2048, 25), (8, 512, 51), (8, 4096, 33)],
        spread_min_row: 131_073,
        spread_min_k: ByOrder { sorted: 512, unsorted: 128 },
        cluster_max_rows: ByOrder { sorted: 24, unsorted: 64 },
        cluster_min_row: ByOrder { sorted: 32_769, unsorted: 16_385 },
        cluster_min_k: ByOrder { sorted: 1024, unsorted: 256 },
        slow_block_sort: [(1, 0), (2, 2048)],
        chunks_min_row: 4097,
        chunks_min_values_per_result: 64,
        whole_max_rows: 256,
        whole_max_row: 16_384,
    },
    filter: FilterTuning {
        network_max_spread: 6,
        wavelet_windows: 4,
        window_per_trimmed_value: 10,
        trimmed_values: (2048, 4096),
        most_reread_values: 16,
        count: CountCosts {
            read: 50.0,
            sort_byte: 100.0,
            sets: 120.0,
            answer: 200.0,
            reread: 30.0,
            tally: 60.0,
            run: 12.0,
            footprint_batches: 2.5,
            batches: 2.1,
            box_bit: 0.22,
            footprint_bit: 0.6,
        },
        direct: DirectCosts {
            sorted_byte: 12.0,
            value: 160.0,
            box_bit: 0.7,
            reads: 3.7,
            border: 2.0,
            most_per_box_bit: 40.0,
        },
    },
    select: SelectTuning {
        merge_always_row: 64,
        merge_min_results: 1500,
        merge_max_bytes: [(1, 1024), (4, 2048), (u64::MAX, 4096)],
        sort_turns: 17,
        lone_sort_turns: (3, 1800),
        radix_min_targets: (5, 1 << 20, 17),
        histogram_max_row: 24_576,
        weighted_lanes_max_row: [(16, 64), (64, 128), (u64::MAX, 256)],
        weighted_block_max_row: 16_384,
        weighted_thread_values: 16,
        digits_over_chip: &[Region {
            targets: up_to(4),
            rows: from(17),
            row_length: from(24_576),
            values: from(3 << 20),
            ..interleaved(1..=4)
        }],
        digits_over_bracket: &[
            contiguous(1..=1),
            Region { targets: from(2), ..contiguous(2..=2) },
            Region { values: up_to(24 << 20), ..contiguous(2..=2) },
            Region { row_length: up_to(600_000), ..contiguous(2..=2) },
            Region { targets: from(2), rows: 32..=64, row_length: up_to(200_000), ..contiguous(4..=4) },
            Region { targets: from(4), rows: 32..=64, row_length: up_to(300_000), ..contiguous(4..=4) },
            Region { targets: from(3), rows: up_to(64), row_length: up_to(100_000), ..contiguous(4..=4) },
            Region { targets: from(2), rows: 24..=40, row_length: up_to(120_000), ..contiguous(8..=8) },
            interleaved(1..=2),
            Region { targets: from(2), ..interleaved(4..=4) },
            Region { values: up_to(20 << 20), ..interleaved(4..=4) },
            Region { row_length: up_to(199_999), ..interleaved(4..=4) },
            Region { values: up_to(4 << 20), ..interleaved(8..=8) },
            Region { targets: from(2), values: up_to(16 << 20), ..interleaved(8..=8) },
            Region { targets: from(3), ..interleaved(8..=8) },
            // The candidates of many short rows would overflow the lists, since their samples are small.
            Region { row_length: up_to(32_767), values: from((9 << 20) + 1), ..interleaved(8..=8) },
        ],
    },
};
