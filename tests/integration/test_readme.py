"""The snippets of README.md."""

import ctypes
import subprocess

import ferrostat
import numpy as np
import pytest
from new_user import DEVICES, ROOT, commands, snippets

FERROSTAT_MEMORY_HOST = 1


def snippet(language):
    (code,) = (code for _, kind, code in snippets(["README.md"]) if kind == language)
    return code


def test_the_commands_are_those_that_the_project_runs():
    demo, test, install = (line.split("#")[0].strip() for line in snippet("sh").splitlines())
    assert install == commands("For Python").strip()
    for command, step in ((demo, "bench.demo"), (test, "pytest")):
        assert step in subprocess.check_output([*command.split(), "--dry-run"], cwd=ROOT, text=True)


@pytest.mark.parametrize("device", DEVICES)
def test_the_pytorch_snippet(device, monkeypatch):
    torch = pytest.importorskip("torch")
    if device == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    names = {}
    exec(snippet("python"), names)  # noqa: S102
    x, expected = names["x"], names["x"].sort(descending=True, stable=True)
    assert x.device.type == device
    assert torch.equal(names["values"], expected.values[:, :100])
    assert torch.equal(names["indices"], expected.indices[:, :100])
    assert names["middle"] == x.median()
    torch.testing.assert_close(names["y"], torch.nn.functional.batch_norm(x, None, None, training=True))


def test_the_c_snippet_is_also_cpp():
    flags = ["-std=c++20", "-Wall", "-Wpedantic", "-Werror", "-fsyntax-only", f"-I{ROOT / 'include'}"]
    result = subprocess.run(["c++", *flags, "-xc++", "-"], input=snippet("c"), text=True, check=False)
    assert result.returncode == 0


def test_the_c_snippet(tmp_path):
    flags = ["-std=c99", "-Wall", "-Werror", "-shared", "-fPIC", f"-I{ROOT / 'include'}", "-xc", "-"]
    subprocess.run(["cc", *flags, "-o", tmp_path / "top100.so"], input=snippet("c"), text=True, check=True)
    ctypes.CDLL(ferrostat.library_path(), ctypes.RTLD_GLOBAL)
    top100 = ctypes.CDLL(str(tmp_path / "top100.so")).top100

    x = np.random.default_rng(0).normal(size=(3, 500)).astype(np.float32)
    values, indices = np.empty((3, 100), np.float32), np.empty((3, 100), np.int64)
    shape, workspace = np.array(x.shape, np.int64), np.empty(5 << 20, np.uint8)
    pointers = [array.ctypes for array in (shape, x, values, indices, workspace)]
    assert top100(FERROSTAT_MEMORY_HOST, *pointers, ctypes.c_size_t(workspace.size), None) == 0
    assert np.array_equal(indices, np.argsort(-x, kind="stable")[:, :100])
    assert np.array_equal(values, np.take_along_axis(x, indices, 1))
