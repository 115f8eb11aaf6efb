"""Mixed calls from 8 threads on their own streams, beside a busy one. FERROSTAT_SOAK_CALLS sets how many."""

import ctypes
import gc
import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from ferrostat import _abi

from .batchnorm import BatchNorm
from .job import POISON, Job
from .selection import KthValue, Median, Quantile, TopK

CALLS = int(os.environ.get("FERROSTAT_SOAK_CALLS", "400"))
THREADS = 8
STATELESS = {"running": False, "counter": False}
CASES = [
    TopK((2, 100_000), 100),
    TopK((70_000,), 5000),
    TopK((64, 256), 8, dtype="bf16"),
    Median((300_000,), index_dtype="i64"),
    Median((9, 3000), axes=(0,), mean=True, dtype="u16"),
    KthValue((3, 9000), 9, axes=(1,)),
    Quantile((200_000,), 3, data="nan", skip_nan=True),
    Quantile((17, 66_001), 3, axes=(1,)),
    BatchNorm((600, 64), **STATELESS),
    BatchNorm((8, 6, 400), relu=True, residual="dense", dtype="f16", **STATELESS),
]


class Repeated:
    """A job that is checked against its reference once, and from then on against that result."""

    def __init__(self, backend, case):
        self.job = Job(backend, case)
        self.job.launch()
        self.job.verify()
        self.outputs = [tensor for tensor in self.job.tensors if tensor.writable]
        self.first = self.read()
        self.graph = backend.capture(self.job.launch) if backend.memory == _abi.MEMORY_CUDA else None

    def read(self):
        return [
            self.job.backend.read(tensor.base, tensor.count, tensor.filler.dtype) for tensor in self.outputs
        ]

    def again(self, replay):
        backend = self.job.backend
        for tensor in self.outputs:
            backend.fill(tensor.base, POISON, tensor.count * tensor.dtype.itemsize)
        if replay and self.graph:
            self.graph.launch(backend.queue)
        else:
            self.job.launch()
        if not all(map(np.array_equal, self.read(), self.first)):
            self.job.verify()
            self.job.fail("a repeated call gave other bits")


class MallocInfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in [
            "arena",
            "ordblks",
            "smblks",
            "hblks",
            "hblkhd",
            "usmblks",
            "fsmblks",
            "uordblks",
            "fordblks",
            "keepcost",
        ]
    )


def memory_in_use(backend):
    """Bytes on the host's heap, and on the device."""
    gc.collect()
    mallinfo = ctypes.CFUNCTYPE(MallocInfo)(("mallinfo2", ctypes.CDLL(None)))()
    # The device's count takes in every process, so it says nothing beside other test workers.
    alone = backend.memory == _abi.MEMORY_CUDA and "PYTEST_XDIST_WORKER" not in os.environ
    free, total = backend.runtime.memGetInfo() if alone else (0, 0)
    return np.array([mallinfo.uordblks + mallinfo.hblkhd, total - free])


def test_soak(backend):
    backends = [backend.fork() for _ in range(THREADS)]
    lanes = [[Repeated(own, case.but(seed=seed)) for case in CASES] for seed, own in enumerate(backends)]
    busy = Job(backend.fork(), TopK((20, 200_000), 100))

    def work(lane, calls):
        for turn, repeated in enumerate(itertools.islice(itertools.cycle(lane), calls)):
            repeated.again(replay=turn % 4 == 0)

    def soak(pool, calls):
        running = [pool.submit(work, lane, calls) for lane in lanes]
        while not all(future.done() for future in running):
            for _ in range(8):
                busy.launch()
            busy.backend.synchronize()
        for future in running:
            future.result()
        return memory_in_use(backend)

    with ThreadPoolExecutor(THREADS) as pool:
        warm = soak(pool, 4 * len(CASES))
        growth = soak(pool, CALLS // THREADS) - warm
    for job in [busy, *(repeated.job for lane in lanes for repeated in lane)]:
        job.verify()
    assert (growth < 4 << 20).all(), f"the host's and the device's memory grew by {growth} bytes"
