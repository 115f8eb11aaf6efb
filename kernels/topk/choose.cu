// A warp or a block chooses a row's top k in shared memory. A short row is loaded whole. For a long one it
// starts from the chunks' best keys, and on each level loads only the k chunks that the level above chose.

#include "common/onchip.cuh"
#include "topk/best.cuh"
#include "topk/chunks.cuh"
#include "topk/results.cuh"

template <class Bits>
DEVICE void choose_rows(const ChooseParams& p) {
  using K = Keys<Bits>;
  for_each_row<Bits>(p.input, p.grouping, [&](const Crew<>& crew, u64 number, uint4* memory) {
    const auto row = Row<Bits>::of(p.input, number);
    const RowResults<Bits> results(p.results, p.input.order, row, number);
    results.pad(crew.rank(), crew.size);
    if (row.n == 0) return;

    // After the scratch: two lists of the chosen chunks, if there are levels, and the chosen positions.
    u32 depth = p.depth;
    const u32 list_length = depth ? p.results.k : 0;
    u32 *chunks = reinterpret_cast<u32*>(crew.end()), *next_chunks = chunks + list_length;
    u16* const chosen = reinterpret_cast<u16*>(next_chunks + list_length);
    // The top level is one chunk, number 0, of any length.
    u32 log_chunk = 31, chunk_count = 0;
    const auto index_at = [&](u32 position) {
      return chunk_count ? u64{chunks[position >> log_chunk]} << log_chunk | position & (1 << log_chunk) - 1
                         : position;
    };
    typename K::Key bound = K::LAST;
    for (;; depth--) {
      const auto source = level_of(p.levels, depth, row, number);
      KeySpan<Bits> keys{memory, u32(source.n)};
      if (chunk_count) {
        const u64 last = u64{chunks[chunk_count - 1]} << log_chunk;
        keys.count = (chunk_count - 1 << log_chunk) + lesser(source.n - last, u64{1} << log_chunk);
      }
      if (depth && !p.levels[depth - 1].address) {
        for (u32 tile = crew.rank() / 32; tile * LONGEST_CHUNK_PACKETS < row.packets();
             tile += crew.warps()) {
          best_of_chunks<LONGEST_CHUNK_PACKETS / 32>(row, p.input.order, p.levels[0].log_chunk, tile,
                                                     p.cached,
                                                     [&](u32 chunk, Bits key) { keys[chunk] = key; });
        }
      } else if (!p.grouping.side_by_side) {
        fetch(crew, source, keys, true, index_at);
      }
      crew.sync();
      const u32 k = lesser<u32>(p.results.k, keys.count);
      const auto least = keys.convert(crew, order_at(p.input, depth)).low;
      const Arrange how = depth              ? Arrange::BY_POSITION
                          : p.results.sorted ? Arrange::BY_RANK
                                             : Arrange::ANYHOW;
      const auto kth = Best<Bits>(crew, keys, k, chosen).choose(least, bound, how);
      if (depth == 0) {
        for (u32 i = crew.rank(); i < k; i += crew.size)
          results.write(i, keys[chosen[i]], index_at(chosen[i]));
        return;
      }
      for (u32 i = crew.rank(); i < k; i += crew.size) next_chunks[i] = index_at(chosen[i]);
      crew.sync();
      u32* const spare = chunks;
      chunks = next_chunks, next_chunks = spare;
      chunk_count = k, log_chunk = p.levels[depth - 1].log_chunk;
      if (k == p.results.k) bound = kth;
    }
  });
}

KERNEL_FOR_EACH_WIDTH(topk_choose, ChooseParams, choose_rows, 1024)
