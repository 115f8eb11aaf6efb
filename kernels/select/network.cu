// Rows of up to 64 values: a thread sorts one in its registers. Neighbouring threads take neighbouring rows,
// so a stack of images is read without being transposed.

#include <utility>

#include "select/targets.cuh"

// The comparators of Batcher's odd-even merge sort, for any number of keys.
template <int N>
struct Network {
  int count = 0, lower[N * 9] = {}, upper[N * 9] = {};

  constexpr __host__ __device__ Network() {
    for (int run = 1; run < N; run *= 2) {
      for (int gap = run; gap >= 1; gap /= 2) {
        for (int start = gap % run; start + gap < N; start += 2 * gap) {
          for (int i = start; i < start + gap && i + gap < N; i++) {
            if (i / (2 * run) == (i + gap) / (2 * run)) lower[count] = i, upper[count++] = i + gap;
          }
        }
      }
    }
  }
};

template <int A, int B, class Key, int N>
DEVICE void compare(Key (&keys)[N]) {
  const Key a = keys[A], b = keys[B];
  keys[A] = min(a, b);
  keys[B] = max(a, b);
}

template <class Key, int N, int... STEP>
DEVICE void sort(Key (&keys)[N], std::integer_sequence<int, STEP...>) {
  constexpr Network<N> network;
  [[maybe_unused]] const int in_order[] = {(compare<network.lower[STEP], network.upper[STEP]>(keys), 0)...};
}

// With MEDIAN, the padding puts the median in the middle, and the compiler drops the comparators that do not
// lead there. The row has more than FEWER values.
template <class Bits, int FEWER, int N, bool MEDIAN>
DEVICE void select_rows(const NetworkParams& p) {
  using K = Keys<Bits>;
  using Key = typename K::Key;
  const u32 n = p.input.n, low_pads = MEDIAN ? N / 2 - 1 - (n - 1) / 2 : 0;
  for (u64 row = u64{blockIdx.x} * blockDim.x + threadIdx.x; row < p.input.rows;
       row += u64{gridDim.x} * blockDim.x) {
    const u64 start = p.input.address + offset_of(p.input.kept, row);
    Key keys[N], sorted[N], greatest = 0;
#pragma unroll
    for (int i = 0; i < N; i++) keys[i] = __ldg(global<const Bits>(start + p.offsets[i]));
    K::convert_words(p.input.order, keys);
#pragma unroll
    for (int i = 0; i < N; i++) {
      keys[i] = Bits(keys[i]);
      greatest = max(greatest, keys[i]);
      sorted[i] = i <= FEWER || i < n ? keys[i] : i < n + low_pads ? 0 : K::LAST;
    }
    u32 nans = K::is_float(p.input.order) && greatest == K::LAST;
    if (!MEDIAN && nans) {
      nans = n - N;
#pragma unroll
      for (int i = 0; i < N; i++) nans += sorted[i] == K::LAST;
    }
    sort(sorted, std::make_integer_sequence<int, Network<N>().count>());
#pragma unroll 1
    for (u32 t = 0; t < (MEDIAN ? 1 : p.targets.count); t++) {
      Position position{0, n % 2 ? 0 : 0.5, nans > 0};
      Answer<Bits> answer{sorted[N / 2 - 1], sorted[N / 2]};
      if (!MEDIAN) {
        position = position_of(p.targets, t, n, nans);
#pragma unroll
        for (int i = 0; i < N; i++) {
          if (u32(position.rank) == i) answer.lower = sorted[i], answer.upper = sorted[i + 1 < N ? i + 1 : i];
        }
      }
      if (position.is_nan) answer.lower = answer.upper = K::LAST;
      if (p.targets.indices) {
        u32 first = 0;
#pragma unroll
        for (int i = N - 1; i >= 0; i--) first = keys[i] == answer.lower ? i : first;
        answer.index = first;
      }
      answer.write(p.input, p.targets, row, t, position);
    }
  }
}

#define KERNEL(name, ...)                                                                           \
  extern "C" __global__ void __launch_bounds__(128) select_network_##name(PARAMS NetworkParams p) { \
    follow_previous_launch();                                                                       \
    select_rows<__VA_ARGS__>(p);                                                                    \
  }

#define ANY(width, fewer, n) KERNEL(width##_any##n, u##width, fewer, n, false)
#define MEDIAN(width, fewer, n) KERNEL(width##_median##n, u##width, fewer, n, true)
#define SHORT_ROWS(width) ANY(width, 0, 8) ANY(width, 8, 16) ANY(width, 16, 32)
#define MEDIANS(width)  \
  MEDIAN(width, 0, 6)   \
  MEDIAN(width, 6, 10)  \
  MEDIAN(width, 10, 16) \
  MEDIAN(width, 16, 20) MEDIAN(width, 20, 26) MEDIAN(width, 26, 32) MEDIAN(width, 32, 50)

// clang-format off
SHORT_ROWS(8) SHORT_ROWS(16) SHORT_ROWS(32) SHORT_ROWS(64)
ANY(8, 32, 64) ANY(16, 32, 64) ANY(32, 32, 64)
MEDIANS(16) MEDIANS(32)
    // clang-format on
