"""The registered operators, and PyTorch's modes, transforms and compiler."""

import copy

import ferrostat.torch as ft
import pytest
import torch
import torch.nn.functional as F
from ferrostat import _abi
from ferrostat.torch import _ops
from torch import nn
from torch.autograd import forward_ad, grad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_support import FUSIONS, assert_near, assert_same, batch_norm_operands, present, tied

ops = torch.ops.ferrostat


def selections(m, x):
    """Every selection, from `torch` or `ferrostat.torch`."""
    q = torch.full((2,), 0.25, device=x.device, dtype=torch.promote_types(x.dtype, torch.float32))
    return (
        *m.topk(x, 1, -1, False),
        *m.kthvalue(x, 1, 0, True),
        *m.median(x, -1),
        m.median(x),
        m.nanmedian(x),
        m.quantile(x, 0.3, keepdim=True),
        m.nanquantile(x, q, 0),
    )


def total(results):
    return sum(result.square().sum() for result in results if result.is_floating_point())


def segment_samples(device):
    x, offsets = torch.randn(25, 3, device=device), torch.tensor([1, 1, 4, 12, 13, 24], device=device)
    indices = ft.segment_topk(x, 4, offsets=offsets).indices
    gradient = torch.randn(5, 4, 3, device=device, requires_grad=True)
    return [
        ("segment_topk", (x, offsets, 4, 0)),
        ("segment_median", (x, offsets, 0, 1.5)),
        ("segment_quantile", (x.int(), offsets, torch.rand(2, device=device), 0.0, 0, 0, 1)),
        ("segment_order", (torch.randint(7, (25,), device=device), 25, 7)),
        *[("segment_spread", (gradient, indices, [25, 3], repeats)) for repeats in (False, True)],
    ]


def operator_samples(device):
    operands = batch_norm_operands((4, 3, 5), device, residual=True, mask=True)
    x, weight, bias, residual, mask = (tensor.detach() for tensor in operands)
    rows, mask, image = (
        x.transpose(0, 2),
        mask.unsqueeze(1),
        torch.rand(2, 5, 6, 3, device=device).movedim(-1, 1),
    )
    lengths, q = torch.randint(0, 5, (5, 3), device=device), torch.rand(2, device=device)
    running = torch.zeros(3, device=device), torch.ones(3, device=device), torch.tensor(0, device=device)
    fused, nothing, numbers = (x, weight, bias, residual, mask), [None] * 8, (0.0, 0.1, 1e-5)
    _, saved, bits = ops.norm(*fused, *nothing[:4], 1, *numbers)
    records = ops.norm_statistics(x, mask).repeat(2, 1)
    backward = (x, weight, None, None, mask, residual, saved, bits)
    return [
        ("topk", (rows, None, 2, 0, 0)),
        ("topk", (rows, lengths, 2, -1, _abi.INDICES_I32 | _ops.WITHOUT_VALUES)),
        ("kthvalue", (rows, 2, 1, True)),
        ("median", (rows, -1, False, True)),
        ("median_of_all", (rows, False)),
        ("quantile", (rows, None, 0.3, None, True, "nearest", False)),
        ("quantile", (rows, q, 0.0, 1, False, "linear", True)),
        ("quantile_neighbours", (rows, q, 0.0, 1, True, "midpoint", False)),
        ("norm", (rows, weight, None, None, None, *running[:2], None, None, _abi.BATCHNORM_EVAL, *numbers)),
        *[
            ("norm", (view, *nothing, _abi.BATCHNORM_INSTANCE, *numbers))
            for view in (image, image[..., 1:], image.mT)
        ],
        ("norm_update", (*fused, *running, None, 1, *numbers)),
        ("norm_update", (*fused, *running, records, 4, *numbers)),
        ("norm_backward", (*backward, None, 1, 0.0, 15)),
        ("norm_backward", (*backward, None, 1, 0.0, 22)),
        ("norm_backward", (*backward, records, 1, 0.0, 9)),
        (
            "rank_filter",
            (operands[0], True, None, [3, 1, 3], [0] * 3, [0, 1, 1], False, None, 40.0, 0.5, False),
        ),
        ("rank_filter_backward", (operands[0], torch.randint(-1, x.numel(), x.shape, device=device))),
        *segment_samples(device),
        ("norm_statistics", (x, mask)),
        ("scattered", (rows[..., 0], lengths, (5, 9), 1, True)),
        ("norm_with_derivatives", (*operands[:4], mask, None, None, None, 4, 0.0, 1e-5)),
    ]


