// What a kernel's thread may ask of the emulation.
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <vector_types.h>

// The ends of the module that this is compiled into.
extern "C" [[gnu::visibility("hidden")]] char __ehdr_start[], _end[];

#pragma GCC visibility push(default)
namespace emulation {

struct Kernel {
  void (*function)(const void*);
  size_t parameter_bytes;
  unsigned most_threads;
  const char *module_start, *module_end;

  template <class Parameters>
  [[gnu::no_sanitize_thread]] Kernel(void (*function)(const Parameters&), unsigned most_threads,
                                     unsigned /*blocks_on_an_sm*/ = 1)
      : function(reinterpret_cast<void (*)(const void*)>(function)),
        parameter_bytes(sizeof(Parameters)),
        most_threads(most_threads),
        module_start(__ehdr_start),
        module_end(_end) {}
};

// None of these changes in a thread's life.
[[gnu::const]] unsigned thread_index();
[[gnu::const]] unsigned block_index();
[[gnu::const]] unsigned block_size();
[[gnu::const]] unsigned grid_size();
[[gnu::const]] int architecture();
[[gnu::const]] uint4* dynamic_memory();

// Ends the launch, with this reason.
[[noreturn]] void refuse(const char* reason);

enum Collective { SYNC, SHUFFLE, BALLOT, MATCH, LEAST, SUM };
uint64_t meet_warp(Collective, unsigned mask, uint64_t value = 0, unsigned from_lane = 0);
// With 0 threads it waits for all that have not ended. Returns whether any has voted.
bool meet_block(unsigned name = 0, unsigned threads = 0, bool vote = false);
void arrive_in_cluster();
void await_cluster();
void await_previous_launch();
// Follows a look at what another block may change.
void poll();

// The same `key` gives the same memory.
void* static_memory(const void* key, size_t bytes);
// What a block of the cluster has where this one has `own`.
void* memory_of_block(const void* own, unsigned rank);
void check_read_only(const void* address, size_t bytes);
void start_copy(void* to, uint64_t from);
void commit_copies();
void await_copies(unsigned pending);

template <class T>
T& shared() {
  static const char key = 0;
  return *static_cast<T*>(static_memory(&key, sizeof(T)));
}

}  // namespace emulation
#pragma GCC visibility pop
