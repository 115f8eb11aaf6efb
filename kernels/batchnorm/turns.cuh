// Which block of a team takes which part of a slice, such that none waits for a block that is not running.
//
// Each block signs for the part that its index gives it. If all have done so by the end of their first sums,
// they keep their parts in the team's later slices. Otherwise those present sign for the missing ones too,
// and then draw the later slices' parts in order, from a counter. Either way, a block that moves on to
// another slice knows that running blocks have all parts of this one, and may wait for their sums.
//
// The roll call of common/team.cuh gives the blocks new numbers if some stay away, so it must close before
// they sum. Here no block waits until it has to, and none loses the part that it holds on the chip.
#pragma once

#include "batchnorm/tile.cuh"

struct Turn {
  u32 slice, part;
};

// It lives in shared memory, since registers are scarce. Thread 0 changes it, and all read it after a
// barrier.
struct Turns {
  Turn current;
  // The parts that this block has summed of one slice: just one, unless blocks are missing.
  u32 slice, count;
  u8 parts[MOST_TEAM_BLOCKS];
  bool has_last;
  bool keeps_part;

  static DEVICE Turn first_turn(const NormParams& p) { return {blockIdx.x % p.teams, blockIdx.x / p.teams}; }

  // Gives the number of earlier signatures for the first turn, which only `begin` waits for.
  static DEVICE u32 sign_in(const NormParams& p) {
    return p.roll ? atomic_add(&signature(p, first_turn(p).part), 1) : 0;
  }

  DEVICE void begin(const NormParams& p, u32 earlier_signatures) {
    current = first_turn(p);
    slice = ~0u;
    keeps_part = !p.roll;
    if (earlier_signatures) return draw(p, 0);
    if (p.roll) atomic_add(&sheet_of(p).roll, OWN);
  }

  DEVICE Share share(const NormParams& p) const { return Share(p, current.slice, current.part); }

  // A block writes its parts of a slice from the newest down. This is what it works on after part `i`.
  DEVICE Share share_after(const NormParams& p, u32 i) const {
    const Turn next = i == 0 ? current : Turn{slice, parts[i - 1]};
    return Share(p, next.slice, next.part);
  }

  // Starts to read the roll, for `advance`.
  DEVICE u32 glance(const NormParams& p) const { return keeps_part ? 0 : peek(sheet_of(p).roll); }

  // Notes that the turn's part is summed, and takes the next turn.
  DEVICE void advance(const NormParams& p, u32 roll) {
    const Turn done = current;
    const bool is_same_slice = done.slice == slice;
    const u32 before = is_same_slice ? count : 0;
    slice = done.slice;
    parts[before] = done.part;
    count = before + 1;
    has_last = (is_same_slice && has_last) || done.part + 1 == p.tiling.parts;
    if (keeps_part || roll == p.tiling.parts * OWN) return stay_in_step(p);
    draw(p, roll);
  }

 private:
  // What a signature adds to the roll, whose low half counts them all.
  static constexpr u32 OWN = 1, FOR_ANOTHER = 0x10001;
  // Further looks at the roll, before a block is taken to be missing.
  static constexpr u32 PATIENCE = 2;

  // Each team has one, and after it a signature for each part. An earlier launch has cleared them.
  struct alignas(16) Sheet {
    u32 roll;
    // The parts, from the last one down, that some block has tried to take over.
    u32 tried;
    // The parts of later slices that have been drawn.
    u32 tickets;
  };
  static_assert(sizeof(Sheet) == EXCHANGE_SLOT_BYTES);

  static DEVICE Sheet& sheet_of(const NormParams& p) {
    return global<Sheet>(p.roll)[first_turn(p).slice * (p.tiling.parts + SHARED_SLOTS)];
  }

  static DEVICE u32& signature(const NormParams& p, u32 part) {
    return reinterpret_cast<u32*>(&sheet_of(p) + SHARED_SLOTS)[part];
  }

  DEVICE void stay_in_step(const NormParams& p) {
    keeps_part = true;
    current.slice += p.teams.value;
  }

  // Takes over a missing block's first turn while there is one, and then draws a ticket.
  DEVICE void draw(const NormParams& p, u32 roll) {
    Sheet& sheet = sheet_of(p);
    const u32 team = first_turn(p).slice, blocks = p.tiling.parts;
#pragma unroll 1
    for (u32 looks = 1; u16(roll) != blocks; looks++) {
      if (looks > PATIENCE || roll >= FOR_ANOTHER) {
        // Once all are tried, whoever has yet to add to the roll is running.
        const u32 tried = atomic_add(&sheet.tried, 1);
        if (tried < blocks && atomic_add(&signature(p, blocks - 1 - tried), 1) == 0) {
          atomic_add(&sheet.roll, FOR_ANOTHER);
          current = {team, blocks - 1 - tried};
          return;
        }
      }
      roll = ptx::load_acquire(reinterpret_cast<u64>(&sheet.roll));
    }
    if (roll == blocks * OWN) return stay_in_step(p);
    const u32 ticket = atomic_add(&sheet.tickets, 1);
    current = {team + (1 + ticket / blocks) * p.teams.value, ticket % blocks};
  }
};
