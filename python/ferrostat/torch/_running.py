"""The running buffers' update in PyTorch operations, for graphs that are made free of mutation.

A compiler may run an operator again in the backward pass, to save memory. If that operator read the running
buffers, the backward pass would need them unchanged, which the next forward pass does not leave them. So in
such a graph the operator only gives the batch's moments, and the output does not depend on the buffers.
"""

from typing import Any

import torch
from torch import Tensor

from ferrostat.torch._batchnorm_plan import MaybeTensor

_torch: Any = torch


def _assign(buffer: Tensor, value: Tensor) -> None:
    if _torch._is_functional_tensor(value) and not _torch._is_functional_tensor(buffer):
        # `torch.func.functionalize` wraps only a function's arguments, and not a module's own buffers.
        value = _torch._from_functional_tensor(value)
    buffer.copy_(value)


def update(
    running_mean: MaybeTensor,
    running_var: MaybeTensor,
    counter: MaybeTensor,
    momentum: float | None,
    moments: Tensor,
    positions: Tensor | int,
) -> None:
    """Does what the library does with a batch's means and unbiased variances over that many positions."""
    if counter is not None:
        _assign(counter, counter + 1)
    if running_mean is None or running_var is None:
        return
    share: Any = momentum
    if momentum is None:
        assert counter is not None
        share = counter.to(moments.dtype).reciprocal()
    if not isinstance(positions, Tensor):
        # Its value may be known only when the graph runs.
        positions = moments.new_full((), positions, dtype=torch.int64)
    for row, buffer in enumerate((running_mean, running_var)):
        moved = (1 - share) * buffer.to(moments.dtype) + share * moments[row]
        # A mean takes one position, and a variance two.
        _assign(buffer, moved.to(buffer.dtype).where(positions > row, buffer))
