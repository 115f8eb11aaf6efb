// The pass that sums.

#include "batchnorm/passes.cuh"

PASS_KERNELS(reduce, f16, __half)
PASS_KERNELS(reduce, bf16, __nv_bfloat16)
PASS_KERNELS(reduce, f32, float)
PASS_KERNELS(reduce, f64, double)
