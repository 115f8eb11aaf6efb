"""Checks a batchnorm call, chooses its results' layout, and caches its plan.

Channels are dimension 1. A mask has the input's shape with 1 there.
"""

import functools
import math
from collections.abc import Sequence
from itertools import pairwise
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ferrostat import _abi
from ferrostat.torch._library import DTYPES, FLOATS, PLANS, Plan, Shape, dense_strides, int64s, same_device
from ferrostat.torch._symbolic import is_known, is_less, require, same_shape

# A tensor's shape, strides, type and device.
Meta = tuple[Shape, Shape, torch.dtype, torch.device]
MaybeTensor = Tensor | None

# What `set_max_sms` set, or 0.
sm_cap = 0


def set_max_sms(count: int | None) -> None:
    """Caps the multiprocessors that batchnorm occupies, so that a collective can run beside it.

    The cap holds for every thread of the process. None lifts it.
    """
    global sm_cap
    if count is not None and (
        isinstance(count, bool) or not isinstance(count, Integral) or not 0 < count < 1 << 31
    ):
        raise ValueError(f"count must be a positive int, or None for all multiprocessors, but got {count!r}")
    sm_cap = int(count or 0)


def get_max_sms() -> int | None:
    """The cap that `set_max_sms` set, or None."""
    return sm_cap or None


def meta_of(tensor: MaybeTensor) -> Meta | None:
    return None if tensor is None else (tensor.shape, tensor.stride(), tensor.dtype, tensor.device)


class Call(NamedTuple):
    """Everything about a call but its addresses. What a stage does not use is left out."""

    input: Meta
    weight: Meta | None = None
    bias: Meta | None = None
    running_mean: Meta | None = None
    running_var: Meta | None = None
    counter: Meta | None = None
    residual: Meta | None = None
    mask: Meta | None = None
    grad_output: Meta | None = None
    training: bool = True
    momentum: float | None = 0.0
    eps: float = 0.0
    relu: bool = False


def _check_vectors(call: Call, *names: str) -> torch.dtype:
    """Returns the type that the named per-channel tensors share."""
    shape, _, dtype, _ = call.input
    given = {name: meta for name in names if (meta := getattr(call, name)) is not None}
    for name, (found_shape, _, found_dtype, _) in given.items():
        if tuple(found_shape) != (shape[1],):
            found = found_shape[0] if len(found_shape) == 1 else f"shape {tuple(found_shape)}"
            raise RuntimeError(f"{name} should contain {shape[1]} elements not {found}")
        if found_dtype not in (dtype, torch.float32):
            raise RuntimeError(f"{name} must be torch.float32 or the input's {dtype}, but is {found_dtype}")
    dtypes: list[torch.dtype] = [meta[2] for meta in given.values()] or [dtype]
    if dtypes[0] != dtypes[-1]:
        raise RuntimeError(f"{' and '.join(names)} must have one type, but are {dtypes[0]} and {dtypes[-1]}")
    return dtypes[0]


def _check_like(name: str, meta: Meta | None, shape: Sequence[int], dtype: torch.dtype) -> None:
    if meta is not None:
        require(
            meta[2] == dtype and same_shape(meta[0], shape),
            RuntimeError,
            lambda: (
                f"{name} must be {dtype} of shape {tuple(shape)}, but is {meta[2]} of shape {tuple(meta[0])}"
            ),
        )


def check(call: Call) -> tuple[torch.dtype, torch.dtype]:
    """Returns the types of the parameters and of the running buffers."""
    shape, _, dtype, device = call.input
    if len(shape) < 2:
        raise RuntimeError(f"batch_norm needs an input of shape (N, C, ...), but got {tuple(shape)}")
    if dtype not in FLOATS:
        raise NotImplementedError(f"batch_norm takes float16, bfloat16, float32 and float64, not {dtype}")
    for name, meta in zip(call._fields, call, strict=True):
        if isinstance(meta, tuple):
            same_device(name, meta[3], device)
    _check_like("residual", call.residual, shape, dtype)
    _check_like("grad_output", call.grad_output, shape, dtype)
    _check_like("mask", call.mask, (shape[0], 1, *shape[2:]), torch.bool)
    _check_like("num_batches_tracked", call.counter, (), torch.int64)
    return _check_vectors(call, "weight", "bias"), _check_vectors(call, "running_mean", "running_var")


def check_forward(call: Call, across_ranks: bool) -> None:
    shape = call.input[0]
    if call.training and not across_ranks:
        require(
            math.prod((*shape[:1], *shape[2:])) != 1,
            ValueError,
            lambda: f"Expected more than 1 value per channel when training, got input size {shape}",
        )
    if not (call.eps > 0 or (call.eps == 0 and not call.training)):
        raise ValueError(f"batch_norm eps must be positive, but got {call.eps}")
    if not call.training and None in (call.running_mean, call.running_var) and math.prod(shape) != 0:
        raise RuntimeError("running_mean and running_var must be defined in evaluation mode")
    if (call.running_mean is None) != (call.running_var is None):
        raise ValueError("running_mean and running_var must either both be None or neither be None")
    if call.momentum is not None and not math.isfinite(call.momentum):
        raise RuntimeError(f"momentum is {call.momentum}; it must be finite")
    if not call.training or call.running_mean is None or call.running_var is None:
        return
    if call.momentum is None and call.counter is None:
        raise RuntimeError("a cumulative average needs num_batches_tracked")
    for name, meta in (("running_mean", call.running_mean), ("running_var", call.running_var)):
        if meta[1][0] == 0 and shape[1] > 1:
            raise RuntimeError(f"{name} is updated in place, so it must not be an expanded tensor")


