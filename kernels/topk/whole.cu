// Rows that one block can hold are loaded whole.

#include "topk/chooser.cuh"

template <class Bits, class Chooser>
DEVICE void choose_and_write(const ChooseParams& p, const Chooser& chooser, const Row<Bits>& row,
                             u64 number) {
  const u32 k = lesser<u32>(p.results.k, row.n), most = p.most_chosen > p.results.k ? p.most_chosen : 0;
  const u32 count =
      k ? chooser.template choose<true>(p.input.order, row.n, k, Keys<Bits>::LAST, most).count : 0;
  chooser.write(p, row, number, k, count, InOrder{});
}

template <class Bits, class Chooser>
DEVICE void block_for_each_row(const ChooseParams& p) {
  const Chooser chooser(dynamic_shared, blockDim.x, p.grouping.key_bytes);
  for (u64 number = blockIdx.x; number < p.input.rows; number += gridDim.x) {
    const auto row = Row<Bits>::of(p.input, number);
    chooser.stage.fetch(row, threadIdx.x, row.n, InOrder{});
    if (p.rows_ahead && threadIdx.x == 0 && number + p.rows_ahead < p.input.rows)
      prefetch_l2(p.input.address + offset_of(p.input.kept, number + p.rows_ahead), p.input.n * sizeof(Bits));
    choose_and_write(p, chooser, row, number);
    __syncthreads();
  }
}

// A block loads several rows together, with neighbouring threads on neighbouring rows. Each row then has its
// own warps.
template <class Bits, class Chooser>
DEVICE void interleaved(const ChooseParams& p) {
  const u32 threads = p.grouping.threads, log_threads = bit_width(threads - 1),
            rows = blockDim.x >> log_threads;
  const auto chooser_of = [&](u32 group) {
    return Chooser(dynamic_shared + group * (p.grouping.bytes / 16), threads, p.grouping.key_bytes);
  };
  for (u64 first = u64{blockIdx.x} * rows; first < p.input.rows; first += u64{gridDim.x} * rows) {
    if (const u32 loaded = threadIdx.x & rows - 1; first + loaded < p.input.rows) {
      const auto row = Row<Bits>::of(p.input, first + loaded);
      chooser_of(loaded).stage.fetch_values(row, threadIdx.x >> bit_width(rows - 1), threads, row.n,
                                            InOrder{});
    }
    __syncthreads();
    if (const u32 mine = threadIdx.x >> log_threads; first + mine < p.input.rows) {
      choose_and_write(p, chooser_of(mine), Row<Bits>::of(p.input, first + mine), first + mine);
    }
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

template <class Bits>
DEVICE void interleaved_with_long_runs(const ChooseParams& p) {
  interleaved<Bits, LongChooser<Bits, true>>(p);
}

// Only for groups of one warp.
template <class Bits>
DEVICE void interleaved_with_short_runs(const ChooseParams& p) {
  interleaved<Bits, ShortChooser<Bits>>(p);
}

KERNEL_FOR_EACH_WIDTH(topk_whole_long, ChooseParams, with_long_runs, 1024)
KERNEL_FOR_EACH_WIDTH(topk_whole_short, ChooseParams, with_short_runs, 1024)
KERNEL_FOR_EACH_WIDTH(topk_whole_interleaved_long, ChooseParams, interleaved_with_long_runs, 1024)
KERNEL_FOR_EACH_WIDTH(topk_whole_interleaved_short, ChooseParams, interleaved_with_short_runs, 1024)
