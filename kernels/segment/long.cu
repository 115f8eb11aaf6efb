// Segments that are read several times. One block makes all reads of a lone row. A longer row is cut into
// parts, and has a round for each read: the block that ends the round's last part takes the search a step
// further. Blocks draw their tasks in order, and so wait only for tasks that running blocks hold.

#include "segment/sweep.cuh"

struct Task {
  LongRow row;
  // Among the teams' rows.
  u64 team_row;
  // A lone row has one part, and 0 means that no task is left. Round 0 begins the search.
  u32 parts, part, round;
};

// A round that releases all who wait for a row.
constexpr u32 NO_MORE_ROUNDS = ~0u;

DEVICE TeamProgress& progress_of(const SegmentParams& p, u64 team_row) {
  return global<TeamProgress>(p.counters + sizeof(SegmentCounters))[team_row];
}

// The tasks are: the teams' samples, the lone rows, and then all parts of all teams, round after round. If
// overlapping segments overflowed a list, every long row is lone, and is sought among all segments.
struct Tasks {
  u64 samples, lone_rows, parts;
  bool overflowed;

  static DEVICE Tasks of(const SegmentParams& p) {
    const SegmentCounters& counters = counters_of(p);
    const u64 teams = counters.listed[CLASS_TEAM], lone = counters.listed[CLASS_LONE],
              features = p.features.value;
    const bool overflowed = teams > p.lists[CLASS_TEAM].capacity || lone > p.lists[CLASS_LONE].capacity ||
                            counters.parts > p.parts.capacity;
    if (overflowed) return {0, p.segments * features, 0, true};
    return {teams * features, lone * features, counters.parts * features, false};
  }

  // One thread calls it. It returns once the task may start.
  DEVICE Task draw(const SegmentParams& p) const {
    SegmentCounters& counters = counters_of(p);
    if (samples + lone_rows == 0) return {};
    for (;;) {
      const u64 ticket = atomic_add(&counters.tickets, u64{1}), later = ticket - samples - lone_rows;
      const bool is_sample = ticket < samples, is_part = ticket >= samples + lone_rows;
      if (is_part && peek(counters.finished) == samples) return {};
      const u64 earlier_rounds = is_part ? later / parts : 0;
      const u64 item = is_part ? later - earlier_rounds * parts : ticket - (is_sample ? 0 : samples);
      const auto [place, feature] = divide(item, p.features);
      ListedPart listed;
      if (is_part) {
        listed = global<const ListedPart>(p.parts.address)[place];
      } else {
        const auto* const list =
            global<const ListedSegment>(p.lists[is_sample ? CLASS_TEAM : CLASS_LONE].address);
        const Segment segment = Segment::at(p, overflowed ? place : list[place].number_and_length >> 16);
        listed = {segment.start, segment.length, segment.number, u32(place), 0};
      }
      if (listed.length <= p.longest_medium) continue;
      const Task task{
          {column_of(p, feature), listed.number * p.features.value + feature, listed.start, listed.length},
          listed.team * p.features.value + feature,
          is_sample || is_part ? parts_of(p, listed.length) : 1,
          listed.part,
          is_part ? u32(earlier_rounds) + 1 : 0};
      u32 round = 0;
      while (round < task.round)
        round = ptx::load_acquire(reinterpret_cast<u64>(&progress_of(p, task.team_row).round));
      if (round != NO_MORE_ROUNDS) return task;
    }
  }
};

// A row's memory in the workspace: the findings of all parts, and the search's state.
class Team {
  const SegmentParams& p;
  const Task& task;

  DEVICE TeamProgress& progress() const { return progress_of(p, task.team_row); }
  DEVICE u64* totals() const { return global<u64>(p.team_memory + task.team_row * p.team_bytes); }
  DEVICE u64* saved_state() const { return totals() + LONG_BINS; }

  static DEVICE void copy_in(void* to, const u64* from, u32 words) {
#pragma unroll 4
    for (u32 i = threadIdx.x; i < words; i += LONG_THREADS) static_cast<u64*>(to)[i] = __ldcg(from + i);
  }

 public:
  DEVICE Team(const SegmentParams& p, const Task& task) : p(p), task(task) {}

  DEVICE void load(SearchState& state) const {
    copy_in(&state, saved_state(), (p.team_bytes - 8 * LONG_BINS) / 8);
    __syncthreads();
  }

