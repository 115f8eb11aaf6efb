// The bracket kernel for several quantiles in one pass.

#include "select/bracket.cuh"

template <class Bits>
DEVICE void select_rows(const BracketParams& p) {
  bracket_rows<Bits, MOST_BRACKETS>(p);
}

EARLY_KERNEL_FOR_EACH_WIDTH(select_brackets, BracketParams, select_rows, 512)
