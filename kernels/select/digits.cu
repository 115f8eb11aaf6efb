// Long rows without a sample. Each round counts one byte of the keys, from the top, among those that share
// the bytes found so far. Once few do, a block keeps them in shared memory, and need not read the input
// again. For 64-bit keys, a round also shows which later bytes they all share, and those need no round.

#include "common/histogram.cuh"
#include "select/row_tile.cuh"
#include "select/targets.cuh"

template <class Bits>
class Digits {
  using K = Keys<Bits>;
  using Key = typename K::Key;
  using Batch = typename RowTile<Bits>::Batch;
  static constexpr u32 ROUNDS = sizeof(Bits), BINS = DIGIT_LINES - 1;
  static constexpr u32 BATCH = RowTile<Bits>::BATCH, EACH = RowTile<Bits>::EACH;
  static constexpr Key BEYOND_RANGE = ~Key{0};
  // A histogram of wide keys ends with the halves of their union, and of their inverses' union.
  static constexpr bool IS_WIDE = K::WIDTH == 64;
  static constexpr u32 HISTOGRAM_LINES = DIGIT_LINES + (IS_WIDE ? DIGIT_UNION_LINES : 0);
  // What a sweep does with the keys.
  enum Task : u32 { COUNT_ALL, COUNT, LIST, LOCATE, DONE };
  // The counters have a word for each row or slot in each line. All but the first are maxima of inverses.
  enum Line : u32 { NANS, INDEX, BEYOND, LINES = BEYOND + MOST_DIGIT_TARGETS };
  // The team's counters end with a line for its barrier. The first team's line has the roll call's word in it
  // too.
  static_assert(LINES * 32 * sizeof(Key) / 4 + 32 <= DIGIT_COUNTER_WORDS);

  struct Shared {
    // For each target and row: the range's first key, the rank within it, and how many keys it holds.
    Key lows[MOST_DIGIT_TARGETS][32];
    u32 ranks[MOST_DIGIT_TARGETS][32], insides[MOST_DIGIT_TARGETS][32];
    // BEYOND_RANGE if the next rank is needed, and lies there. Otherwise in the end, how far its key is.
    Key gaps[MOST_DIGIT_TARGETS][32];
    Position positions[MOST_DIGIT_TARGETS][32];
    Key of_slots[LINES][32], of_rows[LINES][32];
    u32 list_lengths[32];
    // For each target: how many low bits of its keys may still differ.
    u32 open_bits[MOST_DIGIT_TARGETS];
  };

  const DigitParams& p;
  Shared& shared;
  const RowTile<Bits> tile;
  const u32 targets = p.targets.count, width = tile.width;
  const bool is_alone = p.totals == 0;

  // Dynamic shared memory holds these, in this order. Each line has a word for each slot or row.
  DEVICE u32* bins(u32 t = 0) const {
    return reinterpret_cast<u32*>(dynamic_shared) + t * HISTOGRAM_LINES * 32;
  }
  DEVICE u32* sums(u32 t) const { return bins(ROUNDS == 1 ? 1 : targets) + t * DIGIT_SUM_WORDS; }
  DEVICE Key* list() const { return reinterpret_cast<Key*>(sums(targets)) + tile.slot; }
  DEVICE u32* positions() const { return sums(targets) + p.list_capacity * 8 * sizeof(Key) + tile.slot; }

  // The first round has one histogram for all targets.
  DEVICE u32 histograms(u32 round) const { return round ? targets : 1; }
  DEVICE u32* team_words() const { return global<u32>(p.totals) + u64{tile.team} * p.team_words; }
  DEVICE Key* team_counters() const { return reinterpret_cast<Key*>(team_words()); }
  // The later rounds take turns: one's are being filled, one's may still be being read, and one's are free.
  DEVICE u32* team_bins(u32 round) const {
    const u32 turn = IS_WIDE ? (round - 1) % DIGIT_TURNS : round - 1;
    return team_words() + DIGIT_COUNTER_WORDS + (round ? 1 + turn * targets : 0) * HISTOGRAM_LINES * width;
  }

