"""Each operation past 2^32 elements. Runs of one byte make the data, so that no host copy is needed."""

import ctypes
import re
from pathlib import Path

import numpy as np
import pytest
from ferrostat import _abi

from .job import POISON, code, int64s, query

pytestmark = pytest.mark.slow


class Huge:
    def __init__(self, backend):
        self.backend, self.blocks = backend, []

    def filled(self, size, byte):
        if self.backend.memory == _abi.MEMORY_HOST:
            available = int(re.search(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())[1]) << 10
        else:
            available = self.backend.runtime.memGetInfo()[0]
        if size + (2 << 30) > available:
            pytest.skip(f"needs {size >> 30} GiB more of free memory")
        block, address = self.backend.allocate(max(size, 1))
        self.blocks.append(block)
        self.backend.fill(address, byte, size)
        return address

    def output(self, size=4096):
        return self.filled(size, POISON)

    def call(self, operation, dtype, shape, pointers, flags=0, **fields):
        family = "batchnorm" if operation.startswith("batchnorm") else operation
        kind = getattr(_abi, f"{family.title().replace('_', '')}Desc")
        desc = kind(
            ctypes.sizeof(kind), flags | self.backend.flags, self.backend.memory, code(dtype), **fields
        )
        desc.ndim, desc.shape = len(shape), int64s(shape)
        size = query(f"{family}_workspace", desc)
        function = getattr(_abi.library, f"ferrostat_{operation}")
        assert function(desc, *pointers, self.output(size), size, self.backend.stream) == 0, _abi.last_error()

    def read(self, address, count, dtype):
        return self.backend.read(address, count, dtype).tolist()


@pytest.fixture
def huge(backend):
    memory = Huge(backend)
    yield memory
    memory.blocks.clear()
    if backend.memory == _abi.MEMORY_CUDA:
        pytest.importorskip("cupy").get_default_memory_pool().free_all_blocks()


def test_one_row(huge):
    """2^31 of 1 and as many of -1, then 1000 zeros, of which four are replaced."""
    n = 2**32 + 1000
    row, values, indices = huge.filled(n, 1), huge.output(), huge.output()
    huge.backend.fill(row + 2**31, 0xFF, 2**31)
    huge.backend.fill(row + 2**32, 0, 1000)
    huge.backend.write(row + n - 4, np.array([7, -9, 9, -7], np.int8))

    def results(count):
        return huge.read(values, count, np.int8), huge.read(indices, count, np.int64)

    huge.call("topk", "i8", [n], [row, values, indices], k=4)
    assert results(4) == ([9, 7, 1, 1], [n - 2, n - 4, 0, 1])
    huge.call("median", "i8", [n], [row, values, indices])
    assert results(1) == ([0], [2**32])
    huge.call("kthvalue", "i8", [n], [row, values, indices], k=n - 1)
    assert results(1) == ([7], [n - 4])
    q = np.array([0, 0.25, 0.5, 0.75, 1])
    fields = {"q_count": len(q), "q_dtype": _abi.F64, "q_memory": _abi.MEMORY_HOST}
    huge.call("quantile", "i8", [n], [row, q.ctypes.data, values], **fields)
    assert huge.read(values, len(q), np.float64) == [-9, -1, 0, 1, 9]


def test_segments(huge):
    """The long segment has 2^31 of 1, 2^31 of -1, and then 996 zeros and a 9."""
    n = 2**32 + 1000
    row, values, indices, offsets = huge.filled(n, 1), huge.output(), huge.output(), huge.output()
    huge.backend.fill(row + 2**31, 0xFF, 2**31)
    huge.backend.fill(row + 2**32, 0, 1000)
    huge.backend.write(row + n - 4, np.array([9, 7, -9, -7], np.int8))
    huge.backend.write(offsets, np.array([0, n - 3, n]))

    def results(operation, kind, count, **fields):
        desc = kind(
            ctypes.sizeof(kind), huge.backend.flags, huge.backend.memory, _abi.I8, segments=2, **fields
        )
        desc.ndim, desc.shape = 1, int64s([n])
        size, function = (
            query(f"{operation}_workspace", desc),
            getattr(_abi.library, f"ferrostat_{operation}"),
        )
        assert (
            function(desc, row, offsets, values, indices, huge.output(size), size, huge.backend.stream) == 0
        )
        return huge.read(values, count, np.int8), huge.read(indices, count, np.int64)

    assert results("segment_topk", _abi.SegmentTopkDesc, 4, k=2) == ([9, 1, 7, -7], [n - 4, 0, n - 3, n - 1])
    assert results("segment_median", _abi.SegmentMedianDesc, 2) == ([0, -7], [2**32, n - 1])


