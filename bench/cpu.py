"""The CPU back end against its bars. It prints a Markdown page, and fails if a bar is missed."""

import argparse
import dataclasses
import math
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import ferrostat.numpy
import numpy as np
import torch

from bench import search
from bench.batchnorm import BatchNorm
from bench.measure import processor_model
from bench.segments import Segments
from bench.selection import CupyStack, Select, TopK
from bench.trial import Calls, Setup, Trial, bf16
from bench.workloads import WORKLOADS

Workload = TopK | Select | CupyStack | Segments | BatchNorm

# Larger workloads lose rows until they have about this many elements. That is still far more than a cache holds.
MOST_ELEMENTS = 40_000_000
# The rows that a bar names keep its size.
SHAPES = {"topk/headline": (128, 2_000_000)}
# What a row is held against, and the greatest ratio that passes. Any other must match the best of its peers.
BARS = {"topk/headline": ("torch.amax", 1.3), "median/headline-5000": ("np.partition", 1 / 3)}
# Sorted and constant input is also held against random input of the same shape.
FILL_BAR = 2.0
# A random call has at most so many values. It is slower if it takes over 1.1 times PyTorch's time plus 2 us.
RANDOM_VALUES, RANDOM_RATIO, RANDOM_SLACK_MS = 1 << 22, 1.1, 0.002


