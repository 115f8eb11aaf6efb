// The k least of a group's keys, with ties to the lower position. Each thread holds its run of keys in
// registers. Histograms narrow the range that holds the k-th, until it ends with that key or is one key.
#pragma once

#include "common/histogram.cuh"
#include "common/stage.cuh"

template <class Bits, int PACKETS>
class ThreadKeys {
  using K = Keys<Bits>;
  using Key = typename K::Key;
  static constexpr u32 RUN = Stage<Bits, PACKETS>::RUN;
  static_assert(RUN <= 32);

  // Padded with LAST. Left undefined, they would hold their registers throughout the kernel.
  Key keys[RUN] = {};
  // `count` is the group's.
  u32 first = 0, count = 0;
  bool has_keys = false;

  DEVICE u32 mark_up_to(Key limit) const {
    u32 mask = 0;
    if (!has_keys) return 0;
#pragma unroll
    for (int i = 0; i < RUN; i++) K::mark_key(mask, i, keys[i], limit);
    return mask;
  }

 public:
  ThreadKeys() = default;

  DEVICE ThreadKeys(const Stage<Bits, PACKETS>& stage, const Order& order, u32 rank, u32 count)
      : first(rank * RUN), count(count), has_keys(first < count) {
    if (!has_keys) return;
    uint4 packets[PACKETS];
    stage.read_run(rank, packets);
    K::convert(order, packets);
#pragma unroll
    for (int i = 0; i < RUN; i++) keys[i] = K::lane(packets[i / K::LANES], i % K::LANES);
    if (first + RUN <= count) return;
#pragma unroll
    for (int i = 0; i < RUN; i++) keys[i] = i < count - first ? keys[i] : K::LAST;
  }

  // Of this thread's keys, without the padding.
  DEVICE Range<Key> range() const {
    Range<Key> found{K::LAST, 0};
    if (first + RUN <= count) {
#pragma unroll
      for (int i = 0; i < RUN; i++) found = {min(found.low, keys[i]), max(found.high, keys[i])};
    } else if (has_keys) {
#pragma unroll
      for (int i = 0; i < RUN; i++) {
        if (i < count - first) found = {min(found.low, keys[i]), max(found.high, keys[i])};
      }
    }
    return found;
  }

  // The keys that the group's threads count.
  DEVICE u32 with_padding() const { return ceil_div(count, RUN) * RUN; }

  // How far above `low` this thread's nearest key lies. Those below it wrap around.
  DEVICE Key distance_from(Key low) const {
    Key nearest = ~Key{0};
#pragma unroll
    for (int i = 0; i < RUN; i++) nearest = min(nearest, Key(keys[i] - low));
    return nearest;
  }

  // Counts a range's keys in a histogram.
  template <class H>
  DEVICE void count_in(const H& histogram, const CandidateRange<Key>& range) const {
    const u32 bin_count = histogram.bin_count(), shift = range.shift(bin_count);
    // Once few keys remain, most warps have none.
    const Key nearest = range.inside < bin_count / 256 ? distance_from(range.low) : 0;
    if (has_keys && nearest > range.high - range.low) {
      atomicAdd(histogram.bins + bin_count, RUN);
    } else if (has_keys) {
      // A key below the range wraps around. At worst it joins the bin that holds LAST.
#pragma unroll
      for (int i = 0; i < RUN; i++)
        atomicAdd(histogram.bins + u32(min(Key(keys[i] - range.low) >> shift, Key{bin_count})), 1);
    }
  }

  // The part of a range that a bin covers, as `count_in` counts it.
  static DEVICE CandidateRange<Key> narrowed(const CandidateRange<Key>& range, u32 bin_count,
                                             const RankBin& found) {
    return range.narrowed(bin_count, found, K::LAST);
  }

