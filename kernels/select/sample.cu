// Goes before a bracket that several blocks share: draws each row's first sample, and clears the counters.

#include "common/team.cuh"
#include "select/sample.cuh"

// A thread draws the values of one sector. Neighbouring threads take neighbouring rows if those interleave.
template <class Bits>
DEVICE void draw_samples(const BracketParams& p) {
  using K = Keys<Bits>;
  constexpr u32 EACH = 2 * K::LANES;
  if (p.targets.device_q && threadIdx.x == 0) prefetch_l2(p.targets.device_q);
  const u32 rows = p.input.rows, sectors = p.samples ? p.sample_count / EACH : 0;
#pragma unroll 1
  for (u32 at = blockIdx.x * blockDim.x + threadIdx.x; at < rows * sectors; at += gridDim.x * blockDim.x) {
    const u32 number = p.columns ? at % rows : at / sectors, sector = p.columns ? at / rows : at % sectors;
    const auto row = Row<Bits>::of(p.input, number);
    if (row.n == 0) continue;
    const auto place = [&](u32 i) { return sample_place(p, 0, sector * EACH + i, row.n); };
    Bits* const to = global<Bits>(sample_address<Bits>(p, number)) + sector * EACH;
    if (p.input.reduced.dims > 1) {
#pragma unroll 1
      for (u32 i = 0; i < EACH; i++) to[i] = row[place(i)];
      continue;
    }
    uint4 packets[2] = {};
#pragma unroll
    for (u32 i = 0; i < EACH; i++) {
      const Bits value = *global<const Bits>(row.address + place(i) * p.input.reduced.strides[0]);
      K::set_lane(packets[i / K::LANES], i % K::LANES, value);
    }
    reinterpret_cast<uint4*>(to)[0] = packets[0];
    reinterpret_cast<uint4*>(to)[1] = packets[1];
  }
  if (p.roll) clear(p.roll, p.cleared_packets, blockIdx.x, gridDim.x);
}

KERNEL_FOR_EACH_WIDTH(select_sample, BracketParams, draw_samples, SAMPLE_THREADS)
