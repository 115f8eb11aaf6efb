// Long rows, in one read. A team of blocks takes a row.
//
// 1. Each block picks the same two pivots from a sample. They very likely bracket the rank.
// 2. One sweep counts the values below the bracket. Those between the pivots go into a histogram and onto
//    their warp's list of candidates. Values equal to a pivot are only counted, so ties take no room.
// 3. Further steps narrow the range by histograms of the candidates, until few enough remain to gather.
//
// The sample affects only the time. If the bracket missed, the team makes a second attempt with another
// sample. If that misses too, or a warp's list overflowed, the later steps sweep the row itself instead of
// the list. Every block takes the same decisions from the same totals.
#pragma once

#include "select/pivots.cuh"
#include "select/search.cuh"
#include "select/survivors.cuh"

template <class Bits, int TARGETS>
class Bracket {
  using K = Keys<Bits>;
  using Key = typename K::Key;
  using T = Tile<Bits>;
  using Mask = typename T::Mask;

  static constexpr u32 LOG_BINS = TARGETS == 1 ? LOG_BINS_FOR_ONE : LOG_BINS_FOR_EACH, BINS = 1 << LOG_BINS;
  static constexpr u32 QUEUE_LENGTH = TARGETS == 1 ? 128 : 192;
  static_assert(MOST_SURVIVORS <= QUEUE_LENGTH);

  using Search = RankSearch<Bits, LOG_BINS>;

  // A warp's candidates. A length past the capacity means that they overflowed.
  struct List {
    u64 start;
    u32 length, capacity;
  };

  struct Shared {
    RowCounters counters;
    alignas(16) u32 bins[TARGETS][BINS];
    // Counts the keys outside a histogram, which costs less than a branch around them.
    u32 outside;
    Search searches[TARGETS];
    SweepCounts<u32> counts;
    List lists[16];
    u16 queues[16][QUEUE_LENGTH];
    // An attempt starts at the step of its own number.
    u32 step, attempt;
  };

  const BracketParams& p;
  Shared& shared;
  const u32 targets = TARGETS == 1 ? 1 : p.targets.count;
  const bool has_columns = TARGETS == 1 && p.columns, keeps_survivors = TARGETS == 1 && p.survivors.room;
  const bool keeps_indices = TARGETS == 1 && p.list_indices;
  const u32 warps = blockDim.x / 32;
  Roster roster{gridDim.x, blockIdx.x};
  Team team{roster, p.input.rows};
  u64 number = team.first;
  Row<Bits> row;

  DEVICE Search& search(u32 t) const { return shared.searches[t]; }
  DEVICE List& list() const { return shared.lists[warp_id()]; }
  DEVICE RowExchange<TARGETS * BINS> exchange() const { return {p, team, number, shared.counters}; }

  DEVICE u64 gatherer() const { return p.roll ? number : blockIdx.x; }
  DEVICE Bits* gathered(u32 t) const {
    return global<Bits>(p.gathered) + gatherer() * p.gather_pitch + t * p.gather_capacity;
  }
  DEVICE u32* gathered_indices() const {
    return global<u32>(p.gathered_indices) + gatherer() * p.gather_capacity;
  }

  // Calls visit(t) for each target in a mask, which is not empty.
  template <class Visit>
  static DEVICE void for_each_of(u32 some, Visit visit) {
#pragma unroll 1
    do visit(TARGETS == 1 ? 0 : pop_bit(some));
    while (TARGETS > 1 && some);
  }

  // A block counts in 32 bits, so a small team sweeps a huge row in laps, and publishes after each.
  DEVICE u32 laps() const {
    const u32 whole = (row.n + K::LANES) >> p.log_lap;
    return whole < team.parts ? 1 : whole / team.parts + 1;
  }

  DEVICE Course<Bits> course(u32 lap) const {
    const u64 lap_tiles = (u64{team.parts} << p.log_lap) / T::WARP_VALUES;
    const u32 first = lap * lap_tiles + team.part * warps + warp_id();
    return {row, first, team.parts * warps, u32(lesser<u64>((lap + 1) * lap_tiles, ~0u))};
  }

