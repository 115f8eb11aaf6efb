"""Top-k over every class of shape, type, layout, distribution and option."""

import random

import pytest

from . import data, variety
from .selection import TopK

LENGTHS = (
    *(1, 2, 3, 4, 7, 8, 16, 17, 32, 33, 63, 64),
    *(65, 128, 255, 257, 512, 1000, 1024, 1025, 2047, 2048),
    *(2049, 4096, 8193, 16_384, 32_769, 50_000),
    *(65_537, 151_936, 300_007),
)
CLASSES = [
    ((301, 8), 2),  # A thread for each row.
    ((9001, 52), 3),  # A tournament.
    ((67, 250), 8),  # Short runs.
    ((2, 12_001), 300),  # Long runs.
    ((2, 140_001), 33),  # Chunks.
    ((2, 100_001), 5000),  # A cluster.
    ((1, 300_001), 4500),  # Spread over many blocks, or in the portable plan a filter with survivors.
]


def sizes():
    rng = random.Random(1)
    for n in LENGTHS:
        many = min(3001, 700_000 // n)
        for k in sorted({k for k in (1, 8, 32, 33, 100, 2048, 2049, 5000, n // 2, n) if 0 < k <= n}):
            for rows in rng.sample([1, 3, many], 2 if n <= 50_000 else 1):
                yield variety.topk(rng, (rows, n), k)
    for shape, k in [
        *[((1, 1_000_003), k) for k in (1, 100, 2049, 500_001)],
        *[((1, n), k) for n in (4_200_001, 4_400_001) for k in (8, 2048, 42_000, 200_000)],
        *[((3, 2_000_000), 100), ((2500, 2048), 32), ((1100, 5001), 100), ((140, 50_257), 50)],
        *[((140, 40_000), 2048), ((300_001, 4), 2), ((70_001, 33), 8)],
    ]:
        yield variety.topk(rng, shape, k, layout=rng.choice(["dense", "offset"]))


def leading_axes():
    rng = random.Random(2)
    for n in (1, 3, 8, 33, 64, 100, 513, 2049, 20_001, 100_003):
        for outer, inner in [(1, 2), (3, 5), (1, 64), (2, 131), (1, 3001)]:
            if outer * n * inner < 1_600_000:
                k = min(n, rng.choice([1, 8, 32, 33, 100, 2049, n // 2 + 1, n]))
                yield variety.topk(rng, (outer, n, inner), k, axis=1)
    for dtype in ("i8", "bf16", "f32", "u64"):
        yield TopK((2, 30_001, 37), 9, 1, dtype=dtype)


@pytest.mark.parametrize("case", list(sizes()))
def test_sizes(backend, case):
    case.run(backend)


@pytest.mark.parametrize("case", list(leading_axes()))
def test_leading_axis(backend, case):
    case.run(backend)


@pytest.mark.parametrize("case", [TopK(shape, k) for shape, k in CLASSES])
class TestEachClass:
    @pytest.mark.parametrize("distribution", data.DISTRIBUTIONS)
    def test_distribution(self, backend, case, distribution):
        case.but(data=distribution).run(backend)
        case.but(data=distribution, smallest=True, dtype="bf16").run(backend)

    @pytest.mark.parametrize("dtype", data.DTYPES)
    def test_type(self, backend, case, dtype):
        case.but(dtype=dtype, data="any_bits").run(backend)
        case.but(dtype=dtype, data="extremes", smallest=True).run(backend)
        case.but(dtype=dtype, data="extremes", by_magnitude=True).run(backend)

    @pytest.mark.parametrize("layout", data.LAYOUTS[1:])
    def test_layout(self, backend, case, layout):
        case.but(layout=layout).run(backend)

    def test_options(self, backend, case):
        for options in [
            {"unsorted": True, "data": "few"},
            {"by_magnitude": True, "smallest": True},
            {"lengths": "i64"},
            {"lengths": "i32", "smallest": True, "unsorted": True, "index_dtype": "i32"},
            {"outputs": "values", "data": "half_zero"},
            {"outputs": "indices", "index_dtype": "i32", "output_layout": "offset"},
        ]:
            case.but(**options).run(backend)


@pytest.mark.parametrize(
    "case",
    [
        TopK((), 1),
        TopK((5, 7), 0),
        TopK((0, 7), 3),
        TopK((5, 0), 0),
        TopK((3, 9, 0), 2, axis=1),
        *(TopK((2, 3, 2, 3, 2, 3, 2, 3), 2, axis, layout="cropped") for axis in (0, 3, 7, -8)),
    ],
)
def test_edge_shapes(backend, case):
    case.run(backend)
