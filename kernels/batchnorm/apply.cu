// The pass that writes.

#include "batchnorm/passes.cuh"

PASS_KERNELS(apply, f16, __half)
PASS_KERNELS(apply, bf16, __nv_bfloat16)
PASS_KERNELS(apply, f32, float)
PASS_KERNELS(apply, f64, double)
