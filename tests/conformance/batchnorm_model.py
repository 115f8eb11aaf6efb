"""A batchnorm case's data, what float64 makes of it, and the error that is allowed."""

import itertools
import math

import ml_dtypes
import numpy as np

from . import activations, data
from .job import refuse_mismatch

# What `batches_tracked` holds before the call.
BATCHES = 3


def close(name, got, want, slack):
    """`got` is within `slack` of `want`, plus one unit in the last place of its type."""
    __tracebackhide__ = True
    info = ml_dtypes.finfo(got.dtype)
    want, slack = np.asarray(want, np.float64), np.asarray(slack, np.float64)
    allowed = slack + float(info.eps) * np.abs(want) + float(info.smallest_subnormal)
    wide = got.astype(np.float64)
    wrong = ~(np.abs(wide - want) <= allowed) | np.isinf(want)
    if wrong.any():
        wrong &= (got != want.astype(got.dtype)) & ~(np.isnan(wide) & np.isnan(want))
        allowed = np.broadcast_to(allowed, wrong.shape)
        refuse_mismatch(name, wrong, got, want, lambda place: f" within {allowed[place]:.2g}")


class Model:
    """Its arrays of parameters and of statistics broadcast against the tensors."""

    def __init__(self, case, rng):
        self.case, self.rng, self.dtype = case, rng, data.DTYPES[case.dtype]
        self.axis = case.axis % len(case.shape)
        self.channels = case.shape[self.axis]
        self.others = tuple(axis for axis in range(len(case.shape)) if axis != self.axis)
        self.shape = (1, *case.shape[1:]) if case.periodic else case.shape
        self.repeats = case.shape[0] if case.periodic else 1
        self.per_channel = [1 if axis in self.others else self.channels for axis in range(len(self.shape))]
        self.per_position = [1 if axis == self.axis else extent for axis, extent in enumerate(self.shape)]
        self.by_sample = case.instance and case.training
        assert not (self.by_sample and case.periodic)
        self.summed_axes = self.others[1:] if self.by_sample else self.others
        self.statistics = self.channels * (case.shape[0] if self.by_sample else 1)
        # Long doubles hold the squares of any float64.
        self.real = np.longdouble if case.magnitudes else np.float64
        # The stated tolerance: a share of each channel's spread, and the rounding of the arithmetic's type.
        self.tolerance, self.rounding = (1e-12, 2.0**-52) if case.dtype == "f64" else (2e-5, 2.0**-23)
        self.valid = rng.random(self.per_position) < (case.valid_share if case.mask else 2)
        self.want = {}

    def uniform(self, low, high):
        return self.rng.uniform(low, high, self.per_channel)

    def in_turn(self, values):
        return np.resize(np.array(values, self.real), self.per_channel)

    def noise(self):
        return self.rng.standard_normal(self.shape, np.float64 if self.case.dtype == "f64" else np.float32)

    def draw_running(self):
        mean, variance = self.uniform(-2, 2), self.uniform(0.5, 2)
        if not self.case.magnitudes:
            return mean, variance
        info, magnitudes = ml_dtypes.finfo(self.dtype), self.in_turn(self.case.magnitudes)
        squares = np.clip(magnitudes**2, float(info.tiny), float(info.max) / 4)
        return (mean / 2 * magnitudes).astype(np.float64), (variance * squares).astype(np.float64)

    def draw_input(self):
        x = self.draw_distribution()
        if self.case.magnitudes:
            x = x / np.abs(x).max(self.others, keepdims=True) * self.in_turn(self.case.magnitudes)
        return x.astype(np.float64)

    def draw_distribution(self):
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
        elif self.by_sample:
            x += self.rng.uniform(-3, 3, [self.shape[0], *self.per_channel[1:]])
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
        return values.sum(self.summed_axes, kind, keepdims=True).astype(self.real) * self.repeats

    def over_samples(self, values):
        if not self.by_sample:
            return values
        return values.sum(0, np.longdouble, keepdims=True).astype(self.real)

    def moments(self, x, valid):
        """The count, the means and the sums of squared deviations."""
        count = valid.sum(self.summed_axes, keepdims=True) * self.repeats
        mean = self.total(x) / np.maximum(count, 1)
        mean = mean + self.total(np.where(valid, x - mean, 0)) / np.maximum(count, 1)
        return count, mean, self.total(np.where(valid, x - mean, 0) ** 2)

    def wide(self, tensor, absent=0.0):
        if tensor is None:
            return absent
        if len(tensor.shape) == 1 and tensor.name in ("weight", "bias", "running_mean", "running_var"):
            return tensor.values.astype(np.float64).astype(self.real).reshape(self.per_channel)
        return self.masked(tensor.values[: self.shape[0]].astype(np.float64).astype(self.real))

    def forward(self, buffers):
        case, self.x = self.case, self.wide(buffers.input)
        self.weight, bias = self.wide(buffers.weight, 1.0), self.wide(buffers.bias)
        old_mean, old_var = self.wide(buffers.running_mean), self.wide(buffers.running_var)
        self.count, mean, squares = self.moments(self.x, self.valid)
        mean, variance = (mean, squares / np.maximum(self.count, 1)) if case.training else (old_mean, old_var)
        self.scale = np.where(variance + case.eps == 0, 0, 1 / np.sqrt(variance + case.eps))
        self.centred = self.masked(self.x - mean)
        self.normal = self.centred * self.scale
        # The error allowed in a normalised value. A constant channel is allowed none from its mean.
        self.error = self.tolerance + 2 * self.rounding * np.abs(mean) * self.scale * (variance != 0)
        # The backward pass also has the error of the saved statistics.
        saved_rounding = float(ml_dtypes.finfo(data.DTYPES[case.saved_dtype or "f64"]).eps)
        is_coarse = saved_rounding > self.rounding
        self.grad_error = self.error + is_coarse * saved_rounding * (1 + np.abs(mean) * self.scale)
        residual = self.wide(buffers.residual)
        y = self.masked(self.normal * self.weight + bias + residual)
        reach = np.abs(self.weight) * (np.abs(self.normal) + (variance != 0))
        added = 4 * self.rounding * (np.abs(bias) + np.abs(residual))
        self.activate(y.astype(np.float64), self.error * reach + added, self.grad_error * reach + added)
        mean_slack = self.tolerance * np.sqrt(variance) + 2 * self.rounding * np.abs(mean)
        # A channel with no values may save anything.
        unchecked = np.where(case.training & (self.count == 0), np.inf, 0)
        self.want["saved_mean"] = (mean, mean_slack + unchecked)
        self.want["saved_inverse_deviation"] = (self.scale, self.error * self.scale + unchecked)
        step = 1 / (BATCHES + 1) if case.momentum is None else case.momentum
        unbiased = squares / np.maximum(self.count - 1, 1)
        for name, old, new, slack, needed in [
            ("running_mean", old_mean, mean, mean_slack, 1),
            ("running_var", old_var, unbiased, 2 * self.error * unbiased, 2),
        ]:
            takes_part = self.count >= needed
            shares = step * takes_part / np.maximum(self.over_samples(takes_part), 1)
            moved = (1 - self.over_samples(shares)) * old + self.over_samples(shares * new)
            # The samples add up in float64, and each addition rounds.
            adding = (case.shape[0] - 1) * self.by_sample * 2.0**-53 * np.abs(new)
            self.want[name] = (
                moved,
                self.over_samples(shares * (slack + adding)) + self.rounding * np.abs(old),
            )

    def activate(self, y, slack, recomputed_slack):
        name = self.case.function
        output, self.slope = activations.evaluate(name, y, self.case.negative_slope)
        # So close to a corner, either slope is right.
        self.undecided = False
        for corner in activations.CORNERS.get(name, ()):
            self.undecided |= np.abs(y - corner) <= recomputed_slack + 1e-7 * (1 + 9 * abs(corner))
        self.slope_slack = 0
        if name in activations.CURVES:
            # No curve is steeper than 1.5, and no slope changes faster than 1.
            slack = 1.5 * slack + 4 * self.rounding * np.abs(y)
            self.slope_slack = np.minimum(recomputed_slack, 1) + self.tolerance
        elif name == "leaky_relu":
            slack = slack * max(1, abs(self.case.negative_slope)) + self.rounding * np.abs(output)
            self.slope_slack = self.tolerance * np.abs(self.slope)
        self.want["output"] = (output, self.masked(slack))

    def draw_gradient(self):
        """It follows the input, so that no term can be left out. Sums of such eighths are exact."""
        gradient = np.rint(8 * self.noise() + 4 * np.clip(np.nan_to_num(self.normal), -4, 4) + 4) / 8
        if self.case.grad_factors:
            gradient = gradient * self.in_turn(self.case.grad_factors)
        return self.spoil(np.where(self.undecided, 0, gradient).astype(np.float64))

    def backward(self, grad_output):
        incoming = self.wide(grad_output)
        g = self.gradient = incoming * self.slope
        count, reach = np.maximum(self.count, 1), 1 + np.abs(self.normal)
        # What an inexact slope adds to the error of g, and each element's share of the sums' error.
        self.gradient_slack = np.abs(incoming) * self.slope_slack
        self.term_slack = (self.grad_error * np.abs(g) + self.gradient_slack) * reach
        grad_bias, grad_weight, sum_slack = map(self.total, (g, g * self.normal, self.term_slack))
        centred = g - (grad_bias + self.normal * grad_weight) / count if self.case.training else g
        factor = self.weight * self.scale
        own_slack = self.grad_error * np.abs(g) + self.gradient_slack
        slack = 2 * np.abs(factor) * (own_slack + self.case.training * reach * sum_slack / count)
        self.want["grad_input"] = (self.masked(centred * factor), self.masked(slack))
        self.want["grad_residual"] = (g, self.gradient_slack)
        if self.case.cuts is None:
            bias_slack = 8 * self.rounding * np.abs(grad_bias) + self.total(self.gradient_slack)
            self.want["grad_weight"] = (self.over_samples(grad_weight), self.over_samples(sum_slack))
            self.want["grad_bias"] = (self.over_samples(grad_bias), self.over_samples(bias_slack))

    def shards(self):
        edges = [0, *self.case.cuts, self.shape[0]]
        return [slice(*pair) for pair in itertools.pairwise(edges)]

    def check_rank(self, results, rank, part):
        __tracebackhide__ = True

        def check_record(name, count, first, second):
            record = results[name][rank]
            got = record[:1].view(np.int64)[0]
            assert got == count.item(), f"{name}[{rank}] counts {got} positions, expected {count.item()}"
            if self.case.magnitudes and self.case.dtype == "f64":
                return  # Sums that float64 cannot hold take another form.
            for label, values, (want, slack) in zip(
                "12", np.split(record[1:], 2), (first, second), strict=True
            ):
                close(f"{name}[{rank}] run {label} ", values, want.ravel(), slack.ravel())

        count, mean, squares = self.moments(self.x[part], self.valid[part])
        spread = np.sqrt(squares / np.maximum(count, 1))
        slack = self.tolerance * spread + 2 * self.rounding * np.abs(mean)
        check_record("records", count, (mean, slack), (squares, 2 * count * spread * slack))
        if "grad_records" not in results:
            return
        g, centred = self.gradient[part], self.centred[part]
        grad_bias, product = self.total(g), self.total(g * centred)
        slack = self.total(self.term_slack[part])
        sums = (grad_bias, 8 * self.rounding * np.abs(grad_bias) + self.total(self.gradient_slack[part]))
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
            assert got == BATCHES + 1, f"batches_tracked went from {BATCHES} to {got}"
        if "saved" in results:
            results = results | dict(
                zip(("saved_mean", "saved_inverse_deviation"), results["saved"], strict=True)
            )
        # In the order of cause and effect, so that the first failure is the closest to the fault.
        for name in (
            "saved_mean",
            "saved_inverse_deviation",
            "running_mean",
            "running_var",
            "grad_bias",
            "grad_weight",
        ):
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
