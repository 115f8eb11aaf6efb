// From a histogram to the bin that holds a rank.
#pragma once

#include "common/device.cuh"

// The bin that holds the k-th key.
struct alignas(16) Verdict {
  u32 bin, before, inside;

  // Thread `rank` has bins with these running totals, after `start` keys. It fills in `to` if it has the key.
  template <int BINS>
  static DEVICE void find(const u32 (&totals)[BINS], u32 rank, u32 start, u32 k, Verdict& to) {
    if (k - 1 - start >= totals[BINS - 1]) return;
    u32 bin = rank * BINS, before = 0, up_to = totals[0];
#pragma unroll
    for (int i = 1; i < BINS; i++) {
      if (up_to < k - start) bin++, before = up_to, up_to = totals[i];
    }
    to = {bin, start + before, up_to - before};
  }
};

// What spreads the keys up to `span` over so many bins.
template <class Key>
DEVICE u32 shift_for(Key span, u32 bin_count) {
  return greater<int>(bit_width(span) - bit_width(bin_count - 1), 0);
}