  DEVICE void begin_attempt() const {
    for (u32 i = threadIdx.x; i < TARGETS * BINS; i += blockDim.x) (&shared.bins[0][0])[i] = 0;
    if (threadIdx.x < targets) search(threadIdx.x) = Search{};
    if (threadIdx.x == 32) shared.counts = {};
    for (u32 i = threadIdx.x; i < sizeof(RowCounters) / 8; i += blockDim.x)
      reinterpret_cast<u64*>(&shared.counters)[i] = 0;
  }

  // The sample is in shared memory.
  DEVICE Frequent<Key> choose_pivots(u32 attempt) const {
    const auto found = [&](u32 t, bool is_high, Key key, Key within_sample) {
      (is_high ? search(t).pivots.high : search(t).pivots.low) = key;
      (is_high ? search(t).binned.high : search(t).binned.low) = within_sample;
    };
    const auto frequent = find_pivots<Bits>(p, attempt, row.n, targets, found);
    __syncwarp();
    if (threadIdx.x < targets) search(threadIdx.x).aim_between_pivots();
    return frequent;
  }

  // The members share the room of the blocks that stayed away.
  DEVICE void open_list() const {
    u32 capacity = p.list_capacity;
    if (roster.members < gridDim.x)
      capacity = lesser(u64{capacity} * gridDim.x / roster.members, u64{1} << 31) / 16 * 16;
    if (lane_id() == 0) list() = {u64{roster.member * warps + warp_id()} * capacity, 0, capacity};
  }

  // A list is read in whole packets. L2 would have to read the rest of a sector that is written in part.
  DEVICE void pad_list(u64 start, u32 length) const {
    constexpr u32 UNIT = sizeof(Bits) == 1 ? 16 : 32 / sizeof(Bits);
    const u32 slot = length + lane_id();
    if (slot < ceil_div(length, UNIT) * UNIT) global<Bits>(p.lists)[start + slot] = 0;
    if (keeps_indices && slot < ceil_div(length, 8) * 8) global<u32>(p.list_indices)[start + slot] = 0;
  }

  // The first sweep was made for many rows at once. The team's warps share this row's one list.
  DEVICE void take_over() const {
    const Column column = global<const Column>(p.columns)[number];
    const bool overflows = column.length > p.list_capacity;
    const u32 each = ceil_div(column.length, team.parts * warps * 16) * 16;
    const u32 before = lesser((team.part * warps + warp_id()) * each, column.length);
    const u32 length = lesser(each, column.length - before);
    const u64 start = number * p.list_capacity + before;
    if (lane_id() == 0) list() = {start, overflows ? ~0u : length, p.list_capacity};
    if (!overflows) pad_list(start, length);
    if (threadIdx.x > 0) return;
    search(0).binned = search(0).pivots = {Key(column.pivots[0]), Key(column.pivots[1])};
    search(0).aim_between_pivots();
    if (team.part > 0) return;
    shared.counts.below(0) = column.below;
    shared.counts.nans() = column.nans;
    for (int end = 0; end < 2; end++) {
      shared.counts.ties(0, end) = column.ties[end];
      shared.counts.tie_indices[end].add(~column.tie_indices[end]);
    }
  }

