// Where top-k's results go. In top-k's order the best value has the least key.
#pragma once

#include "common/row.cuh"
#include "params/topk.h"

template <class Bits>
class RowResults {
  using K = Keys<Bits>;
  const Results& results;
  const Order& order;
  const Row<Bits> row;
  u64 number, first;

 public:
  DEVICE RowResults(const Results& results, const Order& order, const Row<Bits>& row, u64 number)
      : results(results), order(order), row(row), number(number), first(number * results.k) {
    if (results.inner.value > 1) {
      const auto [outer, inner] = divide(number, results.inner);
      first = outer * results.k * results.inner.value + inner;
    }
  }

  DEVICE void store(u64 place, Bits bits, i64 index) const {
    const u64 at = first + place * results.inner.value;
    if (results.values) global<Bits>(results.values)[at] = bits;
    if (results.indices) store_index(results.indices, results.wide_indices, at, index);
  }

  // Stores value(i) and index(i) at every `step`-th place i, from `mine` to `end`.
  template <class Value, class Index>
  DEVICE void store_all(u32 mine, u32 step, u32 end, Value value, Index index) const {
    const u32 index_size = results.wide_indices ? 8 : 4;
    const u64 at = first + mine * results.inner.value, stride = step * results.inner.value;
    u64 to_value = results.values + at * sizeof(Bits), to_index = results.indices + at * index_size;
#pragma unroll 1
    for (u32 i = mine; i < end;
         i += step, to_value += stride * sizeof(Bits), to_index += stride * index_size) {
      const Bits bits = value(i);
      const i64 place_in_row = index(i);
      if (results.values) *global<Bits>(to_value) = bits;
      if (results.indices) store_index(to_index, results.wide_indices, 0, place_in_row);
    }
  }

  DEVICE void write(u64 place, typename K::Key key, u64 index) const {
    store(place, results.values && K::is_ambiguous(order, key) ? row[index] : K::bits(order, key), index);
  }

  // Results that are yet to be sorted wait in the entries.
  DEVICE void keep(const Entries& entries, u64 place, typename K::Key key, u64 index) const {
    global<Bits>(entries.keys)[number * results.k + place] = key;
    store_index(entries.indices, entries.wide, number * results.k + place, index);
  }

  // Fills the places that a short row leaves. This thread takes every `step`-th, from `mine`.
  DEVICE void pad(u64 mine, u64 step) const {
#pragma unroll 1
    for (u64 place = row.n + mine; place < results.k; place += step) store(place, 0, -1);
  }
};
