"""The snippets of the pages on arrays, filters, segments and semantics, and the CuPy examples."""

import re
import subprocess
import sys
from pathlib import Path

import ferrostat
import numpy as np
import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("page", "with_cupy"),
    [
        ("semantics", False),
        ("filters", False),
        ("segments", False),
        ("arrays", False),
        pytest.param("arrays", True, marks=pytest.mark.gpu),
    ],
)
def test_snippets(page, with_cupy):
    path = ROOT / f"docs/{page}.md"
    blocks = re.findall(r"^```python\n(.*?)^```", path.read_text(), re.MULTILINE | re.DOTALL)
    # A machine with a GPU need not have dask.
    program = "\n".join(block for block in blocks if ("dask" if with_cupy else "cupy") not in block)
    for word, module in (("import torch", "torch.nn"), ("import dask", "dask.array")):
        if word in program:
            pytest.importorskip(module)
    assert "assert" in program
    exec(compile(program, str(path), "exec"), {})  # noqa: S102


def run_example(name, folder):
    command = [sys.executable, str(ROOT / "examples/cupy" / name)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return dict(line.split(": ") for line in done.stdout.splitlines())


@pytest.mark.gpu
def test_arrays_example(tmp_path):
    printed = {
        label: np.array(text.split(), float) for label, text in run_example("arrays.py", tmp_path).items()
    }
    x = (np.arange(12.0) * 7 % 12).reshape(3, 4)
    expected = {
        "top-k values": np.sort(x)[:, :1:-1],
        "top-k indices": np.argsort(x)[:, :1:-1],
        "median": np.median(x),
        "batchnorm": (x - x.mean(0)) / x.std(0),
        "weight gradient": [3] * 4,
    }
    for label, want in expected.items():
        np.testing.assert_allclose(printed[label], np.ravel(want), atol=1e-4, err_msg=label)


@pytest.mark.gpu
def test_raw_module_example(tmp_path):
    if not (Path(ferrostat.cmake_prefix_path()) / "share").is_dir():
        pytest.skip("only an installed package has the fatbins")
    printed = run_example("raw_module.py", tmp_path)
    order = np.argsort(
        -np.square(np.random.default_rng(0).standard_normal(100_000, np.float32)), kind="stable"
    )
    peaks = [list(map(int, line.split())) for line in printed.values()]
    assert peaks == [order[:10].tolist(), order[10:20].tolist()]
