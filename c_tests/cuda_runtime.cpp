// A CUDA runtime caller with its own streams and a captured graph, against the library's CPU back end.

#include <cuda_runtime_api.h>

#include <thread>
#include <vector>

#include "check.h"

#define CHECK_CUDA(call)                                                          \
  do {                                                                            \
    const cudaError_t error = (call);                                             \
    if (error != cudaSuccess) fprintf(stderr, "%s\n", cudaGetErrorString(error)); \
    CHECK(error == cudaSuccess);                                                  \
  } while (0)

namespace {

// Long rows for selection, and the same values as a tall matrix for batchnorm.
constexpr int64_t kRows = 16, kLength = 200'000, kCount = kRows * kLength, kBest = 100, kChannels = 64;
constexpr int64_t kWide[] = {kRows, kLength}, kTall[] = {kCount / kChannels, kChannels};

struct Buffers {
  float input[kCount], normalised[kCount], gradient[kCount], best[kRows * kBest], median;
  int64_t best_at[kRows * kBest];
  double saved[2 * kChannels];
};

// The three operations on one stream, with one workspace.
class Job {
 public:
  Job() {
    CHECK_OK(ferrostat_workspace_bound(sizeof Buffers::input, sizeof Buffers::input, &bytes_));
    CHECK_CUDA(cudaMalloc(&workspace_, bytes_ + 1));
    CHECK_CUDA(cudaMalloc(reinterpret_cast<void**>(&device), sizeof(Buffers)));
    CHECK_CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  }

  ~Job() {
    CHECK_CUDA(cudaStreamDestroy(stream));
    CHECK_CUDA(cudaFree(device));
    CHECK_CUDA(cudaFree(workspace_));
  }

  // New input, and garbage in the outputs and the workspace.
  void load(uint32_t seed) {
    fill_random(expected().input, kCount, seed);
    CHECK_CUDA(cudaMemsetAsync(workspace_, 0xa5, bytes_ + 1, stream));
    CHECK_CUDA(cudaMemsetAsync(device, 0xa5, sizeof(Buffers), stream));
    CHECK_CUDA(cudaMemcpyAsync(device, expected().input, sizeof Buffers::input, cudaMemcpyDefault, stream));
  }

  void enqueue(cudaStream_t on) { run(FERROSTAT_MEMORY_CUDA, device, on); }

  void verify() {
    Buffers& found = host_[1];
    CHECK_CUDA(cudaMemcpyAsync(&found, device, sizeof found, cudaMemcpyDefault, stream));
    CHECK_CUDA(cudaStreamSynchronize(stream));
    run(FERROSTAT_MEMORY_HOST, &expected(), nullptr);
    CHECK(memcmp(found.input, expected().input, sizeof found.input) == 0);
    CHECK(memcmp(found.best, expected().best, sizeof found.best) == 0);
    CHECK(memcmp(found.best_at, expected().best_at, sizeof found.best_at) == 0);
    CHECK(found.median == expected().median);
    for (int64_t i = 0; i < kCount; i++) {
      CHECK_CLOSE(found.normalised[i], expected().normalised[i]);
      CHECK_CLOSE(found.gradient[i], expected().gradient[i]);
    }
  }

  void test_bad_input() {
    ferrostat_median_desc desc;
    DESCRIBE(desc, FERROSTAT_MEMORY_CUDA, kWide);
    auto median = [&](const void* input, void* value, void* workspace) {
      return ferrostat_median(&desc, input, value, nullptr, workspace, bytes_, stream);
    };
    void *input = device->input, *value = &device->median;
    CHECK_REFUSED(median(expected().input, value, workspace_), INVALID_ARGUMENT, "is not CUDA memory");
    CHECK_REFUSED(median(input, &expected().median, workspace_), INVALID_ARGUMENT, "is not CUDA memory");
    CHECK_REFUSED(median(input, value, expected().input), INVALID_ARGUMENT, "is not CUDA memory");
    CHECK_REFUSED(median(nullptr, value, workspace_), INVALID_ARGUMENT, "input is null");
    CHECK_REFUSED(median(static_cast<char*>(input) + 1, value, workspace_), INVALID_ARGUMENT, "misaligned");
    CHECK_REFUSED(ferrostat_median(&desc, input, value, nullptr, workspace_, 0, stream), WORKSPACE_TOO_SMALL,
                  "workspace_bytes");
    desc.memory = FERROSTAT_MEMORY_HOST;
    CHECK_REFUSED(median(input, &expected().median, nullptr), INVALID_ARGUMENT, "is CUDA device memory");
  }

  cudaStream_t stream;
  Buffers* device;

 private:
  Buffers& expected() { return host_[0]; }

