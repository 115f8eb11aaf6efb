// Two pivots for each target, from a sample of the row.
#pragma once

#include "select/onchip.cuh"
#include "select/sample.cuh"
#include "select/targets.cuh"

// Starts to bring a row's first sample, which an earlier launch drew, to shared memory.
template <class Bits>
DEVICE void start_sample(const BracketParams& p, u64 number) {
#pragma unroll 1
  for (u32 i = threadIdx.x; i < p.sample_count / Keys<Bits>::LANES; i += blockDim.x)
    copy_async(dynamic_shared + p.sample_packet + i, sample_address<Bits>(p, number) + 16 * i);
  commit_copies();
}

// Waits for that, or else draws the attempt's sample. It ends with a barrier.
template <class Bits>
DEVICE void finish_sample(const BracketParams& p, const Row<Bits>& row, u32 attempt) {
  await_copies<0>();
  if (!p.samples || attempt > 0) {
    fetch(Group<>{blockDim.x}, row, KeySpan<Bits>{dynamic_shared + p.sample_packet, p.sample_count}, false,
          [&](u32 i) { return sample_place(p, attempt, i, row.n); });
  }
  __syncthreads();
}

// The rank in a sample that very likely bounds the target from below or above. It may be outside the sample.
DEVICE int pivot_rank(const BracketParams& p, u32 attempt, u32 t, u64 n, u32 nans, bool is_high) {
  const Targets& targets = p.targets;
  const u32 samples = p.sample_count;
  const float sigmas = p.sigmas;
  const float m = targets.nan == NAN_SKIPPED ? samples - nans : samples;
  const float share = __fdividef(position_of(targets, t, n, 0).rank + 0.5f, n);
  if (attempt < p.forced_misses) return share < 0.5f ? samples - 1 : 0;
  // The constant covers the skew near either end.
  const float margin = sigmas * sqrtf(m * share * fabsf(1 - share)) + sigmas * sigmas / 2;
  return is_high ? share * m + margin : floorf(share * m - margin);
}

// Waits for the block's counts, and gives some lanes the bins of their ranks. It means nothing in the others.
DEVICE RankBin find_bins(const RankScratch& block, u32 lanes, u32 rank) {
  __shared__ RankBin found[2 * MOST_BRACKETS];
  const auto sums = block.take_sums();
#pragma unroll 1
  while (lanes) {
    const u32 lane = pop_bit(lanes);
    sums.find(threadIdx.x, __shfl_sync(ALL_LANES, rank, lane), found[lane]);
  }
  __syncthreads();
  return found[lane_id() % (2 * MOST_BRACKETS)];
}

// Narrows the ranges of the `vague` lanes, each towards the lane's rank. The ranges are equal or apart, so
// they share the bins, and one round of barriers serves them all. All warps of the block hold the same lanes.
template <class Bits, class Key>
DEVICE void narrow_pivots(const RankScratch& block, const KeySpan<Bits>& sample, u32 vague, u32 rank,
                          CandidateRange<Key>& near) {
  const u32 lane = lane_id();
  const bool is_vague = vague >> lane & 1;
  // The first lane that has a range leads it.
  const u32 leader = __ffs(__match_any_sync(ALL_LANES, near.low) & vague) - 1;
  const u32 leaders = __ballot_sync(ALL_LANES, leader == lane);
  const u32 bin_count = block.bin_count() >> bit_width(count_bits(leaders) - 1);
  u32 first_bin = 0, start = 0;
#pragma unroll 1
  for (u32 rest = leaders, bins = 0; rest; bins += bin_count) {
    const u32 next = pop_bit(rest), count = __shfl_sync(ALL_LANES, near.inside, next);
    const CandidateRange<Key> range{__shfl_sync(ALL_LANES, near.low, next),
                                    __shfl_sync(ALL_LANES, near.high, next)};
    count_keys(block, sample, range, bin_count, bins);
    if (next >= leader) continue;
    first_bin += bin_count;
    start += count;
  }
  const RankBin found = find_bins(block, vague, start + rank - near.below);
  if (!is_vague) return;
  near = near.narrowed(bin_count, {found.bin - first_bin, found.before - start, found.inside}, near.high);
}

