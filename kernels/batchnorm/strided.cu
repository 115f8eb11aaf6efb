// Batchnorm of tensors with any strides and alignment, and with a mask. A launch sums, writes, or does both.
//
// A block takes a tile of neighbouring channels. Each thread is a member of one channel's team. The block's
// first threads are also the channels' clerks, which turn sums into coefficients. A member's last packet
// waits in its registers meanwhile, and its first ones in shared memory. Any others come from the cache
// again.

#include "batchnorm/exact_apply.cuh"
#include "batchnorm/exchange.cuh"
#include "batchnorm/given.cuh"
#include "batchnorm/strand.cuh"

// As `Moments`, in a thread's own precision. Forward, the shift follows the mean, so no sum cancels.
template <class Real, bool BACKWARD>
struct alignas(16) Sums {
  Real shift, sum, squares;
  u32 count;

  DEVICE void move_to(Real target) {
    const Real apart = count == 0 ? 0 : shift - target;
    const Real moved = fma(Real(count), apart, sum);
    squares = fma(apart, sum + moved, squares);
    sum = moved;
    shift = target;
  }

  DEVICE void recentre() {
    if (!BACKWARD && count > 0 && isfinite(squares)) move_to(shift + sum * __fdividef(1, count));
  }

  DEVICE void add(Sums other) {
    if (!BACKWARD) {
      const Real between =
          fma(other.shift - shift, Real(__fdividef(other.count, count + other.count)), shift);
      const Real target = count == 0 ? other.shift : between;
      if (other.count > 0) move_to(target);
      other.move_to(shift);
    }
    sum += other.sum;
    squares += other.squares;
    count += other.count;
  }

  DEVICE Sums of_lane_across(u32 distance) const {
    const auto across = [&](auto value) { return __shfl_xor_sync(ALL_LANES, value, distance); };
    return {BACKWARD ? 0 : across(shift), across(sum), across(squares), across(count)};
  }

  DEVICE Moments widened() const { return {double(count), BACKWARD ? 0.0 : shift, sum, squares}; }
};

enum class Form {
  PLAIN,
  // Any activation, residual or mask, and the backward pass of eval.
  FUSED,
  // Plain, where a channel is one short packet. Its only member is its clerk, too.
  SHORT,
};

template <class T, bool BACKWARD, Form FORM>
class Strided {
  static constexpr bool FUSED = FORM == Form::FUSED;
  static constexpr int LANES = FORM == Form::SHORT
                                   ? SHORT_LANES
                                   : STRIDED_LANES / (BACKWARD || FUSED ? 2 : 1) / (sizeof(T) == 8 ? 2 : 1);
  static constexpr Fusions FUSIONS = FUSED ? Fusions::ALL : Fusions::NONE;
  using At = StrandPlace<T, LANES, FUSED>;
  using State = Lanes<T, At, BACKWARD, FUSIONS>;
  using Fusion = typename State::TailFusion;
  using Real = RealOf<T>;
  using Channel = Coefficients<Real>;
  using Own = Sums<Real, BACKWARD>;
  // Of a plain packet, in 16 bytes: the input, and after that the gradient.
  static constexpr int WORDS = (LANES * sizeof(T) * (BACKWARD ? 2 : 1) + 15) / 16;

  // What a clerk knows of its channel, and tells its team.
  struct Notice {
    union {
      Inputs in;
      // Once the channel has left the range.
      double totals[2];
    };
    Channel k;
    bool left_range;
  };
  static_assert(sizeof(Notice) <= STRIDED_NOTICE_BYTES && sizeof(Own) <= 4 * sizeof(Real));

  const NormParams& p;
  const Teams& teams = p.strided;
  const u32 width = 1 << teams.log_width, members = 1 << teams.log_members;
  // This thread's channel, counted within the tile, and its place in that channel's team.
  const u32 own_channel = (threadIdx.x >> teams.log_run) & (width - 1);
  const u32 member = (threadIdx.x >> teams.log_run >> teams.log_width << teams.log_run) +
                     (threadIdx.x & (1 << teams.log_run) - 1);
  Notice* const notices = reinterpret_cast<Notice*>(dynamic_shared + teams.kept * WORDS * blockDim.x);
  Own* const of_warps = reinterpret_cast<Own*>(notices + (width + 1 & ~1));
  u32 first_channel, part;
  At at;
  typename State::Item item;
  State state;

  DEVICE Strided(const NormParams& p, u32 turn) : p(p) {
    const u32 slow = turn / teams.neighbours;
    const u32 fast = turn - slow * teams.neighbours.value;
    first_channel = (teams.is_cluster ? slow : fast) << teams.log_width;
    part = teams.is_cluster ? fast : slow;
  }

  DEVICE u32 channels() const { return lesser(width, p.channels - first_channel); }

  DEVICE void enter(u32 round) {
    at.enter(p, first_channel + own_channel, (u64{round} * teams.parts + part << teams.log_members) + member);
  }

  DEVICE void load(u32 step) {
    at.go_to(step);
    item = State::load(p, at, teams.writes);
  }

