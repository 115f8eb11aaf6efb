"""One call of batchnorm or instance norm, with its derivatives, wherever it is made."""

from typing import Any

import torch
from torch import Tensor, distributed
from torch.autograd import Function
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling
from torch.nn import functional

from ferrostat._abi import ACTIVATION_LEAKY_RELU, BATCHNORM_CUMULATIVE, BATCHNORM_EVAL, BATCHNORM_INSTANCE
from ferrostat.torch import _node, _ops
from ferrostat.torch import _norm_formula as formula
from ferrostat.torch._arguments import check_storage, check_tensor, expanded
from ferrostat.torch._ops import ACTIVATION_BITS, MaybeTensor, is_recorded, is_transformed

# The process group whose statistics are shared, in a tuple since None means all ranks. Empty for one process.
Ranks = tuple[Any, ...]

# PyTorch is retiring the second name.
_ALL_GATHER = "all_gather_single" if hasattr(distributed, "all_gather_single") else "all_gather_into_tensor"


def all_gather(vector: Tensor, group: Any) -> Tensor:
    """Every rank's vector, as the rows of a matrix."""
    ranks = distributed.get_world_size(group)
    gathered = vector.new_empty(ranks * vector.shape[0])
    getattr(distributed, _ALL_GATHER)(gathered, vector, group=group)
    return gathered.view(ranks, vector.shape[0])


def _laid_out(input: Tensor, strides: tuple[int, ...]) -> Tensor:
    """The bits follow the input's order in memory, which saved-tensor hooks may have changed."""
    if is_compiling() or input.stride() == strides:
        return input
    order = sorted(range(input.ndim), key=lambda dim: -strides[dim])
    return input.permute(order).contiguous().permute([order.index(dim) for dim in range(input.ndim)])


def _differentiable_backward(ctx: Any, gradient: Tensor) -> list[MaybeTensor]:
    *operands, mask, saved, bits = ctx.saved_tensors
    mode, slope, eps, strides, _ = ctx.options
    if bits is not None:
        # The residual's gradient under a gradient of ones is the gate's slope.
        input = _laid_out(operands[0].detach(), strides)
        given = (input, None, None, None, mask, torch.ones_like(input), saved, bits, None)
        slopes = _ops.norm_backward(*given, mode, slope, _ops.GRAD_RESIDUAL)[3]
        gradient, mode = gradient.where(slopes != 0, 0) * slopes, mode & ~ACTIVATION_BITS
    statistics = (saved[0], saved[1]) if mode & BATCHNORM_EVAL else None
    return formula.gradients(operands, mask, statistics, gradient, ctx.needs_input_grad[:4], mode, slope, eps)