// Whether the keys are those of finite, wide floats of both signs.
template <class Bits, class Key>
DEVICE bool crosses_zero(const Order& order, Range<Key> range) {
  using K = Keys<Bits>;
  if (K::WIDTH < 32 || !K::is_float(order)) return false;
  const Key infinity = K::infinity(order);
  return ~infinity < range.low && range.low < K::LAST / 2 && K::LAST / 2 < range.high &&
         range.high < infinity;
}

// Most of their keys lie near zero, but few values do. So their first histogram has fine bins for the
// greatest 16 binades on either side, and the gap between those counts as one key.
template <class Bits, class Key>
DEVICE CandidateRange<Key> narrow_across_zero(const RankScratch& block, const KeySpan<Bits>& sample,
                                              Range<Key> range, u32 lanes, u32 rank) {
  using K = Keys<Bits>;
  constexpr Key ZERO = K::LAST / 2 + 1, BINADES = Key{16} << (K::WIDTH == 64 ? 52 : 23);
  const Key reach = greater(range.high - ZERO, ZERO - range.low), half = reach - lesser(reach, BINADES);
  const Range<Key> gap{greater(ZERO - half, range.low), lesser(ZERO + half, range.high)};
  const Key width = gap.high - gap.low;
  const CandidateRange<Key> closed{range.low, range.high - width};
  const u32 shift = closed.shift(block.bin_count());
  // A sample is whole packets, so no padding lies outside the range.
  sample.for_each(block, [&](Key key, u32) {
    const Key offset = key - min(max(key, gap.low), gap.high) + (gap.low - range.low);
    atomicAdd(block.bins + u32(offset >> shift), 1);
  });
  auto near = closed.narrowed(block.bin_count(), find_bins(block, lanes, rank), closed.high);
  if (near.low > gap.low) near.low += width;
  if (near.high >= gap.low) near.high += width;
  return near;
}

// The pivot that is most often in the sample, if it makes up a 16th of it and is not NaN.
template <class Key>
struct Frequent {
  bool exists;
  Key key;
};

// All threads of the block call it, with the sample in shared memory. It calls
// found(target, whether it is the high one, key, the nearest key within the sample's range) in one thread for
// each pivot.
template <class Bits, class Give>
DEVICE Frequent<typename Keys<Bits>::Key> find_pivots(const BracketParams& p, u32 attempt, u64 n, u32 targets,
                                                      Give found) {
  using K = Keys<Bits>;
  using Key = typename K::Key;
  const KeySpan<Bits> sample{dynamic_shared + p.sample_packet, p.sample_count};
  const RankScratch block(blockDim.x, dynamic_shared + p.scratch_packet, 2 * MOST_BINS);
  block.reset();
  const auto mine = sample.convert(block, p.input.order);
  const auto range = block.enclose(mine.low, mine.high);
  const u32 nans = K::is_float(p.input.order) && range.high == K::LAST ? sample.count_last(block) : 0;

  // Each lane works out one pivot's rank.
  const u32 of_lane = lesser(lane_id(), 2 * targets - 1);
  const int rank = pivot_rank(p, attempt, of_lane / 2, n, nans, of_lane % 2);
  const bool exists = lane_id() < 2 * targets && u32(rank) < sample.count;
  // A pivot need not be exact, unless it is a frequent value.
  const u32 enough = p.pivot_slack;
  CandidateRange<Key> near{range.low, range.high, 0, sample.count};
  if (crosses_zero<Bits>(p.input.order, range)) {
    const auto first = narrow_across_zero(block, sample, range, __ballot_sync(ALL_LANES, exists), rank);
    if (exists) near = first;
  }
  while (const u32 vague = __ballot_sync(ALL_LANES, exists && near.low < near.high && near.inside > enough))
    narrow_pivots(block, sample, vague, rank, near);
  if (threadIdx.x < 2 * targets) {
    const bool is_high = threadIdx.x % 2;
    const Key nearest = is_high ? near.high : near.low, outermost = rank < 0 ? 0 : K::LAST;
    found(threadIdx.x / 2, is_high, exists ? nearest : outermost, nearest);
  }
  const u32 repeats = exists && near.low == near.high && !(nans && near.low == K::LAST) ? near.inside : 0;
  const u32 most = ~warp_min(~(repeats * 32 + lane_id()));
  return {most / 32 >= sample.count / 16, __shfl_sync(ALL_LANES, near.low, most % 32)};
}
