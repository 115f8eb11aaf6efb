// Both passes in one plain launch, for dense channels so short that a block or a cluster takes them whole.
//
// A column is a channel, or the channels that share a packet. Some threads of the block, its members, sum a
// column. A clerk for each channel turns the sums into coefficients, and the members write the result. A
// thread's last batch of packets waits in its registers meanwhile, and earlier ones come from the cache
// again.
//
// The forward sums are about 0, so they simply add. If the mean turns out to be so far away that they cancel,
// the block sums again, about that mean.

#include "batchnorm/exact_apply.cuh"
#include "batchnorm/exchange.cuh"

// SPREAD is the number of channels in a packet.
template <class T, int SPREAD, bool BACKWARD>
class Whole {
  using At = DensePlace<T>;
  static constexpr Fusions FUSIONS = Fusions::ALL_FAVOURING_PLAIN;
  using State = Lanes<T, At, BACKWARD, FUSIONS>;
  using Real = RealOf<T>;
  using Channel = Coefficients<Real>;
  static constexpr int LANES = At::LANES, ITEMS = WHOLE_PACKETS;
  // A constant channel's shift is exact by the third.
  static constexpr u32 MOST_ROUNDS = 4;

  struct Sums {
    Real sum, squares;

    DEVICE void add(const Sums& other) {
      sum += other.sum;
      squares += other.squares;
    }
  };

  struct Shared {
    CoefficientTable<Real, WHOLE_MEMBERS> channels;
    union {
      // For each warp, or each column within a warp, and each of its channels.
      Sums of_warps[WHOLE_MEMBERS];
      // Once a channel has left the range.
      Pair totals[WHOLE_MEMBERS];
    };
    bool left_range[WHOLE_MEMBERS];
    // Of each warp of clerks.
    u8 findings[32];
  };

  const NormParams& p;
  const Columns& columns = p.columns;
  const u32 width = 1 << columns.log_width, log_team = columns.log_width + columns.log_members;
  const u32 parts = 1 << columns.log_parts, part = blockIdx.x & parts - 1;
  // This thread's column, counted within the block, and its place among that column's members.
  const u32 own_column = (threadIdx.x >> log_team << columns.log_width) + (threadIdx.x & width - 1);
  const u32 member = threadIdx.x >> columns.log_width & (1 << columns.log_members) - 1;
  // Its channel, counted within the block, if it is a clerk.
  const u32 clerk = threadIdx.x - columns.first_clerk;
  const u32 first_packet = (part << columns.log_members) + member, stride = parts << columns.log_members;
  // Of the column: its first packet, and how many packets this thread may touch.
  u32 column, origin, packets;
  At at[ITEMS];
  typename State::Item items[ITEMS];
  State state;

  DEVICE void enter(u32 first_column) {
    column = first_column + own_column;
    const u32 sample = column / columns.in_sample;
    const u32 within = column - sample * columns.in_sample.value;
    origin = sample * columns.sample_packets + within * columns.run.value;
    packets = own_column < columns.in_block && column < columns.count ? columns.packets : 0;
  }

  // One that is not live is the tensor's first, so that loads need no branches.
  DEVICE At place(u32 step) const {
    const u32 packet = first_packet + step * stride;
    At at;
    at.live = packet < packets;
    const u32 row = SPREAD > 1 ? packet : packet / columns.run;
    at.offset = at.live ? origin + packet + row * columns.gap : 0;
    at.keeps_stores = true;
    return at;
  }

