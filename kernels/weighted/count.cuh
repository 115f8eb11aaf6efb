// The launch that fills the histograms of one digit of long rows.
#pragma once

#include "weighted/passes.cuh"

// A block's sums. The first digit has a slot for each bin. Later ones have the bins that the block meets
// first, which the most frequent are very likely among.
struct BinCache {
  static constexpr u32 SLOTS = WEIGHTED_CACHED_BINS, PROBES = 2;
  u64 sums[SLOTS];
  // 0, or one more than a bin's number.
  u32 tags[SLOTS];

  DEVICE void clear(bool is_first_digit) {
    for (u32 slot = threadIdx.x; slot < SLOTS; slot += Sweep::THREADS) {
      sums[slot] = 0;
      tags[slot] = is_first_digit ? slot + 1 : 0;
    }
  }

  // The bins of one histogram start at different slots.
  DEVICE void add(u64* bins, u32 log_pitch, u32 histogram, u32 digit, u64 units) {
    const u32 bin = (histogram << log_pitch) + digit;
    u32 found = SLOTS;
#pragma unroll
    for (u32 probe = 0; probe < PROBES; probe++) {
      if (found < SLOTS) continue;
      const u32 slot = (digit + histogram * 1265 + probe * (histogram | 1) * 797) % SLOTS;
      u32 tag = peek(tags[slot]);
      if (tag == 0) tag = atomicCAS(&tags[slot], 0, bin + 1);
      if (tag == 0 || tag == bin + 1) found = slot;
    }
    if (found < SLOTS) {
      add_in_shared(&sums[found], units);
    } else {
      ptx::add_in_global(&bins[bin], units);
    }
  }

  DEVICE void flush(u64* bins) const {
    for (u32 slot = threadIdx.x; slot < SLOTS; slot += Sweep::THREADS) {
      if (sums[slot]) ptx::add_in_global(&bins[tags[slot] - 1], sums[slot]);
    }
  }
};

// A bit for the hash of each prefix that has a histogram. It spares most keys the table, which is in L2.
struct PrefixFilter {
  static constexpr u32 LOG_BITS = 16, WORDS = (1 << LOG_BITS) / 32;
  u32 words[WORDS];

  DEVICE void clear() {
    for (u32 word = threadIdx.x; word < WORDS; word += Sweep::THREADS) words[word] = 0;
  }

  template <class Key>
  DEVICE void enter(Key prefix) {
    const u32 bit = hash_of(prefix, LOG_BITS);
    atomicOr(&words[bit / 32], 1u << bit % 32);
  }

  template <class Key>
  DEVICE u32 may_have(Key prefix) const {
    const u32 bit = hash_of(prefix, LOG_BITS);
    return words[bit / 32] >> bit % 32 & 1;
  }
};

template <class Bits>
class DigitCount {
  using Key = typename Keys<Bits>::Key;

  const WeightedParams& p;
  const Sweep sweep = Sweep::of(p);
  const WeightedState<Bits> state{p, sweep.row};
  const Survey<Bits> survey = state.survey();
  const Digit digit = Digit::of(p, survey.width(p), p.pass);
  const RowStarts starts = RowStarts::of(p, p.first_row + sweep.row);
  const u32 unit = fine_unit(survey.heaviest, p.log_n, state.coarse_total());

  DEVICE void clear_next_set() const {
    uint4* const packets = global<uint4>(state.set(p.pass + 1));
    const u32 step = sweep.parts * Sweep::THREADS;
    for (u32 i = sweep.part * Sweep::THREADS + threadIdx.x; i < p.set_bytes / 16; i += step)
      packets[i] = uint4{};
  }

  DEVICE void count_first(BinCache& cache) const {
#pragma unroll 1
    for (u64 first = sweep.first(); first < p.input.n; first += sweep.step()) {
      WeightedRun<Bits> run(p, first + threadIdx.x, Sweep::THREADS);
      run.load_values(starts.values);
      run.load_weights(starts.weights, run.present);
      run.make_keys();
      run.make_weights();
#pragma unroll
      for (u32 i = 0; i < RUN; i++)
        add_in_shared(&cache.sums[digit.in(run.keys[i] - survey.least())], to_units(run.weights[i], unit));
    }
  }

  // Only the keys that some q may still look among need their weights. A warp's votes keep its lanes
  // together.
  DEVICE void count_next(BinCache& cache, const PrefixFilter& filter) const {
    const PrefixTable<Key> table = state.table(p.pass);
#pragma unroll 1
    for (u64 first = sweep.first(); first < p.input.n; first += sweep.step()) {
      WeightedRun<Bits> run(p, first + threadIdx.x, Sweep::THREADS);
      run.load_values(starts.values);
      run.make_keys();
      u32 wanted = 0;
#pragma unroll
      for (u32 i = 0; i < RUN; i++) {
        run.keys[i] -= survey.least();
        wanted |= filter.may_have(run.keys[i] >> digit.open) << i;
      }
      wanted &= run.present;
      if (!__any_sync(ALL_LANES, wanted)) continue;
      run.load_weights(starts.weights, wanted);
      run.make_weights();
#pragma unroll 1
      do {
        if (wanted) {
          const u32 i = pop_top_bit(wanted);
          const Key key = pick(run.keys, i);
          const u32 histogram = table.find(key >> digit.open);
          if (histogram != NO_HISTOGRAM)
            cache.add(state.bins(p.pass), p.bits, histogram, digit.in(key),
                      to_units(pick(run.weights, i), unit));
        }
      } while (__any_sync(ALL_LANES, wanted));
    }
  }

  // Registers take no index that is known only at run time.
  template <class T>
  static DEVICE T pick(const T (&items)[RUN], u32 i) {
    T picked = items[0];
#pragma unroll
    for (u32 j = 1; j < RUN; j++) {
      if (i == j) picked = items[j];
    }
    return picked;
  }

  DEVICE explicit DigitCount(const WeightedParams& p) : p(p) {}

 public:
  static DEVICE void run(const WeightedParams& p) {
    __shared__ BinCache cache;
    __shared__ PrefixFilter filter;
    const DigitCount self(p);
    if (self.digit.open == 0) return;
    if (self.digit.rest) self.clear_next_set();
    cache.clear(p.pass == 0);
    filter.clear();
    __syncthreads();
    if (p.pass == 0) {
      self.count_first(cache);
    } else {
      for (u32 t = threadIdx.x; t < p.targets.count; t += Sweep::THREADS)
        filter.enter(Key(self.state.search(t).prefix));
      __syncthreads();
      self.count_next(cache, filter);
    }
    __syncthreads();
    cache.flush(self.state.bins(p.pass));
  }
};

template <class Bits>
DEVICE void count_digit(const WeightedParams& p) {
  DigitCount<Bits>::run(p);
}
