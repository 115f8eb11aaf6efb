"""Median, rank and percentile filters. Their operators are defined here, and call the C ABI through ctypes."""

import operator
from collections.abc import Sequence
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from ferrostat import _abi, _window
from ferrostat._window import Integers, Modes
from ferrostat.torch import _arguments, _calls, _ops


def _empty_results(input: Tensor, with_indices: bool, *_: Any) -> tuple[Tensor, Tensor]:
    return input.new_empty(input.shape), input.new_empty(
        input.shape if with_indices else [0], dtype=torch.int64
    )


@torch.library.custom_op("ferrostat::rank_filter", mutates_args=(), device_types=("cpu", "cuda"))
def _rank_filter(
    input: Tensor,
    with_indices: bool,
    footprint: Tensor | None,
    sizes: list[int],
    origins: list[int],
    borders: list[int],
    has_several_modes: bool,
    rank: int | None,
    percentile: float | None,
    cval: torch.types.Number,
    skip_nan: bool,
) -> tuple[Tensor, Tensor]:
    """The values, and the row-major index of each or -1. The rank is settled here, as it depends on the footprint."""
    window = _window.Window(sizes, origins, borders, has_several_modes)
    members = None if footprint is None else _calls.host_bytes(footprint.bool())
    if input.is_floating_point():
        fill = _calls.host_bytes(torch.tensor(cval, dtype=torch.float64, device="cpu").to(input.dtype))
    else:
        fill = _window.integer_bytes(cval, input.itemsize, input.dtype == torch.bool)
    fields = _window.fields(window, _window.rank_in(window, members, rank, percentile), members)
    values, indices = _empty_results(input, with_indices)
    layout, flags = _calls.layout(input), _abi.SKIP_NAN * skip_nan
    described = _calls.describe("rank_filter", _abi.RankFilterDesc, layout, flags, fill=fill, **fields)
    _calls.call(described, input, _calls.address(values), _calls.address(indices))
    return values, indices


@torch.library.custom_op("ferrostat::rank_filter_backward", mutates_args=())
def _add_at(gradient: Tensor, indices: Tensor) -> Tensor:
    """Adds each element at its index, in a fixed order. It is an operator so that no compiler makes it atomics."""
    wide = torch.promote_types(gradient.dtype, torch.float32)
    # The constant's share is 0, at the output's own place. One place for all of it would be a long serial sum.
    own = torch.arange(indices.numel(), device=indices.device)
    places = torch.where(indices.flatten() < 0, own, indices.flatten())
    shares = torch.where(indices < 0, 0, gradient).flatten().to(wide)
    sums = torch.zeros_like(shares)
    # On a GPU the first sorts by index, and on the CPU the second is serial.
    if gradient.is_cuda:
        sums.index_put_((places,), shares, accumulate=True)
    else:
        sums.index_add_(0, places, shares)
    return sums.to(gradient.dtype).view(gradient.shape)


def _take(source: Tensor, indices: Tensor, otherwise: Tensor | float) -> Tensor:
    return torch.where(indices < 0, otherwise, source.flatten()[indices.flatten()].view(indices.shape))


def _filter_backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    (indices,) = ctx.saved_tensors
    if indices.shape != gradient.shape:
        raise RuntimeError(
            "this rank filter was traced without a gradient; trace it with an input that requires one"
        )
    return _add_at(gradient, indices), *[None] * 10


def _filter_batches(_: Any, dims: Sequence[Any], input: Tensor, with_indices: bool, *rest: Any) -> Any:
    footprint, sizes, origins, borders, *options = rest
    if dims[2] is not None:
        raise RuntimeError("vmap cannot map over a footprint")
    input = input.movedim(dims[0], 0)
    window = ([1, *sizes], [0, *origins], [_abi.BORDER_NEAREST, *borders])
    values, indices = _rank_filter(input, with_indices, footprint, *window, *options)
    if not with_indices:
        return (values, indices), (0, None)
    return (values, torch.where(indices < 0, -1, indices % max(input.shape[1:].numel(), 1))), (0, 0)


_rank_filter.register_fake(_empty_results)
_rank_filter.register_vmap(_filter_batches)
_rank_filter.register_autograd(
    _filter_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output[1])
)
_add_at.register_fake(lambda gradient, indices: gradient.new_empty(gradient.shape))
_add_at.register_autograd(
    lambda ctx, gradient: (_take(gradient, ctx.saved_tensors[0], 0.0), None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]),
)


def _filter(
    function: str,
    input: Tensor,
    rank: int | None,
    percentile: float | None,
    size: Integers | None,
    footprint: Any,
    out: Tensor | None,
    mode: Modes,
    cval: float,
    origin: Integers,
    axes: Integers | None,
    skip_nan: bool,
) -> Tensor:
    _arguments.check_tensor(function, "input", input)
    _arguments.check_bools(function, skip_nan=skip_nan)
    if input.dtype not in _calls.DTYPES:
        raise TypeError(f"{function}(): {input.dtype} is not supported; use bool, an integer or a real float")
    if footprint is not None and not isinstance(footprint, Tensor):
        footprint = torch.as_tensor(footprint, device="cpu")
    window = _window.read(
        input.ndim, size, None if footprint is None else footprint.shape, mode, origin, axes
    )
    if _abi.BORDER_CONSTANT not in window.borders:
        cval = 0
    cval = float(cval) if input.is_floating_point() else int(cval)
    arguments = (footprint, *window, rank, percentile, cval, skip_nan)
    if _ops.is_transformed() and input.is_floating_point():
        # An operator's own derivative serves only plain reverse mode.
        values, indices = _rank_filter(input.detach(), True, *arguments)
        values = _take(input, indices, values)
    else:
        values, _ = _rank_filter(input, input.requires_grad and torch.is_grad_enabled(), *arguments)
    result: Tensor = values if out is None else _arguments.write_out(function, (values,), (out,))[0]
    return result


def median_filter(
    input: Tensor,
    size: Integers | None = None,
    footprint: Any = None,
    out: Tensor | None = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Integers = 0,
    *,
    axes: Integers | None = None,
    skip_nan: bool = False,
) -> Tensor:
    """The median of the window around each element, as `scipy.ndimage.median_filter`.

    The modes are SciPy's: its "mirror" is what PyTorch calls "reflect". An even window gives its upper middle
    value. NaN ranks last, or with `skip_nan` takes no part. The gradient goes to the window's first element that
    holds the result.
    """
    return _filter(
        "median_filter", input, None, None, size, footprint, out, mode, cval, origin, axes, skip_nan
    )


def rank_filter(
    input: Tensor,
    rank: SupportsIndex,
    size: Integers | None = None,
    footprint: Any = None,
    out: Tensor | None = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Integers = 0,
    *,
    axes: Integers | None = None,
    skip_nan: bool = False,
) -> Tensor:
    """As `median_filter`, for any rank: 0 is the least and -1 the greatest.

    With `skip_nan` the rank is taken among a window's other values, in proportion.
    """
    rank = operator.index(rank)
    return _filter("rank_filter", input, rank, None, size, footprint, out, mode, cval, origin, axes, skip_nan)


def percentile_filter(
    input: Tensor,
    percentile: float,
    size: Integers | None = None,
    footprint: Any = None,
    out: Tensor | None = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Integers = 0,
    *,
    axes: Integers | None = None,
    skip_nan: bool = False,
) -> Tensor:
    """`rank_filter` with the rank floor(n * percentile / 100) of a window's n values, and at most n - 1."""
    options = (size, footprint, out, mode, cval, origin, axes, skip_nan)
    return _filter("percentile_filter", input, None, float(percentile), *options)
