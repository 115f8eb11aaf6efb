"""PyTorch's top-k, median, quantile and batchnorm, on ferrostat's kernels."""

from ferrostat import _public
from ferrostat.torch import distributed
from ferrostat.torch._batchnorm import batch_norm
from ferrostat.torch._batchnorm_plan import get_max_sms, set_max_sms
from ferrostat.torch._modules import BatchNorm1d, BatchNorm2d, BatchNorm3d, SyncBatchNorm, convert
from ferrostat.torch._patch import Patch, patch
from ferrostat.torch._select import kthvalue, median, nanmedian, nanquantile, quantile, topk

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "Patch",
    "SyncBatchNorm",
    "batch_norm",
    "convert",
    "distributed",
    "get_max_sms",
    "kthvalue",
    "median",
    "nanmedian",
    "nanquantile",
    "patch",
    "quantile",
    "set_max_sms",
    "topk",
]

_public.publish(__name__, *(globals()[name] for name in __all__ if name != "distributed"))
