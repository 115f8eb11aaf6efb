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

// A warp takes a tile of 32 * N packets, and calls store(chunk, key) for its chunks of at most as many.
// `cached` says whether L2 should keep them for the second read.
template <int N, class Bits, class Store>
DEVICE void best_of_chunks(const Row<Bits>& row, const Order& order, u32 log_chunk, u64 tile, bool cached,
                           Store store) {
  using K = Keys<Bits>;
  const u32 log_packets = log_chunk - bit_width(K::LANES - 1), packets = 1 << log_packets;
  const u64 first = tile * (32 * N) + lane_id();
  typename K::Key best[N];
  if (row.is_aligned() && (tile + 1) * (32 * N) <= row.n / K::LANES) {
    uint4 keys[N];
#pragma unroll
    for (int i = 0; i < N; i++)
      keys[i] = load_packet(row.address + first * 16 + i * 512, cache_policy(cached));
    K::convert(order, keys);
#pragma unroll
    for (int i = 0; i < N; i++) best[i] = K::least(keys[i]);
  } else {
    // An unaligned packet takes two loads, so there are registers for fewer.
#pragma unroll 1
    for (u32 pair = 0; pair < N; pair += 2) {
      uint4 keys[2];
      row.load_keys(order, [&](u32 i) { return first + pair * 32 + i * 32; }, keys);
#pragma unroll
      for (int i = 0; i + 2 < N; i++) best[i] = best[i + 2];
      best[N - 2] = K::least(keys[0]), best[N - 1] = K::least(keys[1]);
    }
  }
  if (packets >= 32) {
    // Lane i ends up with the best of load i, and then of the loads that share its chunk.
    typename K::Key mine = 0;
#pragma unroll
    for (int i = 0; i < N; i++) {
      const auto of_load = warp_min(best[i]);
      if (lane_id() == i) mine = of_load;
    }
#pragma unroll
    for (int distance = 1; distance < N; distance *= 2) {
      if (packets > 32 * distance) mine = lesser(mine, __shfl_xor_sync(ALL_LANES, mine, distance));
    }
    const u64 start = tile * (32 * N) + lane_id() * 32;
    if (lane_id() < N && (lane_id() * 32 & packets - 1) == 0 && start * K::LANES < row.n)
      store(start >> log_packets, mine);
    return;
  }
  for (u32 distance = 1; distance < packets; distance *= 2) {
#pragma unroll
    for (int i = 0; i < N; i++) best[i] = lesser(best[i], __shfl_xor_sync(ALL_LANES, best[i], distance));
  }
  if (lane_id() & packets - 1) return;
#pragma unroll
  for (int i = 0; i < N; i++) {
    if ((first + i * 32) * K::LANES < row.n) store(first + i * 32 >> log_packets, best[i]);
  }
}
