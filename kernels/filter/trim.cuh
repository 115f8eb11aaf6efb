// The windows of a stretch of n outputs along a line share all but their n - 1 first or last values. Of that
// shared middle, only n + 1 neighbouring ranks can be an answer or its lower neighbour. So a long window is
// trimmed to those.
//
// A stretch finds them in the input, or among the ranks that a longer stretch around it has kept.
#pragma once

#include "filter/order.cuh"

template <class Key>
struct Stretch {
  using E = Elements<Key>;

  const WaveletFilterParams& p;
  const Windows& w;
  // The line's number, and the first output along it.
  u64 line, first;
  Image image;
  // One less than the outputs.
  u32 edge;

  DEVICE Stretch(const WaveletFilterParams& p, u64 number) : p(p), w(p.windows) {
    const Division split = divide(number, p.own.along);
    line = split.quotient;
    first = split.remainder * p.own.outputs.value;
    image = image_at(w, line);
    edge = lesser(p.own.outputs.value, w.axes[0].extent.value - first) - 1;
  }

  DEVICE u32 kept() const { return edge + 2; }

  // Place 0 is the start of the first window.
  DEVICE u64 address_of(u32 place) const {
    return step_along(image.input, w.axes[0], i64(first + place) - w.axes[0].before);
  }

  // How many values of an output's window lie before the line's start, if they are left out and are no NaNs.
  DEVICE u32 missing(u32 output) const {
    return w.min_count && !w.skips_nan ? greater<i64>(i64{w.axes[0].before} - i64(first + output), 0) : 0;
  }

  // Where the stretch with this number along the line keeps its ranks.
  DEVICE u64 ranks_of(const Stretches& all, u64 number) const {
    const u64 line_length = w.axes[0].extent.value + all.along.value;
    return all.ranks + (line * line_length + number * (all.outputs.value + 1)) * w.element_bytes;
  }

  // Calls keep(i, key) for each of the kept ranks, in any order. A later call for the same i counts.
  template <class Keep>
  DEVICE Trimmed trim(u32* bins, Keep keep) const {
    // The candidates are `front` values from the middle's start, `fresh - front` from its end, and the outer
    // ranks.
    u32 front = w.count - edge, fresh = front, candidates = front;
    Trimmed outer{0, 0};
    u64 outer_ranks = 0;
    if (p.outer.ranks) {
      const Division split = divide(first, p.outer.outputs);
      const u32 outer_edge =
          lesser(p.outer.outputs.value, w.axes[0].extent.value - first + split.remainder) - 1;
      fresh = outer_edge - edge;
      front = fresh - split.remainder;
      candidates = fresh + outer_edge + 2;
      outer = global<const Trimmed>(p.outer.trimmed)[line * p.outer.along.value + split.quotient];
      outer_ranks = ranks_of(p.outer, split.quotient);
    }
    const auto candidate = [&](u32 i) {
      if (i >= fresh) return outer_ranks + u64{i - fresh} * w.element_bytes;
      return address_of(i < front ? edge + i : w.count - fresh + i);
    };
    const auto each_key = [&](auto visit) { visit_keys<Key>(w, 0, candidates, candidate, visit); };

    __shared__ u32 skipped, gathered;
    if (threadIdx.x == 0) {
      skipped = outer.skipped;
      gathered = 0;
    }
    __syncthreads();
    if (w.skips_nan) {
      u32 own = 0;
      visit_keys<Key>(w, 0, fresh, candidate, [&](Key key, u32) { own += key == E::last(w); });
      if (own) atomicAdd(&skipped, own);
      __syncthreads();
    }
    // No window has more values that take part, nor a higher rank.
    const u32 most_present = w.count - skipped - missing(edge);
    const u32 highest = lesser(greater(rank_among(w, most_present), kept() - 1), w.count - edge - 1);
    const u32 lowest = highest + 1 - kept();
    RankedKey<Key> low{}, high{};
#pragma unroll 1
    for (int i = 0; i < 2; i++) {
      low = high;
      high = key_of_rank<Key>((i ? highest : lowest) - outer.below, w.element_bytes, bins, each_key);
    }
    // The two end keys fill what those between them leave.
    for (u32 i = threadIdx.x; i < kept(); i += blockDim.x)
      keep(i, lowest - outer.below + i < high.below ? low.key : high.key);
    __syncthreads();
    each_key([&](Key key, u32) {
      if (key > low.key && key < high.key) keep(lesser(atomicAdd(&gathered, 1), kept() - 1), key);
    });
    return {lowest, skipped};
  }
};