  // Narrows a range that has no key below it, until it is final. Its high end may be a guess, unless it is
  // also the low one.
  template <class H>
  DEVICE CandidateRange<Key> narrow(const H& histogram, CandidateRange<Key> range, u32 k) const {
    while (!range.is_final(k)) {
      count_in(histogram, range);
      const u32 bin_count = histogram.bin_count(), rank = k - 1 - range.below;
      const auto sums = histogram.take_sums();
      const bool is_beyond = histogram.rank() == histogram.size - 1 && sums.end() <= rank;
      if (is_beyond) histogram.header().found = {bin_count, sums.end(), ~0u};
      const RankBin found = histogram.find_bin(sums, rank);
      range = narrowed(range, bin_count, found);
      if (found.bin == bin_count) range.high = K::LAST;
    }
    return range;
  }

  // This thread's greatest key up to `limit`, or 0, and its least beyond, or LAST.
  DEVICE Range<Key> around(Key limit) const {
    Range<Key> found{0, K::LAST};
    if (!has_keys) return found;
#pragma unroll
    for (int i = 0; i < RUN; i++) {
      if (keys[i] <= limit) {
        found.low = max(found.low, keys[i]);
      } else {
        found.high = min(found.high, keys[i]);
      }
    }
    return found;
  }

  // The lowest position at which this thread has the key, or ~0.
  DEVICE u32 first_of(Key key) const {
    u32 found = ~0u;
    if (!has_keys) return found;
#pragma unroll
    for (int i = RUN - 1; i >= 0; i--) found = keys[i] == key ? first + i : found;
    return found;
  }

  // How many of this thread's keys are LAST, without the padding.
  DEVICE u32 count_last() const {
    return has_keys ? lesser(count - first, RUN) - count_bits(mark_up_to(K::LAST - 1)) : 0;
  }

  // Returns how many keys there are up to `limit`, and lists their positions in order unless they are more
  // than `most`. It ends with a barrier.
  template <class G>
  DEVICE u32 list_up_to(const G& group, Key limit, u32 most, u16* chosen) const {
    u32 taken = mark_up_to(limit), total;
    u16* to = chosen + group.sum_before(count_bits(taken), &total) + count_bits(taken);
    while (total <= most && taken) *--to = first + pop_top_bit(taken);
    group.sync();
    return total;
  }

  // Lists the positions of the keys that a final range takes, in order, and returns their number. Unless it
  // is `clean`, it takes only room_for(keys below it, keys inside) of its ties. It ends with a barrier.
  template <class G, class Room>
  DEVICE u32 list(const G& group, const CandidateRange<Key>& range, bool clean, Room room_for,
                  u16* chosen) const {
    u32 taken = mark_up_to(range.high), ties = 0;
    if (!clean) {
      const u32 below = range.low == 0 ? 0 : mark_up_to(range.low - 1);
      ties = taken & ~below;
      taken = below;
    }
    // One scan counts both, 16 bits each.
    u32 total;
    const u32 before = group.sum_before(count_bits(taken) | count_bits(ties) << 16, &total);
    const u32 room = room_for(total & 0xffff, total >> 16);
    if (ties && before >> 16 < room) {
      u32 left_out = ties;
      if (room - (before >> 16) >= count_bits(ties)) left_out = 0;
      for (u32 i = before >> 16; left_out && i < room; i++) left_out &= left_out - 1;
      taken |= ties ^ left_out;
    }
    u16* to = chosen + (before & 0xffff) + lesser(before >> 16, room) + count_bits(taken);
    while (taken) *--to = first + pop_top_bit(taken);
    group.sync();
    return (total & 0xffff) + lesser(total >> 16, room);
  }
};

// Runs of 32 keys, or 16 of 64 bits.
template <class Bits>
constexpr int LONG_RUN_PACKETS = sizeof(Bits) < 4 ? 2 * sizeof(Bits) : 8;
// Runs of 8 keys, or 16 of 8 bits, or 4 of 64.
template <class Bits>
constexpr int SHORT_RUN_PACKETS = sizeof(Bits) < 4 ? 1 : 2;
