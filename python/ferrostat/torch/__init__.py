"""PyTorch's top-k, median, quantile, batchnorm and instance norm, and rank filters, on ferrostat's kernels."""

from ferrostat import _public
from ferrostat.torch import distributed
from ferrostat.torch._convert import blank_layer, convert, report, revert
from ferrostat.torch._filters import median_filter, percentile_filter, rank_filter
from ferrostat.torch._modules import BatchNorm1d, BatchNorm2d, BatchNorm3d, FusedNorm, SyncBatchNorm
from ferrostat.torch._norm_functions import batch_norm, get_max_sms, instance_norm, set_max_sms
from ferrostat.torch._patch import Patch, patch
from ferrostat.torch._segments import segment_median, segment_quantile, segment_topk
from ferrostat.torch._select import kthvalue, median, nanmedian, nanquantile, quantile, topk

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "FusedNorm",
    "Patch",
    "SyncBatchNorm",
    "batch_norm",
    "convert",
    "distributed",
    "get_max_sms",
    "instance_norm",
    "kthvalue",
    "median",
    "median_filter",
    "nanmedian",
    "nanquantile",
    "patch",
    "percentile_filter",
    "quantile",
    "rank_filter",
    "report",
    "revert",
    "segment_median",
    "segment_quantile",
    "segment_topk",
    "set_max_sms",
    "topk",
]

_public.publish(__name__, *(globals()[name] for name in __all__ if name != "distributed"))
# Saved models name these too.
_public.publish(__name__, blank_layer, FusedNorm.add_prefix, FusedNorm.drop_prefix)
