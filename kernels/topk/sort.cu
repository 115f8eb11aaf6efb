// Sorts more results than one block can hold. They arrive in the row's order. Blocks sort tiles of them, and
// each further pass merges pairs of runs, stably.

#include "topk/arrange.cuh"
#include "topk/results.cuh"

template <class Bits>
struct Sorter {
  const SortParams& p;
  u64 first, count;
  Row<Bits> row;
  RowResults<Bits> results;

  DEVICE Sorter(const SortParams& p, u64 number)
      : p(p),
        first(number * p.results.k),
        row(Row<Bits>::of(p.input, number)),
        results(p.results, p.input.order, row, number) {
    count = lesser(p.results.k, row.n);
  }

  DEVICE Bits key(u64 i) const { return global<const Bits>(p.from.keys)[first + i]; }

  DEVICE void move(u64 from, u64 to, Bits key) const {
    const u64 index = p.results.wide_indices ? global<const u64>(p.from.indices)[first + from]
                                             : global<const u32>(p.from.indices)[first + from];
    if (!p.to.keys) return results.write(to, key, index);
    global<Bits>(p.to.keys)[first + to] = key;
    store_index(p.to.indices, p.results.wide_indices, first + to, index);
  }

  // Calls body(sorter, the tile's start, its length) for each of this block's tiles.
  template <class Body>
  static DEVICE void for_each_tile(const SortParams& p, Body body) {
    for (u64 work = blockIdx.x; work < p.input.rows * p.tiles.value; work += gridDim.x) {
      const auto [number, tile] = divide(work, p.tiles);
      const Sorter sorter(p, number);
      if (tile * SORT_TILE < sorter.count)
        body(sorter, tile * SORT_TILE, lesser<u64>(sorter.count - tile * SORT_TILE, SORT_TILE));
      __syncthreads();
    }
  }
};

template <class Bits>
DEVICE void sort_tiles(const SortParams& p) {
  constexpr u32 SCRATCH_BYTES =
      SORT_THREADS * LONG_RUN_BINS * 4 + SCRATCH_HEADER_BYTES + SORT_THREADS / 32 * SCRATCH_WARP_BYTES;
  __shared__ uint4 scratch[SCRATCH_BYTES / 16];
  __shared__ Bits keys[SORT_TILE];
  __shared__ u16 positions[SORT_TILE], spare[SORT_TILE];
  const GroupHistogram<LONG_RUN_BINS, false> histogram(SORT_THREADS, scratch);
  Sorter<Bits>::for_each_tile(p, [&](const Sorter<Bits>& sorter, u64 start, u32 count) {
    for (u32 i = threadIdx.x; i < count; i += blockDim.x) keys[i] = sorter.key(start + i), positions[i] = i;
    arrange<Bits>(histogram, keys, positions, count, spare);
    for (u32 i = threadIdx.x; i < count; i += blockDim.x)
      sorter.move(start + positions[i], start + i, keys[positions[i]]);
  });
}

// An entry moves up by the number of entries of the other run that precede it.
template <class Bits>
DEVICE void merge_runs(const SortParams& p) {
  __shared__ u64 ends[2];
  Sorter<Bits>::for_each_tile(p, [&](const Sorter<Bits>& sorter, u64 start, u32 count) {
    const u64 own = start & ~(p.run - 1), other = own ^ p.run;
    const auto preceding = [&](Bits key, u64 low, u64 high) {
      while (low < high) {
        const u64 middle = (low + high) / 2;
        const Bits rival = sorter.key(other + middle);
        if (rival < key || (rival == key && other < own)) {
          low = middle + 1;
        } else {
          high = middle;
        }
      }
      return low;
    };
    // The tile's first and last entries narrow the search for the rest.
    if (threadIdx.x < 2) {
      const u64 length = other < sorter.count ? lesser(sorter.count - other, p.run) : 0;
      ends[threadIdx.x] = preceding(sorter.key(start + threadIdx.x * (count - 1)), 0, length);
    }
    __syncthreads();
    for (u32 i = threadIdx.x; i < count; i += blockDim.x) {
      const Bits key = sorter.key(start + i);
      sorter.move(start + i, lesser(own, other) + (start + i - own) + preceding(key, ends[0], ends[1]), key);
    }
  });
}

KERNEL_FOR_EACH_WIDTH(topk_sort_tiles, SortParams, sort_tiles, SORT_THREADS)
KERNEL_FOR_EACH_WIDTH(topk_sort_merge, SortParams, merge_runs, SORT_THREADS)
