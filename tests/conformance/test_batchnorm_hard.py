"""Inputs on which other libraries' batchnorm goes wrong."""

import numpy as np
import pytest

from . import data
from .batchnorm import BatchNorm
from .job import Job, same_bits

SHAPES = [(3000, 16), (701, 3), (6, 8, 400), (30, 5, 49)]


@pytest.mark.parametrize(
    "case",
    [
        *(BatchNorm((rows, 4), dtype="f16") for rows in (65_535, 65_537, 131_070, 131_073)),
        BatchNorm((200, 10_000, 1, 3), 2, periodic=True),
        BatchNorm((70_000, 1, 2), training=False),
        BatchNorm((14, 10_000, 16), 2, periodic=True, data="far"),
        BatchNorm((140_000, 4), data="drift"),
        BatchNorm((140_000, 4), data="outlier_first"),
        BatchNorm((8, 16, 14, 14), grad_layout="nhwc"),
        BatchNorm((8, 16, 14, 14), layout="nhwc", grad_layout="dense"),
        *(BatchNorm(shape, grad_layout="scalar") for shape in SHAPES),
        BatchNorm((8, 24, 100), layout="nhwc", output_layout="dense"),
        BatchNorm((70_000, 4), dtype="f16", own_running=True, own_parameters=True, cuts=(0, 69_999)),
        *(BatchNorm((2, 300), cuts=cuts, momentum=None) for cuts in [(1,), (0, 0, 2), (1,) * 40]),
    ],
)
def test_hard_case(backend, case):
    case.run(backend)


def inputs(job):
    return {tensor.name: tensor.values for tensor in job.tensors if tensor.image is not None}


def run(backend, case):
    job = Job(backend, case)
    job.launch()
    return inputs(job), job.verify()


@pytest.mark.parametrize("dtype", data.FLOATS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_constant_channel_gives_exactly_the_bias(backend, shape, dtype):
    for cuts in (None, (1, 4)):
        case = BatchNorm(shape, dtype=dtype, data="constant", own_parameters=True, cuts=cuts)
        given, results = run(backend, case)
        output = np.moveaxis(results["output"], 1, -1)
        same_bits(f"{case}: output", output, np.broadcast_to(given["bias"], output.shape))


def test_the_running_mean_of_many_constant_samples(backend):
    options = {"dtype": "f64", "data": "constant", "own_parameters": True, "own_running": True}
    BatchNorm((221, 2, 81), axis=-1, instance=True, momentum=1.0, **options).run(backend)


@pytest.mark.parametrize("shape", [(0, 5), (0, 8, 7), (4, 8, 0)], ids=str)
@pytest.mark.parametrize("cuts", [None, (0,)], ids=["whole", "stages"])
def test_an_empty_batch_only_advances_the_counter(backend, shape, cuts):
    given, results = run(backend, BatchNorm(shape, cuts=cuts))
    for name in ("running_mean", "running_var"):
        same_bits(name, results[name], given[name])
    assert results["batches_tracked"] == given["batches_tracked"] + 1
    assert not results["grad_weight"].any() and not results["grad_bias"].any()


def test_no_channels(backend):
    BatchNorm((5, 0, 3), counter=False).run(backend)


def test_eval_takes_one_value_in_a_channel(backend):
    BatchNorm((1, 7), training=False).run(backend)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_mask_with_no_valid_position(backend, shape):
    given, results = run(backend, BatchNorm(shape, mask="dense", valid_share=0, residual="dense"))
    for name in ("running_mean", "running_var"):
        same_bits(name, results[name], given[name])
    assert not any(results[name].any() for name in ("output", "grad_input", "grad_residual", "grad_weight"))


def test_a_mask_with_one_valid_position(backend):
    case = BatchNorm((4, 8), mask="dense", valid_share=0.25)
    seed = next(
        seed for seed in range(99) if np.count_nonzero(inputs(Job(backend, case.but(seed=seed)))["mask"]) == 1
    )
    given, results = run(backend, case.but(seed=seed))
    same_bits("running_var", results["running_var"], given["running_var"])
    assert (results["running_mean"] != given["running_mean"]).all()


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("relu", [False, True])
def test_a_value_that_is_not_finite_spoils_only_its_channel(backend, shape, poison, relu):
    values = np.random.default_rng(0).standard_normal(shape)
    values[3, 1] = poison
    case = BatchNorm(shape, values=values, relu=relu, running=False, save=False)
    spoiled = np.isnan(np.moveaxis(case.run(backend)["output"], 1, 0))
    assert spoiled[1].all() and np.count_nonzero(spoiled) == spoiled[1].size


@pytest.mark.parametrize("bits", [False, True])
def test_no_gradient_passes_relu_at_zero(backend, bits):
    job = Job(backend, BatchNorm((300, 8), data="constant", parameters="", relu=True, bits=bits))
    ones = job.tensor("ones", (300, 8), np.float32, values=1)
    job.calls[1].arguments["grad_output"] = ones.address
    job.launch()
    assert not job.verify()["grad_bias"].any()


@pytest.mark.parametrize("training", [False, True])
def test_backward_depends_on_saved_and_not_on_later_forwards(backend, training):
    first = Job(backend, BatchNorm((500, 16), training=training, running=not training))
    later = Job(backend, BatchNorm((500, 16), data="far", gradients=""))
    forward, backward = first.calls
    backward.desc = type(forward.desc).from_buffer_copy(forward.desc)
    for name in ("running_mean", "running_var"):
        setattr(backward.desc, name, getattr(later.calls[0].desc, name))
    first.calls = [forward, later.calls[0], backward]
    first.launch()
    first.verify()
    later.verify()


@pytest.mark.parametrize(
    "case",
    [
        BatchNorm((6000, 64)),
        BatchNorm((50_000, 3), dtype="f64", mask="dense"),
        BatchNorm((16, 8, 3136), dtype="bf16", relu=True),
        BatchNorm((40, 30, 49), layout="cropped", cuts=(11,)),
    ],
)
def test_bits_repeat(backend, case):
    """They depend neither on the run, nor on the workspace's content, nor on the number of CPU threads."""
    first = case.run(backend)
    for threads, shift in [(1, 256), (2, 512), (5, 0)]:
        job = Job(backend, case.but(threads=threads, workspace_shift=shift))
        job.launch()
        for name, again in job.collect().items():
            same_bits(f"{case}: repeated {name}", again, first[name])


@pytest.mark.parametrize("shape", [(32, 1, 1473), (400_001, 2), (3, 2, 100_001)], ids=str)
def test_a_stray_first_value_costs_float64_no_precision(backend, shape):
    BatchNorm(shape, dtype="f64", data="outlier_first").run(backend)


@pytest.mark.parametrize("options", [{}, {"cuts": (1,)}, {"mask": "dense"}, {"layout": "offset"}], ids=str)
@pytest.mark.parametrize("shape", [(194, 458), (2000, 512), (9000, 301)], ids=str)
def test_a_stray_first_value_costs_a_long_sum_no_precision(backend, shape, options):
    BatchNorm(shape, data="outlier_first", max_sms=1, **options).run(backend)
