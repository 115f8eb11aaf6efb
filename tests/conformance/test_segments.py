"""Top-k, median and quantiles by segment. FERROSTAT_RANDOM_CASES and FERROSTAT_RANDOM_SEED apply here too."""

import random
from typing import Any

import numpy as np
import pytest
from ferrostat import _abi

from . import data, emulated
from .backends import Host
from .job import Case, Job
from .segments import SegmentMedian, SegmentQuantile, SegmentTopK
from .selection import INTERPOLATIONS
from .test_random import BATCH, CASES, FIRST

OPERATIONS = [
    SegmentTopK((), k=3),
    SegmentTopK((), k=100, smallest=True),
    SegmentMedian((), index_dtype="i64"),
    SegmentMedian((), mean=True, skip_nan=True),
    SegmentQuantile((), q=3, q_on_device=True),
    SegmentQuantile((), q=3, interpolation="nearest", elements=True, index_dtype="i32", skip_nan=True),
]
PICKS = ("lower", "higher", "nearest", "inverted_cdf", "closest_observation")
# Around every power of two, where one method or class of lengths gives way to the next.
EDGES = tuple(2**bits + step for bits in range(15) for step in (-1, 0, 1))


@pytest.mark.parametrize("case", OPERATIONS)
@pytest.mark.parametrize("dtype", ["u8", "bf16", "f32", "i64"])
def test_lengths_around_powers_of_two(backend: Any, case: Case, dtype: str) -> None:
    case.but(shape=(sum(EDGES) + 9,), lengths=EDGES, start=5, dtype=dtype).run(backend)


@pytest.mark.parametrize("case", OPERATIONS)
def test_every_short_length(backend: Any, case: Case) -> None:
    lengths = tuple(range(140))
    for features, values in [((), "nan"), ((3,), "few")]:
        case.but(shape=(sum(lengths), *features), lengths=lengths, data=values).run(backend)


@pytest.mark.parametrize("case", OPERATIONS)
def test_one_huge_segment_among_tiny_and_empty_ones(backend: Any, case: Case) -> None:
    tiny = np.random.default_rng(0).integers(0, 4, 1000 if emulated.CHOSEN else 10_000).tolist()
    huge = 300_001 if emulated.CHOSEN else 1_200_001
    offsets = np.cumsum([0, *tiny, huge, *tiny])
    case.but(shape=(int(offsets[-1]),), offsets=tuple(offsets.tolist()), offset_dtype="i32").run(backend)


@pytest.mark.parametrize("case", OPERATIONS)
@pytest.mark.parametrize("features", [(2,), (64,), (5, 13)])
def test_features(backend: Any, case: Case, features: tuple[int, ...]) -> None:
    case.but(shape=(1900, *features), lengths=(3, 0, 1, 40, 1500, 7, 0, 300, 16), data="half_zero").run(
        backend
    )


@pytest.mark.parametrize("layout", data.LAYOUTS)
def test_layouts(backend: Any, layout: str) -> None:
    for case in OPERATIONS[::2]:
        for features in [(), (3, 4)]:
            case.but(shape=(900, *features), lengths=(9, 0, 700, 130, 33), layout=layout).run(backend)


@pytest.mark.parametrize("values", data.DISTRIBUTIONS)
def test_distributions(backend: Any, values: str) -> None:
    for case in OPERATIONS:
        case.but(shape=(24_000,), lengths=(5, 31, 0, 200, 3000, 20_000, 1), data=values).run(backend)


@pytest.mark.parametrize("case", OPERATIONS)
def test_nothing_to_select(backend: Any, case: Case) -> None:
    for shape, lengths in [
        ((0,), (0, 0, 0)),
        ((0, 3), (0,)),
        ((5, 0), (2, 3)),
        ((5,), ()),
        ((1,), (0, 1, 0)),
    ]:
        case.but(shape=shape, lengths=lengths).run(backend)


def test_k_from_zero_to_past_the_input(backend: Any) -> None:
    for k in (0, 1, 17, 600, 5000, 9001):
        for unsorted in (False, True):
            SegmentTopK((9000,), (0, 2, 100, 700, 8000), k=k, unsorted=unsorted).run(backend)


@pytest.mark.parametrize("dtype", ["i8", "f16", "u32", "f64"])
def test_an_empty_segment_gives_the_fill(backend: Any, dtype: str) -> None:
    for case in OPERATIONS[2:]:
        case.but(shape=(9, 2), lengths=(0, 4, 0, 0, 5, 0), fill=7, dtype=dtype).run(backend)


