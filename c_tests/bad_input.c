// Each mistake that needs no GPU gets a status and a message, writes nothing, and spoils no later call.

#include "check.h"

static const int64_t shape[] = {2, 3};
static const float input[] = {3, 1, 2, 4, 6, 5};
static float values[2];
static ferrostat_topk_desc desc;

static ferrostat_status topk(const ferrostat_topk_desc* described, const void* from, void* to) {
  return ferrostat_topk(described, from, to, NULL, NULL, 0, NULL);
}

static void reset(void) {
  DESCRIBE(desc, FERROSTAT_MEMORY_HOST, shape);
  desc.axis = 1;
  desc.k = 1;
  values[0] = values[1] = -1;
}

static void check_recovery(void) {
  CHECK(values[0] == -1 && values[1] == -1);
  reset();
  CHECK_OK(topk(&desc, input, values));
  CHECK(values[0] == 3 && values[1] == 6);
  reset();
}

#define REFUSED(call, error, words)    \
  do {                                 \
    CHECK_REFUSED(call, error, words); \
    check_recovery();                  \
  } while (0)

#define REFUSED_FIELD(field, value, error)              \
  do {                                                  \
    desc.field = value;                                 \
    REFUSED(topk(&desc, input, values), error, #field); \
  } while (0)

// A caller built against a later header passes a longer descriptor.
static void test_longer_descriptor(void) {
  struct {
    ferrostat_topk_desc known;
    char later[1024];
  } longer = {desc, {0}};
  longer.known.struct_size = sizeof longer;
  CHECK_OK(topk(&longer.known, input, values));
  reset();
  longer.later[1023] = 1;
  REFUSED(topk(&longer.known, input, values), UNSUPPORTED, "upgrade");
}

// The size is checked before the driver is opened, so this is the same with and without a GPU.
static void test_short_workspace(void) {
  const int64_t large[] = {10000, 10000};
  size_t bytes;
  ferrostat_median_desc median;
  DESCRIBE(median, FERROSTAT_MEMORY_CUDA, large);
  CHECK(ferrostat_median_workspace(&median, &bytes) == FERROSTAT_OK && bytes > 0);
  REFUSED(ferrostat_median(&median, input, values, NULL, values, bytes - 1, NULL), WORKSPACE_TOO_SMALL,
          "workspace_bytes");
  REFUSED(ferrostat_median(&median, input, values, NULL, NULL, bytes, NULL), INVALID_ARGUMENT,
          "workspace is null");
}

int main(void) {
  reset();
  REFUSED(topk(NULL, input, values), INVALID_ARGUMENT, "desc is null");
  REFUSED(topk(&desc, NULL, values), INVALID_ARGUMENT, "input is null");
  REFUSED(topk(&desc, input, NULL), INVALID_ARGUMENT, "null");
  REFUSED(topk(&desc, (const char*)input + 1, values), INVALID_ARGUMENT, "misaligned");
  REFUSED(topk(&desc, input, (char*)values + 2), INVALID_ARGUMENT, "misaligned");
  REFUSED(ferrostat_topk_workspace(&desc, NULL), INVALID_ARGUMENT, "bytes is null");
  REFUSED_FIELD(struct_size, 0, INVALID_ARGUMENT);
  REFUSED_FIELD(flags, 1u << 31, UNSUPPORTED);
  REFUSED_FIELD(memory, 0, INVALID_ARGUMENT);
  REFUSED_FIELD(dtype, 0, INVALID_ARGUMENT);
  REFUSED_FIELD(threads, -1, INVALID_ARGUMENT);
  REFUSED_FIELD(ndim, -1, INVALID_ARGUMENT);
  REFUSED_FIELD(ndim, 1000, UNSUPPORTED);
  REFUSED_FIELD(shape, NULL, INVALID_ARGUMENT);
  REFUSED_FIELD(axis, 2, INVALID_ARGUMENT);
  REFUSED_FIELD(k, 4, INVALID_ARGUMENT);
  REFUSED_FIELD(k, -1, INVALID_ARGUMENT);
  test_longer_descriptor();
  test_short_workspace();
  return 0;
}
