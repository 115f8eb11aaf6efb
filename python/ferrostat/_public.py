"""Gives what a private module defines its public name, which pickles, messages and `help` then use."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def publish(module: str, *definitions: Any) -> None:
    for definition in definitions:
        definition.__module__ = module


def as_function(module: str, method: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """A bound method as a function of `module`. The method itself would be pickled with its object."""
    bound: Any = method
    # Python names the method when it refuses a call's arguments.
    bound.__func__.__qualname__ = bound.__name__

    @functools.wraps(method)
    def function(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        return method(*arguments, **options)

    publish(module, function)
    return function
