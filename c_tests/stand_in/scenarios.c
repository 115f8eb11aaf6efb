// What the library does when the driver is missing, old or failing: `scenarios NAME`.

#include <dlfcn.h>
#include <pthread.h>

#include "../check.h"
#include "stand_in.h"

static StandIn* driver;
static const int64_t shape[] = {140000, 256};
static ferrostat_batchnorm_desc desc;
static const size_t workspace_bytes = (size_t)1 << 30;

static ferrostat_status forward(void* input, void* output, void* workspace, void* stream) {
  if (driver) driver->launch_count = 0;
  return ferrostat_batchnorm_forward(&desc, input, output, NULL, workspace, workspace_bytes, stream);
}

static ferrostat_status forward_in(int memory, void* stream) {
  return forward(MEMORY(memory, 0), MEMORY(memory, 1), MEMORY(memory, 2), stream);
}

static ferrostat_status call(void) { return forward_in(DEVICE_0, STREAM(0)); }

static void check_launches(void* stream, void* context) {
  CHECK(driver->launch_count > 0);
  for (int i = 0; i < driver->launch_count; i++) {
    CHECK(driver->launches[i].stream == stream && driver->launches[i].context == context);
  }
}

static void need_kernels(void) {
  if (ferrostat_cuda_targets()[0] == 0) {
    puts("this build has no kernels");
    exit(77);
  }
}

static void fail(const char* entry_point, int code) {
  driver->failing = entry_point;
  driver->failure = code;
}

static void check_recovery(void) {
  CHECK(driver->depth == 0 && driver->retained == 0);
  fail(NULL, 0);
  CHECK_OK(call());
  check_launches(STREAM(0), CONTEXT(0));
}

// Without a usable driver, each CUDA call says why.
static void check_unusable(const char* words) {
  size_t bytes;
  CHECK_REFUSED(call(), NO_DRIVER, words);
  CHECK_REFUSED(ferrostat_preload(NULL), NO_DRIVER, words);
  CHECK_OK(ferrostat_batchnorm_workspace(&desc, &bytes));
}

static void no_driver(void) { check_unusable("libcuda.so.1 cannot be loaded"); }

static void missing_symbol(void) { check_unusable("lacks cuLibraryLoadData"); }

static void old_driver(void) {
  driver->version = 11080;
  check_unusable("CUDA 11.8");
}

static void no_gpu(void) {
  fail("cuInit", 100);
  check_unusable("no usable GPU");
}

static void no_kernel(void) {
  fail("cuLibraryLoadData", 209);
  CHECK_REFUSED(call(), NO_KERNEL, "FERROSTAT_CUDA_ARCHS=90");
  need_kernels();
  fail("cuLibraryLoadData", 222);
  CHECK_REFUSED(call(), NO_KERNEL, "the PTX is too new for the driver");
  fail("cuLibraryLoadData", 223);
  CHECK_REFUSED(call(), NO_KERNEL, "CUDA_DISABLE_PTX_JIT");
  CHECK(driver->launch_count == 0);
  check_recovery();
}

// One so small that it shares no module with batchnorm.
static void* take_a_median(void* status) {
  const int64_t small[] = {1, 3};
  ferrostat_median_desc median;
  DESCRIBE(median, FERROSTAT_MEMORY_CUDA, small);
  *(ferrostat_status*)status = ferrostat_median(&median, MEMORY(DEVICE_0, 0), MEMORY(DEVICE_0, 1), NULL,
                                                MEMORY(DEVICE_0, 2), workspace_bytes, STREAM(0));
  return NULL;
}

static void await_another_threads_median(void) {
  pthread_t thread;
  ferrostat_status status = -1;
  CHECK(pthread_create(&thread, NULL, take_a_median, &status) == 0 && pthread_join(thread, NULL) == 0);
  CHECK(status == FERROSTAT_OK && driver->modules_loaded > 0);
}

// As while the driver compiles PTX. Under one lock for all modules this would never end.
static void slow_loading(void) {
  need_kernels();
  driver->while_loading = await_another_threads_median;
  CHECK_OK(call());
  CHECK(driver->while_loading == NULL);
}

// Nothing is behind HOST's addresses, as behind those of a graph's own allocations.
static void capture(void) {
  need_kernels();
  driver->is_capturing = 1;
  CHECK_OK(forward_in(HOST, STREAM(0)));
  CHECK(driver->modules_loaded > 0 && driver->capture_mode == 0);
  static float on_host[256];
  desc.weight = on_host;
  desc.parameter_dtype = FERROSTAT_F32;
  CHECK_REFUSED(call(), INVALID_ARGUMENT, "is not CUDA memory");
}

