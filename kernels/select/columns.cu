// Long interleaved rows, such as the columns of a tall matrix. These two kernels take the place of
// the bracket kernel's sample and first sweep, with neighbouring threads on neighbouring rows.

#include "select/pivots.cuh"

// Whether a row's candidates hold its ranks.
DEVICE bool is_enough(const BracketParams& p, const Column& column) {
  const Position position = position_of(p.targets, 0, p.input.n, column.nans);
  const u32 end = column.below + column.ties[0] + column.length + column.ties[1];
  return position.is_nan || (position.rank >= column.below && position.rank + (position.weight != 0) < end &&
                             column.length <= p.list_capacity);
}

// Follows the rows' own. Its attempt is the latest of any row.
DEVICE Column& of_all_rows(const BracketParams& p) { return global<Column>(p.columns)[p.input.rows]; }

// A block for each row. The second attempt takes only the rows that need it.
template <class Bits>
DEVICE void choose_pivots(const BracketParams& p) {
  for (u64 number = blockIdx.x; number < p.input.rows; number += gridDim.x) {
    Column& column = global<Column>(p.columns)[number];
    if (p.attempt && __syncthreads_or(is_enough(p, column))) continue;
    if (p.attempt && threadIdx.x == 0) atomicAdd(global<u32>(p.misses), 1);
    if (threadIdx.x == 0) {
      column = Column{};
      of_all_rows(p).attempt = column.attempt = p.attempt;
    }
    if (p.samples && p.attempt == 0) start_sample<Bits>(p, number);
    finish_sample(p, Row<Bits>::of(p.input, number), p.attempt);
    find_pivots<Bits>(p, p.attempt, p.input.n, 1,
                      [&](u32, bool is_high, u64 key, u64) { column.pivots[is_high] = key; });
    __syncthreads();
  }
}

template <class Key>
struct alignas(2 * sizeof(Key)) Candidate {
  Key key;
  u32 index;
};

