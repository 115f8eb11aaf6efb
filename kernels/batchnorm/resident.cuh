// Training in one kernel, with the data kept on the chip between the sums and the result.
//
// A team of `parts` blocks, one to an SM, takes a slice of channels at a time. Each thread streams its groups
// of packets through a ring in shared memory, by asynchronous copies. When the sums are done, the last groups
// are still in the ring and the first are in registers. Those in between are read again, newest first, mostly
// from L2. As the results go out, the ring fills with the next slice, so reads and writes overlap.
//
// If fewer blocks are running than a team has parts, some take further parts of their slice. They keep only
// the last on the chip, and read the others again. The arithmetic is the same, and so are the results.
#pragma once

#include "batchnorm/exact_apply.cuh"
#include "batchnorm/exchange.cuh"
#include "batchnorm/turns.cuh"

template <class T, bool BACKWARD, bool FUSED>
class Resident {
  using At = DensePlace<T>;
  static constexpr Fusions FUSIONS = FUSED ? Fusions::COMMON : Fusions::NONE;
  using State = Lanes<T, At, BACKWARD, FUSIONS>;
  using Value = typename State::Value;
  using Sums = typename State::Sums;
  using Scratch = typename State::Scratch;
  static constexpr int ITEMS = GROUP_PACKETS / (BACKWARD ? 2 : 1);
  static constexpr int KEPT = (At::LANES == 4 ? REGISTER_GROUPS_WIDE : REGISTER_GROUPS_NARROW) - FUSED;

  const NormParams& p;
  const u32 groups = p.tiling.groups, ring = p.ring_groups;
  // The packets between one group of a share and the next.
  const u32 group_step = p.tiling.bands * ITEMS * p.tiling.loaders;
  // The oldest group in the ring.
  u32 head = 0;
  uint4 kept[KEPT][GROUP_PACKETS];
  State state;

  // This thread's packets of a share: where the slice starts, the first, and the end of those it may touch.
  struct Work {
    u32 origin, first, packets;
  };

  DEVICE Work work_of(const Share& share) const {
    // Threads change places by whole rows, such that a warp's packets start with a cache line.
    const u32 start = share.band * p.band_step;
    const u32 moved = threadIdx.x + (p.line_period.value - start % p.line_period) % p.line_period;
    const u32 first = start + (moved < p.tiling.loaders ? moved : moved - p.tiling.loaders);
    return {share.origin, first, At::has_work(p, share) ? u32(p.tiling.packets) : 0};
  }

  DEVICE uint4* cell(int packet) const {
    return dynamic_shared + (head * GROUP_PACKETS + packet) * NORM_THREADS + threadIdx.x;
  }

  DEVICE void rotate() { head = head + 1 == ring ? 0 : head + 1; }

  struct Places {
    At at[ITEMS];
  };

