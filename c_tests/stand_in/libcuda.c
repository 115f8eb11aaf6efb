// The driver's entry points that ferrostat calls. The numbers are those of cuda.h.

#include <stddef.h>
#include <string.h>

#include "stand_in.h"

enum { INVALID_VALUE = 1, INVALID_IMAGE = 200, INVALID_CONTEXT = 201, LAUNCH_FAILED = 719, IN_CAPTURE = 900 };

StandIn stand_in = {.version = 13000};

#define CURRENT stand_in.contexts[stand_in.depth]

// Defines an entry point that can be made to fail.
#define ENTRY(name, parameters, ...)                                                          \
  int name parameters {                                                                       \
    stand_in.calls++;                                                                         \
    if (stand_in.failing && strcmp(stand_in.failing, __func__) == 0) return stand_in.failure; \
    __VA_ARGS__;                                                                              \
    return 0;                                                                                 \
  }

#pragma GCC diagnostic ignored "-Wunused-parameter"

// clang-format off
ENTRY(cuInit, (unsigned flags), (void)0)
ENTRY(cuDriverGetVersion, (int* version), *version = stand_in.version)
ENTRY(cuDeviceGetCount, (int* count), *count = 2)
ENTRY(cuDeviceGet, (int* device, int ordinal), *device = ordinal)
ENTRY(cuDeviceGetName, (char* name, int size, int device), strncpy(name, "Stand-in", size))
ENTRY(cuDevicePrimaryCtxRetain, (void** context, int device), *context = CONTEXT(device); stand_in.retained++)
ENTRY(cuDevicePrimaryCtxRelease_v2, (int device), stand_in.retained--)
ENTRY(cuCtxGetCurrent, (void** context), *context = CURRENT)
ENTRY(cuCtxPushCurrent_v2, (void* context), stand_in.contexts[++stand_in.depth] = context)
ENTRY(cuCtxPopCurrent_v2, (void** context), *context = stand_in.contexts[stand_in.depth--])
ENTRY(cuCtxGetDevice, (int* device), if (!CURRENT) return INVALID_CONTEXT; *device = CURRENT == CONTEXT(1))
ENTRY(cuCtxSynchronize, (void), (void)0)
ENTRY(cuMemAlloc_v2, (void** memory, size_t bytes), *memory = MEMORY(DEVICE_0 + (CURRENT == CONTEXT(1)), 0))
ENTRY(cuStreamGetCtx, (void* stream, void** context), *context = CONTEXT(stream == STREAM(1)))
ENTRY(cuStreamIsCapturing, (void* stream, int* status), *status = stand_in.is_capturing)
ENTRY(cuLibraryGetKernel, (const void** kernel, void* library, const char* name), *kernel = name)
ENTRY(cuKernelGetFunction, (void** function, void* kernel), *function = kernel)
ENTRY(cuKernelSetAttribute, (int attribute, int value, void* kernel, int device), (void)0)

// Attribute 5 is the PTX version.
ENTRY(cuKernelGetAttribute, (int* value, int attribute, void* kernel, int device),
  *value = attribute == 5 ? 90 : 0)

ENTRY(cuGetErrorName, (int code, const char** name),
  *name = code == LAUNCH_FAILED ? "CUDA_ERROR_LAUNCH_FAILED" : NULL;
  if (!*name) return INVALID_VALUE)

ENTRY(cuThreadExchangeStreamCaptureMode, (int* mode),
  const int previous = stand_in.capture_mode;
  stand_in.capture_mode = *mode;
  *mode = previous)

// An image is an ELF file, or PTX.
ENTRY(cuLibraryLoadData, (const void** library, const char* image),
  if (memcmp(image, "\177ELF", 4) != 0 && !strstr(image, ".version")) return INVALID_IMAGE;
  if (stand_in.is_capturing && stand_in.capture_mode == 0) return IN_CAPTURE;
  void (*meanwhile)(void) = stand_in.while_loading;
  stand_in.while_loading = NULL;
  if (meanwhile) meanwhile();
  *library = &stand_in;
  stand_in.modules_loaded++)

// An H100's multiprocessors, L2 size, compute capability and shared memory.
ENTRY(cuDeviceGetAttribute, (int* value, int attribute, int device),
  switch (attribute) {
    case 16: *value = 132; break;
    case 38: *value = 50 << 20; break;
    case 75: *value = 9; break;
    case 76: *value = 0; break;
    case 97: *value = 227 << 10; break;
    default: return INVALID_VALUE;
  })

// The context, the type of memory, whether it is managed, and the device.
ENTRY(cuPointerGetAttributes, (unsigned count, const int* attributes, void** answers, uint64_t address),
  const int kind = (int)(address >> 56), device = kind == DEVICE_1 || kind == POOL_OF_DEVICE_1;
  for (unsigned i = 0; i < count; i++) {
    switch (attributes[i]) {
      case 1: *(void**)answers[i] = kind == HOST || kind == POOL_OF_DEVICE_1 ? NULL : CONTEXT(device); break;
      case 2: *(int*)answers[i] = kind == HOST ? 0 : kind == PINNED ? 1 : 2; break;
      case 8: *(int*)answers[i] = 0; break;
      case 9: *(int*)answers[i] = kind == HOST ? -2 : device; break;
      default: return INVALID_VALUE;
    }
  })

typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  const struct { int id, padding, value[16]; }* attributes;
  unsigned attribute_count;
} LaunchConfig;

// Attribute 4 asks for clusters, and 6 for an early start.
ENTRY(cuLaunchKernelEx, (const LaunchConfig* config, const char* kernel, void** parameters, void** extra),
  if (!CURRENT) return INVALID_CONTEXT;
  for (unsigned i = 0; i < config->attribute_count; i++) {
    const int id = config->attributes[i].id;
    if (id == 4 && config->attributes[i].value[0] && stand_in.cluster_result) {
      // Only what follows the refusal stays on record.
      stand_in.refusals++;
      stand_in.launch_count = 0;
      return stand_in.cluster_result;
    }
  }
  for (unsigned i = 0; i < config->attribute_count; i++) stand_in.early_launches += config->attributes[i].id == 6;
  const Launch launch = {kernel, config->grid[0], config->block[0], config->stream, CURRENT};
  stand_in.launches[stand_in.launch_count++ % 256] = launch)
// clang-format on
