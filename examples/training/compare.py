"""Trains a stock model and its `ferrostat.torch.convert` twin on the same batches, and compares them."""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import ferrostat.torch
import torch
from torch import Tensor, nn

# Rounding differs between the two, and training amplifies it a little with every step.
LOSS_TOLERANCE = 0.05
# The first steps load kernels and fill the allocator's cache.
WARM_UP_STEPS = 2


class Options(NamedTuple):
    device: str
    steps: int
    batch: int


def options(description: str | None, gpu_batch: int, cpu_batch: int) -> Options:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="train for 10 steps, not 60")
    parser.add_argument("--device", choices=["cuda", "cpu"], help="the default is cuda, if there is a GPU")
    parser.add_argument("--batch", type=int, help=f"samples in a step; on a GPU the default is {gpu_batch}")
    given = parser.parse_args()
    device = given.device or ("cuda" if torch.cuda.is_available() else "cpu")
    print(torch.cuda.get_device_name() if device == "cuda" else "CPU, at a smaller size", flush=True)
    batch = given.batch or (gpu_batch if device == "cuda" else cpu_batch)
    return Options(device, 10 if given.quick else 60, batch)


def compare(
    stock: nn.Module,
    next_batch: Callable[[], tuple[Tensor, Tensor]],
    settings: Options,
    learning_rate: float,
    autocast: bool,
) -> None:
    converted = ferrostat.torch.convert(copy.deepcopy(stock))  # The one line.
    models = (stock, converted)
    optimisers = [torch.optim.SGD(model.parameters(), learning_rate, momentum=0.9) for model in models]
    wait: Callable[[], None] = torch.get_device_module(settings.device).synchronize
    losses: list[list[float]] = [[], []]
    seconds: list[list[float]] = [[], []]
    print(f"{'step':>4} {'stock loss':>12} {'ferrostat loss':>15}")
    for step in range(settings.steps):
        inputs, labels = next_batch()
        # Taking turns to go first shares out whatever a new batch costs.
        for i in (step % 2, 1 - step % 2):
            wait()
            start = time.perf_counter()
            optimisers[i].zero_grad()
            with torch.autocast(settings.device, torch.bfloat16, enabled=autocast):
                loss = nn.functional.cross_entropy(models[i](inputs), labels)
            torch.autograd.backward(loss)
            optimisers[i].step()
            wait()
            seconds[i].append(time.perf_counter() - start)
            losses[i].append(loss.item())
        if step % (settings.steps // 10) == 0:
            print(f"{step:>4} {losses[0][-1]:>12.4f} {losses[1][-1]:>15.4f}", flush=True)
    before, after = (1e3 * statistics.median(times[WARM_UP_STEPS:]) for times in seconds)
    print(f"median step: stock {before:.2f} ms, ferrostat {after:.2f} ms ({before / after:.2f}x)")
    gaps = [abs(ours - theirs) / losses[0][0] for theirs, ours in zip(*losses, strict=True)]
    print(f"largest gap between the losses: {max(gaps):.2%} of the first loss")
    if not all(gap <= LOSS_TOLERANCE for gap in gaps):
        raise SystemExit("The converted model's loss does not follow the stock model's.")
