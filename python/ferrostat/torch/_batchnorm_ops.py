"""The batchnorm operators: their schemas, derivatives and vmap rules."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ferrostat.torch import _batchnorm_kernels as kernels
from ferrostat.torch import _running
from ferrostat.torch._batchnorm_plan import MaybeTensor, memory_order
from ferrostat.torch._operator import AnyFunction, Derivatives, batch_first, define, one_by_one

Dims = Sequence[int | None]

_OPERANDS = "Tensor input, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? mask"
_WRITTEN = "Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor(c!)? counter"


def _vmap_backward(info: Any, dims: Dims, *arguments: Any) -> Any:
    return one_by_one(torch.ops.ferrostat.batch_norm_backward, info.batch_size, dims, arguments)


backward = define(
    "batch_norm_backward(Tensor input, Tensor grad_output, Tensor? weight, Tensor? bias, Tensor? mask,"
    " Tensor saved, Tensor? bits, Tensor? records, bool training, bool relu, bool[5] wanted)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    kernels.backward,
    kernels.fake_backward,
    _vmap_backward,
)


def in_order(input: Tensor, order: list[int]) -> Tensor:
    """The ReLU's bits follow the input's memory order, which saved-tensor hooks may have changed."""
    if memory_order(input.stride()) == order:
        return input
    return input.permute(order).contiguous().permute([order.index(dim) for dim in range(input.ndim)])


def _save(ctx: Any, arguments: Sequence[Any], outputs: Sequence[Any]) -> tuple[MaybeTensor, ...]:
    input, weight, bias, _, mask, _, _, _, training, _, eps, relu = arguments
    _, saved, bits = outputs
    ctx.options = (training, relu, eps, None if bits is None else memory_order(input.stride()))
    return input, weight, bias, mask, saved, bits


class _Composed:
    """The forward call's linearisation in PyTorch operations, which autograd can differentiate again."""

    def __init__(self, ctx: Any) -> None:
        input, weight, bias, self.mask, saved, bits = ctx.saved_tensors
        self.operands = (input, weight, bias)
        self.training, relu, eps, order = ctx.options
        self.dtype = torch.promote_types(input.dtype, torch.float32)
        self.dims = [0, *range(2, input.ndim)]
        self.column = (1, input.shape[1], *[1] * (input.ndim - 2))
        positions = input.numel() // max(input.shape[1], 1)
        self.count = max(positions, 1) if self.mask is None else self.mask.sum().clamp(min=1)
        # Any constant would do in training. The saved mean spares the sums their cancellation.
        centred = self.valid(input.to(self.dtype) - self.per_channel(saved[0]))
        self.scale = self.per_channel(saved[1])
        if self.training:
            centred = self.valid(centred - self.mean(centred))
            self.scale = (self.mean(centred.square()) + eps).rsqrt()
        self.normalised = centred * self.scale
        if weight is not None:
            self.scale = self.scale * self.per_channel(weight)
        self.passes: MaybeTensor = self.mask
        if bits is not None:
            # The residual's gradient under a gradient of ones is the ReLU's gate.
            constant = in_order(input.detach(), order)
            ones = torch.ones_like(constant)
            wanted = [False, False, False, True, False]
            gate = backward(constant, ones, None, None, self.mask, saved, bits, None, False, True, wanted)[3]
            self.passes = gate != 0
        elif relu:
            output = centred * self.scale + (0 if bias is None else self.per_channel(bias))
            self.passes = ~(output <= 0) if self.mask is None else ~(output <= 0) & self.mask

    def per_channel(self, vector: Tensor) -> Tensor:
        return vector.to(self.dtype).reshape(self.column)

    def valid(self, tensor: Tensor) -> Tensor:
        return tensor if self.mask is None else tensor.where(self.mask, 0)

    def gated(self, tensor: Tensor) -> Tensor:
        return tensor if self.passes is None else tensor.where(self.passes, 0)

    def mean(self, tensor: Tensor) -> Tensor:
        return tensor.sum(self.dims, keepdim=True) / self.count

    def jacobian(self, tensor: Tensor) -> Tensor:
        """The normalisation's Jacobian times `tensor`. It is symmetric, so it serves both directions."""
        tensor = self.valid(tensor)
        if self.training:
            tensor = tensor - self.mean(tensor) - self.normalised * self.mean(tensor * self.normalised)
        return self.valid(tensor * self.scale)