  DEVICE void first_sweep(u32 lap, Frequent<Key> frequent) const {
    const Order& order = p.input.order;
    const Survivors<Bits> survivors{p.survivors, number};
    SweepCounts<u32>& counts = shared.counts;
    Range<Key> pivots[TARGETS] = {}, binned[TARGETS] = {};
    u32 shifts[TARGETS] = {}, below[TARGETS] = {}, nans = 0, same = 0;
#pragma unroll
    for (int t = 0; t < TARGETS; t++) {
      if (t >= targets) break;
      pivots[t] = search(t).pivots;
      binned[t] = search(t).binned;
      // The shuffle keeps the compiler from working it out again for every key.
      shifts[t] = __shfl_sync(ALL_LANES, search(t).shift(), 0);
      // Inside another bracket, its values must be listed.
      if (pivots[t].low < frequent.key && frequent.key < pivots[t].high) frequent.exists = false;
    }
    const u64 start = list().start;
    Bits* const candidates = global<Bits>(p.lists) + start;
    u32* const indices = global<u32>(p.list_indices) + start;
    const u32 capacity = list().capacity;
    u32 length = list().length;
    const Course<Bits> course = this->course(lap);
    const bool wants_index = TARGETS == 1 && p.targets.indices;

    const auto pick = [&](const T& tile, Mask exists, u32 position) {
      Mask picked = 0;
#pragma unroll
      for (int t = 0; t < TARGETS; t++) {
        if (t >= targets) break;
        Mask under, over;
        tile.classify(p, pivots[t], under, over);
        below[t] += count_bits(under & exists);
        picked |= exists & ~(under | over);
        if (keeps_survivors) {
          const Mask beaten = p.targets.kind == TARGET_RANK_FROM_TOP ? under : over;
          survivors.keep(course.first + position / T::WARP_VALUES * course.step, tile, exists & ~beaten,
                         shared.queues[warp_id()]);
        }
      }
      // A frequent pivot's values are counted at once, if no index is at stake.
      const auto has_lower_index = [&] {
        const u64 lowest = counts.tie_indices[frequent.key != pivots[0].low].get();
        return position > 0 && lowest < course.index_at(position);
      };
      if (frequent.exists && (!wants_index || has_lower_index())) {
        const Mask equal = picked & tile.equal_to(order, frequent.key);
        same += count_bits(equal);
        picked ^= equal;
      }
      return picked;
    };
    const auto take = [&](bool live, Bits bits, u32 position) {
      const Key key = K::of(order, bits);
      bool keep = false, is_tie = false;
      nans += live && key == K::LAST;
#pragma unroll
      for (int t = 0; t < TARGETS; t++) {
        if (t >= targets) break;
        const bool is_candidate = live && pivots[t].low < key && key < pivots[t].high;
        const u32 bin = Search::bin_of(key, binned[t], shifts[t]);
        atomicAdd(&shared.bins[0][0] + (is_candidate ? t * BINS + bin : TARGETS * BINS), 1);
        keep |= is_candidate;
        is_tie |= key == pivots[t].low || key == pivots[t].high;
      }
#pragma unroll 1
      for (u32 t = 0; live && is_tie && t < targets; t++) {
        const Range<Key> ends = TARGETS == 1 ? pivots[0] : search(t).pivots;
        if (key != ends.low && key != ends.high) continue;
        atomicAdd(&counts.ties(t, key != ends.low), 1);
        AtomicMin<u64>& lowest = counts.tie_indices[key != ends.low];
        if (wants_index && course.index_at(position) < lowest.get()) lowest.add(course.index_at(position));
      }
      const u32 keepers = __ballot_sync(ALL_LANES, keep);
      const u32 slot = length + count_bits(keepers & (1u << lane_id()) - 1);
      length += count_bits(keepers);
      if (keep && slot < capacity) {
        candidates[slot] = key;
        if (keeps_indices) indices[slot] = course.index_at(position);
      }
    };
    sweep(course, p.stages, shared.queues[warp_id()], pick, take, [](u32) { return false; });

    const auto add = [](u32& total, u32 mine) {
      const u32 sum = warp_sum(mine);
      if (lane_id() == 0 && sum) atomicAdd(&total, sum);
    };
#pragma unroll
    for (int t = 0; t < TARGETS; t++) {
      if (t >= targets) break;
      add(counts.below(t), below[t]);
      if (frequent.key == pivots[t].low || frequent.key == pivots[t].high)
        add(counts.ties(t, frequent.key != pivots[t].low), same);
    }
    if (K::is_float(order)) add(counts.nans(), nans);
    if (length <= capacity) pad_list(start, length);
    __syncwarp();
    if (lane_id() == 0) list().length = lesser(length, capacity + 1);
  }