  DEVICE void load(u32 batch) {
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
      at[i] = place(batch * ITEMS + i);
      items[i] = State::load(p, at[i], true);
    }
  }

  // A lane's channel, counted within the block.
  DEVICE u32 channel_of(int lane) const { return own_column * SPREAD + lane % SPREAD; }

  DEVICE void adopt(Shared& shared) {
#pragma unroll
    for (int i = 0; i < LANES; i++) state.k[i] = i < SPREAD ? shared.channels[channel_of(i)] : state.k[0];
  }

  // Starts with the first batch loaded, and ends with the last.
  DEVICE void sum() {
    state.clear_sums();
#pragma unroll 1
    for (u32 batch = 1;; batch++) {
      State::with_summing_fusion(p, [&](auto fusion) {
#pragma unroll
        for (int i = 0; i < ITEMS; i++) {
          if (at[i].live) state.accumulate(p, fusion, at[i], items[i], false);
        }
      });
      if (batch == columns.batches) break;
      load(batch);
    }
  }

  // Leaves each warp's sums in shared memory.
  DEVICE void add_up_warp(Shared& shared) const {
    Sums own[SPREAD];
#pragma unroll
    for (int i = 0; i < LANES; i++) {
      const Sums lane{state.sum[i], state.squares[i]};
      if (i < SPREAD) {
        own[i] = lane;
      } else {
        own[0].add(lane);
      }
    }
    const u32 in_warp = lesser(1u << log_team, 32u);
#pragma unroll 1
    for (u32 distance = width; distance < in_warp; distance *= 2) {
      const auto other = [&](Real value) { return __shfl_xor_sync(ALL_LANES, value, distance); };
#pragma unroll
      for (Sums& sums : own) sums.add({other(sums.sum), other(sums.squares)});
    }
    if ((threadIdx.x & in_warp - 1) >= width) return;
    const u32 warp = (threadIdx.x & (1 << log_team) - 1) / 32;
#pragma unroll
    for (int i = 0; i < SPREAD; i++)
      shared.of_warps[warp * columns.in_block * SPREAD + channel_of(i)] = own[i];
  }

  // A channel's sums over the block.
  DEVICE Sums add_up_block(const Shared& shared, u32 c) const {
    const u32 warps = (1 << log_team) / 32, step = columns.in_block * SPREAD;
    Sums total = shared.of_warps[c];
    if (warps < 2) return total;
    total.add(shared.of_warps[step + c]);
#pragma unroll 1
    for (u32 warp = 2; warp < warps; warp += 2) {
      Sums two = shared.of_warps[warp * step + c];
      two.add(shared.of_warps[(warp + 1) * step + c]);
      total.add(two);
    }
    return total;
  }

  DEVICE Sums add_up_blocks(bool is_clerk, const Sums& own) const {
    return add_up_cluster(reinterpret_cast<Sums*>(dynamic_shared) + clerk * parts, 1, part, parts, is_clerk,
                          own);
  }

  enum Finding { DONE, AGAIN, LEFT_RANGE };

  // The two roles meet at different instructions, which only a barrier that is not aligned allows.
  static DEVICE void meet() { __barrier_sync(0); }

  // A clerk's warp calls it before `agree`.
  DEVICE void report(Shared& shared, bool cancels, bool left_range) const {
    const bool any_cancels = !BACKWARD && __any_sync(ALL_LANES, cancels);
    const Finding otherwise = __any_sync(ALL_LANES, left_range) ? LEFT_RANGE : DONE;
    if (lane_id() == 0) shared.findings[clerk / 32] = any_cancels ? AGAIN : otherwise;
  }

  // A barrier, after which all threads know what the clerks found.
  DEVICE Finding agree(const Shared& shared) const {
    meet();
    const bool is_reported = columns.first_clerk + 32 * lane_id() < blockDim.x;
    const u32 finding = is_reported ? shared.findings[lane_id()] : DONE;
    if (__builtin_expect(!__any_sync(ALL_LANES, finding != DONE), 1)) return DONE;
    if (BACKWARD || !__any_sync(ALL_LANES, finding == AGAIN)) return LEFT_RANGE;
    if (parts > 1) cluster_arrive();
    return AGAIN;
  }

  // From the last batch down.
  DEVICE void apply() {
#pragma unroll 1
    for (u32 batch = columns.batches - 1;; batch--) {
      with_fusion<FUSIONS, Real>(p, [&](auto fusion) {
#pragma unroll
        for (int i = 0; i < ITEMS; i++) state.apply(p, fusion, at[i], items[i]);
      });
      if (batch == 0) break;
      load(batch - 1);
    }
  }

  // For a block in which some channels left the range. It has the others' totals.
  DEVICE void finish_exactly(Shared& shared, u32 first_column) {
    const u32 first_channel = first_column * SPREAD, channels = channels_from(first_column);
    enter(first_column);
    __syncthreads();
    for (u32 c = 0; c < channels; c++) {
      if (!shared.left_range[c]) continue;
      const Pair totals = exact_totals<T, BACKWARD>(p, first_channel + c, part == 0);
      if (threadIdx.x == 0) shared.totals[c] = totals;
    }
    __syncthreads();
    // The result may overwrite what the other blocks are still summing.
    if (parts > 1) {
      cluster_arrive();
      cluster_wait();
    }
#pragma unroll 1
    for (u32 step = 0; step < columns.batches * ITEMS; step++) {
      const At at = place(step);
      if (!at.live) continue;
      apply_exactly<T, BACKWARD>(p, at, [&](int lane) {
        return ChannelTotals{first_channel + channel_of(lane), shared.totals[channel_of(lane)]};
      });
    }
  }

  static __device__ __noinline__ void finish_exactly(const NormParams& p, Shared& shared, u32 first_column) {
    Whole(p).finish_exactly(shared, first_column);
  }

  DEVICE u32 channels_from(u32 first_column) const {
    return lesser(columns.in_block, columns.count - first_column) * SPREAD;
  }

  // Both roles pass the same barriers. They return whether a channel left the range.
  DEVICE bool work_as_member(Shared& shared, u32 first_column) {
    enter(first_column);
    load(0);
    if (BACKWARD) {
      meet();
      adopt(shared);
    } else {
#pragma unroll
      for (Channel& k : state.k) k.mean = 0;
    }
#pragma unroll 1
    for (;;) {
      sum();
      add_up_warp(shared);
      meet();
      if (parts > 1) add_up_blocks(false, {});
      const Finding finding = agree(shared);
      if (finding == LEFT_RANGE) return true;
      adopt(shared);
      if (finding == DONE) break;
      if (columns.batches > 1) load(0);
    }
    if (p.tensors[OUTPUT] || p.tensors[GRAD_RESIDUAL]) apply();
    return false;
  }

  DEVICE bool work_as_clerk(Shared& shared, u32 first_column) const {
    const bool has_channel = clerk < channels_from(first_column);
    const u32 channel = first_column * SPREAD + (has_channel ? clerk : 0);
    const Inputs in(p, channel);
    if (BACKWARD) {
      shared.channels[clerk] =
          p.activation ? Channel::forward(in, Statistics::given(p, in)) : Channel{Real(in.mean)};
      meet();
    }
    Real shift = 0;
#pragma unroll 1
    for (u32 round = 1;; round++) {
      meet();
      Sums sums = add_up_block(shared, has_channel ? clerk : 0);
      if (parts > 1) sums = add_up_blocks(true, sums);
      const Moments total{columns.positions, shift, sums.sum, sums.squares};
      const double share = columns.share;
      const auto outcome = Outcome<BACKWARD>::template of<Real>(p, in, total, share);
      const auto [k, left_range] = coefficients_of<T>(p, in, outcome);
      shared.channels[clerk] = k;
      const bool is_far = total.deviations(share) * 8 <= total.squares;
      const bool cancels = !BACKWARD & !left_range & is_far & (k.mean != shift) & (round < MOST_ROUNDS);
      shift = k.mean;
      report(shared, has_channel & cancels, has_channel & left_range);
      const Finding finding = agree(shared);
      if (finding == AGAIN) continue;
      if (has_channel && part == 0 && !left_range) outcome.conclude(p, channel, in);
      if (finding == DONE) return false;
      shared.left_range[clerk] = left_range;
      shared.totals[clerk] = outcome.totals();
      return true;
    }
  }

 public:
  DEVICE explicit Whole(const NormParams& p) : p(p) {}

  // A launch of clusters has a cluster for all columns.
  DEVICE void run() {
    __shared__ Shared shared;
    if (parts > 1) cluster_arrive_unordered();
    follow_previous_launch();
    advance_counter(p);
    const u32 each = columns.in_block, step = (gridDim.x >> columns.log_parts) * each;
#pragma unroll 1
    for (u32 first = (blockIdx.x >> columns.log_parts) * each;; first += step) {
      const bool is_member = threadIdx.x < columns.first_clerk;
      const bool left_range = is_member ? work_as_member(shared, first) : work_as_clerk(shared, first);
      if (MAY_LEAVE_RANGE<T> && left_range) finish_exactly(p, shared, first);
      if (columns.count - first <= step) return;
      __syncthreads();
    }
  }
};

// The most members leave room for one warp of clerks.
#define KERNEL(name, ...)                                             \
  extern "C" __global__ void __launch_bounds__(WHOLE_MEMBERS + 32, 1) \
      batchnorm_whole_##name(PARAMS NormParams p) {                   \
    Whole<__VA_ARGS__>(p).run();                                      \
  }

#define KERNELS_FOR(name, T, backward)  \
  KERNEL(name##_planes, T, 1, backward) \
  KERNEL(name##_rows, T, 16 / sizeof(T), backward)

#define KERNELS(type, T)                \
  KERNELS_FOR(forward_##type, T, false) \
  KERNELS_FOR(backward_##type, T, true)

KERNELS(f16, __half)
KERNELS(bf16, __nv_bfloat16)
KERNELS(f32, float)
KERNELS(f64, double)
