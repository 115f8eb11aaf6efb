"""CPU calls work on PyTorch's own threads, but for a forked child's."""

import os
import subprocess
import sys
from pathlib import Path

import ferrostat.numpy
import ferrostat.torch as ft
import pytest
import torch

pytestmark = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="threads need two cores")

START = """
import os, signal, torch
torch.set_num_threads(2)
x = torch.randn(512, 2048)
expected = x.topk(5).values.numpy()
"""


def run(program):
    subprocess.run([sys.executable, "-c", START + program], check=True, timeout=120)


def test_no_second_pool_competes_with_pytorchs():
    if Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6] == "0":
        pytest.skip("this system does not say whether a process is forked, so the library keeps its pool")
    run("""
import ferrostat.torch as ft
threads = len(os.listdir("/proc/self/task"))
with ft.patch():
    torch.nn.BatchNorm1d(2048)(x).square().sum().item()
    assert (x.topk(5).values.numpy() == expected).all()
ft.median(x, 1)
assert len(os.listdir("/proc/self/task")) == threads
""")


@pytest.mark.parametrize("before", ["", "import ferrostat.torch as ft; ft.topk(x, 5)"])
def test_a_forked_child_does_not_wait_for_its_parents_threads(before):
    run(f"""
{before}
if (child := os.fork()) == 0:
    signal.alarm(60)
    import ferrostat.torch as ft
    os._exit(int((ft.topk(x, 5).values.numpy() != expected).any()))
assert os.waitpid(child, 0)[1] == 0
""")


@pytest.mark.parametrize("shape", [(700, 96), (3, 5000), (9, 24, 41, 41), (40, 3, 900), (2, 2, 70_001)])
def test_batchnorm_has_the_same_bits_on_either_kind_of_thread(shape):
    x = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    on_the_pool = ferrostat.numpy.batch_norm(x.numpy(), training=True)
    assert (ft.batch_norm(x, None, None, training=True).numpy() == on_the_pool).all()
