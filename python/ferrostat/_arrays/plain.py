"""Takes an array's bytes where they lie, and refuses one that means more than its bytes or does not have them yet."""

import array
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from ferrostat._arrays import columns, dlpack

_PLAIN_ARRAYS = (np.ndarray, np.memmap)
_SCALARS = (int, float, complex, str, bytes, np.generic)
# Sequences that hold no objects.
_BUFFERS = (str, bytes, bytearray, memoryview, range, array.array)


def type_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"


def refuse(name: str, value: object, library: str) -> NoReturn:
    if hasattr(value, "filled"):
        raise TypeError(
            f"{name} is a masked array ({type_name(value)}), whose mask would be ignored. Give "
            "nanmedian, nanquantile or nanpercentile its .astype(float).filled(numpy.nan), give topk "
            "its values with the worst one in the masked places, and give batch_norm a mask="
        )
    raise TypeError(
        f"{name} is a {type_name(value)}, whose own meaning, such as a unit, would be lost; "
        f"if its plain numbers are what you want, pass {library}.asarray of it"
    )


def overrides_numpy(value: object) -> bool:
    """Whether NumPy's functions would hand their work to the value's type."""
    return hasattr(type(value), "__array_function__")


def refuse_export(name: str, value: object, reason: object) -> NoReturn:
    raise TypeError(f"{name} is a {type_name(value)} that DLPack cannot pass on: {reason}") from None


def has_cuda_interface(value: object) -> bool:
    """Some arrays raise their reason for having none."""
    try:
        return hasattr(value, "__cuda_array_interface__")
    except dlpack.REFUSALS:
        return False


def is_on_gpu(value: object) -> bool:
    place = dlpack.device_of(value)
    return place[0] not in dlpack.HOST_MEMORY if place else has_cuda_interface(value)


def unwrapped(name: str, value: Any, library: str) -> tuple[str, Any]:
    """The array inside xarray's labels, or else the value itself, if its bytes hold its numbers by now."""
    xarray = sys.modules.get("xarray")
    if xarray and isinstance(value, xarray.DataArray | xarray.Variable):
        name, value = f"{name}.data", value.data
    if hasattr(type(value), "__dask_graph__") and value.__dask_graph__() is not None:
        blocks = f"{name}.to_dask_array(lengths=True)" if hasattr(type(value), "to_dask_array") else name
        raise TypeError(
            f"{name} is a lazy array ({type_name(value)}), which would be loaded whole. Work on its blocks, as in "
            f"`{blocks}.rechunk({{axis: -1}}).map_blocks(ferrostat.{library}.median, axis, drop_axis=axis)`, and with "
            f"map_overlap for a filter. If it fits in memory, pass {name}.compute()"
        )
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise TypeError(
                f"{name} is a {type_name(value)}, which only its own operators can read; pass a plain tensor"
            )
        if value.is_neg():
            raise TypeError(f"{name} is a lazily negated {type_name(value)}; pass its resolve_neg()")
    return name, value


def host_array(name: str, value: object) -> NDArray[Any]:
    """`numpy.asarray`, where that loses nothing, fetches nothing and computes nothing."""
    if type(value) is np.ndarray:
        return value
    if isinstance(value, Sequence) and not isinstance(value, _BUFFERS):
        if not all(issubclass(kind, _SCALARS) for kind in set(map(type, value))):
            value = [host_array(f"{name}[{i}]", item) for i, item in enumerate(value)]
    elif not isinstance(value, (np.ndarray, *_SCALARS)):
        value = _foreign(*unwrapped(name, columns.plain_numbers(value), "numpy"))
    # A file's variable, for one, may turn out to be a masked array only here.
    converted = np.asanyarray(value)
    check_plain(name, converted)
    return np.asarray(converted)


def _foreign(name: str, value: object) -> object:
    """A view through DLPack, or else the value, for NumPy to convert."""
    if isinstance(value, np.ndarray):
        return value
    if is_on_gpu(value):
        raise TypeError(
            f"{name} is a {type_name(value)} on a GPU; give it to ferrostat.cupy, or copy it to the host first"
        )
    if dlpack.is_offered(value):
        try:
            return dlpack.host_view(value)
        except dlpack.REFUSALS as error:
            # An Arrow column with gaps, for one, has no such view, but converts to NaN.
            if overrides_numpy(value) or not hasattr(value, "__array__"):
                refuse_export(name, value, error)
    elif overrides_numpy(value):
        refuse(name, value, "numpy")
    return value


def check_plain(name: str, value: NDArray[Any]) -> None:
    if type(value) not in _PLAIN_ARRAYS:
        refuse(name, value, "numpy")
