"""Takes arguments as PyTorch's own parser does."""

import numbers
import operator
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ferrostat.torch._library import same_device


def check_tensor(function: str, name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{function}(): argument '{name}' must be Tensor, not {type(value).__name__}")


def integer(function: str, name: str, value: Any) -> Any:
    if type(value) is int or isinstance(value, torch.SymInt):
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{function}(): argument '{name}' must be int, not {type(value).__name__}")
    return operator.index(value)


def write_out(function: str, results: Sequence[Tensor], out: Sequence[Tensor]) -> Any:
    """Copies the results to `out`, by PyTorch's rules for that argument."""
    if not isinstance(out, tuple | list) or len(out) != len(results):
        raise TypeError(f"{function}(): argument 'out' must be a tuple of {len(results)} tensors")
    for result, target in zip(results, out, strict=True):
        check_tensor(function, "out", target)
        same_device("out", target.device, result.device)
        if target.dtype != result.dtype:
            raise RuntimeError(f"Expected out tensor to have dtype {result.dtype}, but got {target.dtype}")
        if torch.is_grad_enabled() and (result.requires_grad or target.requires_grad):
            raise RuntimeError(
                f"{function}(): functions with out=... arguments don't support automatic differentiation, "
                "but one of the arguments requires grad."
            )
    for result, target in zip(results, out, strict=True):
        if target.shape != result.shape:
            if target.numel():
                message = f"An output with one or more elements was resized from {list(target.shape)}"
                warnings.warn(f"{message} to {list(result.shape)}", stacklevel=3)
            target.resize_(result.shape)
        target.copy_(result)
    return tuple(out)


def split_q(name: str, q: Tensor | float) -> tuple[Tensor | None, float]:
    """q as the operator takes it: a tensor, or None and a number."""
    if isinstance(q, Tensor):
        return q, 0.0
    if not isinstance(q, (float, int, numbers.Real)):
        raise TypeError(f"{name}(): argument 'q' must be Tensor or float, not {type(q).__name__}")
    return None, float(q)


def expanded(name: str, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    if tensor.shape == shape:
        return tensor
    if tensor.ndim != len(shape) or any(a != b and a != 1 for a, b in zip(tensor.shape, shape, strict=True)):
        raise RuntimeError(f"{name} of shape {tuple(tensor.shape)} does not broadcast to {tuple(shape)}")
    return tensor.expand(shape)