OPERATORS = sorted(
    name.removeprefix("ferrostat::")
    for name in torch._C._dispatch_get_all_op_names()
    if name.startswith("ferrostat::")
    and name
    not in (
        "ferrostat::set_max_sms",
        "ferrostat::use_twins",
        "ferrostat::node_settings",
        "ferrostat::node_buffers",
    )
)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPERATORS)
def test_opcheck(device, name):
    samples = [arguments for operator, arguments in operator_samples(device) if operator == name]
    assert samples
    for arguments in samples:
        assert set(torch.library.opcheck(getattr(ops, name).default, arguments).values()) == {"SUCCESS"}


def test_eager_calls_run_no_pytorch_operator(device):
    x, _, _, residual, mask = batch_norm_operands((4, 3, 5), device, residual=True, mask=True)
    layer = ft.BatchNorm1d(3, momentum=None, activation="relu", device=device)
    view, q, gradient = x.transpose(0, 2), torch.rand(2, device=device), torch.randn_like(x)
    lengths, mask = torch.ones(5, 3, dtype=torch.int32, device=device), mask.unsqueeze(1)
    with torch.autograd.profiler.profile() as profile:
        ft.topk(view, 2, lengths=lengths), ft.kthvalue(view, 2), ft.median(view), ft.nanmedian(view, 0)
        with torch.no_grad():
            ft.quantile(view, 0.5), ft.nanquantile(view, q, 1)
        grad(layer(x, residual=residual, mask=mask), (x, residual, *layer.parameters()), gradient)
    names = {event.name for event in profile.function_events}
    assert "ferrostat_batchnorm_backward" in names
    assert {name for name in names if name.startswith("aten::")} <= {"aten::empty_strided"}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast(device, dtype):
    stock = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(device)
    ours, x = ft.convert(copy.deepcopy(stock)), torch.randn(32, 4, device=device)
    with torch.autocast(device, dtype):
        output, expected = ours(x), stock(x)
        assert ours[1](ours[0](x), residual=x).dtype == output.dtype == expected.dtype == dtype
        assert_near([output], [expected], dtype)
        assert ft.topk(output, 2).values.dtype == ft.median(output).dtype == dtype
        assert ft.quantile(output, 0.5).dtype == (output.quantile(0.5).dtype if device == "cpu" else dtype)
    output.float().square().sum().backward()
    assert ours[1].weight.grad.dtype == torch.float32


@pytest.mark.parametrize(("reentrant", "create_graph"), [(True, False), (False, False), (False, True)])
def test_checkpointing(device, reentrant, create_graph):
    layer = ft.BatchNorm1d(4, activation="relu", device=device)
    x = torch.randn(9, 4, device=device, requires_grad=True)

    def function(x):
        return total(selections(ft, layer(x, residual=x) + x))

    loss = checkpoint(function, x, use_reentrant=reentrant)
    if reentrant:
        loss.backward()
    assert_close(
        x.grad if reentrant else grad(loss, x, create_graph=create_graph)[0], grad(function(x), x)[0]
    )


def test_inference_mode(device):
    stock, x = nn.BatchNorm1d(5, device=device), torch.randn(4, 5, device=device)
    ours = ft.convert(copy.deepcopy(stock))
    with torch.inference_mode():
        results = (*selections(ft, x), ours(x), ours.eval()(x))
        assert all(result.is_inference() for result in results)
        assert_close(results, (*selections(torch, x), stock(x), stock.eval()(x)))


def test_deterministic_mode(device):
    x, layer = tied((40, 5), device=device).requires_grad_(), ft.BatchNorm1d(5, device=device)
    torch.use_deterministic_algorithms(True)
    try:
        runs = [grad(total((*selections(ft, x), layer(x))), x)[0] for _ in range(2)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert runs[0].isfinite().all()
    assert_same(*runs)


def test_a_default_device_does_not_move_results():
    x = torch.randn(4, 5)
    with torch.device("meta"):
        results = (*selections(ft, x), ft.batch_norm(x, None, None, training=True))
    assert_close(results, (*selections(torch, x), F.batch_norm(x, None, None, training=True)))


def test_subclasses_keep_their_type(device):
    class Tagged(torch.Tensor):
        pass

    x = torch.randn(4, 5, device=device)
    results = selections(ft, x.as_subclass(Tagged))
    assert all(type(result) is Tagged for result in results)
    assert_close([result.as_subclass(torch.Tensor) for result in results], selections(torch, x))


@pytest.mark.parametrize(("shape", "in_dim"), [((3, 4, 5), 0), ((4, 5, 3), 2), ((3,), 0)])
def test_vmap_of_selections(device, shape, in_dim, calls):
    x = torch.randn(shape, device=device)
    results = torch.vmap(lambda one: selections(ft, one), in_dim)(x)
    assert len(calls()) == 7
    expected = [
        torch.stack(parts) for parts in zip(*(selections(torch, t) for t in x.unbind(in_dim)), strict=True)
    ]
    assert_close(results, expected)


def test_the_whole_median_shares_its_gradient_under_vmap(device):
    x = tied((2, 3, 5, 8), device=device).requires_grad_()
    expected = sum(one.median() for one in x.flatten(0, 1))
    assert_close(grad(torch.vmap(torch.vmap(ft.median))(x).sum(), x), grad(expected, x))


def test_vmap_over_lengths_and_q(device):
    x, q = torch.randn(4, 6, device=device), torch.rand(3, 2, device=device)
    lengths = torch.randint(0, 7, (3, 4), device=device)
    for function, batch in (
        (lambda one: ft.topk(x, 3, lengths=one).indices, lengths),
        (lambda one: ft.quantile(x, one, 1), q),
    ):
        assert_same(torch.vmap(function)(batch), torch.stack([function(one) for one in batch]))


def test_torch_func_on_selections(device):
    x = torch.randn(3, 4, 5, device=device)
    for transform in (
        lambda f: torch.vmap(torch.func.grad(f)),
        lambda f: torch.func.grad(lambda batch: torch.vmap(f)(batch).sum()),
        lambda f: lambda batch: torch.func.hessian(f)(batch[0]),
    ):
        ours = transform(lambda one: total(selections(ft, one)))(x)
        assert_close(ours, transform(lambda one: total(selections(torch, one)))(x))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("activation", "residual", "mask"), FUSIONS)
