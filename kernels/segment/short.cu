// A block takes a batch of segments and sorts them into classes of length. It appends the longer ones to
// their lists, for the next launches. The rows of each short class then fill whole warps, with up to 32 lanes
// for each row, which sort its keys in their registers.

#include "common/group.cuh"
#include "segment/segments.cuh"
#include "select/lane_sort.cuh"

// Up to 4 << class values. The first three have one lane.
constexpr u32 SHORT_CLASSES = 8, ALL_CLASSES = SHORT_CLASSES + CLASSES;

DEVICE u32 log_lanes_of(u32 short_class) { return greater(short_class, 2u) - 2; }

template <class Bits>
class LaneRow {
  using K = Keys<Bits>;
  using Key = typename K::Key;
  using Sort = LaneSort<Key>;
  static constexpr u32 RUN = SHORT_RUN;

 public:
  // An odd number of packets keeps the banks apart.
  struct alignas(16) Run {
    Key keys[RUN + 16 / sizeof(Key)];
  };

 private:
  const SegmentParams& p;
  const u32 log_lanes, lanes = 1 << log_lanes, part = lane_id() & lanes - 1;
  const u32 length, longest = ~warp_min(~length);
  const u32 run = run_for(longest, log_lanes);
  Run* const runs;
  // The lanes take the row's values in turn.
  Key keys[RUN] = {};

  // The keys that each lane sorts.
  static DEVICE u32 run_for(u32 longest, u32 log_lanes) {
    if (longest <= RUN / 2) return longest <= RUN / 4 ? RUN / 4 : RUN / 2;
    return longest <= RUN * 3 / 4 << log_lanes ? RUN * 3 / 4 : RUN;
  }

  // The product divides by a run that several lanes may have.
  DEVICE Key key_at(u32 rank) const {
    const u32 lane = rank * (run == RUN ? 65536 / RUN : 65536 / (RUN * 3 / 4) + 1) >> 16;
    return runs[lane].keys[rank - lane * run];
  }

  // Each lane has up to N values. The worst value fills the rest, and loses its ties by coming later.
  template <u32 N>
  DEVICE void load_and_sort(u64 address) {
    const i64 stride = p.input.reduced.strides[0];
    const u32 mine = length + lanes - 1 - part >> log_lanes;
    Key sorted[N];
    address += part * stride;
#pragma unroll
    for (u32 i = 0; i < N; i++, address += stride << log_lanes)
      sorted[i] = i < mine ? __ldg(global<const Bits>(address)) : Bits(p.worst);
    K::convert_words(p.input.order, sorted);
#pragma unroll
    for (u32 i = 0; i < N; i++) keys[i] = sorted[i] = Bits(sorted[i]);
    Sort::across(sorted, N > RUN / 2 ? lanes : 1, part);
#pragma unroll
    for (u32 i = 0; i < N; i++) runs[part].keys[i] = sorted[i];
  }

  // The lowest position that holds the key, apart from those in `taken`. It joins them.
  DEVICE u32 take_first(Key key, u32& taken) const {
    u32 holders = 0;
#pragma unroll
    for (u32 i = 0; i < RUN; i++) {
      if (i > 0 && i % (RUN / 4) == 0 && i == run) break;
      if (keys[i] == key) holders |= 1 << i;
    }
    const u32 mine = u32(__ffs(holders & ~taken) - 1) << log_lanes | part;
    u32 first = mine;
#pragma unroll 1
    for (u32 gap = lanes / 2; gap; gap /= 2) first = min(first, __shfl_xor_sync(ALL_LANES, first, gap));
    if (first == mine) taken |= 1 << (mine >> log_lanes) % RUN;
    return first;
  }

  // Each of the first `count` lanes gets the position of its key. With `once`, none is given twice.
  DEVICE u32 positions_of(Key key, u32 count, bool once, u32& taken) const {
    u32 position = 0;
#pragma unroll 1
    for (u32 lane = 0; lane < lesser(count, lanes); lane++) {
      if (!once) taken = 0;
      const u32 found = take_first(__shfl_sync(ALL_LANES, key, lane_id() - part + lane), taken);
      if (lane == part) position = found;
    }
    return position;
  }

