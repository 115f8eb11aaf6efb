// The values of a row that may be among its top k. The bracket kernel keeps those of each tile, in their
// order, so that top-k need not read the row again. A tile with more than there is room for is only counted.
#pragma once

#include "select/sweep.cuh"

template <class Bits>
struct Survivors {
  using T = Tile<Bits>;

  const SurvivorTable& table;
  const u64 row;

  // They are not if the bracket missed.
  DEVICE u8& are_enough() const { return global<u8>(table.counts)[row * (1 + table.tiles)]; }
  DEVICE u8& count(u32 tile) const { return (&are_enough())[1 + tile]; }
  DEVICE Bits* values(u32 tile) const { return global<Bits>(table.values) + first_slot(tile); }
  // Within the tile.
  DEVICE u16* places(u32 tile) const { return global<u16>(table.places) + first_slot(tile); }

  // A whole warp calls it, with a queue for MOST_SURVIVORS.
  DEVICE void keep(u32 number, const T& tile, const typename T::Mask mask, u16* queue) const {
    const u32 total = warp_sum(count_bits(mask));
    if (lane_id() == 0) count(number) = lesser(total, 255u);
    if (total == 0 || total > u32(table.room)) return;
    // A byte counts for each of the warp's loads. A product with this adds up the bytes before each.
    constexpr u64 EARLIER = 0x0101010101010100;
    u64 mine = 0;
#pragma unroll
    for (u32 i = 0; i < T::PACKETS; i++) mine |= u64{count_bits(mask & T::packet_mask(i))} << 8 * i;
    const u64 before = u64{warp_sum_before(u32(mine >> 32))} << 32 | warp_sum_before(u32(mine));
    const u64 others = before + (__shfl_sync(ALL_LANES, before + mine, 31) - mine) * EARLIER;
    for (auto rest = mask; rest;) {
      const u32 bit = pop_top_bit(rest), value = T::value_at(bit);
      const u32 slot = u8(others >> value / T::K::LANES * 8) + count_bits(mask & T::first_values(value));
      queue[slot] = T::place_of(bit, lane_id());
    }
    __syncwarp();
    // L2 would have to read the rest of a sector that is written in part.
    const Bits* const stage = reinterpret_cast<const Bits*>(tile.packets - lane_id());
#pragma unroll 1
    for (u32 slot = lane_id(); slot < ceil_div(total, 16) * 16; slot += 32) {
      const u32 place = queue[lesser(slot, total - 1)];
      values(number)[slot] = stage[place];
      places(number)[slot] = place;
    }
    __syncwarp();
  }

 private:
  DEVICE u64 first_slot(u32 tile) const {
    return row * table.tiles * table.room + u64{tile} * u32(table.room);
  }
};
