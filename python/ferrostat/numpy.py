"""Median, quantile, top-k, rank filters and batchnorm for NumPy arrays, on the CPU."""

import contextlib as _contextlib
import ctypes as _ctypes
import operator as _operator

import numpy as _np

from ferrostat import _abi, _arrays, _public
from ferrostat._arrays import Gradients, Saved, TopK
from ferrostat._arrays import plain as _plain
from ferrostat._arrays import threads as _threads

__all__ = [
    "Gradients",
    "Saved",
    "TopK",
    "batch_norm",
    "batch_norm_backward",
    "get_num_threads",
    "instance_norm",
    "instance_norm_backward",
    "median",
    "median_filter",
    "move_median",
    "nanmedian",
    "nanpercentile",
    "nanquantile",
    "percentile",
    "percentile_filter",
    "quantile",
    "rank_filter",
    "segment_median",
    "segment_quantile",
    "segment_topk",
    "set_num_threads",
    "topk",
]


class _NumPy(_arrays.Operations):
    xp = _np
    memory = _abi.MEMORY_HOST
    threads = _threads.from_environment()

    def adopt(self, name: str, value: object) -> _arrays.Array:
        return _plain.host_array(name, value)

    def address(self, array: _arrays.Array) -> int:
        return int(array.ctypes.data)

    def gather(self, array: _arrays.Array, shape: tuple[int, ...], strides: tuple[int, ...]) -> _arrays.Array:
        return _np.lib.stride_tricks.as_strided(array, shape, strides).astype(
            array.dtype.newbyteorder("="), "C"
        )

    def working_on(self, array: _arrays.Array) -> _contextlib.AbstractContextManager[object]:
        return _contextlib.nullcontext()

    def launch(self, operation: str, desc: _ctypes.Structure, pointers: list[int | None]) -> None:
        _arrays.run(operation, desc, pointers)


_operations = _NumPy()
_threads.offer_to_threadpoolctl(_operations)
batch_norm = _public.as_function(__name__, _operations.batch_norm)
batch_norm_backward = _public.as_function(__name__, _operations.batch_norm_backward)
instance_norm = _public.as_function(__name__, _operations.instance_norm)
instance_norm_backward = _public.as_function(__name__, _operations.instance_norm_backward)
median = _public.as_function(__name__, _operations.median)
median_filter = _public.as_function(__name__, _operations.median_filter)
move_median = _public.as_function(__name__, _operations.move_median)
nanmedian = _public.as_function(__name__, _operations.nanmedian)
nanpercentile = _public.as_function(__name__, _operations.nanpercentile)
nanquantile = _public.as_function(__name__, _operations.nanquantile)
percentile = _public.as_function(__name__, _operations.percentile)
percentile_filter = _public.as_function(__name__, _operations.percentile_filter)
quantile = _public.as_function(__name__, _operations.quantile)
rank_filter = _public.as_function(__name__, _operations.rank_filter)
segment_median = _public.as_function(__name__, _operations.segment_median)
segment_quantile = _public.as_function(__name__, _operations.segment_quantile)
segment_topk = _public.as_function(__name__, _operations.segment_topk)
topk = _public.as_function(__name__, _operations.topk)


def set_num_threads(threads: int) -> None:
    """Sets the most threads that a call of this module uses. 0 is one for each core."""
    if not 0 <= _operator.index(threads) <= _threads.MOST_THREADS:
        raise ValueError(f"threads is {threads}; give a positive count, or 0 for every core")
    _operations.threads = _operator.index(threads)


def get_num_threads() -> int:
    """What `set_num_threads` or threadpoolctl last set. At first it is OMP_NUM_THREADS, or else 0."""
    return _operations.threads
