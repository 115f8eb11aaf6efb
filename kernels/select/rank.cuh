// The key of a given rank among keys in shared memory. A histogram over the range that holds it narrows that
// range a thousandfold. The keys that remain move to a short list, and the last few are ranked by a warp.
#pragma once

#include "common/group.cuh"
#include "common/keys.cuh"

// A group with its scratch.
template <bool NAMED = false>
struct Crew : Group<NAMED> {
  struct Header {
    u32 cursors[2], bin, before, count;
    // Counts the keys outside a histogram, which costs less than a branch around them.
    u32 outside;
  };
  static_assert(sizeof(Header) <= SCRATCH_HEADER_BYTES);

  DEVICE Crew(u32 size, void* scratch)
      : Group<NAMED>{size, static_cast<u64*>(scratch) + SCRATCH_HEADER_BYTES / 8} {}

  DEVICE u32 bin_count() const { return lesser(8 * this->size, MOST_BINS); }
  DEVICE Header& header() const { return *reinterpret_cast<Header*>(this->mail - SCRATCH_HEADER_BYTES / 8); }
  DEVICE uint4* bins() const {
    return reinterpret_cast<uint4*>(this->mail) + this->warps() * SCRATCH_WARP_BYTES / 16;
  }
  DEVICE uint4* list() const { return bins() + bin_count() / 4; }
  DEVICE uint4* end() const { return list() + this->size * LIST_BYTES_PER_THREAD / 16; }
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
  Key key;
  // How many keys are less, and how many equal. `equal` may be too high for LAST and for the range's only
  // key.
  u32 below, equal;
};

// A range that holds a rank: how many keys are below it, and how many inside.
template <class Key>
struct Narrowed {
  Key low, high;
  u32 below, count;
};

// Narrows `range` until it is one key or holds at most `enough`. No key is below it, and the one of this rank
// is within. `keys` may become a list of fewer. It starts with a barrier.
template <class Bits, class C, class Key>
DEVICE Narrowed<Key> narrow_to_rank(const C& crew, KeySpan<Bits>& keys, u32 rank, Range<Key> range,
                                    u32 enough) {
  using K = Keys<Bits>;
  auto& header = crew.header();
  uint4* const my_bins = crew.bins() + 2 * crew.rank();
  const bool has_bins = 8 * crew.rank() < crew.bin_count();
  crew.sync();
  if (has_bins) my_bins[0] = my_bins[1] = uint4{};
  if (crew.rank() < 2) header.cursors[crew.rank()] = 0;
  crew.sync();

  auto [low, high] = range;
  u32 below = 0, count = keys.packet_count() * K::LANES;
  while (low < high && count > enough) {
    const u32 room = crew.size * LIST_BYTES_PER_THREAD / sizeof(Bits);
    if (count <= room && keys.packet_count() * K::LANES > room) {
      const KeySpan<Bits> list{crew.list(), count};
      keys.collect(crew, low, high, &header.cursors[0], room,
                   [&](u32 slot, u32 at) { list[slot] = keys[at]; });
      if (count + crew.rank() < list.packet_count() * K::LANES) list[count + crew.rank()] = K::LAST;
      keys = list;
      crew.sync();
    }
    const Key span = high - low;
    const u32 shift = greater<int>(bit_width(span) - bit_width(crew.bin_count() - 1), 0);
    u32* const bins = reinterpret_cast<u32*>(crew.bins());
    keys.for_each(crew, [&, low = low](Key key, u32) {
      atomicAdd(key - low <= span ? bins + u32(key - low >> shift) : &header.outside, 1);
    });
    crew.sync();

    uint4 a{}, b{};
    if (has_bins) {
      a = my_bins[0], b = my_bins[1];
      my_bins[0] = my_bins[1] = uint4{};
    }
    const u32 mine[8] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
    const u32 sum = a.x + a.y + a.z + a.w + b.x + b.y + b.z + b.w;
    u32 before = below + crew.sum_before(sum);
    if (rank - before < sum) {
#pragma unroll
      for (int i = 0; i < 8; i++) {
        if (rank - before < mine[i])
          header.bin = 8 * crew.rank() + i, header.before = before, header.count = mine[i];
        before += mine[i];
      }
    }
    crew.sync();
    low += Key{header.bin} << shift;
    high = low + lesser<Key>(high - low, (Key{1} << shift) - 1);
    below = header.before;
    count = header.count;
  }
  return {low, high, below, count};
}

template <class Bits, class C, class Key>
DEVICE Found<Key> find_rank(const C& crew, KeySpan<Bits> keys, u32 rank, Range<Key> range) {
  const auto [low, high, below, at_most] = narrow_to_rank(crew, keys, rank, range, 32);
  if (low == high) return {low, below, at_most};
  Key* const few = reinterpret_cast<Key*>(crew.bins());
  u32& count = crew.header().cursors[1];
  keys.collect(crew, low, high, &count, 32, [&](u32 slot, u32 at) { few[slot] = keys[at]; });
  crew.sync();
  const Key mine = warp_sort(lane_id() < count ? few[lane_id()] : Keys<Bits>::LAST);
  const Key key = __shfl_sync(ALL_LANES, mine, rank - below);
  return {key, below + count_bits(__ballot_sync(ALL_LANES, mine < key)),
          count_bits(__ballot_sync(ALL_LANES, mine == key))};
}

// The key of rank + 1, given that of `rank`.
template <class Bits, class C, class Key>
DEVICE Key find_next(const C& crew, KeySpan<Bits> keys, u32 rank, const Found<Key>& found) {
  if (found.below + found.equal > rank + 1) return found.key;
  Key next = Keys<Bits>::LAST;
  keys.for_each(crew, [&](Key key, u32) { next = key > found.key ? lesser(next, key) : next; });
  return crew.least(next);
}
