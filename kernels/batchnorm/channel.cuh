// The work that is done once for each channel: from sums to statistics, running buffers and coefficients.
#pragma once

#include <float.h>

#include "batchnorm/moments.cuh"
#include "batchnorm/stored.cuh"

template <class T>
using RealOf = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Where a `Real` has room to spare. A channel that leaves it is worked out by exact.cuh.
template <class Real>
struct Range {
  static constexpr double TOP = sizeof(Real) == 8 ? 0x1p960 : 0x1p100;
  static constexpr double FLOOR = sizeof(Real) == 8 ? 0x1p-1005 : 0x1p-115;
};

// No sum or product of f16 values leaves the range of float.
template <class T>
constexpr bool MAY_LEAVE_RANGE = !std::is_same_v<T, __half>;

DEVICE void advance_counter(const NormParams& p) {
  if (p.advances && blockIdx.x == 0 && threadIdx.x == 0) atomic_add(global<u64>(p.batches_tracked), 1);
}

struct Statistics {
  double mean, inverse_deviation;

  static DEVICE Statistics of(const NormParams& p, double mean, double variance) {
    return {mean, variance + p.eps == 0 ? 0 : rsqrt(variance + p.eps)};
  }

  // Those of a launch that does not sum the input.
  static DEVICE Statistics given(const NormParams& p, const Inputs& in) {
    return p.given_is_running ? of(p, in.mean, in.spread) : Statistics{in.mean, in.spread};
  }
};

// Over a channel: the means of the gradient, and of its product with the normalised input. In eval they are
// 0.
struct GradientMeans {
  double plain, weighted;
};

// Forward: output = (x - mean) * scale + shift, where `shift` makes up for the rounding of `mean`.
// Backward: grad_input = gradient * scale + (x - mean) * slope + offset.
template <class Real>
struct Coefficients {
  Real mean, scale, shift, slope, offset;

  DEVICE Real normalised(Real x) const { return fma(x - mean, scale, shift); }
  DEVICE Real input_gradient(Real centred, Real g) const {
    return fma(g, scale, fma(centred, slope, offset));
  }

  // The backward pass calls this too, so that it finds a corner exactly where the forward pass did.
  static DEVICE Coefficients forward(const Inputs& in, const Statistics& s) {
    const double scale = __dmul_rn(s.inverse_deviation, in.weight);
    const Real mean = s.mean;
    return {mean, Real(scale), Real(fma(__dsub_rn(mean, s.mean), scale, in.bias))};
  }

  static DEVICE Coefficients backward(const Inputs& in, const Statistics& s, const GradientMeans& means) {
    Coefficients k = forward(in, s);
    const double scale = __dmul_rn(s.inverse_deviation, in.weight);
    const double slope = -scale * means.weighted * s.inverse_deviation;
    k.slope = slope;
    k.offset = (k.mean - s.mean) * slope - scale * means.plain;
    return k;
  }

  // Whether these, or a step of their use, overflow or lose digits. A NaN loses nothing. It has no branches,
  // since a whole block waits for it.
  template <bool BACKWARD>
  DEVICE bool leave_range(const Inputs& in, const Statistics& s, const GradientMeans& means = {}) const {
    constexpr Real TOP = Range<Real>::TOP, FLOOR = Range<Real>::FLOOR;
    Real largest = fmax(fabs(mean), fabs(scale));
    bool is_tiny = fabs(scale) < FLOOR;
    if (BACKWARD) {
      const Real pull = scale * Real(means.weighted);
      largest = fmax(fmax(largest, fabs(pull)), fmax(fabs(slope), fabs(offset)));
      is_tiny |= (fabs(slope) < FLOOR) & (means.weighted != 0);
    }
    // An underflow matters only once a large deviation magnifies it. Trained networks do have tiny weights.
    const bool magnifies = (s.inverse_deviation < 0x1p-8) & (s.inverse_deviation != 0) & (in.weight != 0);
    return (largest > TOP) | (is_tiny & magnifies);
  }
};

// The coefficients of a slice's channels, in shared memory. Neighbouring threads read channels that lie a
// packet apart, so a gap after every 32 spreads them over the banks.
template <class Real, int CHANNELS>
struct CoefficientTable {
  Coefficients<Real> entries[CHANNELS + CHANNELS / 32];

  DEVICE Coefficients<Real>& operator[](u32 c) { return entries[c + c / 32]; }
};

// Moves an entry of a running buffer from `old` towards `target`.
DEVICE void move_running(const NormParams& p, u64 buffer, u32 c, double old, double target) {
  // A cumulative average's counter advances in a launch of its own, after this one.
  const double momentum = p.cumulative ? 1 / double(*global<const i64>(p.batches_tracked) + 1) : p.momentum;
  // A variance may be infinite.
  if (momentum == 0) return;
  store_real(buffer, p.given.real_type, c, (1 - momentum) * old + momentum * target);
}

// In place of the unbiased variance, in a sample's share of the running buffers.
constexpr double ONE_POSITION = -1, NO_POSITION = -2;

// What a channel's sums come to.
template <bool BACKWARD>
struct Outcome;

template <>
struct Outcome<false> {
  // `recorded` is the second number of a record.
  double count, variance, recorded;
  Statistics statistics;