  void run(ferrostat_memory memory, Buffers* b, cudaStream_t on) {
    // Any alignment works.
    void* workspace = memory == FERROSTAT_MEMORY_CUDA ? static_cast<char*>(workspace_) + 1 : nullptr;
    const size_t bytes = workspace ? bytes_ : 0;
    ferrostat_topk_desc topk;
    DESCRIBE(topk, memory, kWide);
    topk.axis = 1;
    topk.k = kBest;
    CHECK_OK(ferrostat_topk(&topk, b->input, b->best, b->best_at, workspace, bytes, on));
    ferrostat_median_desc median;
    DESCRIBE(median, memory, kWide);
    CHECK_OK(ferrostat_median(&median, b->input, &b->median, nullptr, workspace, bytes, on));
    ferrostat_batchnorm_desc norm;
    DESCRIBE(norm, memory, kTall);
    norm.axis = 1;
    // Large enough to change the result, so that the gradient of the output is not close to zero.
    norm.eps = 2;
    CHECK_OK(ferrostat_batchnorm_forward(&norm, b->input, b->normalised, b->saved, workspace, bytes, on));
    CHECK_OK(ferrostat_batchnorm_backward(&norm, b->input, b->normalised, b->saved, b->gradient, nullptr,
                                          nullptr, workspace, bytes, on));
  }

  // What the CPU makes of the input, and a copy of what the GPU did.
  std::vector<Buffers> host_ = std::vector<Buffers>(2);
  void* workspace_;
  size_t bytes_;
};

// The strictest capture mode, around the process's first calls: the kernels load inside it.
void test_graph(Job& job) {
  cudaGraph_t graph;
  cudaGraphExec_t replay;
  CHECK_CUDA(cudaStreamBeginCapture(job.stream, cudaStreamCaptureModeGlobal));
  job.enqueue(job.stream);
  CHECK_CUDA(cudaStreamEndCapture(job.stream, &graph));
  CHECK_CUDA(cudaGraphInstantiateWithFlags(&replay, graph, 0));
  for (uint32_t seed : {1, 2}) {
    job.load(seed);
    CHECK_CUDA(cudaGraphLaunch(replay, job.stream));
    job.verify();
  }
  CHECK_CUDA(cudaGraphExecDestroy(replay));
  CHECK_CUDA(cudaGraphDestroy(graph));
}

// What a graph allocates is unknown to the driver during the capture, as host memory is.
void test_a_graphs_own_memory(Job& job) {
  ferrostat_median_desc desc;
  DESCRIBE(desc, FERROSTAT_MEMORY_CUDA, kWide);
  size_t bytes;
  CHECK_OK(ferrostat_median_workspace(&desc, &bytes));
  void* workspace;
  float on_host;
  auto median = [&](float* value) {
    return ferrostat_median(&desc, job.device->input, value, nullptr, workspace, bytes, job.stream);
  };
  cudaGraph_t graph;
  cudaGraphExec_t replay;
  CHECK_CUDA(cudaStreamBeginCapture(job.stream, cudaStreamCaptureModeGlobal));
  job.enqueue(job.stream);
  CHECK_CUDA(cudaMemsetAsync(&job.device->median, 0xa5, sizeof(float), job.stream));
  CHECK_CUDA(cudaMallocAsync(&workspace, bytes, job.stream));
  CHECK_REFUSED(median(&on_host), INVALID_ARGUMENT, "is not CUDA memory");
  CHECK_OK(median(&job.device->median));
  CHECK_CUDA(cudaFreeAsync(workspace, job.stream));
  CHECK_CUDA(cudaStreamEndCapture(job.stream, &graph));
  CHECK_CUDA(cudaGraphInstantiateWithFlags(&replay, graph, 0));
  job.load(6);
  CHECK_CUDA(cudaGraphLaunch(replay, job.stream));
  job.verify();
  CHECK_CUDA(cudaGraphExecDestroy(replay));
  CHECK_CUDA(cudaGraphDestroy(graph));
}

void test_two_streams(Job& first, Job& second) {
  first.load(3);
  second.load(4);
  for (int i = 0; i < 10; i++) {
    first.enqueue(first.stream);
    second.enqueue(second.stream);
  }
  first.verify();
  second.verify();
}

// A new thread has no current context. The library takes the stream's, or for the default stream the input's.
void test_new_thread(Job& job) {
  for (cudaStream_t stream : {job.stream, cudaStream_t{}}) {
    job.load(5);
    CHECK_CUDA(cudaDeviceSynchronize());
    std::thread([&] { job.enqueue(stream); }).join();
    CHECK_CUDA(cudaDeviceSynchronize());
    job.verify();
  }
}

}  // namespace

int main() {
  int devices = 0;
  const cudaError_t error = cudaGetDeviceCount(&devices);
  if (error != cudaSuccess) {
    const char* required = getenv("FERROSTAT_REQUIRE_GPU");
    printf("no GPU: %s\n", cudaGetErrorString(error));
    return required && atoi(required) ? 1 : 77;
  }
  Job first, second;
  test_graph(first);
  test_a_graphs_own_memory(first);
  first.test_bad_input();
  CHECK_OK(ferrostat_preload(second.stream));
  test_two_streams(first, second);
  test_new_thread(second);
  return 0;
}
