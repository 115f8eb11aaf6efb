// Short lists of a row's elements in shared memory.
#pragma once

#include "common/device.cuh"

// No two of a row are equal.
template <class Key, class Index>
struct alignas(2 * sizeof(Key)) ElementOf {
  Index index;
  Key key;

  static DEVICE ElementOf of(Key key, Index index) { return {index, key}; }

  DEVICE bool precedes(const ElementOf& other) const {
    if constexpr (sizeof(Key) == 4) return bit_cast<u64>(*this) < bit_cast<u64>(other);
    return key < other.key || (key == other.key && index < other.index);
  }
};

// How many of the first `count` numbers pass a test, which no number passes after one has failed.
template <class Test>
DEVICE u32 count_passing(u32 count, Test test) {
  u32 passed = 0;
#pragma unroll 1
  for (u32 step = (1u << bit_width(count)) / 2; step; step /= 2) {
    const u32 tried = lesser(passed + step, count);
    passed = test(tried - 1) ? tried : passed;
  }
  return passed;
}

// How many of `count` sorted keys are below `key`.
template <class Key, class KeyAt>
DEVICE u32 count_below(u32 count, Key key, KeyAt key_at) {
  return count_passing(count, [&](u32 i) { return key_at(i) < key; });
}

// An element finds its place in a run of 32 by counting, and then in ever longer runs by searching the other
// half. Returns which of the two lists holds the result. A barrier must come before it, and it ends with one.
template <class G, class Element>
DEVICE const Element* sort_elements(const G& group, Element* from, Element* to, u32 count) {
#pragma unroll 1
  for (u32 i = group.rank(); i < count; i += group.size) {
    const Element mine = from[i];
    const u32 first = i & ~31, end = lesser(first + 32, count);
    u32 place = first;
#pragma unroll 8
    for (u32 other = first; other < end; other++) place += from[other].precedes(mine);
    to[place] = mine;
  }
  group.sync();
#pragma unroll 1
  for (u32 run = 32; run < count; run *= 2) {
    Element* const runs = to;
    to = from;
    from = runs;
#pragma unroll 1
    for (u32 i = group.rank(); i < count; i += group.size) {
      const Element mine = from[i];
      const u32 other = i & -run ^ run, others = lesser(count - lesser(other, count), run);
      to[(i & ~run) + count_passing(others, [&](u32 j) { return from[other + j].precedes(mine); })] = mine;
    }
    group.sync();
  }
  return to;
}
