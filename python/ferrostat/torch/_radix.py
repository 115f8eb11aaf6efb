"""Finds the values of given ranks among all processes' shards, one byte at a time, by exchanging counts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributed

_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_BINS = 256
# Elements handled at once. It bounds the temporaries, of about 40 bytes an element, and hides the launches.
_CHUNK = 1 << 22


def as_bits(tensor: Tensor) -> Tensor:
    """A view as signed integers, which every PyTorch operation takes."""
    return tensor.view(_SIGNED[tensor.itemsize])


def _keys(bits: Tensor, dtype: torch.dtype) -> Tensor:
    """Signed integers in the values' order, with -0 as +0 and NaNs last."""
    limits = torch.iinfo(bits.dtype)
    if dtype.is_floating_point:
        ordered = torch.where(bits < 0, -(bits & limits.max), bits)
        return ordered.masked_fill_(bits.view(dtype).isnan(), limits.max)
    return bits if dtype.is_signed else bits ^ limits.min


def _values(keys: Tensor, dtype: torch.dtype) -> Tensor:
    keys = keys.to(_SIGNED[dtype.itemsize])
    sign = torch.iinfo(keys.dtype).min
    if dtype.is_floating_point:
        return torch.where(keys < 0, -keys | sign, keys).view(dtype)
    return (keys if dtype.is_signed else keys ^ sign).view(dtype)


def _count(keys: Tensor, shift: int, starts: Tensor, counts: Tensor) -> Tensor:
    """Counts the keys whose leading bytes lie within 256 of a start, and returns those keys."""
    leading = (keys >> shift).long()
    slots = (torch.searchsorted(starts, leading, right=True) - 1).clamp_(min=0)
    first = starts[slots]
    live = (leading >= first) & (leading <= first + (_BINS - 1))
    counts += torch.bincount((leading - first + slots * _BINS)[live], minlength=len(counts))
    return keys[live]


def select(shard: Tensor, ranks: Sequence[int], group: Any) -> Tensor:
    """The values of these ranks, counted from 0, on the CPU. Every process passes the same ranks."""
    bits = as_bits(shard.resolve_neg().reshape(-1))
    chunks = [_keys(chunk, shard.dtype) for chunk in torch.split(bits, _CHUNK) if len(chunk)]
    # For each wanted rank: the first of the 256 bins that hold its key, and its rank among those bins' keys.
    remaining = torch.tensor(ranks, device="cpu")
    found = firsts = torch.full_like(remaining, -_BINS // 2)
    for shift in range(8 * shard.itemsize - 8, -1, -8):
        starts, slots = torch.unique(firsts, return_inverse=True)
        starts = starts.to(shard.device)
        counts = starts.new_zeros(len(starts) * _BINS)
        chunks = [_count(chunk, shift, starts, counts) for chunk in chunks]
        chunks = [chunk for chunk in chunks if len(chunk)]
        distributed.all_reduce(counts, group=group)
        histograms = counts.cpu().view(-1, _BINS)[slots]
        passed = histograms.cumsum(1) <= remaining.unsqueeze(1)
        remaining = remaining - (histograms * passed).sum(1)
        found = firsts + passed.sum(1)
        firsts = found * _BINS
    return _values(found, shard.dtype)
