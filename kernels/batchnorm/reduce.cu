// The pass that sums.

#include "batchnorm/passes.cuh"

PASS_KERNELS(reduce, 3, f16, __half)
PASS_KERNELS(reduce, 3, bf16, __nv_bfloat16)
PASS_KERNELS(reduce, 3, f32, float)
PASS_KERNELS(reduce, 3, f64, double)
