// A row's marks: a bit for each packet, from the aligned one that holds its first value. The bracket kernel
// sets those that may hold one of the top k, and the filter reads them.
#pragma once

#include "common/row.cuh"

struct Marks {
  u64 address;

  DEVICE Marks(const MarkTable& table, u64 row) : address(table.address + row * table.pitch) {}

  // They are not if the bracket missed.
  DEVICE u32& are_enough() const { return *global<u32>(address); }
  DEVICE u32* words() const { return global<u32>(address) + 1; }

  // Of the row's own 32 packets from `first`, a multiple of 32. Each of an unaligned row's lies across two.
  template <class Bits>
  DEVICE u32 of_packets(const Row<Bits>& row, u64 first) const {
    const u32 lead = row.layout ? 0 : row.address % 16 / sizeof(Bits), marked = __ldcg(words() + first / 32);
    if (lead == 0) return marked;
    const u32 next = (first + 32) * row.LANES < row.n + lead ? __ldcg(words() + first / 32 + 1) : 0;
    return marked | __funnelshift_r(marked, next, 1);
  }
};
