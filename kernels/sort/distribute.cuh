// One stable pass of a radix sort in shared memory. It moves 16-bit positions and not keys, so it is the same
// for every width. Each warp takes a stretch of the positions, and has a counter for each digit.
#pragma once

#include "common/group.cuh"
#include "params/sort.h"

// Where a digit's positions lie after a pass.
struct DigitRun {
  u32 start, length;
};

class Distributor {
  static constexpr u32 IN_FLIGHT = 4;
  u32* const counters;

  // The lanes that exist and have this lane's digit. It is quicker than the instruction for that.
  static DEVICE u32 peers_of(u32 digit, bool exists) {
    u32 others = __ballot_sync(ALL_LANES, !exists);
#pragma unroll
    for (u32 bit = 1; bit < SORT_DIGITS; bit *= 2) {
      // In this form one instruction tests all the bits.
      const bool is_clear = (digit & bit) == 0;
      u32 unlike = __ballot_sync(ALL_LANES, is_clear);
      if (is_clear) unlike = ~unlike;
      others |= unlike;
    }
    return ~others;
  }

  // Turns the counts into each warp's first place for each digit.
  DEVICE DigitRun place_digits() const {
    __shared__ u64 mail[32 * SCRATCH_WARP_BYTES / 8];
    const u32 end = threadIdx.x < SORT_DIGITS ? blockDim.x / 32 * SORT_DIGITS : 0;
    u32 length = 0;
#pragma unroll 8
    for (u32 i = threadIdx.x; i < end; i += SORT_DIGITS) length += counters[i];
    const u32 start = Group<>{blockDim.x, mail}.sum_before(length);
    u32 place = start;
#pragma unroll 8
    for (u32 i = threadIdx.x; i < end; i += SORT_DIGITS) {
      const u32 count = counters[i];
      counters[i] = place;
      place += count;
    }
    return {start, length};
  }

 public:
  // A block has at least a thread for each digit.
  explicit DEVICE Distributor(void* memory) : counters(static_cast<u32*>(memory)) {}

  // What follows the counters in shared memory.
  DEVICE void* end() const { return counters + blockDim.x / 32 * SORT_DIGITS; }

  // Lists position_at(0) to position_at(count - 1) in `to`, in the order of digit_of(position). Thread d gets
  // the run of digit d. A barrier must come before it, and it ends with one.
  template <class PositionAt, class DigitOf>
  DEVICE DigitRun distribute(u32 count, PositionAt position_at, DigitOf digit_of, u16* to) const {
    const u32 stretch = ceil_div(count, blockDim.x) * 32;
    // The shuffle tells the compiler that the loops below do not split a warp.
    const u32 warp = __shfl_sync(ALL_LANES, warp_id(), 0);
    const u32 start = warp * stretch, end = lesser(start + stretch, count);
    u32* const own = counters + warp * SORT_DIGITS;
    for (u32 digit = lane_id(); digit < SORT_DIGITS; digit += 32) own[digit] = 0;
    __syncwarp();
    const auto in_batches = [&](auto visit) {
      u32 first = start;
#pragma unroll 1
      for (; first + 32 * IN_FLIGHT <= end; first += 32 * IN_FLIGHT) {
        u32 positions[IN_FLIGHT], digits[IN_FLIGHT];
#pragma unroll
        for (u32 i = 0; i < IN_FLIGHT; i++) {
          positions[i] = position_at(first + lane_id() + 32 * i);
          digits[i] = digit_of(positions[i]);
        }
#pragma unroll
        for (u32 i = 0; i < IN_FLIGHT; i++) visit(true, positions[i], digits[i]);
      }
#pragma unroll 1
      for (; first < end; first += 32) {
        const u32 position = position_at(lesser(first + lane_id(), end - 1));
        visit(first + lane_id() < end, position, digit_of(position));
      }
    };
    in_batches([&](bool exists, u32, u32 digit) {
      if (exists) atomicAdd(own + digit, 1);
    });
    __syncthreads();
    const DigitRun run = place_digits();
    __syncthreads();
    in_batches([&](bool exists, u32 position, u32 digit) {
      const u32 peers = peers_of(digit, exists), leader = bit_width(peers) - 1;
      const u32 taken = lane_id() == leader ? atomicAdd(own + digit, count_bits(peers)) : 0;
      const u32 place = __shfl_sync(ALL_LANES, taken, leader) + count_bits(peers & (1u << lane_id()) - 1);
      if (exists) to[place] = position;
    });
    __syncthreads();
    return run;
  }
};
