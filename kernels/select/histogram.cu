// Rows that fit in shared memory: a warp or a block loads one once, and finds each rank by histograms.

#include "select/onchip.cuh"
#include "select/targets.cuh"

// With one target, registers that the others would need are free.
template <class Bits, bool SEVERAL>
DEVICE void select_rows(const SelectParams& p) {
  using K = Keys<Bits>;
  using Key = typename K::Key;
  const u32 targets = SEVERAL ? p.targets.count : 1, step = SEVERAL ? p.copies.value : 1;

  for_each_row<Bits>(p.input, p.grouping, p.copies, [&](const RankScratch& group, u64 row, uint4* memory) {
    const KeySpan<Bits> keys{memory, u32(p.input.n)};
    if (!p.grouping.interleaved) {
      fetch(group, Row<Bits>::of(p.input, row), keys, true, [](u32 i) { return i; });
      group.sync();
    }
    const auto mine = keys.convert(group, p.input.order);
    group.reset();
    const auto range = group.enclose(mine.low, mine.high);
    // NaNs stay outside the histogram, as the padding does.
    const bool has_nans = K::is_float(p.input.order) && range.high == K::LAST;
    const Key high = range.high - has_nans;
    const CandidateRange<Key> all{lesser(range.low, high), high};
    const u32 padding = keys.packet_count() * K::LANES - keys.count;
    if (has_nans || padding) {
      count_keys(group, keys, all, group.bin_count());
    } else {
      const u32 shift = all.shift(group.bin_count());
      keys.for_each(group, [&](Key key, u32) { atomicAdd(group.bins + u32(key - all.low >> shift), 1); });
    }
    const auto sums = group.take_sums();
    const u32 nans = has_nans ? group.header().outside - padding : 0;

    // Each lane works out one target's position, and later its result.
    bool searched = false;
    for (u32 first = SEVERAL ? blockIdx.x % p.copies : 0; first < targets; first += 32 * step) {
      const u32 t = first + lane_id() * step;
      const Position position = position_of(p.targets, lesser(t, targets - 1), keys.count, nans);
      const bool is_nan = position.is_nan || position.rank >= keys.count - nans;
      const u32 wanted = is_nan ? ~0u : u32(position.rank) << 1 | (position.weight != 0);
      Answer<Bits> answer{K::LAST, K::LAST, Found<Key>::UNKNOWN};
      for (u32 lane = 0; lane < 32 && first + lane * step < targets; lane++) {
        const u32 its = SEVERAL ? __shfl_sync(ALL_LANES, wanted, lane) : wanted;
        if (its == ~0u) continue;
        if (searched) {
          group.sync();
          group.reset();
        }
        searched = true;
        const auto candidates = all.narrowed(group.bin_count(), group.find_bin(sums, its >> 1), all.high);
        const auto found = find_rank(group, keys, its >> 1, candidates);
        const auto upper = its & 1 ? find_next(group, keys, found) : found.key;
        if (!SEVERAL || lane_id() == lane) answer = {found.key, upper, found.position};
      }
      // An index comes with one target, which is NaN only if the row holds one.
      if (!SEVERAL && p.targets.indices && answer.index == Found<Key>::UNKNOWN) {
        if (!searched) group.sync();
        answer.index = keys.first_of(group, answer.lower);
      }
      if (group.rank() < 32 && t < targets) answer.write(p.input, p.targets, row, t, position);
    }
  });
}

template <class Bits>
DEVICE void with_one_target(const SelectParams& p) {
  select_rows<Bits, false>(p);
}

template <class Bits>
DEVICE void with_several_targets(const SelectParams& p) {
  select_rows<Bits, true>(p);
}

KERNEL_FOR_EACH_WIDTH(select_histogram_one, SelectParams, with_one_target, 1024)
KERNEL_FOR_EACH_WIDTH(select_histogram_several, SelectParams, with_several_targets, 1024)
