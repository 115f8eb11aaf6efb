"""What `ferrostat.numpy` and `ferrostat.cupy` share. Each completes `Operations` and exports its methods."""

from ferrostat import _public
from ferrostat._arrays.batchnorm import BatchNormOperations, Gradients, Saved
from ferrostat._arrays.filters import FilterOperations
from ferrostat._arrays.library import Array, query_size, run
from ferrostat._arrays.segments import SegmentOperations
from ferrostat._arrays.topk import TopK

__all__ = ["Array", "Gradients", "Operations", "Saved", "TopK", "query_size", "run"]

# Both modules export these, and this one can always be imported.
_public.publish("ferrostat.numpy", Gradients, Saved, TopK)


class Operations(SegmentOperations, FilterOperations, BatchNormOperations):
    pass
