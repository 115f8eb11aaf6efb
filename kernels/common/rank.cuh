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
const u32 batch = lesser(BATCH, (packet_count() - first + group.size - 1) >> bit_width(group.size - 1));
#pragma unroll 2
      for (u32 i = 0; i < batch; i++) mask |= K::within(packets[first + i * group.size], low, high - low) << i * K::LANES;
      if (!mask) continue;
      for (u32 slot = atomicAdd(cursor, count_bits(mask)); mask && slot < capacity; slot++) {
        const u32 bit = pop_bit(mask);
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

// No key is below `range`, and the wanted one is within it. It starts with a barrier.
template <class Bits, class C, class Key>
DEVICE Found<Key> find_rank(const C& crew, KeySpan<Bits> keys, u32 rank, Range<Key> range) {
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
  while (low < high && count > 32) {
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
      if (key - low <= span) atomicAdd(bins + u32(key - low >> shift), 1);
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
  if (low == high) return {low, below, count};

  Key* const few = reinterpret_cast<Key*>(crew.bins());
  keys.collect(crew, low, high, &header.cursors[1], 32, [&](u32 slot, u32 at) { few[slot] = keys[at]; });
  crew.sync();
  count = header.cursors[1];
  const Key key = few[lane_id() < count ? lane_id() : 0];
  u32 less = 0, equal = 0;
#pragma unroll 4
  for (u32 i = 0; i < count; i++) less += few[i] < key, equal += few[i] == key;
  const int winner = __ffs(__ballot_sync(ALL_LANES, rank - below - less < equal)) - 1;
  return {__shfl_sync(ALL_LANES, key, winner), below + __shfl_sync(ALL_LANES, less, winner),
          __shfl_sync(ALL_LANES, equal, winner)};
}

// The key of rank + 1, given that of `rank`.
template <class Bits, class C, class Key>
DEVICE Key find_next(const C& crew, KeySpan<Bits> keys, u32 rank, const Found<Key>& found) {
  if (found.below + found.equal > rank + 1) return found.key;
  Key next = Keys<Bits>::LAST;
  keys.for_each(crew, [&](Key key, u32) { next = key > found.key ? lesser(next, key) : next; });
  return crew.least(next);
}
