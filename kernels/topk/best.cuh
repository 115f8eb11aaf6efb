// The k least of some keys in shared memory, with ties to the lower position.
#pragma once

#include "topk/bitonic.cuh"

enum class Arrange { ANYHOW, BY_POSITION, BY_RANK };

template <class Bits>
class Best {
  using K = Keys<Bits>;
  using Key = typename K::Key;

  struct alignas(2 * sizeof(Key)) Entry {
    Key position, key;

    DEVICE bool precedes(const Entry& other) const {
      if constexpr (sizeof(Key) == 4) return bit_cast<u64>(*this) < bit_cast<u64>(other);
      return key < other.key || (key == other.key && position < other.position);
    }
  };

  const Crew<>& crew;
  const KeySpan<Bits> keys;
  const u32 k;
  u16* const chosen;

  // Ranking by counting is quadratic, and past this it loses to a histogram.
  DEVICE u32 shortlist_room() const { return lesser<u32>(crew.bin_count() * 4 / sizeof(Entry), 192); }
  DEVICE Entry* shortlist() const { return reinterpret_cast<Entry*>(crew.bins()); }

  // Each warp has its share of k among its lanes' least keys, so the k-th key is no greater than the result.
  DEVICE Key bound_from_lanes(Key least) const {
    const u32 share = k + crew.warps() - 1 >> bit_width(crew.warps() - 1);
    return share > 32 ? K::LAST : __shfl_sync(ALL_LANES, warp_sort(least), share - 1);
  }

  // Writes the first k of the shortlist to `chosen`, by rank.
  DEVICE void rank_shortlist(u32 count) const {
    // Spare threads share an entry's comparisons.
    const u32 log_split = lesser(greater<int>(bit_width(crew.size - 1) - bit_width(count - 1), 0), 3),
              split = 1 << log_split;
    for (u32 first = (crew.rank() & ~31) >> log_split; first < count; first += crew.size >> log_split) {
      const u32 i = first + (lane_id() >> log_split), share = lane_id() & split - 1;
      const Entry mine = shortlist()[lesser(i, count - 1)];
      u32 rank = 0;
#pragma unroll 1
      for (u32 other = 4 * share; other < count; other += 4 * split) {
#pragma unroll
        for (int j = 0; j < 4; j++) rank += shortlist()[other + j].precedes(mine) & other + j < count;
      }
#pragma unroll 1
      for (u32 distance = 1; distance < split; distance *= 2)
        rank += __shfl_xor_sync(ALL_LANES, rank, distance);
      if (i < count && share == 0 && rank < k) chosen[rank] = mine.position;
    }
    crew.sync();
  }

  DEVICE void rearrange(Arrange how) const {
    if (k > shortlist_room()) return sort_positions(crew, keys, chosen, k);
    for (u32 i = crew.rank(); i < k; i += crew.size)
      shortlist()[i] = {chosen[i], how == Arrange::BY_RANK ? keys[chosen[i]] : Key{0}};
    crew.sync();
    rank_shortlist(k);
  }

  // Writes the keys up to the k-th to `chosen`, by position. A thread takes a run of packets, of odd length
  // so that the threads stay out of each other's banks.
  DEVICE void compact(const Found<Key>& kth) const {
    const u32 run = keys.packet_count() + crew.size - 1 >> bit_width(crew.size - 1) | 1,
              first = crew.rank() * run;
    const u32 end = lesser(first + run, keys.packet_count());
    const auto mark = [&](Key low) {
      u64 mask = 0;
      for (u32 i = end; i-- > first;)
        mask = mask << K::LANES | K::within(keys.packets[i], low, kth.key - low);
      return mask;
    };
    u64 taken = mark(0);
    if (kth.below + kth.equal > k) {
      u64 ties = mark(kth.key);
      for (int room = k - kth.below - crew.sum_before(count_bits(ties)); room > 0 && ties; room--)
        ties &= ties - 1;
      taken ^= ties;
      crew.sync();
    }
    for (u32 slot = crew.sum_before(count_bits(taken)); taken; slot++)
      chosen[slot] = first * K::LANES + pop_bit(taken);
    crew.sync();
  }

 public:
  DEVICE Best(const Crew<>& crew, KeySpan<Bits> keys, u32 k, u16* chosen)
      : crew(crew), keys(keys), k(k), chosen(chosen) {}

  // Writes the positions to `chosen`, and returns the k-th key. `least` is this thread's least key, and the
  // k-th key is known to be at most `bound`. Few keys pass a good bound, and then they are simply ranked.
  DEVICE Key choose(Key least, Key bound, Arrange how) const {
    u32& cursor = crew.header().cursors[0];
    if (crew.rank() == 0) cursor = 0;
    const auto range = crew.enclose(least, bound == K::LAST ? bound_from_lanes(least) : bound);
    u32 count = ~0u;
    if (k <= shortlist_room()) {
      keys.collect(crew, 0, range.high, &cursor, shortlist_room(),
                   [&](u32 slot, u32 at) { shortlist()[slot] = {at, keys[at]}; });
      crew.sync();
      count = cursor;
    }
    const bool is_short = count <= shortlist_room();
    Key kth;
    if (is_short) {
      rank_shortlist(count);
      kth = keys[chosen[k - 1]];
    } else {
      const auto found = find_rank(crew, keys, k - 1, range);
      compact(found);
      kth = found.key;
    }
    if (how == (is_short ? Arrange::BY_POSITION : Arrange::BY_RANK)) rearrange(how);
    return kth;
  }
};
