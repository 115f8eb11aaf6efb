import importlib

import numpy as np
import pytest


class Layer:
    """Calls one module with NumPy arrays. They reach a GPU by plain copies, so CuPy compiles nothing."""

    def __init__(self, name):
        self.xp = pytest.importorskip(name)
        self.module = importlib.import_module(f"ferrostat.{name}")

    def put(self, value):
        return self.xp.asarray(value.copy()) if isinstance(value, np.ndarray) else value

    def get(self, value):
        if isinstance(value, tuple):
            return tuple(map(self.get, value))
        return value.get(order="A") if self.xp is not np and isinstance(value, self.xp.ndarray) else value

    def __getattr__(self, name):
        def call(a, *arguments, **options):
            return self.get(getattr(self.module, name)(self.put(a), *arguments, **options))

        return call


@pytest.fixture(params=["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
def layer(request):
    return Layer(request.param)