 public:
  // The whole warp makes it. `block_runs` has one for each thread.
  DEVICE LaneRow(const SegmentParams& p, u32 log_lanes, u64 address, u32 length, Run* block_runs)
      : p(p), log_lanes(log_lanes), length(length), runs(block_runs + threadIdx.x - part) {
    if (run == RUN / 4) {
      load_and_sort<RUN / 4>(address);
    } else if (run == RUN / 2) {
      load_and_sort<RUN / 2>(address);
    } else if (run < RUN) {
      load_and_sort<RUN * 3 / 4>(address);
    } else {
      load_and_sort<RUN>(address);
    }
    __syncwarp();
  }

  DEVICE void write_winners(bool exists, u64 column, u64 row, u64 start) const {
    const RowResults<Bits> results = winners_of<Bits>(p, column, row);
    const bool pads = p.results.k <= MOST_PADDED_BY_LANES;
    const u32 count = pads ? p.results.k : lesser<u64>(p.results.k, longest);
    u32 taken = 0;
#pragma unroll 1
    for (u32 first = 0; first < count; first += lanes) {
      const u32 place = first + part;
      const Key key = place < length ? key_at(place) : K::LAST;
      const u32 position = positions_of(key, count - first, true, taken);
      if (!exists || place >= count) continue;
      if (place < length) {
        results.write(place, key, start + position);
      } else if (pads) {
        results.store(place, 0, -1);
      }
    }
  }

  // Lower medians without NaNs take far fewer instructions than any target does.
  DEVICE bool has_plain_medians() const {
    if (p.targets[0].kind != TARGET_LOWER_MEDIAN) return false;
    return !K::is_float(p.input.order) || !__any_sync(ALL_LANES, length > 0 && key_at(length - 1) == K::LAST);
  }

  DEVICE void write_median(bool exists, u64 address, u64 row, u64 start) const {
    const Targets& targets = p.targets[0];
    const Key key = key_at((greater(length, 1u) - 1) / 2);
    Bits value = length ? K::bits(p.input.order, key) : Bits(p.fill);
    const bool writes = exists && part == 0;
    if (targets.indices) {
      u32 taken = 0;
      const u32 position = take_first(key, taken);
      // A zero keeps its sign.
      if (length && value == 0)
        value = __ldg(global<const Bits>(address + position * p.input.reduced.strides[0]));
      if (writes) store_index(targets.indices, targets.wide_indices, row, length ? start + position : -1);
    }
    if (writes) global<Bits>(targets.values)[row] = value;
  }

  DEVICE void write_answers(bool exists, u64 row, u64 start, u32 first_target, u32 end) const {
    const Targets& targets = p.targets[0];
    const u32 last = greater(length, 1u) - 1;
    u32 nans = 0, taken;
    if (K::is_float(p.input.order) && key_at(last) == K::LAST)
      nans = length - count_below(length, K::LAST, [&](u32 rank) { return key_at(rank); });
#pragma unroll 1
    for (u32 first = first_target; first < end; first += lanes) {
      const u32 t = lesser(first + part, end - 1);
      const Position position = position_in(targets, t, last + 1, nans);
      Answer<Bits> answer{key_at(position.rank), key_at(lesser(u32(position.rank) + 1, last))};
      if (targets.indices) answer.index = start + positions_of(answer.lower, end - first, false, taken);
      if (!exists || first + part >= end) continue;
      if (length == 0) {
        write_absent<Bits>(p, row, t, p.fill);
      } else {
        write_answer(p, row, t, position, nans, answer);
      }
    }
  }
};

template <class Bits>
class Batch {
  static constexpr u32 EACH = BATCH_SEGMENTS / SHORT_THREADS;

  struct alignas(16) Member {
    u64 start;
    // The number counts from the batch's first.
    u32 length, number;
  };

 public:
  struct Shared {
    typename LaneRow<Bits>::Run runs[SHORT_THREADS];
    // The short segments, by class.
    Member members[BATCH_SEGMENTS];
    u64 columns[BATCH_FEATURES];
    u32 counts[ALL_CLASSES];
    // Where each class starts, in `members` or in its list.
    u64 starts[ALL_CLASSES];
  };

 private:
  const SegmentParams& p;
  Shared& shared;
  u64 first_segment, first_feature;
  u32 features, first_target;

