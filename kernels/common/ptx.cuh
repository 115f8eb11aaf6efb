// Every instruction that the kernels spell out, and the only use of __CUDA_ARCH__. The emulation replaces
// this header with tests/kernels/include/common/ptx.cuh, so a new function needs a form there too.
#pragma once

#include <stdint.h>

#include <cuda/atomic>

#define DEVICE __device__ __forceinline__

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i64 = int64_t;

// Whether this code is for sm_<architecture> or later. Use it in a plain `if`: the emulation, which is
// compiled once for all cards, answers at run time.
DEVICE constexpr bool built_for(int architecture) {
#ifdef __CUDA_ARCH__
  return __CUDA_ARCH__ >= 10 * architecture;
#else
  return false;
#endif
}

namespace ptx {

// Arithmetic that the compiler would do in more instructions.

DEVICE void or_if_at_most(u32& mask, u32 bits, u32 x, u32 limit) {
  asm("{.reg .pred p; setp.le.u32 p, %1, %2; @p or.b32 %0, %0, %3;}"
      : "+r"(mask)
      : "r"(x), "r"(limit), "r"(bits));
}

// Those for floats multiply by a 1 or a 0 that the compiler cannot see, blockDim.y or one less. That moves
// half of their work to the multipliers, which are idle otherwise.
DEVICE void add_if_less(u32& sum, u32 x, float a, float b) {
  asm("{.reg .pred p; setp.lt.f32 p, %1, %2; @p mad.lo.u32 %0, %3, %4, %0;}"
      : "+r"(sum)
      : "f"(a), "f"(b), "r"(blockDim.y), "r"(x));
}

DEVICE void add_if_less(u32& sum, u32 x, double a, double b) {
  asm("{.reg .pred p; setp.lt.f64 p, %1, %2; @p add.u32 %0, %0, %3;}" : "+r"(sum) : "d"(a), "d"(b), "r"(x));
}

DEVICE void invert_if_less(u32& x, float a, float b) {
  asm("{.reg .pred p; setp.lt.f32 p, %1, %2; @p mad.lo.u32 %0, %0, %3, 0xffffffff;}"
      : "+r"(x)
      : "f"(a), "f"(b), "r"(-blockDim.y));
}

DEVICE void replace_if_nan(u32& x, float a, u32 other) {
  asm("{.reg .pred p; setp.nan.f32 p, %1, %1; @p mad.lo.u32 %0, %0, %2, %3;}"
      : "+r"(x)
      : "f"(a), "r"(blockDim.y - 1), "r"(other));
}

// If (a ^ b) & which is 0.
DEVICE void or_if_alike(u32& mask, u32 bits, u32 a, u32 b, u32 which) {
  asm("{.reg .pred p; .reg .b32 d; lop3.b32 d, %1, %2, %3, 0x28; setp.eq.u32 p, d, 0; @p or.b32 %0, %0, %4;}"
      : "+r"(mask)
      : "r"(a), "r"(b), "r"(which), "r"(bits));
}

DEVICE void order_pair(u64& least, u64& greatest, u64 a, u64 b) {
  asm("{.reg .pred p; setp.lt.u64 p, %2, %3; selp.b64 %0, %2, %3, p; selp.b64 %1, %3, %2, p;}"
      : "=&l"(least), "=l"(greatest)
      : "l"(a), "l"(b));
}

DEVICE u32 add_product(u32 sum, u32 x, u32 y) {
  asm("mad.lo.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(x), "r"(y));
  return sum;
}

// One instruction each, within two units in the last place. They take a subnormal number for 0.
DEVICE float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float quick_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Fills each lane of 8 or 16 bits with its sign bit.
template <int WIDTH>
DEVICE u32 spread_signs(u32 word) {
  u32 filled;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(filled) : "r"(word), "n"(WIDTH == 16 ? 0xbb99 : 0xba98));
  return filled;
}

// Warps and blocks.

// Adds what the lane `distance` before this one has, if there is one.
DEVICE void add_from_lane_before(u32& sum, u32 distance) {
  asm volatile("{.reg .pred p; .reg .b32 t; shfl.sync.up.b32 t|p, %0, %1, 0, -1; @p add.u32 %0, %0, t;}"
               : "+r"(sum)
               : "r"(distance));
}

// Over all lanes, from sm_80 on.
DEVICE u32 warp_min(u32 x) {
#if __CUDA_ARCH__ >= 800
  x = __reduce_min_sync(~0u, x);
#endif
  return x;
}

DEVICE u32 warp_sum(u32 x) {
#if __CUDA_ARCH__ >= 800
  x = __reduce_add_sync(~0u, x);
#endif
  return x;
}

DEVICE void named_barrier(u32 name, u32 threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// The compiler moves no access to memory across this.
DEVICE void compiler_barrier() { asm volatile("" ::: "memory"); }

// Shared memory.

// Adds one to word[32 * line], atomically.
DEVICE void increment_in_line(u32* word, u32 line) {
  asm volatile("{.reg .b32 a; mad.lo.u32 a, %1, 128, %0; red.shared.add.u32 [a], 1;}" ::"r"(
                   u32(__cvta_generic_to_shared(word))),
               "r"(line)
               : "memory");
}

DEVICE void load_shared_if_equal(uint4& r, const uint4* from, u32 a, u32 b) {
  asm volatile("{.reg .pred p; setp.eq.u32 p, %5, %6; @p ld.volatile.shared.v4.b32 {%0, %1, %2, %3}, [%4];}"
               : "+r"(r.x), "+r"(r.y), "+r"(r.z), "+r"(r.w)
               : "r"(u32(__cvta_generic_to_shared(from))), "r"(a), "r"(b)
               : "memory");
}

DEVICE void store_shared_if_equal(uint4* to, const uint4& r, u32 a, u32 b) {
  asm volatile(
      "{.reg .pred p; setp.eq.u32 p, %5, %6; @p st.shared.v4.b32 [%4], {%0, %1, %2, %3};}" ::"r"(r.x),
      "r"(r.y), "r"(r.z), "r"(r.w), "r"(u32(__cvta_generic_to_shared(to))), "r"(a), "r"(b)
      : "memory");
}

// Global memory.

// Loads 2 bytes into `half`, 4 into `low`, 8 into `low` and `high`, or with size 0 nothing.
DEVICE void load_sized(u32& half, u32& low, u32& high, u64 address, u32 size) {
  asm volatile(
      "{.reg .pred p, q, r; setp.eq.u32 p, %4, 2; setp.gt.u32 q, %4, 2; setp.eq.u32 r, %4, 8;"
      "@p ld.global.u16 %0, [%3]; @q ld.global.u32 %1, [%3]; @r ld.global.u32 %2, [%3+4];}"
      : "+r"(half), "+r"(low), "+r"(high)
      : "l"(address), "r"(size));
}

// Words that other blocks poll, or change.

template <class T>
DEVICE cuda::atomic_ref<T, cuda::thread_scope_device> word_at(u64 address) {
  T* const word = reinterpret_cast<T*>(address);
  __builtin_assume(__isGlobal(word));
  return cuda::atomic_ref<T, cuda::thread_scope_device>(*word);
}

DEVICE void increment_release(u64 address) { word_at<u32>(address).fetch_add(1, cuda::memory_order_release); }
DEVICE u32 load_acquire(u64 address) { return word_at<u32>(address).load(cuda::memory_order_acquire); }
DEVICE u64 load_relaxed(u64 address) { return word_at<u64>(address).load(cuda::memory_order_relaxed); }

DEVICE void store_relaxed(u64 address, u64 word) {
  word_at<u64>(address).store(word, cuda::memory_order_relaxed);
}

// nvcc often forgets that a pointer is global. An atomic of 64 bits then waits for its answer, even if
// nothing needs that yet.
DEVICE u64 add_in_global(u64* word, u64 x) {
  asm volatile("atom.relaxed.gpu.global.add.u64 %0, [%1], %0;" : "+l"(x) : "l"(word) : "memory");
  return x;
}

// libcu++ has no form of these that every card takes.
DEVICE void load_relaxed(u64 address, u64& a, u64& b) {
  asm volatile("ld.relaxed.gpu.global.v2.b64 {%0, %1}, [%2];" : "=l"(a), "=l"(b) : "l"(address) : "memory");
}

DEVICE uint4 load_relaxed_packet(u64 address) {
  uint4 r;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
               : "l"(address)
               : "memory");
  return r;
}

DEVICE void store_relaxed(u64 address, u64 a, u64 b) {
  asm volatile("st.relaxed.gpu.global.v2.b64 [%0], {%1, %2};" ::"l"(address), "l"(a), "l"(b) : "memory");
}

DEVICE void prefetch_l1(u64 address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }
DEVICE void prefetch_l2(u64 address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// From sm_80 on: cache policies and asynchronous copies. A predicate keeps a run of them free of branches.

DEVICE u64 evict_normal() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

DEVICE u64 evict_first() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

DEVICE uint4 load_packet(u64 address, u64 policy) {
  uint4 r;
  asm volatile("ld.global.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
               : "l"(address), "l"(policy)
               : "memory");
  return r;
}

DEVICE void store_packet(u64 address, uint4 r, u64 policy, bool wanted) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %6, 0; @p st.global.L2::cache_hint.v4.b32 [%4], {%0, %1, %2, %3}, "
      "%5;}" ::"r"(r.x),
      "r"(r.y), "r"(r.z), "r"(r.w), "l"(address), "l"(policy), "r"(u32{wanted})
      : "memory");
}

