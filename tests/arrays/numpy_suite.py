"""Runs the installed NumPy's tests of its medians, quantiles and percentiles, with ours in their place."""

import fnmatch
import sys
from typing import Any

import ferrostat.numpy
import numpy as np
import pytest

NAMES = ("median", "quantile", "percentile", "nanmedian", "nanquantile", "nanpercentile")
MODULES = ("numpy.lib.tests.test_function_base", "numpy.lib.tests.test_nanfunctions")
# The tests that must fail, by their row in docs/differences.md.
DIFFERENCES = {
    "complex arrays": ("test_nanfunc[[]nanmedian-?d-[FDG]]", "Median::test_allnans[[][FDG]-*"),
    "a subclass": ("test_subclass*",),
    "a q of fractions": ("::test_fraction", "test_weibull_fraction", "test_quantile_gh_29003_Fraction"),
    "a quantile of bool": ("test_correct_quantile_value",),
    "an out that the result broadcasts to": ("test_api", "test_scalar_q"),
    "weights whose sum overflows": ("test_inf_zeroes_err[[]*-weights3]",),
    "the count of warnings": ("TestMedian::test_empty",),
}


class OnlyOurs:
    def __init__(self) -> None:
        for name in NAMES:
            setattr(np, name, getattr(ferrostat.numpy, name))

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        items[:] = [item for item in items if any(name in item.nodeid.lower() for name in NAMES)]
        for item in items:
            for row, patterns in DIFFERENCES.items():
                if any(fnmatch.fnmatchcase(item.nodeid, f"*{pattern}") for pattern in patterns):
                    item.add_marker(pytest.mark.xfail(reason=row, strict=True))


if __name__ == "__main__":
    arguments = ["-q", "--assert=plain", "-p", "no:cacheprovider", "--pyargs", *MODULES]
    sys.exit(pytest.main([*arguments, *sys.argv[1:]], [OnlyOurs()]))
