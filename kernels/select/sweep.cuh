// A warp's pass over its tiles of a row. Nearly every value lies outside the ranges of interest, so each
// costs only a comparison with their ends. The few that may lie inside are then picked up one by one.
#pragma once

#include "common/group.cuh"
#include "common/row.cuh"
#include "params/select.h"

// A thread's packets of one tile, with a bit of a mask for each value.
template <class Bits>
struct Tile {
  using K = Keys<Bits>;
  using Key = typename K::Key;
  static constexpr u32 PACKETS = K::WIDTH == 8 ? 4 : STAGE_BYTES / 16, VALUES = PACKETS * K::LANES;
  static constexpr u32 WARP_VALUES = 32 * VALUES;
  using Mask = std::conditional_t<(VALUES > 32), u64, u32>;
  static constexpr Mask ALL = ~Mask{0} >> 8 * sizeof(Mask) - VALUES;

  uint4 packets[PACKETS];

  // Which of the thread's values a bit stands for. Pairs of 16-bit values are compared at once, and their
  // bits end up 16 apart.
  static constexpr DEVICE u32 value_at(u32 bit) {
    return K::WIDTH == 16 ? (bit & 32) | (bit & 15) << 1 | (bit >> 4 & 1) : bit;
  }

  // The place of that value within the warp's tile.
  static DEVICE u32 place_of(u32 bit) {
    return (value_at(bit) / K::LANES * 32 + lane_id()) * K::LANES + value_at(bit) % K::LANES;
  }

  // Marks the values that are below the range, and those above it. A NaN is neither.
  DEVICE void classify(const Order& order, Range<Key> range, Mask& below, Mask& above) const {
    below = above = 0;
    if constexpr (K::WIDTH == 16 || K::WIDTH == 32) {
      if (K::is_float(order) && !order.by_magnitude && range.low != K::LAST) {
        // The sign of a difference is the comparison, and floating-point units are idle here. An end that
        // is no value's key comes out as NaN, which marks nothing. The low end's zero must be -0.
        constexpr u32 SIGN = K::LAST / 2 + 1;
        const u32 low = range.low == SIGN ? SIGN : K::bits(order, range.low),
                  high = K::bits(order, range.high);
        if constexpr (K::WIDTH == 32) {
#pragma unroll
          for (int i = VALUES - 1; i >= 0; i--) {
            const float x = __uint_as_float(word(i));
            below = __funnelshift_l(__float_as_uint(__fsub_rn(x, __uint_as_float(low))), below, 1);
            above = __funnelshift_l(__float_as_uint(__fsub_rn(__uint_as_float(high), x)), above, 1);
          }
        } else if (order.kind == KIND_F16) {
          classify_pairs<__half2>(low, high, below, above);
        } else {
          classify_pairs<__nv_bfloat162>(low, high, below, above);
        }
        return;
      }
    }
    Tile keys = *this;
    K::convert(order, keys.packets);
    // With these, one test finds the keys above the range that are not NaN.
    const Key last = K::is_float(order) ? K::LAST - 1 : K::LAST, beyond = last - lesser(range.high, last);
#pragma unroll
    for (int bit = 0; bit < VALUES; bit++) {
      const Key key = K::lane(keys.packets[value_at(bit) / K::LANES], value_at(bit) % K::LANES);
      if (key < range.low) below |= Mask{1} << bit;
      if (last - key < beyond) above |= Mask{1} << bit;
    }
  }

  DEVICE bool has_nan(const Order& order) const {
    if (!K::is_float(order)) return false;
    Tile keys = *this;
    K::convert(order, keys.packets);
    Key greatest = 0;
#pragma unroll
    for (int i = 0; i < PACKETS; i++) greatest = greater(greatest, K::greatest(keys.packets[i]));
    return greatest == K::LAST;
  }

 private:
  DEVICE u32 word(int i) const { return Keys<u32>::lane(packets[i / 4], i % 4); }

  template <class Pair>
  DEVICE void classify_pairs(u32 low, u32 high, Mask& below, Mask& above) const {
    const Pair lows = bit_cast<Pair>(low * 0x10001), highs = bit_cast<Pair>(high * 0x10001);
    u32 under[2] = {}, over[2] = {};
#pragma unroll
    for (int i = 0; i < 32; i++) {
      const Pair x = bit_cast<Pair>(word(i));
      under[i / 16] = under[i / 16] >> 1 | (bit_cast<u32>(__hsub2(x, lows)) & 0x80008000);
      over[i / 16] = over[i / 16] >> 1 | (bit_cast<u32>(__hsub2(highs, x)) & 0x80008000);
    }
    below = u64{under[1]} << 32 | under[0];
    above = u64{over[1]} << 32 | over[0];
  }
};

// Takes tiles first, first + step, and so on. pick(tile, mask of the values that exist, the tile's turn)
// returns a mask of values. The whole warp then calls take(has one, bits, position) until each lane has had
// its own. A position counts the values that the warp has passed.
template <class Bits, class Pick, class Take>
DEVICE void sweep(const Row<Bits>& row, u32 first, u32 step, Pick pick, Take take) {
  using T = Tile<Bits>;
  uint4* const stage = dynamic_shared + warp_id() * 32 * (STAGE_BYTES / 16);
  T tile;
  u64 start = u64{first} * T::WARP_VALUES;
  const auto load = [&] { row.template load<true>(start / T::K::LANES + lane_id(), 32, tile.packets); };
  typename T::Mask picked = 0;
  // A turn's loads are under way while the previous turn's values are taken.
  for (u32 turn = 0;; turn++) {
    if (start < row.n) load();
    while (__any_sync(ALL_LANES, picked != 0)) {
      const bool live = picked != 0;
      const u32 place = T::place_of(live ? pop_bit(picked) : 0);
      take(live, reinterpret_cast<const Bits*>(stage)[place], (turn - 1) * T::WARP_VALUES + place);
    }
    if (start >= row.n) return;
    typename T::Mask exists = T::ALL;
    if (row.n - start < T::WARP_VALUES) {
#pragma unroll
      for (u32 bit = 0; bit < T::VALUES; bit++) {
        if (T::place_of(bit) >= u32(row.n - start)) exists ^= typename T::Mask{1} << bit;
      }
    }
    picked = pick(tile, exists, turn);
#pragma unroll
    for (int i = 0; i < T::PACKETS; i++) stage[i * 32 + lane_id()] = tile.packets[i];
    start += u64{step} * T::WARP_VALUES;
  }
}
