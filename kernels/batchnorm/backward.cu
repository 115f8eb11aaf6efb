// The resident kernel's backward pass.

#include "batchnorm/resident.cuh"

RESIDENT_KERNELS(batchnorm_backward, true)
