// Long rows, in one read. A team of blocks takes a row.
//
// 1. The team draws a sample, and each block picks the same two pivots that very likely bracket the wanted
// rank.
// 2. One sweep counts the values below the bracket. Those inside go into a histogram and onto their warp's
//    list of candidates. Values equal to a pivot are only counted, so ties take no room.
// 3. Further steps narrow the range by histograms of the candidates, until few enough remain to gather.
//
// A row short enough to stay in the team's shared memory skips the sample, and starts from the whole range.
//
// The sample affects only the time. If the bracket missed, or a warp's list overflowed, the later steps
// sweep the row itself instead of the list. Every block takes the same decisions from the same totals.
#pragma once

#include <cooperative_groups.h>

#include "common/marks.cuh"
#include "select/onchip.cuh"
#include "select/pivots.cuh"
#include "select/search.cuh"
#include "select/sweep.cuh"

template <class Bits, int TARGETS>
class Bracket {
  using K = Keys<Bits>;
  using Key = typename K::Key;
  using T = Tile<Bits>;
  using Mask = typename T::Mask;

  static constexpr u32 LOG_BINS = TARGETS == 1 ? LOG_BINS_FOR_ONE : LOG_BINS_FOR_EACH, BINS = 1 << LOG_BINS;
  // A block gathers this many keys in its bins, to spare each a trip to the team's counter.
  static constexpr u32 BATCH = BINS * 4 / sizeof(Bits);

  using Search = RankSearch<Bits, LOG_BINS>;

  struct alignas(16) Progress {
    Search searches[TARGETS];
    u64 list_starts[16];
    u32 list_lengths[16];
    u32 step;
    bool finished;
  };
  static_assert(sizeof(Progress) <= PROGRESS_BYTES);

  struct Shared {
    Progress progress;
    Board board;
    alignas(8) u32 bins[TARGETS][BINS];
    u16 queues[16][QUEUE_LENGTH];
    // Counts the keys outside a histogram, which costs less than a branch around them.
    u32 outside;
  };

  const BracketParams& p;
  Shared& shared;
  const Team<TARGETS * BINS> team;
  const u32 targets = TARGETS == 1 ? 1 : p.targets.count;
  const bool holds_row = TARGETS == 1 && p.holds_row, is_sifted = TARGETS == 1 && p.sifted;
  const u32 warps = blockDim.x / 32, first_tile = team.part * warps + warp_id(), tile_step = p.parts * warps;
  u64 list_start = u64{blockIdx.x * warps + warp_id()} * p.list_capacity;
  Row<Bits> row;

  DEVICE Search& search(u32 t) const { return shared.progress.searches[t]; }
  DEVICE Bits* gathered(u32 t) const {
    return global<Bits>(p.gathered) + u64{team.number} * p.gather_pitch + t * p.gather_capacity;
  }

  DEVICE Course<Bits> course() const { return {row, first_tile, tile_step}; }
  DEVICE u64 index_at(u32 position) const { return course().index_at(position); }

  DEVICE void clear_bins() const {
    for (u32 i = threadIdx.x; i < TARGETS * BINS; i += blockDim.x) (&shared.bins[0][0])[i] = 0;
  }

  // Each block of a team draws a share of the sample, and leaves it where the gathered keys will go.
  DEVICE void draw_share() const {
    for (u32 i = threadIdx.x * p.parts + team.part; i < 1u << p.log_samples; i += blockDim.x * p.parts) {
      gathered(0)[i] = row[sample_place(i, p.log_samples, row.n)];
    }
  }

  DEVICE void load_sample() const {
    const KeySpan<Bits> sample{dynamic_shared, 1u << p.log_samples};
    Row<Bits> from = row;
    if (p.shares_sample) from = {reinterpret_cast<u64>(gathered(0)), sample.count, nullptr};
    fetch(Group<>{blockDim.x}, from, sample, p.shares_sample,
          [&](u32 i) { return p.shares_sample ? i : sample_place(i, p.log_samples, row.n); });
    __syncthreads();
  }

  // A warp's only tile, as keys, if the whole row stays in the team's shared memory.
  DEVICE uint4* held_tile() const {
    return dynamic_shared + (blockDim.x + warp_id() * 32) * (STAGE_BYTES / 16);
  }

