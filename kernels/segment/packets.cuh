// A medium row as whole packets, and the few values before and after them.
#pragma once

#include "segment/lists.cuh"

template <class Bits>
struct PacketRow {
  using K = Keys<Bits>;
  using Key = typename K::Key;
  static constexpr u32 LANES = K::LANES, IN_FLIGHT = LANES > 8 ? 2 : 4;

  const SegmentParams& p;
  const u64 address;
  const u32 length;
  // The values before the first packet. There are none if the packets are gathered.
  const u32 head = p.input.contiguous ? -u32(address) % 16 / sizeof(Bits) : 0;
  const u32 packets = (length - head) / LANES;

  DEVICE Bits operator[](u32 position) const {
    return __ldg(global<const Bits>(address + position * p.input.reduced.strides[0]));
  }

  DEVICE Key key(u32 position) const { return K::of(p.input.order, (*this)[position]); }

  // A warp has a lane for each value outside the packets. Any other gets a position beyond the row.
  DEVICE u32 outer_position(u32 lane) const { return lane + (lane < head ? 0 : packets * LANES); }

  // The keys of packets `first`, `first + 32` and so on. Those beyond the row mean nothing.
  template <int N>
  DEVICE void load(u32 first, uint4 (&out)[N]) const {
    if (p.input.contiguous) {
      const uint4* const from = global<const uint4>(address + head * sizeof(Bits));
#pragma unroll
      for (int i = 0; i < N; i++) out[i] = __ldg(from + lesser(first + 32 * i, packets - 1));
    } else {
#pragma unroll
      for (int i = 0; i < N; i++) {
        const u32 start = lesser(first + 32 * i, packets - 1) * LANES;
        out[i] = uint4{};
#pragma unroll
        for (u32 lane = 0; lane < LANES; lane++) K::set_lane(out[i], lane, (*this)[start + lane]);
      }
    }
    K::convert(p.input.order, out);
  }

  // Calls visit(first packet, keys) for each of a thread's batches. The warps of a group take turns.
  template <class G, class Visit>
  DEVICE void for_each_batch(const G& group, Visit visit) const {
#pragma unroll 1
    for (u32 first = (group.rank() & ~31) * IN_FLIGHT; first < packets; first += group.size * IN_FLIGHT) {
      // A lane asks for each line of the next batch.
      const u32 next = first + group.size * IN_FLIGHT + 8 * lane_id();
      if (p.input.contiguous && lane_id() < 4 * IN_FLIGHT && next < packets)
        prefetch_l1(address + head * sizeof(Bits) + 16 * next);
      uint4 keys[IN_FLIGHT];
      load(first + lane_id(), keys);
      visit(first + lane_id(), keys);
    }
  }
};
