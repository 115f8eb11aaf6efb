// Keys: unsigned integers that sort as the values should, with one key for every NaN and one for both zeros.
// Type and direction are run-time masks, so a kernel is compiled once for each width.
#pragma once

#include "common/device.cuh"

template <class Bits>
struct Keys {
  using Key = std::conditional_t<sizeof(Bits) == 8, u64, u32>;
  static constexpr u32 WIDTH = 8 * sizeof(Bits), LANES = 16 / sizeof(Bits);
  // The last key. In ascending order it is NaN's. It also pads a row, which is safe because it comes last.
  static constexpr Key LAST = Bits(~Bits{0});

  static DEVICE Key lane(const uint4& packet, int i) {
    if constexpr (WIDTH == 64) {
      return i ? u64{packet.w} << 32 | packet.z : u64{packet.y} << 32 | packet.x;
    } else {
      const int at = i * WIDTH / 32;
      return Bits((at == 0   ? packet.x
                   : at == 1 ? packet.y
                   : at == 2 ? packet.z
                             : packet.w) >>
                  i * WIDTH % 32);
    }
  }

  // The lanes must be empty.
  static DEVICE void set_lane(uint4& packet, int i, Key bits) {
    const int at = i * WIDTH / 32;
    (at == 0 ? packet.x : at == 1 ? packet.y : at == 2 ? packet.z : packet.w) |= u32(bits) << i * WIDTH % 32;
    if constexpr (WIDTH == 64) (i ? packet.w : packet.y) |= bits >> 32;
  }

  // Turns values into keys. Each Key holds as many lanes as fit.
  template <int N>
  static DEVICE void convert_words(const Order& order, Key (&words)[N]) {
    if constexpr (WIDTH == 32) {
      if (order.kind == KIND_F32) return convert_singles(order, words);
    } else if constexpr (WIDTH == 16) {
      if (order.kind == KIND_BF16) return convert_halves<__nv_bfloat162>(order, words);
      if (order.kind == KIND_F16) return convert_halves<__half2>(order, words);
    }
    const auto each = [&](auto change) {
#pragma unroll
      for (int i = 0; i < N; i++) words[i] = change(words[i]);
    };
    if (WIDTH == 64 && order.kind == KIND_F64) {
      each([](u64 w) { return w << 1 > 0xffeull << 52 ? ~u64{0} >> 1 : w << 1 ? w : 0; });
    } else if (order.kind == KIND_ABSOLUTE_INTEGER) {
      // No lane carries into the next: a negative lane's inverse has its top bit clear.
      each([](Key w) { return (w ^ signs(w)) + (signs(w) & ~Key{0} / LAST); });
    }
    each([&](Key w) { return w ^ (signs(w) & Key(order.if_negative)) ^ Key(order.always); });
  }

  static DEVICE Key of(const Order& order, Bits bits) {
    Key word[1] = {bits};
    convert_words(order, word);
    return Bits(word[0]);
  }

  template <int N>
  static DEVICE void convert(const Order& order, uint4 (&packets)[N]) {
    constexpr int PER_PACKET = 16 / sizeof(Key);
    Key words[N * PER_PACKET];
#pragma unroll
    for (int i = 0; i < N * PER_PACKET; i++)
      words[i] = Keys<Key>::lane(packets[i / PER_PACKET], i % PER_PACKET);
    convert_words(order, words);
#pragma unroll
    for (int i = 0; i < N; i++) packets[i] = uint4{};
#pragma unroll
    for (int i = 0; i < N * PER_PACKET; i++)
      Keys<Key>::set_lane(packets[i / PER_PACKET], i % PER_PACKET, words[i]);
  }

  // The bits of a value that has this key. Not for an order by magnitude.
  static DEVICE Bits bits(const Order& order, Key key) {
    const Key word = Bits(key ^ order.always);
    return word ^ (signs(word) & order.if_negative);
  }

  static DEVICE bool is_float(const Order& order) { return WIDTH > 8 && order.kind >= KIND_F16; }

  // Whether several bit patterns have this key, so that the input must be read for the right one.
  static DEVICE bool is_ambiguous(const Order& order, Key key) {
    const Bits value = bits(order, key);
    return order.by_magnitude || (is_float(order) && (value == 0 || value == LAST >> 1));
  }