  // With the row on the chip, a bracket would cost more than it saves. Every key is then a candidate.
  DEVICE void hold_row() const {
    const u64 start = u64{first_tile} * T::WARP_VALUES;
    const KeySpan<Bits> keys{held_tile(), u32(lesser<u64>(row.n - lesser(start, row.n), T::WARP_VALUES))};
    const Group<> warp{32};
    fetch(warp, row, keys, true, [&](u32 i) { return start + i; });
    __syncthreads();
    const bool has_last = __any_sync(ALL_LANES, keys.convert(warp, p.input.order).high == K::LAST);
    constexpr u32 SHIFT = K::WIDTH > LOG_BINS ? K::WIDTH - LOG_BINS : 0;
    keys.for_each(warp, [&](Key key, u32 at) {
      atomicAdd(at < keys.count ? &shared.bins[0][key >> SHIFT] : &shared.outside, 1);
    });
    const u32 nans = has_last && K::is_float(p.input.order) ? keys.count_last(warp) : 0;
    if (lane_id() == 0) {
      if (nans) atomic_add(&shared.board.nans, nans);
      shared.progress.list_lengths[warp_id()] = keys.count;
    }
  }

  DEVICE void begin(u64 number) {
    clear_bins();
    if (threadIdx.x < targets) search(threadIdx.x) = Search{{}, {0, K::LAST}};
    if (threadIdx.x == 0) shared.board = Board{}, shared.progress.step = 0, shared.progress.finished = false;
    if (holds_row) return hold_row();
    if (is_sifted) return take_over(number);
    load_sample();
    find_pivots<Bits>(p, row.n, targets, [&](u32 t, bool is_high, Key key) {
      (is_high ? search(t).pivots.high : search(t).pivots.low) = key;
      (is_high ? search(t).range.high : search(t).range.low) = key;
    });
    __syncthreads();
    first_sweep(Marks(p.marks, number));
  }

  // A list is read in whole packets.
  DEVICE void pad_list(u32 length) const {
    const u32 slot = length + lane_id();
    if (slot < ceil_div(length, K::LANES) * K::LANES) global<Bits>(p.lists)[list_start + slot] = 0;
  }

  // The first sweep was made for many rows at once. The team's warps share this row's one list.
  DEVICE void take_over(u64 number) {
    const Sifted sifted = global<const Sifted>(p.sifted)[number];
    const u32 each = ceil_div(sifted.length, tile_step * 16) * 16,
              start = lesser(first_tile * each, sifted.length);
    list_start = number * p.list_capacity + start;
    if (lane_id() == 0) {
      shared.progress.list_starts[warp_id()] = list_start;
      shared.progress.list_lengths[warp_id()] = lesser(each, sifted.length - start);
    }
    if (start < sifted.length && sifted.length <= lesser(start + each, p.list_capacity))
      pad_list(sifted.length - start);
    if (threadIdx.x == 0) {
      Search& s = search(0);
      s.pivots = s.range = {Key(sifted.pivots[0]), Key(sifted.pivots[1])};
      s.missed = sifted.length > p.list_capacity;
      if (team.part == 0) {
        shared.board.below[0] = sifted.below, shared.board.nans = sifted.nans;
        for (int end = 0; end < 2; end++)
          s.ties[end] = sifted.ties[end], s.tie_indices[end] = ~u64{~sifted.tie_indices[end]};
      }
    }
    __syncthreads();
  }

