// Copies a gradient or a residual of another layout into the output, which has the input's. The dense kernels
// then work on it in place. A block takes a tile across two dimensions, and reads and writes it along each
// tensor's own fastest one.

#include "common/row.cuh"
#include "params/batchnorm.h"

// The cells of a tile that a thread visits: one in each of every few lines. Its place in the lines is fixed.
struct Walk {
  u32 place, first_line, line_step;

  DEVICE explicit Walk(u32 log_length)
      : place(threadIdx.x & (1 << log_length) - 1),
        first_line(threadIdx.x >> log_length),
        line_step(NORM_THREADS >> log_length) {}

  // How many of them exist, in so many lines of this length.
  DEVICE u32 count(u32 lines, u32 length) const {
    return place < length ? lines + line_step - 1 - first_line >> bit_width(line_step - 1) : 0;
  }
};

template <class Bits>
DEVICE void relayout(const RelayoutParams& p) {
  // The gap after each row keeps a column's values in different banks.
  constexpr u32 ITEMS = RELAYOUT_TILE / NORM_THREADS, GAP = sizeof(Bits) == 2 ? 2 : 1;
  __shared__ Bits tile[RELAYOUT_TILE + NORM_THREADS * GAP];
  const u32 log_height = bit_width(RELAYOUT_TILE - 1) - p.log_width, pitch = (1 << p.log_width) + GAP;
  const Walk along(p.log_width), down(log_height);
  for (u64 work = blockIdx.x; work < p.tiles; work += gridDim.x) {
    const auto [rest, tile_column] = divide(work, p.tiles_across);
    const auto [plane, tile_row] = divide(rest, p.tiles_down);
    const u64 left = tile_column << p.log_width, top = tile_row << log_height;
    const u64 rows = p.height - (!p.transposes && left + along.place >= p.last_width) - top;
    const u32 width = lesser(p.width - left, u64{1} << p.log_width),
              height = lesser(rows, u64{1} << log_height);
    const u32 written = along.count(height, width), read = p.transposes ? down.count(width, height) : written;

    const u64 column = left + (p.transposes ? down.first_line : along.place);
    const u64 row = top + (p.transposes ? down.place : along.first_line);
    const i64 step = p.transposes ? down.line_step * p.from_column : along.line_step * p.from_row;
    u64 from = p.from + offset_of(p.from_planes, plane) + column * p.from_column + row * p.from_row;
    Bits values[ITEMS];
#pragma unroll
    for (u32 i = 0; i < ITEMS; i++) {
      values[i] = i < read ? __ldca(global<const Bits>(from)) : 0;
      from += step;
    }
    if (p.transposes) {
#pragma unroll
      for (u32 i = 0; i < ITEMS; i++)
        tile[down.place * pitch + down.first_line + i * down.line_step] = values[i];
      __syncthreads();
#pragma unroll
      for (u32 i = 0; i < ITEMS; i++)
        values[i] = tile[(along.first_line + i * along.line_step) * pitch + along.place];
      __syncthreads();
    }
    u64 to = p.to + offset_of(p.to_planes, plane) + (left + along.place) * sizeof(Bits) +
             (top + along.first_line) * p.to_row;
#pragma unroll
    for (u32 i = 0; i < ITEMS; i++) {
      if (i < written) __stwb(global<Bits>(to), values[i]);
      to += along.line_step * p.to_row;
    }
  }
}

KERNEL_FOR_WIDTH(batchnorm_relayout, 16, u16, RelayoutParams, relayout, NORM_THREADS, 4)
KERNEL_FOR_WIDTH(batchnorm_relayout, 32, u32, RelayoutParams, relayout, NORM_THREADS, 4)
KERNEL_FOR_WIDTH(batchnorm_relayout, 64, u64, RelayoutParams, relayout, NORM_THREADS, 3)