  DEVICE Places places(const Work& work, u32 group) const {
    Places result;
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
      const u32 packet = work.first + group * group_step + i * p.item_step;
      result.at[i] = At(p, work.origin, packet, packet < work.packets);
    }
    return result;
  }

  // Starts to copy a group into the head of the ring.
  DEVICE void fetch(const Places& group, bool read_again) const {
    const u64 policy = cache_policy(read_again);
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
      copy_async(cell(0), i * NORM_THREADS, group.at[i].address(p, INPUT), policy, group.at[i].live);
      if (BACKWARD)
        copy_async(cell(0), (ITEMS + i) * NORM_THREADS, group.at[i].address(p, SECOND), policy,
                   group.at[i].live);
    }
  }

  DEVICE bool is_dropped(u32 group) const { return group >= KEPT && group + ring < groups; }

  // Moves a group between the head of the ring and its registers. Registers cannot be indexed, so there is an
  // instruction for each.
  DEVICE void transfer(u32 group, bool to_registers) {
#pragma unroll
    for (int which = 0; which < KEPT; which++) {
#pragma unroll
      for (int i = 0; i < GROUP_PACKETS; i++) {
        if (to_registers) {
          ptx::load_shared_if_equal(kept[which][i], cell(i), group, which);
        } else if (group == which) {
          ptx::store_shared_if_equal(cell(i), kept[which][i], which, which);
        }
      }
    }
  }

  // Reads the group at the head of the ring, once it has arrived.
  DEVICE void take(const Places& group, bool applying, typename State::Item (&items)[ITEMS]) const {
    if (FUSED && (BACKWARD || applying) && p.has_extras) {
#pragma unroll
      for (int i = 0; i < ITEMS; i++) {
        if (group.at[i].live) State::load_extras(p, group.at[i], items[i], applying);
      }
    }
    await_copies(ring - 1);
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
      items[i].valid = At().valid(p);
      items[i].x = bit_cast<Value>(uint4(*cell(i)));
      if (BACKWARD) items[i].second = bit_cast<Value>(uint4(*cell(ITEMS + i)));
    }
  }

  // Asks L2 for what `take` will load directly, and so wait for.
  DEVICE void prefetch_extras(const Work& work, u32 group, bool applying) const {
    if (!FUSED || !(BACKWARD ? p.tensors[RELU_BITS] && !applying : p.tensors[SECOND] && applying)) return;
    for (const At& at : places(work, group).at) {
      if (at.live) prefetch_l2(BACKWARD ? p.tensors[RELU_BITS] + at.offset : at.address(p, SECOND));
    }
  }

  DEVICE void accumulate(const Work& work, const Places& here, u32 group,
                         typename State::Item (&items)[ITEMS]) {
    // Nearly all groups are whole, and their packets' arithmetic can then be interleaved. A thread without
    // work goes along, so that its warp does not diverge. Nothing reads its sums.
    const bool is_whole = here.at[ITEMS - 1].live || work.packets == 0;
    if constexpr (BACKWARD) {
      if (!is_whole) {
#pragma unroll
        for (int i = 0; i < ITEMS; i++) {
          if (!here.at[i].live) state.blank(items[i]);
        }
      }
    } else if (group == 0 || !is_whole) {
#pragma unroll
      for (int i = 0; i < ITEMS; i++) {
        if (here.at[i].live) state.accumulate(p, NoFusion{}, here.at[i], items[i], i == 0);
      }
      return;
    }
    State::with_summing_fusion(p, [&](auto fusion) {
#pragma unroll
      for (int i = 0; i < ITEMS; i++) state.accumulate(p, fusion, here.at[i], items[i], false);
    });
  }

  DEVICE void sum(const Work& work) {
#pragma unroll 1
    for (u32 group = 0; group < groups; group++) {
      typename State::Item items[ITEMS];
      const Places here = places(work, group), ahead = places(work, group + ring);
      if (group + EXTRAS_AHEAD < groups) prefetch_extras(work, group + EXTRAS_AHEAD, false);
      take(here, false, items);
      if (group + ring < groups) {
        if (group < KEPT) transfer(group, true);
        fetch(ahead, is_dropped(group + ring));
      }
      commit_copies();
      rotate();
      accumulate(work, here, group, items);
      state.template recentre_after<ITEMS>(group, groups);
    }
  }

  // Writes a share's result, and starts to copy the next share. Unless the share `is_held`, as `sum` left it,
  // the ring has its first groups.
  DEVICE void apply(const Work& work, bool is_held, const Work& next) {
    // Of a held share, the ring's groups come first, then the others from the newest down.
    const auto applied_at = [&](u32 step) {
      if (!is_held) return step;
      return step < ring ? groups - ring + step : groups - 1 - step;
    };
    // The last `ring` steps of `sum` left their groups in place and went once around, so `head` is right.
#pragma unroll 1
    for (u32 step = 0; step < groups; step++) {
      typename State::Item items[ITEMS];
      if (step + EXTRAS_AHEAD < groups) prefetch_extras(work, applied_at(step + EXTRAS_AHEAD), true);
      const bool returning = step + ring < groups;
      const u32 group = returning ? applied_at(step + ring) : step + ring - groups;
      const Places here = places(work, applied_at(step));
      const Work fetched{returning ? work.origin : next.origin, returning ? work.first : next.first,
                         returning ? work.packets : next.packets};
      const Places ahead = places(fetched, group);
      take(here, true, items);
      if (is_held && returning && group < KEPT) {
        transfer(group, false);
      } else {
        fetch(ahead, !returning && is_dropped(group));
      }
      commit_copies();
      rotate();
      with_fusion<FUSIONS, float>(p, [&](auto fusion) {
#pragma unroll
        for (int i = 0; i < ITEMS; i++) state.apply(p, fusion, here.at[i], items[i]);
      });
    }
  }

  // Keeps DRAM busy during the exchange.
  DEVICE void prefetch(const Work& next) const {
#pragma unroll 1
    for (u32 group = 0; group < p.prefetch_groups; group++) {
      for (const At& at : places(next, group).at) {
        if (at.live) prefetch_l2(at.address(p, INPUT));
        if (at.live && BACKWARD) prefetch_l2(at.address(p, SECOND));
      }
    }
  }

  // Spares the channels' parameters a miss after the exchange.
  DEVICE void prefetch_parameters(const Share& share) const {
    for (u32 c = threadIdx.x; c < share.channels; c += NORM_THREADS)
      prefetch_inputs(p, share.first_channel + c);
  }

  // Starts to copy some of a share's first groups into the ring.
  DEVICE void fill(const Work& work, u32 from, u32 to) {
#pragma unroll 1
    for (u32 group = from; group < to; group++) {
      fetch(places(work, group), is_dropped(group));
      commit_copies();
      rotate();
    }
  }

  // Whether a channel of the slice left the range. The counts are not in use by then.
  static DEVICE bool& mark(Scratch& scratch, u32 c) { return reinterpret_cast<bool*>(scratch.counts)[c]; }

  // Writes this block's parts of a slice in which a channel left the range, from memory.
  static __device__ __noinline__ void apply_exactly(const NormParams& p, const Turns& turns,
                                                    Scratch& scratch) {
    const Share whole(p, turns.slice, 0);
    const Exchange<BACKWARD> exchange(p, whole);
    for (u32 i = 0; i < turns.count; i++) {
      for (u32 c = turns.parts[i]; c < whole.channels; c += p.tiling.parts) {
        if (!mark(scratch, c)) continue;
        const Pair totals = exact_totals<T, BACKWARD>(p, whole.first_channel + c, true);
        if (threadIdx.x == 0) exchange.announce(c, totals);
      }
    }
    __syncthreads();
    // The result may overwrite what another block is still summing.
    for (u32 c = threadIdx.x; c < whole.channels; c += NORM_THREADS) exchange.announced(c);
    __syncthreads();
    const auto totals_of = [&](u32 channel) { return exchange.announced(channel - whole.first_channel); };
    for (u32 i = 0; i < turns.count; i++)
      apply_share_exactly<T, At, BACKWARD, ITEMS>(p, Share(p, turns.slice, turns.parts[i]), totals_of);
  }

  // Waits for the slice's sums, and works out its coefficients. Returns whether a channel left the range.
  DEVICE bool resolve(const Share& share, const Turns& turns, Scratch& scratch) const {
    const Exchange<BACKWARD> exchange(p, share);
    StoredInputs stored;
    if (threadIdx.x < share.channels) stored = {p, share.first_channel + threadIdx.x};
    // A total waits in its channel's entry, so that only as many warps as the channels fill use float64.
    const auto park = [&](u32 c, const Sums& total) {
      scratch.channels[c] = {total.shift, total.sum, total.squares};
    };
    if (p.relays) {
#pragma unroll 1
      for (u32 i = 0; i < turns.count; i++) exchange.relay(turns.parts[i]);
#pragma unroll 1
      for (u32 c = threadIdx.x; c < share.channels; c += NORM_THREADS) park(c, exchange.relayed(c));
    } else {
      exchange.collect(park);
      __syncthreads();
    }
    bool any_left_range = false;
#pragma unroll 1
    for (u32 c = threadIdx.x; c < share.channels; c += NORM_THREADS) {
      const u32 channel = share.first_channel + c;
      if (c != threadIdx.x) stored = {p, channel};
      const Inputs in(p, stored);
      auto& entry = scratch.channels[c];
      const Moments total{double(p.positions), entry.mean, entry.scale, entry.shift};
      const auto outcome = Outcome<BACKWARD>::template of<float>(p, in, total, p.position_share);
      const auto [coefficients, left_range] = coefficients_of<T>(p, in, outcome);
      entry = coefficients;
      if (MAY_LEAVE_RANGE<T>) mark(scratch, c) = left_range;
      any_left_range |= left_range;
      if (left_range || !turns.has_last) continue;
      if (MAY_LEAVE_RANGE<T>) exchange.announce(c, outcome.totals());
      outcome.conclude(p, channel, in);
    }
    return any_in_block<T>(any_left_range);
  }

  // Starts to copy the block's first share, and signs for it. Returns false if another block has taken it.
  DEVICE bool start(Work& work, Turns& turns, Scratch& scratch) {
    const Turn first = Turns::first_turn(p);
    const Share share(p, first.slice, first.part);
    work = work_of(share);
    // The launch that clears the roll has waited for the input. What the block waits for must not queue
    // behind a full ring.
    if (!p.roll) follow_previous_launch();
    fill(work, 0, 1);
    if (p.roll) {
      State::look_up_channels(p, share, scratch);
      follow_previous_launch();
    }
    const u32 signatures = threadIdx.x == 0 ? Turns::sign_in(p) : 0;
    fill(work, 1, ring);
    advance_counter(p);
    if (threadIdx.x == 0) turns.begin(p, signatures);
    return !__syncthreads_or(signatures);
  }

  // Teams that are out of step use the memory while the others exchange their sums.
  DEVICE void stagger() const {
    constexpr u32 CYCLES_PER_NANOSECOND = 2;
    const u32 cycles = Turns::first_turn(p).slice * p.stagger_nanoseconds * CYCLES_PER_NANOSECOND;
    for (const i64 end = clock64() + cycles; clock64() < end;) continue;
  }

  // Writes the block's parts of a slice, and starts on its next share.
  DEVICE void write(Work& work, const Turns& turns, Scratch& scratch) {
    u32 i = turns.count;
#pragma unroll 1
    for (bool is_held = true; i-- > 0; is_held = false) {
      const Share share(p, turns.slice, turns.parts[i]);
      state.adopt(p, share, scratch.channels);
      const Work next = work_of(turns.share_after(p, i));
      __syncthreads();
      if (i == 0) State::look_up_channels(p, turns.share(p), scratch);
      apply(work, is_held, next);
      work = next;
      if (p.tiling.tail) state.apply_tail(p, Share(p, turns.slice, turns.parts[i]));
    }
  }

  // Far enough to cover DRAM's latency.
  static constexpr u32 EXTRAS_AHEAD = 2;

 public:
  DEVICE explicit Resident(const NormParams& p) : p(p) {}

  DEVICE void run() {
    __shared__ Scratch scratch;
    __shared__ Turns turns;
    const bool is_leader = threadIdx.x == 0;
    Work work;
    bool is_fetched = start(work, turns, scratch);
    bool has_channels = is_fetched && p.roll;
    // A block that comes late drops what it has fetched.
    if (!is_fetched) await_copies<0>();
    if (p.stagger_nanoseconds) stagger();

#pragma unroll 1
    while (turns.current.slice < p.tiling.slices) {
      if (__builtin_expect(!is_fetched, 0)) {
        work = work_of(turns.share(p));
        fill(work, 0, ring);
      }
      if (!has_channels) State::look_up_channels(p, turns.share(p), scratch);
      if (!BACKWARD) prefetch_parameters(turns.share(p));
      state.begin_sums(p, turns.share(p), scratch);
      sum(work);

      const Share share = turns.share(p);
      const u32 roll = is_leader ? turns.glance(p) : 0;
      const Share in_step(p, share.slice + p.teams.value, share.part);
      if (in_step.channels) prefetch(work_of(in_step));
      if (BACKWARD) prefetch_parameters(in_step);
      const Exchange<BACKWARD> exchange(p, share);
      const auto offer = [&](u32 c, const Sums& sums) { exchange.offer(c, share.part, sums); };
      share.for_each_absent(p, [&](u32 c) { offer(c, Sums{}); });
      state.merge_block(p, share, scratch, offer);
      if (is_leader) turns.advance(p, roll);
      __syncthreads();
      is_fetched = has_channels = false;
      if (turns.current.slice == share.slice) continue;

      if (__builtin_expect(resolve(share, turns, scratch), 0)) {
        apply_exactly(p, turns, scratch);
        // Tells the compiler that the call need not save them.
        memset(kept, 0, sizeof kept);
        __syncthreads();
        continue;
      }
      write(work, turns, scratch);
      is_fetched = has_channels = true;
    }
  }
};

#define RESIDENT_KERNEL(module, name, ...)                                                             \
  extern "C" __global__ void __launch_bounds__(NORM_THREADS, 1) module##_##name(PARAMS NormParams p) { \
    Resident<__VA_ARGS__>(p).run();                                                                    \
  }

#define RESIDENT_KERNELS(module, backward)                           \
  RESIDENT_KERNEL(module, f16, __half, backward, false)              \
  RESIDENT_KERNEL(module, f16_fused, __half, backward, true)         \
  RESIDENT_KERNEL(module, bf16, __nv_bfloat16, backward, false)      \
  RESIDENT_KERNEL(module, bf16_fused, __nv_bfloat16, backward, true) \
  RESIDENT_KERNEL(module, f32, float, backward, false)               \
  RESIDENT_KERNEL(module, f32_fused, float, backward, true)
