"""The compiled operators, with what tracers and vmap need of them. None has a derivative."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ferrostat import _abi
from ferrostat.torch import _twins

if torch.__version__ < "2.10":
    raise ImportError(f"ferrostat.torch needs PyTorch 2.10 or later, but this is {torch.__version__}")
_twins.spend_the_override_warning()
if _abi.library.ferrostat_torch_register():
    raise ImportError(f"ferrostat: {_abi.last_error()}")

# For the operators that Python defines.
in_python: Any = torch.library.Library("ferrostat", "FRAGMENT")  # type: ignore[no-untyped-call]

MaybeTensor = Tensor | None
Dims = Sequence[int | None]

# Flags of `topk`, beside the C ABI's. Such a result is empty.
WITHOUT_VALUES, WITHOUT_INDICES = 1 << 30, 1 << 29
# A norm's `mode` is the C ABI's flags, with the activation in these bits.
ACTIVATION_BITS = 0xFF
# What `norm_backward` returns, as the bits of `wanted`.
GRAD_INPUT, GRAD_WEIGHT, GRAD_BIAS, GRAD_RESIDUAL, RECORD = 1, 2, 4, 8, 16

topk = torch.ops.ferrostat.topk.default
kthvalue = torch.ops.ferrostat.kthvalue.default
median = torch.ops.ferrostat.median.default
median_of_all = torch.ops.ferrostat.median_of_all.default
quantile = torch.ops.ferrostat.quantile.default
quantile_neighbours = torch.ops.ferrostat.quantile_neighbours.default
norm = torch.ops.ferrostat.norm.default
norm_update = torch.ops.ferrostat.norm_update.default
norm_statistics = torch.ops.ferrostat.norm_statistics.default
norm_backward = torch.ops.ferrostat.norm_backward.default


def is_transformed() -> bool:
    """Whether torch.func or forward-mode AD is at work. An autograd function is wrong where they nest."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_recorded() -> bool:
    """Whether a program is being made that will run without this package's autograd functions."""
    # `torch.compiler.is_exporting()` is true under `torch.compile` as well.
    return torch.compiler._is_exporting_flag or torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]


def has_bits(mode: int) -> bool:
    """Whether the activation, after a residual, leaves one bit of each value for the backward pass."""
    return _abi.ACTIVATION_RELU <= mode & ACTIVATION_BITS <= _abi.ACTIVATION_LEAKY_RELU


def wrap_dim(dim: int, ndim: int) -> int:
    ndim = max(ndim, 1)
    if not -ndim <= dim < ndim:
        raise IndexError(
            f"Dimension out of range (expected to be in range of [{-ndim}, {ndim - 1}], but got {dim})"
        )
    return dim % ndim


def _fake(op: Any) -> Callable[[Any], Any]:
    """Registers what the operator does for fake tensors, and for any call with a meta tensor."""

    def register(function: Any) -> Any:
        def checked(*arguments: Any) -> Any:
            for name, given in zip(op._schema.arguments, arguments, strict=True):
                if isinstance(given, Tensor) and given.device != arguments[0].device:
                    raise RuntimeError(
                        f"Expected all tensors to be on the same device, but {name.name} is on {given.device} "
                        f"and the input is on {arguments[0].device}"
                    )
            return function(*arguments)

        torch.library.register_fake(op, checked)
        return function

    return register


def _reduced(input: Tensor, dim: int | None, *extent: int) -> list[int]:
    """The input's shape, with `extent` or nothing in place of `dim`, or of every dimension."""
    axis = None if dim is None else wrap_dim(dim, input.ndim)
    return [n for i, own in enumerate(input.shape) for n in (extent if axis in (i, None) else (own,))]


@_fake(topk)
def _(input: Tensor, lengths: MaybeTensor, k: int, dim: int, flags: int) -> Any:
    shape = _reduced(input, dim, k)
    index_dtype = torch.int32 if flags & _abi.INDICES_I32 else torch.int64
    values = input.new_empty([0] if flags & WITHOUT_VALUES else shape)
    return values, input.new_empty([0] if flags & WITHOUT_INDICES else shape, dtype=index_dtype)


@_fake(median)
def _fake_median(input: Tensor, dim: int, keepdim: bool, skip_nan: bool = False) -> Any:
    shape = _reduced(input, dim, *[1] * keepdim)
    return input.new_empty(shape), input.new_empty(shape, dtype=torch.int64)


_fake(kthvalue)(lambda input, k, dim, keepdim: _fake_median(input, dim, keepdim))
_fake(median_of_all)(lambda input, skip_nan: input.new_empty(()))


@_fake(quantile)
def _fake_quantile(
    input: Tensor, q: MaybeTensor, scalar: float, dim: int | None, keepdim: bool, *_: Any
) -> Any:
    shape = [*(() if q is None else q.shape), *_reduced(input, dim, *[1] * keepdim)]
    return input.new_empty(shape, dtype=input.dtype if input.is_floating_point() else torch.float64)


@_fake(quantile_neighbours)
def _(*arguments: Any) -> Any:
    values = _fake_quantile(*arguments)
    neighbours = values.new_empty((2, *values.shape), dtype=torch.int64)
    return values, neighbours, torch.empty_like(neighbours, dtype=torch.float64)


def _result_like(input: Tensor) -> Tensor:
    """On the CPU a result is channels-last or contiguous, as in PyTorch."""
    # This takes long to import, and is there already wherever a tensor is fake.
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    result, layout = (
        torch.empty_like(input),
        {4: torch.channels_last, 5: torch.channels_last_3d}.get(input.ndim),
    )
    if input.is_cuda:
        return result
    steps = zip(
        input.shape, result.stride(), torch.empty_like(input, memory_format=layout).stride(), strict=True
    )
    is_last = layout is not None and all(guard_or_false((n == 1) | (a == b)) for n, a, b in steps)
    return result if is_last else input.new_empty(input.shape)


