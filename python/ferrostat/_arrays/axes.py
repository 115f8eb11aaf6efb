"""Axis arguments, as NumPy reads them."""

import operator
from collections.abc import Iterable
from typing import SupportsIndex, TypeAlias

import numpy as np

Axes: TypeAlias = SupportsIndex | Iterable[SupportsIndex] | None


def one_axis(axis: SupportsIndex, ndim: int) -> int:
    index = operator.index(axis)
    if not -ndim <= index < ndim:
        raise np.exceptions.AxisError(index, ndim)
    return index % ndim


def several_axes(axis: Axes, ndim: int) -> list[int]:
    if axis is None:
        return list(range(ndim))
    axes = [one_axis(each, ndim) for each in (axis if np.iterable(axis) else [axis])]
    if len(set(axes)) < len(axes):
        raise ValueError(f"repeated axis in {axis}")
    return axes
