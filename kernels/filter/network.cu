// Medians of small squares and cubes. A block turns a tile into keys in shared memory, and each thread runs a
// network that makes a group of outputs. Keys of 8 and 16 bits go in pairs: the halves of a word belong to
// two tiles, one above the other.
#include "filter/medians.cuh"

// A thread makes ROUNDS groups. The lanes lie along x, and the warps along y and z.
template <class Word, bool PAIRS, int SIDE, int DEPTH, int ROUNDS>
struct NetworkTile {
  using Network = MedianNetwork<SIDE, SIDE, DEPTH>;
  static_assert(Network::WIDTH == 4);
  static constexpr int THREADS = NETWORK_FILTER_THREADS, WARPS = THREADS / 32, HALVES = PAIRS ? 2 : 1,
                       RADIUS = SIDE / 2;
  static constexpr int WARPS_Z = DEPTH > 1 ? 2 : 1, WARPS_Y = WARPS / WARPS_Z;
  static constexpr int OUT_X = 128, OUT_Y = ROUNDS * WARPS_Y * Network::HEIGHT,
                       OUT_Z = WARPS_Z * Network::DEPTH;
  static constexpr int COLUMNS = OUT_X + SIDE - 1, ROWS = OUT_Y + SIDE - 1,
                       LINES = ROWS * (OUT_Z + DEPTH - 1);
  static constexpr int PITCH = (COLUMNS + 3) / 4, TURNS = (LINES + WARPS - 1) / WARPS;

  // Sums take more instructions, and the largest network would outgrow the instruction cache.
  static constexpr int BY_SUMS = SIDE > 9 ? 2 : 3;

  struct Shared {
    // Column x is at [x % 4][x / 4], so that neighbouring lanes meet different banks.
    Word keys[4][LINES * PITCH];
    // The address of each line's element 0. A line of the constant has some other line's.
    u64 lines[HALVES][LINES];
    bool is_constant[HALVES][LINES];
  };

  const NetworkFilterParams& p;
  const Windows& w;
  Shared& shared;
  const TileCorner corner;

  DEVICE void find_lines() const {
    static_assert(HALVES * LINES <= THREADS);
    if (threadIdx.x >= HALVES * LINES) return;
    const u32 half = threadIdx.x / LINES, line = threadIdx.x % LINES;
    u64 address = step_along(corner.image.input, w.axes[1],
                             corner.at[1] + half * OUT_Y + line % ROWS - w.axes[1].before);
    if (DEPTH > 1) address = step_along(address, w.axes[2], corner.at[2] + line / ROWS - w.axes[2].before);
    shared.lines[half][line] = address ? address : corner.image.input;
    shared.is_constant[half][line] = !address;
  }

  // Element i of a quad, or of the two that make a pair.
  template <class Bits>
  static DEVICE Word word_of(const Quad<Bits> (&quads)[HALVES], int i) {
    if constexpr (sizeof(Bits) == 1) {
      return __byte_perm(quads[0].words[0], quads[1].words[0], 0x4400 + 0x1111 * i);
    } else if constexpr (sizeof(Bits) == 2) {
      return __byte_perm(quads[0].words[i / 2], quads[1].words[i / 2], i % 2 ? 0x7632 : 0x5410);
    } else {
      return quads[0].words[i];
    }
  }

  // The reverse.
  template <class Bits>
  static DEVICE Quad<Bits> quad_of(const Word (&row)[4], int half) {
    const u32 halves = half ? 0x7632 : 0x5410;
    if constexpr (sizeof(Bits) == 1) {
      return {__byte_perm(__byte_perm(row[0], row[1], 0x6240), __byte_perm(row[2], row[3], 0x6240), halves)};
    } else if constexpr (sizeof(Bits) == 2) {
      return {__byte_perm(row[0], row[1], halves), __byte_perm(row[2], row[3], halves)};
    } else {
      return {row[0], row[1], row[2], row[3]};
    }
  }

