"""What every call into the C library needs from PyTorch: types, memory, a stream and exceptions.

A small call is mostly host time, so this uses the entry points behind `torch.empty_strided`,
`torch.cuda.current_stream` and `torch.cuda.caching_allocator_alloc`, as Inductor's code does.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from ferrostat import _abi

Shape = tuple[int, ...]
Allocator = Callable[[Shape, Shape, torch.dtype], torch.Tensor]

if torch.__version__ < "2.8":
    raise ImportError(f"ferrostat.torch needs PyTorch 2.8 or later, but this is {torch.__version__}")

MAX_DIMS = 8
# Plans kept for each operation. A deep network has a few hundred shapes, and a plan takes about 2 KB.
PLANS = 1024

_C: Any = torch._C
_empty_cpu: Allocator = _C._dynamo.guards._empty_strided_cpu
_empty_on_current_gpu: Allocator = _C._dynamo.guards._empty_strided_cuda

DTYPES = {
    torch.float16: _abi.F16,
    torch.bfloat16: _abi.BF16,
    torch.float32: _abi.F32,
    torch.float64: _abi.F64,
    torch.int8: _abi.I8,
    torch.int16: _abi.I16,
    torch.int32: _abi.I32,
    torch.int64: _abi.I64,
    torch.uint8: _abi.U8,
    torch.uint16: _abi.U16,
    torch.uint32: _abi.U32,
    torch.uint64: _abi.U64,
}
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# A ROCm build calls its devices "cuda" too.
DEVICE_TYPES = ("cpu",) if torch.version.hip else ("cpu", "cuda")

_EXCEPTIONS: dict[int, type[Exception]] = {
    _abi.ERROR_UNSUPPORTED: NotImplementedError,
    _abi.ERROR_OUT_OF_MEMORY: torch.OutOfMemoryError,
}


def _fail(status: int) -> NoReturn:
    raise _EXCEPTIONS.get(status, RuntimeError)(f"ferrostat: {_abi.last_error()}")


def int64s(values: Sequence[int]) -> "ctypes.Array[ctypes.c_int64]":
    return (ctypes.c_int64 * len(values))(*values)


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> Shape:
    """The strides of a tensor without gaps whose dimensions lie in `order`, slowest first."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = step
        step *= torch.sym_max(shape[dim], 1)  # type: ignore[no-untyped-call]
    return tuple(strides)


def same_device(name: str, device: torch.device, input_device: torch.device) -> None:
    if device != input_device:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {name} is on {device} "
            f"and the input is on {input_device}"
        )


class Plan:
    """A descriptor without its pointers, and its workspace size. Threads share it, so it never changes."""

    def __init__(
        self,
        desc_type: type[ctypes.Structure],
        query: Any,
        shape: Sequence[int],
        strides: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        /,
        **fields: object,
    ) -> None:
        if device.type not in DEVICE_TYPES:
            raise NotImplementedError(f"ferrostat runs on CPU and CUDA tensors, but the input is on {device}")
        self.device = device
        self._gpu = device.index if device.type == "cuda" else None
        self._query = query
        desc = desc_type(
            struct_size=ctypes.sizeof(desc_type),
            memory=_abi.MEMORY_HOST if self._gpu is None else _abi.MEMORY_CUDA,
            dtype=DTYPES[dtype],
            ndim=len(shape),
            shape=int64s(shape),
            strides=int64s(strides),
            **fields,
        )
        self._adopt(desc)

    def _adopt(self, desc: Any) -> None:
        # It owns the arrays that its copies point to.
        self._desc = desc
        self.descriptor: Callable[[], Any] = functools.partial(type(desc).from_buffer_copy, desc)
        self._workspace_bytes = self.size(self._query)
        # ctypes is slow to convert an int to a size_t.
        self._workspace_size_t = ctypes.c_size_t(self._workspace_bytes)

    def reshaped(self, shape: Shape) -> "Plan":
        """The same for other extents, with all strides as they are."""
        plan, desc = Plan.__new__(Plan), self.descriptor()
        plan.device, plan._gpu, plan._query = self.device, self._gpu, self._query
        desc.shape = int64s(shape)
        desc.owner_of_strides = self._desc
        plan._adopt(desc)
        return plan

    def size(self, query: Any) -> int:
        size = ctypes.c_size_t()
        if status := query(self._desc, size):
            _fail(status)
        return size.value

    def allocator(self) -> Allocator:
        """Makes tensors on the plan's device. It serves one call, since the current device may change."""
        gpu = self._gpu
        if gpu is None:
            return _empty_cpu
        return _empty_on_current_gpu if gpu == _C._cuda_getDevice() else self._empty_on_other_gpu

    def _empty_on_other_gpu(self, shape: Shape, strides: Shape, dtype: torch.dtype) -> torch.Tensor:
        with torch.cuda.device(self._gpu):
            return _empty_on_current_gpu(shape, strides, dtype)

    def run(self, function: Any, *arguments: Any) -> None:
        """Calls `function` with a copy from `descriptor` and the pointers, on the device's current stream."""
        gpu, size_t = self._gpu, self._workspace_size_t
        if gpu is None:
            arguments[0].threads = torch.get_num_threads()
            status = function(*arguments, None, size_t, None)
        elif gpu != _C._cuda_getDevice():
            with torch.cuda.device(gpu):
                return self.run(function, *arguments)
        elif size := self._workspace_bytes:
            stream = _C._cuda_getCurrentRawStream(gpu)
            workspace = _C._cuda_cudaCachingAllocator_raw_alloc(size, stream)
            try:
                status = function(*arguments, workspace, size_t, stream)
            finally:
                # The allocator hands it out again only for later work on this stream.
                _C._cuda_cudaCachingAllocator_raw_delete(workspace)
        else:
            status = function(*arguments, None, size_t, _C._cuda_getCurrentRawStream(gpu))
        if status:
            _fail(status)