  // Calls visit(key, slot) for the keys of this warp's list that are within some targets' ranges.
  template <class Visit>
  DEVICE void scan_list(u32 some, Visit visit) const {
    constexpr u32 BATCH = K::LANES < 4 ? 8 : 32 / K::LANES;
    const Bits* const candidates = global<Bits>(p.lists) + list().start;
    const u32 length = list().length, packets = ceil_div(length, K::LANES);
    for (u32 first = lane_id(); first < packets; first += 32 * BATCH) {
      uint4 keys[BATCH];
#pragma unroll
      for (u32 i = 0; i < BATCH; i++)
        keys[i] = reinterpret_cast<const uint4*>(candidates)[lesser(first + i * 32, packets - 1)];
      const auto slot_of = [&](u32 bit) { return (first + bit / K::LANES * 32) * K::LANES + bit % K::LANES; };
      if (has_columns && shared.step == 0) {
        // All are within it.
        const Key low = search(0).binned.low;
        const u32 shift = search(0).shift();
#pragma unroll
        for (u32 i = 0; i < BATCH * K::LANES; i++) {
          const u32 bin = K::lane(keys[i / K::LANES], i % K::LANES) - low >> shift;
          atomicAdd(slot_of(i) < length ? shared.bins[0] + bin : &shared.outside, 1);
        }
        continue;
      }
      u32 mask = 0;
      for_each_of(some, [&](u32 t) {
        const Range<Key> range = search(t).range;
#pragma unroll
        for (u32 i = 0; i < BATCH; i++)
          K::mark(mask, i * K::LANES, keys[i], range.low, range.high - range.low);
      });
      while (mask) {
        const u32 slot = slot_of(pop_top_bit(mask));
        if (slot < length) visit(candidates[slot], slot);
      }
    }
  }

  // Does the tasks of some targets in one pass. All but the last count or gather.
  DEVICE void later_sweep(u32 lap, u32 some, u32 last) const {
    const Order& order = p.input.order;
    TargetCounters& counters = exchange().counters().targets[last];
    const Task task = search(last).task;
    bool from_list = list().length <= list().capacity && (task != LOCATE || keeps_indices);
    for_each_of(some, [&](u32 t) { from_list &= !search(t).missed; });
    // A lone target's stays in registers.
    const auto first_goal = search(0).goal();
    Key lower = 0, upper = K::LAST;
    u64 first_index = ~u64{0};
    const auto visit = [&](Key key, auto index_of) {
      for_each_of(some, [&](u32 t) {
        const auto s = TARGETS == 1 ? first_goal : search(t).goal();
        if (key - s.range.low > s.range.high - s.range.low) return;
        if (s.task == COUNT) {
          atomicAdd(&shared.bins[t][Search::bin_of(key, s.binned, s.shift)], 1);
        } else if (s.task == GATHER) {
          const u32 slot = atomicAdd(&search(t).cursors[key > s.split], 1);
          gathered(t)[slot] = key;
          if (keeps_indices) gathered_indices()[slot] = index_of();
        } else if (TARGETS == 1 && s.task == LOCATE) {
          first_index = lesser(first_index, index_of());
        } else if (key <= s.split) {
          lower = greater(lower, key);
        } else {
          upper = lesser(upper, key);
        }
      });
    };
    if (!from_list) {
      const auto pick = [&](const T& tile, Mask exists, u32) {
        Mask picked = 0;
        for_each_of(some, [&](u32 t) {
          Mask under, over;
          tile.classify(p, search(t).range, under, over);
          picked |= ~(under | over);
        });
        return exists & picked;
      };
      const auto take = [&](bool live, Bits bits, u32 position) {
        if (live) visit(K::of(order, bits), [&] { return course(lap).index_at(position); });
      };
      // The search for the lowest index ends where any warp has found one.
      sweep(course(lap), p.stages, shared.queues[warp_id()], pick, take, [&](u32 position) {
        if (task != LOCATE) return false;
        const u64 lowest = lesser(first_index, counters.first_index.get());
        return __any_sync(ALL_LANES, lowest < course(lap).index_at(position)) != 0;
      });
    } else if (lap == 0) {
      scan_list(some, [&](Key key, u32 slot) {
        visit(key, [&]() -> u64 { return global<const u32>(p.list_indices)[list().start + slot]; });
      });
    }

    if (task == SPLIT) {
      lower = ~warp_min(Key(~lower));
      upper = warp_min(upper);
      if (lane_id() == 0 && lower) counters.lower_key.add(lower);
      if (lane_id() == 0 && upper < K::LAST) counters.upper_key.add(upper);
    } else if (task == LOCATE) {
      first_index = warp_min(first_index);
      if (lane_id() == 0 && ~first_index) counters.first_index.add(first_index);
    }
  }

