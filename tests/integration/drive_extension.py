"""Checks the example extension that the command line names. A process can load only one build of it."""

import sys

import pytest
import torch
import torch.nn.functional as F

torch.ops.load_library(sys.argv[1])
ops = torch.ops.my_ops
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


def random(*shape):
    return torch.randn(shape).to(device)


def check_selection(x):
    values, indices = ops.topk(x, 5)
    expected = x.cpu().sort(stable=True, descending=True)
    assert torch.equal(values.cpu(), expected.values[..., :5])
    assert torch.equal(indices.cpu(), expected.indices[..., :5])
    assert ops.median(x).cpu() == x.cpu().median()


def check_batch_norm(x, grad):
    weight, bias, mean, variance = (random(x.shape[1]).abs() for _ in range(4))
    leaves = [t.cpu().double().requires_grad_() for t in (x, weight, bias)]
    running = [t.cpu().double() for t in (mean, variance)]
    expected = F.batch_norm(leaves[0], *running, *leaves[1:], True, 0.25, 1e-3)
    expected.backward(grad.cpu().double())
    y, saved = ops.batch_norm(x, weight, bias, mean, variance, 0.25, 1e-3)
    found = [y, mean, variance, *ops.batch_norm_backward(grad, x, weight, bias, saved)]
    for ours, reference in zip(found, [expected, *running, *(leaf.grad for leaf in leaves)], strict=True):
        torch.testing.assert_close(ours.cpu().double(), reference.detach(), rtol=1e-4, atol=1e-3)


def check_errors():
    x, three = random(8, 3), random(3)
    saved = torch.ones(2, 3, dtype=torch.float64, device=device)
    other = three.cpu() if device == "cuda" else three.to("meta")
    for words, call in {
        "k is 4": lambda: ops.topk(x, 4),
        "Bool is not supported": lambda: ops.median(x > 0),
        "weight must be contiguous": lambda: ops.batch_norm(x, random(4), three, three, three, 0.1, 0.1),
        "running_var must be contiguous": lambda: ops.batch_norm(x, three, three, three, x[:3, 0], 0.1, 0.1),
        "bias does not have the type": lambda: ops.batch_norm(x, three, three.half(), three, three, 0.1, 0.1),
        "axis is not one of": lambda: ops.batch_norm(three, three, three, three, three, 0.1, 0.1),
        "the input's shape": lambda: ops.batch_norm_backward(x[:4], x, three, three, saved),
        "is on cpu, but|neither": lambda: ops.batch_norm(x, other, three, three, three, 0.1, 0.1),
    }.items():
        with pytest.raises(RuntimeError, match=words):
            call()
        assert ops.median(x).cpu() == x.cpu().median()


def check_stream_and_allocator():
    """A replay can only follow the input if the launches were on the capturing stream."""
    x, graph = random(4_000_000), torch.cuda.CUDAGraph()
    torch.cuda.reset_peak_memory_stats()
    median = ops.median(x)
    assert torch.cuda.max_memory_allocated() > torch.cuda.memory_allocated()
    with torch.cuda.graph(graph):
        median = ops.median(x)
    x.add_(5)
    graph.replay()
    assert median.cpu() == x.cpu().median()


if device == "cuda":
    check_stream_and_allocator()
for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int8, torch.int64):
    check_selection((random(7, 300) * 20).to(dtype))
check_selection(random(300, 40)[::2].t())
check_batch_norm(random(500, 24), random(24, 500).t())
check_batch_norm(random(4, 7, 5, 6).permute(0, 3, 1, 2), random(1).expand(4, 6, 7, 5))
check_errors()
print("passed on", device)
