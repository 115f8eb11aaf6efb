"""What `ferrostat.numpy` and `ferrostat.cupy` share. Each completes `Operations` and exports its methods."""

from ferrostat._arrays.batchnorm import BatchNormOperations
from ferrostat._arrays.library import Array, query_size, run
from ferrostat._arrays.quantile import QuantileOperations
from ferrostat._arrays.topk import TopKOperations

__all__ = ["Array", "Operations", "query_size", "run"]


class Operations(TopKOperations, QuantileOperations, BatchNormOperations):
    pass
