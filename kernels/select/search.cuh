// The search for one target in a long row, and how each histogram narrows it.
#pragma once

#include "select/rank.cuh"
#include "select/targets.cuh"
#include "select/team.cuh"

// What a target's next sweep does with the keys in its range.
enum Task : u32 {
  COUNT,   // Adds them to the histogram.
  GATHER,  // Collects them.
  SPLIT,   // The two ranks lie on either side of `split`: finds the keys nearest to it.
  LOCATE,  // Finds the lowest index.
  DONE
};

template <class Bits, u32 LOG_BINS>
struct RankSearch {
  using K = Keys<Bits>;
  using Key = typename K::Key;

  Range<Key> pivots, range;
  Key split;
  Position position;
  Answer<Bits> answer;
  // Of the whole row: how many keys are below the range, and how many inside it.
  u64 below, inside;
  // Of this block: the inverse of each pivot's lowest index, and how often it occurs.
  u64 tie_indices[2];
  u32 ties[2];
  // Of this block: the keys that it has gathered, and where they go among the team's.
  u32 batched, batch_start;
  Task task;
  // The lists of candidates do not cover the range.
  bool missed;

  DEVICE u32 shift() const { return greater<int>(bit_width(range.high - range.low) - LOG_BINS, 0); }

  // What a sweep needs for each key.
  struct Goal {
    Range<Key> pivots, range;
    Task task;
    u32 shift;

    DEVICE bool is_tie(Key key) const { return key == pivots.low || key == pivots.high; }
  };

  DEVICE Goal goal() const { return {pivots, range, task, shift()}; }

  // The target's keys are known.
  DEVICE void settle(const BracketParams& p, Key lower, Key upper) {
    answer.lower = lower;
    answer.upper = upper;
    range = {lower, lower};
    task = p.targets.indices ? LOCATE : DONE;
  }

  // A whole warp calls it, with the row's histogram of the range.
  DEVICE void narrow(const BracketParams& p, const u64* bins) {
    const u64 rank = position.rank, next = rank + (position.weight != 0);
    const BinFinder<1 << LOG_BINS> finder(bins, below);
    const Bin first = finder.find(rank), last = next == rank ? first : finder.find(next);
    const u32 log_width = shift();
    const auto start_of = [&](const Bin& bin) { return range.low + (Key{bin.number} << log_width); };
    const auto end_of = [&](const Bin& bin) {
      return start_of(bin) + lesser<Key>(range.high - start_of(bin), (Key{1} << log_width) - 1);
    };
    if (position.is_nan) {
      missed = true;
      settle(p, K::LAST, K::LAST);
    } else if (rank < below || next >= finder.end) {
      missed = true;
      range = {rank < below ? 0 : range.low, next >= finder.end ? K::LAST : range.high};
      if (rank < below) below = 0;
    } else if (log_width == 0) {
      settle(p, start_of(first), start_of(last));
    } else {
      split = end_of(first);
      range = {start_of(first), end_of(last)};
      below = first.before;
      inside = last.before + last.count - first.before;
      task = inside <= p.gather_capacity ? GATHER : first.number == last.number ? COUNT : SPLIT;
    }
  }

  // The whole block calls it on a search in shared memory, with all of the range's keys in `gathered`.
  DEVICE void rank_gathered(const BracketParams& p, const Bits* gathered) {
    // So few keys are ranked by counting. A block has at least as many threads.
    constexpr u32 FEW = 256;
    const KeySpan<Bits> keys{dynamic_shared, u32(inside)};
    const u32 rank = position.rank - below, next = rank + (position.weight != 0),
              whole = keys.count / K::LANES;
#pragma unroll 1
    for (u32 i = threadIdx.x; i < whole; i += blockDim.x)
      copy_async(keys.packets + i, u64(gathered + i * K::LANES));
    commit_copies();
    const u32 rest = whole * K::LANES + threadIdx.x;
    if (rest < keys.packet_count() * K::LANES)
      keys[rest] = rest < keys.count ? __ldcg(gathered + rest) : K::LAST;
    await_copies<0>();
    __syncthreads();
    if (keys.count > FEW) {
      const Crew crew(blockDim.x, dynamic_shared + p.scratch_packet);
      crew.clear();
      crew.sync();
      const auto found = find_rank(crew, keys, rank,
                                   Narrowed<Key>{range.low, range.high, 0, keys.packet_count() * K::LANES});
      const Key upper = next > rank ? find_next(crew, keys, found) : found.key;
      if (threadIdx.x == 0) answer.lower = found.key, answer.upper = upper;
    } else if (threadIdx.x < keys.count) {
      // The key of a rank is the greatest that no more keys than that precede.
      const Key key = keys[threadIdx.x];
      u32 less[2] = {};
#pragma unroll 4
      for (u32 i = 0; i < keys.packet_count(); i++) {
        const uint4 packet = keys.packets[i];
#pragma unroll
        for (int lane = 0; lane < K::LANES; lane++) less[lane % 2] += K::lane(packet, lane) < key;
      }
      if (less[0] + less[1] <= rank) atomic_max(&answer.lower, key);
      if (less[0] + less[1] <= next) atomic_max(&answer.upper, key);
    }
    __syncthreads();
    if (threadIdx.x == 0) settle(p, answer.lower, answer.upper);
  }
};
