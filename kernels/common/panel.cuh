// A group's histogram in shared memory.
#pragma once

#include "common/group.cuh"
#include "common/keys.cuh"
#include "common/verdict.cuh"

// A group with a histogram of BINS bins for each thread.
template <int BINS, bool NAMED>
struct Panel : Group<NAMED> {
  struct Header {
    // Counts the keys outside the histogram, which costs less than a branch around them.
    u32 outside;
    // What the earlier blocks of a cluster have below the cut, and inside it.
    u32 earlier_below, earlier_inside;
    Verdict verdict;
  };
  static_assert(sizeof(Header) <= SCRATCH_HEADER_BYTES);
  u32* bins;

  DEVICE Panel(u32 size, void* scratch)
      : Group<NAMED>{size, static_cast<u64*>(scratch) + (size * BINS * 4 + SCRATCH_HEADER_BYTES) / 8},
        bins(static_cast<u32*>(scratch)) {}

  DEVICE u32 bin_count() const { return this->size * BINS; }
  DEVICE Header& header() const { return *reinterpret_cast<Header*>(bins + bin_count()); }
  DEVICE void* end() const { return this->mail + this->warps() * SCRATCH_WARP_BYTES / 8; }

  DEVICE void clear() const {
#pragma unroll
    for (int i = 0; i < BINS / 4; i++) my_bins()[i ^ turn()] = uint4{};
  }

  // Empties this thread's bins. Gives for each how many keys are in it or in an earlier one, and returns the
  // last.
  DEVICE u32 take_totals(u32 (&totals)[BINS]) const {
    const uint4 a = my_bins()[turn()], b = my_bins()[BINS / 4 - 1 - turn()];
    u32 sum = 0;
#pragma unroll
    for (int i = 0; i < BINS; i++)
      totals[i] = sum += i / 4 == turn() ? Keys<u32>::lane(a, i % 4) : Keys<u32>::lane(b, i % 4);
    clear();
    return sum;
  }

  // Gives each bin the number of keys in earlier ones. Returns the sum of the counts' squares, after a
  // barrier.
  DEVICE u32 turn_into_starts() const {
    u32 totals[BINS], squares = 0;
    const u32 start = this->sum_before(take_totals(totals));
#pragma unroll
    for (int i = 0; i < BINS; i++) {
      const u32 before = i ? totals[i - 1] : 0;
      bins[this->rank() * BINS + i] = start + before;
      squares += (totals[i] - before) * (totals[i] - before);
    }
    this->sync();
    return this->sum(squares);
  }

  // Finds the bin of the k-th key.
  DEVICE Verdict judge(u32 k) const {
    this->sync();
    u32 totals[BINS];
    const u32 start = this->sum_before(take_totals(totals));
    Verdict::find(totals, this->rank(), start, k, header().verdict);
    this->sync();
    return header().verdict;
  }

 private:
  static_assert(BINS == 4 || BINS == 8);

  // Which of its two packets a thread takes first, so that neighbours stay out of each other's banks.
  DEVICE u32 turn() const { return BINS == 8 ? threadIdx.x / 4 % 2 : 0; }
  DEVICE uint4* my_bins() const { return reinterpret_cast<uint4*>(bins) + this->rank() * (BINS / 4); }
};
