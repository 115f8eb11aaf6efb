"""Batchnorm across ranks: the library's stages, with one all-gather between them in each direction."""

from typing import Any

import torch
from torch import Tensor, distributed

from ferrostat.torch import _batchnorm_ops as ops
from ferrostat.torch._batchnorm import fused_operands, is_relu
from ferrostat.torch._batchnorm_plan import MaybeTensor, memory_order

# PyTorch is retiring the second name.
_ALL_GATHER = "all_gather_single" if hasattr(distributed, "all_gather_single") else "all_gather_into_tensor"


def all_gather(vector: Tensor, group: Any) -> Tensor:
    """Every rank's vector, as the rows of a matrix."""
    ranks = distributed.get_world_size(group)
    gathered = vector.new_empty(ranks * vector.shape[0])
    getattr(distributed, _ALL_GATHER)(gathered, vector, group=group)
    return gathered.view(ranks, vector.shape[0])


class _Apply(torch.autograd.Function):
    """Normalises with the merged statistics. Its backward is the whole layer's."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: MaybeTensor,
        bias: MaybeTensor,
        residual: MaybeTensor,
        mask: MaybeTensor,
        saved: Tensor,
        relu: bool,
        group: Any,
    ) -> Any:
        output, bits = ops.apply(input, weight, bias, residual, mask, saved, relu)
        ctx.save_for_backward(input, weight, bias, mask, saved, bits)
        ctx.relu, ctx.group = relu, group
        ctx.order = None if bits is None else memory_order(input.stride())
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[MaybeTensor, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("SyncBatchNorm has no double backward; leave create_graph off")
        input, weight, bias, mask, saved, bits = ctx.saved_tensors
        if bits is not None:
            input = ops.in_order(input, ctx.order)
        operands, needs = (input, gradient, weight, bias, mask, saved, bits), ctx.needs_input_grad
        wanted = [False, needs[1], needs[2], False, True]
        _, grad_weight, grad_bias, _, record = ops.backward(*operands, None, True, ctx.relu, wanted)
        # Another rank may need this record even if this one, perhaps empty, needs no gradient.
        records = all_gather(record, ctx.group)
        grad_input = grad_residual = None
        if needs[0] or needs[3]:
            wanted = [needs[0], False, False, needs[3], False]
            grad_input, _, _, grad_residual, _ = ops.backward(*operands, records, True, ctx.relu, wanted)
        return grad_input, grad_weight, grad_bias, grad_residual, None, None, None, None


def normalise_across_ranks(group: Any, input: Tensor, *arguments: Any) -> Tensor:
    """`normalise` in training, with the statistics of every rank's input."""
    weight, bias, residual, mask, running_mean, running_var, counter, _, momentum, eps, activation = arguments
    if torch._C._are_functorch_transforms_active():
        raise NotImplementedError("SyncBatchNorm cannot train across ranks under vmap or torch.func")
    relu = is_relu(activation)
    residual, mask = fused_operands(input, residual, mask)
    operands = (input, weight, bias, residual, mask)
    with torch.no_grad():
        records = all_gather(ops.statistics(input, mask), group)
        saved = ops.merge(*operands, records, running_mean, running_var, counter, momentum, eps)
    output: Tensor = _Apply.apply(*operands, saved, relu, group)  # type: ignore[no-untyped-call]
    return output
