"""Gaps, unaligned pointers and very short channels, in each way that the strided kernels cut them."""

import pytest

from . import data
from .batchnorm import BatchNorm
from .test_batchnorm_range import HUGE, huge, tiny

SHAPES = [
    (2, 1500),  # A thread for each channel, with one short packet.
    (1, 1100, 3),
    (11, 1100),
    (37, 70, 3),  # A warp reaches across channels.
    (3, 4, 5, 6, 7),  # Several strands for each thread.
    (40, 45, 301),  # Several packets, kept in shared memory.
    (2, 3, 1377, 8),  # A cluster.
    (150_001, 3),  # Two passes.
]


@pytest.mark.parametrize("dtype", data.FLOATS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_gaps_in_the_input_alone(backend, shape, dtype):
    for layout, training in [("cropped", True), ("offset", True), ("padded", False)]:
        dense = {"output_layout": "dense", "grad_layout": "dense"}
        BatchNorm(shape, dtype=dtype, layout=layout, training=training, **dense).run(backend)


@pytest.mark.parametrize("extreme", [huge, tiny])
@pytest.mark.parametrize("dtype", HUGE)
@pytest.mark.parametrize("shape", [(4, 1030), (40, 7, 301), (2, 3, 1377, 8)], ids=str)
def test_extreme_values_in_place(backend, shape, dtype, extreme):
    extreme(shape, dtype, layout="offset", in_place="input").run(backend)


@pytest.mark.parametrize("dtype", data.FLOATS)
@pytest.mark.parametrize("shape", [(2, 2000), (37, 1001), (5, 77, 13, 2), (1, 3, 31, 33)], ids=str)
def test_eval_of_wide_rows(backend, shape, dtype):
    """Blocks take columns without regard to where the channels end."""
    for layout, activation in [("cropped", ""), ("offset", "silu"), ("reversed", "relu")]:
        forward = {"training": False, "gradients": "", "output_layout": "dense"}
        BatchNorm(shape, dtype=dtype, layout=layout, activation=activation, **forward).run(backend)


@pytest.mark.parametrize("dtype", HUGE)
def test_extreme_wide_rows_in_place(backend, dtype):
    huge((5, 39, 51), dtype, layout="offset", in_place="input", cuts=(3,)).run(backend)


# A strip meets several channels, or lies within one.
@pytest.mark.parametrize("shape", [(40, 16, 301), (12, 8, 2501)], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "f16"},
        {"dtype": "f32", "relu": True, "residual": "dense", "in_place": "input"},
        {"dtype": "bf16", "activation": "silu", "cuts": (6,)},
        {"dtype": "f64", "training": False},
    ],
    ids=lambda options: options["dtype"],
)
def test_long_odd_planes(backend, shape, options):
    BatchNorm(shape, **options).run(backend)


def test_extreme_long_odd_planes(backend):
    huge((24, 8, 1501), "bf16", in_place="input").run(backend)
