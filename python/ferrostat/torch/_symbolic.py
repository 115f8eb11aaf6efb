"""Conditions on extents that a compiler may know only when its graph runs, such as those of `x[x > 0]`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch


def require(condition: Any, error: type[Exception], message: Callable[[], str]) -> None:
    """Raises unless the condition holds. A condition that cannot be decided yet is checked in the graph."""
    if condition is not True:
        torch._check_with(error, condition, message)


def is_known(condition: Any) -> bool:
    """The condition, or False if it cannot be decided yet."""
    if isinstance(condition, bool):
        return condition
    # This takes long to import, and is there already wherever an extent is symbolic.
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def is_less(one: int, other: int) -> bool:
    """Whether one stride is below another, supposing that an extent which is not known yet exceeds 1."""
    less = one < other
    return less if isinstance(less, bool) else is_known(one <= other) and not is_known(one == other)


def same_shape(one: Sequence[int], other: Sequence[int]) -> Any:
    """A condition for `require`."""
    same = len(one) == len(other)
    for a, b in zip(one, other, strict=False):
        same &= a == b
    return same
