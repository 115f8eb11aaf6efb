// Medium rows, for a few ranks or a moderate k. A group reads a row to count its keys within a sample's
// bracket, and again, most often from L2, to collect those of the bin that holds the rank.

#include "common/histogram.cuh"
#include "segment/packets.cuh"

template <class Bits, bool TOPK>
class CountedRow {
  using K = Keys<Bits>;
  using Key = typename K::Key;
  using Element = ElementOf<Key, u32>;
  using Row = PacketRow<Bits>;
  static constexpr u32 LANES = K::LANES, SAMPLES = 32;
  // Sorting more candidates than this takes longer than another read.
  static constexpr u32 FEW = 96, ROOM = TOPK ? COUNTED_LIST_BYTES / sizeof(Element) : FEW;
  // The values before the packets are piece 0, and those after them the last piece.
  static constexpr u32 ALL_PIECES = ~0u;

  // A byte tells so many bins apart. A whole block has more bins instead, and too long a row for tags.
  static constexpr u32 TAGS = 256, TAG_BYTES = TOPK ? 0 : 128 * MEDIUM_RUN<Bits>;
  static constexpr u32 HISTOGRAM_BYTES = 4 * TAGS + SCRATCH_HEADER_BYTES + SCRATCH_WARP_BYTES;

  const SegmentParams& p;
  const MediumRow& place;
  const Row row{p, place.address(p), place.length};
  Element* const list;
  const GroupHistogram<8, true> histogram;
  // For a rank, each value in the packets leaves the number of its bin here, which spares the second read.
  u8* const tags;
  const bool has_tags = !TOPK && histogram.bin_count() == TAGS;

  Key outer_key;

  DEVICE u32 outer_position() const { return row.outer_position(histogram.rank()); }
  DEVICE u32& listed() const { return histogram.header().counters[0]; }

  // Bin 0 also takes all lower keys, and the last bin all higher ones.
  struct Bins {
    Key base;
    u32 shift, last;

    static DEVICE Bins around(const Range<Key>& keys, u32 count) {
      u32 shift = shift_for(keys.high - keys.low, count);
      shift += keys.high - keys.low >> shift > count - 3;
      return {keys.low - lesser(keys.low, Key{1} << shift), shift, count - 1};
    }

    DEVICE u32 of(Key key) const { return min(max(key, base) - base >> shift, Key{last}); }

    DEVICE Range<Key> keys_of(u32 bin) const {
      const Key start = base + (Key{bin} << shift);
      return {bin ? start : 0, bin < last ? start + lesser(K::LAST - start, (Key{1} << shift) - 1) : K::LAST};
    }
  };

  struct alignas(LANES) PacketTags {
    std::conditional_t<LANES == 2, u16, u32> words[(LANES + 3) / 4];
  };

  // Returns how many of this thread's keys are LAST.
  DEVICE u32 count_keys(const Bins& bins) const {
    u32 lasts = 0;
    row.for_each_batch(histogram, [&](u32 first, const auto& keys) {
#pragma unroll
      for (u32 i = 0; i < Row::IN_FLIGHT; i++) {
        if (first + 32 * i >= row.packets) break;
        PacketTags own{};
#pragma unroll
        for (u32 lane = 0; lane < LANES; lane++) {
          const u32 bin = bins.of(K::lane(keys[i], lane));
          atomicAdd(histogram.bins + bin, 1);
          own.words[lane / 4] += bin << lane % 4 * 8;
        }
        if (has_tags) reinterpret_cast<PacketTags*>(tags)[first + 32 * i] = own;
        if (K::greatest(keys[i]) == K::LAST) lasts += count_bits(K::within(keys[i], K::LAST, 0));
      }
    });
    if (outer_position() >= row.length) return lasts;
    atomicAdd(histogram.bins + bins.of(outer_key), 1);
    return lasts + (outer_key == K::LAST);
  }

  // Lists the positions of a range's keys. It takes the highest key only up to the `last_piece`. Or, with a
  // `shift` that is not negative, it counts them in bins of pieces.
  DEVICE void take(const Range<Key>& range, u32 last_piece, int shift) const {
    const Key span = range.high - range.low;
    row.for_each_batch(histogram, [&](u32 first, const auto& keys) {
      u32 marks = 0;
#pragma unroll
      for (u32 i = 0; i < Row::IN_FLIGHT; i++) {
        const u32 packet = first + 32 * i, is_late = packet >= last_piece;
        if (packet < row.packets && span >= is_late)
          K::mark(marks, i * LANES, keys[i], range.low, span - is_late);
      }
      if (marks == 0) return;
      if (shift >= 0) {
#pragma unroll 1
        for (u32 piece = first + 1; marks; piece += 32, marks >>= LANES)
          atomicAdd(histogram.bins + (piece >> shift), count_bits(marks & (1 << LANES) - 1));
        return;
      }
      Element* to = list + atomicAdd(&listed(), count_bits(marks));
      while (marks) {
        const u32 bit = pop_top_bit(marks);
        to++->index = row.head + (first + bit / LANES * 32) * LANES + bit % LANES;
      }
    });
  }

