// What the blocks that share a row tell each other, and how they wait for each other.
#pragma once

#include "common/group.cuh"
#include "params/select.h"

// Totals for one row. All start at zero, so a minimum is kept as the maximum of inverses.
struct Board {
  // For each attempt: the keys below each bracket, and last the NaNs.
  u64 counts[ATTEMPTS][MOST_BRACKETS + 1];
  u64 lower[MOST_BRACKETS], upper[MOST_BRACKETS], index[MOST_BRACKETS];
  u32 gathered[MOST_BRACKETS], arrivals;

  DEVICE u64& below(u32 attempt, u32 t) { return counts[attempt][t]; }
  DEVICE u64& nans(u32 attempt) { return counts[attempt][MOST_BRACKETS]; }
};
static_assert(sizeof(Board) <= BOARD_BYTES);

// A block that is a team by itself keeps everything in its shared memory.
template <u32 BINS>
struct Team {
  const u32 parts, number, part;
  const u64 memory;
  Board* const board;

  DEVICE Team(const BracketParams& p, Board* own)
      : parts(p.parts),
        number(blockIdx.x / parts),
        part(blockIdx.x % parts),
        memory(p.boards + u64{number} * (BOARD_BYTES + 3 * BINS * 8)),
        board(parts == 1 ? own : reinterpret_cast<Board*>(memory)) {}

  // Clears the board and the first two steps' histograms.
  DEVICE void clear() const { zero(global<u64>(memory), BOARD_BYTES / 8 + 2 * BINS); }

  // Adds this block's histogram, and after an attempt's first sweep its counts, to the team's.
  DEVICE void publish(u32 step, u32 attempt, const u32* bins, u32 count, const Board& own) const {
    __syncthreads();
    if (parts == 1) return;
    for (u32 i = threadIdx.x; i < count; i += blockDim.x) {
      if (bins[i]) atomic_add(histogram(step) + i, bins[i]);
    }
    // Of three histograms, one is being filled, one may still be being read, and one is free.
    if (step > 0) zero(histogram(step + 1), BINS);
    if (step == attempt && threadIdx.x <= MOST_BRACKETS) {
      if (const u64 mine = own.counts[attempt][threadIdx.x])
        atomic_add(&board->counts[attempt][threadIdx.x], mine);
    }
  }

  // The team's barrier after `step`. Only for a cooperative launch.
  DEVICE void meet(u32 step) const {
    if (parts > 1) meet_blocks(memory + offsetof(Board, arrivals), (step + 1) * parts);
  }

  DEVICE void read_bins(u32 step, const u32* own, u32 count, u64* totals) const {
#pragma unroll 4
    for (u32 i = threadIdx.x; i < count; i += blockDim.x)
      totals[i] = parts == 1 ? own[i] : __ldcg(histogram(step) + i);
  }

 private:
  DEVICE u64* histogram(u32 step) const { return global<u64>(memory + BOARD_BYTES) + step % 3 * BINS; }

  DEVICE void zero(u64* words, u32 count) const {
    for (u32 i = part * blockDim.x + threadIdx.x; i < count; i += parts * blockDim.x) words[i] = 0;
  }
};

struct Bin {
  u32 number;
  u64 before, count;
};

// Lets a warp find the bin that holds a rank. Each lane sums a run of bins, and then all search one run.
template <u32 BINS>
struct BinFinder {
  static constexpr u32 RUN = BINS / 32;
  const u64* const bins;
  // The ranks at which this lane's run starts, and at which the last bin ends.
  u64 start, end;

  DEVICE BinFinder(const u64* bins, u64 first_rank) : bins(bins) {
    u64 sum = 0;
    // The lanes start at different places, to stay out of each other's banks.
#pragma unroll 8
    for (u32 i = 0; i < RUN; i++) sum += bins[lane_id() * RUN + (i + lane_id()) % RUN];
    start = first_rank + warp_sum_before(sum);
    end = __shfl_sync(ALL_LANES, start + sum, 31);
  }

  // Meaningless for a rank outside the bins.
  DEVICE Bin find(u64 rank) const {
    const auto last_where = [](bool holds) { return bit_width(__ballot_sync(ALL_LANES, holds) | 1) - 1; };
    const u32 run = last_where(start <= rank);
    const u64 count = lane_id() < RUN ? bins[run * RUN + lane_id()] : 0;
    const u64 before = __shfl_sync(ALL_LANES, start, run) + warp_sum_before(count);
    const u32 bin = last_where(before <= rank);
    return {run * RUN + bin, __shfl_sync(ALL_LANES, before, bin), __shfl_sync(ALL_LANES, count, bin)};
  }
};
