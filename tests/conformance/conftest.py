import functools
import os

import pytest

from . import backends
from .job import Case

GPU_PLANS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "portable")]
shared_backend = functools.cache(backends.named)


def pytest_make_parametrize_id(val):
    return str(val) if isinstance(val, Case) else None


def lend(name):
    backend = shared_backend(name)
    yield backend
    try:
        backend.synchronize()
    except RuntimeError as error:
        # A faulting kernel breaks the process's context, and every later test would fail for it.
        if "PYTEST_XDIST_WORKER" in os.environ:
            os._exit(1)  # pytest-xdist blames this test, and starts a new worker.
        pytest.exit(f"the CUDA context is lost: {error}", returncode=1)


@pytest.fixture(params=["cpu", *GPU_PLANS])
def backend(request):
    yield from lend(request.param)


@pytest.fixture(params=GPU_PLANS)
def gpu_backend(request):
    yield from lend(request.param)