  // A row's word in the first line of a histogram's totals, and the words from line to line.
  DEVICE const u32* totals_of(u32 round, u32 t, u32 row) const {
    return (is_alone ? bins() : team_bins(round)) + t * HISTOGRAM_LINES * pitch() + row;
  }
  DEVICE u32 pitch() const { return is_alone ? 32 : width; }

  DEVICE Key team_word(u32 line, u32 row) const {
    return is_alone ? peek(shared.of_rows[line][row]) : peek(team_counters()[line * 32 + row]);
  }

  DEVICE void clear_for_team(u32 round) const {
    u32* from = team_bins(round);
    const u32* const to = team_bins(round) + histograms(round) * HISTOGRAM_LINES * width;
#pragma unroll 1
    for (from += tile.part * DIGIT_THREADS + threadIdx.x; from < to; from += tile.parts * DIGIT_THREADS)
      *from = 0;
  }

  DEVICE void clear_bins(u32 round) const {
#pragma unroll 1
    for (u32 i = threadIdx.x; i < histograms(round) * HISTOGRAM_LINES * 8; i += DIGIT_THREADS)
      dynamic_shared[i] = uint4{};
  }

  // A target whose key is found early takes no part in the later rounds.
  DEVICE bool is_settled(u32 t, u32 row) const { return IS_WIDE && shared.insides[t][row] == 0; }

  // Adds one to a line of this thread's slot. Left to the compiler, the address takes one more instruction.
  DEVICE void add_one(u32 t, u32 line) const { ptx::increment_in_line(bins(t) + tile.slot, line); }

  DEVICE void count_all(const Batch& batch) const {
#pragma unroll
    for (u32 i = 0; i < BATCH; i++) add_one(0, batch.byte(i, ROUNDS - 1));
    if (!K::is_float(p.input.order)) return;
    u32 greatest = 0, nans = 0;
#pragma unroll
    for (Key word : batch.words)
      greatest = ROUNDS == 2 ? __vmaxu2(greatest, word) : max(greatest, u32(word >> 8 * sizeof(Key) - 32));
    if (max(u32(Bits(greatest)), greatest >> 16) < u32(K::LAST)) return;
#pragma unroll
    for (u32 i = 0; i < BATCH; i++) nans += batch.key(i) == K::LAST;
    // Only a batch of single values has padding.
    if (batch.position(BATCH - 1) >= u32(p.input.n))
      nans -= BATCH - ceil_div(u32(p.input.n) - batch.start, batch.depth);
    if (nans) atomic_add(&shared.of_slots[NANS][tile.slot], nans);
  }

  // Finds the least key that is greater than `high`, if the target needs it.
  template <int N, class Get>
  DEVICE void look_beyond(Get key, u32 t, Key high) const {
    if (shared.gaps[t][tile.row] != BEYOND_RANGE) return;
    Key nearest = ~Key{0};
#pragma unroll
    for (int i = 0; i < N; i++) nearest = min(nearest, key(i) + ~high);
    if (nearest < ~high) atomic_max(&shared.of_slots[BEYOND + t][tile.slot], ~(high + 1 + nearest));
  }

  template <int N, class Get>
  DEVICE void count_wide(Get key, u32 shift) const {
    const Key span = (Key{BINS} << shift) - 1;
    u32 digits[N];
#pragma unroll
    for (int i = 0; i < N; i++) digits[i] = u8(key(i) >> shift);
#pragma unroll 1
    for (u32 t = 0; t < targets; t++) {
      if (is_settled(t, tile.row)) continue;
      const Key low = shared.lows[t][tile.row];
      u64 ones = 0, zeros = 0;
#pragma unroll
      for (int i = 0; i < N; i++) {
        const bool is_inside = (key(i) & ~span) == low;
        add_one(t, is_inside ? digits[i] : BINS);
        if (is_inside) {
          ones |= key(i);
          zeros |= ~key(i);
        }
      }
      if (ones | zeros) {
        u32* const unions = bins(t) + DIGIT_LINES * 32 + tile.slot;
        atomicOr(unions, ones);
        atomicOr(unions + 32, ones >> 32);
        atomicOr(unions + 64, zeros);
        atomicOr(unions + 96, zeros >> 32);
      }
      // Any round may turn out to be the last.
      look_beyond<N>(key, t, low + span);
    }
  }

