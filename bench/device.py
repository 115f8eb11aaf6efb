"""Timing on the GPU, and the floor that every time is held against."""

import functools
import time
from collections.abc import Callable
from typing import Any

import cupy
import torch

from bench.timing import host_us, median_of
from bench.trial import Trial

_STREAMING = cupy.RawModule(
    code=r"""
// Moves the given numbers of 16-byte words and does nothing else.
extern "C" __global__ void __launch_bounds__(512)
stream(const uint4* in, long long reads, uint4* out, long long writes, unsigned* sink) {
  const long long first = blockIdx.x * 2048ll + threadIdx.x;
  uint4 word[4];
  unsigned seen = 0;
  for (int i = 0; i < 4; i++) word[i] = first + i * 512 < reads ? in[first + i * 512] : uint4{};
  for (int i = 0; i < 4; i++) {
    seen |= word[i].x ^ word[i].y ^ word[i].z ^ word[i].w;
    if (first + i * 512 < writes) out[first + i * 512] = word[i];
  }
  if (seen == 0x9e3779b9u) *sink = seen;
}
"""
).get_function("stream")
_SINK = torch.zeros(1, dtype=torch.int32, device="cuda")
# Several times any L2 cache.
_EVICTOR = torch.randn(64 << 20, device="cuda")


def _stream(source: torch.Tensor, read: int, target: torch.Tensor, written: int) -> None:
    reads, writes = read // 16, written // 16
    blocks = max(1, -(-max(reads, writes) // 2048))
    _STREAMING((blocks,), (512,), (source.data_ptr(), reads, target.data_ptr(), writes, _SINK.data_ptr()))


def device_us(
    call: Callable[[], object], samples: int = 25, before: Callable[[], object] = lambda: None
) -> float:
    """The median GPU time of one call, with a cold, clean L2 cache and the host's launch time hidden."""

    def sample() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        _stream(_EVICTOR, _EVICTOR.nbytes, _SINK, 0)
        # About a millisecond, in which the host enqueues the call.
        torch.cuda._sleep(2_000_000)
        before()
        start.record()
        call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3

    call()
    torch.cuda.synchronize()
    return median_of(sample, samples)


def eager_us(call: Callable[[], object], calls: int = 300) -> float:
    """The wall time of each of many calls in a row: what a Python loop on small inputs sees."""

    def loop() -> None:
        for _ in range(calls):
            call()
        torch.cuda.synchronize()

    return host_us(loop) / calls


@functools.cache
def floor_us(read: int, written: int, samples: int = 25) -> float:
    """The time of one kernel that only reads and writes this many bytes."""
    source = torch.randn(read // 4 + 4, device="cuda")
    target = torch.empty(written + 16, dtype=torch.uint8, device="cuda")
    return device_us(lambda: _stream(source, read, target, written), samples)


def scratch_bytes(call: Callable[[], object]) -> int:
    """Peak memory that a call takes from PyTorch's allocator beyond what it returns."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    kept = call()
    torch.cuda.synchronize()
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del kept
    return extra


def poison_free_memory() -> None:
    """Leaves PyTorch's allocator holding garbage, not a peer's right answer."""
    torch.cuda.empty_cache()
    blocks = [
        torch.full((size,), 0x7F, dtype=torch.uint8, device="cuda") for size in (1 << 30, *[1 << 19] * 32)
    ]
    del blocks
    # For some tens of milliseconds after gigabytes are freed, the GPU's memory is slower.
    torch.cuda.synchronize()
    time.sleep(0.05)


class BusyStream:
    """Stands in for a collective: each call holds a block on a few multiprocessors, from another stream."""

    SMS = 16
    MICROSECONDS = 2000

    def __init__(self) -> None:
        self._kernel = cupy.RawKernel(
            r"""
            extern "C" __global__ void hold(long long nanoseconds) {
              long long start, now;
              asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
              do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
              while (now - start < nanoseconds);
            }""",
            "hold",
        )
        self._kernel.compile()
        self._stream = cupy.cuda.Stream(non_blocking=True)

    def __call__(self) -> None:
        # CuPy's default stream is PyTorch's too.
        self._stream.wait_event(cupy.cuda.Stream.null.record())
        with self._stream:
            self._kernel((self.SMS,), (512,), (self.MICROSECONDS * 1000,), shared_mem=32 << 10)
        # About 25 microseconds, so that the blocks are in place before the timed call starts.
        torch.cuda._sleep(50_000)


def measure(trial: Trial, clock: Callable[[Callable[[], object]], float] = device_us) -> dict[str, Any]:
    """Microseconds for the floor, each peer and ferrostat. Only a call whose result checks out is timed."""
    row: dict[str, Any] = {"read": trial.read, "written": trial.written, "peers": {}, "peers_failed": {}}
    row["floor"] = floor_us(trial.read, trial.written)
    for peer, call in trial.peers.items():
        try:
            if trial.agrees(call()):
                row["peers"][peer] = clock(call)
            else:
                row["peers_failed"][peer] = "wrong result"
        except (RuntimeError, MemoryError) as error:
            row["peers_failed"][peer] = str(error)[:200]
    poison_free_memory()
    result = trial.ours()
    if trial.agrees(result) and trial.keeps_contract(result):
        return row | {"ours": clock(trial.ours), "scratch": scratch_bytes(trial.ours)}
    return row | {"failed": "wrong result"}
