// What nvcc gives every kernel, for the host's compiler. The 16-bit floats are NVIDIA's own host code.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <math.h>
#include <string.h>

#include <type_traits>

#include "emulation.h"

// adapt.py looks for the first three.
#undef __global__
#undef __shared__
#undef __launch_bounds__
#undef __forceinline__
#undef __grid_constant__
#define __forceinline__ inline
#define __grid_constant__
#define __noinline__
#define __builtin_assume(condition)

#define dynamic_shared (emulation::dynamic_memory())

namespace emulation {

template <class To, class From>
To cast(From from) {
  To to{};
  memcpy(&to, &from, sizeof to < sizeof from ? sizeof to : sizeof from);
  return to;
}

template <class T>
using Same = std::common_type_t<T>;

template <int WIDTH, class Operation>
unsigned in_lanes(unsigned a, unsigned b, Operation operation) {
  constexpr unsigned LANE = (1 << WIDTH) - 1;
  unsigned result = 0;
#pragma GCC unroll 4
  for (int i = 0; i < 32; i += WIDTH) result |= operation(a & LANE << i, b & LANE << i);
  return result;
}

// PTX leaves open which NaN an operation gives. Today's cards give the greatest positive one, so this does
// not.
inline float with_any_nan(float x) { return x == x ? x : cast<float>(0xffc00001); }

template <class Pair>
Pair with_any_nan(Pair pair) {
  const auto nan = cast<decltype(pair.x)>(0xffc1);
  return {__hisnan(pair.x) ? nan : pair.x, __hisnan(pair.y) ? nan : pair.y};
}

}  // namespace emulation

// Barriers and warps.

inline void __syncthreads() { emulation::meet_block(); }
inline void __barrier_sync(unsigned name) { emulation::meet_block(name); }
inline int __syncthreads_or(int vote) { return emulation::meet_block(0, 0, vote); }
inline void __syncwarp(unsigned mask = ~0u) { emulation::meet_warp(emulation::SYNC, mask); }
inline void __threadfence() {}

inline unsigned __ballot_sync(unsigned mask, int vote) {
  return emulation::meet_warp(emulation::BALLOT, mask, vote != 0);
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return !__any_sync(mask, !vote); }
inline unsigned __match_any_sync(unsigned mask, uint64_t x) {
  return emulation::meet_warp(emulation::MATCH, mask, x);
}

// Narrow integers become `int`, as with CUDA's overloads.
template <class T>
auto __shfl_sync(unsigned mask, T x, unsigned lane, unsigned width = 32) {
  using namespace emulation;
  lane = (thread_index() % 32 & -width) | lane % width;
  return cast<decltype(+x)>(meet_warp(SHUFFLE, mask, cast<uint64_t>(+x), lane));
}

template <class T>
auto __shfl_xor_sync(unsigned mask, T x, unsigned bits) {
  return __shfl_sync(mask, x, threadIdx.x ^ bits);
}

template <class T>
auto __shfl_up_sync(unsigned mask, T x, unsigned by, unsigned width = 32) {
  return __shfl_sync(mask, x, threadIdx.x - (threadIdx.x % width < by ? 0 : by), width);
}

template <class T>
auto __shfl_down_sync(unsigned mask, T x, unsigned by, unsigned width = 32) {
  return __shfl_sync(mask, x, threadIdx.x + (threadIdx.x % width + by < width ? by : 0), width);
}

// Integers.

template <class A, class B>
auto min(A a, B b) {
  using T = decltype(a + b);
  return T(b) < T(a) || a != a ? T(b) : T(a);
}

template <class A, class B>
auto max(A a, B b) {
  using T = decltype(a + b);
  return T(a) < T(b) || a != a ? T(b) : T(a);
}

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(uint64_t x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(int64_t x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(int64_t x) { return __builtin_ffsll(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t{a} * b >> 32; }
inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return __uint128_t{a} * b >> 64; }
inline unsigned __vminu2(unsigned a, unsigned b) {
  return emulation::in_lanes<16>(a, b, min<unsigned, unsigned>);
}
inline unsigned __vmaxu2(unsigned a, unsigned b) {
  return emulation::in_lanes<16>(a, b, max<unsigned, unsigned>);
}
inline unsigned __vminu4(unsigned a, unsigned b) {
  return emulation::in_lanes<8>(a, b, min<unsigned, unsigned>);
}

inline unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned by) {
  return (uint64_t{high} << 32 | low) << min(by, 32u) >> 32;
}
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned by) {
  return __funnelshift_lc(low, high, by % 32);
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) {
  return (uint64_t{high} << 32 | low) >> by % 32;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned result = 0;
  for (int i = 0; i < 4; i++)
    result |= uint8_t((uint64_t{high} << 32 | low) >> (selector >> 4 * i & 7) * 8) << 8 * i;
  return result;
}

// Floats. The approximate ones are exact here.

inline unsigned __float_as_uint(float x) { return emulation::cast<unsigned>(x); }
inline float __uint_as_float(unsigned x) { return emulation::cast<float>(x); }
inline int __float_as_int(float x) { return emulation::cast<int>(x); }
inline float __int_as_float(int x) { return emulation::cast<float>(x); }
inline int __double2hiint(double x) { return emulation::cast<uint64_t>(x) >> 32; }
inline double __hiloint2double(unsigned high, unsigned low) {
  return emulation::cast<double>(uint64_t{high} << 32 | low);
}
inline float __fadd_rn(float a, float b) { return emulation::with_any_nan(a + b); }
inline float __fsub_rn(float a, float b) { return emulation::with_any_nan(a - b); }
inline float __fmul_rn(float a, float b) { return emulation::with_any_nan(a * b); }
inline float __fmaf_rn(float a, float b, float c) { return emulation::with_any_nan(fmaf(a, b, c)); }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __saturatef(float x) { return min(max(x, 0.0f), 1.0f); }
// Beyond 2^126 the reciprocal is flushed to zero.
inline float __fdividef(float a, float b) { return fabsf(b) > 0x1p126f ? a * copysignf(0, b) : a / b; }
inline double __dadd_rn(double a, double b) { return a + b; }
inline double __dsub_rn(double a, double b) { return a - b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline double __drcp_rn(double x) { return 1 / x; }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
#define __expf expf
#define __hadd2(a, b) emulation::with_any_nan(__hadd2(a, b))
#define __hsub2(a, b) emulation::with_any_nan(__hsub2(a, b))

// Memory. Only one thread runs at a time, so every change is atomic.

template <class T>
T __ldca(const T* from) {
  return *from;
}

template <class T>
T __ldcg(const T* from) {
  return *from;
}

template <class T>
T __ldcs(const T* from) {
  return *from;
}

template <class T>
T __ldg(const T* from) {
  emulation::check_read_only(from, sizeof(T));
  return *from;
}

template <class T>
void __stwb(T* to, emulation::Same<T> value) {
  *to = value;
}

#define ATOMIC(name, result)                \
  template <class T>                        \
  T name(T* to, emulation::Same<T> value) { \
    const T old = *to;                      \
    *to = result;                           \
    return old;                             \
  }
ATOMIC(atomicAdd, old + value)
ATOMIC(atomicMax, max(old, value))
ATOMIC(atomicOr, old | value)
ATOMIC(atomicExch, value)
#undef ATOMIC

template <class T>
T atomicCAS(T* to, emulation::Same<T> expected, emulation::Same<T> value) {
  const T old = *to;
  if (old == expected) *to = value;
  return old;
}

// So fast that no thread waits long for it.
#define clock64() (static_cast<long long>(clock()) << 20)
