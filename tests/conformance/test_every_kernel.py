"""Small cases that together launch every embedded kernel, for the emulation and compute-sanitizer to watch."""

import contextlib

import pytest
from ferrostat import _abi

from . import data, emulated
from .batchnorm import BatchNorm
from .filters import MovingMedian, RankFilter
from .job import Job
from .segments import SegmentMedian, SegmentTopK
from .selection import KthValue, Median, Quantile, TopK
from .weighted import WeightedQuantile

SELECTIONS = [
    TopK((70, 3), 2),
    TopK((70, 13), 5),
    TopK((9001, 20), 2),
    TopK((3, 201), 8),
    TopK((3, 601), 400),
    TopK((2, 9001), 300),
    TopK((301, 139), 5, axis=0),
    TopK((101, 139), 80, axis=0),
    TopK((2001, 139), 100, axis=0),
    TopK((5001, 3), 3, axis=0),
    TopK((2, 50_001), 9),
    TopK((300_001,), 200),
    TopK((40_001,), 3000, unsorted=True),
    TopK((300_001,), 2500),
    TopK((140_001,), 600),
    TopK((1_100_001,), 600, unsorted=True),
    TopK((300_001,), 100_000, unsorted=True),
    TopK((300_001,), 9000, unsorted=True),
    TopK((3, 601), 600),
    TopK((3, 100_001), 90_000),
    *(KthValue((40, n), 2, axes=(1,)) for n in (7, 15, 19, 23, 27, 63, 501)),
    Median((201, 1502), axes=(0,), index_dtype="i32"),
    *(Median((40, n), axes=(1,)) for n in (5, 9, 15, 19, 25, 31, 49)),
    Quantile((300, 501), 3, axes=(1,), q_on_device=True),
    Quantile((9001,), 3, q_on_device=True),
    Quantile((5, 301), 40, axes=(1,), neighbours=True),
    Quantile((70_001,), 40, neighbours=True),
    Median((3001, 9), axes=(0,)),
    Median((70_001, 3), axes=(0,), index_dtype="i64"),
    Median((66_001, 49), axes=(0,), index_dtype="i64"),
    Quantile((66_001, 17), 3, axes=(0,), q_on_device=True),
    Median((1_100_001,), index_dtype="i64"),
    Quantile((300_001,), 3, q_on_device=True),
    Quantile((17, 66_001), 3, axes=(1,), q_on_device=True),
    Median((49, 66_001), axes=(1,), index_dtype="i32"),
    *(WeightedQuantile((2, n), 3) for n in (21, 601, 17_001)),
    SegmentTopK((100_000,), (3, 0, 40, 700, 3000, 20_000, 70_000), k=5),
    *(SegmentTopK((30_000,), (3, 0, 40, 700, 3000, 20_000), k=k) for k in (50, 200)),
    SegmentMedian((100_000,), (3, 0, 40, 700, 3000, 20_000, 70_000), index_dtype="i64"),
]
BATCHNORMS = [
    BatchNorm((3, 5, 16), instance=True),
    BatchNorm((300, 64)),
    BatchNorm((300, 64), layout="offset", relu=True, bits=True),
    BatchNorm((300, 63), layout="padded"),
    BatchNorm((3, 301)),
    BatchNorm((3, 1000), training=False),
    BatchNorm((9, 333, 3), training=False, layout="offset"),
    BatchNorm((37, 640), training=False, relu=True, residual="dense"),
    # Too long for a cluster to hold.
    BatchNorm((26_000, 8)),
    BatchNorm((26_000, 8), activation="silu"),
    BatchNorm((26_000, 8), activation="gelu", residual="dense"),
    BatchNorm((34_000, 8), cuts=(17_000,)),
    BatchNorm((17_000, 2), layout="offset", activation="relu6", bits=True),
    BatchNorm((17_000, 3), layout="padded"),
    BatchNorm((60, 3, 17, 19), mask="dense"),
    BatchNorm((17_000, 16), grad_layout="transposed"),
]
FILTERS = [
    *(RankFilter((20, 140), (side, side)) for side in (3, 4, 5, 7, 9, 11, 20)),
    RankFilter((5, 9, 130), (3, 3, 3)),
    *(RankFilter((3, 50), (1, size)) for size in (3, 5, 7, 15, 31, 40)),
    RankFilter((9, 10), (100, 100), indices=True),
    RankFilter((9, 40), (150, 150), footprint="ring"),
    RankFilter((3, 4, 3, 4), (3, 3, 3, 3), footprint=0.8, indices=True),
    *(RankFilter((9, 10), (side, side), rank=0.2) for side in (2, 3, 5)),
    RankFilter((3, 4, 3, 4), (2, 2, 2, 2)),
    RankFilter((9, 10), (6, 6), footprint=0.9),
    *(RankFilter((40, 40), (100, 100), footprint=count / 10_000) for count in (10, 20, 28, 48, 80)),
    MovingMedian((3, 100), 40),
]
CASES = [
    *(RankFilter((5200,), (82_000,), dtype=dtype) for dtype in ("i8", "f64")),
    *(case.but(dtype=dtype) for case in FILTERS for dtype in ("i8", "bf16", "f32", "f64")),
    *(case.but(dtype=dtype) for case in SELECTIONS for dtype in ("i8", "bf16", "f32", "f64")),
    *(case.but(dtype=dtype) for case in BATCHNORMS for dtype in data.FLOATS),
]


