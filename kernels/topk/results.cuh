// Where top-k's results go. In top-k's order the best value has the least key.
#pragma once

#include "common/row.cuh"
#include "params/topk.h"

template <class Bits>
class RowResults {
  using K = Keys<Bits>;
  const Results& results;
  const Order& order;
  const Row<Bits>& row;
  u64 first;

  DEVICE void store(u64 place, Bits bits, i64 index) const {
    const u64 at = first + place * results.inner.value;
    if (results.values) global<Bits>(results.values)[at] = bits;
    if (results.indices) store_index(results.indices, results.wide_indices, at, index);
  }

 public:
  DEVICE RowResults(const Results& results, const Order& order, const Row<Bits>& row, u64 number)
      : results(results), order(order), row(row), first(number * results.k) {
    if (results.inner.value > 1) {
      const auto [outer, inner] = divide(number, results.inner);
      first = outer * results.k * results.inner.value + inner;
    }
  }

  DEVICE void write(u64 place, typename K::Key key, u64 index) const {
    store(place, results.values && K::is_ambiguous(order, key) ? row[index] : K::bits(order, key), index);
  }

  // Fills the places that a short row leaves. This thread takes every `step`-th, from `mine`.
  DEVICE void pad(u64 mine, u64 step) const {
    for (u64 place = row.n + mine; place < results.k; place += step) store(place, 0, -1);
  }
};
