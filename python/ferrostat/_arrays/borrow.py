"""Views another library's GPU array as CuPy's, and keeps it from that library until the GPU has read it."""

import atexit
import collections
import contextlib
import functools
import queue
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import cupy

from ferrostat._arrays import capture, dlpack, plain
from ferrostat._arrays.library import Array

# A loop that runs ahead of a stream by more arrays than this waits, or its temporaries would fill the memory.
_MOST_HELD = 4
_UNSYNCHRONISED = -1

# For each device and stream, oldest first: an event, and a list with the memory that waits for it.
_unfinished: dict[tuple[int, int], collections.deque[tuple[Any, list[Any]]]] = {}
# A finaliser may run inside any lock, and this is the queue that allows for that.
_returns: queue.SimpleQueue[Any] = queue.SimpleQueue()


@functools.cache
def _side_stream(device: int) -> Any:
    return cupy.cuda.Stream(non_blocking=True)


@contextlib.contextmanager
def beside_capture() -> Iterator[None]:
    """Its work is done at once, and does not become part of the graph that the current stream is capturing."""
    with capture.relaxed(), _side_stream(cupy.cuda.runtime.getDevice()) as stream:
        yield
        stream.synchronize()


def _release(event: Any, held: list[Any]) -> None:
    with capture.relaxed():
        # A GPU that has failed reads nothing more, and its next call reports that.
        with contextlib.suppress(RuntimeError):
            event.synchronize()
        held.clear()


def _give_back() -> None:
    while key := _returns.get():
        with contextlib.suppress(RuntimeError):
            cupy.cuda.runtime.setDevice(key[0])
        _release(*_unfinished[key][0])
        _unfinished[key].popleft()


@functools.cache
def _start_giving_back() -> None:
    thread = threading.Thread(target=_give_back, name="ferrostat-borrow", daemon=True)
    thread.start()
    atexit.register(thread.join)
    atexit.register(_returns.put, None)


def _hold(memory: Any, stream: Any) -> None:
    """Keeps the memory until the stream has done what it has now."""
    with cupy.cuda.Device(memory.device_id):
        if stream.is_capturing():
            capture.kept_by_graph(stream.ptr).append(memory)
            return
        key = (memory.device_id, stream.ptr)
        event = stream.record(cupy.cuda.Event(block=True, disable_timing=True))
        _unfinished.setdefault(key, collections.deque()).append((event, [memory]))
        _returns.put(key)


def _pytorchs_stream(value: object, device: int) -> int | None:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return None
    return int(torch.cuda.current_stream(device).cuda_stream)


def _through_dlpack(value: Any, stream: Any, pytorchs: int | None) -> Array:
    is_capturing = stream.is_capturing()
    # A graph cannot wait for work outside itself. Nor can the host wait for PyTorch's stream, which may be in the graph.
    if pytorchs == stream.ptr or (is_capturing and pytorchs is not None):
        return cupy.from_dlpack(value.__dlpack__(stream=_UNSYNCHRONISED))
    with beside_capture() if is_capturing else contextlib.nullcontext():
        return cupy.from_dlpack(value)


def _view(name: str, value: Any, stream: Any, pytorchs: int | None) -> Array:
    if dlpack.is_offered(value):
        try:
            return _through_dlpack(value, stream, pytorchs)
        except dlpack.REFUSALS as error:
            if not plain.has_cuda_interface(value):
                plain.refuse_export(name, value, error)
    return cupy.asarray(value)


def device_of(name: str, value: Any) -> int:
    """The GPU that holds an array. CuPy would copy one from any other than the current."""
    if place := dlpack.device_of(value):
        if place[0] in dlpack.CUDA_MEMORY:
            return place[1]
    elif dlpack.is_offered(value) and not plain.has_cuda_interface(value):
        plain.refuse_export(name, value, "it does not lie on one device")
    elif hasattr(value, "__cuda_array_interface__"):
        address = value.__cuda_array_interface__["data"][0]
        runtime = cupy.cuda.runtime
        return int(runtime.pointerGetAttributes(address).device if address else runtime.getDevice())
    raise TypeError(
        f"{name} is a {plain.type_name(value)}, not a CUDA array; use cupy.asarray, or ferrostat.numpy"
    )


def gpu_array(name: str, value: Any) -> Array:
    """A view that is ready on the current stream of the array's device. Nothing is copied."""
    name, value = plain.unwrapped(name, value, "cupy")
    if type(value) is cupy.ndarray:
        return value
    device = device_of(name, value)
    if isinstance(value, cupy.ndarray) or (plain.overrides_numpy(value) and not dlpack.is_offered(value)):
        plain.refuse(name, value, "cupy")
    with cupy.cuda.Device(device):
        stream, pytorchs = cupy.cuda.get_current_stream(), _pytorchs_stream(value, device)
        array = _view(name, value, stream, pytorchs)
        if stream.is_capturing():
            capture.kept_by_graph(stream.ptr).append(array.data)
        # PyTorch reuses memory in its stream's order, so on that stream it may have it back at once.
        elif pytorchs != stream.ptr:
            _start_giving_back()
            # That thread may be kept from the interpreter for as long as such a loop runs.
            for loan in list(_unfinished.get((device, stream.ptr), ()))[: 1 - _MOST_HELD]:
                _release(*loan)
            weakref.finalize(array, _hold, array.data, stream).atexit = False
    return array
