// The entry points of libcuda.so.1 that ferrostat calls. A launch has ended when its call returns. Each
// device has one handle, which is both its context and its stream. It serves one caller at a time.

#include <cuda.h>
#include <dlfcn.h>

#include <cstring>

#include "machine.h"

using namespace emulation;

struct CUkern_st {
  std::string name;
  const Kernel* code;
};

namespace {

constexpr uintptr_t FIRST_HANDLE = 0x100;

std::vector<Card> cards;
std::vector<CUcontext> contexts{nullptr};
std::string last_fault;
// Told of each kernel that is preloaded or launched, in place of running it.
void (*observer)(const char* kernel);

CUcontext handle_of(int device) { return reinterpret_cast<CUcontext>(FIRST_HANDLE + device); }
int current_device() { return uintptr_t(contexts.back()) - FIRST_HANDLE; }

// The library asks for the code's name, and so passes the reason on.
CUresult fault(const std::string& reason) {
  last_fault = reason;
  return CUDA_ERROR_LAUNCH_FAILED;
}

// The kernel <group>_<module>_<variant> is in <group>/<module>.so, beside this library.
const Kernel* load(const std::string& name) {
  Dl_info driver;
  dladdr(&cards, &driver);
  std::string path = name.substr(0, name.find('_', name.find('_') + 1)) + ".so";
  path[path.find('_')] = '/';
  path.insert(0, driver.dli_fname, strrchr(driver.dli_fname, '/') + 1 - driver.dli_fname);
  void* const module = dlopen(path.c_str(), RTLD_NOW);
  return module ? static_cast<const Kernel*>(dlsym(module, (name + "_kernel").c_str())) : nullptr;
}

const char* why_refused() {
  const Card& card = launch.card;
  if (launch.threads > launch.kernel->most_threads) return "more threads than its launch bounds allow";
  if (launch.shared_bytes > u32(card.shared_bytes)) return "more shared memory than the card has";
  if (card.capability < 90 && (launch.is_early || launch.cluster_blocks > 1)) return "a launch for sm_90";
  if (launch.cluster_blocks > 8 || launch.blocks % launch.cluster_blocks) return "a bad size of cluster";
  return nullptr;
}

}  // namespace

#define ENTRY(name, parameters, ...) \
  CUresult name parameters {         \
    __VA_ARGS__;                     \
    return CUDA_SUCCESS;             \
  }

// clang-format off
ENTRY(cuInit, (unsigned))
ENTRY(cuDriverGetVersion, (int* version), *version = CUDA_VERSION)
ENTRY(cuGetErrorName, (CUresult, const char** name), *name = last_fault.c_str())
ENTRY(cuCtxGetCurrent, (CUcontext* context), *context = contexts.back())
ENTRY(cuCtxPushCurrent, (CUcontext context), contexts.push_back(context))
ENTRY(cuCtxPopCurrent, (CUcontext* context), *context = contexts.back(); contexts.pop_back())
ENTRY(cuCtxGetDevice, (CUdevice* device), *device = current_device())
ENTRY(cuDevicePrimaryCtxRetain, (CUcontext* context, CUdevice device), *context = handle_of(device))
ENTRY(cuDevicePrimaryCtxRelease, (CUdevice))
ENTRY(cuStreamGetCtx, (CUstream stream, CUcontext* context), *context = reinterpret_cast<CUcontext>(stream))
ENTRY(cuStreamIsCapturing, (CUstream, CUstreamCaptureStatus* status), *status = CU_STREAM_CAPTURE_STATUS_NONE)
ENTRY(cuThreadExchangeStreamCaptureMode, (CUstreamCaptureMode*))
ENTRY(cuLibraryLoadData, (CUlibrary*, const void*, CUjit_option*, void**, unsigned, CUlibraryOption*, void**, unsigned))
ENTRY(cuLibraryGetKernel, (CUkernel* kernel, CUlibrary, const char* name), *kernel = new CUkern_st{name, nullptr})
ENTRY(cuKernelGetFunction, (CUfunction*, CUkernel kernel), if (observer) observer(kernel->name.c_str()))
ENTRY(cuKernelSetAttribute, (CUfunction_attribute, int, CUkernel, CUdevice))
// clang-format on

// Static shared memory is counted as a block reaches its declarations.
CUresult cuKernelGetAttribute(int* value, CUfunction_attribute attribute, CUkernel, CUdevice device) {
  *value = attribute == CU_FUNC_ATTRIBUTE_PTX_VERSION ? cards[device].architecture() : 0;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  const Card& card = cards[device];
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = card.capability / 10; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = card.capability % 10; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = card.sms; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = card.shared_bytes; break;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: *value = card.l2_bytes; break;
    default: return fault("a device attribute that the emulation lacks");
  }
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* asked, void** answers,
                                CUdeviceptr address) {
  const int device = owner_of(address);
  for (unsigned i = 0; i < count && device >= 0; i++) {
    int& number = *static_cast<int*>(answers[i]);
    switch (asked[i]) {
      case CU_POINTER_ATTRIBUTE_CONTEXT: *static_cast<CUcontext*>(answers[i]) = handle_of(device); break;
      case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: number = CU_MEMORYTYPE_DEVICE; break;
      case CU_POINTER_ATTRIBUTE_IS_MANAGED: number = 0; break;
      case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: number = device; break;
      default: return fault("a pointer attribute that the emulation lacks");
    }
  }
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters, void**) {
  CUkern_st& kernel = *reinterpret_cast<CUkernel>(function);
  if (observer) {
    observer(kernel.name.c_str());
    return CUDA_SUCCESS;
  }
  if (!kernel.code && !(kernel.code = load(kernel.name))) return fault(dlerror());

  const Launch previous = launch;
  const Region bytes{uintptr_t(parameters[0]), kernel.code->parameter_bytes};
  launch = {cards[current_device()], kernel.code,       bytes,
            config->gridDimX,        config->blockDimX, config->sharedMemBytes};
  for (unsigned i = 0; i < config->numAttrs; i++) {
    switch (config->attrs[i].id) {
      case CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION: launch.is_early = true; break;
      case CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION:
        launch.cluster_blocks = config->attrs[i].value.clusterDim.x;
        break;
      default: return fault("a launch attribute that the emulation lacks");
    }
  }
  launch.number = previous.number + 1;
  launch.overlaps_from = launch.is_early ? previous.overlaps_from : launch.number;

  if (const char* const reason = why_refused()) {
    launch.fault = reason;
  } else {
    run_launch();
  }
  if (launch.fault.empty()) return CUDA_SUCCESS;
  return fault(kernel.name + "<<<" + std::to_string(launch.blocks) + ", " + std::to_string(launch.threads) +
               ", " + std::to_string(launch.shared_bytes) + ">>>: " + launch.fault);
}

// For emulated.py.
extern "C" {

// Returns the new device's number.
int emulation_add_card(int capability, int sms, int shared_bytes, int l2_bytes) {
  cards.push_back({capability, sms, shared_bytes, l2_bytes});
  return cards.size() - 1;
}

CUcontext emulation_stream(int device) { return handle_of(device); }
void emulation_seed(u64 seed) { random_state = seed; }
void emulation_fix_room(u32 blocks) { fixed_room = blocks; }
void emulation_observe(void (*function)(const char*)) { observer = function; }
}