def _composed_backward(ctx: Any, gradient: Tensor) -> tuple[MaybeTensor, ...]:
    needs, composed = ctx.needs_input_grad, _Composed(ctx)
    input, weight, bias = composed.operands
    gradient = composed.gated(gradient.to(composed.dtype))
    return (
        composed.jacobian(gradient).to(input.dtype) if needs[0] else None,
        (gradient * composed.normalised).sum(composed.dims).to(weight.dtype) if needs[1] else None,
        gradient.sum(composed.dims).to(bias.dtype) if needs[2] else None,
        gradient.to(input.dtype) if needs[3] else None,
    )


def gradients(ctx: Any, gradient: Tensor) -> tuple[MaybeTensor, ...]:
    if torch.is_grad_enabled() or forward_ad._current_level >= 0:
        return _composed_backward(ctx, gradient)
    input, weight, bias, mask, saved, bits = ctx.saved_tensors
    training, relu, _, order = ctx.options
    needs = ctx.needs_input_grad
    # Without a gate, the residual's gradient is the output's.
    shares = needs[3] and not relu and mask is None
    if bits is not None:
        input = in_order(input, order)
    wanted = [needs[0], needs[1], needs[2], needs[3] and not shares, False]
    found: tuple[MaybeTensor, ...]
    found = backward(input, gradient, weight, bias, mask, saved, bits, None, training, relu, wanted)
    return (*found[:3], gradient) if shares else found[:4]


def _jvp(
    ctx: Any, input: MaybeTensor, weight: MaybeTensor, bias: MaybeTensor, residual: MaybeTensor, *rest: Any
) -> Tensor:
    if any(tangent is not None for tangent in rest):
        raise RuntimeError("batch_norm is not differentiable with respect to running_mean and running_var")
    composed = _Composed(ctx)
    total = torch.zeros_like(composed.normalised)
    if input is not None:
        total = composed.jacobian(input.to(composed.dtype))
    if weight is not None:
        total = total + composed.normalised * composed.per_channel(weight)
    if bias is not None:
        total = total + composed.per_channel(bias)
    if residual is not None:
        total = total + residual
    return composed.gated(total).to(composed.operands[0].dtype)


def _vmap_forward(info: Any, dims: Dims, *arguments: Any) -> Any:
    """Folds the batch into the channels."""
    input, _, _, residual, mask, running_mean, _, counter, *options = arguments
    size, training, relu = info.batch_size, options[0], options[-1]
    updates = training and (running_mean is not None or counter is not None)
    if updates and any(
        a is not None and dim is None for a, dim in zip(arguments[5:7], dims[5:7], strict=True)
    ):
        raise RuntimeError(
            "Under vmap, batch_norm cannot update running buffers that are not batched. Batch them, "
            "use eval mode, or set track_running_stats=False"
        )
    op = torch.ops.ferrostat.batch_norm_update if updates else torch.ops.ferrostat.batch_norm
    if dims[4] is not None or counter is not None or (relu and residual is not None):
        # Channels share a mask and a counter, and the bits do not split by channel.
        if counter is not None and dims[7] is None:
            raise RuntimeError("Under vmap, num_batches_tracked must be batched like the running buffers")
        return one_by_one(op, size, dims, arguments)

    def fold(position: int, dim: int) -> MaybeTensor:
        if arguments[position] is None:
            return None
        return batch_first(arguments[position], dims[position], size).movedim(0, dim).flatten(dim, dim + 1)

    channels = batch_first(input, dims[0], size).shape[2]
    running = [fold(5, 0), fold(6, 0)]
    output, saved, _ = op(fold(0, 1), fold(1, 0), fold(2, 0), fold(3, 1), mask, *running, None, *options)
    for buffer, dim, folded in zip(arguments[5:7], dims[5:7], running, strict=True):
        if updates and folded is not None:
            buffer.movedim(dim, 0).copy_(folded.view(size, channels))
    return (output.unflatten(1, (size, channels)), saved.unflatten(1, (size, channels)), None), (1, 1, None)


