// Any number of q of long rows at once. Each neighbour of each q has a search, which learns its element a
// digit at a time: first of the key, and then of the index, if that is wanted. A pass over the row counts the
// next digit of every element that starts as some search's does. Searches that have learnt the same share one
// histogram, which an element finds through a hash table.

#include "common/group.cuh"
#include "select/neighbours.cuh"

// An element of a row, or with its last bits clear the start of some.
struct Prefix {
  u64 key;
  u32 index;

  DEVICE bool operator==(const Prefix& other) const { return key == other.key && index == other.index; }
  DEVICE u32 hash() const {
    return (u32(key) + u32(key >> 32) * 0x85ebca6b + index * 0xc2b2ae35) * 0x9e3779b1;
  }
};

// Where a search stands when a pass starts.
struct Standing {
  // Among the elements that start as its own does.
  u32 rank;
  // The search whose histogram counts those.
  u32 owner;
};

struct alignas(16) Candidates {
  u64 key;
  u32 index;
  // 0 once the search has ended.
  u32 count;

  DEVICE Prefix prefix() const { return {key, index}; }
};

struct RankSearch {
  Candidates candidates;
  // Passes take turns with them, so that others can read one while the next is written.
  Standing standings[2];
};
static_assert(sizeof(RankSearch) == RADIX_SEARCH_BYTES);

// A row's part of the workspace. Passes take turns with two tables and two sets of histograms.
class RowState {
  const RadixParams& p;
  // In words from the workspace's start.
  const u32 start;

  DEVICE u32* word(u32 offset) const { return global<u32>(p.states) + start + offset; }

 public:
  DEVICE RowState(const RadixParams& p, u32 row) : p(p), start(row * p.state_words) {}

  DEVICE u32& nans() const { return *word(0); }
  // The latest pass that some search needs.
  DEVICE u32& needed_pass() const { return *word(1); }
  DEVICE RankSearch* searches() const { return reinterpret_cast<RankSearch*>(word(RADIX_HEADER_WORDS)); }
  // A slot holds a search's number plus one, or 0.
  DEVICE u32* table(u32 pass) const { return word(p.tables + (pass % 2 << p.log_slots)); }
  DEVICE u32 first_slot(const Prefix& prefix) const { return prefix.hash() >> 32 - p.log_slots; }
  DEVICE u32 next_slot(u32 slot) const { return slot + 1 & (1 << p.log_slots) - 1; }

  // In words from the workspace's start. In the first pass all searches share that of search 0.
  DEVICE u32 histogram(u32 pass, u32 owner) const {
    return start + p.histograms + pass % 2 * p.histogram_words + (owner << p.log_pitch);
  }
  // A search with one candidate gets that in place of its histogram.
  DEVICE Prefix& only_candidate(u32 pass, u32 owner) const {
    return *reinterpret_cast<Prefix*>(global<u32>(p.states) + histogram(pass, owner));
  }

  DEVICE Standing standing(u32 number) const {
    if (p.pass > 0) return searches()[number].standings[p.pass % 2];
    const Position position = position_of(p.targets, number / 2, p.input.n, nans());
    return {u32(neighbour_rank(p.targets, position, p.input.n, number % 2)), 0};
  }

  // Enters a search in the next pass's table, unless another of its bin is there. Returns the one that is.
  // `bin` is the standing of the bin's first element.
  DEVICE u32 enter(u32 number, const Candidates& candidates, Standing bin) const {
    for (u32 slot = first_slot(candidates.prefix());; slot = next_slot(slot)) {
      const u32 taken = atomicCAS(table(p.pass + 1) + slot, 0, number + 1);
      if (taken == 0) return number;
      const Standing other = standing(taken - 1);
      if (other.owner == bin.owner && other.rank - bin.rank < candidates.count) return taken - 1;
    }
  }
};

// Counters of the workspace that a block counts in shared memory. The first to meet a place keeps it, so a
// frequent digit is likely to have one, and its additions need not queue up in L2.
struct CounterCache {
  static constexpr u32 PLACES = 4096;
  // A counter's word in the workspace, or 0.
  u32 words[PLACES], counts[PLACES];

  DEVICE void clear() {
    for (u32 i = threadIdx.x; i < PLACES; i += RADIX_THREADS) words[i] = counts[i] = 0;
    __syncthreads();
  }

  DEVICE void add(u32* workspace, u32 histogram, u32 digit) {
    // Counters that collide in one block do not in most others.
    const u32 place = digit + ((histogram ^ blockIdx.x * 0x85ebca6b) * 0x9e3779b1 >> 20) & PLACES - 1;
    const u32 word = histogram + digit;
    u32 keeper = peek(words[place]);
    if (keeper == 0) keeper = atomicCAS(words + place, 0, word);
    if (keeper == 0 || keeper == word) {
      atomicAdd(counts + place, 1);
    } else {
      atomicAdd(workspace + word, 1);
    }
  }

