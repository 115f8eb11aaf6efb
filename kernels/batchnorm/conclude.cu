// Between the two passes: merges the blocks' slots, or the ranks' records, and concludes each channel.

#include "batchnorm/channel.cuh"

// `conclude` gets each channel and its total. A block takes `slice_channels` at a time.
template <class Conclude>
DEVICE void merge(const NormParams& p, Conclude conclude) {
  follow_previous_launch();
  advance_counter(p);
  const u32 each = p.tiling.slice_channels.value, entries = p.records_in ? p.ranks : p.tiling.parts;
  for (u32 first = blockIdx.x * each; first < p.channels; first += gridDim.x * each) {
    const auto fetch = [&](u32 c, u32 entry) {
      if (!p.records_in) return global<const Moments>(p.slots)[u64{first + c} * entries + entry];
      const Record record(p, p.records_in, entry);
      if (*record.count == 0) return Moments{};
      return Moments{double(*record.count), record.first[first + c], 0, record.second[first + c]};
    };
    merge_channels(lesser(each, p.channels - first), entries, fetch,
                   [&](u32 c, const Moments& total) { conclude(first + c, total); });
    __syncthreads();
  }
}

extern "C" __global__ void __launch_bounds__(NORM_THREADS) batchnorm_conclude_forward(PARAMS NormParams p) {
  merge(p, [&](u32 c, const Moments& total) {
    const Inputs in(p, c, true);
    conclude_forward(p, c, in, total,
                     p.training ? Statistics::of_batch(p, total) : Statistics::running(p, in));
  });
}

template <class Real>
DEVICE void merge_backward(const NormParams& p) {
  merge(p, [&](u32 c, const Moments& total) {
    const Statistics statistics = Statistics::saved(p, c);
    conclude_backward(p, c, total.count == 0 ? total : about_exact_mean<Real>(total, statistics), statistics);
  });
}

extern "C" __global__ void __launch_bounds__(NORM_THREADS) batchnorm_conclude_backward(PARAMS NormParams p) {
  merge_backward<float>(p);
}

extern "C" __global__ void __launch_bounds__(NORM_THREADS)
    batchnorm_conclude_backward_f64(PARAMS NormParams p) {
  merge_backward<double>(p);
}
