"""What only ferrostat.cupy does."""

import importlib

import numpy as np
import pytest

pytestmark = pytest.mark.gpu
VALUES = np.random.default_rng(0).standard_normal((4, 100_001))


@pytest.fixture
def cupy():
    return importlib.import_module("cupy")


@pytest.fixture
def fs():
    return importlib.import_module("ferrostat.cupy")


def test_calls_are_captured_from_the_current_stream(cupy, fs):
    """A call on another stream would miss the new data, and one that synchronised would raise."""
    stream = cupy.cuda.Stream(non_blocking=True)
    # Its own pool keeps the workspaces, which the graph goes on using, from other arrays.
    pool = cupy.cuda.MemoryPool()
    with stream, cupy.cuda.using_allocator(pool.malloc):
        x, q = cupy.asarray(np.zeros_like(VALUES)), cupy.asarray([0.25, 0.5])
        stream.begin_capture()
        try:
            results = [fs.median(x, 1), fs.quantile(x, q, 1), fs.topk(x, 3).values]
            results.append(fs.batch_norm(x, training=True, axis=0, eps=0))
        finally:
            graph = stream.end_capture()
        x.set(VALUES)
        graph.launch()
        got = [result.get() for result in results]
    normal = (VALUES - VALUES.mean(1, keepdims=True)) / VALUES.std(1, keepdims=True)
    want = [np.median(VALUES, 1), np.quantile(VALUES, [0.25, 0.5], 1), np.sort(VALUES)[:, :-4:-1], normal]
    for each, expected in zip(got, want, strict=True):
        np.testing.assert_allclose(each, expected, 1e-11, 1e-11)


def test_the_workspace_goes_back_to_the_pool(cupy, fs):
    x, pool = cupy.asarray(VALUES), cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        result = fs.median(x)
    assert result.shape == () and result.get() == np.median(VALUES)
    assert pool.used_bytes() <= 512 < pool.total_bytes()


def test_q_on_the_device(cupy, fs):
    got = fs.quantile(cupy.asarray(VALUES), cupy.asarray([0.5, 1.5]), 1).get()
    np.testing.assert_array_equal(got, [np.median(VALUES, 1), [np.nan] * 4])
    integers = cupy.asarray(np.arange(11))
    assert fs.percentile(integers, cupy.asarray(25.0)).get() == 2.5
    assert fs.quantile(integers, cupy.asarray([0.25]), method="higher").get().tolist() == [3]
    with pytest.raises(ValueError, match="range"):
        fs.quantile(integers, cupy.asarray([1.5]), method="lower")


def test_host_arrays_are_refused(cupy, fs):
    with pytest.raises(TypeError, match=r"a is a numpy\.ndarray"):
        fs.median(VALUES)
    with pytest.raises(TypeError, match=r"weight is a numpy\.ndarray"):
        fs.batch_norm(cupy.asarray(VALUES), weight=np.ones(4), training=True, axis=0)
    with pytest.raises(TypeError, match=r"out must be a cupy\.ndarray"):
        fs.median(cupy.asarray(VALUES), 1, np.empty(4))


def test_other_gpu_arrays_are_adopted(cupy, fs):
    array = cupy.asarray(VALUES)

    class Foreign:
        __cuda_array_interface__ = array.__cuda_array_interface__

    assert fs.median(Foreign()).get() == np.median(VALUES)
