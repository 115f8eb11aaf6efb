"""Selection on real tensors, and on fake ones. Both check their arguments with the same functions."""

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ferrostat import _abi
from ferrostat.torch._library import DTYPES, MAX_DIMS, PLANS, Plan, Shape, dense_strides, same_device
from ferrostat.torch._symbolic import require, same_shape

_INTERPOLATIONS = ("linear", "lower", "higher", "nearest", "midpoint")
_INDEX_DTYPES = (torch.int64, torch.int32)
# Up to this row length PyTorch has a quantile, whose position a float32 input rounds to float32.
_SINGLE_PRECISION_ROW = 1 << 24
# An output that was left out.
_ABSENT = (0,)

_c = _abi.library


def wrap_dim(dim: int, ndim: int) -> int:
    ndim = max(ndim, 1)
    if not -ndim <= dim < ndim:
        raise IndexError(
            f"Dimension out of range (expected to be in range of [{-ndim}, {ndim - 1}], but got {dim})"
        )
    return dim % ndim


def check_dtype(name: str, dtype: torch.dtype) -> None:
    if dtype not in DTYPES:
        raise NotImplementedError(f"{name}() takes real floats and integers of 8 to 64 bits, not {dtype}")


def _with_extent(shape: Sequence[int], dim: int, *extent: int) -> Shape:
    return (*shape[:dim], *extent, *shape[dim + 1 :])


def _reduced_shape(shape: Sequence[int], dim: int | None, keepdim: bool) -> Shape:
    if dim is None:
        return (1,) * len(shape) if keepdim else ()
    return _with_extent(shape, dim, 1) if keepdim else _with_extent(shape, dim)


def _three_dims(input: Tensor, dim: int) -> Tensor:
    """(outer, axis, inner), for a tensor with more dimensions than the library takes."""
    return input.reshape(math.prod(input.shape[:dim]), input.shape[dim], math.prod(input.shape[dim + 1 :]))


class _Selection(NamedTuple):
    plan: Plan
    shape: Shape
    strides: Shape


def topk_shape(shape: Sequence[int], dtype: torch.dtype, k: int, dim: int, index_dtype: torch.dtype) -> Shape:
    dim = wrap_dim(dim, len(shape))
    check_dtype("topk", dtype)
    require(
        (k >= 0) & (k <= shape[dim]),
        RuntimeError,
        lambda: f"selected index k out of range: k is {k}, and dimension {dim} has {shape[dim]}",
    )
    if index_dtype not in _INDEX_DTYPES:
        raise RuntimeError(f"topk(): index_dtype must be torch.int64 or torch.int32, but got {index_dtype}")
    return _with_extent(shape, dim, k)


def _check_lengths(lengths: Tensor, input: Tensor, dim: int) -> None:
    same_device("lengths", lengths.device, input.device)
    if lengths.dtype not in _INDEX_DTYPES:
        raise RuntimeError(f"topk(): lengths must be torch.int64 or torch.int32, but got {lengths.dtype}")
    rows = _with_extent(input.shape, dim % input.ndim)
    require(
        same_shape(lengths.shape, rows),
        RuntimeError,
        lambda: f"topk(): lengths must have shape {rows}, but got {tuple(lengths.shape)}",
    )


@functools.lru_cache(PLANS)
def _plan_topk(
    shape: Shape,
    strides: Shape,
    dtype: torch.dtype,
    device: torch.device,
    k: int,
    dim: int,
    largest: bool,
    ordered: bool,
    by_magnitude: bool,
    index_dtype: torch.dtype,
    length_dtype: torch.dtype | None,
) -> _Selection:
    result = topk_shape(shape, dtype, k, dim, index_dtype)
    flags = (
        (0 if largest else _abi.TOPK_SMALLEST)
        | (0 if ordered else _abi.TOPK_UNSORTED)
        | (_abi.TOPK_BY_MAGNITUDE if by_magnitude else 0)
        | (_abi.INDICES_I32 if index_dtype == torch.int32 else 0)
        | (_abi.TOPK_LENGTHS_I32 if length_dtype == torch.int32 else 0)
    )
    query = _c.ferrostat_topk_workspace
    plan = Plan(_abi.TopkDesc, query, shape, strides, dtype, device, flags=flags, k=k, axis=dim)
    return _Selection(plan, result, dense_strides(result))


