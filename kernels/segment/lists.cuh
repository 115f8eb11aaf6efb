// The rows of the medium classes, which the groups of all blocks take in turn, the longest class first.
#pragma once

#include "common/group.cuh"
#include "segment/segments.cuh"

// It stays in shared memory, which leaves the registers to the keys.
struct MediumRow {
  // Of the feature's element 0.
  u64 column;
  u64 number, start;
  // 0 if there is nothing to do.
  u32 length;
  bool is_end;

  DEVICE u64 address(const SegmentParams& p) const { return column + start * p.input.reduced.strides[0]; }
};

// If overlapping segments overflowed the class's list, its rows are sought among all segments.
struct ClassRows {
  // All of them, and this block's first.
  u64 count, first;
  u32 number, log_threads;
  bool overflowed;

  DEVICE u32 groups() const { return blockDim.x >> log_threads; }

  static DEVICE ClassRows of(const SegmentParams& p, u32 number, u32 log_threads) {
    const u64 listed = counters_of(p).listed[number];
    const bool overflowed = listed > p.lists[number].capacity;
    return {(overflowed ? p.segments : listed) * p.features.value, 0, number, log_threads, overflowed};
  }

  template <class Bits>
  DEVICE MediumRow at(const SegmentParams& p, u64 item) const {
    if (first + item >= count) return {0, 0, 0, 0, true};
    const auto [place, feature] = divide(first + item, p.features);
    Segment segment;
    if (overflowed) {
      segment = Segment::at(p, place);
      if (segment.length <= p.longest_short || class_of<Bits>(p, segment.length) != number) return {};
    } else {
      const ListedSegment listed = global<const ListedSegment>(p.lists[number].address)[place];
      segment = {listed.number_and_length >> 16, listed.start, u16(listed.number_and_length)};
    }
    const u64 row = segment.number * p.features.value + feature;
    return {column_of(p, feature), row, segment.start, u32(segment.length)};
  }
};

// A group that holds its row has a thread for each run of the class's longest. One that streams it is a warp,
// unless that would take long.
template <bool STREAMS>
DEVICE u32 log_threads_of(u32 medium_class) {
  if (!STREAMS) return 5 + medium_class;
  return medium_class == CLASS_LONE - 1 ? bit_width(STREAMED_THREADS - 1)
                                        : 5 + (medium_class == CLASS_LONE - 2);
}

// Calls select(the group's threads, row). A group looks up a few rows at a time.
template <class Bits, bool STREAMS, class Select>
DEVICE void for_each_medium_row(const SegmentParams& p, Select select) {
  constexpr u32 FEW = 4;
  __shared__ ClassRows classes[CLASS_LONE];
  __shared__ MediumRow queues[(STREAMS ? STREAMED_THREADS : MOST_HOLDING_THREADS) / 32][FEW];
  const u32 count = class_of<Bits>(p, p.longest_medium) + 1;
  if (warp_id() == 0) {
    const u32 number = count - 1 - lane_id();
    ClassRows rows{};
    if (lane_id() < count) rows = ClassRows::of(p, number, log_threads_of<STREAMS>(number));
    // Each class starts with the block at which the one before has ended.
    const u32 turns = lane_id() < count ? u32(rows.count) / rows.groups() % gridDim.x : 0;
    rows.first = (blockIdx.x + gridDim.x - warp_sum_before(turns) % gridDim.x) % gridDim.x * rows.groups();
    if (lane_id() < count) classes[number] = rows;
  }
#pragma unroll 1
  for (u32 number = count, last_threads = 0; number-- > 0;) {
    const Group<true> group{1u << log_threads_of<STREAMS>(number)};
    if (group.size != last_threads) __syncthreads();
    last_threads = group.size;
    const ClassRows& rows = classes[number];
    if (rows.first >= rows.count) continue;
    const u32 own = threadIdx.x >> rows.log_threads;
#pragma unroll 1
    for (u32 done = 0;; done++) {
      if (done % FEW == 0) {
        group.sync();
        if (const u64 mine = group.rank(); mine < FEW)
          queues[own][mine] = rows.at<Bits>(p, (done + mine) * gridDim.x * rows.groups() + own);
        group.sync();
      }
      const MediumRow& row = queues[own][done % FEW];
      if (row.is_end) break;
      if (row.length) select(group.size, row);
    }
  }
}
