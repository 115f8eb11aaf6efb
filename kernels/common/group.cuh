// A group is the threads that work on one row: a warp or a whole block, or with NAMED, some warps of a block.
#pragma once

#include "common/device.cuh"

template <class T>
DEVICE T warp_min(T x) {
  static_assert(std::is_unsigned_v<T>);
  if (built_for(80) && sizeof(T) == 4) return ptx::warp_min(x);
#pragma unroll
  for (int distance = 16; distance; distance /= 2) x = lesser(x, __shfl_xor_sync(ALL_LANES, x, distance));
  return x;
}

template <class T>
DEVICE T warp_sum(T x) {
  static_assert(std::is_integral_v<T>);
  if (built_for(80) && sizeof(T) == 4) return ptx::warp_sum(x);
#pragma unroll
  for (int distance = 16; distance; distance /= 2) x += __shfl_xor_sync(ALL_LANES, x, distance);
  return x;
}

// The sum over the lanes before this one.
template <class T>
DEVICE T warp_sum_before(T x) {
  T sum = x;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    if constexpr (sizeof(T) == 4) {
      ptx::add_from_lane_before(sum, distance);
    } else {
      const T other = __shfl_up_sync(ALL_LANES, sum, distance);
      if (lane_id() >= distance) sum += other;
    }
  }
  return sum - x;
}

// Lane i gets the i-th least.
template <class T>
DEVICE T warp_sort(T x) {
#pragma unroll
  for (int run = 1; run < 32; run *= 2) {
#pragma unroll
    for (int gap = run; gap; gap /= 2) {
      const T other = __shfl_xor_sync(ALL_LANES, x, gap == run ? 2 * run - 1 : gap);
      x = lane_id() & gap ? max(x, other) : min(x, other);
    }
  }
  return x;
}

template <class Key>
struct Range {
  Key low, high;
};

template <bool NAMED = false>
struct Group {
  // A power of two, from 32.
  u32 size;
  // SCRATCH_WARP_BYTES for each warp.
  u64* mail;

  DEVICE u32 rank() const { return threadIdx.x & size - 1; }
  DEVICE u32 warps() const { return size / 32; }

  DEVICE void sync() const {
    if (size == 32) {
      __syncwarp();
    } else if (NAMED) {
      ptx::named_barrier(1 + (threadIdx.x >> bit_width(size - 1)), size);
    } else {
      __syncthreads();
    }
  }

  // The least `low` and the greatest `high`. Like the other collectives, it is also a barrier.
  template <class Key>
  DEVICE Range<Key> enclose(Key low, Key high) const {
    Key ends[2] = {warp_min(low), warp_min(Key(~high))};
    if (size > 32) {
      share(ends, ~Key{0});
      ends[0] = warp_min(ends[0]);
      ends[1] = warp_min(ends[1]);
    }
    sync();
    return {ends[0], ~ends[1]};
  }

  template <class Key>
  DEVICE Key least(Key x) const {
    return enclose(x, Key{0}).low;
  }

  template <class T>
  DEVICE T sum(T x) const {
    T total[1] = {warp_sum(x)};
    if (size > 32) {
      share(total, T{0});
      total[0] = warp_sum(total[0]);
    }
    sync();
    return total[0];
  }

  // The sum over the threads before this one. A barrier must come before the next collective.
  template <class T>
  DEVICE T sum_before(T x, T* total = nullptr) const {
    T before = warp_sum_before(x), of_warp[1] = {__shfl_sync(ALL_LANES, before + x, 31)};
    if (size > 32) {
      share(of_warp, T{0});
      before += warp_sum(lane_id() < rank() / 32 ? of_warp[0] : 0);
      if (total) of_warp[0] = warp_sum(of_warp[0]);
    }
    if (total) *total = of_warp[0];
    return before;
  }

 private:
  // Lane i gets warp i's values, or `absent`.
  template <class T, int N>
  DEVICE void share(T (&values)[N], T absent) const {
    T* boxes = reinterpret_cast<T*>(mail);
#pragma unroll
    for (int i = 0; i < N; i++) {
      if (lane_id() == 0) boxes[rank() / 32 * N + i] = values[i];
    }
    sync();
#pragma unroll
    for (int i = 0; i < N; i++) values[i] = lane_id() < warps() ? boxes[lane_id() * N + i] : absent;
  }
};
