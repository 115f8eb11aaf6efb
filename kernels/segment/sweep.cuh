// One read of a stretch of a long row, which does what the search's step asks for.
#pragma once

#include "segment/search.cuh"

template <class Bits>
class Sweep {
  using K = Keys<Bits>;
  using Key = typename K::Key;
  // A warp takes a stretch of each tile, and its lanes take those values in turn.
  static constexpr u32 EACH = sizeof(Bits) == 8 ? 8 : 16, TILE = EACH * LONG_THREADS, CELLS = Findings::CELLS;
  // The bins have 32 bits.
  static constexpr u64 LAP = u64{1} << 31;

  const SegmentParams& p;
  const LongRow& row;
  const SearchState& state;
  Findings& found;
  const Group<> block;
  const Step step = state.step;
  const u32 mine = warp_id() * 32 * EACH + lane_id();

  DEVICE const ReadWindow& window(u32 number) const { return state.slots[number].window; }
  DEVICE u64 address_of(u64 index) const {
    return row.column + (row.start + index) * p.input.reduced.strides[0];
  }

  // Returns which of them exist, of a tile that has `count` values.
  DEVICE u32 load(u64 tile, u32 count, Key (&keys)[EACH]) const {
    const u64 address = address_of(tile + mine);
    u32 exist = (1 << EACH) - 1;
    if (p.input.contiguous && count == TILE) {
#pragma unroll
      for (u32 i = 0; i < EACH; i++) keys[i] = __ldg(global<const Bits>(address) + 32 * i);
    } else {
      exist = (1 << lesser(ceil_div(count - lesser(mine, count), 32), EACH)) - 1;
      const i64 pitch = 32 * p.input.reduced.strides[0];
#pragma unroll
      for (u32 i = 0; i < EACH; i++)
        keys[i] = exist >> i & 1 ? __ldg(global<const Bits>(address + i * pitch)) : 0;
    }
    K::convert_words(p.input.order, keys);
#pragma unroll
    for (Key& key : keys) key = Bits(key);
    return exist;
  }

  DEVICE void count_in_bracket(const Bracket<Key>& bracket, const Key (&keys)[EACH], u32 exist) const {
    Key greatest = 0;
#pragma unroll
    for (u32 i = 0; i < EACH; i++) {
      greatest = max(greatest, keys[i]);
      atomicAdd(found.scratch.bins + (exist >> i & 1 ? bracket.bin_of(keys[i]) : LONG_BINS), 1);
    }
    if (greatest < K::LAST) return;
    u32 nans = 0;
#pragma unroll
    for (u32 i = 0; i < EACH; i++) nans |= u32{keys[i] == K::LAST} << i;
    atomicAdd(found.scratch.bins + bracket.NANS, count_bits(nans & exist));
  }

  DEVICE void mark_cells() const {
    for (u32 i = threadIdx.x; i < CELLS / 4; i += LONG_THREADS)
      reinterpret_cast<u32*>(found.scratch.cells)[i] = 0;
    __syncthreads();
    if (threadIdx.x >= state.windows) return;
    const u64 first = window(threadIdx.x).first.key >> state.key_shift;
    found.scratch.cells[first % CELLS] =
        found.scratch.cells[(window(threadIdx.x).last.key >> state.key_shift) % CELLS] = 1;
  }

  // The keys of a tile that may lie in a window. Returns whether there are any.
  DEVICE bool keys_in_windows(u64 tile, Range<Key>& range) const {
    const Element &first = window(0).first, &last = window(state.windows - 1).last;
    const bool lacks_first = tile + TILE <= first.index, lacks_last = tile > last.index;
    range = {Key(first.key + lacks_first), Key(last.key - lacks_last)};
    return last.key - first.key >= u32{lacks_first} + lacks_last;
  }

  DEVICE u32 mark(const Key (&keys)[EACH], const Range<Key>& range) const {
    u32 mask = 0;
    if (state.windows == 1) {
#pragma unroll
      for (u32 i = 0; i < EACH; i++) K::mark_key(mask, i, keys[i] - range.low, range.high - range.low);
    } else {
      const u32 shift = state.key_shift;
#pragma unroll
      for (u32 i = 0; i < EACH; i++) mask += found.scratch.cells[u32(keys[i] >> shift) % CELLS] << i;
    }
    return mask;
  }

