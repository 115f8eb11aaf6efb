// The arithmetic on each element: what a thread sums, and what it writes.
#pragma once

#include "batchnorm/fusion.cuh"
#include "batchnorm/tile.cuh"

// A thread's state for one slice.
template <class T, class At, bool BACKWARD, Fusions FUSIONS>
struct Lanes {
  static constexpr bool MAY_HAVE_EXTRAS = FUSIONS != Fusions::NONE && FUSIONS != Fusions::ACTIVATIONS;
  static constexpr bool SERVES_ALL = MAY_HAVE_EXTRAS && FUSIONS != Fusions::COMMON;
  static constexpr int LANES = At::LANES;
  static constexpr bool IS_RAGGED = At::IS_RAGGED, HAS_TAIL = At::IS_DENSE;
  using Real = RealOf<T>;
  using Value = typename At::Value;
  using Sums = std::conditional_t<sizeof(Real) == 8, Moments, NarrowMoments<BACKWARD>>;
  using Channel = Coefficients<Real>;
  using Table = CoefficientTable<Real, NORM_THREADS * LANES / 2>;

  using TailFusion = std::conditional_t<FUSIONS == Fusions::NONE, NoFusion, AnyFusion<Real>>;

  // All that is read for one packet.
  struct Item {
    Value x, second;
    u32 bits, valid;
  };

  // Shared memory in which threads hand over their sums, and later find the channels' coefficients.
  struct Scratch {
    union {
      struct {
        Real shift[NORM_THREADS * LANES], sum[NORM_THREADS * LANES], squares[NORM_THREADS * LANES];
      };
      Table channels;
    };
    u32 counts[NORM_THREADS * (IS_RAGGED ? LANES : 1)];
  };

  Channel k[LANES];
  Real sum[LANES], squares[LANES];
  // Of each ragged lane. Otherwise of whole packets, and from bit 24 on the lanes of a last, short one.
  u32 counts[IS_RAGGED ? LANES : 1];

  // Reads what a packet needs besides the input and the gradient.
  template <class Place>
  static DEVICE void load_extras(const NormParams& p, const Place& at, Item& item, bool applying) {
    item.valid = at.valid(p);
    if (MAY_HAVE_EXTRAS && BACKWARD && p.tensors[RELU_BITS]) item.bits = at.load_bits(p);
    if (MAY_HAVE_EXTRAS && !BACKWARD && applying && p.tensors[SECOND]) item.second = at.load(p, SECOND);
  }

  template <class Place>
  static DEVICE Item load(const NormParams& p, const Place& at, bool applying) {
    Item item;
    item.x = at.load(p, INPUT);
    if (BACKWARD) item.second = at.load(p, SECOND);
    load_extras(p, at, item, applying);
    // `gradient` waits for it, where no register could hold it until then.
    if constexpr (SERVES_ALL && BACKWARD && HAS_TAIL) {
      if (p.tensors[RESIDUAL]) prefetch_l2(at.address(p, RESIDUAL));
    }
    return item;
  }

  // The same for several ragged packets. Nothing is waited for until all loads have started.
  template <int N>
  static DEVICE void load_ragged(const NormParams& p, const At (&at)[N], Item (&items)[N], bool applying) {
    const bool has_second = BACKWARD || (applying && p.tensors[SECOND]);
    uint4 x[N], second[N] = {};
    u32 valid[N];
    At::load(p, INPUT, at, x);
    if (has_second) At::load(p, SECOND, at, second);
#pragma unroll
    for (int i = 0; i < N; i++) items[i].bits = BACKWARD && p.tensors[RELU_BITS] ? at[i].load_bits(p) : 0;
    At::valid(p, at, valid);
#pragma unroll
    for (int i = 0; i < N; i++) {
      items[i].x = at[i].mended(p, INPUT, x[i]);
      items[i].second = has_second ? at[i].mended(p, SECOND, second[i]) : Value{};
      items[i].valid = valid[i];
    }
  }

  // Calls visit(fusion) with what `accumulate` needs. The forward sums depend on no fusion.
  template <class Visit>
  static DEVICE void with_summing_fusion(const NormParams& p, Visit visit) {
    with_fusion<BACKWARD ? FUSIONS : Fusions::NONE, Real>(p, visit);
  }

  // Takes each lane's coefficients from those of the slice's channels.
  DEVICE void adopt(const NormParams& p, const Share& share, Table& channels) {
#pragma unroll
    for (int i = 0; i < LANES; i++) k[i] = channels[At::channel_of(p, share, i)];
  }

