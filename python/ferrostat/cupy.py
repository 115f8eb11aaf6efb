"""Median, quantile, top-k, rank filters and batchnorm for CuPy arrays, on CuPy's current stream and memory pool."""

import contextlib as _contextlib
import ctypes as _ctypes
from collections.abc import Iterator as _Iterator

import cupy as _cupy

from ferrostat import _abi, _arrays, _public
from ferrostat._arrays import Gradients, Saved, TopK
from ferrostat._arrays import borrow as _borrow
from ferrostat._arrays import capture as _capture
from ferrostat._arrays.plan import Launch, Plan, plan
from ferrostat._arrays.plan import recording as _recording

__all__ = [
    "Gradients",
    "Launch",
    "Plan",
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
    "plan",
    "quantile",
    "rank_filter",
    "segment_median",
    "segment_quantile",
    "segment_topk",
    "topk",
]


class _CuPy(_arrays.Operations):
    xp = _cupy
    memory = _abi.MEMORY_CUDA

    def adopt(self, name: str, value: object) -> _arrays.Array:
        array = value if type(value) is _cupy.ndarray else _borrow.gpu_array(name, value)
        if recorder := _recording.get():
            recorder.keep(array)
        return array

    def address(self, array: _arrays.Array) -> int:
        if recorder := _recording.get():
            recorder.keep(array)
        return int(array.data.ptr)

    def gather(self, array: _arrays.Array, shape: tuple[int, ...], strides: tuple[int, ...]) -> _arrays.Array:
        # By bytes, since a kernel that loads a misaligned element ends every use of the GPU.
        source = _cupy.ndarray((*shape, array.itemsize), _cupy.uint8, array.data, (*strides, 1))
        dense = (source if array.dtype.isnative else source[..., ::-1]).copy("C")
        return _cupy.ndarray(shape, array.dtype.newbyteorder("="), dense.data)

    def upload(self, array: _arrays.Array) -> _arrays.Array:
        if isinstance(array, _cupy.ndarray) or not _cupy.cuda.get_current_stream().is_capturing():
            return _cupy.asarray(array)
        # A captured copy would read CuPy's staging buffer at each replay, long after that was reused.
        with _borrow.beside_capture():
            return _cupy.asarray(array)

    @_contextlib.contextmanager
    def working_on(self, array: _arrays.Array) -> _Iterator[None]:
        _capture.release_unused()
        # A Device remembers what to restore, so threads must not enter the same one.
        with _cupy.cuda.Device(array.data.device_id):
            stream = _cupy.cuda.get_current_stream()
            if not stream.is_capturing() or _recording.get():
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
        if recorder := _recording.get():
            recorder.add(operation, desc, pointers, workspace.ptr, size)
        else:
            _arrays.run(operation, desc, pointers, workspace.ptr, size, _cupy.cuda.get_current_stream().ptr)


_public.publish(__name__, Launch, Plan, plan)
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
segment_median = _public.as_function(__name__, _operations.segment_median)
segment_quantile = _public.as_function(__name__, _operations.segment_quantile)
segment_topk = _public.as_function(__name__, _operations.segment_topk)
topk = _public.as_function(__name__, _operations.topk)
