// Dense tensors that have a mask, or whose slices do not start and end with a packet. A row of a slice is
// read as the aligned packets that cover it, and each packet says which of its lanes take part.
#pragma once

#include "batchnorm/tile.cuh"

template <class T>
struct RaggedPlace {
  static constexpr int LANES = 16 / sizeof(T);
  static constexpr bool IS_DENSE = false, IS_RAGGED = true, MAY_BE_MASKED = true;
  static constexpr u32 ALL = (1 << LANES) - 1;
  using Value = Packet<T, LANES>;

  u32 offset, row;
  // The place of lane 0 in the slice's row, and the lanes that are inside that row.
  int first;
  u32 own;
  bool live;

  // The lanes of a row's first packet that come before the slice.
  static DEVICE u32 lead(const NormParams& p, u32 slice, u32 row) {
    return (row * p.ragged.pitch + slice * p.ragged.span) % LANES;
  }

  // Where a slice has several channels, all rows of a thread have the same lead.
  static DEVICE u32 channel_of(const NormParams& p, const Share& share, u32 lane) {
    const u32 row = threadIdx.x / p.tiling.width, column = threadIdx.x % p.tiling.width;
    const u32 place = greater<int>(column * LANES + lane - lead(p, share.slice, row), 0);
    return lesser(place / p.tiling.run, p.tiling.slice_channels.value - 1);
  }

  static DEVICE bool has_work(const NormParams& p, const Share&) { return threadIdx.x < p.tiling.loaders; }

  static DEVICE u32 entries(const NormParams& p) {
    if (p.tiling.slice_channels.value == 1) return p.tiling.loaders * LANES;
    return p.tiling.loaders / p.tiling.width * p.tiling.run.value;
  }

  static DEVICE u32 lane_of(const NormParams& p, const Share& share, u32 channel, u32 entry) {
    if (p.tiling.slice_channels.value == 1) return entry;
    const u32 row = entry / p.tiling.run, run = p.tiling.run.value;
    return row * (p.tiling.width.value * LANES - run) + lead(p, share.slice, row) + channel * run + entry;
  }

  DEVICE RaggedPlace() {}
  // One that does not exist has no lanes, but may still be loaded.
  DEVICE RaggedPlace(const NormParams& p, const Share& share, u32 packet, bool exists) {
    const Ragged& ragged = p.ragged;
    const u32 slice = share.slice;
    row = exists ? packet / p.tiling.width : 0;
    const u32 column = exists ? packet - row * p.tiling.width.value : 0, start = slice * ragged.span;
    offset = (u64{row} * ragged.pitch + start) / LANES + column;
    first = column * LANES - lead(p, slice, row);
    const int left = exists ? lesser(ragged.span, ragged.pitch - start) - first : 0;
    own = ALL << greater(-first, 0) & ALL >> LANES - lesser(greater(left, 0), LANES);
    live = own;
  }

  // Several places' packets, without a branch between the loads.
  template <int N>
  static DEVICE void load(const NormParams& p, Tensor tensor, const RaggedPlace (&at)[N],
                          uint4 (&packets)[N]) {
#pragma unroll
    for (int i = 0; i < N; i++) {
      const u32 offset = lesser(at[i].offset, p.ragged.whole_packets - 1);
      packets[i] = load_packet(p.tensors[tensor] + u64{offset} * 16, cache_policy(true));
    }
  }

  DEVICE Value load(const NormParams& p, Tensor tensor) const {
    uint4 packet[1];
    load(p, tensor, {*this}, packet);
    return mended(p, tensor, packet[0]);
  }

  // Puts right what `load` gave for the tensor's last packet, if that is short.
  DEVICE Value mended(const NormParams& p, Tensor tensor, uint4 packet) const {
    if (offset >= p.ragged.whole_packets && live) {
      u64 low = 0, high = 0;
#pragma unroll 1
      for (u32 i = bit_width(own); i-- > 0;) {
        using Bits = std::conditional_t<LANES == 8, u16, u32>;
        high = high << 8 * sizeof(T) | low >> 64 - 8 * sizeof(T);
        low = low << 8 * sizeof(T) | global<const Bits>(address(p, tensor))[i];
      }
      packet = {u32(low), u32(low >> 32), u32(high), u32(high >> 32)};
    }
    return bit_cast<Value>(packet);
  }

  // Which of several places' lanes take part.
  template <int N>
  static DEVICE void valid(const NormParams& p, const RaggedPlace (&at)[N], u32 (&lanes)[N]) {
    const u32 inner = p.ragged.inner.value;
    const auto each = [&](auto unmasked) {
#pragma unroll
      for (int i = 0; i < N; i++) {
        // Of lane 0 within its channel. The packet may reach into the next one, but no further.
        const int place = at[i].first < 0 ? at[i].first : u32(at[i].first) % p.ragged.inner;
        lanes[i] = at[i].own & unmasked(global<const u8>(p.tensors[MASK]) + u64{at[i].row} * inner, place);
      }
    };
    if (!p.tensors[MASK]) {
      each([](const u8*, int) { return ALL; });
    } else if (inner == 1) {
      each([](const u8* mask, int) { return __ldg(mask) ? ALL : 0; });
    } else if (p.ragged.mask_in_words) {
      each([](const u8* mask, int place) {
        u32 bits = 0;
#pragma unroll
        for (int i = 0; i < LANES; i += 4) {
          const u32 word = __ldg(reinterpret_cast<const u32*>(mask + place + i));
          const u32 set = ((word & 0x7f7f7f7f) + 0x7f7f7f7f | word) & 0x80808080;
          bits |= (set >> 7) * 0x01020408 >> 24 << i;
        }
        return bits;
      });
    } else {
      each([&](const u8* mask, int place) {
        u32 bits = 0;
#pragma unroll
        for (int i = 0; i < LANES; i++) {
          const u32 index = greater(place + i, 0);
          bits |= u32{__ldg(mask + lesser(index, index - inner)) != 0} << i;
        }
        return bits;
      });
    }
  }

  DEVICE u32 valid(const NormParams& p) const {
    u32 lanes[1];
    valid(p, {*this}, lanes);
    return lanes[0];
  }

  DEVICE u64 address(const NormParams& p, Tensor tensor) const {
    return p.tensors[tensor] + u64{offset} * 16;
  }

  DEVICE void store(const NormParams& p, Tensor tensor, const Value& value) const {
    if (own == ALL) return store_packet(address(p, tensor), bit_cast<uint4>(value), cache_policy(true), true);
#pragma unroll
    for (int i = 0; i < LANES; i++) {
      if (own >> i & 1) global<T>(address(p, tensor))[i] = value.lane(i);
    }
  }

  DEVICE u32 load_bits(const NormParams& p) const {
    return live ? __ldg(global<const u8>(p.tensors[RELU_BITS]) + offset) : 0;
  }
  // Where slices share packets, a launch of its own writes the bits.
  DEVICE void store_bits(const NormParams& p, u32 bits) const {
    if (!p.ragged.shares_packets) global<u8>(p.tensors[RELU_BITS])[offset] = bits;
  }
};
