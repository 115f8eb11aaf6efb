// A channel's coefficients in a launch that only writes: from the running buffers, from what an earlier
// launch handed over, or from the ranks' records.
#pragma once

#include "batchnorm/channel.cuh"
#include "batchnorm/fusion.cuh"

DEVICE GradientMeans given_means(const NormParams& p, u32 channel, const Statistics& s) {
  if (p.totals)
    return {global<const double>(p.totals)[channel], global<const double>(p.totals)[p.channels + channel]};
  Moments total{};
#pragma unroll 1
  for (u32 rank = 0; rank < p.ranks; rank++) {
    const Record record(p, p.records_in, rank);
    total.add({double(*record.count), 0, record.first[channel], record.second[channel]});
  }
  if (total.count == 0) return {};
  const double share = total.share();
  return {total.sum * share, total.squares * share * (records_products(s) ? s.inverse_deviation : 1)};
}

// Also saves the statistics of an eval forward pass.
template <class T, bool BACKWARD, Fusions FUSIONS>
DEVICE auto given_coefficients(const NormParams& p, u32 channel, const Inputs& in, bool saves) {
  // The plain backward kernels do not serve eval.
  constexpr bool IS_TRAINING = BACKWARD && FUSIONS == Fusions::NONE;
  const Statistics s = IS_TRAINING ? Statistics{in.mean, in.spread} : Statistics::given(p, in);
  if (!BACKWARD && saves) store_pair(p.results, channel, {s.mean, s.inverse_deviation});
  return coefficients_of<T, BACKWARD>(in, s, BACKWARD ? given_means(p, channel, s) : GradientMeans{});
}

// What `apply_exactly` takes in their place.
template <bool BACKWARD>
DEVICE Pair given_totals(const NormParams& p, u32 channel) {
  const Statistics s = Statistics::given(p, Inputs(p, channel));
  if (!BACKWARD) return {s.mean, s.inverse_deviation};
  const GradientMeans means = given_means(p, channel, s);
  return {means.plain, means.weighted};
}
