"""A batchnorm call that was made before takes a shortcut, which must not show."""

from collections.abc import Callable
from typing import Any

import ferrostat.torch as ft
import pytest
import torch
from ferrostat.torch import _batchnorm_plan, _batchnorm_repeat
from ferrostat.torch._library import Plan
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch_support import FLOATS, assert_same, batch_norm_operands

SHAPE = (6, 4, 4)


@pytest.fixture(autouse=True)
def forgotten() -> None:
    _batchnorm_repeat._checked.cache_clear()


def operands(device: str, dtype: torch.dtype = torch.float32) -> list[Any]:
    """The arguments of `batch_norm`, and the output's gradient."""
    x, weight, bias, _, _ = batch_norm_operands(SHAPE, device, dtype)
    mean, variance = (torch.rand_like(weight) + 0.5 for _ in range(2))
    return [x, mean, variance, weight, bias, torch.randn_like(x)]


def step(tensors: list[Any], layer: Callable[..., Tensor] = ft.batch_norm, **options: Any) -> list[Tensor]:
    """The output, the gradients and the running buffers, which start from their given values each time."""
    x, mean, variance, weight, bias, gradient = tensors
    before = mean.clone(), variance.clone()
    output = layer(x, mean, variance, weight, bias, **{"training": True} | options)
    leaves = [leaf for leaf in (x, weight, bias) if leaf is not None and leaf.requires_grad]
    gradients = torch.autograd.grad(output, leaves, gradient) if output.requires_grad else ()
    results = [output, *gradients, mean.clone(), variance.clone()]
    mean.copy_(before[0])
    variance.copy_(before[1])
    return results


def warmed(tensors: list[Any]) -> list[Tensor]:
    """A first step's results. The second step repeats the forward call, and makes its backward known."""
    first, _ = step(tensors), step(tensors)
    return first


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("activation", [None, "relu"])
@pytest.mark.parametrize("frozen", [(), (0,), (3,), (3, 4), (0, 3, 4)])
def test_a_repeated_call_gives_the_same_without_planning(
    device: str,
    dtype: torch.dtype,
    training: bool,
    activation: str | None,
    frozen: tuple[int, ...],
    monkeypatch: pytest.MonkeyPatch,
) -> None:
    tensors = operands(device, dtype)
    for position in frozen:
        tensors[position].requires_grad_(False)
    first, second = (step(tensors, training=training, activation=activation) for _ in range(2))
    monkeypatch.delattr(_batchnorm_plan, "_plan")
    assert_same([second, step(tensors, training=training, activation=activation)], [first, first])


LAYOUTS = {
    "dense": lambda tensor: tensor,
    "channels last": lambda tensor: tensor.mT.contiguous().mT,
    "batch last": lambda tensor: tensor.movedim(0, -1).contiguous().movedim(-1, 0),
}


def first_rows(tensors: list[Any], rows: int) -> list[Any]:
    x, *vectors, gradient = tensors
    return [x.detach()[:rows].requires_grad_(), *vectors, gradient[:rows]]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("before", "rows"), [(6, 3), (3, 6), (2, 5), (6, 1), (1, 6), (6, 0), (0, 6)])
def test_the_batch_may_change_its_size(device: str, layout: str, before: int, rows: int) -> None:
    x, *vectors, gradient = operands(device)
    tensors = [LAYOUTS[layout](x), *vectors, LAYOUTS[layout](gradient)]
    expected = step(first_rows(tensors, rows))
    _batchnorm_repeat._checked.cache_clear()
    warmed(first_rows(tensors, before))
    for _ in range(3):
        results = step(first_rows(tensors, rows))
        assert_same(results, expected)
        assert [result.stride() for result in results] == [result.stride() for result in expected]


def test_another_batch_size_needs_no_planning(device: str, monkeypatch: pytest.MonkeyPatch) -> None:
    tensors = operands(device)
    expected = step(first_rows(tensors, 5))
    _batchnorm_repeat._checked.cache_clear()
    warmed(first_rows(tensors, 3))
    monkeypatch.delattr(_batchnorm_plan, "_plan")
    assert_same(step(first_rows(tensors, 5)), expected)


def test_one_row_is_still_refused_after_several(device: str) -> None:
    x, *vectors, gradient = operands(device)
    tensors = [x[..., 0], *vectors, gradient[..., 0]]
    warmed(first_rows(tensors, 6))
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        step(first_rows(tensors, 1))


def test_a_hook_that_drops_rows_is_noticed(device: str) -> None:
    tensors = operands(device)
    warmed(tensors)
    with saved_tensors_hooks(lambda saved: saved[:3] if saved.ndim == 3 else saved, lambda saved: saved):
        output = ft.batch_norm(*tensors[:5], True)
    with pytest.raises(RuntimeError, match="grad_output must be"):
        output.backward(tensors[5])


@pytest.mark.parametrize("momentum", [0.1, None])
def test_a_module_keeps_counting(device: str, momentum: float | None) -> None:
    ours, stock = (kind.BatchNorm1d(4, momentum=momentum, device=device) for kind in (ft, torch.nn))
    for x in torch.randn(4, *SHAPE, device=device):
        torch.testing.assert_close(ours(x), stock(x))
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())


