// The bracket kernel for one target.

#include "select/bracket.cuh"

template <class Bits>
DEVICE void select_rows(const BracketParams& p) {
  bracket_rows<Bits, 1>(p);
}

EARLY_KERNEL_FOR_EACH_WIDTH(select_bracket, BracketParams, select_rows, 512)
