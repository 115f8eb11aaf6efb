// Training in one launch, with the data kept on the chip between the sums and the result.
//
// A team of `parts` blocks, one to an SM, takes a slice of channels at a time. Each thread streams its groups
// of packets through a ring in shared memory, by asynchronous copies. When the sums are done, the last groups
// are still in the ring and the first are in registers. Those in between are read again, newest first, mostly
// from L2. As the results go out, the ring fills with the next slice, so reads and writes overlap.
#pragma once

#include <cooperative_groups.h>

#include "batchnorm/exchange.cuh"
#include "batchnorm/lanes.cuh"

template <class T, bool BACKWARD, bool FUSED>
class Resident {
  using At = DensePlace<T>;
  using State = Lanes<T, At::LANES, BACKWARD, FUSED>;
  using Value = typename State::Value;
  static constexpr int ITEMS = GROUP_PACKETS / (BACKWARD ? 2 : 1);
  static constexpr int KEPT = At::LANES == 4 ? REGISTER_GROUPS_WIDE : REGISTER_GROUPS_NARROW;

  const NormParams& p;
  const u32 groups = p.tiling.groups, ring = p.ring_groups;
  // The oldest group in the ring.
  u32 head = 0;
  uint4 kept[KEPT][GROUP_PACKETS];
  State state;

  // A block's share, and how many of its packets this thread may touch.
  struct Work : Share {
    u32 packets;
    DEVICE Work(const NormParams& p, u32 slice, u32 part)
        : Share(p, slice, part), packets(has_work<At::LANES>(p) ? p.tiling.packets : 0) {}
  };

  DEVICE uint4* cell(int packet) const {
    return dynamic_shared + (head * GROUP_PACKETS + packet) * NORM_THREADS + threadIdx.x;
  }

  DEVICE void rotate() { head = head + 1 == ring ? 0 : head + 1; }

