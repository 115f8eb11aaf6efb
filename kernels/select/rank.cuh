// The key of a given rank among keys in shared memory. A histogram over the range that holds it narrows that
// range a thousandfold. The keys that remain move to a short list, and the last few are ranked by a warp.
#pragma once

#include "common/histogram.cuh"

// A group's histogram, and after it room for a short list of keys.
struct RankScratch : GroupHistogram<8> {
  DEVICE RankScratch(u32 size, void* scratch, u32 most_bins = MOST_BINS)
      : GroupHistogram(size, scratch, most_bins) {}

  DEVICE uint4* list() const { return static_cast<uint4*>(end()); }
  DEVICE u32& cursor(u32 which) const { return header().counters[which]; }

  // Empties the bins and the header.
  DEVICE void reset() const {
    clear();
    if (rank() < 2) cursor(rank()) = 0;
    if (rank() == 2) header().outside = 0;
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

  // Calls visit(an array of packets, the first one's number) for this thread's packets below `end`. A
  // thread's packets are a group's size apart. Several at a time hide each other's waits.
  template <class G, class Visit>
  DEVICE void in_batches(const G& group, u32 end, Visit visit) const {
    constexpr u32 BATCH = K::LANES > 4 ? 2 : 4;
    u32 first = group.rank();
#pragma unroll 1
    for (; first + (BATCH - 1) * group.size < end; first += BATCH * group.size) {
      uint4 batch[BATCH];
#pragma unroll
      for (u32 i = 0; i < BATCH; i++) batch[i] = packets[first + i * group.size];
      visit(batch, first);
    }
#pragma unroll 1
    for (; first < end; first += group.size) {
      uint4 single[1] = {packets[first]};
      visit(single, first);
    }
  }

  // Calls visit(key, position) for this thread's keys, padding included.
  template <class G, class Visit>
  DEVICE void for_each(const G& group, Visit visit) const {
    in_batches(group, packet_count(), [&](const auto& batch, u32 number) {
#pragma unroll
      for (const uint4& packet : batch) {
#pragma unroll
        for (int lane = 0; lane < K::LANES; lane++) visit(K::lane(packet, lane), number * K::LANES + lane);
        number += group.size;
      }
    });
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
    in_batches(group, whole, [&](auto& batch, u32 number) {
      K::convert(order, batch);
#pragma unroll
      for (const uint4& packet : batch) {
        packets[number] = packet;
        range = {lesser(range.low, K::least(packet)), greater(range.high, K::greatest(packet))};
        number += group.size;
      }
    });
    if (group.rank() == (whole & group.size - 1) && count % K::LANES) {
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
  // The lowest position that holds `key`, if the search came across it.
  u32 position = UNKNOWN;

  static constexpr u32 UNKNOWN = ~0u;
};

// Counts the keys of a range in `bin_count` of the histogram's bins, from `first_bin` on.
template <class Bits, class Key>
DEVICE void count_keys(const RankScratch& group, const KeySpan<Bits>& keys, const CandidateRange<Key>& range,
                       u32 bin_count, u32 first_bin = 0) {
  const u32 shift = range.shift(bin_count);
  u32* const bins = group.bins + first_bin;
  keys.for_each(group, [&](Key key, u32) {
    const Key offset = key - range.low;
    atomicAdd(offset <= range.high - range.low ? bins + u32(offset >> shift) : &group.header().outside, 1);
  });
}

// Narrows a range that holds this rank until it is one key or holds at most `enough`. `keys` may become a
// list of fewer. The group is reset before and after.
template <class Bits, class Key>
DEVICE CandidateRange<Key> narrow_to_rank(const RankScratch& group, KeySpan<Bits>& keys, u32 rank,
                                          CandidateRange<Key> range, u32 enough) {
  using K = Keys<Bits>;
  while (range.low < range.high && range.inside > enough) {
    const u32 room = group.size * LIST_BYTES_PER_THREAD / sizeof(Bits);
    if (range.inside <= room && keys.packet_count() * K::LANES > room) {
      const KeySpan<Bits> list{group.list(), range.inside};
      keys.collect(group, range.low, range.high, &group.cursor(0), room,
                   [&](u32 slot, u32 at) { list[slot] = keys[at]; });
      if (list.count + group.rank() < list.packet_count() * K::LANES)
        list[list.count + group.rank()] = K::LAST;
      keys = list;
      group.sync();
      if (group.rank() == 0) group.cursor(0) = 0;
    }
    count_keys(group, keys, range, group.bin_count());
    range =
        range.narrowed(group.bin_count(), group.find_bin(group.take_sums(), rank - range.below), range.high);
  }
  return range;
}

// The group must have been reset.
template <class Bits, class Key>
DEVICE Found<Key> find_rank(const RankScratch& group, KeySpan<Bits> keys, u32 rank,
                            CandidateRange<Key> range) {
  const uint4* const all = keys.packets;
  const auto [low, high, below, at_most] = narrow_to_rank(group, keys, rank, range, 32);
  // The count is too high only for LAST, where the next key is the same anyway.
  if (low == high) return {low, low, below + at_most > rank + 1};
  u32* const few = group.bins;
  u32& count = group.cursor(1);
  keys.collect(group, low, high, &count, 32, [&](u32 slot, u32 at) { few[slot] = at; });
  group.sync();
  const u32 at = lane_id() < count ? few[lane_id()] : Found<Key>::UNKNOWN;
  const Key mine = lane_id() < count ? keys[at] : Keys<Bits>::LAST, sorted = warp_sort(mine);
  const u32 lane = rank - below;
  const Key key = __shfl_sync(ALL_LANES, sorted, lane);
  const u32 position = warp_min(mine == key && keys.packets == all ? at : Found<Key>::UNKNOWN);
  return {key, __shfl_sync(ALL_LANES, sorted, lane + 1), lane + 1 < count, position};
}

// The key of the rank after the one that was found.
template <class Bits, class Key>
DEVICE Key find_next(const RankScratch& group, KeySpan<Bits> keys, const Found<Key>& found) {
  if (found.has_next) return found.next;
  Key next = Keys<Bits>::LAST;
  keys.for_each(group, [&](Key key, u32) { next = key > found.key ? lesser(next, key) : next; });
  return group.least(next);
}
