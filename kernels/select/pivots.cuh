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

// Narrows the ranges of the `vague` lanes, each towards the lane's rank. The ranges are equal or apart, so
// they share the bins, and one round of barriers serves them all. All warps of the block hold the same lanes.
template <class Bits, class Key>
DEVICE void narrow_pivots(const Crew& block, const KeySpan<Bits>& sample, u32 vague, u32 rank,
                          Narrowed<Key>& near) {
  __shared__ Verdict verdicts[2 * MOST_BRACKETS];
  const u32 lane = lane_id();
  const bool is_vague = vague >> lane & 1;
  // The first lane that has a range leads it.
  const u32 leader = __ffs(__match_any_sync(ALL_LANES, near.low) & vague) - 1;
  const u32 leaders = __ballot_sync(ALL_LANES, leader == lane);
  const u32 bin_count = block.bin_count() >> bit_width(count_bits(leaders) - 1);
  u32 first_bin = 0, start = 0;
#pragma unroll 1
  for (u32 rest = leaders, bins = 0; rest; bins += bin_count) {
    const u32 next = pop_bit(rest), count = __shfl_sync(ALL_LANES, near.count, next);
    Binning<Key>(__shfl_sync(ALL_LANES, near.low, next), __shfl_sync(ALL_LANES, near.high, next), bin_count)
        .count(block, sample, bins);
    if (next < leader) first_bin += bin_count, start += count;
  }
  Tally tally;
  tally.take(block, 0);
#pragma unroll 1
  for (u32 rest = vague; rest;) {
    const u32 next = pop_bit(rest);
    tally.find(block, __shfl_sync(ALL_LANES, start + rank - near.below, next), verdicts[next]);
  }
  __syncthreads();
  if (!is_vague) return;
  const Verdict found = verdicts[lane];
  near = Binning<Key>(near.low, near.high, bin_count)
             .narrowed({found.bin - first_bin, found.before - start + near.below, found.inside});
}

// The pivot that is most often in the sample, if it makes up a 16th of it and is not NaN.
template <class Key>
struct Frequent {
  bool exists;
  Key key;
};

// All threads of the block call it, with the sample at the start of dynamic shared memory. It calls
// found(target, whether it is the high one, key) in one thread for each pivot.
template <class Bits, class Give>
DEVICE Frequent<typename Keys<Bits>::Key> find_pivots(const BracketParams& p, u32 attempt, u64 n, u32 targets,
                                                      Give found) {
  using K = Keys<Bits>;
  using Key = typename K::Key;
  const KeySpan<Bits> sample{dynamic_shared, 1u << p.log_samples};
  const Crew block(blockDim.x, dynamic_shared + p.scratch_packet, 2 * MOST_BINS);
  block.clear();
  const auto mine = sample.convert(block, p.input.order);
  const auto range = block.enclose(mine.low, mine.high);
  const u32 nans = K::is_float(p.input.order) && range.high == K::LAST ? sample.count_last(block) : 0;

  // Each lane works out one pivot's rank.
  const u32 of_lane = lesser(lane_id(), 2 * targets - 1);
  const int rank = pivot_rank(p, attempt, of_lane / 2, n, nans, of_lane % 2);
  const bool exists = lane_id() < 2 * targets && u32(rank) < sample.count;
  // A pivot need not be exact, unless it is a frequent value. The slack widens a bracket by about a tenth.
  const u32 enough = 1 << p.log_samples / 2;
  Narrowed<Key> near{range.low, range.high, 0, sample.count};
  while (const u32 vague = __ballot_sync(ALL_LANES, exists && near.low < near.high && near.count > enough))
    narrow_pivots(block, sample, vague, rank, near);
  if (threadIdx.x < 2 * targets) {
    const bool is_high = threadIdx.x % 2;
    found(threadIdx.x / 2, is_high, !exists ? (rank < 0 ? 0 : K::LAST) : is_high ? near.high : near.low);
  }
  const u32 repeats = exists && near.low == near.high && !(nans && near.low == K::LAST) ? near.count : 0;
  const u32 most = ~warp_min(~(repeats * 32 + lane_id()));
  return {most / 32 >= sample.count / 16, __shfl_sync(ALL_LANES, near.low, most % 32)};
}
