"""A shortcut for the usual batchnorm layer in eager mode: parameters, running buffers, no residual or mask.

Reading five tensors' shapes, types and devices in Python takes longer than the launch. So a call that has
passed every check is remembered with one of PyTorch's tensor guards, which compares all that in C++, and a
later call that satisfies the guard goes straight to the library. Any other takes the operators' way.

The guard lets the batch's size vary, since a point cloud has another in every step.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ferrostat import _abi
from ferrostat.torch import _batchnorm_ops as ops
from ferrostat.torch import _batchnorm_plan as plans
from ferrostat.torch._batchnorm_plan import MaybeTensor, Planned
from ferrostat.torch._library import PLANS, Plan, Shape
from ferrostat.torch._operator import autograd_function, is_intercepted, is_plain

# Calls of one shape that differ in type, layout, device or the need for gradients.
_VARIANTS = 16

_c = _abi.library
_C: Any = torch._C


class _Checked:
    """The plans of calls that differ only in their tensors."""

    def __init__(self) -> None:
        self._plans: tuple[tuple[Callable[..., bool], Planned], ...] = ()

    def find(self, tensors: Sequence[Any]) -> Planned | None:
        for tensor in tensors:
            # A guard would abort the process on a nested tensor.
            if getattr(tensor, "is_nested", True):
                return None
        for guard, planned in self._plans:
            if guard(*tensors):
                return planned
        return None

    def add(self, tensors: Sequence[Tensor], planned: Planned) -> None:
        """The first two tensors may have the input's shape. The others are the same for any batch."""
        shape, strides, _ = planned.result
        sizes: list[list[int | None]] = [list(tensor.shape) for tensor in tensors]
        # Otherwise the result's strides depend on the batch's size.
        if strides[0] == math.prod(shape[1:]):
            for size in sizes[:2]:
                if len(size) > 1:
                    size[0] = None
        # It holds each one's class, dispatch keys, type, device, shape, strides and `requires_grad`.
        guard = _C._dynamo.guards.TensorGuards(
            *tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=None
        ).check
        # It never passes a tensor that is given twice.
        if not planned.strided and guard(*tensors):
            self._plans = ((guard, planned), *self._plans[: _VARIANTS - 1])


def _family(shape: Shape) -> Shape:
    """What the shapes share that pass the same checks. An empty batch and one sample have rules of their own."""
    extents = tuple(shape)
    return (2, *extents[1:]) if extents and extents[0] > 2 else extents


# One for each direction.
@functools.lru_cache(2 * PLANS)
def _checked(*key: object) -> _Checked:
    return _Checked()


@functools.lru_cache(PLANS)
def _reshaped(plan: Plan, shape: Shape) -> Plan:
    return plan.reshaped(shape)


def _for_shape(planned: Planned, shape: Shape) -> tuple[Plan, Any]:
    """The plan, and what to allocate the result with."""
    result = planned.result
    if shape[0] == result[0][0]:
        return planned.plan, result
    shape = tuple(shape)
    return _reshaped(planned.plan, shape), (shape, result[1], result[2])


def repeat(
    input: Tensor,
    weight: MaybeTensor,
    bias: MaybeTensor,
    mean: MaybeTensor,
    variance: MaybeTensor,
    counter: MaybeTensor,
    training: bool,
    momentum: float | None,
    eps: float,
    relu: bool,
) -> MaybeTensor:
    """The output, if a call like this one is remembered."""
    if is_intercepted() or type(input) is not Tensor:
        return None
    grad_enabled = torch.is_grad_enabled()
    tensors: Any = (input, weight, bias, mean, variance)
    if counter is not None:
        tensors += (counter,)
    checked = _checked(
        _family(input.shape), len(tensors), grad_enabled, plans.sm_cap, training, momentum, eps, relu
    )
    planned = checked.find(tensors)
    if planned is None:
        return None
    call = (planned, mean, variance, counter, (training, relu, eps, None))
    if grad_enabled and _C._any_requires_grad(input, weight, bias):
        output: Tensor = _apply(input, weight, bias, call)
        return output
    return _forward(None, input, weight, bias, call)


