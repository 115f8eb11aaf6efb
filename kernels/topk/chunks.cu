// Writes one level of chunks' best keys, or two.

#include "topk/chunks.cuh"

// A block takes a span of one tile for each warp.
template <class Bits>
DEVICE void contiguous_rows(const ChunkParams& p) {
  constexpr u32 WARPS = STREAM_THREADS / 32;
  const u32 below = p.depth - 1;
  const Level& level = p.levels[below];
  for (u64 work = blockIdx.x; work < p.input.rows * p.spans.value; work += gridDim.x) {
    const auto [number, span] = divide(work, p.spans);
    const auto row = level_of(p.levels, below, Row<Bits>::of(p.input, number), number);
    Bits* const out = global<Bits>(level.address + number * level.pitch);
    const u64 tile = span * WARPS + warp_id();
    // The shortest chunks are one packet.
    __shared__ Bits span_keys[WARPS * TILE_PACKETS];
    const u32 chunks = WARPS * TILE_PACKETS * Keys<Bits>::LANES >> level.log_chunk;
    if (tile * TILE_PACKETS < row.packets()) {
      best_of_chunks<TILE_PACKETS / 32>(
          row, order_at(p.input, below), level.log_chunk, tile, p.cached,
          [&](u64 chunk, Bits key) { out[chunk] = span_keys[chunk & chunks - 1] = key; });
    }
    if (!p.writes_next) continue;
    // Some neighbouring lanes share each chunk of the next level.
    const Level& next = p.levels[p.depth];
    const u64 length = level_of(&level, 1, row, number).n, start = span * chunks;
    const u32 log_lanes = lesser<u32>(next.log_chunk, 5), lanes = 1 << log_lanes;
    __syncthreads();
    for (u32 first = warp_id() * 32; first >> log_lanes < chunks >> next.log_chunk; first += STREAM_THREADS) {
      const u32 chunk = first + lane_id() >> log_lanes, end = lesser(chunk + 1 << next.log_chunk, chunks);
      const u32 mine = (chunk << next.log_chunk) + (lane_id() & lanes - 1);
      auto best = Keys<Bits>::LAST;
      for (u32 i = mine; i < end && start + i < length; i += lanes)
        best = lesser<decltype(best)>(best, span_keys[i]);
      for (u32 distance = 1; distance < lanes; distance *= 2)
        best = lesser(best, __shfl_xor_sync(ALL_LANES, best, distance));
      if ((lane_id() & lanes - 1) == 0 && mine < chunks && start + mine < length)
        global<Bits>(next.address + number * next.pitch)[start + mine >> next.log_chunk] = best;
    }
    __syncthreads();
  }
}

// The values leave L2 first, so that the chunks' keys stay there.
template <class Bits>
DEVICE Bits best_of_strided(const Order& order, u64 address, i64 stride, u32 count) {
  using K = Keys<Bits>;
  constexpr u32 IN_FLIGHT = 16;
  typename K::Key best = K::LAST;
  for (u32 first = 0; first < count; first += IN_FLIGHT) {
    typename K::Key keys[IN_FLIGHT];
    if (first + IN_FLIGHT <= count) {
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; i++, address += stride) keys[i] = __ldcs(global<const Bits>(address));
    } else {
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; i++)
        keys[i] = __ldcs(global<const Bits>(address + lesser<u32>(i, count - 1 - first) * stride));
    }
    K::convert_words(order, keys);
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) best = lesser<typename K::Key>(best, Bits(keys[i]));
  }
  return best;
}

// For interleaved rows: a thread for each chunk or packet of chunks, with neighbouring threads on
// neighbouring rows. Here `spans` is the number of rows.
template <class Bits>
DEVICE void interleaved_rows(const ChunkParams& p) {
  using K = Keys<Bits>;
  const Level& level = p.levels[0];
  const u32 each = p.writes_packets ? K::LANES : 1, length = 1 << level.log_chunk;
  const u64 pieces = p.writes_packets ? level.pitch / 16 : p.input.n + length - 1 >> level.log_chunk;
  const i64 stride = p.input.reduced.strides[0];
  for (u64 work = u64{blockIdx.x} * STREAM_THREADS + threadIdx.x; work < pieces * p.input.rows;
       work += u64{gridDim.x} * STREAM_THREADS) {
    const auto [piece, number] = divide(work, p.spans);
    const auto row = Row<Bits>::of(p.input, number);
    const u64 out = level.address + number * level.pitch;
    // The keys are shifted in from the top.
    u64 low = 0, high = 0;
#pragma unroll 1
    for (u32 i = 0; i < each; i++) {
      const u64 start = (piece * each + i) * length;
      const u32 count = lesser<u64>(row.n - lesser(start, row.n), length);
      const u64 best = best_of_strided<Bits>(p.input.order, row.address + start * stride, stride, count);
      low = K::WIDTH == 64 ? high : low >> K::WIDTH % 64 | high << (64 - K::WIDTH) % 64;
      high = (K::WIDTH == 64 ? 0 : high >> K::WIDTH % 64) | best << 64 - K::WIDTH;
    }
    if (p.writes_packets) {
      global<ulonglong2>(out)[piece] = {low, high};
    } else {
      global<Bits>(out)[piece] = high >> 64 - K::WIDTH;
    }
  }
}

KERNEL_FOR_EACH_WIDTH(topk_chunks_contiguous, ChunkParams, contiguous_rows, STREAM_THREADS, 4)
KERNEL_FOR_EACH_WIDTH(topk_chunks_interleaved, ChunkParams, interleaved_rows, STREAM_THREADS, 4)
