"""Trials of batchnorm, checked against PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass

import ferrostat.torch
import torch
import torch.nn.functional as F

from bench.trial import LAYOUTS, Setup, Trial, f32, filled


@dataclass
class BatchNorm:
    """A training step's "forward" or "backward" half, or an "eval" forward."""

    shape: tuple[int, ...]
    phase: str
    dtype: torch.dtype = f32
    layout: str = "dense"
    activation: str | None = None
    residual: bool = False

    def trial(self, setup: Setup) -> Trial:
        x, dy = (filled(self.shape, self.dtype, "normal", setup.device) for _ in range(2))
        skip = filled(self.shape, self.dtype, "normal", setup.device) if self.residual else x
        # Each channel has its own scale and mean, and dy follows x, so that no term can be left out.
        scale, shift = (
            torch.rand(2, self.shape[1], *[1] * (x.ndim - 2), device=setup.device).mul_(2).add_(0.5)
        )
        dy.add_(x, alpha=0.5).add_(0.5)
        x.mul_(scale).add_(shift)
        x, dy, skip = (LAYOUTS[self.layout](t) for t in (x, dy, skip))
        vectors = torch.rand(
            4, self.shape[1], dtype=torch.promote_types(self.dtype, f32), device=setup.device
        )
        weight, bias, mean, variance = (vector + 0.5 for vector in vectors)
        training = self.phase != "eval"
        leaves = [t.requires_grad_(training) for t in (x, weight, bias, skip)[: 3 + self.residual]]

        def timed(layer: Callable[..., torch.Tensor]) -> Callable[[], object]:
            running = (mean.clone(), variance.clone())
            arguments = (x, *running, weight, bias, training, 0.1, 1e-5)
            held: list[torch.Tensor] = []

            def backward() -> tuple[torch.Tensor, ...]:
                if not held:
                    held.append(layer(*arguments))
                return torch.autograd.grad(held[0], leaves, dy, retain_graph=True)

            return backward if self.phase == "backward" else lambda: (layer(*arguments), *running)

        def finish(y: torch.Tensor) -> torch.Tensor:
            y = y + skip if self.residual else y
            return getattr(F, self.activation)(y) if self.activation else y

        def stock(*a: object) -> torch.Tensor:
            return finish(F.batch_norm(*a))

        def native(*a: object) -> torch.Tensor:
            with torch.backends.cudnn.flags(enabled=False):
                return stock(*a)

        def as_image(rows: torch.Tensor, *a: object) -> torch.Tensor:
            image = rows.view(1, -1, 1, rows.shape[1]).permute(0, 3, 1, 2)
            return finish(F.batch_norm(image, *a).permute(0, 2, 3, 1).reshape(rows.shape))

        peers = {"torch": timed(stock)} | ({"torch-no-cudnn": timed(native)} if x.is_cuda else {})
        if x.is_cuda and x.ndim == 2:  # PyTorch hands cuDNN only inputs of three or more dimensions.
            peers["cudnn-nhwc"] = timed(as_image)
        if setup.compile:
            torch.compiler.reset()
            torch._functorch.config.donated_buffer = False
            peers["torch.compile"] = timed(torch.compile(stock, dynamic=False))
        expected = timed(stock)()
        # Rounding moves a few elements across an activation's corner, and each changes its whole gradient.
        corner = bool(self.activation) and self.phase == "backward"
        tolerance = (1e-4, 5e-3)[corner] if self.dtype == f32 else (1e-2, 6e-2)[corner]

        def agrees(result: object) -> bool:
            pairs = zip(result, expected, strict=True)
            return all((a.float() - b.float()).norm() <= tolerance * b.float().norm() for a, b in pairs)

        fusion = {"activation": self.activation, "residual": skip if self.residual else None}
        tensors = (2, 1 + self.residual) if self.phase == "backward" else (1 + self.residual, 1)
        return Trial(
            x,
            timed(lambda *a: ferrostat.torch.batch_norm(*a, **fusion)),
            peers,
            agrees,
            *(x.nbytes * count for count in tensors),
        )
