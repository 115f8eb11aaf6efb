"""Cases for rank filters and the moving median, each with its reference."""

import ctypes
import dataclasses
import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from ferrostat import _abi

from . import data, variety
from .job import Case, Job, Tensor, flags, int64s, same_bits
from .selection import interpolate, without_index

# NumPy's names for them.
BORDERS = {
    "reflect": "symmetric",
    "constant": "constant",
    "nearest": "edge",
    "mirror": "reflect",
    "wrap": "wrap",
}
# Footprints with few runs in a row, from each axis's distances to the middle.
FIGURES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "disk": lambda away: (away**2).sum(0) < 1,
    "ring": lambda away: np.abs((away**2).sum(0) - 0.6) < 0.4,
    "cross": lambda away: (away > 0.3).sum(0) <= 1,
    "bars": lambda away: np.floor(away[-1] * 3 + away[0]) % 2 == 0,
}
# The reference sorts at most so many values. Past that, it checks a sample of the outputs.
MOST_SORTED = 1_500_000

Check = Callable[[dict[str, np.ndarray]], None]


def add_input(job: Job) -> Tensor:
    case, dtype = job.case, data.DTYPES[job.case.dtype]
    values = case.values
    if values is None:
        values = data.draw(case.data, dtype, (math.prod(case.shape),), job.rng)
    return job.tensor("input", case.shape, dtype, case.layout, np.reshape(values, case.shape))


