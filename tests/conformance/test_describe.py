"""The launches that ferrostat_describe lists give each operation's result."""

import ctypes
import math
import random
from pathlib import Path

import ferrostat
import numpy as np
import pytest
from ferrostat import _abi

from . import variety
from .backends import Cuda, Host
from .batchnorm import BatchNorm
from .job import Job
from .selection import TopK
from .test_streams import CASES

KERNELS = Path(ferrostat.cmake_prefix_path()) / "share/ferrostat/kernels"


def describe(call, visit, /, **changes):
    *pointers, workspace, workspace_bytes = call.arguments.values()
    arguments = {
        "operation": getattr(_abi, f"OPERATION_{call.operation.upper()}"),
        "desc": ctypes.addressof(call.desc),
        "pointers": (ctypes.c_void_p * len(pointers))(*pointers),
        "pointer_count": len(pointers),
        "workspace": workspace,
        "workspace_bytes": workspace_bytes,
        "visit": _abi.LaunchVisitor(lambda launch, _: visit(launch.contents)),
        "context": None,
    }
    return _abi.library.ferrostat_describe(*(arguments | changes).values())


def launches(job):
    listed = []

    def keep(launch):
        parameters = bytearray(ctypes.string_at(launch.parameters, launch.parameter_bytes))
        geometry = tuple(launch.grid), tuple(launch.block), launch.shared_bytes
        listed.append((launch.module.decode(), launch.kernel.decode(), *geometry, parameters))

    for call in job.calls:
        assert describe(call, keep) == _abi.OK, f"{job.case}: {call.operation}: {_abi.last_error()}"
    return listed


@pytest.mark.gpu
@pytest.mark.skipif(not KERNELS.is_dir(), reason="only an installed package has the fatbins")
@pytest.mark.parametrize("case", CASES)
def test_replaying_them_gives_the_result(case):
    import cupy

    job = Job(Cuda("portable"), case)
    with job.backend.queue:
        for module, kernel, grid, block, shared_bytes, parameters in launches(job):
            function = cupy.RawModule(path=str(KERNELS / f"{module}.fatbin")).get_function(kernel)
            function(
                grid, block, (np.frombuffer(parameters, f"V{len(parameters)}"),), shared_mem=shared_bytes
            )
    job.verify()


class Pretend(Host):
    """Host memory under a descriptor for CUDA, which is enough to list launches."""

    memory = _abi.MEMORY_CUDA


EMPTY = [BatchNorm(shape, cuts=cuts) for shape in [(0, 1), (0, 5), (4, 8, 0)] for cuts in (None, ())]


@pytest.mark.parametrize("case", CASES + EMPTY)
def test_they_are_listed_without_a_driver(case):
    check_launches(case)


def test_random_cases_have_launches_within_the_limits():
    for seed in range(300):
        check_launches(variety.any_case(random.Random(seed), 100_000))


def check_launches(case):
    job = Job(Pretend(), case)
    listed = launches(job)
    assert listed or getattr(case, "k", None) == 0, f"{case} has no launches"
    for module, kernel, grid, block, shared_bytes, parameters in listed:
        assert module and kernel and min(grid) > 0 and 0 < math.prod(block) <= 1024
        assert shared_bytes <= 48 << 10 and 0 < len(parameters) <= 4096
    job.collect(written=False)


@pytest.mark.parametrize(
    ("backend", "changes", "words"),
    [
        (Host(), {}, "has no launches"),
        (Pretend(), {"operation": 0}, "operation is 0"),
        (Pretend(), {"desc": None}, "desc is null"),
        (Pretend(), {"pointer_count": 2}, "pointer_count is 2"),
        (Pretend(), {"visit": _abi.LaunchVisitor()}, "visit is null"),
    ],
)
def test_bad_arguments(backend, changes, words):
    job, visited = Job(backend, TopK((3, 40), 5)), []
    assert describe(job.calls[0], visited.append, **changes) == _abi.ERROR_INVALID_ARGUMENT
    assert words in _abi.last_error() and not visited
