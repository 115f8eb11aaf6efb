// The arithmetic on each element: what a thread sums, and what it writes.
#pragma once

#include "batchnorm/channel.cuh"
#include "batchnorm/tile.cuh"

// A thread's state for one slice. With FUSED false, ReLU and the residual are compiled out.
template <class T, int LANES, bool BACKWARD, bool FUSED>
struct Lanes {
  using Real = RealOf<T>;
  using Value = Packet<T, LANES>;
  using Channel = Coefficients<Real>;

  // All that is read for one packet.
  struct Item {
    Value x, second;
    u32 bits, valid;
  };

  // Shared memory in which threads hand over their sums, and later find the channels' coefficients.
  struct Scratch {
    union {
      struct {
        Real shift[NORM_THREADS * LANES], sum[NORM_THREADS * LANES], squares[NORM_THREADS * LANES];
      };
      Channel channels[NORM_THREADS * LANES / 2];
    };
    u32 counts[NORM_THREADS];
  };

  Channel k[LANES];
  Real sum[LANES], squares[LANES];
  // Whole packets, and from bit 24 on the lanes of a last, short one.
  u32 count;

  // Reads what a packet needs besides the input and the gradient.
  template <class Place>
  static DEVICE void load_extras(const NormParams& p, const Place& at, Item& item, bool applying) {
    item.valid = at.valid(p);
    if (FUSED && BACKWARD && p.relu_bits) item.bits = at.load_bits(p);
    if (FUSED && !BACKWARD && applying && p.second) item.second = at.load(p, SECOND);
  }

  template <class Place>
  static DEVICE Item load(const NormParams& p, const Place& at, bool applying) {
    Item item;
    item.x = at.load(p, INPUT);
    if (BACKWARD) item.second = at.load(p, SECOND);
    load_extras(p, at, item, applying);
    return item;
  }

  // Takes each lane's coefficients from those of the slice's channels.
  DEVICE void adopt(const NormParams& p, const Channel* channels) {
#pragma unroll
    for (int i = 0; i < LANES; i++) k[i] = channels[Share::channel_of<LANES>(p, i)];
  }

  // All threads of the block call it, with `scratch` free. It is free again on return.
  DEVICE void begin_sums(const NormParams& p, const Share& share, Scratch& scratch) {
    count = 0;
#pragma unroll
    for (int i = 0; i < LANES; i++) k[i].mean = sum[i] = squares[i] = 0;
    if constexpr (BACKWARD) {
      for (u32 c = threadIdx.x; c < share.channels; c += NORM_THREADS) {
        const u32 channel = share.first_channel + c;
        const Statistics statistics = Statistics::saved(p, channel);
        scratch.channels[c] =
            FUSED ? Channel::forward(Inputs(p, channel, false), statistics) : Channel{Real(statistics.mean)};
      }
      __syncthreads();
      adopt(p, scratch.channels);
      __syncthreads();
    }
  }

  // The output's gradient, where ReLU lets it pass.
  DEVICE void gradient(const NormParams& p, const Item& item, Real (&result)[LANES]) const {
#pragma unroll
    for (int i = 0; i < LANES; i++) result[i] = item.valid >> i & 1 ? item.second[i] : 0;
    if (!FUSED || !p.relu) return;
    if (p.relu_bits) {
#pragma unroll
      for (int i = 0; i < LANES; i++) result[i] = item.bits >> i & 1 ? result[i] : 0;
    } else {
#pragma unroll
      for (int i = 0; i < LANES; i++) result[i] = normalised(item, i) <= 0 ? 0 : result[i];
    }
  }

  DEVICE Real normalised(const Item& item, int i) const {
    return fma(item.x[i] - k[i].mean, k[i].scale, k[i].shift);
  }

  // `may_be_first` spares the other packets a test.
  DEVICE void accumulate(const NormParams& p, const Item& item, bool may_be_first) {
    if (!BACKWARD && may_be_first && count == 0) {
#pragma unroll
      for (int i = 0; i < LANES; i++) k[i].mean = item.x[i];
    }
    Real factor[LANES];
    if (BACKWARD) gradient(p, item, factor);
#pragma unroll
    for (int i = 0; i < LANES; i++) {
      const Real centred = item.valid >> i & 1 ? item.x[i] - k[i].mean : 0;
      if (!BACKWARD) factor[i] = centred;
      sum[i] += factor[i];
      squares[i] = fma(factor[i], centred, squares[i]);
    }
    count += item.valid == (1 << LANES) - 1 ? 1 : item.valid << 24;
  }