def test_many_rows(huge):
    # Only a GPU gives short rows a kernel of their own, and on the CPU so many of them take minutes.
    for n in (4096, 64) if huge.backend.memory == _abi.MEMORY_CUDA else (4096,):
        check_rows_of(huge, n)


def check_rows_of(huge, n):
    rows = 2**32 // n + 3
    matrix, values = huge.filled(rows * n, 0), huge.output(rows + 1)
    huge.backend.write(matrix + (rows - 1) * n, (np.arange(n) % 64).astype(np.uint8))
    huge.call("topk", "u8", [rows, n], [matrix, values, None], k=1, axis=1)
    assert huge.read(values + rows - 3, 4, np.uint8) == [0, 0, 63, POISON]
    huge.call("median", "u8", [rows, n], [matrix, values, None], axes=2)
    assert huge.read(values + rows - 3, 4, np.uint8) == [0, 0, 31, POISON]


def test_rank_filters(huge):
    """Zeros, and past element 2^32 lines of 7, which some windows have for their median."""
    width, lines = 2**16, 2**16 + 300
    size, edge = lines * width, (lines - 150) * width
    image, output = huge.filled(size, 0), huge.output(size + 1)
    huge.backend.fill(image + edge, 7, size - edge)
    # One for each way to filter. A processor would take minutes for the others.
    windows = [(3, 3), (7, 1), (3, 4), (13, 13), (71, 71), (101,), (100_001,)]
    for sizes in windows if huge.backend.memory == _abi.MEMORY_CUDA else windows[:1]:
        huge.backend.fill(output, POISON, size)
        shape, rank = [lines, width] if len(sizes) == 2 else [size], int(np.prod(sizes)) // 2
        huge.call("rank_filter", "u8", shape, [image, output, None], sizes=int64s(sizes), rank=rank)
        assert huge.read(output + edge - 2, 4, np.uint8) == [0, 0, 7, 7], sizes
        assert huge.read(output + 2**32 - 1, 2, np.uint8) == [0, 0], sizes
        assert huge.read(output + size - 1, 2, np.uint8) == [7, POISON], sizes


@pytest.mark.parametrize("sample", [(32, 100, 100, 100), (1_000_000, 32)], ids=["planes", "rows"])
def test_batchnorm(huge, sample):
    """Only the last of 136 samples, which lies past element 2^32, is not zero. Both passes are in place."""
    samples, size, channels = 136, 64_000_000, 32
    shape, axis = [samples, *sample], 1 + sample.index(channels)
    x, saved, grad_weight, grad_bias = huge.filled(samples * size, 0), *(huge.output() for _ in range(3))
    last = x + (samples - 1) * size
    huge.backend.fill(last, 0x3C, size)
    value, share = float(np.array(0x3C3C, np.uint16).view(np.float16)), 1 / samples
    mean, deviation = value * share, value * np.sqrt(share * (1 - share))

    def check_ends(low, high):
        for address, want in [
            (x, low),
            (x + 2**32, low),
            (last - 64, low),
            (last, high),
            (last + size - 64, high),
        ]:
            np.testing.assert_allclose(huge.read(address, 32, np.float16), want, 2e-3)

    huge.call("batchnorm_forward", "f16", shape, [x, x, saved], axis=axis)
    statistics = huge.read(saved, 2 * channels, np.float64)
    np.testing.assert_allclose(statistics, np.repeat([mean, 1 / deviation], channels), 2e-5)
    [low] = huge.read(x, 1, np.float16)
    check_ends(-mean / deviation, (value - mean) / deviation)

    # The output becomes the gradient, and the input is a constant 0.25 above the mean in `saved`.
    constant = huge.filled(2, 0)
    huge.backend.write(saved, np.repeat([-0.25, 1.0], channels))
    huge.backend.fill(last, 0, size)
    fields = {"axis": axis, "strides": int64s([0] * len(shape)), "parameter_dtype": _abi.F32}
    huge.call("batchnorm_backward", "f16", shape, [constant, x, saved, x, grad_weight, grad_bias], **fields)
    total, average = low * (samples - 1) * 1e6, low * (1 - share)
    np.testing.assert_allclose(huge.read(grad_bias, channels, np.float32), total, 1e-4)
    np.testing.assert_allclose(huge.read(grad_weight, channels, np.float32), total / 4, 1e-4)
    check_ends(low - average * 17 / 16, -average * 17 / 16)
