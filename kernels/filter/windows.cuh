// What the rank filters share: where a window's values lie, which rank is wanted, and how a result is
// written.
#pragma once

#include "common/keys.cuh"
#include "params/filter.h"

// The coordinate that stands in for one beyond an axis's ends, or -1 for the constant.
DEVICE i64 fold(i64 at, i64 extent, u32 border) {
  if (border == BORDER_CONSTANT) return -1;
  if (border == BORDER_NEAREST) return at < 0 ? 0 : extent - 1;
  i64 period = extent;
  if (border == BORDER_REFLECT) period = 2 * extent;
  if (border == BORDER_MIRROR) period = greater<i64>(2 * extent - 2, 1);
  if (at < 0) at += period;
  if (at >= period) at -= period;
  // Only an axis shorter than a window or a tile is still not reached, so 32 bits do.
  if (at < 0 || at >= period) at = (int(at) % int(period) + int(period)) % int(period);
  return at < extent ? at : period - at - (border == BORDER_REFLECT);
}

// The same, for code that has it in many places and seldom runs it.
__device__ __noinline__ inline i64 fold_apart(i64 at, i64 extent, u32 border) {
  return fold(at, extent, border);
}

// The coordinate of the element that a window sees at `at`, or -1 for the constant.
DEVICE i64 source_of(const WindowAxis& axis, i64 at) {
  return u64(at) < axis.extent.value ? at : fold_apart(at, axis.extent.value, axis.border);
}

// Moves an address along an axis. Address 0 stands for the constant.
DEVICE u64 step_along(u64 address, const WindowAxis& axis, i64 at) {
  const i64 source = source_of(axis, at);
  return address && source >= 0 ? address + source * axis.stride : 0;
}

// The first element of an image: its address in the input, and its index in the output.
struct Image {
  u64 input, output;
};

DEVICE Image image_at(const Windows& w, u64 number) {
  Image image{w.input, 0};
#pragma unroll 1
  for (u32 i = 0; i < w.batch_count; i++) {
    const Division split = divide(number, w.batch[i].extent);
    image.input += split.remainder * w.batch[i].stride;
    image.output += split.remainder * w.batch[i].output_stride.value;
    number = split.quotient;
  }
  return image;
}

// A tile's image, and the coordinates of its first output.
struct TileCorner {
  Image image;
  i64 at[3];
};

DEVICE TileCorner corner_of(const Windows& w, const TileGrid& grid, u64 tile, u32 width, u32 height,
                            u32 depth) {
  const Division x = divide(tile, grid.along[0]);
  const Division y = divide(x.quotient, grid.along[1]);
  const Division z = divide(y.quotient, grid.along[2]);
  return {image_at(w, z.quotient),
          {i64(x.remainder * width), i64(y.remainder * height), i64(z.remainder * depth)}};
}

// The rank among a window's `present` values that is in proportion to the one among all.
DEVICE u32 rank_among(const Windows& w, u32 present) {
  if (present == w.count) return w.rank;
  if (w.rank == w.count / 2) return present / 2;
  return u64{present} * (2 * w.rank + 1) / (2 * w.count);
}

template <class Bits>
DEVICE Bits load_bits(const Windows& w, u64 address) {
  return address ? *global<const Bits>(address) : Bits(w.fill);
}

template <class Bits>
DEVICE Bits bits_of_key(const Windows& w, typename Keys<Bits>::Key key) {
  return Keys<Bits>::bits(w.order, lesser<typename Keys<Bits>::Key>(key, Bits(w.last_key)));
}

// Elements of a width that is known only at run time. Key is u64 for 64 bits, and u32 for all others.
template <class Key>
struct Elements {
  // Calls `act` with a value of the elements' unsigned type.
  template <class Act>
  static DEVICE auto with_bits(const Windows& w, Act act) {
    if constexpr (sizeof(Key) == 8) {
      return act(u64{});
    } else {
      if (w.element_bytes == 4) return act(u32{});
      return w.element_bytes == 2 ? act(u16{}) : act(u8{});
    }
  }

  static DEVICE Key raw(const Windows& w, u64 address) {
    return with_bits(w, [&](auto bits) -> Key { return load_bits<decltype(bits)>(w, address); });
  }

  static DEVICE Key key(const Windows& w, Key raw) {
    return with_bits(w, [&](auto bits) -> Key { return Keys<decltype(bits)>::of(w.order, raw); });
  }

  static DEVICE Key load(const Windows& w, u64 address) { return key(w, raw(w, address)); }

  // NaN's key, if the elements are floats.
  static DEVICE Key last(const Windows& w) { return ~Key{0} >> 8 * (sizeof(Key) - w.element_bytes); }

  static DEVICE bool is_skipped(const Windows& w, Key key) { return w.skips_nan && key == last(w); }

  static DEVICE void store(const Windows& w, u64 array, u64 index, Key key) {
    with_bits(w, [&](auto bits) {
      using Bits = decltype(bits);
      global<Bits>(array)[index] = bits_of_key<Bits>(w, key);
    });
  }

  static DEVICE void store(const Windows& w, u64 index, Key key) { store(w, w.output, index, key); }

  // Writes a moving median, from the two middles of `present` values.
  static DEVICE void store_mean(const Windows& w, u64 index, Key lower, Key upper, u32 present) {
    const double a = number(w, lower), b = number(w, upper), sum = a + b;
    const double mean = present < w.min_count ? NAN : (isinf(sum) ? a / 2 + b / 2 : sum / 2);
    if (w.order.kind == KIND_F16) return store_float<u16>(w, index, __half_as_ushort(__double2half(mean)));
    if (w.order.kind == KIND_BF16) {
      return store_float<u16>(w, index, __bfloat16_as_ushort(__double2bfloat16(mean)));
    }
    if (w.order.kind == KIND_F32) return store_float<u32>(w, index, __float_as_uint(float(mean)));
    const u64 bits = mean == 0 ? 0 : bit_cast<u64>(mean);
    global<u64>(w.output)[index] = mean == mean ? bits : u64{0x7ff8} << 48;
  }

 private:
  // The way through its key leaves one zero and one NaN.
  template <class Bits>
  static DEVICE void store_float(const Windows& w, u64 index, Bits bits) {
    global<Bits>(w.output)[index] = bits_of_key<Bits>(w, Keys<Bits>::of(w.order, bits));
  }

  static DEVICE double number(const Windows& w, Key key) {
    if (w.order.kind == KIND_F16) return __half2float(__ushort_as_half(Keys<u16>::bits(w.order, key)));
    if (w.order.kind == KIND_BF16) return __uint_as_float(u32{Keys<u16>::bits(w.order, key)} << 16);
    if (w.order.kind == KIND_F32) return __uint_as_float(Keys<u32>::bits(w.order, key));
    if (w.order.kind == KIND_F64) return bit_cast<double>(Keys<u64>::bits(w.order, key));
    const u64 key_of_zero = w.order.always & last(w);
    return key_of_zero ? double(i64(key - key_of_zero)) : double(key);
  }
};

// Defines `<name>_32`, for elements of up to 32 bits, and `<name>_64`. Each calls `body<Key>(parameters)`.
#define KERNEL_FOR_EACH_KEY(name, ...)         \
  KERNEL_FOR_WIDTH(name, 32, u32, __VA_ARGS__) \
  KERNEL_FOR_WIDTH(name, 64, u64, __VA_ARGS__)
