// Reading a row's values beside their weights, each with any strides, and writing its results.
#pragma once

#include "select/targets.cuh"
#include "weighted/units.cuh"

// After the header that declares Targets.
#include "params/weighted.h"

constexpr u32 RUN = WEIGHTED_RUN;

// A thread's share of a row: elements `first`, `first + step` and so on.
template <class Bits>
struct WeightedRun {
  using K = Keys<Bits>;
  using Key = typename K::Key;

  const WeightedParams& p;
  u64 first;
  u32 step;
  // A bit for each element that lies in the row, and for each that is a NaN to be skipped.
  u32 present, skipped;
  Key keys[RUN];
  u64 weights[RUN];

  DEVICE WeightedRun(const WeightedParams& p, u64 first, u32 step)
      : p(p), first(first), step(step), present((1 << RUN) - 1), skipped(0) {
    if (first + (RUN - 1) * step < p.input.n) return;
    const u32 left = p.input.n - lesser(first, p.input.n);
    present = 0;
#pragma unroll
    for (u32 i = 0; i < RUN; i++) present |= u32{i * step < left} << i;
  }

  static DEVICE bool skips_nan(const WeightedParams& p) {
    return K::is_float(p.input.order) && p.targets.nan == NAN_SKIPPED;
  }

  // Loading is apart from converting, so that values and weights can be on their way together.
  DEVICE void load_values(u64 start) {
    if (p.input.reduced.dims > 1) return load_scattered(p.input.reduced, start, sizeof(Bits), present, keys);
    load_strided<Bits>(p.input.reduced, start, present, keys);
  }

  DEVICE void make_keys() {
    K::convert_words(p.input.order, keys);
#pragma unroll
    for (Key& key : keys) key = Bits(key);
    if (!skips_nan(p)) return;
#pragma unroll
    for (u32 i = 0; i < RUN; i++) skipped |= u32{keys[i] == K::LAST} << i;
  }

  // The others are 0.
  DEVICE void load_weights(u64 start, u32 wanted) {
    const Layout& layout = p.weights.reduced;
    if (layout.dims > 1) return load_scattered(layout, start, p.weight_bytes, wanted, weights);
    if (p.weight_bytes == 4) return load_strided<u32>(layout, start, wanted, weights);
    if (p.weight_bytes == 8) return load_strided<u64>(layout, start, wanted, weights);
    if (p.weight_bytes == 2) return load_strided<u16>(layout, start, wanted, weights);
    load_strided<u8>(layout, start, wanted, weights);
  }

  // A skipped value weighs nothing, but even there a negative weight spoils the row.
  DEVICE void make_weights() {
    const Order& order = p.weights.order;
    const u32 spare = 64 - 8 * p.weight_bytes;
    if (order.kind == KIND_F32) {
      widen([](u64 bits) { return __uint_as_float(bits); });
    } else if (order.kind == KIND_F16) {
      widen([](u64 bits) { return __half2float(__ushort_as_half(bits)); });
    } else if (order.kind == KIND_BF16) {
      widen([](u64 bits) { return __uint_as_float(u32(bits) << 16); });
    } else if (order.kind == KIND_INTEGER) {
      widen([&](u64 bits) { return order.always && i64(bits << spare) < 0 ? -1 : double(bits); });
    }
#pragma unroll
    for (u64& weight : weights) weight = weight == SIGN_OF_WEIGHT ? 0 : weight;
    if (!skipped) return;
#pragma unroll
    for (u32 i = 0; i < RUN; i++) {
      if (skipped >> i & 1 && !is_negative(weights[i])) weights[i] = 0;
    }
  }

 private:
  template <class T, class Word>
  DEVICE void load_strided(const Layout& layout, u64 start, u32 wanted, Word (&words)[RUN]) const {
    u64 address = start + first * layout.strides[0];
#pragma unroll
    for (u32 i = 0; i < RUN; i++) {
      words[i] = wanted >> i & 1 ? __ldg(global<const T>(address)) : 0;
      address += step * layout.strides[0];
    }
  }

  // Shifts the words in from the end. A rolled loop keeps this rare path short.
  template <class Word>
  DEVICE void load_scattered(const Layout& layout, u64 start, u32 bytes, u32 wanted,
                             Word (&words)[RUN]) const {
#pragma unroll
    for (Word& word : words) word = 0;
#pragma unroll 1
    for (u32 i = 0; i < RUN; i++) {
#pragma unroll
      for (u32 j = 0; j + 1 < RUN; j++) words[j] = words[j + 1];
      words[RUN - 1] = wanted >> i & 1 ? load_bits(start + offset_of(layout, first + i * step), bytes) : 0;
    }
  }

  static DEVICE u64 load_bits(u64 address, u32 bytes) {
    if (bytes == 1) return *global<const u8>(address);
    if (bytes == 2) return *global<const u16>(address);
    return bytes == 4 ? *global<const u32>(address) : *global<const u64>(address);
  }

  template <class Value>
  DEVICE void widen(Value value) {
#pragma unroll
    for (u64& weight : weights) weight = bit_cast<u64>(double(value(weight)));
  }
};

struct RowStarts {
  u64 values, weights;

  static DEVICE RowStarts of(const WeightedParams& p, u64 row) {
    return {p.input.address + offset_of(p.input.kept, row),
            p.weights.address + offset_of(p.weights.kept, row)};
  }
};

// What one read of a row finds. Every field is a maximum, so zeroed memory is the survey of nothing.
template <class Bits>
struct Survey {
  using K = Keys<Bits>;
  using Key = typename K::Key;

  // A weight that is negative, infinite or NaN has greater bits than any other.
  u64 heaviest;
  Key inverse_of_least, greatest;

  DEVICE Key least() const { return ~inverse_of_least; }

  DEVICE void add(const WeightedRun<Bits>& run) {
#pragma unroll
    for (u32 i = 0; i < RUN; i++) {
      heaviest = greater(heaviest, run.weights[i]);
      if ((run.present & ~run.skipped) >> i & 1) {
        inverse_of_least = greater<Key>(inverse_of_least, ~run.keys[i]);
        greatest = greater(greatest, run.keys[i]);
      }
    }
  }

  DEVICE bool gives_nan(const WeightedParams& p) const {
    return heaviest == 0 || heaviest >= INFINITE_WEIGHT ||
           (K::is_float(p.input.order) && greatest == K::LAST);
  }

  // The bits that a search has to learn of a key, from which the least is taken away.
  DEVICE u32 width(const WeightedParams& p) const { return gives_nan(p) ? 0 : bit_width(greatest - least()); }
};

template <class Bits>
DEVICE void write_weighted(const WeightedParams& p, u64 row, u32 t, const Survey<Bits>& survey,
                           typename Keys<Bits>::Key found) {
  const bool is_nan = survey.gives_nan(p) || !is_valid_q(q_of(p.targets, t));
  const auto key = is_nan ? Keys<Bits>::LAST : found;
  Answer<Bits>{key, key}.write(p.input, p.targets, row, t, Position{0, 0, is_nan});
}
