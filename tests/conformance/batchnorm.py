"""A batchnorm case: a forward and a backward pass, whole or in stages, held against float64."""

import dataclasses
import itertools
import math

import ml_dtypes
import numpy as np
from ferrostat import _abi

from . import data
from .job import Case, code, flags, int64s, query, refuse_mismatch

DISTRIBUTIONS = ("random", "far", "drift", "outlier_first", "constant")


def close(name, got, want, slack):
    """`got` is within `slack` of `want`, plus one unit in the last place of its type."""
    __tracebackhide__ = True
    info = ml_dtypes.finfo(got.dtype)
    allowed = slack + float(info.eps) * np.abs(want) + float(info.smallest_subnormal)
    wide = got.astype(np.float64)
    wrong = ~(np.abs(wide - want) <= allowed)
    if wrong.any():
        wrong &= (got != want.astype(got.dtype)) & ~(np.isnan(wide) & np.isnan(want))
        allowed = np.broadcast_to(allowed, wrong.shape)
        refuse_mismatch(name, wrong, got, want, lambda place: f" within {allowed[place]:.2g}")


@dataclasses.dataclass(frozen=True, repr=False)
class BatchNorm(Case):
    axis: int = 1
    training: bool = True
    relu: bool = False
    # Whether ReLU saves its bits though no residual needs them.
    bits: bool = False
    # The layouts of the optional tensors, or "" for none.
    residual: str = ""
    mask: str = ""
    # The layouts of the output, and of the gradients that come in and go out, or "" for the input's.
    output_layout: str = ""
    grad_layout: str = ""
    parameters: str = "weight+bias"
    gradients: str = "input+weight+bias+residual"
    running: bool = True
    counter: bool = True
    save: bool = True
    # Whether the parameters, and the running buffers, have the input's type and not f32.
    own_parameters: bool = False
    own_running: bool = False
    eps: float = 1e-5
    momentum: float | None = 0.1
    valid_share: float = 0.7
    max_sms: int = 0
    # What the output overwrites: "input" or "residual". Then grad_input overwrites grad_output too.
    in_place: str = ""
    # Where to cut the first axis into ranks, to run the stages.
    cuts: tuple | None = None
    # Whether the data repeats along the first axis, which keeps the reference of a large tensor cheap.
    periodic: bool = False

    def build(self, job):
        model = Model(self, job.rng)
        Buffers(job, model).add_calls()
        return model.check


