"""Trials of top-k and the median family, checked against PyTorch."""

from dataclasses import dataclass

import ferrostat.torch
import torch

from bench.rivals import topk_rivals
from bench.trial import LAYOUTS, Calls, Setup, Trial, bf16, f32, filled, same


@dataclass
class TopK:
    shape: tuple[int, ...]
    k: int
    dtype: torch.dtype = f32
    dim: int = -1
    largest: bool = True
    ordered: bool = True
    fill: str = "normal"
    layout: str = "dense"

    def trial(self, setup: Setup) -> Trial:
        x = LAYOUTS[self.layout](filled(self.shape, self.dtype, self.fill, setup.device))
        arguments = (x, self.k, self.dim, self.largest, self.ordered)
        peers: Calls = {"torch": lambda: torch.topk(*arguments)}
        if setup.rivals and self.dim == -1 and x.ndim == 2:
            peers |= topk_rivals(setup.rivals, x, self.k, self.largest, self.ordered)
        expected = torch.topk(x, self.k, self.dim, self.largest).values

        def agrees(result: object) -> bool:
            values, indices = result
            if values is None:  # A rival that gives only unsorted indices.
                values, order = x.gather(self.dim, indices.long()).sort(self.dim, descending=self.largest)
                indices = indices.gather(self.dim, order)
            distinct = bool((indices.sort(self.dim).values.diff(dim=self.dim) != 0).all())
            ranked = values if self.ordered else values.sort(self.dim, descending=self.largest).values
            return distinct and same(ranked, expected) and same(x.gather(self.dim, indices.long()), values)

        def stable(result: object) -> bool:
            row, values, indices, best = (t.movedim(self.dim, -1) for t in (x, *result, expected))
            edge = best[..., -1:]
            last = torch.where(values == edge, indices, -1).amax(-1, keepdim=True)
            up_to_last = (row == edge) & (torch.arange(row.shape[-1], device=x.device) <= last)
            rising = (values[..., 1:] != values[..., :-1]) | (indices.diff() > 0)
            lowest = torch.equal(up_to_last.sum(-1), (values == edge).sum(-1))
            return lowest and (not self.ordered or bool(rising.all()))

        written = expected.numel() * (x.element_size() + 8)
        return Trial(x, lambda: ferrostat.torch.topk(*arguments), peers, agrees, x.nbytes, written, stable)


@dataclass
class Select:
    """median, nanmedian, kthvalue or quantile; `argument` is kthvalue's k or quantile's q."""

    op: str
    shape: tuple[int, ...]
    dim: int | None = None
    argument: int | tuple[float, ...] | None = None
    dtype: torch.dtype = f32
    fill: str = "normal"
    layout: str = "dense"

    def trial(self, setup: Setup) -> Trial:
        x = LAYOUTS[self.layout](filled(self.shape, self.dtype, self.fill, setup.device))
        extra = x.new_tensor(self.argument) if self.op == "quantile" else self.argument
        arguments = [a for a in (x, extra, self.dim) if a is not None]
        peers: Calls = {"torch": lambda: getattr(torch, self.op)(*arguments)}
        if x.is_cuda and self.dtype != bf16 and self.op != "kthvalue":
            import cupy

            on_cupy = [cupy.asarray(a) if isinstance(a, torch.Tensor) else a for a in arguments]
            peers["cupy"] = lambda: getattr(cupy, self.op)(*on_cupy)
        expected = peers["torch"]()
        outputs = expected if isinstance(expected, tuple) else (expected,)

        def agrees(result: object) -> bool:
            if not isinstance(
                result, torch.Tensor | tuple
            ):  # CuPy averages the middle two: timed, not compared.
                return True
            if self.op == "quantile":
                # PyTorch interpolates in the type itself, between neighbours of about 1.
                return torch.allclose(result, expected, rtol=1e-6, atol=1e-6)
            if not isinstance(expected, tuple):
                return same(result, expected)
            found = x.gather(self.dim, result[1].unsqueeze(self.dim)).squeeze(self.dim)
            return same(result[0], expected[0]) and same(found, expected[0])

        return Trial(
            x,
            lambda: getattr(ferrostat.torch, self.op)(*arguments),
            peers,
            agrees,
            x.nbytes,
            sum(t.nbytes for t in outputs),
        )


@dataclass
class CupyStack:
    """NumPy's median, through ferrostat.cupy, down a stack of 16-bit camera frames."""

    shape: tuple[int, ...]

    def trial(self, setup: Setup) -> Trial:
        import cupy
        import ferrostat.cupy

        frames = filled(self.shape, f32, "normal", setup.device).mul_(300).add_(5000)
        x = cupy.asarray(frames).astype(cupy.uint16)
        expected = cupy.median(x, axis=0)
        return Trial(
            x,
            lambda: ferrostat.cupy.median(x, axis=0),
            {"cupy": lambda: cupy.median(x, axis=0)},
            lambda result: result.dtype == expected.dtype and bool((result == expected).all()),
            x.nbytes,
            expected.nbytes,
        )
