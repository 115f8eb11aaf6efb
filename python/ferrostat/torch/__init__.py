"""PyTorch's top-k, median, quantile and batchnorm, on ferrostat's kernels."""

from ferrostat.torch._batchnorm import batch_norm
from ferrostat.torch._batchnorm_kernels import get_max_sms, set_max_sms
from ferrostat.torch._modules import BatchNorm1d, BatchNorm2d, BatchNorm3d
from ferrostat.torch._select import kthvalue, median, nanmedian, nanquantile, quantile, topk

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "batch_norm",
    "get_max_sms",
    "kthvalue",
    "median",
    "nanmedian",
    "nanquantile",
    "quantile",
    "set_max_sms",
    "topk",
]
