"""The selections' derivatives.

Reverse mode has an autograd function. Where that does not serve, the result is picked from the input again by
PyTorch's own operations, whose derivatives are right in every order and mode.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.compiler import is_compiling

from ferrostat.torch import _ops
from ferrostat.torch._arguments import check_storage
from ferrostat.torch._ops import MaybeTensor, is_recorded, is_transformed


def is_tracked(input: Tensor) -> bool:
    """Whether anything may want a derivative by the input."""
    if input.requires_grad:
        return torch.is_grad_enabled() or is_transformed() or is_recorded()
    return (is_transformed() or is_recorded()) and input.is_floating_point()


def _take(input: Tensor, dim: int, indices: Tensor) -> Tensor:
    """`gather`, but its backward does not need the input unchanged."""
    grid = [
        indices
        if axis == dim
        else torch.arange(n, device=input.device).view(-1, *[1] * (input.ndim - 1 - axis))
        for axis, n in enumerate(indices.shape)
    ]
    return input[tuple(grid)]


def _scattered(values: Tensor, indices: Tensor, shape: Sequence[int], dim: int, repeats: bool) -> Tensor:
    """Zeros, with the values at their indices. Those whose index `repeats` are added up."""
    zeros = values.new_zeros(shape)
    if is_transformed():
        return zeros.scatter_add(dim, indices, values)
    return (zeros.scatter_add_ if repeats else zeros.scatter_)(dim, indices, values)


# Given several scatters into one gradient, Inductor 2.11 can add them up before they have run.
_ops.in_python.define(
    "scattered(Tensor values, Tensor indices, SymInt[] shape, int dim, bool repeats) -> Tensor"
)
_ops.in_python.impl("scattered", _scattered, "CompositeExplicitAutograd")
torch.library.register_fake(
    "ferrostat::scattered", lambda values, indices, shape, *_: values.new_empty(shape)
)


def _spread(*arguments: Any) -> Any:
    return (torch.ops.ferrostat.scattered if is_compiling() else _scattered)(*arguments)


class _Chosen(Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, op: Any, arguments: Any, dim: int, padded: bool) -> Any:
        values, indices = op(input, *arguments)
        ctx.save_for_backward(indices)
        ctx.mark_non_differentiable(indices)
        ctx.set_materialize_grads(False)
        ctx.shape, ctx.dim, ctx.padded = input.shape, dim, padded
        return values, indices

    @staticmethod
    def backward(ctx: Any, gradient: MaybeTensor, _: None) -> Any:
        if gradient is None:
            return None, None, None, None, None
        indices = ctx.saved_tensors[0].long()
        if gradient.ndim < len(ctx.shape):
            gradient, indices = gradient.unsqueeze(ctx.dim), indices.unsqueeze(ctx.dim)
        if ctx.padded:
            gradient, indices = gradient.where(indices >= 0, 0), indices.clamp(min=0)
        return _spread(gradient, indices, ctx.shape, ctx.dim, ctx.padded), None, None, None, None


def chosen(input: Tensor, op: Any, arguments: tuple[Any, ...], dim: int, padded: bool = False) -> Any:
    """The values and indices of `op`, which selects along `dim`. If `padded`, an index may be -1."""
    dim = _ops.wrap_dim(dim, input.ndim)
    if not (is_transformed() or is_recorded()):
        return _Chosen.apply(input, op, arguments, dim, padded)  # type: ignore[no-untyped-call]
    indices = op(input.detach(), *arguments)[1]
    if indices.ndim < input.ndim:
        return _take(input, dim, indices.unsqueeze(dim)).squeeze(dim), indices
    values = _take(input, dim, indices)
    return values.where(indices >= 0, 0) if padded else values, indices


def _at_least_single(tensor: Tensor) -> Tensor:
    """Counts and sums overflow 16-bit floats."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _holds(input: Tensor, value: Tensor) -> Tensor:
    return (input == value) | (input.isnan() & value.isnan())


class _MedianOfAll(Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, skip_nan: bool) -> Any:
        value = _ops.median_of_all(input, skip_nan)
        ctx.save_for_backward(input, value)
        return value

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        input, value = ctx.saved_tensors
        check_storage(input=input)
        holds = _holds(input, value)
        return (_at_least_single(gradient) / holds.sum()).to(gradient.dtype).where(holds, 0), None


def median_of_all(input: Tensor, skip_nan: bool) -> Any:
    """The elements that hold the median share its derivative."""
    if not (is_transformed() or is_recorded()):
        return _MedianOfAll.apply(input, skip_nan)  # type: ignore[no-untyped-call]
    value = _ops.median_of_all(input.detach(), skip_nan)
    holds, finite = _holds(input, value), value.where(value.isfinite(), 0)
    return (finite + _at_least_single(input - finite).where(holds, 0).sum() / holds.sum()).to(input.dtype)


