"""Median, quantile, top-k and batchnorm for CuPy arrays, on CuPy's current stream and memory pool."""

import contextlib as _contextlib
import ctypes as _ctypes

import cupy as _cupy

from ferrostat import _abi, _arrays, _public
from ferrostat._arrays import Gradients, Saved, TopK

__all__ = [
    "Gradients",
    "Saved",
    "TopK",
    "batch_norm",
    "batch_norm_backward",
    "median",
    "nanmedian",
    "nanpercentile",
    "nanquantile",
    "percentile",
    "quantile",
    "topk",
]


class _CuPy(_arrays.Operations):
    xp = _cupy
    memory = _abi.MEMORY_CUDA

    def adopt(self, name: str, value: object) -> _arrays.Array:
        if isinstance(value, _cupy.ndarray):
            return value
        if not hasattr(value, "__cuda_array_interface__"):
            kind = f"{type(value).__module__}.{type(value).__name__}"
            raise TypeError(f"{name} is a {kind}, not a GPU array; use cupy.asarray, or ferrostat.numpy")
        return _cupy.asarray(value)

    def address(self, array: _arrays.Array) -> int:
        return int(array.data.ptr)

    def device_of(self, array: _arrays.Array) -> _contextlib.AbstractContextManager[object]:
        # A Device remembers what to restore, so threads must not enter the same one.
        guard: _contextlib.AbstractContextManager[object] = _cupy.cuda.Device(array.data.device_id)
        return guard

    def launch(self, operation: str, desc: _ctypes.Structure, pointers: list[int | None]) -> None:
        size = _arrays.query_size(f"{operation.partition('_')[0]}_workspace", desc)
        # The pool lends a freed block only to later work on the same stream, so it can go back at once.
        workspace = _cupy.cuda.alloc(size)
        _arrays.run(operation, desc, pointers, workspace.ptr, size, _cupy.cuda.get_current_stream().ptr)


_operations = _CuPy()
batch_norm = _public.as_function(__name__, _operations.batch_norm)
batch_norm_backward = _public.as_function(__name__, _operations.batch_norm_backward)
median = _public.as_function(__name__, _operations.median)
nanmedian = _public.as_function(__name__, _operations.nanmedian)
nanpercentile = _public.as_function(__name__, _operations.nanpercentile)
nanquantile = _public.as_function(__name__, _operations.nanquantile)
percentile = _public.as_function(__name__, _operations.percentile)
quantile = _public.as_function(__name__, _operations.quantile)
topk = _public.as_function(__name__, _operations.topk)
