// Sorts results that arrive in the row's order, or a whole row, by a stable radix sort. One block does that
// in shared memory if it can. Otherwise each byte takes a pass through global memory, in which a block moves
// a segment of the entries, a tile at a time.

#include "sort/rows.cuh"
#include "topk/results.cuh"

DEVICE u64 index_in(const Entries& entries, u64 at) {
  return entries.wide ? global<const u64>(entries.indices)[at] : global<const u32>(entries.indices)[at];
}

template <class Bits>
DEVICE void sort_in_block(const SortRowsParams& p) {
  const u64 k = p.results.k;
  const RowShare reading = RowShare::of(p.block_rows, p.interleaved);
  const RowShare writing = RowShare::of(p.block_rows, p.results.inner.value > 1);
  const Order order = p.entries.keys ? Order{} : p.input.order;
  for (u64 first = u64{blockIdx.x} * p.block_rows; first < p.input.rows;
       first += u64{gridDim.x} * p.block_rows) {
    Row<Bits> source{};
    if (const u64 number = first + reading.row; reading.exists && number < p.input.rows) {
      source = Row<Bits>::of(p.input, number);
      if (p.entries.keys) source = {p.entries.keys + number * k * sizeof(Bits), lesser(k, source.n), nullptr};
    }
    const SortedRows<Bits> sorted(p.pitch, p.block_rows, reading, source, order);
    if (const u64 number = first + writing.row; writing.exists && number < p.input.rows) {
      const auto row = Row<Bits>::of(p.input, number);
      const RowResults<Bits> results(p.results, p.input.order, row, number);
      const u32 count = lesser(k, row.n);
#pragma unroll 2
      for (u32 rank = writing.first; rank < count; rank += writing.step) {
        const u32 place = sorted.index(writing.row, rank);
        const u64 index = p.entries.keys ? index_in(p.entries, number * k + place) : place;
        results.write(rank, sorted.key(writing.row, rank), index);
      }
      if (!p.entries.keys) results.pad(writing.first, writing.step);
    }
    __syncthreads();
  }
}

// A block's part of one row's entries.
template <class Bits>
struct Segment {
  static constexpr u32 IN_FLIGHT = 8;

  const SortPassParams& p;
  const u64 number;
  const u32 part;
  const Row<Bits> row = Row<Bits>::of(p.input, number);
  // Among the entries of all rows.
  const u64 row_start = number * p.results.k, row_end = row_start + lesser(p.results.k, row.n);
  const u64 start = lesser(row_start + part * p.segment_length, row_end);
  const u64 end = lesser(start + p.segment_length, row_end);

  template <class Body>
  static DEVICE void for_each(const SortPassParams& p, Body body) {
    for (u64 work = blockIdx.x; work < p.input.rows * p.segments.value; work += gridDim.x) {
      const auto [number, part] = divide(work, p.segments);
      body(Segment{p, number, u32(part)});
    }
  }

  DEVICE u32* counts_of(u32 segment) const {
    return global<u32>(p.counts) + (number * p.segments.value + segment) * SORT_DIGITS;
  }

  // Thread d gets the number of keys whose byte is d.
  DEVICE u32 count_digits(u32 byte) const {
    __shared__ u32 counts[SORT_DIGITS];
    if (threadIdx.x < SORT_DIGITS) counts[threadIdx.x] = 0;
    __syncthreads();
    const u8* const digits = global<const u8>(p.entries[byte % 2].keys) + start * sizeof(Bits) + byte;
    const u32 length = end - start;
    for (u32 first = threadIdx.x; first < length; first += 2 * IN_FLIGHT * blockDim.x) {
      u32 loaded[2 * IN_FLIGHT];
#pragma unroll
      for (u32 i = 0; i < 2 * IN_FLIGHT; i++)
        loaded[i] = digits[u64{lesser(first + i * blockDim.x, length - 1)} * sizeof(Bits)];
#pragma unroll
      for (u32 i = 0; i < 2 * IN_FLIGHT; i++) {
        if (first + i * blockDim.x < length) atomicAdd(counts + loaded[i], 1);
      }
    }
    __syncthreads();
    return threadIdx.x < SORT_DIGITS ? counts[threadIdx.x] : 0;
  }

  // Thread d gets the place in the row of this segment's first key whose byte is d.
  DEVICE u64 first_place(u32 byte) const {
    __shared__ u64 of_warps[SORT_DIGITS / 32];
    const bool has_digit = threadIdx.x < SORT_DIGITS;
    u64 in_row = 0, in_earlier = 0;
    if (p.segments.value == 1) {
      in_row = count_digits(byte);
    } else if (has_digit) {
      const u32* const counts = counts_of(0) + threadIdx.x;
#pragma unroll 16
      for (u32 other = 0; other < u32(p.segments.value); other++) {
        const u32 count = counts[other * SORT_DIGITS];
        in_row += count;
        in_earlier += other < part ? count : 0;
      }
    }
    u64 below = warp_sum_before(in_row);
    if (has_digit && lane_id() == 31) of_warps[warp_id()] = below + in_row;
    __syncthreads();
    for (u32 warp = 0; has_digit && warp < warp_id(); warp++) below += of_warps[warp];
    return below + in_earlier;
  }

