// FlashInfer's default top-k dispatch (radix or filtered) behind a C call.
#include <flashinfer/sampling.cuh>
#include <flashinfer/topk.cuh>

template <class T>
static int run(void* x, int rows, int n, int k, void* values, int* indices, void* state, bool sorted,
               cudaStream_t stream) {
  using namespace flashinfer::sampling;
  // It sorts on the device only in its deterministic mode.
  return TopKDispatch<T, int32_t>(static_cast<T*>(x), indices, static_cast<T*>(values), rows, k, n,
                                  static_cast<RadixRowState*>(state), sorted, sorted, TopKTieBreak::None,
                                  stream, false);
}

extern "C" int flashinfer_topk(void* x, int bf16, int rows, int n, int k, void* values, int* indices,
                               void* state, int sorted, cudaStream_t stream) {
  return (bf16 ? run<nv_bfloat16> : run<float>)(x, rows, n, k, values, indices, state, sorted, stream);
}
