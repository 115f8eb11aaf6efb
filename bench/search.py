"""Random calls beside PyTorch's, to find the shapes that no grid holds. A case follows from its number alone."""

import math
import random

import torch

from bench.batchnorm import BatchNorm
from bench.selection import Select, TopK
from bench.trial import LAYOUTS, bf16, f16, f32

FEWEST_VALUES, MOST_VALUES = 1000, 1 << 26
# PyTorch's quantile takes no longer row.
LONGEST_ROW = 1 << 24


def _log_uniform(rng: random.Random, low: int, high: int) -> int:
    return min(int(low * ((high + 1) / low) ** rng.random()), high)


def _shape(rng: random.Random, dims: int, values: int) -> tuple[int, ...]:
    """Each extent takes a random part of the room that the earlier ones leave. Some are powers of two."""
    room, extents = _log_uniform(rng, FEWEST_VALUES, values), []
    for later in reversed(range(dims)):
        most = min(max(room >> later, 2), LONGEST_ROW)
        extent = _log_uniform(rng, 2, most) if later else most
        extents.append(1 << extent.bit_length() - 1 if rng.random() < 0.4 else extent)
        room //= extents[-1]
    rng.shuffle(extents)
    return tuple(extents)


def _batchnorm(rng: random.Random, dtype: torch.dtype, layout: str, values: int) -> BatchNorm:
    # With fewer values in a channel, PyTorch's rounding would fail the check.
    while math.prod(shape := _shape(rng, rng.randint(2, 5), values)) < 8 * shape[1]:
        continue
    return BatchNorm(shape, rng.choice(("forward", "backward", "eval")), dtype, layout=layout)


def case(number: int, most_values: int = MOST_VALUES) -> TopK | Select | BatchNorm:
    rng = random.Random(number)
    op = rng.choice(("topk", "median", "nanmedian", "kthvalue", "quantile", "batchnorm", "batchnorm"))
    dtype = rng.choice((f32, f32, torch.float64) + (() if op == "quantile" else (f16, bf16)))
    layout = rng.choice(("dense", *LAYOUTS))
    if op == "batchnorm":
        return _batchnorm(rng, dtype, layout, most_values)
    shape = _shape(rng, rng.randint(1, 3), most_values)
    dim = rng.randrange(len(shape))
    fill = rng.choice(("normal", "normal", "ascending", "relu"))
    k = _log_uniform(rng, 1, shape[dim])
    if op == "topk":
        return TopK(shape, k, dtype, dim, ordered=rng.random() < 0.5, fill=fill, layout=layout)
    fractions = tuple(rng.random() for _ in range(_log_uniform(rng, 1, min(shape[dim], 1000))))
    return Select(op, shape, dim, {"kthvalue": k, "quantile": fractions}.get(op), dtype, fill, layout)


def describe(drawn: TopK | Select | BatchNorm) -> str:
    match drawn:
        case TopK():
            what = f"top {drawn.k}{'' if drawn.ordered else ', unsorted,'} along {drawn.dim}, {drawn.fill}"
        case Select(argument=tuple(fractions)):
            what = f"{len(fractions)} q along {drawn.dim}, {drawn.fill}"
        case Select():
            what = f"{drawn.op} along {drawn.dim}, {drawn.fill}"
        case BatchNorm():
            what = f"batchnorm {drawn.phase}"
    return f"{what}, {drawn.layout} {str(drawn.dtype).removeprefix('torch.')} {drawn.shape}"
