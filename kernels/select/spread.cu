// A few rows that fit in the GPU's registers. A team of blocks takes one target of one row. Histograms narrow
// the range of keys that holds the rank, until the range ends with it or is one key.

#include "common/held.cuh"
#include "common/spread.cuh"
#include "select/targets.cuh"

template <class Bits, int PACKETS>
DEVICE void select_rows(const SpreadParams& p) {
  using K = Keys<Bits>;
  using Key = typename K::Key;

  const Stage<Bits, PACKETS> stage{dynamic_shared};
  const u32 team = blockIdx.x / p.sharing.blocks, number = team / p.targets.count, t = team % p.targets.count;
  const u32 start = blockIdx.x % p.sharing.blocks * p.sharing.stretch;
  const auto row = Row<Bits>::of(p.input, number);
  const u32 count = lesser(u32(row.n) - start, p.sharing.stretch);
  const bool is_plain = p.input.reduced.dims == 1;
  if (is_plain && threadIdx.x == 0) row.stretch(start, count).prefetch();
  Spread spread(p.sharing, dynamic_shared + blockDim.x * PACKETS);
  if (is_plain) {
    stage.fetch(row.stretch(start, count), threadIdx.x, count, InOrder{});
  } else {
#pragma unroll 4
    for (u32 i = threadIdx.x; i < count; i += blockDim.x) stage[i] = row[start + i];
    __syncthreads();
  }
  const Held<Bits, PACKETS> held(stage, p.input.order, threadIdx.x, count);
  const bool has_nan = K::is_float(p.input.order) && held.range().high == K::LAST;
  const u32 nans = __syncthreads_or(has_nan) ? spread.block.sum(held.count_last()) : 0;
  spread.begin();

  // The rank is known once the first round has brought the count of NaNs.
  __shared__ Position position;
  Cut<Key> cut{0, K::LAST};
  u32 k = 0;
  do {
    const auto rank_for = [&](u32 all_nans) {
      if (k == 0) {
        const Position found = position_of(p.targets, t, row.n, all_nans);
        k = found.is_nan ? row.n : found.rank + 1;
        if (threadIdx.x == 0) position = found;
      }
      return k - cut.below;
    };
    cut = held.narrow_once(spread, cut, [&] { return spread.judge(held.with_padding(), nans, rank_for); });
    if (position.is_nan) cut.low = cut.high = K::LAST;
  } while (!cut.is_final(k));

  // The greatest key up to the cut's end is the rank's. Unless it repeats, the next rank has the least
  // beyond.
  struct Finding {
    Range<Key> around;
    u32 index;
  };
  const auto enclose = [&](const Range<Key>& around) {
    const auto ends = spread.block.enclose(around.high, around.low);
    return Range<Key>{ends.high, ends.low};
  };
  Finding mine{enclose(held.around(cut.high)), ~0u};
  if (p.targets.indices) {
    const u32 first = spread.block.least(held.first_of(mine.around.low));
    if (first < count) mine.index = start + first;
  }
  if (threadIdx.x == 0) spread.post(mine);
  if (spread.part > 0) return;
  mine = {{0, K::LAST}, ~0u};
  if (threadIdx.x < p.sharing.blocks.value) mine = spread.template await<Finding>(threadIdx.x);
  const Range<Key> around = enclose(mine.around);
  Answer<Bits> answer{around.low, cut.is_clean(k) ? around.high : around.low};
  if (p.targets.indices) answer.index = spread.block.least(mine.around.low == around.low ? mine.index : ~0u);
  if (position.is_nan) answer.lower = answer.upper = K::LAST;
  if (threadIdx.x == 0) answer.write(p.input, p.targets, number, t, position);
}

template <class Bits>
DEVICE void with_long_runs(const SpreadParams& p) {
  select_rows<Bits, LONG_RUN_PACKETS<Bits>>(p);
}

template <class Bits>
DEVICE void with_short_runs(const SpreadParams& p) {
  select_rows<Bits, SHORT_RUN_PACKETS<Bits>>(p);
}

KERNEL_FOR_EACH_WIDTH(select_spread_long, SpreadParams, with_long_runs, 1024)
KERNEL_FOR_EACH_WIDTH(select_spread_short, SpreadParams, with_short_runs, 1024)