class Model:
    """A case's data, and what float64 makes of it. Per-channel arrays broadcast against the tensors."""

    def __init__(self, case, rng):
        self.case, self.rng, self.dtype = case, rng, data.DTYPES[case.dtype]
        self.axis = case.axis % len(case.shape)
        self.channels = case.shape[self.axis]
        self.others = tuple(axis for axis in range(len(case.shape)) if axis != self.axis)
        self.shape = (1, *case.shape[1:]) if case.periodic else case.shape
        self.repeats = case.shape[0] if case.periodic else 1
        self.per_channel = [1 if axis in self.others else self.channels for axis in range(len(self.shape))]
        self.per_position = [1 if axis == self.axis else extent for axis, extent in enumerate(self.shape)]
        # The stated tolerance: a share of each channel's spread, and the rounding of the arithmetic's type.
        self.tolerance, self.rounding = (1e-12, 2.0**-52) if case.dtype == "f64" else (2e-5, 2.0**-23)
        self.valid = rng.random(self.per_position) < (case.valid_share if case.mask else 2)
        self.want = {}

    def uniform(self, low, high):
        return self.rng.uniform(low, high, self.per_channel)

    def noise(self):
        return self.rng.standard_normal(self.shape, np.float64 if self.case.dtype == "f64" else np.float32)

    def draw_input(self):
        case = self.case
        if case.values is not None:
            return np.asarray(case.values, self.dtype).reshape(self.shape)
        position = np.arange(math.prod(self.per_position)).reshape(self.per_position)
        if case.data == "constant":
            return np.broadcast_to(self.uniform(1, 2) * (1e4 if case.dtype == "f16" else 1e10), self.shape)
        if case.data == "far":
            return self.noise() + (100 if self.dtype.itemsize == 2 else 10_000)
        x = self.noise() * self.uniform(0.5, 2.5) + self.uniform(-3, 3)
        if case.data == "drift":
            x += position * (200 / max(position.size, 1))
        elif case.data == "outlier_first":
            x += 1000 * (position == 0)
        return x

    def spoil(self, values):
        """Puts NaN where the mask hides it."""
        values = values.astype(self.dtype)
        return np.where(self.valid, values, self.dtype.type(np.nan)) if self.case.mask else values

    def masked(self, values):
        return np.where(self.valid, values, 0) if self.case.mask else values

    def total(self, values):
        # NumPy sums pairwise only along the fastest axis, and float64 results need that accuracy.
        kind = np.longdouble if self.case.dtype == "f64" else np.float64
        return values.sum(self.others, kind, keepdims=True).astype(np.float64) * self.repeats

    def moments(self, x, valid):
        """The count, the means and the sums of squared deviations."""
        count = int(np.count_nonzero(valid)) * self.repeats
        mean = self.total(x) / max(count, 1)
        mean = mean + self.total(np.where(valid, x - mean, 0)) / max(count, 1)
        return count, mean, self.total(np.where(valid, x - mean, 0) ** 2)

    def wide(self, tensor, absent=0.0):
        if tensor is None:
            return absent
        if len(tensor.shape) == 1 and tensor.name in ("weight", "bias", "running_mean", "running_var"):
            return tensor.values.astype(np.float64).reshape(self.per_channel)
        return self.masked(tensor.values[: self.shape[0]].astype(np.float64))

    def forward(self, buffers):
        case, self.x = self.case, self.wide(buffers.input)
        self.weight, bias = self.wide(buffers.weight, 1.0), self.wide(buffers.bias)
        old_mean, old_var = self.wide(buffers.running_mean), self.wide(buffers.running_var)
        self.count, mean, squares = self.moments(self.x, self.valid)
        mean, variance = (mean, squares / max(self.count, 1)) if case.training else (old_mean, old_var)
        self.scale = np.where(variance + case.eps == 0, 0, 1 / np.sqrt(variance + case.eps))
        self.centred = self.masked(self.x - mean)
        self.normal = self.centred * self.scale
        # The error allowed in a normalised value. A constant channel is allowed none from its mean.
        self.error = self.tolerance + 2 * self.rounding * np.abs(mean) * self.scale * (variance != 0)
        residual = self.wide(buffers.residual)
        y = self.masked(self.normal * self.weight + bias + residual)
        slack = self.error * np.abs(self.weight) * (np.abs(self.normal) + (variance != 0))
        slack = self.masked(slack + 4 * self.rounding * (np.abs(bias) + np.abs(residual)))
        self.passes = self.valid & (y > 0) if case.relu else self.valid
        # So close to ReLU's corner, either side is right.
        self.undecided = case.relu & (np.abs(y) <= slack + 1e-7)
        self.want["output"] = (np.maximum(y, 0) if case.relu else y, slack)
        mean_slack = self.tolerance * np.sqrt(variance) + 2 * self.rounding * np.abs(mean)
        if self.count:
            slack = np.stack([mean_slack, self.error * self.scale])
            self.want["saved"] = (np.stack([mean, self.scale]), slack)
        step = 1 / (Buffers.BATCHES + 1) if case.momentum is None else case.momentum
        unbiased = squares / max(self.count - 1, 1)
        for name, old, new, slack, needed in [
            ("running_mean", old_mean, mean, mean_slack, 1),
            ("running_var", old_var, unbiased, 2 * self.error * unbiased, 2),
        ]:
            share = step if self.count >= needed else 0
            slack = share * slack + self.rounding * np.abs(old)
            self.want[name] = ((1 - share) * old + share * new, slack)

    def draw_gradient(self):
        """It follows the input, so that no term can be left out. Sums of such eighths are exact."""
        gradient = np.rint(8 * self.noise() + 4 * np.clip(np.nan_to_num(self.normal), -4, 4) + 4) / 8
        return self.spoil(np.where(self.undecided, 0, gradient))

    def backward(self, grad_output):
        g = self.gradient = np.where(self.passes, self.wide(grad_output), 0)
        count, reach = max(self.count, 1), 1 + np.abs(self.normal)
        grad_bias, grad_weight, weight_mass = map(self.total, (g, g * self.normal, np.abs(g) * reach))
        centred = g - (grad_bias + self.normal * grad_weight) / count if self.case.training else g
        factor = self.weight * self.scale
        slack = 2 * self.error * np.abs(factor) * (np.abs(g) + reach * weight_mass / count)
        self.want["grad_input"] = (self.masked(centred * factor), self.masked(slack))
        self.want["grad_residual"] = (g, 0)
        if self.case.cuts is None:
            self.want["grad_weight"] = (grad_weight, self.error * weight_mass)
            self.want["grad_bias"] = (grad_bias, 8 * self.rounding * np.abs(grad_bias))

    def shards(self):
        edges = [0, *self.case.cuts, self.shape[0]]
        return [slice(*pair) for pair in itertools.pairwise(edges)]

    def check_rank(self, results, rank, part):
        __tracebackhide__ = True

        def check_record(name, count, first, second):
            record = results[name][rank]
            got = record[:1].view(np.int64)[0]
            assert got == count, f"{name}[{rank}] counts {got} positions, expected {count}"
            for label, values, (want, slack) in zip(
                "12", np.split(record[1:], 2), (first, second), strict=True
            ):
                close(f"{name}[{rank}] run {label} ", values, want.ravel(), slack.ravel())

        count, mean, squares = self.moments(self.x[part], self.valid[part])
        spread = np.sqrt(squares / max(count, 1))
        slack = self.tolerance * spread + 2 * self.rounding * np.abs(mean)
        check_record("records", count, (mean, slack), (squares, 2 * count * spread * slack))
        if "grad_records" not in results:
            return
        g, centred = self.gradient[part], self.centred[part]
        grad_bias, product = self.total(g), self.total(g * centred)
        slack = self.error * self.total(np.abs(g) * (1 + np.abs(self.normal[part])))
        sums = (grad_bias, 8 * self.rounding * np.abs(grad_bias))
        check_record("grad_records", count, sums, (product, np.where(slack == 0, 0, slack / self.scale)))
        for name, (want, allowed) in {
            "grad_bias": sums,
            "grad_weight": (product * self.scale, slack),
        }.items():
            if name in results:
                close(f"{name}[{rank}]", results[name][rank], want.ravel(), allowed.ravel())

    def check(self, results):
        __tracebackhide__ = True
        if self.case.cuts is not None:
            for rank, part in enumerate(self.shards()):
                self.check_rank(results, rank, part)
        if "batches_tracked" in results:
            got = results["batches_tracked"].item()
            assert got == Buffers.BATCHES + 1, f"batches_tracked went from {Buffers.BATCHES} to {got}"
        # In the order of cause and effect, so that the first failure is the closest to the fault.
        for name in ("saved", "running_mean", "running_var", "grad_bias", "grad_weight"):
            if name in results and name in self.want:
                got, (want, slack) = results[name], self.want[name]
                close(name, got, want.reshape(got.shape), slack.reshape(got.shape))
            if name == "running_var":
                self.check_tensor("output", results)
        self.check_tensor("grad_residual", results)
        self.check_tensor("grad_input", results)

    def check_tensor(self, name, results):
        __tracebackhide__ = True
        if name not in results:
            return
        got = results[name]
        close(name, got[: self.shape[0]], *self.want[name])
        for repeat in range(1, self.repeats):
            if not np.array_equal(data.bits(got[repeat]), data.bits(got[0])):
                close(f"{name}[{repeat}:]", got[repeat : repeat + 1], *self.want[name])