  // Sets the lanes from `first` on to LAST.
  static DEVICE void pad(uint4& packet, u32 first) {
    const auto from = [&](int word) {
      return __funnelshift_lc(0, ~0u, greater(int(first * WIDTH) - 32 * word, 0));
    };
    packet = {packet.x | from(0), packet.y | from(1), packet.z | from(2), packet.w | from(3)};
  }

  static DEVICE Key least(const uint4& packet) {
    if constexpr (WIDTH == 8) {
      const u32 word = __vminu4(__vminu4(packet.x, packet.y), __vminu4(packet.z, packet.w));
      const u32 half = __vminu2(word & 0x00ff00ff, word >> 8 & 0x00ff00ff);
      return min(half & 0xffff, half >> 16);
    } else if constexpr (WIDTH == 16) {
      const u32 word = __vminu2(__vminu2(packet.x, packet.y), __vminu2(packet.z, packet.w));
      return min(word & 0xffff, word >> 16);
    } else if constexpr (WIDTH == 32) {
      return min(min(packet.x, packet.y), min(packet.z, packet.w));
    } else {
      return lesser(lane(packet, 0), lane(packet, 1));
    }
  }

  static DEVICE Key second_least(const uint4 packet) {
    Key least = lane(packet, 0), second = LAST;
#pragma unroll
    for (int i = 1; i < LANES; i++) {
      second = min(second, max(least, lane(packet, i)));
      least = min(least, lane(packet, i));
    }
    return second;
  }

  static DEVICE Key greatest(const uint4& packet) {
    if constexpr (WIDTH == 32) return max(max(packet.x, packet.y), max(packet.z, packet.w));
    return LAST - least({~packet.x, ~packet.y, ~packet.z, ~packet.w});
  }

  // Sets a bit of the mask if the key is at most `limit`.
  static DEVICE void mark_key(u32& mask, int bit, Key key, Key limit) {
    if constexpr (WIDTH == 64) {
      mask |= u32{key <= limit} << bit;
    } else {
      ptx::or_if_at_most(mask, 1 << bit, key, limit);
    }
  }

  // Sets bit `first + i` of the mask if lane i is from `low` to `low + span`.
  static DEVICE void mark(u32& mask, int first, const uint4 packet, Key low, Key span) {
#pragma unroll
    for (int i = 0; i < LANES; i++) mark_key(mask, first + i, lane(packet, i) - low, span);
  }

  // The packet must hold the key.
  static DEVICE u32 first_lane_of(const uint4 packet, Key key) {
    u32 first = LANES - 1;
#pragma unroll
    for (int i = LANES - 2; i >= 0; i--) first = lane(packet, i) == key ? i : first;
    return first;
  }

  static DEVICE u32 within(const uint4 packet, Key low, Key span) {
    u32 mask = 0;
    mark(mask, 0, packet, low, span);
    return mask;
  }

  // Whether values can be compared as floats with the ends of a range that starts at `low`. That spares
  // making their keys.
  static DEVICE bool compares_as_float(const Order& order, Key low) {
    return is_float(order) && !order.by_magnitude && low <= infinity(order);
  }

  // The ends for that. One that is no value's key comes out as NaN, and the low end's zero must be -0.
  static DEVICE Bits low_end(const Order& order, Key low) {
    return low == LAST / 2 + 1 ? low : bits(order, low);
  }

  // Marks at `bit` whether a float32 or float64 is below `low`, and above `high`. A NaN is neither.
  static DEVICE void compare_float(Key x, Key low, Key high, int bit, u32& below, u32& above) {
    using Real = std::conditional_t<WIDTH == 64, double, float>;
    ptx::add_if_less(below, 1 << bit, bit_cast<Real>(x), bit_cast<Real>(low));
    ptx::add_if_less(above, 1 << bit, bit_cast<Real>(high), bit_cast<Real>(x));
  }

  // Fills the halves in which a < b, which a NaN never is. -0 may count as less than +0.
  template <class Pair>
  static DEVICE u32 less_in_halves(Pair a, Pair b) {
    if (can_compare<Pair>()) return __hlt2_mask(a, b);
    // The minimum takes the zero in place of a NaN.
    return signs(word_of(__hmin2(__hsub2(a, b), pair_of<Pair>(0u))));
  }

