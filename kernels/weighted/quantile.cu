// Weighted quantiles: the least value up to which the weights make q of their total.

#include "weighted/block.cuh"
#include "weighted/count.cuh"
#include "weighted/lanes.cuh"

KERNEL_FOR_EACH_WIDTH(weighted_quantile_lanes, WeightedParams, weigh_in_lanes, WEIGHTED_LANE_THREADS)
KERNEL_FOR_EACH_WIDTH(weighted_quantile_block, WeightedParams, weigh_in_block, WEIGHTED_BLOCK_THREADS, 2)
KERNEL_FOR_EACH_WIDTH(weighted_quantile_survey, WeightedParams, survey_rows, WEIGHTED_SWEEP_THREADS, 4)
KERNEL_FOR_EACH_WIDTH(weighted_quantile_count, WeightedParams, count_digit, WEIGHTED_SWEEP_THREADS, 4)
KERNEL_FOR_EACH_WIDTH(weighted_quantile_choose, WeightedParams, choose_digit, WEIGHTED_SWEEP_THREADS)
