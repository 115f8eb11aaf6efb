// Some neighbouring lanes each sort a run of keys in their registers, and merge the runs with a bitonic
// network.
#pragma once

#include "select/comparators.cuh"

// With PAIRS, the halves of each word are keys of two rows.
template <class Key, bool PAIRS = false>
struct LaneSort {
  // The whole warp calls it, and `part` is this lane's place among the `lanes`. Afterwards their runs follow
  // each other in order.
  template <int RUN>
  static DEVICE void across(Key (&keys)[RUN], u32 lanes, u32 part) {
    sort(keys, Compare{});
#pragma unroll 1
    for (u32 half = 1; half < lanes; half *= 2) {
      const auto meet = [&](Key mine, Key offered, u32 partner, u32 gap) {
        return extreme(!(part & gap), mine, __shfl_xor_sync(ALL_LANES, offered, partner));
      };
      // Each key first meets its mirror image in the other half.
#pragma unroll
      for (u32 i = 0; i < RUN / 2; i++) {
        const Key a = keys[i], b = keys[RUN - 1 - i];
        keys[i] = meet(a, b, 2 * half - 1, half);
        keys[RUN - 1 - i] = meet(b, a, 2 * half - 1, half);
      }
#pragma unroll 1
      for (u32 gap = half / 2; gap; gap /= 2) {
#pragma unroll
        for (Key& key : keys) key = meet(key, key, gap, gap);
      }
      sort<true>(keys, Compare{});
    }
  }

 private:
  static DEVICE Key extreme(bool least, Key a, Key b) {
    if constexpr (PAIRS) return least ? __vminu2(a, b) : __vmaxu2(a, b);
    if constexpr (sizeof(Key) == 8) return (a < b) == least ? a : b;
    return least ? min(a, b) : max(a, b);
  }

  struct Compare {
    DEVICE void operator()(Key& first, Key& second, bool by_sum) const {
      const Key a = first, b = second;
      if constexpr (sizeof(Key) == 8) {
        // Left to the compiler, the keys are compared twice.
        ptx::order_pair(first, second, a, b);
      } else {
        first = extreme(true, a, b);
        second = by_sum ? greater_by_sum(a, b, first) : extreme(false, a, b);
      }
    }
  };
};