def _fake_norm(input: Tensor, weight: Any, bias: Any, residual: MaybeTensor, *rest: Any) -> Any:
    mode, lanes = rest[5], 16 // input.itemsize
    by_sample = mode & _abi.BATCHNORM_INSTANCE and not mode & _abi.BATCHNORM_EVAL
    saved = input.new_empty((2, input.shape[1] * (input.shape[0] if by_sample else 1)), dtype=torch.float64)
    if residual is None or not has_bits(mode):
        return _result_like(input), saved, None
    return (
        _result_like(input),
        saved,
        input.new_empty((input.numel() + lanes - 1) // lanes, dtype=torch.uint8),
    )


_fake(norm)(_fake_norm)
_fake(norm_update)(_fake_norm)


@_fake(norm_statistics)
def _fake_record(input: Tensor, mask: MaybeTensor = None) -> Tensor:
    return input.new_empty(1 + 2 * input.shape[1], dtype=torch.int64)


@_fake(norm_backward)
def _(input: Tensor, weight: MaybeTensor, bias: MaybeTensor, *rest: Any) -> Any:
    given = weight if bias is None else bias
    dtype = torch.promote_types(input.dtype, torch.float32) if given is None else given.dtype
    vectors = [input.new_empty(input.shape[1], dtype=dtype) for _ in range(2)]
    results = (_result_like(input), *vectors, _result_like(input), _fake_record(input))
    return tuple(result if rest[-1] >> i & 1 else None for i, result in enumerate(results))


_vmap: Callable[[Any], Callable[[Any], Any]] = torch.library.register_vmap


def _batch_first(info: Any, tensor: Tensor, dim: int | None) -> Tensor:
    return tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def _as_rows(info: Any, input: Tensor, batch_dim: int | None, dim: int | None) -> tuple[Tensor, int]:
    """The input with vmap's dimension in front, and the dimension to select along."""
    input = _batch_first(info, input, batch_dim)
    return (input.unsqueeze(-1).flatten(1), 1) if dim is None else (input, wrap_dim(dim, input.ndim - 1) + 1)


def one_by_one(op: Any, info: Any, dims: Dims, arguments: Sequence[Any]) -> list[Any]:
    pairs = list(zip(arguments, dims, strict=True))
    return [op(*(a if dim is None else a.select(dim, i) for a, dim in pairs)) for i in range(info.batch_size)]


@_vmap(topk)
def _(info: Any, dims: Dims, input: Tensor, lengths: MaybeTensor, k: int, dim: int, flags: int) -> Any:
    input, dim = _as_rows(info, input, dims[0], dim)
    lengths = None if lengths is None else _batch_first(info, lengths, dims[1])
    out_dims = tuple(None if flags & without else 0 for without in (WITHOUT_VALUES, WITHOUT_INDICES))
    return topk(input, lengths, k, dim, flags), out_dims


@_vmap(kthvalue)
def _(info: Any, dims: Dims, input: Tensor, k: int, dim: int, keepdim: bool) -> Any:
    input, dim = _as_rows(info, input, dims[0], dim)
    return kthvalue(input, k, dim, keepdim), (0, 0)


@_vmap(median)
def _(info: Any, dims: Dims, input: Tensor, dim: int, keepdim: bool, skip_nan: bool) -> Any:
    return median(*_as_rows(info, input, dims[0], dim), keepdim, skip_nan), (0, 0)


@_vmap(median_of_all)
def _(info: Any, dims: Dims, input: Tensor, skip_nan: bool) -> Any:
    if input.numel() == 0:
        return median_of_all(input, skip_nan), None
    return median(*_as_rows(info, input, dims[0], None), False, skip_nan)[0], 0


def _batched_quantile(op: Any, info: Any, dims: Dims, arguments: Sequence[Any]) -> tuple[list[Tensor], int]:
    """The results of `op`, and the place of vmap's dimension among those of the values, from the last."""

    def listed(results: Any) -> list[Tensor]:
        return [results] if isinstance(results, Tensor) else list(results)

    if dims[1] is not None:
        samples = [listed(results) for results in one_by_one(op, info, dims, arguments)]
        return [torch.stack(results, -1) for results in zip(*samples, strict=True)], 1
    input, q, scalar, dim, keepdim, *options = arguments
    rows, row_dim = _as_rows(info, input, dims[0], dim)
    results = listed(op(rows, q, scalar, row_dim, keepdim and dim is not None, *options))
    if keepdim and dim is None:
        results = [result.reshape(*result.shape, *[1] * (input.ndim - 1)) for result in results]
    return results, results[0].ndim - (0 if q is None else q.ndim)


@_vmap(quantile)
def _(info: Any, dims: Dims, *arguments: Any) -> Any:
    (values,), place = _batched_quantile(quantile, info, dims, arguments)
    return values, values.ndim - place


@_vmap(quantile_neighbours)
def _(info: Any, dims: Dims, *arguments: Any) -> Any:
    results, place = _batched_quantile(quantile_neighbours, info, dims, arguments)
    return tuple(results), tuple(result.ndim - place for result in results)


@_vmap(norm)
def _(info: Any, dims: Dims, *arguments: Any) -> Any:
    if any(buffer is not None and dim is None for buffer, dim in zip(arguments[5:8], dims[5:8], strict=True)):
        raise RuntimeError(
            "Under vmap, batch_norm cannot update running buffers that are not batched. Batch them, "
            "use eval mode, or set track_running_stats=False"
        )
    outputs, saved, _ = zip(*one_by_one(norm, info, dims, arguments), strict=True)
    return (torch.stack(outputs), torch.stack(saved), None), (0, 0, None)