  template <int N, class Get>
  DEVICE void count(Get key, u32 shift) const {
    if constexpr (IS_WIDE) return count_wide<N>(key, shift);
    u32 tops[N];
#pragma unroll
    for (int i = 0; i < N; i++) tops[i] = ROUNDS == 2 ? key(i) : key(i) >> shift;
#pragma unroll 1
    for (u32 t = 0; t < targets; t++) {
      const u32 low = shared.lows[t][tile.row] >> shift;
      // The last line takes the keys outside the range, which costs less than a branch around them.
#pragma unroll
      for (u32 top : tops) add_one(t, min(top - low, BINS));
      if (shift == 0) look_beyond<N>([&](int i) { return tops[i]; }, t, low + BINS - 1);
    }
  }

  // Lists the keys within the targets' ranges, and returns whether they overflow the slot's room.
  DEVICE bool add_to_list(const Batch& batch, u32 shift) const {
    const Key span = (Key{BINS} << shift) - 1, prefix = K::LAST - span;
    u32 mask = 0;
#pragma unroll 1
    for (u32 t = 0; t < targets; t++) {
      if (is_settled(t, tile.row)) continue;
      const Key low = shared.lows[t][tile.row];
#pragma unroll
      for (u32 i = 0; i < BATCH; i++) {
        if constexpr (IS_WIDE) {
          if ((batch.key(i) & prefix) == low) mask |= 1 << i;
        } else {
          const u32 place = i % EACH * K::WIDTH;
          ptx::or_if_alike(mask, 1u << i, batch.words[i / EACH], low << place, prefix << place);
        }
      }
      look_beyond<BATCH>([&](int i) { return batch.key(i); }, t, low + span);
    }
    if (!mask) return false;
    const u32 entry = atomicAdd(&shared.list_lengths[tile.slot], count_bits(mask));
    if (entry + count_bits(mask) > p.list_capacity) return true;
    Key* to = list() + entry * 32;
#pragma unroll
    for (u32 i = 0; i < BATCH; i++) {
      if (mask >> i & 1) {
        *to = batch.key(i);
        to += 32;
      }
    }
    for (u32* place = positions() + entry * 32; mask && p.targets.indices; place += 32)
      *place = batch.position(pop_bit(mask));
    return false;
  }

  // Leaves the lowest position of each row's key in the team's counters.
  DEVICE void report(Key position) const {
    Key& of_block = shared.of_rows[INDEX][tile.row];
    if (~position > peek(of_block) && ~position > atomic_max(&of_block, ~position) && !is_alone)
      atomic_max(team_counters() + INDEX * 32 + tile.row, ~position);
  }

  // Returns whether no later batch can hold a lower position.
  DEVICE bool locate(const Batch& batch) const {
    const Key wanted = shared.lows[0][tile.row];
    u32 first = BATCH;
#pragma unroll
    for (int i = BATCH - 1; i >= 0; i--) first = batch.key(i) == wanted ? i : first;
    if (first < BATCH) report(batch.position(first));
    return ~peek(shared.of_rows[INDEX][tile.row]) < batch.end || ~team_word(INDEX, tile.row) < batch.end;
  }

  // All tasks share one loop, since the kernel's code is fetched from memory as it runs. Returns whether the
  // list overflowed.
  DEVICE bool sweep(Task task, u32 round, u32 shift) const {
    bool stopped = false;
    tile.sweep(task != LOCATE && round % 2, [&](const Batch& batch) {
      if (task == COUNT_ALL) {
        count_all(batch);
      } else if (ROUNDS > 1 && task == COUNT) {
        count<BATCH>([&](int i) { return batch.key(i); }, shift);
      } else {
        stopped = ROUNDS > 1 && task == LIST ? add_to_list(batch, shift) : locate(batch);
      }
      return stopped;
    });
    return stopped;
  }

