// Sums about a shift, and how a block merges them for many channels at once, always in the same order.
#pragma once

#include "common/device.cuh"
#include "params/batchnorm.h"

// Forward: the sums of (x - shift) and of its square. The shift is among the values, which bounds the
// cancellation and makes a constant channel exact. Backward: the shift is 0, and the sums are of the gradient
// and of gradient * (x - mean).
struct alignas(16) Moments {
  double count, shift, sum, squares;

  DEVICE void add(const Moments& other) {
    if (count == 0) shift = other.shift;
    const double apart = other.count == 0 ? 0 : other.shift - shift;
    const double moved = other.sum + other.count * apart;
    squares += apart == 0 ? other.squares : other.squares + apart * (other.sum + moved);
    sum += moved;
    count += other.count;
  }

  DEVICE double share() const { return count == 0 ? 0 : __drcp_rn(count); }
  // These take `share()`, which is slow to work out.
  DEVICE double mean(double share) const { return count == 0 ? 0 : shift + sum * share; }

  // The sum of squared deviations from the mean. A NaN stays one.
  DEVICE double deviations(double share) const {
    const double result = squares - sum * (sum * share);
    return result < 0 ? 0 : result;
  }

  // The same sums about the mean. Many values about one stray first value would cancel too much for float64
  // inputs, so their sums are centred before each merge.
  DEVICE Moments centred() const {
    if (count == 0 || !isfinite(squares)) return *this;
    const double apart = (shift + sum * share()) - shift;
    const double rest = sum - count * apart;
    return {count, shift + apart, rest, squares - apart * (sum + rest)};
  }

  // Leaves the total of each `lanes` neighbours in the first of them.
  DEVICE void add_lanes(u32 lanes) {
    if (lanes == 1) return;
    // About the first shift among them, the sums simply add.
    const u32 first = lane_id() & ~(lanes - 1);
    const u32 filled = __ballot_sync(ALL_LANES, count != 0) >> first;
    Moments total{1, __shfl_sync(ALL_LANES, shift, first + __ffs(filled) - 1)};
    total.add(*this);
    shift = total.shift;
    sum = total.sum;
    squares = total.squares;
#pragma unroll 1
    for (u32 distance = 1; distance < lanes; distance *= 2) {
      count += __shfl_down_sync(ALL_LANES, count, distance);
      sum += __shfl_down_sync(ALL_LANES, sum, distance);
      squares += __shfl_down_sync(ALL_LANES, squares, distance);
    }
  }
};
static_assert(sizeof(Moments) == SLOT_BYTES);

// The same in float32, since most cards are slow at float64. Forward, each merge moves the shift to the mean,
// so that nothing cancels. An overflow shows in the total, as it does in a thread's own sums.
template <bool BACKWARD>
struct alignas(16) NarrowMoments {
  // The count is exact up to 2^24, which is more than a block sums.
  float count, shift, sum, squares;

  DEVICE operator Moments() const { return {count, shift, sum, squares}; }

  DEVICE void add(NarrowMoments other) {
    if (!BACKWARD) {
      if (other.count == 0) return;
      if (count == 0) {
        *this = other;
        return;
      }
      move_to(mean_of(count + other.count, shift, sum + other.sum_about(shift)));
      other.move_to(shift);
    }
    count += other.count;
    sum += other.sum;
    squares += other.squares;
  }

  // Leaves the total of each `lanes` neighbours in the first of them.
  DEVICE void add_lanes(u32 lanes) {
    if (lanes == 1) return;
    float joint_count = count;
    if (!BACKWARD) {
      const u32 first = lane_id() & ~(lanes - 1);
      const u32 filled = __ballot_sync(ALL_LANES, count != 0) >> first;
      const float any_shift = __shfl_sync(ALL_LANES, shift, first + __ffs(filled) - 1);
      if (count == 0) shift = any_shift;
      float joint_sum = sum_about(any_shift);
      add_across(lanes, joint_count, joint_sum);
      move_to(mean_of(joint_count, any_shift, joint_sum));
      add_across(lanes, sum, squares);
    } else {
      add_across(lanes, joint_count, sum, squares);
    }
    count = joint_count;
  }

 private:
  static DEVICE float mean_of(float count, float shift, float sum) {
    const float mean = fmaf(sum, ptx::quick_reciprocal(count), shift);
    return isfinite(mean) ? mean : shift;
  }

  // Gives each of `lanes` neighbours the same totals.
  template <class... Floats>
  static DEVICE void add_across(u32 lanes, Floats&... values) {
#pragma unroll 1
    for (u32 distance = 1; distance < lanes; distance *= 2)
      ((values += __shfl_xor_sync(ALL_LANES, values, distance)), ...);
  }

  DEVICE float sum_about(float other_shift) const { return fmaf(count, shift - other_shift, sum); }

  DEVICE void move_to(float new_shift) {
    const float apart = shift - new_shift;
    const float moved = sum_about(new_shift);
    squares = fmaf(apart, sum + moved, squares);
    sum = moved;
    shift = new_shift;
  }
};

// For each of `channels`, adds up fetch(channel, 0..entries) and calls emit(channel, total) in one thread.
// A subgroup of threads shares each channel. All threads of the block call it, with a barrier between two
// calls.
template <class Fetch, class Emit>
DEVICE void merge_channels(u32 channels, u32 entries, Fetch fetch, Emit emit) {
  using Sums = decltype(fetch(0, 0));
  __shared__ Sums of_warp[NORM_THREADS / 32];
  const u32 most = greater<int>(bit_width(NORM_THREADS - 1) - bit_width(channels - 1), 0);
  const u32 log_subgroup = lesser(most, bit_width(entries - 1));
  const u32 subgroup = 1 << log_subgroup, member = threadIdx.x & subgroup - 1;
#pragma unroll 1
  for (u32 first = 0; first < channels; first += NORM_THREADS >> log_subgroup) {
    const u32 channel = first + (threadIdx.x >> log_subgroup);
    Sums total{};
    if (channel < channels) {
#pragma unroll 1
      for (u32 entry = member; entry < entries; entry += subgroup) total.add(fetch(channel, entry));
    }
    total.add_lanes(lesser(subgroup, 32u));
    if (subgroup > 32) {
      if (lane_id() == 0) of_warp[warp_id()] = total;
      __syncthreads();
      total = member < subgroup / 32 ? of_warp[warp_id() + member] : Sums{};
      total.add_lanes(subgroup / 32);
    }
    if (member == 0 && channel < channels) emit(channel, total);
  }
}
