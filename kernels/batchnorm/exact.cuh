// Channels whose sums or coefficients leave the range of their float, as the squares of 1e20 do in float32.
//
// The usual arithmetic has no test for that. It shows once for each channel, in the totals. One block then
// reads the channel again and sums it in float64, and its elements are written from those totals, in float64
// too. These functions are out of line, so that they cost the usual case no registers.
#pragma once

#include "batchnorm/lanes.cuh"

// A barrier that also says whether any thread's channel left the range.
template <class T>
DEVICE bool any_in_block(bool left_range) {
  if (MAY_LEAVE_RANGE<T>) return __syncthreads_or(left_range);
  __syncthreads();
  return false;
}

// Halving first keeps the difference finite.
DEVICE double standardised(const Statistics& s, double x) {
  const double unit = s.inverse_deviation < 1 ? 0.5 : 1;
  return (x * unit - s.mean * unit) * (s.inverse_deviation / unit);
}

// Takes a gradient back through the activation, whose input was `y`.
template <class Real>
DEVICE double exact_gradient(const NormParams& p, Real y, double g, bool is_open) {
  AnyFusion<Real>{}.with_activation(p, [&](auto activation) {
    if constexpr (decltype(activation)::IS_GATE) {
      if (p.tensors[RELU_BITS]) {
        g = is_open ? g : activation.shut(g);
        return;
      }
    }
    g = gradient_through(activation, y, g);
  });
  return g;
}

// Gives every thread of the block the result of `combine`, over all their values in a fixed order.
template <class Value, class Combine>
DEVICE Value over_block(Value own, Combine combine) {
  __shared__ Value of_warp[WHOLE_MEMBERS / 32 + 1];
#pragma unroll 1
  for (u32 distance = 1; distance < 32; distance *= 2) {
    double words[sizeof own / 8];
    memcpy(words, &own, sizeof own);
    for (double& word : words) word = __shfl_down_sync(ALL_LANES, word, distance);
    Value other;
    memcpy(&other, words, sizeof other);
    own = combine(own, other);
  }
  if (lane_id() == 0) of_warp[warp_id()] = own;
  __syncthreads();
  Value total = of_warp[0];
#pragma unroll 1
  for (u32 warp = 1; warp < blockDim.x / 32; warp++) total = combine(total, of_warp[warp]);
  __syncthreads();
  return total;
}

// Calls visit(place) for this thread's valid elements of a channel, until that returns false.
template <class T, class Visit>
DEVICE void for_each_element(const NormParams& p, u32 channel, Visit visit) {
#pragma unroll 1
  for (u64 position = threadIdx.x; position < p.positions; position += blockDim.x) {
    StridedPlace<T> at;
    at.locate(p, channel, position);
    if (at.valid(p) && !visit(at)) return;
  }
}

// A power of two that brings a magnitude near 1.
DEVICE double unit_for(double magnitude) {
  return ldexp(1.0, -greater(lesser(ilogb(magnitude), 1000), -1000));
}

// That of a channel's largest value. The narrower types need none in float64.
template <class T>
DEVICE double unit_of(const NormParams& p, u32 channel, Tensor tensor) {
  if (sizeof(T) < 8) return 1;
  double largest = 0;
  for_each_element<T>(p, channel, [&](const StridedPlace<T>& at) {
    const double value = at.load(p, tensor)[0];
    largest = fmax(largest, fabs(value));
    return isfinite(value);
  });
  return unit_for(over_block(largest, [](double a, double b) { return fmax(a, b); }));
}

// From sums of the values times `unit`.
DEVICE Outcome<false> unscaled(const NormParams& p, const Moments& total, double unit) {
  const double share = total.share();
  const double deviation = sqrt(total.deviations(share) * share) / unit;
  const double with_eps = hypot(deviation, sqrt(p.eps));
  const Statistics statistics{total.mean(share) / unit, with_eps == 0 ? 0 : 1 / with_eps};
  // Where float64 cannot hold the sum of squares, a record has minus the deviation.
  const double variance = deviation * deviation;
  const double deviations = variance * total.count;
  const bool is_lost = isinf(deviations) || (variance < 0x1p-1022 && deviation != 0);
  return {total.count, variance, is_lost ? -deviation : deviations, statistics};
}

template <class T>
DEVICE Outcome<false> exact_forward(const NormParams& p, u32 channel) {
  const double unit = unit_of<T>(p, channel, INPUT);
  const auto merged = [](Moments a, const Moments& b) {
    a.add(b);
    return sizeof(T) == 8 ? a.centred() : a;
  };
  Moments own{};
  for_each_element<T>(p, channel, [&](const StridedPlace<T>& at) {
    own = merged(own, {1, at.load(p, INPUT)[0] * unit});
    return !isnan(own.squares);
  });
  return unscaled(p, over_block(own, merged), unit);
}