DEVICE void copy_async(uint4* to, u64 from, bool wanted) {
  const u32 shared = __cvta_generic_to_shared(to);
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16;}" ::"r"(shared),
      "l"(from), "r"(u32{wanted})
      : "memory");
}

DEVICE void copy_async(uint4* base, int offset, u64 from, u64 policy, bool wanted) {
  // ptxas 13.0 emits an illegal instruction if it can split this address into a thread's and a warp's part.
  // The mask prevents that, and changes nothing outside a cluster.
  const u32 shared = (u32(__cvta_generic_to_shared(base)) & 0xffffff) + offset * 16;
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %3, 0; @p cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, "
      "%2;}" ::"r"(shared),
      "l"(from), "l"(policy), "r"(u32{wanted})
      : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING>
DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// From sm_90 on: dependent launches, bulk prefetches and clusters.

DEVICE void await_previous_launch() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void allow_next_launch() { asm volatile("griddepcontrol.launch_dependents;"); }

// Both numbers are multiples of 16.
DEVICE void prefetch_l2(u64 address, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}

DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.release;" ::: "memory"); }

DEVICE void cluster_arrive_with_own_memory() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed;" ::
                   : "memory");
}

DEVICE void cluster_arrive_unordered() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.acquire;" ::: "memory"); }

template <class T>
DEVICE T* in_block(T* own, u32 block) {
#if __CUDA_ARCH__ >= 900
  return static_cast<T*>(__cluster_map_shared_rank(own, block));
#else
  return own;
#endif
}

}  // namespace ptx
