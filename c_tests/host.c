// A C99 caller of every operation on host memory, against qsort and float64. Each buffer is on the heap
// and has its exact size, so that valgrind sees any access outside it.

#include "check.h"

#define NEW(type, count) ((type*)malloc(sizeof(type) * (size_t)(count)))

typedef struct {
  float value;
  int64_t index;
} Entry;

static int largest_first(const void* left, const void* right) {
  const Entry *a = left, *b = right;
  if (a->value != b->value) return a->value > b->value ? -1 : 1;
  return (a->index > b->index) - (a->index < b->index);
}

static void test_selection(int64_t rows, int64_t n, int64_t k) {
  const int64_t shape[] = {rows, n};
  const double q = 0.25;
  float *input = NEW(float, rows* n), *best = NEW(float, rows* k);
  float *medians = NEW(float, rows), *kth = NEW(float, rows), *quartiles = NEW(float, rows);
  int64_t *best_at = NEW(int64_t, rows* k), *median_at = NEW(int64_t, rows);
  Entry* sorted = NEW(Entry, n);
  size_t bytes = 1;
  fill_random(input, rows * n, 1);

  ferrostat_topk_desc topk;
  DESCRIBE(topk, FERROSTAT_MEMORY_HOST, shape);
  topk.axis = 1;
  topk.k = k;
  CHECK(ferrostat_topk_workspace(&topk, &bytes) == FERROSTAT_OK && bytes == 0);
  CHECK_OK(ferrostat_topk(&topk, input, best, best_at, NULL, 0, NULL));

  ferrostat_median_desc median;
  DESCRIBE(median, FERROSTAT_MEMORY_HOST, shape);
  median.axes = 2;
  CHECK(ferrostat_median_workspace(&median, &bytes) == FERROSTAT_OK && bytes == 0);
  CHECK_OK(ferrostat_median(&median, input, medians, median_at, NULL, 0, NULL));

  ferrostat_kthvalue_desc kthvalue;
  DESCRIBE(kthvalue, FERROSTAT_MEMORY_HOST, shape);
  kthvalue.axes = 2;
  kthvalue.k = k;
  CHECK(ferrostat_kthvalue_workspace(&kthvalue, &bytes) == FERROSTAT_OK && bytes == 0);
  CHECK_OK(ferrostat_kthvalue(&kthvalue, input, kth, NULL, NULL, 0, NULL));

  ferrostat_quantile_desc quantile;
  DESCRIBE(quantile, FERROSTAT_MEMORY_HOST, shape);
  quantile.axes = 2;
  quantile.q_count = 1;
  quantile.q_dtype = FERROSTAT_F64;
  quantile.q_memory = FERROSTAT_MEMORY_HOST;
  quantile.interpolation = FERROSTAT_INTERPOLATION_LOWER;
  CHECK(ferrostat_quantile_workspace(&quantile, &bytes) == FERROSTAT_OK && bytes == 0);
  CHECK_OK(ferrostat_quantile(&quantile, input, &q, quartiles, NULL, 0, NULL));

  for (int64_t row = 0; row < rows; row++) {
    for (int64_t i = 0; i < n; i++) sorted[i] = (Entry){input[row * n + i], i};
    qsort(sorted, n, sizeof(Entry), largest_first);
    for (int64_t i = 0; i < k; i++) {
      CHECK(best[row * k + i] == sorted[i].value && best_at[row * k + i] == sorted[i].index);
    }
    int64_t middle = n / 2;
    while (middle > 0 && sorted[middle - 1].value == sorted[middle].value) middle--;
    CHECK(medians[row] == sorted[middle].value && median_at[row] == sorted[middle].index);
    CHECK(kth[row] == sorted[n - k].value);
    CHECK(quartiles[row] == sorted[n - 1 - (n - 1) / 4].value);
  }
  free(input), free(best), free(medians), free(kth), free(quartiles);
  free(best_at), free(median_at), free(sorted);
}

