// Any rank of long windows along one axis. A block sorts a stretch of a line once, and builds a wavelet
// matrix of the values' ranks: for each bit from the top, the ranks are parted by that bit, and the bits are
// kept with their running counts. A window stays a range on every level, so an answer takes one step for each
// bit.
//
// Of windows that are too long for that, the block holds the two ends and what trim.cuh keeps of the middle.
#include "filter/trim.cuh"

// 32 bits of a level, and how many ones precede them.
struct alignas(8) CountedBits {
  u32 bits, before;
};

DEVICE u32 ones_before(const CountedBits* level, u32 place) {
  const CountedBits word = level[place / 32];
  return word.before + __popc(word.bits & (1u << place % 32) - 1);
}

template <class Key>
struct WaveletTile {
  using E = Elements<Key>;

  const WaveletFilterParams& p;
  const Windows& w;
  const Stretch<Key> stretch;
  Key* keys;
  u32* order;
  // The sort's counts, and then the ranks.
  uint4* scratch;
  // One level for each bit of a rank, and a last one that marks the values which take no part.
  CountedBits* levels;

  static DEVICE u32 rank_bits() { return bit_width(capacity() - 1); }
  DEVICE CountedBits* level(u32 number) const { return levels + number * (capacity() / 32 + 1); }

  // Writes a level from each thread's bits, and calls moved(i, ones before it) for each.
  template <class BitOf, class Moved>
  DEVICE void write_level(CountedBits* to, BitOf bit_of, Moved moved) const {
    __shared__ u32 warp_ones[32];
    u32 words[SORTED_PER_THREAD], own = 0;
#pragma unroll
    for (int i = 0; i < SORTED_PER_THREAD; i++) {
      words[i] = __ballot_sync(ALL_LANES, bit_of(i));
      own += __popc(words[i]);
    }
    if (lane_id() == 0) warp_ones[warp_id()] = own;
    __syncthreads();
    u32 before = __shfl_sync(ALL_LANES, sum_up_to_lane(lane_id() < warp_id() ? warp_ones[lane_id()] : 0), 31);
#pragma unroll
    for (int i = 0; i < SORTED_PER_THREAD; i++) {
      if (lane_id() == 0) to[own_slot(i) / 32] = {words[i], before};
      moved(i, before + __popc(words[i] & lanes_before()));
      before += __popc(words[i]);
    }
    if (threadIdx.x == blockDim.x - 1) to[capacity() / 32] = {0, before};
    __syncthreads();
  }

  DEVICE void build() const {
    u16* const ranks = reinterpret_cast<u16*>(scratch);
    for (u32 rank = threadIdx.x; rank < capacity(); rank += blockDim.x) ranks[u16(order[rank])] = rank;
    __syncthreads();
#pragma unroll 1
    for (int bit = rank_bits() - 1; bit >= 0; bit--) {
      u32 own[SORTED_PER_THREAD];
#pragma unroll
      for (int i = 0; i < SORTED_PER_THREAD; i++) own[i] = ranks[own_slot(i)];
      const auto is_one = [&](int i) { return (own[i] & 1u << bit) != 0; };
      // Every rank occurs once, so half the bits are ones.
      write_level(level(bit), is_one, [&](int i, u32 ones) {
        ranks[is_one(i) ? capacity() / 2 + ones : own_slot(i) - ones] = own[i];
      });
    }
  }

  // The key of a rank among the slots from `first` to `end`.
  DEVICE Key select(u32 first, u32 end, u32 rank) const {
    u32 found = 0;
#pragma unroll 1
    for (int bit = rank_bits() - 1; bit >= 0; bit--) {
      const u32 ones_first = ones_before(level(bit), first), ones_end = ones_before(level(bit), end);
      const u32 zeros = end - first - (ones_end - ones_first);
      const bool is_one = rank >= zeros;
      first = is_one ? capacity() / 2 + ones_first : first - ones_first;
      end = is_one ? capacity() / 2 + ones_end : end - ones_end;
      rank -= is_one ? zeros : 0;
      found = 2 * found + is_one;
    }
    return keys[u16(order[found])];
  }

