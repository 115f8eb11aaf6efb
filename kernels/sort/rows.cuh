// A block sorts some rows in shared memory, stably. It sorts all their keys as one list, a byte at a time,
// and last by the row that each came from. So short rows keep a block as busy as a long one does.
#pragma once

#include "common/row.cuh"
#include "sort/distribute.cuh"

// A thread's share of a block's rows: every `step`-th item of one row, from `first`.
struct RowShare {
  u32 row, first, step;
  // Some threads may be left over.
  bool exists;

  static DEVICE RowShare of(u32 rows, bool interleaved) {
    const u32 step = blockDim.x / rows;
    const bool exists = threadIdx.x < rows * step;
    if (interleaved) return {threadIdx.x % rows, threadIdx.x / rows, step, exists};
    return {threadIdx.x / step, threadIdx.x % step, step, exists};
  }
};

template <class Bits>
class SortedRows {
  using K = Keys<Bits>;
  using Key = typename K::Key;
  static constexpr u32 IN_FLIGHT = 8;

  // The places for each row, and the rows.
  const SmallDivisor& pitch;
  const u32 rows, count = rows * pitch.value;
  const Distributor distributor{dynamic_shared};
  Bits* const keys = static_cast<Bits*>(distributor.end());
  u16* order = reinterpret_cast<u16*>(keys + ceil_div(count, 2) * 2);
  u16* spare = order + count;

  template <class DigitOf>
  DEVICE void sort_by(DigitOf digit_of) {
    u16* const from = order;
    distributor.distribute(count, [&](u32 i) { return from[i]; }, digit_of, spare);
    order = spare;
    spare = from;
  }

  // Pads the row with the last key. Returns the bits in which this thread's keys differ from the block's
  // first.
  DEVICE Key load(const RowShare& share, const Row<Bits>& row, const Order& row_order) {
    const u32 start = share.row * pitch.value, end = share.exists ? pitch.value : 0, n = row.n;
    Key in_any = 0, in_all = K::LAST;
    for (u32 first = share.first; first < end; first += IN_FLIGHT * share.step) {
      Key words[IN_FLIGHT] = {};
#pragma unroll
      for (u32 j = 0; j < IN_FLIGHT; j++) {
        if (first + j * share.step < n) words[j] = row[first + j * share.step];
      }
      K::convert_words(row_order, words);
#pragma unroll
      for (u32 j = 0; j < IN_FLIGHT; j++) {
        const u32 i = first + j * share.step;
        if (i >= end) break;
        keys[start + i] = i < n ? words[j] : K::LAST;
        order[start + i] = start + i;
        in_any |= i < n ? words[j] : 0;
        in_all &= i < n ? words[j] : K::LAST;
      }
    }
    __syncthreads();
    return (in_any & ~Key{keys[0]}) | (~in_all & keys[0]);
  }

 public:
  // `row` is the one of this thread's share, and is empty if there is none. Before a block sorts again, a
  // barrier must come.
  DEVICE SortedRows(const SmallDivisor& pitch, u32 rows, const RowShare& share, const Row<Bits>& row,
                    const Order& row_order)
      : pitch(pitch), rows(rows) {
    const Key varying = load(share, row, row_order);
    const u8* const bytes = reinterpret_cast<const u8*>(keys);
#pragma unroll 1
    for (u32 byte = 0; byte < sizeof(Bits); byte++) {
      if (__syncthreads_or(u8(varying >> 8 * byte)))
        sort_by([&](u32 position) { return bytes[position * sizeof(Bits) + byte]; });
    }
    if (rows > 1) sort_by([&](u32 position) { return position / pitch; });
  }

  DEVICE Key key(u32 row, u32 rank) const { return keys[order[row * pitch.value + rank]]; }
  DEVICE u32 index(u32 row, u32 rank) const { return order[row * pitch.value + rank] - row * pitch.value; }
};
