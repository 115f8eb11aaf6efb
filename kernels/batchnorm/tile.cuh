// Which elements a thread works on: 16-byte packets where the tensors allow it, and otherwise single values.
#pragma once

#include "batchnorm/moments.cuh"

template <class T>
using RealOf = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T, int LANES>
struct alignas(sizeof(T) * LANES) Packet {
  T lane[LANES];

  DEVICE RealOf<T> operator[](int i) const { return lane[i]; }

  static DEVICE Packet rounded(const RealOf<T> (&values)[LANES]) {
    Packet packet;
    if constexpr (LANES == 8) {
      u32 pairs[4];
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const float a = values[2 * i], b = values[2 * i + 1];
        pairs[i] = std::is_same_v<T, __half> ? bit_cast<u32>(__floats2half2_rn(a, b))
                                             : bit_cast<u32>(__floats2bfloat162_rn(a, b));
      }
      packet = bit_cast<Packet>(uint4{pairs[0], pairs[1], pairs[2], pairs[3]});
    } else {
#pragma unroll
      for (int i = 0; i < LANES; i++) packet.lane[i] = values[i];
    }
    return packet;
  }
};

// Indexes NormParams::strides.
enum Tensor { INPUT, SECOND, OUTPUT, GRAD_RESIDUAL, MASK, RELU_BITS };

DEVICE u64 address_of(const NormParams& p, Tensor tensor) {
  return tensor == INPUT    ? p.input
         : tensor == SECOND ? p.second
         : tensor == OUTPUT ? p.output
                            : p.grad_residual;
}

// One block's share of one slice.
struct Share {
  u32 slice, part, first_channel, channels;

  DEVICE Share(const NormParams& p, u32 slice, u32 part)
      : slice(slice),
        part(part),
        first_channel(slice * p.tiling.slice_channels.value),
        channels(slice < p.tiling.slices ? lesser(p.tiling.slice_channels.value, p.channels - first_channel)
                                         : 0) {}

  // The channel, counted within the slice, of lane `lane` of this thread's packets.
  template <int LANES>
  static DEVICE u32 channel_of(const NormParams& p, u32 lane) {
    return (threadIdx.x * LANES + lane) / p.tiling.run % p.tiling.slice_channels;
  }

  // Whether this thread loads anything. The last slice may lack some channels.
  template <int LANES>
  DEVICE bool has_work(const NormParams& p) const {
    return threadIdx.x < p.tiling.loaders && channel_of<LANES>(p, 0) < channels;
  }

  // The index within the slice of this thread's packet `item` of a group of `ITEMS`.
  template <int ITEMS, class Index>
  DEVICE Index packet(const NormParams& p, u32 group, u32 item) const {
    const u32 step = ITEMS * p.tiling.loaders;
    return Index{group} * (p.tiling.parts * Index{step}) + (part * Index{step} + threadIdx.x) +
           item * p.tiling.loaders;
  }
};

// A packet of tensors that are all dense, aligned and laid out alike.
template <class T>
struct DensePlace {
  static constexpr int LANES = 16 / sizeof(T);
  using Value = Packet<T, LANES>;
  using Index = u32;
  u32 offset;
  bool live;
  // Whether L2 should keep what is stored. The resident kernel needs the room for what it reads again.
  bool keeps_stores = false;

  DEVICE DensePlace() {}
  DEVICE DensePlace(const NormParams& p, u32 slice, u32 packet, bool live)
      : offset(packet + packet / p.tiling.width * p.tiling.gap + slice * p.tiling.width.value), live(live) {}

  // Bit i says whether lane i takes part.
  DEVICE u32 valid(const NormParams&) const { return (1 << LANES) - 1; }
  DEVICE u64 address(const NormParams& p, Tensor tensor) const {
    return address_of(p, tensor) + u64{offset} * 16;
  }
  DEVICE Value load(const NormParams& p, Tensor tensor) const {
    return bit_cast<Value>(load_packet(address(p, tensor), cache_policy(true)));
  }
  DEVICE void store(const NormParams& p, Tensor tensor, const Value& value) const {
    store_packet(address(p, tensor), bit_cast<uint4>(value), cache_policy(keeps_stores), live);
  }
  DEVICE u32 load_bits(const NormParams& p) const { return global<const u8>(p.relu_bits)[offset]; }
  DEVICE void store_bits(const NormParams& p, u32 bits) const {
    if (live) global<u8>(p.relu_bits)[offset] = bits;
  }
};

// The short packet at the end of dense tensors.
template <class T>
struct TailPlace : DensePlace<T> {
  using Dense = DensePlace<T>;
  using Value = typename Dense::Value;

