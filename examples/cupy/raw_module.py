"""Launches ferrostat's kernels with cupy.RawModule, and compares the results with the library's own."""

import ctypes
import functools
import struct
from pathlib import Path

import cupy
import ferrostat
import numpy as np

# From ferrostat.h.
PORTABLE, MEMORY_CUDA, F32 = 1, 2, 3
OPERATIONS = {"topk": 1, "median": 2, "batchnorm_forward": 5}


class Launch(ctypes.Structure):
    _fields_ = (
        ("struct_size", ctypes.c_uint32),
        ("shared_bytes", ctypes.c_uint32),
        ("grid", ctypes.c_uint32 * 3),
        ("block", ctypes.c_uint32 * 3),
        ("module", ctypes.c_char_p),
        ("kernel", ctypes.c_char_p),
        ("parameters", ctypes.c_void_p),
        ("parameter_bytes", ctypes.c_size_t),
    )


KERNELS = Path(ferrostat.cmake_prefix_path()) / "share/ferrostat/kernels"
library = ctypes.CDLL(ferrostat.library_path())
library.ferrostat_last_error.restype = ctypes.c_char_p


def call(function: str, *arguments: object) -> None:
    if getattr(library, f"ferrostat_{function}")(*arguments):
        raise RuntimeError(library.ferrostat_last_error().decode())


@functools.cache
def load(module: str, kernel: str) -> cupy.RawKernel:
    return cupy.RawModule(path=str(KERNELS / f"{module}.fatbin")).get_function(kernel)


def replay(
    operation: str, desc: bytes, pointers: list[ctypes.c_void_p], workspace: tuple[object, ...]
) -> int:
    """Asks for a call's launches, makes them on the current stream, and returns how many there were."""
    launches = []

    # A launch lasts only until this returns, and nothing may raise in here, so it only takes a copy.
    @ctypes.CFUNCTYPE(None, ctypes.POINTER(Launch), ctypes.c_void_p)
    def visit(pointer: "ctypes._Pointer[Launch]", _context: int) -> None:
        launch = pointer.contents
        names = launch.module.decode(), launch.kernel.decode()
        parameters = ctypes.string_at(launch.parameters, launch.parameter_bytes)
        launches.append((names, tuple(launch.grid), tuple(launch.block), launch.shared_bytes, parameters))

    table, count = (ctypes.c_void_p * len(pointers))(*pointers), ctypes.c_size_t(len(pointers))
    call("describe", OPERATIONS[operation], desc, table, count, *workspace, visit, None)
    for names, grid, block, shared_bytes, parameters in launches:
        # CuPy passes a NumPy array of one element by value.
        by_value = np.frombuffer(bytearray(parameters), [("bytes", np.uint8, (len(parameters),))])
        load(*names)(grid, block, (by_value,), shared_mem=shared_bytes)
    return len(launches)


def compare(operation: str, x: cupy.ndarray, fields: bytes, outputs: list[np.ndarray | None]) -> None:
    """`fields` are the descriptor's own, after those that all descriptors start with."""
    shape = np.array(x.shape, np.int64)
    common = (40 + len(fields), PORTABLE, MEMORY_CUDA, F32, 0, x.ndim, shape.ctypes.data, 0)
    desc, size = struct.pack("IIiiiiPP", *common) + fields, ctypes.c_size_t()
    call(f"{operation.partition('_')[0]}_workspace", desc, ctypes.byref(size))
    memory = cupy.cuda.alloc(size.value)
    workspace = ctypes.c_void_p(memory.ptr), size

    def addresses(arrays: list[cupy.ndarray | None]) -> list[ctypes.c_void_p]:
        return [ctypes.c_void_p(None if array is None else array.data.ptr) for array in [x, *arrays]]

    replayed, called = ([None if each is None else cupy.asarray(each) for each in outputs] for _ in range(2))
    launches = replay(operation, desc, addresses(replayed), workspace)
    call(operation, desc, *addresses(called), *workspace, ctypes.c_void_p(cupy.cuda.get_current_stream().ptr))
    for ours, theirs in zip(replayed, called, strict=True):
        if ours is not None:
            np.testing.assert_array_equal(ours.get(), theirs.get())
    print(f"{operation}: {launches} launches gave the library's result")


rows, columns, k = 8, 100_000, 10
x = cupy.asarray(np.random.default_rng(0).standard_normal((rows, columns), np.float32))

# k, axis, reserved and lengths.
compare("topk", x, struct.pack("qiiP", k, 1, 0, 0), [np.zeros((rows, k), "f4"), np.zeros((rows, k), "i8")])
# The mask of reduced axes.
compare("median", x, struct.pack("Q", 0b10), [np.zeros(rows, "f4"), None])
# axis, max_sms, two types, eps and momentum, and then 16 optional fields of 8 bytes.
compare(
    "batchnorm_forward", x, struct.pack("iiiidd128x", 0, 0, 0, 0, 1e-5, 0), [np.zeros(x.shape, "f4"), None]
)