def topk(
    input: Tensor,
    lengths: Tensor | None,
    k: int,
    dim: int,
    largest: bool,
    ordered: bool,
    by_magnitude: bool,
    index_dtype: torch.dtype,
    with_values: bool,
    with_indices: bool,
) -> tuple[Tensor, Tensor]:
    shape, dtype = input.shape, input.dtype
    if len(shape) > MAX_DIMS:
        result = topk_shape(shape, dtype, k, dim, index_dtype)
        flat = _three_dims(input, dim % len(shape))
        if lengths is not None:
            _check_lengths(lengths, input, dim)
            lengths = lengths.reshape(flat.shape[::2])
        options = (largest, ordered, by_magnitude, index_dtype, with_values, with_indices)
        values, indices = topk(flat, lengths, k, 1, *options)
        return values.resize_(result if with_values else 0), indices.resize_(result if with_indices else 0)
    length_dtype = None if lengths is None else lengths.dtype
    plan, result, strides = _plan_topk(
        shape, input.stride(), dtype, input.device, k, dim, largest, ordered, by_magnitude, index_dtype,
        length_dtype,
    )  # fmt: skip
    desc = plan.descriptor()
    if lengths is not None:
        _check_lengths(lengths, input, dim)
        lengths = lengths.contiguous()
        desc.lengths = lengths.data_ptr()
    empty = plan.allocator()
    values = empty(result, strides, dtype) if with_values else input.new_empty(_ABSENT)
    if with_indices:
        indices = empty(result, strides, index_dtype)
    else:
        indices = input.new_empty(_ABSENT, dtype=index_dtype)
    # An empty tensor's pointer is null, which leaves that output out.
    plan.run(_c.ferrostat_topk, desc, input.data_ptr(), values.data_ptr(), indices.data_ptr())
    return values, indices


def fake_topk(
    input: Tensor, lengths: Tensor | None, k: int, dim: int, *options: Any
) -> tuple[Tensor, Tensor]:
    index_dtype, with_values, with_indices = options[-3:]
    result = topk_shape(input.shape, input.dtype, k, dim, index_dtype)
    if lengths is not None:
        _check_lengths(lengths, input, dim)
    values = input.new_empty(result if with_values else _ABSENT)
    return values, input.new_empty(result if with_indices else _ABSENT, dtype=index_dtype)


def _ranked_shape(shape: Sequence[int], dtype: torch.dtype, k: int | None, dim: int, keepdim: bool) -> Shape:
    """The result of kthvalue, or of the median if `k` is None."""
    name = "median" if k is None else "kthvalue"
    dim = wrap_dim(dim, len(shape))
    check_dtype(name, dtype)
    require(
        shape[dim] != 0, IndexError, lambda: f"{name}(): Expected reduction dim {dim} to have non-zero size."
    )
    if k is not None:
        require(
            (k >= 1) & (k <= shape[dim]),
            RuntimeError,
            lambda: (
                f"kthvalue(): selected number k out of range for dimension {dim}: "
                f"k is {k}, and must be from 1 to {shape[dim]}"
            ),
        )
    return _reduced_shape(shape, dim, keepdim)


@functools.lru_cache(PLANS)
def _plan_ranked(
    shape: Shape,
    strides: Shape,
    dtype: torch.dtype,
    device: torch.device,
    k: int | None,
    dim: int,
    keepdim: bool,
    skip_nan: bool,
) -> _Selection:
    result = _ranked_shape(shape, dtype, k, dim, keepdim)
    tensor, axes = (shape, strides, dtype, device), 1 << dim % len(shape)
    if k is None:
        flags = _abi.SKIP_NAN if skip_nan else 0
        plan = Plan(_abi.MedianDesc, _c.ferrostat_median_workspace, *tensor, axes=axes, flags=flags)
    else:
        plan = Plan(_abi.KthvalueDesc, _c.ferrostat_kthvalue_workspace, *tensor, axes=axes, k=k)
    return _Selection(plan, result, dense_strides(result))


