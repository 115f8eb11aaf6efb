"""The operators of selection by segment, with what tracers and vmap need of them. Only `spread` has a derivative."""

import ctypes
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ferrostat import _abi
from ferrostat.torch import _calls, _ops
from ferrostat.torch._arguments import check_storage
from ferrostat.torch._ops import Dims, MaybeTensor

Pair = tuple[Tensor, Tensor]
Fill = int | float | None

_MOST_DIMENSIONS = 8


def _define(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = _ops.in_python.define(schema)
    for device in ("CPU", "CUDA"):
        _ops.in_python.impl(name, kernel, device)
    torch.library.register_fake(f"ferrostat::{name}", fake)
    return getattr(torch.ops.ferrostat, name).default


def _require(condition: Any, message: Callable[[], str]) -> None:
    """Raises `ValueError`. The condition may be symbolic, and known only when a graph runs."""
    if condition is not True:
        torch._check_value(condition, message)  # type: ignore[no-untyped-call]


def _check_offsets(input: Tensor, offsets: Tensor) -> None:
    if offsets.device != input.device:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but offsets is on {offsets.device} "
            f"and the input is on {input.device}"
        )
    if offsets.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"offsets has dtype {offsets.dtype}; use torch.int64 or torch.int32")
    if offsets.ndim != 1:
        raise ValueError(f"offsets has shape {tuple(offsets.shape)}; it must have one dimension")
    _require(offsets.shape[0] > 0, lambda: "offsets is empty; it needs one more value than segments")


# Making a descriptor and sizing its workspace take longer than a small call's kernels.
_describe = functools.lru_cache(256)(_calls.describe)


def _select(
    name: str, kind: Any, operands: Pair, flags: int, results: Pair, *q: int | None, **fields: Any
) -> Pair:
    input, offsets = operands
    if input.ndim > _MOST_DIMENSIONS:
        check_storage(input=input)
        input = input.flatten(1)
    flags |= _abi.OFFSETS_I32 * (offsets.dtype == torch.int32)
    described = _describe(name, kind, _calls.layout(input), flags, segments=offsets.shape[0] - 1, **fields)
    offsets = _calls.dense("offsets", offsets)
    _calls.call(described, input, offsets.data_ptr(), *q, *map(_calls.address, results))
    return results


@functools.lru_cache(64, typed=True)
def _element(value: float, sign: float, dtype: torch.dtype) -> bytes:
    """The sign tells the zeros apart for the cache."""
    if dtype.is_floating_point:
        return _calls.host_bytes(torch.tensor(value, dtype=torch.float64, device="cpu").to(dtype))
    limits = torch.iinfo(dtype)
    if not limits.min <= value <= limits.max or value != int(value):
        raise ValueError(f"fill_value is {value}, which the result's {dtype} cannot hold")
    return _calls.host_bytes(torch.tensor(int(value), dtype=dtype, device="cpu"))


def _fill_bytes(fill: Fill, dtype: torch.dtype) -> bytes | None:
    return None if fill is None else _element(fill, math.copysign(1, fill), dtype)


def _empty_topk(input: Tensor, offsets: Tensor, k: int, flags: int) -> Pair:
    _check_offsets(input, offsets)
    _require(k >= 0, lambda: f"k is {k}; it cannot be negative")
    shape = (offsets.shape[0] - 1, k, *input.shape[1:])
    return input.new_empty(shape), input.new_empty(shape, dtype=torch.int64)


def _topk(input: Tensor, offsets: Tensor, k: int, flags: int) -> Pair:
    results = _empty_topk(input, offsets, k, flags)
    return _select("segment_topk", _abi.SegmentTopkDesc, (input, offsets), flags, results, k=k)


def _empty_median(input: Tensor, offsets: Tensor, flags: int, fill: Fill) -> Pair:
    _check_offsets(input, offsets)
    shape = (offsets.shape[0] - 1, *input.shape[1:])
    return input.new_empty(shape), input.new_empty(shape, dtype=torch.int64)


def _median(input: Tensor, offsets: Tensor, flags: int, fill: Fill) -> Pair:
    results, filler = _empty_median(input, offsets, flags, fill), _fill_bytes(fill, input.dtype)
    return _select("segment_median", _abi.SegmentMedianDesc, (input, offsets), flags, results, fill=filler)


def _empty_quantile(
    input: Tensor, offsets: Tensor, q: MaybeTensor, scalar: float, interpolation: int, flags: int, fill: Fill
) -> Pair:
    """There are indices only with QUANTILE_ELEMENTS."""
    _check_offsets(input, offsets)
    if q is not None and q.device != input.device:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but q is on {q.device} "
            f"and the input is on {input.device}"
        )
    shape = (*(() if q is None else q.shape), offsets.shape[0] - 1, *input.shape[1:])
    if flags & _abi.QUANTILE_ELEMENTS:
        return input.new_empty(shape), input.new_empty(shape, dtype=torch.int64)
    dtype = input.dtype if input.is_floating_point() else torch.float64
    return input.new_empty(shape, dtype=dtype), input.new_empty([0], dtype=torch.int64)