  // The same for the values outside the packets.
  DEVICE void take_outer(const Range<Key>& range, u32 last_piece, int shift) const {
    const u32 outer = outer_position(), piece = outer < row.head ? 0 : row.packets + 1;
    if (outer >= row.length || outer_key - range.low > range.high - range.low) return;
    if (outer_key == range.high && piece > last_piece) return;
    if (shift >= 0) {
      atomicAdd(histogram.bins + (piece >> shift), 1);
    } else {
      list[atomicAdd(&listed(), 1)].index = outer;
    }
  }

  // Lists the positions that have this tag.
  DEVICE void take_tagged(u32 tag) const {
    const u32 count = row.packets * LANES;
#pragma unroll 1
    for (u32 first = 16 * histogram.rank(); first < count; first += 16 * histogram.size) {
      const uint4 packet = *reinterpret_cast<const uint4*>(tags + first);
      u32 marks = 0;
#pragma unroll
      for (u32 i = 0; i < 4; i++) {
        // Only a byte of 0 neither has its top bit nor carries into it.
        const u32 unlike = Keys<u32>::lane(packet, i) ^ tag * 0x01010101;
        marks |= (~((unlike & 0x7f7f7f7f) + 0x7f7f7f7f | unlike) & 0x80808080) >> 7 - i;
      }
      while (marks) {
        const u32 bit = pop_top_bit(marks), at = first + bit % 8 * 4 + bit / 8;
        if (at < count) list[atomicAdd(&listed(), 1)].index = row.head + at;
      }
    }
  }

  // The elements of a range that holds the rank, in order. Of many ties, it takes at most 64 beyond the rank.
  DEVICE const Element* collect(const CandidateRange<Key>& range, u32 bin, u32 rank, u32& count) const {
    bool counts_ties = !are_few(range);
    const u32 shift = shift_for(row.packets + 1, histogram.bin_count());
#pragma unroll 1
    for (u32 last_piece = ALL_PIECES;; counts_ties = false) {
      const Range<Key> keys{TOPK && !counts_ties ? 0 : range.low, range.high};
      take_outer(keys, last_piece, counts_ties ? shift : -1);
      if (has_tags && are_few(range)) {
        take_tagged(bin);
      } else {
        take(keys, last_piece, counts_ties ? shift : -1);
      }
      if (!counts_ties) break;
      const u32 last = histogram.find_bin(histogram.take_sums(), TOPK ? rank - range.below : 0).bin;
      last_piece = (last + 1 << shift) - 1;
    }
    histogram.sync();
    count = listed();
#pragma unroll 2
    for (u32 i = histogram.rank(); i < count; i += histogram.size) list[i].key = row.key(list[i].index);
    histogram.sync();
    return sort_elements(histogram, list, TOPK ? list + ROOM : reinterpret_cast<Element*>(tags), count);
  }

  DEVICE bool are_few(const CandidateRange<Key>& range) const {
    return range.inside <= FEW && (!TOPK || range.below + range.inside <= ROOM);
  }

  // Where the bracket passes the sample's end, it reaches on by a multiple of its width.
  static DEVICE Range<Key> bracket_of(Key sample, u32 rank) {
    const int margin = 2 + lesser(lesser(rank, SAMPLES - 1 - rank) * 3 / 4, 6u);
    const int first = rank - margin, last = rank + 1 + margin;
    Range<Key> keys{__shfl_sync(ALL_LANES, sample, greater(first, 0)),
                    __shfl_sync(ALL_LANES, sample, lesser<int>(last, SAMPLES - 1))};
    const Key reach = lesser<Key>(keys.high - keys.low, K::LAST / 4) * 4;
    if (first < 0) keys.low -= lesser(keys.low, reach);
    if (last >= int(SAMPLES)) keys.high += lesser<Key>(K::LAST - keys.high, reach);
    return keys;
  }

  // Every warp draws the same, and sorts it.
  DEVICE Key draw_sample() const {
    const u32 stretch = row.length / SAMPLES;
    return warp_sort(row.key(lane_id() * stretch + __umulhi(lane_id() * lane_id() * 0x9e3779b1, stretch)));
  }