def scaled(name: str, workload: Workload) -> Workload:
    """The workload with fewer rows, or with a shorter one if it has only one."""
    if isinstance(workload, Segments):
        # The peer's two sorts are slow, so these keep only a tenth of their segments.
        return dataclasses.replace(workload, shape=(workload.shape[0] // 10, *workload.shape[1:]))
    shape = list(SHAPES.get(name, workload.shape))
    fixed = getattr(workload, "dim", 0) if isinstance(workload, TopK | Select) else 1
    if isinstance(workload, CupyStack):
        fixed = 0
    free = [i for i, extent in enumerate(shape) if extent > 2 and (fixed is None or i != fixed % len(shape))]
    if free and name not in SHAPES and math.prod(shape) > MOST_ELEMENTS:
        shape[free[0]] = max(2, shape[free[0]] * MOST_ELEMENTS // math.prod(shape))
    return dataclasses.replace(workload, shape=tuple(shape))


def numpy_peers(workload: Workload, x: torch.Tensor) -> Calls:
    """NumPy's quickest way to the values. It is let off sorting them, and off a median's index."""
    if isinstance(workload, BatchNorm | CupyStack | Segments) or x.dtype == bf16:
        return {}
    a, axis = x.numpy(), workload.dim
    n = a.size if axis is None else a.shape[axis]
    if isinstance(workload, TopK):
        rank = n - workload.k if workload.largest else workload.k - 1
        return {"np.argpartition": lambda: np.argpartition(a, rank, axis)}
    if workload.op == "quantile":
        return {"np.quantile": lambda: np.quantile(a, workload.argument, axis)}
    if workload.op == "nanmedian":
        return {"np.nanmedian": lambda: np.nanmedian(a, axis)}
    rank = workload.argument - 1 if isinstance(workload.argument, int) else (n - 1) // 2
    return {"np.partition": lambda: np.partition(a, rank, axis)}


def trial_of(workload: Workload) -> Trial:
    if not isinstance(workload, CupyStack):
        trial = workload.trial(Setup(device="cpu"))
        trial.peers |= numpy_peers(workload, trial.input)
        return trial
    x = torch.randn(workload.shape).mul_(300).add_(5000)
    frames = x.numpy().astype(np.uint16)
    expected = np.median(frames, axis=0)
    return Trial(
        x,
        lambda: ferrostat.numpy.median(frames, axis=0),
        {"np.median": lambda: np.median(frames, axis=0)},
        lambda result: np.array_equal(result, expected),
        frames.nbytes,
        expected.nbytes,
    )


def least_ms(calls: Calls, seconds: float, pause: float = 0.02) -> dict[str, float]:
    """Each call's least time. They take turns, so that a busy spell does not fall on one alone."""
    least = dict.fromkeys(calls, math.inf)
    for _ in range(3):
        for name, call in calls.items():
            # PyTorch's idle threads spin for some milliseconds, on the cores that the next call needs.
            time.sleep(pause)
            deadline = time.perf_counter() + seconds / 3
            while (start := time.perf_counter()) < deadline:
                call()
                least[name] = min(least[name], (time.perf_counter() - start) * 1e3)
    return least


def comparisons(name: str, workload: Workload, seconds: float) -> Iterator[tuple[float, str, float, float]]:
    """For each of a workload's bars: our time, the other call, its time, and the greatest ratio that passes."""
    trial = trial_of(workload)
    result = trial.ours()
    if not (trial.agrees(result) and trial.keeps_contract(result)):
        sys.exit(f"{name}: wrong result")
    extra: dict[str, Callable[[], object]] = {"ours": trial.ours}
    if name == "topk/headline":
        extra["torch.amax"] = lambda: trial.input.amax(-1)
    if isinstance(workload, TopK | Select) and workload.fill in ("ascending", "constant"):
        extra["random input"] = trial_of(dataclasses.replace(workload, fill="normal")).ours
    times = least_ms(extra | trial.peers, seconds)
    bars = [BARS.get(name, (min(trial.peers, key=times.__getitem__), 1.0))]
    bars += [("random input", FILL_BAR)] if "random input" in times else []
    for other, bar in bars:
        yield times["ours"], other, times[other], bar


def random_call(number: int) -> tuple[str, str, float, bool]:
    """Its kind, what it is, its time over PyTorch's, and whether it is slower."""
    torch.manual_seed(number)
    case = search.case(number, RANDOM_VALUES)
    trial = case.trial(Setup(device="cpu"))
    if not trial.agrees(trial.ours()):
        sys.exit(f"random call {number}: wrong result")
    # What looks slow is timed again, for longer.
    for seconds in (0.003, 0.3):
        ours, theirs = least_ms({"ours": trial.ours} | trial.peers, seconds, pause=0).values()
        if not (is_slower := ours > RANDOM_RATIO * theirs + RANDOM_SLACK_MS):
            break
    return type(case).__name__, search.describe(case), ours / theirs, is_slower


def random_calls(count: int) -> Iterator[str]:
    calls = [random_call(number) for number in range(count)]
    yield f"""
## Random calls

Cases 0 to {count - 1:,} of `bench/search.py`, with at most {RANDOM_VALUES:,} values, beside PyTorch. A call is slower if it takes
over {RANDOM_RATIO} times as long plus {RANDOM_SLACK_MS * 1000:g} us. Each is repeated on one input, whose branches a processor learns if it is small. That
favours PyTorch's selections.

| operation | calls | slower | ratio, geometric mean | worst ratio | its call |
| --- | --- | --- | --- | --- | --- |"""
    for kind in sorted({call[0] for call in calls}):
        _, names, ratios, slower = zip(*(call for call in calls if call[0] == kind), strict=True)
        worst, name = max(zip(ratios, names, strict=True))
        mean = statistics.geometric_mean(ratios)
        yield f"| {kind} | {len(ratios)} | {sum(slower)} | {mean:.2f} | {worst:.2f} | {name} |"


def heading(machine: str, only: str) -> str:
    chosen = f" It has only the workloads that match `{only}`." if only else ""
    return f"""# Results on the CPU

Written by `python -m bench.cpu`.{chosen}

Measured with: {machine}.

These are the workloads of the GPU benchmark, most of them cut to {MOST_ELEMENTS:,} elements, through `ferrostat.torch`.
Each result is checked first. A time is the least of at least three calls, taken in turns with the peers', and includes
allocating the outputs. The ratio is ferrostat's time over that of the call in the "against" column, which is usually the
quicker of PyTorch and NumPy. NumPy's calls do less: they neither sort the top k nor find a median's index.

| workload | shape | ms | against | its ms | ratio | target |
| --- | --- | --- | --- | --- | --- | --- |"""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.cpu", description=__doc__)
    parser.add_argument("--only", default="", help="the workloads whose names match this")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--seconds", type=float, default=1.0, help="how long to time each call")
    parser.add_argument("--random", type=int, default=1000, help="how many random calls to time")
    parser.add_argument("--output", type=Path, help="a file for the page, such as docs/results/cpu.md")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    ferrostat.numpy.set_num_threads(options.threads)
    torch.manual_seed(0)
    versions = f"PyTorch {torch.__version__}, NumPy {np.__version__}"
    lines = [heading(f"{options.threads} threads of {processor_model()}, {versions}", options.only)]
    print(lines[0])
    missed = 0
    for name in filter(re.compile(options.only).search, WORKLOADS):
        workload = scaled(name, WORKLOADS[name])
        shape = " x ".join(f"{extent:,}" for extent in workload.shape)
        for ours, other, theirs, bar in comparisons(name, workload, options.seconds):
            miss = ours > bar * theirs
            missed += miss
            verdict = f"{ours / theirs:.2f} | {bar:.2g}{' (over)' if miss else ''}"
            lines.append(f"| {name} | {shape} | {ours:.3g} | {other} | {theirs:.4g} | {verdict} |")
            print(lines[-1], flush=True)
    for line in random_calls(options.random) if options.random else ():
        lines.append(line)
        print(line)
    if options.output:
        options.output.write_text("\n".join(lines) + "\n")
    sys.exit(f"\n{missed} over their target" if missed else 0)


if __name__ == "__main__":
    main()
