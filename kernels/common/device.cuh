// Small things that every kernel uses: integer helpers, the order of launches, and asynchronous copies.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cuda/cmath>
#include <cuda/std/bit>
#include <type_traits>

#include "common/ptx.cuh"
#include "params/common.h"

#define PARAMS const __grid_constant__

using cuda::ceil_div;
using cuda::std::bit_cast;

constexpr u32 ALL_LANES = 0xffffffffu;

// Asynchronous copies run at full speed only into whole lines.
extern __shared__ __align__(128) uint4 dynamic_shared[];

DEVICE u32 lane_id() { return threadIdx.x % 32; }
DEVICE u32 warp_id() { return threadIdx.x / 32; }

template <class T>
DEVICE T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
DEVICE T greater(T a, T b) {
  return a < b ? b : a;
}

// bit_cast refuses __half2 and __nv_bfloat162, since they have copy constructors.
template <class Pair>
DEVICE Pair pair_of(u32 word) {
  Pair pair;
  memcpy(&pair, &word, sizeof word);
  return pair;
}

template <class Pair>
DEVICE u32 word_of(Pair pair) {
  u32 word;
  memcpy(&word, &pair, sizeof word);
  return word;
}

// A pointer from an address in the parameters, known to the compiler as global memory.
template <class T>
DEVICE T* global(u64 address) {
  // __cvta_global_to_generic would do, but can send nvcc 13.0's optimiser into an endless loop.
  T* pointer = reinterpret_cast<T*>(address);
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

struct Division {
  u64 quotient, remainder;
};

// The product's estimate of the quotient is at most one too low.
DEVICE Division divide(u64 x, const Divisor& by) {
  if (x < by.value) return {0, x};
  const u64 quotient = __umul64hi(x, by.inverse), remainder = x - quotient * by.value;
  return remainder >= by.value ? Division{quotient + 1, remainder - by.value} : Division{quotient, remainder};
}

DEVICE u32 operator/(u32 x, const SmallDivisor& by) { return __umulhi(2 * x, by.multiplier) >> by.shift; }
DEVICE u32 operator%(u32 x, const SmallDivisor& by) { return x - x / by * by.value; }

// Bits needed to write x.
DEVICE u32 bit_width(u32 x) { return 32 - __clz(x); }
DEVICE u32 bit_width(u64 x) { return 64 - __clzll(x); }

// Removes the lowest set bit, and returns its place.
DEVICE u32 pop_bit(u32& mask) {
  const u32 place = __ffs(mask) - 1;
  mask &= mask - 1;
  return place;
}

DEVICE u32 pop_bit(u64& mask) {
  const u32 place = __ffsll(mask) - 1;
  mask &= mask - 1;
  return place;
}

// Quicker than pop_bit, where the order does not matter.
template <class Mask>
DEVICE u32 pop_top_bit(Mask& mask) {
  const u32 place = bit_width(mask) - 1;
  mask ^= Mask{1} << place;
  return place;
}

DEVICE u32 count_bits(u32 mask) { return __popc(mask); }
DEVICE u32 count_bits(u64 mask) { return __popcll(mask); }

DEVICE u32 atomic_add(u32* to, u32 x) { return atomicAdd(to, x); }
DEVICE u64 atomic_add(u64* to, u64 x) { return atomicAdd(reinterpret_cast<unsigned long long*>(to), x); }
DEVICE u32 atomic_max(u32* to, u32 x) { return atomicMax(to, x); }
DEVICE u64 atomic_max(u64* to, u64 x) { return atomicMax(reinterpret_cast<unsigned long long*>(to), x); }

// Reads what other threads may be changing, or have changed behind this SM's cache.
template <class T>
DEVICE T peek(const T& word) {
  return *static_cast<const volatile T*>(&word);
}

// A barrier for blocks that are known to be running. Each adds one to a counter, and waits until it is `due`.
DEVICE void meet_blocks(u64 counter, u32 due) {
  __syncthreads();
  if (threadIdx.x == 0) {
    ptx::increment_release(counter);
    while (ptx::load_acquire(counter) < due) continue;
  }
  __syncthreads();
}

// Every kernel that may be launched early, or precede one that is, calls this before it writes. It waits
// until the previous launch has finished, and lets the next one get ready.
DEVICE void follow_previous_launch() {
  if (!built_for(90)) return;
  ptx::await_previous_launch();
  ptx::allow_next_launch();
}

using ptx::prefetch_l1;
DEVICE void prefetch_l2(u64 address) { ptx::prefetch_l2(address); }

// The same for the whole packets among some bytes, where one instruction can ask for them all.
DEVICE void prefetch_l2(u64 address, u32 bytes) {
  const u32 lead = -address % 16;
  if (built_for(90) && bytes >= lead + 16) ptx::prefetch_l2(address + lead, bytes - lead & ~15);
}

// What L2 should do with a line: drop it first if it will not be read again.
DEVICE u64 cache_policy(bool read_again) {
  if (!built_for(80)) return 0;
  const u64 normal = ptx::evict_normal(), first = ptx::evict_first();
  return read_again ? normal : first;
}

DEVICE uint4 load_packet(u64 address, u64 policy) {
  if (built_for(80)) return ptx::load_packet(address, policy);
  return __ldca(global<const uint4>(address));
}

DEVICE void store_packet(u64 address, uint4 r, u64 policy, bool wanted) {
  if (built_for(80)) return ptx::store_packet(address, r, policy, wanted);
  if (wanted) __stwb(global<uint4>(address), r);
}

// Starts a copy of 16 bytes to shared memory. The same thread may read them after await_copies.
DEVICE void copy_async(uint4* to, u64 from, bool wanted = true) {
  if (built_for(80)) return ptx::copy_async(to, from, wanted);
  if (wanted) *to = __ldcg(global<const uint4>(from));
}

// The same with a policy, to `base + offset`, where the offset is a constant. Not for a cluster.
DEVICE void copy_async(uint4* base, int offset, u64 from, u64 policy, bool wanted = true) {
  if (built_for(80)) return ptx::copy_async(base, offset, from, policy, wanted);
  copy_async(base + offset, from, wanted);
}

// Closes a batch of copies.
DEVICE void commit_copies() {
  if (built_for(80)) ptx::commit_copies();
}

// Waits for all batches but the newest PENDING.
template <int PENDING>
DEVICE void await_copies() {
  if (built_for(80)) ptx::await_copies<PENDING>();
}

// The instruction takes only a constant, so this may wait for more than it was asked to.
DEVICE void await_copies(u32 pending) {
  if (pending >= 5) {
    await_copies<5>();
  } else if (pending >= 2) {
    await_copies<2>();
  } else if (pending == 1) {
    await_copies<1>();
  } else {
    await_copies<0>();
  }
}
