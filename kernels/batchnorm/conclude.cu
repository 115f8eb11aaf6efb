// Small launches between and after the others, which add up what blocks, ranks or samples left for each
// channel.

#include "batchnorm/exact.cuh"

// Calls merge(first, channels) for this block's channels, `slice_channels` at a time.
template <class Merge>
DEVICE void for_each_run(const NormParams& p, u32 channels, Merge merge) {
  follow_previous_launch();
  advance_counter(p);
  const u32 each = p.tiling.slice_channels.value;
  for (u32 first = blockIdx.x * each; first < channels; first += gridDim.x * each) {
    merge(first, lesser(each, channels - first));
    __syncthreads();
  }
}

// Merges the blocks' slots.
template <class T, bool BACKWARD>
DEVICE void merge_slots(const NormParams& p) {
  for_each_run(p, p.channels, [&](u32 first, u32 channels) {
    const u32 entries = p.tiling.parts;
    const auto fetch = [&](u32 c, u32 entry) {
      return global<const Moments>(p.slots)[u64{first + c} * entries + entry];
    };
    Conclusion<T, BACKWARD> conclusion;
    merge_channels(channels, entries, fetch, [&](u32 c, const Moments& total) {
      if (BACKWARD || p.training) return conclusion.add(p, first, c, total);
      // An empty batch in eval still saves the statistics that it would have used.
      const Statistics s = Statistics::given(p, Inputs(p, first + c));
      store_pair(p.results, first + c, {s.mean, s.inverse_deviation});
    });
    conclusion.close(p, first, channels);
  });
}

// Merges the ranks' forward records.
DEVICE void merge_ranks(const NormParams& p) {
  for_each_run(p, p.channels, [&](u32 first, u32 channels) {
    const auto fetch = [&](u32 c, u32 rank) {
      const Record record(p, p.records_in, rank);
      if (*record.count == 0) return Moments{};
      // A negative number is for `exact_merge`, to which a NaN leads.
      const double deviations = record.second[first + c];
      return Moments{double(*record.count), record.first[first + c], 0, deviations < 0 ? NAN : deviations};
    };
    merge_channels(channels, p.ranks, fetch, [&](u32 c, const Moments& total) {
      const Inputs in(p, first + c);
      auto outcome = Outcome<false>::of<double>(p, in, total, total.share());
      if (outcome.sums_left_range<double>(p)) outcome = exact_merge(p, first + c);
      outcome.conclude(p, first + c, in);
    });
  });
}

// Adds up the samples' shares of instance norm's running buffers, or of its parameters' gradients. Item 2 c
// is a channel's first number, and item 2 c + 1 its second.
template <bool BACKWARD>
DEVICE void merge_samples(const NormParams& p) {
  const u32 samples = p.tiling.parts, channels = p.sample_channels.value;
  // Keeps a sum of means finite.
  const double unit = BACKWARD ? 1 : 1 / double(u64{1} << bit_width(samples));
  for_each_run(p, 2 * channels, [&](u32 first, u32 items) {
    const auto fetch = [&](u32 i, u32 sample) {
      const u32 item = first + i;
      const Pair share = global<const Pair>(p.shares)[sample * channels + item / 2];
      const bool is_absent =
          !BACKWARD && (share.second == NO_POSITION || (share.second == ONE_POSITION && item % 2));
      return is_absent ? Moments{} : Moments{1, 0, (item % 2 ? share.second : share.first) * unit};
    };
    merge_channels(items, samples, fetch, [&](u32 i, const Moments& total) {
      const ArrayPair& arrays = BACKWARD ? p.results : p.given;
      const u32 item = first + i, c = item / 2;
      const u64 array = item % 2 ? arrays.second : arrays.first;
      if (!array || total.count == 0) return;
      if (BACKWARD) return store_real(array, arrays.real_type, c, total.sum);
      const double old = StoredReal(array, arrays.first_size, c).value(arrays.real_type);
      move_running(p, array, c, old, total.sum / total.count / unit);
    });
  });
}

#define KERNEL(name, ...)                                    \
  extern "C" __global__ void __launch_bounds__(NORM_THREADS) \
      batchnorm_conclude_##name(PARAMS NormParams p) {       \
    __VA_ARGS__(p);                                          \
  }

#define KERNELS(type, T)                        \
  KERNEL(forward_##type, merge_slots<T, false>) \
  KERNEL(backward_##type, merge_slots<T, true>)

KERNELS(f16, __half)
KERNELS(bf16, __nv_bfloat16)
KERNELS(f32, float)
KERNELS(f64, double)
KERNEL(forward_ranks, merge_ranks)
KERNEL(forward_samples, merge_samples<false>)
KERNEL(backward_samples, merge_samples<true>)
