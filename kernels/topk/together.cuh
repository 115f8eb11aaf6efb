// A large k of a row that several blocks hold. Each keeps a stretch of the row in registers and makes its own
// histograms, and all search their sum. Each then writes its part of the result.
#pragma once

#include "common/stretch.cuh"
#include "topk/results.cuh"

// What the blocks before this one have below the range, and inside it.
struct Earlier {
  u32 below, inside;
};

// `Blocks` is how they tell each other, and settles up to FEW_KEYS candidates without a histogram. Returns
// false if it found some blocks absent.
template <class Bits, int PACKETS, bool ALL_CAME, class Blocks>
DEVICE bool choose_together(const TogetherParams& p, Blocks& blocks, Roster roster) {
  using K = Keys<Bits>;

  const u32 number = blockIdx.x / p.sharing.blocks;
  Stretch<Bits, PACKETS, ALL_CAME> stretch(p.input, number, p.sharing, roster);
  const auto& own_keys = stretch.keys;
  const u32 k = lesser<u32>(p.results.k, stretch.row.n);
  if (k == 0) follow_previous_launch();

  CandidateRange<typename K::Key> range{0, K::LAST};
  while (k && !range.is_final(k)) {
    if constexpr (Blocks::FEW_KEYS > 0) {
      if (range.inside <= Blocks::FEW_KEYS) {
        range = blocks.settle(stretch, range, k);
        break;
      }
    }
    u32 keys = 0;
    stretch.for_each([&] {
      own_keys.count_in(blocks, range);
      keys += own_keys.with_padding();
    });
    const RankBin* const found = blocks.find_bin(keys, k - 1 - range.below);
    if (!found) return false;
    range = own_keys.narrowed(range, blocks.bin_count(), *found);
  }

  const RowResults<Bits> results(p.results, p.input.order, stretch.row, number);
  u16* const chosen = static_cast<u16*>(blocks.end());
  stretch.for_each([&] {
    u32 place = 0;
    const auto room_for = [&](u32 below, u32 inside) {
      const Earlier earlier = blocks.earlier(stretch.part, below, inside);
      const u32 room = k - range.below, earlier_ties = lesser(earlier.inside, room);
      place = earlier.below + earlier_ties;
      return room - earlier_ties;
    };
    const u32 taken = k ? own_keys.list(blocks.block, range, range.is_clean(k), room_for, chosen) : 0;
    const auto value = [&](u32 i) { return stretch.stage[chosen[i - place]]; };
    const auto index = [&](u32 i) { return stretch.start + chosen[i - place]; };
    if (p.entries.keys) {
      for (u32 i = place + threadIdx.x; i < place + taken; i += blockDim.x)
        results.keep(p.entries, i, K::of(p.input.order, value(i)), index(i));
    } else {
      results.store_all(place + threadIdx.x, blockDim.x, place + taken, value, index);
    }
    results.pad(stretch.part * blockDim.x + threadIdx.x, p.sharing.blocks.value * blockDim.x);
  });
  if (k) blocks.finish();
  return true;
}
