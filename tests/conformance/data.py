"""Element types, memory layouts and distributions of values."""

import math

import ml_dtypes
import numpy as np

FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
INTEGERS = {f"{kind}{8 * size}": f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)}
DTYPES = {name: np.dtype(dtype) for name, dtype in (FLOATS | INTEGERS).items()}

DISJOINT_LAYOUTS = ("dense", "offset", "padded", "cropped", "stepped", "transposed", "reversed", "nhwc")
OVERLAPPING_LAYOUTS = ("broadcast", "windows")
LAYOUTS = DISJOINT_LAYOUTS + OVERLAPPING_LAYOUTS

DISTRIBUTIONS = (
    *("random", "sorted", "descending", "constant", "half_zero", "clustered", "low_bits", "few"),
    *("masked", "masked_high", "nan", "all_nan", "extremes", "any_bits"),
)


def is_float(dtype):
    return dtype.kind not in "iu"


def bits(array):
    return array.view(f"u{array.itemsize}")


def limits(dtype):
    """The values that rank lowest and highest, NaN aside."""
    return (-np.inf, np.inf) if is_float(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def native(array):
    """The same values in a type that NumPy sorts quickly."""
    return array.astype(np.float32) if is_float(array.dtype) and array.itemsize == 2 else array


def round_once(values, dtype):
    """Float64 to `dtype`. ml_dtypes goes through float32, which is harmless if that step rounds to odd."""
    if dtype != DTYPES["bf16"]:
        return values.astype(dtype)
    single = values.astype(np.float32)
    inexact = np.isfinite(values) & (single != values)
    bits(single)[...] -= inexact & (np.abs(single) > np.abs(values))
    bits(single)[...] |= inexact
    return single.astype(dtype)


def arrange(layout, shape):
    """A layout's strides, and by how many elements its memory misses a 256-byte boundary."""
    if layout == "windows":
        return [1] * len(shape), 0
    if layout == "scalar":
        return [0] * len(shape), 0
    order = list(range(len(shape)))
    if layout == "transposed":
        order.reverse()
    elif layout == "nhwc":
        order = order[:1] + order[2:] + order[1:2]
    strides, step = [0] * len(shape), 2 if layout == "stepped" else 1
    for axis in reversed(order):
        strides[axis] = -step if layout == "reversed" else step
        margin = {"padded": 3 * (axis == order[-1]), "cropped": 1}.get(layout, 0)
        step *= max(shape[axis], 1) + margin
    if layout == "broadcast" and shape:
        strides[0] = 0
    return strides, int(layout in ("offset", "padded"))


def draw(distribution, dtype, shape, rng):
    """Rows of values, each row along the last axis."""
    size, floating = dtype.itemsize, is_float(dtype)
    low, high = limits(dtype)

    def any_bits():
        return rng.integers(0, 256**size, shape, f"u{size}")

    def chance(probability):
        return rng.random(shape, np.float32) < probability

    if distribution == "any_bits":
        return any_bits().view(dtype)
    if distribution == "low_bits":
        return (bits(np.ones(1, dtype)) ^ (any_bits() & (1023 if size > 1 else 7))).view(dtype)
    if distribution == "constant":
        return np.full(shape, 3, dtype)
    if distribution == "few":
        return rng.integers(0, 4, shape, np.uint8).astype(dtype)
    if distribution == "clustered":
        unit = rng.random(shape, np.float32)
        return (1 + unit / 4 if floating else 100 + 20 * unit).astype(dtype)
    if distribution == "extremes":
        if floating:
            info = ml_dtypes.finfo(dtype)
            sizes = np.array([0, info.smallest_subnormal, 1, info.max, np.inf], dtype)
            pool = np.concatenate([sizes, -sizes])
        else:
            pool = np.array([low, low + 1, 0, 1, high - 1, high], dtype)
        return pool[rng.integers(0, len(pool), shape, np.uint8)]

    if floating:
        values = rng.standard_normal(shape, np.float64 if size == 8 else np.float32)
    else:
        values = any_bits().view(dtype)
    if distribution in ("sorted", "descending"):
        values.sort()
        values = values[..., :: 1 if distribution == "sorted" else -1]
    elif distribution == "half_zero":
        values *= chance(0.5)  # Zeros of both signs.
    elif distribution in ("masked", "masked_high"):
        values = np.where(chance(0.99), values.dtype.type(low if distribution == "masked" else high), values)
    values = values.astype(dtype, copy=False)
    if distribution in ("nan", "all_nan") and floating:
        where = chance(0.1 if distribution == "nan" else 2)
        if distribution == "nan" and values.ndim > 1:
            where[1::2] = False  # Rows whose result a NaN does not decide.
        payloads = rng.integers(0, 256**size, np.count_nonzero(where), f"u{size}")
        bits(values)[where] = payloads | bits(np.array([np.inf], dtype)) | 1
    return values


def split_axes(shape, axes):
    """The order that puts the reduced axes last, the kept extents, and the length of a row."""
    reduced = sorted(axis % len(shape) for axis in axes) if shape else []
    kept = [axis for axis in range(len(shape)) if axis not in reduced]
    return kept + reduced, tuple(shape[axis] for axis in kept), math.prod(shape[axis] for axis in reduced)


def repeat_rows(rows, count):
    """`count` rows, which go through the given ones again and again."""
    return rows if len(rows) == count else rows[np.arange(count) % len(rows)]
