// Sorts positions by their keys, and equal keys by position. `keys[position]` is in shared memory. Each way
// ends with a barrier.
#pragma once

#include "common/histogram.cuh"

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
  const P& histogram;
  const Array& keys;
  u16* const positions;
  const u32 count;
  // A warp sorts a run in its registers.
  static constexpr u32 EACH = 4, RUN = 32 * EACH;

  DEVICE Entry<Key> entry(u32 position) const { return {position, keys[position]}; }

  // Each counts those that precede it. Spare threads share its comparisons.
  DEVICE void by_counting() const {
    auto* const entries = static_cast<Entry<Key>*>(__builtin_assume_aligned(histogram.bins, 16));
    for (u32 i = histogram.rank(); i < ceil_div(count, 4) * 4; i += histogram.size)
      entries[i] = i < count ? entry(positions[i]) : Entry<Key>{~Key{0}, ~Key{0}};
    histogram.sync();
    const u32 log_split = lesser(greater<int>(bit_width(histogram.size - 1) - bit_width(count - 1), 0), 3),
              split = 1 << log_split;
    for (u32 first = (histogram.rank() & ~31) >> log_split; first < count;
         first += histogram.size >> log_split) {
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
    histogram.sync();
  }

  // A histogram groups them, and each counts only within its bin. It declines if the bins are crowded.
  DEVICE bool by_bins(u16* grouped) const {
    // Up to so many comparisons for each key, it beats the runs.
    const u32 crowd = 12 + 10 * bit_width((count - 1) / RUN);
    const auto for_each = [&](auto visit) {
#pragma unroll 1
      for (u32 i = histogram.rank(); i < count; i += histogram.size) visit(i);
    };
    Range<Key> range{~Key{0}, 0};
    for_each([&](u32 i) {
      const Key key = keys[positions[i]];
      range = {min(range.low, key), max(range.high, key)};
    });
    histogram.clear();
    range = histogram.enclose(range.low, range.high);
    // They arrive in the order of their positions.
    if (range.low == range.high) return true;
    const u32 shift = shift_for(range.high - range.low, histogram.bin_count());
    const auto bin_of = [&](u32 position) {
      return histogram.bins + u32(keys[position] - range.low >> shift);
    };
    for_each([&](u32 i) { atomicAdd(bin_of(positions[i]), 1); });
    histogram.sync();
    if (histogram.turn_into_starts() > crowd * count) return false;
    for_each([&](u32 i) { grouped[atomicAdd(bin_of(positions[i]), 1)] = positions[i]; });
    histogram.sync();
    for_each([&](u32 i) {
      const Entry<Key> mine = entry(grouped[i]);
      const u32* const bin = bin_of(mine.position);
      const u32 start = bin == histogram.bins ? 0 : bin[-1], end = *bin;
      u32 rank = start;
#pragma unroll 1
      for (u32 other = start; other < end; other++) rank += entry(grouped[other]).precedes(mine);
      positions[rank] = mine.position;
    });
    histogram.sync();
    return true;
  }

  // A bitonic network, in which each lane has EACH neighbours.
  static DEVICE void sort_run(Entry<Key> (&mine)[EACH]) {
    const auto order = [&](int i, int j, bool rising) {
      const Entry<Key> a = mine[i], b = mine[j];
      if (b.precedes(a) != rising) return;
      mine[i] = b;
      mine[j] = a;
    };
    order(0, 1, true);
    order(2, 3, false);
#pragma unroll 1
    for (u32 lanes = 1; lanes <= 32; lanes *= 2) {
      const bool rising = !(lane_id() & lanes);
#pragma unroll 1
      for (u32 gap = lanes / 2; gap; gap /= 2) {
        const bool keeps_first = !(lane_id() & gap) == rising;
#pragma unroll
        for (Entry<Key>& entry : mine) {
          const Entry<Key> other{__shfl_xor_sync(ALL_LANES, u32(entry.position), gap),
                                 __shfl_xor_sync(ALL_LANES, entry.key, gap)};
          if (other.precedes(entry) == keeps_first) entry = other;
        }
      }
      order(0, 2, rising);
      order(1, 3, rising);
      order(0, 1, rising);
      order(2, 3, rising);
    }
  }

  // Warps sort runs. Each further pass merges pairs of them: a position moves up by the number of the other
  // run's that precede it.
  DEVICE void by_runs(u16* spare) const {
    const u32 passes = bit_width((count - 1) / RUN);
    u16 *from = passes % 2 ? spare : positions, *to = passes % 2 ? positions : spare;
#pragma unroll 1
    for (u32 first = histogram.rank() * EACH; first - lane_id() * EACH < count;
         first += histogram.size * EACH) {
      Entry<Key> mine[EACH];
#pragma unroll
      for (u32 i = 0; i < EACH; i++)
        mine[i] = first + i < count ? entry(positions[first + i]) : Entry<Key>{~u32{0}, ~Key{0}};
      sort_run(mine);
#pragma unroll
      for (u32 i = 0; i < EACH; i++) {
        if (first + i < count) from[first + i] = mine[i].position;
      }
    }
    histogram.sync();
#pragma unroll 1
    for (u32 run = RUN; run < count; run *= 2) {
#pragma unroll 2
      for (u32 i = histogram.rank(); i < count; i += histogram.size) {
        const Entry<Key> mine = entry(from[i]);
        const u32 other = i & ~(run - 1) ^ run, end = lesser(other + run, count);
        u32 at = other;
        for (u32 step = run; step; step /= 2) {
          if (at + step <= end && entry(from[at + step - 1]).precedes(mine)) at += step;
        }
        to[(i & ~run) + at - other] = mine.position;
      }
      histogram.sync();
      u16* const merged = to;
      to = from;
      from = merged;
    }
  }

 public:
  DEVICE Arranger(const P& histogram, const Array& keys, u16* positions, u32 count)
      : histogram(histogram), keys(keys), positions(positions), count(count) {}

  // The positions rise, and a thread has written the keys of every `histogram.size`-th from its rank. It uses
  // the histogram's bins, and `spare`, which is as long as the positions.
  DEVICE void sort(u16* spare) const {
    // Counting is quadratic, but has the fewest barriers.
    if (count * count <= 64 * histogram.size && count * sizeof(Entry<Key>) <= histogram.bin_count() * 4)
      return by_counting();
    // One run that is more than half full takes no longer than the bins at their best.
    if (count > RUN / 2 && count <= RUN) {
      histogram.sync();
    } else if (by_bins(spare)) {
      return;
    }
    by_runs(spare);
  }
};

template <class Bits, class P, class Array>
DEVICE void arrange(const P& histogram, const Array& keys, u16* positions, u32 count, u16* spare) {
  Arranger<typename Keys<Bits>::Key, P, Array>(histogram, keys, positions, count).sort(spare);
}
