// The blocks that hold a row together meet in global memory, and so can be many.

#include "common/spread.cuh"
#include "topk/together.cuh"

struct SpreadBlocks : Spread {
  static constexpr u32 FEW_KEYS = 0;
  using Spread::Spread;

  DEVICE const RankBin* find_bin(u32 keys, u32 rank) {
    return Spread::find_bin(keys, 0, [&](u32) { return rank; });
  }

  DEVICE Earlier earlier(u32 part, u32 below, u32 inside) const {
    if (threadIdx.x == 0) post(part, below | inside << 16);
    const u32 counts = threadIdx.x < part ? await<u32>(threadIdx.x) : 0;
    __syncthreads();
    const u64 sums = block.sum(u64{counts >> 16} << 32 | counts & 0xffff);
    return {u32(sums), u32(sums >> 32)};
  }

  DEVICE void finish() const {}
};

template <class Bits, int PACKETS>
DEVICE void choose_rows(const TogetherParams& p) {
  SpreadBlocks blocks(p.sharing, dynamic_shared + blockDim.x * PACKETS);
  if (choose_together<Bits, PACKETS, true>(p, blocks, full_roster(p.sharing))) return;
  if (blocks.roster().has_this_block()) choose_together<Bits, PACKETS, false>(p, blocks, blocks.roster());
}

template <class Bits>
DEVICE void with_long_runs(const TogetherParams& p) {
  choose_rows<Bits, LONG_RUN_PACKETS<Bits>>(p);
}

template <class Bits>
DEVICE void with_short_runs(const TogetherParams& p) {
  choose_rows<Bits, SHORT_RUN_PACKETS<Bits>>(p);
}

EARLY_KERNEL_FOR_EACH_WIDTH(topk_spread_long, TogetherParams, with_long_runs, 1024, 1)
EARLY_KERNEL_FOR_EACH_WIDTH(topk_spread_short, TogetherParams, with_short_runs, 1024, 1)