  DEVICE void scan_list(Task task, u32 shift) const {
    if (!tile.is_reader()) return;
#pragma unroll 1
    for (u32 i = tile.place_in_slot; i < shared.list_lengths[tile.slot]; i += DIGIT_THREADS / p.slots) {
      const Key key = list()[i * 32];
      if (task == COUNT) {
        count<1>([&](int) { return key; }, shift);
      } else if (key == shared.lows[0][tile.row]) {
        report(positions()[i * 32]);
      }
    }
  }

  // Adds up each row's slots: in the team's totals, or if the block is alone, in the row's first slot.
  DEVICE void publish(u32 round) const {
    if (warp_id() < LINES && warp_id() != INDEX) {
      const u32 line = warp_id();
      Key word = shared.of_slots[line][lane_id()];
      shared.of_slots[line][lane_id()] = 0;
      for (u32 distance = width; distance < 32; distance *= 2) {
        const Key other = __shfl_down_sync(ALL_LANES, word, distance);
        if (lane_id() + distance < 32) word = line == NANS ? word + other : max(word, other);
      }
      Key* const to = (is_alone ? shared.of_rows[line] : team_counters() + line * 32) + lane_id();
      // The NaNs come in one round only.
      if (word && lane_id() < width && line == NANS) atomic_add(to, word);
      if (word && lane_id() < width && line != NANS) atomic_max(to, word);
    }
    if (!tile.is_reader()) return;
    const u32 slots = p.slots.value, lines = histograms(round) * HISTOGRAM_LINES;
    u32* const totals = team_bins(round) + tile.row;
    const auto is_union = [](u32 line) { return IS_WIDE && line % HISTOGRAM_LINES >= DIGIT_LINES; };
    const auto hand_in = [&](u32 line, u32 total) {
      if (total && is_union(line)) atomicOr(totals + line * width, total);
      if (total && !is_union(line)) atomicAdd(totals + line * width, total);
    };
    if (slots == width) {
      if (is_alone) return;
#pragma unroll 4
      for (u32 line = tile.place_in_row; line < lines; line += p.row_threads)
        hand_in(line, bins()[line * 32 + tile.row]);
      return;
    }
#pragma unroll 1
    for (u32 line = tile.place_in_row; line < lines; line += p.row_threads) {
      u32 total = 0;
      // Each thread starts at its own slot, which keeps the banks apart.
#pragma unroll 4
      for (u32 at = tile.slot; at < tile.slot + slots; at += width) {
        const u32 word = bins()[line * 32 + min(at, at - slots)];
        total = is_union(line) ? total | word : total + word;
      }
      if (is_alone) {
        bins()[line * 32 + tile.row] = total;
      } else {
        hand_in(line, total);
      }
    }
  }

  DEVICE void begin_search(u32 t, u32 row) const {
    const Position position = position_of(p.targets, t, p.input.n, team_word(NANS, row));
    shared.positions[t][row] = position;
    shared.lows[t][row] = 0;
    shared.ranks[t][row] = position.is_nan ? p.input.n - 1 : position.rank;
  }

  // The team's running totals of eight neighbouring digits.
  DEVICE void read_eight(u32 round, u32 t, u32 eight, u32 row, u32 (&totals)[8]) const {
    const u32* const from = totals_of(round, t, row) + 8 * eight * pitch();
#pragma unroll
    for (u32 i = 0; i < 8; i++) totals[i] = (i ? totals[i - 1] : 0) + from[i * pitch()];
  }

  // The eight digits that hold a rank, or one past the last. Running totals would take too many registers.
  DEVICE RankBin find_eight(u32 histogram, u32 row, u32 rank) const {
    RankBin found{};
    u32 up_to = 0;
#pragma unroll
    for (u32 i = 0; i < 32; i++) {
      up_to += sums(histogram)[i * 32 + row];
      if (up_to <= rank) found = {i + 1, up_to};
    }
    return found;
  }

