"""Top-k, median and quantiles within each segment of the first axis."""

import numbers
import operator
import warnings
from typing import Any, NamedTuple, SupportsIndex

import numpy as np

from ferrostat import _abi
from ferrostat._arrays.library import Array, check_bools, dtype_code, is_float
from ferrostat._arrays.quantile import _INTERPOLATIONS, _ROUNDINGS, Method, QuantileOperations
from ferrostat._arrays.topk import TopK, TopKOperations

_FLOAT64 = np.dtype(np.float64)


class Groups(NamedTuple):
    """Values with each segment's together, and if an index brought them so, the place of each in the input."""

    array: Array
    offsets: Array
    order: Array | None

    @property
    def segments(self) -> int:
        return len(self.offsets) - 1

    @property
    def flags(self) -> int:
        return _abi.OFFSETS_I32 * int(self.offsets.itemsize == 4)


def _fill_bytes(value: Any, dtype: np.dtype[Any]) -> bytes | None:
    if value is None:
        return None
    if not isinstance(value, numbers.Real | np.bool_):
        raise TypeError(f"fill_value must be a real number, not {type(value).__name__}")
    number: Any = value.item() if isinstance(value, np.generic) else value
    if not is_float(dtype):
        least, most = (0, 1) if dtype == np.bool_ else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if not least <= number <= most or number != int(number):
            raise ValueError(f"fill_value is {value}, which the result's {dtype} cannot hold")
    return np.array(number, dtype).tobytes()


def _warn_of_only_nan(groups: Groups, result: Array) -> None:
    """As the nan forms do on the host."""
    starts = groups.offsets[:-1][np.diff(groups.offsets) > 0]
    if len(starts) and np.isnan(result).any():
        is_nan = np.isnan(groups.array[: groups.offsets[-1]])
        if np.logical_and.reduceat(is_nan, starts).any():
            warnings.warn("All-NaN slice encountered", RuntimeWarning, stacklevel=5)


