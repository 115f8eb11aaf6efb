// Small things that every kernel uses: integer helpers, the order of launches, and asynchronous copies.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "params/common.h"

#define DEVICE __device__ __forceinline__
#define PARAMS const __grid_constant__

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i64 = int64_t;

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

template <class T>
DEVICE T ceil_div(T a, u32 b) {
  return (a + b - 1) / b;
}

template <class To, class From>
DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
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

// A barrier for some blocks of a cooperative launch. Each adds one to a counter, and waits until it is `due`.
DEVICE void meet_blocks(u64 counter, u32 due) {
  __syncthreads();
  if (threadIdx.x == 0) {
    asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
    u32 arrivals;
    do {
      asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(arrivals) : "l"(counter) : "memory");
    } while (arrivals < due);
  }
  __syncthreads();
}

// Every kernel that may be launched early, or precede one that is, starts with this. It waits until the
// previous launch has finished, and lets the next one get ready.
DEVICE void follow_previous_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void prefetch_l1(u64 address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }
DEVICE void prefetch_l2(u64 address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// The same for the whole packets among some bytes, where one instruction can ask for them all.
DEVICE void prefetch_l2(u64 address, u32 bytes) {
#if __CUDA_ARCH__ >= 900
  const u32 lead = -address % 16;
  if (bytes >= lead + 16)
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address + lead), "r"(bytes - lead & ~15));
#endif
}

// What L2 should do with a line: drop it first if it will not be read again.
DEVICE u64 cache_policy(bool read_again) {
  u64 normal = 0, first = 0;
#if __CUDA_ARCH__ >= 800
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
#endif
  return read_again ? normal : first;
}

DEVICE uint4 load_packet(u64 address, u64 policy) {
#if __CUDA_ARCH__ >= 800
  uint4 r;
  asm volatile("ld.global.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
               : "l"(address), "l"(policy)
               : "memory");
  return r;
#else
  return __ldca(global<const uint4>(address));
#endif
}

// A predicate keeps a run of stores free of branches.
DEVICE void store_packet(u64 address, uint4 r, u64 policy, bool wanted) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %6, 0; @p st.global.L2::cache_hint.v4.b32 [%4], {%0, %1, %2, %3}, "
      "%5;}" ::"r"(r.x),
      "r"(r.y), "r"(r.z), "r"(r.w), "l"(address), "l"(policy), "r"(u32{wanted})
      : "memory");
#else
  if (wanted) __stwb(global<uint4>(address), r);
#endif
}

// Starts a copy of 16 bytes to shared memory. The same thread may read them after await_copies.
DEVICE void copy_async(uint4* to, u64 from, bool wanted = true) {
#if __CUDA_ARCH__ >= 800
  const u32 shared = __cvta_generic_to_shared(to);
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16;}" ::"r"(shared),
      "l"(from), "r"(u32{wanted})
      : "memory");
#else
  if (wanted) *to = __ldcg(global<const uint4>(from));
#endif
}

// The same with a policy, to `base + offset`, where the offset is a constant. Not for a cluster.
DEVICE void copy_async(uint4* base, int offset, u64 from, u64 policy, bool wanted = true) {
#if __CUDA_ARCH__ >= 800
  // ptxas 13.0 emits an illegal instruction if it can split this address into a thread's and a warp's part.
  // The mask prevents that, and changes nothing outside a cluster.
  const u32 shared = (u32(__cvta_generic_to_shared(base)) & 0xffffff) + offset * 16;
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %3, 0; @p cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, "
      "%2;}" ::"r"(shared),
      "l"(from), "l"(policy), "r"(u32{wanted})
      : "memory");
#else
  copy_async(base + offset, from, wanted);
#endif
}

// Closes a batch of copies.
DEVICE void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all batches but the newest PENDING.
template <int PENDING>
DEVICE void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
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
