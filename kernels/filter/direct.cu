// A thread for each output, which reads its whole window. That serves any footprint in any number of axes.
#include "filter/windows.cuh"
#include "select/comparators.cuh"

DEVICE i64 coordinate(const WindowAxis& axis, u64 output) {
  return divide(divide(output, axis.output_stride).quotient, axis.extent).remainder;
}

// An element of the input: its address, or 0 for the constant, and its row-major index.
struct Source {
  u64 address, index;
};

// Follows the axes from `first` on to the element of an output's window that has the number `tap` among them.
__device__ __noinline__ Source follow_tap(const Windows& w, u64 output, u32 first, u32 tap) {
  Source source{w.input, output};
  for (u32 i = 0; i < w.batch_count; i++)
    source.address += coordinate(w.batch[i], output) * w.batch[i].stride;
  for (u32 i = first; i < w.axis_count; i++) {
    const WindowAxis& axis = w.axes[i];
    const i64 own = coordinate(axis, output), at = source_of(axis, own + tap % axis.size - axis.before);
    if (at < 0) return {0, 0};
    source = {source.address + at * axis.stride, source.index + (at - own) * axis.output_stride.value};
    tap = tap / axis.size;
  }
  return source;
}

// Calls visit(key, index or -1) for a window's values in row-major order, until it returns true.
template <class Key, class Visit>
DEVICE void visit_window(const DirectFilterParams& p, u64 output, Visit visit) {
  const Windows& w = p.windows;
  const WindowAxis& axis = w.axes[0];
  const i64 own = coordinate(axis, output);
  u32 rows = 1, tap = 0;
  for (u32 i = 1; i < w.axis_count; i++) rows *= w.axes[i].size.value;
  for (u32 row = 0; row < rows; row++) {
    const Source line = follow_tap(w, output, 1, row);
#pragma unroll 1
    for (u32 x = 0; x < axis.size.value; x++, tap++) {
      if (p.footprint && !(global<const u32>(p.footprint)[tap / 32] >> tap % 32 & 1)) continue;
      const i64 at = line.address ? source_of(axis, own + x - axis.before) : -1;
      const Key key = Elements<Key>::load(w, at < 0 ? 0 : line.address + at * axis.stride);
      if (visit(key, at < 0 ? -1 : i64(line.index + (at - own) * axis.output_stride.value))) return;
    }
  }
}

template <class Act>
DEVICE void for_each_output(const Windows& w, Act act) {
  for (u64 i = u64{blockIdx.x} * DIRECT_THREADS + threadIdx.x; i < w.outputs;
       i += u64{gridDim.x} * DIRECT_THREADS) {
    act(i);
  }
}

// Sorts a window of up to N values in registers.
template <class Key, int N>
DEVICE void sort_window(const DirectFilterParams& p, u64 output) {
  using E = Elements<Key>;
  const Windows& w = p.windows;
  u64 own = w.input;
  bool is_inside = true;
#pragma unroll 1
  for (u32 i = 0; i < w.batch_count; i++) own += coordinate(w.batch[i], output) * w.batch[i].stride;
#pragma unroll 1
  for (u32 i = 0; i < w.axis_count; i++) {
    const WindowAxis& axis = w.axes[i];
    const i64 at = coordinate(axis, output);
    own += at * axis.stride;
    is_inside &= at >= axis.before && at - axis.before + axis.size.value <= axis.extent.value;
  }
  // A thread's column of this lets it index its keys at run time.
  __shared__ Key columns[N][DIRECT_THREADS];
  Key keys[N];
  if (!is_inside) {
#pragma unroll 1
    for (u32 i = 0; i < w.count; i++)
      columns[i][threadIdx.x] = E::raw(w, follow_tap(w, output, 0, p.taps[i]).address);
  }
  E::with_bits(w, [&](auto bits) {
    using Bits = decltype(bits);
#pragma unroll
    for (int i = 0; i < N; i++) {
      keys[i] = 0;
      if (i < w.count)
        keys[i] = is_inside ? __ldg(global<const Bits>(own + p.offsets[i])) : columns[i][threadIdx.x];
    }
    Keys<Bits>::convert_words(w.order, keys);
  });
  const Key last = E::last(w);
#pragma unroll
  for (int i = 0; i < N; i++) keys[i] = i < w.count ? keys[i] & last : last;
  sort(keys, [](Key& first, Key& second, int) {
    const Key least = lesser(first, second);
    second = greater(first, second);
    first = least;
  });
#pragma unroll
  for (int i = 0; i < N; i++) columns[i][threadIdx.x] = keys[i];
  u32 present = w.count;
  while (present && E::is_skipped(w, columns[present - 1][threadIdx.x])) present--;
  E::store(w, output, columns[rank_among(w, present)][threadIdx.x]);
}

// Finds the result four bits at a time, from the top, by counting the window's keys that start with the bits
// so far.
template <class Key>
DEVICE void search(const DirectFilterParams& p) {
  const Windows& w = p.windows;
  __shared__ u32 bins[16][DIRECT_THREADS];
  for_each_output(w, [&](u64 output) {
    const int top = 8 * w.element_bytes - 4;
    Key found = 0;
    u32 rank = 0;
    for (int shift = top; shift >= 0; shift -= 4) {
      for (u32 digit = 0; digit < 16; digit++) bins[digit][threadIdx.x] = 0;
      u32 present = 0;
      visit_window<Key>(p, output, [&](Key key, i64) {
        const Key digit = (key ^ found) >> shift;
        if (digit < 16) bins[digit][threadIdx.x]++;
        present += !Elements<Key>::is_skipped(w, key);
        return false;
      });
      if (shift == top) rank = rank_among(w, present);
      u32 digit = 0;
      while (digit < 15 && rank >= bins[digit][threadIdx.x]) rank -= bins[digit++][threadIdx.x];
      found |= Key{digit} << shift;
    }
    Elements<Key>::store(w, output, found);
  });
}

// Writes the index of each window's first element that holds its result.
template <class Key>
DEVICE void locate(const DirectFilterParams& p) {
  const Windows& w = p.windows;
  using E = Elements<Key>;
  for_each_output(w, [&](u64 output) {
    const Key result = E::key(
        w, E::with_bits(w, [&](auto bits) -> Key { return global<const decltype(bits)>(w.output)[output]; }));
    i64 first = -1;
    visit_window<Key>(p, output, [&](Key key, i64 index) {
      first = index;
      return key == result;
    });
    global<i64>(p.indices)[output] = first;
  });
}

template <class Key>
DEVICE void sort_windows(const DirectFilterParams& p) {
  for_each_output(p.windows, [&](u64 output) { sort_window<Key, MOST_LISTED_TAPS>(p, output); });
}

KERNEL_FOR_EACH_KEY(filter_direct_sort, DirectFilterParams, sort_windows, DIRECT_THREADS)
KERNEL_FOR_EACH_KEY(filter_direct_search, DirectFilterParams, search, DIRECT_THREADS)
KERNEL_FOR_EACH_KEY(filter_direct_locate, DirectFilterParams, locate, DIRECT_THREADS)

// A footprint travels in parameters, since a captured graph cannot read the caller's host memory later.
extern "C" __global__ void __launch_bounds__(DIRECT_THREADS) filter_direct_upload(PARAMS UploadParams p) {
  follow_previous_launch();
  for (u32 i = threadIdx.x; i < p.count; i += DIRECT_THREADS) global<u32>(p.to)[i] = p.words[i];
}
