// The blocks of a cluster, which reach each other's shared memory. Code for GPUs before sm_90 has none of it,
// and is never launched as a cluster.
#pragma once

#include "common/device.cuh"

// The two halves of a barrier for all threads of the cluster.
DEVICE void cluster_arrive() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.release;" ::: "memory");
#endif
}

// This one shows the others only what this thread has written to its own block's shared memory, which is
// far quicker.
DEVICE void cluster_arrive_with_own_memory() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed;" ::
                   : "memory");
#endif
}

// This one does not show the others what this thread has written.
DEVICE void cluster_arrive_unordered() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
}

DEVICE void cluster_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.wait.acquire;" ::: "memory");
#endif
}

// What a block of the cluster has where this one has `own`, or 0 if it does not exist.
DEVICE u32 load_from_block(const u16* own, u32 block, bool exists) {
  u32 value = 0;
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{.reg .pred p; .reg .b32 a; setp.ne.u32 p, %3, 0; mapa.shared::cluster.u32 a, %1, %2;"
      "@p ld.shared::cluster.u16 %0, [a];}"
      : "+r"(value)
      : "r"(u32(__cvta_generic_to_shared(own))), "r"(block), "r"(u32{exists})
      : "memory");
#endif
  return value;
}

template <class T>
DEVICE void store_to_block(T* own, u32 block, const T& value) {
#if __CUDA_ARCH__ >= 900
  *static_cast<T*>(__cluster_map_shared_rank(own, block)) = value;
#endif
}
