"""Medians, quantiles and percentiles, with NumPy's arguments, shapes and types."""

import math
import warnings
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from ferrostat import _abi
from ferrostat._arrays import stand_in
from ferrostat._arrays.axes import Axes
from ferrostat._arrays.library import Array, ArrayLibrary, dtype_code, is_float, strides_of
from ferrostat._arrays.reduction import Reduction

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
# NumPy warns once for each slice of only NaN. A million warnings would take longer than the call.
_MOST_WARNINGS = 100
_HALF = np.array(0.5)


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
        return self._median(self._rows(a, axis, keepdims, False), out)

    def nanmedian(
        self,
        a: Array,
        axis: Axes = None,
        out: Array | None = None,
        overwrite_input: bool = False,
        keepdims: bool = False,
    ) -> Array:
        """As `numpy.nanmedian`: the median of the values that are not NaN."""
        return self._median(self._rows(a, axis, keepdims, True), out)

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
        weights: Array | None = None,
    ) -> Array:
        """As `numpy.quantile`. The input is never written."""
        rows = self._rows(a, axis, keepdims, False)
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
        weights: Array | None = None,
    ) -> Array:
        """As `numpy.nanquantile`: the quantiles of the values that are not NaN."""
        rows = self._rows(a, axis, keepdims, True)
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
        weights: Array | None = None,
    ) -> Array:
        """As `numpy.percentile`: `quantile` with q from 0 to 100."""
        rows = self._rows(a, axis, keepdims, False)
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
        weights: Array | None = None,
    ) -> Array:
        """As `numpy.nanpercentile`: `nanquantile` with q from 0 to 100."""
        rows = self._rows(a, axis, keepdims, True)
        return self._quantile(rows, q, 100, method, out, weights)

    def _rows(self, a: Array, axis: Axes, keepdims: bool, skip_nan: bool) -> Reduction:
        a = self.adopt("a", a)
        if self.xp is np and stand_in.is_needed(a.dtype):
            # What lies between the elements of a view of objects may be no object.
            dense, spread = (a, np.asarray) if a.flags.forc or a.dtype.hasobject else self.underlying(a)
            other = stand_in.StandIn(dense)
            return Reduction(spread(other.keys), axis, keepdims, skip_nan, other)
        return Reduction(self.readable("a", a), axis, keepdims, skip_nan)

    def _median(self, rows: Reduction, out: Array | None) -> Array:
        if rows.stand_in:
            return self._through_keys(rows, rows.stand_in, _HALF, None, None, out)
        dtype = rows.interpolated_dtype
        with self.working_on(rows.array):
            result = self._target(rows.shape, rows.computed_dtype(dtype, out), out, rows.array)
            if rows.n:
                flags = rows.flags_for(result) | _abi.MEDIAN_MEAN
                desc = self.describe(_abi.MedianDesc, rows.array, flags, axes=rows.mask)
                self.call("median", desc, rows.array, result, None)
            self._check_integers(rows, result, out)
            self._note_empty_rows(rows, result)
            return self._deliver(result, dtype, out, casts_freely=True)

    def _quantile(
        self, rows: Reduction, q: Array, whole: int, method: str, out: Array | None, weights: Array | None
    ) -> Array:
        if method not in _INTERPOLATIONS:
            raise ValueError(f"method is {method!r}; use one of {', '.join(map(repr, _INTERPOLATIONS))}")
        if weights is not None and method != "inverted_cdf":
            raise ValueError(f"Only method 'inverted_cdf' supports weights, but method is {method!r}")
        if not rows.n and not rows.flags:
            raise IndexError(f"a reduced axis of shape {rows.array.shape} is empty, so it has no quantile")
        a, keeps_type = rows.array, type(q) in (int, float)
        picks_integers = method in _ROUNDINGS and not is_float(a.dtype) and rows.n > 0
        with self.working_on(a):
            # An integer cannot be NaN, so there a bad q must raise, and is checked on the host.
            q = self._fractions(q, whole, needs_host=picks_integers)
            weights = None if weights is None else self._weights(rows, weights)
            if rows.stand_in:
                return self._through_keys(rows, rows.stand_in, q, method, weights, out)
            if picks_integers:
                dtype = a.dtype
            elif keeps_type or method in _ROUNDINGS:
                dtype = rows.interpolated_dtype
            else:
                dtype = np.promote_types(a.dtype, q.dtype)
            computed = dtype if picks_integers else rows.computed_dtype(dtype, out)
            result = self._target(q.shape + rows.shape, computed, out, a, q, weights)
            if rows.n:
                self._select(rows, q, method, weights, result)
            casts_freely = bool(rows.flags) or method in _ROUNDINGS
            if casts_freely:
                self._check_integers(rows, result, out, checked_q=isinstance(q, np.ndarray))
            self._note_empty_rows(rows, result)
            return self._deliver(result, dtype, out, casts_freely)

    def _through_keys(
        self,
        rows: Reduction,
        other: stand_in.StandIn,
        q: Array,
        method: str | None,
        weights: Array | None,
        out: Array | None,
    ) -> Array:
        """The library finds the keys of a result's neighbours, and their own type does the rest. No `method` is the median."""
        keys = np.empty(q.shape + rows.shape)
        if out is not None:
            self.writable("out", out, keys.shape)
        if not rows.n or not keys.size or method in _ROUNDINGS:
            if rows.n and method:
                self._select(rows, q, method, weights, keys)
            self._note_empty_rows(rows, keys, depth=1)
            return self._deliver(other.values(keys), other.dtype, out, casts_freely=False)
        indices = np.empty((2, q.size, keys.size // q.size), np.int64)
        shares = np.empty(indices.shape)
        outputs = {"neighbours": indices.ctypes.data, "weights": shares.ctypes.data}
        self._select(rows, q, method or "midpoint", None, keys, **outputs)
        self._note_empty_rows(rows, keys, depth=1)
        result = other.between(rows.take(indices), shares[1], is_median=method is None)
        return self._deliver(result.reshape(keys.shape), other.dtype, out, casts_freely=False)

    def _weights(self, rows: Reduction, given: Array) -> Array:
        """The weights as a readable view in the array's shape."""
        weights = self.on_either_side("weights", given)
        if weights.dtype.kind in "cSUMm":
            raise TypeError(f"weights has dtype {weights.dtype}; it must hold real numbers")
        if stand_in.is_needed(weights.dtype):
            weights = weights.astype(np.float64)
        if self.xp is not np and isinstance(weights, np.ndarray):
            if rows.array.size:
                rows.check_host_weights(rows.align(weights))
            weights = self.upload(weights.astype(weights.dtype.newbyteorder("="), copy=False))
        return self.broadcast("weights", rows.align(self.readable("weights", weights)), rows.array.shape)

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

    def _select(
        self,
        rows: Reduction,
        q: Array,
        method: str,
        weights: Array | None,
        result: Array,
        /,
        **fields: object,
    ) -> None:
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
            **fields,
        )
        if weights is not None:
            desc.input_weights, desc.input_weight_strides = self.address(weights), strides_of(weights)
            desc.input_weight_dtype = dtype_code(weights.dtype)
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

    def _note_empty_rows(self, rows: Reduction, result: Array, depth: int = 0) -> None:
        """Gives empty rows NaN. On the host it warns of them, and of those in which all values were skipped."""
        if not rows.n:
            result.fill(np.nan)
        if self.xp is np and result.size and (rows.flags or not rows.n):
            slices = np.count_nonzero(np.isnan(result)) * math.prod(rows.shape) / result.size
            message = "All-NaN slice encountered" if rows.n else "Mean of empty slice"
            for _ in range(min(math.ceil(slices), _MOST_WARNINGS if rows.n else 1)):
                warnings.warn(message, RuntimeWarning, stacklevel=5 + depth)

    def _deliver(self, result: Array, dtype: np.dtype[Any], out: Array | None, casts_freely: bool) -> Array:
        """NumPy casts to any `out`, but for an interpolated `quantile`, which must keep its kind."""
        if out is None:
            result = result.astype(dtype, copy=False)
            return result[()] if self.xp is np and not result.ndim else result
        if out is not result:
            allowed = casts_freely or np.can_cast(dtype, out.dtype, "same_kind")
            self.xp.copyto(out, result, casting="unsafe" if allowed else "same_kind")
        return out
