// The forward pass that writes, for an input with gaps or any alignment, and for few rows of many channels.
//
// A row is one index before the channels', and a column one element of a row. A block takes neighbouring
// columns of some rows, whatever channels they have, so a warp always writes neighbouring elements.

#include "batchnorm/exact_apply.cuh"
#include "batchnorm/given.cuh"

template <class T>
class FlatTile {
  using Real = RealOf<T>;
  using Bits = std::conditional_t<sizeof(T) == 2, u16, T>;
  using Table = CoefficientTable<Real, FLAT_WIDTH>;
  // A thread loads so many columns of FLAT_ROWS at a time.
  static constexpr int COLUMNS = FLAT_WIDTH / NORM_THREADS;

  const NormParams& p;
  const Flat& flat = p.flat;
  u32 first_column, end_column, first_row, end_row;
  // Of this thread's columns, in the row that it loads next.
  u64 sources[COLUMNS];
  Bits values[FLAT_ROWS][COLUMNS];

  DEVICE FlatTile(const NormParams& p, u32 turn) : p(p) {
    first_column = turn % flat.tiles * FLAT_WIDTH;
    end_column = lesser(first_column + FLAT_WIDTH, flat.columns);
    first_row = turn / flat.tiles * flat.band_rows;
    end_row = lesser(first_row + flat.band_rows, flat.rows);
  }

  DEVICE u32 column(int i) const { return first_column + i * NORM_THREADS + threadIdx.x; }
  DEVICE u32 first_channel() const { return first_column / flat.inner; }
  DEVICE u32 last_channel() const { return (end_column - 1) / flat.inner; }

  // Where a column beyond the row's end is loaded, the last one stands in.
  DEVICE u32 loaded_column(int i) const { return lesser(column(i), end_column - 1); }

  DEVICE void locate() {
#pragma unroll
    for (int i = 0; i < COLUMNS; i++) {
      const u32 channel = loaded_column(i) / flat.inner, within = loaded_column(i) % flat.inner;
      sources[i] = p.tensors[INPUT] + first_row * flat.from_row + channel * flat.from_channel +
                   within / flat.line * flat.from_line + within % flat.line * flat.from_element;
    }
  }

  DEVICE void load(u32 row) {
#pragma unroll
    for (int r = 0; r < FLAT_ROWS; r++) {
#pragma unroll
      for (int i = 0; i < COLUMNS; i++) {
        values[r][i] = row + r < end_row ? __ldca(global<const Bits>(sources[i])) : 0;
        sources[i] += flat.from_row;
      }
    }
  }

  // Returns whether a channel left the range.
  DEVICE bool tabulate(Table& table) const {
    const u32 first = first_channel(), last = last_channel();
#pragma unroll 1
    for (u32 channel = first + NORM_THREADS + threadIdx.x; channel <= last; channel += NORM_THREADS)
      prefetch_inputs(p, channel);
    bool left_range = false;
#pragma unroll 1
    for (u32 channel = first + threadIdx.x; channel <= last; channel += NORM_THREADS) {
      const bool saves = first_row == 0 && channel * flat.inner.value >= first_column;
      const auto checked = given_coefficients<T, false, Fusions::ALL>(p, channel, Inputs(p, channel), saves);
      table[channel - first] = checked.k;
      left_range |= checked.left_range;
    }
    return any_in_block<T>(left_range);
  }

  DEVICE void write(u32 row, const Coefficients<Real> (&k)[COLUMNS]) const {
    Real results[FLAT_ROWS * COLUMNS];
#pragma unroll
    for (int i = 0; i < FLAT_ROWS * COLUMNS; i++)
      results[i] = k[i % COLUMNS].normalised(bit_cast<T>(values[i / COLUMNS][i % COLUMNS]));
    AnyFusion<Real>{}.with_activation(p, [&](auto activation) {
#pragma unroll
      for (Real& result : results) result = activation.value(result);
    });
#pragma unroll
    for (int r = 0; r < FLAT_ROWS; r++) {
      if (row + r >= end_row) return;
      Bits* const target = global<Bits>(p.tensors[OUTPUT] + (row + r) * flat.to_row) + column(0);
#pragma unroll
      for (int i = 0; i < COLUMNS; i++) {
        const Bits result = bit_cast<Bits>(T(results[r * COLUMNS + i]));
        if (column(i) < end_column) __stwb(target + i * NORM_THREADS, result);
      }
    }
  }

  // Returns false, with no element written, if a channel left the range.
  DEVICE bool apply(Table& table) {
    locate();
    load(first_row);
    if (tabulate(table)) return false;
    Coefficients<Real> k[COLUMNS];
#pragma unroll
    for (int i = 0; i < COLUMNS; i++) k[i] = table[loaded_column(i) / flat.inner - first_channel()];
#pragma unroll 1
    for (u32 row = first_row;;) {
      write(row, k);
      row += FLAT_ROWS;
      if (row >= end_row) return true;
      load(row);
    }
  }

  static __device__ __noinline__ void finish_exactly(const NormParams& p, u32 turn) {
    const FlatTile tile(p, turn);
    for (u32 column = tile.column(0); column < tile.end_column; column += NORM_THREADS) {
      const u32 channel = column / p.flat.inner;
      const ChannelTotals own{channel, given_totals<false>(p, channel)};
      for (u32 row = tile.first_row; row < tile.end_row; row++) {
        StridedPlace<T> element;
        element.locate(p, channel, u64{row} * p.flat.inner.value + column % p.flat.inner);
        apply_exactly<T, false>(p, element, [&](int) { return own; });
      }
    }
  }

 public:
  static DEVICE void run(const NormParams& p) {
    __shared__ Table table;
    follow_previous_launch();
#pragma unroll 1
    for (u32 next = blockIdx.x;;) {
      const u32 turn = p.reversed ? p.flat.turns - 1 - next : next;
      if (!FlatTile(p, turn).apply(table)) finish_exactly(p, turn);
      next += gridDim.x;
      if (next >= p.flat.turns) return;
      __syncthreads();
    }
  }
};

#define KERNEL(type, T, blocks)                                      \
  extern "C" __global__ void __launch_bounds__(NORM_THREADS, blocks) \
      batchnorm_flat_##type(PARAMS NormParams p) {                   \
    FlatTile<T>::run(p);                                             \
  }

KERNEL(f16, __half, 4)
KERNEL(bf16, __nv_bfloat16, 4)
KERNEL(f32, float, 4)
KERNEL(f64, double, 2)
