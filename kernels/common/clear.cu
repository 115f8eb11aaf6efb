// Clears the counters through which the next launch's blocks work together.

#include "common/team.cuh"

extern "C" __global__ void __launch_bounds__(CLEAR_THREADS) common_clear_stripes(PARAMS Stripes p) {
  follow_previous_launch();
  const u32 stripe = blockIdx.x / p.blocks;
  clear(p.address + stripe * p.pitch, p.packets, blockIdx.x % p.blocks, p.blocks.value);
}