  DEVICE void first_sweep(const Marks& marks) const {
    const Order& order = p.input.order;
    Range<Key> pivots[TARGETS] = {};
    u32 shifts[TARGETS] = {}, below[TARGETS] = {}, nans = 0, length = 0, same = 0;
#pragma unroll
    for (int t = 0; t < TARGETS; t++) {
      if (t < targets) pivots[t] = search(t).pivots, shifts[t] = search(t).shift();
    }
    Bits* const list = global<Bits>(p.lists) + list_start;
    u32* const positions = reinterpret_cast<u32*>(p.positions) + list_start;
    const auto pick = [&](const T& tile, Mask exists, u32 position) {
      Mask picked = 0;
#pragma unroll
      for (int t = 0; t < TARGETS; t++) {
        if (t >= targets) break;
        Mask under, over;
        tile.classify(order, pivots[t], under, over);
        below[t] += count_bits(under & exists);
        picked |= exists & ~(under | over);
        if (TARGETS == 1 && marks.address) {
          const u32 word = T::packets_with(exists & ~(p.targets.kind == TARGET_RANK_FROM_TOP ? under : over));
          const u64 tile_number = course().start_of(position / T::WARP_VALUES) / T::WARP_VALUES;
          if (lane_id() < T::PACKETS) marks.words()[tile_number * T::PACKETS + lane_id()] = word;
        }
      }
      // A bracket of one key may hold most of the row. Its values are counted at once, if no index is at
      // stake.
      if (TARGETS == 1 && pivots[0].low == pivots[0].high && !tile.has_nan(order) &&
          (!p.targets.indices || (position > 0 && ~peek(search(0).tie_indices[0]) < index_at(position)))) {
        same += count_bits(picked);
        picked = 0;
      }
      return picked;
    };
    const auto take = [&](bool live, Bits bits, u32 position) {
      const Key key = K::of(order, bits);
      bool keep = false;
      nans += live && key == K::LAST;
#pragma unroll
      for (int t = 0; t < TARGETS; t++) {
        const Key offset = key - pivots[t].low;
        const bool inside = live && t < targets && offset <= pivots[t].high - pivots[t].low;
        const bool is_tie = inside && (offset == 0 || key == pivots[t].high);
        atomicAdd(inside ? shared.bins[t] + u32(offset >> shifts[t]) : &shared.outside, 1);
        keep |= inside && !is_tie;
        if (!is_tie) continue;
        atomicAdd(&search(t).ties[offset != 0], 1);
        u64& lowest = search(t).tie_indices[offset != 0];
        if (TARGETS == 1 && p.targets.indices && ~index_at(position) > peek(lowest))
          atomic_max(&lowest, ~index_at(position));
      }
      const u32 keepers = __ballot_sync(ALL_LANES, keep),
                slot = length + count_bits(keepers & (1u << lane_id()) - 1);
      length += count_bits(keepers);
      if (keep && slot < p.list_capacity) {
        list[slot] = key;
        if (TARGETS == 1 && p.positions) positions[slot] = position;
      }
    };
    sweep(course(), p.stages, shared.queues[warp_id()], pick, take);

    const auto add = [](u64& total, u32 mine) {
      const u32 sum = warp_sum(mine);
      if (lane_id() == 0 && sum) atomic_add(&total, sum);
    };
#pragma unroll
    for (int t = 0; t < TARGETS; t++) add(shared.board.below[t], below[t]);
    if (K::is_float(order)) add(shared.board.nans, nans);
    if (length <= p.list_capacity) pad_list(length);
    same = warp_sum(same);
    if (lane_id() == 0) {
      if (same) atomicAdd(&search(0).ties[0], same), atomicAdd(&shared.bins[0][0], same);
      shared.progress.list_lengths[warp_id()] = length;
    }
  }

  // Calls visit(key, slot) for the keys of this warp's list that are within `range`.
  template <class Visit>
  DEVICE void scan_list(u32 length, Range<Key> range, Visit visit) const {
    constexpr u32 BATCH = K::LANES < 4 ? 8 : 32 / K::LANES;
    const Bits* const list =
        holds_row ? reinterpret_cast<Bits*>(held_tile()) : reinterpret_cast<Bits*>(p.lists) + list_start;
    const u32 packets = ceil_div(length, K::LANES);
    for (u32 first = lane_id(); first < packets; first += 32 * BATCH) {
      uint4 keys[BATCH];
      u32 mask = 0;
#pragma unroll
      for (u32 i = 0; i < BATCH; i++)
        keys[i] = reinterpret_cast<const uint4*>(list)[lesser(first + i * 32, packets - 1)];
#pragma unroll
      for (u32 i = 0; i < BATCH; i++) K::mark(mask, i * K::LANES, keys[i], range.low, range.high - range.low);
      while (mask) {
        const u32 bit = pop_top_bit(mask), slot = (first + bit / K::LANES * 32) * K::LANES + bit % K::LANES;
        if (slot < length) visit(list[slot], slot);
      }
    }
  }

