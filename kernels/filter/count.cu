// Any rank of any window in up to three axes: sort a tile once, and count bits.
//
// In the tile's sorted order a window is a set of bits, and its n-th set bit is the answer. For a box, that
// set is the AND of one set for each axis, which says of each value whether its coordinate lies in the
// window. For a footprint, each value looks up which of 32 neighbouring windows have it.
//
// A tile that is too large for the block is taken in batches of rising keys.
#include "filter/bits.cuh"
#include "filter/order.cuh"

struct Point {
  u32 x, y, z;
};

DEVICE Point point_at(u32 place, const SmallDivisor (&extents)[3]) {
  const u32 line = place / extents[0], z = line / extents[1];
  return {place - line * extents[0].value, line - z * extents[1].value, z};
}

DEVICE u32 volume(const SmallDivisor (&extents)[3]) {
  return extents[0].value * extents[1].value * extents[2].value;
}

struct Tile {
  TileCorner corner;
  // The index of its first output, and how many exist along each axis.
  u64 first_output;
  u32 room[3];
  // The address of place 0 if all places lie inside the image and the strides fit 32 bits, or else 0.
  u64 origin;
};

DEVICE Tile tile_at(const CountFilterParams& p, u64 number) {
  const Windows& w = p.windows;
  Tile tile{corner_of(w, p.grid, number, p.outputs[0].value, p.outputs[1].value, p.outputs[2].value)};
  tile.first_output = tile.corner.image.output;
  tile.origin = tile.corner.image.input;
  bool is_inside = true;
#pragma unroll
  for (int i = 0; i < 3; i++) {
    const i64 at = tile.corner.at[i], start = at - w.axes[i].before;
    tile.first_output += at * w.axes[i].output_stride.value;
    tile.room[i] = lesser<u64>(w.axes[i].extent.value - at, p.outputs[i].value);
    tile.origin += start * w.axes[i].stride;
    is_inside &= start >= 0 && start + p.values[i].value <= w.axes[i].extent.value;
    is_inside &= w.axes[i].stride == int(w.axes[i].stride);
  }
  if (!is_inside) tile.origin = 0;
  return tile;
}

// With GATHERS, the block holds some of the tile's keys at a time. Without, it holds all, each at its place.
template <class Key, bool GATHERS>
struct CountTile {
  using E = Elements<Key>;
  static constexpr u32 DONE = ~0u;

  const CountFilterParams& p;
  const Windows& w;
  const Tile& tile;
  Key* keys;
  u32* order;
  // For each output, how many more values of its window precede the answer, or DONE.
  u32* remaining;
  // Of each gathered key, its place in the tile.
  u32* places;
  // The sort's counts, and then the sets: for each quad of 128 values, those of all x, all y and all z.
  uint4* scratch;

  template <class Visit>
  DEVICE void visit_tile(u32 first, u32 end, Visit visit) const {
    if (const u64 origin = tile.origin) {
      const int step_x = w.axes[0].stride, step_y = w.axes[1].stride, step_z = w.axes[2].stride;
      const auto address_inside = [&](u32 place) {
        const Point at = point_at(place, p.values);
        const u64 address =
            origin + i64{int(at.x)} * step_x + i64{int(at.y)} * step_y + i64{int(at.z)} * step_z;
        __builtin_assume(address != 0);
        return address;
      };
      return visit_keys<Key>(w, first, end, address_inside, visit);
    }
    const TileCorner& corner = tile.corner;
    const auto address_of = [&](u32 place) {
      const Point at = point_at(place, p.values);
      u64 address = step_along(corner.image.input, w.axes[0], corner.at[0] + at.x - w.axes[0].before);
      address = step_along(address, w.axes[1], corner.at[1] + at.y - w.axes[1].before);
      if (w.axis_count > 2) address = step_along(address, w.axes[2], corner.at[2] + at.z - w.axes[2].before);
      return address;
    };
    visit_keys<Key>(w, first, end, address_of, visit);
  }

  // Of the i-th least key.
  DEVICE u32 place_of(u32 i) const { return GATHERS ? places[u16(order[i])] : u16(order[i]); }

  DEVICE void answer(Point at, u32 i) const {
    const u64 index = tile.first_output + at.x * w.axes[0].output_stride.value +
                      at.y * w.axes[1].output_stride.value + at.z * w.axes[2].output_stride.value;
    E::store(w, index, keys[u16(order[i])]);
  }

