// A block for a long row. It starts from the top level of the chunks' best keys, and on each level below
// loads only the k chunks that the level above chose.

#include "topk/chooser.cuh"
#include "topk/chunks.cuh"

template <class Bits, class Chooser>
DEVICE void descend(const ChooseParams& p, const Chooser& chooser, u64 number) {
  const auto row = Row<Bits>::of(p.input, number);
  const u32 wanted = p.results.k;
  // Two lists of the chosen chunks follow the room for the chosen positions.
  u32* const lists = reinterpret_cast<u32*>(chooser.chosen) + p.most_chosen;
  u32 depth = p.depth, k = 0, listed = 0, log_chunk = p.levels[0].log_chunk;
  const auto chosen_chunks = [&] { return InChunks{lists + depth % 2 * wanted, log_chunk}; };
  const auto top = level_of(p.levels, depth, row, number);
  // The steps above wait for the parameters and for their own code, which overlaps the previous launch.
  follow_previous_launch();
  if (row.n) {
    if (p.levels[0].address) {
      chooser.stage.fetch_aligned(top.address, threadIdx.x, top.n, InOrder{});
    } else {
      for (u32 tile = warp_id(); tile * LONGEST_CHUNK_PACKETS < row.packets(); tile += blockDim.x / 32) {
        best_of_chunks<LONGEST_CHUNK_PACKETS / 32>(row, p.input.order, log_chunk, tile, p.cached,
                                                   [&](u32 chunk, Bits key) { chooser.stage[chunk] = key; });
      }
      __syncthreads();
    }
    auto bound = Keys<Bits>::LAST;
    for (u32 count = top.n;;) {
      k = lesser(wanted, count);
      const u32 most = depth ? wanted : p.results.sorted ? p.most_chosen : 0;
      const auto choice = chooser.choose(order_at(p.input, depth), count, k, bound, most);
      listed = choice.count;
      if (depth == 0) break;
      if (k == wanted) bound = choice.bound;
      u32* const next = lists + (depth - 1) % 2 * wanted;
#pragma unroll 1
      for (u32 i = threadIdx.x; i < k; i += blockDim.x)
        next[i] = depth == p.depth ? chooser.chosen[i] : chosen_chunks()(chooser.chosen[i]);
      __syncthreads();
      const auto level = level_of(p.levels, --depth, row, number);
      log_chunk = p.levels[depth].log_chunk;
      count = (k - 1 << log_chunk) + lesser(level.n - (u64{next[k - 1]} << log_chunk), u64{1} << log_chunk);
      chooser.stage.fetch(level, threadIdx.x, count, chosen_chunks());
    }
  }
  chooser.write(p, row, number, k, listed, chosen_chunks());
}

template <class Bits, class Chooser>
DEVICE void block_for_each_row(const ChooseParams& p) {
  const Chooser chooser(dynamic_shared, blockDim.x, p.grouping.key_bytes);
  for (u64 number = blockIdx.x; number < p.input.rows; number += gridDim.x) {
    descend<Bits>(p, chooser, number);
    __syncthreads();
  }
}

template <class Bits>
DEVICE void with_long_runs(const ChooseParams& p) {
  block_for_each_row<Bits, LongChooser<Bits>>(p);
}

template <class Bits>
DEVICE void with_short_runs(const ChooseParams& p) {
  block_for_each_row<Bits, ShortChooser<Bits>>(p);
}

EARLY_KERNEL_FOR_EACH_WIDTH(topk_descend_long, ChooseParams, with_long_runs, 1024)
EARLY_KERNEL_FOR_EACH_WIDTH(topk_descend_short, ChooseParams, with_short_runs, 1024)
