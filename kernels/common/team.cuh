// Blocks of a plain launch that work together. A block may wait only for blocks that are running: another
// stream may hold some SMs for long, and a context may never get them all. So the blocks answer a roll call.
// If some stay away, the others close the roll and share all the work, and a latecomer leaves at once.
#pragma once

#include "common/device.cuh"
#include "params/team.h"

// The blocks that work together, and this one's number. A latecomer's is too high.
struct Roster {
  u32 members, member;

  DEVICE bool has_this_block() const { return member < members; }
};

class RollCall {
  // Blocks of an idle GPU arrive within so many trips to L2 of each other.
  static constexpr u32 LEAST_POLLS = 8;
  // The word has a sum of what the blocks bring, then their count. Closing the roll copies that to the top.
  static constexpr u32 COUNT_BITS = 9;
  static_assert(MOST_MEMBERS < 1 << COUNT_BITS);

  const u64 address;
  const Roster expected;
  const u32 patience;
  // In the block's first thread: the word as its answer left it.
  u64 answered = 0;

  static DEVICE u32 answers_in(u64 word) { return (word >> SUM_BITS) % (1 << COUNT_BITS); }
  static DEVICE u32 members_in(u64 word) { return word >> SUM_BITS + COUNT_BITS; }

  // Waiting pays while the absent blocks would save more time than has passed.
  DEVICE bool has_waited_enough(u32 polls, u32 present) const {
    if (polls < LEAST_POLLS || patience == ENDLESS) return false;
    return u64{polls - LEAST_POLLS} * present * PATIENCE_PER_POLL >=
           u64{expected.members - present} * patience;
  }

 public:
  static constexpr u32 SUM_BITS = 64 - 2 * COUNT_BITS;
  // For blocks that are known to be running.
  static constexpr u32 ENDLESS = ~0u;

  struct Outcome {
    Roster roster;
    // It means nothing unless all have come.
    u64 sum;
  };

  // Answers, in a word that an earlier launch has cleared.
  DEVICE RollCall(u64 address, Roster expected, u32 patience, u64 brought = 0)
      : address(address), expected(expected), patience(patience) {
    const u64 answer = u64{1} << SUM_BITS | brought;
    if (threadIdx.x == 0) answered = atomic_add(global<u64>(address), answer) + answer;
  }

  // It ends with the block's barrier, and another must follow before the next roll closes. If all have come,
  // each keeps its expected number.
  DEVICE Outcome close() const {
    __shared__ Outcome outcome;
    if (threadIdx.x == 0) {
      u64 word = answered;
#pragma unroll 1
      for (u32 polls = 0; !members_in(word) && answers_in(word) < expected.members; polls++) {
        const u64 closed = word | u64{answers_in(word)} << SUM_BITS + COUNT_BITS;
        if (has_waited_enough(polls, answers_in(word)))
          atomicCAS(global<unsigned long long>(address), word, closed);
        word = ptx::load_relaxed(address);
      }
      outcome = {members_in(word) ? Roster{members_in(word), answers_in(answered) - 1} : expected,
                 word % (u64{1} << SUM_BITS)};
    }
    __syncthreads();
    return outcome;
  }
};

// A roster cut into equal teams, one for each of some tasks. With too few members, each takes several tasks.
struct Team {
  u32 parts, part;
  // The team's tasks are first, first + step, and so on.
  u32 first, step;

  DEVICE Team(Roster roster, u64 tasks) {
    parts = tasks < roster.members ? roster.members / u32(tasks) : 1;
    part = roster.member % parts;
    first = roster.member / parts;
    step = roster.members / parts;
  }

  // The team's barrier number `turn`, on a counter that was cleared.
  DEVICE void meet(u64 counter, u32 turn) const { meet_blocks(counter, (turn + 1) * parts); }
};

// Maximum of complements, so that cleared memory means "none yet".
template <class T>
struct AtomicMin {
  T complement;

  DEVICE void add(T x) { atomic_max(&complement, T(~x)); }
  DEVICE T get() const { return ~peek(complement); }
};

template <class T>
struct AtomicMax {
  T value;

  DEVICE void add(T x) { atomic_max(&value, x); }
  DEVICE T get() const { return peek(value); }
};

// The blocks of a team call it.
DEVICE void clear(u64 address, u32 packets, u32 part, u32 parts) {
#pragma unroll 1
  for (u32 i = part * blockDim.x + threadIdx.x; i < packets; i += parts * blockDim.x)
    global<uint4>(address)[i] = uint4{};
}