  // A warp makes one quad of one axis's sets at a time.
  DEVICE void make_sets(u32 first, u32 count) const {
    for (u32 task = warp_id(); task < greater(w.axis_count, 2u) * SET_QUADS; task += blockDim.x / 32) {
      const u32 quad = task % SET_QUADS, axis = task / SET_QUADS;
      // One more than each value's coordinate, and 0 where there is no value.
      int ends[4];
#pragma unroll
      for (int k = 0; k < 4; k++) {
        const u32 i = first + 128 * quad + 32 * k + lane_id();
        const Point at = point_at(place_of(lesser(i, count - 1)), p.values);
        const u32 across = axis == 1 ? at.y : at.z;
        ends[k] = i < count ? (axis == 0 ? at.x : across) + 1 : 0;
      }
      const u32 earlier_sets = (axis > 0 ? p.outputs[0].value : 0) + (axis > 1 ? p.outputs[1].value : 0);
      uint4* const sets = scratch + quad * p.set_pitch + earlier_sets + lane_id();
      const int size = w.axes[axis].size.value, outputs = p.outputs[axis].value;
#pragma unroll 1
      for (int start = 0; start < outputs; start += 32) {
        const auto word = [&](int k) {
          const u32 up_to_it = __funnelshift_lc(~0u, 0, max(ends[k] - start, 0));
          return transpose_bits(up_to_it ^ __funnelshift_lc(~0u, 0, max(ends[k] - (start + size), 0)));
        };
        const uint4 set{word(0), word(1), word(2), word(3)};
        if (start + lane_id() < outputs) sets[start] = set;
      }
    }
  }

  // Counts one round of sets for this thread's outputs. Returns whether any count goes on into the next.
  template <bool HAS_DEPTH>
  DEVICE bool count_sets(u32 first) const {
    const auto both = [](uint4 a, uint4 b) { return uint4{a.x & b.x, a.y & b.y, a.z & b.z, a.w & b.w}; };
    bool goes_on = false;
    for (u32 output = threadIdx.x; output < volume(p.outputs); output += blockDim.x) {
      u32 left = remaining[output];
      if (left == DONE) continue;
      const Point at = point_at(output, p.outputs);
      const uint4 *xs = scratch + at.x, *ys = scratch + p.outputs[0].value + at.y;
      const uint4* zs = scratch + p.outputs[0].value + p.outputs[1].value + at.z;
      int quad = 0;
      uint4 window;
#pragma unroll
      for (; quad < SET_QUADS; quad++) {
        window = both(xs[quad * p.set_pitch], ys[quad * p.set_pitch]);
        if (HAS_DEPTH) window = both(window, zs[quad * p.set_pitch]);
        const u32 members = __popc(window.x) + __popc(window.y) + __popc(window.z) + __popc(window.w);
        if (members > left) break;
        left -= members;
      }
      if (quad < SET_QUADS) answer(at, first + 128 * quad + nth_bit(window, left));
      remaining[output] = quad < SET_QUADS ? DONE : left;
      goes_on |= quad == SET_QUADS;
    }
    return goes_on;
  }

  DEVICE bool count_boxes(u32 count) const {
    for (u32 first = 0; first < count; first += 128 * SET_QUADS) {
      make_sets(first, count);
      __syncthreads();
      const bool goes_on = w.axis_count > 2 ? count_sets<true>(first) : count_sets<false>(first);
      if (!__syncthreads_or(goes_on)) return false;
    }
    return true;
  }

  // A warp takes 32 neighbouring outputs through the keys.
  DEVICE bool count_footprints(u32 count) const {
    const u32 width = p.outputs[0].value, groups = ceil_div(width, 32);
    const u32* const bits = global<const u32>(p.footprint);
    bool is_open = false;
    for (u32 task = warp_id(); task < groups * p.outputs[1].value * p.outputs[2].value;
         task += blockDim.x / 32) {
      const u32 line = task / groups, start = task % groups * 32, output = line * width + start + lane_id();
      const Point at{start + lane_id(), line % p.outputs[1], line / p.outputs[1]};
      const u32 origin = p.last_bit + (at.z * p.values[1].value + at.y) * p.values[0].value + start;
      u32 left = at.x < width ? remaining[output] : DONE, found = DONE, found_word = 0, found_rank = 0;
      for (u32 first = 0; first < count && __any_sync(ALL_LANES, left != DONE); first += 32) {
        u32 bit = first + lane_id() < count ? origin - place_of(first + lane_id()) : 0;
        if (bit > p.last_bit) bit = 0;
        const u32 word = transpose_bits(__funnelshift_r(bits[bit / 32], bits[bit / 32 + 1], bit));
        if (left == DONE) continue;
        if (__popc(word) <= left) {
          left -= __popc(word);
          continue;
        }
        found = first;
        found_word = word;
        found_rank = left;
        left = DONE;
      }
      if (found != DONE) answer(at, found + nth_bit(found_word, found_rank));
      if (at.x < width) remaining[output] = left;
      is_open |= left != DONE;
    }
    return __syncthreads_or(is_open);
  }

