"""The rows of a median or a quantile, and their weights."""

import math
from typing import Any

import numpy as np

from ferrostat import _abi
from ferrostat._arrays.axes import Axes, several_axes
from ferrostat._arrays.library import Array, is_float
from ferrostat._arrays.stand_in import StandIn

_FLOAT64 = np.dtype(np.float64)


class Reduction:
    """An array, and the axes to reduce. With a `stand_in`, the array is its keys."""

    def __init__(
        self, a: Array, axis: Axes, keepdims: bool, skip_nan: bool, stand_in: StandIn | None = None
    ) -> None:
        axes = several_axes(axis, a.ndim)
        self.stand_in, self._given = stand_in, (a.shape, None if axis is None else axes)
        self.n = math.prod(a.shape[each] for each in axes)
        extents = enumerate(a.shape)
        self.shape = tuple(1 if i in axes else extent for i, extent in extents if keepdims or i not in axes)
        # An empty mask would mean every axis, so with no axes reduce a new one of extent 1.
        self.array = a if axes else a[..., None]
        self.axes = sorted(axes) or [a.ndim]
        self.mask = sum(1 << each for each in self.axes)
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

    def take(self, indices: Array) -> Array:
        """Each row's elements at its indices, which have two leading axes and then one for the rows."""
        # A reshape would expand sliding windows.
        rows = np.moveaxis(self.array, self.axes, range(-len(self.axes), 0))[None]
        kept, reduced = rows.shape[: -len(self.axes)], rows.shape[-len(self.axes) :]
        places = np.unravel_index(np.arange(math.prod(kept)), kept)
        return rows[(*places, *np.unravel_index(indices % self.n, reduced))]

    def align(self, weights: Array) -> Array:
        """A view that broadcasts to the array. As in NumPy, weights have its shape, or that of the reduced axes."""
        shape, axes = self._given
        if weights.shape != shape:
            if axes is None:
                raise TypeError(
                    f"weights has shape {weights.shape}, but a has shape {shape}; give them the same, or an axis"
                )
            if weights.shape != (reduced := tuple(shape[each] for each in axes)):
                raise ValueError(
                    f"weights has shape {weights.shape}; give it a's shape {shape}, or the reduced axes' {reduced}"
                )
            spread = (slice(None) if i in axes else None for i in range(len(shape)))
            weights = weights.transpose([axes.index(each) for each in sorted(axes)])[(*spread, ...)]
        return weights if len(shape) == self.array.ndim else weights[..., None]

    def check_host_weights(self, weights: Array) -> None:
        """What the CPU refuses, as far as the aligned weights alone show it. A GPU could only give NaN."""
        if (weights < 0).any():
            raise ValueError("Weights must be non-negative.")
        may_skip = self.flags and is_float(self.array.dtype)
        if not may_skip and not (np.isfinite(weights).all() and weights.any(tuple(self.axes)).all()):
            raise ValueError("Weights included NaN, inf or were all zero.")