def test_positions_are_single_precision_only_in_segments_of_at_most_2_to_the_24(backend: Any) -> None:
    """In float32 both positions round up to a whole rank, which holds a 1."""
    q, lengths = np.float32(0.7), (11, 2**24 + 5)
    values = np.concatenate([np.arange(n) > int(float(q) * (n - 1)) for n in lengths])
    case = SegmentQuantile((len(values),), lengths, dtype="u8", values=values, q=(q,), q_dtype="f32")
    assert case.but(interpolation="lower").run(backend)["values"].tolist() == [[1, 0]]


def test_a_device_q_out_of_range_gives_nan_and_no_index(gpu_backend: Any) -> None:
    case = SegmentQuantile(
        (24_000,), (5, 0, 200, 3000, 20_000), q=(-0.1, 0.5, np.nan, 2), q_on_device=True, fill=7
    )
    case.run(gpu_backend)
    for dtype in ("f32", "i16"):
        case.but(interpolation="lower", elements=True, index_dtype="i64", dtype=dtype).run(gpu_backend)


WILD_OFFSETS = [
    ((0, 5, 3, 900), r"offsets\[2\] is 3, after 5"),
    ((-1, 5, 900), r"offsets\[0\] is -1"),
    ((0, 5, 901), r"offsets\[2\] is 901"),
    ((900, 0, 900, 0, 900, 0, 400), r"offsets\[1\] is 0, after 900"),
    ((-(2**31), 2**31 - 1, 7, -5, 20), r"offsets\[0\] is -2147483648"),
]


@pytest.mark.parametrize("case", OPERATIONS[::2])
@pytest.mark.parametrize(("offsets", "words"), WILD_OFFSETS)
def test_the_host_refuses_bad_offsets(case: Case, offsets: tuple[int, ...], words: str) -> None:
    for offset_dtype in ("i32", "i64"):
        job = Job(Host(), case.but(shape=(900,), offsets=offsets, offset_dtype=offset_dtype))
        with pytest.raises(AssertionError, match=f"status {_abi.ERROR_INVALID_ARGUMENT}: {words}"):
            job.launch()
        job.collect(written=False)


@pytest.mark.parametrize("case", OPERATIONS[::2])
def test_a_gpu_clamps_bad_offsets(gpu_backend: Any, case: Case) -> None:
    for offsets, _ in WILD_OFFSETS:
        case.but(shape=(900,), offsets=offsets, offset_dtype="i32").run(gpu_backend)
    case.but(shape=(900, 2), offsets=(-(2**63), 2**63 - 1, 2**32, 5, 2**32 + 9)).run(gpu_backend)
    # Together these are far longer than the input.
    case.but(shape=(40_000,), offsets=(0, 40_000) * 6).run(gpu_backend)


def any_case(rng: random.Random) -> Case:
    features = rng.choice([(), (), (), (2,), (7,), (33,), (3, 4)])
    n = int(2 ** rng.uniform(0, 15)) // int(np.prod(features))
    common = {
        "shape": (n, *features),
        "lengths": rng.choice(["tiny", "short", "skewed", "skewed", "long"]),
        "start": rng.choice([0, min(n, 3)]),
        "dtype": rng.choice(list(data.DTYPES)),
        "data": rng.choice(data.DISTRIBUTIONS),
        "layout": rng.choice(("dense",) * 8 + data.LAYOUTS),
        "offset_dtype": rng.choice(["i32", "i64"]),
        "threads": rng.choice([0, 1]),
        "workspace_shift": rng.randrange(3),
        "seed": rng.randrange(2**30),
    }

    def either() -> bool:
        return rng.random() < 0.5

    index_dtype, kind = rng.choice(["i32", "i64"]), rng.randrange(3)
    if kind == 0:
        return SegmentTopK(
            **common,
            k=int(2 ** rng.uniform(0, 4 if common["lengths"] == "tiny" else 9)),
            smallest=either(),
            unsorted=either(),
            by_magnitude=either(),
            index_dtype=index_dtype,
            outputs=rng.choice(["both", "both", "values", "indices"]),
        )
    interpolation = rng.choice(INTERPOLATIONS)
    is_element = either() and (kind == 1 or interpolation in PICKS)
    common |= {
        "skip_nan": either(),
        "fill": rng.choice([None, 5]),
        "index_dtype": index_dtype * (is_element and either()),
    }
    if kind == 1:
        return SegmentMedian(**common, mean=not is_element)
    return SegmentQuantile(
        **common,
        q=rng.choice([1, 2, 5, 20]),
        interpolation=interpolation,
        q_dtype=rng.choice(["f32", "f64"]),
        q_on_device=either(),
        elements=is_element,
    )


@pytest.mark.parametrize("start", range(FIRST, FIRST + CASES // 2, BATCH))
def test_random_cases(backend: Any, start: int) -> None:
    for seed in range(start, start + BATCH):
        any_case(random.Random(seed)).run(backend)
