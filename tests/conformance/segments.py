"""Cases for selection by segment. The reference is that of rows, for the segments of each length together."""

import dataclasses
import math

import numpy as np
from ferrostat import _abi

from . import data, selection
from .job import Case, code, flags, same_bits


def lengths_of(name, n, rng):
    """Lengths that add up to at most n."""
    draw = {
        "tiny": lambda: rng.integers(0, 9, n + 1),
        "short": lambda: rng.integers(0, 140, n // 20 + 1),
        "skewed": lambda: np.exp(rng.normal(2.5, 2.5, n // 4 + 1)).astype(np.int64),
        "long": lambda: rng.integers(n // 16, n // 3 + 2, 16),
    }[name]
    lengths = draw()
    return lengths[np.cumsum(lengths) <= n]


@dataclasses.dataclass(frozen=True, repr=False)
class Segments(Case):
    """What the three operations share."""

    # A tuple of lengths, or the name of their distribution.
    lengths: tuple | str = "skewed"
    _: dataclasses.KW_ONLY
    # The first offset.
    start: int = 0
    # Explicit offsets, in place of `lengths`. They are clamped as on a GPU.
    offsets: tuple = dataclasses.field(default=(), compare=False)
    offset_dtype: str = "i64"
    index_dtype: str = "i64"

    def add_input(self, job, around):
        dtype, n = data.DTYPES[self.dtype], self.shape[0]
        values = self.values
        if values is None:
            rows = data.draw(self.data, dtype, (math.prod(self.shape[1:]), n), job.rng)
            values = rows.T.reshape(self.shape)
        lengths = self.lengths
        if isinstance(lengths, str):
            lengths = lengths_of(lengths, n - self.start, job.rng)
        offsets = self.offsets or self.start + np.cumsum([0, *lengths], dtype=np.int64)
        source = job.tensor("input", self.shape, dtype, self.layout, values, around)
        kind = data.DTYPES[self.offset_dtype]
        return source, job.tensor("offsets", [len(offsets)], kind, values=offsets, around=n // 2)

    def add_call(self, job, operation, desc, outputs, **pointers):
        desc.flags |= flags(OFFSETS_I32=self.offset_dtype == "i32", INDICES_I32=self.index_dtype == "i32")
        desc.segments = pointers["offsets"].shape[0] - 1
        output_bytes = sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in outputs.values())
        # The offsets count as input, for an eighth, and so as a sixteenth as much output.
        job.workspace(operation, [desc], output_bytes + -(-pointers["offsets"].values.nbytes // 16))
        tensors = {
            name: job.tensor(name, *outputs[name]) if self.gives(name) else None
            for name in ("values", "indices")
        }
        job.call(operation, desc, **pointers, **tensors)

    def groups(self, source, offsets):
        """For each length but 0: the segments, their starts, and a row for each of their features."""
        n, features = self.shape[0], math.prod(self.shape[1:])
        starts = np.clip(offsets.values[:-1].astype(np.int64), 0, n)
        lengths = np.clip(offsets.values[1:], starts, n) - starts
        matrix = source.values.reshape(n, features)
        for length in np.unique(lengths[lengths > 0]):
            segments = np.flatnonzero(lengths == length)
            rows = matrix[starts[segments, None] + np.arange(length)].transpose(0, 2, 1)
            yield segments, starts[segments], rows.reshape(-1, length)


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class SegmentTopK(Segments):
    k: int
    smallest: bool = False
    unsorted: bool = False
    by_magnitude: bool = False
    outputs: str = "both"

    def gives(self, name):
        return self.outputs in ("both", name)

    def build(self, job):
        dtype, index_dtype = data.DTYPES[self.dtype], data.DTYPES[self.index_dtype]
        low, high = data.limits(dtype)
        source, offsets = self.add_input(job, (0 if self.by_magnitude else low) if self.smallest else high)
        count, features = offsets.shape[0] - 1, math.prod(self.shape[1:])
        shape = (count, self.k, *self.shape[1:])
        options = flags(
            TOPK_SMALLEST=self.smallest, TOPK_UNSORTED=self.unsorted, TOPK_BY_MAGNITUDE=self.by_magnitude
        )
        desc = job.desc(_abi.SegmentTopkDesc, source, options, k=self.k)
        outputs = {"values": (shape, dtype), "indices": (shape, index_dtype)}
        self.add_call(job, "segment_topk", desc, outputs, input=source, offsets=offsets)
        of_rows = selection.TopK(
            (), self.k, smallest=self.smallest, unsorted=self.unsorted, by_magnitude=self.by_magnitude
        )

        def check(results):
            __tracebackhide__ = True
            want = {
                "values": np.zeros((count, features, self.k), dtype),
                "indices": np.full((count, features, self.k), -1, index_dtype),
            }
            for segments, starts, rows in self.groups(source, offsets):
                k = min(self.k, rows.shape[1])
                found = of_rows.but(k=k).reference(rows, None)
                found = {name: array.reshape(len(segments), features, k) for name, array in found.items()}
                want["values"][segments, :, :k] = found["values"]
                want["indices"][segments, :, :k] = found["indices"] + starts[:, None, None]
            flat = (count * features, self.k)
            got = {name: np.moveaxis(array, 1, -1).reshape(flat) for name, array in results.items()}
            if "indices" in got:
                same_bits("padding", got["indices"] < 0, want["indices"].reshape(flat) < 0)
            want = of_rows.canonical({name: want[name].reshape(flat) for name in got})
            for name, array in sorted(of_rows.canonical(got).items()):
                same_bits(f"{name} at [segment * features + feature, j] = ", array, want[name])

        return check


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class SegmentSelect(Segments):
    """What the median and the quantile share. Without an `index_dtype` there are no indices."""

    index_dtype: str = ""
    skip_nan: bool = False
    fill: float | None = None

    def gives(self, name):
        return name == "values" or bool(self.index_dtype)

    def select(self, job, operation, kind, reference, leading, interpolates, options, q=None, **fields):
        dtype = data.DTYPES[self.dtype]
        low, high = data.limits(dtype)
        source, offsets = self.add_input(
            job, low if self.skip_nan else np.nan if data.is_float(dtype) else high
        )
        dtype = selection.interpolated(dtype) if interpolates else dtype
        fill = np.array((np.nan if data.is_float(dtype) else 0) if self.fill is None else self.fill, dtype)
        count, features = offsets.shape[0] - 1, math.prod(self.shape[1:])
        shape = (*leading, count, *self.shape[1:])
        desc = job.desc(kind, source, options | flags(SKIP_NAN=self.skip_nan), **fields)
        desc.fill = None if self.fill is None else fill.tobytes()
        outputs = {"values": (shape, dtype)}
        if self.index_dtype or not interpolates:
            outputs["indices"] = (shape, data.DTYPES[self.index_dtype or "i64"])
        self.add_call(
            job, operation, desc, outputs, input=source, offsets=offsets, **({"q": q} if leading else {})
        )

        def check(results):
            __tracebackhide__ = True
            full = (math.prod(leading), count, features)
            want = {
                "values": np.full(full, fill),
                "indices": np.full(full, -1, data.DTYPES[self.index_dtype or "i64"]),
            }
            for segments, starts, rows in self.groups(source, offsets):
                for name, array in reference(selection.SortedRows(rows, self.skip_nan)).items():
                    array = array.reshape(full[0], len(segments), features)
                    if name == "indices":
                        array = np.where(array < 0, -1, array + starts[:, None])
                    want[name][:, segments] = array
            for name, array in results.items():
                same_bits(name, array, want[name].reshape(shape))

        return check


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class SegmentMedian(SegmentSelect):
    mean: bool = False

    def build(self, job):
        def reference(rows):
            if self.mean:
                return {"values": rows.quantiles(np.array([0.5]), "midpoint")}
            return rows.element(np.where(rows.is_nan, rows.last, rows.last // 2), self.index_dtype)

        options = flags(MEDIAN_MEAN=self.mean)
        return self.select(job, "segment_median", _abi.SegmentMedianDesc, reference, (), self.mean, options)


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class SegmentQuantile(SegmentSelect):
    # The q, or how many to draw.
    q: tuple | int
    interpolation: str = "linear"
    q_dtype: str = "f64"
    q_on_device: bool = False
    elements: bool = False

    def build(self, job):
        q = self.q
        if isinstance(q, int):
            q = [0.37, 0.5, 0.999, 0, 1, 0.5, 0.25, *np.random.default_rng(q).random(q)][:q]
        q = job.host_q = np.array(q, data.DTYPES[self.q_dtype])

        def reference(rows):
            if not self.elements:
                return {"values": rows.quantiles(q, self.interpolation)}
            ranks = np.where(rows.is_nan, rows.last, rows.positions(q, self.interpolation)).astype(np.int64)
            each = [rows.element(rank, self.index_dtype) for rank in ranks]
            results = {name: np.stack([found[name] for found in each]) for name in each[0]}
            dtype, is_bad = rows.rows.dtype, ~((q >= 0) & (q <= 1))
            results["values"][is_bad] = np.nan if data.is_float(dtype) else data.limits(dtype)[1]
            if self.index_dtype:
                results["indices"][is_bad] = -1
            return results

        return self.select(
            job,
            "segment_quantile",
            _abi.SegmentQuantileDesc,
            reference,
            (len(q),),
            not self.elements,
            flags(QUANTILE_ELEMENTS=self.elements),
            q=job.tensor("q", q.shape, q.dtype, values=q) if self.q_on_device else q.ctypes.data,
            q_count=len(q),
            q_dtype=code(self.q_dtype),
            q_memory=job.backend.memory if self.q_on_device else _abi.MEMORY_HOST,
            interpolation=getattr(_abi, f"INTERPOLATION_{self.interpolation.upper()}"),
        )
