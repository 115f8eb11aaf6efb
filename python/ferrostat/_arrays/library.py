"""From the arrays of a NumPy-like library to descriptors and calls."""

import ctypes
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias, TypeVar

import numpy as np

from ferrostat import _abi
from ferrostat._arrays import dlpack, lattice, plain

# A numpy.ndarray or a cupy.ndarray. They have no common type.
Array: TypeAlias = Any
Desc = TypeVar("Desc", bound=ctypes.Structure)

_DTYPES = {
    "float16": _abi.F16,
    "bfloat16": _abi.BF16,
    "float32": _abi.F32,
    "float64": _abi.F64,
    "bool": _abi.U8,
    **{f"int{bits}": getattr(_abi, f"I{bits}") for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": getattr(_abi, f"U{bits}") for bits in (8, 16, 32, 64)},
}
_EXCEPTIONS = {
    _abi.ERROR_INVALID_ARGUMENT: ValueError,
    _abi.ERROR_UNSUPPORTED: ValueError,
    _abi.ERROR_OUT_OF_MEMORY: MemoryError,
}


@functools.cache
def dtype_code(dtype: np.dtype[Any]) -> int:
    if dtype.name not in _DTYPES:
        raise TypeError(f"dtype {dtype} is not supported; use bool, an integer, or a float of 16 to 64 bits")
    return int(_DTYPES[dtype.name])


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype_code(dtype) <= _abi.F64


def check_bools(**values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, bool | np.bool_):
            raise TypeError(f"{name} must be a bool, not {type(value).__name__}")


def check(status: int) -> None:
    if status != _abi.OK:
        raise _EXCEPTIONS.get(status, RuntimeError)(_abi.last_error())


def query_size(function: str, desc: ctypes.Structure) -> int:
    size = ctypes.c_size_t()
    check(getattr(_abi.library, f"ferrostat_{function}")(desc, size))
    return size.value


def run(
    operation: str,
    desc: ctypes.Structure,
    pointers: list[int | None],
    workspace: int | None = None,
    workspace_bytes: int = 0,
    stream: int | None = None,
) -> None:
    function = getattr(_abi.library, f"ferrostat_{operation}")
    check(function(desc, *pointers, workspace, workspace_bytes, stream))


def _int64s(values: Sequence[int]) -> "ctypes.Array[ctypes.c_int64]":
    return (ctypes.c_int64 * len(values))(*values)


def strides_of(array: Array | None) -> "ctypes.Array[ctypes.c_int64] | None":
    if array is None or array.flags.c_contiguous:
        return None
    return _int64s([stride // array.itemsize for stride in array.strides])


class ArrayLibrary(ABC):
    """The little that differs between NumPy and CuPy, and what is built directly on it."""

    xp: Any
    memory: int
    threads = 0

    @abstractmethod
    def adopt(self, name: str, value: object) -> Array:
        """`value` as an array of this library."""

    @abstractmethod
    def address(self, array: Array) -> int: ...

    @abstractmethod
    def working_on(self, array: Array) -> AbstractContextManager[object]:
        """Surrounds a call's work: makes the array's device the current one, and minds its memory."""

    @abstractmethod
    def launch(self, operation: str, desc: ctypes.Structure, pointers: list[int | None]) -> None:
        """Runs the operation with this library's workspace and stream."""

    @abstractmethod
    def gather(self, array: Array, shape: tuple[int, ...], strides: tuple[int, ...]) -> Array:
        """A dense copy, in the machine's byte order, of a view from the array's first element."""

    def upload(self, array: Array) -> Array:
        """What `on_either_side` gave, as an array of this library."""
        return array

    def is_addressable(self, array: Array) -> bool:
        size = array.itemsize
        aligned = not (self.address(array) % size or any(stride % size for stride in array.strides))
        return aligned and bool(array.dtype.isnative)

    def readable(self, name: str, value: object) -> Array:
        """An input. It is copied only if its byte order or alignment is not the machine's."""
        array = self.adopt(name, value)
        dtype_code(array.dtype)
        return array if self.is_addressable(array) else self.compact_copy(array)

    def compact_copy(self, array: Array) -> Array:
        """An addressable copy. Elements that share their memory, as in sliding windows, share it there too."""
        dense, spread = self.underlying(array)
        return spread(dense)

    def underlying(self, array: Array) -> tuple[Array, Callable[[Array], Array]]:
        """A dense copy of the data under a view, and a function that makes the same view of any array like that."""
        with self.working_on(array):
            if not array.size:
                return self.xp.empty(array.shape, array.dtype.newbyteorder("=")), lambda dense: dense
            flip = (*(slice(None, None, -1 if stride < 0 else 1) for stride in array.strides), ...)
            forward = array[flip]
            shape, strides, steps = lattice.covering(forward.shape, forward.strides)

            def spread(dense: Array) -> Array:
                in_bytes = tuple(step * dense.itemsize for step in steps)
                return self.xp.lib.stride_tricks.as_strided(dense, array.shape, in_bytes)[flip]

            return self.gather(forward, shape, strides), spread

    def on_either_side(self, name: str, value: object) -> Array:
        """A small argument, as an array of this library or, if it is in host memory, of NumPy."""
        if self.xp is not np and type(value) not in (int, float, np.ndarray):
            name, value = plain.unwrapped(name, value, self.xp.__name__)
            if plain.is_on_gpu(value):
                return self.adopt(name, value)
        return plain.host_array(name, value)

    def writable(self, name: str, value: object, shape: tuple[int, ...]) -> Array:
        """An array that the caller gave for a result, which a copy could not stand in for."""
        if not isinstance(value, self.xp.ndarray):
            # Nothing tells whether another library's array may be written: JAX's must not be.
            xp = self.xp.__name__
            has_view = dlpack.is_offered(value) and plain.is_on_gpu(value) == (self.xp is not np)
            advice = f"; if it may be written, pass {xp}.from_dlpack of it" if has_view else ""
            raise TypeError(f"{name} must be a {xp}.ndarray, not {type(value).__name__}{advice}")
        self.adopt(name, value)
        if value.shape != shape:
            raise ValueError(f"{name} has shape {value.shape}, but must have shape {shape}")
        if not getattr(value.flags, "writeable", True):
            raise ValueError(f"{name} is read-only")
        return value

    def broadcast(self, name: str, array: Array, shape: tuple[int, ...]) -> Array:
        if array.shape == shape:
            return array
        try:
            return self.xp.broadcast_to(array, shape)
        except ValueError:
            raise ValueError(f"{name} of shape {array.shape} does not broadcast to {shape}") from None

    def pointer(self, array: Array | None) -> int | None:
        return None if array is None else self.address(array)

    def describe(self, kind: type[Desc], array: Array, flags: int, **fields: object) -> Desc:
        common = (ctypes.sizeof(kind), flags, self.memory, dtype_code(array.dtype), self.threads)
        return kind(*common, array.ndim, _int64s(array.shape), strides_of(array), **fields)

    def call(self, operation: str, desc: ctypes.Structure, *arguments: Array | int | None) -> None:
        pointers = [each if isinstance(each, int) else self.pointer(each) for each in arguments]
        self.launch(operation, desc, pointers)