  // Where a packet that this thread has summed waits in shared memory.
  DEVICE uint4& kept(u32 packet, int word) const {
    return dynamic_shared[(packet * WORDS + word) * blockDim.x + threadIdx.x];
  }

  DEVICE void keep(u32 packet) const {
    uint4 words[WORDS];
    memcpy(words, &item, sizeof words);
#pragma unroll
    for (int i = 0; i < WORDS; i++) kept(packet, i) = words[i];
  }

  DEVICE void load_again(u32 round, u32 step) {
    const u32 packet = round * teams.steps + step;
    if (FUSED || packet >= teams.kept) return load(step);
    uint4 words[WORDS];
#pragma unroll
    for (int i = 0; i < WORDS; i++) words[i] = kept(packet, i);
    memcpy(&item, words, sizeof words);
    at.go_to(step);
  }

  DEVICE void adopt(const Channel own) {
#pragma unroll
    for (Channel& k : state.k) k = own;
  }

  DEVICE bool takes_part(int lane) const { return FUSED ? item.valid >> lane & 1 : lane < at.lanes; }

  DEVICE void accumulate(Own& own) const {
    Real factor[LANES], sum = 0, squares = 0;
    if (BACKWARD) {
      state.gradient(p, Fusion{}, at, item, factor);
      own.shift = state.k[0].mean;
    } else if (own.count == 0) {
#pragma unroll
      for (int i = FUSED ? LANES - 1 : 0; i >= 0; i--) own.shift = takes_part(i) ? item.x[i] : own.shift;
    }
#pragma unroll
    for (int i = 0; i < LANES; i++) {
      const Real centred = (BACKWARD && !FUSED) || takes_part(i) ? item.x[i] - own.shift : 0;
      if (!BACKWARD) factor[i] = centred;
      sum += factor[i];
      squares = fma(factor[i], centred, squares);
    }
    own.sum += sum;
    own.squares += squares;
    own.count += FUSED ? count_bits(item.valid) : at.lanes;
    own.recentre();
  }

  // The clerks read their channels' inputs. The backward sums need the forward pass's coefficients.
  DEVICE void look_up_channels() {
    if (threadIdx.x < channels()) {
      const Inputs in(p, first_channel + threadIdx.x);
      Notice& notice = notices[threadIdx.x];
      notice.in = in;
      if (BACKWARD)
        notice.k = FUSED ? Channel::forward(in, Statistics::given(p, in)) : Channel{Real(in.mean)};
    }
    if (!BACKWARD || !teams.sums) return;
    __syncthreads();
    adopt(notices[own_channel].k);
  }

  // Ends with the last packet loaded. If the launch sums, it leaves each warp's sums in shared memory.
  DEVICE void read() {
    Own own{};
    u32 round = teams.sums ? 0 : teams.rounds - 1;
#pragma unroll 1
    do {
      enter(round);
      u32 step = teams.sums ? 0 : teams.steps - 1;
#pragma unroll 1
      do {
        load(step);
        if (!teams.sums || (round | step) == 0) look_up_channels();
        if (!teams.sums) return;
        accumulate(own);
        const u32 packet = round * teams.steps + step;
        if (!FUSED && packet < teams.kept) keep(packet);
      } while (++step < teams.steps);
    } while (++round < teams.rounds);
#pragma unroll 1
    for (u32 bits = teams.member_lanes; bits; bits &= bits - 1) own.add(own.of_lane_across(bits & -bits));
    if (!(threadIdx.x & teams.member_lanes))
      of_warps[(member >> count_bits(teams.member_lanes)) * width + own_channel] = own;
  }

  DEVICE u32 team_warps() const { return members >> count_bits(teams.member_lanes); }

  // A clerk's channel's sums over the block.
  DEVICE Moments add_up_block() const {
    Moments total = of_warps[threadIdx.x].widened();
#pragma unroll 1
    for (u32 warp = 1; warp < team_warps(); warp++) total.add(of_warps[warp * width + threadIdx.x].widened());
    return total;
  }

  // From the last packet down.
  DEVICE void write() {
#pragma unroll 1
    for (u32 round = teams.rounds - 1, step = teams.steps - 1;; load_again(round, --step)) {
      state.apply(p, Fusion{}, at, item);
      if (step > 0) continue;
      if (round == 0) return;
      enter(--round);
      step = teams.steps;
    }
  }

  // Sums and writes the channels that left the range.
  DEVICE void finish_exactly() {
    for (u32 c = 0; c < channels(); c++) {
      if (!notices[c].left_range) continue;
      const u32 channel = first_channel + c;
      const Pair totals =
          teams.sums ? exact_totals<T, BACKWARD>(p, channel, part == 0) : given_totals<BACKWARD>(p, channel);
      if (threadIdx.x > 0) continue;
      notices[c].totals[0] = totals.first;
      notices[c].totals[1] = totals.second;
      hand_over(p, channel, totals);
    }
    __syncthreads();
    // The result may overwrite what the other blocks are still summing.
    if (teams.is_cluster) {
      cluster_arrive();
      cluster_wait();
    }
    if (!teams.writes || own_channel >= channels() || !notices[own_channel].left_range) return;
    const auto [first, second] = notices[own_channel].totals;
    const ChannelTotals own{first_channel + own_channel, {first, second}};
#pragma unroll 1
    for (u64 position = u64{part} * members + member; position < p.positions;
         position += u64{teams.parts} * members) {
      StridedPlace<T> element;
      element.locate(p, own.channel, position);
      apply_exactly<T, BACKWARD>(p, element, [&](int) { return own; });
    }
  }

