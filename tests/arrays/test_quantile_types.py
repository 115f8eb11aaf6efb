"""On the host the median family also takes times, long doubles, objects and pandas' nullable columns."""

import re
import subprocess
import sys
import warnings
from fractions import Fraction
from pathlib import Path

import ferrostat.numpy as fs
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from .test_quantile import METHODS

Q = [0, 0.1, 0.37, 0.5, 0.75, 1]


def times(dtype):
    """Nanoseconds that float64 cannot tell apart, on both sides of zero. One row has a NaT."""
    rng = np.random.default_rng(0)
    a = (rng.choice([-(2**61), 0, 2**61], (4, 3, 10)) + rng.integers(-99, 99, (4, 3, 10))).astype(dtype)
    a[1, 2, 3] = "NaT"
    return a


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", ["M8[ns]", "m8[s]"])
def test_times(dtype, method):
    a = times(dtype)
    for name in ("quantile", "nanquantile"):
        for q, axis in [(Q, -1), (Q, (2, 0)), (0.3, None)]:
            got, want = (getattr(each, name)(a, q, axis, method=method) for each in (fs, np))
            assert type(got) is type(want)
            assert_array_equal(got, want, strict=True)


def test_medians_and_weights_of_times():
    a, weights = times("m8[ns]"), np.arange(120).reshape(4, 3, 10)
    assert_array_equal(fs.median(a, -1, keepdims=True), np.median(a, -1, keepdims=True), strict=True)
    assert fs.nanmedian(a[1, 2]) == np.median(np.delete(a[1, 2], 3))
    assert fs.median(np.array(["2000-01-01", "2000-01-05"], ">M8[D]")) == np.datetime64("2000-01-03")
    out, options = np.empty((6, 4, 3), a.dtype), {"method": "inverted_cdf", "weights": weights}
    assert fs.nanquantile(a, Q, -1, out, **options) is out
    assert_array_equal(out, np.nanquantile(a, Q, -1, **options))


def test_the_ends_of_time():
    ends = np.array([2**63 - 1, -(2**63), 1 - 2**63]).view("M8[ns]")
    assert fs.nanquantile(ends, [0, 1]).tolist() == [1 - 2**63, 2**63 - 1]
    assert fs.nanmedian(ends).item() == 0
    assert abs(fs.nanquantile(ends, 0.75).item() - 2**62) <= 1


@pytest.mark.parametrize(
    "a", [None, {1, 2, 3}, {1: 2}.values(), (i for i in range(3)), np.array(["a", "b", "c"], object)]
)
def test_an_object_without_arithmetic_is_not_its_own_median(a):
    for function in (fs.median, fs.nanmedian, lambda a: fs.quantile(a, 0.5)):
        with pytest.raises(TypeError, match="cannot be interpolated"):
            function(a)


@pytest.mark.parametrize("dtype", [object, np.longdouble])
def test_neighbours_whose_difference_overflows(dtype):
    most = np.finfo(np.float64 if dtype is object else dtype).max
    a = np.array([most, -most], dtype)
    assert fs.median(a) == 0
    assert fs.quantile(a, [0, 0.25, 1]).tolist() == [-most, -most * 0.75 + most * 0.25, most]


def test_long_doubles_and_objects_keep_their_precision():
    a = 1 + np.finfo(np.longdouble).eps * np.array([4, 0, np.nan, 8, 2], np.longdouble)
    assert_array_equal(fs.nanquantile(a, [0, 0.5, 1]), np.nanquantile(a, [0, 0.5, 1]), strict=True)
    assert fs.quantile(np.array([0, np.inf], np.longdouble), 0.75) == np.inf
    assert fs.median([Fraction(1, 3), Fraction(2, 3), 5, -1]) == Fraction(1, 2)
    assert fs.quantile([2**70 + 1, 2**70, 2**70 + 2], 0.5) == 2**70 + 1
    with pytest.raises(TypeError):
        fs.median([1, None])


@pytest.mark.parametrize("dtype", ["f4", "m8[s]", "g"])
def test_each_slice_of_only_nan_warns(dtype):
    a = np.full((300, 2), "NaT" if dtype == "m8[s]" else np.nan, dtype)
    a[0, 0] = 1
    for rows, count in [(1, 0), (4, 3), (300, 100)]:
        for call in (lambda a: fs.nanmedian(a, 1), lambda a: fs.nanpercentile(a, [10, 20], 1)[1]):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                assert np.isnan(call(a[:rows])).sum() == rows - 1
            seen = [(each.category, str(each.message), each.filename) for each in caught]
            assert seen == [(RuntimeWarning, "All-NaN slice encountered", __file__)] * count
    with pytest.warns(RuntimeWarning, match="empty slice"):
        assert np.isnan(fs.median(a[:0]))


def test_nullable_columns():
    pandas = pytest.importorskip("pandas")
    columns = {"Int64": [1, None, 4], "Float32": [None, 0.5, 2], "boolean": [True, None, False]}
    frame = pandas.DataFrame({dtype: pandas.array(values, dtype) for dtype, values in columns.items()})
    assert_array_equal(fs.nanmedian(frame, 0), np.array([2.5, 1.25, 0.5]), strict=True)
    for name, want in zip(columns, [2.5, 1.25, 0.5], strict=True):
        for column in (frame[name], frame[name].array, pandas.Index(frame[name])):
            assert fs.nanmedian(column) == want and np.isnan(fs.median(column))
    whole = pandas.DataFrame({"a": [2**62 + 1, 2**62], "b": [1, 2]}, dtype="Int64")
    assert fs.topk(whole, 1, 0).values.tolist() == [[2**62 + 1, 2]]
    assert fs.quantile(whole["a"], 0.5, method="inverted_cdf", weights=whole["b"]) == 2**62
    dates = pandas.Series(pandas.to_datetime(["2000-01-01", None, "2000-01-03"]))
    for column in (dates, dates.dt.tz_localize("UTC")):
        assert fs.nanquantile(column, 0.5) == fs.nanmedian(column) == column.median()


def test_numpys_own_tests(tmp_path):
    pytest.importorskip("hypothesis")
    if not np.__version__.startswith("2.4."):
        pytest.skip("the list of differences is for NumPy 2.4")
    script = Path(__file__).with_name("numpy_suite.py")
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    passed, differing = (int(re.search(rf"(\d+) {word}", done.stdout)[1]) for word in ("passed", "xfailed"))
    assert passed > 950 and passed > 0.95 * (passed + differing)