  DEVICE void append(u32 long_class, u64 place, const Segment& segment) const {
    const SegmentList& list = p.lists[long_class];
    if (place >= list.capacity) return;
    global<ListedSegment>(list.address)[place] = segment.listed();
    if (long_class != CLASS_TEAM) return;
    const u32 parts = parts_of(p, segment.length);
    const u64 first = atomic_add(&counters_of(p).parts, u64{parts});
#pragma unroll 1
    for (u32 part = 0; part < parts && first + part < p.parts.capacity; part++) {
      global<ListedPart>(p.parts.address)[first + part] = {segment.start, segment.length, segment.number,
                                                           u32(place), part};
    }
  }

  // Of the batches that have the same segments, the first lists them.
  DEVICE void classify() const {
    const bool lists = first_feature == 0 && first_target == 0;
    if (threadIdx.x < ALL_CLASSES) shared.counts[threadIdx.x] = 0;
    if (threadIdx.x < p.batch_features.value)
      shared.columns[threadIdx.x] = column_of(p, first_feature + threadIdx.x);
    __syncthreads();
    Segment segments[EACH] = {};
    u32 classes[EACH], places[EACH] = {};
#pragma unroll
    for (u32 i = 0; i < EACH; i++) {
      const u32 number = i * SHORT_THREADS + threadIdx.x;
      classes[i] = ALL_CLASSES;
      if (number >= p.batch_segments || first_segment + number >= p.segments) continue;
      segments[i] = Segment::at(p, first_segment + number);
      const u64 length = segments[i].length;
      classes[i] = length > p.longest_short ? SHORT_CLASSES + class_of<Bits>(p, length)
                                            : bit_width(greater(u32(length), 1u) - 1 >> 2);
      places[i] = atomicAdd(shared.counts + classes[i], 1);
    }
    __syncthreads();
    if (warp_id() == 0) {
      const u32 count = lane_id() < ALL_CLASSES ? shared.counts[lane_id()] : 0;
      u64 start = warp_sum_before(count);
      if (lists && count && lane_id() >= SHORT_CLASSES)
        start = atomic_add(counters_of(p).listed + lane_id() - SHORT_CLASSES, u64{count});
      if (lane_id() < ALL_CLASSES) shared.starts[lane_id()] = start;
    }
    __syncthreads();
#pragma unroll
    for (u32 i = 0; i < EACH; i++) {
      if (classes[i] == ALL_CLASSES) continue;
      const u64 place = shared.starts[classes[i]] + places[i];
      if (classes[i] < SHORT_CLASSES) {
        shared.members[place] = {segments[i].start, u32(segments[i].length), i * SHORT_THREADS + threadIdx.x};
      } else if (lists) {
        append(classes[i] - SHORT_CLASSES, place, segments[i]);
      }
    }
    __syncthreads();
  }

  // Neighbouring rows are a segment's neighbouring features.
  DEVICE void select_rows(u32 short_class, u32 task, u32 rows) const {
    const u32 log_lanes = log_lanes_of(short_class), item = task * 32 + lane_id() >> log_lanes;
    const u32 place = item / p.batch_features, feature = item - place * p.batch_features.value;
    const bool exists = item < rows && feature < features;
    const Member member = exists ? shared.members[u32(shared.starts[short_class]) + place] : Member{};
    const u64 column = shared.columns[feature];
    const u64 row = (first_segment + member.number) * p.features.value + first_feature + feature;
    const u64 address = column + member.start * p.input.reduced.strides[0];
    const LaneRow<Bits> sorted(p, log_lanes, address, member.length, shared.runs);
    if (is_topk(p)) {
      sorted.write_winners(exists, column, row, member.start);
    } else if (sorted.has_plain_medians()) {
      sorted.write_median(exists, address, row, member.start);
    } else {
      const u32 end = first_target + lesser(p.targets[0].count - first_target, BATCH_TARGETS);
      sorted.write_answers(exists, row, member.start, first_target, end);
    }
    __syncwarp();
  }