def test_vmap_of_batch_norm(device, activation, residual, mask, training):
    samples = [batch_norm_operands((6, 4, 3), device, torch.float64, residual, mask) for _ in range(3)]
    batch = [None if parts[0] is None else torch.stack(parts, -1) for parts in zip(*samples, strict=True)]
    running = torch.rand(2, 4, 3, device=device, dtype=torch.float64)
    looped = running.clone()

    def function(x, weight, bias, skip, valid, mean, variance):
        options = {"activation": activation, "residual": skip, "mask": valid}
        return ft.batch_norm(x, mean, variance, weight, bias, training, **options)

    in_dims = (*(None if tensor is None else -1 for tensor in batch), 1, 1)
    output = torch.vmap(function, in_dims)(*batch, *running)
    expected = torch.stack([function(*sample, *looped[:, :, i]) for i, sample in enumerate(samples)])
    leaves, gradient = present(*(t for sample in samples for t in sample[:4])), torch.randn_like(output)
    assert_close((output, running), (expected, looped))
    assert_close(grad(output, leaves, gradient), grad(expected, leaves, gradient))


def test_vmap_refuses_to_update_shared_buffers(device):
    layer, x = ft.BatchNorm1d(4, device=device), torch.randn(3, 6, 4, device=device)
    with pytest.raises(RuntimeError, match="not batched"):
        torch.vmap(layer)(x)
    assert layer.num_batches_tracked == 0
    assert_close(torch.vmap(layer.eval())(x), torch.stack([layer(one) for one in x]))


def test_an_ensemble_under_vmap(device):
    layers, x = (
        [ft.BatchNorm1d(4, momentum=None, device=device) for _ in range(3)],
        torch.randn(3, 6, 4).to(device),
    )
    state = torch.func.stack_module_state(layers)
    output = torch.vmap(lambda state, one: torch.func.functional_call(layers[0], state, one))(state, x)
    assert_close(output, torch.stack([layer(one) for layer, one in zip(layers, x, strict=True)]))
    assert_close(state[1], torch.func.stack_module_state(layers)[1])


def test_no_grad_holds_at_every_level(device):
    def function(x):
        with torch.no_grad():
            scale = ft.median(x)
        return (scale * x).sum()

    assert not torch.func.jacrev(torch.func.grad(function))(torch.randn(5, device=device)).any()


def test_torch_func_on_batch_norm(device):
    x, weight, bias, residual, _ = batch_norm_operands((5, 3), device, torch.float64, residual=True)

    def ours(x):
        return ft.batch_norm(x, None, None, weight, bias, True, activation="relu", residual=residual)

    def stock(x):
        return (F.batch_norm(x, None, None, weight, bias, True) + residual).relu()

    expected = torch.autograd.functional.jacobian(stock, x)
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        assert_close(jacobian(ours)(x), expected)
        with torch.no_grad():
            assert_close(jacobian(ours)(x), expected)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.plain, self.fused = ft.BatchNorm2d(4), ft.BatchNorm2d(4, momentum=None, activation="relu")

    def forward(self, x, mask):
        rows = self.fused(self.plain(x).sin(), residual=x, mask=mask).flatten(1) + x.flatten(1)
        return total((*selections(ft, rows), ft.topk(rows, rows.shape[0], by_magnitude=True).values))


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "dynamic"), [("inductor", False), ("aot_eager", True)])
def test_compile(device, backend, dynamic, calls):
    torch.compiler.reset()
    eager = Block().to(device, torch.float64)
    model = copy.deepcopy(eager)
    compiled = torch.compile(model, fullgraph=True, backend=backend, dynamic=dynamic)
    for rows in (6, 7 if dynamic else 6):
        x, _, _, _, mask = batch_norm_operands((rows, 4, 3, 5), device, torch.float64, mask=True)
        x, results = x.contiguous(memory_format=torch.channels_last), []
        for run, owner in ((eager, eager), (compiled, model)):
            calls()
            loss = run(x, mask)
            results.append((loss, grad(loss, (x, *owner.parameters())), owner.state_dict()))
        assert_close(*results)
        made = calls()
        assert made.count("batchnorm_forward") == made.count("batchnorm_backward") == 2
        assert {"topk", "median", "kthvalue", "quantile"} <= set(made)


