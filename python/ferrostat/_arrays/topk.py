"""Top-k."""

import operator
from typing import NamedTuple, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike

from ferrostat import _abi
from ferrostat._arrays.axes import one_axis
from ferrostat._arrays.library import Array, ArrayLibrary, check_bools


class TopK(NamedTuple):
    """What `topk` returns. A result that was not asked for is None."""

    values: Array
    indices: Array


def _check_clear(given: tuple[int, ...], rows: tuple[int, ...]) -> None:
    """Refuses lengths that fit the leading axes as well as the trailing ones, which broadcasting takes."""
    ones = (1,) * (len(rows) - len(given))
    leading, trailing = given + ones, ones + given
    if leading != trailing and all(
        extent in (1, wanted)
        for form in (leading, trailing)
        for extent, wanted in zip(form, rows, strict=True)
    ):
        raise ValueError(
            f"lengths of shape {given} is unclear for rows of shape {rows}; reshape it to {leading} or {trailing}"
        )


class TopKOperations(ArrayLibrary):
    def topk(
        self,
        a: Array,
        k: SupportsIndex,
        axis: SupportsIndex = -1,
        largest: bool = True,
        sorted: bool = True,
        *,
        by_magnitude: bool = False,
        lengths: Array | None = None,
        index_dtype: DTypeLike = np.int64,
        return_values: bool = True,
        return_indices: bool = True,
    ) -> TopK:
        """The k largest or smallest values along an axis and their indices, as a stable sort gives them.

        NaN ranks above infinity. `by_magnitude` ranks by absolute value. `lengths` says how many leading
        values of each row take part, and broadcasts to the shape without the axis. Each is clamped to the
        axis's extent, and a row shorter than k is padded with index -1 and value 0. `index_dtype` is int64
        or int32. A result that is not asked for is None.
        """
        a, k, index_dtype = self.readable("a", a), operator.index(k), np.dtype(index_dtype)
        axis = one_axis(axis, a.ndim)
        check_bools(
            largest=largest,
            sorted=sorted,
            by_magnitude=by_magnitude,
            return_values=return_values,
            return_indices=return_indices,
        )
        if not 0 <= k <= a.shape[axis]:
            raise ValueError(f"k is {k}; it must be from 0 to {a.shape[axis]}, the extent of axis {axis}")
        if index_dtype not in (np.int64, np.int32):
            raise TypeError(f"index_dtype is {index_dtype}; use int64 or int32")
        if not (return_values or return_indices):
            raise ValueError("return_values and return_indices are both false; ask for at least one")
        flags = (
            _abi.TOPK_SMALLEST * (not largest)
            | _abi.TOPK_UNSORTED * (not sorted)
            | _abi.TOPK_BY_MAGNITUDE * bool(by_magnitude)
            | _abi.INDICES_I32 * (index_dtype.itemsize == 4)
        )
        before, after = a.shape[:axis], a.shape[axis + 1 :]
        with self.working_on(a):
            if lengths is not None:
                lengths = self._lengths(lengths, before + after)
                flags |= _abi.TOPK_LENGTHS_I32 * (lengths.itemsize == 4)
            desc = self.describe(_abi.TopkDesc, a, flags, k=k, axis=axis, lengths=self.pointer(lengths))
            values = self.xp.empty((*before, k, *after), a.dtype) if return_values else None
            indices = self.xp.empty((*before, k, *after), index_dtype) if return_indices else None
            self.call("topk", desc, a, values, indices)
        return TopK(values, indices)

    def _lengths(self, given: Array, shape: tuple[int, ...]) -> Array:
        """Dense int32 or int64 lengths, one for each row."""
        lengths = self.readable("lengths", self.upload(self.on_either_side("lengths", given)))
        if lengths.dtype.kind not in "iu" and lengths.size:
            raise TypeError(f"lengths has dtype {lengths.dtype}; it must hold integers")
        if lengths.dtype == np.uint64:
            lengths = self.xp.minimum(lengths, np.uint64(np.iinfo(np.int64).max))
        _check_clear(lengths.shape, shape)
        lengths = self.broadcast("lengths", lengths, shape)
        return self.xp.ascontiguousarray(lengths, np.int32 if lengths.dtype == np.int32 else np.int64)