  // Counts or collects those of the marked elements that lie in a window, and returns their marks. Few are
  // marked in most reads, and so they are loaded again, by a rolled loop.
  DEVICE u32 visit(u64 tile, u32 mask) const {
    u32 inside = 0;
    while (mask) {
      const u32 i = pop_top_bit(mask);
      const Element element = row.element<Bits>(p, tile + mine + 32 * i);
      u32 number = 0;
#pragma unroll 1
      for (u32 gap = LONG_BINS / 2 >> state.log_bins(); gap; gap /= 2) {
        if (number + gap < state.windows && !element.precedes(window(number + gap).first)) number += gap;
      }
      const ReadWindow& its = window(number);
      if (element.precedes(its.first) || its.last.precedes(element)) continue;
      inside |= 1 << i;
      if (step == COUNT) {
        atomicAdd(found.scratch.bins + (number << state.log_bins()) + its.bin_of(element, its.shift), 1);
      } else if (step == COLLECT || step == GUESS) {
        if (peek(found.collected) > MOST_COLLECTED) break;
        if (const u32 place = atomicAdd(&found.collected, 1); place < MOST_COLLECTED)
          found.list[place] = element;
      }
    }
    return inside;
  }

  // Writes a tile's winners in the row's order, from `place` on, and returns their number.
  DEVICE u32 write_winners(u64 tile, u32 winners, u64 place) const {
    u32 total;
    place += __shfl_sync(ALL_LANES, block.sum_before(count_bits(winners), &total), 0);
    __syncthreads();
    const RowResults<Bits> results = winners_of<Bits>(p, row.column, row.number);
#pragma unroll 1
    for (u32 index = mine; __any_sync(ALL_LANES, winners); index += 32, winners /= 2) {
      const u32 lanes = __ballot_sync(ALL_LANES, winners & 1);
      const u64 own_place = place + count_bits(lanes & (1u << lane_id()) - 1);
      place += count_bits(lanes);
      if (!(winners & 1)) continue;
      const Key key = row.element<Bits>(p, tile + index).key;
      if (p.entries.keys) {
        results.keep(p.entries, own_place, key, row.start + tile + index);
      } else {
        results.write(own_place, key, row.start + tile + index);
      }
    }
    return total;
  }

  DEVICE void read_in_bracket(u64 start, u64 end) const {
    const auto bracket = Bracket<Key>::between(state.pivots[0], state.pivots[1]);
#pragma unroll 1
    for (u64 tile = start; tile < end; tile += TILE) {
      Key keys[EACH];
      const u32 exist = load(tile, lesser<u64>(end - tile, TILE), keys);
      count_in_bracket(bracket, keys, exist);
    }
  }

  DEVICE void read_in_windows(u64 start, u64 end, u64& winners) const {
#pragma unroll 1
    for (u64 tile = start; tile < end; tile += TILE) {
      Range<Key> range;
      if (!keys_in_windows(tile, range)) continue;
      Key keys[EACH];
      const u32 exist = load(tile, lesser<u64>(end - tile, TILE), keys);
      const u32 inside = visit(tile, mark(keys, range) & exist);
      winners += step == WRITE ? write_winners(tile, inside, winners) : count_bits(inside);
    }
  }

 public:
  DEVICE Sweep(const SegmentParams& p, const LongRow& row, const SearchState& state, Findings& found,
               u64* mail)
      : p(p), row(row), state(state), found(found), block{LONG_THREADS, mail} {}

  DEVICE bool counts() const { return step == BRACKET || step == COUNT; }

  // The elements of each of so many parts of the row.
  static DEVICE u64 part_length(u64 length, u32 parts) {
    return ceil_div(ceil_div(length, parts), 128) * 128;
  }

  // To write winners, it needs the number of those before the start. A tally returns the stretch's own. A
  // barrier must come before it, and it ends with one.
  DEVICE u64 read(u64 start, u64 end, u64 winners) const {
    if (threadIdx.x == 0) found.collected = 0;
    for (u32 bin = threadIdx.x; counts() && bin < LONG_BINS; bin += LONG_THREADS)
      found.totals[bin] = found.scratch.bins[bin] = 0;
    if (step != BRACKET && state.windows > 1) mark_cells();
#pragma unroll 1
    for (u64 lap = start; lap < end; lap += LAP) {
      __syncthreads();
      if (step == BRACKET) {
        read_in_bracket(lap, lesser(lap + LAP, end));
      } else {
        read_in_windows(lap, lesser(lap + LAP, end), winners);
      }
      __syncthreads();
      for (u32 bin = threadIdx.x; counts() && bin < LONG_BINS; bin += LONG_THREADS) {
        found.totals[bin] += found.scratch.bins[bin];
        found.scratch.bins[bin] = 0;
      }
    }
    __syncthreads();
    return step == TALLY ? block.sum(winners) : 0;
  }
};
