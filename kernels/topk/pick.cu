// The filter for a k that is a small share of the row. The search for the k-th key has kept each tile's
// survivors, so a tile is read again only if they did not fit. One pass counts what each tile contributes,
// and a second writes that out.

#include "select/survivors.cuh"
#include "topk/results.cuh"

// A subgroup of so many lanes takes a tile's survivors. A tile of the row takes the whole warp.
constexpr u32 SUBGROUP = 4, SUBGROUPS = STREAM_THREADS / SUBGROUP;

// How many keys beat the threshold, and how many equal it.
template <class T>
struct alignas(2 * sizeof(T)) Counts {
  T better, equal;

  DEVICE Counts operator+(const Counts& other) const { return {better + other.better, equal + other.equal}; }
  DEVICE Counts of_earlier_lanes() const { return {warp_sum_before(better), warp_sum_before(equal)}; }
};

struct alignas(16) TileCounts {
  // Of the segment's earlier tiles, and its own.
  Counts<u32> earlier, own;
};
static_assert(sizeof(TileCounts) == TILE_COUNT_BYTES && sizeof(Counts<u64>) == TILE_COUNT_BYTES);

template <class Bits>
struct Picker {
  using K = Keys<Bits>;
  using Key = typename K::Key;
  static constexpr u32 TILE = Tile<Bits>::WARP_VALUES, IN_ROW = ~0u;

  const FilterParams& p;
  const u32 segments = p.segments.value, number = blockIdx.x / segments, part = blockIdx.x % segments;
  const Course<Bits> course{Row<Bits>::of(p.input, number)};
  const Survivors<Bits> survivors{p.survivors, number};
  const u32 tiles = course.row.n ? ceil_div(course.end(), TILE) : 0;
  const Key threshold = tiles ? Bits(__ldca(global<const Bits>(p.thresholds) + number) ^ p.invert) : 0;
  const bool are_enough = tiles && __ldca(&survivors.are_enough());

  // A row has its segments' counts, and then its tiles'.
  DEVICE Counts<u64>* segment_counts() const {
    return global<Counts<u64>>(p.counts) + number * (segments + p.survivors.tiles);
  }
  DEVICE TileCounts* tile_counts() const {
    return reinterpret_cast<TileCounts*>(segment_counts() + segments);
  }

  // The number of a tile's survivors, or IN_ROW.
  DEVICE u32 count_of(u32 tile) const {
    const u32 count = __ldca(&survivors.count(tile));
    return are_enough && count <= u32(p.survivors.room) ? count : IN_ROW;
  }

  // Calls visit(whether it exists, bits, place in the tile) with the subgroups' survivors, in order.
  template <class Visit>
  DEVICE void for_each_survivor(u32 tile, u32 count, Visit visit) const {
    const u32 most = ~warp_min(~count), member = lane_id() % SUBGROUP;
    const Bits* const values = survivors.values(tile);
    const u16* const places = survivors.places(tile);
    in_batches<6>(
        member, SUBGROUP, most, [&](u32 i) { return i < count; },
        [&](u32 i, Bits& bits, u32& place) {
          bits = __ldca(values + i);
          place = __ldca(places + i);
        },
        visit);
  }

  // The same with the whole warp, and all values of one tile.
  template <int IN_FLIGHT, class Visit>
  DEVICE void for_each_value(u32 tile, Visit visit) const {
    const u32 lead = tile ? 0 : course.lead(), end = lesser<u64>(course.end() - u64{tile} * TILE, TILE);
    const i64 stride = p.input.reduced.strides[0];
    const u64 address = course.row.address + (u64{tile} * TILE - course.lead()) * stride;
    in_batches<IN_FLIGHT>(
        lane_id(), 32, end, [&](u32 i) { return i - lead < end - lead; },
        [&](u32 i, Bits& bits, u32& place) {
          bits = __ldcg(global<const Bits>(address + i * stride));
          place = i;
        },
        visit);
  }

