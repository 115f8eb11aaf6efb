"""OMP_NUM_THREADS and threadpoolctl, each in a process of its own, whose threads are then counted."""

import os
import subprocess
import sys

import pytest

CORES = len(os.sched_getaffinity(0))
PRELUDE = """
import os, numpy
def starts_threads():
    before = len(os.listdir("/proc/self/task"))
    fs.median(numpy.zeros((64, 10_000), "f4"), 1)
    return len(os.listdir("/proc/self/task")) > before
"""


def run(program, omp=None):
    environment = {key: value for key, value in os.environ.items() if key != "OMP_NUM_THREADS"}
    environment |= {} if omp is None else {"OMP_NUM_THREADS": omp}
    command = [sys.executable, "-c", PRELUDE + program]
    return subprocess.check_output(command, env=environment, text=True).split()


@pytest.mark.parametrize(("omp", "cap"), [("1", 1), (" 1,4", 1), ("many", 0)])
def test_omp_num_threads_without_threadpoolctl(omp, cap):
    program = """
import sys
sys.modules["threadpoolctl"] = None
import ferrostat.numpy as fs
print(fs.get_num_threads(), starts_threads())
"""
    assert run(program, omp) == [str(cap), str(cap == 0 and CORES > 1)]


@pytest.mark.parametrize(
    "imports", ["threadpoolctl, ferrostat.numpy as fs", "ferrostat.numpy as fs, threadpoolctl"]
)
def test_threadpoolctl(imports):
    pytest.importorskip("threadpoolctl", "3.2")
    program = f"""
import {imports}
def count():
    (ours,) = (each for each in threadpoolctl.threadpool_info() if each["user_api"] == "ferrostat")
    return ours["num_threads"]
with threadpoolctl.threadpool_limits(1):
    print(count(), starts_threads())
print(count(), fs.get_num_threads(), starts_threads())
"""
    assert run(program) == ["1", "False", str(CORES), "0", str(CORES > 1)]
