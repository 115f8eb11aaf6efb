"""A trial is one input, the calls that compete on it, and the check of their results."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from bench.device import device_us, floor_us, poison_free_memory, scratch_bytes

Calls = dict[str, Callable[[], object]]
f16, bf16, f32 = torch.float16, torch.bfloat16, torch.float32

# Ways to fill an input. Selection must stay exact, and stay fast, on all of them.
FILLS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "normal": lambda x: x.normal_(),
    "uniform": lambda x: x.uniform_(),
    "ascending": lambda x: x.normal_().sort().values,
    "constant": lambda x: x.fill_(1.5),
    "relu": lambda x: x.normal_().sub_(0.3).relu_(),
    "narrow": lambda x: x.uniform_(1000.0, 1000.1),
    "masked": lambda x: x.normal_().masked_fill_(torch.rand(x.shape, device=x.device) < 0.99, -torch.inf),
    "gaps": lambda x: x.normal_().masked_fill_(torch.rand(x.shape, device=x.device) < 0.1, torch.nan),
}


@dataclass
class Setup:
    """The optional peers: the folder that peers/build wrote, and torch.compile."""

    rivals: Path | None = None
    compile: bool = False


@dataclass
class Trial:
    ours: Callable[[], object]
    peers: Calls
    agrees: Callable[[object], bool]
    read: int
    written: int
    keeps_contract: Callable[[object], bool] = lambda result: True  # What only ferrostat promises.


def filled(shape: tuple[int, ...], dtype: torch.dtype, fill: str) -> torch.Tensor:
    return FILLS[fill](torch.empty(shape, dtype=dtype, device="cuda"))


def same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())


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