class _Normalise(Function):
    """`rest` is the operator's arguments from the mask on. Autograd pays for each argument that it sees."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: MaybeTensor,
        bias: MaybeTensor,
        residual: MaybeTensor,
        rest: tuple[Any, ...],
        ranks: Ranks,
        is_pure: bool,
    ) -> Any:
        mask, _, _, _, _, mode, slope, _, eps = rest
        op = _ops.norm if is_pure or mode & BATCHNORM_EVAL else _ops.norm_update
        output, saved, bits = op(input, weight, bias, residual, *rest)
        activation = mode & ACTIVATION_BITS
        is_linear = mode & BATCHNORM_EVAL and not activation and (weight is None or not weight.requires_grad)
        ctx.save_for_backward(
            None if is_linear else input,
            weight,
            bias if activation and bits is None else None,
            residual if activation > ACTIVATION_LEAKY_RELU else None,
            mask,
            saved,
            bits,
        )
        ctx.options = (mode, slope, eps, None if bits is None or is_pure else input.stride(), ranks)
        if not is_pure:
            return output
        ctx.mark_non_differentiable(saved)
        return output, saved

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: MaybeTensor = None) -> Any:
        mode, slope, _eps, strides, ranks = ctx.options
        if torch.is_grad_enabled() or is_transformed():
            if ranks:
                raise NotImplementedError("SyncBatchNorm has no double backward; leave create_graph off")
            return *_differentiable_backward(ctx, gradient), None, None, None
        input, weight, bias, residual, mask, saved, bits = ctx.saved_tensors
        if strides is not None:
            input = _laid_out(input, strides)
        needs = ctx.needs_input_grad
        # With nothing after the sum, the residual's gradient is the output's.
        shares = needs[3] and not mode & ACTIVATION_BITS and mask is None
        of_tensors = (_ops.GRAD_INPUT if needs[0] else 0) | (
            _ops.GRAD_RESIDUAL if needs[3] and not shares else 0
        )
        of_vectors = (_ops.GRAD_WEIGHT if needs[1] else 0) | (_ops.GRAD_BIAS if needs[2] else 0)
        operands = (gradient if input is None else input, weight, bias, residual, mask, gradient, saved, bits)
        if ranks:
            vectors = _ops.norm_backward(*operands, None, mode, slope, of_vectors | _ops.RECORD)
            # Another rank may need this record even if this one, perhaps empty, needs no gradient.
            tensors = _ops.norm_backward(*operands, all_gather(vectors[4], ranks[0]), mode, slope, of_tensors)
        else:
            tensors = vectors = _ops.norm_backward(*operands, None, mode, slope, of_tensors | of_vectors)
        return tensors[0], vectors[1], vectors[2], gradient if shares else tensors[3], None, None, None


# Function's own `apply` first spends microseconds on torch.func, which never gets here.
apply: Any = super(Function, _Normalise).apply


def _broadcast(input: Tensor, residual: MaybeTensor, mask: MaybeTensor) -> tuple[MaybeTensor, MaybeTensor]:
    """The residual and the mask as the operators take them."""
    if input.ndim < 2:
        raise RuntimeError(f"batch_norm needs an input of shape (N, C, ...), but got {tuple(input.shape)}")
    if residual is not None:
        check_tensor("batch_norm", "residual", residual)
        if residual.dtype != input.dtype and torch.is_autocast_enabled(input.device.type):
            check_storage(residual=residual)
            residual = residual.to(input.dtype)
        residual = expanded("residual", residual, input.shape)
    if mask is not None:
        check_tensor("batch_norm", "mask", mask)
        batch, _, *positions = input.shape
        if 0 < mask.ndim < input.ndim - 1:
            raise RuntimeError(
                f"mask of shape {tuple(mask.shape)} has too few dimensions to be clear. Give it the shape "
                f"{(batch, *positions)} or {(batch, 1, *positions)}, with 1 wherever it repeats"
            )
        if mask.ndim < input.ndim:
            mask = expanded("mask", mask, (batch, *positions)).unsqueeze(1)
        else:
            mask = expanded("mask", mask, (batch, 1, *positions))
    return residual, mask


def _pure(input: Tensor, weight: Any, bias: Any, residual: Any, *given: Any, ranks: Ranks = ()) -> Any:
    mask, mean, variance, records, mode, slope, eps = given
    rest = (mask, mean, variance, None, records, mode, slope, 0.0, eps)
    return _Normalise.apply(input, weight, bias, residual, rest, ranks, True)  # type: ignore[no-untyped-call]


# Under activation checkpointing, the compiler would not run again an autograd function that Dynamo has traced.
_ops.in_python.define(
    "norm_with_derivatives(Tensor input, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? mask,"
    " Tensor? running_mean, Tensor? running_var, Tensor? records, int flags, float slope, float eps)"
    " -> (Tensor, Tensor)"
)
_ops.in_python.impl("norm_with_derivatives", _pure, "CompositeImplicitAutograd")


def in_graph(
    input: Tensor, weight: Any, bias: Any, residual: Any, rest: tuple[Any, ...], ranks: Ranks
) -> Any:
    """For a compiler, which may run the operator again in the backward pass, when the running buffers have
    moved on. So in training the operator does not see them."""
    mask, mean, variance, _, records, mode, slope, _, eps = rest
    running = (mean, variance) if mode & BATCHNORM_EVAL else (None, None)
    arguments = (
        input,
        weight,
        bias,
        residual,
        mask,
        *running,
        records,
        mode & ~BATCHNORM_CUMULATIVE,
        slope,
        eps,
    )
    output, saved = (
        _pure(*arguments, ranks=ranks) if ranks else torch.ops.ferrostat.norm_with_derivatives(*arguments)
    )
    if not mode & BATCHNORM_EVAL:
        formula.update(input, saved, rest)
    return output


def _by_formula(input: Tensor, weight: Any, bias: Any, residual: Any, rest: tuple[Any, ...]) -> Tensor:
    mask, mean, variance, counter, _, mode, slope, _, eps = rest
    check_storage(input=input, weight=weight, bias=bias, residual=residual, mask=mask)
    statistics = None
    if mode & BATCHNORM_EVAL:
        check_storage(running_mean=mean, running_var=variance)
        statistics = (mean, (variance.to(torch.promote_types(variance.dtype, torch.float32)) + eps).rsqrt())
    elif mean is not None or counter is not None:
        arguments = (input.detach(), None, None, None, rest)
        if is_compiling() or is_recorded():
            pure = (mask, None, None, None, None, mode & BATCHNORM_INSTANCE, 0.0, 0.0, eps)
            formula.update(input, _ops.norm(*arguments[:4], *pure)[1], rest)
        else:
            # Like aten's, this operator does not say that it writes, and so may write what a transform has captured.
            _ops.norm(*arguments[:4], *rest)
    return formula.normalised(input, weight, bias, residual, mask, statistics, mode, slope, eps)


def _by_standard_operators(
    input: Tensor, weight: Any, bias: Any, residual: Any, rest: tuple[Any, ...]
) -> Tensor:
    _, mean, variance, counter, _, mode, slope, momentum, eps = rest
    if counter is not None:
        counter.add_(1)
        momentum = 1 / float(counter) if mode & BATCHNORM_CUMULATIVE else momentum
    stock = functional.instance_norm if mode & BATCHNORM_INSTANCE else functional.batch_norm
    output = stock(input, mean, variance, weight, bias, not mode & BATCHNORM_EVAL, momentum, eps)
    return formula.activate(output if residual is None else output + residual, mode & ACTIVATION_BITS, slope)


def normalise(
    input: Tensor,
    weight: MaybeTensor,
    bias: MaybeTensor,
    residual: MaybeTensor,
    mask: MaybeTensor,
    mean: MaybeTensor,
    variance: MaybeTensor,
    counter: MaybeTensor,
    mode: int,
    slope: float,
    momentum: float,
    eps: float,
    ranks: Ranks = (),
) -> Any:
    """`mode` is the C ABI's flags, with the activation's code in its low byte."""
    if residual is not None or mask is not None:
        residual, mask = _broadcast(input, residual, mask)
    has_grad = torch.is_grad_enabled()
    if (
        has_grad
        and mean is not None
        and variance is not None
        and (mean.requires_grad or variance.requires_grad)
    ):
        raise RuntimeError("batch_norm is not differentiable with respect to running_mean and running_var")
    records = None
    if ranks:
        if is_transformed():
            raise NotImplementedError("SyncBatchNorm cannot train across ranks under vmap or torch.func")
        records = all_gather(_ops.norm_statistics(input.detach(), mask), ranks[0])
    rest = (mask, mean, variance, counter, records, mode, slope, momentum, eps)
    if is_recorded() and not ranks:
        # PyTorch's operator takes neither a mask nor a size that depends on the data.
        is_standard = mask is None and not any(
            isinstance(n, torch.SymInt) and n.node.hint is None for n in input.shape
        )
        return (_by_standard_operators if is_standard else _by_formula)(input, weight, bias, residual, rest)
    if is_transformed():
        return _by_formula(input, weight, bias, residual, rest)
    if is_compiling():
        return in_graph(input, weight, bias, residual, rest, ranks)
    output = None
    if has_grad and residual is None and mask is None and not ranks:
        output = _node.normalise(input, weight, bias, mean, variance, counter, momentum, (mode, slope, eps))
    if output is None and has_grad:
        output = apply(input, weight, bias, residual, rest, ranks, False)
    elif output is None:
        output = (_ops.norm if mode & BATCHNORM_EVAL else _ops.norm_update)(
            input, weight, bias, residual, *rest
        )[0]
    if counter is not None:
        increment_version(counter)
    return output
