"""The batchnorm modules, and the swap of a model's own for them."""

from typing import Any, NoReturn, TypeVar, cast

import torch
from torch import Tensor, distributed, fx, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ferrostat.torch._arguments import check_bools
from ferrostat.torch._batchnorm import is_relu, normalise
from ferrostat.torch._sync import normalise_across_ranks

Model = TypeVar("Model", bound=nn.Module)


def _state(module: _BatchNorm) -> tuple[Any, ...]:
    """The running buffers, the counter, whether to use the batch's statistics, the momentum and eps."""
    # Either number may be a tensor, which a plan would not see change.
    eps = float(module.eps)
    if not module.training:
        mean, variance = module.running_mean, module.running_var
        return mean, variance, None, mean is None and variance is None, 0.0, eps
    if not module.track_running_stats:
        return None, None, None, True, 0.0, eps
    counter, momentum = module.num_batches_tracked, module.momentum
    if momentum is not None:
        momentum = float(momentum)
    if counter is None:
        momentum = momentum or 0.0
    elif counter.dtype != torch.int64:
        # `model.type(torch.FloatTensor)` casts the counter too, and the library cannot advance that.
        counter.add_(1)
        momentum = 1 / float(counter) if momentum is None else momentum
        counter = None
    return module.running_mean, module.running_var, counter, True, momentum, eps


class _Fused(_BatchNorm):
    """What the modules add to PyTorch's. It comes first among their bases."""

    activation: str | None = None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
        **newer: Any,
    ) -> None:
        """`newer` is what later PyTorch releases take, such as `bias`."""
        is_relu(activation)
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, **newer)
        self.activation = activation

    def forward(self, input: Tensor, *, residual: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        """Normalises, adds `residual` and applies the activation. See `batch_norm` for `mask`."""
        if isinstance(input, fx.Proxy):
            return self._trace(input, residual=residual, mask=mask)
        self._check_input_dim(input)  # type: ignore[no-untyped-call]
        return self._normalise(input, self.weight, self.bias, residual, mask, *_state(self), self.activation)

    def _normalise(self, *arguments: Any) -> Tensor:
        return normalise(*arguments)

    def _trace(self, input: fx.Proxy, **additions: Tensor | None) -> Tensor:
        """torch.fx keeps only torch.nn's modules whole, and cannot trace this one's insides."""
        tracer: Any = input.tracer
        path = tracer.path_of_module(self)
        if not path:
            raise fx.proxy.TraceError(
                f"torch.fx cannot trace {type(self).__name__} as the root; put it in a torch.nn.Sequential"
            )
        given = {name: value for name, value in additions.items() if value is not None}
        return cast(Tensor, tracer.create_proxy("call_module", path, (input,), given))

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError(
            f"torch.jit.script cannot compile ferrostat's {type(self).__name__}, which calls Python. Use "
            "torch.compile or torch.export, or load the state_dict into a model with PyTorch's layers"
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


class SyncBatchNorm(_Fused):
    """`torch.nn.SyncBatchNorm`, on CPU and CUDA tensors, which also takes `activation="relu"`.

    Training runs one all-gather forward and one backward, and never waits for the GPU. Ranks may hold
    different numbers of rows, or none. It is no subclass of PyTorch's, which DistributedDataParallel refuses
    on the CPU.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
        **newer: Any,
    ) -> None:
        stock = (num_features, eps, momentum, affine, track_running_stats, device, dtype)
        super().__init__(*stock, activation=activation, **newer)
        self.process_group = process_group

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim < 2:
            raise ValueError(f"expected at least 2D input (got {input.ndim}D input)")

    def _normalise(self, *arguments: Any) -> Tensor:
        group = self.process_group
        shared = self.training and distributed.is_available() and distributed.is_initialized()
        if shared and distributed.get_world_size(group) > 1:
            return normalise_across_ranks(group, *arguments)
        return normalise(*arguments)

    @classmethod
    def convert_sync_batchnorm(cls, module: Model, process_group: Any = None) -> Model:
        """`convert(module, sync=True)`. PyTorch's method of this name would drop a fused activation."""
        return convert(module, sync=True, process_group=process_group)


_REPLACEMENTS: dict[type[nn.Module], type[_Fused]] = {
    nn.BatchNorm1d: BatchNorm1d,
    nn.BatchNorm2d: BatchNorm2d,
    nn.BatchNorm3d: BatchNorm3d,
    nn.SyncBatchNorm: SyncBatchNorm,
}


def convert(model: Model, sync: bool = False, *, process_group: Any = None) -> Model:
    """Makes the model's stock batchnorm layers ferrostat's, in place, and returns the model.

    Only each layer's class changes, so parameters, buffers and hooks stay the objects that they were.
    Subclasses of the stock layers are left alone. With `sync`, stock layers and ferrostat's own become
    `SyncBatchNorm` over `process_group`, or over all ranks. One that has a group already keeps it.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"convert() takes a torch.nn.Module, not {type(model).__name__}")
    check_bools("convert", sync=sync)
    if process_group is not None and not sync:
        raise ValueError("convert() takes process_group only together with sync=True")
    for module in model.modules():
        kind = _REPLACEMENTS.get(type(module), type(module))
        if kind not in _REPLACEMENTS.values():
            continue
        module.__class__ = SyncBatchNorm if sync else kind
        if sync and getattr(module, "process_group", None) is None:
            module.process_group = process_group
    return model
