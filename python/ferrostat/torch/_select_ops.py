"""The selection operators: their schemas, derivatives and vmap rules. An input with a `dim` is not 0-dim."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from ferrostat.torch import _select_kernels as kernels
from ferrostat.torch._operator import Derivatives, batch_first, define

Saved = tuple[Tensor | None, ...]
Dims = Sequence[int | None]

# A vmap rule runs inside the dispatcher, so it calls these and not what `define` returns.
_registered = torch.ops.ferrostat


def _batched(input: Tensor, batch_dim: int | None, size: int, dim: int | None) -> tuple[Tensor, int]:
    """The input with vmap's dimension in front, and the dimension to select along."""
    input = batch_first(input, batch_dim, size)
    if dim is None:
        return input.unsqueeze(-1).flatten(1), 1
    return input, kernels.wrap_dim(dim, input.ndim - 1) + 1


def _save_topk(ctx: Any, arguments: Sequence[Any], outputs: tuple[Tensor, Tensor]) -> Saved:
    input, lengths, _, dim, *_, with_indices = arguments
    ctx.shape, ctx.dim, ctx.keepdim, ctx.padded = input.shape, dim, True, lengths is not None
    ctx.options = arguments[2:-2]
    return (outputs[1],) if with_indices else (None, input, lengths)


def _indices(ctx: Any) -> Tensor:
    """Those of the forward call. If it left them out, they are found now."""
    indices, *operands = ctx.saved_tensors
    if indices is None:
        indices = topk(operands[0].detach(), operands[1], *ctx.options, False, True)[1]
    return cast(Tensor, indices.long())


def _save_ranked(ctx: Any, input: Tensor, dim: int, keepdim: bool, indices: Tensor) -> Saved:
    ctx.shape, ctx.dim, ctx.keepdim, ctx.padded = input.shape, dim, keepdim, False
    return (indices,)


def _scatter(ctx: Any, gradient: Tensor) -> tuple[Tensor]:
    indices = _indices(ctx)
    if not ctx.keepdim:
        gradient, indices = gradient.unsqueeze(ctx.dim), indices.unsqueeze(ctx.dim)
    zeros = gradient.new_zeros(ctx.shape)
    if ctx.padded:
        return (zeros.scatter_add(ctx.dim, indices.clamp(min=0), gradient.where(indices >= 0, 0)),)
    # In place saves a copy of the whole gradient, but vmap has no rule for it.
    scatter = Tensor.scatter if torch._C._are_functorch_transforms_active() else Tensor.scatter_
    return (scatter(zeros, ctx.dim, indices, gradient),)


