// Sorts positions by their keys, and equal keys by position. `keys[position]` is in shared memory. Each way
// ends with a barrier.
#pragma once

#include "topk/panel.cuh"

template <class Key>
struct alignas(2 * sizeof(Key)) Entry {
  Key position, key;

  DEVICE bool precedes(const Entry& other) const {
    if constexpr (sizeof(Key) == 4) return bit_cast<u64>(*this) < bit_cast<u64>(other);
    return key < other.key || (key == other.key && position < other.position);
  }
};

template <class Key, class P, class Array>
class Arranger {
  const P& panel;
  const Array& keys;
  u16* const positions;
  const u32 count;

  DEVICE Entry<Key> entry(u32 position) const { return {position, keys[position]}; }

  // Each counts those that precede it. Spare threads share its comparisons.
  DEVICE void by_counting() const {
    auto* const entries = static_cast<Entry<Key>*>(__builtin_assume_aligned(panel.bins, 16));
    for (u32 i = panel.rank(); i < ceil_div(count, 4) * 4; i += panel.size)
      entries[i] = i < count ? entry(positions[i]) : Entry<Key>{~Key{0}, ~Key{0}};
    panel.sync();
    const u32 log_split = lesser(greater<int>(bit_width(panel.size - 1) - bit_width(count - 1), 0), 3),
              split = 1 << log_split;
    for (u32 first = (panel.rank() & ~31) >> log_split; first < count; first += panel.size >> log_split) {
      const u32 i = first + (lane_id() >> log_split), share = lane_id() & split - 1;
      const Entry<Key> mine = entries[lesser(i, count - 1)];
      u32 rank = 0;
#pragma unroll 1
      for (u32 other = 4 * share; other < count; other += 4 * split) {
#pragma unroll
        for (int j = 0; j < 4; j++) rank += entries[other + j].precedes(mine);
      }
#pragma unroll 1
      for (u32 distance = 1; distance < split; distance *= 2)
        rank += __shfl_xor_sync(ALL_LANES, rank, distance);
      if (i < count && share == 0) positions[rank] = mine.position;
    }
    panel.sync();
  }

  // A histogram groups them, and each counts only within its bin. It declines if the bins are crowded.
  DEVICE bool by_bins(u16* grouped) const {
    // Up to so many comparisons for each key, it beats the network.
    constexpr u32 CROWD = 96;
    const auto for_each = [&](auto visit) {
#pragma unroll 1
      for (u32 i = panel.rank(); i < count; i += panel.size) visit(i);
    };
    Range<Key> range{~Key{0}, 0};
    for_each([&](u32 i) {
      const Key key = keys[positions[i]];
      range = {min(range.low, key), max(range.high, key)};
    });
    panel.clear();
    range = panel.enclose(range.low, range.high);
    // They arrive in the order of their positions.
    if (range.low == range.high) return true;
    const u32 shift = panel.shift_for(range.high - range.low);
    const auto bin_of = [&](u32 position) { return panel.bins + u32(keys[position] - range.low >> shift); };
    for_each([&](u32 i) { atomicAdd(bin_of(positions[i]), 1); });
    panel.sync();
    if (panel.turn_into_starts() > CROWD * count) return false;
    for_each([&](u32 i) { grouped[atomicAdd(bin_of(positions[i]), 1)] = positions[i]; });
    panel.sync();
    for_each([&](u32 i) {
      const Entry<Key> mine = entry(grouped[i]);
      const u32* const bin = bin_of(mine.position);
      const u32 start = bin == panel.bins ? 0 : bin[-1], end = *bin;
      u32 rank = start;
#pragma unroll 1
      for (u32 other = start; other < end; other++) rank += entry(grouped[other]).precedes(mine);
      positions[rank] = mine.position;
    });
    panel.sync();
    return true;
  }

  // A bitonic network. Every comparison points the same way, so a count that is no power of two needs no
  // padding.
  DEVICE void by_network() const {
    const u32 pairs = (1 << bit_width(count - 1)) / 2;
    for (u32 run = 1; run < count; run *= 2) {
      for (u32 gap = run; gap; gap /= 2) {
        for (u32 pair = panel.rank(); pair < pairs; pair += panel.size) {
          const u32 i = 2 * pair - (pair & gap - 1), j = i ^ (gap == run ? 2 * run - 1 : gap);
          if (j >= count) continue;
          const u16 a = positions[i], b = positions[j];
          if (entry(b).precedes(entry(a))) positions[i] = b, positions[j] = a;
        }
        panel.sync();
      }
    }
  }

 public:
  DEVICE Arranger(const P& panel, const Array& keys, u16* positions, u32 count)
      : panel(panel), keys(keys), positions(positions), count(count) {}

  // The positions rise, and a thread has written the keys of every `panel.size`-th from its rank. It uses the
  // panel's bins, and `spare`, which is as long as the positions.
  DEVICE void sort(u16* spare) const {
    // Counting is quadratic, but has the fewest barriers.
    if (count * count <= 64 * panel.size && count * sizeof(Entry<Key>) <= panel.bin_count() * 4)
      return by_counting();
    if (!by_bins(spare)) by_network();
  }
};

template <class Bits, class P, class Array>
DEVICE void arrange(const P& panel, const Array& keys, u16* positions, u32 count, u16* spare) {
  Arranger<typename Keys<Bits>::Key, P, Array>(panel, keys, positions, count).sort(spare);
}
