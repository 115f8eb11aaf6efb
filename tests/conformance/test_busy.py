"""With fewer multiprocessors to be had than the card reports, a call ends, and gives the same bits."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pytest

from . import emulated
from .batchnorm import BatchNorm
from .job import Job, same_bits
from .segments import SegmentMedian, SegmentTopK
from .selection import Median, Quantile, TopK
from .test_batchnorm_range import case_of

# Blocks share each one's slices: a single slice with a short last packet, a relay of many channels' sums, many
# slices, strips, and an extreme channel among them.
CASES = [
    BatchNorm((40_001, 5), dtype="bf16", activation="gelu"),
    BatchNorm((17_000, 40), dtype="f16", relu=True, residual="dense", in_place="input"),
    BatchNorm((2, 5, 40_000)),
    BatchNorm((160, 8, 301), dtype="f16", max_sms=24),
    case_of((1, 5, 70_000), "f32", (1.0, 1.0, 1e30, 1.0), in_place="input"),
]
# Each kernel whose blocks answer a roll call or draw tasks. Some have more rows than a few blocks can take at once.
SELECTIONS = [
    Median((200_001,), index_dtype="i64"),
    TopK((300_001,), 6000, unsorted=True),
    Median((5, 200_001), axes=(1,), dtype="u8"),
    Median((5, 180_001), axes=(1,), index_dtype="i64"),
    Quantile((2, 200_001), 3, axes=(1,), dtype="f64"),
    TopK((900_001,), 9000, unsorted=True),
    SegmentMedian((150_000,), (100_000, 900, 40_000, 9000), dtype="f64", index_dtype="i64"),
    SegmentTopK((100_000,), (7, 99_000), dtype="f64", k=600),
]

HOLD = """
extern "C" __global__ void hold(volatile int* flags) {
  atomicAdd((int*)flags, 1);
  for (const long long start = clock64(); !flags[1] && clock64() - start < 20'000'000'000;) continue;
}
"""


def same_outputs(job: Job, first: dict[str, np.ndarray]) -> None:
    for name, again in job.collect().items():
        same_bits(f"{job.case}: {name}", again, first[name])


@pytest.mark.emulation
@pytest.mark.parametrize("card", ["H100:24", "T4"])
@pytest.mark.parametrize("case", CASES)
def test_any_number_of_resident_blocks(card: str, case: BatchNorm) -> None:
    backend, fix_room = emulated.Emulated(card), emulated.driver().emulation_fix_room
    try:
        fix_room(24)
        first = case.run(backend)
        for blocks in (1, 3, 17):
            fix_room(blocks)
            job = Job(backend, case)
            job.launch()
            same_outputs(job, first)
    finally:
        fix_room(0)


@pytest.mark.emulation
@pytest.mark.parametrize("blocks", [1, 3, 17])
@pytest.mark.parametrize("case", SELECTIONS)
def test_the_blocks_that_come_select(case, blocks):
    backend, fix_room = emulated.Emulated("H100:24"), emulated.driver().emulation_fix_room
    try:
        fix_room(blocks)
        case.run(backend)
    finally:
        fix_room(0)


@contextlib.contextmanager
def holding_all_but(spared: int, backend: Any) -> Iterator[None]:
    """Another stream's kernel takes all shared memory of the other multiprocessors, until the body has ended."""
    import cupy

    traits, side, flags = cupy.cuda.Device().attributes, backend.fork(), cupy.zeros(2, "i4")
    blocks, shared = traits["MultiProcessorCount"] - spared, traits["MaxSharedMemoryPerBlockOptin"]
    hold = cupy.RawKernel(HOLD, "hold")
    hold.max_dynamic_shared_size_bytes = shared
    cupy.cuda.Device().synchronize()
    hold((blocks,), (1,), (flags,), shared_mem=shared, stream=side.queue)
    try:
        while backend.read(flags.data.ptr, 1, np.int32)[0] < blocks and not side.queue.done:
            continue
        yield
        assert not side.queue.done, "the call waited for the other stream"
    finally:
        backend.write(flags.data.ptr + 4, np.ones(1, np.int32))
        side.synchronize()


@pytest.mark.parametrize("spared", [1, 5])
@pytest.mark.parametrize("case", [*CASES, BatchNorm((60_000, 256), periodic=True)])
def test_another_stream_holds_most_of_the_card(gpu_backend: Any, case: BatchNorm, spared: int) -> None:
    if emulated.CHOSEN:
        pytest.skip("the emulation has no streams")
    first, job = case.run(gpu_backend), Job(gpu_backend, case)
    with holding_all_but(spared, gpu_backend):
        job.launch()
        gpu_backend.synchronize()
    same_outputs(job, first)


@pytest.mark.parametrize("spared", [1, 5])
@pytest.mark.parametrize("case", [*SELECTIONS, Median((5, 1_000_001), axes=(1,), index_dtype="i64")])
def test_selection_beside_a_stream_that_holds_most_of_the_card(gpu_backend, case, spared):
    if emulated.CHOSEN:
        pytest.skip("the emulation has no streams")
    case.run(gpu_backend)  # Loading a kernel waits for the card.
    job = Job(gpu_backend, case)
    with holding_all_but(spared, gpu_backend):
        job.launch()
        gpu_backend.synchronize()
    job.verify()
