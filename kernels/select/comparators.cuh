// Sorting networks for the keys in a thread's registers.
#pragma once

#include <utility>

#include "common/device.cuh"

// The comparators that sort N keys. With BITONIC, the keys must rise and then fall, or be a rotation of that.
// With MIDDLE, only the two in the middle are wanted.
template <int N, bool BITONIC, bool MIDDLE>
struct Network {
  int count = 0, lower[N * 9] = {}, upper[N * 9] = {};
  // Whether both of a comparator's results lead to a key that is wanted. The compiler drops the others.
  bool needs_both[N * 9] = {};

  constexpr __host__ __device__ Network() {
    // Comparing its halves cuts a bitonic stretch into two, of which one has all the lesser keys.
    int length = N;
    for (; BITONIC && length % 2 == 0; length /= 2) {
      for (int i = 0; i < N; i++) {
        if (i % length < length / 2) add(i, i + length / 2);
      }
    }
    for (int first = 0; first < N; first += length) add_sort(first, length);
    bool is_needed[N] = {};
    for (int i = 0; i < N; i++) is_needed[i] = !MIDDLE || i == N / 2 - 1 || i == N / 2;
    for (int step = count - 1; step >= 0; step--) {
      bool &a = is_needed[lower[step]], &b = is_needed[upper[step]];
      needs_both[step] = a && b;
      a = b = a || b;
    }
  }

 private:
  constexpr __host__ __device__ void add(int a, int b) {
    lower[count] = a;
    upper[count++] = b;
  }

  // Batcher's odd-even merge sort, for any number of keys.
  constexpr __host__ __device__ void add_sort(int first, int length) {
    for (int run = 1; run < length; run *= 2) {
      for (int gap = run; gap >= 1; gap /= 2) {
        for (int start = gap % run; start + gap < length; start += 2 * gap) {
          for (int i = start; i < start + gap && i + gap < length; i++) {
            if (i / (2 * run) == (i + gap) / (2 * run)) add(first + i, first + i + gap);
          }
        }
      }
    }
  }
};

template <int N>
constexpr int constant = N;

template <class Net, class Key, int N, class Compare, int... STEP>
DEVICE void compare_all(Key (&keys)[N], Compare compare, std::integer_sequence<int, STEP...>) {
  constexpr Net network;
  [[maybe_unused]] const int in_turn[] = {
      (compare(keys[constant<network.lower[STEP]>], keys[constant<network.upper[STEP]>],
               constant < network.needs_both[STEP] && STEP % 3 >),
       0)...};
}

// compare(a, b, by_sum) leaves the lesser key in a, and the greater in b. `by_sum` is for `greater_by_sum`.
template <bool BITONIC = false, bool MIDDLE = false, class Key, int N, class Compare>
DEVICE void sort(Key (&keys)[N], Compare compare) {
  using Net = Network<N, BITONIC, MIDDLE>;
  compare_all<Net>(keys, compare, std::make_integer_sequence<int, Net().count>());
}

// The greater key is also the sum less the lesser. As products with a 1 that the compiler cannot see, that
// runs on the multipliers, which are idle otherwise. It evens the load if two of three comparators do so.
DEVICE u32 greater_by_sum(u32 a, u32 b, u32 least) {
  return ptx::add_product(ptx::add_product(b, a, blockDim.y), least, -blockDim.y);
}