def _save_with_moments(ctx: Any, arguments: Sequence[Any], outputs: Sequence[Any]) -> tuple[MaybeTensor, ...]:
    return _save(ctx, (*arguments[:5], None, None, None, True, None, *arguments[5:]), outputs[:3])


def _vmap_with_moments(info: Any, dims: Dims, *arguments: Any) -> Any:
    return one_by_one(torch.ops.ferrostat.batch_norm_with_moments, info.batch_size, dims, arguments)


define(
    f"batch_norm_with_moments({_OPERANDS}, float eps, bool relu) -> (Tensor, Tensor, Tensor, Tensor)",
    kernels.forward_with_moments,
    kernels.fake_forward_with_moments,
    _vmap_with_moments,
    Derivatives(_save_with_moments, gradients, _jvp, inputs=4),
)


def _functional_forward(*arguments: Any) -> tuple[Tensor, ...]:
    input, _, _, _, mask, mean, variance, counter, training, momentum, eps, relu = arguments
    if not training:
        return tuple(torch.ops.ferrostat.batch_norm(*arguments))
    kernels.checked_forward(*arguments)
    *outputs, moments = torch.ops.ferrostat.batch_norm_with_moments(*arguments[:5], eps, relu)
    positions = math.prod((input.shape[0], *input.shape[2:])) if mask is None else mask.sum()
    _running.update(mean, variance, counter, momentum, moments, positions)
    return tuple(outputs)


def _define_forward(name: str, running: str, functional: AnyFunction | None = None) -> Any:
    return define(
        f"{name}({_OPERANDS}, {running},"
        " bool training, float? momentum, float eps, bool relu) -> (Tensor, Tensor, Tensor)",
        kernels.forward,
        kernels.fake_forward,
        _vmap_forward,
        Derivatives(_save, gradients, _jvp, inputs=4, first_only=True),
        functional,
    )


# The same kernel. A compiler must know whether it writes the buffers.
forward = _define_forward("batch_norm", "Tensor? running_mean, Tensor? running_var, Tensor? counter")
training_forward = _define_forward("batch_norm_update", _WRITTEN, _functional_forward)

statistics = define(
    "batch_norm_statistics(Tensor input, Tensor? mask) -> Tensor", kernels.statistics, kernels.fake_statistics
)
define(
    "batch_norm_merge_with_moments(Tensor input, Tensor records, float eps) -> (Tensor, Tensor)",
    kernels.merge_with_moments,
    kernels.fake_merge_with_moments,
)


def _functional_merge(*arguments: Any) -> Any:
    input, _, _, _, _, records, mean, variance, counter, momentum, eps = arguments
    kernels.checked_merge(*arguments)
    saved, moments = torch.ops.ferrostat.batch_norm_merge_with_moments(input, records, eps)
    # A record starts with its rank's count.
    _running.update(mean, variance, counter, momentum, moments, records[:, 0].sum())
    return saved


merge = define(
    f"batch_norm_merge({_OPERANDS}, Tensor records, {_WRITTEN}, float? momentum, float eps) -> Tensor",
    kernels.merge,
    kernels.fake_merge,
    functional=_functional_merge,
)
apply = define(
    f"batch_norm_apply({_OPERANDS}, Tensor saved, bool relu) -> (Tensor, Tensor)",
    kernels.apply,
    kernels.fake_apply,
)
