// How many of some values lie in each box of a tile, at a cost that is free of the box's size. The outputs
// whose windows have a value are themselves a box. Its corners are marked in a grid of differences, which is
// then summed along each axis.
#pragma once

#include "filter/order.cuh"
#include "filter/tile.cuh"

struct Tally {
  const TileFilterParams& p;
  u32* cells;
  // This thread's share of cell 0, which most values mark.
  u32 everywhere = 0;

  // Odd, so that a column's cells lie in different banks.
  DEVICE u32 pitch() const { return p.outputs[0].value | 1; }
  DEVICE u32 plane() const { return pitch() * p.outputs[1].value; }
  DEVICE u32 size() const { return plane() * p.outputs[2].value; }

  // A barrier must follow.
  DEVICE void clear() {
    for (u32 i = threadIdx.x; i < size(); i += blockDim.x) cells[i] = 0;
    everywhere = 0;
  }

  DEVICE void add(Point at, u32 weight) {
    const auto both_ends = [&](int axis, u32 coordinate, u32 cell, u32 step, u32 by, auto mark) {
      mark(cell + max(int(coordinate + 1 - p.windows.axes[axis].size.value), 0) * step, by);
      if (coordinate + 1 < p.outputs[axis].value) mark(cell + (coordinate + 1) * step, -by);
    };
    both_ends(2, at.z, 0, plane(), weight, [&](u32 cell, u32 by) {
      both_ends(1, at.y, cell, pitch(), by, [&](u32 cell, u32 by) {
        both_ends(0, at.x, cell, 1, by, [&](u32 cell, u32 by) {
          if (cell) {
            atomicAdd(&cells[cell], by);
          } else {
            everywhere += by;
          }
        });
      });
    });
  }

  // Adds the marked ones among `count` values along the axis of strands.
  DEVICE void add_run(Point first, u32 count, u32 marks) {
    const u32 along = p.strand_axis, start = along ? first.y : first.x;
    const bool are_alike =
        start + 1 >= p.outputs[along].value && start + count <= p.windows.axes[along].size.value;
    while (marks) {
      const u32 weight = are_alike ? __popc(marks) : 1, i = pop_top_bit(marks);
      add({first.x + (along ? 0 : i), first.y + (along ? i : 0), first.z}, weight);
      if (are_alike) return;
    }
  }

  // A warp takes a line at a time.
  DEVICE void sum() const {
    if (everywhere) atomicAdd(&cells[0], everywhere);
    __syncthreads();
#pragma unroll 1
    for (u32 axis = 0; axis < p.windows.axis_count; axis++) {
      const u32 step = axis == 0 ? 1 : (axis == 1 ? pitch() : plane());
      const u32 length = axis == 0 ? pitch() : p.outputs[axis].value;
      for (u32 line = warp_id(); line * length < size(); line += blockDim.x / 32) {
        u32* const first = cells + line + line / step * step * (length - 1);
        for (u32 start = 0, before = 0; start < length; start += 32) {
          const u32 i = start + lane_id(), sum = before + sum_up_to_lane(i < length ? first[i * step] : 0);
          if (i < length) first[i * step] = sum;
          before = __shfl_sync(ALL_LANES, sum, 31);
        }
      }
      __syncthreads();
    }
  }

  // After `sum`.
  DEVICE u32 of(u32 output) const {
    return cells[output + output / p.outputs[0] * (pitch() - p.outputs[0].value)];
  }
};
