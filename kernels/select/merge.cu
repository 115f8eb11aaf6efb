// Rows of tens to hundreds of values. A few neighbouring lanes each sort a run in their registers, and merge
// the runs with a bitonic network. The time depends neither on the values nor much on the number of targets.
// Two rows of narrow keys share the lanes, as the halves of each word.

#include "select/lane_sort.cuh"
#include "select/targets.cuh"

template <class Bits, int PACKETS>
class Merge {
  using K = Keys<Bits>;
  using Key = typename K::Key;
  static constexpr bool PAIRS = K::WIDTH <= 16;
  static constexpr u32 ROWS = PAIRS ? 2 : 1, PER_PACKET = 16 / sizeof(Key), RUN = PACKETS * PER_PACKET;

  // Each lane's part takes an odd number of packets, which keeps the banks apart.
  struct alignas(16) Shared {
    i64 offsets[MOST_MERGE_LANES][RUN | 2];
    Key sorted[MERGE_THREADS][(PACKETS | 1) * PER_PACKET];
  };

  const MergeParams& p;
  Shared& shared;
  const u32 n = p.input.n, lanes = 1 << p.log_lanes, part = threadIdx.x & lanes - 1;

  // From a thread's first row to its second. Neighbouring rows would put the loads of a warp too far apart.
  const u32 apart = !PAIRS ? 0 : p.loads_pairs ? 1 : 32 >> p.log_lanes;

  // The lanes take the row's values in turn. Only those of a run's last packet may not exist.
  DEVICE u32 index_of(u32 i) const { return i << p.log_lanes | part; }

  DEVICE u64 start_of(u64 row) const {
    return p.input.address + offset_of(p.input.kept, lesser(row, p.input.rows - 1));
  }

  DEVICE void load(u64 row, Key (&keys)[RUN]) const {
    const i64* const offsets = shared.offsets[part];
    if (PAIRS && p.loads_pairs) {
      using Pair = std::conditional_t<K::WIDTH == 8, u16, u32>;
      const u64 start = start_of(lesser(row, p.input.rows - 2));
#pragma unroll
      for (u32 i = 0; i < RUN; i++) keys[i] = __ldg(global<const Pair>(start + offsets[i]));
#pragma unroll
      for (u32 i = 0; i < RUN && K::WIDTH == 8; i++) keys[i] = __byte_perm(keys[i], 0, 0x4140);
    } else {
      const u64 start = start_of(row), next = start_of(row + apart);
#pragma unroll
      for (u32 i = 0; i < RUN; i++) {
        keys[i] = __ldg(global<const Bits>(start + offsets[i]));
        if (PAIRS) keys[i] += __ldg(global<const Bits>(next + offsets[i])) * 0x10000u;
      }
    }
    K::convert_words(p.input.order, keys);
#pragma unroll
    for (u32 i = RUN - PER_PACKET; i < RUN; i++) keys[i] = index_of(i) < n ? keys[i] : ~Key{0};
  }

  // Of the first or the second row of a pair.
  DEVICE Key key_at(u32 which, u32 rank) const {
    const Key word = shared.sorted[threadIdx.x - part + rank / RUN][rank % RUN];
    return PAIRS ? u16(word >> 16 * which) : word;
  }

  DEVICE u32 count_nans(u32 which) const {
    if (!K::is_float(p.input.order) || key_at(which, n - 1) != K::LAST) return 0;
    u32 numbers = 0;
#pragma unroll 1
    for (u32 step = RUN * MOST_MERGE_LANES; step > 1;) {
      step = (step + 1) / 2;
      if (key_at(which, lesser(numbers + step, n) - 1) != K::LAST) numbers += step;
    }
    return n - numbers;
  }

  // The whole warp calls it.
  DEVICE u32 first_index(const Key (&keys)[RUN], u32 which, Key key) const {
    const Key mask = PAIRS ? 0xffffu << 16 * which : ~Key{0}, wanted = key << 16 * which;
    u32 first = RUN;
#pragma unroll
    for (int i = RUN - 1; i >= 0; i--) first = (keys[i] ^ wanted) & mask ? first : i;
    first = index_of(first);
#pragma unroll 1
    for (u32 gap = lanes / 2; gap; gap /= 2) first = min(first, __shfl_xor_sync(ALL_LANES, first, gap));
    return first;
  }

  DEVICE void select(u64 row) const {
    Key keys[RUN], sorted[RUN];
    load(row, keys);
#pragma unroll
    for (u32 i = 0; i < RUN; i++) sorted[i] = keys[i];
    LaneSort<Key, PAIRS>::across(sorted, lanes, part);
#pragma unroll
    for (u32 i = 0; i < RUN; i++) shared.sorted[threadIdx.x][i] = sorted[i];
    __syncwarp();
    // The lanes share out the results, but look for an index together.
    const bool together = p.targets.indices;
#pragma unroll 1
    for (u32 result = together ? 0 : part; result < ROWS * p.targets.count; result += together ? 1 : lanes) {
      const u32 which = result % ROWS, t = result / ROWS;
      const Position position = position_of(p.targets, t, n, count_nans(which));
      const u32 rank = position.rank;
      const Key lower = position.is_nan ? K::LAST : key_at(which, rank);
      Answer<Bits> answer{Bits(lower), Bits(position.is_nan ? K::LAST : key_at(which, min(rank + 1, n - 1)))};
      if (together) answer.index = first_index(keys, which, lower);
      if (row + which * apart < p.input.rows && (!together || part == 0))
        answer.write(p.input, p.targets, row + which * apart, t, position);
    }
    __syncwarp();
  }

  DEVICE Merge(const MergeParams& p, Shared& shared) : p(p), shared(shared) {}

 public:
  static DEVICE void run(const MergeParams& p) {
    __shared__ Shared shared;
    const Merge merge(p, shared);
#pragma unroll 1
    for (u32 i = threadIdx.x; i < RUN << p.log_lanes; i += MERGE_THREADS)
      shared.offsets[merge.part][i >> p.log_lanes] = offset_of(p.input.reduced, min(i, merge.n - 1));
    __syncthreads();
    const u32 mine =
        (warp_id() * 32 * ROWS >> p.log_lanes) + (lane_id() >> p.log_lanes << (PAIRS && p.loads_pairs));
    const u32 block_rows = MERGE_THREADS * ROWS >> p.log_lanes;
    for (u64 first = u64{blockIdx.x} * block_rows; first < p.input.rows; first += u64{gridDim.x} * block_rows)
      merge.select(first + mine);
  }
};

#define KERNELS(packets)                              \
  template <class Bits>                               \
  DEVICE void merge_##packets(const MergeParams& p) { \
    Merge<Bits, packets>::run(p);                     \
  }                                                   \
  KERNEL_FOR_EACH_WIDTH(select_merge_##packets, MergeParams, merge_##packets, MERGE_THREADS, 5)

// clang-format off
KERNELS(5) KERNELS(6) KERNELS(7) KERNELS(8)
    // clang-format on
