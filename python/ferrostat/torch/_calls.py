"""Calls of the C ABI through ctypes, for the operators that Python defines."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ferrostat import _abi
from ferrostat._arrays import query_size, run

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


def describe(kind: type[ctypes.Structure], input: Tensor, flags: int, **fields: Any) -> ctypes.Structure:
    memory = _abi.MEMORY_CUDA if input.is_cuda else _abi.MEMORY_HOST
    common = (ctypes.sizeof(kind), flags, memory, DTYPES[input.dtype], torch.get_num_threads())
    return kind(*common, input.ndim, _int64s(input.shape), _int64s(input.stride()), **fields)


def call(operation: str, desc: ctypes.Structure, input: Tensor, *others: Tensor | int) -> None:
    """Runs on the input's device and its current stream. A tensor without elements counts as absent."""
    pointers = [
        each if isinstance(each, int) else each.data_ptr() if each.numel() else None
        for each in (input, *others)
    ]
    if not input.is_cuda:
        return run(operation, desc, pointers)
    device, size = input.get_device(), query_size(f"{operation}_workspace", desc)
    with torch.cuda.device(device):
        workspace = input.new_empty(size, dtype=torch.uint8)
        # `torch.cuda.current_stream()` takes as long as a launch.
        stream = torch._C._cuda_getCurrentRawStream(device)
        run(operation, desc, pointers, workspace.data_ptr(), size, stream)