  // The first read also counts the NaNs, on which `rank_of` depends. Ends with few candidates or one key.
  template <class RankOf>
  DEVICE CandidateRange<Key> narrow(u32 sample_rank, Key sample, u32& rank, u32& bin, RankOf rank_of) const {
    const Key guess = __shfl_sync(ALL_LANES, sample, sample_rank);
    bool tries_guess = count_bits(__ballot_sync(ALL_LANES, sample == guess)) > 2;
    Range<Key> next = bracket_of(sample, sample_rank), known{0, K::LAST};
    histogram.sync();
    histogram.clear();
    if (histogram.rank() == 0) listed() = 0;
    histogram.sync();
    // A row that is little more than its winners is sorted whole.
    if (TOPK && row.length <= p.results.k + ROOM / 4) return {0, K::LAST, 0, 0};
#pragma unroll 1
    for (bool is_first = true;; is_first = false) {
      const Bins bins = Bins::around(next, histogram.bin_count());
      const u32 lasts = count_keys(bins);
      if (is_first) rank = rank_of(K::is_float(p.input.order) ? histogram.sum(lasts) : 0);
      const RankBin found = histogram.find_bin(histogram.take_sums(), rank);
      bin = found.bin;
      const Range<Key> keys = bins.keys_of(bin);
      const CandidateRange<Key> range{keys.low, keys.high, found.before, found.inside};
      if (are_few(range) || keys.low == keys.high) return range;
      next = known = {greater(known.low, keys.low), lesser(known.high, keys.high)};
      // A frequent key would otherwise take a read for each digit.
      if (tries_guess && guess - known.low <= known.high - known.low) next = {guess, guess};
      tries_guess = false;
    }
  }

 public:
  // A group's shared memory has the list, the histogram and the tags. The sort then takes the room of the
  // last.
  static constexpr u32 WARP_BYTES =
      ROOM * sizeof(Element) + (TOPK ? COUNTED_LIST_BYTES : HISTOGRAM_BYTES + TAG_BYTES);

  DEVICE CountedRow(const SegmentParams& p, const MediumRow& place, u32 threads, void* memory)
      : p(p),
        place(place),
        list(static_cast<Element*>(memory)),
        histogram(threads, list + ROOM, TOPK || threads == STREAMED_THREADS ? histogram.UNLIMITED : TAGS),
        tags(reinterpret_cast<u8*>(list + ROOM) + threads / 32 * HISTOGRAM_BYTES) {}

  DEVICE void select() {
    const Targets& targets = p.targets[0];
    const u32 winners = lesser<u64>(p.results.k, row.length);
    const Bits outer = row[lesser(outer_position(), row.length - 1)];
    const Key sample = draw_sample();
    outer_key = K::of(p.input.order, outer);
    const u32 sample_nans =
        K::is_float(p.input.order) ? count_bits(__ballot_sync(ALL_LANES, sample == K::LAST)) : 0;
    Key lower = 0;
    // A result between two ranks takes a second search only if the first has not seen the upper one.
#pragma unroll 1
    for (u32 t = 0, side = 0; TOPK || t < targets.count;) {
      const u32 sample_rank =
          TOPK ? (winners - 1) * SAMPLES / row.length : position_in(targets, t, SAMPLES, sample_nans).rank;
      Position position{winners - 1};
      u32 rank = 0, bin = 0, nans = 0, count = 0;
      const CandidateRange<Key> range = narrow(sample_rank, sample, rank, bin, [&](u32 found_nans) {
        nans = found_nans;
        if (!TOPK) position = position_in(targets, t, row.length, nans);
        return position.rank + side;
      });
      const bool needs_list = TOPK || targets.indices || range.low < range.high;
      const Element* const sorted = needs_list ? collect(range, bin, rank, count) : nullptr;
      if (TOPK) {
        const RowResults<Bits> results = winners_of<Bits>(p, place.column, place.number);
#pragma unroll 1
        for (u32 i = histogram.rank(); i < winners; i += histogram.size)
          results.write(i, sorted[i].key, place.start + sorted[i].index);
        return;
      }
      const u32 inside = rank - range.below;
      const auto key_at = [&](u32 i) { return range.low < range.high ? sorted[i].key : range.low; };
      const Key key = key_at(inside);
      if (side == 0) lower = key;
      const bool needs_next = side == 0 && position.weight > 0, has_next = inside + 1 < range.inside;
      side = needs_next && !has_next;
      if (side) continue;
      if (histogram.rank() == 0) {
        const u32 first = targets.indices ? sorted[count_below(lesser(inside, count), key, key_at)].index : 0;
        const Key upper = needs_next ? key_at(inside + 1) : key;
        write_answer<Bits>(p, place.number, t, position, nans, {lower, upper, place.start + first});
      }
      t++;
    }
  }
};

template <class Bits, bool TOPK>
DEVICE void select_counted(const SegmentParams& p) {
  using Counted = CountedRow<Bits, TOPK>;
  __shared__ uint4 memory[STREAMED_THREADS / 32][Counted::WARP_BYTES / 16];
  for_each_medium_row<Bits, true>(p, [&](u32 threads, const MediumRow& row) {
    Counted(p, row, threads, memory[(threadIdx.x & -threads) / 32]).select();
  });
}

template <class Bits>
DEVICE void for_winners(const SegmentParams& p) {
  select_counted<Bits, true>(p);
}

template <class Bits>
DEVICE void for_ranks(const SegmentParams& p) {
  select_counted<Bits, false>(p);
}

KERNEL_FOR_EACH_WIDTH(segment_counted_winners, SegmentParams, for_winners, STREAMED_THREADS, 4)
KERNEL_FOR_EACH_WIDTH(segment_counted_ranks, SegmentParams, for_ranks, STREAMED_THREADS, 3)
