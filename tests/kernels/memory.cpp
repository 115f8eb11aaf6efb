// Checks each load and store of a kernel, and holds its shared memory.

#include <malloc.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <random>

#include "machine.h"

namespace emulation {
namespace {

// Kernels may touch only the Region, which is part of the allocation.
struct Buffer : Region {
  Region allocation;
  int device;
  // Numbers of launches.
  u64 written_in = 0, cached_in = 0;
};

std::map<uintptr_t, Buffer> buffers;
Buffer no_buffer{}, *recent[2] = {&no_buffer, &no_buffer};

// Blocks and test arrays come and go all the time. Fresh pages for each would take a fifth of the time.
const bool keeps_freed_memory = mallopt(M_MMAP_THRESHOLD, 32 << 20) && mallopt(M_TRIM_THRESHOLD, 1 << 30);

Buffer* allocation_of(uintptr_t address) {
  auto found = buffers.upper_bound(address);
  return found != buffers.begin() && (--found)->second.allocation.holds(address, 1) ? &found->second
                                                                                    : nullptr;
}

Buffer* buffer_of(uintptr_t address, size_t bytes) {
  if (recent[0]->holds(address, bytes)) return recent[0];
  Buffer* const found = recent[1]->holds(address, bytes) ? recent[1] : allocation_of(address);
  if (!found || !found->holds(address, bytes)) return nullptr;
  recent[1] = recent[0];
  return recent[0] = found;
}

bool is_in_shared_memory(const Block& block, uintptr_t address, size_t bytes) {
  for (const Region& region : block.memory) {
    if (region.holds(address, bytes)) return true;
  }
  return false;
}

[[gnu::noinline]] void check_unusual(uintptr_t address, size_t bytes, bool writes, const void* site) {
  const auto start = uintptr_t(launch.kernel->module_start), end = uintptr_t(launch.kernel->module_end);
  if (!writes && Region{start, end - start}.holds(address, bytes)) return;
  for (const Block& block : running.block->cluster->blocks) {
    if (!is_in_shared_memory(block, address, bytes)) continue;
    if (block.alive) return;
    fail("an access to the shared memory of a block that has ended", site);
  }
  const auto place_in = [&](const Region& region, const char* name) {
    return " at byte " + std::to_string(intptr_t(address - region.start)) + " of " + name + " of " +
           std::to_string(region.bytes);
  };
  std::string place = " outside every buffer";
  if (const Buffer* const buffer = allocation_of(address)) place = place_in(*buffer, "a buffer");
  for (const Region& region : running.block->memory) {
    if (Region{region.start - 256, region.bytes + 512}.holds(address, 1))
      place = place_in(region, "shared memory");
  }
  fail((writes ? "a write of " : "a read of ") + std::to_string(bytes) + " bytes" + place, site);
}

[[gnu::noinline]] void check_global(uintptr_t address, size_t bytes, bool writes, const void* site) {
  Buffer* const buffer = buffer_of(address, bytes);
  if (!buffer) return check_unusual(address, bytes, writes, site);
  // A launch lets the next one start only once its own predecessor has ended.
  const bool may_race = writes || buffer->written_in + 1 >= launch.number;
  if (may_race && !running.thread->previous_launch_has_ended)
    fail("an access before follow_previous_launch()", site);
  if (!writes) return;
  if (buffer->cached_in == launch.number) fail("a write to a buffer that __ldg reads", site);
  buffer->written_in = launch.number;
  launch.has_progressed = true;
}

inline void check(const void* pointer, size_t bytes, bool writes, const void* site) {
  const auto address = uintptr_t(pointer);
  if (all_stacks.holds(address, 0) || (!writes && launch.parameters.holds(address, bytes))) return;
  if (!is_in_shared_memory(*running.block, address, bytes)) check_global(address, bytes, writes, site);
}

void fill_with_garbage(uintptr_t start, size_t bytes) {
  static const std::vector<u32> garbage = [] {
    std::vector<u32> words(1 << 17);
    std::generate(words.begin(), words.end(), std::mt19937());
    return words;
  }();
  memcpy(reinterpret_cast<void*>(start), &garbage[random_bits() % (1 << 16)], bytes);
}

}  // namespace

SharedMemory::SharedMemory(const void* key, size_t size) : key(key), storage(new char[size + 1024]) {
  start = (uintptr_t(storage.get()) + 512) & -128;
  bytes = size;
  fill_with_garbage(start, bytes);
}

uint4* dynamic_memory() { return reinterpret_cast<uint4*>(running.block->memory[0].start); }

void* static_memory(const void* key, size_t bytes) {
  size_t total = bytes;
  for (const SharedMemory& piece : running.block->memory) {
    if (piece.key == key) return reinterpret_cast<void*>(piece.start);
    total += piece.bytes;
  }
  if (total > size_t(launch.card.shared_bytes))
    fail(std::to_string(total) + " bytes of shared memory", CALLER);
  return reinterpret_cast<void*>(running.block->memory.emplace_back(key, bytes).start);
}

void* memory_of_block(const void* own, u32 rank) {
  const Region& mine = running.block->memory[0];
  if (rank >= launch.cluster_blocks) fail("a block outside the cluster", CALLER);
  if (!mine.holds(uintptr_t(own), 1)) fail("a cluster's access outside dynamic shared memory", CALLER);
  const Region& theirs = running.block->cluster->blocks[rank].memory[0];
  return reinterpret_cast<void*>(uintptr_t(own) - mine.start + theirs.start);
}

// The cache that serves such a load may keep a line for as long as the kernel runs, and that starts before
// the previous launch ends. This takes a buffer as a whole.
void check_read_only(const void* address, size_t bytes) {
  Buffer* const buffer = buffer_of(uintptr_t(address), bytes);
  if (!buffer) return check_unusual(uintptr_t(address), bytes, false, CALLER);
  if (buffer->written_in >= launch.overlaps_from) fail("__ldg of a buffer that may still change", CALLER);
  buffer->cached_in = launch.number;
}

void start_copy(void* to, u64 from) {
  if ((uintptr_t(to) | from) % 16) fail("a misaligned copy", CALLER);
  if (!is_in_shared_memory(*running.block, uintptr_t(to), 16))
    fail("a copy to outside shared memory", CALLER);
  // A block that comes late may copy what its own launch has overwritten, before it learns to drop that.
  const Buffer* const buffer = buffer_of(from, 16);
  if (!buffer || buffer->written_in != launch.number) check_global(from, 16, false, CALLER);
  fill_with_garbage(uintptr_t(to), 16);
  running.thread->copies.push_back({to, from, running.thread->batches});
}

void commit_copies() { running.thread->batches++; }

void await_copies(u32 pending) {
  std::vector<Copy>& copies = running.thread->copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->batch + pending < running.thread->batches; ++copy)
    memcpy(copy->to, reinterpret_cast<const void*>(copy->from), 16);
  copies.erase(copies.begin(), copy);
}

