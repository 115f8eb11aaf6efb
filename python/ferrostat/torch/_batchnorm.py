"""Batchnorm with PyTorch's signature."""

import torch
from torch import Tensor

from ferrostat.torch import _batchnorm_ops as ops
from ferrostat.torch._arguments import check_bools, check_tensor, expanded
from ferrostat.torch._batchnorm_plan import MaybeTensor
from ferrostat.torch._batchnorm_repeat import remember, repeat


def is_relu(activation: str | None) -> bool:
    if activation is not None and activation != "relu":
        raise ValueError(f"activation must be 'relu' or None, but got {activation!r}")
    return activation is not None


def _flat(name: str, vector: MaybeTensor) -> MaybeTensor:
    """PyTorch takes a per-channel tensor in any shape, such as (1, C, 1, 1)."""
    if vector is None:
        return None
    check_tensor("batch_norm", name, vector)
    return vector.view(-1)


def fused_operands(
    input: Tensor, residual: MaybeTensor, mask: MaybeTensor
) -> tuple[MaybeTensor, MaybeTensor]:
    """The residual and the mask as the operators take them."""
    if input.ndim < 2:
        raise RuntimeError(f"batch_norm needs an input of shape (N, C, ...), but got {tuple(input.shape)}")
    if residual is not None:
        check_tensor("batch_norm", "residual", residual)
        if residual.dtype != input.dtype and torch.is_autocast_enabled(input.device.type):
            residual = residual.to(input.dtype)
        residual = expanded("residual", residual, input.shape)
    if mask is not None:
        check_tensor("batch_norm", "mask", mask)
        if mask.ndim < input.ndim:
            mask = expanded("mask", mask, (input.shape[0], *input.shape[2:])).unsqueeze(1)
        else:
            mask = expanded("mask", mask, (*input.shape[:1], 1, *input.shape[2:]))
    return residual, mask


def normalise(
    input: Tensor,
    weight: MaybeTensor,
    bias: MaybeTensor,
    residual: MaybeTensor,
    mask: MaybeTensor,
    running_mean: MaybeTensor,
    running_var: MaybeTensor,
    counter: MaybeTensor,
    training: bool,
    momentum: float | None,
    eps: float,
    activation: str | None,
) -> Tensor:
    """`batch_norm` with a module's counter. A momentum of None is the cumulative average."""
    relu = activation is not None and is_relu(activation)
    usual = residual is None and mask is None and weight is not None and running_mean is not None
    if usual:
        repeated = repeat(
            input, weight, bias, running_mean, running_var, counter, training, momentum, eps, relu
        )
        if repeated is not None:
            return repeated
    for vector in (running_mean, running_var, weight, bias):
        if vector is not None and (not isinstance(vector, Tensor) or vector.ndim != 1):
            running_mean, running_var = _flat("running_mean", running_mean), _flat("running_var", running_var)
            weight, bias = _flat("weight", weight), _flat("bias", bias)
            break
    check_tensor("batch_norm", "input", input)
    if input.ndim == 1 and len(input) == 0:
        # PyTorch takes this for an empty batch.
        return input.clone()
    if residual is not None or mask is not None:
        residual, mask = fused_operands(input, residual, mask)
    tracked = (
        running_mean is not None
        and running_var is not None
        and (running_mean.requires_grad or running_var.requires_grad)
    )
    if tracked and torch.is_grad_enabled():
        raise RuntimeError("batch_norm is not differentiable with respect to running_mean and running_var")
    op = (
        ops.training_forward
        if training and (running_mean is not None or counter is not None)
        else ops.forward
    )
    output: Tensor = op(
        input, weight, bias, residual, mask, running_mean, running_var, counter, training, momentum, eps, relu
    )
    if usual:
        remember(input, weight, bias, running_mean, running_var, counter, training, momentum, eps, relu)
    return output


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """`torch.nn.functional.batch_norm`, then `+ residual`, then the activation ("relu" or None).

    `residual` broadcasts to the input's shape. `mask` is a bool tensor that broadcasts to that shape without
    the channels, or has 1 in their place. Where it is False the input stays out of the statistics, and the
    output and the gradients are 0.
    """
    if training is not True and training is not False:
        check_bools("batch_norm", training=training)
    return normalise(
        input, weight, bias, residual, mask, running_mean, running_var, None, training, float(momentum),
        float(eps), activation,
    )  # fmt: skip