def _quantile(
    input: Tensor, offsets: Tensor, q: MaybeTensor, scalar: float, interpolation: int, flags: int, fill: Fill
) -> Pair:
    results = _empty_quantile(input, offsets, q, scalar, interpolation, flags, fill)
    is_single = (input if q is None else q).dtype == torch.float32
    number = (ctypes.c_float if is_single else ctypes.c_double)(scalar)
    if q is not None:
        q = _calls.dense("q", q).to(torch.float32 if is_single else torch.float64)
    fields = {
        "fill": _fill_bytes(fill, results[0].dtype),
        # A count that does not fit is past the library's limit.
        "q_count": 1 if q is None else min(q.numel(), 2**31 - 1),
        "q_dtype": _abi.F32 if is_single else _abi.F64,
        "q_memory": _abi.MEMORY_CUDA if q is not None and q.is_cuda else _abi.MEMORY_HOST,
        "interpolation": interpolation,
    }
    at = ctypes.addressof(number) if q is None else _calls.address(q)
    return _select(
        "segment_quantile", _abi.SegmentQuantileDesc, (input, offsets), flags, results, at, **fields
    )


def _check_index(index: Tensor, length: int, segments: int) -> None:
    _require(
        index.shape[0] == length,
        lambda: f"index has {index.shape[0]} values, but the input's first dimension has {length}",
    )
    _require(segments >= 0, lambda: f"segments is {segments}; it cannot be negative")


def _empty_order(index: Tensor, length: int, segments: int) -> Pair:
    _check_index(index, length, segments)
    return index.new_empty(index.shape, dtype=torch.int64), index.new_empty(segments + 1, dtype=torch.int64)


def _order(index: Tensor, length: int, segments: int) -> Pair:
    """The positions in a stable order by index, and each segment's offset in it. Indices out of range are in none."""
    _check_index(index, length, segments)
    check_storage(index=index)
    if index.is_cpu and index.numel():
        for value in map(int, index.aminmax()):
            if not 0 <= value < segments:
                raise IndexError(f"index holds {value}, which is out of range for {segments} segments")
    # A radix sort's time goes with the width of its keys.
    dtype = torch.int16 if segments < 2**15 else torch.int32 if segments < 2**31 else torch.int64
    keys, order = index.clamp(-1, min(segments, torch.iinfo(index.dtype).max)).to(dtype).sort(stable=True)
    firsts = torch.arange(segments + 1, device=index.device).to(dtype)
    return order, torch.searchsorted(keys, firsts)


def places(indices: Tensor, features: int) -> Tensor:
    """Where indices along the first axis lead in the flat input, as a matrix with a column for each feature."""
    return indices.reshape(-1, features) * features + torch.arange(features, device=indices.device)


def take(input: Tensor, indices: Tensor) -> Tensor:
    """The elements that the indices name along the first axis, and 0 for -1."""
    if input.numel() == 0:
        return input.sum().expand(indices.shape).clone()
    taken = input.reshape(-1)[places(indices, math.prod(input.shape[1:]))]
    return taken.view(indices.shape).where(indices >= 0, 0)


def _spread(values: Tensor, indices: Tensor, shape: list[int], repeats: bool) -> Tensor:
    """The derivative of `take`. It adds in a fixed order, and is an operator so that no compiler makes it atomics."""
    size, features = math.prod(shape), math.prod(shape[1:])
    if size == 0:
        return values.new_zeros(shape)
    targets, values = places(indices, features).flatten(), values.flatten()
    if not repeats:
        # Padding has negative places, which lie past the end.
        result = values.new_zeros(size + features).index_put_((targets,), values)
        return result[:size].view(shape)
    # Padding adds 0 all over the result. One place for all of it would be a long serial sum.
    shares = values.where(targets >= 0, 0).to(torch.promote_types(values.dtype, torch.float32))
    targets = targets.where(targets >= 0, torch.arange(len(targets), device=targets.device) % size)
    sums = shares.new_zeros(size)
    # On a GPU the first sorts by index, and on the CPU the second is serial.
    if values.is_cuda:
        sums.index_put_((targets,), shares, accumulate=True)
    else:
        sums.index_add_(0, targets, shares)
    return sums.to(values.dtype).view(shape)


topk = _define(
    "segment_topk(Tensor input, Tensor offsets, SymInt k, int flags) -> (Tensor, Tensor)", _topk, _empty_topk
)
median = _define(
    "segment_median(Tensor input, Tensor offsets, int flags, Scalar? fill) -> (Tensor, Tensor)",
    _median,
    _empty_median,
)
quantile = _define(
    "segment_quantile(Tensor input, Tensor offsets, Tensor? q, float scalar, int interpolation, int flags, "
    "Scalar? fill) -> (Tensor, Tensor)",
    _quantile,
    _empty_quantile,
)
order = _define(
    "segment_order(Tensor index, SymInt length, SymInt segments) -> (Tensor, Tensor)", _order, _empty_order
)
spread = _define(
    "segment_spread(Tensor values, Tensor indices, SymInt[] shape, bool repeats) -> Tensor",
    _spread,
    lambda values, indices, shape, repeats: values.new_empty(shape),
)
torch.library.register_autograd(
    spread,
    lambda ctx, gradient: (take(gradient, ctx.saved_tensors[0]), None, None, None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]),
)


def _register_vmap(op: Any, takes_features: bool) -> None:
    """A batch of inputs is one more axis of features. Any other batch is a call for each sample."""

    def batched(info: Any, dims: Dims, input: Tensor, *others: Any) -> Any:
        if takes_features and dims[0] is not None and all(dim is None for dim in dims[1:]):
            values, indices = op(input.movedim(dims[0], -1), *others)
            last = values.ndim - 1
            return (values, indices), (last, last if indices.shape == values.shape else None)
        samples = _ops.one_by_one(op, info, dims, (input, *others))
        return tuple(torch.stack(results) for results in zip(*samples, strict=True)), (0, 0)

    torch.library.register_vmap(op, batched)


for _op in (topk, median, quantile, order):
    _register_vmap(_op, _op is not order)
