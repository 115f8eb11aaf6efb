// What the segments' kernels share: the offsets, the classes of length and their lists, and the results.
// A row is one feature of one segment.
#pragma once

#include "segment/entries.cuh"
#include "select/targets.cuh"
#include "topk/results.cuh"

// It builds on their parameters.
#include "params/segment.h"

struct Segment {
  u64 number, start, length;

  // Whatever the offsets hold, it lies within the input.
  static DEVICE Segment at(const SegmentParams& p, u64 number) {
    const auto offset = [&](u64 i) {
      const i64 given = p.wide_offsets ? global<const i64>(p.offsets)[i] : global<const int>(p.offsets)[i];
      return lesser<u64>(greater<i64>(given, 0), p.input.n);
    };
    const u64 start = offset(number), end = offset(number + 1);
    return {number, start, greater(start, end) - start};
  }

  DEVICE ListedSegment listed() const { return {start, number << 16 | u16(length)}; }
};

// The keys that a thread holds of a medium row.
template <class Bits>
constexpr u32 MEDIUM_RUN = sizeof(Bits) == 8 ? 16 : 32;

// Of a segment that is not short.
template <class Bits>
DEVICE u32 class_of(const SegmentParams& p, u64 length) {
  if (length > p.longest_medium) return length > p.longest_lone ? CLASS_TEAM : CLASS_LONE;
  return lesser<u32>(bit_width(u32(length - 1) / (32 * MEDIUM_RUN<Bits>)), CLASS_LONE - 1);
}

DEVICE u32 parts_of(const SegmentParams& p, u64 length) {
  return lesser<u64>(length >> p.log_part, MOST_PARTS);
}

DEVICE SegmentCounters& counters_of(const SegmentParams& p) { return *global<SegmentCounters>(p.counters); }

DEVICE bool is_topk(const SegmentParams& p) { return p.results.k != 0; }

// The address of a feature's element 0.
DEVICE u64 column_of(const SegmentParams& p, u64 feature) {
  return p.input.address + offset_of(p.input.kept, feature);
}

template <class Bits>
DEVICE RowResults<Bits> winners_of(const SegmentParams& p, u64 column, u64 row) {
  return {p.results, p.input.order, Row<Bits>{column, p.input.n, &p.input.reduced}, row};
}

// A result that is NaN takes the last rank. That holds a NaN, unless the cause is a q outside 0..1.
DEVICE Position position_in(const Targets& targets, u32 t, u64 length, u64 nans) {
  const Position position = position_of(targets, t, length, nans);
  return position.is_nan ? Position{length - 1, 0, true} : position;
}

// Writes a result that no element holds.
template <class Bits>
DEVICE void write_absent(const SegmentParams& p, u64 row, u32 t, u64 bits) {
  const Targets& targets = p.targets[0];
  const u64 at = (targets.first + t) * p.input.rows + row;
  if (targets.values_f64) {
    global<u64>(targets.values)[at] = bits;
  } else {
    global<Bits>(targets.values)[at] = bits;
  }
  if (targets.indices) store_index(targets.indices, targets.wide_indices, at, -1);
}

// The answer's index counts along the whole first axis.
template <class Bits>
DEVICE void write_answer(const SegmentParams& p, u64 row, u32 t, const Position& position, bool has_nans,
                         Answer<Bits> answer) {
  using K = Keys<Bits>;
  if (position.is_nan) {
    const Order& order = p.input.order;
    const Bits last = K::is_float(order) ? Answer<Bits>::quiet_nan(order) : K::bits(order, K::LAST);
    if (p.targets[0].indices && !has_nans) return write_absent<Bits>(p, row, t, last);
    answer.lower = answer.upper = K::LAST;
  }
  answer.write(p.input, p.targets[0], row, t, position);
}
