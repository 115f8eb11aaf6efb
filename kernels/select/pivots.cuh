// Two pivots for each target, from a sample of the row.
#pragma once

#include "select/rank.cuh"
#include "select/targets.cuh"

// One place from each of 2^log_count equal stretches of a row, scattered so that no period can match them.
DEVICE u64 sample_place(u32 attempt, u32 i, u32 log_count, u64 n) {
  u32 scatter = ((attempt << log_count) + i + 1) * 0x9e3779b9;
  scatter = (scatter ^ scatter >> 15) * 0x85ebca6b;
  return __umul64hi((u64{i} << 32 | (scatter ^ scatter >> 13)) << 32 - log_count, n);
}

// The rank in a sample that very likely bounds the target from below or above. It may be outside the sample.
DEVICE int pivot_rank(const BracketParams& p, u32 attempt, u32 t, u64 n, u32 nans, bool is_high) {
  const Targets& targets = p.targets;
  const u32 samples = 1 << p.log_samples;
  const float sigmas = p.sigmas;
  const float m = targets.nan == NAN_SKIPPED ? samples - nans : samples;
  const float share = (position_of(targets, t, n, 0).rank + 0.5f) / n;
  if (attempt < p.forced_misses) return share < 0.5f ? samples - 1 : 0;
  // The constant covers the skew near either end.
  const float margin = sigmas * sqrtf(m * share * fabsf(1 - share)) + sigmas * sigmas / 2;
  return is_high ? share * m + margin : floorf(share * m - margin);
}

// All threads of the block call it, with the sample at the start of dynamic shared memory. It calls
// found(target, whether it is the high one, key) in one thread for each pivot.
template <class Bits, class Give>
DEVICE void find_pivots(const BracketParams& p, u32 attempt, u64 n, u32 targets, Give found) {
  using K = Keys<Bits>;
  using Key = typename K::Key;
  const KeySpan<Bits> sample{dynamic_shared, 1u << p.log_samples};
  const Crew block(blockDim.x, dynamic_shared + p.scratch_packet, 2 * MOST_BINS);
  block.clear();
  const auto mine = sample.convert(block, p.input.order);
  const auto range = block.enclose(mine.low, mine.high);
  const u32 nans = K::is_float(p.input.order) && range.high == K::LAST ? sample.count_last(block) : 0;

  const Census<Key> census(block, sample, range.low, range.high, 0);
  // Each lane works out one pivot's rank.
  const u32 of_lane = lesser(lane_id(), 2 * targets - 1);
  const int rank = pivot_rank(p, attempt, of_lane / 2, n, nans, of_lane % 2);
  __shared__ Verdict verdicts[2 * MOST_BRACKETS];
#pragma unroll 1
  for (u32 pivot = 0; pivot < 2 * targets; pivot++)
    census.find(block, __shfl_sync(ALL_LANES, rank, pivot), verdicts[pivot]);
  __syncthreads();

  // A pivot need not be exact, unless it is a frequent value. The slack widens a bracket by about a tenth.
  const u32 enough = 1 << p.log_samples / 2;
  const bool exists = lane_id() < 2 * targets && u32(rank) < sample.count;
  Narrowed<Key> near{};
  if (exists) near = census.narrowed(verdicts[lane_id()]);
  while (const u32 vague = __ballot_sync(ALL_LANES, near.low < near.high && near.count > enough)) {
    const u32 pivot = __ffs(vague) - 1;
    KeySpan<Bits> keys = sample;
    const auto nearer = narrow_to_rank(block, keys, __shfl_sync(ALL_LANES, rank, pivot),
                                       census.narrowed(verdicts[pivot]), enough);
    if (exists && rank - nearer.below < nearer.count) near = nearer;
  }
  if (threadIdx.x < 2 * targets) {
    const bool is_high = threadIdx.x % 2;
    found(threadIdx.x / 2, is_high, !exists ? (rank < 0 ? 0 : K::LAST) : is_high ? near.high : near.low);
  }
}
