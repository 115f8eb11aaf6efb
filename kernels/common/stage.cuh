// A group's values in shared memory. Each thread owns a run of PACKETS packets, and the packets of a line are
// shuffled so that the threads stay out of each other's banks.
#pragma once

#include "common/group.cuh"
#include "common/row.cuh"

// The index of each position, if the stage holds a row from its start.
struct InOrder {
  DEVICE u32 operator()(u32 position) const { return position; }
};

// The same if it holds some of the row's chunks.
struct InChunks {
  const u32* chunks;
  u32 log_length;

  DEVICE u64 operator()(u32 position) const { return scaled(position, 1, 0); }

  // start + index * size, in few instructions.
  DEVICE u64 scaled(u32 position, u32 size, u64 start) const {
    const u64 within = start + (position & (1 << log_length) - 1) * size;
    return within + u64{chunks[position >> log_length]} * (size << log_length);
  }
};

template <class Bits, int PACKETS>
struct Stage {
  static constexpr u32 LANES = Keys<Bits>::LANES, RUN = PACKETS * LANES;
  uint4* packets;

  static DEVICE u32 shuffle_of(u32 packet) { return packet / 8 & PACKETS - 1; }

  DEVICE Bits& operator[](u32 position) const {
    return reinterpret_cast<Bits*>(packets)[position ^ shuffle_of(position / LANES) * LANES];
  }

  DEVICE void read_run(u32 rank, uint4 (&out)[PACKETS]) const {
    const u32 first = rank * PACKETS ^ shuffle_of(rank * PACKETS);
#pragma unroll
    for (int i = 0; i < PACKETS; i++) out[i] = packets[first ^ i];
  }

  // A warp loads its threads' runs of `count` values, of which value i is element index(i) of the row. Each
  // whole packet of them must be one of the row's.
  template <class Index>
  DEVICE void fetch(const Row<Bits>& row, u32 rank, u32 count, Index index) const {
    if (row.is_aligned()) return fetch_aligned(row.address, rank, count, index);
    fetch_values(row, (rank & ~31) * RUN + lane_id(), 32, count, index);
    __syncwarp();
  }

  template <class Index>
  DEVICE void fetch_aligned(u64 address, u32 rank, u32 count, Index index) const {
    const u32 warp_start = (rank & ~31) * PACKETS, first = warp_start + lane_id(), whole = count / LANES;
#pragma unroll
    for (int i = 0; i < PACKETS; i++) {
      uint4* const to = packets + (first ^ shuffle_of(first + i % 2 * 32));
      const bool exists = first + 32 * i < whole;
      if constexpr (std::is_same_v<Index, InOrder>) {
        copy_async(to + 32 * i, address + u64{first} * 16 + 512 * i, exists);
      } else {
        const u32 position = exists ? (first + 32 * i) * LANES : 0;
        copy_async(to + 32 * i, index.scaled(position, sizeof(Bits), address), exists);
      }
    }
    commit_copies();
    const u32 rest = whole * LANES + lane_id();
    if (rest < count && whole - warp_start < 32 * PACKETS)
      (*this)[rest] = __ldca(global<const Bits>(address) + index(rest));
    await_copies<0>();
    __syncwarp();
  }

  // A thread loads a run's worth of single values: those at first, first + step, and so on.
  template <class Index>
  DEVICE void fetch_values(const Row<Bits>& row, u32 first, u32 step, u32 count, Index index) const {
    constexpr u32 IN_FLIGHT = RUN < 16 ? RUN : 16;
    const i64 stride = row.layout ? row.layout->strides[0] : sizeof(Bits);
#pragma unroll 1
    for (u32 done = 0; done < RUN && first < count; done += IN_FLIGHT, first += IN_FLIGHT * step) {
      Bits values[IN_FLIGHT];
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; i++)
        values[i] =
            __ldca(global<const Bits>(row.address + index(lesser(first + i * step, count - 1)) * stride));
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; i++) {
        if (first + i * step < count) (*this)[first + i * step] = values[i];
      }
    }
  }
};
