// Finds each window's first element that holds its result, in up to three axes. A block goes through a tile
// in row-major order, and holds the values that may be some result. It sorts them by key and place, and each
// output searches them. Among equal keys, that skips what lies beside the window a line at a time.
#include "filter/order.cuh"
#include "filter/tile.cuh"

template <class Key>
struct Locator {
  using E = Elements<Key>;

  const TileFilterParams& p;
  const Windows& w;
  const Tile& tile;
  // They are kept less the least result.
  Key* keys;
  u32 *order, *places;
  uint4* counts;

  DEVICE Key result(Point at) const {
    return E::load(w, w.output + output_index(w, tile, at) * w.element_bytes);
  }

  // The first in the order, from `first` to `end`, that does not precede this key at this place.
  DEVICE u32 seek(u32 first, u32 end, Key key, u32 place) const {
    while (first < end) {
      const u32 middle = (first + end) / 2, slot = u16(order[middle]);
      const bool precedes = keys[slot] < key || (keys[slot] == key && places[slot] < place);
      first = precedes ? middle + 1 : first;
      end = precedes ? end : middle;
    }
    return first;
  }

  DEVICE i64 index_of(Point at) const {
    i64 index = tile.corner.image.output;
#pragma unroll 1
    for (u32 i = 0; i < w.axis_count; i++) {
      const WindowAxis& axis = w.axes[i];
      const i64 source = source_of(axis, tile.corner.at[i] +
                                             (i == 0   ? at.x
                                              : i == 1 ? at.y
                                                       : at.z) -
                                             axis.before);
      if (source < 0) return -1;
      index += source * axis.output_stride.value;
    }
    return index;
  }

  // Writes an output's index, if it is among the `held` values.
  DEVICE bool find(Point at, Key key, u32 held) const {
    const u32 corner = place_at(p, at);
    for (u32 i = 0, from = corner;;) {
      i = seek(i, held, key, from);
      if (i == held || keys[u16(order[i])] != key) return false;
      const u32 place = places[u16(order[i])], bit = p.last_bit - (place - corner);
      const Point value = point_at(place, p.values);
      if (value.z - at.z >= w.axes[2].size.value) return false;
      if (value.y - at.y >= w.axes[1].size.value) {
        from = place_at(p, {at.x, at.y, value.z + (value.y > at.y)});
      } else if (value.x - at.x >= w.axes[0].size.value) {
        from = place_at(p, {at.x, value.y + (value.x > at.x), value.z});
      } else if (p.footprint && !(global<const u32>(p.footprint)[bit / 32] >> bit % 32 & 1)) {
        from = place + 1;
      } else {
        global<i64>(p.indices)[output_index(w, tile, at)] = index_of(value);
        return true;
      }
    }
  }

  // Holds the values from `low` to `high` of as many strands as fit, and moves `next` past those.
  DEVICE u32 hold(Key low, Key high, u32& next) const {
    __shared__ u32 fitting_strands, fitting_values;
    u32 held = 0;
    for (; next < volume(p.strands); next += blockDim.x) {
      const u32 number = next + threadIdx.x;
      const Strand strand = strand_at(p, tile, lesser(number, volume(p.strands) - 1));
      Key own[LOCATED_AT_ONCE];
      load_keys(w, own, [&](u32 i) {
        return step_along(strand.line, w.axes[0], strand.at + lesser(i, strand.count - 1));
      });
      const u32 marks = mark_range(own, number < volume(p.strands) ? strand.count : 0, low, high);
      const Sums sums = sum_over_block(__popc(marks));
      u32 slot = held + sums.before;
      if (slot + __popc(marks) <= capacity()) {
        each_marked(own, marks, [&](int i, Key key) {
          keys[slot] = key - low;
          places[slot++] = place_at(p, strand.first) + i;
        });
      } else if (slot <= capacity()) {
        fitting_strands = number;
        fitting_values = slot;
      }
      __syncthreads();
      held += sums.all;
      if (held > capacity()) {
        next = fitting_strands;
        return fitting_values;
      }
    }
    return held;
  }

  DEVICE void run() const {
    const auto output_of = [&](u32 turn) { return point_at(turn * blockDim.x + threadIdx.x, p.outputs); };
    __shared__ Key inverse_low, high;
    if (threadIdx.x == 0) inverse_low = high = 0;
    __syncthreads();
    // A bit for each of this thread's outputs.
    u32 open = 0;
    Key least = ~Key{0}, greatest = 0;
    for (u32 turn = 0; turn * blockDim.x < volume(p.outputs); turn++) {
      if (!has_output(tile, output_of(turn))) continue;
      const Key key = result(output_of(turn));
      least = lesser(least, key);
      greatest = greater(greatest, key);
      open |= 1u << turn;
    }
    atomic_max(&inverse_low, ~least);
    atomic_max(&high, greatest);
    for (u32 next = 0; __syncthreads_or(open != 0) && next < volume(p.strands);) {
      const Key low = ~inverse_low;
      const u32 held = hold(low, high, next);
      sort_slots<true>(keys, held, bytes_up_to(high - low), order, counts);
      for (u32 left = open; left;) {
        const u32 turn = pop_top_bit(left);
        if (find(output_of(turn), result(output_of(turn)) - low, held)) open ^= 1u << turn;
      }
    }
    // Only an input that changes during the call leaves any.
    while (open) global<i64>(p.indices)[output_index(w, tile, output_of(pop_top_bit(open)))] = -1;
  }
};

template <class Key>
DEVICE void locate_in_tiles(const TileFilterParams& p) {
  Key* const keys = reinterpret_cast<Key*>(dynamic_shared);
  u32* const order = reinterpret_cast<u32*>(keys + capacity());
  u32* const places = order + capacity();
  uint4* const counts = reinterpret_cast<uint4*>(places + capacity());
  for_each_tile(
      p, [&](const Tile& tile) { Locator<Key>{p, p.windows, tile, keys, order, places, counts}.run(); });
}

KERNEL_FOR_EACH_KEY(filter_locate, TileFilterParams, locate_in_tiles, MOST_COUNT_THREADS, 2)
