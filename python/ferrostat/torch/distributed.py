"""Top-k, median and quantiles of a tensor that is sharded over a process group.

Every rank gets the exact result for the shards concatenated in rank order. Shards may differ in size, or be
empty. Each call waits for the device, and its results have no gradient.
"""

from ferrostat import _public
from ferrostat.torch._distributed import median, quantile, topk

__all__ = ["median", "quantile", "topk"]

_public.publish(__name__, median, quantile, topk)