  DEVICE void later_sweep(u32 t) const {
    const Search& s = search(t);
    const Order& order = p.input.order;
    const Range<Key> range = s.range, pivots = s.pivots;
    const Task task = s.task;
    const u32 shift = s.shift(), length = shared.progress.list_lengths[warp_id()];
    const bool from_list =
        !s.missed && (holds_row || (length <= p.list_capacity && (task != LOCATE || p.positions)));
    Bits* const batch = reinterpret_cast<Bits*>(shared.bins[t]);
    // Maxima, of which the second and third are of inverses.
    u64 lower = 0, upper = 0, index = 0;
    const auto visit = [&](Key key, u32 times, auto index_of) {
      if (key - range.low > range.high - range.low) return;
      if (task == COUNT) {
        atomicAdd(&shared.bins[t][key - range.low >> shift], times);
      } else if (task == GATHER) {
        for (u32 i = 0; i < times; i++) {
          const u32 slot = atomicAdd(&search(t).batched, 1);
          (slot < BATCH ? batch[slot] : gathered(t)[atomicAdd(&team.board->gathered[t], 1)]) = key;
        }
      } else if (task == LOCATE) {
        index = greater(index, ~index_of());
      } else if (key <= s.split) {
        lower = greater<u64>(lower, key);
      } else {
        upper = greater(upper, ~u64{key});
      }
    };
    const auto is_tie = [&](Key key) { return !holds_row && (key == pivots.low || key == pivots.high); };
    if (from_list) {
      scan_list(length, range, [&](Key key, u32 slot) {
        if (!is_tie(key))
          visit(key, 1, [&] {
            if (holds_row) return u64{first_tile} * T::WARP_VALUES + slot;
            const u32 position = global<const u32>(p.positions)[list_start + slot];
            return is_sifted ? u64{position} : index_at(position);
          });
      });
    } else {
      const auto pick = [&](const T& tile, Mask exists, u32) {
        Mask under, over;
        tile.classify(order, range, under, over);
        return exists & ~(under | over);
      };
      sweep(course(), p.stages, shared.queues[warp_id()], pick, [&](bool live, Bits bits, u32 position) {
        const Key key = K::of(order, bits);
        if (live && !is_tie(key)) visit(key, 1, [&] { return index_at(position); });
      });
    }
    if (threadIdx.x < 2 && s.ties[threadIdx.x]) {
      visit(threadIdx.x ? pivots.high : pivots.low, s.ties[threadIdx.x],
            [&] { return ~s.tie_indices[threadIdx.x]; });
    }
    if (task == GATHER) hand_in(t, batch);
    if (task == COUNT || task == GATHER) return;
    const auto raise = [](u64& greatest, u64 mine) {
      const u64 of_warp = ~warp_min(~mine);
      if (lane_id() == 0 && of_warp) atomic_max(&greatest, of_warp);
    };
    raise(team.board->lower[t], lower);
    raise(team.board->upper[t], upper);
    raise(team.board->index[t], index);
  }

  // Moves this block's gathered keys to the team's, and leaves the bins that held them empty.
  DEVICE void hand_in(u32 t, Bits* batch) const {
    __syncthreads();
    const u32 count = lesser(search(t).batched, BATCH);
    if (count == 0) return;
    if (threadIdx.x == 0) search(t).batch_start = atomicAdd(&team.board->gathered[t], count);
    __syncthreads();
    for (u32 i = threadIdx.x; i < count; i += blockDim.x)
      gathered(t)[search(t).batch_start + i] = batch[i], batch[i] = 0;
  }

  // One warp narrows a target's range, given the whole row's histogram of it.
  DEVICE void narrow(u32 t, const u64* bins) const {
    Search s = search(t);
    __syncwarp();
    if (shared.progress.step == 0) {
      s.position = position_of(p.targets, t, row.n, peek(team.board->nans));
      s.below = peek(team.board->below[t]);
    }
    s.narrow(p, bins);
    if (lane_id() == 0) search(t) = s;
  }

