// DeepSelect (largest only) behind a C call, tuned per shape as SGLang's Python front end tunes it.
#include <deep_select/entry.cuh>
#include <occupancy/cluster_probe.cuh>

#include "tvm_call.h"

using sglang::deep_select::TopkCluster;
using sglang::deep_select::TopkNormal;

// A round reads 16 elements per thread; `depth` rounds are in flight.
template <class T, bool sorted, int max_k, int threads, int blocks_per_sm, int depth, int threshold = 4096,
          int cluster = 1>
using Tuning = TopkSelectConfig<T, int, sorted, false, true, max_k, threads, blocks_per_sm, 16 * threads,
                                threshold, depth, 512, cluster>;

template <bool sorted>
static auto for_float(int k) {
  if (k <= 512) return TopkNormal<Tuning<float, sorted, 512, 512, 1, 3>>::topk;
  if (k <= 1024) return TopkNormal<Tuning<float, sorted, 1024, 512, 1, 3>>::topk;
  return TopkNormal<Tuning<float, sorted, 4096, 256, 1, 3>>::topk;
}

// The widest cluster that runs every row in one wave, or null.
template <int size, int... narrower>
static auto clustered(int rows) {
  static const int wave = sglang::get_max_active_clusters(size, 1);
  auto entry = TopkCluster<Tuning<nv_bfloat16, false, 1024, 512, 1, 5, 4096, size>>::topk;
  if (rows <= wave) return entry;
  if constexpr (sizeof...(narrower) > 0) return clustered<narrower...>(rows);
  return decltype(entry){};
}

template <int max_k, int threads, int blocks_per_sm, int depth, int threshold = 4096>
using Half = Tuning<nv_bfloat16, false, max_k, threads, blocks_per_sm, depth, threshold>;

static auto for_bfloat(int rows, int n, int k) {
  if (k > 1024) return TopkNormal<Half<4096, 512, 1, 3>>::topk;
  if (auto entry = n > 16384 ? clustered<16, 8, 4, 3, 2>(rows) : nullptr) return entry;
  if (k > 512) return TopkNormal<Half<1024, 512, 1, 5>, Half<1024, 256, 2, 3>>::topk;
  return TopkNormal<Half<512, 512, 1, 5>, Half<512, 256, 2, 4>, Half<512, 256, 3, 2, 2048>>::topk;
}

// Only float32 can be sorted.
extern "C" int deepselect_topk(void* x, int bf16, int rows, int n, int k, void* values, int* indices,
                               int sorted, cudaStream_t stream) {
  return on_stream(stream, [&] {
    const auto entry = bf16 ? for_bfloat(rows, n, k) : sorted ? for_float<true>(k) : for_float<false>(k);
    const DLDataType type = bf16 ? kBfloat16 : kFloat32;
    entry(Array(x, type, rows, n).view(), Array(values, type, rows, k).view(),
          Array(indices, kInt32, rows, k).view(), {}, {}, {}, {}, 0, k, int64_t{rows} * n * type.bits / 8, -1,
          0, false);
  });
}
