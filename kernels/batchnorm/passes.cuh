// Batchnorm as separate passes, with plain launches: one reads the tensors for their sums, and one reads them
// again to write the result. They serve the stages, eval, any strides, masks and the portable plan.
#pragma once

#include "batchnorm/exact_apply.cuh"
#include "batchnorm/given.cuh"

template <class T, template <class> class Place, bool BACKWARD, Fusions FUSIONS = Fusions::ALL,
          int ITEMS = PASS_PACKETS>
struct Pass {
  using At = Place<T>;
  using State = Lanes<T, At, BACKWARD, FUSIONS>;
  using Channel = typename State::Channel;
  // Whether a channel's inputs are asked for before the packets, so that its coefficients are ready when
  // those arrive. The dense backward kernels are faster without.
  static constexpr bool INPUTS_FIRST = !(BACKWARD && State::HAS_TAIL);

  At at[ITEMS];
  typename State::Item items[ITEMS];

  DEVICE void load(const NormParams& p, const Share& share, u32 group, bool has_work, bool applying) {
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
      at[i] = place_in<At, ITEMS>(p, share, group, i, has_work);
      if constexpr (!At::IS_RAGGED) items[i] = State::load(p, at[i], applying);
    }
    if constexpr (At::IS_RAGGED) State::load_ragged(p, at, items, applying);
  }

  static DEVICE u32 turns(const NormParams& p) { return p.tiling.slices * p.tiling.parts; }

  // Neighbouring blocks take neighbouring strips and slices, which lie side by side in memory.
  static DEVICE Share share_at(const NormParams& p, u32 turn) {
    const u32 work = p.reversed ? turns(p) - 1 - turn : turn;
    const u32 row = work / p.tiling.strips, band = row / p.tiling.slices;
    return Share(p, row - band * p.tiling.slices, band * p.tiling.strips.value + work % p.tiling.strips);
  }

  // Leaves each block's sums in its slots, or, where a block has a slice to itself, concludes the channels.
  DEVICE void reduce(const NormParams& p) {
    __shared__ typename State::Scratch scratch;
    follow_previous_launch();
    advance_counter(p);
    for (u32 turn = blockIdx.x; turn < turns(p); turn += gridDim.x) {
      const Share share = share_at(p, turn);
      const bool has_work = At::has_work(p, share);
      State state;
      State::look_up_channels(p, share, scratch);
      state.begin_sums(p, share, scratch);
      for (u32 group = 0; group < p.tiling.groups; group++) {
        load(p, share, group, has_work, false);
        State::with_summing_fusion(p, [&](auto fusion) {
#pragma unroll
          for (int i = 0; i < ITEMS; i++) {
            if (at[i].live) state.accumulate(p, fusion, at[i], items[i], i == 0);
          }
        });
        state.template recentre_after<ITEMS>(group, p.tiling.groups);
      }
      const u32 parts = p.tiling.parts, folds = p.tiling.folds;
      const auto slot = [&](u32 c) -> Moments& {
        const auto [fold, channel] = share.unfolded(p, c);
        return global<Moments>(p.slots)[(channel * folds + fold) * parts + share.part];
      };
      share.for_each_absent(p, [&](u32 c) { slot(c) = {}; });
      Conclusion<T, BACKWARD> conclusion;
      state.merge_block(p, share, scratch, [&](u32 c, const Moments& total) {
        if (parts * folds == 1) {
          conclusion.add(p, share.first_channel, c, total);
        } else {
          slot(c) = total;
        }
      });
      conclusion.close(p, share.first_channel, share.channels);
    }
  }

  // Takes this block's turns from one in which a channel left the range.
  static __device__ __noinline__ void finish_exactly(const NormParams& p, u32 first_turn) {
    for (u32 turn = first_turn; turn < turns(p); turn += gridDim.x) {
      const Share share = share_at(p, turn);
      const auto totals_of = [&](u32 channel) { return given_totals<BACKWARD>(p, channel); };
      for (u32 c = threadIdx.x; !BACKWARD && share.part == 0 && c < share.channels; c += NORM_THREADS) {
        const auto [fold, channel] = share.unfolded(p, c);
        if (fold == 0) store_pair(p.results, channel, totals_of(channel));
      }
      apply_share_exactly<T, At, BACKWARD, ITEMS>(p, share, totals_of);
    }
  }

  // Returns false, with nothing written, if a channel left the range.
  DEVICE bool apply_share(const NormParams& p, const Share& share, typename State::Table& channels) {
    const bool has_work = At::has_work(p, share);
    StoredInputs stored;
    if (INPUTS_FIRST && threadIdx.x < share.channels)
      stored = {p, u32(share.unfolded(p, threadIdx.x).remainder)};
    load(p, share, 0, has_work, true);
    bool left_range = false;
#pragma unroll 1
    for (u32 c = threadIdx.x; c < share.channels; c += NORM_THREADS) {
      const auto [fold, channel] = share.unfolded(p, c);
      if (!INPUTS_FIRST || c != threadIdx.x) stored = {p, u32(channel)};
      const auto checked = given_coefficients<T, BACKWARD, FUSIONS>(p, channel, Inputs(p, stored),
                                                                    share.part == 0 && fold == 0);
      channels[c] = checked.k;
      left_range |= checked.left_range;
    }
    if (any_in_block<T>(left_range)) return false;
    State state;
    state.adopt(p, share, channels);
    for (u32 group = 1;; group++) {
      // A dense packet's store is predicated, which spares a branch.
      with_fusion<FUSIONS, RealOf<T>>(p, [&](auto fusion) {
#pragma unroll
        for (int i = 0; i < ITEMS; i++) {
          if (State::HAS_TAIL || at[i].live) state.apply(p, fusion, at[i], items[i]);
        }
      });
      if (group >= p.tiling.groups) break;
      load(p, share, group, has_work, true);
    }
    state.apply_tail(p, share);
    return true;
  }

  DEVICE void apply(const NormParams& p) {
    __shared__ typename State::Table channels;
    follow_previous_launch();
    u32 turn = blockIdx.x;
    while (apply_share(p, share_at(p, turn), channels)) {
      turn += gridDim.x;
      if (turn >= turns(p)) return;
      __syncthreads();
    }
    finish_exactly(p, turn);
  }
};

#define PASS_KERNEL(pass, name, blocks, ...)                         \
  extern "C" __global__ void __launch_bounds__(NORM_THREADS, blocks) \
      batchnorm_##pass##_##name(PARAMS NormParams p) {               \
    Pass<__VA_ARGS__>().pass(p);                                     \
  }

// `blocks` of the dense forward kernel fit an SM.
#define PASS_KERNELS(pass, blocks, type, T)                                                     \
  PASS_KERNEL(pass, forward_##type, blocks, T, DensePlace, false, Fusions::ALL_FAVOURING_PLAIN) \
  PASS_KERNEL(pass, backward_##type, 2, T, DensePlace, true, Fusions::ALL_FAVOURING_PLAIN)
