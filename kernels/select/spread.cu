// A few rows that fit in the GPU's registers. A team of blocks takes one target of one row. Histograms narrow
// the range of keys that holds the rank, until the range ends with it or is one key.

#include "common/spread.cuh"
#include "select/targets.cuh"

// Returns false if it found blocks absent.
template <class Bits, int PACKETS, bool ALL_CAME>
DEVICE bool select_row(const SpreadParams& p, Spread& spread, Roster roster, Position& position) {
  using K = Keys<Bits>;
  using Key = typename K::Key;

  const u32 team = blockIdx.x / p.sharing.blocks, number = team / p.targets.count, t = team % p.targets.count;
  Stretch<Bits, PACKETS, ALL_CAME> stretch(p.input, number, p.sharing, roster);
  const auto& own_keys = stretch.keys;
  const u32 n = p.input.n;

  u32 nans = 0;
  if (K::is_float(p.input.order)) {
    stretch.for_each([&] {
      if (__syncthreads_or(own_keys.range().high == K::LAST)) nans += spread.block.sum(own_keys.count_last());
    });
  }

  // The rank is known once the first round has brought the count of NaNs.
  CandidateRange<Key> candidates{0, K::LAST};
  u32 k = 0;
  const auto rank_for = [&](u32 all_nans) {
    if (k == 0) {
      const Position found = position_of(p.targets, t, n, all_nans);
      k = found.is_nan ? n : found.rank + 1;
      if (threadIdx.x == 0) position = found;
    }
    return k - 1 - candidates.below;
  };
  do {
    u32 keys = 0;
    stretch.for_each([&] {
      own_keys.count_in(spread, candidates);
      keys += own_keys.with_padding();
    });
    const RankBin* const found = spread.find_bin(keys, nans, rank_for);
    if (!found) return false;
    candidates = own_keys.narrowed(candidates, spread.bin_count(), *found);
    if (position.is_nan) candidates.low = candidates.high = K::LAST;
  } while (!candidates.is_final(k));

  // The greatest key up to the range's end is the rank's. Unless it repeats, the next rank has the least
  // beyond.
  struct Finding {
    Range<Key> around;
    u32 index;
  };
  const auto enclose = [&](const Range<Key>& around) {
    const auto ends = spread.block.enclose(around.high, around.low);
    return Range<Key>{ends.high, ends.low};
  };
  stretch.for_each([&] {
    Finding found{enclose(own_keys.around(candidates.high)), ~0u};
    if (p.targets.indices) {
      const u32 first = spread.block.least(own_keys.first_of(found.around.low));
      if (first < stretch.count) found.index = stretch.start + first;
    }
    if (threadIdx.x == 0) spread.post(stretch.part, found);
  });
  if (roster.member > 0) return true;
  Finding mine{{0, K::LAST}, ~0u};
  if (threadIdx.x < p.sharing.blocks.value) mine = spread.template await<Finding>(threadIdx.x);
  const Range<Key> around = enclose(mine.around);
  Answer<Bits> answer{around.low, candidates.is_clean(k) ? around.high : around.low};
  if (p.targets.indices) answer.index = spread.block.least(mine.around.low == around.low ? mine.index : ~0u);
  if (position.is_nan) answer.lower = answer.upper = K::LAST;
  if (threadIdx.x == 0) answer.write(p.input, p.targets, number, t, position);
  return true;
}

template <class Bits, int PACKETS>
DEVICE void select_rows(const SpreadParams& p) {
  __shared__ Position position;
  if (p.targets.device_q && threadIdx.x == 0) prefetch_l2(p.targets.device_q);
  Spread spread(p.sharing, dynamic_shared + blockDim.x * PACKETS);
  if (select_row<Bits, PACKETS, true>(p, spread, full_roster(p.sharing), position)) return;
  if (spread.roster().has_this_block())
    select_row<Bits, PACKETS, false>(p, spread, spread.roster(), position);
}

template <class Bits>
DEVICE void with_long_runs(const SpreadParams& p) {
  select_rows<Bits, LONG_RUN_PACKETS<Bits>>(p);
}

template <class Bits>
DEVICE void with_short_runs(const SpreadParams& p) {
  select_rows<Bits, SHORT_RUN_PACKETS<Bits>>(p);
}

EARLY_KERNEL_FOR_EACH_WIDTH(select_spread_long, SpreadParams, with_long_runs, 1024, 1)
EARLY_KERNEL_FOR_EACH_WIDTH(select_spread_short, SpreadParams, with_short_runs, 1024, 1)
