// Weights as whole numbers of a row's unit, whose sums are exact and so do not depend on their order. The
// steps are those of `Weights` in src/problem/selection.rs. A weight travels as the bits of a float64.
#pragma once

#include "common/device.cuh"

constexpr u64 INFINITE_WEIGHT = u64{0x7ff} << 52, SIGN_OF_WEIGHT = u64{1} << 63;

DEVICE bool is_negative(u64 weight) {
  return weight > SIGN_OF_WEIGHT && weight <= SIGN_OF_WEIGHT + INFINITE_WEIGHT;
}

DEVICE u32 exponent_of(u64 weight) { return greater(u32(weight >> 52), 1u); }

// A weight of exponent `unit` takes 63 bits.
DEVICE u64 to_units(u64 weight, u32 unit) {
  const u32 exponent = exponent_of(weight);
  const u64 digits = (weight - (u64{exponent - 1} << 52)) << 10;
  return weight ? ((digits - 1) >> lesser(unit - exponent, 63u)) + 1 : 0;
}

// No sum overflows in this unit, whatever the other weights are.
DEVICE u32 coarse_unit(u64 heaviest, u32 log_n) { return exponent_of(heaviest) + log_n; }

// The least unit in which the total is sure to fit.
DEVICE u32 fine_unit(u64 heaviest, u32 log_n, u64 coarse_total) {
  return coarse_unit(heaviest, log_n) - lesser(log_n, 64 - bit_width(coarse_total));
}

DEVICE bool is_valid_q(double q) { return q >= 0 && q <= 1; }

// The least positive sum whose share of the total rounds to q or more.
DEVICE u64 wanted_sum(double q, bool is_single, u64 total) {
  if (!(q > 0x1p-65 && q <= 1)) return 1;
  // Halfway to q's predecessor, as a float with one more bit than a float64.
  const u64 bits = bit_cast<u64>(q), half_step = is_single ? 1 << 29 : 1, halfway = 2 * bits - half_step;
  const u64 one = u64{1} << 53, digits = halfway % one + one;
  const bool tie_reaches_q = !(bits & half_step);
  return u64((static_cast<unsigned __int128>(total) * digits - tie_reaches_q) >>
             (1076 - u32(halfway >> 53))) +
         1;
}
