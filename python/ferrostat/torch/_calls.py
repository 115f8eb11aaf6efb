"""Calls of the C ABI through ctypes, for the operators that Python defines."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ferrostat import _abi
from ferrostat._arrays import query_size, run
from ferrostat.torch._arguments import check_storage

DTYPES = {
    torch.float16: _abi.F16,
    torch.bfloat16: _abi.BF16,
    torch.float32: _abi.F32,
    torch.float64: _abi.F64,
    torch.bool: _abi.U8,
    **{getattr(torch, f"int{bits}"): getattr(_abi, f"I{bits}") for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): getattr(_abi, f"U{bits}") for bits in (8, 16, 32, 64)},
}


def _int64s(values: Sequence[int]) -> "ctypes.Array[ctypes.c_int64]":
    return (ctypes.c_int64 * len(values))(*values)


def host_bytes(tensor: Tensor) -> bytes:
    dense = tensor.cpu().contiguous()
    return ctypes.string_at(dense.data_ptr(), dense.nbytes)


class Described(NamedTuple):
    operation: str
    desc: ctypes.Structure
    workspace_bytes: int


def layout(input: Tensor) -> tuple[Any, ...]:
    """All that a descriptor says of an input and of where it runs. It can be the key of a cache."""
    return input.is_cuda, input.dtype, torch.get_num_threads(), input.shape, input.stride()


def describe(
    operation: str, kind: type[ctypes.Structure], layout: tuple[Any, ...], flags: int, **fields: Any
) -> Described:
    is_cuda, dtype, threads, shape, strides = layout
    memory = _abi.MEMORY_CUDA if is_cuda else _abi.MEMORY_HOST
    common = (ctypes.sizeof(kind), flags, memory, DTYPES[dtype], threads)
    desc = kind(*common, len(shape), _int64s(shape), _int64s(strides), **fields)
    return Described(operation, desc, query_size(f"{operation}_workspace", desc) if is_cuda else 0)


def address(tensor: Tensor) -> int | None:
    """A tensor without elements counts as absent."""
    return tensor.data_ptr() if tensor.numel() else None


def _check(name: str, tensor: Tensor) -> None:
    """`check_storage`, which is slow, for all but a dense tensor that fits."""
    needed = (tensor.storage_offset() + tensor.numel()) * tensor.itemsize
    if not tensor.is_contiguous() or needed > tensor.untyped_storage().nbytes():
        check_storage(**{name: tensor})


def dense(name: str, tensor: Tensor) -> Tensor:
    _check(name, tensor)
    return tensor.contiguous()


def call(described: Described, input: Tensor, *others: int | None) -> None:
    """Runs on the input's device and its current stream."""
    _check("input", input)
    (operation, desc, size), pointers = described, [address(input), *others]
    if not input.is_cuda:
        return run(operation, desc, pointers)
    with torch.cuda.device(device := input.get_device()):
        workspace = input.new_empty(size, dtype=torch.uint8)
        # `torch.cuda.current_stream()` takes as long as a launch.
        stream = torch._C._cuda_getCurrentRawStream(device)
        run(operation, desc, pointers, workspace.data_ptr(), size, stream)
