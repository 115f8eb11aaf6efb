"""Sizes and values of k that a compiled or exported graph learns only as it runs."""

from collections.abc import Callable
from typing import Any

import ferrostat.torch as ft
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import grad
from torch.testing import assert_close

pytestmark = pytest.mark.slow


def rows(x: Tensor) -> Tensor:
    return x[x[:, 0] > 0]


def normalised(m: Any, x: Tensor) -> Tensor:
    if m is ft:
        return ft.batch_norm(x, None, None, training=True, activation="relu", residual=x)
    return (F.batch_norm(x, None, None, training=True) + x).relu()


CALLS: dict[str, Callable[..., Any]] = {
    "topk": lambda m, x, k: m.topk(x[x > 0], 2),
    "topk of at most all": lambda m, x, k: m.topk(y := x[x > 0], torch.sym_min(y.shape[0], 40)),
    "topk of some rows": lambda m, x, k: m.topk(rows(x), 2),
    "lengths": lambda m, x, k: m.topk(
        y := rows(x), 2, **{"lengths": k.expand(y.shape[0]) + 9} if m is ft else {}
    ),
    "item": lambda m, x, k: m.topk(x, k.item()),
    "tensor": lambda m, x, k: m.topk(x, k),
    "kthvalue": lambda m, x, k: m.kthvalue(x[x > 0], k.item()),
    "median": lambda m, x, k: m.median(x[x > 0], 0),
    "whole median": lambda m, x, k: (m.nanmedian(x[x > 0]),),
    "quantile": lambda m, x, k: (m.quantile(x[x > 0], 0.3), m.nanquantile(rows(x), 0.3, 0)),
    "q with a gradient": lambda m, x, k: (m.quantile(rows(x), x[0, :2].sigmoid(), 1),),
    "batchnorm": lambda m, x, k: (normalised(m, rows(x)),),
    "batchnorm of images": lambda m, x, k: (normalised(m, rows(x).unflatten(1, (2, 2, 2))),),
    "batchnorm of columns": lambda m, x, k: (normalised(m, rows(x).t().contiguous().t()),),
}


class Call(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.function = CALLS[name]

    def forward(self, x: Tensor, k: Tensor) -> Any:
        return tuple(self.function(ft, x, k))


@pytest.mark.parametrize("way", ["compile", "export"])
@pytest.mark.parametrize("name", CALLS)
def test_one_graph_serves_any_data(device: str, name: str, way: str) -> None:
    torch.compiler.reset()
    batches = [x.requires_grad_() for x in torch.randn(2, 20, 8, dtype=torch.float64).to(device)]
    if way == "compile":
        run = torch.compile(Call(name), fullgraph=True, backend="aot_eager")
    else:
        run = torch.export.export(Call(name), (batches[0], torch.tensor(2, device=device))).module()
    for x, k in zip(batches, (2, 3), strict=True):
        count = torch.tensor(k, device=device)
        with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True):
            found, expected = run(x, count), tuple(CALLS[name](torch, x, count))
        assert_close(found, expected)
        assert_close(grad(found[0].sin().sum(), x), grad(expected[0].sin().sum(), x))


def test_a_layer_tracks_a_batch_of_unknown_size(device: str) -> None:
    torch.compiler.reset()
    ours, stock = (m.BatchNorm1d(8, device=device) for m in (ft, nn))
    compiled = torch.compile(lambda x: ours(rows(x)), fullgraph=True, backend="aot_eager")
    for x in torch.randn(2, 20, 8).to(device):
        with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
            assert_close((compiled(x), ours.state_dict()), (stock(rows(x)), stock.state_dict()))


def test_too_few_values_are_refused_as_the_graph_runs(device: str) -> None:
    torch.compiler.reset()
    compiled = torch.compile(lambda x: ft.topk(x[x > 0], 2), fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert compiled(torch.arange(3.0, device=device)).values.tolist() == [2, 1]
        with pytest.raises(RuntimeError, match=r"assertion|out of range"):
            compiled(torch.arange(3.0, device=device) - 1)


@pytest.mark.parametrize("make", [np.int64, np.uint8, np.array, torch.tensor, lambda k: torch.tensor([k])])
def test_k_may_be_any_integer_that_pytorch_takes(device: str, make: Callable[[int], Any]) -> None:
    def select(x: Tensor, k: Any) -> Any:
        return *ft.topk(x, k), *ft.kthvalue(x, k)

    torch.compiler.reset()
    x, compiled = torch.randn(4, 6, device=device), torch.compile(select, fullgraph=True, backend="aot_eager")
    for k in (2, 3):
        with torch._dynamo.config.patch(capture_scalar_outputs=True):
            assert_close([select(x, make(k)), compiled(x, make(k))], [(*x.topk(k), *x.kthvalue(k))] * 2)
