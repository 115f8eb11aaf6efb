// A large k of a row that several blocks hold. Each keeps a stretch of the row in registers and makes its own
// histograms, and all search their sum. Each then writes its part of the result.
#pragma once

#include "common/held.cuh"
#include "topk/results.cuh"

// What the blocks before this one have below the cut, and inside it.
struct Earlier {
  u32 below, inside;
};

// `Blocks` is how they tell each other.
template <class Bits, int PACKETS, class Blocks>
DEVICE void choose_together(const TogetherParams& p) {
  using K = Keys<Bits>;

  const Stage<Bits, PACKETS> stage{dynamic_shared};
  const u32 number = blockIdx.x / p.sharing.blocks;
  const auto row = Row<Bits>::of(p.input, number);
  const u32 part = blockIdx.x % p.sharing.blocks, start = part * p.sharing.stretch;
  const Row<Bits> stretch = row.stretch(start, p.sharing.stretch);
  const u32 k = lesser<u32>(p.results.k, row.n), count = stretch.n;
  if (Blocks::STARTS_LATE && threadIdx.x == 0) stretch.prefetch();
  Blocks blocks(p.sharing, dynamic_shared + blockDim.x * PACKETS);
  u16* const chosen = static_cast<u16*>(blocks.end());
  stage.fetch(stretch, threadIdx.x, count, InOrder{});
  const Held<Bits, PACKETS> held(stage, p.input.order, threadIdx.x, count);
  blocks.begin();
  u32 place = 0, taken = 0;
  if (k) {
    const auto cut = held.narrow(blocks, Cut<typename K::Key>{0, K::LAST}, k,
                                 [&](u32 rank) { return blocks.judge(held.with_padding(), rank); });
    const auto room_for = [&](u32 below, u32 inside) {
      const Earlier earlier = blocks.earlier(below, inside);
      const u32 room = k - cut.below, earlier_ties = lesser(earlier.inside, room);
      place = earlier.below + earlier_ties;
      return room - earlier_ties;
    };
    taken = held.list(blocks.block, cut, cut.is_clean(k), room_for, chosen);
  }
  const RowResults<Bits> results(p.results, p.input.order, row, number);
  const auto value = [&](u32 i) { return stage[chosen[i - place]]; };
  const auto index = [&](u32 i) { return start + chosen[i - place]; };
  if (p.entries.keys) {
    for (u32 i = place + threadIdx.x; i < place + taken; i += blockDim.x)
      results.keep(p.entries, i, K::of(p.input.order, value(i)), index(i));
  } else {
    results.store_all(place + threadIdx.x, blockDim.x, place + taken, value, index);
  }
  results.pad(part * blockDim.x + threadIdx.x, p.sharing.blocks.value * blockDim.x);
  if (k) blocks.finish();
}