  DEVICE void load_tile(const Entries& from, u64 first, u32 count, Bits* keys, u32* indices) const {
    const Bits* const from_keys = global<const Bits>(from.keys) + first;
    const u32* const from_indices = global<const u32>(from.indices) + first;
    for (u32 mine = threadIdx.x; mine < count; mine += IN_FLIGHT * blockDim.x) {
      Bits key[IN_FLIGHT];
      u32 index[IN_FLIGHT];
#pragma unroll
      for (u32 j = 0; j < IN_FLIGHT; j++) {
        const u32 i = lesser(mine + j * blockDim.x, count - 1);
        key[j] = from_keys[i];
        index[j] = from_indices[i];
      }
#pragma unroll
      for (u32 j = 0; j < IN_FLIGHT; j++) {
        const u32 i = mine + j * blockDim.x;
        if (i >= count) break;
        keys[i] = key[j];
        indices[i] = index[j];
      }
    }
    __syncthreads();
  }

  // The pass of the top byte writes the results.
  DEVICE void move_by(u32 byte) const {
    // For each digit, what takes a place in the sorted tile to one in the row.
    __shared__ u64 shifts[SORT_DIGITS];
    const Distributor distributor(dynamic_shared);
    Bits* const keys = static_cast<Bits*>(distributor.end());
    u32* const indices = reinterpret_cast<u32*>(keys + p.tile);
    u16* const order = reinterpret_cast<u16*>(indices + p.tile);
    const u8* const digits = reinterpret_cast<const u8*>(keys) + byte;
    const Entries &from = p.entries[byte % 2], &to = p.entries[1 - byte % 2];
    const RowResults<Bits> results(p.results, p.input.order, row, number);
    u64 place = first_place(byte);
    for (u64 first = start; first < end; first += p.tile) {
      const u32 count = lesser<u64>(end - first, p.tile);
      load_tile(from, first, count, keys, indices);
      if (const u32 next = lesser<u64>(end - first - count, p.tile); threadIdx.x == 0) {
        prefetch_l2(from.keys + (first + count) * sizeof(Bits), next * sizeof(Bits));
        prefetch_l2(from.indices + (first + count) * 4, next * 4);
      }
      const DigitRun run = distributor.distribute(
          count, [](u32 i) { return i; }, [&](u32 position) { return digits[position * sizeof(Bits)]; },
          order);
      if (threadIdx.x < SORT_DIGITS) shifts[threadIdx.x] = place - run.start;
      place += run.length;
      __syncthreads();
      const auto for_each_entry = [&](auto write) {
#pragma unroll 4
        for (u32 i = threadIdx.x; i < count; i += blockDim.x) {
          const u32 position = order[i];
          const Bits key = keys[position];
          const u64 index = from.wide ? index_in(from, first + position) : indices[position];
          write(shifts[u8(key >> 8 * byte)] + i, key, index);
        }
      };
      if (byte + 1 < sizeof(Bits)) {
        for_each_entry([&](u64 at, Bits key, u64 index) { results.keep(to, at, key, index); });
      } else {
        for_each_entry([&](u64 at, Bits key, u64 index) { results.write(at, key, index); });
      }
      __syncthreads();
    }
  }
};

template <class Bits>
DEVICE void count_segments(const SortPassParams& p) {
  Segment<Bits>::for_each(p, [&](const Segment<Bits>& segment) {
    const u32 count = segment.count_digits(p.byte);
    if (threadIdx.x < SORT_DIGITS) segment.counts_of(segment.part)[threadIdx.x] = count;
  });
}

// A block that has a whole row counts for itself, and makes all passes.
template <class Bits>
DEVICE void move_segments(const SortPassParams& p) {
  const u32 end = p.segments.value == 1 ? sizeof(Bits) : p.byte + 1;
  Segment<Bits>::for_each(p, [&](const Segment<Bits>& segment) {
#pragma unroll 1
    for (u32 byte = p.byte; byte < end; byte++) segment.move_by(byte);
    __syncthreads();
  });
}

KERNEL_FOR_EACH_WIDTH(topk_sort_rows, SortRowsParams, sort_in_block, 1024)
KERNEL_FOR_EACH_WIDTH(topk_sort_count, SortPassParams, count_segments, SORT_PASS_THREADS)
KERNEL_FOR_EACH_WIDTH(topk_sort_move, SortPassParams, move_segments, SORT_PASS_THREADS, 2)