  DEVICE void clear_sums() {
#pragma unroll
    for (u32& count : counts) count = 0;
#pragma unroll
    for (int i = 0; i < LANES; i++) sum[i] = squares[i] = 0;
  }

  // The backward sums need the forward pass's coefficients. All threads call it, with `scratch` free.
  static DEVICE void look_up_channels(const NormParams& p, const Share& share, Scratch& scratch) {
    if (!BACKWARD) return;
#pragma unroll 1
    for (u32 c = threadIdx.x; c < share.channels; c += NORM_THREADS) {
      const Inputs in(p, share.unfolded(p, c).remainder);
      scratch.channels[c] =
          FUSIONS != Fusions::NONE ? Channel::forward(in, Statistics::given(p, in)) : Channel{Real(in.mean)};
    }
  }

  // Then they call this, which frees `scratch` again.
  DEVICE void begin_sums(const NormParams& p, const Share& share, Scratch& scratch) {
    clear_sums();
#pragma unroll
    for (int i = 0; i < LANES; i++) k[i].mean = 0;
    if (!BACKWARD) return;
    __syncthreads();
    adopt(p, share, scratch.channels);
    __syncthreads();
  }

  // The output's gradient, taken back through the activation.
  template <class Fusion, class Place>
  DEVICE void gradient(const NormParams& p, const Fusion& fusion, const Place& at, const Item& item,
                       Real (&g)[LANES]) const {
    Real y[LANES];
#pragma unroll
    for (int i = 0; i < LANES; i++) {
      g[i] = item.second[i];
      y[i] = k[i].normalised(item.x[i]);
    }
    if (!Fusion::IS_FIXED && p.tensors[RESIDUAL]) {
      const Value residual = at.load(p, RESIDUAL);
#pragma unroll
      for (int i = 0; i < LANES; i++) y[i] += residual[i];
    }
    const bool has_bits = Fusion::IS_FIXED ? Fusion::HAS_EXTRAS : p.tensors[RELU_BITS] != 0;
    fusion.with_activation(p, [&](auto activation) {
      if constexpr (decltype(activation)::IS_GATE) {
        if (has_bits) {
#pragma unroll
          for (int i = 0; i < LANES; i++) g[i] = item.bits >> i & 1 ? g[i] : activation.shut(g[i]);
          return;
        }
      }
#pragma unroll
      for (int i = 0; i < LANES; i++) g[i] = gradient_through(activation, y[i], g[i]);
    });
#pragma unroll
    for (int i = 0; i < LANES; i++) g[i] = item.valid >> i & 1 ? g[i] : 0;
  }

  template <class Place, class Activation>
  static DEVICE void save_gates(const NormParams& p, const Place& at, const Item& item,
                                const Activation& gate, const Real (&y)[LANES]) {
    if constexpr ((At::IS_DENSE || IS_RAGGED) && Activation::IS_GATE) {
      u32 bits = 0;
#pragma unroll
      for (int i = 0; i < LANES; i++) bits |= u32{gate.is_open(y[i])} << i;
      at.store_bits(p, bits & item.valid);
    }
  }

  // `may_be_first` spares the other packets a test.
  template <class Fusion, class Place>
  DEVICE void accumulate(const NormParams& p, const Fusion& fusion, const Place& at, const Item& item,
                         bool may_be_first) {
    if constexpr (IS_RAGGED) {
#pragma unroll
      for (int i = 0; i < LANES; i++) {
        if (!BACKWARD && counts[i] == 0) k[i].mean = item.x[i];
        counts[i] += item.valid >> i & 1;
      }
    } else if (!BACKWARD && may_be_first && counts[0] == 0) {
#pragma unroll
      for (int i = 0; i < LANES; i++) k[i].mean = item.x[i];
    }
    Real factor[LANES];
    if (BACKWARD) gradient(p, fusion, at, item, factor);
#pragma unroll
    for (int i = 0; i < LANES; i++) {
      const Real centred = item.valid >> i & 1 ? item.x[i] - k[i].mean : 0;
      if (!BACKWARD) factor[i] = centred;
      sum[i] += factor[i];
      squares[i] = fma(factor[i], centred, squares[i]);
    }
    if (!IS_RAGGED) counts[0] += item.valid == (1 << LANES) - 1 ? 1 : item.valid << 24;
  }

  // Makes a dense backward item one that `accumulate` takes for nothing.
  DEVICE void blank(Item& item) {
    item.x = item.second = Value{};
    counts[0]--;
  }