def remember(
    input: Tensor,
    weight: MaybeTensor,
    bias: MaybeTensor,
    mean: MaybeTensor,
    variance: MaybeTensor,
    counter: MaybeTensor,
    *options: Any,
) -> None:
    """Takes the arguments of `repeat`, after a call with them has succeeded."""
    tensors: Any = (input, weight, bias, mean, variance, *(() if counter is None else (counter,)))
    if is_intercepted() or type(input) is not Tensor or not all(map(is_plain, tensors)):
        return
    checked = _checked(_family(input.shape), len(tensors), torch.is_grad_enabled(), plans.sm_cap, *options)
    if checked.find(tensors) is None:
        planned = plans.plan_forward(input, weight, bias, None, None, mean, variance, counter, *options)
        checked.add(tensors, planned)


def _forward(ctx: Any, input: Tensor, weight: Any, bias: Any, call: tuple[Any, ...]) -> Tensor:
    planned, mean, variance, counter, options = call
    plan, result = _for_shape(planned, input.shape)
    desc, empty = plan.descriptor(), plan.allocator()
    desc.weight = weight.data_ptr()
    desc.bias = bias.data_ptr()
    desc.running_mean = mean.data_ptr()
    desc.running_var = variance.data_ptr()
    if counter is not None:
        desc.batches_tracked = counter.data_ptr()
    output: Tensor = empty(*result)
    saved_pointer = None
    if ctx is not None:
        saved = empty(*planned.saved)
        saved_pointer = saved.data_ptr()
        # As the operator does, so that its derivatives serve here too.
        ctx.save_for_backward(input, weight, bias, None, saved, None)
        ctx.options, ctx.plan, ctx.rows = options, planned.plan, result[0][0]
    plan.run(_c.ferrostat_batchnorm_forward, desc, input.data_ptr(), output.data_ptr(), saved_pointer)
    return output


def _backward(ctx: Any, gradient: Tensor) -> tuple[MaybeTensor, ...]:
    if torch.is_grad_enabled() or is_intercepted():
        return ops.gradients(ctx, gradient)
    # Saved-tensor hooks may have replaced these, so they are guarded anew.
    input, weight, bias, _, saved, _ = ctx.saved_tensors
    # The fourth is False, and so also stands for the residual.
    needs = ctx.needs_input_grad
    tensors = (input, gradient, weight, bias, saved)
    checked = _checked(ctx.plan, plans.sm_cap)
    planned = checked.find(tensors)
    shape = input.shape
    if planned is None or shape[0] != ctx.rows:
        training, relu, _, _ = ctx.options
        grad_input, grad_weight, grad_bias, _, _ = ops.backward(
            input, gradient, weight, bias, None, saved, None, None, training, relu, [*needs, False]
        )
        if all(map(is_plain, tensors)) and saved.is_contiguous():
            checked.add(tensors, plans.plan_backward(input, gradient, weight, bias, None, training, relu))
        return grad_input, grad_weight, grad_bias, None
    plan, result = _for_shape(planned, shape)
    desc, empty = plan.descriptor(), plan.allocator()
    desc.weight = weight.data_ptr()
    desc.bias = bias.data_ptr()
    grad_input = empty(*result) if needs[0] else None
    grad_weight = empty(*planned.vector) if needs[1] else None
    grad_bias = empty(*planned.vector) if needs[2] else None
    plan.run(
        _c.ferrostat_batchnorm_backward,
        desc,
        input.data_ptr(),
        gradient.data_ptr(),
        saved.data_ptr(),
        None if grad_input is None else grad_input.data_ptr(),
        None if grad_weight is None else grad_weight.data_ptr(),
        None if grad_bias is None else grad_bias.data_ptr(),
    )
    return grad_input, grad_weight, grad_bias, None


_apply = autograd_function("FerrostatBatchNorm", forward=_forward, backward=_backward)
