// CUB's DeviceTopK (one row, unsorted, any tie order) behind a C call.
#include <cub/device/device_topk.cuh>
#include <cuda/iterator>

extern "C" int cub_topk(const float* x, int64_t n, int k, float* values, int* indices, void* scratch,
                        size_t* scratch_bytes, cudaStream_t stream) {
  namespace ex = cuda::execution;
  auto env = cuda::std::execution::env{
      cuda::stream_ref{stream}, ex::require(ex::determinism::not_guaranteed, ex::output_ordering::unsorted)};
  return cub::DeviceTopK::MaxPairs(scratch, *scratch_bytes, x, values, cuda::make_counting_iterator<int>(0),
                                   indices, static_cast<int>(n), k, env);
}