  template <class Real>
  static DEVICE Outcome of(const NormParams& p, const Inputs&, const Moments& m, double share) {
    const double deviations = m.deviations(share);
    const double variance = deviations * share;
    return {m.count, variance, deviations, Statistics::of(p, m.mean(share), variance)};
  }

  // Whether squares overflowed, or underflowed where that matters.
  template <class Real>
  DEVICE bool sums_left_range(const NormParams& p) const {
    return (count > 0) & (!isfinite(variance) | (variance + p.eps < Range<Real>::FLOOR));
  }

  DEVICE Pair totals() const { return {statistics.mean, statistics.inverse_deviation}; }
  DEVICE GradientMeans gradient_means() const { return {}; }

  DEVICE void conclude(const NormParams& p, u32 channel, const Inputs& in) const {
    if (p.record_out) Record(p, p.record_out, 0).write(channel, count, statistics.mean, recorded);
    store_pair(p.results, channel, totals());
    if (!p.shares && !p.given.first) return;
    const double too_few = count == 1 ? ONE_POSITION : NO_POSITION;
    const double unbiased = count > 1 ? variance * (count * __drcp_rn(count - 1)) : too_few;
    if (p.shares) {
      global<Pair>(p.shares)[channel] = {statistics.mean, unbiased};
      return;
    }
    if (count > 0) move_running(p, p.given.first, channel, in.mean, statistics.mean);
    if (count > 1) move_running(p, p.given.second, channel, in.spread, unbiased);
  }
};

// Float64 may not hold the sum of gradient * (x - mean) of an extreme channel. Its record then has the
// weight's gradient.
DEVICE bool records_products(const Statistics& s) {
  return !(s.inverse_deviation < 0x1p-600 || s.inverse_deviation > 0x1p600);
}

template <>
struct Outcome<true> {
  // `products` is the sum of gradient * (x - mean).
  double count, grad_bias, products, grad_weight;
  Statistics statistics;
  GradientMeans means;

  template <class Real>
  static DEVICE Outcome of(const NormParams& p, const Inputs& in, const Moments& m, double share) {
    const Statistics s = Statistics::given(p, in);
    if (m.count == 0) return {0, 0, 0, 0, s};
    // The threads subtracted the rounded mean.
    const double rounding = Real(s.mean) - s.mean;
    const double products = rounding == 0 ? m.squares : m.squares + rounding * m.sum;
    const double grad_weight = products * s.inverse_deviation;
    const GradientMeans means{m.sum * share, grad_weight * share};
    return {m.count, m.sum, products, grad_weight, s, p.training ? means : GradientMeans{}};
  }

  template <class Real>
  DEVICE bool sums_left_range(const NormParams&) const {
    const double inverse = statistics.inverse_deviation, least = count * Range<Real>::FLOOR;
    const bool overflowed = !isfinite(grad_bias) | (!isfinite(grad_weight) & !isnan(inverse));
    // An underflow matters only once a small deviation magnifies it.
    const bool underflowed =
        (inverse > 0x1p14) & (fabs(products) < least) & (fabs(grad_bias) < least * inverse);
    return overflowed | underflowed;
  }

  DEVICE Pair totals() const { return {means.plain, means.weighted}; }
  DEVICE GradientMeans gradient_means() const { return means; }

  DEVICE void conclude(const NormParams& p, u32 channel, const Inputs&) const {
    const double recorded = records_products(statistics) ? products : grad_weight;
    if (p.record_out) Record(p, p.record_out, 0).write(channel, count, grad_bias, recorded);
    if (p.shares) {
      global<Pair>(p.shares)[channel] = {grad_weight, grad_bias};
    } else {
      store_pair(p.results, channel, {grad_weight, grad_bias});
    }
  }
};

// Leaves a channel's totals for the launch that writes the tensor.
DEVICE void hand_over(const NormParams& p, u32 channel, const Pair& totals) {
  if (!p.totals) return;
  global<double>(p.totals)[channel] = totals.first;
  global<double>(p.totals)[p.channels + channel] = totals.second;
}

template <class Real>
struct CheckedCoefficients {
  Coefficients<Real> k;
  // If so, neither they nor the outcome are of any use.
  bool left_range;
};

template <class T, bool BACKWARD>
DEVICE CheckedCoefficients<RealOf<T>> coefficients_of(const Inputs& in, const Statistics& s,
                                                      const GradientMeans& means) {
  using Channel = Coefficients<RealOf<T>>;
  Channel k = BACKWARD ? Channel::backward(in, s, means) : Channel::forward(in, s);
  if (MAY_LEAVE_RANGE<T>) return {k, k.template leave_range<BACKWARD>(in, s, means)};
  // A constant channel with next to no eps must still give its bias.
  if (isinf(k.scale)) k.scale = copysignf(FLT_MAX, k.scale);
  return {k, false};
}

template <class T, bool BACKWARD>
DEVICE CheckedCoefficients<RealOf<T>> coefficients_of(const NormParams& p, const Inputs& in,
                                                      const Outcome<BACKWARD>& outcome) {
  auto checked = coefficients_of<T, BACKWARD>(in, outcome.statistics, outcome.gradient_means());
  if (MAY_LEAVE_RANGE<T>) checked.left_range |= outcome.template sums_left_range<RealOf<T>>(p);
  return checked;
}
