"""The median family gives NumPy's values, shapes, types and exceptions."""

import warnings

import numpy as np
import pytest

PICKING_METHODS = ("lower", "higher", "nearest", "inverted_cdf", "closest_observation")
METHODS = (
    *PICKING_METHODS,
    *("linear", "midpoint", "averaged_inverted_cdf", "interpolated_inverted_cdf"),
    *("hazen", "weibull", "median_unbiased", "normal_unbiased"),
)
AXES = (None, 0, -1, (0, 2), [2, 1], (0, 1, 2), ())
QUANTILES = ("quantile", "nanquantile", "percentile", "nanpercentile")


def sample(dtype=np.float64, shape=(6, 5, 8), nans=False):
    rng = np.random.default_rng(0)
    values = rng.uniform(1, 100, shape).astype(dtype)
    if nans:
        values[rng.random(shape) < 0.03] = np.nan
    return values


def agrees(layer, name, a, *arguments, rtol=1e-14, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        got, want = (getattr(each, name)(a, *arguments, **options) for each in (layer, np))
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    np.testing.assert_allclose(got, want, rtol)


@pytest.mark.parametrize("axis", AXES, ids=str)
def test_axes(layer, axis):
    for keepdims in (False, True):
        for name in ("median", "nanmedian"):
            agrees(layer, name, sample(nans=True), axis, keepdims=keepdims)
        for name in QUANTILES:
            for q in (0.3, [0.3], [0.9, 0, 1]):
                agrees(layer, name, sample(nans=True), q, axis, keepdims=keepdims)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "u2", "i4", "u8"])
def test_types(layer, dtype):
    rtol = {"f2": 2e-3, "f4": 3e-7}.get(dtype, 1e-14)
    agrees(layer, "median", sample(dtype), 0, rtol=rtol)
    agrees(layer, "quantile", sample(dtype), 0.3, 2, rtol=rtol)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("dtype", "rtol"), [("f4", 3e-7), ("f8", 1e-14), ("i2", 1e-14), ("i8", 1e-14)])
def test_methods(layer, method, dtype, rtol):
    agrees(layer, "percentile", sample(dtype), [0, 12.5, 37.5, 50, 81], 1, method=method, rtol=rtol)
    agrees(layer, "quantile", sample(dtype), 0.625, 1, method=method, rtol=rtol)


def test_q_of_any_shape_and_type(layer):
    agrees(layer, "quantile", sample(), [[0.1, 0.2], [0.3, 0.4], [0.5, 0.6]], 1)
    agrees(layer, "quantile", sample(), np.linspace(0, 1, 9)[::2], 1)
    agrees(layer, "quantile", sample("f4"), np.float32([0.25, 0.7]), 2, rtol=1e-6)
    agrees(layer, "percentile", sample(), (5, 95), 1)
    assert layer.quantile(sample(), [], 1).shape == (0, 6, 8)


@pytest.mark.parametrize("method", PICKING_METHODS)
@pytest.mark.parametrize("dtype", ["i4", "i8", "u8"])
def test_a_float32_q_gives_a_float32_position(layer, method, dtype):
    for name, whole in (("quantile", 1), ("percentile", 100)):
        q = np.linspace(0, whole, 21).astype(np.float32)
        agrees(layer, name, np.arange(11, dtype=dtype), q, method=method)


