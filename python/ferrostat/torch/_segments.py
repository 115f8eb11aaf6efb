"""Top-k, median and quantiles within each segment of the first axis."""

import numbers
from typing import Any

import torch
from torch import Tensor, return_types
from torch.autograd import Function

from ferrostat import _abi
from ferrostat.torch import _segment_ops as ops
from ferrostat.torch._arguments import (
    FLOATS,
    INTEGERS,
    check_bools,
    check_storage,
    check_tensor,
    integer,
    split_q,
)
from ferrostat.torch._ops import MaybeTensor, is_recorded, is_transformed
from ferrostat.torch._segment_ops import Fill, Pair
from ferrostat.torch._select_derivatives import is_tracked, neighbours

_DTYPES = frozenset(FLOATS + INTEGERS)
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
_INTERPOLATIONS = {
    "linear": _abi.INTERPOLATION_LINEAR,
    "lower": _abi.INTERPOLATION_LOWER,
    "higher": _abi.INTERPOLATION_HIGHER,
    "nearest": _abi.INTERPOLATION_NEAREST,
    "midpoint": _abi.INTERPOLATION_MIDPOINT,
}


def _grouped(
    name: str, input: Tensor, offsets: MaybeTensor, index: MaybeTensor, segments: int | None
) -> tuple[Tensor, Tensor, MaybeTensor]:
    """The values with each segment's together and no derivative, their offsets, and where an index took them from."""
    check_tensor(name, "input", input)
    if input.dtype not in _DTYPES:
        raise TypeError(f"{name}(): {input.dtype} is not supported; use an integer or a real float")
    if input.ndim == 0:
        raise ValueError(f"{name}(): input is a scalar, but segments need a first dimension")
    if (offsets is None) == (index is None) or (index is None) != (segments is None):
        raise TypeError(f"{name}() takes either offsets, or index together with segments")
    values = input.detach() if input.requires_grad or is_tracked(input) else input
    if offsets is not None:
        check_tensor(name, "offsets", offsets)
        return values, offsets, None
    check_tensor(name, "index", index)
    assert index is not None
    if index.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"index has dtype {index.dtype}; use torch.int64 or torch.int32")
    if index.ndim != 1:
        raise ValueError(f"index has shape {tuple(index.shape)}; it must have one dimension")
    if index.device != input.device:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but index is on {index.device} "
            f"and the input is on {input.device}"
        )
    check_storage(input=input)
    order, firsts = ops.order(index, input.shape[0], integer(name, "segments", segments))
    if input.dtype in _SIGNED:
        # PyTorch has few kernels for these.
        return values.view(_SIGNED[input.dtype]).index_select(0, order).view(input.dtype), firsts, order
    return values.index_select(0, order), firsts, order


def _in_input(indices: Tensor, order: MaybeTensor) -> Tensor:
    """Indices among the grouped values as indices in the input. -1 stays."""
    return indices if order is None else torch.cat([order, order.new_full([1], -1)])[indices]


def _fill(name: str, value: Any) -> Fill:
    if value is None or isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
        return value  # type: ignore[return-value]
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name}(): argument 'fill_value' must be a number, not {type(value).__name__}")
    return int(value) if isinstance(value, numbers.Integral) else float(value)


class _Picked(Function):
    """Gives derivatives to values that were computed beforehand, from the elements at some indices.

    With `weights`, those have one more axis in front, which is summed. `ends` is for the weights' derivative.
    """

    @staticmethod
    def forward(ctx: Any, input: Tensor, weights: MaybeTensor, ends: MaybeTensor, found: Pair) -> Any:
        values, indices = found
        ctx.save_for_backward(weights, ends, indices)
        ctx.shape = input.shape
        return values.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        weights, ends, indices = ctx.saved_tensors
        grad_input = None
        if ctx.needs_input_grad[0]:
            shares = gradient if weights is None else (gradient * weights).to(gradient.dtype)
            grad_input = ops.spread(shares, indices, ctx.shape, weights is not None)
        return grad_input, None if ends is None else gradient.double() * ends, None, None


def _elements(input: Tensor, found: Pair, order: MaybeTensor) -> Pair:
    """Results that are elements, with their derivative and their indices in the input."""
    values, indices = found[0], _in_input(found[1], order)
    if not is_tracked(input):
        return values, indices
    if is_transformed() or is_recorded():
        return ops.take(input, indices).where(indices >= 0, values), indices
    return _Picked.apply(input, None, None, (values, indices)), indices  # type: ignore[no-untyped-call]


def segment_topk(
    input: Tensor,
    k: int,
    *,
    offsets: Tensor | None = None,
    index: Tensor | None = None,
    segments: int | None = None,
    largest: bool = True,
    sorted: bool = True,
    by_magnitude: bool = False,
) -> return_types.topk:
    """`topk` of each segment of the first dimension: values and indices of shape (segments, k, ...).

    Segment i is `input[offsets[i]:offsets[i + 1]]`, or else the places where `index`, in any order, holds i, for
    each i under `segments`. Both are int32 or int64, on the input's device. Further dimensions are independent.
    Indices count along the input's whole first dimension. A segment shorter than k is padded with 0 and -1.

    On the CPU, offsets that fall or leave the input and indices out of range are errors. On a GPU nothing waits
    to check them: such offsets are clamped, and such an index's value is in no segment.
    """
    k = integer("segment_topk", "k", k)
    check_bools("segment_topk", largest=largest, sorted=sorted, by_magnitude=by_magnitude)
    values, offsets, order = _grouped("segment_topk", input, offsets, index, segments)
    flags = (0 if largest else _abi.TOPK_SMALLEST) | (0 if sorted else _abi.TOPK_UNSORTED)
    flags |= _abi.TOPK_BY_MAGNITUDE if by_magnitude else 0
    return return_types.topk(_elements(input, ops.topk(values, offsets, k, flags), order))