  // Acts on the totals of the last sweeps. Returns whether more are needed.
  DEVICE bool decide(u64 row_number) const {
    Task tasks[TARGETS];
    bool counted = false;
#pragma unroll
    for (int t = 0; t < TARGETS; t++) counted |= (tasks[t] = t < targets ? search(t).task : DONE) == COUNT;
    u64* const totals = reinterpret_cast<u64*>(dynamic_shared);
    if (counted) team.read_bins(shared.progress.step, &shared.bins[0][0], targets * BINS, totals);
    __syncthreads();
    clear_bins();
    if (warp_id() < targets) {
      Search& s = search(warp_id());
      const Task task = s.task;
      __syncwarp();
      if (task == COUNT) {
        narrow(warp_id(), totals + warp_id() * BINS);
      } else if (task == SPLIT && lane_id() == 0) {
        s.settle(p, peek(team.board->lower[warp_id()]), ~peek(team.board->upper[warp_id()]));
      } else if (task == LOCATE && lane_id() == 0) {
        s.answer.index = ~peek(team.board->index[warp_id()]);
        s.task = DONE;
      }
    }
    __syncthreads();
    u32 gathering = 0;
#pragma unroll
    for (int t = 0; t < TARGETS; t++) gathering |= (tasks[t] == GATHER) << t;
    while (gathering) {
      const u32 t = pop_bit(gathering);
      search(t).rank_gathered(p, gathered(t));
    }
    if (threadIdx.x == 0) shared.progress.step++;
    __syncthreads();
    for (u32 t = 0; t < targets; t++) {
      if (search(t).task != DONE) return true;
    }
    if (team.part == 0 && threadIdx.x < targets) {
      search(threadIdx.x)
          .answer.write(p.input, p.targets, row_number, threadIdx.x, search(threadIdx.x).position);
      if (TARGETS == 1 && p.marks.address) Marks(p.marks, row_number).are_enough() = !search(0).missed;
    }
    return false;
  }

  DEVICE void copy_progress(bool saving) const {
    uint4* const kept = global<uint4>(p.progress + u64{blockIdx.x} * PROGRESS_BYTES);
    uint4* const mine = reinterpret_cast<uint4*>(&shared.progress);
    __syncthreads();
    if (threadIdx.x < sizeof(Progress) / 16)
      (saving ? kept : mine)[threadIdx.x] = (saving ? mine : kept)[threadIdx.x];
    __syncthreads();
  }

  DEVICE Bracket(const BracketParams& p, Shared& shared) : p(p), shared(shared), team(p, &shared.board) {}

  // Takes a row from start to finish, or with `p.progress`, one step further.
  DEVICE void work_on(u64 number) {
    const bool stepwise = p.progress != 0, together = !stepwise && p.parts > 1;
    row = Row<Bits>::of(p.input, number);
    if (stepwise && p.launch > 1) {
      if (row.n == 0) return;
      copy_progress(false);
      if (is_sifted) list_start = shared.progress.list_starts[warp_id()];
      if (shared.progress.finished) return;
    } else {
      if (row.n == 0 && !together) return;
      if (together || (stepwise && p.launch == 0)) {
        team.clear();
        if (row.n && p.shares_sample) draw_share();
      }
      if (stepwise && p.launch == 0) return;
      // The barrier must come before the sample is shared, and before the board is used.
      const auto grid = cooperative_groups::this_grid();
      cooperative_groups::grid_group::arrival_token arrived;
      if (together) arrived = grid.barrier_arrive();

      if (together && p.shares_sample) grid.barrier_wait(std::move(arrived));
      if (row.n) begin(number);
      if (together && !p.shares_sample) grid.barrier_wait(std::move(arrived));
      if (row.n == 0) return;
    }
    for (bool counted = stepwise && p.launch > 1, swept = !counted && !is_sifted;;
         counted = true, swept = false) {
      if (counted && !decide(number)) break;
#pragma unroll 1
      for (u32 t = 0; t < targets && !swept; t++) {
        if (search(t).task != DONE) later_sweep(t);
      }
      team.publish(shared.progress.step, &shared.bins[0][0], targets * BINS, shared.board);
      if (stepwise) return copy_progress(true);
      team.meet(shared.progress.step);
    }
    __syncthreads();
    if (stepwise) {
      if (threadIdx.x == 0) shared.progress.finished = true;
      copy_progress(true);
    }
  }

 public:
  static DEVICE void run(const BracketParams& p) {
    __shared__ Shared shared;
    Bracket bracket(p, shared);
    for (u64 row = bracket.team.number; row < p.input.rows; row += gridDim.x / p.parts) bracket.work_on(row);
  }
};