  // Narrows a target's range to the bin of its rank.
  DEVICE void narrow(u32 round, u32 shift, bool is_last, u32 t, u32 row) const {
    const u32 histogram = round ? t : 0, rank = shared.ranks[t][row];
    shared.gaps[t][row] = 0;
#pragma unroll 1
    for (u32 wanted = rank;; wanted++) {
      const RankBin coarse = find_eight(histogram, row, wanted);
      if (coarse.bin == 32) return;
      u32 totals[8];
      read_eight(round, histogram, coarse.bin, row, totals);
      const RankBin fine = find_bin(totals, wanted - coarse.before);
      const u32 digit = 8 * coarse.bin + fine.bin, within = wanted - coarse.before - fine.before;
      if (wanted > rank) {
        shared.gaps[t][row] = Key{digit - u8(shared.lows[t][row] >> shift)} << shift;
        return;
      }
      shared.lows[t][row] += Key{digit} << shift;
      shared.ranks[t][row] = within;
      shared.insides[t][row] = fine.inside;
      if (shared.positions[t][row].weight == 0 || within + 1 < fine.inside) return;
      shared.gaps[t][row] = BEYOND_RANGE;
      // The last histogram may hold the next rank too.
      if (!is_last) return;
    }
  }

  // Of the keys in a range, below a round's digit: the bits that any has, and those in which they differ.
  struct LowBits {
    Key ones, differing;
  };

  // Those of this warp's target and this lane's row. It notes how many whole bytes differ in any row.
  DEVICE LowBits compare_low_bits(u32 round, u32 shift) const {
    u64 ones = 0, zeros = 0;
    if (tile.has(lane_id())) {
      const u32* const unions = totals_of(round, warp_id(), lane_id()) + DIGIT_LINES * pitch();
      ones = u64{unions[pitch()]} << 32 | unions[0];
      zeros = u64{unions[3 * pitch()]} << 32 | unions[2 * pitch()];
    }
    ones &= (u64{1} << shift) - 1;
    const u32 bits = ~warp_min(~bit_width(ones & zeros));
    if (lane_id() == 0) shared.open_bits[warp_id()] = ceil_div(bits, 8) * 8;
    return {Key(ones), Key(ones & zeros)};
  }

  struct Decision {
    // The low bits that are still to be found.
    u32 open_bits;
    // The keys within the new ranges are few enough to list.
    bool are_few;
  };

  // Acts on a round's totals.
  DEVICE Decision decide(u32 round, u32 shift) const {
    const bool may_skip = IS_WIDE && round > 0;
    const LowBits low_bits = may_skip && warp_id() < targets ? compare_low_bits(round, shift) : LowBits{};
    const bool searches = warp_id() < targets && tile.has(lane_id());
    if (round == 0 && searches) begin_search(warp_id(), lane_id());
    const u32 items = tile.is_reader() ? histograms(round) * 32 : 0;
#pragma unroll 2
    for (u32 item = tile.place_in_row; item < items; item += p.row_threads) {
      u32 totals[8];
      read_eight(round, item / 32, item % 32, tile.row, totals);
      sums(0)[item * 32 + tile.row] = totals[7];
    }
    __syncthreads();
    u32 open_bits = may_skip ? 0 : shift;
    for (u32 t = 0; t < targets && may_skip; t++) open_bits = max(open_bits, shared.open_bits[t]);
    if (const u32 t = warp_id(), row = lane_id(); searches && !(may_skip && is_settled(t, row))) {
      // An index needs the key's positions in the list.
      const bool is_last = open_bits == 0 || (may_skip && !low_bits.differing && !p.targets.indices);
      narrow(round, shift, is_last, t, row);
      if (may_skip) shared.lows[t][row] |= is_last ? low_bits.ones : low_bits.ones >> open_bits << open_bits;
      if (may_skip && is_last) shared.insides[t][row] = 0;
    }
    __syncthreads();
    u64 inside = 0;
    for (u32 t = 0; t < targets && tile.has(lane_id()); t++) inside += shared.insides[t][lane_id()];
    // Listing most of a row would take longer than reading it again.
    const u64 most = lesser(u64{p.most_listed} * tile.parts, p.input.n / 4);
    return {open_bits, __all_sync(ALL_LANES, inside <= most) != 0};
  }