  static __device__ __noinline__ void finish_exactly(const NormParams& p, u32 turn) {
    Strided(p, turn).finish_exactly();
  }

  DEVICE CheckedCoefficients<Real> conclude(u32 channel, const Inputs& in, const Moments& total) const {
    const double share = FUSED && p.tensors[MASK] ? total.share() : teams.share;
    const auto outcome = Outcome<BACKWARD>::template of<Real>(p, in, total, share);
    const auto checked = coefficients_of<T>(p, in, outcome);
    if (part == 0 && !checked.left_range) {
      hand_over(p, channel, outcome.totals());
      outcome.conclude(p, channel, in);
    }
    return checked;
  }

  // Returns whether a channel left the range.
  DEVICE bool work() {
    const bool is_clerk = threadIdx.x < channels();
    const u32 channel = first_channel + threadIdx.x;
    read();
    CheckedCoefficients<Real> checked{};
    if (teams.sums) {
      __syncthreads();
      Moments total{};
      if (is_clerk) total = add_up_block();
      if (teams.is_cluster) {
        Moments* const of_blocks = reinterpret_cast<Moments*>(of_warps + team_warps() * width);
        total = add_up_cluster(of_blocks + threadIdx.x, width, part, teams.parts, is_clerk, total);
      } else if (teams.parts > 1) {
        if (is_clerk) global<Moments>(p.slots)[u64{channel} * teams.parts + part] = total;
        return false;
      }
      if (is_clerk) checked = conclude(channel, Inputs(notices[threadIdx.x].in), total);
    } else if (is_clerk) {
      checked =
          given_coefficients<T, BACKWARD, FUSIONS>(p, channel, Inputs(notices[threadIdx.x].in), part == 0);
    }
    if (threadIdx.x < width) {
      notices[threadIdx.x].k = checked.k;
      notices[threadIdx.x].left_range = checked.left_range;
    }
    const bool left_range = any_in_block<T>(checked.left_range);
    adopt(notices[own_channel].k);
    if (teams.writes && !(MAY_LEAVE_RANGE<T> && notices[own_channel].left_range)) write();
    return left_range;
  }

  DEVICE bool work_alone() {
    const bool has_channel = threadIdx.x < channels();
    const u32 channel = first_channel + threadIdx.x;
    CheckedCoefficients<Real> checked{};
    if (has_channel) {
      at.enter(p, channel);
      load(0);
      const Inputs in(p, channel);
      if (teams.sums) {
        Own own{};
        adopt({Real(in.mean)});
        accumulate(own);
        checked = conclude(channel, in, own.widened());
      } else {
        checked = given_coefficients<T, BACKWARD, FUSIONS>(p, channel, in, true);
      }
      adopt(checked.k);
      if (teams.writes && !checked.left_range) state.apply(p, Fusion{}, at, item);
    }
    if (!MAY_LEAVE_RANGE<T>) return false;
    notices[threadIdx.x].left_range = checked.left_range;
    return __syncthreads_or(checked.left_range);
  }

 public:
  // A launch of clusters has a cluster for each tile.
  static DEVICE void run(const NormParams& p) {
    const Teams& teams = p.strided;
    if (teams.is_cluster) cluster_arrive_unordered();
    follow_previous_launch();
    advance_counter(p);
#pragma unroll 1
    for (u32 next = blockIdx.x;;) {
      const u32 turn = p.reversed ? teams.turns - 1 - next : next;
      Strided tile(p, turn);
      if (FORM == Form::SHORT ? tile.work_alone() : tile.work()) finish_exactly(p, turn);
      next += gridDim.x;
      if (next >= teams.turns) return;
      __syncthreads();
    }
  }
};

#define KERNEL(name, threads, blocks, ...)                      \
  extern "C" __global__ void __launch_bounds__(threads, blocks) \
      batchnorm_strided_##name(PARAMS NormParams p) {           \
    Strided<__VA_ARGS__>::run(p);                               \
  }

#define KERNELS_FOR(name, T, backward)                                   \
  KERNEL(name, STRIDED_THREADS, 2, T, backward, Form::PLAIN)             \
  KERNEL(name##_fused, STRIDED_THREADS / 2, 3, T, backward, Form::FUSED) \
  KERNEL(name##_short, STRIDED_THREADS / 2, 5, T, backward, Form::SHORT)

#define KERNELS(type, T)                \
  KERNELS_FOR(forward_##type, T, false) \
  KERNELS_FOR(backward_##type, T, true)

KERNELS(f16, __half)
KERNELS(bf16, __nv_bfloat16)
KERNELS(f32, float)
KERNELS(f64, double)