  // Now and then, moves each lane's shift to the mean so far. A long sum about a stray first value would
  // cancel.
  template <int ITEMS>
  DEVICE void recentre_after(u32 group, u32 groups) {
    if (BACKWARD || groups <= 32 / ITEMS || group % (128 / ITEMS)) return;
#pragma unroll
    for (int i = 0; i < LANES; i++) {
      const Real count = counts[IS_RAGGED ? i : 0];
      if (count == 0 || !isfinite(squares[i])) continue;
      const Real shift = k[i].mean + sum[i] * __fdividef(1, count);
      const Real apart = shift - k[i].mean;
      const Real rest = fma(-count, apart, sum[i]);
      k[i].mean = shift;
      squares[i] = fma(-apart, sum[i] + rest, squares[i]);
      sum[i] = rest;
    }
  }

  // Adds up the block's sums, and calls emit(channel within the slice, total) once for each that it meets.
  template <class Emit>
  DEVICE void merge_block(const NormParams& p, const Share& share, Scratch& scratch, Emit emit) {
    if constexpr (HAS_TAIL) {
      if (TailPlace<T>::is_mine(p, share))
        accumulate(p, TailFusion{}, TailPlace<T>(p), load(p, TailPlace<T>(p), false), true);
    }
#pragma unroll
    for (int i = 0; i < LANES; i++) {
      if (!BACKWARD) scratch.shift[threadIdx.x * LANES + i] = k[i].mean;
      scratch.sum[threadIdx.x * LANES + i] = sum[i];
      scratch.squares[threadIdx.x * LANES + i] = squares[i];
    }
    constexpr int COUNTS = IS_RAGGED ? LANES : 1;
#pragma unroll
    for (int i = 0; i < COUNTS; i++) scratch.counts[threadIdx.x * COUNTS + i] = counts[i];
    __syncthreads();
    const auto settled = [](Sums sums) {
      if constexpr (!BACKWARD && sizeof(Real) == 8) sums = sums.centred();
      return sums;
    };
    const Share::Met met = share.met(p);
    const auto fetch = [&](u32 c, u32 entry) {
      const u32 i = At::lane_of(p, share, met.first + c, entry);
      if (i == NO_LANE) return Sums{};
      const u32 count = scratch.counts[i * COUNTS / LANES];
      return settled({Real((count & 0xffffff) + (count >> 24 + i % LANES & 1)),
                      BACKWARD ? 0 : scratch.shift[i], scratch.sum[i], scratch.squares[i]});
    };
    merge_channels(met.count, At::entries(p), fetch,
                   [&](u32 c, const Sums& total) { emit(met.first + c, settled(total)); });
  }

  template <class Fusion, class Place>
  DEVICE void apply(const NormParams& p, const Fusion& fusion, const Place& at, const Item& item) const {
    Real result[LANES];
    if (BACKWARD) {
      gradient(p, fusion, at, item, result);
      if (Fusion::HAS_EXTRAS && p.tensors[GRAD_RESIDUAL]) at.store(p, GRAD_RESIDUAL, Value::rounded(result));
      if (!Fusion::IS_FIXED && !p.tensors[OUTPUT]) return;
#pragma unroll
      for (int i = 0; i < LANES; i++) {
        // In eval the input has no part in its gradient, not even an infinite one.
        const Real centred = SERVES_ALL && !p.training ? 0 : item.x[i] - k[i].mean;
        result[i] = k[i].input_gradient(centred, result[i]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < LANES; i++) result[i] = k[i].normalised(item.x[i]);
      if (Fusion::HAS_EXTRAS && p.tensors[SECOND]) {
#pragma unroll
        for (int i = 0; i < LANES; i++) result[i] += item.second[i];
      }
      fusion.with_activation(p, [&](auto activation) {
        if (Fusion::HAS_EXTRAS && p.tensors[RELU_BITS]) save_gates(p, at, item, activation, result);
#pragma unroll
        for (int i = 0; i < LANES; i++) result[i] = activation.value(result[i]);
      });
    }
#pragma unroll
    for (int i = 0; i < LANES; i++) {
      if (At::MAY_BE_MASKED && !(item.valid >> i & 1)) result[i] = 0;
    }
    at.store(p, OUTPUT, Value::rounded(result));
  }

  DEVICE void apply_tail(const NormParams& p, const Share& share) const {
    if constexpr (HAS_TAIL) {
      if (TailPlace<T>::is_mine(p, share))
        apply(p, TailFusion{}, TailPlace<T>(p), load(p, TailPlace<T>(p), true));
    }
  }
};
