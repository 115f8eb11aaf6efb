// Runs a launch's threads as fibers. Blocks, warps and lanes take their turns in a seeded random order, and a
// warp often runs as far ahead of the others as the barriers let it.

#include <dlfcn.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <list>
#include <map>
#include <numeric>
#include <random>
#include <utility>

#include "machine.h"

namespace emulation {

using boost::context::detail::jump_fcontext;
using boost::context::detail::make_fcontext;
using boost::context::detail::transfer_t;

// An odd number of cache lines keeps the stacks out of each other's sets.
constexpr size_t STACK_BYTES = 64 * 769, ALL_STACK_BYTES = STACK_BYTES << 18;
constexpr u32 MOST_RESIDENT_CLUSTERS = 4;
// A launch is stuck once its threads have polled so often, with nothing else to do.
constexpr u32 MOST_IDLE_ROUNDS = 2048;

const Region all_stacks{uintptr_t(mmap(nullptr, ALL_STACK_BYTES, PROT_READ | PROT_WRITE,
                                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)),
                        ALL_STACK_BYTES};

namespace {

fcontext_t scheduler;
std::vector<char*> free_stacks;
size_t stacks_used;
// A warp loses its turn whenever these bits of a random number are 0.
u32 patience;

// Whoever is jumped to notes where the jump came from.
void land(transfer_t jump) { *static_cast<fcontext_t*>(jump.data) = jump.fctx; }

u32 any_bit_of(u32 set) {
  const u32 start = random_bits() % 32;
  return (__builtin_ctzll((u64{set} << 32 | set) >> start) + start) % 32;
}

void run_thread(transfer_t jump) {
  land(jump);
  launch.kernel->function(reinterpret_cast<const void*>(launch.parameters.start));
  launch.has_progressed = true;
  leave_barriers();
  free_stacks.push_back(running.thread->stack);
  suspend("nothing", nullptr);
}

fcontext_t choose_lane() {
  const u32 lane = any_bit_of(running.warp->ready);
  running.warp->ready ^= 1u << lane;
  running.thread = &running.warp->lanes[lane];
  return running.thread->context;
}

void start_thread(Thread& thread) {
  if (free_stacks.empty())
    free_stacks.push_back(reinterpret_cast<char*>(all_stacks.start + ++stacks_used * STACK_BYTES));
  thread.stack = free_stacks.back();
  free_stacks.pop_back();
  thread.context = make_fcontext(thread.stack, STACK_BYTES, run_thread);
}

void admit(Cluster& cluster, u32 number) {
  cluster.alive = launch.cluster_blocks * launch.threads;
  cluster.blocks.resize(launch.cluster_blocks);
  u32 index = number * launch.cluster_blocks;
  for (Block& block : cluster.blocks) {
    block.index = index++;
    block.alive = launch.threads;
    block.cluster = &cluster;
    block.memory.emplace_back(nullptr, launch.shared_bytes);
    block.warps.resize((launch.threads + 31) / 32);
    for (u32 i = 0; i < launch.threads; i++) {
      Warp& warp = block.warps[i / 32];
      warp.ready = warp.alive |= 1u << i % 32;
      warp.lanes[i % 32].index = i;
      warp.lanes[i % 32].previous_launch_has_ended = !launch.is_early;
      start_thread(warp.lanes[i % 32]);
    }
  }
}

// Returns whether it has work left.
bool take_turn(Block& block) {
  running.block = &block;
  do {
    u32 ready = 0;
    for (size_t i = 0; i < block.warps.size(); i++) ready |= u32{block.warps[i].ready != 0} << i;
    if (!ready) return false;
    running.warp = &block.warps[any_bit_of(ready)];
    land(jump_fcontext(choose_lane(), &scheduler));
  } while (random_bits() % 64 && launch.fault.empty());
  return true;
}

// Returns whether any were polling.
bool wake_pollers(Block& block) {
  u32 any = 0;
  for (Warp& warp : block.warps) {
    any |= warp.polling;
    warp.ready |= std::exchange(warp.polling, 0);
  }
  return any;
}

// The lines of source that led to a call, innermost first.
std::string source_of(const void* site) {
  Dl_info module;
  if (!dladdr(site, &module)) return "";
  char text[4096];
  snprintf(text, sizeof text, "addr2line -is -e '%s' %tx | xargs", module.dli_fname,
           static_cast<const char*>(site) - static_cast<const char*>(module.dli_fbase) - 1);
  FILE* const pipe = popen(text, "r");
  const size_t length = fread(text, 1, sizeof text, pipe);
  pclose(pipe);
  return " at " + std::string(text, length - (length > 0));
}

std::string deadlock_report(const std::list<Cluster>& resident) {
  std::map<std::pair<const void*, const char*>, u32> counts;
  for (const Cluster& cluster : resident) {
    for (const Block& block : cluster.blocks) {
      for (u32 i = 0; i < launch.threads; i++) {
        const Thread& thread = block.warps[i / 32].lanes[i % 32];
        if (block.warps[i / 32].alive >> i % 32 & 1) counts[{thread.site, thread.waits_for}]++;
      }
    }
  }
  std::string report = "a deadlock";
  for (const auto& [place, count] : counts)
    report += "; " + std::to_string(count) + " threads wait for " + place.second + source_of(place.first);
  return report;
}

}  // namespace

void run_launch() {
  std::vector<u32> waiting(launch.blocks / launch.cluster_blocks);
  std::iota(waiting.begin(), waiting.end(), 0);
  std::shuffle(waiting.begin(), waiting.end(), std::minstd_rand(random_bits()));
  // Half of the launches that an idle card could hold at once find it idle.
  const bool is_idle = launch.blocks <= u32(launch.card.sms) && random_bits() % 2;
  size_t room = is_idle ? waiting.size() : 1 + random_bits() % MOST_RESIDENT_CLUSTERS;
  if (fixed_room) room = fixed_room;
  patience = random_bits() % 2 ? 0xffff : 0xff;
  free_stacks.clear();
  stacks_used = 0;

  std::list<Cluster> resident;
  // Blocks that have threads ready to run, and those whose threads all wait.
  std::vector<Block*> busy, idle;
  const auto wake = [&](size_t i) {
    if (!wake_pollers(*idle[i])) return;
    busy.push_back(std::exchange(idle[i], idle.back()));
    idle.pop_back();
  };
  for (u32 idle_rounds = 0; launch.fault.empty();) {
    resident.remove_if([](const Cluster& cluster) { return cluster.alive == 0; });
    for (; resident.size() < room && !waiting.empty(); waiting.pop_back()) {
      admit(resident.emplace_back(), waiting.back());
      for (Block& block : resident.back().blocks) busy.push_back(&block);
    }
    if (resident.empty()) return;
    if (busy.empty()) {
      idle_rounds = std::exchange(launch.has_progressed, false) ? 0 : idle_rounds + 1;
      for (size_t i = idle.size(); i-- > 0;) wake(i);
      if (busy.empty() || idle_rounds > MOST_IDLE_ROUNDS) {
        launch.fault = deadlock_report(resident);
        return;
      }
    }
    if (!idle.empty() && random_bits() % 4 == 0) wake(random_bits() % idle.size());
    std::swap(busy[random_bits() % busy.size()], busy.back());
    if (take_turn(*busy.back()) && busy.back()->alive) continue;
    if (busy.back()->alive) idle.push_back(busy.back());
    busy.pop_back();
  }
}

void suspend(const char* waits_for, const void* site) {
  Thread& self = *running.thread;
  self.waits_for = waits_for;
  self.site = site;
  if (!running.warp->ready || !(random_bits() & patience))
    return land(jump_fcontext(scheduler, &self.context));
  const fcontext_t next = choose_lane();
  if (running.thread != &self) land(jump_fcontext(next, &self.context));
}

void fail(const std::string& reason, const void* site) {
  launch.fault = reason + " in thread " + std::to_string(thread_index()) + " of block " +
                 std::to_string(block_index()) + source_of(site);
  jump_fcontext(scheduler, &running.thread->context);
  __builtin_unreachable();
}

void refuse(const char* reason) { fail(reason, CALLER); }

unsigned thread_index() { return running.thread->index; }
unsigned block_index() { return running.block->index; }
unsigned block_size() { return launch.threads; }
unsigned grid_size() { return launch.blocks; }
int architecture() { return launch.card.architecture(); }

}  // namespace emulation
