// The filter for a k that is a small share of the row. The search for the k-th key has kept each tile's
// survivors, so a tile is read again only if they did not fit. One pass counts what each tile contributes,
// and a second writes that out.

#include "select/survivors.cuh"
#include "topk/results.cuh"

// A crew of so many lanes takes a tile's survivors. A tile of the row takes the whole warp.
constexpr u32 CREW = 4, CREWS = STREAM_THREADS / CREW;

// How many keys beat the threshold, and how many equal it.
template <class T>
struct alignas(2 * sizeof(T)) Tally {
  T better, equal;

  DEVICE Tally operator+(const Tally& other) const { return {better + other.better, equal + other.equal}; }
  DEVICE Tally of_earlier_lanes() const { return {warp_sum_before(better), warp_sum_before(equal)}; }
};

struct alignas(16) TileTally {
  // Of the segment's earlier tiles, and its own.
  Tally<u32> earlier, own;
};
static_assert(sizeof(TileTally) == TALLY_BYTES && sizeof(Tally<u64>) == TALLY_BYTES);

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

  // A row has its segments' tallies, and then its tiles'.
  DEVICE Tally<u64>* segment_tallies() const {
    return global<Tally<u64>>(p.counts) + number * (segments + p.survivors.tiles);
  }
  DEVICE TileTally* tile_tallies() const {
    return reinterpret_cast<TileTally*>(segment_tallies() + segments);
  }

  // The number of a tile's survivors, or IN_ROW.
  DEVICE u32 count_of(u32 tile) const {
    const u32 count = __ldca(&survivors.count(tile));
    return are_enough && count <= u32(p.survivors.room) ? count : IN_ROW;
  }

  // Calls visit(whether it exists, bits, place in the tile) with the crews' survivors, in order.
  template <class Visit>
  DEVICE void for_each_survivor(u32 tile, u32 count, Visit visit) const {
    const u32 most = ~warp_min(~count), member = lane_id() % CREW;
    const Bits* const values = survivors.values(tile);
    const u16* const places = survivors.places(tile);
    in_batches<6>(
        member, CREW, most, [&](u32 i) { return i < count; },
        [&](u32 i, Bits& bits, u32& place) { bits = __ldca(values + i), place = __ldca(places + i); }, visit);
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
          bits = __ldcg(global<const Bits>(address + i * stride)), place = i;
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
  static_assert(CREWS == 64);
  __shared__ __align__(8) u32 of_tiles[CREWS];
  const P picker{p};
  const u32 start = picker.part * p.segment_length, end = lesser<u32>(start + p.segment_length, picker.tiles);
  Tally<u32> sums{};
  for (u32 first = start; first < end; first += CREWS) {
    const u32 tile = first + threadIdx.x / CREW, count = tile < end ? picker.count_of(tile) : 0;
    // Both counts, 16 bits each.
    u32 counted = 0;
    const auto visit = [&](bool exists, Bits bits, u32) {
      const auto key = P::K::of(p.input.order, bits);
      if (exists && key <= picker.threshold) counted += key < picker.threshold ? 1 : 1 << 16;
    };
    picker.for_each_survivor(tile, count == P::IN_ROW ? 0 : count, visit);
#pragma unroll
    for (u32 distance = 1; distance < CREW; distance *= 2)
      counted += __shfl_xor_sync(ALL_LANES, counted, distance);
    const bool leads = lane_id() % CREW == 0;
    if (leads) of_tiles[threadIdx.x / CREW] = counted;
    for (u32 crews = __ballot_sync(ALL_LANES, leads && count == P::IN_ROW); crews;) {
      const u32 leader = pop_top_bit(crews);
      counted = 0;
      picker.template for_each_value<16>(__shfl_sync(ALL_LANES, tile, leader), visit);
      counted = warp_sum(counted);
      if (lane_id() == leader) of_tiles[threadIdx.x / CREW] = counted;
    }
    __syncthreads();
    const uint2 pair = reinterpret_cast<const uint2*>(of_tiles)[lane_id()];
    __syncthreads();
    if (warp_id() > 0) continue;
    const Tally<u32> a{pair.x & 0xffff, pair.x >> 16}, b{pair.y & 0xffff, pair.y >> 16}, both = a + b;
    const Tally<u32> earlier = sums + both.of_earlier_lanes();
    const u32 mine = first + 2 * lane_id();
    if (mine < end) picker.tile_tallies()[mine] = {earlier, a};
    if (mine + 1 < end) picker.tile_tallies()[mine + 1] = {earlier + a, b};
    sums = sums + Tally<u32>{warp_sum(both.better), warp_sum(both.equal)};
  }
  if (threadIdx.x == 0) picker.segment_tallies()[picker.part] = {sums.better, sums.equal};
}

