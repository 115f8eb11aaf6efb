// The controls of a stand-in libcuda.so.1 with two GPUs, which records launches and runs none.
#ifndef STAND_IN_H
#define STAND_IN_H

#include <stdint.h>

// The stand-in knows memory by its address. Nothing is behind these.
enum { HOST, DEVICE_0, DEVICE_1, PINNED, POOL_OF_DEVICE_1 };
#define MEMORY(kind, slot) ((void*)((uintptr_t)(kind) << 56 | (uintptr_t)((slot) + 1) << 40))
#define CONTEXT(device) ((void*)(uintptr_t)(0x100 + (device)))
#define STREAM(device) ((void*)(uintptr_t)(0x200 + (device)))

typedef struct {
  const char* kernel;
  uint32_t blocks, threads;
  void *stream, *context;
} Launch;

typedef struct {
  int version;
  // The entry point of this name returns `failure`.
  const char* failing;
  int failure;
  // What a launch of clusters returns.
  int cluster_result;
  // Whether every stream is being captured, and the thread's mode, in which 0 forbids loading meanwhile.
  int is_capturing, capture_mode;
  // Called once, in the middle of loading a module.
  void (*while_loading)(void);
  // The context stack. The top is at `depth`.
  void* contexts[8];
  int depth;
  int calls, retained, modules_loaded, refusals, early_launches, launch_count;
  Launch launches[256];
} StandIn;

#endif