  DEVICE void flush(u32* workspace) const {
    __syncthreads();
    for (u32 i = threadIdx.x; i < PLACES; i += RADIX_THREADS) {
      if (words[i]) atomicAdd(workspace + words[i], counts[i]);
    }
  }
};

// Counts every `step`-th element from `first` to `end`.
template <class Bits>
DEVICE void count_elements(const RadixParams& p, u32 row_in_group, u32 first, u32 step, u32 end,
                           CounterCache& cache) {
  using K = Keys<Bits>;
  using Key = typename K::Key;
  constexpr u32 IN_FLIGHT = RADIX_IN_FLIGHT;
  const auto row = Row<Bits>::of(p.input, p.first_row + row_in_group);
  const RowState state(p, row_in_group);
  u32* const workspace = global<u32>(p.states);
  const u32* const table = state.table(p.pass);
  const u32 last_digit = (1 << p.bits) - 1;
  u32 nans = 0;
  for (; first < end; first += IN_FLIGHT * step) {
    Key keys[IN_FLIGHT];
    if (p.input.reduced.dims == 1 && first + (IN_FLIGHT - 1) * step < end) {
      const i64 stride = p.input.reduced.strides[0];
      const u64 address = row.address + first * stride;
#pragma unroll
      for (u32 i = 0; i < IN_FLIGHT; i++) keys[i] = __ldcg(global<const Bits>(address + i * (step * stride)));
    } else {
#pragma unroll
      for (u32 i = 0; i < IN_FLIGHT; i++) keys[i] = row[lesser(first + i * step, end - 1)];
    }
    K::convert_words(p.input.order, keys);
    if (p.pass == 0) {
#pragma unroll
      for (u32 i = 0; i < IN_FLIGHT; i++) {
        if (first + i * step >= end) break;
        nans += Bits(keys[i]) == K::LAST;
        cache.add(workspace, state.histogram(0, 0), Bits(keys[i]) >> p.shift);
      }
      continue;
    }
    const auto prefix_of = [&](u32 i) {
      return Prefix{keys[i] & Key(p.known_key), first + i * step & p.known_index};
    };
    u32 entries[IN_FLIGHT];
#pragma unroll
    for (u32 i = 0; i < IN_FLIGHT; i++)
      entries[i] = first + i * step < end ? table[state.first_slot(prefix_of(i))] : 0;
#pragma unroll
    for (u32 i = 0; i < IN_FLIGHT; i++) {
      const Prefix element{Bits(keys[i]), first + i * step}, prefix = prefix_of(i);
      u32 entry = entries[i], slot = state.first_slot(prefix);
      Candidates candidates{};
      while (entry) {
        candidates = state.searches()[entry - 1].candidates;
        if (candidates.prefix() == prefix) break;
        slot = state.next_slot(slot);
        entry = table[slot];
      }
      if (entry == 0) continue;
      if (candidates.count == 1) {
        state.only_candidate(p.pass, entry - 1) = element;
      } else {
        const u32 digit = p.of_index ? element.index >> p.shift : Key(element.key) >> p.shift;
        cache.add(workspace, state.histogram(p.pass, entry - 1), digit & last_digit);
      }
    }
  }
  if (nans && K::is_float(p.input.order)) atomicAdd(&state.nans(), nans);
}

// A block takes a stretch of one row, or of several that are interleaved.
template <class Bits>
DEVICE void count_digits(const RadixParams& p) {
  __shared__ CounterCache cache;
  const u32 width = 1 << p.log_width, row_tiles = ceil_div(p.rows, width);
  const u32 row = blockIdx.x % row_tiles * width + threadIdx.x % width;
  const bool is_needed = row < p.rows && RowState(p, row).needed_pass() == p.pass;
  if (!__syncthreads_or(is_needed)) return;
  cache.clear();
  const u32 start = blockIdx.x / row_tiles * p.stretch, end = lesser<u64>(u64{start} + p.stretch, p.input.n);
  if (is_needed) count_elements<Bits>(p, row, start + threadIdx.x / width, RADIX_THREADS / width, end, cache);
  cache.flush(global<u32>(p.states));
}

struct Bin {
  // Its place among some bins, the elements in those before it, and its own.
  u32 place, before, count;
};

// The bin that holds a rank, which lies within these packets of four.
DEVICE Bin find_bin(const uint4* bins, u32 packets, u32 rank) {
  Bin found{};
  u32 before = 0;
#pragma unroll 4
  for (u32 packet = 0; packet < packets; packet++) {
    const uint4 four = bins[packet];
    const u32 counts[] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
      if (before <= rank) found = {4 * packet + i, before, counts[i]};
      before += counts[i];
    }
  }
  return found;
}

