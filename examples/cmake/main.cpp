// main.c in C++, with ferrostat.hpp: on the CPU, or with -DON_GPU on a CUDA stream.

#include <algorithm>
#include <cstdio>
#include <ferrostat.hpp>
#include <memory>

#ifdef ON_GPU
#include <cuda_runtime_api.h>

static void check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

static ferrostat::Context make_context(cudaStream_t stream = cudaStreamPerThread) {
  const auto allocate = [=](size_t bytes) {
    void* memory;
    check(cudaMallocAsync(&memory, bytes, stream));
    return memory;
  };
  const auto release = [=](void* memory, size_t) { cudaFreeAsync(memory, stream); };
  return ferrostat::Context::cuda(stream, {allocate, release});
}

static std::shared_ptr<float[]> make_floats(size_t count) {
  void* memory;
  check(cudaMallocManaged(&memory, count * sizeof(float)));
  return {static_cast<float*>(memory), cudaFree};
}

static void await_results(const ferrostat::Context& context) { check(cudaStreamSynchronize(context.stream)); }
#else
static ferrostat::Context make_context() { return ferrostat::Context::host(); }
static std::shared_ptr<float[]> make_floats(size_t count) {
  return std::shared_ptr<float[]>(new float[count]);
}
static void await_results(const ferrostat::Context&) {}
#endif

static void print(const char* label, const float* values, int count) {
  printf("%s:", label);
  for (int i = 0; i < count; i++) printf(" %g", values[i]);
  printf("\n");
}

int main() {
  const ferrostat::Context context = make_context();
  const auto memory = make_floats(31);
  float *input = memory.get(), *best = input + 12, *middle = best + 6, *normalised = middle + 1;
  const float numbers[] = {0, 7, 2, 9, 4, 11, 6, 1, 8, 3, 10, 5};
  std::copy_n(numbers, 12, input);

  const ferrostat::ConstView matrix(input, {3, 4});
  ferrostat::topk(context, matrix, 2, {best, {3, 2}}, {});
  ferrostat::median(context, matrix, {middle, {}});
  ferrostat::BatchNorm().forward(context, matrix, {normalised, {3, 4}});

  await_results(context);
  printf("on %s\n", context.memory == FERROSTAT_MEMORY_CUDA ? "cuda" : "cpu");
  print("top-k values", best, 6);
  print("median", middle, 1);
  print("batchnorm", normalised, 12);
  return 0;
}
