"""Cases for top-k and the median family, each with its reference."""

import dataclasses
import math

import numpy as np
from ferrostat import _abi

from . import data
from .job import Case, code, flags, same_bits

# Hyndman and Fan's alpha and beta, for the methods that count the values from 1.
FROM_ONE = {
    "inverted_cdf": (0, 1),
    "averaged_inverted_cdf": (0, 1),
    "closest_observation": (0, 1),
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (1 / 2, 1 / 2),
    "weibull": (0, 0),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}
INTERPOLATIONS = ("linear", "lower", "higher", "nearest", "midpoint", *FROM_ONE)
ROUNDINGS = {
    "lower": np.floor,
    "higher": np.ceil,
    "nearest": np.rint,
    "inverted_cdf": np.ceil,
    "averaged_inverted_cdf": lambda place: np.where(place % 1 == 0, place + 0.5, np.ceil(place)),
    "closest_observation": np.rint,
}
# Past this many values the rows repeat, which keeps the reference cheap.
DISTINCT_VALUES = 60_000


def add_input(job, axes, around):
    """Adds a case's input. Returns it, its distinct rows, and the shape without the reduced axes."""
    case, dtype = job.case, data.DTYPES[job.case.dtype]
    order, kept, n = data.split_axes(case.shape, axes)
    count = distinct = math.prod(kept)
    if case.values is None:
        distinct = min(count, max(DISTINCT_VALUES // max(n, 1), 5) | 1)
        rows = data.draw(case.data, dtype, (distinct, n), job.rng)
        values = data.repeat_rows(rows, count).reshape([case.shape[axis] for axis in order])
        values = values.transpose(np.argsort(order))
    else:
        values = np.asarray(case.values, dtype).reshape(case.shape)
    source = job.tensor("input", case.shape, dtype, case.layout, values, around)
    if case.values is not None or case.layout in data.OVERLAPPING_LAYOUTS:
        rows = source.values.transpose(order).reshape(count, n)
    return source, rows, kept


def stable_order(keys, smallest):
    if smallest:
        return np.argsort(keys, kind="stable")
    return keys.shape[-1] - 1 - np.argsort(keys[..., ::-1], kind="stable")[..., ::-1]


def best_of_row(keys, k, smallest):
    """The first k of the stable sort. Only values that are no worse than the k-th are sorted."""
    if not 0 < k < len(keys):
        return stable_order(keys, smallest)[:k]
    kth = np.sort(keys)[k - 1 if smallest else -k]
    contenders = np.flatnonzero(~(keys > kth if smallest else keys < kth))
    return contenders[stable_order(keys[contenders], smallest)[:k]]


@dataclasses.dataclass(frozen=True, repr=False)
class TopK(Case):
    k: int
    axis: int = -1
    smallest: bool = False
    unsorted: bool = False
    by_magnitude: bool = False
    index_dtype: str = "i64"
    # The type of the per-row lengths, if there are any.
    lengths: str = ""
    outputs: str = "both"
    output_layout: str = "dense"

    def build(self, job):
        dtype, index_dtype = data.DTYPES[self.dtype], data.DTYPES[self.index_dtype]
        low, high = data.limits(dtype)
        winner = (0 if self.by_magnitude else low) if self.smallest else high
        source, rows, kept = add_input(job, [self.axis], around=winner)
        count, n = math.prod(kept), rows.shape[1]
        lengths = stored = None
        if self.lengths:
            info = np.iinfo(data.DTYPES[self.lengths])
            edges = [0, 1, self.k - 1, self.k, self.k + 1, n - 1, n, n + 1, -1, info.min, info.max]
            lengths = job.rng.integers(0, n + 1, len(rows))
            lengths[1::2] = job.rng.choice(edges, len(rows) // 2)
            stored = job.tensor("lengths", [count], info.dtype, values=data.repeat_rows(lengths, count))
        shape = list(self.shape)
        if shape:
            shape[self.axis] = self.k
        outputs = {
            name: job.tensor(name, shape, kind, self.output_layout)
            if self.outputs in ("both", name)
            else None
            for name, kind in [("values", dtype), ("indices", index_dtype)]
        }
        options = flags(
            TOPK_SMALLEST=self.smallest,
            TOPK_UNSORTED=self.unsorted,
            TOPK_BY_MAGNITUDE=self.by_magnitude,
            TOPK_LENGTHS_I32=self.lengths == "i32",
            INDICES_I32=self.index_dtype == "i32",
        )
        desc = job.desc(_abi.TopkDesc, source, options, k=self.k, axis=self.axis)
        desc.lengths = stored and stored.address
        job.workspace("topk", [desc], count * self.k * (dtype.itemsize + index_dtype.itemsize))
        job.call("topk", desc, input=source, **outputs)
        return lambda results: self.check(results, rows, lengths, count)

    def reference(self, rows, lengths):
        keys = data.native(rows)
        if self.by_magnitude:
            keys = np.abs(keys) if data.is_float(keys.dtype) else data.bits(np.abs(keys))
        if lengths is None and keys.shape[1] <= 512:
            indices = stable_order(keys, self.smallest)[:, : self.k]
        else:
            indices = np.full((len(rows), self.k), -1)
            for r, row in enumerate(keys):
                length = len(row) if lengths is None else max(lengths[r], 0)
                best = best_of_row(row[:length], self.k, self.smallest)
                indices[r, : len(best)] = best
        values = np.take_along_axis(rows, indices, 1)
        values[indices < 0] = 0
        return {"values": values, "indices": indices.astype(data.DTYPES[self.index_dtype])}

    def canonical(self, results):
        """Unsorted results in an order that depends only on their set."""
        if not self.unsorted:
            return results
        if len(results) == 1:
            return {name: np.sort(data.bits(array)).view(array.dtype) for name, array in results.items()}
        order = np.argsort(results["indices"])
        return {name: np.take_along_axis(array, order, 1) for name, array in results.items()}

    def check(self, results, rows, lengths, count):
        __tracebackhide__ = True
        want = {name: array for name, array in self.reference(rows, lengths).items() if name in results}
        want = {name: data.repeat_rows(array, count) for name, array in self.canonical(want).items()}
        got = {name: np.moveaxis(np.atleast_1d(array), self.axis, -1) for name, array in results.items()}
        got = self.canonical({name: array.reshape(count, self.k) for name, array in got.items()})

        def note(place):
            pairs = [f"{name} {got[name][place]} for {want[name][place]}" for name in got]
            length = [] if lengths is None else [f"length {lengths[place[0] % len(lengths)]}"]
            return f" ({', '.join(pairs + length)})"

        for name in sorted(got):
            same_bits(f"{'reordered ' * self.unsorted}{name} at [row, j] = ", got[name], want[name], note)


def without_index(values):
    """A result that comes with no index: +0 for a zero, and the positive quiet NaN for a NaN."""
    if data.is_float(values.dtype):
        values[values == 0] = 0
        values[np.isnan(values)] = np.nan
    return values


def interpolate(a, b, weight, midpoint):
    """Between the float64 values a and b, with the roundings that every back end makes."""
    if midpoint:
        between = np.where(np.isinf(a + b), a / 2 + b / 2, (a + b) / 2)
    else:
        between = np.where(weight < 0.5, a + (b - a) * weight, b - (b - a) * (1 - weight))
        between = np.where(np.isinf(b - a), a * (1 - weight) + b * weight, between)
    between = np.where(np.isinf(a) | np.isinf(b), a + b, between)
    return np.where((weight == 0) | (a == b), a, between)


class SortedRows:
    def __init__(self, rows, skip_nan):
        self.rows, self.keys, self.skip_nan = rows, data.native(rows), skip_nan
        self.sorted = np.sort(self.keys)
        nans = np.count_nonzero(np.isnan(self.keys), axis=1)
        self.is_nan = nans == rows.shape[1] if skip_nan else nans > 0
        # The highest rank of each row, which is a NaN's where the result is NaN.
        self.last = rows.shape[1] - 1 - np.where(self.is_nan, 0, nans)

    def at(self, ranks):
        return self.sorted[np.arange(len(self.rows)), ranks]

    def element(self, ranks, index_dtype):
        values = self.at(ranks)
        if not index_dtype:
            return {"values": without_index(values.astype(self.rows.dtype))}
        wanted = values[:, None]
        indices = ((self.keys == wanted) | (np.isnan(self.keys) & np.isnan(wanted))).argmax(1)
        values = self.rows[np.arange(len(indices)), indices]
        return {"values": values, "indices": indices.astype(data.DTYPES[index_dtype])}

    def positions(self, q, interpolation):
        precision = q.dtype if self.rows.shape[1] <= 2**24 else np.float64
        q, origin = np.where((q >= 0) & (q <= 1), q, 0)[:, None], int(interpolation in FROM_ONE)
        place = (q.astype(precision) * (self.last + origin).astype(precision)).astype(np.float64)
        if origin:
            alpha, beta = FROM_ONE[interpolation]
            place += alpha + q.astype(np.float64) * (1 - alpha - beta)
        place = ROUNDINGS.get(interpolation, lambda place: place)(place)
        return np.clip(place - origin, 0, self.last)

    def neighbours(self, q, interpolation):
        position = self.positions(q, interpolation)
        position[:, self.is_nan] = 0 if self.skip_nan else self.rows.shape[1] - 1
        weights = position - np.floor(position)
        weights = np.ceil(weights) / 2 if interpolation == "midpoint" else weights
        ranks = np.stack([np.floor(position), np.ceil(position)]).astype(np.int64)
        return {
            "neighbours": np.argsort(self.keys, kind="stable")[np.arange(len(self.rows)), ranks],
            "weights": np.stack([1 - weights, weights]),
        }

    def quantiles(self, q, interpolation):
        valid, position = ((q >= 0) & (q <= 1))[:, None], self.positions(q, interpolation)
        a, b = (self.at(end(position).astype(np.int64)).astype(np.float64) for end in (np.floor, np.ceil))
        values = interpolate(a, b, position - np.floor(position), interpolation == "midpoint")
        values[self.is_nan | ~valid] = np.nan
        return without_index(data.round_once(values, interpolated(self.rows.dtype)))


def interpolated(dtype):
    return dtype if data.is_float(dtype) else data.DTYPES["f64"]


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Select(Case):
    """What the median, the k-th value and the quantile share. No `axes` means all."""

    axes: tuple = ()
    skip_nan: bool = False
    index_dtype: str = ""
    output_layout: str = "dense"

    def add_call(self, job, kind, reference, leading=(), interpolates=False, options=0, q=None, **fields):
        dtype = data.DTYPES[self.dtype]
        low, high = data.limits(dtype)
        around = low if self.skip_nan else np.nan if data.is_float(dtype) else high
        source, rows, kept = add_input(job, self.axes or range(len(self.shape)), around)
        shape, count = leading + kept, math.prod(kept)
        dtype = interpolated(dtype) if interpolates else dtype
        values, indices = job.tensor("values", shape, dtype, self.output_layout), None
        if self.index_dtype:
            indices = job.tensor("indices", shape, data.DTYPES[self.index_dtype], self.output_layout)
        options |= flags(SKIP_NAN=self.skip_nan, INDICES_I32=self.index_dtype == "i32")
        axes = sum(1 << axis % len(self.shape) for axis in self.axes)
        desc = job.desc(kind, source, options, axes=axes, **fields)
        operation = type(self).__name__.lower()
        index_bytes = 0 if leading else 4 if self.index_dtype == "i32" else 8
        if getattr(self, "neighbours", False):
            desc.neighbours = job.tensor("neighbours", (2, *shape), np.int64).address
            desc.weights = job.tensor("weights", (2, *shape), np.float64).address
            index_bytes = 32
        job.workspace(operation, [desc], math.prod(shape) * (dtype.itemsize + index_bytes))
        pointers = {"q": q, "values": values} if leading else {"values": values, "indices": indices}
        job.call(operation, desc, input=source, **pointers)

        def check(results):
            __tracebackhide__ = True
            for name, want in reference(SortedRows(rows, self.skip_nan)).items():
                same_bits(name, results[name], data.repeat_rows(want.T, count).T.reshape(results[name].shape))

        return check


@dataclasses.dataclass(frozen=True, repr=False)
class Median(Select):
    mean: bool = False

    def build(self, job):
        def reference(rows):
            if self.mean:
                return {"values": rows.quantiles(np.array([0.5]), "midpoint")[0]}
            return rows.element(np.where(rows.is_nan, rows.last, rows.last // 2), self.index_dtype)

        options = flags(MEDIAN_MEAN=self.mean)
        return self.add_call(job, _abi.MedianDesc, reference, interpolates=self.mean, options=options)


@dataclasses.dataclass(frozen=True, repr=False)
class KthValue(Select):
    k: int

    def build(self, job):
        def reference(rows):
            return rows.element(self.k - 1, self.index_dtype)

        return self.add_call(job, _abi.KthvalueDesc, reference, k=self.k)


@dataclasses.dataclass(frozen=True, repr=False)
class Quantile(Select):
    # The q, or how many to draw.
    q: tuple | int
    interpolation: str = "linear"
    q_dtype: str = "f64"
    q_on_device: bool = False
    neighbours: bool = False
    elements: bool = False

    def reference(self, rows, q):
        if self.elements:
            ranks = np.where(rows.is_nan, rows.last, rows.positions(q, self.interpolation)).astype(np.int64)
            results = rows.element(ranks, "")
        else:
            results = {"values": rows.quantiles(q, self.interpolation)}
        return results | rows.neighbours(q, self.interpolation) if self.neighbours else results

    def build(self, job):
        q = self.q
        if isinstance(q, int):
            q = [0.37, 0.5, 0.999, 0, 1, 0.5, 0.25, *np.random.default_rng(q).random(q)][:q]
        q = job.host_q = np.array(q, data.DTYPES[self.q_dtype])
        return self.add_call(
            job,
            _abi.QuantileDesc,
            lambda rows: self.reference(rows, q),
            leading=(len(q),),
            interpolates=not self.elements,
            options=flags(QUANTILE_ELEMENTS=self.elements),
            q=job.tensor("q", q.shape, q.dtype, values=q) if self.q_on_device else q.ctypes.data,
            q_count=len(q),
            q_dtype=code(self.q_dtype),
            q_memory=job.backend.memory if self.q_on_device else _abi.MEMORY_HOST,
            interpolation=INTERPOLATIONS.index(self.interpolation),
        )
