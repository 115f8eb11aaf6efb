"""A call's launches, made through CuPy."""

import gc
import importlib
from pathlib import Path

import ferrostat
import ferrostat.numpy
import numpy as np
import pytest

from .calls import CALLS, matrix

pytestmark = pytest.mark.gpu


@pytest.fixture
def cupy():
    module = importlib.import_module("cupy")
    with module.cuda.Stream(non_blocking=True):
        yield module


@pytest.fixture
def fs():
    if not (Path(ferrostat.cmake_prefix_path()) / "share").is_dir():
        pytest.skip("only an installed package has the fatbins")
    return importlib.import_module("ferrostat.cupy")


def captured(cupy, work):
    stream = cupy.cuda.get_current_stream()
    stream.begin_capture()
    try:
        work()
    finally:
        graph = stream.end_capture()
    return graph


@pytest.mark.parametrize("name", CALLS)
def test_each_run_reads_the_arrays_anew(cupy, fs, name):
    x = cupy.asarray(matrix(name))
    plan = fs.plan(CALLS[name], fs, x)
    assert any(isinstance(launch.kernel, cupy.RawKernel) for launch in plan.launches)
    for seed, run in enumerate((plan.run, captured(cupy, plan.run).launch), 1):
        x.set(matrix(name, seed))
        run()
        np.testing.assert_allclose(plan.result.get(), CALLS[name](ferrostat.numpy, x.get()), 1e-3, 1e-3)


def test_a_plain_call_has_only_raw_kernels_and_none_has_run(cupy, fs):
    x, out = cupy.asarray(matrix("median")), cupy.asarray(np.full(6, 7, np.float32))
    plan = fs.plan(fs.median, x, axis=1, out=out)
    assert plan.result is out and out.get().tolist() == [7] * 6
    assert {type(launch.kernel) for launch in plan.launches} == {cupy.RawKernel}
    assert fs.plan(fs.topk, x, 0).launches == ()


def test_cupys_conversions_are_launches_too(cupy, fs):
    values = matrix("median")
    x, q, out = cupy.asarray(values), cupy.asarray([0.0, 0, 0, 0])[::2], cupy.empty((6, 2)).T
    plan = fs.plan(fs.percentile, x, q, 1, out)
    assert [plan.launches[i].kernel.name for i in (0, -1)] == ["cupy"] * 2
    for percents, run in (([10, 50], plan.run), ([25, 99], captured(cupy, plan.run).launch)):
        q[...] = cupy.asarray(percents)
        run()
        np.testing.assert_allclose(out.get(), np.percentile(values.astype(float), percents, 1), 1e-12)


def test_the_arguments_or_a_graph_keep_all_memory(cupy, fs):
    values, pool = np.random.default_rng(0).standard_normal(3_000_000), cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        result, launches, _ = fs.plan(fs.median, cupy.asarray(values))
        loose = [tuple(launch) for launch in launches]
        del launches
        gc.collect()
        assert pool.free_bytes() == 0
        for kernel, grid, block, args, shared_mem in loose:
            kernel(grid, block, args, shared_mem=shared_mem)
        assert result.get() == np.median(values)
        del loose, args, result
        assert pool.used_bytes() == 0
        graph = captured(cupy, fs.plan(fs.median, cupy.asarray(values)).run)
        assert pool.used_bytes() > values.nbytes
        del graph


def test_a_plan_can_be_made_during_a_capture(cupy, fs):
    x, out = cupy.asarray(matrix("median")), cupy.empty(6, np.float32)
    graph = captured(cupy, lambda: fs.plan(fs.median, x, 1, out).run())
    graph.launch()
    np.testing.assert_array_equal(out.get(), ferrostat.numpy.median(matrix("median"), 1))


def test_errors_leave_nothing_behind(cupy, fs):
    x, stream = cupy.asarray(matrix("median")), cupy.cuda.get_current_stream()
    with pytest.raises(ValueError, match="k is 501"):
        fs.plan(fs.topk, x, 501)
    with pytest.raises(ValueError, match="waits for the GPU"):
        fs.plan(fs.median_filter, x, footprint=cupy.asarray(np.eye(3, dtype=bool)))
    with pytest.raises(ValueError, match="waits for the GPU"):
        fs.plan(fs.median, x, 1, cupy.empty(6, int))
    assert cupy.cuda.get_current_stream() is stream
    assert fs.median(x).get() == np.median(matrix("median"))
