// Reading a row of any alignment and strides as 16-byte packets. No load reaches outside the row.
#pragma once

#include "common/keys.cuh"

DEVICE i64 offset_of(const Layout& layout, u64 index) {
  i64 offset = 0;
  u32 dim = 0;
#pragma unroll 1
  for (; dim + 1 < u32(layout.dims); dim++) {
    const auto [rest, digit] = divide(index, layout.extents[dim]);
    offset += digit * layout.strides[dim];
    index = rest;
  }
  return offset + index * layout.strides[dim];
}

DEVICE u64 length_of(const Input& input, u64 row) {
  if (!input.lengths) return input.n;
  const i64 given =
      input.wide_lengths ? global<const i64>(input.lengths)[row] : global<const int>(input.lengths)[row];
  return lesser<u64>(greater<i64>(given, 0), input.n);
}

DEVICE void store_index(u64 indices, bool wide, u64 at, i64 index) {
  if (wide) {
    global<i64>(indices)[at] = index;
  } else {
    global<int>(indices)[at] = index;
  }
}

template <class Bits>
struct Row {
  using K = Keys<Bits>;
  static constexpr u32 LANES = K::LANES;

  u64 address, n;
  // Null if the elements are contiguous.
  const Layout* layout;

  static DEVICE Row of(const Input& input, u64 row) {
    return {input.address + offset_of(input.kept, row), length_of(input, row),
            input.contiguous ? nullptr : &input.reduced};
  }

  DEVICE u64 packets() const { return ceil_div(n, LANES); }
  DEVICE bool is_aligned() const { return !layout && address % 16 == 0; }
  DEVICE u64 address_of(u64 i) const { return address + (layout ? offset_of(*layout, i) : i * sizeof(Bits)); }
  DEVICE Bits operator[](u64 i) const { return *global<const Bits>(address_of(i)); }

  // Up to `length` values from `start`. The row has at most one dimension.
  DEVICE Row stretch(u64 start, u32 length) const {
    return {address + start * (layout ? layout->strides[0] : sizeof(Bits)),
            u32(lesser<u64>(n - lesser(start, n), length)), layout};
  }

  // Asks L2 for a short row.
  DEVICE void prefetch() const {
    if (!layout) prefetch_l2(address, n * sizeof(Bits));
  }

  // Loads the packets number(0), number(1) and so on, which must not fall. Lanes past the row's end are 0.
  template <int N, class Number>
  DEVICE void load(Number number, uint4 (&out)[N]) const {
    const u64 policy = cache_policy(true), whole = n / LANES;
    if (is_aligned() && number(N - 1) < whole) {
#pragma unroll
      for (int i = 0; i < N; i++) out[i] = load_packet(address + number(i) * 16, policy);
      return;
    }
    // An unaligned packet is cut from two aligned ones, unless one of them would stick out of the row.
    const u32 skew = address % 16;
    const auto is_inside = [&](u64 packet) {
      return !layout && (skew ? packet > 0 && packet + 1 < whole : packet < whole);
    };
    constexpr int BATCH = 2;
#pragma unroll
    for (int batch = 0; batch < N; batch += BATCH) {
      uint4 next[BATCH];
#pragma unroll
      for (int i = batch; i < batch + BATCH; i++) {
        out[i] = next[i - batch] = uint4{};
        if (is_inside(number(i))) {
          out[i] = load_packet(address - skew + number(i) * 16, policy);
          if (skew) next[i - batch] = load_packet(address - skew + number(i) * 16 + 16, policy);
        }
      }
      if (skew) {
#pragma unroll
        for (int i = batch; i < batch + BATCH; i++) out[i] = cut(out[i], next[i - batch], skew);
      }
    }
#pragma unroll
    for (int i = 0; i < N; i++) {
      if (!is_inside(number(i)) && number(i) * LANES < n) out[i] = gather(number(i));
    }
  }

  // As `load`, but gives keys, with LAST past the row's end.
  template <int N, class Number>
  DEVICE void load_keys(const Order& order, Number number, uint4 (&out)[N]) const {
    load(number, out);
    K::convert(order, out);
    if (number(N - 1) < n / LANES) return;
#pragma unroll
    for (int i = 0; i < N; i++) {
      const u64 start = number(i) * LANES;
      K::pad(out[i], start < n ? lesser<u64>(n - start, LANES) : 0);
    }
  }

 private:
  static DEVICE uint4 cut(const uint4& a, const uint4& b, u32 skew) {
    u32 w[8] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
#pragma unroll
    for (int i = 0; i < 6; i++) w[i] = skew & 8 ? w[i + 2] : w[i];
#pragma unroll
    for (int i = 0; i < 5 && sizeof(Bits) < 8; i++) w[i] = skew & 4 ? w[i + 1] : w[i];
#pragma unroll
    for (int i = 0; i < 4 && sizeof(Bits) < 4; i++) w[i] = __funnelshift_r(w[i], w[i + 1], skew * 8);
    return {w[0], w[1], w[2], w[3]};
  }

  // Shifts the values in from the last to the first. A rolled loop keeps this rare path short.
  DEVICE uint4 gather(u64 packet) const {
    u64 low = 0, high = 0;
#pragma unroll 1
    for (u64 i = lesser(n, (packet + 1) * LANES); i-- > packet * LANES;) {
      high = K::WIDTH == 64 ? low : high << K::WIDTH % 64 | low >> (64 - K::WIDTH) % 64;
      low = (K::WIDTH == 64 ? 0 : low << K::WIDTH % 64) | (*this)[i];
    }
    return {u32(low), u32(low >> 32), u32(high), u32(high >> 32)};
  }
};
