// The host's form of kernels/common/ptx.cuh, which says what each function is for.
#pragma once

#define DEVICE inline

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i64 = int64_t;

inline bool built_for(int architecture) { return emulation::architecture() >= architecture; }

namespace ptx {

inline void needs(int architecture) {
  if (!built_for(architecture)) emulation::refuse("an instruction that this card lacks");
}

template <class T>
T& at(u64 address) {
  return *reinterpret_cast<T*>(address);
}

// So that a deadlock's report names the kernel's own line.
#define POLLS [[gnu::always_inline]] inline

template <class T>
POLLS T polled(u64 address) {
  const T value = at<T>(address);
  emulation::poll();
  return value;
}

// clang-format off
inline void or_if_at_most(u32& mask, u32 bits, u32 x, u32 limit) { mask |= x <= limit ? bits : 0; }
inline void add_if_less(u32& sum, u32 x, double a, double b) { sum += a < b ? x : 0; }
inline void invert_if_less(u32& x, float a, float b) { x = a < b ? ~x : x; }
inline void replace_if_nan(u32& x, float a, u32 other) { x = a != a ? other : x; }
inline void or_if_alike(u32& mask, u32 bits, u32 a, u32 b, u32 which) { mask |= (a ^ b) & which ? 0 : bits; }
inline void order_pair(u64& least, u64& greatest, u64 a, u64 b) { least = min(a, b); greatest = max(a, b); }
inline u32 add_product(u32 sum, u32 x, u32 y) { return sum + x * y; }

inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }
inline float quick_exp2(float x) { return flushed(exp2f(x)); }
inline float quick_reciprocal(float x) { return flushed(1 / flushed(x)); }

template <int WIDTH>
u32 spread_signs(u32 word) { return (word >> WIDTH - 1 & ~0u / ((1 << WIDTH) - 1)) * ((1 << WIDTH) - 1); }

inline void add_from_lane_before(u32& sum, u32 distance) {
  const u32 other = __shfl_up_sync(~0u, sum, distance);
  if (threadIdx.x % 32 >= distance) sum += other;
}

inline u32 warp_min(u32 x) { needs(80); return emulation::meet_warp(emulation::LEAST, ~0u, x); }
inline u32 warp_sum(u32 x) { needs(80); return emulation::meet_warp(emulation::SUM, ~0u, x); }
inline void named_barrier(u32 name, u32 threads) { emulation::meet_block(name, threads); }
inline void compiler_barrier() {}

inline void increment_in_line(u32* word, u32 line) { word[32 * line]++; }
inline void load_shared_if_equal(uint4& r, const uint4* from, u32 a, u32 b) { if (a == b) r = *from; }
inline void store_shared_if_equal(uint4* to, const uint4& r, u32 a, u32 b) { if (a == b) *to = r; }

inline void load_sized(u32& half, u32& low, u32& high, u64 address, u32 size) {
  if (size == 2) half = at<u16>(address);
  if (size > 2) low = at<u32>(address);
  if (size == 8) high = at<u32>(address + 4);
}

inline u64 add_in_global(u64* word, u64 x) { return std::exchange(*word, *word + x); }
inline void increment_release(u64 address) { at<u32>(address)++; }
POLLS u32 load_acquire(u64 address) { return polled<u32>(address); }
POLLS u64 load_relaxed(u64 address) { return polled<u64>(address); }
POLLS uint4 load_relaxed_packet(u64 address) { return polled<uint4>(address); }
inline void store_relaxed(u64 address, u64 word) { at<u64>(address) = word; }
inline void store_relaxed(u64 address, u64 a, u64 b) { at<ulonglong2>(address) = {a, b}; }

POLLS void load_relaxed(u64 address, u64& a, u64& b) {
  const auto pair = polled<ulonglong2>(address);
  a = pair.x;
  b = pair.y;
}

inline void prefetch_l1(u64) {}
inline void prefetch_l2(u64) {}

inline u64 evict_normal() { needs(80); return 0; }
inline u64 evict_first() { needs(80); return 0; }
inline uint4 load_packet(u64 address, u64) { needs(80); return at<uint4>(address); }
inline void store_packet(u64 address, uint4 r, u64, bool wanted) { needs(80); if (wanted) at<uint4>(address) = r; }
inline void copy_async(uint4* to, u64 from, bool wanted) { needs(80); if (wanted) emulation::start_copy(to, from); }
inline void copy_async(uint4* base, int offset, u64 from, u64, bool wanted) { copy_async(base + offset, from, wanted); }
inline void commit_copies() { needs(80); emulation::commit_copies(); }

template <int PENDING>
void await_copies() { needs(80); emulation::await_copies(PENDING); }

inline void await_previous_launch() { needs(90); emulation::await_previous_launch(); }
inline void allow_next_launch() { needs(90); }

inline void prefetch_l2(u64 address, u32 bytes) {
  needs(90);
  if ((address | bytes) % 16) emulation::refuse("a misaligned bulk prefetch");
}

inline void cluster_arrive() { needs(90); emulation::arrive_in_cluster(); }
inline void cluster_arrive_with_own_memory() { cluster_arrive(); }
inline void cluster_arrive_unordered() { cluster_arrive(); }
inline void cluster_wait() { needs(90); emulation::await_cluster(); }

template <class T>
T* in_block(T* own, u32 block) {
  return static_cast<T*>(emulation::memory_of_block(own, block));
}
// clang-format on

}  // namespace ptx
