// The key of a given rank among keys in shared memory. A histogram over the range that holds it narrows that
// range a thousandfold. The keys that remain move to a short list, and the last few are ranked by a warp.
#pragma once

#include "common/group.cuh"
#include "common/keys.cuh"
#include "common/verdict.cuh"

// A group with its scratch.
struct Crew : Group<> {
  struct Header {
    Verdict verdict;
    u32 cursors[2];
    // Counts the keys outside a histogram, which costs less than a branch around them.
    u32 outside;
  };
  static_assert(sizeof(Header) <= SCRATCH_HEADER_BYTES);

  u32 most_bins;

  DEVICE Crew(u32 size, void* scratch, u32 most_bins = MOST_BINS)
      : Group<>{size, static_cast<u64*>(scratch) + SCRATCH_HEADER_BYTES / 8}, most_bins(most_bins) {}

  DEVICE u32 bin_count() const { return lesser(8 * size, most_bins); }
  DEVICE Header& header() const { return *reinterpret_cast<Header*>(mail - SCRATCH_HEADER_BYTES / 8); }
  DEVICE uint4* bins() const { return reinterpret_cast<uint4*>(mail) + warps() * SCRATCH_WARP_BYTES / 16; }
  DEVICE uint4* list() const { return bins() + bin_count() / 4; }
  DEVICE uint4* end() const { return list() + size * LIST_BYTES_PER_THREAD / 16; }

  DEVICE bool has_bins() const { return 8 * rank() < bin_count(); }
  DEVICE uint4* my_bins() const { return bins() + 2 * rank(); }

  // Empties the bins and the cursors.
  DEVICE void clear() const {
    if (has_bins()) my_bins()[0] = my_bins()[1] = uint4{};
    if (rank() < 2) header().cursors[rank()] = 0;
  }
};

// Keys in shared memory, padded with LAST to whole packets.
template <class Bits>
struct KeySpan {
  using K = Keys<Bits>;
  using Key = typename K::Key;
  uint4* packets;
  u32 count;

  DEVICE u32 packet_count() const { return ceil_div(count, K::LANES); }
  DEVICE Bits& operator[](u32 i) const { return reinterpret_cast<Bits*>(packets)[i]; }

  // Calls visit(key, position) for this thread's keys, padding included.
  template <class G, class Visit>
  DEVICE void for_each(const G& group, Visit visit) const {
#pragma unroll 2
    for (u32 i = group.rank(); i < packet_count(); i += group.size) {
      const uint4 packet = packets[i];
#pragma unroll
      for (int lane = 0; lane < K::LANES; lane++) visit(K::lane(packet, lane), i * K::LANES + lane);
    }
  }

  // Gives each key from `low` to `high` a slot from `cursor`, and calls store(slot, position) for those
  // below `capacity`. It costs little for the keys that it passes over.
  template <class G, class Store>
  DEVICE void collect(const G& group, Key low, Key high, u32* cursor, u32 capacity, Store store) const {
    constexpr u32 BATCH = 32 / K::LANES;
    for (u32 first = group.rank(); first < packet_count(); first += BATCH * group.size) {
      u32 mask = 0;
      // A whole batch has no bounds to test.
      if (first + (BATCH - 1) * group.size < packet_count()) {
#pragma unroll
        for (int i = 0; i < BATCH; i++)
          K::mark(mask, i * K::LANES, packets[first + i * group.size], low, high - low);
      } else {
#pragma unroll 1
        for (u32 i = first, bit = 0; i < packet_count(); i += group.size, bit += K::LANES) {
          mask |= K::within(packets[i], low, high - low) << bit;
        }
      }
      if (!mask) continue;
      for (u32 slot = atomicAdd(cursor, count_bits(mask)); mask && slot < capacity; slot++) {
        const u32 bit = pop_top_bit(mask);
        store(slot, (first + bit / K::LANES * group.size) * K::LANES + bit % K::LANES);
      }
    }
  }

  // Turns the values that this thread's packets hold into keys, and returns their range.
  template <class G>
  DEVICE Range<Key> convert(const G& group, const Order& order) const {
    Range<Key> range{K::LAST, 0};
    const u32 whole = count / K::LANES;
    u32 i = group.rank();
#pragma unroll 2
    for (; i < whole; i += group.size) {
      uint4 packet[1] = {packets[i]};
      K::convert(order, packet);
      packets[i] = packet[0];
      range = {lesser(range.low, K::least(packet[0])), greater(range.high, K::greatest(packet[0]))};
    }
    if (i == whole && count % K::LANES) {
#pragma unroll 1
      for (u32 at = whole * K::LANES; at < (whole + 1) * K::LANES; at++) {
        const Key key = at < count ? K::of(order, (*this)[at]) : K::LAST;
        (*this)[at] = key;
        if (at < count) range = {lesser(range.low, key), greater(range.high, key)};
      }
    }
    return range;
  }

  // The lowest position that holds the key.
  template <class G>
  DEVICE u32 first_of(const G& group, Key key) const {
    u32 first = ~0u;
#pragma unroll 4
    for (int i = packet_count() - 1 - group.rank(); i >= 0; i -= group.size) {
      const uint4 packet = packets[i];
      bool holds = false;
#pragma unroll
      for (int lane = 0; lane < K::LANES; lane++) holds |= K::lane(packet, lane) == key;
      if (holds) first = i;
    }
    first = group.least(first);
    return first * K::LANES + __ffs(K::within(packets[first], key, 0)) - 1;
  }

