// Many q of rows that fit in shared memory: a block sorts its rows, and each q then reads its ranks.

#include "select/neighbours.cuh"
#include "sort/rows.cuh"

template <class Bits>
DEVICE u32 count_nans(const Input& input, const SortedRows<Bits>& sorted, u32 row) {
  using K = Keys<Bits>;
  const u32 n = input.n;
  if (!K::is_float(input.order) || sorted.key(row, n - 1) != K::LAST) return 0;
  u32 low = 0, high = n - 1;
  while (low < high) {
    const u32 middle = (low + high) / 2;
    if (sorted.key(row, middle) == K::LAST) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return n - low;
}

template <class Bits>
DEVICE void sort_and_read(const SortedSelectParams& p) {
  const RowShare reading = RowShare::of(p.block_rows, p.interleaved),
                 writing = RowShare::of(p.block_rows, true);
  for (u64 first = u64{blockIdx.x} * p.block_rows; first < p.input.rows;
       first += u64{gridDim.x} * p.block_rows) {
    Row<Bits> source{};
    if (reading.exists && first + reading.row < p.input.rows)
      source = Row<Bits>::of(p.input, first + reading.row);
    const SortedRows<Bits> sorted(p.pitch, p.block_rows, reading, source, p.input.order);
    if (writing.exists && first + writing.row < p.input.rows) {
      const u32 nans = count_nans(p.input, sorted, writing.row);
      for (u32 t = writing.first; t < p.targets.count; t += writing.step) {
        const Position position = position_of(p.targets, t, p.input.n, nans);
        const auto rank = [&](u32 side) { return neighbour_rank(p.targets, position, p.input.n, side); };
        write_quantile<Bits>(
            p.input, p.targets, p.neighbours, first + writing.row, t, position,
            [&](u32 side) { return sorted.key(writing.row, rank(side)); },
            [&](u32 side) { return sorted.index(writing.row, rank(side)); });
      }
    }
    __syncthreads();
  }
}

KERNEL_FOR_EACH_WIDTH(select_sort, SortedSelectParams, sort_and_read, 1024)

// Brings q from the host to the workspace, since a launch that looks for ranks has room for only a few.
extern "C" __global__ void __launch_bounds__(UPLOADED_Q) select_sort_upload(PARAMS UploadParams p) {
  follow_previous_launch();
  if (threadIdx.x < p.count) global<double>(p.to)[threadIdx.x] = p.q[threadIdx.x];
}
