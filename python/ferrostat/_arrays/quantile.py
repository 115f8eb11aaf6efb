"""Medians, quantiles and percentiles, with NumPy's arguments, shapes and types."""

import math
import warnings
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from ferrostat import _abi
from ferrostat._arrays.axes import Axes, several_axes
from ferrostat._arrays.library import Array, ArrayLibrary, dtype_code, is_float

Method: TypeAlias = Literal[
    "linear",
    "lower",
    "higher",
    "nearest",
    "midpoint",
    "inverted_cdf",
    "averaged_inverted_cdf",
    "closest_observation",
    "interpolated_inverted_cdf",
    "hazen",
    "weibull",
    "median_unbiased",
    "normal_unbiased",
]

_INTERPOLATIONS = {method: getattr(_abi, f"INTERPOLATION_{method.upper()}") for method in get_args(Method)}
# The methods whose result is an element.
_ROUNDINGS = ("lower", "higher", "nearest", "inverted_cdf", "closest_observation")
_FLOAT64 = np.dtype(np.float64)


class Reduction:
    """An array, and the axes to reduce."""

    def __init__(self, a: Array, axis: Axes, keepdims: bool, skip_nan: bool) -> None:
        axes = several_axes(axis, a.ndim)
        self.n = math.prod(a.shape[each] for each in axes)
        extents = enumerate(a.shape)
        self.shape = tuple(1 if i in axes else extent for i, extent in extents if keepdims or i not in axes)
        # An empty mask would mean every axis, so with no axes reduce a new one of extent 1.
        self.array, axes = (a, axes) if axes else (a[..., None], [a.ndim])
        self.mask = sum(1 << each for each in axes)
        self.flags = _abi.SKIP_NAN if skip_nan else 0
        self.interpolated_dtype = a.dtype if is_float(a.dtype) else _FLOAT64

    def computed_dtype(self, dtype: np.dtype[Any], out: Array | None) -> np.dtype[Any]:
        """The type to ask the library for, so that a result of `dtype`, or in `out`, has its full precision."""
        own = self.interpolated_dtype
        return own if getattr(out, "dtype", dtype) == own else _FLOAT64

    def flags_for(self, result: Array) -> int:
        if not is_float(result.dtype):
            return self.flags | _abi.QUANTILE_ELEMENTS
        return self.flags | _abi.VALUES_F64 * bool(result.dtype == _FLOAT64)


