"""What a call writes shares no byte with its other buffers, but for the in-place forms. Tensors may interleave."""

import itertools

import numpy as np
import pytest
from ferrostat import _abi

from .batchnorm import BatchNorm
from .job import Job, int64s, same_bits
from .selection import Median, TopK
from .test_errors import CASES, Subject

RUNNING = ["running_mean", "running_var", "batches_tracked"]
APPLIED = ["input", "residual", "mask", "weight", "bias"]
RECOMPUTED = ["input", "grad_output", "saved", "mask", "weight", "bias", "relu_bits"]
# What each function writes, and what it only reads.
BUFFERS = {
    "topk": (["values", "indices"], ["input", "lengths"]),
    "median": (["values", "indices"], ["input"]),
    "kthvalue": (["values", "indices"], ["input"]),
    "quantile": (["values"], ["input"]),
    "segment_topk": (["values", "indices"], ["input", "offsets"]),
    "segment_median": (["values", "indices"], ["input", "offsets"]),
    "segment_quantile": (["values", "indices"], ["input", "offsets"]),
    "rank_filter": (["output", "indices"], ["input"]),
    "moving_median": (["output"], ["input"]),
    "batchnorm_forward": (["output", "saved", "relu_bits", *RUNNING], APPLIED),
    "batchnorm_backward": (["grad_input", "grad_residual", "grad_weight", "grad_bias"], RECOMPUTED),
    "batchnorm_statistics": (["record"], ["input", "mask"]),
    "batchnorm_merge": (["saved", *RUNNING], ["records"]),
    "batchnorm_apply": (["output", "relu_bits"], ["saved", *APPLIED]),
    "batchnorm_backward_reduce": (["record", "grad_weight", "grad_bias"], RECOMPUTED),
    "batchnorm_backward_apply": (["grad_input", "grad_residual"], ["records", *RECOMPUTED]),
}
IN_PLACE = {
    "output": ("input", "residual"),
    "grad_input": ("grad_output", "input"),
    "grad_residual": ("grad_output", "input"),
}


def address(call, name):
    return call.arguments[name] if name in call.arguments else getattr(call.desc, name)


@pytest.mark.parametrize("operation", CASES)
def test_any_two_buffers_that_overlap(backend, operation):
    subject, (written, read) = Subject(backend, operation), BUFFERS[operation]
    for name, other in itertools.product(written, written + read):
        if name != other:
            shift = 8 if other in IN_PLACE.get(name, ()) else 0
            subject.refuses({name: address(subject.call, other) + shift}, "overlaps")
    subject.is_unharmed()


def test_one_shared_element_is_too_many(backend):
    subject = Subject(backend, "topk")
    last_value = subject.pointers["values"] + 4 * (3 * 5 - 1)
    subject.refuses({"indices": last_value}, f"overlaps indices ({last_value:#x})")
    subject.refuses({"values": subject.pointers["input"] - 4 * (3 * 5 - 1)}, "overlaps input")
    subject.is_unharmed()


@pytest.mark.parametrize("case", [TopK((2, 500_000), 100), Median((1_000_000,)), BatchNorm((20_000, 64))])
def test_a_workspace_that_overlaps(gpu_backend, case):
    job = Job(gpu_backend, case)
    call = job.calls[0]
    assert call.arguments["workspace_bytes"] > 0
    call.arguments["workspace"] = call.arguments["input"] + 100
    assert call.status(gpu_backend.stream) == _abi.ERROR_INVALID_ARGUMENT
    assert "workspace (" in _abi.last_error() and "overlaps input" in _abi.last_error()
    job.collect(written=False)


@pytest.mark.parametrize("operation", ["batchnorm_forward", "batchnorm_apply"])
def test_the_residual_of_a_curve_must_outlive_the_output(backend, operation):
    subject = Subject(backend, operation)
    changes = {"flags": 0, "activation": _abi.ACTIVATION_SILU, "output": subject.call.desc.residual}
    subject.refuses(changes, "output is residual")
    subject.is_unharmed()


def test_the_residual_of_a_curve_must_outlive_grad_input(backend):
    subject = Subject(backend, "batchnorm_backward")
    changes = {"flags": 0, "activation": _abi.ACTIVATION_SILU, "grad_input": subject.call.desc.residual}
    subject.refuses(changes, "overlaps residual")
    subject.is_unharmed()


@pytest.mark.parametrize(
    ("strides", "output_start"),
    [((32, 1), 16), ((32, 2), 1), ((2, 140), 1)],
    ids=["halves of rows", "even and odd columns", "transposed"],
)
def test_an_output_may_interleave_with_the_input(backend, strides, output_start):
    job = Job(backend, BatchNorm((70, 16), gradients=""))
    given = {tensor.name: tensor for tensor in job.tensors}
    places = np.add.outer(np.arange(70) * strides[0], np.arange(16) * strides[1])
    image = np.zeros(70 * 32, np.float32)
    image[places] = given["input"].values
    both, call = job.tensor("both", image.shape, np.float32, values=image, writable=True), job.calls[0]
    call.desc.strides = call.desc.output_strides = int64s(strides)
    call.arguments |= {"input": both.address, "output": both.address + 4 * strides[1]}
    assert call.status(backend.stream) == _abi.ERROR_INVALID_ARGUMENT and "overlaps" in _abi.last_error()
    call.arguments["output"] = both.address + 4 * output_start
    job.launch()
    results = job.collect()
    same_bits("input", results["both"][places], given["input"].values)
    job.check(results | {"output": results["both"][places + output_start]})


@pytest.mark.parametrize("shape", [(70, 16), (5, 3, 49)], ids=str)
@pytest.mark.parametrize(
    ("gradient", "replaced"),
    [("grad_input", "input"), *(("grad_residual", name) for name in ("input", "grad_output", "residual"))],
)
def test_a_gradient_in_place(backend, shape, gradient, replaced):
    job = Job(backend, BatchNorm(shape, activation="silu", residual="dense"))
    tensor, backward = next(tensor for tensor in job.tensors if tensor.name == replaced), job.calls[1]
    tensor.writable = True
    if gradient in backward.arguments:
        backward.arguments[gradient] = tensor.address
    else:
        setattr(backward.desc, gradient, tensor.address)
    job.launch()
    results = job.collect()
    job.check(results | {gradient: results[replaced]})
