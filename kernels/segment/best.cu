// Medium rows, for a small k. A warp reads a row once, and each lane finds the best of its packets. The
// winners lie in the k best lanes, and most often in just those packets, so that little is read again.

#include "segment/packets.cuh"

template <class Bits>
class BestOfRow {
  using K = Keys<Bits>;
  using Key = typename K::Key;
  static constexpr u32 LANES = K::LANES, NOWHERE = ~0u;

 public:
  // Its index is a value's position, or a packet's number.
  using Element = ElementOf<Key, u32>;

 private:
  const PacketRow<Bits> row;
  const u32 k = row.p.results.k;
  // Lane i has the i-th best so far. Only what precedes the limit can still win.
  Element winner = Element::of(K::LAST, NOWHERE), limit;

  static DEVICE Element of_lane(const Element& element, u32 lane) {
    return Element::of(__shfl_sync(ALL_LANES, element.key, lane),
                       __shfl_sync(ALL_LANES, element.index, lane));
  }

  // This lane's first packet with the best key, and the best key of its others.
  DEVICE Element read(Key& second) const {
    Element best = Element::of(K::LAST, lane_id());
    second = K::LAST;
    row.for_each_batch(Group<>{32}, [&](u32 first, const auto& keys) {
#pragma unroll
      for (u32 i = 0; i < row.IN_FLIGHT; i++) {
        const u32 packet = first + 32 * i;
        const Key key = packet < row.packets ? K::least(keys[i]) : K::LAST;
        second = min(second, max(best.key, key));
        if (key < best.key) best = Element::of(key, packet);
      }
    });
    return best;
  }

  DEVICE void offer_packet(u32 packet) {
    uint4 keys[1];
    row.load(packet, keys);
    u32 marks = packet < row.packets ? K::within(keys[0], 0, limit.key) : 0;
#pragma unroll 1
    while (__any_sync(ALL_LANES, marks)) {
      const bool exists = marks;
      const u32 i = exists ? pop_bit(marks) : 0;
      offer(Element::of(K::lane(keys[0], i), row.head + packet * LANES + i), exists);
    }
  }

 public:
  // Each lane offers one value.
  DEVICE void offer(const Element& mine, bool exists) {
#pragma unroll 1
    while (const u32 lanes = __ballot_sync(ALL_LANES, exists && mine.precedes(limit))) {
      const u32 lane = bit_width(lanes) - 1;
      const Element offered = of_lane(mine, lane), before = of_lane(winner, lane_id() - 1);
      if (offered.precedes(winner)) winner = lane_id() > 0 && offered.precedes(before) ? before : offered;
      if (const Element last = of_lane(winner, k - 1); last.precedes(limit)) limit = last;
      exists &= lane_id() != lane;
    }
  }

  DEVICE const Element& own_winner() const { return winner; }

  DEVICE explicit BestOfRow(const PacketRow<Bits>& row) : row(row) {
    const u32 outer = row.outer_position(lane_id()), packets = row.packets;
    const Bits outer_value = row[lesser(outer, row.length - 1)];
    Key second;
    const Element best = read(second);
    Element last;
    bool is_chosen = false;
#pragma unroll 1
    for (u32 i = 0; i < k; i++) {
      last.key = warp_min(is_chosen ? K::LAST : best.key);
      last.index = warp_min(is_chosen || best.key != last.key ? NOWHERE : best.index);
      is_chosen |= best.index == last.index;
    }
    limit = Element::of(last.key, last.index < packets ? row.head + (last.index + 1) * LANES : NOWHERE);
    // If both its keys are the same, a lane's other packet comes after its best.
    const bool has_more =
        is_chosen && Element::of(second, second == best.key ? best.index + 32 : 0).precedes(last);
    u32 lanes = __ballot_sync(ALL_LANES, has_more);
    // First the best packets, and then all those of each lane that may have more.
    u32 packet = is_chosen && !has_more ? best.index : packets;
#pragma unroll 1
    for (u32 first = packets;; first += 32 * 32) {
      offer_packet(packet);
      if (first >= packets && lanes == 0) break;
      if (first >= packets) first = pop_top_bit(lanes);
      packet = first + 32 * lane_id();
    }
    offer(Element::of(K::of(row.p.input.order, outer_value), outer), outer < row.length);
  }
};

// Each warp of a group takes a stretch of the row, and the first takes in the others' winners.
template <class Bits>
DEVICE void select_best(const SegmentParams& p) {
  using Element = typename BestOfRow<Bits>::Element;
  __shared__ Element winners[STREAMED_THREADS];
  for_each_medium_row<Bits, true>(p, [&](u32 threads, const MediumRow& row) {
    const Group<true> group{threads};
    const u32 warp = group.rank() / 32, stretch = row.length >> bit_width(group.warps() - 1);
    const u32 start = warp * stretch, length = warp + 1 < group.warps() ? stretch : row.length - start;
    BestOfRow<Bits> best({p, row.address(p) + start * p.input.reduced.strides[0], length});
    if (threads > 32) {
      winners[threadIdx.x] = Element::of(best.own_winner().key, start + best.own_winner().index);
      group.sync();
#pragma unroll 1
      for (u32 other = 32; warp == 0 && other < threads; other += 32)
        best.offer(winners[threadIdx.x + other], lane_id() < p.results.k);
      group.sync();
    }
    if (group.rank() >= p.results.k) return;
    const Element winner = best.own_winner();
    winners_of<Bits>(p, row.column, row.number).write(lane_id(), winner.key, row.start + winner.index);
  });
}

KERNEL_FOR_EACH_WIDTH(segment_best, SegmentParams, select_best, STREAMED_THREADS, 4)
