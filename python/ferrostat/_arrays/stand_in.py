"""Dates, durations, long doubles and objects are selected through float64 keys that have their order."""

import contextlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

_INFINITY_BITS = 0x7FF << 52


def is_needed(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "mMO" or (dtype.kind == "f" and dtype.itemsize > 8)


class StandIn:
    """`keys` has the array's shape, and NaN where that has NaN or NaT."""

    def __init__(self, a: NDArray[Any]) -> None:
        a = a if a.dtype.isnative else a.astype(a.dtype.newbyteorder("="))
        self.dtype, self._is_time = a.dtype, a.dtype.kind in "mM"
        self._missing = np.array("NaT" if self._is_time else np.nan, a.dtype)
        self._distinct: NDArray[Any] | None = None
        is_missing = np.asarray(np.not_equal(a, a))
        if self._is_time:
            # Floats have the order of their bits. Only the last 52 days of the nanoseconds' range would be no float.
            ticks = a.view(np.int64)
            magnitudes = np.asarray(np.abs(ticks))
            if magnitudes.max(initial=0) < _INFINITY_BITS:
                magnitudes |= ticks & np.iinfo(np.int64).min
                self.keys = magnitudes.view(np.float64)
                self.keys[is_missing] = np.nan
                return
        self.keys = np.full(a.shape, np.nan)
        self._distinct, self.keys[~is_missing] = np.unique(a[~is_missing], return_inverse=True)

    def values(self, keys: NDArray[np.float64]) -> NDArray[Any]:
        is_missing = np.isnan(keys)
        if self._distinct is None:
            magnitudes = np.abs(keys).view(np.int64)
            ticks = np.where(np.signbit(keys), -magnitudes, magnitudes)
            return np.where(is_missing, self._missing, ticks.view(self.dtype))
        values = np.full(keys.shape, self._missing)
        values[~is_missing] = self._distinct[keys[~is_missing].astype(np.intp)]
        return values

    def between(self, keys: NDArray[np.float64], share: NDArray[np.float64], is_median: bool) -> NDArray[Any]:
        """The values that lie `share` of the way from `keys[0]` to `keys[1]`, with NumPy's arithmetic."""
        lower, upper = self.values(keys)
        apart = keys[0] < keys[1]
        a, b, share = lower[apart], upper[apart], share[apart]
        if self._is_time:
            a, b = a.view(np.int64), b.view(np.int64)
            lower[apart] = (_mean_of_ticks(a, b) if is_median else _between_ticks(a, b, share)).view(
                self.dtype
            )
        else:
            with np.errstate(invalid="ignore", over="ignore"):
                if self.dtype == object and self._distinct is not None and self._distinct.size:
                    _check_arithmetic(self._distinct[0])
                lower[apart] = _between_numbers(a, b, share, is_median)
        return np.asarray(lower)


def _check_arithmetic(value: Any) -> None:
    """NumPy takes a set or a generator for a single object, which would otherwise be its own median."""
    try:
        with contextlib.suppress(ArithmeticError):
            _ = (value - value) / 2
    except TypeError:
        raise TypeError(
            f"a is or holds a {type(value).__name__}, which cannot be interpolated; give an array or a list of numbers"
        ) from None


def _mean_of_ticks(a: NDArray[np.int64], b: NDArray[np.int64]) -> NDArray[Any]:
    """Rounded towards zero, without overflow."""
    floor = (a & b) + ((a ^ b) >> 1)
    return np.asarray(floor + ((floor < 0) & (a ^ b) & 1))


def _between_ticks(a: NDArray[np.int64], b: NDArray[np.int64], share: NDArray[np.float64]) -> NDArray[Any]:
    """Whole ticks from the nearer end. Unsigned numbers hold any distance."""
    steps = ((b - a).view(np.uint64) * np.minimum(share, 1 - share)).astype(np.uint64).view(np.int64)
    return np.where(share < 0.5, a + steps, b - steps)


def _between_numbers(
    a: NDArray[Any], b: NDArray[Any], share: NDArray[np.float64], is_median: bool
) -> NDArray[Any]:
    """Some objects, such as dates with a time zone, have differences but no sums."""
    if is_median:
        result = a + (b - a) / 2 if a.dtype == object else a / 2 + b / 2
    else:
        result = np.where(share < 0.5, a + (b - a) * share, b - (b - a) * (1 - share))
    infinite = (a == -np.inf) | (b == np.inf)
    wide = ~infinite & ((result == np.inf) | (result == -np.inf))
    result[wide] = a[wide] * (1 - share[wide]) + b[wide] * share[wide]
    result[infinite] = a[infinite] + b[infinite]
    return np.asarray(result)
