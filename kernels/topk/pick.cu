// The filter for a k that is a small share of the row. The search for the k-th key has marked the packets
// that may hold a result, and only those are read. Each warp takes a stretch of the row by itself: one pass
// counts what it contributes, and a second writes that out.

#include "common/group.cuh"
#include "common/marks.cuh"
#include "topk/results.cuh"

constexpr u32 WARPS = STREAM_THREADS / 32;

// How many keys beat the threshold, and how many equal it.
struct alignas(16) Tally {
  u64 better, equal;

  DEVICE void operator+=(const Tally& other) { better += other.better, equal += other.equal; }
  DEVICE Tally of_warp() const { return {sum(better), sum(equal)}; }

 private:
  // A count has at most 48 bits, and sums of 32 bits are one instruction.
  static DEVICE u64 sum(u64 x) { return warp_sum(u32(x) & 0xffffff) + (u64{warp_sum(u32(x >> 24))} << 24); }
};

template <class Bits>
struct Stretch {
  using K = Keys<Bits>;

  const FilterParams& p;
  const u32 number = blockIdx.x / u32(p.segments.value), part = blockIdx.x % u32(p.segments.value);
  const Row<Bits> row = Row<Bits>::of(p.input, number);
  const u64 start = (part * WARPS + warp_id()) * (p.segment_packets / WARPS);
  const u64 end = lesser(start + p.segment_packets / WARPS, row.packets());

  // A segment's own, then each of its warps'.
  DEVICE Tally* tallies(u32 segment) const {
    return global<Tally>(p.counts) + (number * p.segments.value + segment) * (1 + WARPS);
  }

  // Calls visit(packet's number, its keys, the better lanes, the equal lanes) with a packet for each lane, in
  // the row's order. Padding may equal the threshold, but comes last, and so is never needed.
  template <class Visit>
  DEVICE void for_each_round(Visit visit) const {
    constexpr u32 WORDS = 4, ROOM = 32 * 32;
    __shared__ u16 lists[WARPS][ROOM];
    u16* const listed = lists[warp_id()];
    if (start >= end) return;
    const Marks marks(p.marks, number);
    const typename K::Key threshold = Bits(__ldcg(global<const Bits>(p.thresholds) + number) ^ p.invert);
    const u32 are_enough = __ldcg(&marks.are_enough());
    for (u64 first = start; first < end; first += WORDS * ROOM) {
      const u32 length = lesser<u64>(end - first, WORDS * ROOM);
      u32 words[WORDS];
#pragma unroll
      for (u32 i = 0; i < WORDS; i++) {
        const u32 mine = i * ROOM + 32 * lane_id();
        words[i] = mine < length ? marks.of_packets(row, first + mine) : 0;
      }
      // The marked packets are listed until the next words' would not fit.
      u32 count = 0;
#pragma unroll 1
      for (u32 done = 0; done < length || count;) {
        const u32 mine = done + 32 * lane_id();
        u32 marked = (are_enough ? words[0] : ~0u) & __funnelshift_lc(~0u, 0, length - lesser(mine, length));
        const u32 after = count + warp_sum_before(count_bits(marked)) + count_bits(marked);
        const u32 total = __shfl_sync(ALL_LANES, after, 31);
        if (done < length && total <= ROOM) {
          for (u16* to = listed + after; marked;) *--to = mine + pop_top_bit(marked);
#pragma unroll
          for (u32 i = 0; i + 1 < WORDS; i++) words[i] = words[i + 1];
          count = total, done += ROOM;
        } else {
          __syncwarp();
          visit_listed(first, listed, count, threshold, visit);
          __syncwarp();
          count = 0;
        }
      }
    }
  }

