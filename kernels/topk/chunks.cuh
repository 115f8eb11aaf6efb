// The best key of each chunk of a row. The k best values lie in the k best chunks, if ties go to the earlier
// chunk, so only those are read again. The same step, repeated, shortens a very long row level by level.
#pragma once

#include "common/group.cuh"
#include "common/row.cuh"
#include "params/topk.h"

// Level `depth` of a row, where level 0 is the row itself.
template <class Bits>
DEVICE Row<Bits> level_of(const Level* levels, u32 depth, Row<Bits> row, u64 number) {
#pragma unroll 1
  for (u32 i = 0; i < depth; i++) {
    row = {levels[i].address + number * levels[i].pitch,
           row.n + (u64{1} << levels[i].log_chunk) - 1 >> levels[i].log_chunk, nullptr};
  }
  return row;
}

// Levels above the row hold keys already.
DEVICE Order order_at(const Input& input, u32 depth) { return depth == 0 ? input.order : Order{}; }

// Sets best[i] to the best key of packet i. Of float32 it first finds the best value, and makes only its key.
template <class Bits, int N>
DEVICE void best_of_packets(const Order& order, uint4 (&packets)[N], typename Keys<Bits>::Key (&best)[N]) {
  using K = Keys<Bits>;
  if (K::WIDTH != 32 || order.kind != KIND_F32 || order.by_magnitude) {
    K::convert(order, packets);
#pragma unroll
    for (int i = 0; i < N; i++) best[i] = K::least(packets[i]);
    return;
  }
  const auto reduce = [&](auto better_of) {
#pragma unroll
    for (int i = 0; i < N; i++) {
      const auto [a, b, c, d] = bit_cast<float4>(packets[i]);
      best[i] = __float_as_uint(better_of(a, b, c, d));
    }
  };
  // Both min and max pass over a NaN, which ranks above every number.
  const bool is_descending = order.always & 1;
  if (is_descending) {
    reduce([](float a, float b, float c, float d) {
      return (a != a) | (b != b) | (c != c) | (d != d) ? NAN : max(max(a, b), max(c, d));
    });
  } else {
    reduce([](float a, float b, float c, float d) { return min(min(a, b), min(c, d)); });
  }
  K::convert_words(order, best);
}

// The packets were loaded from `skew` bytes too early, so each starts with the end of the one before. This
// moves those bytes into their own chunks, though not in order. `after` is the packet that follows the tile.
template <int N>
DEVICE void return_to_chunks(uint4 (&packets)[N], const uint4& after, u32 skew, u32 chunk_packets) {
  // In a chunk of whole loads, only those of a load's first packet can be astray.
  const bool all_move = chunk_packets < 32;
  uint4 kept{};
  Keys<u8>::pad(kept, all_move || lane_id() == 0 ? skew : 0);
  const auto blend = [&](u32 uint4::* word) {
#pragma unroll
    for (int i = 0; i < N; i++) {
      u32& own = packets[i].*word;
      u32 next = (i + 1 < N ? packets[i + 1] : after).*word;
      if (all_move) next = __shfl_sync(ALL_LANES, lane_id() == 0 ? next : own, (lane_id() + 1) % 32);
      own = (own & kept.*word) | (next & ~(kept.*word));
    }
  };
  blend(&uint4::x);
  if (skew > 4) blend(&uint4::y);
  if (skew > 8) blend(&uint4::z);
  if (skew > 12) blend(&uint4::w);
}

// Lane l has the best key of a tile's packet 32 * i + l in best[i]. This calls store(first packet, key) for
// each chunk, in one lane.
template <int N, class Key, class Store>
DEVICE void store_chunks(Key (&best)[N], u32 log_packets, Store store) {
  const u32 packets = 1 << log_packets, lanes = lesser(packets, 32u), sharers = lesser<u32>(packets, N);
  // Two lanes of a chunk split their loads between them, so each step needs half as many shuffles as the
  // last.
#pragma unroll
  for (int distance = 1; distance < N; distance *= 2) {
    if (distance >= packets) continue;
    const bool takes_odd = lane_id() & distance;
#pragma unroll
    for (int i = 0; i < N / 2 / distance; i++) {
      const Key even = best[2 * i], odd = best[2 * i + 1];
      best[i] = lesser(takes_odd ? odd : even, __shfl_xor_sync(ALL_LANES, takes_odd ? even : odd, distance));
    }
  }
  // Now best[i] is of load sharers * i + l % sharers. A longer chunk has more lanes, and then more loads.
  const auto join = [&](u32 distance) {
    best[0] = lesser(best[0], __shfl_xor_sync(ALL_LANES, best[0], distance));
  };
#pragma unroll
  for (int distance = N; distance < 32; distance *= 2) {
    if (distance < packets) join(distance);
  }
#pragma unroll
  for (int distance = 1; distance < N; distance *= 2) {
    if (32 * distance < packets) join(distance);
  }
  const u32 member = lane_id() & lanes - 1, first = 32 * member + lane_id() - member;
  if (member >= sharers || first & packets - 1) return;
#pragma unroll
  for (int i = 0; i < N; i++) {
    if (i * sharers < N) store(first + 32 * sharers * i, best[i]);
  }
}

// A warp takes a tile of 32 * N packets, and calls store(chunk, key) for its chunks of at most as many.
// `cached` says whether L2 should keep them for the second read.
template <int N, class Bits, class Store>
DEVICE void best_of_chunks(const Row<Bits>& row, const Order& order, u32 log_chunk, u64 tile, bool cached,
                           Store store) {
  using K = Keys<Bits>;
  const u32 log_packets = log_chunk - bit_width(K::LANES - 1), packets = 1 << log_packets;
  const u64 first = tile * (32 * N) + lane_id();
  typename K::Key best[N];
  // The aligned packets that cover the tile must lie within the row.
  const u32 skew = row.address % 16;
  const bool is_inside = (tile > 0 || skew == 0) && (tile + 1) * (32 * N) + (skew != 0) <= row.n / K::LANES;
  if (!row.layout && is_inside) {
    const u64 address = row.address - skew + first * 16, policy = cache_policy(cached);
    uint4 values[N], after{};
#pragma unroll
    for (int i = 0; i < N; i++) values[i] = load_packet(address + i * 512, policy);
    if (skew) {
      if (lane_id() == 0) after = load_packet(address + N * 512, policy);
      return_to_chunks(values, after, skew, packets);
    }
    best_of_packets<Bits>(order, values, best);
  } else {
    // An unaligned packet takes two loads, so there are registers for fewer.
#pragma unroll 1
    for (u32 pair = 0; pair < N; pair += 2) {
      uint4 keys[2];
      row.load_keys(order, [&](u32 i) { return first + pair * 32 + i * 32; }, keys);
#pragma unroll
      for (int i = 0; i + 2 < N; i++) best[i] = best[i + 2];
      best[N - 2] = K::least(keys[0]);
      best[N - 1] = K::least(keys[1]);
    }
  }
  store_chunks(best, log_packets, [&](u32 packet, typename K::Key key) {
    const u64 start = tile * (32 * N) + packet;
    if (start * K::LANES < row.n) store(start >> log_packets, key);
  });
}
