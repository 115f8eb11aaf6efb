// Writes ReLU's bits from the output, after a forward pass whose threads shared their bytes. A thread makes
// one byte.

#include "batchnorm/tile.cuh"

// `tiling.packets` is the number of elements.
template <class T>
DEVICE void write_bits(const NormParams& p) {
  constexpr u32 PER_BYTE = 16 / sizeof(T);
  follow_previous_launch();
  const u64 elements = p.tiling.packets, step = u64{gridDim.x} * NORM_THREADS;
  for (u64 byte = u64{blockIdx.x} * NORM_THREADS + threadIdx.x; byte * PER_BYTE < elements; byte += step) {
    u32 bits = 0;
    if (byte < p.ragged.whole_packets) {
      const auto packet =
          bit_cast<Packet<T, PER_BYTE>>(load_packet(p.output + byte * 16, cache_policy(true)));
#pragma unroll
      for (u32 i = 0; i < PER_BYTE; i++) bits |= u32{!(packet[i] <= 0)} << i;
      global<u8>(p.relu_bits)[byte] = bits;
      continue;
    }
    for (u32 i = 0; i < PER_BYTE && byte * PER_BYTE + i < elements; i++) {
      const auto [run, inner] = divide(byte * PER_BYTE + i, p.inner);
      const auto [outer, channel] = divide(run, p.channel_count);
      StridedPlace<T> at;
      at.locate(p, channel, outer * p.inner.value + inner);
      bits |= u32{!(at.load(p, OUTPUT)[0] <= 0)} << i;
    }
    global<u8>(p.relu_bits)[byte] = bits;
  }
}

#define KERNEL(type, T)                                                                                   \
  extern "C" __global__ void __launch_bounds__(NORM_THREADS) batchnorm_bits_##type(PARAMS NormParams p) { \
    write_bits<T>(p);                                                                                     \
  }

KERNEL(f16, __half)
KERNEL(bf16, __nv_bfloat16)
KERNEL(f32, float)
KERNEL(f64, double)