int owner_of(uintptr_t address) {
  const Buffer* const buffer = allocation_of(address);
  return buffer ? buffer->device : -1;
}

extern "C" {

// For emulated.py.

void emulation_allocate(int device, uintptr_t start, size_t bytes) {
  buffers[start] = {{start, bytes}, {start, bytes}, device};
}

void emulation_confine(uintptr_t start, size_t bytes) {
  static_cast<Region&>(*allocation_of(start)) = {start, bytes};
}

void emulation_free(uintptr_t start) {
  buffers.erase(start);
  recent[0] = recent[1] = &no_buffer;
}

// What -fsanitize=thread,alignment makes a kernel call.

void __tsan_init() {}
void __tsan_read_range(const void* address, size_t bytes) { check(address, bytes, false, CALLER); }
void __tsan_write_range(const void* address, size_t bytes) { check(address, bytes, true, CALLER); }

#define ACCESSES(bytes)                                                                  \
  void __tsan_read##bytes(const void* address) { check(address, bytes, false, CALLER); } \
  void __tsan_write##bytes(const void* address) { check(address, bytes, true, CALLER); }
ACCESSES(1)
ACCESSES(2)
ACCESSES(4)
ACCESSES(8)
ACCESSES(16)

void __ubsan_handle_type_mismatch_v1(const void*, const void*) { fail("a misaligned access", CALLER); }
}

}  // namespace emulation