  // A lane reads the same four columns of each of its warp's lines, which are `offset` bytes into them.
  template <class Bits>
  DEVICE void stage_quads(i64 offset) const {
    constexpr int WORDS = Quad<Bits>::WORDS;
    const auto line_at = [&](int turn) {
      return turn + 1 < TURNS ? warp_id() + turn * WARPS : lesser<u32>(warp_id() + turn * WARPS, LINES - 1);
    };
    Word words[TURNS * HALVES * WORDS] = {};
    const auto fill = [&](auto quad_at) {
#pragma unroll
      for (int i = 0; i < TURNS * HALVES; i++) {
        const Quad<Bits> quad = quad_at(i % HALVES, line_at(i / HALVES), Quad<Bits>::from(words + i * WORDS));
#pragma unroll
        for (int k = 0; k < WORDS; k++) words[i * WORDS + k] = quad.words[k];
      }
    };
    if (p.loads_quads) {
      fill([&](int half, u32 line, Quad<Bits>) {
        return *global<const Quad<Bits>>(shared.lines[half][line] + offset);
      });
    } else {
      fill([&](int half, u32 line, Quad<Bits>) {
        return Quad<Bits>::of([&](int i) {
          return *global<const Bits>(shared.lines[half][line] + offset + i * w.axes[0].stride);
        });
      });
    }
    if (w.axes[1].border == BORDER_CONSTANT || (DEPTH > 1 && w.axes[2].border == BORDER_CONSTANT)) {
      const Quad<Bits> constant = Quad<Bits>::of([&](int) { return w.fill; });
      fill([&](int half, u32 line, Quad<Bits> read) {
        return shared.is_constant[half][line] ? constant : read;
      });
    }
    Keys<Bits>::convert_words(w.order, words);
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) {
      if (turn + 1 == TURNS && warp_id() + turn * WARPS >= LINES) break;
      Quad<Bits> quads[HALVES];
#pragma unroll
      for (int half = 0; half < HALVES; half++)
        quads[half] = Quad<Bits>::from(words + (turn * HALVES + half) * WORDS);
#pragma unroll
      for (int i = 0; i < 4; i++) {
        shared.keys[(RADIUS + i) % 4][(warp_id() + turn * WARPS) * PITCH + lane_id() + (RADIUS + i) / 4] =
            word_of(quads, i);
      }
    }
  }

  // One column of one line, whose element has the coordinate x.
  template <class Bits>
  DEVICE Word read_one(u32 line, i64 x) const {
    const i64 source = source_of(w.axes[0], x);
    Quad<Bits> quads[HALVES] = {};
#pragma unroll
    for (int half = 0; half < HALVES; half++) {
      const bool is_constant = source < 0 || shared.is_constant[half][line];
      quads[half].words[0] =
          load_bits<Bits>(w, is_constant ? 0 : shared.lines[half][line] + source * w.axes[0].stride);
    }
    return word_of(quads, 0);
  }

  template <class Bits>
  DEVICE void stage() const {
    const WindowAxis& axis = w.axes[0];
    // The coordinate of column 0, and the columns that some output's window reaches.
    const i64 start = corner.at[0] - axis.before;
    const int reached = lesser<i64>(axis.extent.value - corner.at[0], OUT_X) + SIDE - 1;
    // The lanes from `first` to `end` have four columns inside the image.
    const int first = (greater<i64>(-start - RADIUS, 0) + 3) / 4;
    const int end = greater<int>(lesser<i64>(axis.extent.value - start - RADIUS, OUT_X) / 4, first);
    // The other columns are read one by one. A thread's first is in flight with the quads.
    const u32 others = greater(reached - 4 * (end - first), RADIUS + 4 * first);
    const auto column_of = [&](u32 i) {
      return i / LINES < RADIUS + 4 * first ? i / LINES : i / LINES + 4 * (end - first);
    };
    const auto read_other = [&](u32 i) {
      return i < others * LINES ? read_one<Bits>(i % LINES, start + column_of(i)) : 0;
    };
    Word other[1] = {read_other(threadIdx.x)};
    if (lane_id() >= first && lane_id() < end)
      stage_quads<Bits>((start + RADIUS + 4 * lane_id()) * axis.stride);
#pragma unroll 1
    for (u32 i = threadIdx.x; i < others * LINES; i += THREADS) {
      Keys<Bits>::convert_words(w.order, other);
      shared.keys[column_of(i) % 4][i % LINES * PITCH + column_of(i) / 4] = other[0];
      other[0] = read_other(i + THREADS);
    }
  }

  using Group = Word[Network::DEPTH][Network::HEIGHT][4];

  // `room` is the outputs that exist along each axis, from the group's first on.
  template <class Bits>
  DEVICE void store(const Group& group, Bits* first, const int (&room)[3]) const {
    const u64 step_x = w.axes[0].output_stride.value, step_y = w.axes[1].output_stride.value;
    const u64 step_z = w.axes[2].output_stride.value;
    const auto each_quad = [&](auto write) {
#pragma unroll
      for (int i = 0; i < HALVES * Network::DEPTH * Network::HEIGHT; i++) {
        const int half = i % HALVES, row = i / HALVES % Network::HEIGHT, plane = i / HALVES / Network::HEIGHT;
        const int y = row + half * OUT_Y;
        write(quad_of<Bits>(group[plane][row], half).values(w), first + y * step_y + plane * step_z,
              y < room[1] && plane < room[2]);
      }
    };
    if (p.stores_quads && room[0] >= 4) {
      each_quad([&](Quad<Bits> quad, Bits* to, bool exists) {
        if (exists) quad.store_aligned(to);
      });
    } else {
      each_quad(
          [&](Quad<Bits> quad, Bits* to, bool exists) { quad.store(to, step_x, exists ? room[0] : 0); });
    }
  }

  template <class Act>
  DEVICE void with_bits(Act act) const {
    if constexpr (!PAIRS) {
      act(Word{});
    } else if (w.element_bytes == 1) {
      act(u8{});
    } else {
      act(u16{});
    }
  }

  DEVICE int room_along(int axis) const {
    return lesser<i64>(w.axes[axis].extent.value - corner.at[axis], 256);
  }

  DEVICE void run() const {
    find_lines();
    __syncthreads();
    with_bits([&](auto bits) { stage<decltype(bits)>(); });
    __syncthreads();
    const int x = 4 * lane_id(), z = DEPTH > 1 ? warp_id() / WARPS_Y * Network::DEPTH : 0;
    int y = warp_id() % WARPS_Y * ROUNDS * Network::HEIGHT;
    int room[3] = {room_along(0) - x, room_along(1) - y, DEPTH > 1 ? room_along(2) - z : 1};
    if (room[0] <= 0 || room[2] <= 0) return;
    u64 index = corner.image.output + (corner.at[0] + x) * w.axes[0].output_stride.value +
                (corner.at[1] + y) * w.axes[1].output_stride.value;
    if (DEPTH > 1) index += (corner.at[2] + z) * w.axes[2].output_stride.value;
#pragma unroll 1
    for (int round = 0; round < ROUNDS && room[1] > 0; round++) {
      const Word* const own = &shared.keys[0][(z * ROWS + y) * PITCH + lane_id()];
      const auto load = [&](int dx, int dy, int dz) {
        return own[(dx % 4 * LINES + dz * ROWS + dy) * PITCH + dx / 4];
      };
      Group group;
      Network::template run<Comparator<Word, PAIRS, BY_SUMS>>(load, group);
      with_bits([&](auto bits) { store(group, global<decltype(bits)>(w.output) + index, room); });
      y += Network::HEIGHT;
      room[1] -= Network::HEIGHT;
      index += Network::HEIGHT * w.axes[1].output_stride.value;
    }
  }
};