def memory_order(strides: Sequence[int]) -> list[int]:
    """The dimensions, slowest first. Written out, because `sorted` cannot take symbolic strides."""
    order: list[int] = []
    for dim, stride in enumerate(strides):
        order.insert(sum(1 for other in order if not is_less(strides[other], stride)), dim)
    return order


def result_strides(input: Meta) -> Shape:
    """The layout that PyTorch's own kernels give the output: on the CPU, contiguous or channels-last."""
    shape, strides, _, device = input
    dims = range(len(shape))

    def follows(order: Sequence[int]) -> bool:
        spread = [strides[dim] for dim in order if not is_known(shape[dim] == 1)]
        return not any(is_less(slow, fast) or is_known(fast == 0) for slow, fast in pairwise(spread))

    channels_last = [0, *dims[2:], 1]
    if follows(dims):
        # Where extents of 1 make both formats fit, the input's strides tell which was meant.
        meant_last = len(shape) in (4, 5) and all(
            is_known(a == b) for a, b in zip(strides, dense_strides(shape, channels_last), strict=True)
        )
        return dense_strides(shape, channels_last if meant_last else None)
    if len(shape) in (4, 5) and follows(channels_last):
        return dense_strides(shape, channels_last)
    order = memory_order(strides)
    return dense_strides(shape, order if device.type == "cuda" and follows(order) else None)


class Planned(NamedTuple):
    plan: Plan
    # Arguments of `Plan.allocator()`.
    result: tuple[Shape, Shape, torch.dtype]
    vector: tuple[Shape, Shape, torch.dtype]
    saved: tuple[Shape, Shape, torch.dtype]
    record: tuple[Shape, Shape, torch.dtype]
    bits: tuple[Shape, Shape, torch.dtype]
    # Whether a per-channel tensor has gaps, which the library does not take.
    strided: bool


@functools.lru_cache(PLANS)
def _plan(stage: str, max_sms: int, *fields: Any) -> Planned:
    call = Call(*fields)
    parameter_dtype, running_dtype = check(call)
    if stage in ("forward", "merge"):
        check_forward(call, stage == "merge")
    shape, _, dtype, _ = call.input
    strides, channels = result_strides(call.input), shape[1]
    given = {"residual": call.residual, "mask": call.mask, "grad_output": call.grad_output}
    plan = Plan(
        _abi.BatchnormDesc,
        _abi.library.ferrostat_batchnorm_workspace,
        *call.input,
        flags=(0 if call.training else _abi.BATCHNORM_EVAL)
        | (_abi.BATCHNORM_RELU if call.relu else 0)
        | (_abi.BATCHNORM_CUMULATIVE if call.momentum is None else 0),
        axis=1,
        max_sms=max_sms,
        parameter_dtype=DTYPES[parameter_dtype],
        running_dtype=DTYPES[running_dtype],
        eps=call.eps,
        momentum=call.momentum or 0.0,
        **{f"{name}_strides": int64s(meta[1]) for name, meta in given.items() if meta is not None},
        **{f"{name}_strides": int64s(strides) for name in ("output", "grad_input", "grad_residual")},
    )
    vectors = (call.weight, call.bias, call.running_mean, call.running_var)
    return Planned(
        plan,
        result=(tuple(shape), strides, dtype),
        vector=((channels,), (1,), parameter_dtype),
        saved=((2, channels), dense_strides((2, channels)), torch.float64),
        record=((1 + 2 * channels,), (1,), torch.int64),
        bits=((plan.size(_abi.library.ferrostat_batchnorm_relu_bits_size),), (1,), torch.uint8),
        strided=channels > 1 and any(meta is not None and meta[1] != (1,) for meta in vectors),
    )


def plan_forward(
    input: Tensor,
    weight: MaybeTensor,
    bias: MaybeTensor,
    residual: MaybeTensor,
    mask: MaybeTensor,
    running_mean: MaybeTensor,
    running_var: MaybeTensor,
    counter: MaybeTensor,
    *options: Any,
) -> Planned:
    return _plan(
        "forward", sm_cap, meta_of(input), meta_of(weight), meta_of(bias), meta_of(running_mean), meta_of(running_var),
        meta_of(counter), meta_of(residual), meta_of(mask), None, *options,
    )  # fmt: skip


def plan_backward(
    input: Tensor,
    grad_output: Tensor,
    weight: MaybeTensor,
    bias: MaybeTensor,
    mask: MaybeTensor,
    training: bool,
    relu: bool,
) -> Planned:
    return _plan(
        "backward", sm_cap, meta_of(input), meta_of(weight), meta_of(bias), None, None, None, None, meta_of(mask),
        meta_of(grad_output), training, 0.0, 0.0, relu,
    )  # fmt: skip


def plan_stage(stage: str, *fields: Any) -> Planned:
    """For a stage across ranks. `fields` are those of `Call`."""
    return _plan(stage, sm_cap, *fields)
