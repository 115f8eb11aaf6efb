// What the kernels share that choose a row's top k within one block: the choice, and writing it out.
#pragma once

#include "common/thread_keys.cuh"
#include "topk/arrange.cuh"
#include "topk/results.cuh"

// A group's shared memory: the stage, the histogram, and the chosen positions. Sorting takes room for as many
// again.
template <class Bits, int PACKETS, int BINS, bool NAMED>
struct Chooser {
  using K = Keys<Bits>;
  using Key = typename K::Key;
  using S = Stage<Bits, PACKETS>;

  const S stage;
  const GroupHistogram<BINS, NAMED> histogram;
  u16* const chosen = static_cast<u16*>(histogram.end());

  DEVICE Chooser(uint4* memory, u32 threads, u32 key_bytes)
      : stage{memory}, histogram(threads, memory + key_bytes / 16) {}

  struct Choice {
    // No chosen key is above it.
    Key bound;
    u32 count;
  };

  // Each full warp finds a key that its share of k threads reach with their best keys. Unless the best values
  // crowd in a few threads, not many more than k are within the worst of those.
  DEVICE Key bound_from_threads(Key best, u32 count, u32 k) const {
    const u32 warps = greater(count / (32 * S::RUN), 1u), share = ceil_div(k, warps);
    if (2 * share > lesser(count / S::RUN, 32u)) return K::LAST;
    const Key reached = __shfl_sync(ALL_LANES, warp_sort(best), share - 1);
    return ~histogram.least(histogram.rank() / 32 < warps ? ~reached : ~Key{0});
  }

  // Lists the k best of the stage's values in `chosen`. No key of theirs is above `bound`. If at most `most`
  // keys are within that, it lists them all instead, which is quicker. FINDS_BOUND is for a caller that has
  // none.
  template <bool FINDS_BOUND = false>
  DEVICE Choice choose(const Order& order, u32 count, u32 k, Key bound = K::LAST, u32 most = 0) const {
    const ThreadKeys<Bits, PACKETS> own_keys(stage, order, histogram.rank(), count);
    if (FINDS_BOUND && most) bound = bound_from_threads(own_keys.range().low, count, k);
    if (most && bound < K::LAST) {
      if (const u32 all = own_keys.list_up_to(histogram, bound, most, chosen); all <= most)
        return {bound, all};
    }
    histogram.clear();
    // If k threads have keys, the worst of their best keys bounds the k-th. For a few times as many results
    // that is still likely, since some thread has none of them.
    const u32 threads = ceil_div(count, S::RUN);
    const bool is_sure = k <= threads;
    const bool is_likely = 6 * k <= count && 3 * k + 6 * threads <= 2 * threads * bit_width(threads);
    const auto mine = own_keys.range();
    auto range = histogram.enclose(mine.low, is_sure || is_likely ? min(mine.low, mine.high) : mine.high);
    if (is_likely && !is_sure && range.low == range.high) range.high = K::LAST;
    const auto candidates =
        own_keys.narrow(histogram, CandidateRange<Key>{range.low, min(range.high, bound)}, k);
    own_keys.list(
        histogram, candidates, candidates.is_clean(k), [&](u32, u32) { return k - candidates.below; },
        chosen);
    return {candidates.high, k};
  }

  // Writes a row's results: the best k of `count` chosen values, of which the one at position i has index(i),
  // and any padding. Only sorting can leave some out.
  template <class Index>
  DEVICE void write(const ChooseParams& p, const Row<Bits>& row, u64 number, u32 k, u32 count,
                    Index index) const {
    const RowResults<Bits> results(p.results, p.input.order, row, number);
    if (p.results.sorted && count > 1) {
#pragma unroll 1
      for (u32 i = histogram.rank(); i < count; i += histogram.size)
        stage[chosen[i]] = K::of(p.input.order, stage[chosen[i]]);
      arrange<Bits>(histogram, stage, chosen, count, chosen + count);
#pragma unroll 1
      for (u32 i = histogram.rank(); i < k; i += histogram.size)
        results.write(i, stage[chosen[i]], index(chosen[i]));
    } else {
      results.store_all(
          histogram.rank(), histogram.size, k, [&](u32 i) { return stage[chosen[i]]; },
          [&](u32 i) { return index(chosen[i]); });
    }
    results.pad(histogram.rank(), histogram.size);
  }
};

template <class Bits, bool NAMED = false>
using LongChooser = Chooser<Bits, LONG_RUN_PACKETS<Bits>, LONG_RUN_BINS, NAMED>;
template <class Bits>
using ShortChooser = Chooser<Bits, SHORT_RUN_PACKETS<Bits>, SHORT_RUN_BINS, false>;
