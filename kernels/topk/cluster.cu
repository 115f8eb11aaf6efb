// The blocks that hold a row together are a cluster, and read each other's histograms in shared memory.

#include "common/cluster.cuh"
#include "topk/together.cuh"

// The keys before some bins, and up to their end.
struct Totals {
  u32 before, up_to;

  DEVICE bool hold(u32 rank) const { return before <= rank && rank < up_to; }
};

// A warp's copy of 32 neighbouring running totals from each block. A lane has eight, all of one block.
class Window {
  static_assert(MOST_CLUSTER_BLOCKS == 8);
  uint4 packet;
  u32 previous;

 public:
  DEVICE Window(const u16* totals, u32 first, u32 blocks) {
    const u32 block = lesser(lane_id() % 8, blocks - 1);
    // Without a branch, both loads fly together.
    previous = load_from_block(totals + (first ? first - 1 : 0), block) * (first != 0);
    packet = load_from_block(reinterpret_cast<const uint4*>(totals + first) + lane_id() / 8, block);
  }

  // Lane i gets the i-th totals, summed over the first `blocks`.
  DEVICE Totals add_up(u32 blocks) const {
    const uint4 own = lane_id() % 8 < blocks ? packet : uint4{};
    u32 sums[8];
#pragma unroll
    for (int i = 0; i < 8; i++) sums[i] = Keys<u16>::lane(own, i);
    // Two lanes each take half of the places that they share.
#pragma unroll
    for (int half = 4; half; half /= 2) {
#pragma unroll
      for (int i = 0; i < half; i++) {
        const bool upper = lane_id() & half;
        const u32 kept = upper ? sums[half + i] : sums[i], given = upper ? sums[i] : sums[half + i];
        sums[i] = kept + __shfl_xor_sync(ALL_LANES, given, half);
      }
    }
    const u32 start = warp_sum(lane_id() < blocks ? previous : 0);
    const u32 before = __shfl_up_sync(ALL_LANES, sums[0], 1);
    return {lane_id() ? before : start, sums[0]};
  }
};

class ClusterBlocks : public GroupHistogram<LONG_RUN_BINS, false> {
  static_assert(LONG_RUN_BINS == 8);

  const u32 blocks, part;
  u32 round = 0;

  // What the earlier blocks have below the range, and inside it.
  DEVICE u32& earlier_below() const { return header().counters[0]; }
  DEVICE u32& earlier_inside() const { return header().counters[1]; }

  // What a block shows the others of a round's histogram: the running total at each bin, and then at each
  // 32nd. Rounds take turns with two of these, since the others may still be reading the last.
  DEVICE u16* shown(u32 turn) const {
    return static_cast<u16*>(GroupHistogram::end()) + turn * (bin_count() + bin_count() / 32);
  }

 public:
  static constexpr u32 FEW_KEYS = 32;
  const Group<> block = *this;

  DEVICE ClusterBlocks(const Sharing& sharing, void* scratch)
      : GroupHistogram(blockDim.x, scratch), blocks(sharing.blocks.value), part(blockIdx.x % sharing.blocks) {
    clear();
    if (threadIdx.x == 0) earlier_below() = 0;
    __syncthreads();
  }

  DEVICE void* end() const { return shown(2); }

  // Finds the bin that holds a rank among the whole cluster's. Another block's memory serves few loads at a
  // time, so a few warps search every 32nd total, and the one that has the rank then searches 32 bins.
  DEVICE const RankBin* find_bin(u32 /*keys*/, u32 rank) {
    u16 *const fine = shown(round++ % 2), *const coarse = fine + bin_count();
    const auto sums = take_sums();
    const auto pair = [&](int i) {
      return (sums.totals[i] | sums.totals[i + 1] << 16) + sums.start * 0x10001;
    };
    reinterpret_cast<uint4*>(fine)[threadIdx.x] = {pair(0), pair(2), pair(4), pair(6)};
    if (threadIdx.x % 4 == 3) coarse[threadIdx.x / 4] = sums.end();
    cluster_arrive_with_own_memory();
    cluster_wait();
    if (threadIdx.x < bin_count() / 32) {
      const bool holds = Window(coarse, warp_id() * 32, blocks).add_up(blocks).hold(rank);
      if (const u32 holder = __ballot_sync(ALL_LANES, holds)) {
        const u32 first = (warp_id() * 32 + bit_width(holder) - 1) * 32;
        const Window window(fine, first, blocks);
        const Totals all = window.add_up(blocks), earlier = window.add_up(part);
        if (all.hold(rank)) {
          header().found = {first + lane_id(), all.before, all.up_to - all.before};
          earlier_below() += earlier.before;
          earlier_inside() = earlier.up_to - earlier.before;
        }
      }
    }
    __syncthreads();
    return &header().found;
  }

  // Narrows a range of a few keys to the k-th, by comparing them. That is quicker than another histogram.
  template <class Stretch, class Key>
  DEVICE CandidateRange<Key> settle(const Stretch& stretch, const CandidateRange<Key>& range, u32 k) const {
    // It lies in the empty bins. Each block fills the slots after the earlier blocks', and leaves the rest 0.
    struct Few {
      Key keys[FEW_KEYS];
      u32 own;
      CandidateRange<Key> settled;
    };
    Few& few = *reinterpret_cast<Few*>(bins);
    const u32 first = earlier_inside();
    stretch.for_each_key_in(range, [&](Key key) { few.keys[first + atomicAdd(&few.own, 1)] = key; });
    cluster_arrive_with_own_memory();
    cluster_wait();
    if (warp_id() == 0) {
      Key key = 0;
#pragma unroll
      for (u32 i = 0; i < MOST_CLUSTER_BLOCKS; i++)
        key |= load_from_block(few.keys + lane_id(), lesser(i, blocks - 1));
      u32 less = 0, equal = 0;
      for (u32 i = 0; i < range.inside; i++) {
        const Key other = __shfl_sync(ALL_LANES, key, i);
        less |= u32{other < key} << i;
        equal |= u32{other == key} << i;
      }
      const u32 below = range.below + count_bits(less), inside = count_bits(equal);
      const u32 earlier = (u64{1} << first) - 1;
      // The last of its ties speaks for the k-th key.
      if (below < k && k <= below + inside && lane_id() == bit_width(equal) - 1) {
        few.settled = {key, key, below, inside};
        earlier_below() += count_bits(less & earlier);
        earlier_inside() = count_bits(equal & earlier);
      }
    }
    __syncthreads();
    return few.settled;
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
  __builtin_assume(blockDim.x >= LEAST_CLUSTER_THREADS);
  ClusterBlocks blocks(p.sharing, dynamic_shared + blockDim.x * PACKETS);
  choose_together<Bits, PACKETS, true>(p, blocks, full_roster(p.sharing));
}

KERNEL_FOR_EACH_WIDTH(topk_cluster, TogetherParams, choose_rows, 1024)
