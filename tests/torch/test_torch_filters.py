"""The three filters: results, gradients, transforms and compilation."""

from typing import Any

import ferrostat.numpy
import ferrostat.torch as ft
import numpy as np
import pytest
import torch
from torch import Tensor

CROSS = [[0, 1, 0], [1, 1, 1], [0, 1, 0]]
CALLS = [
    ("median_filter", {"size": 3, "axes": (1, 2)}),
    ("median_filter", {"size": (1, 4, 7), "mode": "constant", "cval": 0.3, "origin": (0, 1, -2)}),
    ("rank_filter", {"rank": -2, "footprint": CROSS, "axes": (0, 2), "mode": "wrap"}),
    ("percentile_filter", {"percentile": 30, "size": 40, "axes": -1, "mode": "mirror", "skip_nan": True}),
]


@pytest.mark.parametrize(("name", "options"), CALLS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.uint8, torch.int64, torch.bool])
def test_results_are_those_for_arrays(
    device: str, name: str, options: dict[str, Any], dtype: torch.dtype
) -> None:
    x = (torch.rand(3, 30, 20) * 100).sub(40).relu().to(device, dtype).mT
    expected = getattr(ferrostat.numpy, name)(x.cpu().numpy(), **options)
    np.testing.assert_array_equal(getattr(ft, name)(x, **options).cpu().numpy(), expected, strict=True)


def test_a_constant_out_of_range_wraps_as_in_scipy(device: str) -> None:
    x = torch.tensor([7, 9, 8], dtype=torch.uint8, device=device)
    assert ft.median_filter(x, 3, mode="constant", cval=-1).tolist() == [9, 8, 9]


def test_out(device: str) -> None:
    x = torch.randn(9, 9, device=device, dtype=torch.bfloat16)
    expected = ft.median_filter(x.float(), 3).bfloat16()
    assert ft.median_filter(x, 3, out=x) is x and torch.equal(x, expected)
    with pytest.raises(RuntimeError, match="automatic differentiation"):
        ft.median_filter(x.clone().requires_grad_(), 3, out=x)


def test_bad_arguments(device: str) -> None:
    x = torch.randn(9, 9, device=device)
    with pytest.raises(RuntimeError, match="rank not within"):
        ft.rank_filter(x, 5, footprint=torch.tensor(CROSS, device=device))
    with pytest.raises(ValueError, match="invalid origin"):
        ft.median_filter(x, 3, origin=2)
    with pytest.raises(TypeError, match="complex64"):
        ft.median_filter(x.to(torch.complex64), 3)


def test_the_gradient_goes_to_the_first_element_that_holds_the_result(device: str) -> None:
    x = torch.tensor([5.0, 5.0, 5.0, 1.0, 9.0], device=device, requires_grad=True)
    y = ft.median_filter(x, 3, mode="constant", cval=2)
    y.backward(10.0 ** torch.arange(5, device=device))
    assert y.tolist() == [5, 5, 5, 5, 2] and x.grad.tolist() == [11, 100, 1000, 0, 0]


@pytest.mark.parametrize(("name", "options"), CALLS)
def test_derivatives(device: str, name: str, options: dict[str, Any]) -> None:
    x = torch.randn(2, 4, 5, device=device, dtype=torch.float64, requires_grad=True)

    def function(x: Tensor) -> Tensor:
        return getattr(ft, name)(x, **options) ** 2

    assert torch.autograd.gradcheck(function, x, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, x, fast_mode=True)


def test_the_gradient_repeats_bit_for_bit(device: str) -> None:
    x = torch.randn(300, 300, device=device, requires_grad=True)
    y, weights = ft.median_filter(x, 9), torch.randn_like(x)
    first, *others = (torch.autograd.grad(y, x, weights, retain_graph=True)[0] for _ in range(4))
    assert all(torch.equal(first, other) for other in others)


def test_transforms(device: str) -> None:
    x = torch.randn(6, 3, 7, device=device, requires_grad=True)
    y = ft.median_filter(x, 3, axes=(0, 2), mode="constant")

    def loss(image: Tensor) -> Tensor:
        return ft.median_filter(image, 3, mode="constant").square().sum()

    torch.testing.assert_close(torch.vmap(loss, 1)(x), y.square().sum((0, 2)))
    torch.testing.assert_close(
        torch.vmap(torch.func.grad(loss), 1, 1)(x), torch.autograd.grad(y.square().sum(), x)[0]
    )


@pytest.mark.parametrize(
    ("name", "options", "backend"),
    [*((*call, "aot_eager") for call in CALLS), pytest.param(*CALLS[1], "inductor", marks=pytest.mark.slow)],
)
def test_compiled(device: str, name: str, options: dict[str, Any], backend: str) -> None:
    def function(x: Tensor) -> Tensor:
        return getattr(ft, name)(x * 2, **options)

    torch.compiler.reset()
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=True)
    for shape in [(3, 8, 9), (4, 11, 6)]:
        x, weights = torch.randn(shape, device=device, requires_grad=True), torch.randn(shape, device=device)
        got, want = ((y, *torch.autograd.grad(y, x, weights)) for y in (compiled(x), function(x)))
        torch.testing.assert_close(got, want, rtol=0, atol=0)