@pytest.mark.parametrize("n", [2, 40, 5000, 300_000])
@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_a_result_has_the_precision_of_its_type(layer, dtype, n):
    a = np.zeros((3, n), dtype)
    a[:, n // 2 :] = np.finfo(dtype).eps
    a += 1
    a[1, :2], a[2] = np.nan, -0.0
    q = [0.3, (n / 2 - 0.7) / (n - 1)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        for name, arguments in [
            ("quantile", (q,)),
            ("nanquantile", (q,)),
            ("quantile", (q[1],)),
            ("median", ()),
        ]:
            want = getattr(np, name)(a.astype("f8"), *arguments, axis=1)
            out = None if arguments == (q,) else layer.xp.empty(3)
            got = getattr(layer, name)(a, *arguments, axis=1, out=out)
            np.testing.assert_allclose(got, want, 1e-15)
            assert got.dtype == np.float64 and not np.signbit(got).any()


def test_a_wide_percentile_of_narrow_floats(layer):
    assert layer.percentile(np.float32([1e8, 1e8 + 8]), [30]).tolist() == [100000002.4]
    agrees(layer, "quantile", np.float16([2048, 2050]), np.float32([0.25]))


@pytest.mark.parametrize(
    "values", [np.zeros(0, "i4"), np.array([1, np.nan]), np.array([3e9]), np.array([2**31])]
)
def test_an_integer_out_gets_no_made_up_value(layer, values):
    out = layer.put(np.array([7], "i4"))
    with pytest.raises(ValueError, match="which out's int32 cannot hold"):
        layer.median(values[None], 1, out)
    assert layer.get(out) == 7


def test_large_integers_are_picked_exactly(layer):
    values = np.array([[2**63 + 1, 2**64 - 1, 2**63 + 3], [3, 2, 1]], np.uint64)
    assert layer.quantile(values, [0, 0.6, 1], 1, method="lower").T.tolist() == np.sort(values).tolist()


@pytest.mark.parametrize("method", ["lower", "higher", "nearest"])
@pytest.mark.parametrize("axis", [None, 0, -1, (2, 0), ()], ids=str)
@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_many_q_pick_large_integers_exactly(layer, dtype, axis, method):
    values = np.random.default_rng(0).integers(0, 2**64, (7, 5, 30), np.uint64).view(dtype)
    q = np.random.default_rng(1).random((4, 10))
    for array in (values, values[::-1].T):
        found = layer.quantile(array, q, axis, method=method, keepdims=True)
        expected = np.quantile(array, q, axis, method=method, keepdims=True)
        np.testing.assert_array_equal(found, expected, strict=True)


def test_bool_and_scalars(layer):
    agrees(layer, "median", np.array([True, False, True, False]))
    agrees(layer, "median", np.array(3.0))
    agrees(layer, "quantile", np.array(3.0), [0.5])


def test_views_are_read_in_place(layer):
    host = sample(shape=(12, 9, 10))
    array = layer.put(host)
    for view in [lambda a: a.T, lambda a: a[::-2, 1:, ::3], lambda a: a[:, None, 2, ::-1]]:
        for axis in (None, 0, (1, 2)):
            got = layer.get(layer.module.median(view(array), axis, overwrite_input=True))
            np.testing.assert_allclose(got, np.median(view(host), axis), 1e-15)
    np.testing.assert_array_equal(layer.get(array), host)


def test_out(layer):
    host = sample(shape=(6, 6))
    want = np.median(host, 1)
    for make in [
        lambda a: layer.xp.empty(6),
        lambda a: layer.xp.empty(6, "f4"),
        lambda a: a[5],
        lambda a: a[:, 0],
    ]:
        array = layer.put(host)
        out = make(array)
        assert layer.module.median(array, 1, out) is out
        np.testing.assert_allclose(layer.get(out), want.astype(out.dtype), 1e-15)
    with pytest.raises(ValueError, match=r"out has shape \(5,\)"):
        layer.median(host, 1, layer.xp.empty(5))
    with pytest.raises(TypeError):
        layer.quantile(host, 0.5, 1, layer.xp.empty(6, int))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("median", {}),
        ("nanmedian", {}),
        ("nanquantile", {"q": 0.5}),
        ("quantile", {"q": 0.5, "method": "lower"}),
    ],
)
@pytest.mark.parametrize("dtype", ["u2", "f8"])
def test_an_integer_out(layer, name, options, dtype):
    want = getattr(np, name)(sample(dtype), axis=0, out=np.empty((5, 8), "u2"), **options)
    got = getattr(layer, name)(sample(dtype), axis=0, out=layer.xp.empty((5, 8), "u2"), **options)
    np.testing.assert_array_equal(got, want, strict=True)


def test_empty_input(layer):
    agrees(layer, "median", np.zeros((3, 0)), 0)
    agrees(layer, "quantile", np.zeros((3, 0)), 0.5, 0)
    for name, q in [("median", ()), ("nanmedian", ()), ("nanquantile", (0.5,))]:
        agrees(layer, name, np.zeros((3, 0), int), *q, axis=1)
    with pytest.raises(IndexError, match="empty"):
        layer.quantile(np.zeros((3, 0)), 0.5, 1)


@pytest.mark.parametrize(
    ("name", "arguments", "exception", "words"),
    [
        ("median", (3,), np.exceptions.AxisError, "axis 3"),
        ("median", ((0, -3),), ValueError, "repeated axis"),
        ("median", (1.5,), TypeError, "float"),
        ("quantile", ([0.5, 1.5],), ValueError, r"range \[0, 1\]"),
        ("nanquantile", (np.nan,), ValueError, r"range \[0, 1\]"),
        ("percentile", (-1,), ValueError, r"range \[0, 100\]"),
        ("quantile", ("0.5",), TypeError, None),
        ("quantile", (0.5, None, None, False, "cubic"), ValueError, "cubic"),
    ],
)
def test_bad_arguments_raise_as_in_numpy(layer, name, arguments, exception, words):
    for library in (np, layer):
        with pytest.raises(exception, match=words):
            getattr(library, name)(sample(), *arguments)
    agrees(layer, "median", sample())


def test_limits(layer):
    with pytest.raises(TypeError, match="complex128"):
        layer.median(np.ones(3, complex))
    with pytest.raises(ValueError, match="the limit is 8"):
        layer.median(np.ones((2,) * 9), 0)
    with pytest.raises(ValueError, match="use one of 'linear'"):
        layer.quantile(sample(), 0.5, method="cubic")
