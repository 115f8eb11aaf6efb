// CUB's DeviceBatchedTopK (a block or a cluster per row, any tie order) behind a C call.
#include <cuda_bf16.h>

#include <cub/device/device_batched_topk.cuh>
#include <cuda/argument>
#include <cuda/iterator>

namespace ex = cuda::execution;

struct Call {
  void *x, *values, *scratch;
  int* indices;
  size_t* scratch_bytes;
  int rows, n, k;
  cudaStream_t stream;
};

template <class T, bool largest, bool sorted, int max_n, int max_k>
static int run(const Call& c) {
  using Order = std::conditional_t<sorted, ex::output_ordering::sorted_t, ex::output_ordering::unsorted_t>;
  auto by_row = [](auto* first, int64_t width) {
    return cuda::make_strided_iterator(cuda::make_counting_iterator(first), width);
  };
  auto select = [&](auto... arguments) {
    if constexpr (largest)
      return cub::DeviceBatchedTopK::MaxPairs(c.scratch, *c.scratch_bytes, arguments...);
    else
      return cub::DeviceBatchedTopK::MinPairs(c.scratch, *c.scratch_bytes, arguments...);
  };
  return select(by_row(static_cast<const T*>(c.x), c.n), by_row(static_cast<T*>(c.values), c.k),
                cuda::make_constant_iterator(cuda::make_counting_iterator(0)), by_row(c.indices, c.k),
                cuda::args::immediate{c.n, cuda::args::bounds<1, max_n>()},
                cuda::args::immediate{c.k, cuda::args::bounds<1, max_k>()},
                cuda::args::immediate{int64_t{c.rows}},
                cuda::std::execution::env{
                    cuda::stream_ref{c.stream},
                    ex::require(ex::determinism::not_guaranteed, ex::tie_break::unspecified, Order{})});
}

// CUB picks its backend and its sort from compile-time bounds on n and k, so tight ones come first.
template <class T, bool largest>
static int bounded(const Call& c, bool sorted) {
  constexpr int longest = 1 << 21;
  if (!sorted) return run<T, largest, false, longest, longest>(c);
  if (c.n <= 256 && c.k <= 32) return run<T, largest, true, 256, 32>(c);
  if (c.n <= 2048 && c.k <= 32) return run<T, largest, true, 2048, 32>(c);
  if (c.k <= 128) return run<T, largest, true, longest, 128>(c);
  return run<T, largest, true, longest, 2048>(c);
}

// Takes n up to 2^21 and, if sorted, k up to 2048.
extern "C" int cub_batched_topk(void* x, int bf16, int rows, int n, int k, void* values, int* indices,
                                int largest, int sorted, void* scratch, size_t* scratch_bytes,
                                cudaStream_t stream) {
  const Call call{x, values, scratch, indices, scratch_bytes, rows, n, k, stream};
  if (bf16) return (largest ? bounded<nv_bfloat16, true> : bounded<nv_bfloat16, false>)(call, sorted);
  return (largest ? bounded<float, true> : bounded<float, false>)(call, sorted);
}
