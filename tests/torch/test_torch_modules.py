"""The batchnorm modules and `convert`."""

import copy
import pickle

import ferrostat.torch as ft
import pytest
import torch
from torch import nn
from torch_support import assert_near, assert_same, batch_norm_operands, reference_batch_norm

SHAPES = {
    "BatchNorm1d": (9, 4),
    "BatchNorm2d": (3, 4, 5, 5),
    "BatchNorm3d": (2, 4, 3, 3, 3),
    "SyncBatchNorm": (9, 4),
}


@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}], ids=str
)
@pytest.mark.parametrize("name", SHAPES)
def test_modules_follow_pytorchs(device, name, options):
    ours, stock = (getattr(package, name)(4, device=device, **options) for package in (ft, nn))
    assert isinstance(ours, nn.modules.batchnorm._BatchNorm if name == "SyncBatchNorm" else type(stock))
    assert repr(ours) == repr(nn.utils.skip_init(type(ours), 4, **options)) == repr(stock)
    for training in (True, True, True, False):
        x = torch.randn(SHAPES[name], device=device) * 2 + 1
        assert_near([ours.train(training)(x)], [stock.train(training)(x)], torch.float32)
    assert list(ours.state_dict()) == list(stock.state_dict())
    assert_near(ours.state_dict().values(), stock.state_dict().values(), torch.float32)
    stock.load_state_dict(ours.state_dict())
    ours.load_state_dict(stock.state_dict())


def test_fusions(device):
    layer = ft.BatchNorm1d(3, activation="relu", device=device)
    x, _, _, residual, mask = batch_norm_operands((6, 3, 8), device, residual=True, mask=True)
    expected, _, _ = reference_batch_norm(x, layer.weight, layer.bias, residual, mask, "relu")
    for clone in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), layer):
        assert_near([clone(x, residual=residual, mask=mask)], [expected], torch.float32)
    assert "activation='relu'" in repr(layer)
    with pytest.raises(ValueError, match="activation"):
        ft.BatchNorm2d(3, activation="tanh")


def test_buffers_that_are_no_longer_tracked_stay(device):
    layer = ft.BatchNorm1d(4, device=device)
    layer.track_running_stats = False
    before = copy.deepcopy(layer.state_dict())
    layer(torch.randn(9, 4, device=device))
    assert_same(layer.state_dict(), before)


@pytest.mark.parametrize("momentum", [0.1, None])
def test_no_rows(device, momentum):
    layer = ft.BatchNorm2d(4, momentum=momentum, device=device)
    x = torch.empty(0, 4, 3, 3, device=device, requires_grad=True)
    output = layer(x)
    output.sum().backward()
    assert output.shape == x.grad.shape == x.shape
    assert (layer.running_mean.tolist(), layer.running_var.tolist()) == ([0] * 4, [1] * 4)
    assert layer.num_batches_tracked == 1
    assert layer.weight.grad.tolist() == layer.bias.grad.tolist() == [0] * 4


def test_a_refused_batch_is_not_counted(device):
    layer = ft.BatchNorm1d(4, device=device)
    for shape, kind in (((1, 4), ValueError), ((2, 4, 3, 3), ValueError), ((2, 5), RuntimeError)):
        with pytest.raises(kind):
            layer(torch.randn(shape, device=device))
    assert layer.num_batches_tracked == 0


@pytest.mark.parametrize("momentum", [0.1, None])
def test_a_counter_that_was_cast_with_the_model(device, momentum):
    ours, stock = (m.BatchNorm1d(4, momentum=momentum, device=device).type(torch.float32) for m in (ft, nn))
    for x in torch.randn(2, 9, 4, device=device):
        ours(x), stock(x)
    assert_near(ours.state_dict().values(), stock.state_dict().values(), torch.float32)


def test_half_buffers_with_more_rows_than_half_can_count(device):
    layer = ft.BatchNorm1d(2, momentum=1.0, device=device, dtype=torch.float16)
    x = (torch.randn(70_000, 2, device=device) * 2 + 3).half()
    layer(x)
    assert_near([layer.running_mean, layer.running_var], [x.double().mean(0), x.double().var(0)], x.dtype)


class Subclass(nn.BatchNorm1d):
    pass


def network():
    shared = nn.BatchNorm1d(8, momentum=None)
    block = nn.Sequential(nn.Linear(8, 8, bias=False), shared, nn.ReLU(inplace=True))
    return nn.Sequential(nn.Linear(5, 8, bias=False), shared, block, Subclass(8), nn.SyncBatchNorm(8).eval())


