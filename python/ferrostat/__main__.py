"""Prints ferrostat's version and whether it works on this machine's GPUs, or one of its paths."""

import argparse
import ctypes
from collections.abc import Iterator
from ctypes import byref, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

from ferrostat import __version__, cmake_prefix_path, get_include, library_path

__all__: list[str] = []


def _cuda(function: str, *arguments: object) -> None:
    if code := getattr(ctypes.CDLL("libcuda.so.1"), function)(*arguments):
        raise RuntimeError(f"{function} failed with error {code}")


def _ask(function: str, *arguments: object) -> int:
    answer = c_int()
    _cuda(function, byref(answer), *arguments)
    return answer.value


def _try_a_kernel(device: int) -> None:
    """Only a launch shows that this build, this driver and this card go together."""
    from ferrostat import _abi

    desc = _abi.MedianDesc(ctypes.sizeof(_abi.MedianDesc), memory=_abi.MEMORY_CUDA, dtype=_abi.F32)
    desc.ndim, desc.shape = 1, (c_int64 * 1)(3)
    context, memory, size = c_void_p(), c_void_p(), c_size_t()
    _abi.library.ferrostat_median_workspace(desc, size)
    _cuda("cuDevicePrimaryCtxRetain", byref(context), device)
    try:
        _cuda("cuCtxPushCurrent_v2", context)
        # Three input values, the result, then the workspace. Releasing the context frees them.
        _cuda("cuMemAlloc_v2", byref(memory), c_size_t(16 + size.value))
        start = memory.value or 0
        if _abi.library.ferrostat_median(desc, start, start + 12, None, start + 16, size, None):
            raise RuntimeError(_abi.last_error())
        _cuda("cuCtxSynchronize")
    finally:
        ctypes.CDLL("libcuda.so.1").cuCtxPopCurrent_v2(byref(context))
        _cuda("cuDevicePrimaryCtxRelease_v2", device)


def _describe_gpu(ordinal: int) -> str:
    device, name = _ask("cuDeviceGet", ordinal), ctypes.create_string_buffer(256)
    _cuda("cuDeviceGetName", name, len(name), device)
    # These attributes are the two parts of the compute capability.
    major, minor = (_ask("cuDeviceGetAttribute", attribute, device) for attribute in (75, 76))
    try:
        _try_a_kernel(device)
        verdict = "usable"
    except RuntimeError as error:
        verdict = f"not usable: {error}"
    return f"{name.value.decode()}, sm_{major}{minor}, {verdict}"


def _report() -> Iterator[str]:
    from ferrostat import _abi

    version = _abi.library.ferrostat_version()
    yield f"ferrostat {version // 1_000_000}.{version // 1000 % 1000}.{version % 1000}"
    yield f"library: {library_path()}"
    yield f"targets: {_abi.library.ferrostat_cuda_targets().decode() or 'none, so the CPU only'}"
    # With no current context, this opens the driver and loads nothing.
    if _abi.library.ferrostat_preload(None) == _abi.ERROR_NO_DRIVER:
        yield f"GPU: none usable: {_abi.last_error()}"
        return
    driver = _ask("cuDriverGetVersion")
    yield f"driver: for CUDA {driver // 1000}.{driver % 1000 // 10}"
    for ordinal in range(_ask("cuDeviceGetCount")):
        yield f"GPU {ordinal}: {_describe_gpu(ordinal)}"


def _main() -> None:
    prefix = Path(cmake_prefix_path())
    parser = argparse.ArgumentParser(prog="python -m ferrostat", description=__doc__)
    flags = parser.add_mutually_exclusive_group()
    flags.add_argument("--version", action="version", version=f"ferrostat {__version__}")
    for flag, path, meaning in (
        ("--include", get_include(), "the folder of ferrostat.h"),
        ("--library", library_path(), "the shared library"),
        ("--cmake-prefix", prefix, "the folder for CMAKE_PREFIX_PATH"),
        ("--pkg-config-path", prefix / "lib" / "pkgconfig", "the folder for PKG_CONFIG_PATH"),
        ("--kernels", prefix / "share" / "ferrostat" / "kernels", "the folder of the fatbins"),
    ):
        flags.add_argument(flag, dest="path", action="store_const", const=path, help=f"print {meaning}")
    path = parser.parse_args().path
    try:
        for line in [path] if path else _report():
            print(line)
    except (OSError, RuntimeError) as error:
        parser.exit(1, f"ferrostat: {error}\n")


if __name__ == "__main__":
    _main()
