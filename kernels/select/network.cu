// Rows of up to 50 values: a thread sorts one in its registers. Neighbouring threads take neighbouring rows,
// so a stack of images is read without being transposed.

#include "select/comparators.cuh"
#include "select/targets.cuh"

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
    // Narrow values are bound by these instructions, and an integer needs only one.
    if (K::WIDTH < 32 && p.input.order.kind == KIND_INTEGER) {
#pragma unroll
      for (Key& key : keys) key ^= Bits(p.input.order.always);
    } else {
      K::convert_words(p.input.order, keys);
#pragma unroll
      for (Key& key : keys) key = Bits(key);
    }
#pragma unroll
    for (int i = 0; i < N; i++) {
      greatest = max(greatest, keys[i]);
      sorted[i] = i <= FEWER || i < n ? keys[i] : i < n + low_pads ? 0 : K::LAST;
    }
    u32 nans = K::is_float(p.input.order) && greatest == K::LAST;
    if (!MEDIAN && nans) {
      nans = n - N;
#pragma unroll
      for (int i = 0; i < N; i++) nans += sorted[i] == K::LAST;
    }
    sort<false, MEDIAN>(sorted, [](Key& a, Key& b, bool by_sum) {
      const Key least = min(a, b);
      b = K::WIDTH < 64 && by_sum ? greater_by_sum(a, b, least) : max(a, b);
      a = least;
    });
#pragma unroll 1
    for (u32 t = 0; t < (MEDIAN ? 1 : p.targets.count); t++) {
      Position position{0, n % 2 ? 0 : 0.5, nans > 0};
      Answer<Bits> answer{sorted[N / 2 - 1], sorted[N / 2]};
      if (!MEDIAN) {
        position = position_of(p.targets, t, n, nans);
#pragma unroll
        for (int i = 0; i < N; i++) {
          if (u32(position.rank) == i) answer = {sorted[i], sorted[i + 1 < N ? i + 1 : i]};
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
#define SHORT_ROWS(width) ANY(width, 0, 8) ANY(width, 8, 16)
#define MEDIANS(width)  \
  MEDIAN(width, 0, 6)   \
  MEDIAN(width, 6, 10)  \
  MEDIAN(width, 10, 16) \
  MEDIAN(width, 16, 20) MEDIAN(width, 20, 26) MEDIAN(width, 26, 32)

// clang-format off
SHORT_ROWS(8) SHORT_ROWS(16) SHORT_ROWS(32) ANY(64, 0, 8)
MEDIANS(16) MEDIANS(32) MEDIAN(32, 32, 50)
    // clang-format on
