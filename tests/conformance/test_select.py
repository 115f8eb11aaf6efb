"""Median, k-th value and quantile over every class of shape, type, layout, distribution and option."""

import random

import numpy as np
import pytest

from . import data, variety
from .selection import INTERPOLATIONS, KthValue, Median, Quantile

KINDS = ("median", "mean", "kth", 1, 3, 5, 40)
LENGTHS = (
    *(1, 2, 3, 4, 5, 8, 9, 16, 17, 25, 32, 33, 49, 64),
    *(65, 128, 257, 500, 1024, 1025, 2048),
    *(2049, 4096, 8193, 10_000, 16_385, 32_768, 50_000),
    *(65_537, 131_072, 300_007),
)
CLASSES = [
    ((301, 9), 1),  # A thread for each row.
    ((1501, 101), 1),  # A few lanes.
    ((67, 250), 1),  # A warp.
    ((5, 6002), 1),  # A block.
    ((2, 200_002), 1),  # Spread over many blocks.
    ((49, 66_002), 1),  # A bracket.
    ((20, 515), 0),
    ((75, 1502), 0),
    ((9000, 6), 0),
    ((70_001, 50), 0),  # Two row tiles, digit by digit.
]


def sizes():
    rng = random.Random(3)
    for n in LENGTHS:
        for kind in KINDS:
            yield variety.select(rng, (rng.choice([1, 3, min(3001, 700_000 // n)]), n), (1,), kind)
    for shape in [
        (1, 1_000_003),
        (3, 700_000),
        (1, 4_200_000),
        (1, 4_400_000),
        (2500, 2047),
        (1100, 5001),
        (140, 40_000),
    ]:
        for kind in ("median", rng.choice(KINDS[1:])):
            yield variety.select(rng, shape, (1,), kind, layout=rng.choice(["dense", "offset"]))
    yield Median((300_001, 3), axes=(1,), index_dtype="i64")


def leading_axes():
    rng = random.Random(4)
    for n in (1, 3, 5, 16, 33, 64, 65, 100, 500, 2049, 20_001, 100_003, 400_000):
        for outer, inner in [(1, 2), (3, 5), (1, 64), (2, 131), (1, 3001)]:
            if outer * n * inner < 1_600_000:
                yield variety.select(rng, (outer, n, inner), (1,))


def several_axes():
    rng = random.Random(5)
    for shape in [(4, 5, 6), (31, 17, 40), (3, 300, 301), (2, 3, 2, 3, 2, 3, 2, 3)]:
        for axes in [(), (0, 1), (0, 2), (1, 2)]:
            for layout in ("dense", "cropped", rng.choice(data.LAYOUTS)):
                yield variety.select(rng, shape, axes, layout=layout)
    for side in (3, 5, 7, 9, 15):
        yield Median((61, 67, side, side), axes=(2, 3), layout="windows", index_dtype="i64")


@pytest.mark.parametrize("case", list(sizes()))
def test_sizes(backend, case):
    case.run(backend)


@pytest.mark.parametrize("dtype", ["u8", "f16", "f32", "i64"])
def test_every_short_length(backend, dtype):
    """Each width has its own selection networks, and each network serves a range of lengths."""
    for n in range(1, 66):
        shape, axis = ((n, 131), 0) if n % 3 else ((131, n), 1)
        Median(shape, axes=(axis,), dtype=dtype, mean=n % 4 < 2).run(backend)
        KthValue(shape, n // 3 + 1, axes=(axis,), dtype=dtype, index_dtype="i64").run(backend)


@pytest.mark.parametrize("dtype", ["i8", "bf16", "f32", "f64"])
@pytest.mark.parametrize("lanes", [2, 4, 8, 16, 32])
def test_every_merged_length(gpu_backend, dtype, lanes):
    """The shortest and the longest row for each size of the lanes' runs."""
    step = lanes * (2 if dtype == "f64" else 4)
    for i, n in enumerate(n for packets in range(4, 8) for n in (packets * step + 1, (packets + 1) * step)):
        shape, axis = [((1501, n), 1), ((n, 1502), 0), ((n, 1501), 0)][i % 3]
        options = {"axes": (axis,), "dtype": dtype, "data": "nan", "skip_nan": True}
        Median(shape, index_dtype="i64", **options).run(gpu_backend)
        Quantile(shape, 5, **options).run(gpu_backend)


@pytest.mark.parametrize("case", list(leading_axes()))
def test_leading_axis(backend, case):
    case.run(backend)


@pytest.mark.parametrize("case", list(several_axes()))
def test_several_axes(backend, case):
    case.run(backend)


@pytest.mark.parametrize(("shape", "axis"), CLASSES, ids=[f"{shape}-axis{axis}" for shape, axis in CLASSES])
class TestEachClass:
    @pytest.mark.parametrize("distribution", data.DISTRIBUTIONS)
    def test_distribution(self, backend, shape, axis, distribution):
        Median(shape, axes=(axis,), data=distribution, index_dtype="i64").run(backend)
        Quantile(shape, 3, axes=(axis,), data=distribution, skip_nan=True).run(backend)

    @pytest.mark.parametrize("dtype", data.DTYPES)
    def test_type(self, backend, shape, axis, dtype):
        Median(shape, axes=(axis,), dtype=dtype, data="any_bits", mean=True, skip_nan=True).run(backend)
        Quantile(shape, 3, axes=(axis,), dtype=dtype).run(backend)
        k = shape[axis] // 3
        KthValue(shape, k, axes=(axis,), dtype=dtype, data="extremes", index_dtype="i32").run(backend)

    @pytest.mark.parametrize("layout", data.LAYOUTS[1:])
    def test_layout(self, backend, shape, axis, layout):
        Median(shape, axes=(axis,), layout=layout).run(backend)
        Median(shape, axes=(axis,), layout=layout, data="few", index_dtype="i64").run(backend)

    def test_interpolations(self, backend, shape, axis):
        """The classes take turns with the methods that count from 1, whose positions all kernels share."""
        turn = CLASSES.index((shape, axis)) % 4
        for i, interpolation in enumerate(INTERPOLATIONS[:5] + INTERPOLATIONS[5 + turn :: 4]):
            options = {"q_dtype": ("f32", "f64")[i % 2], "q_on_device": i < 2}
            Quantile(shape, 5, interpolation, axes=(axis,), **options).run(backend)

    def test_nan_rules(self, backend, shape, axis):
        options = {"axes": (axis,), "data": "nan"}
        Median(shape, **options).run(backend)
        Median(shape, **options, skip_nan=True, index_dtype="i64").run(backend)
        KthValue(shape, shape[axis], **options, index_dtype="i64").run(backend)
        KthValue(shape, shape[axis] // 2, **options).run(backend)
        Quantile(shape, 3, **options).run(backend)


@pytest.mark.parametrize(
    "case",
    [
        Median((), index_dtype="i64"),
        KthValue((), 1),
        Quantile((), 3),
        Median((0, 7), axes=(1,)),
        Quantile((3, 7), 0, axes=(1,)),
        *(Quantile((3, n), 700, axes=(1,), q_on_device=on) for n in (7, 3000) for on in (False, True)),
    ],
)
def test_edge_shapes(backend, case):
    case.run(backend)


@pytest.mark.parametrize("interpolation", INTERPOLATIONS)
def test_quantiles_are_numpys(backend, interpolation):
    """Each row has its own count, from 1 to 101, and many of the positions are whole or halfway."""
    values = np.random.default_rng(0).standard_normal((101, 101))
    values[np.triu_indices(101, 1)] = np.nan
    q = (0, 0.005, 0.015, 0.1, 0.123, 0.25, 0.5, 0.7, 0.777, 0.999, 1)
    options = {"axes": (1,), "dtype": "f64", "values": values, "skip_nan": True}
    results = Quantile(values.shape, q, interpolation, **options).run(backend)
    tolerance = 1e-14 * (interpolation == "midpoint")
    want = np.nanquantile(values, q, 1, method=interpolation)
    np.testing.assert_allclose(results["values"], want, 0, tolerance)
