// How the blocks that share a slice add up their sums. A slot starts out blank, one block fills it, and its
// readers poll it. Each word shows by itself whether it has arrived, so the exchange needs no fence, and a
// hop costs one write and one read of L2.
#pragma once

#include "batchnorm/tile.cuh"

template <bool BACKWARD>
class Exchange {
  using Sums = NarrowMoments<BACKWARD>;

 public:
  DEVICE Exchange(const NormParams& p, const Share& share)
      : channels(share.channels),
        parts(p.tiling.parts),
        slots(p.slots + u64{share.first_channel} * (parts + SHARED_SLOTS) * EXCHANGE_SLOT_BYTES) {}

  // Blanks all slots, in an earlier launch. A block that has its slices to itself fills its slots before it
  // reads them, and needs no such launch.
  static DEVICE void clear(const NormParams& p) {
    const u64 count = u64{p.channels} * (p.tiling.parts + SHARED_SLOTS);
    const u32 first = blockIdx.x * NORM_THREADS + threadIdx.x;
    for (u64 i = first; i < count; i += gridDim.x * NORM_THREADS)
      ptx::store_relaxed(p.slots + i * EXCHANGE_SLOT_BYTES, BLANK, BLANK);
  }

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
  // A NaN, or two narrow ones, which `fill` never writes.
  static constexpr u64 BLANK = ~u64{0};
  const u32 channels, parts;
  const u64 slots;

  struct Words {
    u64 first, second;
  };
  static_assert(sizeof(Words) == EXCHANGE_SLOT_BYTES);

  DEVICE u64 slot(u32 channel, u32 part) const {
    return slots + (channel * (parts + SHARED_SLOTS) + part) * EXCHANGE_SLOT_BYTES;
  }

  template <class Content>
  static DEVICE void fill(u64 slot, const Content& content) {
    const Words words = bit_cast<Words>(content);
    ptx::store_relaxed(slot, lesser(words.first, BLANK - 1), lesser(words.second, BLANK - 1));
  }

  template <class Content>
  static DEVICE Content await(u64 slot) {
    Words words;
    do {
      ptx::load_relaxed(slot, words.first, words.second);
    } while (words.first == BLANK || words.second == BLANK);
    return bit_cast<Content>(words);
  }
};
