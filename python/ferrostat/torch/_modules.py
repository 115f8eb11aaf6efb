"""The batchnorm modules."""

from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ferrostat.torch._batchnorm import is_relu, normalise


def module_arguments(module: _BatchNorm) -> tuple[Any, ...]:
    """The running buffers, the counter, whether to use the batch's statistics, the momentum and eps."""
    if not module.training:
        mean, variance = module.running_mean, module.running_var
        return mean, variance, None, mean is None and variance is None, 0.0, module.eps
    if not module.track_running_stats:
        return None, None, None, True, 0.0, module.eps
    counter, momentum = module.num_batches_tracked, module.momentum
    if momentum is None and counter is None:
        momentum = 0.0
    return module.running_mean, module.running_var, counter, True, momentum, module.eps


class _Fused(_BatchNorm):
    """What the modules add to PyTorch's. It comes first among their bases."""

    activation: str | None = None

    def __init__(self, *args: Any, activation: str | None = None, **kwargs: Any) -> None:
        is_relu(activation)
        super().__init__(*args, **kwargs)
        self.activation = activation

    def forward(self, input: Tensor, residual: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        """Normalises, adds `residual` and applies the activation. See `batch_norm` for `mask`."""
        self._check_input_dim(input)  # type: ignore[no-untyped-call]
        return normalise(
            input, self.weight, self.bias, residual, mask, *module_arguments(self), self.activation
        )

    def extra_repr(self) -> str:
        stock: str = super().extra_repr()  # type: ignore[no-untyped-call]
        return stock if self.activation is None else f"{stock}, activation={self.activation!r}"


class BatchNorm1d(_Fused, nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d`, which also takes `activation="relu"`."""


class BatchNorm2d(_Fused, nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d`, which also takes `activation="relu"`."""


class BatchNorm3d(_Fused, nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d`, which also takes `activation="relu"`."""
