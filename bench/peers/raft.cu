// RAFT's select_k (warp sort or AIR radix) behind a C call, with pooled scratch memory.
#include <raft/core/resource/cuda_stream.hpp>
#include <raft/core/resources.hpp>
#include <raft/matrix/detail/select_k.cuh>
#include <rmm/mr/cuda_async_memory_resource.hpp>
#include <rmm/mr/per_device_resource.hpp>

extern "C" int raft_topk(const float* x, int64_t rows, int64_t n, int k, float* values, int* indices,
                         int smallest, int sorted, int radix, cudaStream_t stream) {
  try {
    static auto* handle = [] {
      rmm::mr::set_current_device_resource(rmm::mr::cuda_async_memory_resource{});
      return new raft::resources;
    }();
    using raft::matrix::SelectAlgo;
    raft::resource::set_cuda_stream(*handle, cuda::stream_ref{stream});
    raft::matrix::detail::select_k<float, int>(*handle, x, nullptr, rows, n, k, values, indices, smallest,
                                               sorted, radix ? SelectAlgo::kRadix11bits : SelectAlgo::kAuto);
    return 0;
  } catch (const std::exception& error) {
    fprintf(stderr, "raft: %s\n", error.what());
    return 1;
  }
}