  // The key of +infinity in ascending order.
  static DEVICE Key infinity(const Order& order) {
    if constexpr (WIDTH == 64) return u64{0xfff} << 52;
    return WIDTH == 32 ? 0xff800000 : order.kind == KIND_F16 ? 0xfc00 : 0xff80;
  }

 private:
  // A float's key is its magnitude, inverted if it is below zero, which neither -0 nor a NaN is. Every NaN
  // takes the greatest magnitude. No arithmetic can do that, as PTX leaves open which NaN comes out of it.
  template <int N>
  static DEVICE void convert_singles(const Order& order, u32 (&words)[N]) {
    constexpr u32 MAGNITUDE = LAST / 2;
    const u32 always = order.always;
    const float inverted_below = order.by_magnitude ? -INFINITY : 0;
#pragma unroll
    for (u32& word : words) {
      const float x = __uint_as_float(word);
      word = (word & MAGNITUDE) ^ always;
      ptx::invert_if_less(word, x, inverted_below);
      ptx::replace_if_nan(word, x, MAGNITUDE ^ always);
    }
  }

  template <class Pair, int N>
  static DEVICE void convert_halves(const Order& order, u32 (&words)[N]) {
    constexpr u32 MAGNITUDES = 0x7fff7fff,
                  INFINITIES = std::is_same_v<Pair, __half2> ? 0x7c007c00 : 0x7f807f80;
    const Pair inverted_below = pair_of<Pair>(~MAGNITUDES | (order.by_magnitude ? INFINITIES : 0));
#pragma unroll
    for (u32& word : words) {
      const Pair x = pair_of<Pair>(word);
      const u32 nans =
          can_compare<Pair>() ? __hneu2_mask(x, x) : signs((word & MAGNITUDES) + (MAGNITUDES - INFINITIES));
      word = ((word | nans) & MAGNITUDES) ^ less_in_halves(x, inverted_below) ^ u32(order.always);
    }
  }

  // Cards before sm_90 have no instruction that compares bf16.
  template <class Pair>
  static DEVICE bool can_compare() {
    return built_for(90) || std::is_same_v<Pair, __half2>;
  }

  // Fills each lane with its sign bit.
  static DEVICE Key signs(Key word) {
    if constexpr (WIDTH >= 32) {
      return std::make_signed_t<Key>(word) >> WIDTH - 1;
    } else {
      return ptx::spread_signs<WIDTH>(word);
    }
  }
};

// Defines `<name>_8` to `<name>_64`, each of which calls `body<Bits>(parameters)`.
#define KERNEL_FOR_WIDTH(name, width, Bits, Params, body, ...)                                \
  extern "C" __global__ void __launch_bounds__(__VA_ARGS__) name##_##width(PARAMS Params p) { \
    follow_previous_launch();                                                                 \
    body<Bits>(p);                                                                            \
  }

#define KERNEL_FOR_EACH_WIDTH(name, ...)       \
  KERNEL_FOR_WIDTH(name, 8, u8, __VA_ARGS__)   \
  KERNEL_FOR_WIDTH(name, 16, u16, __VA_ARGS__) \
  KERNEL_FOR_WIDTH(name, 32, u32, __VA_ARGS__) \
  KERNEL_FOR_WIDTH(name, 64, u64, __VA_ARGS__)

// The same, but the body calls follow_previous_launch(), and may prepare before that.
#define EARLY_KERNEL_FOR_WIDTH(name, width, Bits, Params, body, ...) \
  extern "C" __global__ void __launch_bounds__(__VA_ARGS__) name##_##width(PARAMS Params p) { body<Bits>(p); }

#define EARLY_KERNEL_FOR_EACH_WIDTH(name, ...)       \
  EARLY_KERNEL_FOR_WIDTH(name, 8, u8, __VA_ARGS__)   \
  EARLY_KERNEL_FOR_WIDTH(name, 16, u16, __VA_ARGS__) \
  EARLY_KERNEL_FOR_WIDTH(name, 32, u32, __VA_ARGS__) \
  EARLY_KERNEL_FOR_WIDTH(name, 64, u64, __VA_ARGS__)