  // Takes the first `count` keys of the order off every window's remainder, and writes the answers among
  // them. Returns whether any output is still open.
  DEVICE bool count_off(u32 count) const {
    return p.footprint ? count_footprints(count) : count_boxes(count);
  }

  // Keeps the keys from `low` to `high` among some places, and returns how many there are.
  DEVICE u32 gather(u32 first, u32 end, Key low, Key high) const {
    __shared__ u32 gathered;
    if (threadIdx.x == 0) gathered = 0;
    __syncthreads();
    visit_tile(first, end, [&](Key key, u32 place) {
      if (key < low || key > high) return;
      const u32 slot = atomicAdd(&gathered, 1);
      // Only an input that changes during the call gives more.
      if (slot >= capacity()) return;
      keys[slot] = key;
      places[slot] = place;
      order[slot] = slot;
    });
    __syncthreads();
    const u32 count = lesser(gathered, capacity());
    __syncthreads();
    return count;
  }

  DEVICE void sort(u32 count) const { sort_slots(keys, count, w.element_bytes, order, scratch); }

  DEVICE void open_outputs(u32 left) const {
    for (u32 output = threadIdx.x; output < volume(p.outputs); output += blockDim.x) {
      const Point at = point_at(output, p.outputs);
      const bool exists = at.x < tile.room[0] && at.y < tile.room[1] && at.z < tile.room[2];
      remaining[output] = exists ? left : DONE;
    }
  }

  // For a tile that the block can hold.
  DEVICE void run_whole() const {
    open_outputs(w.rank);
    visit_tile(0, volume(p.values), [&](Key key, u32 place) { keys[place] = key; });
    sort(volume(p.values));
    count_off(volume(p.values));
  }

  // Counts off every value with this key, however many there are. Returns their number, or DONE if no output
  // is open.
  DEVICE u32 count_off_equal(Key key) const {
    u32 total = 0;
    for (u32 first = 0; first < volume(p.values); first += capacity()) {
      const u32 count = gather(first, lesser(first + capacity(), volume(p.values)), key, key);
      if (count && !count_off(count)) return DONE;
      total += count;
    }
    return total;
  }

  DEVICE void run_in_batches() const {
    const u32 values = volume(p.values);
    open_outputs(w.skips_nan ? w.count : w.rank);
    if (w.skips_nan) {
      count_off_equal(E::last(w));
      for (u32 output = threadIdx.x; output < volume(p.outputs); output += blockDim.x) {
        if (remaining[output] != DONE) remaining[output] = rank_among(w, remaining[output]);
      }
    }
    // The keys below `low` are counted off, and there are `counted` of them.
    Key low = 0;
    for (u32 counted = 0; counted < values;) {
      Key high = E::last(w);
      if (values - counted > capacity()) {
        const auto each_key = [&](auto visit) { visit_tile(0, values, visit); };
        const RankedKey<Key> next = key_of_rank<Key>(counted + capacity(), w.element_bytes, order, each_key);
        if (next.below <= counted) {
          const u32 equal = count_off_equal(next.key);
          if (equal == DONE) return;
          counted += greater(equal, 1u);
          low = next.key + 1;
          continue;
        }
        high = next.key - 1;
      }
      const u32 count = gather(0, values, low, high);
      sort(count);
      if (!count_off(count)) return;
      counted += greater(count, 1u);
      low = high + 1;
    }
  }
};

template <class Key, bool GATHERS>
DEVICE void filter_tiles(const CountFilterParams& p) {
  __shared__ Tile tile;
  Key* const keys = reinterpret_cast<Key*>(dynamic_shared);
  u32* const order = reinterpret_cast<u32*>(keys + capacity());
  u32* const places = order + capacity();
  u32* const remaining = places + (GATHERS ? capacity() : 0);
  uint4* const scratch = reinterpret_cast<uint4*>(remaining) + ceil_div(volume(p.outputs), 4);
  const CountTile<Key, GATHERS> counter{p, p.windows, tile, keys, order, remaining, places, scratch};
  for (u64 number = blockIdx.x; number < p.grid.count; number += gridDim.x) {
    if (threadIdx.x == 0) tile = tile_at(p, number);
    __syncthreads();
    if constexpr (GATHERS) {
      counter.run_in_batches();
    } else {
      counter.run_whole();
    }
    __syncthreads();
  }
}

template <class Key>
DEVICE void whole_tiles(const CountFilterParams& p) {
  filter_tiles<Key, false>(p);
}

template <class Key>
DEVICE void batched_tiles(const CountFilterParams& p) {
  filter_tiles<Key, true>(p);
}

KERNEL_FOR_EACH_KEY(filter_count_whole, CountFilterParams, whole_tiles, MOST_COUNT_THREADS, 3)
KERNEL_FOR_EACH_KEY(filter_count_batches, CountFilterParams, batched_tiles, MOST_COUNT_THREADS, 2)
