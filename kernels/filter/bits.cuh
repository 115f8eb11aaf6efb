// Sets of values, as bits.
#pragma once

#include "common/device.cuh"

// Bit j of lane i becomes bit i of lane j.
DEVICE u32 transpose_bits(u32 word) {
  word = __byte_perm(word, __shfl_xor_sync(ALL_LANES, word, 16), lane_id() & 16 ? 0x3276 : 0x5410);
  word = __byte_perm(word, __shfl_xor_sync(ALL_LANES, word, 8), lane_id() & 8 ? 0x3715 : 0x6240);
#pragma unroll
  for (u32 gap = 4; gap; gap /= 2) {
    const u32 kept = ~0u / ((1 << gap) + 1) << (lane_id() & gap);
    const u32 other = __shfl_xor_sync(ALL_LANES, word, gap);
    word = (word & kept) | (__funnelshift_l(other, other, lane_id() & gap ? 32 - gap : gap) & ~kept);
  }
  return word;
}

// The place of a word's n-th set bit.
DEVICE u32 nth_bit(u32 word, u32 n) {
  u32 place = 0;
#pragma unroll
  for (u32 half = 16; half; half /= 2) {
    const u32 below = __popc(word >> place & (1u << half) - 1);
    if (below <= n) {
      n -= below;
      place += half;
    }
  }
  return place;
}

DEVICE u32 nth_bit(uint4 quad, u32 n) {
  const u32 first_half = __popc(quad.x) + __popc(quad.y);
  const bool is_late = first_half <= n;
  const u32 even = is_late ? quad.z : quad.x, odd = is_late ? quad.w : quad.y;
  if (is_late) n -= first_half;
  const bool is_odd = __popc(even) <= n;
  if (is_odd) n -= __popc(even);
  return 64 * is_late + 32 * is_odd + nth_bit(is_odd ? odd : even, n);
}
