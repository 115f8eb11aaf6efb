"""Runs the three headline workloads, checks their results, and prints their times beside CuPy's or NumPy's."""

import importlib
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from bench.tables import microseconds
from bench.timing import host_us

# NumPy's or CuPy's.
Array = Any


@dataclass
class Race:
    title: str
    ours: Callable[[], Sequence[Array]]
    peer: Callable[[], object]
    expected: Sequence[Array]
    # The bytes that must be read, and written.
    traffic: tuple[int, int]
    error: float = 0

    def is_right(self) -> bool:
        pairs = zip(self.ours(), self.expected, strict=True)
        return all(abs(found - wanted).max() <= self.error * abs(wanted).max() for found, wanted in pairs)


def _topk(xp: ModuleType, ours: ModuleType, count: int) -> Iterator[Race]:
    x, k = xp.random.default_rng(0).random((count, 2_000_000), xp.float32), 100
    # A sort of all the rows at once would take several times their memory.
    batches = xp.split(x, count // 16)

    def partitioned(rows: Array) -> tuple[Array, Array]:
        """The quickest way without ferrostat, which breaks ties in any order."""
        indices = xp.argpartition(rows, -k)[:, -k:]
        indices = xp.take_along_axis(indices, xp.argsort(-xp.take_along_axis(rows, indices, 1)), 1)
        return xp.take_along_axis(rows, indices, 1), indices

    best = xp.concatenate([xp.argsort(-rows, kind="stable")[:, :k].copy() for rows in batches])
    yield Race(
        f"top-k, {count} x 2,000,000, k = {k}",
        lambda: ours.topk(x, k),
        lambda: [partitioned(rows) for rows in batches],
        (xp.take_along_axis(x, best, 1), best),
        (x.nbytes, 12 * best.size),
    )


def _median(xp: ModuleType, ours: ModuleType, side: int) -> Iterator[Race]:
    x = xp.random.default_rng(0).standard_normal((side, side), xp.float32)
    title = f"median, {side:,} x {side:,}"
    yield Race(title, lambda: [ours.median(x)], lambda: xp.median(x), [xp.median(x)], (x.nbytes, 4))


def _forward(x: Array, weight: Array, bias: Array) -> tuple[Array, ...]:
    mean, scale = x.mean(0), (x.var(0) + 1e-5) ** -0.5
    return (x - mean) * (scale * weight) + bias, mean, scale


def _backward(grad: Array, x: Array, weight: Array, mean: Array, scale: Array) -> tuple[Array, ...]:
    normalised = (x - mean) * scale
    grad_weight, grad_bias = (grad * normalised).sum(0), grad.sum(0)
    return (grad - (grad_bias + normalised * grad_weight) / len(x)) * (scale * weight), grad_weight, grad_bias


def _batchnorm(xp: ModuleType, ours: ModuleType, count: int) -> Iterator[Race]:
    random = xp.random.default_rng(0)
    x, grad = random.standard_normal((2, count, 256), xp.float32) + 1
    weight, bias = random.random((2, 256), xp.float32) + 0.5
    exact, *exact_statistics = _forward(x.astype(xp.float64), weight, bias)
    yield Race(
        f"batchnorm forward, {count:,} x 256",
        lambda: [ours.batch_norm(x, weight=weight, bias=bias, training=True)],
        lambda: _forward(x, weight, bias),
        [exact],
        (x.nbytes, x.nbytes),
        error=1e-5,
    )
    _, saved = ours.batch_norm(x, weight=weight, bias=bias, training=True, return_saved=True)
    _, *statistics = _forward(x, weight, bias)
    yield Race(
        f"batchnorm backward, {count:,} x 256",
        lambda: ours.batch_norm_backward(grad, saved)[:3],
        lambda: _backward(grad, x, weight, *statistics),
        _backward(grad.astype(xp.float64), x, weight, *exact_statistics),
        (2 * x.nbytes, x.nbytes),
        error=1e-4,
    )


def _races(library: str, *sizes: int) -> Iterator[Race]:
    xp, ours = importlib.import_module(library), importlib.import_module(f"ferrostat.{library}")
    for workload, size in zip((_topk, _median, _batchnorm), sizes, strict=True):
        yield from workload(xp, ours, size)


def _on_cpu(race: Race) -> tuple[float, ...]:
    return host_us(race.ours), host_us(race.peer)


def _on_gpu(race: Race) -> tuple[float, ...]:
    from bench.clock import device_us, floor_us

    return device_us(race.ours), device_us(race.peer), floor_us(*race.traffic)


def main() -> int:
    report = subprocess.run(
        [sys.executable, "-m", "ferrostat"], capture_output=True, text=True, check=True
    ).stdout
    print(report)
    if ", usable" not in report:
        print("There is no usable GPU, so these are smaller sizes on the CPU, beside NumPy.\n")
        races, clock, columns = _races("numpy", 16, 5000, 100_000), _on_cpu, ("NumPy",)
    elif not find_spec("cupy"):
        print("On a GPU the demo needs CuPy, which `make demo` installs.", file=sys.stderr)
        return 1
    else:
        import cupy

        print("These are on the GPU, beside CuPy. The floor is a kernel that only moves the same bytes.\n")
        # Top-k's input and the floor's take 4 GB each.
        rows = 512 if cupy.cuda.Device().mem_info[0] > 12e9 else 64
        races, clock, columns = _races("cupy", rows, 10_000, 140_000), _on_gpu, ("CuPy", "floor")
    headings = "".join(f"{name:>11}" for name in ("ferrostat", *columns, "speed-up"))
    print(f"{'float32, microseconds':36}{headings}  result")
    wrong = 0
    for race in races:
        if race.is_right():
            times = clock(race)
            cells = [*map(microseconds, times), f"{times[1] / times[0]:.1f}x"]
            print(f"{race.title:36}" + "".join(f"{cell:>11}" for cell in cells) + "  right", flush=True)
        else:
            print(f"{race.title:36}{'':{len(headings)}}  WRONG", flush=True)
            wrong += 1
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
