"""Rank filters and the moving median."""

import functools
import operator
from typing import Any, SupportsIndex

import numpy as np

from ferrostat import _abi, _window
from ferrostat._arrays.axes import one_axis
from ferrostat._arrays.library import Array, ArrayLibrary, check_bools, is_float
from ferrostat._window import Integers, Modes


def _element(cval: Any, dtype: np.dtype[Any]) -> bytes:
    if not is_float(dtype):
        return _window.integer_bytes(cval, dtype.itemsize, dtype.kind == "b")
    with np.errstate(over="ignore"):
        return np.array(float(cval), dtype).tobytes()


@functools.lru_cache(256)
def _square(ndim: int, size: int, mode: str, origin: int, rank: int | None) -> tuple[bool, dict[str, Any]]:
    """Reading the usual arguments takes a good part of the time of a small picture's 3 x 3."""
    return _fields(_window.read(ndim, size, None, mode, origin, None), None, rank, None)


def _fields(
    window: _window.Window, members: bytes | None, rank: int | None, percentile: float | None
) -> tuple[bool, dict[str, Any]]:
    """Whether the constant is needed, and a descriptor's other fields."""
    rank = _window.rank_in(window, members, rank, percentile)
    return _abi.BORDER_CONSTANT in window.borders, _window.fields(window, rank, members)


class FilterOperations(ArrayLibrary):
    def median_filter(
        self,
        input: Array,
        size: Integers | None = None,
        footprint: Array | None = None,
        output: Any = None,
        mode: Modes = "reflect",
        cval: float = 0.0,
        origin: Integers = 0,
        *,
        axes: Integers | None = None,
        skip_nan: bool = False,
    ) -> Array:
        """The median of the window around each element, as `scipy.ndimage.median_filter`.

        An even window gives its upper middle value. NaN ranks last, or with `skip_nan` takes no part.
        """
        return self._filter(input, None, None, size, footprint, output, mode, cval, origin, axes, skip_nan)

    def rank_filter(
        self,
        input: Array,
        rank: SupportsIndex,
        size: Integers | None = None,
        footprint: Array | None = None,
        output: Any = None,
        mode: Modes = "reflect",
        cval: float = 0.0,
        origin: Integers = 0,
        *,
        axes: Integers | None = None,
        skip_nan: bool = False,
    ) -> Array:
        """One rank of the window around each element, as `scipy.ndimage.rank_filter`.

        0 is the least and -1 the greatest. NaN ranks last. With `skip_nan` the rank is taken among the other
        values, in proportion.
        """
        rank = operator.index(rank)
        return self._filter(input, rank, None, size, footprint, output, mode, cval, origin, axes, skip_nan)

    def percentile_filter(
        self,
        input: Array,
        percentile: float,
        size: Integers | None = None,
        footprint: Array | None = None,
        output: Any = None,
        mode: Modes = "reflect",
        cval: float = 0.0,
        origin: Integers = 0,
        *,
        axes: Integers | None = None,
        skip_nan: bool = False,
    ) -> Array:
        """A percentile of the window around each element, as `scipy.ndimage.percentile_filter`.

        It is `rank_filter` with the rank floor(n * percentile / 100) of a window's n values, and at most n - 1.
        """
        if percentile is None:
            raise TypeError("percentile must be a number, not None")
        return self._filter(
            input, None, percentile, size, footprint, output, mode, cval, origin, axes, skip_nan
        )

    def move_median(
        self,
        a: Array,
        window: SupportsIndex,
        min_count: SupportsIndex | None = None,
        axis: SupportsIndex = -1,
    ) -> Array:
        """The median of the window that ends at each element of an axis, as `bottleneck.move_median`.

        It is the mean of the two middle values, and NaNs take no part. A window with fewer than `min_count`
        values, by default `window`, gives NaN. Integers give float64.
        """
        a, window = self.readable("a", a), operator.index(window)
        min_count = window if min_count is None else operator.index(min_count)
        axis = one_axis(axis, a.ndim)
        if not 1 <= window <= a.shape[axis]:
            raise ValueError(
                f"window is {window}; it must be from 1 to {a.shape[axis]}, the extent of axis {axis}"
            )
        if not 1 <= min_count <= window:
            raise ValueError(f"min_count is {min_count}; it must be from 1 to the window, {window}")
        with self.working_on(a):
            result = self.xp.empty(a.shape, a.dtype if is_float(a.dtype) else np.float64)
            desc = self.describe(_abi.MovingMedianDesc, a, 0, window=window, min_count=min_count, axis=axis)
            self.call("moving_median", desc, a, result)
        return result

    def _filter(
        self,
        input: Array,
        rank: int | None,
        percentile: float | None,
        size: Integers | None,
        footprint: Array | None,
        output: Any,
        mode: Modes,
        cval: Any,
        origin: Integers,
        axes: Integers | None,
        skip_nan: bool,
    ) -> Array:
        a = self.readable("input", input)
        check_bools(skip_nan=skip_nan)
        is_usual = footprint is None and axes is None and percentile is None
        if is_usual and type(size) is int and type(mode) is str and type(origin) is int:
            has_constant, fields = _square(a.ndim, size, mode, origin, rank)
        else:
            marks = None if footprint is None else self._footprint(footprint)
            window = _window.read(a.ndim, size, None if marks is None else marks.shape, mode, origin, axes)
            members = None if marks is None else marks.tobytes()
            has_constant, fields = _fields(window, members, rank, percentile)
        fill = _element(cval, a.dtype) if has_constant else None
        with self.working_on(a):
            result = self._output(output, a)
            is_direct = result.dtype == a.dtype and result.flags.c_contiguous
            if is_direct and output is not None:
                is_direct = self.is_addressable(result) and not self.xp.may_share_memory(a, result)
            dense = result if is_direct else self.xp.empty(a.shape, a.dtype)
            desc = self.describe(_abi.RankFilterDesc, a, _abi.SKIP_NAN * bool(skip_nan), fill=fill, **fields)
            self.call("rank_filter", desc, a, dense, None)
            if not is_direct:
                # What is out of a narrow integer's range wraps, and a bool drops a fraction, as in SciPy.
                wraps = result.dtype.kind in "biu" and result.itemsize < 8 and is_float(dense.dtype)
                result[...] = dense.astype(np.int64) if wraps else dense
        return result

    def _footprint(self, given: Array) -> Array:
        """As a NumPy array of bool. The plan depends on it, so one on the GPU is fetched."""
        footprint = self.on_either_side("footprint", given)
        return np.asarray(footprint if isinstance(footprint, np.ndarray) else footprint.get(), bool)

    def _output(self, output: Any, a: Array) -> Array:
        if output is None or isinstance(output, type | np.dtype | str):
            dtype = a.dtype if output is None else np.dtype(output)
            if dtype != a.dtype and dtype.kind not in "biuf":
                raise RuntimeError(f"output must have a real numeric dtype, not {dtype}")
            return self.xp.empty(a.shape, dtype)
        if getattr(output, "shape", a.shape) != a.shape:
            raise RuntimeError(f"output shape not correct: it is {output.shape}, and the input's {a.shape}")
        return self.writable("output", output, a.shape)
