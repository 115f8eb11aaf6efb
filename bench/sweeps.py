"""Grids of shapes, to show the cliffs between algorithms.

A sweep yields cells. Each has its `panel`, its place `x` and `y`, and either `floor` and `ours` in
microseconds or `failed`. Selection is checked by counting, since PyTorch takes too long on many of these shapes.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import ferrostat.torch
import torch

from bench import search
from bench.batchnorm import BatchNorm
from bench.clock import BusyStream, device_us, floor_us
from bench.trial import FILLS, Setup, Trial, bf16, f32
from bench.workloads import BESIDE_A_STREAM, WORKLOADS

Cell = dict[str, Any]
PHASES = ("forward", "backward")
# Enough to be bound by memory, and few enough for hundreds of cells in some seconds.
MOST_ELEMENTS = 1 << 27
SAMPLES = 5
RANDOM_CALLS = 500
ROWS = (1, 8, 64, 512, 4096, 65_536, 2_097_152)


def _time(trial: Trial) -> Cell:
    if not trial.agrees(trial.ours()):
        return {"failed": "wrong result"}
    return {"floor": floor_us(trial.read, trial.written, SAMPLES), "ours": device_us(trial.ours, SAMPLES)}


def _grid(ys: tuple[int, ...], xs: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    return ((y, x) for y, x in itertools.product(ys, xs) if y * x <= MOST_ELEMENTS)


def _matrices(
    lengths: tuple[int, ...], dim: int = 1, dtype: torch.dtype = f32, fill: str = "normal"
) -> Iterator[tuple[Cell, torch.Tensor, int]]:
    pool = FILLS[fill](torch.empty(MOST_ELEMENTS, dtype=dtype, device="cuda"))
    for rows, n in _grid(ROWS, lengths):
        yield {"x": n, "y": rows}, pool[: rows * n].view((rows, n) if dim else (n, rows)), dim


def _topk_trial(x: torch.Tensor, k: int, dim: int, ordered: bool) -> Trial:
    def agrees(result: Any) -> bool:
        values, indices = result
        edge = values.amin(dim, keepdim=True)
        complete = torch.equal((x > edge).sum(dim), (values > edge).sum(dim))
        in_order = not ordered or bool((values.diff(dim=dim) <= 0).all())
        return complete and in_order and torch.equal(x.gather(dim, indices), values)

    written = x.numel() // x.shape[dim] * k * (x.element_size() + 8)
    return Trial(x, lambda: ferrostat.torch.topk(x, k, dim, sorted=ordered), {}, agrees, x.nbytes, written)


def topk() -> Iterator[Cell]:
    lengths = (4, 32, 256, 2048, 16_384, 131_072, 1 << 20, 1 << 23, 1 << 26)
    # For each panel: k for a row's length, whether the result is sorted, and the inputs.
    panels = {
        **{f"k = {k}": (lambda n, k=k: k, True, _matrices(lengths)) for k in (2, 16, 128)},
        "k = 2048, unsorted": (lambda n: 2048, False, _matrices(lengths)),
        "k = n / 100, unsorted": (lambda n: n // 100, False, _matrices(lengths)),
        "k = n / 2, unsorted": (lambda n: n // 2, False, _matrices(lengths)),
        "k = 16, bf16, odd n": (lambda n: 16, True, _matrices(tuple(n - 1 for n in lengths), dtype=bf16)),
        "k = 16, leading axis": (lambda n: 16, True, _matrices(lengths, dim=0)),
    }
    for panel, (k_for, ordered, matrices) in panels.items():
        for place, x, dim in matrices:
            if 0 < (k := k_for(x.shape[dim])) <= x.shape[dim]:
                yield {"panel": panel, **place, **_time(_topk_trial(x, k, dim, ordered))}


def _rank_trial(x: torch.Tensor, dim: int, call: Callable[..., Any], fractions: tuple[float, ...]) -> Trial:
    def agrees(result: Any) -> bool:
        values = result[0][None] if isinstance(result, tuple) else result
        last = (~x.isnan()).sum(dim).double() - 1
        for value, fraction in zip(values.unsqueeze(dim + 1), fractions, strict=True):
            # The value lies between the two ranks around its position, or the row holds only NaNs.
            low, high = (last * fraction).floor(), (last * fraction).ceil()
            if not (((x < value).sum(dim) <= high) & ((x <= value).sum(dim) > low) | (last < 0)).all():
                return False
        return True

    outputs = call(x, dim)
    written = sum(t.nbytes for t in outputs) if isinstance(outputs, tuple) else outputs.nbytes
    return Trial(x, lambda: call(x, dim), {}, agrees, x.nbytes, written)


def median() -> Iterator[Cell]:
    matrices = functools.partial(
        _matrices, (3, 9, 63, 100, 500, 4096, 32_768, 262_144, 1 << 21, 1 << 24, 1 << 27)
    )
    # These q are exact in any precision.
    fractions = (1 / 64, 1 / 2, 63 / 64)
    q = {dtype: torch.tensor(fractions, dtype=dtype, device="cuda") for dtype in (f32, torch.float64)}
    middle = (ferrostat.torch.median, (0.5,))
    three = (lambda x, dim: ferrostat.torch.quantile(x, q[x.dtype], dim), fractions)
    panels = {
        "median": (*middle, matrices()),
        "median, bf16": (*middle, matrices(dtype=bf16)),
        "median, leading axis": (*middle, matrices(dim=0)),
        "median, bf16, leading axis": (*middle, matrices(dim=0, dtype=bf16)),
        "median, sorted input": (*middle, matrices(fill="ascending")),
        "median, mostly zeros": (*middle, matrices(fill="relu")),
        "nanmedian, 10% NaN": (ferrostat.torch.nanmedian, (0.5,), matrices(fill="gaps")),
        "k-th value at 7/8": (
            lambda x, dim: ferrostat.torch.kthvalue(x, 1 + (x.shape[dim] - 1) * 7 // 8, dim),
            (7 / 8,),
            matrices(),
        ),
        "three quantiles": (*three, matrices()),
        "three quantiles, leading axis": (*three, matrices(dim=0)),
        "median, f64": (*middle, matrices(dtype=torch.float64)),
        "three quantiles, f64, leading axis": (*three, matrices(dim=0, dtype=torch.float64)),
    }
    for panel, (call, wanted, inputs) in panels.items():
        for place, x, dim in inputs:
            yield {"panel": panel, **place, **_time(_rank_trial(x, dim, call, wanted))}


def batchnorm() -> Iterator[Cell]:
    rows = (1000, 4000, 16_000, 64_000, 250_000, 1_000_000, 4_000_000)
    channels = (1, 3, 16, 50, 96, 256, 300, 1001, 1024, 4096)
    for phase, (y, x) in itertools.product(PHASES, _grid(rows, channels)):
        yield {"panel": phase, "x": x, "y": y, **_time(BatchNorm((y, x), phase).trial(Setup()))}


def batchnorm_rows() -> Iterator[Cell]:
    """From 1,000 to 10 million rows, six to a decade. With 64 channels the largest input takes 2.6 GB."""
    for step, phase in itertools.product(range(25), PHASES):
        rows = round(1000 * 10 ** (step / 6))
        trial = BatchNorm((rows, 64), phase).trial(Setup())
        peer = device_us(trial.peers["torch"], SAMPLES)
        yield {"panel": phase, "x": rows, "y": 64, "torch": peer, **_time(trial)}


def busy_stream() -> Iterator[Cell]:
    """Some workloads alone, and while another stream holds some multiprocessors."""
    busy = BusyStream()
    situation = f"another stream holds {busy.SMS} SMs for {busy.MICROSECONDS} us"
    for name in BESIDE_A_STREAM:
        trial = WORKLOADS[name].trial(Setup())
        calls = {"beside": trial.ours, "torch": trial.peers.get("torch-no-cudnn", trial.peers["torch"])}
        # The check comes first, since each call moves the running statistics.
        cell = {"panel": situation, "name": name, **_time(trial)}
        yield cell | {key: device_us(call, SAMPLES, busy) for key, call in calls.items()}


def random_calls() -> Iterator[Cell]:
    for number in range(RANDOM_CALLS):
        torch.manual_seed(number)
        case = search.case(number)
        trial = case.trial(Setup())
        cell = {"panel": type(case).__name__, "name": f"{number}: {search.describe(case)}"}
        if trial.agrees(trial.ours()):
            yield cell | {"ours": device_us(trial.ours, 3), "torch": device_us(trial.peers["torch"], 3)}
        else:
            yield cell | {"failed": "wrong result"}
