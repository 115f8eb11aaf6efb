"""Batchnorm and instance norm with PyTorch's signatures."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from ferrostat._abi import BATCHNORM_EVAL, BATCHNORM_INSTANCE
from ferrostat.torch._arguments import check_bools, check_tensor
from ferrostat.torch._norm import normalise
from ferrostat.torch._norm_formula import activation_code

_max_sms: int | None = None


def set_max_sms(count: int | None) -> None:
    """Caps the multiprocessors that batchnorm occupies, to leave some for a collective that starts meanwhile.

    The cap holds for every thread of the process. None lifts it.
    """
    global _max_sms
    if count is not None and (
        isinstance(count, bool) or not isinstance(count, Integral) or not 0 < count < 1 << 31
    ):
        raise ValueError(f"count must be a positive int, or None for all multiprocessors, but got {count!r}")
    _max_sms = None if count is None else int(count)
    torch.ops.ferrostat.set_max_sms(_max_sms or 0)


def get_max_sms() -> int | None:
    """The cap that `set_max_sms` set, or None."""
    return _max_sms


def _flat(function: str, vectors: tuple[Any, ...]) -> Any:
    """PyTorch takes a per-channel tensor in any shape, such as (1, C, 1, 1)."""
    for vector in vectors:
        if vector is not None and not (isinstance(vector, Tensor) and vector.ndim == 1):
            break
    else:
        return vectors
    for name, vector in zip(("running_mean", "running_var", "weight", "bias"), vectors, strict=True):
        if vector is not None:
            check_tensor(function, name, vector)
    return [None if vector is None else vector.view(-1) for vector in vectors]


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    negative_slope: float = 0.01,
    residual: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """`torch.nn.functional.batch_norm`, then `+ residual`, then the activation.

    `activation` is "relu", "relu6", "leaky_relu" (with `negative_slope`), "silu", "hardswish" or "gelu".
    `residual` broadcasts to the input's shape. `mask` is a bool tensor with that shape's dimensions, either
    without the channels or with 1 in their place. Where it is False the input stays out of the statistics, and
    the output and the gradients are 0.
    """
    if type(training) is not bool or not isinstance(input, Tensor):
        check_tensor("batch_norm", "input", input)
        check_bools("batch_norm", training=training)
    mean, variance, weight, bias = _flat("batch_norm", (running_mean, running_var, weight, bias))
    if input.ndim == 1 and len(input) == 0:
        # PyTorch takes this for an empty batch.
        return input.clone()
    mode = (0 if activation is None else activation_code(activation)) | (0 if training else BATCHNORM_EVAL)
    numbers = float(negative_slope), float(momentum), float(eps)
    output: Tensor = normalise(input, weight, bias, residual, mask, mean, variance, None, mode, *numbers)
    return output


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    negative_slope: float = 0.01,
    residual: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """`torch.nn.functional.instance_norm`, with the additions of `batch_norm`. It keeps a channels-last layout."""
    check_tensor("instance_norm", "input", input)
    check_bools("instance_norm", use_input_stats=use_input_stats)
    mean, variance, weight, bias = _flat("instance_norm", (running_mean, running_var, weight, bias))
    mode = activation_code(activation) | BATCHNORM_INSTANCE | (0 if use_input_stats else BATCHNORM_EVAL)
    numbers = float(negative_slope), float(momentum), float(eps)
    output: Tensor = normalise(input, weight, bias, residual, mask, mean, variance, None, mode, *numbers)
    return output
