// The blocks that hold a row together are a cluster, and read each other's histograms in shared memory.

#include "common/cluster.cuh"
#include "topk/together.cuh"

class ClusterBlocks : public GroupHistogram<LONG_RUN_BINS, false> {
  // What a block shows the others of one round's histogram. Rounds take turns with two of these, since the
  // others may still be reading the last.
  struct alignas(16) SharedSums {
    // How many keys each warp's bins hold.
    u16 of_warps[32];

    // The same for each thread with the earlier ones of its warp, and each bin with the earlier ones of its
    // thread.
    DEVICE u16* of_threads() { return reinterpret_cast<u16*>(this + 1); }
    DEVICE u16* of_bins() { return of_threads() + blockDim.x; }
    DEVICE SharedSums* next() {
      return reinterpret_cast<SharedSums*>(of_bins() + blockDim.x * LONG_RUN_BINS);
    }
  };
  static_assert(sizeof(SharedSums) == WARP_SUMS_BYTES && LONG_RUN_BINS == 8);

  // A count over all blocks, and over those before this one.
  struct Counts {
    u32 all = 0, earlier = 0;
  };

  const u32 blocks, part;
  u32 round = 0;

  // What the earlier blocks have below the range, and inside it.
  DEVICE u32& earlier_below() const { return header().counters[0]; }
  DEVICE u32& earlier_inside() const { return header().counters[1]; }

  DEVICE SharedSums* first_sums() const { return static_cast<SharedSums*>(GroupHistogram::end()); }

  DEVICE Counts add_up(const u16* own) const {
    Counts sums;
#pragma unroll
    for (u32 block = 0; block < MOST_CLUSTER_BLOCKS; block++) {
      const u32 count = load_from_block(own, block, block < blocks);
      sums.all += count;
      sums.earlier += block < part ? count : 0;
    }
    return sums;
  }

 public:
  const Group<> block = *this;

  DEVICE ClusterBlocks(const Sharing& sharing, void* scratch)
      : GroupHistogram(blockDim.x, scratch), blocks(sharing.blocks.value), part(blockIdx.x % sharing.blocks) {
    clear();
    if (threadIdx.x == 0) earlier_below() = 0;
    __syncthreads();
  }

  DEVICE void* end() const { return first_sums()->next()->next(); }

  // Finds the bin that holds a rank among the whole cluster's. Another block's memory serves few loads at a
  // time, so one warp does it: it finds the warp that has the key, then the thread, and then the bin.
  DEVICE const RankBin* find_bin(u32 /*keys*/, u32 rank) {
    SharedSums* const shown = round++ % 2 ? first_sums()->next() : first_sums();
    __syncthreads();
    u32 t[LONG_RUN_BINS];
    const u32 sum = take_totals(t), with_earlier = warp_sum_before(sum) + sum;
    reinterpret_cast<uint4*>(shown->of_bins())[threadIdx.x] = {t[0] | t[1] << 16, t[2] | t[3] << 16,
                                                               t[4] | t[5] << 16, t[6] | t[7] << 16};
    shown->of_threads()[threadIdx.x] = with_earlier;
    if (lane_id() == 31) shown->of_warps[warp_id()] = with_earlier;
    cluster_arrive_with_own_memory();
    cluster_wait();
    if (warp_id() == 0) {
      Counts before, inside;
      // Given running totals, finds the first that reaches the key.
      const auto choose = [&](const Counts& totals) {
        const u32 lane = find_lane(before.all + totals.all, rank);
        const auto at = [&](u32 i) {
          return Counts{__shfl_sync(ALL_LANES, totals.all, i), __shfl_sync(ALL_LANES, totals.earlier, i)};
        };
        const Counts previous = lane ? at(lane - 1) : Counts{}, up_to = at(lane);
        before = {before.all + previous.all, before.earlier + previous.earlier};
        inside = {up_to.all - previous.all, up_to.earlier - previous.earlier};
        return lane;
      };
      const Counts warps = add_up(shown->of_warps + lesser(lane_id(), blockDim.x / 32 - 1));
      const u32 warp =
          choose({warp_sum_before(warps.all) + warps.all, warp_sum_before(warps.earlier) + warps.earlier});
      const u32 thread = warp * 32 + choose(add_up(shown->of_threads() + warp * 32 + lane_id()));
      const u32 first_bin = thread * LONG_RUN_BINS;
      const u32 bin = first_bin + choose(add_up(shown->of_bins() + first_bin + lane_id() % LONG_RUN_BINS));
      if (lane_id() == 0) {
        header().found = {bin, before.all, inside.all};
        earlier_below() += before.earlier;
        earlier_inside() = inside.earlier;
      }
    }
    __syncthreads();
    return &header().found;
  }

  DEVICE Earlier earlier(u32, u32, u32) const {
    cluster_arrive_unordered();
    return {earlier_below(), earlier_inside()};
  }

  // No block may end while another reads its sums.
  DEVICE void finish() const { cluster_wait(); }
};

template <class Bits>
DEVICE void choose_rows(const TogetherParams& p) {
  constexpr int PACKETS = LONG_RUN_PACKETS<Bits>;
  ClusterBlocks blocks(p.sharing, dynamic_shared + blockDim.x * PACKETS);
  choose_together<Bits, PACKETS, true>(p, blocks, full_roster(p.sharing));
}

KERNEL_FOR_EACH_WIDTH(topk_cluster, TogetherParams, choose_rows, 1024)
