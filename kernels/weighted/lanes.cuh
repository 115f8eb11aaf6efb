// Short rows: a few lanes hold one in their registers. Each value adds up the weights of those that do not
// exceed it, and a quantile is the least value whose sum is enough.
#pragma once

#include "weighted/row.cuh"

template <class T, class Combine>
DEVICE T across_lanes(u32 lanes, T x, Combine combine) {
#pragma unroll 1
  for (u32 distance = 1; distance < lanes; distance *= 2)
    x = combine(x, __shfl_xor_sync(ALL_LANES, x, distance));
  return x;
}

template <class Bits>
DEVICE void weigh_in_lanes(const WeightedParams& p) {
  using Key = typename Keys<Bits>::Key;
  const u32 lanes = 1 << p.log_lanes, part = threadIdx.x & lanes - 1, block_rows = blockDim.x >> p.log_lanes;
  const u32 filled = (u32(p.input.n) + lanes - 1) >> p.log_lanes;
  const auto sum = [&](u64 x) { return across_lanes(lanes, x, [](u64 a, u64 b) { return a + b; }); };
  const auto most = [&](auto x) {
    return across_lanes(lanes, x, [](auto a, auto b) { return greater(a, b); });
  };
  for (u64 turn = blockIdx.x;; turn += gridDim.x) {
    const Division work = divide(turn, p.batches);
    if (work.quotient * block_rows >= p.input.rows) return;
    const u64 row = work.quotient * block_rows + (threadIdx.x >> p.log_lanes);
    const RowStarts starts = RowStarts::of(p, lesser(row, p.input.rows - 1));
    WeightedRun<Bits> run(p, part, lanes);
    run.load_values(starts.values);
    run.load_weights(starts.weights, run.present);
    run.make_keys();
    run.make_weights();

    Survey<Bits> survey{};
    survey.add(run);
    survey.heaviest = most(survey.heaviest);
    survey.greatest = most(survey.greatest);
    u64 total = 0;
#pragma unroll
    for (const u64 weight : run.weights) total += to_units(weight, coarse_unit(survey.heaviest, p.log_n));
    const u32 unit = fine_unit(survey.heaviest, p.log_n, sum(total));
    total = 0;
#pragma unroll
    for (u64& weight : run.weights) {
      weight = to_units(weight, unit);
      total += weight;
    }
    total = sum(total);

    // A value without weight has the sum of the one before it, or none, so it is never the least.
    u64 sums[RUN] = {};
#pragma unroll 1
    for (u32 other = 0; other < lanes; other++) {
#pragma unroll
      for (u32 j = 0; j < RUN; j++) {
        if (j >= filled) break;
        const Key key = __shfl_xor_sync(ALL_LANES, run.keys[j], other);
        const u64 units = __shfl_xor_sync(ALL_LANES, run.weights[j], other);
#pragma unroll
        for (u32 i = 0; i < RUN; i++) {
          if (key <= run.keys[i]) sums[i] += units;
        }
      }
    }

    // Each lane works out one q's sum and writes its result, but all look for it together.
    const u32 first = u32(work.remainder) * p.batch, end = lesser(first + p.batch, p.targets.count);
#pragma unroll 1
    for (u32 start = first; start < end; start += lanes) {
      const u32 t = start + part;
      const u64 own_wanted = wanted_sum(q_of(p.targets, lesser(t, end - 1)), p.single_q, total);
      Key found = 0;
#pragma unroll 1
      for (u32 asker = 0; asker < lesser(lanes, end - start); asker++) {
        const u64 wanted = __shfl_sync(ALL_LANES, own_wanted, asker, lanes);
        Key least = Keys<Bits>::LAST;
#pragma unroll
        for (u32 i = 0; i < RUN; i++) {
          if (sums[i] >= wanted) least = lesser(least, run.keys[i]);
        }
        least = ~most(Key(~least));
        if (asker == part) found = least;
      }
      if (t < end && row < p.input.rows) write_weighted(p, row, t, survey, found);
    }
  }
}
