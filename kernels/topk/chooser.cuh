// What the kernels share that choose a row's top k within one block: the choice, and writing it out.
#pragma once

#include "common/held.cuh"
#include "topk/arrange.cuh"
#include "topk/results.cuh"

// A group's shared memory: the stage, the panel, and the chosen positions. Sorting takes room for as many
// again.
template <class Bits, int PACKETS, int BINS, bool NAMED>
struct Chooser {
  using K = Keys<Bits>;
  using Key = typename K::Key;
  using S = Stage<Bits, PACKETS>;

  const S stage;
  const Panel<BINS, NAMED> panel;
  u16* const chosen = static_cast<u16*>(panel.end());

  DEVICE Chooser(uint4* memory, u32 threads, u32 key_bytes)
      : stage{memory}, panel(threads, memory + key_bytes / 16) {}

  // Lists the k best of the stage's values in `chosen`. No key of theirs is above `bound`, or above the
  // result.
  DEVICE Key choose(const Order& order, u32 count, u32 k, Key bound = K::LAST) const {
    panel.clear();
    const Held<Bits, PACKETS> held(stage, order, panel.rank(), count);
    // If k threads have keys, the worst of their best keys bounds the k-th.
    const bool by_bests = (k - 1) * S::RUN < count;
    const Key high = by_bests ? min(held.range.low, held.range.high) : held.range.high;
    const auto range = panel.enclose(held.range.low, high);
    const auto cut = held.narrow(panel, Cut<Key>{range.low, min(range.high, bound)}, k,
                                 [&](u32 rank) { return panel.judge(rank); });
    held.list(panel, cut, cut.is_clean(k), [&](u32, u32) { return k - cut.below; }, chosen);
    return cut.high;
  }

  // Writes a row's results: the k chosen values, of which the one at position i has index(i), and any
  // padding.
  template <class Index>
  DEVICE void write(const ChooseParams& p, const Row<Bits>& row, u64 number, u32 k, Index index) const {
    const RowResults<Bits> results(p.results, p.input.order, row, number);
    if (p.results.sorted && k > 1) {
#pragma unroll 1
      for (u32 i = panel.rank(); i < k; i += panel.size)
        stage[chosen[i]] = K::of(p.input.order, stage[chosen[i]]);
      arrange<Bits>(panel, stage, chosen, k, chosen + k);
#pragma unroll 1
      for (u32 i = panel.rank(); i < k; i += panel.size) results.write(i, stage[chosen[i]], index(chosen[i]));
    } else {
      results.store_all(
          panel.rank(), panel.size, k, [&](u32 i) { return stage[chosen[i]]; },
          [&](u32 i) { return index(chosen[i]); });
    }
    results.pad(panel.rank(), panel.size);
  }
};

template <class Bits, bool NAMED = false>
using LongChooser = Chooser<Bits, LONG_RUN_PACKETS<Bits>, LONG_RUN_BINS, NAMED>;
template <class Bits>
using ShortChooser = Chooser<Bits, SHORT_RUN_PACKETS<Bits>, SHORT_RUN_BINS, false>;