def spread(tensor: Tensor) -> Tensor:
    return torch.stack([tensor, tensor], -1)[..., 0]


CHANGES = [
    *[(position, spread) for position in range(6)],
    *[(position, torch._neg_view) for position in (0, 3, 4, 5)],
    *[(position, lambda tensor: tensor.mT) for position in (0, 5)],
    *[(position, lambda tensor: tensor.view(1, -1, 1)) for position in (1, 3)],
    *[(position, Tensor.detach) for position in (0, 3, 4)],
    (4, lambda tensor: None),
    (5, lambda tensor: tensor[:1].expand(SHAPE)),
]


@pytest.mark.parametrize(("position", "change"), CHANGES)
def test_a_changed_tensor_is_noticed(device: str, position: int, change: Callable[[Tensor], Any]) -> None:
    tensors = operands(device)
    changed = [change(tensor) if i == position else tensor for i, tensor in enumerate(tensors)]
    expected = step(changed)
    _batchnorm_repeat._checked.cache_clear()
    warmed(tensors)
    for _ in range(3):
        assert_same(step(changed), expected)


@pytest.mark.parametrize("options", [{"eps": 0.5}, {"momentum": 0.5}, {"training": False}])
def test_a_changed_option_is_noticed(device: str, options: dict[str, Any]) -> None:
    tensors = operands(device)
    step(tensors)
    expected = step(tensors, torch.nn.functional.batch_norm, **options)
    torch.testing.assert_close(step(tensors, **options), expected, rtol=1e-4, atol=1e-4)


def test_a_changed_cap_is_noticed(device: str, monkeypatch: pytest.MonkeyPatch) -> None:
    tensors, caps = operands(device), []
    warmed(tensors)
    output = ft.batch_norm(*tensors[:5], True)
    monkeypatch.setattr(_batchnorm_plan, "sm_cap", 3)
    monkeypatch.setattr(Plan, "run", lambda plan, function, desc, *_: caps.append(desc.max_sms))
    output.backward(tensors[5])
    ft.batch_norm(*tensors[:5], True)
    assert caps == [3, 3]


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("position", range(5))
def test_a_wrong_tensor_is_still_refused(device: str, position: int) -> None:
    *tensors, _ = operands(device)
    ft.batch_norm(*tensors, True)
    right = tensors[position].detach()
    wrong = [right[..., :2, :] if position == 0 else right[:2], right.int(), right.to("meta"), 1.0]
    wrong.append(torch.nested.nested_tensor(list(right)))
    if position in (1, 2):
        wrong += [None, right.clone().requires_grad_()]
    for tensor in wrong:
        with pytest.raises((RuntimeError, TypeError, ValueError)):
            ft.batch_norm(*tensors[:position], tensor, *tensors[position + 1 :], True)


def test_hooks_and_checkpoints(device: str) -> None:
    tensors = operands(device)
    expected = warmed(tensors)
    with saved_tensors_hooks(spread, lambda tensor: tensor):
        for _ in range(3):
            torch.testing.assert_close(step(tensors), expected)
    with saved_tensors_hooks(Tensor.float, lambda tensor: tensor), pytest.raises(RuntimeError, match="saved"):
        step(tensors)

    def checkpointed(*arguments: Any, **options: Any) -> Any:
        return checkpoint(ft.batch_norm, *arguments, use_reentrant=False, **options)

    assert_same(step(tensors, checkpointed)[:4], expected[:4])


def test_higher_derivatives(device: str) -> None:
    x, mean, variance, weight, bias, tangent = operands(device, torch.float64)

    def layer(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return ft.batch_norm(x, mean, variance, weight, bias, True)

    layer(x, weight, bias)
    assert torch.autograd.gradgradcheck(layer, (x, weight, bias), fast_mode=True)
    with forward_ad.dual_level():
        assert (
            forward_ad.unpack_dual(layer(forward_ad.make_dual(x, tangent), weight, bias)).tangent is not None
        )


def test_batched_gradients_and_compiled_autograd(device: str) -> None:
    tensors = operands(device)
    x, gradient = tensors[0], tensors[5]
    expected = warmed(tensors)[1]
    output = ft.batch_norm(*tensors[:5], True)
    (batch,) = torch.autograd.grad(output, x, gradient[None], retain_graph=True, is_grads_batched=True)
    assert_same(batch[0], expected)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        output.backward(gradient)
    assert_same(x.grad, expected)


def test_a_mode_still_sees_the_operators(device: str) -> None:
    seen = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            seen.append(op)
            return op(*args, **kwargs or {})

    tensors = operands(device)
    warmed(tensors)
    output = ft.batch_norm(*tensors[:5], True)
    with Spy():
        output.backward(tensors[5])
        ft.batch_norm(*tensors[:5], True)
    ours = torch.ops.ferrostat
    assert {ours.batch_norm_backward.default, ours.batch_norm_update.default} <= set(seen)