 public:
  DEVICE Batch(const SegmentParams& p, Shared& shared, u64 number) : p(p), shared(shared) {
    const auto [rest, feature_batch] = divide(number, p.feature_batches);
    const auto [segments, targets] = divide(rest, p.target_batches);
    first_segment = segments * p.batch_segments;
    first_feature = feature_batch * p.batch_features.value;
    features = lesser<u64>(p.features.value - first_feature, p.batch_features.value);
    first_target = targets * BATCH_TARGETS;
  }

  // The warps take turns, from the longest class to the shortest.
  DEVICE void run() const {
    constexpr u32 WARPS = SHORT_THREADS / 32;
    classify();
    // The shuffle tells the compiler that the loops below do not split a warp.
    u32 task = __shfl_sync(ALL_LANES, warp_id(), 0);
#pragma unroll 1
    for (u32 short_class = SHORT_CLASSES; short_class-- > 0;) {
      const u32 rows = __shfl_sync(ALL_LANES, shared.counts[short_class], 0) * p.batch_features.value;
      const u32 tasks = (rows << log_lanes_of(short_class)) + 31 >> 5;
#pragma unroll 1
      for (; task < tasks; task += WARPS) select_rows(short_class, task, rows);
      task -= tasks;
    }
  }
};

// A large k may leave a tiny segment with far more padding than values, so all warps share that out. Each
// lane looks up one piece of a segment's results, and the warp then fills them in turn.
template <class Bits>
DEVICE void pad_winners(const SegmentParams& p) {
  const Results& results = p.results;
  const u64 features = p.features.value, span = results.k * features;
  const u64 pieces = p.segments * p.padded_pieces.value, warps = u64{gridDim.x} * (SHORT_THREADS / 32);
#pragma unroll 1
  for (u64 first = u64{blockIdx.x} * (SHORT_THREADS / 32) + warp_id(); first < pieces; first += 32 * warps) {
    u64 start = 0;
    u32 count = 0;
    if (const u64 mine = first + lane_id() * warps; mine < pieces) {
      const auto [number, piece] = divide(mine, p.padded_pieces);
      const u64 length = Segment::at(p, number).length, from = piece * PADDED_PIECE;
      const u64 end = lesser(from + PADDED_PIECE, span);
      start = lesser(greater(from, lesser(length, results.k) * features), end);
      count = end - start;
      start += number * span;
    }
    for (u32 lanes = __ballot_sync(ALL_LANES, count); lanes;) {
      const u32 lane = pop_top_bit(lanes), its_count = __shfl_sync(ALL_LANES, count, lane);
      const u64 its_start = __shfl_sync(ALL_LANES, start, lane);
#pragma unroll 1
      for (u32 i = lane_id(); i < its_count; i += 32) {
        if (results.values) global<Bits>(results.values)[its_start + i] = 0;
        if (results.indices) store_index(results.indices, results.wide_indices, its_start + i, -1);
      }
    }
  }
}

// Only the long rows' winners are left to a later sort.
DEVICE void count_entries(const SegmentParams& p) {
#pragma unroll 1
  for (u64 row = u64{blockIdx.x} * SHORT_THREADS + threadIdx.x; row < p.input.rows;
       row += u64{gridDim.x} * SHORT_THREADS) {
    const u64 length = Segment::at(p, divide(row, p.features).quotient).length;
    global<u64>(p.entry_counts)[row] = length > p.longest_medium ? length : 0;
  }
}

template <class Bits>
DEVICE void select_short(const SegmentParams& p) {
  __shared__ typename Batch<Bits>::Shared shared;
#pragma unroll 1
  for (u64 number = blockIdx.x; number < p.batches; number += gridDim.x) {
    if (number != blockIdx.x) __syncthreads();
    Batch<Bits>(p, shared, number).run();
  }
  if (p.results.k > MOST_PADDED_BY_LANES) pad_winners<Bits>(p);
  if (p.entry_counts) count_entries(p);
}

KERNEL_FOR_WIDTH(segment_short, 8, u8, SegmentParams, select_short, SHORT_THREADS, 4)
KERNEL_FOR_WIDTH(segment_short, 16, u16, SegmentParams, select_short, SHORT_THREADS, 4)
KERNEL_FOR_WIDTH(segment_short, 32, u32, SegmentParams, select_short, SHORT_THREADS, 4)
KERNEL_FOR_WIDTH(segment_short, 64, u64, SegmentParams, select_short, SHORT_THREADS, 2)