  // Fills the slots with the values, or with those at the two ends around the kept ranks.
  DEVICE Trimmed load(u32 length) const {
    const u32 edge = stretch.edge, count = p.trims ? 2 * edge : length + edge;
    const auto address_of = [&](u32 i) {
      return stretch.address_of(p.trims && i >= edge ? i - edge + w.count : i);
    };
    visit_keys<Key>(w, 0, count, address_of,
                    [&](Key key, u32 i) { keys[p.trims && i >= edge ? i - edge + length : i] = key; });
    if (!p.trims) return {0, 0};
    return stretch.trim(order, [&](u32 i, Key key) { keys[edge + i] = key; });
  }

  DEVICE void run() const {
    // The slots of a window.
    const u32 edge = stretch.edge, length = p.trims ? edge + stretch.kept() : w.count;
    const Trimmed trimmed = load(length);
    sort_slots(keys, length + edge, w.element_bytes, order, scratch);
    CountedBits* const skipped = level(rank_bits());
    if (w.skips_nan) {
      const auto is_counted = [&](u32 slot) { return !p.trims || slot < edge || slot >= length; };
      write_level(
          skipped, [&](int i) { return keys[own_slot(i)] == E::last(w) && is_counted(own_slot(i)); },
          [](int, u32) {});
    }
    build();
    for (u32 output = threadIdx.x; output <= edge; output += blockDim.x) {
      const u32 end = output + length;
      u32 present = w.count - trimmed.skipped - stretch.missing(output);
      if (w.skips_nan) present -= ones_before(skipped, end) - ones_before(skipped, output);
      const u32 rank = rank_among(w, present) - trimmed.below;
      const u64 index = stretch.image.output + (stretch.first + output) * w.axes[0].output_stride.value;
      const Key upper = select(output, end, rank);
      if (w.min_count) {
        E::store_mean(w, index, present && present % 2 == 0 ? select(output, end, rank - 1) : upper, upper,
                      present);
      } else {
        E::store(w, index, upper);
      }
    }
  }
};

template <class Key>
DEVICE void filter_stretches(const WaveletFilterParams& p) {
  Key* const keys = reinterpret_cast<Key*>(dynamic_shared);
  u32* const order = reinterpret_cast<u32*>(keys + capacity());
  uint4* const scratch = reinterpret_cast<uint4*>(order + capacity());
  CountedBits* const levels = reinterpret_cast<CountedBits*>(scratch + blockDim.x);
  for (u64 number = blockIdx.x; number < p.own.count; number += gridDim.x) {
    WaveletTile<Key>{p, p.windows, {p, number}, keys, order, scratch, levels}.run();
    __syncthreads();
  }
}

// Keeps the ranks of long stretches in the workspace, as values.
template <class Key>
DEVICE void trim_stretches(const WaveletFilterParams& p) {
  __shared__ u32 bins[256];
  for (u64 number = blockIdx.x; number < p.own.count; number += gridDim.x) {
    const Stretch<Key> stretch{p, number};
    const u64 ranks = stretch.ranks_of(p.own, number - stretch.line * p.own.along.value);
    const Trimmed trimmed =
        stretch.trim(bins, [&](u32 i, Key key) { Elements<Key>::store(p.windows, ranks, i, key); });
    if (threadIdx.x == 0) global<Trimmed>(p.own.trimmed)[number] = trimmed;
    __syncthreads();
  }
}

KERNEL_FOR_EACH_KEY(filter_wavelet_answer, WaveletFilterParams, filter_stretches, MOST_WAVELET_THREADS)
KERNEL_FOR_EACH_KEY(filter_wavelet_trim, WaveletFilterParams, trim_stretches, MOST_WAVELET_THREADS)
