"""`convert`, `report` and `revert`."""

import copy
import pickle

import ferrostat.torch as ft
import pytest
import timm
import torch
from timm.layers import BatchNormAct2d
from timm.layers.norm_act import FrozenBatchNormAct2d, SyncBatchNormAct
from torch import nn
from torch.autograd import grad
from torch.nn.utils import parametrize
from torch.testing import assert_close
from torch_support import assert_near
from torchvision.ops import Conv2dNormActivation, FrozenBatchNorm2d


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
        assert all(isinstance(layer, ft.SyncBatchNorm) for layer in (*model[:3], fused.norm))
        assert [layer.process_group for layer in model] == [group, group, own_group, group]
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
    made = calls()
    assert made.count("batchnorm_forward") == made.count("batchnorm_backward") == 15


def step(model, x):
    torch.manual_seed(0)
    x = x.clone().requires_grad_()
    output = model(x)
    return output, grad(output.sin().sum(), [x, *model.parameters()]), model.state_dict()


def operators(run):
    with torch.autograd.profiler.profile() as profile:
        run()
    return {event.name for event in profile.function_events}


def shaken(layer):
    for tensor in layer.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5)
    return layer


ACTIVATIONS = [nn.ReLU(True), nn.ReLU6(), nn.LeakyReLU(0.2, True), nn.SiLU(), nn.Hardswish(), nn.GELU()]
FUSED = {
    **{type(act).__name__: lambda act=act: nn.Sequential(nn.BatchNorm2d(4), act) for act in ACTIVATIONS},
    "torchvision": lambda: Conv2dNormActivation(4, 4, activation_layer=nn.Hardswish),
    "timm": lambda: BatchNormAct2d(4, act_layer="silu"),
    "timm's GELU": lambda: BatchNormAct2d(4, act_layer="gelu"),
    "timm's sync": lambda: timm.layers.convert_sync_batchnorm(BatchNormAct2d(4)),
    "timm's frozen": lambda: FrozenBatchNormAct2d(4),
    "frozen": lambda: nn.Sequential(FrozenBatchNorm2d(4), nn.ReLU()),
    "instance": lambda: nn.Sequential(nn.InstanceNorm2d(4, affine=True), nn.LeakyReLU()),
    "tracking instance": lambda: nn.Sequential(nn.InstanceNorm2d(4, track_running_stats=True), nn.SiLU()),
}
UNFUSED = {
    "tanh GELU": lambda: nn.Sequential(nn.BatchNorm2d(4), nn.GELU("tanh")),
    "timm's Mish": lambda: BatchNormAct2d(4, act_layer="mish"),
    "timm's dropout": lambda: BatchNormAct2d(4, drop_layer=nn.Dropout),
    "frozen alone": lambda: FrozenBatchNorm2d(4),
}


@pytest.mark.parametrize("name", FUSED | UNFUSED)
def test_each_kind_of_layer_gives_what_it_gave(device, name):
    stock = shaken((FUSED | UNFUSED)[name]()).to(device, torch.float64)
    ours, x = ft.convert(copy.deepcopy(stock)), torch.randn(3, 4, 5, 6, device=device, dtype=torch.float64)
    assert repr(ours) == repr(stock)
    assert isinstance(ours, type(stock))
    for training in (True, False):
        # PyTorch's hardswish on CUDA has a constant in float32.
        assert_close(step(ours.train(training), x), step(stock.train(training), x), rtol=1e-6, atol=1e-6)
    for clone in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        made = operators(lambda clone=clone: clone(x))
        assert "ferrostat_batchnorm_forward" in made
        others = {name for name in made if name.startswith("aten::") and "conv" not in name}
        assert (
            name in UNFUSED
            or name == "torchvision"
            or others <= {"aten::empty_strided", "aten::miopen_batch_norm"}
        )
    assert (
        all((", with" in state) == (name in FUSED) for state in ft.report(ours).values()) or "dropout" in name
    )
    assert ft.revert(ours) is ours
    assert [type(module) for module in ours.modules()] == [type(module) for module in stock.modules()]
    assert_close(step(ours, x), step(stock, x))


def test_a_frozen_layer_keeps_its_result_type_and_saves_no_input(device):
    stock = shaken(FrozenBatchNorm2d(4)).to(device)
    ours, x = ft.convert(copy.deepcopy(stock)), torch.randn(3, 4, 5, 6, device=device, requires_grad=True)
    assert_close(ours(x.bfloat16()), stock(x.bfloat16()))
    changed = x * 1
    output = ours(changed)
    changed.zero_()
    for create_graph in (False, True):
        found = grad(output.sin().sum(), x, retain_graph=True, create_graph=create_graph)
        assert_close(found, grad(stock(x).sin().sum(), x))


@pytest.mark.parametrize("shape", [(4, 4, 5), (2, 4, 4, 3, 5), (2, 1, 3, 3)])
@pytest.mark.parametrize("name", ["frozen", "timm's frozen"])
def test_a_frozen_layer_broadcasts_as_it_did(device, name, shape):
    stock, x = shaken(FUSED[name]()).to(device), torch.randn(shape, device=device)
    assert_close(step(ft.convert(copy.deepcopy(stock)), x), step(stock, x))


def test_a_relu6_with_other_bounds_is_not_fused():
    stock, x = nn.Sequential(nn.BatchNorm1d(4), nn.ReLU6()), torch.randn(9, 4)
    stock[1].max_val = 0.5
    assert_close(ft.convert(copy.deepcopy(stock))(x), stock(x))


