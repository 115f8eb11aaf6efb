// The median networks that src/network/sources.rs writes, and what their kernels share.
#pragma once

#include "filter/windows.cuh"
#include "networks.h"

// Compares words of one key, or with PAIRS of two 16-bit keys.
template <class Word, bool PAIRS = false, int BY_SUMS = 3>
struct Comparator {
  static DEVICE Word least(Word a, Word b) { return PAIRS ? __vminu2(a, b) : lesser(a, b); }
  static DEVICE Word greatest(Word a, Word b) { return PAIRS ? __vmaxu2(a, b) : greater(a, b); }

  // The greater is the sum less the lesser. As products with a 1 that the compiler cannot see, that runs on
  // the multipliers, which are idle otherwise. Doing so in BY_SUMS of four turns keeps both kinds of pipeline
  // busy.
  static DEVICE Word other(Word a, Word b, Word least, int turn) {
    if constexpr (sizeof(Word) == 8) return a ^ b ^ least;
    if (turn >= BY_SUMS) return greatest(a, b);
    return ptx::add_product(ptx::add_product(b, a, blockDim.y), least, -blockDim.y);
  }
};

// Four neighbouring elements.
template <class Bits>
struct alignas(sizeof(Bits) == 8 ? 16 : 4 * sizeof(Bits)) Quad {
  using Word = typename Keys<Bits>::Key;
  static constexpr int WORDS = 4 * sizeof(Bits) / sizeof(Word), LANES = 4 / WORDS, WIDTH = 8 * sizeof(Bits);

  Word words[WORDS];

  DEVICE Bits lane(int i) const { return words[i / LANES] >> i % LANES * WIDTH; }

  template <class Lane>
  static DEVICE Quad of(Lane lane) {
    Quad quad{};
#pragma unroll
    for (int i = 0; i < 4; i++) quad.words[i / LANES] |= Word{Bits(lane(i))} << i % LANES * WIDTH;
    return quad;
  }

  static DEVICE Quad from(const Word* words) {
    Quad quad;
#pragma unroll
    for (int i = 0; i < WORDS; i++) quad.words[i] = words[i];
    return quad;
  }

  // The values that these keys stand for.
  DEVICE Quad values(const Windows& w) const {
    Quad quad = *this;
#pragma unroll
    for (Word& word : quad.words) {
      if constexpr (WIDTH == 8) {
        word ^= w.order.always;
      } else if constexpr (WIDTH == 16) {
        word = __vminu2(word, w.last_key) ^ w.order.always;
        word ^= ptx::spread_signs<16>(word) & w.order.if_negative;
      } else {
        word = bits_of_key<Bits>(w, word);
      }
    }
    return quad;
  }

  DEVICE void store_aligned(Bits* to) const { *reinterpret_cast<Quad*>(to) = *this; }

  // Writes the first `count`.
  DEVICE void store(Bits* to, u64 step, int count) const {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      if (i < count) to[i * step] = lane(i);
    }
  }
};