  DEVICE void later_sweeps(u32 lap) const {
    u32 some = 0;
#pragma unroll 1
    for (u32 t = 0; t < targets; t++) {
      const Task task = search(t).task;
      if (task != DONE) some |= 1 << t;
      if (some && (task == SPLIT || t + 1 == targets)) {
        later_sweep(lap, some, TARGETS == 1 ? 0 : bit_width(some) - 1);
        some = 0;
      }
    }
  }

  // The block that writes a target's result.
  DEVICE bool owns(u32 t) const { return (TARGETS == 1 ? 0 : t % team.parts) == team.part; }

  DEVICE u32 targets_with(Task task) const {
    u32 some = 0;
#pragma unroll
    for (int t = 0; t < TARGETS; t++) some |= u32{t < targets && search(t).task == task} << t;
    return some;
  }

  DEVICE FirstCounts first_counts(u32 t) const {
    SweepCounts<u64>& all = exchange().counters().attempts[shared.attempt];
    return {peek(all.below(t)),
            {peek(all.ties(t, false)), peek(all.ties(t, true))},
            {all.tie_indices[0].get(), all.tie_indices[1].get()},
            peek(all.nans())};
  }

  // A warp acts on its target's histogram, and empties the block's.
  DEVICE void narrow(u32 t, bool is_first, const FirstCounts& counts, const u64* totals,
                     const u64* runs) const {
    Search next = search(t);
    const typename Search::Finder finder(totals + t * BINS, runs + t * BINS / 32);
    if (is_first) next.position = position_of(p.targets, t, row.n, counts.nans);
    // After several laps, a bin's earlier keys are not all other blocks'.
    if (!is_first || next.begin(p, counts, finder))
      next.narrow(p, finder, shared.bins[t], laps() == 1 ? p.gather_capacity : 0);
    __syncwarp();
    if (lane_id() == 0) search(t) = next;
    for (u32 i = lane_id(); i < BINS / 4; i += 32) reinterpret_cast<uint4*>(shared.bins[t])[i] = uint4{};
  }

  // Acts on the totals of a step.
  DEVICE void decide() const {
    const u32 step = shared.step, t = warp_id();
    const u32 counting = targets_with(COUNT), gathering = targets_with(GATHER);
    const bool is_first = step == shared.attempt;
    // The next sweep starts with the list's first lines.
    if (counting && lane_id() * 128 < lesser(list().length, list().capacity) * sizeof(Bits))
      prefetch_l1(p.lists + list().start * sizeof(Bits) + lane_id() * 128);
    const FirstCounts counts = is_first && t < targets ? first_counts(t) : FirstCounts{};
    u64* const totals = reinterpret_cast<u64*>(dynamic_shared);
    u64* const runs = totals + TARGETS * BINS;
    if (counting) exchange().read_totals(step, &shared.bins[0][0], targets * BINS, totals, runs);
    __syncthreads();
    if (counting >> t & 1) {
      narrow(t, is_first, counts, totals, runs);
    } else if (t < targets && lane_id() == 0) {
      const TargetCounters& counters = exchange().counters().targets[t];
      Search& s = search(t);
      if (s.task == SPLIT) {
        s.settle(p, counters.lower_key.get(), Bits(counters.upper_key.get()));
      } else if (s.task == LOCATE) {
        s.answer.index = counters.first_index.get();
        s.task = DONE;
      }
    }
    __syncthreads();
    for (u32 rest = gathering; rest;) {
      const u32 t = pop_bit(rest);
      // The other blocks need the key only to look for its index.
      if (owns(t) || (p.targets.indices && !keeps_indices)) {
        search(t).rank_gathered(p, gathered(t), keeps_indices ? gathered_indices() : nullptr);
      } else if (threadIdx.x == 0) {
        search(t).task = DONE;
      }
    }
    if (threadIdx.x == 0) {
      shared.step++;
      for (u32 t = 0; t < targets && is_first; t++) {
        if (!search(t).missed || search(t).position.is_nan) continue;
        if (owns(t)) atomicAdd(global<u32>(p.misses), 1);
        if (!has_columns) shared.attempt = 1;
      }
    }
    __syncthreads();
  }

