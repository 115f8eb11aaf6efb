"""Selection by segment, beside what graph libraries do in PyTorch: sort all values, and then their segments' numbers."""

from dataclasses import dataclass

import ferrostat.torch
import torch

from bench.trial import Setup, Trial, same


@dataclass
class Segments:
    """Top-k, or without k the lower median. The logarithms of the lengths are normal, with this `sigma`."""

    # The segments, and then the features.
    shape: tuple[int, ...]
    median_length: int
    sigma: float
    k: int = 0

    def trial(self, setup: Setup) -> Trial:
        count, *features = self.shape
        noise = torch.randn(count, generator=torch.Generator().manual_seed(count))
        lengths = (self.median_length * torch.exp(self.sigma * noise)).long().to(setup.device)
        offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
        owners = torch.repeat_interleave(lengths)
        x = torch.randn(len(owners), *features, device=setup.device)
        ranks = torch.arange(self.k, device=x.device) if self.k else (lengths[:, None] - 1) // 2
        exists = (ranks >= 0) & (ranks < lengths[:, None])
        places = torch.where(exists, offsets[:-1, None] + ranks, 0)
        exists = exists.reshape(exists.shape + (1,) * len(features))

        def ours() -> tuple[torch.Tensor, torch.Tensor]:
            if self.k:
                return ferrostat.torch.segment_topk(x, self.k, offsets=offsets)
            return ferrostat.torch.segment_median(x, offsets=offsets)

        def by_sorting() -> tuple[torch.Tensor, torch.Tensor]:
            values, indices = x.sort(dim=0, descending=self.k > 0, stable=True)
            wanted = owners[indices].argsort(dim=0, stable=True)[places.flatten()]
            values, indices = (
                each.gather(0, wanted).unflatten(0, places.shape) for each in (values, indices)
            )
            values, indices = values.where(exists, 0 if self.k else torch.nan), indices.where(exists, -1)
            return (values, indices) if self.k else (values.squeeze(1), indices.squeeze(1))

        values, indices = by_sorting()

        def agrees(result: object) -> bool:
            # A median's index is the lowest that holds its value, which need not be the sort's.
            return same(result[0], values) and (not self.k or same(result[1], indices))

        read, written = x.nbytes + offsets.nbytes, values.nbytes + indices.nbytes
        return Trial(x, ours, {"torch": by_sorting}, agrees, read, written)
