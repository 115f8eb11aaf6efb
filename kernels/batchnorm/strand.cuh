// Elements of tensors with any strides and alignment. A thread takes a strand of them: elements of one
// channel that lie evenly spaced along one dimension, so that only the first takes index arithmetic. It loads
// a packet of them at a time, each alone. Neighbouring threads have neighbouring strands.
#pragma once

#include "batchnorm/tile.cuh"

// A packet of a strand. Only with EXTRAS are there tensors after the output.
template <class T, int N, bool EXTRAS>
struct StrandPlace {
  static constexpr int LANES = N, USED = EXTRAS ? TENSORS : OUTPUT + 1;
  static constexpr bool IS_DENSE = false, IS_RAGGED = false, MAY_BE_MASKED = EXTRAS;
  using Value = Packet<T, N, false>;
  using Bits = std::conditional_t<sizeof(T) == 2, u16, T>;

  // Of the strand: where it starts in each tensor, and its elements.
  i64 offsets[USED];
  u32 length;
  // Of the packet: its first element within the strand, and how many lanes exist.
  u32 first, lanes;

  // Goes to a channel's first strand.
  DEVICE void enter(const NormParams& p, u32 channel) {
    const u32 sample = channel / p.sample_channels;
    const u32 within = channel - sample * p.sample_channels.value;
#pragma unroll
    for (int t = 0; t < USED; t++) offsets[t] = sample * p.strides[t].sample + within * p.strides[t].channel;
    length = channel < p.channels ? p.strands.length : 0;
  }

  DEVICE void enter(const NormParams& p, u32 channel, u64 strand) {
    const Strands& strands = p.strands;
    const bool exists = channel < p.channels && strand < strands.count;
    enter(p, channel);
#pragma unroll 1
    for (u32 dim = 0; dim < p.position_dims; dim++) {
      const auto [rest, index] = divide(strand, dim == strands.dim ? strands.gap : p.extents[dim]);
#pragma unroll
      for (int t = 0; t < USED; t++) offsets[t] += index * p.strides[t].position[dim];
      length += dim == strands.dim && index < strands.longer;
      strand = rest;
    }
    length = exists ? length : 0;
  }

  DEVICE void go_to(u32 packet) {
    first = packet * N;
    lanes = lesser<u32>(greater<int>(length - first, 0), N);
  }

  // Calls visit(lane, pointer) for the lanes that exist.
  template <class Element, class Visit>
  DEVICE void for_each_lane(const NormParams& p, Tensor tensor, Visit visit) const {
    const i64 step = p.strands.steps[tensor];
    u64 address = p.tensors[tensor] + offsets[tensor] * sizeof(Element) + first * step;
#pragma unroll
    for (int i = 0; i < N; i++) {
      if (i < lanes) visit(i, reinterpret_cast<Element*>(address));
      address += step;
    }
  }

  // Without a mask, only `lanes` tells those that exist. The others are loaded as 0.
  DEVICE u32 valid(const NormParams& p) const {
    if (!EXTRAS) return (1 << N) - 1;
    if (!p.tensors[MASK]) return (1 << lanes) - 1;
    u32 bytes[N] = {}, bits = 0;
    for_each_lane<const u8>(p, MASK, [&](int i, const u8* byte) { bytes[i] = __ldca(byte); });
#pragma unroll
    for (int i = 0; i < N; i++) bits |= u32{bytes[i] != 0} << i;
    return bits;
  }

  DEVICE Value load(const NormParams& p, Tensor tensor) const {
    Value value{};
    for_each_lane<const Bits>(
        p, tensor, [&](int i, const Bits* element) { value.words[i] = bit_cast<T>(__ldca(element)); });
    return value;
  }

  DEVICE void store(const NormParams& p, Tensor tensor, const Value& value) const {
    for_each_lane<Bits>(p, tensor,
                        [&](int i, Bits* element) { __stwb(element, bit_cast<Bits>(value.words[i])); });
  }

  DEVICE u32 load_bits(const NormParams& p) const {
    const i64 step = p.strands.steps[RELU_BITS];
    u64 index = offsets[RELU_BITS] + first * step;
    u32 bits = 0;
#pragma unroll
    for (int i = 0; i < N; i++) {
      bits |= (gate_bit<T>(p, i < lanes ? index : 0) & 1) << i;
      index += step;
    }
    return bits;
  }
};
