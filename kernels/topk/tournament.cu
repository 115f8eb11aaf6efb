// Very many short rows. A warp loads a few, and builds a tree over each: a node is a packet with the least
// key of each of its children. One lane for each row then takes the winner out k times, and mends its path.

#include "topk/results.cuh"

template <class Bits>
class Tournament {
  using K = Keys<Bits>;
  using Key = typename K::Key;
  static constexpr u32 LANES = K::LANES, WARPS = TOURNAMENT_THREADS / 32;
  static constexpr int TALLEST = LANES == 2 ? 10 : LANES == 4 ? 5 : LANES == 8 ? 4 : 3;
  static_assert(LONGEST_TOURNAMENT == 1024);

  const TournamentParams& p;
  // The shuffle tells the compiler that all lanes have the same.
  const u32 warp = __shfl_sync(ALL_LANES, warp_id(), 0);
  const u32 width = 1 << p.log_rows, mine = lane_id() & width - 1;
  uint4* const memory = dynamic_shared + (warp << p.log_rows) * p.pitch;
  uint4* const tree = memory + mine * p.pitch;
  u64 first_row;
  u32 rows;
  // Row `mine` of the warp's. One that does not exist is empty.
  Row<Bits> row;

  // Numbers the cells of the warp's rows, each padded to a power of two, so that neighbouring lanes get
  // neighbours in memory.
  struct Cells {
    u32 count, row_shift, row_mask, column_shift, column_mask;

    DEVICE u32 row(u32 i) const { return i >> row_shift & row_mask; }
    DEVICE u32 column(u32 i) const { return i >> column_shift & column_mask; }
  };

  DEVICE Cells cells(u32 columns, bool interleaved) const {
    const u32 log_columns = bit_width(columns - 1);
    return interleaved ? Cells{columns << p.log_rows, 0, width - 1, p.log_rows, ~0u}
                       : Cells{rows << log_columns, log_columns, ~0u, 0, (1u << log_columns) - 1};
  }

