// How the blocks that share a channel add up their sums, always in the same order.
#pragma once

#include "batchnorm/tile.cuh"
#include "common/cluster.cuh"

// Within a cluster. A channel's clerk has an entry for each block in shared memory, `step` apart, and gets
// the total. All threads call it, and have arrived at the cluster's barrier once, to say that they can take
// sums.
template <class Sums>
DEVICE Sums add_up_cluster(Sums* entries, u32 step, u32 part, u32 parts, bool is_clerk, const Sums& own) {
  cluster_wait();
  if (is_clerk) {
#pragma unroll 1
    for (u32 block = 0; block < parts; block++) store_to_block(entries + part * step, block, own);
  }
  cluster_arrive();
  cluster_wait();
  Sums total{};
  if (is_clerk) {
#pragma unroll 1
    for (u32 block = 0; block < parts; block++) total.add(entries[block * step]);
  }
  return total;
}

// Through global memory. An earlier launch clears a slot, one block fills it, and its readers poll it. Each
// word shows by itself whether it has arrived, so the exchange needs no fence, and a hop costs one write and
// one read of L2. A block that is alone fills its slots before it reads them, so they need no clearing.
template <bool BACKWARD>
class Exchange {
  using Sums = NarrowMoments<BACKWARD>;

 public:
  DEVICE Exchange(const NormParams& p, const Share& share)
      : channels(share.channels),
        parts(p.tiling.parts),
        slots(p.slots + u64{share.first_channel} * (parts + SHARED_SLOTS) * EXCHANGE_SLOT_BYTES) {}

  DEVICE void offer(u32 channel, u32 part, const Sums& sums) const { fill(slot(channel, part), sums); }

  // Where reading every slot would take too long, each part's block first adds up a few channels for all.
  DEVICE void relay(u32 part) const {
    const u32 count = part < channels ? ceil_div(channels - part, parts) : 0;
    const auto fetch = [&](u32 i, u32 from) { return await<Sums>(slot(part + i * parts, from)); };
    const auto pass_on = [&](u32 i, const Sums& total) { fill(slot(part + i * parts, parts), total); };
    merge_channels(count, parts, fetch, pass_on);
    __syncthreads();
  }

  DEVICE Sums relayed(u32 channel) const { return await<Sums>(slot(channel, parts)); }

  // Without a relay: calls emit(channel, total) for each channel of the slice.
  template <class Emit>
  DEVICE void collect(Emit emit) const {
    const auto fetch = [&](u32 channel, u32 part) { return await<Sums>(slot(channel, part)); };
    merge_channels(channels, parts, fetch, emit);
  }

  // One block leaves a channel's totals for all, in case the slice has to be written from those.
  DEVICE void announce(u32 channel, const Pair& totals) const { fill(slot(channel, parts + 1), totals); }
  DEVICE Pair announced(u32 channel) const { return await<Pair>(slot(channel, parts + 1)); }

 private:
  const u32 channels, parts;
  const u64 slots;

  struct Words {
    u64 first, second;
  };
  static_assert(sizeof(Words) == EXCHANGE_SLOT_BYTES);

  DEVICE u64 slot(u32 channel, u32 part) const {
    return slots + (channel * (parts + SHARED_SLOTS) + part) * EXCHANGE_SLOT_BYTES;
  }

  // A slot holds the words' complements. That of 0 is a NaN, or two narrow ones, and another NaN stands in.
  template <class Content>
  static DEVICE void fill(u64 slot, const Content& content) {
    const Words words = bit_cast<Words>(content);
    ptx::store_relaxed(slot, greater<u64>(~words.first, 1), greater<u64>(~words.second, 1));
  }

  template <class Content>
  static DEVICE Content await(u64 slot) {
    Words words;
    do {
      ptx::load_relaxed(slot, words.first, words.second);
    } while (words.first == 0 || words.second == 0);
    return bit_cast<Content>(Words{~words.first, ~words.second});
  }
};
