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
