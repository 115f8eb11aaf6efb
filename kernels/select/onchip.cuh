// The frame of the kernels that hold a whole row in shared memory, with a warp or a block for each row.
#pragma once

#include "common/cluster.cuh"
#include "common/row.cuh"
#include "select/rank.cuh"

// Copies values to shared memory, of which value i is element index(i) of the row. With `in_order`, that is
// element i. A barrier must follow.
template <class Bits, class G, class Index>
DEVICE void fetch(const G& group, const Row<Bits>& row, KeySpan<Bits> to, bool in_order, Index index) {
  constexpr u32 LANES = Keys<Bits>::LANES, IN_FLIGHT = 8;
  u32 done = 0;
  if (in_order && row.is_aligned()) {
    const u32 whole = to.count / LANES;
    u32 first = group.rank();
#pragma unroll 1
    for (; first + 3 * group.size < whole; first += 4 * group.size) {
#pragma unroll
      for (u32 i = first, turn = 0; turn < 4; turn++, i += group.size)
        copy_async(to.packets + i, row.address + u64{i} * 16);
    }
#pragma unroll 1
    for (; first < whole; first += group.size) copy_async(to.packets + first, row.address + u64{first} * 16);
    commit_copies();
    done = whole * LANES;
  }
  if (row.layout && row.layout->dims > 1) {
#pragma unroll 1
    for (u32 i = group.rank(); i < to.count; i += group.size) to[i] = row[index(i)];
    return;
  }
  const i64 stride = row.layout ? row.layout->strides[0] : sizeof(Bits);
#pragma unroll 1
  for (u32 first = done + group.rank(); first < to.count; first += IN_FLIGHT * group.size) {
    Bits values[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) {
      if (first + i * group.size < to.count)
        values[i] = *global<const Bits>(row.address + index(first + i * group.size) * stride);
    }
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) {
      if (first + i * group.size < to.count) to[first + i * group.size] = values[i];
    }
  }
  await_copies<0>();
}

// Loads a block's rows together, with neighbouring threads on neighbouring rows.
template <class Bits>
DEVICE void fetch_interleaved(const Input& input, const Grouping& grouping, u64 first_row) {
  constexpr u32 IN_FLIGHT = 8;
  const u32 rows = blockDim.x / 32, mine = threadIdx.x & rows - 1;
  __syncthreads();
  if (first_row + mine < input.rows) {
    const auto row = Row<Bits>::of(input, first_row + mine);
    Bits* const to = reinterpret_cast<Bits*>(dynamic_shared + mine * grouping.bytes / 16);
    const i64 stride = input.reduced.strides[0];
    for (u32 first = threadIdx.x >> bit_width(rows - 1); first < u32(row.n); first += IN_FLIGHT * 32) {
      Bits values[IN_FLIGHT];
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; i++) {
        if (first + i * 32 < u32(row.n))
          values[i] = *global<const Bits>(row.address + (first + i * 32) * stride);
      }
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; i++) {
        if (first + i * 32 < u32(row.n)) to[first + i * 32] = values[i];
      }
    }
  }
  __syncthreads();
}

// The same for a cluster, with a block for each row. Every block loads a share of all the rows, and sends
// each packet to its row's block.
template <class Bits>
DEVICE void fetch_for_cluster(const Input& input, u64 first_row) {
  using K = Keys<Bits>;
  constexpr u32 IN_FLIGHT = K::LANES < 8 ? 4 : 16 / K::LANES;
  const u32 mine = threadIdx.x % MOST_CLUSTER_BLOCKS, n = input.n, packets = ceil_div(n, K::LANES);
  cluster_arrive();
  cluster_wait();
  if (first_row + mine < input.rows) {
    const u64 address = input.address + offset_of(input.kept, first_row + mine);
    const i64 stride = input.reduced.strides[0];
    const u32 start = (blockIdx.x % MOST_CLUSTER_BLOCKS * blockDim.x + threadIdx.x) / MOST_CLUSTER_BLOCKS;
#pragma unroll 1
    for (u32 first = start; first < packets; first += IN_FLIGHT * blockDim.x) {
      uint4 loaded[IN_FLIGHT] = {};
#pragma unroll
      for (u32 i = 0; i < IN_FLIGHT * K::LANES; i++) {
        const u32 index = lesser((first + i / K::LANES * blockDim.x) * K::LANES + i % K::LANES, n - 1);
        K::set_lane(loaded[i / K::LANES], i % K::LANES, __ldcg(global<const Bits>(address + index * stride)));
      }
#pragma unroll
      for (u32 i = 0; i < IN_FLIGHT; i++) {
        const u32 packet = first + i * blockDim.x;
        if (packet < packets) store_to_block(dynamic_shared + packet, mine, loaded[i]);
      }
    }
  }
  cluster_arrive();
  cluster_wait();
}

// Calls body(group, row's number, where its keys go) for each row. Interleaved rows are there
// already. Each row goes to `copies` neighbouring blocks.
template <class Bits, class Body>
DEVICE void for_each_row(const Input& input, const Grouping& grouping, const SmallDivisor& copies,
                         Body body) {
  const bool by_cluster = grouping.interleaved == LOADED_BY_CLUSTER, by_warps = grouping.threads == 32;
  const u32 rows = by_warps ? blockDim.x / 32 : 1, mine = by_warps ? warp_id() : 0;
  uint4* const keys = dynamic_shared + mine * grouping.bytes / 16;
  const RankScratch group(grouping.threads, keys + grouping.key_bytes / 16);
  // A cluster's blocks stay together to the end.
  const u32 behind = by_cluster ? blockIdx.x % MOST_CLUSTER_BLOCKS : 0;
  for (u64 first = u64{blockIdx.x / copies} * rows; first - behind < input.rows;
       first += u64{gridDim.x / copies} * rows) {
    if (by_cluster) {
      fetch_for_cluster<Bits>(input, first - behind);
    } else if (grouping.interleaved) {
      fetch_interleaved<Bits>(input, grouping, first);
    }
    if (first + mine < input.rows) body(group, first + mine, keys);
    group.sync();
  }
}
