"""Someone who follows the manual in a folder of their own, outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import ferrostat
import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
PAGES = ("docs/install.md", "docs/integration.md", "docs/pytorch-cpp.md")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def snippets(pages=PAGES):
    """The pages' code blocks, as (heading, language, code)."""
    heading = None
    text = "".join((ROOT / page).read_text() for page in pages)
    for title, language, code in re.findall(
        r"^#+ ([^\n]*)|^```(\w*)\n(.*?)^```", text, re.MULTILINE | re.DOTALL
    ):
        heading = title or heading
        if not title:
            yield heading, language, code


def commands(heading):
    (code,) = (code for title, language, code in snippets() if (title, language) == (heading, "sh"))
    return code


class User:
    def __init__(self, home):
        self.home = home
        self.folder = home / "work"
        self.env = {key: value for key, value in os.environ.items() if key != "FERROSTAT_LIBRARY"}
        self.env["TORCH_EXTENSIONS_DIR"] = str(home / "extensions")

    def put_first(self, variable, folder):
        self.env[variable] = os.pathsep.join(filter(None, [str(folder), self.env.get(variable)]))

    def run(self, script, succeeds=True):
        command = ["bash", "-euc", script]
        result = subprocess.run(
            command, cwd=self.folder, env=self.env, capture_output=True, text=True, check=False
        )
        assert (result.returncode == 0) == succeeds, f"{script}\n{result.stdout}\n{result.stderr}"
        return result.stdout if succeeds else result.stderr

    def follow(self, *headings):
        return self.run("".join(map(commands, headings)))


def with_package(home, device="cpu"):
    """A user with the examples, and with the installed package moved to `home/site`."""
    package = Path(ferrostat.cmake_prefix_path())
    if not (package / "lib").is_dir():
        pytest.skip("ferrostat is not installed from a wheel, as `make test` does")
    user = User(home)
    shutil.copytree(package, home / "site/ferrostat")
    for name in ("examples", "c_tests"):
        shutil.copytree(ROOT / name, user.folder / name)
    user.put_first("PYTHONPATH", home / "site")
    # A link to the interpreter would lose its environment.
    (home / "bin").mkdir()
    (home / "bin/python").write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    (home / "bin/python").chmod(0o755)
    user.put_first("PATH", home / "bin")
    user.env["CMAKE_BUILD_PARALLEL_LEVEL"] = "4"
    if device == "cpu":
        user.env["CUDA_VISIBLE_DEVICES"] = ""
    return user


def numbers(output, label):
    (line,) = re.findall(rf"^{label}:(.*)", output, re.MULTILINE)
    return [float(word) for word in line.split()]


def check_example(output, device, indices=False):
    """Every example prints the same three results of the same matrix."""
    x = (np.arange(12.0) * 7 % 12).reshape(3, 4)
    order = np.argsort(-x, kind="stable")[:, :2]
    assert f"on {device}" in output.splitlines()
    assert numbers(output, "top-k values") == np.take_along_axis(x, order, 1).ravel().tolist()
    assert not indices or numbers(output, "top-k indices") == order.ravel().tolist()
    assert numbers(output, "median") == [np.sort(x, None)[5]]
    normalised = (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5)
    np.testing.assert_allclose(numbers(output, "batchnorm"), normalised.ravel(), atol=1e-5)