def kthvalue(
    input: Tensor, k: int | None, dim: int, keepdim: bool, skip_nan: bool = False
) -> tuple[Tensor, Tensor]:
    """The k-th value and its index, or the median's if `k` is None."""
    shape, dtype = input.shape, input.dtype
    if len(shape) > MAX_DIMS:
        result = _ranked_shape(shape, dtype, k, dim, keepdim)
        values, indices = kthvalue(_three_dims(input, dim % len(shape)), k, 1, False, skip_nan)
        return values.resize_(result), indices.resize_(result)
    plan, result, strides = _plan_ranked(
        shape, input.stride(), dtype, input.device, k, dim, keepdim, skip_nan
    )
    empty = plan.allocator()
    values, indices = empty(result, strides, dtype), empty(result, strides, torch.int64)
    function = _c.ferrostat_median if k is None else _c.ferrostat_kthvalue
    plan.run(function, plan.descriptor(), input.data_ptr(), values.data_ptr(), indices.data_ptr())
    return values, indices


def fake_kthvalue(input: Tensor, k: int | None, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    result = _ranked_shape(input.shape, input.dtype, k, dim, keepdim)
    return input.new_empty(result), input.new_empty(result, dtype=torch.int64)


def median(input: Tensor, dim: int, keepdim: bool, skip_nan: bool) -> tuple[Tensor, Tensor]:
    return kthvalue(input, None, dim, keepdim, skip_nan)


def fake_median(input: Tensor, dim: int, keepdim: bool, skip_nan: bool) -> tuple[Tensor, Tensor]:
    return fake_kthvalue(input, None, dim, keepdim)


@functools.lru_cache(PLANS)
def _plan_median_all(
    shape: Shape, strides: Shape, dtype: torch.dtype, device: torch.device, kept: int, skip_nan: bool
) -> _Selection:
    check_dtype("median", dtype)
    tensor, axes = (shape, strides, dtype, device), (1 << len(shape)) - (1 << kept)
    flags = _abi.SKIP_NAN if skip_nan else 0
    plan = Plan(_abi.MedianDesc, _c.ferrostat_median_workspace, *tensor, axes=axes, flags=flags)
    return _Selection(plan, tuple(shape[:kept]), dense_strides(shape[:kept]))


def median_all(input: Tensor, kept: int, skip_nan: bool) -> Tensor:
    """The median over all dimensions after the first `kept`, which are vmap's."""
    shape, dtype = input.shape, input.dtype
    if 0 in shape:
        check_dtype("median", dtype)
        return input.new_full(shape[:kept], math.nan if dtype.is_floating_point else torch.iinfo(dtype).min)
    # The library reads an empty set of axes as all of them.
    if len(shape) > MAX_DIMS or 0 < kept == len(shape):
        return median_all(input.reshape(math.prod(shape[:kept]), -1), 1, skip_nan).resize_(shape[:kept])
    plan, result, strides = _plan_median_all(shape, input.stride(), dtype, input.device, kept, skip_nan)
    values = plan.allocator()(result, strides, dtype)
    plan.run(_c.ferrostat_median, plan.descriptor(), input.data_ptr(), values.data_ptr(), None)
    return values


def fake_median_all(input: Tensor, kept: int, skip_nan: bool) -> Tensor:
    check_dtype("median", input.dtype)
    return input.new_empty(input.shape[:kept])


def quantile_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point else torch.float64


def position_dtype(dtype: torch.dtype, q_dtype: torch.dtype | None, n: int) -> torch.dtype:
    """The type that q * (n - 1) is rounded to. `q_dtype` is None for a Python number."""
    single = (q_dtype or dtype) == torch.float32 and n <= _SINGLE_PRECISION_ROW
    return torch.float32 if single else torch.float64


def check_quantile(dtype: torch.dtype, device: torch.device, q: Tensor | None, scalar: float) -> None:
    if q is None:
        if not 0 <= scalar <= 1:
            raise RuntimeError(f"quantile() q must be in the range [0, 1] but got {scalar}")
        return
    if q.ndim > 1:
        raise RuntimeError(f"quantile() q must be a scalar or 1D tensor, but has shape {tuple(q.shape)}")
    same_device("q", q.device, device)
    wide = (torch.float32, torch.float64)
    if dtype in wide and q.dtype != dtype:
        raise RuntimeError(f"quantile() q tensor must be same dtype as the input tensor, not {q.dtype}")
    if q.dtype not in (*wide, quantile_dtype(dtype)):
        raise RuntimeError(f"quantile() q tensor must be float32 or float64 for {dtype}, not {q.dtype}")


def check_interpolation(interpolation: str) -> None:
    if interpolation not in _INTERPOLATIONS:
        raise RuntimeError(
            "quantile() interpolation must be one of linear, lower, higher, midpoint or nearest, "
            f"but got {interpolation}"
        )


def _quantile_shape(
    shape: Sequence[int],
    dtype: torch.dtype,
    q_shape: Sequence[int],
    dim: int | None,
    keepdim: bool,
    interpolation: str,
) -> Shape:
    dim = None if dim is None else wrap_dim(dim, len(shape))
    check_dtype("quantile", dtype)
    check_interpolation(interpolation)
    require(math.prod(shape) != 0, RuntimeError, lambda: "quantile() input tensor must be non-empty")
    return (*q_shape, *_reduced_shape(shape, dim, keepdim))


@functools.lru_cache(PLANS)
def _plan_quantile(
    shape: Shape,
    strides: Shape,
    dtype: torch.dtype,
    device: torch.device,
    q_shape: Shape,
    q_dtype: torch.dtype | None,
    dim: int | None,
    keepdim: bool,
    interpolation: str,
    skip_nan: bool,
) -> _Selection:
    result = _quantile_shape(shape, dtype, q_shape, dim, keepdim, interpolation)
    n = math.prod(shape) if dim is None else shape[dim]
    plan = Plan(
        _abi.QuantileDesc,
        _c.ferrostat_quantile_workspace,
        *(shape, strides, dtype, device),
        flags=_abi.SKIP_NAN if skip_nan else 0,
        axes=0 if dim is None else 1 << dim % len(shape),
        # One past the library's limit is refused, where a larger count could wrap around.
        q_count=min(math.prod(q_shape), (1 << 24) + 1),
        q_dtype=DTYPES[q_dtype or position_dtype(dtype, None, n)],
        q_memory=_abi.MEMORY_CUDA if q_dtype and device.type == "cuda" else _abi.MEMORY_HOST,
        interpolation=getattr(_abi, f"INTERPOLATION_{interpolation.upper()}"),
    )
    return _Selection(plan, result, dense_strides(result))


def quantile(
    input: Tensor,
    q: Tensor | None,
    scalar: float,
    dim: int | None,
    keepdim: bool,
    interpolation: str,
    skip_nan: bool,
) -> Tensor:
    """Quantiles at `q`, or at `scalar` if `q` is None."""
    shape, dtype, device = input.shape, input.dtype, input.device
    check_quantile(dtype, device, q, scalar)
    q_shape = () if q is None else q.shape
    if len(shape) > MAX_DIMS:
        result = _quantile_shape(shape, dtype, q_shape, dim, keepdim, interpolation)
        flat = input.reshape(1, -1) if dim is None else _three_dims(input, dim % len(shape))
        return quantile(flat, q, scalar, 1, False, interpolation, skip_nan).resize_(result)
    if q is not None:
        q = q.contiguous() if q.itemsize > 2 else q.double()
    q_dtype = None if q is None else q.dtype
    plan, result, strides = _plan_quantile(
        shape, input.stride(), dtype, device, q_shape, q_dtype, dim, keepdim, interpolation, skip_nan
    )
    desc = plan.descriptor()
    number = ctypes.c_float if desc.q_dtype == _abi.F32 else ctypes.c_double
    q_pointer = ctypes.byref(number(scalar)) if q is None else q.data_ptr()
    values = plan.allocator()(result, strides, quantile_dtype(dtype))
    plan.run(_c.ferrostat_quantile, desc, input.data_ptr(), q_pointer, values.data_ptr())
    return values


def fake_quantile(
    input: Tensor,
    q: Tensor | None,
    scalar: float,
    dim: int | None,
    keepdim: bool,
    interpolation: str,
    skip_nan: bool,
) -> Tensor:
    check_quantile(input.dtype, input.device, q, scalar)
    result = _quantile_shape(
        input.shape, input.dtype, () if q is None else q.shape, dim, keepdim, interpolation
    )
    return input.new_empty(result, dtype=quantile_dtype(input.dtype))