  // Adds up the block's sums, and calls emit(channel within the slice, total) once for each channel.
  template <class Emit>
  DEVICE void merge_block(const NormParams& p, const Share& share, Scratch& scratch, Emit emit) {
    if constexpr (LANES > 1) {
      if (TailPlace<T>::is_mine(p, share)) accumulate(p, load(p, TailPlace<T>(p), false), true);
    }
#pragma unroll
    for (int i = 0; i < LANES; i++) {
      if (!BACKWARD) scratch.shift[threadIdx.x * LANES + i] = k[i].mean;
      scratch.sum[threadIdx.x * LANES + i] = sum[i];
      scratch.squares[threadIdx.x * LANES + i] = squares[i];
    }
    scratch.counts[threadIdx.x] = count;
    __syncthreads();
    const Tiling& tiling = p.tiling;
    const auto fetch = [&](u32 channel, u32 entry) {
      const u32 repeat = entry / tiling.run;
      const u32 i = (repeat * (tiling.slice_channels.value - 1) + channel) * tiling.run.value + entry;
      const u32 counts = scratch.counts[i / LANES];
      return Moments{double((counts & 0xffffff) + (counts >> 24 + i % LANES & 1)),
                     BACKWARD ? 0.0 : scratch.shift[i], scratch.sum[i], scratch.squares[i]};
    };
    merge_channels(share.channels, tiling.loaders * LANES / tiling.slice_channels, fetch, emit);
  }

  // From a channel's sums over the whole tensor to its coefficients. One block also `concludes` it.
  static DEVICE Channel finish(const NormParams& p, u32 channel, const Moments& total, bool concludes) {
    const Inputs in(p, channel, !BACKWARD);
    const Statistics statistics = BACKWARD ? Statistics::saved(p, channel) : Statistics::of_batch(p, total);
    const Moments exact = BACKWARD ? about_exact_mean<Real>(total, statistics) : total;
    const Channel result =
        BACKWARD ? Channel::backward(p, in, statistics, exact) : Channel::forward(in, statistics);
    if (concludes && BACKWARD) conclude_backward(p, channel, exact, statistics);
    if (concludes && !BACKWARD) conclude_forward(p, channel, in, exact, statistics);
    return result;
  }

  template <class Place>
  DEVICE void apply(const NormParams& p, const Place& at, const Item& item) const {
    Real result[LANES];
    if (BACKWARD) {
      gradient(p, item, result);
      if (FUSED && p.grad_residual) at.store(p, GRAD_RESIDUAL, Value::rounded(result));
      if (FUSED && !p.output) return;
#pragma unroll
      for (int i = 0; i < LANES; i++) {
        // In eval the input has no part in its gradient, not even an infinite one.
        const Real centred = FUSED && !p.training ? 0 : item.x[i] - k[i].mean;
        result[i] = fma(result[i], k[i].scale, fma(centred, k[i].slope, k[i].offset));
      }
    } else {
#pragma unroll
      for (int i = 0; i < LANES; i++) result[i] = normalised(item, i);
      if (FUSED && p.second) {
#pragma unroll
        for (int i = 0; i < LANES; i++) result[i] += item.second[i];
      }
      if (FUSED && p.relu) {
        u32 bits = 0;
#pragma unroll
        for (int i = 0; i < LANES; i++) {
          if (result[i] <= 0) {
            result[i] = 0;
          } else {
            bits |= 1 << i;
          }
        }
        if (p.relu_bits) at.store_bits(p, bits & item.valid);
      }
    }
    if (LANES == 1 && !item.valid) result[0] = 0;
    at.store(p, OUTPUT, Value::rounded(result));
  }

  DEVICE void apply_tail(const NormParams& p, const Share& share) const {
    if constexpr (LANES > 1) {
      if (TailPlace<T>::is_mine(p, share)) apply(p, TailPlace<T>(p), load(p, TailPlace<T>(p), true));
    }
  }
};
