// The pass that writes.

#include "batchnorm/passes.cuh"

PASS_KERNELS(apply, 3, f16, __half)
PASS_KERNELS(apply, 3, bf16, __nv_bfloat16)
PASS_KERNELS(apply, 3, f32, float)
PASS_KERNELS(apply, 2, f64, double)

// With no fusion but an activation, a thread needs fewer registers, so more loads are in flight.
#define PLAIN_KERNEL(type, T, blocks, packets) \
  PASS_KERNEL(apply, forward_##type##_plain, blocks, T, DensePlace, false, Fusions::ACTIVATIONS, packets)

PLAIN_KERNEL(f16, __half, 3, PLAIN_PACKETS)
PLAIN_KERNEL(bf16, __nv_bfloat16, 3, PLAIN_PACKETS)
PLAIN_KERNEL(f32, float, 4, PASS_PACKETS)
PLAIN_KERNEL(f64, double, 4, PASS_PACKETS)

// Without any fusion, the same holds backward for the wider types.
PASS_KERNEL(apply, backward_f32_plain, 3, float, DensePlace, true, Fusions::NONE)
PASS_KERNEL(apply, backward_f64_plain, 2, double, DensePlace, true, Fusions::NONE)
