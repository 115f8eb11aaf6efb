"""Time on the GPU, and the floor that every time is held against. It needs CuPy alone."""

import functools
import time
from collections.abc import Callable

import cupy

from bench.timing import median_of

_KERNELS = cupy.RawModule(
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

extern "C" __global__ void hold(long long nanoseconds) {
  long long start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  while (now - start < nanoseconds);
}
"""
)
_STREAM, _HOLD = map(_KERNELS.get_function, ("stream", "hold"))
_RANDOM = cupy.random.default_rng(0)
_SINK = cupy.zeros(1, cupy.uint32)
# Several times any L2 cache.
_EVICTOR = _RANDOM.random(64 << 20, cupy.float32)


def _stream(source: cupy.ndarray, read: int, target: cupy.ndarray, written: int) -> None:
    reads, writes = read // 16, written // 16
    blocks = max(1, -(-max(reads, writes) // 2048))
    _STREAM((blocks,), (512,), (source, reads, target, writes, _SINK))


def _pause(microseconds: int) -> None:
    _HOLD((1,), (1,), (microseconds * 1000,))


def device_us(
    call: Callable[[], object], samples: int = 25, before: Callable[[], object] = lambda: None
) -> float:
    """The median GPU time of one call, with a cold, clean L2 cache and the host's launch time hidden.

    The call uses the default stream, which CuPy and PyTorch share.
    """

    def sample() -> float:
        start, end = cupy.cuda.Event(), cupy.cuda.Event()
        _stream(_EVICTOR, _EVICTOR.nbytes, _SINK, 0)
        # Meanwhile the host enqueues the call.
        _pause(1000)
        before()
        start.record()
        call()
        end.record()
        end.synchronize()
        return cupy.cuda.get_elapsed_time(start, end) * 1e3

    call()
    cupy.cuda.runtime.deviceSynchronize()
    return median_of(sample, samples)


@functools.cache
def floor_us(read: int, written: int, samples: int = 25) -> float:
    """The time of one kernel that only reads and writes this many bytes."""
    arguments = (
        _RANDOM.random(read // 4 + 4, cupy.float32),
        read,
        cupy.empty(written + 16, cupy.uint8),
        written,
    )
    floor = device_us(functools.partial(_stream, *arguments), samples)
    del arguments
    # PyTorch cannot take what CuPy's pool keeps.
    if (pool := cupy.get_default_memory_pool()).free_bytes() > 2 << 30:
        pool.free_all_blocks()
        await_freed_memory()
    return floor


def await_freed_memory() -> None:
    """For some tens of milliseconds after gigabytes are freed, the GPU's memory is slower."""
    cupy.cuda.runtime.deviceSynchronize()
    time.sleep(0.05)


class BusyStream:
    """Stands in for a collective: each call holds a block on a few multiprocessors, from another stream."""

    SMS = 16
    MICROSECONDS = 2000

    def __init__(self) -> None:
        self._stream = cupy.cuda.Stream(non_blocking=True)

    def __call__(self) -> None:
        self._stream.wait_event(cupy.cuda.Stream.null.record())
        with self._stream:
            _HOLD((self.SMS,), (512,), (self.MICROSECONDS * 1000,), shared_mem=32 << 10)
        # The blocks are then in place before the timed call starts.
        _pause(25)
