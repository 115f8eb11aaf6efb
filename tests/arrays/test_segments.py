"""Selection by segment, against NumPy's own functions on each segment."""

import itertools
import warnings
from typing import Any, get_args

import ferrostat.numpy
import numpy as np
import pytest
from ferrostat._arrays.quantile import Method

OFFSETS = np.array([2, 9, 9, 10, 210, 240])


def values(dtype: Any, *features: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 50, (243, *features)).astype(dtype)


def each_segment(function: Any, a: np.ndarray, fill: float) -> np.ndarray:
    results = [function(a[start:end] if end > start else a[:1]) for start, end in itertools.pairwise(OFFSETS)]
    results[1] = np.full_like(results[1], fill)
    return np.stack(results, -a.ndim)


@pytest.mark.parametrize("dtype", [np.float32, np.uint8, np.int64, np.bool_])
def test_topk(layer: Any, dtype: Any) -> None:
    a = values(dtype, 3)
    found, indices = layer.segment_topk(a, 8, offsets=layer.put(OFFSETS), largest=False)
    assert (found.shape, found.dtype, indices.dtype) == ((5, 8, 3), dtype, np.int64)
    for i, (start, end) in enumerate(itertools.pairwise(OFFSETS)):
        order = start + np.argsort(a[start:end], 0, stable=True)[:8]
        padding = [(0, 8 - len(order)), (0, 0)]
        np.testing.assert_array_equal(indices[i], np.pad(order, padding, constant_values=-1))
        np.testing.assert_array_equal(found[i], np.pad(np.take_along_axis(a, order, 0), padding))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int16])
def test_median(layer: Any, dtype: Any) -> None:
    a = values(dtype, 2, 3)
    for offsets in (layer.put(OFFSETS), layer.put(OFFSETS.astype(np.int32)), OFFSETS.tolist()):
        expected = each_segment(lambda part: np.median(part, 0), a, np.nan)
        np.testing.assert_array_equal(layer.segment_median(a, offsets=offsets), expected, strict=True)


@pytest.mark.parametrize("method", get_args(Method))
@pytest.mark.parametrize("dtype", [np.float32, np.int16])
def test_quantile_is_the_module_s_own(layer: Any, method: str, dtype: Any) -> None:
    a = values(dtype, 2)
    for q in (0.3, np.array([[0, 0.5, 0.99]]), np.float32([0.25])):
        expected = each_segment(lambda part, q=q: layer.quantile(part, q, 0, method=method), a, 7)
        found = layer.segment_quantile(a, layer.put(q), offsets=OFFSETS, method=method, fill_value=7)
        np.testing.assert_array_equal(found, expected, strict=True)


def test_an_empty_segment_of_integers_gives_0(layer: Any) -> None:
    a = np.array([2**62 + 1, 5])
    assert layer.segment_quantile(a, 1, offsets=[0, 0, 2], method="lower").tolist() == [0, 2**62 + 1]
    with pytest.raises(ValueError, match="fill_value is nan"):
        layer.segment_quantile(a, 1, offsets=[0, 2], method="lower", fill_value=np.nan)


def test_nan_spreads_or_is_skipped(layer: Any) -> None:
    a, offsets = np.array([1, np.nan, 4, 2, 8, -np.inf, np.inf]), [0, 3, 3, 5, 7]
    np.testing.assert_array_equal(layer.segment_median(a, offsets=offsets), [np.nan, np.nan, 5, np.nan])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        skipped = layer.segment_median(a, offsets=offsets, skip_nan=True, fill_value=-1)
    np.testing.assert_array_equal(skipped, [2.5, -1, 5, np.nan])


def test_a_segment_of_only_nan_warns_on_the_host() -> None:
    with pytest.warns(RuntimeWarning, match="All-NaN") as caught:
        found = ferrostat.numpy.segment_quantile([np.nan, 1], 0.5, offsets=[0, 1, 2], skip_nan=True)
    assert caught[0].filename == __file__
    np.testing.assert_array_equal(found, [np.nan, 1])


@pytest.mark.parametrize("segments", [9, 127, 128, 40_000])
def test_an_index_in_any_order(layer: Any, segments: int) -> None:
    a = values(np.float32, 2)
    index = np.random.default_rng(1).choice([0, 3, 4, segments - 1], len(a))
    where = {"index": layer.put(index), "segments": segments}
    indices, medians = layer.segment_topk(a, 200, largest=False, **where)[1], layer.segment_median(a, **where)
    for i in (0, 3, 4, segments - 1):
        places = np.flatnonzero(index == i)
        np.testing.assert_array_equal(
            indices[i, : len(places)], places[np.argsort(a[places], 0, stable=True)]
        )
        np.testing.assert_array_equal(medians[i], np.median(a[places], 0))
    assert np.count_nonzero(indices >= 0) == a.size and np.count_nonzero(~np.isnan(medians)) == 8


def test_nothing_to_select(layer: Any) -> None:
    for where in ({"offsets": [0, 0, 0]}, {"index": [], "segments": 2}):
        assert layer.segment_topk(np.zeros(0), 1, **where)[1].tolist() == [[-1], [-1]]
        assert layer.segment_median(np.zeros(0), fill_value=3, **where).tolist() == [3, 3]
    assert layer.segment_median(np.zeros((4, 2)), offsets=[0]).shape == (0, 2)


@pytest.mark.parametrize(
    ("where", "error", "words"),
    [
        ({}, TypeError, "either offsets"),
        ({"index": [0, 0, 0]}, TypeError, "together with segments"),
        ({"offsets": [0, 3], "segments": 1}, TypeError, "either offsets"),
        ({"offsets": [0.0, 3.0]}, TypeError, "must hold integers"),
        ({"offsets": [[0, 3]]}, ValueError, "one dimension"),
        ({"offsets": []}, ValueError, "offsets is empty"),
        ({"offsets": [0, 2, 1]}, ValueError, r"offsets\[2\] is 1"),
        ({"offsets": [0, 4]}, ValueError, r"offsets\[1\] is 4"),
        ({"index": [0, 0], "segments": 1}, ValueError, "index has 2 values"),
        ({"index": [0, 0, 0], "segments": -1}, ValueError, "segments is -1"),
        ({"index": [0, 2, 1], "segments": 2}, IndexError, "index holds 2"),
        ({"index": [0, -1, 1], "segments": 2}, IndexError, "index holds -1"),
        ({"offsets": [0, 3], "fill_value": "0"}, TypeError, "fill_value"),
    ],
)
def test_bad_arguments(layer: Any, where: dict[str, Any], error: type[Exception], words: str) -> None:
    with pytest.raises(error, match=words):
        layer.segment_median(np.ones(3), **where)


@pytest.mark.gpu
def test_a_graph_replays_on_other_segments() -> None:
    import cupy
    import ferrostat.cupy

    a, index = cupy.arange(6.0), cupy.zeros(6, np.int64)

    def both() -> tuple[Any, Any]:
        where = {"index": index, "segments": 2}
        return ferrostat.cupy.segment_topk(a, 2, **where)[1], ferrostat.cupy.segment_median(a, **where)

    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        both()
        stream.begin_capture()
        indices, medians = both()
        graph = stream.end_capture()
        # Those out of range are in no segment.
        index.set(np.array([1, 2**32, 0, 1, -1, 2]))
        graph.launch()
        assert indices.tolist() == [[2, -1], [3, 0]] and medians.tolist() == [2, 1.5]