  DEVICE u64 winners_before(const Group<>& block) const {
    u64 sum = 0;
    for (u32 part = threadIdx.x; part < task.part; part += LONG_THREADS) sum += __ldcg(totals() + part);
    return block.sum(sum);
  }

  // Adds a part's findings to the others'. The last part of the round gets them all, and true.
  DEVICE bool merge(Step step, Findings& found, u64 winners) const {
    __shared__ u32 first_place;
    const bool counts = step == BRACKET || step == COUNT, collects = step == COLLECT || step == GUESS;
    if (counts) {
      for (u32 bin = threadIdx.x; bin < LONG_BINS; bin += LONG_THREADS) {
        if (found.totals[bin]) ptx::add_in_global(totals() + bin, found.totals[bin]);
      }
    } else if (collects && found.collected) {
      if (threadIdx.x == 0) first_place = atomicAdd(&progress().collected, found.collected);
      __syncthreads();
      Element* const list = reinterpret_cast<Element*>(totals());
      for (u32 i = threadIdx.x; i < found.collected && first_place + i < MOST_COLLECTED; i += LONG_THREADS)
        list[first_place + i] = found.list[i];
    } else if (step == TALLY && threadIdx.x == 0) {
      totals()[task.part] = winners;
    }
    __syncthreads();
    bool is_last = false;
    if (threadIdx.x == 0) {
      __threadfence();
      is_last = atomicAdd(&progress().arrivals, 1) == task.parts - 1;
      if (is_last) {
        __threadfence();
        progress().arrivals = 0;
        found.collected = atomicExch(&progress().collected, 0);
      }
    }
    if (!__syncthreads_or(is_last)) return false;
    copy_in(found.totals, totals(), counts ? LONG_BINS : 2 * lesser(found.collected, MOST_COLLECTED));
    __syncthreads();
    return true;
  }

  // Lets the next round start.
  DEVICE void publish(const SearchState& state) const {
    const bool is_finished = state.step == FINISHED, counts = state.step == BRACKET || state.step == COUNT;
    for (u32 i = threadIdx.x; !is_finished && i < state.words(); i += LONG_THREADS)
      saved_state()[i] = reinterpret_cast<const u64*>(&state)[i];
    for (u32 bin = threadIdx.x; counts && bin < LONG_BINS; bin += LONG_THREADS) totals()[bin] = 0;
    __syncthreads();
    if (threadIdx.x != 0) return;
    __threadfence();
    atomicExch(&progress().round, is_finished ? NO_MORE_ROUNDS : task.round + 1);
    if (is_finished) atomic_add(&counters_of(p).finished, u64{1});
  }
};

template <class Bits>
DEVICE void select_long(const SegmentParams& p) {
  __shared__ Tasks tasks;
  __shared__ Task task;
  __shared__ SearchState state;
  __shared__ Findings found;
  __shared__ u64 mail[LONG_THREADS / 32 * SCRATCH_WARP_BYTES / 8];
  const Searcher<Bits> searcher(p, task.row, state, found, mail);
  const Team team(p, task);
  if (threadIdx.x == 0) tasks = Tasks::of(p);
#pragma unroll 1
  for (;;) {
    __syncthreads();
    if (threadIdx.x == 0) task = tasks.draw(p);
    __syncthreads();
    if (task.parts == 0) return;
    const bool is_shared = task.parts > 1;
    bool begins = task.round == 0;
    if (!begins) team.load(state);
#pragma unroll 1
    for (u32 first_target = 0;;) {
      if (begins) {
        searcher.begin(first_target);
        begins = false;
      } else {
        const Step step = state.step;
        const u64 length = Sweep<Bits>::part_length(task.row.length, task.parts), start = task.part * length;
        u64 winners = step == WRITE && is_shared ? team.winners_before({LONG_THREADS, mail}) : 0;
        const Sweep<Bits> sweep(p, task.row, state, found, mail);
        winners = sweep.read(start, lesser(start + length, task.row.length), winners);
        if (is_shared && !team.merge(step, found, winners)) break;
        first_target = searcher.conclude(is_shared);
        begins = first_target != 0;
      }
      __syncthreads();
      if (begins) continue;
      if (is_shared) team.publish(state);
      if (is_shared || state.step == FINISHED) break;
    }
  }
}

KERNEL_FOR_EACH_WIDTH(segment_long, SegmentParams, select_long, LONG_THREADS, 4)
