"""The compiled autograd node of src/torch/node.rs: when it serves, and what it leaves to Python."""

from typing import Any

import torch
from torch import Tensor

from ferrostat._abi import BATCHNORM_CUMULATIVE, BATCHNORM_EVAL
from ferrostat.torch import _norm_formula as formula
from ferrostat.torch import _ops, _twins
from ferrostat.torch._ops import ACTIVATION_BITS, MaybeTensor

# A call's mode, slope and eps. The node keeps only one number, so that stands for them.
Settings = tuple[int, float, float]
_numbers: dict[Settings, float] = {}
_settings: dict[float, Settings] = {}
# They are never forgotten, so an eps that changes with every step must not add one each time.
_MOST_SETTINGS = 1024
# A subclass would see the borrowed operator.
_PLAIN = (Tensor, torch.nn.Parameter)
_lend = torch.ops.ferrostat.node_buffers.default


def normalise(
    input: Tensor,
    weight: MaybeTensor,
    bias: MaybeTensor,
    mean: MaybeTensor,
    variance: MaybeTensor,
    counter: MaybeTensor,
    momentum: float,
    settings: Settings,
) -> MaybeTensor:
    """None if the node does not suit. It keeps the input, and makes its gradient from one in a memory format."""
    mode = settings[0]
    if weight is None or type(input) is not Tensor or not input.requires_grad or mode & BATCHNORM_CUMULATIVE:
        return None
    if type(weight) not in _PLAIN or not (bias is None or type(bias) in _PLAIN):
        return None
    if torch.version.hip or input.is_meta or not (input.ndim > 3 or input.is_contiguous()):
        return None
    if mode & BATCHNORM_EVAL and (mean is None or not (mode & ACTIVATION_BITS or weight.requires_grad)):
        return None
    # It saves the bias as one of its results, and takes any result but a leaf for its own.
    if mode & ACTIVATION_BITS and bias is not None and not bias.is_leaf:
        return None
    number = _numbers.get(settings)
    if number is None:
        if len(_numbers) >= _MOST_SETTINGS:
            return None
        number = -float(torch.ops.ferrostat.node_settings(*settings))
        _settings[number], _numbers[settings] = settings, number
    if not _lend(mean, variance, counter):
        return None
    return torch.miopen_batch_norm(input, weight, bias, None, None, True, momentum, number)[0]


def _gradients(input: Tensor, gradient: Tensor, weight: Tensor, *rest: Any) -> tuple[MaybeTensor, ...]:
    """What the node returns where its results need derivatives."""
    _, _, saved, bias, number = rest
    mode, slope, eps = _settings[number]
    statistics = (saved[0], saved[1]) if mode & BATCHNORM_EVAL else None
    operands, needs = (input, weight, bias, None), (True, True, True, False)
    return tuple(formula.gradients(operands, None, statistics, gradient, needs, mode, slope, eps)[:3])


_aten: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
_twins.define("miopen_batch_norm_backward", lambda _, *arguments: _gradients(*arguments))
if not torch.version.hip:
    _aten.impl("miopen_batch_norm_backward", _gradients, "FuncTorchDynamicLayerFrontMode")
# A dispatch mode may record what it sees, so it gets our operator, and not the borrowed one.
_ops.in_python.impl("node_buffers", lambda *_: 0, "PythonTLSSnapshot")
