// What the C and C++ tests share. A failed check ends the program.
#ifndef CHECK_H
#define CHECK_H

#include <ferrostat.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition)                                                      \
  do {                                                                        \
    if (!(condition)) {                                                       \
      fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition); \
      fprintf(stderr, "last error: %s\n", ferrostat_last_error());            \
      exit(1);                                                                \
    }                                                                         \
  } while (0)

#define CHECK_OK(call) CHECK((call) == FERROSTAT_OK)

// The call gives FERROSTAT_ERROR_<error>, with a message that holds `words`.
#define CHECK_REFUSED(call, error, words) \
  CHECK((call) == FERROSTAT_ERROR_##error && strstr(ferrostat_last_error(), words) != NULL)

// A NaN fails too.
#define CHECK_CLOSE(found, expected) CHECK(fabs((found) - (expected)) <= 1e-4 * (1 + fabs(expected)))

// Zeroes a descriptor, and describes a dense float32 matrix in it.
#define DESCRIBE(desc, where, extents) \
  do {                                 \
    memset(&(desc), 0, sizeof(desc));  \
    (desc).struct_size = sizeof(desc); \
    (desc).memory = (where);           \
    (desc).dtype = FERROSTAT_F32;      \
    (desc).ndim = 2;                   \
    (desc).shape = (extents);          \
  } while (0)

// Values from -4 to 4, of which a long row repeats many.
static inline void fill_random(float* values, size_t count, uint32_t seed) {
  for (size_t i = 0; i < count; i++) {
    seed = seed * 1664525u + 1013904223u;
    values[i] = (float)(seed >> 19) / 1024 - 4;
  }
}

#endif
