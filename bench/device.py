"""Checks and measures a workload on the GPU, on PyTorch's tensors."""

from collections.abc import Callable
from typing import Any

import torch

from bench.clock import await_freed_memory, device_us, floor_us
from bench.timing import host_us
from bench.trial import Trial


def eager_us(call: Callable[[], object], calls: int = 300) -> float:
    """The wall time of each of many calls in a row: what a Python loop on small inputs sees."""

    def loop() -> None:
        for _ in range(calls):
            call()
        torch.cuda.synchronize()

    return host_us(loop) / calls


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
    await_freed_memory()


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
