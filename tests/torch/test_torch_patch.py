"""`patch`: unchanged code runs ferrostat's kernels, and PyTorch is as before afterwards."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ferrostat.torch as ft
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

KERNELS = ["batchnorm_forward", "topk", "median", "kthvalue", "median", "quantile", "quantile"]


def unchanged_code(layer, x):
    y = layer(x)
    picks = (
        torch.topk(y, 2).values,
        y.median(),
        y.kthvalue(2, dim=0).values,
        torch.nanmedian(input=y, dim=1)[0],
    )
    return sum(pick.sum() for pick in picks) + y.quantile(0.3) + torch.nanquantile(y, 0.6, 1).sum()


def step(run, device):
    torch.manual_seed(0)
    x = torch.randn(6, 5, device=device, dtype=torch.float64, requires_grad=True)
    loss = run(nn.BatchNorm1d(5, device=device, dtype=torch.float64), x)
    return loss, torch.autograd.grad(loss, x)


def snapshot():
    names = ("topk", "median", "nanmedian", "kthvalue", "quantile", "nanquantile")
    functions = [vars(owner).get(name) for owner in (torch, torch.Tensor) for name in names]
    return [*functions, F.batch_norm, torch.compiler.config.cache_key_tag]


def test_forward_backward_and_other_threads(device, calls):
    expected = step(unchanged_code, device)
    assert calls == []
    with ft.patch(), ThreadPoolExecutor(1) as pool:
        for run in (step, lambda *arguments: pool.submit(step, *arguments).result()):
            calls.clear()
            assert_close(run(unchanged_code, device), expected)
            assert calls[: len(KERNELS)] == KERNELS
            assert calls[-1] == "batchnorm_backward"


def test_undo_nesting_and_exceptions(calls):
    before, x = snapshot(), torch.randn(5)
    outer = ft.patch()
    try:
        with pytest.raises(RuntimeError, match="out of range"), ft.patch() as inner:
            x.topk(9)
        inner.undo()
        x.median()
    finally:
        outer.undo()
    outer.undo()
    x.median()
    assert calls == ["median"]
    assert snapshot() == before


def test_numpys_argument_names(calls):
    x = torch.randn(4, 5)
    expected = x.median(axis=1, keepdims=True)
    with ft.patch():
        assert_close(x.median(axis=1, keepdims=True), expected)
    assert calls == ["median"]


def test_the_functions_can_be_pickled():
    with ft.patch():
        functions = [torch.topk, torch.Tensor.median, F.batch_norm]
        assert pickle.loads(pickle.dumps(functions)) == functions


def test_what_ferrostat_lacks_goes_to_pytorch(calls):
    class Special(torch.Tensor):
        pass

    x = torch.randn(4, 5)
    deep = x.view(4, 5, *[1] * 7)
    with ft.patch():
        assert type(x.as_subclass(Special).median()) is Special
        assert torch.topk(x.as_subclass(Special), 2).values.shape == (4, 2)
        assert torch.topk(x.to("meta"), 2).values.is_meta
        assert F.batch_norm(deep, None, None, training=True).shape == deep.shape
        assert torch.fx.symbolic_trace(lambda t: torch.topk(t, 2))(x.as_subclass(Special))[0].shape == (4, 2)
    assert calls == []


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["inductor", "eager"])
def test_compile(device, backend, calls):
    def compiled_step():
        calls.clear()
        return step(torch.compile(unchanged_code, fullgraph=True, backend=backend), device)

    torch.compiler.reset()
    expected = step(unchanged_code, device)
    with ft.patch():
        assert_close(compiled_step(), expected)
    assert set(calls) == {*KERNELS, "batchnorm_backward"}


@pytest.mark.slow
def test_the_compilers_disk_cache_tells_patched_from_stock(calls):
    def run():
        torch.compiler.reset()
        x = torch.randn(9)
        assert torch.compile(lambda t: t.median(), fullgraph=True)(x) == x.sort().values[4]

    run()
    with ft.patch(), ThreadPoolExecutor(1) as pool:
        pool.submit(run).result()
    run()
    assert calls == ["median"]


FIRST_USE_UNDER_PATCH = """
import torch, ferrostat.torch

def best(x):
    return torch.topk(x, 2)[0] + x.median()

def use():
    torch.compiler.reset()
    x = torch.arange(5.0)
    assert torch.compile(best, fullgraph=True, backend="eager")(x).tolist() == [6, 5]
    if hasattr(torch.jit, "script"):
        assert torch.jit.script(best)(x).tolist() == [6, 5]
        assert torch.jit.script(torch.nn.BatchNorm1d(1))(x[:, None])[2].abs() < 1e-6

with ferrostat.torch.patch():
    use()
use()
"""


@pytest.mark.slow
def test_tables_that_pytorch_fills_under_the_patch_stay_right(tmp_path):
    script = tmp_path / "first_use.py"
    script.write_text(FIRST_USE_UNDER_PATCH)
    finished = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stderr