  DEVICE TailPlace(const NormParams& p) { this->offset = p.tiling.packets, this->live = true; }

  // Its owner is a thread whose lanes have the right channels.
  static DEVICE bool is_mine(const NormParams& p, const Share& share) {
    return p.tiling.tail && share.part == 0 && threadIdx.x == u32(p.tiling.packets) % p.tiling.loaders;
  }

  DEVICE u32 valid(const NormParams& p) const { return (1 << p.tiling.tail) - 1; }
  DEVICE Value load(const NormParams& p, Tensor tensor) const {
    Value value{};
#pragma unroll
    for (int i = 0; i < Dense::LANES; i++) {
      if (i < p.tiling.tail) value.lane[i] = global<const T>(this->address(p, tensor))[i];
    }
    return value;
  }
  DEVICE void store(const NormParams& p, Tensor tensor, const Value& value) const {
#pragma unroll
    for (int i = 0; i < Dense::LANES; i++) {
      if (i < p.tiling.tail) global<T>(this->address(p, tensor))[i] = value.lane[i];
    }
  }
};

// ReLU's bits, for a thread that has single elements.
template <class T>
struct ElementBits {
  static DEVICE u32 bit_at(const NormParams& p, u64 index) {
    constexpr u32 PER_BYTE = 16 / sizeof(T);
    return global<const u8>(p.relu_bits)[index / PER_BYTE] >> index % PER_BYTE;
  }
  // Several threads share a byte, so a launch of its own writes the bits.
  DEVICE void store_bits(const NormParams&, u32) const {}
};

// One element of tensors that are dense and laid out alike, but cannot be read in packets: their runs are
// odd, or they are unaligned, or they have a mask, which is then dense too.
template <class T>
struct ScalarPlace : ElementBits<T> {
  static constexpr int LANES = 1;
  using Value = Packet<T, 1>;
  using Index = u32;
  u32 offset, position;
  bool live;

  DEVICE ScalarPlace() {}
  DEVICE ScalarPlace(const NormParams& p, u32 slice, u32 packet, bool live) : live(live) {
    const Tiling& tiling = p.tiling;
    const u32 row = packet / tiling.width;
    offset = packet + row * tiling.gap + slice * tiling.width.value;
    position = tiling.slice_channels.value == 1 ? packet : row * tiling.run.value + threadIdx.x % tiling.run;
  }

  DEVICE u32 valid(const NormParams& p) const { return !p.mask || global<const u8>(p.mask)[position]; }
  DEVICE Value load(const NormParams& p, Tensor tensor) const {
    return global<const Value>(address_of(p, tensor))[offset];
  }
  DEVICE void store(const NormParams& p, Tensor tensor, const Value& value) const {
    global<Value>(address_of(p, tensor))[offset] = value;
  }
  DEVICE u32 load_bits(const NormParams& p) const { return this->bit_at(p, offset); }
};

// One element of tensors with any strides, and perhaps a mask.
template <class T>
struct StridedPlace : ElementBits<T> {
  static constexpr int LANES = 1;
  using Value = Packet<T, 1>;
  using Index = u64;
  i64 offsets[6];
  bool live;

  DEVICE StridedPlace() {}
  DEVICE StridedPlace(const NormParams& p, u32 slice, u64 packet, bool live) : live(live) {
    const auto [position, column] = divide(packet, p.wide_width);
    locate(p, slice * p.tiling.width.value + column, position);
  }

  DEVICE void locate(const NormParams& p, u32 channel, u64 position) {
#pragma unroll
    for (int t = 0; t < 6; t++) offsets[t] = channel * p.strides[t].channel;
#pragma unroll 1
    for (u32 dim = 0; dim < p.position_dims; dim++) {
      const auto [rest, index] = divide(position, p.extents[dim]);
#pragma unroll
      for (int t = 0; t < 6; t++) offsets[t] += index * p.strides[t].position[dim];
      position = rest;
    }
  }

  DEVICE u32 valid(const NormParams& p) const { return !p.mask || global<const u8>(p.mask)[offsets[MASK]]; }
  DEVICE Value load(const NormParams& p, Tensor tensor) const {
    return global<const Value>(address_of(p, tensor))[offsets[tensor]];
  }
  DEVICE void store(const NormParams& p, Tensor tensor, const Value& value) const {
    global<Value>(address_of(p, tensor))[offsets[tensor]] = value;
  }
  DEVICE u32 load_bits(const NormParams& p) const { return this->bit_at(p, offsets[RELU_BITS]); }
};