def test_hooks_on_all_modules_run():
    stock, x = nn.Sequential(nn.BatchNorm1d(4), nn.ReLU()), torch.randn(9, 4)
    ours = ft.convert(copy.deepcopy(stock))
    with nn.modules.module.register_module_forward_hook(lambda _, __, output: output + 1):
        assert_close(ours(x), stock(x))


def test_a_class_that_another_tool_derived_stays():
    model, x = ft.convert(nn.Sequential(nn.BatchNorm1d(4), nn.ReLU())), torch.randn(9, 4)
    parametrize.register_parametrization(model[0], "weight", nn.Softplus())
    # As FSDP does.
    model.__class__ = sharded = type("Sharded", (type(model),), {})
    expected = model(x)
    with pytest.raises(TypeError, match="since made a Sharded"):
        ft.revert(model)
    for sync in (False, True):
        assert_close(ft.convert(model, sync=sync)(x), expected)
        assert type(model) is sharded
    assert isinstance(model[0], ft.SyncBatchNorm)


def test_instance_norm_takes_what_pytorchs_does(device):
    stock = nn.Sequential(nn.InstanceNorm1d(4, affine=True), nn.ReLU()).to(device)
    ours, x = ft.convert(copy.deepcopy(stock)), torch.randn(3, 7, 4, device=device).mT
    for input in (x, x[0]):
        assert_close(ours(input), stock(input), check_stride=True)
    with pytest.raises(ValueError, match="num_features"):
        ours(x.mT)


def test_a_shared_activation_still_serves_the_others():
    act = nn.SiLU()
    stock = nn.Sequential(nn.Sequential(nn.BatchNorm1d(4), act), nn.Linear(4, 4), act, nn.BatchNorm1d(4), act)
    x = torch.randn(9, 4)
    assert_close(step(ft.convert(copy.deepcopy(stock)), x), step(stock, x))


@pytest.mark.parametrize("position", [0, 1])
@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_hooks_see_what_they_saw(kind, position):
    x, seen = torch.randn(9, 4), []
    for change in (ft.convert, lambda model: model):
        model = change(nn.Sequential(nn.BatchNorm1d(4), nn.ReLU()))
        getattr(model[position], f"register_{kind}_hook")(lambda _, *tensors: seen.append(tensors))
        step(model, x)
    assert len(seen) == 2
    assert_close(*seen)


def test_tools_still_find_the_activation_of_a_converted_model():
    stock = nn.Sequential(nn.Conv2d(3, 4, 3), shaken(nn.BatchNorm2d(4)), nn.ReLU()).eval()
    ours, x = ft.convert(copy.deepcopy(stock)), torch.randn(2, 3, 6, 6)
    assert_close(torch.fx.symbolic_trace(ours)(x), stock(x))
    assert_close(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(ours))(x), stock(x))
    assert_close(ours[:2](x), stock[:2](x))
    ours[0], ours[1] = nn.utils.fuse_conv_bn_eval(ours[0], ours[1]), nn.Identity()
    assert_close(ours(x), stock(x))


class OwnForward(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x) + 1


@pytest.mark.parametrize(("layer", "why"), [(OwnForward(4), "OwnForward"), (nn.LazyBatchNorm1d(), "lazy")])
def test_a_layer_that_cannot_be_synchronised_is_refused_and_reported(layer, why):
    model = nn.Sequential(nn.BatchNorm1d(4), layer)
    with pytest.raises(TypeError, match=f"cannot synchronise the layer '1'.*{why}"):
        ft.convert(model, sync=True)
    assert type(model[0]) is nn.BatchNorm1d
    states = ft.report(ft.convert(model))
    assert states["0"] == "converted"
    assert states["1"].startswith("left: ") and why in states["1"]


def test_sync_reaches_timms_layers_and_can_be_undone():
    model = nn.Sequential(BatchNormAct2d(4), SyncBatchNormAct(4), nn.BatchNorm2d(4), ft.BatchNorm2d(4))
    before = [type(layer) for layer in model]
    assert set(ft.report(ft.convert(ft.convert(model), sync=True)).values()) <= {
        "synchronised",
        "synchronised, with ReLU",
    }
    assert model(torch.randn(2, 4, 3, 3)).shape == (2, 4, 3, 3)
    assert [type(layer) for layer in ft.revert(model)] == before


@pytest.mark.parametrize("name", ["efficientnet_b0", "mobilenetv3_small_050", "regnetx_002", "resnet10t"])
def test_whole_timm_models(device, name):
    stock = timm.create_model(name, num_classes=5).to(device, torch.float64)
    ours, x = ft.convert(copy.deepcopy(stock)), torch.randn(4, 3, 40, 40, device=device, dtype=torch.float64)
    assert all(state.startswith("converted") for state in ft.report(ours).values())
    assert_close(step(ours, x), step(stock, x), rtol=1e-6, atol=1e-6)


@pytest.mark.slow
def test_a_converted_model_compiles_whole(device, calls):
    torch.compiler.reset()
    stock = nn.Sequential(*(FUSED[name]() for name in ("torchvision", "timm", "frozen", "tracking instance")))
    stock, x = stock.to(device, torch.float64), torch.randn(3, 4, 5, 6, device=device, dtype=torch.float64)
    ours = ft.convert(copy.deepcopy(stock))
    ours.compile(fullgraph=True, backend="aot_eager")
    assert_close(step(ours, x), step(stock, x))
    assert calls().count("batchnorm_backward") == 4
