// Medians of short windows along one axis. A thread reads the values of a few neighbouring windows, and runs
// a network on them. Neighbouring threads make neighbouring outputs, whichever axis that is along.
//
// A network also serves shorter windows: what its windows share is filled up with least and greatest keys.
#include "filter/medians.cuh"

template <class Bits, int SIZE>
DEVICE void filter_group(const LineFilterParams& p, u64 group) {
  using Key = typename Keys<Bits>::Key;
  using Network = MedianNetwork<SIZE, 1, 1>;
  static_assert(Network::WIDTH == LINE_GROUP);
  constexpr int VALUES = SIZE + LINE_GROUP - 1;
  const Windows& w = p.windows;
  const WindowAxis& axis = w.axes[0];
  const Division inner = divide(group, axis.output_stride), along = divide(inner.quotient, p.line_groups);
  const Image line = image_at(w, along.quotient * axis.output_stride.value + inner.remainder);
  const i64 first = along.remainder * LINE_GROUP, start = first - axis.before;

  // The network's inputs from `size` to SIZE are the filling.
  const int size = SIZE < LINE_GROUP ? SIZE : w.count, stride = axis.stride;
  const auto is_filling = [&](int i) { return i >= LINE_GROUP && i < SIZE && i >= size; };
  const auto place_of = [&](int i) { return i < SIZE ? i : i - SIZE + size; };
  const u64 address = line.input + start * stride;
  const auto load = [&](int i) { return __ldg(global<const Bits>(address + i64{place_of(i)} * stride)); };
  Key keys[VALUES] = {};
  // Whole quads reach so far beyond the group.
  constexpr int MARGIN = (SIZE / 2 + 3) / 4 * 4;
  if (p.loads_quads && size == SIZE && first >= MARGIN && first + LINE_GROUP + MARGIN <= axis.extent.value) {
    const Quad<Bits>* const quads = global<const Quad<Bits>>(line.input + (first - MARGIN) * sizeof(Bits));
#pragma unroll
    for (int i = 0; i < LINE_GROUP + 2 * MARGIN; i += 4) {
      const Quad<Bits> quad = quads[i / 4];
#pragma unroll
      for (int k = 0; k < 4; k++) {
        const int input = i + k - MARGIN + SIZE / 2;
        if (input >= 0 && input < VALUES) keys[input] = quad.lane(k);
      }
    }
  } else if (start >= 0 && start + size + LINE_GROUP - 1 <= axis.extent.value) {
#pragma unroll
    for (int i = 0; i < VALUES; i++) {
      if (!is_filling(i)) keys[i] = load(i);
    }
  } else {
    const int low = greater<i64>(-start, 0), high = lesser<i64>(axis.extent.value - start, VALUES);
    const auto is_inside = [&](int i) { return place_of(i) >= low && place_of(i) < high; };
#pragma unroll
    for (int i = 0; i < VALUES; i++) {
      if (is_inside(i)) keys[i] = load(i);
    }
    // The places beyond the ends, as far as some output's window reaches.
    const int end = size - 1 + lesser<i64>(axis.extent.value - first, LINE_GROUP);
#pragma unroll 1
    for (int place = low ? 0 : high; place < end; place = place + 1 == low ? high : place + 1) {
      const i64 source = fold(start + place, axis.extent.value, axis.border);
      const Key bits = load_bits<Bits>(w, source < 0 ? 0 : line.input + source * stride);
      const int input = place < size ? place : place - size + SIZE;
#pragma unroll
      for (int i = 0; i < VALUES; i++) keys[i] = i == input ? bits : keys[i];
    }
  }
  Keys<Bits>::convert_words(w.order, keys);
  const int first_greatest = size + SIZE / 2 - w.rank;
  const auto key_at = [&](int i, int, int) -> Key {
    const Key filling = i < first_greatest ? 0 : Keys<Bits>::LAST;
    return is_filling(i) ? filling : Bits(keys[i]);
  };
  Key medians[1][1][LINE_GROUP];
  Network::template run<Comparator<Key>>(key_at, medians);

  const u64 step = axis.output_stride.value;
  Bits* const to = global<Bits>(w.output) + line.output + first * step;
  const int room = lesser<i64>(axis.extent.value - first, LINE_GROUP);
#pragma unroll
  for (int i = 0; i < LINE_GROUP; i += 4) {
    const Quad<Bits> quad = Quad<Bits>::of([&](int k) { return medians[0][0][i + k]; }).values(w);
    if (p.stores_quads && room >= i + 4) {
      quad.store_aligned(to + i);
    } else {
      quad.store(to + i * step, step, room - i);
    }
  }
}

// The grid has a thread for each group.
#define LINE_KERNELS(size)                                          \
  template <class Bits>                                             \
  DEVICE void filter_##size(const LineFilterParams& p) {            \
    const u64 group = u64{blockIdx.x} * LINE_THREADS + threadIdx.x; \
    if (group < p.groups) filter_group<Bits, size>(p, group);       \
  }                                                                 \
  KERNEL_FOR_EACH_WIDTH(filter_lines_##size, LineFilterParams, filter_##size, LINE_THREADS)

LINE_KERNELS(3)
LINE_KERNELS(5)
LINE_KERNELS(7)
LINE_KERNELS(15)
LINE_KERNELS(31)
