// Two pivots for each target, from a sample of the row.
#pragma once

#include "select/rank.cuh"
#include "select/targets.cuh"

// One place from each of 2^log_count equal stretches of a row, scattered so that no period can match them.
DEVICE u64 sample_place(u32 i, u32 log_count, u64 n) {
  u32 scatter = (i + 1) * 0x9e3779b9;
  scatter = (scatter ^ scatter >> 15) * 0x85ebca6b;
  return __umul64hi((u64{i} << 32 | (scatter ^ scatter >> 13)) << 32 - log_count, n);
}

// The rank in a sample that very likely bounds the target from below or above. It may be outside the sample.
DEVICE int pivot_rank(const Targets& targets, u32 t, u64 n, u32 samples, u32 nans, float sigmas,
                      bool is_high) {
  const float m = targets.nan == NAN_SKIPPED ? samples - nans : samples;
  const float share = (position_of(targets, t, n, 0).rank + 0.5f) / n;
  if (sigmas < 0) return share < 0.5f ? samples - 1 : 0;
  // The constant covers the skew near either end.
  const float margin = sigmas * sqrtf(m * share * fabsf(1 - share)) + sigmas * sigmas / 2;
  return is_high ? share * m + margin : floorf(share * m - margin);
}

// All threads of the block call it, with the sample at the start of dynamic shared memory. It calls
// found(target, whether it is the high one, key) in one thread for each pivot.
template <class Bits, class Give>
DEVICE void find_pivots(const BracketParams& p, u64 n, u32 targets, Give found) {
  using K = Keys<Bits>;
  using Key = typename K::Key;
  const KeySpan<Bits> sample{dynamic_shared, 1u << p.log_samples};
  uint4* const scratch = dynamic_shared + p.scratch_packet;
  const Crew<> block(blockDim.x, scratch);
  const auto mine = sample.convert(block, p.input.order);
  const auto range = block.enclose(mine.low, mine.high);
  const u32 nans = K::is_float(p.input.order) && range.high == K::LAST ? sample.count_last(block) : 0;

  // Each pivot gets some of the warps, so that all are found at once.
  const u32 log_size = bit_width(blockDim.x - 1) - bit_width(2 * targets - 1),
            pivot = threadIdx.x >> log_size;
  if (pivot >= 2 * targets) return;
  const Crew<true> crew(1 << log_size, scratch + (pivot << log_size) * STAGE_BYTES / 32);
  const int rank = pivot_rank(p.targets, pivot / 2, n, sample.count, nans, p.sigmas, pivot % 2);
  Key key = rank < 0 ? 0 : K::LAST;
  if (rank >= 0 && rank < int(sample.count)) {
    // A pivot need not be exact, unless it is a frequent value. The slack widens a bracket by about a tenth.
    KeySpan<Bits> keys = sample;
    const auto near = narrow_to_rank(crew, keys, rank, range, 1 << p.log_samples / 2);
    key = pivot % 2 ? near.high : near.low;
  }
  if (crew.rank() == 0) found(pivot / 2, pivot % 2, key);
}