// The same from the ranks' records, by one thread.
DEVICE Outcome<false> exact_merge(const NormParams& p, u32 channel) {
  double largest = 0;
  for (u32 rank = 0; rank < p.ranks; rank++) {
    const Record record(p, p.records_in, rank);
    if (*record.count == 0) continue;
    const double spread = record.second[channel];
    largest = fmax(largest, fmax(fabs(record.first[channel]), spread < 0 ? -spread : sqrt(spread)));
  }
  const double unit = unit_for(largest);
  Moments total{};
  for (u32 rank = 0; rank < p.ranks; rank++) {
    const Record record(p, p.records_in, rank);
    if (*record.count == 0) continue;
    const double count = *record.count;
    const double scaled = record.second[channel] * unit;
    total.add({count, record.first[channel] * unit, 0, scaled < 0 ? scaled * scaled * count : scaled * unit});
    total = total.centred();
  }
  return unscaled(p, total, unit);
}

template <class T>
DEVICE Outcome<true> exact_backward(const NormParams& p, u32 channel, const Inputs& in) {
  using Real = RealOf<T>;
  const Statistics s = Statistics::given(p, in);
  const double unit = unit_of<T>(p, channel, SECOND);
  Moments own{};
  for_each_element<T>(p, channel, [&](const StridedPlace<T>& at) {
    const double z = standardised(s, at.load(p, INPUT)[0]);
    const Real residual = p.tensors[RESIDUAL] ? at.load(p, RESIDUAL)[0] : 0;
    const bool is_open = p.tensors[RELU_BITS] && at.load_bits(p) & 1;
    const Real y = fma(z, in.weight, in.bias) + residual;
    const double g = exact_gradient(p, y, at.load(p, SECOND)[0] * unit, is_open);
    own.add({1, 0, g, g * z});
    return !isnan(own.sum);
  });
  const Moments total = over_block(own, [](Moments a, const Moments& b) {
    a.add(b);
    return a;
  });
  const double grad_weight = total.squares / unit, share = total.share();
  const double products = grad_weight == 0 ? 0 : grad_weight / s.inverse_deviation;
  const GradientMeans means{total.sum * share / unit, total.squares * share / unit};
  return {total.count, total.sum / unit, products, grad_weight, s, p.training ? means : GradientMeans{}};
}

// Sums a whole channel, and concludes it if asked to. All threads of the block call it, and get its totals.
template <class T, bool BACKWARD>
__device__ __noinline__ Pair exact_totals(const NormParams& p, u32 channel, bool concludes) {
  const Inputs in(p, channel);
  Outcome<BACKWARD> outcome;
  if constexpr (BACKWARD) {
    outcome = exact_backward<T>(p, channel, in);
  } else {
    outcome = exact_forward<T>(p, channel);
  }
  if (concludes && threadIdx.x == 0) outcome.conclude(p, channel, in);
  return outcome.totals();
}

// Concludes some channels from their sums, in a launch that does not write the tensors.
template <class T, bool BACKWARD>
class Conclusion {
  bool has_mark = false;

  static DEVICE bool& mark(u32 c) {
    __shared__ bool marks[NORM_THREADS * 16 / sizeof(T)];
    return marks[c];
  }

 public:
  // One thread calls this for each channel.
  DEVICE void add(const NormParams& p, u32 first_channel, u32 c, const Moments& total) {
    const u32 channel = first_channel + c;
    const Inputs in(p, channel);
    const auto outcome = Outcome<BACKWARD>::template of<RealOf<T>>(p, in, total, total.share());
    const bool is_marked = MAY_LEAVE_RANGE<T> && coefficients_of<T>(p, in, outcome).left_range;
    if (MAY_LEAVE_RANGE<T>) mark(c) = is_marked;
    has_mark |= is_marked;
    if (is_marked) return;
    hand_over(p, channel, outcome.totals());
    outcome.conclude(p, channel, in);
  }

  // Then all threads call this. It is a barrier.
  DEVICE void close(const NormParams& p, u32 first_channel, u32 channels) const {
    if (!any_in_block<T>(has_mark)) return;
    for (u32 c = 0; c < channels; c++) {
      if (!mark(c)) continue;
      const Pair totals = exact_totals<T, BACKWARD>(p, first_channel + c, true);
      if (threadIdx.x == 0) hand_over(p, first_channel + c, totals);
    }
    __syncthreads();
  }
};
