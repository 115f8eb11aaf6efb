// A k too large for shared memory. Given each row's k-th key, one pass counts what each segment of the row
// contributes, and a second writes it out in the row's order, so that ties go to the lowest indices.

#include "common/group.cuh"
#include "topk/results.cuh"

template <class Bits>
struct Segment {
  using K = Keys<Bits>;
  using Key = typename K::Key;
  // A step's keys and their positions must fit in shared memory.
  static constexpr u32 PACKETS = sizeof(Bits) == 1 ? FILTER_PACKETS / 2 : FILTER_PACKETS,
                       STEP = STREAM_THREADS * PACKETS;

  const FilterParams& p;
  u64 number, part;
  Row<Bits> row;
  Key threshold;

  template <class Body>
  static DEVICE void for_each(const FilterParams& p, Body body) {
    __shared__ u64 mail[STREAM_THREADS / 32 * SCRATCH_WARP_BYTES / 8];
    for (u64 work = blockIdx.x; work < p.input.rows * p.segments.value; work += gridDim.x) {
      // Rows with gaps may share their sectors, so neighbouring blocks then take the same part of each.
      const auto [number, part] =
          p.input.contiguous ? divide(work, p.segments) : Division{work % p.input.rows, work / p.input.rows};
      const auto row = Row<Bits>::of(p.input, number);
      const Key threshold = row.n ? Bits(global<const Bits>(p.thresholds)[number] ^ p.invert) : 0;
      body(Group<>{STREAM_THREADS, mail}, Segment{p, number, part, row, threshold});
    }
  }

  DEVICE u64 start() const { return part * p.segment_length; }
  DEVICE u64 end() const { return lesser(start() + p.segment_length, row.packets()); }
  DEVICE u64* counts(u64 segment) const {
    return global<u64>(p.counts) + 2 * (number * p.segments.value + segment);
  }

  // As Row::load_keys, but with all single values of a row with gaps in flight at once.
  template <class Number>
  DEVICE void load_keys(Number packet, uint4 (&keys)[PACKETS]) const {
    if (!row.layout || packet(PACKETS - 1) >= row.n / K::LANES)
      return row.load_keys(p.input.order, packet, keys);
    const i64 stride = p.input.reduced.strides[0];
#pragma unroll
    for (int i = 0; i < PACKETS; i++) {
      u64 address = row.address + packet(i) * K::LANES * stride;
      keys[i] = uint4{};
#pragma unroll
      for (int lane = 0; lane < K::LANES; lane++, address += stride)
        K::set_lane(keys[i], lane, *global<const Bits>(address));
    }
    K::convert(p.input.order, keys);
  }

  // Marks the keys of some packets that beat the threshold, and those that equal it. Padding may equal it,
  // but comes last, and so is never needed.
  DEVICE void mark(const uint4 (&keys)[PACKETS], u32& better, u32& equal) const {
    better = equal = 0;
#pragma unroll
    for (int i = 0; i < PACKETS; i++) {
      better |= K::within(keys[i], 0, threshold) << i * K::LANES;
      equal |= K::within(keys[i], threshold, 0) << i * K::LANES;
    }
    better ^= equal;
  }
};

template <class Bits>
DEVICE void count_segments(const FilterParams& p) {
  using S = Segment<Bits>;
  S::for_each(p, [&](const Group<>& block, const S& segment) {
    u64 betters = 0, equals = 0;
    for (u64 first = segment.start(); first < segment.end(); first += S::STEP) {
      uint4 keys[S::PACKETS];
      u32 better, equal;
      segment.load_keys([&](u32 i) { return first + threadIdx.x + i * STREAM_THREADS; }, keys);
      segment.mark(keys, better, equal);
      betters += count_bits(better);
      equals += count_bits(equal);
    }
    betters = block.sum(betters);
    equals = block.sum(equals);
    if (threadIdx.x < 2) segment.counts(segment.part)[threadIdx.x] = threadIdx.x ? equals : betters;
  });
}

template <class Bits>
DEVICE void write_segments(const FilterParams& p) {
  using S = Segment<Bits>;
  constexpr u32 LANES = Keys<Bits>::LANES;
  __shared__ uint4 staged[S::STEP];
  __shared__ u16 chosen[S::STEP * LANES];
  S::for_each(p, [&](const Group<>& block, const S& segment) {
    const RowResults<Bits> results(p.results, p.input.order, segment.row, segment.number);
    results.pad(segment.part * STREAM_THREADS + threadIdx.x, p.segments.value * STREAM_THREADS);
    u64 betters = 0, equals = 0, all_betters = 0;
    for (u64 other = threadIdx.x; other < p.segments.value; other += STREAM_THREADS) {
      const u64* counts = segment.counts(other);
      all_betters += counts[0];
      if (other >= segment.part) continue;
      betters += counts[0];
      equals += counts[1];
    }
    const u64 ties_wanted = lesser(p.results.k, segment.row.n) - block.sum(all_betters);
    const u64 ties_before = lesser(block.sum(equals), ties_wanted);
    u64 place = block.sum(betters) + ties_before, ties_left = ties_wanted - ties_before;
    for (u64 first = segment.start(); first < segment.end(); first += S::STEP) {
      uint4 keys[S::PACKETS];
      u32 taken, equal;
      segment.load_keys([&](u32 i) { return first + threadIdx.x * S::PACKETS + i; }, keys);
      segment.mark(keys, taken, equal);
      // One scan counts both, 16 bits each.
      u32 total;
      const u32 before = block.sum_before(count_bits(taken) | count_bits(equal) << 16, &total);
      const u32 room = lesser<u64>(ties_left, total >> 16), count = (total & 0xffff) + room;
      for (u32 ties = before >> 16; equal && ties < room; ties++) taken |= 1u << pop_bit(equal);
      if (taken) {
#pragma unroll
        for (int i = 0; i < S::PACKETS; i++) staged[threadIdx.x * S::PACKETS + i] = keys[i];
      }
      for (u32 slot = (before & 0xffff) + lesser(before >> 16, room); taken; slot++) {
        chosen[slot] = threadIdx.x * S::PACKETS * LANES + pop_bit(taken);
      }
      __syncthreads();
      for (u32 i = threadIdx.x; i < count; i += STREAM_THREADS) {
        const Bits key = reinterpret_cast<const Bits*>(staged)[chosen[i]];
        const u64 index = first * LANES + chosen[i];
        if (p.entries.keys) {
          results.keep(p.entries, place + i, key, index);
        } else {
          results.write(place + i, key, index);
        }
      }
      place += count;
      ties_left -= room;
    }
  });
}

KERNEL_FOR_EACH_WIDTH(topk_filter_count, FilterParams, count_segments, STREAM_THREADS, 4)
KERNEL_FOR_EACH_WIDTH(topk_filter_write, FilterParams, write_segments, STREAM_THREADS, 4)
