"""Runs the three headline workloads, checks their results, and prints their times beside the peer's."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any

import ferrostat.numpy
import numpy as np

from bench.tables import HEADLINES, microseconds
from bench.timing import host_us

# A workload's title, then ferrostat's time, the peer's and the floor, or None for a wrong result.
Line = tuple[str, tuple[float, ...] | None]


def on_gpu() -> Iterator[Line]:
    from bench.device import measure
    from bench.trial import Setup
    from bench.workloads import WORKLOADS

    for name, title in HEADLINES.items():
        trial = WORKLOADS[name].trial(Setup())
        trial.peers = {"torch": trial.peers["torch"]}
        row = measure(trial)
        del trial
        yield title, None if "failed" in row else (row["ours"], row["peers"]["torch"], row["floor"])


def _race(
    title: str, ours: Callable[[], Any], peer: Callable[[], Any], expected: Any, error: float = 0
) -> Line:
    pairs = zip(ours(), expected, strict=True)
    right = all(np.abs(found - wanted).max() <= error * np.abs(wanted).max() for found, wanted in pairs)
    return title, (host_us(ours), host_us(peer)) if right else None


def _numpy_topk(x: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """NumPy's quickest way, which breaks ties in any order."""
    indices = np.argpartition(x, -k)[:, -k:]
    indices = np.take_along_axis(indices, np.argsort(-np.take_along_axis(x, indices, 1)), 1)
    return np.take_along_axis(x, indices, 1), indices


def _numpy_forward(x: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> tuple[np.ndarray, ...]:
    mean, scale = x.mean(0), 1 / np.sqrt(x.var(0) + 1e-5)
    return (x - mean) * (scale * weight) + bias, mean, scale


def _numpy_backward(
    grad: np.ndarray, x: np.ndarray, weight: np.ndarray, mean: np.ndarray, scale: np.ndarray
) -> tuple[np.ndarray, ...]:
    normalised = (x - mean) * scale
    grad_weight, grad_bias = np.einsum("ij,ij->j", grad, normalised), grad.sum(0)
    return (grad - (grad_bias + normalised * grad_weight) / len(x)) * (scale * weight), grad_weight, grad_bias


def on_cpu() -> Iterator[Line]:
    random = np.random.default_rng(0)
    rows = random.random((16, 2_000_000), np.float32)
    best = np.argsort(-rows, kind="stable")[:, :100]
    yield _race(
        "top-k, 16 x 2,000,000, k = 100",
        lambda: ferrostat.numpy.topk(rows, 100),
        lambda: _numpy_topk(rows, 100),
        (np.take_along_axis(rows, best, 1), best),
    )

    square = random.standard_normal((5000, 5000), np.float32)
    yield _race(
        "median, 5,000 x 5,000",
        lambda: [ferrostat.numpy.median(square)],
        lambda: np.median(square),
        [np.median(square)],
    )

    x, grad = random.standard_normal((2, 100_000, 256), np.float32) + 1
    weight, bias = random.random((2, 256), np.float32) + 0.5
    exact, *exact_statistics = _numpy_forward(x.astype(np.float64), weight, bias)
    yield _race(
        "batchnorm forward, 100,000 x 256",
        lambda: [ferrostat.numpy.batch_norm(x, weight=weight, bias=bias, training=True)],
        lambda: _numpy_forward(x, weight, bias),
        [exact],
        error=1e-5,
    )
    _, saved = ferrostat.numpy.batch_norm(x, weight=weight, bias=bias, training=True, return_saved=True)
    _, *statistics = _numpy_forward(x, weight, bias)
    yield _race(
        "batchnorm backward, 100,000 x 256",
        lambda: ferrostat.numpy.batch_norm_backward(grad, saved)[:3],
        lambda: _numpy_backward(grad, x, weight, *statistics),
        _numpy_backward(grad.astype(np.float64), x, weight, *exact_statistics),
        error=1e-4,
    )


def main() -> int:
    report = subprocess.run(
        [sys.executable, "-m", "ferrostat"], capture_output=True, text=True, check=True
    ).stdout
    print(report)
    if ", usable" not in report:
        print("There is no usable GPU, so these are smaller sizes on the CPU, beside NumPy.\n")
        lines, columns = on_cpu(), ("ferrostat", "NumPy")
    elif not (find_spec("torch") and find_spec("cupy")):
        print("On a GPU the demo needs PyTorch and CuPy, which `make demo` installs.", file=sys.stderr)
        return 1
    else:
        print(
            "Full sizes on the GPU, beside PyTorch. The floor is a kernel that only moves the same bytes.\n"
        )
        lines, columns = on_gpu(), ("ferrostat", "PyTorch", "floor")
    print(
        f"{'float32, microseconds':36}"
        + "".join(f"{name:>11}" for name in (*columns, "speed-up"))
        + "  result"
    )
    wrong = 0
    for title, times in lines:
        if times:
            cells = [*map(microseconds, times), f"{times[1] / times[0]:.1f}x"]
            print(f"{title:36}" + "".join(f"{cell:>11}" for cell in cells) + "  right", flush=True)
        else:
            print(f"{title:36}{'':{11 * (len(columns) + 1)}}  WRONG", flush=True)
            wrong += 1
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
