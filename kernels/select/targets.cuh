// From a target to the ranks that it needs, and from their keys to its result. The arithmetic follows
// src/problem/selection.rs step by step, so that both back ends give the same bits.
#pragma once

#include "common/row.cuh"
#include "params/select.h"

struct Position {
  u64 rank;
  // How far the result lies towards the next rank.
  double weight;
  // The result is NaN, whatever the ranks hold.
  bool is_nan;
};

// This launch's q number `t`.
DEVICE double q_of(const Targets& targets, u32 t) {
  return !targets.device_q ? targets.host_q[t]
         : targets.wide_q  ? global<const double>(targets.device_q)[targets.first + t]
                           : global<const float>(targets.device_q)[targets.first + t];
}

// The place of q among `m` values that are counted from 1, given the product of the two.
DEVICE double place_from_one(const Targets& targets, double q, double product, u64 m) {
  const double place = targets.places == PLACES_AVERAGED
                           ? (floor(product) + ceil(product) + 1) / 2
                           : __dadd_rn(product, __dadd_rn(targets.alpha, __dmul_rn(q, targets.slope)));
  return lesser<double>(greater(place, 1.0), m);
}

// Where this launch's target `t` lies in a row of `n` values, of which `nans` are NaN.
DEVICE Position position_of(const Targets& targets, u32 t, u64 n, u64 nans) {
  const u64 m = targets.nan == NAN_SKIPPED ? n - nans : n;
  if (m == 0 || (targets.nan == NAN_SPREADS && nans)) return {0, 0, true};
  switch (targets.kind) {
    case TARGET_LOWER_MEDIAN: return {(m - 1) / 2};
    case TARGET_MEAN_MEDIAN: return {(m - 1) / 2, m % 2 ? 0 : 0.5};
    case TARGET_RANK: return {lesser(targets.rank, m - 1)};
    case TARGET_RANK_FROM_TOP: return {m - 1 - lesser(targets.rank, m - 1)};
  }
  const double q = q_of(targets, t);
  if (!(q >= 0 && q <= 1)) return {0, 0, true};
  const u32 origin = targets.places != PLACES_FROM_ZERO;
  const u64 last = m - 1 + origin;
  double place = targets.single_precision ? __fmul_rn(q, last) : __dmul_rn(q, last);
  if (origin) place = place_from_one(targets, q, place, m);
  switch (targets.kind) {
    case TARGET_LOWER: return {u64(place) - origin};
    case TARGET_HIGHER: return {u64(ceil(place)) - origin};
    case TARGET_NEAREST: return {u64(rint(place)) - origin};
    default: return {u64(place) - origin, __dsub_rn(place, floor(place))};
  }
}

// Only float64 values can overflow.
template <bool MAY_OVERFLOW>
DEVICE double interpolate(double a, double b, double weight, bool midpoint) {
  if (!MAY_OVERFLOW && midpoint) return weight == 0 ? a : __dmul_rn(__dadd_rn(a, b), 0.5);
  if (weight == 0 || a == b) return a;
  const double sum = __dadd_rn(a, b), difference = __dsub_rn(b, a), rest = __dsub_rn(1, weight);
  if (isinf(a) || isinf(b)) return sum;
  if (midpoint) return isinf(sum) ? __dadd_rn(__dmul_rn(a, 0.5), __dmul_rn(b, 0.5)) : __dmul_rn(sum, 0.5);
  if (isinf(difference)) return __dadd_rn(__dmul_rn(a, rest), __dmul_rn(b, weight));
  return weight < 0.5 ? __dadd_rn(a, __dmul_rn(difference, weight))
                      : __dsub_rn(b, __dmul_rn(difference, rest));
}

template <class Bits>
struct Answer {
  using K = Keys<Bits>;
  using Key = typename K::Key;

  // The keys at the position's rank and at the next. Both are LAST if the result is NaN.
  Key lower, upper;
  u64 index;

  DEVICE void write(const Input& input, const Targets& targets, u64 row, u32 t,
                    const Position& position) const {
    const Order& order = input.order;
    const u64 at = (targets.first + t) * input.rows + row;
    Bits result = K::bits(order, lower);
    if (targets.as_keys) {
      result = lower;
    } else if (targets.indices) {
      if (K::is_ambiguous(order, lower)) result = Row<Bits>::of(input, row)[index];
      store_index(targets.indices, targets.wide_indices, at, index);
    } else if (targets.values_f64 || lies_between(targets.kind)) {
      const double value = position.is_nan
                               ? NAN
                               : interpolate<K::WIDTH == 64>(widen(order, lower), widen(order, upper),
                                                             position.weight, targets.kind != TARGET_LINEAR);
      if (targets.values_f64) {
        const u64 number = value == 0 ? 0 : bit_cast<u64>(value);
        global<u64>(targets.values)[at] = isnan(value) ? Answer<u64>::quiet_nan(order) : number;
        return;
      }
      result = isnan(value) ? quiet_nan(order) : narrow(order, value);
      if (Bits(result << 1) == 0) result = 0;
    } else if (K::is_float(order) && lower == K::LAST) {
      result = quiet_nan(order);
    }
    global<Bits>(targets.values)[at] = result;
  }

  static DEVICE Bits quiet_nan(const Order& order) {
    if constexpr (K::WIDTH == 64) return u64{0x7ff8} << 48;
    return Bits(K::WIDTH == 32 ? 0x7fc00000 : order.kind == KIND_F16 ? 0x7e00 : 0x7fc0);
  }

 private:
  static DEVICE bool lies_between(u32 kind) {
    return kind == TARGET_MEAN_MEDIAN || kind == TARGET_LINEAR || kind == TARGET_MIDPOINT;
  }

  static DEVICE double widen(const Order& order, Key key) {
    const Bits bits = K::bits(order, key);
    if (!K::is_float(order)) return order.always ? double(std::make_signed_t<Bits>(bits)) : double(bits);
    if constexpr (K::WIDTH == 64) return bit_cast<double>(bits);
    if (K::WIDTH == 32) return __uint_as_float(bits);
    return order.kind == KIND_F16 ? __half2float(__ushort_as_half(bits)) : __uint_as_float(u32(bits) << 16);
  }

  static DEVICE Bits narrow(const Order& order, double value) {
    if (K::WIDTH == 64) return bit_cast<u64>(value);
    if (K::WIDTH == 32) return __float_as_uint(value);
    return order.kind == KIND_F16 ? __half_as_ushort(__double2half(value))
                                  : __bfloat16_as_ushort(__double2bfloat16(value));
  }
};
