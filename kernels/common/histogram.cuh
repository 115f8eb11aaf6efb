// Histograms of keys, and the search for the bin that holds a rank. Each narrows the range of the candidates.
#pragma once

#include "common/group.cuh"
#include "common/keys.cuh"

// The bin that holds a rank: how many keys are in earlier bins, and how many in it.
struct alignas(16) RankBin {
  u32 bin, before, inside;
};

// A thread's search of its own running totals, which reach beyond the rank.
template <int BINS>
DEVICE RankBin find_bin(const u32 (&totals)[BINS], u32 rank) {
  u32 bin = 0, before = 0, up_to = totals[0];
#pragma unroll
  for (int i = 1; i < BINS; i++) {
    if (up_to > rank) continue;
    bin++;
    before = up_to;
    up_to = totals[i];
  }
  return {bin, before, up_to - before};
}

// A warp's search, with a running total in each lane. Meaningless unless they reach beyond the rank.
template <class Count>
DEVICE u32 find_lane(Count total, Count rank) {
  return __ffs(__ballot_sync(ALL_LANES, total > rank)) - 1;
}

// A group's search. Each thread has the running totals of some neighbouring bins.
template <int BINS>
struct PrefixSums {
  u32 totals[BINS] = {};
  // The keys in the earlier threads' bins.
  u32 start;

  DEVICE u32 end() const { return start + totals[BINS - 1]; }

  // The thread that has the rank fills in `to`.
  DEVICE void find(u32 thread, u32 rank, RankBin& to) const {
    if (rank - start >= totals[BINS - 1]) return;
    const RankBin own = find_bin(totals, rank - start);
    to = {thread * BINS + own.bin, start + own.before, own.inside};
  }
};

// What spreads the keys up to `span` over so many bins.
template <class Key>
DEVICE u32 shift_for(Key span, u32 bin_count) {
  return greater<int>(bit_width(span) - bit_width(bin_count - 1), 0);
}

// The keys that may hold a rank: how many keys are below them, and at most how many they are.
template <class Key>
struct CandidateRange {
  Key low, high;
  u32 below = 0, inside = ~0u;

  // It ends with the k-th key.
  DEVICE bool is_clean(u32 k) const { return below + inside == k; }
  DEVICE bool is_final(u32 k) const { return low == high || is_clean(k); }

  DEVICE u32 shift(u32 bin_count) const { return shift_for(high - low, bin_count); }

  // The part of it that one of its bins covers. The bins counted no key beyond `last`.
  DEVICE CandidateRange narrowed(u32 bin_count, const RankBin& found, Key last) const {
    const Key start = low + (Key{found.bin} << shift(bin_count));
    const Key span = min(last - start, (Key{1} << shift(bin_count)) - 1);
    return {start, start + span, below + found.before, found.inside};
  }
};

// A group with a histogram in shared memory, of BINS bins for each thread.
template <int BINS, bool NAMED = false>
struct GroupHistogram : Group<NAMED> {
  static constexpr u32 UNLIMITED = ~0u;

  struct Header {
    // Counts the keys outside the histogram, which costs less than a branch around them.
    u32 outside;
    // For the histogram's user.
    u32 counters[2];
    RankBin found;
  };
  static_assert(sizeof(Header) <= SCRATCH_HEADER_BYTES);

  u32* bins;
  u32 most_bins;

  DEVICE GroupHistogram(u32 size, void* scratch, u32 most_bins = UNLIMITED)
      : Group<NAMED>{size}, bins(static_cast<u32*>(scratch)), most_bins(most_bins) {
    this->mail = reinterpret_cast<u64*>(bins + bin_count() + SCRATCH_HEADER_BYTES / 4);
  }

  DEVICE u32 bin_count() const { return lesser(this->size * BINS, most_bins); }
  DEVICE Header& header() const { return *reinterpret_cast<Header*>(bins + bin_count()); }
  DEVICE void* end() const { return this->mail + this->warps() * SCRATCH_WARP_BYTES / 8; }

  DEVICE void clear() const {
    if (!has_bins()) return;
#pragma unroll
    for (int i = 0; i < BINS / 4; i++) my_bins()[i ^ turn()] = uint4{};
  }

  // Empties this thread's bins. Gives for each how many keys are in it or in an earlier one, and returns the
  // last.
  DEVICE u32 take_totals(u32 (&totals)[BINS]) const {
    if (!has_bins()) return 0;
    const uint4 a = my_bins()[turn()], b = my_bins()[BINS / 4 - 1 - turn()];
    u32 sum = 0;
#pragma unroll
    for (int i = 0; i < BINS; i++) {
      sum += i / 4 == turn() ? Keys<u32>::lane(a, i % 4) : Keys<u32>::lane(b, i % 4);
      totals[i] = sum;
    }
    clear();
    return sum;
  }

  // Waits for the group's counts, and takes them out of the bins. They then serve any number of ranks.
  DEVICE PrefixSums<BINS> take_sums() const {
    this->sync();
    PrefixSums<BINS> sums;
    sums.start = this->sum_before(take_totals(sums.totals));
    return sums;
  }

  // It ends with a barrier.
  DEVICE RankBin find_bin(const PrefixSums<BINS>& sums, u32 rank) const {
    sums.find(this->rank(), rank, header().found);
    this->sync();
    return header().found;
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

 private:
  static_assert(BINS == 4 || BINS == 8);

  DEVICE bool has_bins() const { return most_bins == UNLIMITED || this->rank() * BINS < most_bins; }
  // Which of its two packets a thread takes first, so that neighbours stay out of each other's banks.
  DEVICE u32 turn() const { return BINS == 8 && most_bins == UNLIMITED ? threadIdx.x / 4 % 2 : 0; }
  DEVICE uint4* my_bins() const { return reinterpret_cast<uint4*>(bins) + this->rank() * (BINS / 4); }
};
