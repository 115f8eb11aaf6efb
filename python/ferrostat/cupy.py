"""Median, quantile, top-k, rank filters and batchnorm for CuPy arrays, on CuPy's current stream and memory pool."""

import contextlib as _contextlib
import ctypes as _ctypes
from collections.abc import Iterator as _Iterator

import cupy as _cupy

from ferrostat import _abi, _arrays, _public
from ferrostat._arrays import Gradients, Saved, TopK
from ferrostat._arrays import capture as _capture
from ferrostat._arrays import plain as _plain

__all__ = [
    "Gradients",
    "Saved",
    "TopK",
    "batch_norm",
    "batch_norm_backward",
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
    "topk",
]


class _CuPy(_arrays.Operations):
    xp = _cupy
    memory = _abi.MEMORY_CUDA

    def adopt(self, name: str, value: object) -> _arrays.Array:
        if type(value) is _cupy.ndarray:
            return value
        if not hasattr(value, "__cuda_array_interface__"):
            kind = _plain.type_name(value)
            raise TypeError(f"{name} is a {kind}, not a GPU array; use cupy.asarray, or ferrostat.numpy")
        if _plain.overrides_numpy(value):
            _plain.refuse(name, value, "cupy")
        if hasattr(value, "is_neg") and value.is_neg():
            raise TypeError(f"{name} is a lazily negated {_plain.type_name(value)}; pass its resolve_neg()")
        return _cupy.asarray(value)

    def address(self, array: _arrays.Array) -> int:
        return int(array.data.ptr)

    @_contextlib.contextmanager
    def working_on(self, array: _arrays.Array) -> _Iterator[None]:
        _capture.release_unused()
        # A Device remembers what to restore, so threads must not enter the same one.
        with _cupy.cuda.Device(array.data.device_id):
            stream = _cupy.cuda.get_current_stream()
            if not stream.is_capturing():
                yield
                return
            # Every replay uses the workspace, the converted arguments and the results, wanted or not.
            kept, allocate = _capture.kept_by_graph(stream.ptr), _cupy.cuda.get_allocator()

            def keep(pointer: _cupy.cuda.MemoryPointer) -> _cupy.cuda.MemoryPointer:
                # The graph itself allocates and frees stream-ordered memory.
                if not isinstance(pointer.mem, _cupy.cuda.MemoryAsync):
                    kept.append(pointer)
                return pointer

            keep(array.data)
            with _cupy.cuda.using_allocator(lambda size: keep(allocate(size))):
                yield

    def launch(self, operation: str, desc: _ctypes.Structure, pointers: list[int | None]) -> None:
        size = _arrays.query_size(_abi.workspace_query(operation), desc)
        # The pool lends a freed block only to later work on the same stream, so it can go back at once.
        workspace = _cupy.cuda.alloc(size)
        _arrays.run(operation, desc, pointers, workspace.ptr, size, _cupy.cuda.get_current_stream().ptr)


_operations = _CuPy()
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
topk = _public.as_function(__name__, _operations.topk)
