// Both passes, on ragged packets.

#include "batchnorm/passes.cuh"
#include "batchnorm/ragged.cuh"

#define KERNEL(pass, name, ...)                                 \
  extern "C" __global__ void __launch_bounds__(NORM_THREADS, 2) \
      batchnorm_ragged_##pass##_##name(PARAMS NormParams p) {   \
    Pass<__VA_ARGS__>().pass(p);                                \
  }

#define KERNELS(type, T)                                \
  KERNEL(reduce, forward_##type, T, RaggedPlace, false) \
  KERNEL(reduce, backward_##type, T, RaggedPlace, true) \
  KERNEL(apply, forward_##type, T, RaggedPlace, false)  \
  KERNEL(apply, backward_##type, T, RaggedPlace, true)

KERNELS(f16, __half)
KERNELS(bf16, __nv_bfloat16)
KERNELS(f32, float)
