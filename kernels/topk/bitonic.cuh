#pragma once

#include "common/rank.cuh"

// Sorts positions by their keys, and equal keys by position. Every comparison points the same way, so a
// count that is no power of two needs no padding. It ends with a barrier.
template <class Bits, class G>
DEVICE void sort_positions(const G& group, KeySpan<Bits> keys, u16* positions, u32 count) {
  const u32 pairs = (1 << bit_width(count - 1)) / 2;
  for (u32 run = 1; run < count; run *= 2) {
    for (u32 gap = run; gap; gap /= 2) {
      for (u32 pair = group.rank(); pair < pairs; pair += group.size) {
        const u32 i = 2 * pair - (pair & gap - 1), j = i ^ (gap == run ? 2 * run - 1 : gap);
        if (j >= count) continue;
        const u16 a = positions[i], b = positions[j];
        if (keys[b] < keys[a] || (keys[b] == keys[a] && b < a)) positions[i] = b, positions[j] = a;
      }
      group.sync();
    }
  }
}
