"""What CuPy lacks for capturing CUDA graphs, above all a way to keep memory for as long as one can be replayed."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Iterator
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

_NO_DESTRUCTOR_SYNC = 1
_MOVE_REFERENCE = 1
_SEMAPHORE_BYTES = 64
_SET_DEPENDENCIES = 1
_RELAXED = 2

_libc = ctypes.CDLL(None)
_libc.malloc.restype = c_void_p
# A finaliser may take it again.
_lock = threading.RLock()
# For each capture's id: the semaphore that says when its graph is gone, and what is kept until then.
_graphs: dict[int, tuple[c_void_p, list[object]]] = {}


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_driver(), function)(*arguments):
        raise RuntimeError(f"{function} gave CUDA error {status}")


def _watch(graph: c_void_p) -> c_void_p:
    """A semaphore that CUDA posts once the graph, its copies and their running launches are gone.

    CUDA's thread must not wait for the interpreter, and may outlive it, so neither function nor memory
    is Python's.
    """
    semaphore, owner = c_void_p(_libc.malloc(_SEMAPHORE_BYTES)), c_void_p()
    _libc.sem_init(semaphore, 0, 0)
    _call("cuUserObjectCreate", byref(owner), semaphore, _libc.sem_post, 1, _NO_DESTRUCTOR_SYNC)
    _call("cuGraphRetainUserObject", graph, owner, 1, _MOVE_REFERENCE)
    return semaphore


def _capture_on(stream: int) -> tuple[int, c_void_p, c_void_p, c_size_t]:
    """Its id, its graph, and the address and count of the nodes that the stream's next work follows."""
    status, capture, graph, nodes, count = answers = c_int(), c_uint64(), c_void_p(), c_void_p(), c_size_t()
    _call("cuStreamGetCaptureInfo_v2", c_void_p(stream), *map(byref, answers))
    if not (status and graph):
        raise RuntimeError("an earlier error has invalidated this stream's capture")
    return capture.value, graph, nodes, count


def kept_by_graph(stream: int) -> list[object]:
    """A list that lives as long as the graph which the stream is capturing."""
    capture, graph, *_ = _capture_on(stream)
    with _lock:
        if capture not in _graphs:
            _graphs[capture] = (_watch(graph), [])
        return _graphs[capture][1]


def release_unused() -> None:
    """Drops what was kept for graphs that are gone."""
    if not _graphs:
        return
    with _lock:
        gone = [key for key, (semaphore, _) in list(_graphs.items()) if _libc.sem_trywait(semaphore) == 0]
        for key in gone:
            with relaxed():
                _libc.free(_graphs.pop(key)[0])


def has_nodes(graph: int) -> bool:
    count = c_size_t()
    _call("cuGraphGetNodes", c_void_p(graph), None, byref(count))
    return bool(count)


def embed(graph: int, stream: int) -> None:
    """Adds a copy of a graph to the one that the stream is capturing, where it cannot be launched."""
    _, parent, nodes, count = _capture_on(stream)
    node = c_void_p()
    _call("cuGraphAddChildGraphNode", byref(node), parent, nodes if count else None, count, c_void_p(graph))
    _call("cuStreamUpdateCaptureDependencies", c_void_p(stream), byref(node), c_size_t(1), _SET_DEPENDENCIES)


@contextlib.contextmanager
def relaxed() -> Iterator[None]:
    """Lets this thread wait for uncaptured work, or free memory. Either would spoil a capture in any thread."""
    # It fails only after the GPU has, and memory must be dropped even then.
    exchange, mode = _driver().cuThreadExchangeStreamCaptureMode, c_int(_RELAXED)
    exchange(byref(mode))
    try:
        yield
    finally:
        exchange(byref(mode))