class Buffers:
    """A case's tensors in the back end's memory, and the calls on them."""

    BATCHES = 3

    def __init__(self, job, model):
        self.job, self.model, case = job, model, model.case
        self.parameter_dtype = case.dtype if case.own_parameters else "f32"
        self.running_dtype = case.dtype if case.own_running else "f32"
        self.ranks = 1 if case.cuts is None else len(case.cuts) + 1
        self.written_layout = case.output_layout or case.layout
        if self.written_layout not in data.DISJOINT_LAYOUTS:
            self.written_layout = "dense"
        self.add_forward(case, model)
        self.has_backward = bool(case.save and case.gradients)
        if self.has_backward:
            self.add_backward(case, model)

    def full(self, name, layout, values=None, writable=False):
        around = None if values is None else np.nan
        return self.job.tensor(name, self.job.case.shape, self.model.dtype, layout, values, around, writable)

    def vector(self, name, wanted, dtype, values, writable=False):
        if not wanted:
            return None
        layout = "offset" if self.job.case.layout == "offset" else "dense"
        return self.job.tensor(
            name, [values.size], data.DTYPES[dtype], layout, values.ravel(), np.nan, writable
        )

    def add_forward(self, case, model):
        job, self.mask, self.residual, self.saved, self.counter = self.job, None, None, None, None
        if case.mask:
            shape = [case.shape[0], *model.per_position[1:]] if case.periodic else model.per_position
            marks = model.valid * model.rng.choice([1, 2, 255], model.per_position)
            self.mask = job.tensor("mask", shape, np.uint8, case.mask, marks)
            model.valid = self.mask.values[: model.shape[0]] != 0
        x = model.draw_input().astype(model.dtype)
        self.input = self.source = self.full(
            "input", case.layout, model.spoil(x) if case.layout in data.DISJOINT_LAYOUTS else x
        )
        if case.residual:
            skip = model.spoil(model.noise()) if case.residual in data.DISJOINT_LAYOUTS else model.noise()
            in_place = case.in_place == "residual"
            self.residual = self.full("output" if in_place else "residual", case.residual, skip, in_place)
        if case.in_place == "input":
            self.output = self.source = self.full("output", case.layout, self.input.values, writable=True)
        else:
            self.output = self.residual if case.in_place else self.full("output", self.written_layout)
        weight = model.uniform(0.5, 1.5) * np.sign(model.uniform(-1, 3))
        self.weight = self.vector("weight", "weight" in case.parameters, self.parameter_dtype, weight)
        self.bias = self.vector("bias", "bias" in case.parameters, self.parameter_dtype, model.uniform(-1, 1))
        self.running_mean, self.running_var = (
            self.vector(name, case.running, self.running_dtype, model.uniform(low, 2), case.training)
            for name, low in [("running_mean", -2), ("running_var", 0.5)]
        )
        if case.counter:
            batches = [self.BATCHES]
            self.counter = job.tensor(
                "batches_tracked", [1], np.int64, values=batches, writable=case.training
            )
        if case.save:
            self.saved = job.tensor("saved", [2, model.channels], np.float64)
        model.forward(self)

    def add_backward(self, case, model):
        layout, in_place = case.grad_layout or self.written_layout, bool(case.in_place)
        gradient = model.draw_gradient()
        if layout not in data.DISJOINT_LAYOUTS:
            assert not case.relu, "an overlapping gradient cannot avoid ReLU's corner"
            gradient = np.nan_to_num(gradient.astype(np.float32), nan=1)
        self.grad_output = self.full("grad_input" if in_place else "grad_output", layout, gradient, in_place)
        self.grad_input = self.grad_output if in_place else None
        if "input" in case.gradients and not in_place:
            self.grad_input = self.full("grad_input", self.written_layout)
        self.grad_residual = None
        if case.residual and "residual" in case.gradients:
            layout = case.residual if case.residual in data.DISJOINT_LAYOUTS else "dense"
            self.grad_residual = self.full("grad_residual", layout)
        shape = [model.channels] if case.cuts is None else [self.ranks, model.channels]
        self.grad_weight, self.grad_bias = (
            self.job.tensor(f"grad_{name}", shape, data.DTYPES[self.parameter_dtype])
            if name in case.gradients
            else None
            for name in ("weight", "bias")
        )
        model.backward(self.grad_output)

    def descriptor(self, rank, part):
        """For the slice `part` of the first axis."""
        case, job = self.job.case, self.job
        options = flags(
            BATCHNORM_EVAL=not case.training,
            BATCHNORM_RELU=case.relu,
            BATCHNORM_CUMULATIVE=case.momentum is None,
        )
        desc = job.desc(
            _abi.BatchnormDesc,
            self.input,
            options,
            shape=int64s([part.stop - part.start, *case.shape[1:]]),
            axis=case.axis,
            max_sms=case.max_sms,
            parameter_dtype=code(self.parameter_dtype),
            running_dtype=code(self.running_dtype),
            eps=case.eps,
            momentum=case.momentum or 0,
            batches_tracked=at(self.counter),
            ranks=0 if case.cuts is None else self.ranks,
        )
        for name in ("weight", "bias", "running_mean", "running_var"):
            setattr(desc, name, at(getattr(self, name)))
        for name in ("residual", "mask", "grad_residual"):
            setattr(desc, name, at(getattr(self, name, None), part.start))
        for name in ("output", "residual", "mask", "grad_output", "grad_input", "grad_residual"):
            if tensor := getattr(self, name, None):
                setattr(desc, f"{name}_strides", tensor.c_strides())
        if case.relu and (case.bits or (case.residual and self.has_backward)):
            size = query("batchnorm_relu_bits_size", desc)
            desc.relu_bits = job.bytes(f"relu_bits[{rank}]", size, case.workspace_shift).address
        return desc

    def add_calls(self):
        job, case = self.job, self.job.case
        parts = [slice(0, case.shape[0])] if case.cuts is None else self.model.shards()
        descs = [self.descriptor(rank, part) for rank, part in enumerate(parts)]
        output_bytes = math.prod(case.shape) * self.model.dtype.itemsize + 16 * self.model.channels
        job.workspace("batchnorm", descs, output_bytes)
        if case.cuts is not None:
            self.add_stages([(desc, part.start) for desc, part in zip(descs, parts, strict=True)])
            return
        job.call("batchnorm_forward", descs[0], input=self.source, output=self.output, saved=self.saved)
        if self.has_backward:
            gradients = {name: getattr(self, name) for name in ("grad_input", "grad_weight", "grad_bias")}
            job.call("batchnorm_backward", descs[0], **self.backward_inputs(0), **gradients)

    def backward_inputs(self, start):
        return {
            "input": at(self.input, start),
            "grad_output": at(self.grad_output, start),
            "saved": self.saved,
        }

    def add_stages(self, ranks):
        job, shape = self.job, [self.ranks, 1 + 2 * self.model.channels]
        records = job.tensor("records", shape, np.float64)
        for rank, (desc, start) in enumerate(ranks):
            job.call("batchnorm_statistics", desc, input=at(self.source, start), record=at(records, rank))
        job.call("batchnorm_merge", ranks[0][0], records=records, saved=self.saved)
        for desc, start in ranks:
            pointers = {
                "input": at(self.source, start),
                "saved": self.saved,
                "output": at(self.output, start),
            }
            job.call("batchnorm_apply", desc, **pointers)
        if not self.has_backward:
            return
        records = job.tensor("grad_records", shape, np.float64)
        for rank, (desc, start) in enumerate(ranks):
            shares = {name: at(getattr(self, name), rank) for name in ("grad_weight", "grad_bias")}
            pointers = self.backward_inputs(start) | {"record": at(records, rank)} | shares
            job.call("batchnorm_backward_reduce", desc, **pointers)
        for desc, start in ranks:
            pointers = {"records": records, "grad_input": at(self.grad_input, start)}
            job.call("batchnorm_backward_apply", desc, **self.backward_inputs(start), **pointers)


def at(tensor, index=0):
    """The address of `tensor[index]`, or None for no tensor."""
    return tensor and tensor.address + index * tensor.strides[0] * tensor.dtype.itemsize