// Training with ReLU, in one call each way or in the stages of a single rank.
static void test_batchnorm(int64_t rows, int64_t channels, int in_stages) {
  const int64_t shape[] = {rows, channels}, count = rows * channels;
  float *x = NEW(float, count), *y = NEW(float, count), *dy = NEW(float, count), *dx = NEW(float, count);
  float *weight = NEW(float, channels), *dweight = NEW(float, channels), *dbias = NEW(float, channels);
  float *running_mean = calloc(channels, sizeof(float)), *running_var = calloc(channels, sizeof(float));
  double *saved = NEW(double, 2 * channels), *record = NEW(double, 1 + 2 * channels);
  size_t bytes = 1;
  fill_random(x, count, 2);
  fill_random(dy, count, 3);
  fill_random(weight, channels, 4);

  ferrostat_batchnorm_desc desc;
  DESCRIBE(desc, FERROSTAT_MEMORY_HOST, shape);
  desc.flags = FERROSTAT_BATCHNORM_RELU;
  desc.axis = 1;
  desc.eps = 1e-5;
  desc.momentum = 0.5;
  desc.parameter_dtype = desc.running_dtype = FERROSTAT_F32;
  desc.weight = weight;
  desc.running_mean = running_mean;
  desc.running_var = running_var;
  desc.ranks = 1;
  CHECK(ferrostat_batchnorm_workspace(&desc, &bytes) == FERROSTAT_OK && bytes == 0);
  CHECK_OK(ferrostat_batchnorm_relu_bits_size(&desc, &bytes));
  desc.relu_bits = malloc(bytes);
  if (in_stages) {
    CHECK_OK(ferrostat_batchnorm_statistics(&desc, x, record, NULL, 0, NULL));
    CHECK_OK(ferrostat_batchnorm_merge(&desc, record, saved, NULL, 0, NULL));
    CHECK_OK(ferrostat_batchnorm_apply(&desc, x, saved, y, NULL, 0, NULL));
    CHECK_OK(ferrostat_batchnorm_backward_reduce(&desc, x, dy, saved, record, dweight, dbias, NULL, 0, NULL));
    CHECK_OK(ferrostat_batchnorm_backward_apply(&desc, x, dy, saved, record, dx, NULL, 0, NULL));
  } else {
    CHECK_OK(ferrostat_batchnorm_forward(&desc, x, y, saved, NULL, 0, NULL));
    CHECK_OK(ferrostat_batchnorm_backward(&desc, x, dy, saved, dx, dweight, dbias, NULL, 0, NULL));
  }

  for (int64_t c = 0; c < channels; c++) {
    double mean = 0, variance = 0, grad_sum = 0, grad_dot = 0;
    for (int64_t i = c; i < count; i += channels) mean += (double)x[i] / rows;
    for (int64_t i = c; i < count; i += channels) variance += (x[i] - mean) * (x[i] - mean) / rows;
    const double scale = 1 / sqrt(variance + desc.eps);
    CHECK_CLOSE(saved[c], mean);
    CHECK_CLOSE(saved[channels + c], scale);
    CHECK_CLOSE(running_mean[c], mean / 2);
    CHECK_CLOSE(running_var[c], variance * rows / (rows - 1) / 2);
    for (int64_t i = c; i < count; i += channels) {
      CHECK_CLOSE(y[i], fmax((x[i] - mean) * scale * weight[c], 0));
      if (y[i] == 0) dy[i] = 0;
      grad_sum += dy[i];
      grad_dot += dy[i] * (x[i] - mean) * scale;
    }
    CHECK_CLOSE(dbias[c] / rows, grad_sum / rows);
    CHECK_CLOSE(dweight[c] / rows, grad_dot / rows);
    for (int64_t i = c; i < count; i += channels) {
      CHECK_CLOSE(dx[i], (dy[i] - (grad_sum + (x[i] - mean) * scale * grad_dot) / rows) * scale * weight[c]);
    }
  }
  free(x), free(y), free(dy), free(dx), free(weight), free(dweight), free(dbias);
  free(running_mean), free(running_var), free(saved), free(record), free(desc.relu_bits);
}

static void count_launch(const ferrostat_launch* launch, void* count) {
  CHECK(launch->struct_size >= sizeof *launch && launch->shared_bytes <= 48 * 1024);
  CHECK(launch->grid[0] > 0 && launch->block[0] > 0 && launch->parameter_bytes > 0);
  CHECK(strstr(launch->kernel, launch->module) == launch->kernel);
  ++*(int*)count;
}

// Sizes and plans for CUDA memory need no driver, and touch none of the pointers.
static void test_plan(void) {
  const int64_t shape[] = {512, 2000000};
  const void* pointers[] = {(void*)0x100000000, (void*)0x200000000, (void*)0x300000000};
  size_t bytes, bound;
  int launches = 0;
  ferrostat_topk_desc desc;
  DESCRIBE(desc, FERROSTAT_MEMORY_CUDA, shape);
  desc.axis = 1;
  desc.k = 100;
  CHECK_OK(ferrostat_topk_workspace(&desc, &bytes));
  CHECK_OK(ferrostat_workspace_bound(shape[0] * shape[1] * 4, shape[0] * desc.k * 12, &bound));
  CHECK(bytes <= bound);
  CHECK_OK(ferrostat_describe(FERROSTAT_OPERATION_TOPK, &desc, pointers, 3, (void*)0x400000000, bytes,
                              count_launch, &launches));
  CHECK(launches > 0);
}

int main(void) {
  CHECK(ferrostat_version() >= FERROSTAT_VERSION);
  CHECK(ferrostat_cuda_targets() != NULL && strcmp(ferrostat_last_error(), "") == 0);
  // Odd lengths leave tails after the vectors. The longest are large enough for threads.
  test_selection(1, 1, 1);
  test_selection(501, 9, 4);
  test_selection(7, 1002, 501);
  test_selection(1, 600011, 100);
  for (int in_stages = 0; in_stages < 2; in_stages++) {
    test_batchnorm(5, 1, in_stages);
    test_batchnorm(37, 3, in_stages);
    test_batchnorm(4001, 67, in_stages);
  }
  test_plan();
  return 0;
}
