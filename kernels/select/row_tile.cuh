// A team of blocks reads a row tile of up to 32 rows, with neighbouring threads on neighbouring rows. Each
// thread has one of 32 slots, which is its bank of shared memory. A narrow row tile gives each row several
// slots.
#pragma once

#include "common/row.cuh"
#include "common/team.cuh"
#include "params/select.h"

template <class Bits>
class RowTile {
  using K = Keys<Bits>;
  using Key = typename K::Key;

 public:
  static constexpr u32 BATCH = DIGIT_BATCH_BYTES / sizeof(Key), EACH = sizeof(Key) / sizeof(Bits),
                       WORDS = BATCH / EACH;

  const DigitParams& p;
  const u32 team, parts, part, width = p.width.value;
  // This thread's row and slot, and its place among the block's threads that have the same.
  const u32 row = threadIdx.x % p.width, place_in_row = threadIdx.x / p.width;
  const u32 slot = threadIdx.x % p.slots, place_in_slot = threadIdx.x / p.slots;

  DEVICE RowTile(const DigitParams& p, u32 number, const Team& team)
      : p(p), team(number), parts(team.parts), part(team.part) {}

  DEVICE u64 number_of(u32 row) const { return u64{team} * width + row; }
  DEVICE bool has(u32 row) const { return row < width && number_of(row) < p.input.rows; }
  DEVICE bool is_reader() const { return has(row) && place_in_row < p.row_threads; }

  // Keys of this thread's row. Past its end they are LAST.
  struct Batch {
    Key words[WORDS];
    // Where they lie in the row: in whole packets if `pitch` is 1, and `depth` apart if it is that.
    u32 start, pitch, depth;
    // No thread's later batch has a lower position.
    u32 end;

    DEVICE u32 byte(u32 i, u32 which) const {
      if constexpr (K::WIDTH == 64) return u8(words[i] >> 8 * which);
      return __byte_perm(words[i / EACH], 0, 0x4440 + i % EACH * sizeof(Bits) + which);
    }
    DEVICE Key key(u32 i) const {
      return EACH == 4 ? byte(i, 0) : Bits(words[i / EACH] >> i % EACH * K::WIDTH);
    }
    DEVICE u32 position(u32 i) const {
      return start + i / K::LANES * K::LANES * depth + i % K::LANES * pitch;
    }
  };

  // Asks L2 for the first batch.
  DEVICE void prefetch() const {
    if (!is_reader() || whole_batches == 0) return;
    if (p.input.contiguous && width == 1) {
      constexpr u32 BYTES = DIGIT_THREADS * BATCH * sizeof(Bits);
      if (threadIdx.x == 0) prefetch_l2(address + part * BYTES, BYTES);
      return;
    }
#pragma unroll 8
    for (u32 i = 0; i < BATCH; i++) prefetch_l2(address + (first + i * depth) * p.input.reduced.strides[0]);
  }

  // Calls visit(batch) for this thread's batches, until it returns true. Going backwards starts with what the
  // previous sweep left in L2.
  template <class Visit>
  DEVICE void sweep(bool backwards, Visit visit) const {
    if (!is_reader()) return;
    const u32 step = backwards ? -1 : 1;
    const u32 batches = whole_batches + (whole_batches * BATCH * depth < u32(p.input.n));
    u32 number = backwards ? batches : -1;
    Key words[BATCH] = {};
    // Each turn visits one batch while the next is on its way.
#pragma unroll 1
    for (u32 turn = 0; turn <= batches; turn++, number += step) {
      Batch batch = places(number);
      if (turn) convert(words, batch);
      if (turn < batches) load(number + step, words);
      if (turn == 0) continue;
      if (number == whole_batches) {
        if (batch.start >= u32(p.input.n)) continue;
#pragma unroll
        for (u32 i = 0; i < BATCH; i++) {
          if (!exists(batch.start, i)) batch.words[i / EACH] |= K::LAST << i % EACH * K::WIDTH;
        }
      }
      if (visit(batch)) return;
    }
  }

 private:
  const u64 address = p.input.address + offset_of(p.input.kept, number_of(row));
  // This thread's place among the team's that read its row.
  const u32 first = part * p.row_threads + place_in_row;

  // The team's threads that read one row, and the batches that all of them have whole.
  const u32 depth = parts * p.row_threads, whole_batches = u32(p.input.n) / (BATCH * depth);

  DEVICE i64 depth_bytes() const { return depth * p.input.reduced.strides[0]; }
  DEVICE u32 packed_batches() const { return p.is_packed ? whole_batches : 0; }
  DEVICE bool exists(u32 start, u32 i) const { return int(i * depth) < int(u32(p.input.n) - start); }

  DEVICE Batch places(u32 number) const {
    const bool is_packed = number < packed_batches();
    const u32 base = number * BATCH * depth, start = base + (is_packed ? first * K::LANES : first);
    return {{}, start, is_packed ? 1 : depth, depth, base + BATCH * depth};
  }

  DEVICE void load(u32 number, Key (&words)[BATCH]) const {
    const u32 start = places(number).start;
    u64 from = address + start * p.input.reduced.strides[0];
    if (number < packed_batches()) {
      constexpr u32 PER_PACKET = 16 / sizeof(Key);
#pragma unroll
      for (u32 i = 0; i < WORDS / PER_PACKET; i++, from += depth * 16) {
        // A batch of bytes is too little to keep the memory busy.
        if (EACH == 4 && number + 2 < packed_batches()) prefetch_l2(from + 2 * BATCH * depth);
        const uint4 packet = __ldg(global<const uint4>(from));
#pragma unroll
        for (u32 word = 0; word < PER_PACKET; word++)
          words[PER_PACKET * i + word] = Keys<Key>::lane(packet, word);
      }
    } else if (number < whole_batches) {
#pragma unroll
      for (u32 i = 0; i < BATCH; i++, from += depth_bytes()) words[i] = __ldg(global<const Bits>(from));
    } else {
#pragma unroll
      for (u32 i = 0; i < BATCH; i++, from += depth_bytes()) {
        if (exists(start, i)) words[i] = __ldg(global<const Bits>(from));
      }
    }
  }

  // Narrow values become keys faster several to a word.
  DEVICE void convert(const Key (&words)[BATCH], Batch& batch) const {
#pragma unroll
    for (u32 i = 0; i < WORDS; i++) batch.words[i] = words[i];
    if (EACH > 1 && batch.pitch != 1) {
#pragma unroll
      for (u32 i = 0; i < WORDS; i++) {
        const auto pair = [&](u32 at) {
          return __byte_perm(words[EACH * i + at], words[EACH * i + at + 1], EACH == 2 ? 0x5410 : 0x40);
        };
        batch.words[i] = EACH == 2 ? pair(0) : __byte_perm(pair(0), pair(EACH - 2), 0x5410);
      }
    }
    K::convert_words(p.input.order, batch.words);
  }
};