 private:
  template <int N, class Exists, class Load, class Visit>
  static DEVICE void in_batches(u32 member, u32 step, u32 end, Exists exists, Load load, Visit visit) {
#pragma unroll 1
    for (u32 first = 0; first < end; first += N * step) {
      Bits values[N] = {};
      u32 places[N] = {};
#pragma unroll
      for (u32 i = 0; i < N; i++) {
        if (exists(first + i * step + member)) load(first + i * step + member, values[i], places[i]);
      }
#pragma unroll
      for (u32 i = 0; i < N; i++) {
        if (first + i * step < end) visit(exists(first + i * step + member), values[i], places[i]);
      }
    }
  }
};

// A block takes a segment of neighbouring tiles.
template <class Bits>
DEVICE void count_tiles(const FilterParams& p) {
  using P = Picker<Bits>;
  static_assert(SUBGROUPS == 64);
  __shared__ __align__(8) u32 of_tiles[SUBGROUPS];
  const P picker{p};
  const u32 start = picker.part * p.segment_length, end = lesser<u32>(start + p.segment_length, picker.tiles);
  Counts<u32> sums{};
  for (u32 first = start; first < end; first += SUBGROUPS) {
    const u32 tile = first + threadIdx.x / SUBGROUP, count = tile < end ? picker.count_of(tile) : 0;
    // Both counts, 16 bits each.
    u32 counted = 0;
    const auto visit = [&](bool exists, Bits bits, u32) {
      const auto key = P::K::of(p.input.order, bits);
      if (exists && key <= picker.threshold) counted += key < picker.threshold ? 1 : 1 << 16;
    };
    picker.for_each_survivor(tile, count == P::IN_ROW ? 0 : count, visit);
#pragma unroll
    for (u32 distance = 1; distance < SUBGROUP; distance *= 2)
      counted += __shfl_xor_sync(ALL_LANES, counted, distance);
    const bool leads = lane_id() % SUBGROUP == 0;
    if (leads) of_tiles[threadIdx.x / SUBGROUP] = counted;
    for (u32 subgroups = __ballot_sync(ALL_LANES, leads && count == P::IN_ROW); subgroups;) {
      const u32 leader = pop_top_bit(subgroups);
      counted = 0;
      picker.template for_each_value<16>(__shfl_sync(ALL_LANES, tile, leader), visit);
      counted = warp_sum(counted);
      if (lane_id() == leader) of_tiles[threadIdx.x / SUBGROUP] = counted;
    }
    __syncthreads();
    const uint2 pair = reinterpret_cast<const uint2*>(of_tiles)[lane_id()];
    __syncthreads();
    if (warp_id() > 0) continue;
    const Counts<u32> a{pair.x & 0xffff, pair.x >> 16}, b{pair.y & 0xffff, pair.y >> 16}, both = a + b;
    const Counts<u32> earlier = sums + both.of_earlier_lanes();
    const u32 mine = first + 2 * lane_id();
    if (mine < end) picker.tile_counts()[mine] = {earlier, a};
    if (mine + 1 < end) picker.tile_counts()[mine + 1] = {earlier + a, b};
    sums = sums + Counts<u32>{warp_sum(both.better), warp_sum(both.equal)};
  }
  if (threadIdx.x == 0) picker.segment_counts()[picker.part] = {sums.better, sums.equal};
}