  // How many keys are LAST, without the padding.
  template <class G>
  DEVICE u32 count_last(const G& group) const {
    u32 found = 0;
    for_each(group, [&](Key key, u32) { found += key == K::LAST; });
    return group.sum(found) - (packet_count() * K::LANES - count);
  }
};

template <class Key>
struct Found {
  // `next` is the key of the next rank, if `has_next`.
  Key key, next;
  bool has_next;
};

// A range that holds a rank: how many keys are below it, and how many inside.
template <class Key>
struct Narrowed {
  Key low, high;
  u32 below, count;
};

// A range of keys, cut into bins of 2^shift.
template <class Key>
struct Binning {
  Key low, high;
  u32 shift;

  DEVICE Binning(Key low, Key high, u32 bin_count)
      : low(low), high(high), shift(shift_for(high - low, bin_count)) {}

  // Counts the range's keys in the crew's bins, from `first_bin` on.
  template <class Bits>
  DEVICE void count(const Crew& crew, const KeySpan<Bits>& keys, u32 first_bin = 0) const {
    u32* const bins = reinterpret_cast<u32*>(crew.bins()) + first_bin;
    keys.for_each(crew, [&](Key key, u32) {
      atomicAdd(key - low <= high - low ? bins + u32(key - low >> shift) : &crew.header().outside, 1);
    });
  }

  DEVICE Narrowed<Key> narrowed(const Verdict& verdict) const {
    const Key start = low + (Key{verdict.bin} << shift);
    return {start, start + lesser<Key>(high - start, (Key{1} << shift) - 1), verdict.before, verdict.inside};
  }
};

// What a crew has counted, of which each thread holds eight bins. It serves any number of ranks.
class Tally {
  u32 before, totals[8] = {};

 public:
  // Takes the counts out of the bins.
  DEVICE void take(const Crew& crew, u32 below) {
    crew.sync();
    u32 sum = 0;
    if (crew.has_bins()) {
      const uint4 a = crew.my_bins()[0], b = crew.my_bins()[1];
      crew.my_bins()[0] = crew.my_bins()[1] = uint4{};
#pragma unroll
      for (int i = 0; i < 8; i++) totals[i] = sum += Keys<u32>::lane(i < 4 ? a : b, i % 4);
    }
    before = below + crew.sum_before(sum);
  }

  // One of the crew's threads writes the verdict. A barrier must follow.
  DEVICE void find(const Crew& crew, u32 rank, Verdict& to) const {
    Verdict::find(totals, crew.rank(), before, rank + 1, to);
  }
};

// A histogram of the keys in a range. The crew's bins are empty before and after.
template <class Key>
struct Census : Binning<Key>, Tally {
  template <class Bits>
  DEVICE Census(const Crew& crew, const KeySpan<Bits>& keys, Key low, Key high, u32 below)
      : Binning<Key>(low, high, crew.bin_count()) {
    this->count(crew, keys);
    take(crew, below);
  }
};

// Narrows a range that holds this rank until it is one key or holds at most `enough`. `keys` may become a
// list of fewer. The crew is clear before and after.
template <class Bits, class Key>
DEVICE Narrowed<Key> narrow_to_rank(const Crew& crew, KeySpan<Bits>& keys, u32 rank, Narrowed<Key> range,
                                    u32 enough) {
  using K = Keys<Bits>;
  while (range.low < range.high && range.count > enough) {
    const u32 room = crew.size * LIST_BYTES_PER_THREAD / sizeof(Bits);
    if (range.count <= room && keys.packet_count() * K::LANES > room) {
      const KeySpan<Bits> list{crew.list(), range.count};
      keys.collect(crew, range.low, range.high, &crew.header().cursors[0], room,
                   [&](u32 slot, u32 at) { list[slot] = keys[at]; });
      if (list.count + crew.rank() < list.packet_count() * K::LANES) list[list.count + crew.rank()] = K::LAST;
      keys = list;
      crew.sync();
      if (crew.rank() == 0) crew.header().cursors[0] = 0;
    }
    const Census<Key> census(crew, keys, range.low, range.high, range.below);
    census.find(crew, rank, crew.header().verdict);
    crew.sync();
    range = census.narrowed(crew.header().verdict);
  }
  return range;
}

// The crew must have been cleared.
template <class Bits, class Key>
DEVICE Found<Key> find_rank(const Crew& crew, KeySpan<Bits> keys, u32 rank, Narrowed<Key> range) {
  const auto [low, high, below, at_most] = narrow_to_rank(crew, keys, rank, range, 32);
  // The count is too high only for LAST, where the next key is the same anyway.
  if (low == high) return {low, low, below + at_most > rank + 1};
  Key* const few = reinterpret_cast<Key*>(crew.bins());
  u32& count = crew.header().cursors[1];
  keys.collect(crew, low, high, &count, 32, [&](u32 slot, u32 at) { few[slot] = keys[at]; });
  crew.sync();
  const Key mine = warp_sort(lane_id() < count ? few[lane_id()] : Keys<Bits>::LAST);
  const u32 lane = rank - below;
  return {__shfl_sync(ALL_LANES, mine, lane), __shfl_sync(ALL_LANES, mine, lane + 1), lane + 1 < count};
}

// The key of the rank after the one that was found.
template <class Bits, class Key>
DEVICE Key find_next(const Crew& crew, KeySpan<Bits> keys, const Found<Key>& found) {
  if (found.has_next) return found.next;
  Key next = Keys<Bits>::LAST;
  keys.for_each(crew, [&](Key key, u32) { next = key > found.key ? lesser(next, key) : next; });
  return crew.least(next);
}