static int count_early_launches(int version) {
  need_kernels();
  driver->version = version;
  CHECK_OK(ferrostat_batchnorm_statistics(&desc, MEMORY(DEVICE_0, 0), MEMORY(DEVICE_0, 1),
                                          MEMORY(DEVICE_0, 2), workspace_bytes, STREAM(0)));
  return driver->early_launches;
}

// Before CUDA 12.3 a graph has no edge for one.
static void early_launches(void) { CHECK(count_early_launches(12030) > 0); }
static void no_early_launches(void) { CHECK(count_early_launches(12020) == 0); }

// In the order of a first call, so that each is still needed when its turn comes.
static void failing_calls(void) {
  static const char* const entry_points[] = {
      "cuCtxGetCurrent",      "cuStreamGetCtx",         "cuCtxPushCurrent_v2", "cuCtxGetDevice",
      "cuDeviceGetAttribute", "cuPointerGetAttributes", "cuLibraryLoadData",   "cuLibraryGetKernel",
      "cuKernelGetAttribute", "cuKernelSetAttribute"};
  need_kernels();
  for (size_t i = 0; i < sizeof entry_points / sizeof *entry_points; i++) {
    fail(entry_points[i], 999);
    CHECK_REFUSED(call(), CUDA, entry_points[i]);
    CHECK(driver->launch_count == 0 && driver->depth == 0);
  }
  check_recovery();
}

static void failed_launch(void) {
  need_kernels();
  fail("cuLaunchKernelEx", 719);
  CHECK_REFUSED(call(), CUDA, "CUDA_ERROR_LAUNCH_FAILED (719)");
  check_recovery();
}

// Codes from newer drivers, and from none.
static void unknown_code(void) {
  static const int codes[] = {36, 226, 917, 123456789, -1};
  need_kernels();
  for (size_t i = 0; i < sizeof codes / sizeof *codes; i++) {
    char number[16];
    sprintf(number, "(%d)", codes[i]);
    fail("cuLaunchKernelEx", codes[i]);
    CHECK_REFUSED(call(), CUDA, number);
    check_recovery();
  }
}

static void match_launch(const ferrostat_launch* expected, void* matched) {
  CHECK(*(int*)matched < driver->launch_count);
  const Launch* found = &driver->launches[(*(int*)matched)++];
  CHECK(strcmp(found->kernel, expected->kernel) == 0);
  CHECK(found->blocks == expected->grid[0] && found->threads == expected->block[0]);
}

static void check_portable_plan_ran(void) {
  const void* pointers[] = {MEMORY(DEVICE_0, 0), MEMORY(DEVICE_0, 1), NULL};
  int matched = 0;
  CHECK_OK(ferrostat_describe(FERROSTAT_OPERATION_BATCHNORM_FORWARD, &desc, pointers, 3, MEMORY(DEVICE_0, 2),
                              workspace_bytes, match_launch, &matched));
  CHECK(matched > 0 && matched == driver->launch_count);
}

static void portable_flag(void) {
  need_kernels();
  desc.flags = FERROSTAT_PORTABLE;
  CHECK_OK(call());
  check_portable_plan_ran();
}

static void refused_cluster(void) {
  need_kernels();
  const int64_t length = 131072;
  const ferrostat_topk_desc topk = {.struct_size = sizeof topk,
                                    .flags = FERROSTAT_TOPK_UNSORTED,
                                    .memory = FERROSTAT_MEMORY_CUDA,
                                    .dtype = FERROSTAT_F32,
                                    .ndim = 1,
                                    .shape = &length,
                                    .k = 2048};
  size_t bytes;
  CHECK_OK(ferrostat_topk_workspace(&topk, &bytes));
  // Too large, as under MPS, not supported, and of a size that the card lacks.
  static const int codes[] = {720, 801, 912};
  for (int i = 0; i < 3; i++) {
    driver->cluster_result = codes[i];
    driver->launch_count = 0;
    CHECK_OK(ferrostat_topk(&topk, MEMORY(DEVICE_0, 0), MEMORY(DEVICE_0, 1), NULL, MEMORY(DEVICE_0, 2), bytes,
                            STREAM(0)));
    CHECK(driver->refusals == i + 1 && driver->launch_count > 1);
  }
}

