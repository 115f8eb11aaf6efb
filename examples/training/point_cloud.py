"""Trains a per-point MLP on synthetic point clouds, before and after `ferrostat.torch.convert`.

As in real scans, each cloud has another number of points, and so has each step.
"""

import itertools

import torch
from compare import compare, options
from torch import Tensor, nn

WIDTHS = (3, 64, 256, 256, 256, 64)
CLASSES = 12


def main() -> None:
    settings = options(__doc__, gpu_batch=8, cpu_batch=1)
    fewest, most = (100_000, 160_000) if settings.device == "cuda" else (2_000, 3_200)
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high")
    model = nn.Sequential()
    for before, after in itertools.pairwise(WIDTHS):
        model.extend([nn.Linear(before, after, bias=False), nn.BatchNorm1d(after), nn.ReLU(inplace=True)])
    model.append(nn.Linear(WIDTHS[-1], CLASSES)).to(settings.device)
    centres = torch.randn(CLASSES, 3, device=settings.device)

    def next_batch() -> tuple[Tensor, Tensor]:
        """Each point belongs to the object whose centre is nearest."""
        points = torch.randn(
            int(torch.randint(fewest, most, (settings.batch,)).sum()), 3, device=settings.device
        )
        return points, (points[:, None] - centres).square().sum(2).argmin(1)

    compare(model, next_batch, settings, learning_rate=0.05, autocast=False)


if __name__ == "__main__":
    main()
