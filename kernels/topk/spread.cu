// The blocks that hold a row together are part of a cooperative launch, and so can be many.

#include "common/spread.cuh"
#include "topk/together.cuh"

struct SpreadBlocks : Spread {
  // Its first warp starts to load only after a trip to L2.
  static constexpr bool STARTS_LATE = true;

  using Spread::Spread;

  DEVICE Verdict judge(u32 keys, u32 k) {
    return Spread::judge(keys, 0, [&](u32) { return k; });
  }

  DEVICE Earlier earlier(u32 below, u32 inside) const {
    if (threadIdx.x == 0) post(below | inside << 16);
    const u32 counts = threadIdx.x < part ? await<u32>(threadIdx.x) : 0;
    __syncthreads();
    const u64 sums = block.sum(u64{counts >> 16} << 32 | counts & 0xffff);
    return {u32(sums), u32(sums >> 32)};
  }

  DEVICE void finish() const {}
};

template <class Bits>
DEVICE void with_long_runs(const TogetherParams& p) {
  choose_together<Bits, LONG_RUN_PACKETS<Bits>, SpreadBlocks>(p);
}

template <class Bits>
DEVICE void with_short_runs(const TogetherParams& p) {
  choose_together<Bits, SHORT_RUN_PACKETS<Bits>, SpreadBlocks>(p);
}

KERNEL_FOR_EACH_WIDTH(topk_spread_long, TogetherParams, with_long_runs, 1024)
KERNEL_FOR_EACH_WIDTH(topk_spread_short, TogetherParams, with_short_runs, 1024)