// The grid has a block for each tile.
template <class Tile>
DEVICE void filter_tile(const NetworkFilterParams& p) {
  __shared__ typename Tile::Shared shared;
  const u32 row = blockIdx.x / p.tiles[0], plane = row / p.tiles[1], image = plane / p.tiles[2];
  const TileCorner corner{image_at(p.windows, image),
                          {i64{blockIdx.x - row * p.tiles[0].value} * Tile::OUT_X,
                           i64{row - plane * p.tiles[1].value} * (Tile::HALVES * Tile::OUT_Y),
                           i64{plane - image * p.tiles[2].value} * Tile::OUT_Z}};
  Tile{p, p.windows, shared, corner}.run();
}

#define NETWORK_KERNEL(name, Word, pairs, side, depth, rounds, blocks)         \
  extern "C" __global__ void __launch_bounds__(NETWORK_FILTER_THREADS, blocks) \
      filter_network_##name(PARAMS NetworkFilterParams p) {                    \
    follow_previous_launch();                                                  \
    filter_tile<NetworkTile<Word, pairs, side, depth, rounds>>(p);             \
  }

NETWORK_KERNEL(3_pairs, u32, true, 3, 1, 2, 7)
NETWORK_KERNEL(5_pairs, u32, true, 5, 1, 2, 5)
NETWORK_KERNEL(7_pairs, u32, true, 7, 1, 1, 3)
NETWORK_KERNEL(9_pairs, u32, true, 9, 1, 1, 2)
NETWORK_KERNEL(cube_pairs, u32, true, 3, 3, 2, 3)
NETWORK_KERNEL(3_32, u32, false, 3, 1, 2, 7)
NETWORK_KERNEL(5_32, u32, false, 5, 1, 2, 5)
NETWORK_KERNEL(7_32, u32, false, 7, 1, 1, 4)
NETWORK_KERNEL(9_32, u32, false, 9, 1, 1, 3)
NETWORK_KERNEL(11_32, u32, false, 11, 1, 1, 2)
NETWORK_KERNEL(cube_32, u32, false, 3, 3, 2, 4)
NETWORK_KERNEL(3_64, u64, false, 3, 1, 1, 5)
NETWORK_KERNEL(5_64, u64, false, 5, 1, 1, 3)
