// The arrays that have an entry for each channel, whose types are known only at run time.
#pragma once

#include "common/device.cuh"
#include "params/batchnorm.h"

// An entry of an optional array, as it is stored. Converting it waits for the load, so that is a step of its
// own.
struct StoredReal {
  // Each load has a register to itself. Otherwise even one that is skipped waits for those before it.
  u32 half = 0, low = 0, high = 0;

  DEVICE StoredReal() {}
  DEVICE StoredReal(u64 array, u32 size, u32 i) {
    ptx::load_sized(half, low, high, array + u64{i} * size, size);
  }

  DEVICE double value(u32 type) const {
    const float single =
        type == REAL_F16 ? __half2float(__ushort_as_half(half)) : __uint_as_float(half << 16 | low);
    return type == REAL_F64 ? __hiloint2double(high, low) : single;
  }
};

DEVICE void store_real(u64 array, u32 type, u32 i, double value) {
  if (type == REAL_F32) {
    global<float>(array)[i] = value;
  } else if (type == REAL_F64) {
    global<double>(array)[i] = value;
  } else {
    const float single = value;
    global<u16>(array)[i] = type == REAL_F16 ? bit_cast<u16>(__float2half_rn(single))
                                             : bit_cast<u16>(__float2bfloat16_rn(single));
  }
}

struct alignas(16) Pair {
  double first, second;
};

DEVICE void store_pair(const ArrayPair& arrays, u32 i, const Pair& pair) {
  if (arrays.first) store_real(arrays.first, arrays.real_type, i, pair.first);
  if (arrays.second) store_real(arrays.second, arrays.real_type, i, pair.second);
}

// All that is read for a channel before its sums are known.
struct StoredInputs {
  StoredReal weight, bias, mean, spread;

  DEVICE StoredInputs() {}
  DEVICE StoredInputs(const NormParams& p, u32 channel)
      : weight(p.parameters.first, p.parameters.first_size, channel % p.sample_channels),
        bias(p.parameters.second, p.parameters.second_size, channel % p.sample_channels),
        mean(p.given.first, p.given.first_size, channel),
        spread(p.given.second, p.given.second_size, channel) {}
};

// Asks L2 for them.
DEVICE void prefetch_inputs(const NormParams& p, u32 channel) {
  const auto prefetch = [&](const ArrayPair& arrays, u64 i) {
    if (arrays.first) prefetch_l2(arrays.first + i * arrays.first_size);
    if (arrays.second) prefetch_l2(arrays.second + i * arrays.second_size);
  };
  prefetch(p.parameters, channel % p.sample_channels);
  prefetch(p.given, channel);
}

// The same as numbers. `spread` is a running variance, or a saved inverse deviation.
struct Inputs {
  double weight, bias, mean, spread;

  DEVICE Inputs(const NormParams& p, const StoredInputs& stored)
      : weight(p.parameters.first ? stored.weight.value(p.parameters.real_type) : 1),
        bias(stored.bias.value(p.parameters.real_type)),
        mean(stored.mean.value(p.given.real_type)),
        spread(stored.spread.value(p.given.real_type)) {}
  DEVICE Inputs(const NormParams& p, u32 channel) : Inputs(p, StoredInputs(p, channel)) {}
};

// One rank's record, as the header lays it out.
struct Record {
  i64* count;
  double *first, *second;

  DEVICE Record(const NormParams& p, u64 records, u32 rank)
      : count(global<i64>(records) + rank * (1 + 2 * u64{p.channels})),
        first(reinterpret_cast<double*>(count + 1)),
        second(first + p.channels) {}

  DEVICE void write(u32 c, double positions, double a, double b) const {
    if (c == 0) *count = positions;
    first[c] = a;
    second[c] = b;
  }
};