@pytest.mark.slow
def test_transforms_inside_compile_and_functionalize():
    def loss(x):
        return total(selections(ft, ft.batch_norm(x, None, None, training=True, residual=x)))

    torch.compiler.reset()
    x, per_sample = torch.randn(3, 6, 4, dtype=torch.float64), torch.vmap(torch.func.grad(loss))
    assert_close(torch.compile(per_sample, fullgraph=True, backend="aot_eager")(x), per_sample(x))

    def tangent(x):
        return torch.func.jvp(lambda one: loss(one) + one.sum(), (x,), (x.cos(),))[1]

    assert_close(torch.compile(tangent, fullgraph=True, backend="aot_eager")(x), tangent(x))
    assert_close(torch.func.functionalize(loss)(x), loss(x))


@pytest.mark.slow
def test_a_dual_level_inside_compile():
    def tangent(x):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, x.cos())
            return forward_ad.unpack_dual(ft.median(dual) + dual.sum()).tangent

    torch.compiler.reset()
    x = torch.randn(4, 5)
    assert_close(torch.compile(tangent, fullgraph=True, backend="aot_eager")(x), tangent(x))


@pytest.mark.slow
def test_one_dynamic_graph_serves_every_row_count():
    torch.compiler.reset()
    graphs, layer = [], ft.BatchNorm1d(4, activation="relu")

    def backend(graph, _):
        graphs.append(graph)
        return graph

    compiled = torch.compile(
        lambda x: ft.topk(layer(x, residual=x), 2, 0), backend=backend, fullgraph=True, dynamic=True
    )
    for rows in (5, 9, 300):
        assert compiled(torch.randn(rows, 4)).indices.shape == (2, 4)
    assert len(graphs) == 1


@pytest.mark.slow
@pytest.mark.parametrize("compiled_autograd", [False, True])
def test_an_eager_forward_with_a_backward_inside_compile(compiled_autograd):
    torch.compiler.reset()
    layer, x = ft.BatchNorm1d(4, activation="relu"), torch.randn(9, 4, requires_grad=True)
    losses = [total(ft.topk(layer(x, residual=x), 2)) for _ in range(2)]
    with torch._dynamo.config.patch(compiled_autograd=compiled_autograd):
        torch.compile(lambda loss: loss.backward(), backend="aot_eager")(losses[0])
    assert_close(x.grad, grad(losses[1], x)[0])


@pytest.mark.slow
def test_export():
    model, (x, _, _, _, mask) = Block().eval(), batch_norm_operands((6, 4, 3, 5), "cpu", mask=True)
    # A program that was made without gradients still has them.
    exported = torch.export.export(model, (x.detach(), mask)).module()
    assert_close(*[(loss, grad(loss, x)) for loss in (exported(x, mask), model(x, mask))])


@pytest.mark.gpu
def test_cuda_graphs_and_side_streams():
    eager = ft.BatchNorm1d(64, momentum=None, activation="relu", device="cuda")
    captured, x = copy.deepcopy(eager), torch.randn(3000, 64, device="cuda")

    def step(layer):
        leaf = x.detach().requires_grad_()
        output = layer(leaf, residual=leaf)
        results = (*selections(ft, leaf), *ft.topk(leaf.flatten(), 50), output)
        gradients = grad(total(results), (leaf, *layer.parameters()))
        return [result.detach() for result in (*results, *gradients)]

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        on_side_stream = step(captured)
    torch.cuda.current_stream().wait_stream(stream)
    assert_close(on_side_stream, step(eager))
    with torch.cuda.graph(graph, stream=stream):
        replayed = step(captured)
    for fill in (x.normal_, lambda: x.fill_(1.5), lambda: x.uniform_(1, 1.25), lambda: x.fill_(torch.nan)):
        fill()
        graph.replay()
        assert_close(replayed, step(eager), equal_nan=True)
    assert captured.num_batches_tracked == eager.num_batches_tracked == 5
