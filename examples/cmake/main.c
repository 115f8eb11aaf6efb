// Top-k, median and batchnorm of a 3 x 4 matrix: on the CPU, or with -DON_GPU on the default CUDA stream.

#include <ferrostat.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void fail(const char* message) {
  fprintf(stderr, "%s\n", message);
  exit(1);
}

static void check(ferrostat_status status) {
  if (status != FERROSTAT_OK) fail(ferrostat_last_error());
}

#ifdef ON_GPU
#include <cuda_runtime_api.h>
#define MEMORY FERROSTAT_MEMORY_CUDA
#define release cudaFree

static void check_cuda(cudaError_t error) {
  if (error != cudaSuccess) fail(cudaGetErrorString(error));
}

static void* allocate(size_t bytes) {
  void* memory;
  check_cuda(cudaMalloc(&memory, bytes));
  return memory;
}

static void copy(void* to, const void* from, size_t bytes) {
  check_cuda(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
}
#else
#define MEMORY FERROSTAT_MEMORY_HOST
#define allocate malloc
#define release free
#define copy memcpy
#endif

static void print(const char* label, const float* values, int count) {
  float host[12];
  copy(host, values, count * sizeof(float));
  printf("%s:", label);
  for (int i = 0; i < count; i++) printf(" %g", host[i]);
  printf("\n");
}

int main(void) {
  const int64_t shape[] = {3, 4};
  const float matrix[] = {0, 7, 2, 9, 4, 11, 6, 1, 8, 3, 10, 5};
  float *input = allocate(sizeof matrix), *output = allocate(sizeof matrix);
  copy(input, matrix, sizeof matrix);
  printf("on %s\n", MEMORY == FERROSTAT_MEMORY_CUDA ? "cuda" : "cpu");

  // One workspace for every call. ferrostat_topk_workspace and its like give a call's exact need.
  size_t bytes;
  check(ferrostat_workspace_bound(sizeof matrix, 2 * sizeof matrix, &bytes));
  void* workspace = allocate(bytes);

  ferrostat_topk_desc topk = {.struct_size = sizeof topk, .memory = MEMORY, .dtype = FERROSTAT_F32};
  topk.ndim = 2;
  topk.shape = shape;
  topk.axis = 1;
  topk.k = 2;
  check(ferrostat_topk(&topk, input, output, NULL, workspace, bytes, NULL));
  print("top-k values", output, 6);

  ferrostat_median_desc median = {.struct_size = sizeof median, .memory = MEMORY, .dtype = FERROSTAT_F32};
  median.ndim = 2;
  median.shape = shape;
  check(ferrostat_median(&median, input, output, NULL, workspace, bytes, NULL));
  print("median", output, 1);

  ferrostat_batchnorm_desc norm = {.struct_size = sizeof norm, .memory = MEMORY, .dtype = FERROSTAT_F32};
  norm.ndim = 2;
  norm.shape = shape;
  norm.axis = 1;
  norm.eps = 1e-5;
  check(ferrostat_batchnorm_forward(&norm, input, output, NULL, workspace, bytes, NULL));
  print("batchnorm", output, 12);

  release(workspace);
  release(output);
  release(input);
  return 0;
}