def window_indices(
    job: Job, members: np.ndarray, befores: Sequence[int], borders: Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
    """The outputs to check, and for each the indices of its window's elements, with -1 for the constant."""
    shape = job.case.shape
    elements, most = math.prod(shape), max(MOST_SORTED // np.count_nonzero(members), 8)
    outputs = np.arange(elements)
    if elements > most:
        outputs = np.union1d(job.rng.choice(elements, most), [0, elements - 1])
    indices, is_constant = np.zeros((2, len(outputs), np.count_nonzero(members)), np.int64)
    for axis, extent in enumerate(shape if elements else ()):
        widths = (befores[axis], members.shape[axis] - 1 - befores[axis])
        sources = np.pad(np.arange(1, extent + 1), widths, BORDERS[borders[axis]]) - 1
        at = sources[np.unravel_index(outputs, shape)[axis][:, None] + np.nonzero(members)[axis]]
        indices, is_constant = indices * extent + at, is_constant | (at < 0)
    return outputs, np.where(is_constant, -1, indices)


@dataclasses.dataclass(frozen=True, repr=False)
class RankFilter(Case):
    sizes: tuple[int, ...]
    # As a share of the way from the least to the greatest. None is the median.
    rank: float | None = None
    # For every axis, or one for each.
    border: str | tuple[str, ...] = "reflect"
    origins: tuple[int, ...] | None = None
    # One of FIGURES, or the share of the box's elements that a random footprint has.
    footprint: str | float | None = None
    skip_nan: bool = False
    indices: bool = False
    output_layout: str = "dense"

    def build(self, job: Job) -> Check:
        source, ndim = add_input(job), len(self.shape)
        if isinstance(self.footprint, str):
            places = np.meshgrid(*(np.linspace(-1, 1, size + 2)[1:-1] for size in self.sizes), indexing="ij")
            members = job.members = FIGURES[self.footprint](np.abs(places))
        else:
            members = job.members = np.array(job.rng.random(self.sizes) < (self.footprint or 1))
        members.flat[job.rng.integers(members.size)] = True
        count = np.count_nonzero(members)
        rank = count // 2 if self.rank is None else round(self.rank * (count - 1))
        borders = [self.border] * ndim if isinstance(self.border, str) else self.border
        fill = data.draw(self.data, source.dtype, (1,), job.rng)
        desc = job.desc(
            _abi.RankFilterDesc,
            source,
            flags(SKIP_NAN=self.skip_nan),
            sizes=int64s(self.sizes),
            rank=rank - count * (self.seed % 2),
            origins=None if self.origins is None else int64s(self.origins),
            borders=(ctypes.c_int32 * ndim)(*(getattr(_abi, f"BORDER_{name.upper()}") for name in borders)),
            footprint=members.ctypes.data_as(ctypes.c_char_p) if self.footprint else None,
            fill=fill.tobytes(),
        )
        output = job.tensor("output", self.shape, source.dtype, self.output_layout)
        indices = job.tensor("indices", self.shape, np.int64) if self.indices else None
        job.workspace("rank_filter", [desc], source.values.size * source.dtype.itemsize)
        job.call("rank_filter", desc, input=source, output=output, indices=indices)
        befores = [
            size // 2 + origin for size, origin in zip(self.sizes, self.origins or [0] * ndim, strict=True)
        ]

        as_given = members.copy()

        def check(results: dict[str, np.ndarray]) -> None:
            outputs, places = window_indices(job, as_given, befores, borders)
            windows = data.native(np.append(source.values, fill))[places]
            present = np.count_nonzero(~np.isnan(windows), 1) if self.skip_nan else np.array(count)
            ranks = np.broadcast_to(present * (2 * rank + 1) // (2 * count), len(outputs))
            want = np.take_along_axis(np.sort(windows), ranks[:, None], 1)
            same_bits(
                "output", results["output"].ravel()[outputs], without_index(want[:, 0].astype(source.dtype))
            )
            if self.indices:
                first = np.argmax((windows == want) | np.isnan(windows) & np.isnan(want), 1)
                same_bits(
                    "indices", results["indices"].ravel()[outputs], places[np.arange(len(first)), first]
                )

        return check


@dataclasses.dataclass(frozen=True, repr=False)
class MovingMedian(Case):
    window: int
    min_count: int = 1
    axis: int = -1

    def build(self, job: Job) -> Check:
        source = add_input(job)
        dtype = source.dtype if data.is_float(source.dtype) else np.dtype(np.float64)
        fields = {"window": self.window, "min_count": self.min_count, "axis": self.axis}
        desc = job.desc(_abi.MovingMedianDesc, source, 0, **fields)
        job.workspace("moving_median", [desc], source.values.size * dtype.itemsize)
        job.call("moving_median", desc, input=source, output=job.tensor("output", self.shape, dtype))
        sizes = [1] * len(self.shape)
        sizes[self.axis] = self.window

        def check(results: dict[str, np.ndarray]) -> None:
            befores = [size - 1 for size in sizes]
            outputs, places = window_indices(job, np.ones(sizes, bool), befores, ["constant"] * len(sizes))
            windows = np.sort(np.append(source.values.astype(np.float64), np.nan)[places])
            present = np.count_nonzero(~np.isnan(windows), 1)
            lower, upper = (windows[np.arange(len(outputs)), (present - i) // 2] for i in (1, 0))
            means = np.where(
                present < (self.min_count or self.window), np.nan, interpolate(lower, upper, 0.5, True)
            )
            same_bits(
                "output", results["output"].ravel()[outputs], without_index(data.round_once(means, dtype))
            )

        return check


def any_filter(rng: random.Random, most: int) -> Case:
    """Up to about `most` elements, with windows that every strategy serves."""
    shape = variety.any_shape(rng, most)
    options: dict[str, Any] = variety.common(rng, shape) | {"seed": rng.randrange(1000)}
    if variety.chance(rng, 0.2):
        window = round(3000 ** rng.random())
        min_count = rng.choice([0, 1, 1, rng.randint(1, window)])
        return MovingMedian(shape, window, min_count, rng.randrange(-len(shape), len(shape)), **options)
    filtered = rng.sample(range(len(shape)), min(rng.choice([1, 2, 2, 2, 3, 4]), len(shape)))
    longest = {1: 3000, 2: 40, 3: 8, 4: 4}[len(filtered)]
    side = rng.choice([3, 3, 5, 7, 9, 11][: 2 if len(filtered) > 2 else 6] + [None] * 3)
    sizes = tuple(
        (side or round(longest ** rng.random())) if axis in filtered else 1 for axis in range(len(shape))
    )
    if variety.chance(rng, 0.3):
        options["origins"] = tuple(rng.randrange(size) - size // 2 for size in sizes)
    return RankFilter(
        shape,
        sizes,
        rank=rng.choice([None] * 6 + [0, 1, rng.random(), rng.random()]),
        border=rng.choice([*BORDERS, tuple(rng.choices(list(BORDERS), k=len(shape)))]),
        footprint=rng.choice([None] * 8 + [0.2, 0.8, rng.choice(list(FIGURES))]),
        skip_nan=variety.chance(rng, 0.5 if "nan" in options["data"] else 0.1),
        indices=variety.chance(rng, 0.15) and math.prod(shape) * math.prod(sizes) < 3_000_000,
        output_layout=rng.choice(["dense"] * 3 + ["offset"]),
        **options,
    )