  // Sweeps the block's part of the row or its lists, and waits for the team's totals.
  DEVICE void take_step(Frequent<Key> frequent) const {
    const u32 step = shared.step, attempt = shared.attempt;
    exchange().clear_free_histogram(step);
#pragma unroll 1
    for (u32 lap = 0;; lap++) {
      if (step == attempt && !has_columns) {
        first_sweep(lap, frequent);
      } else {
        later_sweeps(lap);
      }
      __syncthreads();
      if (step == attempt) exchange().publish(attempt, shared.counts);
      const bool is_last = lap + 1 >= laps();
      exchange().publish(step, &shared.bins[0][0], targets_with(COUNT) ? targets * BINS : 0, [&] {
        if (is_last) exchange().meet(step);
      });
      if (is_last) return;
      for (u32 i = threadIdx.x; i < TARGETS * BINS; i += blockDim.x) (&shared.bins[0][0])[i] = 0;
      __syncthreads();
    }
  }

  DEVICE void write_results() const {
    const u32 t = threadIdx.x;
    if (t >= targets || !owns(t)) return;
    search(t).answer.write(p.input, p.targets, number, t, search(t).position);
    if (keeps_survivors) Survivors<Bits>{p.survivors, number}.are_enough() = !search(0).missed;
  }

  // A block loads the sample of the row that it has if all answer, which hides the wait for them.
  DEVICE void join_team() {
    const RollCall roll(p.roll, roster, p.patience);
    if (!has_columns) start_sample<Bits>(p, number);
    roster = roll.close().roster;
    if (roster.members == gridDim.x) return;
    team = Team(roster, p.input.rows);
    number = roster.has_this_block() ? team.first : p.input.rows;
    await_copies<0>();
  }

  DEVICE void select_row(bool has_started_sample) const {
    if (threadIdx.x == 0) shared.step = shared.attempt = 0;
    for (u32 step = 0, attempt = 0;; step = shared.step, attempt = shared.attempt) {
      Frequent<Key> frequent{};
      if (step == attempt) {
        begin_attempt();
        if (has_columns) {
          __syncthreads();
          take_over();
        } else {
          if (p.samples && attempt == 0 && !has_started_sample) start_sample<Bits>(p, number);
          finish_sample(p, row, attempt);
          // DRAM would be idle until the pivots are known.
          course(0).prefetch(p.tiles_ahead);
          frequent = choose_pivots(attempt);
          open_list();
        }
        __syncthreads();
      }
      take_step(frequent);
      decide();
      if (targets_with(DONE) + 1 == 1 << targets) return write_results();
    }
  }

  DEVICE void select_rows() {
    for (; number < p.input.rows; number += team.step) {
      row = Row<Bits>::of(p.input, number);
      if (row.n) select_row(roster.members == gridDim.x && number == team.first);
      await_copies<0>();
      __syncthreads();
    }
  }

  DEVICE Bracket(const BracketParams& p, Shared& shared) : p(p), shared(shared) {}

 public:
  static DEVICE void run(const BracketParams& p) {
    __shared__ Shared shared;
    Bracket bracket(p, shared);
    follow_previous_launch();
    if (p.roll) bracket.join_team();
    bracket.select_rows();
  }
};