// Neighbouring tiles go to different blocks, since the winners may crowd in a few.
template <class Bits>
DEVICE void write_tiles(const FilterParams& p) {
  using P = Picker<Bits>;
  constexpr u32 EACH = MOST_PICKED_SEGMENTS / STREAM_THREADS, WARPS = STREAM_THREADS / 32;
  __shared__ Counts<u64> before_segment[MOST_PICKED_SEGMENTS];
  __shared__ u64 mail[2][WARPS];
  const P picker{p};
  const u32 first_tile = picker.part + (lane_id() / SUBGROUP * WARPS + warp_id()) * picker.segments;
  if (first_tile < picker.tiles) {
    prefetch_l1(u64(&picker.survivors.count(first_tile)));
    prefetch_l1(u64(picker.tile_counts() + first_tile));
  }
  Counts<u64> within[EACH], mine{};
#pragma unroll
  for (u32 i = 0; i < EACH; i++) {
    const u32 segment = threadIdx.x * EACH + i;
    within[i] = mine;
    mine = mine + (segment < picker.segments ? picker.segment_counts()[segment] : Counts<u64>{});
  }
  u64 all_better;
  const Counts<u64> before{Group<>{STREAM_THREADS, mail[0]}.sum_before(mine.better, &all_better),
                           Group<>{STREAM_THREADS, mail[1]}.sum_before(mine.equal)};
#pragma unroll
  for (u32 i = 0; i < EACH; i++) before_segment[threadIdx.x * EACH + i] = before + within[i];
  __syncthreads();

  const RowResults<Bits> results(p.results, p.input.order, picker.course.row, picker.number);
  results.pad(picker.part * STREAM_THREADS + threadIdx.x, picker.segments * STREAM_THREADS);
  const u64 ties_wanted = lesser(p.results.k, picker.course.row.n) - all_better;
  // `fellows` are the lanes that share the tile.
  const auto writer = [&](u32 tile, u64 place, u32 ties_left, u32 fellows) {
    return [&, tile, place, ties_left, fellows](bool exists, Bits bits, u32 in_tile) mutable {
      const auto key = P::K::of(p.input.order, bits);
      const u32 earlier = (1u << lane_id()) - 1;
      const u32 ties = __ballot_sync(ALL_LANES, exists && key == picker.threshold) & fellows;
      const bool taken = exists && (key < picker.threshold ||
                                    (key == picker.threshold && count_bits(ties & earlier) < ties_left));
      const u32 takers = __ballot_sync(ALL_LANES, taken) & fellows;
      const u64 index = u64{tile} * P::TILE + in_tile - picker.course.lead();
      const u64 slot = place + count_bits(takers & earlier);
      if (taken && p.entries.keys) results.keep(p.entries, slot, key, index);
      if (taken && !p.entries.keys) results.store(slot, bits, index);
      place += count_bits(takers);
      ties_left -= lesser(ties_left, count_bits(ties));
    };
  };
  for (u32 tile = first_tile; __any_sync(ALL_LANES, tile < picker.tiles);
       tile += SUBGROUPS * picker.segments) {
    u64 place = 0;
    u32 count = 0, ties_left = 0;
    if (tile < picker.tiles) {
      count = picker.count_of(tile);
      const TileCounts counts = picker.tile_counts()[tile];
      const Counts<u64> base = before_segment[tile / u32(p.segment_length)];
      const u64 ties_before = lesser(base.equal + counts.earlier.equal, ties_wanted);
      place = base.better + counts.earlier.better + ties_before;
      ties_left = lesser<u64>(ties_wanted - ties_before, counts.own.equal);
      if (counts.own.better + ties_left == 0) count = 0;
    }
    const u32 subgroup = (1 << SUBGROUP) - 1 << lane_id() / SUBGROUP * SUBGROUP;
    picker.for_each_survivor(tile, count == P::IN_ROW ? 0 : count, writer(tile, place, ties_left, subgroup));
    for (u32 subgroups = __ballot_sync(ALL_LANES, lane_id() % SUBGROUP == 0 && count == P::IN_ROW);
         subgroups;) {
      const u32 leader = pop_top_bit(subgroups), its_tile = __shfl_sync(ALL_LANES, tile, leader);
      picker.template for_each_value<8>(its_tile,
                                        writer(its_tile, __shfl_sync(ALL_LANES, place, leader),
                                               __shfl_sync(ALL_LANES, ties_left, leader), ALL_LANES));
    }
  }
}

KERNEL_FOR_EACH_WIDTH(topk_pick_count, FilterParams, count_tiles, STREAM_THREADS, 4)
KERNEL_FOR_EACH_WIDTH(topk_pick_write, FilterParams, write_tiles, STREAM_THREADS, 3)
