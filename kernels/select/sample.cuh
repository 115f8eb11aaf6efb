// Where a row's sample comes from, and where it waits for the blocks that use it.
#pragma once

#include "common/row.cuh"
#include "params/select.h"

// One place from each of a row's equal stretches, scattered so that no period can match them.
DEVICE u64 sample_place(const BracketParams& p, u32 attempt, u32 i, u64 n) {
  u32 scatter = (attempt * p.sample_count + i + 1) * 0x9e3779b9;
  scatter = (scatter ^ scatter >> 15) * 0x85ebca6b;
  return __umul64hi((u64{i} << 32 | (scatter ^ scatter >> 13)) * p.stretch_share, n);
}

template <class Bits>
DEVICE u64 sample_address(const BracketParams& p, u64 row) {
  return p.samples + row * p.sample_pitch * sizeof(Bits);
}
