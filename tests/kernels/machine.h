// The state of the emulated card. One launch runs at a time, and one thread of it.
#pragma once

#include <boost/context/detail/fcontext.hpp>
#include <memory>
#include <string>
#include <vector>

#include "emulation.h"

#pragma GCC visibility push(hidden)
namespace emulation {

using u32 = uint32_t;
using u64 = uint64_t;
using boost::context::detail::fcontext_t;

struct Card {
  int capability, sms, shared_bytes, l2_bytes;

  // Of the build's PTX, a card takes the newest that it can.
  int architecture() const { return capability >= 90 ? 90 : capability >= 80 ? 80 : 75; }
};

struct Region {
  uintptr_t start = 0;
  size_t bytes = 0;

  bool holds(uintptr_t address, size_t size) const {
    return address - start < bytes && address - start + size <= bytes;
  }
};

// A piece of a block's shared memory. It starts as garbage, and no other piece is near it.
struct SharedMemory : Region {
  const void* key;
  std::unique_ptr<char[]> storage;

  SharedMemory(const void* key, size_t bytes);
};

// An asynchronous one, which takes place only when it is waited for.
struct Copy {
  void* to;
  uintptr_t from;
  u32 batch;
};

struct Thread {
  fcontext_t context = nullptr;
  char* stack = nullptr;
  u32 index, batches = 0, cluster_phase = 0;
  bool previous_launch_has_ended;
  // For reports: its last call into the emulation, and what it last waited for.
  const void* site;
  const char* waits_for;
  std::vector<Copy> copies;
};

struct Warp {
  // Sets of lanes. A lane that is alive, but neither ready nor polling, is in a collective or at a barrier.
  u32 alive = 0, ready = 0, polling = 0, in_collective = 0;
  Collective collective;
  u64 offers[32], results[32];
  uint8_t sources[32];
  Thread lanes[32];
};

struct Barrier {
  u32 count = 0, lanes[32] = {};
  bool votes = false, result = false;
};

struct Block {
  u32 index, alive;
  struct Cluster* cluster;
  std::vector<Warp> warps;
  Barrier barriers[16];
  // The dynamic part comes first.
  std::vector<SharedMemory> memory;
};

// Blocks that become resident together. In most launches, that is one.
struct Cluster {
  std::vector<Block> blocks;
  u32 alive, arrived = 0, phase = 0;
};

struct Launch {
  Card card;
  const Kernel* kernel;
  Region parameters;
  u32 blocks, threads, shared_bytes, cluster_blocks = 1;
  bool is_early = false;
  // Launches are numbered. Those from `overlaps_from` on may run at the same time as this one.
  u64 number = 0, overlaps_from = 0;
  // Whether global memory has changed or a thread has ended, since the scheduler last looked.
  bool has_progressed = false;
  std::string fault;
};

struct Running {
  Block* block;
  Warp* warp;
  Thread* thread;
};

inline Launch launch;
inline Running running;
inline u64 random_state;
// So many blocks or clusters are resident at a time, unless it is 0.
inline u32 fixed_room;

inline u32 random_bits() {
  random_state = random_state * 6364136223846793005 + 1442695040888963407;
  return random_state >> 32;
}

// scheduler.cpp
extern const Region all_stacks;
// Runs `launch` to its end, or to its fault.
void run_launch();
// Lets other threads run until this one is ready again.
void suspend(const char* waits_for, const void* site);
[[noreturn]] void fail(const std::string& reason, const void* site);

// barriers.cpp
// Releases those who waited only for the running thread, which ends.
void leave_barriers();

// memory.cpp
// The device that an address belongs to, or -1.
int owner_of(uintptr_t address);

}  // namespace emulation
#pragma GCC visibility pop

#define CALLER __builtin_return_address(0)
