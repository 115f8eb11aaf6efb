// A team of blocks that holds a row in its registers, a stretch each, and searches the sum of their
// histograms. Whatever they tell each other shows by itself whether it has all arrived, so the exchange needs
// no fence.
#pragma once

#include "common/stretch.cuh"
#include "common/team.cuh"

class Spread {
  // A block brings two counts to each round's roll call: its keys in the histogram, and those that it marks.
  static constexpr u32 FIELD = RollCall::SUM_BITS / 2;
  static_assert(LONG_RUN_BINS == 8);

  struct Header {
    // Counts the keys outside the histogram.
    u32 outside;
    Roster roster;
    RankBin found;
  };
  static_assert(sizeof(Header) <= SCRATCH_HEADER_BYTES);

  // The keys leave few registers, so all else follows from these or lies in the header.
  const Sharing& sharing;
  u32 round = 0;

  DEVICE Header& header() const { return *reinterpret_cast<Header*>(bins + SPREAD_BINS); }

  // The team's memory has a slot for each part, and then each round's histogram and roll call.
  DEVICE u64 slot(u32 part) const {
    return sharing.memory + blockIdx.x / sharing.blocks * sharing.pitch + part * SPREAD_SLOT_BYTES;
  }

 public:
  u32* const bins;
  const Group<> block;

  DEVICE Spread(const Sharing& sharing, void* scratch)
      : sharing(sharing),
        bins(static_cast<u32*>(scratch)),
        block{blockDim.x, reinterpret_cast<u64*>(bins + SPREAD_BINS + SCRATCH_HEADER_BYTES / 4)} {
    for (u32 i = threadIdx.x; i < SPREAD_BINS / 4; i += blockDim.x)
      reinterpret_cast<uint4*>(bins)[i] = uint4{};
    if (threadIdx.x == 0) header() = {0, full_roster(sharing)};
    __syncthreads();
  }

  DEVICE Roster roster() const { return header().roster; }

  DEVICE u32 bin_count() const { return SPREAD_BINS; }
  DEVICE void* end() const { return block.mail + block.warps() * SCRATCH_WARP_BYTES / 8; }

  // This block has counted `keys`, of which it marks some. Finds the team's bin that holds
  // rank_for(all marked keys). It finds none if the roster has changed, and the search must then start again.
  template <class Rank>
  DEVICE const RankBin* find_bin(u32 keys, u32 marked, Rank rank_for) {
    // The previous launch only clears the team's memory, so the stretch was loaded meanwhile.
    if (round == 0) follow_previous_launch();
    __syncthreads();
    const u64 histogram = slot(ceil_div(sharing.blocks.value, 2) * 2) + round * SPREAD_ROUND_BYTES;
    // Only the first round can find blocks absent.
    const u32 patience = round++ == 0 ? PATIENCE_PER_POLL : RollCall::ENDLESS;
    const Roster expected = roster();
    for (u32 i = threadIdx.x; i < SPREAD_BINS; i += blockDim.x) {
      if (bins[i] == 0) continue;
      atomicAdd(global<u32>(histogram) + i, bins[i]);
      bins[i] = 0;
    }
    const u64 brought =
        u64{marked} << FIELD | (threadIdx.x == 0 ? keys - atomicExch(&header().outside, 0) : 0);
    // Reading the bins any earlier would slow down the additions to them.
    const auto [present, sum] = RollCall(histogram + 4 * SPREAD_BINS, expected, patience, brought).close();
    if (present.members != expected.members) {
      if (threadIdx.x == 0) header().roster = present;
      __syncthreads();
      return nullptr;
    }
    const u32 announced = sum % (1 << FIELD);
    // Counts only grow, so they are complete once they add up to what the blocks have announced.
    for (u32 missing = 1; missing;) {
      PrefixSums<LONG_RUN_BINS> prefix;
      u32 total = 0;
      if (threadIdx.x < bin_count() / LONG_RUN_BINS) {
        const u64 mine = histogram + threadIdx.x * 4 * LONG_RUN_BINS;
        const uint4 a = ptx::load_relaxed_packet(mine), b = ptx::load_relaxed_packet(mine + 16);
#pragma unroll
        for (int i = 0; i < LONG_RUN_BINS; i++)
          prefix.totals[i] = total += Keys<u32>::lane(i < 4 ? a : b, i % 4);
      }
      prefix.start = block.sum_before(total - (threadIdx.x == blockDim.x - 1 ? announced : 0), &missing);
      if (!missing) prefix.find(threadIdx.x, rank_for(sum >> FIELD), header().found);
      __syncthreads();
    }
    return &header().found;
  }

  // One thread fills a part's slot, once.
  template <class T>
  DEVICE void post(u32 part, const T& value) const {
    static_assert(2 * sizeof(T) <= SPREAD_SLOT_BYTES);
    u32 words[sizeof(T) / 4];
    memcpy(words, &value, sizeof words);
#pragma unroll
    for (u32 i = 0; i < sizeof(T) / 4; i++) ptx::store_relaxed(slot(part) + 8 * i, u64{1} << 32 | words[i]);
  }

  template <class T>
  DEVICE T await(u32 from) const {
    u32 words[sizeof(T) / 4];
    for (u32 arrived = 0; !arrived;) {
      arrived = 1;
#pragma unroll
      for (u32 i = 0; i < sizeof(T) / 4; i++) {
        const u64 word = ptx::load_relaxed(slot(from) + 8 * i);
        words[i] = word;
        arrived &= word >> 32;
      }
    }
    T value;
    memcpy(&value, words, sizeof words);
    return value;
  }
};
