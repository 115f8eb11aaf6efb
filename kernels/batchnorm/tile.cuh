// Which elements a thread works on, where the tensors are dense and aligned: packets of 16 bytes.
#pragma once

#include "batchnorm/channel.cuh"

// It holds 16-bit lanes in pairs. Otherwise the compiler parts them as they arrive, and so waits for each
// load before it starts the next.
template <class T, int LANES, bool IN_PAIRS = LANES == 8>
struct alignas(sizeof(T) * LANES) Packet {
  std::conditional_t<IN_PAIRS, u32, T> words[IN_PAIRS ? 4 : LANES];

  DEVICE T lane(int i) const {
    if constexpr (IN_PAIRS) {
      return bit_cast<T>(u16(words[i / 2] >> i % 2 * 16));
    } else {
      return words[i];
    }
  }

  // The lane must be 0.
  DEVICE void set_lane(int i, T value) {
    if constexpr (IN_PAIRS) {
      words[i / 2] |= u32{bit_cast<u16>(value)} << i % 2 * 16;
    } else {
      words[i] = value;
    }
  }

  DEVICE RealOf<T> operator[](int i) const {
    if constexpr (IN_PAIRS && std::is_same_v<T, __nv_bfloat16>) {
      return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
    } else if constexpr (IN_PAIRS) {
      return i % 2 ? __high2float(pair_of<__half2>(words[i / 2]))
                   : __low2float(pair_of<__half2>(words[i / 2]));
    } else {
      return words[i];
    }
  }

  static DEVICE Packet rounded(const RealOf<T> (&values)[LANES]) {
    Packet packet;
    if constexpr (IN_PAIRS) {
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const float a = values[2 * i], b = values[2 * i + 1];
        packet.words[i] = std::is_same_v<T, __half> ? word_of(__floats2half2_rn(a, b))
                                                    : word_of(__floats2bfloat162_rn(a, b));
      }
    } else {
#pragma unroll
      for (int i = 0; i < LANES; i++) packet.words[i] = values[i];
    }
    return packet;
  }
};

// Indexes NormParams::tensors and NormParams::strides.
enum Tensor { INPUT, SECOND, OUTPUT, GRAD_RESIDUAL, RESIDUAL, MASK, RELU_BITS, TENSORS };

// One block's share of one slice.
struct Share {
  u32 slice, part, band, first_channel, channels;
  // The strip's first packet, in dense tensors, and the elements of the slice's row that come before it.
  u32 origin, lead;

  DEVICE Share(const NormParams& p, u32 slice, u32 part)
      : slice(slice), part(part), band(part / p.tiling.strips) {
    const Tiling& tiling = p.tiling;
    const u32 sample = slice / tiling.sample_slices, strip = part - band * tiling.strips.value;
    const u32 within = slice - sample * tiling.sample_slices.value;
    const u32 skipped = within * tiling.slice_channels.value;
    first_channel = sample * tiling.channels + skipped;
    channels = slice < tiling.slices ? lesser(tiling.slice_channels.value, tiling.channels - skipped) : 0;
    origin = sample * tiling.sample_packets + within * tiling.slice_width + strip * tiling.width.value;
    lead = strip * tiling.period;
  }

  // The channels of the slice that the strip meets.
  struct Met {
    u32 first, count;
  };

  DEVICE Met met(const NormParams& p) const {
    const u32 first = lead / p.tiling.run, last = (lead + p.tiling.period - 1) / p.tiling.run;
    return {first, lesser(last + 1, channels) - first};
  }

  // Calls visit(channel within the slice) in one thread for each of the others. They are fewer than a
  // packet's lanes.
  template <class Visit>
  DEVICE void for_each_absent(const NormParams& p, Visit visit) const {
    const auto [first, count] = met(p);
    if (threadIdx.x < channels && threadIdx.x - first >= count) visit(threadIdx.x);
  }

  // A channel of the slice as the fold that it is in, and the tensor's channel.
  DEVICE Division unfolded(const NormParams& p, u32 c) const {
    u32 fold = 0, channel = first_channel + c;
#pragma unroll 1
    for (; channel >= p.channels; channel -= p.channels) fold++;
    return {fold, channel};
  }
};

constexpr u32 NO_LANE = ~0u;

// The lanes of a block's threads, where they meet a slice's channels in turn and every row starts with a
// packet.
template <int N>
struct EvenLanes {
  static constexpr int LANES = N;
  static constexpr bool IS_DENSE = true, IS_RAGGED = false, MAY_BE_MASKED = false;

  // Where this thread's packets lie in the slice's row, in elements.
  static DEVICE u32 place(const NormParams& p, const Share& share) {
    return share.lead + threadIdx.x % p.tiling.width * N;
  }

  // The channel, counted within the slice, of a lane of this thread's packets.
  static DEVICE u32 channel_of(const NormParams& p, const Share& share, u32 lane) {
    return (place(p, share) + lane) / p.tiling.run % p.tiling.slice_channels;
  }

  // Whether this thread loads anything. The last strip may be narrower, and the last slice may lack channels.
  static DEVICE bool has_work(const NormParams& p, const Share& share) {
    const bool is_in_row = place(p, share) / N < p.tiling.slice_width;
    return threadIdx.x < p.tiling.loaders && is_in_row && channel_of(p, share, 0) < share.channels;
  }

  // The most of the block's lanes that have one channel, and which they are.
  static DEVICE u32 entries(const NormParams& p) { return p.tiling.entries; }
  static DEVICE u32 lane_of(const NormParams& p, const Share& share, u32 channel, u32 entry) {
    const int start = channel * p.tiling.run.value - share.lead;
    const u32 end = lesser(start + p.tiling.run.value, p.tiling.period);
    const u32 place = greater(start, 0) + entry % p.tiling.reach;
    return place < end ? entry / p.tiling.reach * p.tiling.period + place : NO_LANE;
  }
};

