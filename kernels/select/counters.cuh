// What the blocks that share a row's brackets tell each other.
#pragma once

#include "common/group.cuh"
#include "common/team.cuh"
#include "params/select.h"

// What an attempt's first sweep counts apart from the candidates.
template <class Count>
struct SweepCounts {
  static constexpr u32 SUMS = 3 * MOST_BRACKETS + 1;

  Count sums[SUMS];
  // Of each pivot. An index comes with one target.
  AtomicMin<u64> tie_indices[2];

  DEVICE Count& below(u32 t) { return sums[3 * t]; }
  // The keys that equal the low pivot, or the high one if that differs.
  DEVICE Count& ties(u32 t, bool is_high) { return sums[3 * t + 1 + is_high]; }
  DEVICE Count& nans() { return sums[SUMS - 1]; }
};

struct TargetCounters {
  // The greatest key up to the split, and the least above it.
  AtomicMax<u64> lower_key;
  AtomicMin<u64> upper_key;
  // The lowest index that holds the result.
  AtomicMin<u64> first_index;
};

struct RowCounters {
  SweepCounts<u64> attempts[ATTEMPTS];
  TargetCounters targets[MOST_BRACKETS];
  // Polled, so in a line of its own.
  alignas(128) u32 arrivals;
};
static_assert(sizeof(RowCounters) <= ROW_COUNTER_BYTES);

// A row's counters and histograms. Without a roll call a block has its rows to itself, and keeps everything
// in shared memory.
template <u32 BINS>
struct RowExchange {
  const BracketParams& p;
  const Team& team;
  const u64 row;
  RowCounters& own;

  DEVICE RowCounters& counters() const { return p.roll ? *global<RowCounters>(counter_address()) : own; }

  // Of three histograms, one is being filled, one may still be being read, and one is free.
  DEVICE void clear_free_histogram(u32 step) const {
    if (p.roll) clear(u64(histogram(step + 1)), BINS / 2, team.part, team.parts);
  }

  // Adds the first `count` of the block's bins to the team's, and calls `meanwhile`. Each
  // bin then holds how many keys came before the block's, which gives it its places among the gathered keys.
  template <class Meanwhile>
  DEVICE void publish(u32 step, u32* bins, u32 count, Meanwhile meanwhile) const {
    constexpr u32 EACH = BINS / 256;
    u64* const totals = histogram(step);
    u32 earlier[EACH] = {};
    if (!p.roll) count = 0;
#pragma unroll
    for (u32 i = 0, bin = threadIdx.x; i < EACH && bin < count; i++, bin += blockDim.x) {
      if (bins[bin]) earlier[i] = ptx::add_in_global(totals + bin, bins[bin]);
    }
    meanwhile();
#pragma unroll
    for (u32 i = 0, bin = threadIdx.x; i < EACH && bin < count; i++, bin += blockDim.x)
      bins[bin] = earlier[i];
  }

  // Moves the block's counts to the row's.
  DEVICE void publish(u32 attempt, SweepCounts<u32>& mine) const {
    SweepCounts<u64>& all = counters().attempts[attempt];
    if (const u32 i = threadIdx.x; i < mine.SUMS && mine.sums[i]) {
      if (p.roll) {
        ptx::add_in_global(&all.sums[i], mine.sums[i]);
      } else {
        own.attempts[attempt].sums[i] += mine.sums[i];
      }
      mine.sums[i] = 0;
    }
    if (const u32 end = threadIdx.x - 32; end < 2 && mine.tie_indices[end].complement)
      all.tie_indices[end].add(mine.tie_indices[end].get());
  }

  DEVICE void meet(u32 step) const {
    if (!p.roll) return __syncthreads();
    team.meet(counter_address() + offsetof(RowCounters, arrivals), step);
  }

  // Also adds up each run of 32 bins. A block that is alone leaves its bins as `publish` would.
  DEVICE void read_totals(u32 step, u32* bins, u32 count, u64* totals, u64* runs) const {
    const u64* const from = histogram(step);
#pragma unroll 1
    for (u32 first = threadIdx.x; first < count; first += 2 * blockDim.x) {
      const u32 places[2] = {first, first + blockDim.x < count ? first + blockDim.x : first};
      u64 pair[2];
#pragma unroll
      for (int i = 0; i < 2; i++) pair[i] = p.roll ? __ldcg(from + places[i]) : bins[places[i]];
#pragma unroll
      for (int i = 0; i < 2; i++) {
        if (!p.roll) bins[places[i]] = 0;
        totals[places[i]] = pair[i];
        const u64 run = (u64{warp_sum(u32(pair[i] >> 24))} << 24) + warp_sum(u32(pair[i] & 0xffffff));
        if (lane_id() == 0) runs[places[i] / 32] = run;
      }
    }
  }

 private:
  // The roll's line comes first, then all rows' counters, and then each turn's histograms.
  DEVICE u64 counter_address() const { return p.roll + ROLL_BYTES + row * ROW_COUNTER_BYTES; }

  DEVICE u64* histogram(u32 step) const {
    const u64 first = p.roll + ROLL_BYTES + p.input.rows * ROW_COUNTER_BYTES;
    return global<u64>(first) + (step % 3 * p.input.rows + row) * BINS;
  }
};