static void wrong_memory(void) {
  void *input = MEMORY(DEVICE_0, 0), *output = MEMORY(DEVICE_0, 1), *workspace = MEMORY(DEVICE_0, 2);
  void *on_host = MEMORY(HOST, 3), *elsewhere = MEMORY(DEVICE_1, 3);
  CHECK_REFUSED(forward(on_host, output, workspace, STREAM(0)), INVALID_ARGUMENT, "is not CUDA memory");
  CHECK_REFUSED(forward(on_host, output, workspace, NULL), INVALID_ARGUMENT, "is not CUDA memory");
  CHECK_REFUSED(forward(input, output, on_host, STREAM(0)), INVALID_ARGUMENT, "workspace (");
  CHECK_REFUSED(forward(input, elsewhere, workspace, STREAM(0)), INVALID_ARGUMENT, "output is on device 1");
  CHECK_REFUSED(forward(input, elsewhere, workspace, NULL), INVALID_ARGUMENT, "output is on device 1");
  CHECK_REFUSED(forward(input, output, workspace, STREAM(1)), INVALID_ARGUMENT, "the stream is on device 1");
  desc.weight = elsewhere;
  desc.parameter_dtype = FERROSTAT_F32;
  CHECK_REFUSED(call(), INVALID_ARGUMENT, "weight is on device 1");
  desc.weight = NULL;
  desc.memory = FERROSTAT_MEMORY_HOST;
  CHECK_REFUSED(call(), INVALID_ARGUMENT, "is CUDA device memory");
  desc.memory = FERROSTAT_MEMORY_CUDA;
  CHECK(driver->modules_loaded == 0);
  need_kernels();
  check_recovery();
  CHECK_OK(forward(MEMORY(PINNED, 0), output, workspace, STREAM(0)));
}

// The context is the stream's, or the current one, or the input's, and the caller's is left as it was.
static void contexts(void) {
  need_kernels();
  CHECK_OK(forward_in(DEVICE_1, NULL));
  check_launches(NULL, CONTEXT(1));
  CHECK_OK(forward_in(POOL_OF_DEVICE_1, NULL));
  check_launches(NULL, CONTEXT(1));
  CHECK(driver->depth == 0 && driver->retained == 0);

  driver->contexts[0] = CONTEXT(0);
  CHECK_OK(forward_in(DEVICE_0, NULL));
  check_launches(NULL, CONTEXT(0));
  CHECK_OK(forward_in(DEVICE_1, STREAM(1)));
  check_launches(STREAM(1), CONTEXT(1));
  CHECK(driver->depth == 0 && driver->contexts[0] == CONTEXT(0));
}

static void preload(void) {
  need_kernels();
  CHECK_REFUSED(ferrostat_preload(NULL), INVALID_ARGUMENT, "no current CUDA context");
  CHECK_OK(ferrostat_preload(STREAM(0)));
  CHECK(driver->modules_loaded > 0 && driver->launch_count == 0 && driver->depth == 0);
  fail("cuLibraryGetKernel", 999);
  CHECK_OK(call());
}

static void check_host_call(void) {
  const int64_t small[] = {1, 3};
  const float input[] = {3, 1, 2};
  float median = 0;
  ferrostat_median_desc on_host;
  DESCRIBE(on_host, FERROSTAT_MEMORY_HOST, small);
  CHECK_OK(ferrostat_median(&on_host, input, &median, NULL, NULL, 0, NULL));
  CHECK(median == 2);
}

// Whatever happened, the CPU still works.
#define SCENARIO(name) \
  if (strcmp(argv[1], #name) == 0) return name(), check_host_call(), 0

int main(int argc, char** argv) {
  CHECK(argc == 2);
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  driver = library ? dlsym(library, "stand_in") : NULL;
  // The addresses here must never reach a real driver.
  CHECK(driver || !library);
  check_host_call();
  CHECK(!driver || driver->calls == 0);
  DESCRIBE(desc, FERROSTAT_MEMORY_CUDA, shape);
  desc.axis = 1;

  SCENARIO(no_driver);
  SCENARIO(missing_symbol);
  SCENARIO(old_driver);
  SCENARIO(no_gpu);
  SCENARIO(no_kernel);
  SCENARIO(slow_loading);
  SCENARIO(capture);
  SCENARIO(early_launches);
  SCENARIO(no_early_launches);
  SCENARIO(failing_calls);
  SCENARIO(failed_launch);
  SCENARIO(unknown_code);
  SCENARIO(portable_flag);
  SCENARIO(refused_cluster);
  SCENARIO(wrong_memory);
  SCENARIO(contexts);
  SCENARIO(preload);
  fprintf(stderr, "there is no scenario %s\n", argv[1]);
  return 1;
}
