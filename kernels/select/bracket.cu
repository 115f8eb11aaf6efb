// The bracket kernel for one target.

#include "select/bracket.cuh"

template <class Bits>
DEVICE void select_rows(const BracketParams& p) {
  Bracket<Bits, 1>::run(p);
}

TEAM_KERNEL_FOR_EACH_WIDTH(select_bracket, BracketParams, select_rows, 512)
