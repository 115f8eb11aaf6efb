// A block reads many keys, with several loads in flight for each thread.
#pragma once

#include "filter/windows.cuh"

// Turns elements into keys.
template <class Bits, class Key, int N>
DEVICE void make_keys(const Windows& w, Key (&keys)[N]) {
  Keys<Bits>::convert_words(w.order, keys);
#pragma unroll
  for (Key& key : keys) key = Bits(key);
}

// Loads keys[i] from address_of(i), or the constant's if that is 0.
template <class Key, int N, class AddressOf>
DEVICE void load_keys(const Windows& w, Key (&keys)[N], AddressOf address_of) {
  u64 addresses[N];
#pragma unroll
  for (int i = 0; i < N; i++) addresses[i] = address_of(i);
  Elements<Key>::with_bits(w, [&](auto bits) {
#pragma unroll
    for (int i = 0; i < N; i++) keys[i] = load_bits<decltype(bits)>(w, addresses[i]);
    make_keys<decltype(bits)>(w, keys);
  });
}

// Shares out so many places to the threads, each of which calls visit(key, place).
template <class Key, class AddressOf, class Visit>
DEVICE void visit_keys(const Windows& w, u32 count, AddressOf address_of, Visit visit) {
  constexpr int BATCH = 4;
#pragma unroll 1
  for (u32 place = threadIdx.x; place < count; place += BATCH * blockDim.x) {
    Key keys[BATCH];
    load_keys(w, keys, [&](int i) { return address_of(lesser(place + i * blockDim.x, count - 1)); });
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      if (place + i * blockDim.x < count) visit(keys[i], place + i * blockDim.x);
    }
  }
}

// Coordinates whose elements are evenly spaced: up to an end of the axis or of its image beyond the ends.
struct Piece {
  // Of the first, or -1 for the constant.
  i64 source;
  int direction;
  u32 length;
};

DEVICE Piece piece_at(const WindowAxis& axis, i64 at) {
  constexpr u64 LONG = 1 << 30;
  const u64 extent = axis.extent.value;
  if (u64(at) < extent) return {at, 1, u32(lesser(extent - at, LONG))};
  const i64 source = source_of(axis, at);
  if (axis.border == BORDER_CONSTANT || axis.border == BORDER_NEAREST)
    return {source, 0, u32(at < 0 ? -at : LONG)};
  const i64 step = source_of(axis, at + 1) - source;
  if (step != 1 && step != -1) return {source, 0, 1};
  return {source, int(step), u32(lesser<u64>(step > 0 ? extent - source : source + 1, LONG))};
}

// A thread reads `total` keys, from the coordinate `at` on and `step` apart. `line` is the address of
// coordinate 0, or 0 for the constant. It calls visit(keys, their count, the number before) for each run.
template <class Key, class Visit>
DEVICE void visit_along(const Windows& w, const WindowAxis& axis, u64 line, i64 at, u32 step, u32 total,
                        Visit visit) {
  constexpr u32 RUN = RUN_BYTES / sizeof(Key);
#pragma unroll 1
  for (u32 done = 0; done < total;) {
    const Piece piece = piece_at(axis, at + done * step);
    const u32 end = lesser(done + ceil_div(piece.length, step), total);
    const bool is_constant = !line || piece.source < 0;
    const i64 stride = axis.stride * (piece.direction * int(step));
    u64 address = line + piece.source * axis.stride;
#pragma unroll 1
    while (done < end) {
      const u32 count = lesser(end - done, RUN), loads = is_constant ? 0 : count;
      Key keys[RUN];
      Elements<Key>::with_bits(w, [&](auto bits) {
        using Bits = decltype(bits);
#pragma unroll
        for (int i = 0; i < RUN; i++, address += stride)
          keys[i] = i < loads ? *global<const Bits>(address) : Bits(w.fill);
        make_keys<Bits>(w, keys);
      });
      visit(keys, count, done);
      done += count;
    }
  }
}

// A bit for each of the first `count` keys that passes a test.
template <class Key, int N, class Test>
DEVICE u32 mark_keys(const Key (&keys)[N], u32 count, Test test) {
  u32 marks = 0;
#pragma unroll
  for (int i = 0; i < N; i++) {
    if (test(keys[i])) marks |= 1 << i;
  }
  return marks & (1 << count) - 1;
}

// The same for those from `low` to `high`.
template <class Key, int N>
DEVICE u32 mark_range(const Key (&keys)[N], u32 count, Key low, Key high) {
  return mark_keys(keys, count, [&](Key key) { return key - low <= high - low; });
}

// Calls act(i, keys[i]) for each bit of the marks, from the lowest.
template <class Key, int N, class Act>
DEVICE void each_marked(const Key (&keys)[N], u32 marks, Act act) {
#pragma unroll
  for (int i = 0; i < N; i++) {
    if (marks >> i & 1) act(i, keys[i]);
  }
}
