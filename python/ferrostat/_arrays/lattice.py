"""Finds the few elements behind a view that repeats them, such as sliding windows or a broadcast."""

import math
from collections.abc import Sequence
from typing import NamedTuple


class Lattice(NamedTuple):
    """A view from the same first element that holds every element of another, and lies within its span."""

    shape: tuple[int, ...]
    # In the unit of the other view's strides.
    strides: tuple[int, ...]
    # The other view's strides in a dense copy of this one, in elements.
    steps: tuple[int, ...]


def covering(shape: Sequence[int], strides: Sequence[int]) -> Lattice:
    """A small lattice for a view that has elements and no negative stride.

    Axes whose strides are neighbours in size can merge into one, whose stride is their greatest common divisor. Of
    all ways to merge, this takes the one with the fewest elements. So it has no more than the view or its span.
    """
    axes = sorted((i for i, extent in enumerate(shape) if extent > 1 and strides[i]), key=strides.__getitem__)

    def merged(group: list[int]) -> tuple[int, int]:
        stride = math.gcd(*(strides[i] for i in group))
        return 1 + sum((shape[i] - 1) * strides[i] for i in group) // stride, stride

    # For each count of the first axes: the fewest elements, and the groups that give them.
    best: list[tuple[int, list[list[int]]]] = [(1, [])]
    for end in range(1, len(axes) + 1):
        ways = [
            (size * merged(axes[start:end])[0], [*groups, axes[start:end]])
            for start, (size, groups) in enumerate(best)
        ]
        best.append(min(ways, key=lambda way: way[0]))
    extents: list[int] = []
    units: list[int] = []
    steps = [0] * len(shape)
    for group in best[-1][1]:
        extent, unit = merged(group)
        for i in group:
            steps[i] = strides[i] // unit * math.prod(extents)
        extents.insert(0, extent)
        units.insert(0, unit)
    return Lattice(tuple(extents), tuple(units), tuple(steps))
