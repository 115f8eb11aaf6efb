// Medium rows, for a large k or many q. A group holds a row in shared memory. It chooses the winners as
// `topk_whole` does, or takes all values, and sorts them.

#include "common/thread_keys.cuh"
#include "segment/lists.cuh"
#include "topk/arrange.cuh"

template <class Bits>
class HeldRow {
  using K = Keys<Bits>;
  using Key = typename K::Key;
  static constexpr u32 PACKETS = LONG_RUN_PACKETS<Bits>, RUN = MEDIUM_RUN<Bits>;
  using S = Stage<Bits, PACKETS>;
  using Own = ThreadKeys<Bits, PACKETS>;
  static_assert(S::RUN == RUN);

  const SegmentParams& p;
  // A group's shared memory: the stage, the histogram, the chosen positions, and as many again for sorting.
  const S stage;
  const GroupHistogram<LONG_RUN_BINS, true> histogram;
  u16* const chosen = static_cast<u16*>(histogram.end());

  static DEVICE u32 room_of(const SegmentParams& p, u32 threads) {
    return lesser(p.most_chosen, threads * RUN);
  }

  static DEVICE uint4* memory_of(const SegmentParams& p, u32 threads) {
    const u32 bytes = threads * (16 * PACKETS + 4 * LONG_RUN_BINS) + SCRATCH_HEADER_BYTES +
                      threads / 32 * SCRATCH_WARP_BYTES + 4 * room_of(p, threads);
    return dynamic_shared + (threadIdx.x >> bit_width(threads - 1)) * (bytes / 16);
  }

  // Lists the k best positions, in order, and returns their number.
  DEVICE u32 choose(const Own& keys, u32 length, u32 k) const {
    histogram.clear();
    const Range<Key> mine = keys.range();
    const auto range =
        histogram.enclose(mine.low, (k - 1) * RUN < length ? min(mine.low, mine.high) : mine.high);
    const auto candidates = keys.narrow(histogram, CandidateRange<Key>{range.low, range.high}, k);
    const auto room_for_ties = [&](u32, u32) { return k - candidates.below; };
    return keys.list(histogram, candidates, candidates.is_clean(k), room_for_ties, chosen);
  }

  DEVICE u32 choose_all(u32 length) const {
#pragma unroll 1
    for (u32 i = histogram.rank(); i < length; i += histogram.size) chosen[i] = i;
    histogram.sync();
    return length;
  }

  DEVICE Key chosen_key(u32 place) const { return stage[chosen[place]]; }

  DEVICE void write_sorted_answers(const MediumRow& row) const {
    const u32 length = row.length;
    const auto key_at = [&](u32 rank) { return chosen_key(rank); };
    const u32 nans = K::is_float(p.input.order) ? length - count_below(length, K::LAST, key_at) : 0;
#pragma unroll 1
    for (u32 t = histogram.rank(); t < p.targets[0].count; t += histogram.size) {
      const Position position = position_in(p.targets[0], t, length, nans);
      Answer<Bits> answer{key_at(position.rank), key_at(lesser(u32(position.rank) + 1, length - 1))};
      if (p.targets[0].indices) answer.index = row.start + chosen[count_below(length, answer.lower, key_at)];
      write_answer(p, row.number, t, position, nans, answer);
    }
  }

 public:
  DEVICE HeldRow(const SegmentParams& p, u32 threads)
      : p(p), stage{memory_of(p, threads)}, histogram(threads, stage.packets + threads * PACKETS) {}

  DEVICE void select(const MediumRow& row) const {
    const u32 length = row.length;
    const Row<Bits> source{row.address(p), length, p.input.contiguous ? nullptr : &p.input.reduced};
    stage.fetch(source, histogram.rank(), length, InOrder{});
    const u32 k = is_topk(p) ? lesser<u64>(p.results.k, length) : length;
    const u32 count = k == length ? choose_all(length)
                                  : choose(Own(stage, p.input.order, histogram.rank(), length), length, k);
#pragma unroll 1
    for (u32 i = histogram.rank(); i < count; i += histogram.size)
      stage[chosen[i]] = K::of(p.input.order, stage[chosen[i]]);
    if (!is_topk(p) || p.results.sorted) arrange<Bits>(histogram, stage, chosen, count, chosen + count);
    if (!is_topk(p)) {
      write_sorted_answers(row);
    } else if (histogram.rank() < k) {
      const RowResults<Bits> results = winners_of<Bits>(p, row.column, row.number);
#pragma unroll 1
      for (u32 i = histogram.rank(); i < k; i += histogram.size)
        results.write(i, chosen_key(i), row.start + chosen[i]);
    }
    histogram.sync();
  }
};

template <class Bits>
DEVICE void select_held(const SegmentParams& p) {
  for_each_medium_row<Bits, false>(
      p, [&](u32 threads, const MediumRow& row) { HeldRow<Bits>(p, threads).select(row); });
}

KERNEL_FOR_EACH_WIDTH(segment_held, SegmentParams, select_held, MOST_HOLDING_THREADS, 2)
