// Writes the result of channels that left the range of their float, and of their neighbours. It works in
// float64 from each channel's totals: its Statistics, or backward its GradientMeans.
#pragma once

#include "batchnorm/exact.cuh"

// gradient - means.plain - z * means.weighted, times the scale, with no step that could overflow alone.
DEVICE double exact_input_gradient(const Inputs& in, const Statistics& s, const GradientMeans& means,
                                   double z, double g) {
  const int down = fmax(fabs(g), fmax(fabs(means.plain), fabs(means.weighted))) > 1 ? 64 : 0;
  const double unit = down ? 0x1p-64 : 1;
  const double pull = means.weighted == 0 ? 0 : z * (means.weighted * unit);
  int of_weight, of_inverse;
  const double scale = frexp(in.weight, &of_weight) * frexp(s.inverse_deviation, &of_inverse);
  return ldexp((g * unit - means.plain * unit - pull) * scale, down + of_weight + of_inverse);
}

struct ChannelTotals {
  u32 channel;
  Pair totals;
};

// Reads and writes one packet. of_lane(i) gives a lane's ChannelTotals.
template <class T, bool BACKWARD, class Place, class OfLane>
DEVICE void apply_exactly(const NormParams& p, const Place& at, OfLane of_lane) {
  using Real = RealOf<T>;
  using Value = typename Place::Value;
  constexpr int LANES = Place::LANES;
  const Tensor added = BACKWARD ? RESIDUAL : SECOND;
  const Value x = at.load(p, INPUT), second = BACKWARD ? at.load(p, SECOND) : Value{};
  const Value residual = p.tensors[added] ? at.load(p, added) : Value{};
  const u32 valid = at.valid(p);
  u32 bits = BACKWARD && p.tensors[RELU_BITS] ? at.load_bits(p) : 0;
  Real results[LANES] = {}, gradients[LANES] = {};
#pragma unroll 1
  for (int i = 0; i < LANES; i++) {
    if (!(valid >> i & 1)) continue;
    const ChannelTotals lane = of_lane(i);
    const Pair totals = lane.totals;
    const Inputs in(p, lane.channel);
    const Statistics s = BACKWARD ? Statistics::given(p, in) : Statistics{totals.first, totals.second};
    const double z = standardised(s, x[i]);
    const Real y = fma(z, in.weight, in.bias) + residual[i];
    if (BACKWARD) {
      const double g = exact_gradient(p, y, second[i], bits >> i & 1);
      gradients[i] = g;
      results[i] = exact_input_gradient(in, s, {totals.first, totals.second}, z, g);
    } else {
      results[i] = y;
      AnyFusion<Real>{}.with_activation(p, [&](auto activation) {
        if constexpr (decltype(activation)::IS_GATE) bits |= u32{activation.is_open(y)} << i;
        results[i] = activation.value(y);
      });
    }
  }
  if constexpr (!BACKWARD && LANES > 1) {
    if (p.tensors[RELU_BITS]) at.store_bits(p, bits);
  }
  if (BACKWARD && p.tensors[GRAD_RESIDUAL]) at.store(p, GRAD_RESIDUAL, Value::rounded(gradients));
  if (p.tensors[OUTPUT]) at.store(p, OUTPUT, Value::rounded(results));
}

// The same for all of this thread's packets of a share. totals_of(channel) gives a Pair.
template <class T, class At, bool BACKWARD, int ITEMS, class TotalsOf>
DEVICE void apply_share_exactly(const NormParams& p, const Share& share, TotalsOf totals_of) {
  const auto of_lane = [&](int lane) {
    const u32 channel = share.unfolded(p, At::channel_of(p, share, lane)).remainder;
    return ChannelTotals{channel, totals_of(channel)};
  };
#pragma unroll 1
  for (u64 step = 0; step < u64{p.tiling.groups} * ITEMS; step++) {
    const At at = place_in<At, ITEMS>(p, share, step / ITEMS, step % ITEMS, At::has_work(p, share));
    if (at.live) apply_exactly<T, BACKWARD>(p, at, of_lane);
  }
  if constexpr (At::LANES > 1 && !At::IS_RAGGED) {
    if (TailPlace<T>::is_mine(p, share)) apply_exactly<T, BACKWARD>(p, TailPlace<T>(p), of_lane);
  }
}