class QuantileOperations(ArrayLibrary):
    def median(
        self,
        a: Array,
        axis: Axes = None,
        out: Array | None = None,
        overwrite_input: bool = False,
        keepdims: bool = False,
    ) -> Array:
        """As `numpy.median`. The input is never written, whatever `overwrite_input` says."""
        return self._median(Reduction(self.readable("a", a), axis, keepdims, False), out)

    def nanmedian(
        self,
        a: Array,
        axis: Axes = None,
        out: Array | None = None,
        overwrite_input: bool = False,
        keepdims: bool = False,
    ) -> Array:
        """As `numpy.nanmedian`: the median of the values that are not NaN."""
        return self._median(Reduction(self.readable("a", a), axis, keepdims, True), out)

    def quantile(
        self,
        a: Array,
        q: Array,
        axis: Axes = None,
        out: Array | None = None,
        overwrite_input: bool = False,
        method: Method = "linear",
        keepdims: bool = False,
        *,
        weights: None = None,
    ) -> Array:
        """As `numpy.quantile`. The input is never written."""
        rows = Reduction(self.readable("a", a), axis, keepdims, False)
        return self._quantile(rows, q, 1, method, out, weights)

    def nanquantile(
        self,
        a: Array,
        q: Array,
        axis: Axes = None,
        out: Array | None = None,
        overwrite_input: bool = False,
        method: Method = "linear",
        keepdims: bool = False,
        *,
        weights: None = None,
    ) -> Array:
        """As `numpy.nanquantile`: the quantiles of the values that are not NaN."""
        rows = Reduction(self.readable("a", a), axis, keepdims, True)
        return self._quantile(rows, q, 1, method, out, weights)

    def percentile(
        self,
        a: Array,
        q: Array,
        axis: Axes = None,
        out: Array | None = None,
        overwrite_input: bool = False,
        method: Method = "linear",
        keepdims: bool = False,
        *,
        weights: None = None,
    ) -> Array:
        """As `numpy.percentile`: `quantile` with q from 0 to 100."""
        rows = Reduction(self.readable("a", a), axis, keepdims, False)
        return self._quantile(rows, q, 100, method, out, weights)

    def nanpercentile(
        self,
        a: Array,
        q: Array,
        axis: Axes = None,
        out: Array | None = None,
        overwrite_input: bool = False,
        method: Method = "linear",
        keepdims: bool = False,
        *,
        weights: None = None,
    ) -> Array:
        """As `numpy.nanpercentile`: `nanquantile` with q from 0 to 100."""
        rows = Reduction(self.readable("a", a), axis, keepdims, True)
        return self._quantile(rows, q, 100, method, out, weights)

    def _median(self, rows: Reduction, out: Array | None) -> Array:
        dtype = rows.interpolated_dtype
        with self.working_on(rows.array):
            result = self._target(rows.shape, rows.computed_dtype(dtype, out), out, rows.array)
            if rows.n:
                flags = rows.flags_for(result) | _abi.MEDIAN_MEAN
                desc = self.describe(_abi.MedianDesc, rows.array, flags, axes=rows.mask)
                self.call("median", desc, rows.array, result, None)
            self._check_integers(rows, result, out)
            return self._deliver(rows, result, dtype, out, casts_freely=True)

    def _quantile(
        self, rows: Reduction, q: Array, whole: int, method: str, out: Array | None, weights: object
    ) -> Array:
        if method not in _INTERPOLATIONS:
            raise ValueError(f"method is {method!r}; use one of {', '.join(map(repr, _INTERPOLATIONS))}")
        if weights is not None:
            raise ValueError("weights must be None")
        if not rows.n and not rows.flags:
            raise IndexError(f"a reduced axis of shape {rows.array.shape} is empty, so it has no quantile")
        a, keeps_type = rows.array, type(q) in (int, float)
        picks_integers = method in _ROUNDINGS and not is_float(a.dtype) and rows.n > 0
        with self.working_on(a):
            # An integer cannot be NaN, so there a bad q must raise, and is checked on the host.
            q = self._fractions(q, whole, needs_host=picks_integers)
            shape = q.shape + rows.shape
            if picks_integers:
                dtype = a.dtype
            elif keeps_type or method in _ROUNDINGS:
                dtype = rows.interpolated_dtype
            else:
                dtype = np.promote_types(a.dtype, q.dtype)
            computed = dtype if picks_integers else rows.computed_dtype(dtype, out)
            result = self._target(shape, computed, out, a, q)
            if rows.n:
                self._interpolate(rows, q, method, result)
            casts_freely = bool(rows.flags) or method in _ROUNDINGS
            if casts_freely:
                self._check_integers(rows, result, out, checked_q=isinstance(q, np.ndarray))
            return self._deliver(rows, result, dtype, out, casts_freely)

    def _fractions(self, q: Array, whole: int, needs_host: bool) -> Array:
        """q as a dense float32 or float64 array from 0 to 1. Those on a GPU are not checked."""
        q = self.on_either_side("q", q)
        if needs_host and not isinstance(q, np.ndarray):
            q = q.get()
        on_host = isinstance(q, np.ndarray)
        if q.dtype.kind in "cSUMm":
            raise TypeError(f"q has dtype {q.dtype}; it must hold real numbers")
        q = q.astype(np.float32 if q.dtype == np.float32 else np.float64, order="C", copy=on_host)
        if on_host and not ((q >= 0) & (q <= whole)).all():
            raise ValueError(
                f"{'Quantiles' if whole == 1 else 'Percentiles'} must be in the range [0, {whole}]"
            )
        return q if whole == 1 else (np if on_host else self.xp).asarray(q / q.dtype.type(whole))

    def _interpolate(self, rows: Reduction, q: Array, method: str, result: Array) -> None:
        on_host = isinstance(q, np.ndarray)
        if q.size > 1 << 24:
            raise ValueError(f"q has {q.size} values; the limit is 2^24")
        desc = self.describe(
            _abi.QuantileDesc,
            rows.array,
            rows.flags_for(result),
            axes=rows.mask,
            q_count=q.size,
            q_dtype=dtype_code(q.dtype),
            q_memory=_abi.MEMORY_HOST if on_host else self.memory,
            interpolation=_INTERPOLATIONS[method],
        )
        self.call("quantile", desc, rows.array, q.ctypes.data if on_host else q, result)

    def _target(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], out: Array | None, *inputs: Array
    ) -> Array:
        """Where the library writes: `out` if it can, or else a new array."""
        if out is not None:
            self.writable("out", out, shape)
            arrays = [each for each in inputs if isinstance(each, self.xp.ndarray)]
            fits = out.dtype == dtype and out.flags.c_contiguous and self.is_addressable(out)
            if fits and not any(self.xp.may_share_memory(out, each) for each in arrays):
                return out
        return self.xp.empty(shape, dtype)

    def _check_integers(
        self, rows: Reduction, result: Array, out: Array | None, checked_q: bool = True
    ) -> None:
        """Refuses a result that an integer `out` cannot hold, where a cast would make one up."""
        if out is None or out.dtype.kind not in "iu" or not result.size:
            return
        if not rows.n:
            raise ValueError(
                f"a reduced axis is empty, so the result is NaN, which out's {out.dtype} cannot hold"
            )
        if checked_q and np.can_cast(rows.array.dtype, out.dtype):
            return
        limits = np.iinfo(out.dtype)
        for value in (result.min().item(), result.max().item()):
            if not limits.min - 1 < value < limits.max + 1:
                raise ValueError(f"a result is {value}, which out's {out.dtype} cannot hold")

    def _deliver(
        self, rows: Reduction, result: Array, dtype: np.dtype[Any], out: Array | None, casts_freely: bool
    ) -> Array:
        """NumPy casts to any `out`, but for an interpolated `quantile`, which must keep its kind."""
        on_host = self.memory == _abi.MEMORY_HOST
        if not rows.n:
            result.fill(np.nan)
        if on_host and (rows.flags or not rows.n) and np.isnan(result).any():
            message = "All-NaN slice encountered" if rows.n else "Mean of empty slice"
            warnings.warn(message, RuntimeWarning, stacklevel=5)
        if out is None:
            result = result.astype(dtype, copy=False)
            return result[()] if on_host and not result.ndim else result
        if out is not result:
            allowed = casts_freely or np.can_cast(dtype, out.dtype, "same_kind")
            self.xp.copyto(out, result, casting="unsafe" if allowed else "same_kind")
        return out
