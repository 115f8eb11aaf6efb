// ferrostat.hpp on host memory.

#include <ferrostat.hpp>
#include <vector>

#include "check.h"

namespace {

namespace fs = ferrostat;
using Floats = std::vector<float>;
using Doubles = std::vector<double>;
using Indices = std::vector<int64_t>;

static_assert(fs::dtype_of<__half>() == FERROSTAT_F16 && fs::dtype_of<__nv_bfloat16>() == FERROSTAT_BF16);
static_assert(fs::dtype_of<int8_t>() == FERROSTAT_I8 && fs::dtype_of<long long>() == FERROSTAT_I64);
static_assert(fs::dtype_of<bool>() == FERROSTAT_U8 && fs::dtype_of<uint16_t>() == FERROSTAT_U16);
static_assert(!std::is_constructible_v<fs::View, const float*, fs::Extents>);

const fs::Context cpu = fs::Context::host();
const float MATRIX[] = {0, 7, 2, 9, 4, -11, 6, 1, 8, 3, 10, 5};
const fs::ConstView matrix{MATRIX, {3, 4}}, transposed{MATRIX, {4, 3}, {1, 4}};

template <class Call>
bool throws(ferrostat_status status, const char* words, Call call) {
  try {
    call();
  } catch (const fs::Error& error) {
    if (error.status() == status && strstr(error.what(), words)) return true;
    fprintf(stderr, "%s\n", error.what());
  }
  return false;
}

#define CHECK_THROWS(words, ...) CHECK(throws(FERROSTAT_ERROR_INVALID_ARGUMENT, words, [&] { __VA_ARGS__; }))

void test_topk() {
  Floats values(6);
  Indices indices(6);
  fs::topk(cpu, matrix, 2, {values.data(), {3, 2}}, {indices.data(), {3, 2}});
  CHECK((values == Floats{9, 7, 6, 4, 10, 8} && indices == Indices{3, 1, 2, 0, 2, 0}));

  fs::TopKOptions options;
  options.axis = 0;
  options.by_magnitude = true;
  std::vector<int32_t> narrow(3);
  fs::topk(cpu, transposed, 1, {}, {narrow.data(), {3}}, options);
  CHECK((narrow == std::vector<int32_t>{3, 1, 2}));

  const int32_t lengths[] = {4, 1, 2};
  options = {};
  options.largest = false;
  options.lengths = {lengths, {3}};
  fs::topk(cpu, matrix, 2, {}, {indices.data(), {3, 2}}, options);
  CHECK((indices == Indices{0, 2, 0, -1, 1, 0}));
}

void test_the_median_family() {
  float middle;
  int64_t at;
  fs::median(cpu, matrix, {&middle, {}}, {&at, {}});
  CHECK(middle == 4 && at == 4);

  Floats values(3);
  Doubles wide(3);
  fs::median(cpu, matrix, {values.data(), {3, 1}}, {}, {{-1}, false, true});
  fs::median(cpu, transposed, {wide.data(), {3}}, {}, {{0}, false, true});
  CHECK((values == Floats{4.5, 2.5, 6.5} && wide == Doubles{4.5, 2.5, 6.5}));

  fs::median(cpu, {MATRIX + 1, {3}, {4}}, {FERROSTAT_F32, &middle, {}});
  CHECK(middle == 3);

  const float with_nan[] = {NAN, 3, 1, 2};
  fs::median(cpu, {with_nan, {4}}, {&middle, {}}, {}, {{}, true});
  CHECK(middle == 2);

  Indices indices(3);
  fs::kthvalue(cpu, matrix, 3, {values.data(), {3}}, {indices.data(), {3}}, {1});
  CHECK((values == Floats{7, 4, 8} && indices == Indices{1, 0, 0}));

  const double q[] = {0, 0.5};
  const int16_t integers[] = {4, 1, 2, 8, 6, 5};
  Doubles quantiles(6);
  fs::quantile(cpu, {integers, {2, 3}}, {q, {2}}, {quantiles.data(), {2, 3}}, {{0}});
  CHECK((quantiles == Doubles{4, 1, 2, 6, 3.5, 3.5}));
  fs::quantile(cpu, matrix, {q + 1, {}}, {&middle, {}}, {{}, false, FERROSTAT_INTERPOLATION_HIGHER});
  CHECK(middle == 5);
  const float weights[] = {1, 3};
  fs::quantile(cpu, {integers, {2, 3}}, {q, {2}}, {quantiles.data(), {2, 3}},
               {{0}, false, FERROSTAT_INTERPOLATION_INVERTED_CDF, true, {weights, {2, 3}, {1, 0}}});
  CHECK((quantiles == Doubles{4, 1, 2, 8, 6, 5}));
}

void test_segments() {
  const int32_t offsets[] = {0, 1, 1, 5}, falling[] = {0, 3, 2, 5};
  const fs::ConstView line{MATRIX, {12}};
  Floats values(6);
  Indices indices(6);
  fs::segment_topk(cpu, line, {offsets, {4}}, 2, {values.data(), {3, 2}}, {indices.data(), {3, 2}});
  CHECK((values == Floats{0, 0, 0, 0, 9, 7} && indices == Indices{0, -1, -1, -1, 3, 1}));

  const float fill = -3;
  fs::segment_median(cpu, {MATRIX, {6, 2}}, {offsets, {4}}, {values.data(), {3, 2}}, {indices.data(), {3, 2}},
                     {false, false, {&fill, {}}});
  CHECK((values == Floats{0, 7, -3, -3, 4, 1} && indices == Indices{0, 0, -1, -1, 2, 3}));

  const double q[] = {0.5, 1};
  Doubles wide(2);
  fs::segment_quantile(cpu, line, {offsets + 2, {2}}, {q, {2}}, {wide.data(), {2, 1}});
  CHECK((wide == Doubles{5.5, 9}));

  CHECK_THROWS("offsets must not fall", fs::segment_median(cpu, line, {falling, {4}}, {values.data(), {3}}));
  CHECK_THROWS("offsets must be a vector", fs::segment_median(cpu, line, {}, {values.data(), {3}}));
  CHECK_THROWS("values has the shape", fs::segment_median(cpu, line, {offsets, {4}}, {values.data(), {4}}));
  CHECK_THROWS("fill must have the type", fs::segment_median(cpu, line, {offsets, {4}}, {values.data(), {3}},
                                                             {}, {false, false, {q, {}}}));
}

void test_filters() {
  const int32_t line[] = {5, 1, 4, 2}, nine = 9;
  std::vector<int32_t> filtered(4);
  Indices indices(4);
  fs::rank_filter(cpu, {line, {4}}, {3}, 1, {filtered.data(), {4}}, {indices.data(), {4}});
  CHECK((filtered == std::vector<int32_t>{5, 4, 2, 2} && indices == Indices{0, 2, 3, 3}));
  const bool ends[] = {true, false, true};
  fs::rank_filter(cpu, {line, {4}}, {3}, -1, {filtered.data(), {4}}, {},
                  {{}, {FERROSTAT_BORDER_CONSTANT}, {ends, {3}}, {&nine, {}}});
  CHECK((filtered == std::vector<int32_t>{9, 5, 2, 9}));
  CHECK_THROWS("sizes must have one entry",
               fs::rank_filter(cpu, {line, {4}}, {3, 3}, 1, {filtered.data(), {4}}));

  Doubles moving(4);
  fs::moving_median(cpu, {line, {4}}, 2, {moving.data(), {4}}, 0, 1);
  CHECK((moving == Doubles{5, 3, 2.5, 3}));
}

// Two values in each of two channels normalise to -1 and 1.
void test_batchnorm() {
  const float input[] = {1, 10, 3, 30}, weight[] = {2, 3}, bias[] = {0.5, 0}, residual[] = {4, 0, -4, 0};
  Floats mean{0, 0}, variance{1, 1}, output(4);
  int64_t batches = 0;
  const fs::ConstView x{input, {2, 2}};
  fs::BatchNorm norm;
  norm.eps = 0;
  norm.momentum = std::nullopt;
  norm.weight = {weight, {2}};
  norm.bias = {bias, {2}};
  norm.running_mean = {mean.data(), {2}};
  norm.running_var = {variance.data(), {2}};
  norm.batches_tracked = {&batches, {}};
  norm.activation = FERROSTAT_ACTIVATION_RELU;
  norm.residual = {residual, {2, 2}};
  std::vector<uint8_t> bits(norm.relu_bits_size(cpu, x));
  norm.relu_bits = {bits.data(), {norm.relu_bits_size(cpu, x)}};
  double statistics[4];
  const fs::View saved{statistics, norm.saved_shape(x)};
  norm.forward(cpu, x, {output.data(), {2, 2}, {1, 2}}, saved);
  const float expected[] = {2.5, 0, 0, 3};
  for (int i = 0; i < 4; i++) CHECK_CLOSE(output[i], expected[i]);
  CHECK((mean == Floats{2, 20} && variance == Floats{2, 200} && batches == 1));

  const float five = 5;
  Floats grad_input(4, NAN), grad_weight(2), grad_bias(2), grad_residual(4);
  norm.backward(cpu, x, {&five, {2, 2}, {0, 0}}, saved,
                {{grad_input.data(), {2, 2}},
                 {grad_weight.data(), {2}},
                 {grad_bias.data(), {2}},
                 {grad_residual.data(), {2, 2}}});
  CHECK((grad_residual == Floats{5, 0, 0, 5} && grad_bias == Floats{5, 5}));
  CHECK_CLOSE(grad_weight[0], -5);
  CHECK_CLOSE(grad_weight[1], 5);
  for (const float gradient : grad_input) CHECK_CLOSE(gradient, 0);

  norm.training = false;
  norm.relu_bits = {};
  norm.residual = {};
  norm.forward(cpu, x, {output.data(), {2, 2}});
  CHECK_CLOSE(output[3], 3 * 10 / sqrt(200));
}

void test_masked_instance_norm() {
  const double input[] = {1, 3, 99, 99, 50, 30};
  const bool valid[] = {true, true, false, false, true, true};
  double output[6], saved[4];
  fs::BatchNorm norm;
  norm.instance = true;
  norm.mask = {valid, {2, 1, 3}};
  norm.forward(cpu, {input, {2, 1, 3}}, {output, {2, 1, 3}}, {saved, {2, 2, 1}});
  const double expected[] = {-1, 1, 0, 0, 1, -1};
  for (int i = 0; i < 6; i++) CHECK_CLOSE(output[i], expected[i]);
  CHECK(saved[0] == 2 && saved[1] == 40);
}

void test_refusals() {
  float out[15] = {};
  double wide[12];
  CHECK_THROWS("one stride for each extent", fs::ConstView(MATRIX, {3, 4}, {1}));
  CHECK_THROWS("input is left out", fs::median(cpu, {}, {out, {}}));
  CHECK_THROWS("values has the shape (2, 3), but needs (3, 2)", fs::topk(cpu, matrix, 2, {out, {2, 3}}, {}));
  CHECK_THROWS("values must be dense", fs::topk(cpu, matrix, 2, {out, {3, 2}, {4, 1}}, {}));
  CHECK_THROWS("values must have the type FERROSTAT_F32", fs::median(cpu, matrix, {wide, {}}));
  CHECK_THROWS("indices must have the type FERROSTAT_I64", fs::topk(cpu, matrix, 2, {}, {out, {3, 2}}));
  CHECK_THROWS("axis is -3", fs::kthvalue(cpu, matrix, 1, {out, {3}}, {}, {-3}));
  CHECK_THROWS("q has the shape (2, 2)", fs::quantile(cpu, matrix, {MATRIX, {2, 2}}, {out, {2}}));
  // The library's own.
  CHECK_THROWS("k is 5", fs::topk(cpu, matrix, 5, {out, {3, 5}}, {}));

  fs::BatchNorm norm;
  CHECK_THROWS("output has the shape (4, 3)", norm.forward(cpu, matrix, {out, {4, 3}}));
  CHECK_THROWS("saved has the shape (4)", norm.forward(cpu, matrix, {out, {3, 4}}, {wide, {4}}));
  norm.weight = {MATRIX, {4}};
  CHECK_THROWS("grad_bias must have the type FERROSTAT_F32",
               norm.backward(cpu, matrix, matrix, {wide, {2, 4}}, {{}, {}, {wide + 8, {4}}}));
  norm.bias = {MATRIX, {3}};
  CHECK_THROWS("bias has the shape (3), but needs (4)", norm.forward(cpu, matrix, {out, {3, 4}}));
  for (const float value : out) CHECK(value == 0);
}

// In place of an operation on a GPU, these want `k` bytes and give `status`.
ferrostat_status want_k_bytes(const ferrostat_topk_desc* desc, size_t* bytes) {
  *bytes = desc->k;
  return FERROSTAT_OK;
}

ferrostat_status fill_workspace(const ferrostat_topk_desc*, const ferrostat_status* status, void* workspace,
                                size_t bytes, ferrostat_stream) {
  if (bytes != 0) memset(workspace, 1, bytes);
  return *status;
}

void test_the_allocator() {
  size_t taken = 0, given_back = 0;
  const auto allocate = [&](size_t bytes) {
    taken += bytes;
    return malloc(bytes);
  };
  const auto release = [&](void* memory, size_t bytes) {
    CHECK(static_cast<char*>(memory)[bytes - 1] == 1);
    given_back += bytes;
    free(memory);
  };
  fs::Context gpu = fs::Context::cuda(nullptr, {allocate, release});
  const auto run = [&](int64_t bytes, ferrostat_status status) {
    auto desc = gpu.describe<ferrostat_topk_desc>(matrix);
    CHECK(desc.memory == FERROSTAT_MEMORY_CUDA);
    desc.k = bytes;
    gpu.run(fill_workspace, want_k_bytes, desc, &status);
  };
  run(100, FERROSTAT_OK);
  CHECK(throws(FERROSTAT_ERROR_CUDA, "", [&] { run(10, FERROSTAT_ERROR_CUDA); }));
  CHECK(taken == 110 && given_back == 110);

  gpu.allocator = {};
  run(0, FERROSTAT_OK);
  CHECK(throws(FERROSTAT_ERROR_OUT_OF_MEMORY, "no workspace of 7 bytes", [&] { run(7, FERROSTAT_OK); }));
}

}  // namespace

int main() {
  test_topk();
  test_the_median_family();
  test_segments();
  test_filters();
  test_batchnorm();
  test_masked_instance_norm();
  test_refusals();
  test_the_allocator();
  return 0;
}