def test_convert_swaps_exact_types_and_keeps_everything_else():
    model, hooked = network(), []
    model[1].register_forward_hook(lambda *_: hooked.append(True))
    tensors = list(model.state_dict(keep_vars=True).values())
    assert ft.convert(model) is model
    assert [type(model[i]) for i in (1, 3, 4)] == [ft.BatchNorm1d, Subclass, ft.SyncBatchNorm]
    assert model[2][1] is model[1]
    assert not model[4].training
    assert all(a is b for a, b in zip(model.state_dict(keep_vars=True).values(), tensors, strict=True))
    model(torch.randn(4, 5))
    assert len(hooked) == 2
    assert type(ft.convert(nn.BatchNorm3d(2))) is ft.BatchNorm3d


def test_convert_to_sync_keeps_the_activation_and_a_group():
    own_group, group = object(), object()
    for convert in (
        lambda model: ft.convert(model, sync=True, process_group=group),
        lambda model: ft.SyncBatchNorm.convert_sync_batchnorm(model, group),
    ):
        fused, synchronised = (
            ft.BatchNorm1d(4, activation="relu"),
            nn.SyncBatchNorm(4, process_group=own_group),
        )
        model = convert(nn.Sequential(nn.BatchNorm1d(4), Subclass(4), synchronised, fused))
        assert [type(layer) is ft.SyncBatchNorm for layer in model] == [True, False, True, True]
        assert [model[i].process_group for i in (0, 2, 3)] == [group, own_group, group]
        assert model(torch.randn(9, 4)).min() == 0
    with pytest.raises(ValueError, match="sync=True"):
        ft.convert(model, process_group=group)
    with pytest.raises(TypeError, match="Module"):
        ft.convert([model])
    with pytest.raises(TypeError, match="'sync' must be bool"):
        ft.convert(model, group)


def test_a_converted_model_trains_as_before(device, calls):
    stock = network().to(device, torch.float64)
    ours, batches = copy.deepcopy(stock), torch.randn(5, 16, 5, device=device, dtype=torch.float64)
    # An optimiser from before the conversion still holds the right parameters.
    optimisers = [torch.optim.SGD(model.parameters(), 0.1) for model in (ours, stock)]
    for model, optimiser in zip((ft.convert(ours), stock), optimisers, strict=True):
        for batch in batches:
            optimiser.zero_grad()
            (model(batch)[:, :5] - batch).square().mean().backward()
            optimiser.step()
    assert_near(ours.state_dict().values(), stock.state_dict().values(), torch.float64)
    assert calls.count("batchnorm_forward") == calls.count("batchnorm_backward") == 15


def test_fx_keeps_the_modules_whole():
    model, x = nn.Sequential(nn.Linear(5, 8), ft.BatchNorm1d(8, activation="relu")), torch.randn(4, 5)
    traced = torch.fx.symbolic_trace(model)
    assert [node.target for node in traced.graph.nodes if node.op == "call_module"] == ["0", "1"]
    assert_same(traced(x), model(x))


def test_fx_passes_the_additions_by_keyword() -> None:
    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.layer = ft.BatchNorm1d(4)

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return self.layer(x, residual=x, mask=x[:, 0] > 0)

    model, x = Block(), torch.randn(20, 4)
    assert_same(torch.fx.symbolic_trace(model)(x), model(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tools_that_cannot_take_a_layer_say_why() -> None:
    with pytest.raises(torch.fx.proxy.TraceError, match="BatchNorm1d as the root"):
        torch.fx.symbolic_trace(ft.BatchNorm1d(4))
    if hasattr(torch.jit, "script"):
        for model in (ft.BatchNorm1d(4), nn.Sequential(ft.BatchNorm1d(4))):
            with pytest.raises(RuntimeError, match="cannot compile ferrostat's BatchNorm1d"):
                torch.jit.script(model)


@pytest.mark.parametrize("name", SHAPES)
def test_the_additions_are_keyword_only(name: str) -> None:
    x = torch.randn(SHAPES[name])
    with pytest.raises(TypeError, match="positional"):
        getattr(ft, name)(4)(x, x)


def test_a_tensor_momentum_or_eps_may_change_in_place(device: str) -> None:
    momentum, eps = torch.tensor(0.1), torch.tensor(1e-5)
    ours, stock = (m.BatchNorm1d(4, eps, momentum, device=device) for m in (ft, nn))
    for training in (True, True, True, False, False):
        x = torch.randn(9, 4, device=device)
        assert_near([ours.train(training)(x)], [stock.train(training)(x)], torch.float32)
        assert_near(ours.state_dict().values(), stock.state_dict().values(), torch.float32)
        momentum += 0.2
        eps += 0.5
