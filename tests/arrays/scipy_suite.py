"""Runs the installed SciPy's tests of its three rank filters, with ours in their place."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import ferrostat.numpy
import pytest
from scipy import ndimage
from scipy._lib._array_api import xp_capabilities_table

NAMES = ("median_filter", "rank_filter", "percentile_filter")


def replace(name: str) -> Callable[..., Any]:
    """SciPy's tests look a function up in its table of capabilities."""
    theirs, ours = getattr(ndimage, name), functools.partial(getattr(ferrostat.numpy, name))
    ours.__name__ = name
    xp_capabilities_table[ours] = xp_capabilities_table[theirs]
    setattr(ndimage, name, ours)
    return ours


class OnlyOurs:
    def __init__(self) -> None:
        self.functions = [replace(name) for name in NAMES]

    def calls_ours(self, item: Any) -> bool:
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        if callables := [
            value for value in parameters if hasattr(value, "__name__") and "filter" in value.__name__
        ]:
            return any(value in self.functions for value in callables)
        return any(name in inspect.getsource(item.function) for name in NAMES)

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        items[:] = filter(self.calls_ours, items)


if __name__ == "__main__":
    arguments = ["-q", "-p", "no:cacheprovider", "--pyargs", "scipy.ndimage.tests.test_filters"]
    sys.exit(pytest.main([*arguments, *sys.argv[1:]], [OnlyOurs()]))