  template <class Body>
  DEVICE void for_each_item(const Work& work, u32 group, Body body) const {
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
      const u32 packet = work.template packet<ITEMS, u32>(p, group, i);
      if (packet < work.packets) body(i, At(p, work, packet));
    }
  }

  // Starts to copy a group into the head of the ring.
  DEVICE void fetch(const Work& work, u32 group, bool first_time) const {
    const u64 policy = cache_policy(p.tune & 2 || (first_time && group >= KEPT && group + ring < groups));
    for_each_item(work, group, [&](int i, const At& at) {
      copy_async(cell(i), at.address(p, INPUT), policy);
      if (BACKWARD) copy_async(cell(ITEMS + i), at.address(p, SECOND), policy);
    });
  }

  // Registers cannot be indexed, so this branches to the group's own code.
  template <int FROM = 0, int TO = KEPT>
  DEVICE void transfer(u32 group, bool to_registers) {
    if constexpr (TO - FROM > 1) {
      constexpr int MIDDLE = (FROM + TO) / 2;
      group < MIDDLE ? transfer<FROM, MIDDLE>(group, to_registers)
                     : transfer<MIDDLE, TO>(group, to_registers);
    } else {
#pragma unroll
      for (int i = 0; i < GROUP_PACKETS; i++) {
        uint4& r = kept[FROM][i];
        const u32 shared = __cvta_generic_to_shared(cell(i));
        if (to_registers) {
          asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                       : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
                       : "r"(shared)
                       : "memory");
        } else {
          asm volatile("st.shared.v4.b32 [%4], {%0, %1, %2, %3};" ::"r"(r.x), "r"(r.y), "r"(r.z), "r"(r.w),
                       "r"(shared)
                       : "memory");
        }
      }
    }
  }

  // Reads the group at the head of the ring, once it has arrived.
  DEVICE void take(const Work& work, u32 group, bool applying, typename State::Item (&items)[ITEMS]) const {
    if (FUSED) {
      for_each_item(work, group, [&](int i, const At& at) { State::load_extras(p, at, items[i], applying); });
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
    if (!FUSED || !(BACKWARD ? p.relu_bits && !applying : p.second && applying)) return;
    for_each_item(work, group, [&](int, const At& at) {
      prefetch_l2(BACKWARD ? p.relu_bits + at.offset : at.address(p, SECOND));
    });
  }

  DEVICE void sum(const Work& work) {
#pragma unroll 1
    for (u32 group = 0; group < groups; group++) {
      typename State::Item items[ITEMS];
      if (group + EXTRAS_AHEAD < groups) prefetch_extras(work, group + EXTRAS_AHEAD, false);
      take(work, group, false, items);
      for_each_item(work, group, [&](int i, const At&) { state.accumulate(p, items[i], i == 0); });
      if (group + ring < groups) {
        if (group < KEPT) transfer(group, true);
        fetch(work, group + ring, true);
      }
      commit_copies();
      rotate();
    }
  }

  // The ring's groups come first, then the others from the newest down.
  DEVICE u32 applied_at(u32 step) const { return step < ring ? groups - ring + step : groups - 1 - step; }

  DEVICE void apply(const Work& work, const Work& next) {
    // The last `ring` steps of `sum` left their groups in place and went once around, so `head` is right.
#pragma unroll 1
    for (u32 step = 0; step < groups; step++) {
      typename State::Item items[ITEMS];
      if (step + EXTRAS_AHEAD < groups) prefetch_extras(work, applied_at(step + EXTRAS_AHEAD), true);
      take(work, applied_at(step), true, items);
      for_each_item(work, applied_at(step), [&](int i, const At& at) { state.apply(p, at, items[i]); });
      const bool returning = step + ring < groups;
      const u32 group = returning ? applied_at(step + ring) : step + ring - groups;
      if (returning && group < KEPT) {
        transfer(group, false);
      } else {
        fetch(returning ? work : next, group, !returning);
      }
      commit_copies();
      rotate();
    }
    state.apply_tail(p, work);
  }

  // Keeps DRAM busy during the exchange, and spares the channels' parameters a miss after it.
  DEVICE void prefetch_next(const Work& next) const {
#pragma unroll 1
    for (u32 group = 0; group < p.prefetch_groups; group++) {
      for_each_item(next, group, [&](int, const At& at) {
        prefetch_l2(at.address(p, INPUT));
        if (BACKWARD) prefetch_l2(at.address(p, SECOND));
      });
    }
  }

  DEVICE void prefetch_parameters(const Share& share) const {
    for (u32 c = threadIdx.x; c < share.channels; c += NORM_THREADS) {
      const u32 channel = share.first_channel + c;
      const auto prefetch = [&](u64 array, u32 type) {
        if (array) prefetch_l2(array + channel * u64{real_size(type)});
      };
      prefetch(p.weight, p.parameter_type);
      prefetch(p.bias, p.parameter_type);
      prefetch(p.running_mean, p.running_type);
      prefetch(p.running_var, p.running_type);
    }
  }

  // Far enough to cover DRAM's latency.
  static constexpr u32 EXTRAS_AHEAD = 3;

 public:
  DEVICE explicit Resident(const NormParams& p) : p(p) {}

  DEVICE void run() {
    __shared__ typename State::Scratch scratch;
    const auto grid = cooperative_groups::this_grid();
    const u32 parts = p.tiling.parts, teams = gridDim.x / parts;
    const bool exchanges = parts > 1;
    Work work(p, blockIdx.x % teams, blockIdx.x / teams);
    cooperative_groups::grid_group::arrival_token cleared;
    if (exchanges) Exchange::clear(p);
    const auto fill = [&](u32 from, u32 to) {
#pragma unroll 1
      for (u32 group = from; group < to; group++, rotate()) {
        fetch(work, group, true);
        commit_copies();
      }
    };
    fill(0, lesser(ring, 2u));
    if (exchanges) cleared = grid.barrier_arrive();
    fill(2, ring);
    advance_counter(p);
#pragma unroll 1
    while (work.channels) {
      const Work next(p, work.slice + teams, work.part);
      prefetch_parameters(work);
      state.begin_sums(p, work, scratch);
      if (exchanges && work.slice < teams) grid.barrier_wait(std::move(cleared));
      sum(work);
      prefetch_next(next);

      // A block that is alone fills its slots before it reads them, so they need not start out blank.
      const Exchange exchange(p, work);
      state.merge_block(p, work, scratch, [&](u32 c, const Moments& sums) { exchange.offer(c, sums); });
      __syncthreads();
      exchange.collect([&](u32 c, const Moments& total) {
        scratch.channels[c] = State::finish(p, work.first_channel + c, total, c % parts == work.part);
      });
      __syncthreads();
      state.adopt(p, scratch);
      __syncthreads();
      apply(work, next);
      work = next;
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
