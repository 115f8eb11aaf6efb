"""Counting digits and missed brackets. Each is forced, so that no other kernel can pass in its place."""

import math
import os

import numpy as np
import pytest
from ferrostat import _abi

from . import data, isolated
from .job import Job
from .selection import KthValue, Median, Quantile, TopK


def force(function, backend, strategy, **environment):
    isolated.run(function, backend, FERROSTAT_STRATEGY=strategy, FERROSTAT_PORTABLE="0", **environment)


def refuses(backend, case):
    job = Job(backend, case)
    assert job.calls[0].status(backend.stream) == _abi.ERROR_UNSUPPORTED
    assert f"FERROSTAT_STRATEGY is {os.environ['FERROSTAT_STRATEGY']}" in _abi.last_error()
    job.collect(written=False)


def networks(backend):
    Median((40, 7), axes=(1,)).run(backend)
    refuses(backend, Median((40, 700), axes=(1,)))
    refuses(backend, TopK((40, 7), 2))


def test_a_forced_strategy_is_refused_and_never_rerouted(gpu_backend):
    force(networks, gpu_backend, "network")


def count_digits(backend, shapes):
    if backend.flags & _abi.PORTABLE:  # It has too little shared memory.
        refuses(backend, Median((70_000,)))
        return
    for shape, axis, dtype in shapes:
        for distribution in ("random", "sorted", "few", "nan"):
            options = {"axes": (axis,), "dtype": dtype, "data": distribution, "skip_nan": True}
            Median(shape, index_dtype="i64", **options).run(backend)
            Quantile(shape, 5, **options).run(backend)


def teams_of_blocks(backend):
    rows_of_whole_packets = [((2, 40_000), 1, "u8"), ((2, 40_000), 1, "bf16")]
    several_slots_for_each_row = [((12_001, 5), 0, "f32"), ((9001, 3), 0, "f64")]
    count_digits(backend, [*rows_of_whole_packets, *several_slots_for_each_row, ((3001, 32), 0, "i32")])


def test_counting_digits(gpu_backend):
    force(teams_of_blocks, gpu_backend, "digits")


def single_blocks(backend):
    """None of these rows gives a second block a whole batch."""
    count_digits(backend, [((3, 3000), 1, "f16"), ((200, 70), 0, "f16"), ((2, 3000), 1, "f64")])


def test_counting_digits_with_one_block_for_each_row_tile(gpu_backend):
    force(single_blocks, gpu_backend, "digits")


def count_misses(backend, case):
    """The kernels add them to the workspace's first aligned word."""
    job = Job(backend, case)
    counter = -(-job.workspace_arguments["workspace"] // 128) * 128
    backend.fill(counter, 0, 4)
    job.launch()
    job.verify()
    return int(backend.read(counter, 1, np.uint32)[0])


def check_misses(backend, case, results):
    """A bracket may also miss by chance, and a result has two attempts."""
    forced, misses = int(os.environ["FERROSTAT_FORCE_FALLBACK"]), count_misses(backend, case)
    least = forced * results
    assert least <= misses <= min(least + results // 10, 2 * results), f"{case}: {misses} misses of {results}"


def brackets(backend):
    for case in [
        *(Median((150_001,), data=name) for name in ("random", "sorted", "low_bits")),
        *(Median((3, 20_001), axes=(1,), dtype=name, mean=True) for name in ("u8", "f16", "f64", "i64")),
        *(Median((9000, 7), axes=(0,), dtype=name, index_dtype="i64") for name in ("f32", "f64")),
        Median((2, 30_000), axes=(1,), data="nan", skip_nan=True, index_dtype="i64"),
        Median((40, 2500), axes=(1,), index_dtype="i32"),
        Median((200, 201), layout="cropped"),
        KthValue((60_000,), 5, index_dtype="i64"),
        Quantile((5000, 34), (0.3, 0.6), axes=(0,), dtype="bf16", data="nan", skip_nan=True),
        Quantile((2, 20_001), (0.1, 0.5, 0.7), axes=(1,), dtype="f64"),
        Quantile((30_000,), (0.1, 0.2, 0.4, 0.6, 0.8, 0.9), q_on_device=True),
    ]:
        rows = math.prod(data.split_axes(case.shape, case.axes or range(len(case.shape)))[1])
        check_misses(backend, case, rows * (len(case.q) if isinstance(case, Quantile) else 1))
    # Among many equal values, even a bracket that is placed to miss may hit.
    for name in ("constant", "half_zero", "few", "masked"):
        Median((50_001,), data=name, index_dtype="i64").run(backend)
        Quantile((2, 20_001), 5, axes=(1,), data=name).run(backend)


def filters(backend):
    check_misses(backend, TopK((150_003,), 1500), 1)
    check_misses(backend, TopK((2, 30_000), 12_000, unsorted=True), 2)
    check_misses(backend, TopK((9000, 3), 300, axis=0), 3)
    TopK((2, 30_000), 15_000, data="few", unsorted=True).run(backend)


@pytest.mark.parametrize("misses", ["0", "1", "2"])
@pytest.mark.parametrize(
    ("strategy", "cases"), [("bracket", brackets), ("filter", filters)], ids=["median", "topk"]
)
def test_missed_brackets_fall_back(gpu_backend, strategy, cases, misses):
    force(cases, gpu_backend, strategy, FERROSTAT_FORCE_FALLBACK=misses)
