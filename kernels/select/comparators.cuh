// Sorting networks for the keys in a thread's registers.
#pragma once

#include <utility>

#include "common/device.cuh"

// The comparators that sort N keys. With BITONIC, the keys must rise and then fall, or be a rotation of that.
template <int N, bool BITONIC>
struct Network {
  int count = 0, lower[N * 9] = {}, upper[N * 9] = {};

  constexpr __host__ __device__ Network() {
    // Comparing its halves cuts a bitonic stretch into two, of which one has all the lesser keys.
    int length = N;
    for (; BITONIC && length % 2 == 0; length /= 2) {
      for (int i = 0; i < N; i++) {
        if (i % length < length / 2) add(i, i + length / 2);
      }
    }
    for (int first = 0; first < N; first += length) add_sort(first, length);
  }

 private:
  constexpr __host__ __device__ void add(int a, int b) { lower[count] = a, upper[count++] = b; }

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

template <bool BITONIC, class Key, int N, class Compare, int... STEP>
DEVICE void compare_all(Key (&keys)[N], Compare compare, std::integer_sequence<int, STEP...>) {
  constexpr Network<N, BITONIC> network;
  [[maybe_unused]] const int in_turn[] = {
      (compare(keys[constant<network.lower[STEP]>], keys[constant<network.upper[STEP]>], STEP), 0)...};
}

// compare(a, b, the comparator's number) leaves the lesser key in a, and the greater in b.
template <bool BITONIC = false, class Key, int N, class Compare>
DEVICE void sort(Key (&keys)[N], Compare compare) {
  compare_all<BITONIC>(keys, compare, std::make_integer_sequence<int, Network<N, BITONIC>().count>());
}
