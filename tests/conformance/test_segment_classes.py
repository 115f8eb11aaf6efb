"""Segments on a GPU: each class of length, the steps of a long row's search, and lists that overflow."""

from typing import Any

import numpy as np
import pytest

from . import data, emulated
from .job import Case
from .segments import SegmentMedian, SegmentQuantile, SegmentTopK

# Of 64-bit values, two blocks share a row from this length on. Narrower values need as many bytes.
SHARED = 32_768

OPERATIONS = [
    SegmentTopK((), k=5),
    SegmentTopK((), k=512, smallest=True),
    SegmentTopK((), k=513, index_dtype="i32"),
    SegmentTopK((), k=20_000, unsorted=True),
    SegmentMedian((), index_dtype="i64"),
    SegmentMedian((), mean=True, skip_nan=True),
    SegmentQuantile((), q=(0, 0.001, 0.999, 1), skip_nan=True),
    SegmentQuantile((), q=70),
    SegmentQuantile((), q=130, interpolation="lower", elements=True, index_dtype="i32", q_on_device=True),
]


def with_lengths(case: Case, lengths: tuple[int, ...], *features: int, **changes: Any) -> Case:
    return case.but(shape=(sum(lengths) + 1, *features), lengths=lengths, start=1, **changes)


@pytest.mark.parametrize("case", OPERATIONS)
def test_rows_that_blocks_share(gpu_backend: Any, case: Case) -> None:
    with_lengths(case, (SHARED - 1, 0, SHARED, 3, 2 * SHARED + 77), dtype="f64").run(gpu_backend)
    with_lengths(case, (9, 2 * SHARED + 5, 700), 2, data="half_zero").run(gpu_backend)


@pytest.mark.parametrize("values", data.DISTRIBUTIONS)
def test_long_rows_of_any_distribution(gpu_backend: Any, values: str) -> None:
    for case in OPERATIONS[::2]:
        with_lengths(case, (SHARED + 9, 9000), dtype="f64", data=values).run(gpu_backend)
    for case in OPERATIONS[1::2]:
        with_lengths(case, (17_000,), dtype="i16", data=values).run(gpu_backend)


def sampled(length: int, samples: int) -> np.ndarray:
    """The places of a long row that its sample reads."""
    stretch, number = length // samples, np.arange(samples, dtype=np.uint64)
    mixed = (number + 1) * 0x9E3779B1 % 2**32
    return number * stretch + ((mixed ^ mixed >> 15) * 0x85EBCA6B % 2**32 * stretch >> 32)


@pytest.mark.parametrize("case", OPERATIONS[:5])
@pytest.mark.parametrize("shift", [-100, 100])
def test_a_sample_that_misleads(gpu_backend: Any, case: Case, shift: int) -> None:
    for length in (20_000, SHARED + 9):
        values = np.random.default_rng(length).standard_normal(length)
        for samples in {256, length // 8192 * 256}:
            values[sampled(length, samples)] += shift
        case.but(shape=(length,), lengths=(length,), dtype="f64", values=values).run(gpu_backend)


@pytest.mark.parametrize("case", [OPERATIONS[0], OPERATIONS[2], OPERATIONS[4]])
@pytest.mark.parametrize("length", [100, 600, 3000, 9000, SHARED])
def test_overlapping_segments_overflow_a_list(gpu_backend: Any, case: Case, length: int) -> None:
    offsets = (0, length, 1, length, 3, length + 1, 0, 50, 0, length + 9)
    case.but(shape=(length + 1,), offsets=offsets, dtype="f64").run(gpu_backend)


@pytest.mark.parametrize("case", OPERATIONS[::4])
def test_more_rows_than_a_launch_takes_at_once(gpu_backend: Any, case: Case) -> None:
    with_lengths(case, (70, 600, 2) * 100, dtype="u8").run(gpu_backend)
    with_lengths(case, (3, 0, 20, 70), 131, dtype="f16").run(gpu_backend)


@pytest.mark.parametrize("values", data.DISTRIBUTIONS)
def test_medium_rows_of_any_distribution(gpu_backend: Any, values: str) -> None:
    """Each k is the greatest for one way to select, or the least for the next."""
    lengths = (65, 1023, 4096, 8190, 9001)
    for k, dtype in [(16, "u8"), (17, "f16"), (64, "f64"), (65, "i64"), (192, "f32"), (193, "i32")]:
        with_lengths(SegmentTopK((), k=k), lengths, dtype=dtype, data=values).run(gpu_backend)
    for case in OPERATIONS[4:7]:
        with_lengths(case, lengths, data=values).run(gpu_backend)


def test_a_large_k_of_so_many_rows_that_they_go_in_halves(gpu_backend: Any) -> None:
    if emulated.CHOSEN:
        pytest.skip("17 million results take too long here")
    lengths = (20_000, *(0, 1, 2) * 11_000, 600, 30_000)
    with_lengths(SegmentTopK((), k=513, index_dtype="i32"), lengths, dtype="i16").run(gpu_backend)


def test_many_q(gpu_backend: Any) -> None:
    for q_on_device in (False, True):
        case = SegmentQuantile((), q=600, q_on_device=q_on_device, dtype="f64")
        with_lengths(case, (0, 5, 100, 3000, 9000)).run(gpu_backend)
