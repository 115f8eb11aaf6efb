"""Selection by segment: results, gradients, transforms, compilation and graphs."""

import itertools
import runpy
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ferrostat.torch as ft
import pytest
import torch
from torch import Tensor

OFFSETS = [1, 8, 8, 9, 20, 24]
INTERPOLATIONS = ["linear", "lower", "higher", "nearest", "midpoint"]
CALLS: dict[str, Callable[..., Tensor]] = {
    "topk": lambda x, **where: ft.segment_topk(x, 5, **where).values,
    "median": lambda x, **where: ft.segment_median(x, fill_value=2, **where).values,
    "quantile": lambda x, **where: ft.segment_quantile(x, 0.4, fill_value=0.5, **where),
}


def segments(kind: str, device: str, n: int = 25) -> dict[str, Any]:
    if kind == "offsets":
        return {"offsets": torch.tensor(OFFSETS, device=device)}
    return {"index": (torch.arange(n, device=device) * 7 % 5).square() // 3, "segments": 7}


def members(where: dict[str, Any]) -> list[Tensor]:
    if "index" in where:
        return [(where["index"] == i).nonzero()[:, 0] for i in range(where["segments"])]
    return [torch.arange(*ends, device=where["offsets"].device) for ends in itertools.pairwise(OFFSETS)]


@pytest.mark.parametrize("kind", ["offsets", "index"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8, torch.uint32])
def test_results_are_those_of_each_segment(device: str, kind: str, dtype: torch.dtype) -> None:
    wide, where = torch.randint(6, (3, 25), device=device).T, segments(kind, device)
    x = wide.to(dtype)
    top, middle = ft.segment_topk(x, 5, **where), ft.segment_median(x, **where)
    assert top.values.dtype == middle.values.dtype == dtype
    for i, places in enumerate(members(where)):
        k, part = min(len(places), 5), wide[places]
        values, order = part.sort(dim=0, descending=True, stable=True)
        assert torch.equal(top.indices[i, :k], places[order[:k]]) and (top.indices[i, k:] == -1).all()
        assert top.values[i].tolist() == values[:k].tolist() + [[0] * 3] * (5 - k)
        if k:
            values, indices = ft.median(part, 0)
            assert middle.values[i].tolist() == values.tolist()
            assert torch.equal(middle.indices[i], places[indices])
        else:
            assert str(middle.values[i, 0].item()) == ("nan" if x.is_floating_point() else "0")
            assert (middle.indices[i] == -1).all()


@pytest.mark.parametrize("interpolation", INTERPOLATIONS)
@pytest.mark.parametrize("skip_nan", [False, True])
def test_quantiles_and_their_gradients_are_those_of_each_segment(
    device: str, interpolation: str, skip_nan: bool
) -> None:
    x, where = torch.randn(25, 3, device=device), segments("offsets", device)
    x[[2, 11, 8], [0, 0, 1]] = torch.nan
    x.requires_grad_()
    function, options = ft.nanquantile if skip_nan else ft.quantile, {"interpolation": interpolation}
    for q in (0.7, torch.tensor([0.0, 0.3, 0.7, 0.7, 1.0], device=device)):
        found = ft.segment_quantile(x, q, skip_nan=skip_nan, fill_value=9, **where, **options)
        parts = [function(x[places], q, 0, **options) for places in members(where) if len(places)]
        expected = torch.stack([parts[0], torch.full_like(parts[0], 9), *parts[1:]], -2)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
        weights = torch.randn_like(found)
        torch.testing.assert_close(*(torch.autograd.grad(y, x, weights)[0] for y in (found, expected)))


def test_options(device: str) -> None:
    x = torch.tensor([3, -5, torch.nan, 1, 4, -2], device=device)
    offsets = torch.tensor([0, 9, 3, 9, 6], dtype=torch.int32, device=device)[::2]
    assert ft.segment_topk(x, 1, offsets=offsets, largest=False).indices.tolist() == [[1], [5]]
    assert ft.segment_topk(x, 2, offsets=offsets, by_magnitude=True).indices.tolist() == [[2, 1], [4, 5]]
    assert ft.segment_topk(x, 2, offsets=offsets, sorted=False).indices.sum(1).tolist() == [2, 7]
    assert ft.segment_median(x, offsets=offsets).indices.tolist() == [2, 3]
    assert ft.segment_median(x, offsets=offsets, skip_nan=True).indices.tolist() == [1, 3]
    quantile = ft.segment_quantile(x[3:].int(), 0.25, offsets=offsets[:2])
    assert (quantile.dtype, quantile.tolist()) == (torch.float64, [-0.5])


@pytest.mark.parametrize("name", CALLS)
def test_nothing_to_select(device: str, name: str) -> None:
    for shape, count in [((0,), 2), ((0, 3), 2), ((4, 0), 2), ((0, 3), 0)]:
        x = torch.zeros(shape, device=device, requires_grad=True)
        offsets, index = (torch.zeros(n, dtype=torch.int64, device=device) for n in (count + 1, len(x)))
        for where in ({"offsets": offsets}, {"index": index, "segments": count}):
            y = CALLS[name](x, **where)
            assert len(y) == count and (y == {"topk": 0, "median": 2, "quantile": 0.5}[name]).all()
            assert torch.autograd.grad(y.sum(), x)[0].shape == shape


def test_bad_arguments(device: str) -> None:
    x, offsets = torch.ones(3, device=device), torch.tensor([0, 3], device=device)
    index = torch.zeros(3, dtype=torch.int64, device=device)
    for options, error, words in [
        ({}, TypeError, "either offsets"),
        ({"index": index}, TypeError, "together with segments"),
        ({"offsets": [0, 3]}, TypeError, "'offsets' must be Tensor"),
        ({"offsets": offsets.float()}, TypeError, "offsets has dtype"),
        ({"offsets": offsets[None]}, ValueError, "one dimension"),
        ({"offsets": offsets[:0]}, ValueError, "offsets is empty"),
        ({"offsets": offsets.to("meta")}, RuntimeError, "same device"),
        ({"index": index[:2], "segments": 1}, ValueError, "index has 2 values"),
        ({"index": index, "segments": -1}, ValueError, "cannot be negative"),
        ({"index": index.float(), "segments": 1}, TypeError, "index has dtype"),
    ]:
        for call in CALLS.values():
            with pytest.raises(error, match=words):
                call(x, **options)
    with pytest.raises(ValueError, match="k is -1"):
        ft.segment_topk(x, -1, offsets=offsets)
    with pytest.raises(ValueError, match=r"fill_value is 0\.5"):
        ft.segment_median(x.int(), offsets=offsets, fill_value=0.5)
    with pytest.raises(ValueError, match="range"):
        ft.segment_quantile(x, 1.5, offsets=offsets)
    with pytest.raises(ValueError, match="interpolation must be"):
        ft.segment_quantile(x, 0.5, offsets=offsets, interpolation="cubic")
    with pytest.raises(ValueError, match="scalar"):
        ft.segment_median(x[0], offsets=offsets)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage"):
        ft.segment_median(x, offsets=offsets)


def test_the_cpu_refuses_what_is_out_of_range() -> None:
    with pytest.raises(ValueError, match=r"offsets\[2\] is 1, after 2"):
        ft.segment_median(torch.ones(3), offsets=torch.tensor([0, 2, 1]))
    for wrong in (-1, 2):
        with pytest.raises(IndexError, match=f"index holds {wrong}"):
            ft.segment_median(torch.ones(3), index=torch.tensor([0, wrong, 1]), segments=2)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("kind", ["offsets", "index"])
def test_derivatives(device: str, name: str, kind: str) -> None:
    x, where = torch.randn(25, 2, device=device, dtype=torch.float64), segments(kind, device)

    def function(x: Tensor) -> Tensor:
        return CALLS[name](x, **where) ** 2

    assert torch.autograd.gradcheck(function, x.requires_grad_(), check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, x, fast_mode=True)


@pytest.mark.parametrize("interpolation", ["linear", "nearest"])
def test_the_derivative_by_q(device: str, interpolation: str) -> None:
    x, where = torch.randn(25, 2, device=device, dtype=torch.float64), segments("offsets", device)
    x[3, 0] = torch.nan
    q = torch.tensor([0.13, 0.77], device=device, dtype=torch.float64, requires_grad=True)

    def function(q: Tensor) -> Tensor:
        return ft.segment_quantile(x, q, interpolation=interpolation, skip_nan=True, fill_value=0, **where)

    assert torch.autograd.gradcheck(function, q, check_forward_ad=True)


@pytest.mark.parametrize(("interpolation", "expected"), [("linear", 12), ("lower", 0)])
@pytest.mark.parametrize("skip_nan", [False, True])
def test_a_result_that_is_nan_leaves_the_derivative_by_q_alone(
    device: str, interpolation: str, expected: float, skip_nan: bool
) -> None:
    x = torch.tensor([[torch.nan] * 4, [1, 2, 4, 8]], device=device)
    q, offsets = torch.tensor(0.7, device=device), torch.tensor([0, 4, 8], device=device)
    options: dict[str, Any] = {"interpolation": interpolation}

    def of_rows(q: Tensor) -> Tensor:
        return (ft.nanquantile if skip_nan else ft.quantile)(x, q, 1, **options).nansum()

    def of_segments(q: Tensor) -> Tensor:
        return ft.segment_quantile(x.flatten(), q, offsets=offsets, skip_nan=skip_nan, **options).nansum()

    for function in (of_rows, of_segments):
        assert torch.autograd.grad(function(q.requires_grad_()), q)[0] == expected
        assert torch.func.grad(function)(q) == expected


@pytest.mark.parametrize("name", CALLS)
def test_more_than_eight_dimensions(device: str, name: str) -> None:
    x, where = torch.randn(25, *[2] * 8, device=device).transpose(1, 8), segments("offsets", device)
    found = CALLS[name](x, **where)
    assert torch.equal(found, CALLS[name](x.flatten(1), **where).unflatten(-1, x.shape[1:]))


def test_the_gradient_goes_to_the_first_of_equal_values_and_never_from_padding(device: str) -> None:
    x = torch.tensor([5.0, 7, 5, 5, torch.inf], device=device, requires_grad=True)
    offsets = torch.tensor([0, 4, 4, 5], device=device)
    for name, expected in [("topk", [1] * 5), ("median", [1, 0, 0, 0, 1]), ("quantile", [1, 0, 0, 0, 1])]:
        y = CALLS[name](x, offsets=offsets)
        weights = torch.ones_like(y)
        weights[1] = torch.nan
        assert torch.autograd.grad(y, x, weights)[0].tolist() == expected


def test_the_gradient_repeats_bit_for_bit(device: str) -> None:
    x = torch.randn(3000, 8, device=device, requires_grad=True)
    q, offsets = torch.rand(100, device=device), torch.arange(0, 3001, 10, device=device)
    y = ft.segment_quantile(x, q, offsets=offsets)
    weights = torch.randn_like(y)
    first, *others = (torch.autograd.grad(y, x, weights, retain_graph=True)[0] for _ in range(4))
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("name", CALLS)
def test_transforms(device: str, name: str) -> None:
    x, where = torch.randn(25, 3, device=device, requires_grad=True), segments("index", device)

    def loss(column: Tensor, index: Tensor) -> Tensor:
        return CALLS[name](column, index=index, segments=7).square().sum()

    (expected,) = torch.autograd.grad(loss(x, where["index"]), x)
    for index, dim in [(where["index"], None), (where["index"].expand(3, -1), 0)]:
        torch.testing.assert_close(torch.vmap(torch.func.grad(loss), (1, dim), 1)(x, index), expected)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("kind", ["offsets", "index"])
def test_compiled(device: str, name: str, kind: str) -> None:
    def function(x: Tensor, where: dict[str, Any]) -> Tensor:
        return CALLS[name](x * 2, **where)

    torch.compiler.reset()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    for n in (25, 31):
        x, where = torch.randn(n, 3, device=device, requires_grad=True), segments(kind, device, n)
        got, want = ((y, *torch.autograd.grad(y, x, y)) for y in (compiled(x, where), function(x, where)))
        torch.testing.assert_close(got, want, rtol=0, atol=0)


def replay_on_other_segments(name: str, kind: str) -> None:
    x, where = torch.randn(25, 3, device="cuda", requires_grad=True), segments(kind, "cuda")

    def step() -> tuple[Tensor, ...]:
        y = CALLS[name](x, **where)
        return y.detach(), *torch.autograd.grad(y.square().sum(), x)

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = step()
    where[kind].copy_(where[kind] // 2)
    graph.replay()
    torch.testing.assert_close(replayed, step(), rtol=0, atol=0, msg=lambda text: f"{name}, {kind}: {text}")


@pytest.mark.gpu
def test_a_graph_replays_on_other_segments() -> None:
    """In a new process, the first calls are the captured ones, and no other test's threads or objects can end a
    capture."""
    program = """
from test_torch_segments import CALLS, replay_on_other_segments
for name in CALLS:
    for kind in ("offsets", "index"):
        replay_on_other_segments(name, kind)
"""
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parent, check=True, timeout=300)


@pytest.mark.gpu
def test_a_gpu_leaves_out_what_is_out_of_range() -> None:
    x, index = torch.arange(6.0, device="cuda"), torch.tensor([1, 2**32, 0, 1, -1, 2], device="cuda")
    assert ft.segment_topk(x, 2, index=index, segments=2).indices.tolist() == [[2, -1], [3, 0]]
    offsets = torch.tensor([-4, 2, 1, 99], device="cuda")
    assert ft.segment_median(x, offsets=offsets).indices.tolist() == [0, -1, 3]


def test_the_pyg_example(device: str) -> None:
    pytest.importorskip("torch_geometric")
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/segments/pyg.py"))
    for ratio in (0.3, 12):
        stock, ours = example["compare"](device, ratio)
        assert len(stock) > 5
        torch.testing.assert_close(ours, stock)