def _gather(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
    indices = _indices(ctx)
    if ctx.padded:
        return tangent.gather(ctx.dim, indices.clamp(min=0)).where(indices >= 0, 0)
    if ctx.keepdim:
        return tangent.gather(ctx.dim, indices)
    return tangent.gather(ctx.dim, indices.unsqueeze(ctx.dim)).squeeze(ctx.dim)


def _vmap_topk(
    info: Any, dims: Dims, input: Tensor, lengths: Tensor | None, k: int, dim: int, *options: Any
) -> Any:
    input, dim = _batched(input, dims[0], info.batch_size, dim)
    if lengths is not None:
        lengths = batch_first(lengths, dims[1], info.batch_size)
    out_dims = tuple(0 if wanted else None for wanted in options[-2:])
    return _registered.topk(input, lengths, k, dim, *options), out_dims


topk = define(
    "topk(Tensor input, Tensor? lengths, SymInt k, int dim, bool largest, bool sorted, bool by_magnitude,"
    " ScalarType index_dtype, bool with_values, bool with_indices) -> (Tensor, Tensor)",
    kernels.topk,
    kernels.fake_topk,
    _vmap_topk,
    Derivatives(_save_topk, _scatter, _gather),
)


def _vmap_kthvalue(info: Any, dims: Dims, input: Tensor, k: int, dim: int, keepdim: bool) -> Any:
    input, dim = _batched(input, dims[0], info.batch_size, dim)
    return _registered.kthvalue(input, k, dim, keepdim), (0, 0)


kthvalue = define(
    "kthvalue(Tensor input, SymInt k, int dim, bool keepdim) -> (Tensor, Tensor)",
    kernels.kthvalue,
    kernels.fake_kthvalue,
    _vmap_kthvalue,
    Derivatives(lambda ctx, a, out: _save_ranked(ctx, a[0], a[2], a[3], out[1]), _scatter, _gather),
)


def _vmap_median(info: Any, dims: Dims, input: Tensor, dim: int, keepdim: bool, skip_nan: bool) -> Any:
    return _registered.median(*_batched(input, dims[0], info.batch_size, dim), keepdim, skip_nan), (0, 0)


median = define(
    "median(Tensor input, int dim, bool keepdim, bool skip_nan) -> (Tensor, Tensor)",
    kernels.median,
    kernels.fake_median,
    _vmap_median,
    Derivatives(lambda ctx, a, out: _save_ranked(ctx, a[0], a[1], a[2], out[1]), _scatter, _gather),
)


def _sum_after(tensor: Tensor, kept: int) -> Tensor:
    """Sums all dimensions after the first `kept`. `sum_to_size` would need to know their extents."""
    dims = list(range(kept, tensor.ndim))
    return tensor.sum(dims, keepdim=True) if dims else tensor


def _equal_to_median(input: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Where the input equals its median, and in how many places, with the reduced dimensions kept."""
    column = (*values.shape, *[1] * (input.ndim - values.ndim))
    medians = values.reshape(column)
    equal = (input == medians) | (input.isnan() & medians.isnan())
    return equal, _sum_after(equal, values.ndim)


def _at_least_single(tensor: Tensor) -> Tensor:
    """Counts and sums overflow 16-bit floats."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _share_evenly(ctx: Any, gradient: Tensor) -> tuple[Tensor]:
    equal, counts = _equal_to_median(*ctx.saved_tensors)
    return ((_at_least_single(gradient).reshape(counts.shape) / counts).to(gradient.dtype).where(equal, 0),)


def _average_tangent(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
    input, values = ctx.saved_tensors
    equal, counts = _equal_to_median(input, values)
    sums = _sum_after(_at_least_single(tangent).where(equal, 0), values.ndim)
    return (sums / counts).reshape(values.shape).to(tangent.dtype)


def _vmap_median_all(info: Any, dims: Dims, input: Tensor, kept: int, skip_nan: bool) -> Any:
    return _registered.median_all(batch_first(input, dims[0], info.batch_size), kept + 1, skip_nan), 0


median_all = define(
    "median_all(Tensor input, int kept, bool skip_nan) -> Tensor",
    kernels.median_all,
    kernels.fake_median_all,
    _vmap_median_all,
    Derivatives(lambda ctx, arguments, value: (arguments[0], value), _share_evenly, _average_tangent),
)


def neighbours(positions: Tensor, interpolation: str) -> tuple[Tensor, Tensor, Tensor]:
    """The ranks below and above each position, and the weight of the one above."""
    below, above = positions.detach().floor(), positions.detach().ceil()
    if interpolation == "linear":
        return below.long(), above.long(), positions - below
    if interpolation == "midpoint":
        return below.long(), above.long(), torch.full_like(below, 0.5)
    rank = {"lower": below, "higher": above, "nearest": positions.detach().round()}[interpolation].long()
    return rank, rank, torch.zeros_like(below)


class _Interpolation(NamedTuple):
    """How quantiles came from their rows. All but `rows` have q as their last dimension."""

    rows: Tensor
    below: Tensor
    above: Tensor
    weight: Tensor
    # The position's derivative by q.
    scale: Tensor

    def slope(self) -> Tensor:
        """The quantile's derivative by q."""
        below, above = (_at_least_single(self.rows.gather(-1, i)) for i in (self.below, self.above))
        return (above - below) * self.scale


def _save_quantile(ctx: Any, arguments: Sequence[Any], values: Tensor) -> Saved:
    input, q, ctx.scalar, ctx.dim, _, ctx.interpolation, ctx.skip_nan = arguments
    ctx.shape, ctx.dtype = values.shape, values.dtype
    return input, q


def _as_rows(tensor: Tensor, dim: int | None) -> Tensor:
    return tensor.reshape(-1) if dim is None else tensor.movedim(dim, -1)


def _interpolation(ctx: Any, input: Tensor, q: Tensor | None) -> _Interpolation:
    rows = _as_rows(input if input.is_floating_point() else input.double(), ctx.dim)
    n = rows.shape[-1]
    dtype = kernels.position_dtype(input.dtype, None if q is None else q.dtype, n)
    q = input.new_full((1,), ctx.scalar, dtype=dtype) if q is None else q.reshape(-1).to(dtype)
    nans = rows.isnan().sum(-1, keepdim=True)
    if ctx.skip_nan:
        scale, offset = (n - 1 - nans).clamp(min=0), torch.zeros_like(nans)
    else:
        # A row with a NaN takes its last rank, which is a NaN.
        scale, offset = (nans == 0) * (n - 1), (nans != 0) * (n - 1)
    # A device's q is not checked, and must not lead outside the row.
    below, above, weight = neighbours(q * scale + offset, ctx.interpolation)
    order = topk(rows.detach(), None, n, -1, False, True, False, torch.int64, False, True)[1]
    below, above = (order.gather(-1, rank.clamp(0, n - 1)) for rank in (below, above))
    return _Interpolation(rows, below, above, weight, scale if ctx.interpolation == "linear" else scale * 0)


def _quantile_backward(ctx: Any, gradient: Tensor) -> Saved:
    input, q = ctx.saved_tensors
    found = _interpolation(ctx, input, q)
    gradient = gradient.reshape(found.below.shape[-1], *found.below.shape[:-1]).movedim(0, -1)
    grad_input = grad_q = None
    if ctx.needs_input_grad[0]:
        shares = torch.cat([gradient * (1 - found.weight), gradient * found.weight], -1).to(gradient.dtype)
        indices = torch.cat([found.below, found.above], -1)
        spread = shares.new_zeros(found.rows.shape).scatter_add(-1, indices, shares)
        grad_input = spread.reshape(input.shape) if ctx.dim is None else spread.movedim(-1, ctx.dim)
    if ctx.needs_input_grad[1]:
        grad_q = _sum_after((gradient * found.slope()).movedim(-1, 0), 1).reshape(q.shape).to(q.dtype)
    return grad_input, grad_q


def _quantile_jvp(ctx: Any, tangent: Tensor | None, q_tangent: Tensor | None, *_: None) -> Tensor:
    found = _interpolation(ctx, *ctx.saved_tensors)
    total = torch.zeros_like(found.weight)
    if tangent is not None:
        rows = _as_rows(tangent, ctx.dim)
        total = (
            rows.gather(-1, found.below) * (1 - found.weight) + rows.gather(-1, found.above) * found.weight
        )
    if q_tangent is not None:
        total = total + q_tangent * found.slope()
    return total.movedim(-1, 0).reshape(ctx.shape).to(ctx.dtype)


def _vmap_quantile(
    info: Any, dims: Dims, input: Tensor, q: Tensor | None, scalar: float, dim: int | None, *options: Any
) -> Any:
    if q is not None and dims[1] is not None:
        pairs = zip(batch_first(input, dims[0], info.batch_size), q.movedim(dims[1], 0), strict=True)
        return torch.stack([_registered.quantile(*pair, scalar, dim, *options) for pair in pairs]), 0
    keepdim, interpolation, skip_nan = options
    rows, row_dim = _batched(input, dims[0], info.batch_size, dim)
    values = _registered.quantile(
        rows, q, scalar, row_dim, keepdim and dim is not None, interpolation, skip_nan
    )
    if keepdim and dim is None:
        values = values.reshape(*values.shape, *[1] * (input.ndim - 1))
    return values, 0 if q is None else q.ndim


quantile = define(
    "quantile(Tensor input, Tensor? q, float scalar, int? dim, bool keepdim, str interpolation,"
    " bool skip_nan) -> Tensor",
    kernels.quantile,
    kernels.fake_quantile,
    _vmap_quantile,
    Derivatives(_save_quantile, _quantile_backward, _quantile_jvp, inputs=2),
)