// A packet of tensors that are all dense, aligned and laid out alike.
template <class T>
struct DensePlace : EvenLanes<16 / sizeof(T)> {
  static constexpr int LANES = 16 / sizeof(T);
  using Value = Packet<T, LANES>;
  u32 offset;
  bool live;
  // Whether L2 should keep what is stored. The resident kernel needs the room for what it reads again.
  bool keeps_stores = false;

  DEVICE DensePlace() {}
  DEVICE DensePlace(const NormParams& p, u32 origin, u32 packet, bool live)
      : offset(packet + packet / p.tiling.width * p.tiling.gap + origin), live(live) {}
  DEVICE DensePlace(const NormParams& p, const Share& share, u32 packet, bool live)
      : DensePlace(p, share.origin, packet, live) {}

  // Bit i says whether lane i takes part.
  DEVICE u32 valid(const NormParams&) const { return (1 << LANES) - 1; }
  DEVICE u64 address(const NormParams& p, Tensor tensor) const {
    return p.tensors[tensor] + u64{offset} * 16;
  }
  DEVICE Value load(const NormParams& p, Tensor tensor) const {
    return bit_cast<Value>(load_packet(address(p, tensor), cache_policy(true)));
  }
  DEVICE void store(const NormParams& p, Tensor tensor, const Value& value) const {
    store_packet(address(p, tensor), bit_cast<uint4>(value), cache_policy(keeps_stores), live);
  }
  DEVICE u32 load_bits(const NormParams& p) const { return global<const u8>(p.tensors[RELU_BITS])[offset]; }
  DEVICE void store_bits(const NormParams& p, u32 bits) const {
    if (live) global<u8>(p.tensors[RELU_BITS])[offset] = bits;
  }
};

// This thread's packet `item` of a group of `ITEMS`. One that is not live may still be loaded.
template <class At, int ITEMS>
DEVICE At place_in(const NormParams& p, const Share& share, u32 group, u32 item, bool has_work) {
  const u32 step = ITEMS * p.tiling.loaders;
  const u32 first = group * (p.tiling.bands * step) + (share.band * step + threadIdx.x);
  const u32 packet = first + item * p.tiling.loaders;
  const bool exists = has_work && packet < p.tiling.packets;
  At at(p, share, packet, exists);
  if constexpr (At::IS_DENSE) {
    at.keeps_stores = true;
    // The last of the folded rows may be short.
    at.live &= at.offset < p.tiling.whole_packets;
    at.offset = at.live ? at.offset : 0;
  }
  return at;
}

// The short packet at the end of dense tensors.
template <class T>
struct TailPlace : DensePlace<T> {
  using Dense = DensePlace<T>;
  using Value = typename Dense::Value;

  DEVICE TailPlace(const NormParams& p) {
    this->offset = p.tiling.whole_packets;
    this->live = true;
  }

  static DEVICE bool is_mine(const NormParams& p, const Share& share) {
    return p.tiling.tail && share.part == 0 && share.slice == p.tiling.tail_slice &&
           threadIdx.x == p.tiling.tail_thread;
  }

  DEVICE u32 valid(const NormParams& p) const { return (1 << p.tiling.tail) - 1; }
  DEVICE Value load(const NormParams& p, Tensor tensor) const {
    Value value{};
#pragma unroll
    for (int i = 0; i < Dense::LANES; i++) {
      if (i < p.tiling.tail) value.set_lane(i, global<const T>(this->address(p, tensor))[i]);
    }
    return value;
  }
  DEVICE void store(const NormParams& p, Tensor tensor, const Value& value) const {
#pragma unroll
    for (int i = 0; i < Dense::LANES; i++) {
      if (i < p.tiling.tail) global<T>(this->address(p, tensor))[i] = value.lane(i);
    }
  }
};

// In its lowest bit, the gate's bit of the element with this row-major index.
template <class T>
DEVICE u32 gate_bit(const NormParams& p, u64 index) {
  constexpr u32 PER_BYTE = 16 / sizeof(T);
  return global<const u8>(p.tensors[RELU_BITS])[index / PER_BYTE] >> index % PER_BYTE;
}

// One element of tensors with any strides, and perhaps a mask, for work that is seldom done.
template <class T>
struct StridedPlace {
  static constexpr int LANES = 1;
  using Value = Packet<T, 1>;
  i64 offsets[TENSORS];

  DEVICE void locate(const NormParams& p, u32 channel, u64 position) {
    const u32 sample = channel / p.sample_channels;
    const u32 within = channel - sample * p.sample_channels.value;
#pragma unroll
    for (int t = 0; t < TENSORS; t++)
      offsets[t] = sample * p.strides[t].sample + within * p.strides[t].channel;
#pragma unroll 1
    for (u32 dim = 0; dim < p.position_dims; dim++) {
      const auto [rest, index] = divide(position, p.extents[dim]);
#pragma unroll
      for (int t = 0; t < TENSORS; t++) offsets[t] += index * p.strides[t].position[dim];
      position = rest;
    }
  }

  DEVICE u32 valid(const NormParams& p) const {
    return !p.tensors[MASK] || global<const u8>(p.tensors[MASK])[offsets[MASK]];
  }
  DEVICE Value load(const NormParams& p, Tensor tensor) const {
    return global<const Value>(p.tensors[tensor])[offsets[tensor]];
  }
  DEVICE void store(const NormParams& p, Tensor tensor, const Value& value) const {
    global<Value>(p.tensors[tensor])[offsets[tensor]] = value;
  }
  DEVICE u32 load_bits(const NormParams& p) const { return gate_bit<T>(p, offsets[RELU_BITS]); }
};