 private:
  template <class Visit>
  DEVICE void visit_listed(u64 first, const u16* listed, u32 count, typename K::Key threshold,
                           Visit visit) const {
    constexpr u32 IN_FLIGHT = 6;
    for (u32 done = 0; done < count; done += 32 * IN_FLIGHT) {
      u32 places[IN_FLIGHT];
#pragma unroll
      for (u32 i = 0; i < IN_FLIGHT; i++) places[i] = listed[lesser(done + 32 * i + lane_id(), count - 1)];
      uint4 keys[IN_FLIGHT];
      row.load_keys(p.input.order, [&](u32 i) { return first + places[i]; }, keys);
#pragma unroll 1
      for (u32 at = done; at < lesser(count, done + 32 * IN_FLIGHT); at += 32) {
        const u32 lanes = at + lane_id() < count ? ~0u : 0, equal = K::within(keys[0], threshold, 0) & lanes;
        visit(first + places[0], keys[0], K::within(keys[0], 0, threshold) & lanes ^ equal, equal);
#pragma unroll
        for (u32 i = 0; i + 1 < IN_FLIGHT; i++) keys[i] = keys[i + 1], places[i] = places[i + 1];
      }
    }
  }
};

template <class Bits>
DEVICE void count_stretches(const FilterParams& p) {
  __shared__ Tally of_warps[WARPS];
  const Stretch<Bits> stretch{p};
  Tally mine{};
  stretch.for_each_round(
      [&](u64, const uint4&, u32 better, u32 equal) { mine += {count_bits(better), count_bits(equal)}; });
  mine = mine.of_warp();
  if (lane_id() == 0) stretch.tallies(stretch.part)[1 + warp_id()] = of_warps[warp_id()] = mine;
  __syncthreads();
  if (warp_id() > 0) return;
  const Tally all = (lane_id() < WARPS ? of_warps[lane_id()] : Tally{}).of_warp();
  if (lane_id() == 0) *stretch.tallies(stretch.part) = all;
}

template <class Bits>
DEVICE void write_stretches(const FilterParams& p) {
  using K = Keys<Bits>;
  __shared__ Tally of_warps[2][WARPS];
  const Stretch<Bits> stretch{p};
  const Tally* const siblings = stretch.tallies(stretch.part) + 1;
  const Tally own = siblings[warp_id()], sibling = siblings[lane_id() % WARPS];
  Tally all{}, before{};
#pragma unroll 4
  for (u32 other = threadIdx.x; other < u32(p.segments.value); other += STREAM_THREADS) {
    const Tally tally = *stretch.tallies(other);
    all += tally;
    if (other < stretch.part) before += tally;
  }
  all = all.of_warp(), before = before.of_warp();
  if (lane_id() == 0) of_warps[0][warp_id()] = all, of_warps[1][warp_id()] = before;
  __syncthreads();
  all = before = {};
  if (lane_id() < WARPS) all = of_warps[0][lane_id()], before = of_warps[1][lane_id()];
  if (lane_id() < warp_id()) before += sibling;
  all = all.of_warp(), before = before.of_warp();

  const RowResults<Bits> results(p.results, p.input.order, stretch.row, stretch.number);
  results.pad(stretch.part * STREAM_THREADS + threadIdx.x, p.segments.value * STREAM_THREADS);
  const u64 ties_wanted = lesser(p.results.k, stretch.row.n) - all.better;
  u64 ties_left = ties_wanted - lesser(before.equal, ties_wanted),
      place = before.better + ties_wanted - ties_left;
  if (own.better == 0 && (own.equal == 0 || ties_left == 0)) return;
  stretch.for_each_round([&](u64 packet, const uint4& keys, u32 taken, u32 equal) {
    // One scan counts both, 16 bits each.
    const u32 counts = count_bits(taken) | count_bits(equal) << 16, earlier = warp_sum_before(counts);
    const u32 total = __shfl_sync(ALL_LANES, earlier + counts, 31),
              room = lesser<u64>(ties_left, total >> 16);
    for (u32 ties = earlier >> 16; equal && ties < room; ties++) taken |= 1u << pop_bit(equal);
    for (u64 slot = place + (earlier & 0xffff) + lesser(earlier >> 16, room); taken; slot++) {
      const u32 lane = pop_bit(taken);
      results.write_or_keep(p.entries, slot, K::any_lane(keys, lane), packet * K::LANES + lane);
    }
    place += (total & 0xffff) + room, ties_left -= room;
  });
}

KERNEL_FOR_EACH_WIDTH(topk_pick_count, FilterParams, count_stretches, STREAM_THREADS, 3)
KERNEL_FOR_EACH_WIDTH(topk_pick_write, FilterParams, write_stretches, STREAM_THREADS, 3)