def position_dtype(dtype: torch.dtype, q_dtype: torch.dtype | None, n: int) -> torch.dtype:
    """The type that q * (n - 1) is rounded to. `q_dtype` is None for a Python number."""
    return torch.float32 if (q_dtype or dtype) == torch.float32 and n <= 1 << 24 else torch.float64


def neighbours(positions: Tensor, interpolation: str) -> tuple[Tensor, Tensor, Tensor]:
    """The ranks below and above each position, and the weight of the one above."""
    below, above = positions.detach().floor(), positions.detach().ceil()
    if interpolation == "linear":
        return below.long(), above.long(), positions - below
    if interpolation == "midpoint":
        return below.long(), above.long(), torch.full_like(below, 0.5)
    rank = {"lower": below, "higher": above, "nearest": positions.detach().round()}[interpolation].long()
    return rank, rank, torch.zeros_like(below)


def _row_shape(input: Tensor, dim: int | None) -> tuple[Sequence[int], int]:
    """The input's shape and the dimension of its rows. Without `dim`, all values are one row."""
    return ((input.numel(),), 0) if dim is None else (input.shape, dim)


def _along_rows(results: Tensor, shape: Sequence[int], dim: int) -> Tensor:
    """Results that have their q first, with those in place of dimension `dim` of `shape`."""
    return results.reshape(-1, *shape[:dim], *shape[dim + 1 :]).movedim(0, dim)


def _ends(input: Tensor, indices: Tensor, dim: int | None) -> Tensor:
    """The elements that the neighbours' indices name, in their shape."""
    shape, dim = _row_shape(input, dim)
    ends = _take(input.reshape(shape), dim, _along_rows(indices, shape, dim))
    ends = ends.movedim(dim, 0).reshape(indices.shape)
    return _at_least_single(ends) if ends.is_floating_point() else ends.double()


def _with_derivative_by_q(weights: Tensor, input: Tensor, q: Tensor, options: tuple[Any, ...]) -> Tensor:
    """A linear weight moves with the position, which is q times the last rank."""
    _, dim, keepdim, interpolation, skip_nan = options
    shape, axis = _row_shape(input, dim)
    nans = input.detach().reshape(shape).isnan().sum(axis, keepdim=keepdim and dim is not None)
    last = (shape[axis] - 1 - nans).clamp(min=0) if skip_nan else (nans == 0) * (shape[axis] - 1)
    change = (q - q.detach()).double().reshape([*q.shape, *[1] * (weights.ndim - 1 - q.ndim)])
    # Where no weight moves, a product with 0 would still pass a neighbour's NaN on to q.
    change = (change * last).where((last > 0) & (interpolation == "linear"), 0)
    return weights + torch.stack([-change, change])


class _Quantile(Function):
    """Gives derivatives to values that were computed beforehand. `ends` is for the weights' derivative."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weights: Tensor, ends: MaybeTensor, found: Any, dim: int | None
    ) -> Any:
        values, indices = found
        ctx.save_for_backward(weights, ends, indices)
        ctx.shape, ctx.rows = input.shape, _row_shape(input, dim)
        return values.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        weights, ends, indices = ctx.saved_tensors
        grad_input = None
        if ctx.needs_input_grad[0]:
            shares = _along_rows((gradient * weights).to(gradient.dtype), *ctx.rows)
            grad_input = _spread(shares, _along_rows(indices, *ctx.rows), *ctx.rows, True).reshape(ctx.shape)
        return grad_input, None if ends is None else gradient.double() * ends, None, None, None


def quantile(input: Tensor, q: MaybeTensor, options: tuple[Any, ...]) -> Any:
    """`options` are the operator's other arguments."""
    dim, follows_q = options[1], q is not None and is_tracked(q)
    values, indices, weights = _ops.quantile_neighbours(
        input.detach(), None if q is None else q.detach(), *options
    )
    if q is not None and follows_q:
        weights = _with_derivative_by_q(weights, input, q, options)
    if not (is_transformed() or is_recorded()):
        ends = _ends(input, indices, dim) if follows_q else None
        return _Quantile.apply(input, weights, ends, (values, indices), dim)  # type: ignore[no-untyped-call]
    rough = (_ends(input, indices, dim) * weights).sum(0)
    return values + (rough - rough.detach()).where(rough.isfinite(), 0).to(values.dtype)
