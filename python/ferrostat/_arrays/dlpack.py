"""Says where another library's array lies, and views one in host memory, through DLPack."""

import ctypes
import importlib
from ctypes import c_char_p, c_int32, c_uint8, c_void_p, py_object
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Pageable and pinned.
HOST_MEMORY = (1, 3)
# The device's own, and managed.
CUDA_MEMORY = (2, 13)
# What producers and consumers raise for an array that they cannot exchange.
REFUSALS = (BufferError, RuntimeError, TypeError, ValueError)

_UNSIGNED, _BFLOAT = 1, 4
# Where each kind of capsule has its tensor.
_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
_capsule_name = ctypes.PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
    )


def is_offered(value: object) -> bool:
    """Asks the type, since a wrapper such as a quantity forwards what it lacks to its plain numbers."""
    return hasattr(type(value), "__dlpack__")


def device_of(value: Any) -> tuple[int, int] | None:
    """The kind of memory and the device's number, or None if the array does not say, as a sharded one."""
    if not hasattr(type(value), "__dlpack_device__"):
        return None
    try:
        kind, number = value.__dlpack_device__()
    except REFUSALS:
        return None
    return int(kind), int(number)


class _Relabelled:
    """Offers bfloat16, which NumPy does not take, as uint16."""

    def __init__(self, value: Any) -> None:
        self.value, self.is_bfloat16, self.is_null = value, False, False

    def __dlpack_device__(self) -> Any:
        return self.value.__dlpack_device__()

    def __dlpack__(self, **options: object) -> object:
        capsule = self.value.__dlpack__(**options)
        if (name := _capsule_name(capsule)) in _OFFSETS:
            tensor = _Tensor.from_address(_capsule_pointer(capsule, name) + _OFFSETS[name])
            self.is_null, self.is_bfloat16 = not tensor.data, (tensor.code, tensor.bits) == (_BFLOAT, 16)
            if self.is_bfloat16:
                tensor.code = _UNSIGNED
        return capsule


def host_view(value: object) -> NDArray[Any]:
    """The array's own memory, or one of `REFUSALS`."""
    producer: Any = _Relabelled(value)
    view = np.from_dlpack(producer)
    # NumPy would put memory of its own in that place.
    if producer.is_null and view.size:
        raise BufferError("it has no memory")
    if not producer.is_bfloat16:
        return view
    try:
        bfloat16: np.dtype[Any] = np.dtype(importlib.import_module("ml_dtypes").bfloat16)
    except ImportError:
        raise ImportError("NumPy's bfloat16 comes from ml_dtypes; pip install ml_dtypes") from None
    return view.view(bfloat16)
