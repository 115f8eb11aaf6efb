// How the threads of a warp, a block and a cluster wait for each other. As on a card, nobody waits
// for a thread that has ended.

#include <algorithm>
#include <numeric>
#include <utility>

#include "machine.h"

namespace emulation {
namespace {

u32 own_lane() { return running.thread->index % 32; }

void complete_collective(Warp& warp) {
  // Lanes that have ended add nothing, and a shuffle from one gives garbage.
  for (u32 ended = ~warp.alive; ended; ended &= ended - 1) {
    const bool counts = warp.collective == BALLOT || warp.collective == SUM;
    warp.offers[__builtin_ctz(ended)] = counts ? 0 : warp.collective == LEAST ? ~u64{0} : random_state;
  }
  const auto lanes_that_offer = [&](u64 value) {
    u32 lanes = 0;
    for (int i = 0; i < 32; i++) lanes |= u32{warp.offers[i] == value} << i;
    return lanes;
  };
  const auto give_all = [&](u64 result) { std::fill_n(warp.results, 32, result); };
  switch (warp.collective) {
    case SYNC: break;
    case SHUFFLE:
      for (int i = 0; i < 32; i++) warp.results[i] = warp.offers[warp.sources[i]];
      break;
    case MATCH: std::transform(warp.offers, warp.offers + 32, warp.results, lanes_that_offer); break;
    case BALLOT: give_all(lanes_that_offer(1)); break;
    case LEAST: give_all(*std::min_element(warp.offers, warp.offers + 32)); break;
    case SUM: give_all(std::accumulate(warp.offers, warp.offers + 32, u64{0})); break;
  }
  warp.ready |= std::exchange(warp.in_collective, 0);
}

void open(Barrier& barrier) {
  std::vector<Warp>& warps = running.block->warps;
  for (size_t i = 0; i < warps.size(); i++) warps[i].ready |= std::exchange(barrier.lanes[i], 0);
  barrier.result = std::exchange(barrier.votes, false);
  barrier.count = 0;
}

void open_if_complete(Cluster& cluster) {
  if (cluster.arrived < cluster.alive) return;
  cluster.arrived = 0;
  cluster.phase++;
  launch.has_progressed = true;
}

void poll_for(const char* what, const void* site) {
  running.warp->polling |= 1u << own_lane();
  suspend(what, site);
}

}  // namespace

u64 meet_warp(Collective collective, u32 mask, u64 value, u32 from_lane) {
  Warp& warp = *running.warp;
  const u32 lane = own_lane();
  if (mask != ~0u) fail("a collective of part of a warp, which the emulation lacks", CALLER);
  if (warp.in_collective && warp.collective != collective) fail("lanes in different collectives", CALLER);
  warp.collective = collective;
  warp.offers[lane] = value;
  warp.sources[lane] = from_lane;
  warp.in_collective |= 1u << lane;
  if (warp.in_collective == warp.alive) complete_collective(warp);
  suspend("their warp", CALLER);
  return warp.results[lane];
}

bool meet_block(u32 name, u32 threads, bool vote) {
  if (name >= std::size(running.block->barriers)) fail("a barrier that does not exist", CALLER);
  Barrier& barrier = running.block->barriers[name];
  barrier.lanes[running.thread->index / 32] |= 1u << own_lane();
  barrier.votes |= vote;
  if (++barrier.count == (threads ? threads : running.block->alive)) open(barrier);
  suspend("a barrier", CALLER);
  return barrier.result;
}

void poll() { poll_for("another block", CALLER); }

void arrive_in_cluster() {
  Cluster& cluster = *running.block->cluster;
  if (running.thread->cluster_phase++ > cluster.phase) fail("a second arrival without a wait", CALLER);
  cluster.arrived++;
  open_if_complete(cluster);
}

void await_cluster() {
  while (running.block->cluster->phase < running.thread->cluster_phase) poll_for("their cluster", CALLER);
}

void await_previous_launch() { running.thread->previous_launch_has_ended = true; }

void leave_barriers() {
  Warp& warp = *running.warp;
  warp.alive ^= 1u << own_lane();
  if (warp.alive && warp.in_collective == warp.alive) complete_collective(warp);

  Block& block = *running.block;
  if (--block.alive == block.barriers[0].count) open(block.barriers[0]);

  Cluster& cluster = *block.cluster;
  cluster.alive--;
  if (running.thread->cluster_phase > cluster.phase) cluster.arrived--;
  if (cluster.arrived) open_if_complete(cluster);
}

}  // namespace emulation