// A block takes a stretch of some neighbouring rows. It batches their candidates in shared memory, so that
// each row's list grows by one run.
template <class Bits>
DEVICE void filter_columns(const BracketParams& p) {
  using K = Keys<Bits>;
  using Key = typename K::Key;
  constexpr u32 LOADS = K::WIDTH == 64 ? 16 : 32, AGAIN = 4, BATCHED = K::WIDTH == 64 ? 2560 : 4096;
  __shared__ Candidate<Key> batches[BATCHED];
  __shared__ Column totals[COLUMN_ROWS];
  // An odd pitch keeps the rows' batches out of each other's banks.
  const u32 width = lesser<u64>(p.input.rows, COLUMN_ROWS), depth = COLUMN_THREADS / width,
            room = BATCHED / width - 1 | 1;
  const u32 mine = threadIdx.x % width, n = p.input.n;
  const u64 row_tiles = ceil_div(p.input.rows, width),
            works = row_tiles * ceil_div(p.input.n, depth * COLUMN_VALUES);
  const i64 stride = p.input.reduced.strides[0];
  if (p.attempt && of_all_rows(p).attempt < p.attempt) return;
  const auto store = [&](u64 number, u32 slot, Bits key, u32 index) {
    if (slot >= p.list_capacity) return;
    global<Bits>(p.lists)[number * p.list_capacity + slot] = key;
    if (p.list_indices) global<u32>(p.list_indices)[number * p.list_capacity + slot] = index;
  };
  for (u64 work = blockIdx.x; work < works; work += gridDim.x) {
    const u64 first_row = work % row_tiles * width, number = first_row + mine;
    const bool is_wanted =
        number < p.input.rows && (p.attempt == 0 || global<const Column>(p.columns)[number].attempt);
    if (threadIdx.x < width) totals[threadIdx.x] = Column{};
    if (!__syncthreads_or(is_wanted)) continue;
    if (is_wanted && threadIdx.x < depth * width) {
      Column& column = global<Column>(p.columns)[number];
      Column& total = totals[mine];
      Candidate<Key>* const batch = batches + mine * room;
      const Key low = column.pivots[0], high = column.pivots[1];
      const u64 address = Row<Bits>::of(p.input, number).address;
      const u32 start = work / row_tiles * depth * COLUMN_VALUES + threadIdx.x / width;
      u32 below = 0, nans = 0, ties[2] = {}, tie_indices[2] = {};
      const auto take = [&](Key key, u32 index) {
        if (low < key && key < high) {
          const u32 slot = atomicAdd(&total.length, 1);
          if (slot < room) {
            batch[slot] = {key, index};
          } else {
            store(number, atomicAdd(&column.length, 1), key, index);
          }
          return;
        }
        below += key < low;
        nans += key == K::LAST;
        if (key == low) {
          ties[0]++;
          tie_indices[0] = max(tie_indices[0], ~index);
        } else if (key == high) {
          ties[1]++;
          tie_indices[1] = max(tie_indices[1], ~index);
        }
      };
      const u32 end = lesser(n, start + depth * COLUMN_VALUES);
      for (u32 first = start; first < end; first += depth * LOADS) {
        const u32 count = lesser(ceil_div(n - first, depth), LOADS);
        // The values of a short last batch are all looked at one by one.
        u32 picked = __funnelshift_lc(~0u, 0, count);
        if (count == LOADS) {
          Key keys[LOADS];
          u32 under = 0, over = 0;
          u64 next = address + first * stride;
#pragma unroll
          for (u32 i = 0; i < LOADS; i++, next += depth * stride) keys[i] = __ldg(global<const Bits>(next));
          if (K::compares_as_float(p.input.order, low) &&
              (K::WIDTH == 64 ? p.has_fast_doubles : K::WIDTH == 32)) {
            const Key low_end = K::low_end(p.input.order, low), high_end = K::bits(p.input.order, high);
#pragma unroll
            for (int i = LOADS - 1; i >= 0; i--) K::compare_float(keys[i], low_end, high_end, i, under, over);
          } else {
            K::convert_words(p.input.order, keys);
#pragma unroll
            for (u32 i = 0; i < LOADS; i++) {
              const Key key = Bits(keys[i]);
              if (key < low) under |= 1 << i;
              if (key > high && key != K::LAST) over |= 1 << i;
            }
          }
          below += count_bits(under);
          picked &= ~(under | over);
        }
        // They are loaded again, a few at a time.
        while (picked) {
          Key again[AGAIN] = {};
          u32 places[AGAIN], count = lesser(count_bits(picked), AGAIN);
#pragma unroll
          for (u32 i = 0; i < AGAIN; i++) {
            if (i >= count) continue;
            places[i] = first + pop_top_bit(picked) * depth;
            again[i] = __ldg(global<const Bits>(address + places[i] * stride));
          }
          K::convert_words(p.input.order, again);
#pragma unroll
          for (u32 i = 0; i < AGAIN; i++) {
            if (i < count) take(Bits(again[i]), places[i]);
          }
        }
      }
      atomicAdd(&total.below, below);
      if (nans && K::is_float(p.input.order)) atomicAdd(&total.nans, nans);
      for (int end = 0; end < 2; end++) {
        if (!ties[end]) continue;
        atomicAdd(&total.ties[end], ties[end]);
        atomicMax(&total.tie_indices[end], tie_indices[end]);
      }
    }
    __syncthreads();
    __shared__ u32 run_starts[COLUMN_ROWS];
    if (threadIdx.x < width && is_wanted) {
      Column& column = global<Column>(p.columns)[number];
      const Column& total = totals[mine];
      run_starts[mine] = atomicAdd(&column.length, lesser(total.length, room));
      atomicAdd(&column.below, total.below);
      if (total.nans) atomicAdd(&column.nans, total.nans);
      for (int end = 0; end < 2; end++) {
        if (!total.ties[end]) continue;
        atomicAdd(&column.ties[end], total.ties[end]);
        atomicMax(&column.tie_indices[end], total.tie_indices[end]);
      }
    }
    __syncthreads();
    for (u32 row = warp_id(); row < width; row += COLUMN_THREADS / 32) {
      for (u32 i = lane_id(); i < lesser(totals[row].length, room); i += 32) {
        const Candidate<Key> candidate = batches[row * room + i];
        store(first_row + row, run_starts[row] + i, candidate.key, candidate.index);
      }
    }
    __syncthreads();
  }
}

KERNEL_FOR_EACH_WIDTH(select_columns_pivots, BracketParams, choose_pivots, 512)
KERNEL_FOR_EACH_WIDTH(select_columns_filter, BracketParams, filter_columns, COLUMN_THREADS, 3)