class SegmentOperations(TopKOperations, QuantileOperations):
    def segment_topk(
        self,
        a: Array,
        k: SupportsIndex,
        *,
        offsets: Array | None = None,
        index: Array | None = None,
        segments: SupportsIndex | None = None,
        largest: bool = True,
        sorted: bool = True,
        by_magnitude: bool = False,
    ) -> TopK:
        """`topk` of each segment of the first axis: values and indices of shape (segments, k, ...).

        Segment i is `a[offsets[i]:offsets[i + 1]]`, or else the places where `index`, in any order, holds i, for
        each i under `segments`. Further axes are independent. Indices count along the whole first axis. A segment
        shorter than k is padded with 0 and -1.

        In host memory, offsets that fall or leave the array and indices out of range are errors. On a GPU nothing
        waits to check them: such offsets are clamped, and such an index's value is in no segment.
        """
        a, k = self.readable("a", a), operator.index(k)
        check_bools(largest=largest, sorted=sorted, by_magnitude=by_magnitude)
        if k < 0:
            raise ValueError(f"k is {k}; it cannot be negative")
        with self.working_on(a):
            groups = self._groups(a, offsets, index, segments)
            flags = (
                groups.flags
                | _abi.TOPK_SMALLEST * (not largest)
                | _abi.TOPK_UNSORTED * (not sorted)
                | _abi.TOPK_BY_MAGNITUDE * bool(by_magnitude)
            )
            shape = (groups.segments, k, *a.shape[1:])
            values, indices = self.xp.empty(shape, a.dtype), self.xp.empty(shape, np.int64)
            desc = self.describe(_abi.SegmentTopkDesc, groups.array, flags, segments=groups.segments, k=k)
            self.call("segment_topk", desc, groups.array, groups.offsets, values, indices)
            if groups.order is not None and len(a):
                indices = self.xp.where(indices < 0, indices, groups.order.take(indices))
        return TopK(values, indices)

    def segment_median(
        self,
        a: Array,
        *,
        offsets: Array | None = None,
        index: Array | None = None,
        segments: SupportsIndex | None = None,
        skip_nan: bool = False,
        fill_value: float | None = None,
    ) -> Array:
        """`median`, or with `skip_nan` `nanmedian`, of each segment, in the shape (segments, ...).

        Segments are as in `segment_topk`. An empty one gives `fill_value`, which by default is NaN.
        """
        a = self.readable("a", a)
        check_bools(skip_nan=skip_nan)
        dtype, flags = a.dtype if is_float(a.dtype) else _FLOAT64, _abi.MEDIAN_MEAN
        with self.working_on(a):
            groups = self._groups(a, offsets, index, segments)
            return self._by_segment("median", groups, None, dtype, flags, skip_nan, fill_value)

    def segment_quantile(
        self,
        a: Array,
        q: Array,
        *,
        offsets: Array | None = None,
        index: Array | None = None,
        segments: SupportsIndex | None = None,
        method: Method = "linear",
        skip_nan: bool = False,
        fill_value: float | None = None,
    ) -> Array:
        """`quantile`, or with `skip_nan` `nanquantile`, of each segment, in the shape (*q.shape, segments, ...).

        Segments are as in `segment_topk`. An empty one gives `fill_value`, which by default is NaN, or 0 for a
        result of integers.
        """
        a = self.readable("a", a)
        check_bools(skip_nan=skip_nan)
        if method not in _INTERPOLATIONS:
            raise ValueError(f"method is {method!r}; use one of {', '.join(map(repr, _INTERPOLATIONS))}")
        picks_integers = method in _ROUNDINGS and not is_float(a.dtype)
        keeps_type = type(q) in (int, float) or method in _ROUNDINGS
        dtype = a.dtype if is_float(a.dtype) or picks_integers else _FLOAT64
        with self.working_on(a):
            # An integer cannot be NaN, so there a bad q must raise, and is checked on the host.
            q = self._fractions(q, 1, needs_host=picks_integers)
            if q.size > 1 << 24:
                raise ValueError(f"q has {q.size} values; the limit is 2^24")
            wanted = dtype if keeps_type else np.promote_types(a.dtype, q.dtype)
            if wanted != dtype:
                dtype = _FLOAT64
            fields = {
                "q_count": q.size,
                "q_dtype": dtype_code(q.dtype),
                "q_memory": _abi.MEMORY_HOST if isinstance(q, np.ndarray) else self.memory,
                "interpolation": _INTERPOLATIONS[method],
            }
            flags = _abi.QUANTILE_ELEMENTS if picks_integers else _abi.VALUES_F64 * (dtype == _FLOAT64)
            groups = self._groups(a, offsets, index, segments)
            result = self._by_segment("quantile", groups, q, dtype, flags, skip_nan, fill_value, **fields)
            return result.astype(wanted, copy=False)

    def _by_segment(
        self,
        name: str,
        groups: Groups,
        q: Array | None,
        dtype: np.dtype[Any],
        flags: int,
        skip_nan: bool,
        fill_value: float | None,
        **fields: int,
    ) -> Array:
        kind = _abi.SegmentMedianDesc if q is None else _abi.SegmentQuantileDesc
        flags |= groups.flags | _abi.SKIP_NAN * bool(skip_nan)
        fill = _fill_bytes(fill_value, dtype)
        desc = self.describe(kind, groups.array, flags, segments=groups.segments, fill=fill, **fields)
        result = self.xp.empty(
            (*(() if q is None else q.shape), groups.segments, *groups.array.shape[1:]), dtype
        )
        given = () if q is None else (q.ctypes.data if isinstance(q, np.ndarray) else q,)
        self.call(f"segment_{name}", desc, groups.array, groups.offsets, *given, result, None)
        if skip_nan and self.memory == _abi.MEMORY_HOST and is_float(groups.array.dtype) and result.size:
            _warn_of_only_nan(groups, result)
        return result

    def _integers(self, name: str, given: Array) -> Array:
        """A dense vector of int32 or int64, in the memory that it came in."""
        array = self.on_either_side(name, given)
        if array.dtype.kind not in "iu" and array.size:
            raise TypeError(f"{name} has dtype {array.dtype}; it must hold integers")
        if array.ndim != 1:
            raise ValueError(f"{name} has shape {array.shape}; it must have one dimension")
        xp = np if isinstance(array, np.ndarray) else self.xp
        if array.dtype == np.uint64:
            array = xp.minimum(array, np.uint64(np.iinfo(np.int64).max))
        return xp.ascontiguousarray(array, np.int32 if array.dtype == np.int32 else np.int64)

    def _groups(
        self, a: Array, offsets: Array | None, index: Array | None, segments: SupportsIndex | None
    ) -> Groups:
        if (offsets is None) == (index is None) or (index is None) != (segments is None):
            raise TypeError("give either offsets, or index together with segments")
        if a.ndim == 0:
            raise ValueError("a is a scalar, but segments need a first axis")
        if segments is not None:
            return self._sorted_by(a, self._integers("index", index), operator.index(segments))
        offsets = self._integers("offsets", offsets)
        if not offsets.size:
            raise ValueError("offsets is empty; it needs one more value than there are segments")
        # Once they are on the GPU, they would only be clamped.
        if not isinstance(offsets, self.xp.ndarray):
            wrong = (offsets > len(a)) | (offsets < np.append(0, offsets[:-1]))
            if wrong.any():
                at = wrong.argmax()
                raise ValueError(
                    f"offsets[{at}] is {offsets[at]}; they must not fall, or leave 0 to {len(a)}"
                )
        return Groups(a, self.readable("offsets", self.upload(offsets)), None)

    def _sorted_by(self, a: Array, index: Array, segments: int) -> Groups:
        if segments < 0:
            raise ValueError(f"segments is {segments}; it cannot be negative")
        if len(index) != len(a):
            raise ValueError(f"index has {len(index)} values, but the first axis has {len(a)}")
        if isinstance(index, np.ndarray) and index.size:
            for value in (int(index.min()), int(index.max())):
                if not 0 <= value < segments:
                    raise IndexError(f"index holds {value}, which is out of range for {segments} segments")
        index = self.upload(index)
        # Narrow keys are quicker to sort.
        dtype = np.min_scalar_type(-segments - 1)
        keys = index.clip(-1, min(segments, np.iinfo(index.dtype).max)).astype(dtype)
        keys, order = self.topk(keys, len(keys), largest=False)
        offsets = self.xp.searchsorted(keys, self.xp.arange(segments + 1, dtype=dtype))
        return Groups(a.view(f"u{a.itemsize}").take(order, 0).view(a.dtype), offsets, order)
