// A block's share of a row that several blocks hold in their registers, a stretch each.
#pragma once

#include "common/team.cuh"
#include "common/thread_keys.cuh"

DEVICE Roster full_roster(const Sharing& sharing) {
  return {sharing.blocks.value, blockIdx.x % sharing.blocks};
}

// Unless ALL_CAME, the block stands in for absent ones, and loads each of its stretches whenever it needs it.
template <class Bits, int PACKETS, bool ALL_CAME>
class Stretch {
  const Input& input;
  const Sharing& sharing;
  const Roster roster;

  DEVICE void load(u32 wanted) {
    part = wanted;
    start = part * sharing.stretch;
    count = lesser<u64>(row.n - lesser<u64>(start, row.n), sharing.stretch);
    if (!row.layout || row.layout->dims == 1) {
      stage.fetch(row.stretch(start, count), threadIdx.x, count, InOrder{});
    } else {
#pragma unroll 4
      for (u32 i = threadIdx.x; i < count; i += blockDim.x) stage[i] = row[start + i];
      __syncthreads();
    }
    keys = {stage, input.order, threadIdx.x, count};
  }

 public:
  const Stage<Bits, PACKETS> stage{dynamic_shared};
  const Row<Bits> row;
  u32 part, start, count;
  ThreadKeys<Bits, PACKETS> keys;

  DEVICE Stretch(const Input& input, u32 number, const Sharing& sharing, Roster roster)
      : input(input), sharing(sharing), roster(roster), row(Row<Bits>::of(input, number)) {
    if (ALL_CAME) load(roster.member);
  }

  template <class Visit>
  DEVICE void for_each(Visit visit) {
    if (ALL_CAME) return visit();
#pragma unroll 1
    for (u32 next = roster.member; next < sharing.blocks.value; next += roster.members) {
      __syncthreads();
      load(next);
      visit();
    }
  }

  // Some thread visits each key that a histogram of the range would count. Only for few keys: a warp reads
  // each run that has any from the stage.
  template <class Key, class Visit>
  DEVICE void for_each_key_in(const CandidateRange<Key>& range, Visit visit) const {
    constexpr u32 RUN = Stage<Bits, PACKETS>::RUN;
    const Key span = range.high - range.low;
    u32 owners = __ballot_sync(ALL_LANES, threadIdx.x * RUN < count && keys.distance_from(range.low) <= span);
    while (owners) {
      const u32 position = (warp_id() * 32 + pop_top_bit(owners)) * RUN + lane_id();
      const Key key = position < count ? Keys<Bits>::of(input.order, stage[position]) : Keys<Bits>::LAST;
      if (lane_id() < RUN && key - range.low <= span) visit(key);
    }
  }
};
