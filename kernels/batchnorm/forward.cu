// The resident kernel's forward pass.

#include "batchnorm/resident.cuh"

RESIDENT_KERNELS(batchnorm_forward, false)
