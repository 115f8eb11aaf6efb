// The blocks of a cluster, which reach each other's shared memory. Code for GPUs before sm_90 has none of it,
// and is never launched as a cluster.
#pragma once

#include "common/device.cuh"

// The two halves of a barrier for all threads of the cluster.
DEVICE void cluster_arrive() {
  if (built_for(90)) ptx::cluster_arrive();
}

// This one shows the others only what this thread has written to its own block's shared memory, which is
// far quicker.
DEVICE void cluster_arrive_with_own_memory() {
  if (built_for(90)) ptx::cluster_arrive_with_own_memory();
}

// This one does not show the others what this thread has written.
DEVICE void cluster_arrive_unordered() {
  if (built_for(90)) ptx::cluster_arrive_unordered();
}

DEVICE void cluster_wait() {
  if (built_for(90)) ptx::cluster_wait();
}

// What a block of the cluster has where this one has `own`.
template <class T>
DEVICE T load_from_block(const T* own, u32 block) {
  return built_for(90) ? *ptx::in_block(own, block) : T{};
}

template <class T>
DEVICE void store_to_block(T* own, u32 block, const T& value) {
  if (built_for(90)) *ptx::in_block(own, block) = value;
}
