"""The case of a weighted quantile, with its reference."""

import dataclasses
import math

import numpy as np
from ferrostat import _abi

from . import data
from .job import Case, code, flags, int64s, same_bits
from .selection import INTERPOLATIONS, interpolated, without_index

WEIGHINGS = ("random", "counts", "equal", "sparse", "wide", "one_heavy", "subnormal")


def draw_weights(weighing, dtype, shape, rng):
    """Rows of weights, each along the last axis. The type's range may cut them, but every first one is positive."""
    floating, largest = data.is_float(dtype), 6e4 if dtype.itemsize == 2 else 10.0 ** (8 * dtype.itemsize)
    if weighing == "counts" or (weighing == "subnormal" and not floating):
        weights = rng.integers(0, 4, shape)
    elif weighing == "equal":
        weights = np.full(shape, 0.1 if floating else 3)
    elif weighing == "subnormal":
        return rng.integers(1, 100, shape).astype(f"u{dtype.itemsize}").view(dtype)
    elif not floating:
        weights = rng.integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    elif weighing == "wide":
        weights = largest ** rng.uniform(-1, 1, shape)
    else:
        weights = rng.random(shape)
    if weighing == "sparse":
        weights = weights * (rng.random(shape) < 0.05) * rng.choice([1, -1] if floating else [1], shape)
        weights = np.where(weights < 0, 0.0, weights) if floating else weights
    if weighing == "one_heavy" and floating:
        weights[..., 0] = shape[-1] % 60_000
    weights = weights.astype(dtype)
    weights[..., 0] = np.where(weights[..., 0] == 0, 1, weights[..., 0])
    return weights


def in_units(weights):
    """Rows of finite float64 weights, rounded up to whole numbers of each row's unit."""

    def count(log_unit):
        return np.maximum(np.ceil(np.ldexp(weights, -log_unit[:, None])), weights > 0).astype(np.uint64)

    log_n = (weights.shape[1] - 1).bit_length()
    coarse = np.maximum(np.frexp(weights.max(1))[1], -1021) + log_n - 63
    spare = np.array([64 - int(total).bit_length() for total in count(coarse).sum(1)])
    return count(coarse - np.minimum(spare, log_n))


def weighted_quantiles(rows, weights, q, skip_nan):
    """Each q's element of each row, and whether the result is NaN instead."""
    keys, weights = data.native(rows), weights.astype(np.float64)
    is_nan = np.isnan(keys)
    is_bad = (weights < 0).any(1) | (is_nan.any(1) & (not skip_nan))
    weights = np.where(is_nan, 0, weights)
    is_bad |= ~np.isfinite(weights).all(1) | ~weights.any(1)
    order = np.argsort(keys)
    sums = np.take_along_axis(in_units(np.where(is_bad[:, None], 1, weights)), order, 1).cumsum(1)
    # A long double holds all 64 bits of a sum.
    shares = np.where(sums > 0, sums.astype(np.longdouble) / sums[:, -1:], -1).astype(q.dtype)
    is_valid = (q >= 0) & (q <= 1)
    ranks = np.array([np.searchsorted(row, np.where(is_valid, q, 0)) for row in shares])
    return np.take_along_axis(rows, np.take_along_axis(order, ranks, 1), 1).T, is_bad | ~is_valid[:, None]


@dataclasses.dataclass(frozen=True, repr=False)
class WeightedQuantile(Case):
    # The q, or how many to draw.
    q: tuple | int
    _: dataclasses.KW_ONLY
    axes: tuple = (-1,)
    weighing: str = "random"
    weight_dtype: str = "f32"
    weight_layout: str = "dense"
    # All rows have the same weights, through strides of 0.
    shares_weights: bool = False
    skip_nan: bool = False
    elements: bool = False
    q_dtype: str = "f64"
    q_on_device: bool = False
    # Explicit weights, in place of `weighing`.
    weights: object = dataclasses.field(default=None, compare=False)

    def add_rows(self, job, name, shape, dtype, layout, given, draw):
        """Adds a tensor, and returns it with its rows."""
        order, kept, n = data.split_axes(shape, self.axes)
        if given is None:
            given = (
                draw((math.prod(kept), n))
                .reshape([shape[axis] for axis in order])
                .transpose(np.argsort(order))
            )
        around = np.nan if data.is_float(dtype) else data.limits(dtype)[1]
        tensor = job.tensor(name, shape, dtype, layout, np.asarray(given, dtype).reshape(shape), around)
        return tensor, tensor.values.transpose(order).reshape(-1, n)

    def build(self, job):
        dtype, weight_dtype = data.DTYPES[self.dtype], data.DTYPES[self.weight_dtype]
        axes, kept = [axis % len(self.shape) for axis in self.axes], data.split_axes(self.shape, self.axes)[1]
        source, rows = self.add_rows(
            job, "input", self.shape, dtype, self.layout, self.values,
            lambda shape: data.draw(self.data, dtype, shape, job.rng),
        )  # fmt: skip
        shape = [1 if self.shares_weights and i not in axes else n for i, n in enumerate(self.shape)]
        stored, weights = self.add_rows(
            job, "input_weights", shape, weight_dtype, self.weight_layout, self.weights,
            lambda shape: draw_weights(self.weighing, weight_dtype, shape, job.rng),
        )  # fmt: skip
        strides = int64s(
            [stride * (extent > 1) for stride, extent in zip(stored.strides, shape, strict=True)]
        )
        q = self.q
        if isinstance(q, int):
            q = [0.5, 0, 1, 0.3, 0.5, *np.random.default_rng(q).random(q)][:q]
        q = job.host_q = np.array(q, data.DTYPES[self.q_dtype])
        values = job.tensor("values", (len(q), *kept), dtype if self.elements else interpolated(dtype))
        desc = job.desc(
            _abi.QuantileDesc,
            source,
            flags(SKIP_NAN=self.skip_nan, QUANTILE_ELEMENTS=self.elements),
            axes=sum(1 << axis for axis in axes),
            q_count=len(q),
            q_dtype=code(self.q_dtype),
            q_memory=job.backend.memory if self.q_on_device else _abi.MEMORY_HOST,
            interpolation=INTERPOLATIONS.index("inverted_cdf"),
            input_weights=stored.address,
            input_weight_strides=strides if self.shares_weights else stored.c_strides(),
            input_weight_dtype=code(self.weight_dtype),
        )
        job.workspace("quantile", [desc], math.prod(values.shape) * values.dtype.itemsize)
        given_q = job.tensor("q", q.shape, q.dtype, values=q) if self.q_on_device else q.ctypes.data
        job.call("quantile", desc, input=source, q=given_q, values=values)

        def check(results):
            __tracebackhide__ = True
            want, is_nan = weighted_quantiles(rows, np.broadcast_to(weights, rows.shape), q, self.skip_nan)
            want = want.astype(values.dtype)
            want[is_nan] = np.nan if data.is_float(want.dtype) else data.limits(want.dtype)[1]
            same_bits("values", results["values"], without_index(want).reshape(values.shape))

        return check
