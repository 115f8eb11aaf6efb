// Rows that fit in shared memory: a warp or a block loads one once, and finds each rank by histograms.

#include "select/onchip.cuh"
#include "select/targets.cuh"

template <class Bits>
DEVICE void select_rows(const SelectParams& p) {
  using K = Keys<Bits>;

  for_each_row<Bits>(p.input, p.grouping, [&](const Crew<>& crew, u64 row, uint4* memory) {
    const KeySpan<Bits> keys{memory, u32(p.input.n)};
    if (!p.grouping.side_by_side) {
      fetch(crew, Row<Bits>::of(p.input, row), keys, true, [](u32 i) { return i; });
      crew.sync();
    }
    const auto mine = keys.convert(crew, p.input.order);
    const auto range = crew.enclose(mine.low, mine.high);
    const u32 nans = K::is_float(p.input.order) && range.high == K::LAST ? keys.count_last(crew) : 0;
    for (u32 t = 0; t < p.targets.count; t++) {
      const Position position = position_of(p.targets, t, keys.count, nans);
      Answer<Bits> answer{K::LAST, K::LAST};
      if (!position.is_nan) {
        const auto found = find_rank(crew, keys, position.rank, range);
        answer.lower = answer.upper = found.key;
        if (position.weight != 0) answer.upper = find_next(crew, keys, position.rank, found);
      }
      // An index comes with one target, which is NaN only if the row holds one.
      if (p.targets.indices) answer.index = keys.first_of(crew, answer.lower);
      if (crew.rank() == 0) answer.write(p.input, p.targets, row, t, position);
    }
  });
}

KERNEL_FOR_EACH_WIDTH(select_histogram, SelectParams, select_rows, 1024)