@pytest.mark.every_card
@pytest.mark.parametrize("case", CASES)
def test_case(gpu_backend, case):
    case.run(gpu_backend)


@pytest.mark.every_card
@pytest.mark.parametrize("kilobytes", [64, 99, 163, 227])
def test_rows_that_nearly_fill_a_cards_shared_memory(gpu_backend, kilobytes):
    for spare in (0, 6, 18):
        shape = (9, (kilobytes - spare) * 256)
        Median(shape, axes=(1,)).run(gpu_backend)
        TopK(shape, shape[1] // 4, unsorted=True).run(gpu_backend)


@contextlib.contextmanager
def observing():
    """Gives the set of kernels that are preloaded or launched meanwhile. None of them runs."""
    names = set()
    observer = emulated.Observer(lambda name: names.add(name.decode()))
    emulated.driver().emulation_observe(observer)
    try:
        yield names
    finally:
        emulated.driver().emulation_observe(None)


@pytest.mark.emulation
def test_the_cases_launch_every_kernel():
    """An H100 alone does, with its two plans, so that compute-sanitizer sees them all there."""
    tuned, portable = emulated.Emulated("H100"), emulated.Emulated("T4:portable")
    with observing() as embedded:
        assert _abi.library.ferrostat_preload(tuned.stream) == _abi.OK, _abi.last_error()
    with observing() as launched:
        for case in CASES:
            Job(tuned, case).launch()
            Job(portable, case).launch()
    assert embedded and sorted(embedded - launched) == []


@pytest.mark.emulation
@pytest.mark.parametrize(("dtype", "n"), [("i8", 40_000), ("bf16", 34_000), ("f64", 18_000)])
def test_topk_does_not_sort_rows_that_are_just_too_long_for_a_block(dtype, n):
    with observing() as launched:
        Job(emulated.Emulated("H100"), TopK((100, n), 1500, dtype=dtype, unsorted=True)).launch()
    assert [name.rpartition("_")[0] for name in launched] == ["topk_cluster"]


@pytest.mark.emulation
@pytest.mark.parametrize(
    ("case", "module"),
    [
        (BatchNorm((4096, 1024), periodic=True), "batchnorm_forward"),
        (BatchNorm((4, 1024, 333), periodic=True), "batchnorm_strided"),
        (BatchNorm((64, 256, 333), dtype="f16", periodic=True), "batchnorm_forward"),
        (BatchNorm((2, 131_072)), "batchnorm_strided"),
    ],
)
def test_batchnorm_takes_the_quickest_strategy(case: BatchNorm, module: str) -> None:
    with observing() as launched:
        Job(emulated.Emulated("H100"), case).launch()
    assert any(name.startswith(module) for name in launched), launched
