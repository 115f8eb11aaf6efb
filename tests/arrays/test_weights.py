"""Weighted quantiles take NumPy's arguments, and give its results and exceptions."""

import functools

import ferrostat.numpy as fs
import numpy as np
import pytest

SHAPE, Q = (6, 5, 8), [0, 0.25, 0.5, 0.9, 1]


def weighted(layer, name, a, q, weights, **options):
    return getattr(layer, name)(a, q, method="inverted_cdf", weights=layer.put(weights), **options)


def sample(dtype="f8"):
    return np.random.default_rng(0).uniform(1, 100, SHAPE).astype(dtype)


@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2), (2, 1), (1, 2, 0)], ids=str)
@pytest.mark.parametrize("name", ["quantile", "nanquantile", "percentile", "nanpercentile"])
def test_axes_and_shapes_of_weights(layer, name, axis):
    a, rng = sample(), np.random.default_rng(1)
    a[1, 2, 3] = np.nan
    axes = np.arange(3) if axis is None else np.atleast_1d(axis) % 3
    reduced = rng.integers(1, 5, np.take(SHAPE, axes))
    spread = np.moveaxis(reduced.reshape(reduced.shape + (1,) * (3 - len(axes))), range(len(axes)), axes)
    # NumPy fails on most weights that lack the input's shape, so it gets them in full.
    for weights, theirs in [(full := rng.random(SHAPE), full), (reduced, np.broadcast_to(spread, SHAPE))]:
        for q, keepdims in [(0.5, False), (Q, True)]:
            want = getattr(np, name)(a, q, axis, method="inverted_cdf", weights=theirs, keepdims=keepdims)
            got = weighted(layer, name, a, q, weights, axis=axis, keepdims=keepdims)
            np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize(("dtype", "weight_dtype"), [("f2", "?"), ("f4", "f2"), ("u1", "i8"), ("i8", "f4")])
def test_types(layer, dtype, weight_dtype):
    a, weights = sample(dtype), np.arange(8).astype(weight_dtype)
    want = np.quantile(a, Q, -1, method="inverted_cdf", weights=weights)
    np.testing.assert_array_equal(weighted(layer, "quantile", a, Q, weights, axis=-1), want, strict=True)


def test_weights_from_the_host(layer):
    quantile = functools.partial(layer.quantile, np.arange(3), 0.5, method="inverted_cdf")
    for weights in ([1, 1, 3], np.array([1, 1, 3], ">i2"), np.array([1, 1, 3], object)):
        assert quantile(weights=weights) == 2
    for bad, words in [([1, -1, 1], "non-negative"), ([1, np.inf, 1], "NaN, inf"), ([0, 0, 0], "all zero")]:
        with pytest.raises(ValueError, match=words):
            quantile(weights=bad)


def test_no_axes(layer):
    assert weighted(layer, "quantile", np.array(3.0), 0.5, np.array(2)) == 3
    np.testing.assert_array_equal(weighted(layer, "quantile", sample(), 0.5, sample(), axis=()), sample())
    assert weighted(layer, "quantile", np.ones((0, 3)), Q, np.ones(3), axis=1).shape == (5, 0)


def test_out_may_be_the_weights(layer):
    weights = layer.put(np.array([1.0, 1, 2]))
    layer.quantile(np.arange(3.0), [0.2, 0.5, 0.6], out=weights, method="inverted_cdf", weights=weights)
    assert layer.get(weights).tolist() == [0, 1, 2]


def test_bad_weights_leave_out_alone():
    out = np.full(2, 7.0)
    with pytest.raises(ValueError, match=r"non-negative, but input_weights has -0\.5 in row 1"):
        fs.quantile(np.eye(2), 0.5, 1, out, method="inverted_cdf", weights=[[1, 1], [1, -0.5]])
    assert out.tolist() == [7, 7]


@pytest.mark.parametrize(
    ("options", "exception"),
    [
        ({"weights": np.ones(SHAPE), "method": "linear"}, ValueError),
        ({"weights": np.ones(8)}, TypeError),
        ({"weights": np.ones(8), "axis": 0}, ValueError),
        ({"weights": np.ones((1, 1, 8)), "axis": 2}, ValueError),
        ({"weights": np.full(SHAPE, "1")}, TypeError),
    ],
)
def test_bad_arguments_raise_as_in_numpy(layer, options, exception):
    for library in (np, layer):
        with pytest.raises(exception):
            library.quantile(sample(), 0.5, **{"method": "inverted_cdf"} | options)


@pytest.mark.gpu
@pytest.mark.parametrize("n", [20, 2000, 50_000])
def test_a_graph_follows_its_weights(n):
    cupy, module = pytest.importorskip("cupy"), pytest.importorskip("ferrostat.cupy")
    rng = np.random.default_rng(0)
    values = rng.random((3, n))
    with cupy.cuda.Stream(non_blocking=True) as stream:
        a, weights = cupy.asarray(values), cupy.empty(n)
        stream.begin_capture()
        result = module.quantile(a, Q, 1, method="inverted_cdf", weights=weights)
        graph = stream.end_capture()
        for given in (rng.random(n), np.zeros(n), 1e9 * rng.integers(0, 3, n)):
            weights.set(given)
            graph.launch()
            want = np.quantile(values, Q, 1, method="inverted_cdf", weights=given) if given.any() else np.nan
            np.testing.assert_array_equal(result.get(), want)