def segment_median(
    input: Tensor,
    *,
    offsets: Tensor | None = None,
    index: Tensor | None = None,
    segments: int | None = None,
    skip_nan: bool = False,
    fill_value: float | None = None,
) -> return_types.median:
    """The lower middle value of each segment, and the lowest index that holds it, of shape (segments, ...).

    Segments are as in `segment_topk`. A NaN makes the result NaN, or with `skip_nan` takes no part. An empty
    segment gives index -1 and `fill_value`, which by default is NaN, or 0 for integers.
    """
    check_bools("segment_median", skip_nan=skip_nan)
    fill = _fill("segment_median", fill_value)
    values, offsets, order = _grouped("segment_median", input, offsets, index, segments)
    found = ops.median(values, offsets, _abi.SKIP_NAN if skip_nan else 0, fill)
    return return_types.median(_elements(input, found, order))


def _check_q(q: MaybeTensor, scalar: float) -> None:
    if q is None:
        if not 0 <= scalar <= 1:
            raise ValueError(f"segment_quantile() q must be in the range [0, 1] but got {scalar}")
    elif q.ndim > 1:
        raise ValueError(f"segment_quantile() q must be a scalar or 1D tensor, not {tuple(q.shape)}")
    elif q.dtype not in FLOATS:
        raise TypeError(f"segment_quantile() q must be a tensor of floats, not {q.dtype}")


def _positions(values: Tensor, offsets: Tensor, q: Tensor, skip_nan: bool) -> Tensor:
    """q times each segment's last rank, rounded as in the kernels, in the results' shape or with 1 for features."""
    starts = offsets[:-1].long().clamp(0, values.shape[0])
    stops = offsets[1:].long().clamp(max=values.shape[0]).maximum(starts)
    members = lengths = (stops - starts).view(-1, *[1] * (values.ndim - 1))
    if skip_nan:
        # A GPU is slow to scan any dimension but the last.
        nans = torch.nn.functional.pad(values.isnan().movedim(0, -1).cumsum(-1), (1, 0))
        members = lengths - (nans[..., stops] - nans[..., starts]).movedim(-1, 0)
    last, q = (members - 1).clamp(min=0), q.reshape([*q.shape, *[1] * values.ndim])
    positions = q.double() * last
    if q.dtype != torch.float32:
        return positions
    rounded = positions.detach().float().double().where(lengths <= 1 << 24, positions.detach())
    return rounded + (positions - positions.detach())


def segment_quantile(
    input: Tensor,
    q: Tensor | float,
    *,
    offsets: Tensor | None = None,
    index: Tensor | None = None,
    segments: int | None = None,
    interpolation: str = "linear",
    skip_nan: bool = False,
    fill_value: float | None = None,
) -> Tensor:
    """`quantile` of each segment, of shape (*q.shape, segments, ...). Integers give float64.

    Segments are as in `segment_topk`. A NaN makes the result NaN, or with `skip_nan` takes no part. An empty
    segment gives `fill_value`, which by default is NaN. The gradient goes to the lowest indices that hold the
    values on either side of the position.
    """
    check_bools("segment_quantile", skip_nan=skip_nan)
    if interpolation not in _INTERPOLATIONS:
        names = ", ".join(_INTERPOLATIONS)
        raise ValueError(f"segment_quantile() interpolation must be one of {names}, but got {interpolation}")
    fill, (given, scalar) = _fill("segment_quantile", fill_value), split_q("segment_quantile", q)
    _check_q(given, scalar)
    values, offsets, order = _grouped("segment_quantile", input, offsets, index, segments)
    operands = (values, offsets, None if given is None else given.detach(), scalar)
    flags = _abi.SKIP_NAN if skip_nan else 0
    results: Tensor = ops.quantile(*operands, _INTERPOLATIONS[interpolation], flags, fill)[0]
    follows_q = given is not None and is_tracked(given)
    if not (is_tracked(input) or follows_q):
        return results

    sides = ("lower", "higher") if interpolation in ("linear", "midpoint") else (interpolation,)
    flags |= _abi.QUANTILE_ELEMENTS
    indices = torch.stack([ops.quantile(*operands, _INTERPOLATIONS[side], flags, None)[1] for side in sides])
    indices = _in_input(indices, order)
    if given is None:
        given = input.new_full(
            (), scalar, dtype=torch.float32 if input.dtype == torch.float32 else torch.float64
        )
    positions = _positions(values, offsets, given, skip_nan)
    if follows_q:
        # Where no weight moves, a product with 0 would still pass a neighbour's NaN on to q.
        positions = positions.where(~results.isnan() & (interpolation == "linear"), positions.detach())
    # The product gives every interpolation a derivative by q, though most have 0.
    upper = neighbours(positions, interpolation)[2] + 0 * positions
    weights = torch.stack([1 - upper, upper][: len(sides)]).where(indices >= 0, 0)

    def ends() -> Tensor:
        return ops.take(input if input.is_floating_point() else input.double(), indices).double()

    if not (is_transformed() or is_recorded()):
        return _Picked.apply(input, weights, ends() if follows_q else None, (results, indices))  # type: ignore[no-untyped-call,no-any-return]
    rough = (weights * ends()).sum(0)
    return results + (rough - rough.detach()).where(rough.isfinite(), 0).to(results.dtype)
