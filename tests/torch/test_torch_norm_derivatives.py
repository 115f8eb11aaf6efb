"""What the norms save, and their derivatives in every order and mode."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import ferrostat.torch as ft
import pytest
import torch
import torch.nn.functional as F
from ferrostat.torch import _node
from torch.autograd import forward_ad, grad, gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode
from torch_support import (
    ACTIVATIONS,
    FUSIONS,
    assert_near,
    batch_norm_operands,
    buffers,
    present,
    reference_batch_norm,
)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("activation", "residual", "mask"), FUSIONS)
def test_gradcheck_and_double_backward(device, activation, residual, mask, training):
    *leaves, valid = batch_norm_operands((4, 2, 3), device, torch.float64, residual, mask)
    running = [None, None] if training else [buffer.double() for buffer in buffers(2, device)]

    def function(x, weight, bias, skip=None):
        return ft.batch_norm(
            x, *running, weight, bias, training, activation=activation, residual=skip, mask=valid
        )

    leaves, fast = present(*leaves), device == "cuda"
    assert gradcheck(function, leaves, check_forward_ad=True, check_batched_grad=True, fast_mode=fast)
    assert gradgradcheck(function, leaves, check_fwd_over_rev=True, fast_mode=True)
    # gradgradcheck would not notice a first derivative that differs under create_graph.
    output = function(*leaves)
    gradient = torch.randn_like(output)
    assert_close(grad(output, leaves, gradient, create_graph=True), grad(output, leaves, gradient))


def test_two_forwards_and_an_in_place_relu(device):
    x, weight, bias, other, _ = batch_norm_operands((9, 4), device, residual=True)
    results = []
    for function in (ft.batch_norm, F.batch_norm):
        running = torch.zeros(4, device=device), torch.ones(4, device=device)
        total = sum(function(t, *running, weight, bias, True).relu_().square().sum() for t in (x, other))
        results.append([*running, *grad(total, (x, other, weight, bias))])
    assert_near(*results, torch.float32)


@pytest.mark.parametrize("create_graph", [False, True])
def test_an_eval_backward_uses_its_own_forwards_statistics(device, create_graph):
    x, weight, bias, _, _ = batch_norm_operands((9, 4), device)
    running = buffers(4, device)
    expected, _, _ = reference_batch_norm(x, weight, bias, running=[buffer.clone() for buffer in running])
    output = ft.batch_norm(x, *running, weight, bias)
    ft.batch_norm(x * 5, *running, weight, bias, True, 0.9)
    found = grad(output.sum(), (x, weight), create_graph=create_graph)
    assert_near(found, grad(expected.sum(), (x, weight)), torch.float32)


def test_a_changed_input_is_noticed(device):
    x = torch.randn(9, 4, device=device, requires_grad=True) * 1
    output = ft.batch_norm(x, None, None, training=True)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_no_activation_is_stored(device, activation):
    x, weight, bias, residual, _ = batch_norm_operands((64, 4, 32), device, residual=True)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        ft.batch_norm(x, None, None, weight, bias, True, activation=activation, residual=residual)
    assert sum(t.nbytes for t in kept if t is not x and t is not residual) <= x.nbytes / 12


@pytest.mark.parametrize("has_residual", [False, True])
def test_the_bias_and_the_buffers_may_change_before_the_backward_pass(device, has_residual):
    x, weight, bias, residual, _ = batch_norm_operands((9, 4), device, residual=has_residual)
    running = buffers(4, device)
    expected = grad(reference_batch_norm(x, weight, bias, residual)[0].sin().sum(), (x, weight, bias))
    output = ft.batch_norm(x, *running, weight, bias, True, residual=residual)
    for tensor in present(bias, residual, *running):
        tensor.detach().add_(1)
    assert_near(grad(output.sin().sum(), (x, weight, bias)), expected, torch.float32)


def test_a_weight_that_is_freed_before_the_backward_pass(device):
    x, weight, bias, _, _ = batch_norm_operands((9, 4), device)
    output = ft.batch_norm(x, None, None, weight, bias, True)
    weight.untyped_storage().resize_(0)
    for create_graph in (False, True):
        with pytest.raises(RuntimeError, match="storage"):
            grad(output.sum(), x, retain_graph=True, create_graph=create_graph)


@pytest.mark.parametrize(("activation", "residual", "mask"), FUSIONS)
def test_derivatives_of_every_order_are_the_plain_formulas(device, activation, residual, mask):
    x, weight, bias, skip, valid = batch_norm_operands((5, 2, 3), device, torch.float64, residual, mask)
    direction, zero = torch.randn_like(x), x.new_zeros((), requires_grad=True)

    def ours(t):
        options = {"activation": activation, "residual": skip, "mask": valid}
        return ft.batch_norm(x + t * direction, None, None, weight, bias, True, **options).sin().sum()

    def plain(t):
        return reference_batch_norm(x + t * direction, weight, bias, skip, valid, activation)[0].sin().sum()

    def derivatives(function):
        found = [function(zero)]
        for _ in range(3):
            found += grad(found[-1], zero, create_graph=True)
        return found

    expected = derivatives(plain)
    assert_close(derivatives(ours), expected)
    assert_close(torch.func.jacfwd(torch.func.jacfwd(ours))(zero), expected[2])


def test_a_hook_that_changes_a_saved_tensor_is_noticed(device):
    x, weight, bias, _, _ = batch_norm_operands((6, 4, 4), device)
    for pack, message in (
        (lambda t: t[:3] if t.ndim == 3 else t, "grad_output must be"),
        (torch.Tensor.float, "saved"),
    ):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t):
            output = ft.batch_norm(x, None, None, weight, bias, True)
        with pytest.raises(RuntimeError, match=message):
            output.sum().backward()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("activation", [None, "silu"])
def test_a_layers_backward_runs_no_python(device, activation, training):
    x, weight, bias, _, _ = batch_norm_operands((9, 4), device)
    output, files = (
        ft.batch_norm(x, *buffers(4, device), weight, bias, training, activation=activation),
        set(),
    )
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    try:
        with torch.autograd.set_multithreading_enabled(False):
            grad(output, (x, weight, bias), x)
    finally:
        sys.setprofile(None)
    assert not [name for name in files if "ferrostat/torch" in name]


@pytest.mark.parametrize("activation", [None, "gelu"])
def test_a_gradient_may_be_batched_dual_or_compiled(device, activation):
    x, weight, bias, _, _ = batch_norm_operands((9, 4), device)
    output = ft.batch_norm(x, None, None, weight, bias, True, activation=activation)
    batch = torch.randn(2, 9, 4, device=device)

    def backward(gradient, **options):
        return grad(output, (x, weight, bias), gradient, retain_graph=True, **options)

    expected = [torch.stack(parts) for parts in zip(*map(backward, batch), strict=True)]
    assert_near(backward(batch, is_grads_batched=True), expected, torch.float32)
    assert_near(torch.vmap(backward)(batch), expected, torch.float32)
    with forward_ad.dual_level():
        tangents = [forward_ad.unpack_dual(dual).tangent for dual in backward(forward_ad.make_dual(*batch))]
    assert_near(tangents, [both[1] for both in expected], torch.float32)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        output.backward(batch[0])
    assert_near([x.grad], [expected[0][0]], torch.float32)


def test_a_mode_sees_our_operators(device):
    seen = set()

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.add(str(op))
            return op(*args, **kwargs or {})

    x, weight, bias, _, _ = batch_norm_operands((9, 4), device)
    output = ft.batch_norm(x, None, None, weight, bias, True)
    with Spy():
        grad(output, x, x)
        ft.batch_norm(x, None, None, weight, bias, True)
    assert {name for name in seen if "norm" in name} == {
        "ferrostat.norm_backward.default",
        "ferrostat.norm_update.default",
    }


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("is_leaf", [False, True])
def test_second_derivatives_reach_an_activations_bias(device, is_leaf, hooked):
    x, weight, leaf, _, _ = batch_norm_operands((9, 4), device, torch.float64)
    bias = leaf if is_leaf else leaf.sin()
    with (
        torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda t: t)
        if hooked
        else contextlib.nullcontext()
    ):
        output = ft.batch_norm(x, None, None, weight, bias, True, activation="silu")
    seconds = [
        grad(
            grad(y.square().sum(), x, create_graph=True)[0].square().sum(),
            (x, weight, leaf),
            retain_graph=True,
        )
        for y in (output, reference_batch_norm(x, weight, bias, activation="silu")[0])
    ]
    assert_close(*seconds)


def test_a_changed_bias_is_noticed_after_an_activation(device):
    x, weight, bias, _, _ = batch_norm_operands((9, 4), device)
    output = ft.batch_norm(x, None, None, weight, bias, True, activation="silu")
    bias.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_more_settings_than_the_compiled_node_remembers(monkeypatch):
    monkeypatch.setattr(_node, "_MOST_SETTINGS", 0)
    x, weight, bias, _, _ = batch_norm_operands((9, 4), "cpu")
    known = len(_node._numbers)
    ours, stock = (f(x, None, None, weight, bias, True, eps=0.123) for f in (ft.batch_norm, F.batch_norm))
    assert_close(*[(y, grad(y.sin().sum(), x)) for y in (ours, stock)])
    assert len(_node._numbers) == known


@pytest.mark.parametrize("context", [contextlib.nullcontext, lambda: FlopCounterMode(display=False)])
def test_each_call_moves_its_own_buffers_once(device: str, context: Callable[[], Any]) -> None:
    layer, stock = ft.BatchNorm1d(4, device=device), torch.nn.BatchNorm1d(4, device=device)
    x, version = torch.randn(9, 4, device=device, requires_grad=True), layer.num_batches_tracked._version
    with context():
        outputs = [layer(x), layer(2 * x), ft.batch_norm(x, None, None, layer.weight, layer.bias, True)]
    expected = [stock(x), stock(2 * x), F.batch_norm(x, None, None, stock.weight, stock.bias, True)]
    assert_close(layer.state_dict(), stock.state_dict())
    assert layer.num_batches_tracked._version == version + 2
    assert_close(*[grad(torch.stack(ys).sin().sum(), x) for ys in (outputs, expected)], rtol=1e-4, atol=1e-4)
