// A quantile's two neighbours: the elements that a stable sort puts on either side of its position.
#pragma once

#include "select/targets.cuh"

// Side 0 is the lower one. A result that is NaN takes the rank that PyTorch sends its gradient to.
DEVICE u64 neighbour_rank(const Targets& targets, const Position& position, u64 n, u32 side) {
  if (position.is_nan) return targets.nan == NAN_SKIPPED ? 0 : n - 1;
  return position.rank + (side == 1 && position.weight > 0);
}

// Writes a quantile, and where it came from if that is wanted. key_of and index_of take a side.
template <class Bits, class KeyOf, class IndexOf>
DEVICE void write_quantile(const Input& input, const Targets& targets, const Neighbours& neighbours, u64 row,
                           u32 t, const Position& position, KeyOf key_of, IndexOf index_of) {
  Answer<Bits> answer{Keys<Bits>::LAST, Keys<Bits>::LAST};
  if (!position.is_nan) {
    answer.lower = key_of(0);
    answer.upper = key_of(1);
  }
  answer.write(input, targets, row, t, position);
  if (!neighbours.indices) return;
  const u64 at = (targets.first + t) * input.rows + row;
  const bool is_halfway = targets.kind == TARGET_MIDPOINT && position.weight > 0;
  const double upper_weight = is_halfway ? 0.5 : position.weight;
#pragma unroll
  for (u32 side = 0; side < 2; side++) {
    global<i64>(neighbours.indices)[at + side * neighbours.results] = index_of(side);
    global<double>(neighbours.weights)[at + side * neighbours.results] =
        side ? upper_weight : 1 - upper_weight;
  }
}