  DEVICE void write(u32 t, u32 row) const {
    const Position position = shared.positions[t][row];
    const Key key = shared.lows[t][row], gap = shared.gaps[t][row];
    Answer<Bits> answer{key, gap == BEYOND_RANGE ? Bits(~team_word(BEYOND + t, row)) : key + gap};
    if (p.targets.indices) answer.index = ~team_word(INDEX, row);
    if (position.is_nan) answer.lower = answer.upper = K::LAST;
    answer.write(p.input, p.targets, tile.number_of(row), t, position);
  }

  DEVICE void meet(u32 round) const {
    if (is_alone) return __syncthreads();
    meet_blocks(u64(team_bins(0) - 32), (round + 1) * tile.parts);
  }

  DEVICE Task next_task(const Decision& decision, bool is_listed) const {
    if (decision.open_bits == 0) return p.targets.indices ? LOCATE : DONE;
    const u32 sweeps_left = decision.open_bits / 8 + (p.targets.indices != 0);
    const bool list_saves_a_read = decision.are_few && !is_listed && sweeps_left > 1;
    return list_saves_a_read ? LIST : COUNT;
  }

  DEVICE Digits(const DigitParams& p, Shared& shared, const RowTile<Bits>& tile)
      : p(p), shared(shared), tile(tile) {}

  DEVICE void select() const {
    if (threadIdx.x < LINES * 32)
      shared.of_slots[warp_id()][lane_id()] = shared.of_rows[warp_id()][lane_id()] = 0;
    bool is_listed = false;
    u32 round = 0, shift = K::WIDTH - 8;
#pragma unroll 1
    for (Task task = COUNT_ALL; task != DONE;) {
      if (task == LIST && threadIdx.x < 32) shared.list_lengths[threadIdx.x] = 0;
      if (task < LIST) clear_bins(round);
      __syncthreads();
      bool overflows = false;
      if (ROUNDS > 1 && is_listed) {
        scan_list(task, shift);
      } else {
        overflows = sweep(task, round, shift);
      }
      if (task == LIST) {
        is_listed = !__syncthreads_or(overflows);
        task = COUNT;
        continue;
      }
      if (task != LOCATE) {
        __syncthreads();
        if (shift && !is_alone) clear_for_team(round + 1);
        publish(round);
      }
      meet(round);
      if (task == LOCATE) break;
      const Decision decision = decide(round++, shift);
      if (decision.open_bits) shift = decision.open_bits - 8;
      task = next_task(decision, is_listed);
    }
    if (tile.part == 0 && warp_id() < targets && tile.has(lane_id())) write(warp_id(), lane_id());
  }

 public:
  static DEVICE void run(const DigitParams& p) {
    __shared__ Shared shared;
    const Roster expected{gridDim.x, blockIdx.x};
    if (p.totals) {
      const Team team(expected, p.teams);
      RowTile<Bits>(p, team.first, team).prefetch();
    }
    follow_previous_launch();
    if (p.targets.device_q && threadIdx.x == 0) prefetch_l2(p.targets.device_q);
    const u64 roll = p.totals + 4 * DIGIT_COUNTER_WORDS - 64;
    const Roster roster = p.totals ? RollCall(roll, expected, p.patience).close().roster : expected;
    if (!roster.has_this_block()) return;
    const Team team(roster, p.teams);
#pragma unroll 1
    for (u32 number = team.first; number < p.teams; number += team.step) {
      Digits(p, shared, {p, number, team}).select();
      __syncthreads();
    }
  }
};

template <class Bits>
DEVICE void by_digits(const DigitParams& p) {
  Digits<Bits>::run(p);
}

EARLY_KERNEL_FOR_EACH_WIDTH(select_digits, DigitParams, by_digits, DIGIT_THREADS, 1)