// After each count, some neighbouring lanes take each search one digit further.
extern "C" __global__ void __launch_bounds__(RADIX_NARROW_THREADS) select_radix_narrow(PARAMS RadixParams p) {
  follow_previous_launch();
  const u32 searches = 2 * p.targets.count, lanes = 1 << p.log_lanes, member = threadIdx.x % lanes;
  const u32 item = (u64{blockIdx.x} * RADIX_NARROW_THREADS + threadIdx.x) >> p.log_lanes;
  const u32 row = item / searches, number = item % searches;
  const RowState state(p, lesser(row, p.rows - 1));
  RankSearch& search = state.searches()[number];
  Candidates candidates{};
  Standing standing{};
  if (row < p.rows) {
    candidates = p.pass == 0 ? Candidates{0, 0, u32(p.input.n)} : search.candidates;
    standing = state.standing(number);
    for (u32 slot = number * lanes + member; slot < 1 << p.log_slots; slot += searches * lanes)
      state.table(p.pass)[slot] = 0;
  }

  const u32 packets = candidates.count > 1 ? 1 << p.bits - p.log_lanes - 2 : 0;
  const uint4* const bins =
      global<const uint4>(p.states) + state.histogram(p.pass, standing.owner) / 4 + member * packets;
  u32 in_mine = 0;
#pragma unroll 8
  for (u32 i = 0; i < packets; i++) in_mine += bins[i].x + bins[i].y + bins[i].z + bins[i].w;
  const u32 in_warp_before = warp_sum_before(in_mine);
  const u32 before = in_warp_before - __shfl_sync(ALL_LANES, in_warp_before, lane_id() - member);

  bool is_owner = false;
  if (candidates.count == 1 && member == 0) {
    const Prefix element = state.only_candidate(p.pass, standing.owner);
    search.candidates = {element.key, element.index, 0};
  } else if (standing.rank - before < in_mine) {
    const Bin bin = find_bin(bins, packets, standing.rank - before);
    const u32 digit = 4 * member * packets + bin.place, first_rank = before + bin.before;
    candidates.key |= p.of_index ? 0 : u64{digit} << p.shift;
    candidates.index |= p.of_index ? digit << p.shift : 0;
    candidates.count = bin.count;
    search.candidates = candidates;
    if (p.next_bits) {
      const u32 owner = state.enter(number, candidates, {first_rank, standing.owner});
      search.standings[1 - p.pass % 2] = {standing.rank - first_rank, owner};
      is_owner = owner == number;
      if (is_owner) state.needed_pass() = p.pass + 1;
    }
  }
  const u32 owners = __ballot_sync(ALL_LANES, is_owner) >> lane_id() - member;
  if (owners << 32 - lanes == 0) return;
  uint4* const next = global<uint4>(p.states) + state.histogram(p.pass + 1, number) / 4;
  for (u32 i = member; i < 1 << p.next_bits - 2; i += lanes) next[i] = uint4{};
}

// Clears each row's header, its tables and its first histogram.
extern "C" __global__ void __launch_bounds__(RADIX_THREADS) select_radix_clear(PARAMS RadixParams p) {
  follow_previous_launch();
  const u32 item = blockIdx.x * RADIX_THREADS + threadIdx.x;
  const u32 packets = (p.histograms + (1 << p.bits) - p.tables) / 4, row = item / packets;
  if (row >= p.rows) return;
  const RowState state(p, row);
  reinterpret_cast<uint4*>(state.table(0))[item % packets] = uint4{};
  if (item % packets == 0) state.nans() = state.needed_pass() = 0;
}

template <class Bits>
DEVICE void write_results(const RadixParams& p) {
  const u32 item = blockIdx.x * RADIX_THREADS + threadIdx.x, row = item % p.rows, t = item / p.rows;
  if (t >= p.targets.count) return;
  const RowState state(p, row);
  const RankSearch* const sides = state.searches() + 2 * t;
  write_quantile<Bits>(
      p.input, p.targets, p.neighbours, p.first_row + row, t,
      position_of(p.targets, t, p.input.n, state.nans()),
      [&](u32 side) { return sides[side].candidates.key; },
      [&](u32 side) { return sides[side].candidates.index; });
}

KERNEL_FOR_WIDTH(select_radix_count, 8, u8, RadixParams, count_digits, RADIX_THREADS, 3)
KERNEL_FOR_WIDTH(select_radix_count, 16, u16, RadixParams, count_digits, RADIX_THREADS, 3)
KERNEL_FOR_WIDTH(select_radix_count, 32, u32, RadixParams, count_digits, RADIX_THREADS, 3)
KERNEL_FOR_WIDTH(select_radix_count, 64, u64, RadixParams, count_digits, RADIX_THREADS, 2)
KERNEL_FOR_EACH_WIDTH(select_radix_write, RadixParams, write_results, RADIX_THREADS)
