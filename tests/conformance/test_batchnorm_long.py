"""The options and the extreme values again, on channels that several blocks of a GPU share."""

import numpy as np
import pytest

from . import activations
from .batchnorm import BatchNorm
from .test_batchnorm_range import HUGE, case_of, huge, tiny

# For a cluster; then too long for one: rows with a short last packet, planes, and planes of an odd size.
SHAPES = [(2100, 16), (40_001, 5), (3, 5, 24_000), (3, 4, 6001)]


@pytest.mark.parametrize("activation", activations.NAMES)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_activations(gpu_backend, shape, activation):
    for options in [{"dtype": "bf16"}, {"residual": "dense"}]:
        BatchNorm(shape, activation=activation, gain=6.0, **options).run(gpu_backend)


@pytest.mark.parametrize("layout", ["dense", "nhwc"])
@pytest.mark.parametrize("shape", [(2, 8, 17_000), (7, 12, 1500), (2, 3, 70_001)], ids=str)
def test_instance_norm(gpu_backend, shape, layout):
    for options in [
        {"activation": "leaky_relu", "dtype": "bf16", "saved_dtype": "f32"},
        {"relu": True, "residual": layout, "momentum": None},
        {"mask": "dense"},
    ]:
        BatchNorm(shape, instance=True, layout=layout, **options).run(gpu_backend)


@pytest.mark.parametrize("extreme", [huge, tiny])
@pytest.mark.parametrize("dtype", HUGE)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_extreme_values(gpu_backend, shape, dtype, extreme):
    for options in [{"activation": "silu"}, {"relu": True, "residual": "dense", "in_place": "input"}]:
        extreme(shape, dtype, **options).run(gpu_backend)


@pytest.mark.parametrize("max_sms", [1, 3])
def test_an_extreme_channel_among_many_slices(gpu_backend, max_sms):
    case_of((1, 7, 70_000), "f32", (1.0, 1.0, 1e30, 1.0), max_sms=max_sms).run(gpu_backend)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_mean_far_from_zero(gpu_backend, shape):
    for data in ("far", "constant"):
        BatchNorm(shape, data=data).run(gpu_backend)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_nan_spoils_only_its_channel(gpu_backend, shape):
    values = np.random.default_rng(0).standard_normal(shape)
    values[2, 1] = np.nan
    output = BatchNorm(shape, values=values, running=False, save=False).run(gpu_backend)["output"]
    spoiled = np.isnan(np.moveaxis(output, 1, 0))
    assert spoiled[1].all() and np.count_nonzero(spoiled) == spoiled[1].size