  // A cell that does not exist stands for the nearest one that does.
  template <class Piece>
  DEVICE void fetch(i64 stride) const {
    constexpr int IN_FLIGHT = 16;
    const Cells all = cells(p.pieces, false);
    for (u32 first = lane_id(); first - lane_id() < all.count; first += 32 * IN_FLIGHT) {
      Piece pieces[IN_FLIGHT];
      u32 places[IN_FLIGHT];
      const auto in_halves = [&](auto each) {
#pragma unroll
        for (int i = 0; i < IN_FLIGHT / 2; i++) each(i);
        if (first - lane_id() + 16 * IN_FLIGHT >= all.count) return;
#pragma unroll
        for (int i = IN_FLIGHT / 2; i < IN_FLIGHT; i++) each(i);
      };
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; i++) {
        pieces[i] = Piece{};
        places[i] = 0;
      }
      in_halves([&](int i) {
        const u32 number = lesser(all.row(first + 32 * i), rows - 1);
        const u32 column = lesser(all.column(first + 32 * i), p.pieces - 1);
        places[i] = number * p.pitch * (16 / sizeof(Piece)) + column;
        pieces[i] = __ldg(global<const Piece>(__shfl_sync(ALL_LANES, row.address, number) + column * stride));
      });
      in_halves([&](int i) { reinterpret_cast<Piece*>(memory)[places[i]] = pieces[i]; });
    }
  }

  // The block loads all its rows together, with neighbouring threads on neighbouring rows. Whole lines keep
  // more bytes in flight.
  DEVICE void fetch_interleaved(u64 blocks_first_row) const {
    constexpr int IN_FLIGHT = sizeof(Bits) < 8 ? 32 : 16;
    const u32 loaded = threadIdx.x & WARPS * width - 1, step = 32 >> p.log_rows;
    if (blocks_first_row + loaded >= p.input.rows) return;
    const auto row = Row<Bits>::of(p.input, blocks_first_row + loaded);
    Bits* const to = reinterpret_cast<Bits*>(dynamic_shared + loaded * p.pitch);
    const u32 n = row.n;
    const i64 stride = p.input.reduced.strides[0];
#pragma unroll 1
    for (u32 first = threadIdx.x / WARPS >> p.log_rows; first < n; first += IN_FLIGHT * step) {
      Bits values[IN_FLIGHT] = {};
      u64 next = row.address + first * stride;
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; i++, next += step * stride) {
        if (first + i * step < n) values[i] = __ldg(global<const Bits>(next));
      }
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; i++) {
        if (first + i * step < n) to[first + i * step] = values[i];
      }
    }
  }

  DEVICE Bits* keys_of(u32 level) const { return reinterpret_cast<Bits*>(tree + p.starts[level]); }

  // Turns the values into keys, and fills each level above them, padded with LAST.
  DEVICE void build() const {
    const u32 n = row.n, step = 32 >> p.log_rows, whole = n / LANES;
    constexpr u32 BATCH = 4;
    u32 first = lane_id() >> p.log_rows;
    for (; first + (BATCH - 1) * step < whole; first += BATCH * step) {
      uint4 packets[BATCH];
#pragma unroll
      for (u32 i = 0; i < BATCH; i++) packets[i] = tree[first + i * step];
      K::convert(p.input.order, packets);
#pragma unroll
      for (u32 i = 0; i < BATCH; i++) {
        tree[first + i * step] = packets[i];
        keys_of(1)[first + i * step] = K::least(packets[i]);
      }
    }
    fill_above(0, first, [&](uint4& stored, u32 i) {
      uint4 packet[1] = {stored};
      K::convert(p.input.order, packet);
      if (i >= whole) K::pad(packet[0], n - lesser(i * LANES, n));
      stored = packet[0];
      return K::least(packet[0]);
    });
    for (u32 level = 1; level + 1 < p.levels; level++)
      fill_above(level, lane_id() >> p.log_rows,
                 [&](const uint4& stored, u32) { return K::least(uint4(stored)); });
  }

  // Takes this lane's packets of a level, from the i-th on.
  template <class Least>
  DEVICE void fill_above(u32 level, u32 i, Least least) const {
    const u32 packets = p.starts[level + 1] - p.starts[level], step = 32 >> p.log_rows;
    uint4* const children = tree + p.starts[level];
    Bits* const parents = keys_of(level + 1);
#pragma unroll 1
    for (; i < packets; i += step) parents[i] = least(children[i], i);
#pragma unroll 1
    for (; i < ceil_div(packets, LANES) * LANES; i += step) parents[i] = K::LAST;
    __syncwarp();
  }

  // The winners' keys follow the tree, and their indices follow those.
  DEVICE Bits* winners(const uint4* of_tree) const { return (Bits*)(of_tree + p.starts[p.levels]); }
  DEVICE u16* indices(const uint4* of_tree) const { return (u16*)(of_tree + p.starts[p.levels + 1]); }

  DEVICE void play() const {
    const u32 k = lesser<u32>(p.results.k, row.n);
    Key best = K::least(tree[p.starts[p.levels - 1]]);
    u32 place = 0;
    for (; place < k && best != K::LAST; place++) {
      // The winner's place on each level, and the best of the others in its packet.
      u32 path[TALLEST] = {}, at = 0;
      Key rivals[TALLEST] = {};
#pragma unroll
      for (int level = TALLEST - 1; level >= 0; level--) {
        if (level >= 2 && level >= p.levels) continue;
        const uint4 packet = tree[p.starts[level] + at];
        path[level] = at = at * LANES + K::first_lane_of(packet, best);
        rivals[level] = K::second_least(packet);
      }
      winners(tree)[place] = best;
      indices(tree)[place] = at;
      best = K::LAST;
#pragma unroll
      for (int level = 0; level < TALLEST; level++) {
        if (level >= 2 && level >= p.levels) break;
        keys_of(level)[path[level]] = best;
        best = min(best, rivals[level]);
      }
      // The packets are read through another type than their keys were written.
      ptx::compiler_barrier();
    }
    // LAST also marks what was taken out, so only the input tells which values have that key.
    for (u32 i = 0; place < k; i++) {
      if (K::of(p.input.order, row[i]) != K::LAST) continue;
      winners(tree)[place] = K::LAST;
      indices(tree)[place++] = i;
    }
  }

  DEVICE void write() const {
    const u32 k = p.results.k;
    const Cells all = cells(k, p.results.inner.value > 1);
    for (u32 first = 0; first < all.count; first += 32) {
      const u32 number = all.row(first + lane_id()), place = all.column(first + lane_id());
      const Row<Bits> other{__shfl_sync(ALL_LANES, row.address, number),
                            __shfl_sync(ALL_LANES, u32(row.n), number), row.layout};
      if (number >= rows || place >= k) continue;
      const RowResults<Bits> results(p.results, p.input.order, other, first_row + number);
      const uint4* const its_tree = memory + number * p.pitch;
      if (place < other.n) {
        results.write(place, winners(its_tree)[place], indices(its_tree)[place]);
      } else {
        results.store(place, 0, -1);
      }
    }
  }

 public:
  DEVICE explicit Tournament(const TournamentParams& p) : p(p) {}

  DEVICE void run() {
    for (u64 first = u64{blockIdx.x} * WARPS << p.log_rows; first < p.input.rows;
         first += u64{gridDim.x} * WARPS << p.log_rows) {
      if (p.interleaved) {
        __syncthreads();
        fetch_interleaved(first);
        __syncthreads();
      }
      first_row = first + (warp << p.log_rows);
      if (first_row >= p.input.rows) continue;
      rows = lesser<u64>(p.input.rows - first_row, width);
      row = Row<Bits>::of(p.input, first_row + lesser(mine, rows - 1));
      if (mine >= rows) row.n = 0;
      if (!p.interleaved) p.in_packets ? fetch<uint4>(16) : fetch<Bits>(p.input.reduced.strides[0]);
      __syncwarp();
      build();
      if (lane_id() < rows) play();
      __syncwarp();
      write();
      __syncwarp();
    }
  }
};

template <class Bits>
DEVICE void play_rows(const TournamentParams& p) {
  Tournament<Bits>(p).run();
}

KERNEL_FOR_EACH_WIDTH(topk_tournament, TournamentParams, play_rows, TOURNAMENT_THREADS, 4)
