"""A trial is one input, the calls that compete on it, and the check of their results."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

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

# Ways to lay the same values out in memory.
LAYOUTS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "dense": lambda x: x,
    "cropped": lambda x: torch.cat([x, x[..., :1]], -1)[..., :-1],
    "chunk": lambda x: torch.cat([x, x], min(1, x.ndim - 1)).chunk(2, min(1, x.ndim - 1))[0],
    "channels-last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1) if x.ndim > 1 else x,
}


@dataclass
class Setup:
    """The optional peers (the folder that peers/build wrote, and torch.compile), and where a trial runs."""

    rivals: Path | None = None
    compile: bool = False
    device: str = "cuda"


@dataclass
class Trial:
    input: Any
    ours: Callable[[], object]
    peers: Calls
    agrees: Callable[[object], bool]
    read: int
    written: int
    keeps_contract: Callable[[object], bool] = lambda result: True  # What only ferrostat promises.


def filled(shape: tuple[int, ...], dtype: torch.dtype, fill: str, device: str) -> torch.Tensor:
    return FILLS[fill](torch.empty(shape, dtype=dtype, device=device))


def same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())
