// Rows of up to 16 values: a thread ranks each value of a row by counting those that precede it.

#include "topk/results.cuh"

template <class Bits, int N>
DEVICE void rank_rows(const ChooseParams& p) {
  using K = Keys<Bits>;
  for (u64 number = u64{blockIdx.x} * STREAM_THREADS + threadIdx.x; number < p.input.rows;
       number += u64{gridDim.x} * STREAM_THREADS) {
    const auto row = Row<Bits>::of(p.input, number);
    const RowResults<Bits> results(p.results, p.input.order, row, number);
    const u32 n = row.n;
    const auto value = [&](u32 i) {
      return __ldg(global<const Bits>(row.address + i * p.input.reduced.strides[0]));
    };
    typename K::Key keys[N];
#pragma unroll
    for (int i = 0; i < N; i++) keys[i] = i < n ? value(i) : 0;
    K::convert_words(p.input.order, keys);
#pragma unroll
    for (int i = 0; i < N; i++) keys[i] = i < n ? Bits(keys[i]) : K::LAST;
    // Four bits for each rank hold the index that has it.
    std::conditional_t<(N > 8), u64, u32> order = 0;
#pragma unroll
    for (int i = 1; i < N; i++) {
      u32 rank = 0;
#pragma unroll
      for (int j = 0; j < N; j++) rank += j < i ? keys[j] <= keys[i] : j > i && keys[j] < keys[i];
      order |= decltype(order)(i) << 4 * rank;
    }
    for (u32 place = 0; place < lesser<u32>(p.results.k, n); place++, order >>= 4) {
      results.store(place, value(order & 15), order & 15);
    }
    results.pad(0, 1);
  }
}

template <class Bits>
DEVICE void rank_4(const ChooseParams& p) {
  rank_rows<Bits, 4>(p);
}

template <class Bits>
DEVICE void rank_16(const ChooseParams& p) {
  p.input.n <= 8 ? rank_rows<Bits, 8>(p) : rank_rows<Bits, 16>(p);
}

KERNEL_FOR_EACH_WIDTH(topk_tiny_4, ChooseParams, rank_4, STREAM_THREADS)
KERNEL_FOR_EACH_WIDTH(topk_tiny_16, ChooseParams, rank_16, STREAM_THREADS)
