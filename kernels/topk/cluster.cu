// A large k of a row that a cluster of blocks can hold. Each block keeps a stretch of the row in registers
// and makes its own histograms, and all search their sum. Each then writes its part of the result.

#include "common/cluster.cuh"
#include "topk/held.cuh"
#include "topk/results.cuh"

using ClusterPanel = Panel<LONG_RUN_BINS, false>;

// What a block shows the others of one round's histogram. Rounds take turns with two of these, since the
// others may still be reading the last.
struct Sheet {
  // From each block, how many keys each of its warps' bins hold.
  u16 of_warps[MOST_CLUSTER_BLOCKS][32];

  // For each bin, how many keys are in it or in an earlier one of the same warp.
  DEVICE u16* totals() { return reinterpret_cast<u16*>(this + 1); }
  DEVICE Sheet* next() { return reinterpret_cast<Sheet*>(totals() + blockDim.x * LONG_RUN_BINS); }
};
static_assert(sizeof(Sheet) == SHEET_BYTES && LONG_RUN_BINS == 8);

// A count over all blocks, and over those before this one.
struct Counts {
  u32 all = 0, earlier = 0;

  DEVICE void add(u32 count, bool is_earlier) { all += count, earlier += is_earlier ? count : 0; }
};

// Finds the bin of the k-th key among the whole cluster's: first the warp that has it, and then, with a
// thread for each of that warp's bins, the bin.
DEVICE Verdict judge_together(const ClusterPanel& panel, Sheet* sheet, u32 blocks, u32 part, u32 k) {
  constexpr u32 WARP_BINS = 32 * LONG_RUN_BINS;
  __syncthreads();
  u32 t[LONG_RUN_BINS];
  const u32 sum = panel.take_totals(t), before_lane = warp_sum_before(sum), both = before_lane * 0x10001;
  reinterpret_cast<uint4*>(sheet->totals())[threadIdx.x] = {
      t[0] + (t[1] << 16) + both, t[2] + (t[3] << 16) + both, t[4] + (t[5] << 16) + both,
      t[6] + (t[7] << 16) + both};
  const u16 of_warp = __shfl_sync(ALL_LANES, before_lane + sum, 31);
  if (lane_id() < blocks) store_to_block(&sheet->of_warps[part][warp_id()], lane_id(), of_warp);
  cluster_arrive();
  cluster_wait();
  auto& header = panel.header();
  if (threadIdx.x < WARP_BINS) {
    const u32 lane = lesser(lane_id(), blockDim.x / 32 - 1);
    Counts warps, before, up_to;
#pragma unroll
    for (u32 block = 0; block < MOST_CLUSTER_BLOCKS; block++)
      warps.add(block < blocks ? sheet->of_warps[block][lane] : 0, block < part);
    const u32 start = warp_sum_before(warps.all);
    const u32 warp = __ffs(__ballot_sync(ALL_LANES, start + warps.all >= k)) - 1;
    const u16* const mine = sheet->totals() + warp * WARP_BINS + threadIdx.x;
#pragma unroll
    for (u32 block = 0; block < MOST_CLUSTER_BLOCKS; block++) {
      before.add(load_from_block(mine - 1, block, block < blocks), block < part);
      up_to.add(load_from_block(mine, block, block < blocks), block < part);
    }
    if (threadIdx.x == 0) before.all = before.earlier = 0;
    const u32 all = __shfl_sync(ALL_LANES, start, warp),
              earlier = warp_sum(lane_id() < warp ? warps.earlier : 0);
    if (all + before.all < k && k <= all + up_to.all) {
      header.verdict = {warp * WARP_BINS + threadIdx.x, all + before.all, up_to.all - before.all};
      header.earlier_below += earlier + before.earlier,
          header.earlier_inside = up_to.earlier - before.earlier;
    }
  }
  __syncthreads();
  return header.verdict;
}

template <class Bits>
DEVICE void choose_together(const ClusterParams& p) {
  using K = Keys<Bits>;
  constexpr int PACKETS = LONG_RUN_PACKETS<Bits>;
  const Stage<Bits, PACKETS> stage{dynamic_shared};
  const ClusterPanel panel(blockDim.x, dynamic_shared + blockDim.x * PACKETS);
  Sheet* const sheets[2] = {static_cast<Sheet*>(panel.end()), static_cast<Sheet*>(panel.end())->next()};
  u16* const chosen = reinterpret_cast<u16*>(sheets[1]->next());
  const u32 number = blockIdx.x / p.blocks, part = blockIdx.x % p.blocks;
  const auto row = Row<Bits>::of(p.input, number);
  const u32 start = part * p.stretch, n = row.n, count = lesser(n - lesser(start, n), p.stretch);
  const u32 k = lesser<u32>(p.results.k, n);
  u32 place = 0, taken = 0;
  if (k) {
    // No block may be written to before it has started.
    cluster_arrive_unordered();
    panel.clear();
    if (threadIdx.x == 0) panel.header().earlier_below = 0;
    const u64 address = row.address + start * p.input.reduced.strides[0];
    stage.fetch(Row<Bits>{address, count, row.layout}, threadIdx.x, count, InOrder{});
    const Held<Bits, PACKETS> held(stage, p.input.order, threadIdx.x, count);
    __syncthreads();
    cluster_wait();
    u32 round = 0;
    const auto cut = held.narrow(panel, Cut<typename K::Key>{0, K::LAST}, k, [&](u32 rank) {
      return judge_together(panel, round++ % 2 ? sheets[1] : sheets[0], p.blocks.value, part, rank);
    });
    cluster_arrive_unordered();
    const u32 room = k - cut.below, earlier_ties = lesser(panel.header().earlier_inside, room);
    place = panel.header().earlier_below + earlier_ties;
    taken = held.list(panel, cut, cut.is_clean(k), room - earlier_ties, chosen);
  }
  const RowResults<Bits> results(p.results, p.input.order, row, number);
  const auto value = [&](u32 i) { return stage[chosen[i - place]]; };
  const auto index = [&](u32 i) { return start + chosen[i - place]; };
  if (p.entries.keys) {
    for (u32 i = place + threadIdx.x; i < place + taken; i += blockDim.x)
      results.write_or_keep(p.entries, i, K::of(p.input.order, value(i)), index(i));
  } else {
    results.store_all(place + threadIdx.x, blockDim.x, place + taken, value, index);
  }
  results.pad(part * blockDim.x + threadIdx.x, p.blocks.value * blockDim.x);
  // No block may end while another reads its totals.
  if (k) cluster_wait();
}

KERNEL_FOR_EACH_WIDTH(topk_cluster, ClusterParams, choose_together, 1024)
