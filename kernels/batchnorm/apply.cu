// The pass that writes.

#include "batchnorm/passes.cuh"

PASS_KERNELS(apply, f16, __half)
PASS_KERNELS(apply, bf16, __nv_bfloat16)
PASS_KERNELS(apply, f32, float)
PASS_KERNELS(apply, f64, double)

// Without fusions a thread needs few registers, so more loads are in flight.
PASS_KERNEL(apply, plain_f16, 4, __half, DensePlace, false, false)
PASS_KERNEL(apply, plain_bf16, 4, __nv_bfloat16, DensePlace, false, false)
PASS_KERNEL(apply, plain_f32, 5, float, DensePlace, false, false)
PASS_KERNEL(apply, plain_f64, 4, double, DensePlace, false, false)
PASS_KERNEL(apply, plain2_f32, 8, float, DensePlace, false, false, 2)
PASS_KERNEL(apply, plain8_f32, 3, float, DensePlace, false, false, 8)
