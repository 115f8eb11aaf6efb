"""Records the launches of calls of `ferrostat.cupy`, in place of making them."""

import contextlib
import contextvars
import ctypes
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import cupy
import numpy as np

import ferrostat
from ferrostat import _abi
from ferrostat._arrays import capture, dlpack
from ferrostat._arrays.library import Array, check


class Launch(NamedTuple):
    """What `kernel(grid, block, args, shared_mem=shared_mem)` needs. `args` keeps the plan's memory alive."""

    kernel: Any
    grid: tuple[int, ...]
    block: tuple[int, ...]
    args: tuple[Any, ...]
    shared_mem: int


class Plan(NamedTuple):
    """What `plan` returns. The arrays of `result` hold their values once `launches` have run, in order."""

    result: Any
    launches: tuple[Launch, ...]
    device: int

    def run(self) -> Any:
        """Makes the launches on the device's current stream, and returns `result`."""
        capture.release_unused()
        with cupy.cuda.Device(self.device):
            if (stream := cupy.cuda.get_current_stream()).is_capturing():
                capture.kept_by_graph(stream.ptr).append(self)
            for kernel, grid, block, args, shared_mem in self.launches:
                kernel(grid, block, args, shared_mem=shared_mem)
        return self.result


class _Parameter(bytearray):
    """A kernel's parameter, and the owners of the addresses in it."""

    owners: list[object]


class CuPyWork:
    """What CuPy itself does between ferrostat's kernels, such as a conversion. It is called like a kernel."""

    name = "cupy"

    def __init__(self, graph: Any) -> None:
        self._graph = graph

    def __call__(self, grid: object, block: object, args: object, *, shared_mem: int = 0) -> None:
        stream = cupy.cuda.get_current_stream()
        if stream.is_capturing():
            capture.embed(self._graph.graph, stream.ptr)
        else:
            self._graph.launch(stream)


@functools.cache
def _module(name: str) -> Any:
    path = Path(ferrostat.cmake_prefix_path(), "share/ferrostat/kernels", f"{name}.fatbin")
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing; install a build of ferrostat that has GPU kernels")
    return cupy.RawModule(path=str(path))


@functools.cache
def _kernel(module: str, name: str) -> Any:
    return _module(module).get_function(name)


def described(
    operation: str, desc: ctypes.Structure, pointers: list[int | None], workspace: int, size: int
) -> list[tuple[str, str, tuple[int, ...], tuple[int, ...], bytes, int]]:
    """Each launch's module, kernel, grid, block, parameter and shared memory."""
    launches = []

    def copy(pointer: Any, _context: object) -> None:
        each = pointer.contents
        names = each.module.decode(), each.kernel.decode()
        parameter = ctypes.string_at(each.parameters, each.parameter_bytes)
        launches.append((*names, tuple(each.grid), tuple(each.block), parameter, each.shared_bytes))

    code, table = (
        getattr(_abi, f"OPERATION_{operation.upper()}"),
        (ctypes.c_void_p * len(pointers))(*pointers),
    )
    describe, visitor = _abi.library.ferrostat_describe, _abi.LaunchVisitor(copy)
    check(describe(code, ctypes.byref(desc), table, len(table), workspace, size, visitor, None))
    return launches


class Recorder:
    """Its stream captures, so that what CuPy does for a call is recorded too, and not done once and for all."""

    def __init__(self) -> None:
        self.device: int = cupy.cuda.runtime.getDevice()
        self.launches: list[Launch] = []
        self.owners: list[object] = []
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self._callers_stream, self._allocate = cupy.cuda.get_current_stream(), cupy.cuda.get_allocator()

    def keep(self, array: Array) -> None:
        if array.size and array.data.device_id != self.device:
            raise ValueError(
                f"an array is on device {array.data.device_id}, but the plan is for device {self.device}: "
                "that of its first GPU argument, or else the current one"
            )
        self.owners.append(array)

    def allocate(self, size: int) -> Any:
        """A pool has its blocks by stream, and these will be used on the caller's."""
        stream = cupy.cuda.get_current_stream()
        with self._callers_stream if stream is self.stream else stream:
            self.owners.append(memory := self._allocate(size))
        return memory

    def end_capture(self) -> None:
        graph = self.stream.end_capture()
        if capture.has_nodes(graph.graph):
            self.launches.append(Launch(CuPyWork(graph), (), (), (self.owners,), 0))

    def add(
        self, operation: str, desc: ctypes.Structure, pointers: list[int | None], workspace: int, size: int
    ) -> None:
        if cupy.cuda.get_current_stream() is not self.stream:
            raise ValueError("a planned function must not change the stream; choose that when the plan runs")
        self.end_capture()
        for module, name, grid, block, data, shared in described(operation, desc, pointers, workspace, size):
            parameter = _Parameter(data)
            parameter.owners = self.owners
            # CuPy passes a NumPy array of one element by value.
            by_value = np.frombuffer(parameter, [("bytes", np.uint8, (len(data),))])
            self.launches.append(Launch(_kernel(module, name), grid, block, (by_value,), shared))
        self.stream.begin_capture()


recording: contextvars.ContextVar[Recorder | None] = contextvars.ContextVar("recording", default=None)


def plan(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Plan:
    """The launches of `function(*arguments, **options)`, for any function of this module. None is made.

    Their kernels are functions of a `cupy.RawModule`. They can run any number of times, and each time read what the
    arguments' arrays then hold, and write the arrays of `result`. The launches keep those and the workspace alive.
    """
    places = map(dlpack.device_of, (*arguments, *options.values()))
    device = next((place[1] for place in places if place and place[0] in dlpack.CUDA_MEMORY), None)
    with cupy.cuda.Device(device), contextlib.ExitStack() as stack:
        recorder = Recorder()
        recorder.owners += [*arguments, *options.values()]
        stack.callback(recording.reset, recording.set(recorder))
        stack.enter_context(cupy.cuda.using_allocator(recorder.allocate))
        stack.enter_context(recorder.stream).begin_capture()
        try:
            result = function(*arguments, **options)
            recorder.end_capture()
        except BaseException as error:
            with contextlib.suppress(RuntimeError):
                recorder.stream.end_capture()
            if isinstance(error, RuntimeError) and "captur" in str(error).lower():
                raise ValueError(
                    "this call waits for the GPU, to check or to fetch an array, so it has no plan; "
                    "an integer out does that, and so does a footprint on the GPU"
                ) from error
            raise
    return Plan(result, tuple(recorder.launches), recorder.device)
