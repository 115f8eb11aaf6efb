"""How a time is taken, on any device."""

import statistics
import time
from collections.abc import Callable

# A slow call gets fewer samples, so that no workload takes much longer than this.
BUDGET_SECONDS = 0.15


def median_of(sample: Callable[[], float], most: int = 25) -> float:
    """The median of at least 3 samples."""
    deadline = time.perf_counter() + BUDGET_SECONDS
    samples: list[float] = []
    while len(samples) < 3 or (len(samples) < most and time.perf_counter() < deadline):
        samples.append(sample())
    return statistics.median(samples)


def host_us(call: Callable[[], object]) -> float:
    """The median wall time of one call, after one to warm up."""

    def sample() -> float:
        start = time.perf_counter()
        call()
        return (time.perf_counter() - start) * 1e6

    call()
    return median_of(sample)