// Neighbouring tiles go to different blocks, since the winners may crowd in a few.
template <class Bits>
DEVICE void write_tiles(const FilterParams& p) {
  using P = Picker<Bits>;
  constexpr u32 EACH = MOST_PICKED_SEGMENTS / STREAM_THREADS, WARPS = STREAM_THREADS / 32;
  __shared__ Tally<u64> before_segment[MOST_PICKED_SEGMENTS], of_warps[WARPS];
  const P picker{p};
  const u32 first_tile = picker.part + (lane_id() / CREW * WARPS + warp_id()) * picker.segments;
  if (first_tile < picker.tiles) {
    prefetch_l1(u64(&picker.survivors.count(first_tile)));
    prefetch_l1(u64(picker.tile_tallies() + first_tile));
  }
  Tally<u64> within[EACH], mine{};
#pragma unroll
  for (u32 i = 0; i < EACH; i++) {
    const u32 segment = threadIdx.x * EACH + i;
    within[i] = mine;
    mine = mine + (segment < picker.segments ? picker.segment_tallies()[segment] : Tally<u64>{});
  }
  Tally<u64> before = mine.of_earlier_lanes();
  if (lane_id() == 31) of_warps[warp_id()] = before + mine;
  __syncthreads();
  u64 all_better = 0;
#pragma unroll
  for (u32 warp = 0; warp < WARPS; warp++) {
    all_better += of_warps[warp].better;
    if (warp < warp_id()) before = before + of_warps[warp];
  }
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
      if (taken)
        p.entries.keys ? results.keep(p.entries, slot, key, index) : results.store(slot, bits, index);
      place += count_bits(takers), ties_left -= lesser(ties_left, count_bits(ties));
    };
  };
  for (u32 tile = first_tile; __any_sync(ALL_LANES, tile < picker.tiles); tile += CREWS * picker.segments) {
    u64 place = 0;
    u32 count = 0, ties_left = 0;
    if (tile < picker.tiles) {
      count = picker.count_of(tile);
      const TileTally tally = picker.tile_tallies()[tile];
      const Tally<u64> base = before_segment[tile / u32(p.segment_length)];
      const u64 ties_before = lesser(base.equal + tally.earlier.equal, ties_wanted);
      place = base.better + tally.earlier.better + ties_before;
      ties_left = lesser<u64>(ties_wanted - ties_before, tally.own.equal);
      if (tally.own.better + ties_left == 0) count = 0;
    }
    const u32 crew = (1 << CREW) - 1 << lane_id() / CREW * CREW;
    picker.for_each_survivor(tile, count == P::IN_ROW ? 0 : count, writer(tile, place, ties_left, crew));
    for (u32 crews = __ballot_sync(ALL_LANES, lane_id() % CREW == 0 && count == P::IN_ROW); crews;) {
      const u32 leader = pop_top_bit(crews), its_tile = __shfl_sync(ALL_LANES, tile, leader);
      picker.template for_each_value<8>(its_tile,
                                        writer(its_tile, __shfl_sync(ALL_LANES, place, leader),
                                               __shfl_sync(ALL_LANES, ties_left, leader), ALL_LANES));
    }
  }
}

KERNEL_FOR_EACH_WIDTH(topk_pick_count, FilterParams, count_tiles, STREAM_THREADS, 4)
KERNEL_FOR_EACH_WIDTH(topk_pick_write, FilterParams, write_tiles, STREAM_THREADS, 3)
