"""Top-k and the median family: results, options, errors and gradients."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import ferrostat.torch as ft
import numpy as np
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close
from torch_support import FLOATS, INTEGERS, INTERPOLATIONS, assert_same, freed, stable_order, tied

INF, NAN = math.inf, math.nan
VIEWS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.permute(2, 0, 1),
    "cropped": lambda x: x[1:, ::2, 1:-1],
    "expanded": lambda x: x[:, :1].expand(-1, 5, -1),
    "windows": lambda x: x[0].unfold(1, 5, 2),
}
CALLS = {
    "topk": lambda m, x: m.topk(x, 3, 1),
    "smallest": lambda m, x: m.topk(x, 2, 0, False),
    "kthvalue": lambda m, x: m.kthvalue(x, 2, 1),
    "median": lambda m, x: m.median(x, 0, True),
    "whole median": lambda m, x: m.median(x),
    "nanmedian": lambda m, x: m.nanmedian(x, -1),
    "quantile": lambda m, x: m.quantile(x, 0.3),
    "quantiles": lambda m, x: m.quantile(x, torch.tensor([0, 0.45, 1]).to(x.device, x.dtype), 1, True),
    "nanquantile": lambda m, x: m.nanquantile(x, 0.6, 0),
}


def first(result):
    return result[0] if isinstance(result, tuple) else result


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
def test_every_type_gives_the_stable_sorts_answer(device, dtype):
    x = tied((5, 41), dtype, device)
    wide = x.cpu().double()
    for largest in (True, False):
        values, indices = ft.topk(x, 7, largest=largest)
        assert values.dtype == dtype
        assert_same(indices, stable_order(x, 1, largest)[:, :7])
        assert_same(values.cpu().double(), wide.gather(1, indices.cpu()))
    for rank, (values, indices) in ((20, ft.median(x, 1)), (3, ft.kthvalue(x, 4))):
        expected = wide.sort().values[:, rank]
        assert_same(values.cpu().double(), expected)
        assert_same(indices, (wide == expected[:, None]).int().argmax(1))
    assert_same(ft.median(x).cpu().double(), wide.median())
    expected = torch.from_numpy(np.quantile(wide.numpy(), 0.3125, axis=1))
    assert_same(ft.quantile(x, 0.3125, 1), expected.to(dtype if dtype in FLOATS else torch.float64))


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "n", "k", "dtype"),
    [
        (70, 1_000_003, 50, torch.float32),
        (264, 1_100_001, 400, torch.float32),
        (9, 8_000_001, 100, torch.float32),
        (5, 7_000_001, 60, torch.float64),
        (20, 2_000_001, 700, torch.bfloat16),
    ],
)
def test_topk_of_a_large_input(rows, n, k, dtype):
    """Its chunks are longer than those of the same rows in a small one."""
    x = torch.randn(rows, n, dtype=dtype, device="cuda", generator=torch.Generator("cuda").manual_seed(n))
    want = torch.stack([row.argsort(descending=True, stable=True)[:k].clone() for row in x])
    assert_close(tuple(ft.topk(x, k)), (x.gather(1, want), want), rtol=0, atol=0)


@pytest.mark.parametrize("view", VIEWS)
def test_views_agree_with_pytorch(device, view):
    x = VIEWS[view](torch.randn(6, 9, 11, device=device))
    for call in CALLS.values():
        ours, stock = call(ft, x), call(torch, x)
        assert type(ours) is type(stock)
        assert_close(first(ours), first(stock))
        assert first(ours).is_contiguous()


def test_more_dimensions_than_the_library_takes(device):
    x = torch.randn(3, 4, 1, 2, 1, 2, 1, 1, 2, 3, device=device).transpose(3, 9)
    for call in CALLS.values():
        assert_close(call(ft, x), call(torch, x))
    lengths = torch.full_like(x[:, 0], 2, dtype=torch.int64)
    assert_same(ft.topk(x, 2, 1, lengths=lengths), torch.topk(x[:, :2], 2, 1))


def test_a_lazily_negated_view(device):
    x = torch.randn(4, 5, dtype=torch.complex64, device=device).conj().imag
    assert x.is_neg()
    for call in CALLS.values():
        assert_close(call(ft, x), call(torch, x.resolve_neg()))


def test_scalars_and_empty_tensors(device):
    scalar, empty = torch.tensor(2.0), torch.empty(0, 3)
    for call in (
        lambda m, scalar, empty: m.topk(scalar, 1),
        lambda m, scalar, empty: m.median(scalar),
        lambda m, scalar, empty: m.median(scalar, 0, True),
        lambda m, scalar, empty: m.kthvalue(scalar, 1, -1, True),
        lambda m, scalar, empty: m.quantile(scalar, 0.5, 0, True),
        lambda m, scalar, empty: m.quantile(scalar, scalar.new_tensor([0.1, 0.2])),
        lambda m, scalar, empty: m.quantile(scalar, empty[:, 0]),
        lambda m, scalar, empty: m.topk(empty, 0, 0),
        lambda m, scalar, empty: m.topk(empty, 2, 1),
        lambda m, scalar, empty: m.median(empty),
        lambda m, scalar, empty: m.nanmedian(empty, 1),
        lambda m, scalar, empty: m.kthvalue(empty, 1, 1, True),
    ):
        assert_same(call(ft, scalar.to(device), empty.to(device)), call(torch, scalar, empty))


def test_meta_tensors_get_shapes():
    x = torch.empty(4, 5, device="meta")
    for call in CALLS.values():
        result = first(call(ft, x))
        assert result.is_meta
        assert result.shape == first(call(torch, torch.zeros(4, 5))).shape


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_lengths_are_clamped_and_short_rows_padded(device, dtype):
    x = torch.tensor([[1.0, 5, 3, 9]] * 4, device=device, requires_grad=True)
    lengths = torch.tensor([-2, 0, 1, 0, 3, 0, 99, 0], dtype=dtype, device=device)[::2]
    values, indices = ft.topk(x, 2, lengths=lengths)
    assert values.tolist() == [[0, 0], [1, 0], [5, 3], [9, 5]]
    assert indices.tolist() == [[-1, -1], [0, -1], [1, 2], [3, 1]]
    values.backward(torch.tensor([[INF, 1], [2, NAN], [3, 4], [5, 6]], device=device))
    assert x.grad.tolist() == [[0, 0, 0, 0], [2, 0, 0, 0], [0, 3, 4, 0], [0, 6, 0, 5]]


def test_lengths_broadcast(device):
    x = torch.randn(2, 9, 3, device=device)
    found = ft.topk(x, 2, 1, lengths=torch.tensor([[4], [7]], device=device)).indices
    assert_same(found, torch.stack([x[0, :4].topk(2, 0).indices, x[1, :7].topk(2, 0).indices]))
    for lengths in (torch.tensor([4, 9, 7], device=device), torch.tensor(4, device=device)):
        assert_same(
            ft.topk(x, 2, 1, lengths=lengths), ft.topk(x, 2, 1, lengths=lengths.repeat(2, 1).expand(2, 3))
        )


def test_topk_options(device):
    x = tied((4, 50), device=device)
    values, indices = ft.topk(x, 9, by_magnitude=True)
    assert_same(indices, stable_order(x.abs(), 1, True)[:, :9])
    assert_same(values, x.gather(1, indices))
    values, indices = ft.topk(x, 9)
    assert_same(ft.topk(x, 9, sorted=False).indices.sort().values, indices.sort().values)
    assert_same(ft.topk(x, 9, index_dtype=torch.int32).indices, indices.int())
    assert_same(tuple(ft.topk(x, 9, return_values=False)), (None, indices))
    assert_same(tuple(ft.topk(x, 9, return_indices=False)), (values, None))
    assert_same(ft.topk(x, np.int64(9), torch.tensor(1)).indices, indices)


def test_hard_inputs(device):
    def tensor(*values, dtype=torch.float32):
        return torch.tensor(values, dtype=dtype, device=device)

    assert ft.topk(tensor(0.5, -INF, -INF, -INF, -INF), 3).indices.tolist() == [0, 1, 2]
    signed_nans = torch.arange(129.0, device=device)
    signed_nans.view(torch.int32)[:6] = -1
    assert ft.nanquantile(signed_nans, tensor(0, 0.5, 1)).tolist() == [6, 67, 128]
    assert ft.nanmedian(tensor(INF, NAN)) == INF
    assert ft.quantile(tensor(1, 2, 3, NAN), 0).isnan()
    assert ft.quantile(tensor(0, INF), tensor(0, 0.4, 0.6, 1)).tolist() == [0, INF, INF, INF]
    assert ft.quantile(tensor(60000, 60000, dtype=torch.float16), 0.5, interpolation="midpoint") == 60000
    values, indices = ft.topk(tensor(-0.0, 0.0, -1, -0.0, 0.0), 3)
    assert (indices.tolist(), values.signbit().tolist()) == ([0, 1, 3], [True, False, True])
    assert_same(tuple(ft.kthvalue(tensor(0, -1, 1, -2, 2)[::2], 2)), (torch.tensor(1.0), torch.tensor(1)))
    assert ft.quantile(tensor(1, 2, NAN)[:2], 1) == 2


def test_a_quantile_past_pytorchs_size_limit(device):
    x = torch.rand((1 << 24) + 1, device=device)
    assert ft.quantile(x, 0.7).item() == np.float32(np.quantile(x.cpu().double().numpy(), 0.7))


@pytest.mark.gpu
def test_a_q_on_the_gpu_outside_the_range_gives_nan():
    x = torch.arange(5.0, device="cuda", requires_grad=True)
    values = ft.quantile(x, torch.tensor([0.5, 1.5], device="cuda"))
    assert_same(values, torch.tensor([2, NAN]))
    values[0].backward()
    assert x.grad.tolist() == [0, 0, 1, 0, 0]


REFUSED_BY_BOTH = [
    lambda m, x: m.topk(x, 5),
    lambda m, x: m.topk(x, -1),
    lambda m, x: m.topk(x, 1, 2),
    lambda m, x: m.topk(x, 1.0),
    lambda m, x: m.topk(x, True),
    lambda m, x: m.topk(x, x.new_ones(())),
    lambda m, x: m.topk(x, x.new_ones(2).long()),
    lambda m, x: m.topk(x, 1, largest=None),
    lambda m, x: m.topk(x, 1, sorted=1),
    lambda m, x: m.topk(x, 1, 0, np.True_),
    lambda m, x: m.kthvalue(x, 1, 0, None),
    lambda m, x: m.median(x, 0, 1),
    lambda m, x: m.nanquantile(x, 0.5, 0, "yes"),
    lambda m, x: m.topk([1.0], 1),
    lambda m, x: m.topk(x, 1, out=(x.new_empty(0, dtype=torch.float64), x.new_empty(0, dtype=torch.int64))),
    lambda m, x: m.topk(x.requires_grad_(), 1, out=(x.new_empty(0), x.new_empty(0, dtype=torch.int64))),
    lambda m, x: m.topk(x, 1, out=x.new_empty(0)),
    lambda m, x: m.kthvalue(x, 0),
    lambda m, x: m.kthvalue(x, 5),
    lambda m, x: m.kthvalue(x[:0], 1, 0),
    lambda m, x: m.median(x[:0], 0),
    lambda m, x: m.median(x, -3),
    lambda m, x: m.median(x, keepdim=True),
    lambda m, x: m.median(x.bool()),
    lambda m, x: m.quantile(x[:0], 0.5),
    lambda m, x: m.quantile(x, 1.5),
    lambda m, x: m.quantile(x, NAN),
    lambda m, x: m.quantile(x, [0.5]),
    lambda m, x: m.quantile(x, x),
    lambda m, x: m.quantile(x, x.new_tensor(0.5).double()),
    lambda m, x: m.quantile(x.cpu(), torch.tensor([0.5, 1.5])),
    lambda m, x: m.quantile(x, 0.5, 2),
    lambda m, x: m.nanquantile(x, 0.5, interpolation="cubic"),
]


@pytest.mark.parametrize("call", REFUSED_BY_BOTH)
def test_errors_have_pytorchs_types(device, call, calls):
    with pytest.raises((RuntimeError, IndexError, TypeError)) as stock:
        call(torch, torch.rand(3, 4))
    x = torch.rand(3, 4, device=device)
    with pytest.raises(stock.type):
        call(ft, x)
    assert_same(ft.median(x), x.median())


def test_bad_additions_are_named(device, calls):
    x, lengths = torch.rand(3, 4, device=device), torch.ones(3, dtype=torch.int64, device=device)
    for options, kind, message in (
        ({"lengths": lengths[:2]}, RuntimeError, r"lengths of shape \(2,\) does not broadcast to \(3,\)"),
        ({"lengths": lengths.float()}, RuntimeError, "lengths must be torch.int64 or torch.int32"),
        ({"lengths": lengths.to("meta")}, RuntimeError, "same device"),
        ({"lengths": [1, 1, 1]}, TypeError, "'lengths' must be Tensor"),
        ({"by_magnitude": None}, TypeError, "'by_magnitude' must be bool, not NoneType"),
        ({"return_values": 0}, TypeError, "'return_values' must be bool, not int"),
        ({"return_indices": 0}, TypeError, "'return_indices' must be bool, not int"),
        ({"index_dtype": torch.int16}, RuntimeError, "index_dtype"),
        ({"return_values": False, "return_indices": False}, ValueError, "values or indices"),
    ):
        with pytest.raises(kind, match=message):
            ft.topk(x, 1, **options)
    with pytest.raises(NotImplementedError, match="complex64"):
        ft.topk(x.to(torch.complex64), 1)
    with pytest.raises(NotImplementedError, match="Sparse"):
        ft.topk(x.to_sparse(), 1)
    assert calls() == []


@pytest.mark.gpu
def test_tensors_on_different_devices():
    x = torch.rand(3, 4, device="cuda")
    with pytest.raises(RuntimeError, match="lengths is on cpu"):
        ft.topk(x, 1, lengths=torch.ones(3, dtype=torch.int64))
    with pytest.raises(RuntimeError, match="q is on cpu"):
        ft.quantile(x, torch.tensor([0.5]))


def test_out(device):
    x = torch.randn(5, 8, device=device)
    for name, arguments in (("topk", (3,)), ("kthvalue", (3,)), ("median", (0,)), ("nanmedian", (1, True))):
        out = (x.new_empty(0), x.new_empty(0, dtype=torch.int64))
        result = getattr(ft, name)(x, *arguments, out=out)
        assert result.values is out[0] and result.indices is out[1]
        assert_same(result, getattr(torch, name)(x, *arguments))
    wide = x.new_zeros(5, 2)
    ft.quantile(x, 0.5, 1, out=wide[:, 1])
    assert_close(wide, torch.stack([x.new_zeros(5), x.quantile(0.5, 1)], 1))
    with pytest.warns(UserWarning, match="resized"):
        assert ft.nanquantile(x, 0.5, out=wide).shape == ()
    expected = x.topk(8)
    assert_same(ft.topk(x, 8, out=(x, torch.empty_like(expected.indices))), expected)


def test_a_refused_out_is_not_written(device: str) -> None:
    x, values = torch.rand(5, 8, device=device) + 1, torch.zeros(5, 3, device=device)
    indices = values.long()
    with torch.inference_mode():
        frozen = indices.clone()
    for target, message in (
        (indices[:1].expand(5, 3), "single memory"),
        (frozen, "inference"),
        (indices.to_sparse(), "strided"),
    ):
        with pytest.raises(RuntimeError, match=message):
            ft.topk(x, 3, out=(values, target))
        assert not values.any()


@pytest.mark.parametrize("name", CALLS)
def test_gradcheck(device, name):
    x = torch.randn(4, 5, dtype=torch.float64).to(device).requires_grad_()

    def function(x):
        return first(CALLS[name](ft, x))

    fast = device == "cuda"
    assert gradcheck(function, x, check_forward_ad=True, check_batched_grad=True, fast_mode=fast)
    assert gradgradcheck(lambda x: function(x).square(), x, check_fwd_over_rev=True, fast_mode=fast)


@pytest.mark.parametrize("interpolation", INTERPOLATIONS)
@pytest.mark.parametrize("name", ["quantile", "nanquantile"])
def test_quantile_gradients_are_pytorchs_with_nans(device, name, interpolation):
    data = torch.randn(6, 10, dtype=torch.float64)
    data[1, 3] = data[2, 0] = NAN
    gradient = torch.randn(3, 6, dtype=torch.float64)

    def gradients(module, device):
        x, q = (t.to(device).requires_grad_() for t in (data.clone(), data.new_tensor([0, 0.5, 0.8])))
        values = getattr(module, name)(x, q, 1, interpolation=interpolation)
        if name == "quantile":
            # PyTorch's gradient for q is NaN in any row with a NaN.
            return values, torch.autograd.grad(values, x, gradient.to(device))
        return values, torch.autograd.grad(values, (x, q), gradient.to(device), materialize_grads=True)

    assert_close(gradients(ft, device), gradients(torch, "cpu"), equal_nan=True, check_device=False)


def test_a_quantiles_gradient_follows_the_stable_sort(device):
    x = torch.tensor([2.0, 1, 2, 2, 2], device=device, requires_grad=True)
    ft.quantile(x, 0.5625).backward()
    assert x.grad.tolist() == [0, 0, 0.75, 0.25, 0]


def test_the_whole_median_shares_its_gradient(device):
    for name, data, expected in (
        ("median", [1, 2, 2, 2, 2, 5], [0, 0.25, 0.25, 0.25, 0.25, 0]),
        ("median", [1, NAN, 2, NAN], [0, 0.5, 0, 0.5]),
        ("nanmedian", [1, NAN, 1, 3], [0.5, 0, 0.5, 0]),
    ):
        x = torch.tensor(data, dtype=torch.float32, device=device, requires_grad=True)
        getattr(ft, name)(x).backward()
        assert x.grad.tolist() == expected
    many = torch.ones(1 << 17, dtype=torch.float16, device=device, requires_grad=True)
    (ft.median(many) * 1024).backward()
    assert many.grad.unique().tolist() == [1 / 128]


def test_gradients_without_int64_indices(device):
    x = torch.randn(3, 9, device=device, requires_grad=True)
    expected = torch.autograd.grad(x.topk(4).values.sum(), x)
    for options in ({"index_dtype": torch.int32}, {"return_indices": False}):
        assert_same(torch.autograd.grad(ft.topk(x, 4, **options).values.sum(), x), expected)
    rows = torch.vmap(lambda row: ft.topk(row, 4, return_indices=False).values)
    assert_same(torch.func.grad(lambda x: rows(x).sum())(x), expected[0])


def test_calls_from_several_threads(device):
    x, start = torch.arange(64.0, device=device).expand(8, 64), threading.Barrier(4)

    def work(length):
        lengths = torch.full((8,), length, device=device)
        start.wait()
        return torch.stack([ft.topk(x, 1, lengths=lengths).indices for _ in range(200)]).unique().tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(1, 5))) == [[0], [1], [2], [3]]


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_no_integers_have_no_median(device, dtype):
    for function in (ft.median, ft.nanmedian):
        with pytest.raises(RuntimeError, match="empty"):
            function(torch.empty(0, 3, dtype=dtype, device=device))


@pytest.mark.parametrize("transformed", [False, True])
@pytest.mark.parametrize("name", [name for name in CALLS if name != "whole median"])
def test_the_input_may_change_before_the_backward_pass(device, name, transformed):
    def loss(module, x):
        h = x * 2
        h -= first(CALLS[name](module, h)).sum()
        return h.square().sum()

    x = torch.randn(4, 5, dtype=torch.float64, device=device, requires_grad=True)
    found = torch.func.grad(loss, 1)(ft, x) if transformed else torch.autograd.grad(loss(ft, x), x)[0]
    assert_close(found, torch.autograd.grad(loss(torch, x), x)[0])


def test_q_may_change_before_the_backward_pass(device):
    x, q = torch.arange(5.0, device=device, requires_grad=True), torch.tensor(0.25, device=device)
    value = ft.quantile(x, q)
    q.fill_(1)
    assert torch.autograd.grad(value, x)[0].tolist() == [0, 1, 0, 0, 0]


@pytest.mark.parametrize("name", CALLS)
def test_forward_derivatives_nest(device, name):
    x, zero = (
        torch.randn(4, 5, dtype=torch.float64, device=device),
        torch.zeros((), dtype=torch.float64, device=device),
    )
    ours, stock = (lambda t, m=m: first(CALLS[name](m, (x + t) ** 3)).sum() for m in (ft, torch))
    expected = torch.func.jacrev(torch.func.jacrev(stock))(zero)
    assert expected != 0
    for outer in (torch.func.jacfwd, torch.func.jacrev):
        for inner in (torch.func.jacfwd, torch.func.jacrev):
            assert_close(outer(inner(ours))(zero), expected)


def test_transforms_keep_results_that_are_not_finite(device):
    for data in ([INF, INF, 1], [NAN, 1, 2], [-INF, -INF, 0]):
        x = torch.tensor(data, device=device)
        for function in (ft.median, lambda t: ft.quantile(t, 0.4), lambda t: ft.topk(t, 2).values):
            assert_same(torch.func.jvp(function, (x,), (torch.ones_like(x),))[0], function(x))


@pytest.mark.parametrize("offset", [0, 8])
def test_no_tensor_is_read_beyond_its_storage(device, offset):
    x, lengths, q = (
        torch.rand(3, 4, device=device),
        torch.ones(3, device=device).long(),
        torch.rand(2, device=device),
    )
    for call in CALLS.values():
        with pytest.raises(RuntimeError, match=r"input needs .* storage"):
            call(ft, freed(x, offset))
    with pytest.raises(RuntimeError, match=r"lengths needs .* storage"):
        ft.topk(x, 1, lengths=freed(lengths, offset))
    with pytest.raises(RuntimeError, match=r"q needs .* storage"):
        ft.quantile(x, freed(q, offset))
    with pytest.raises(RuntimeError, match="storage"):
        ft.quantile(freed(x, offset).requires_grad_(), 0.5)
    with pytest.raises(RuntimeError, match="storage"):
        ft.quantile(x, 0.5, 1, out=freed(x[:, 0], offset))


def test_running_out_of_memory_keeps_its_type(device):
    x = torch.zeros(1, 1, device=device).expand(1 << 22, 1 << 24)
    with pytest.raises(torch.OutOfMemoryError, match=r"CUDA out of memory|can't allocate memory"):
        ft.topk(x, 1 << 24)


def test_lengths_that_fit_two_ways_are_refused(device):
    with pytest.raises(RuntimeError, match=r"\(3, 1\).*\(1, 3\)"):
        ft.topk(torch.rand(3, 3, 5, device=device), 2, lengths=torch.arange(3, device=device))


@pytest.mark.parametrize("dim", [None, 0, 1])
def test_a_quantiles_gradient_saves_only_its_neighbours(device, dim):
    """Among ties it goes where a stable sort sends it."""
    x = torch.randint(5, (300, 250), generator=torch.Generator().manual_seed(0)).double().to(device)
    x.requires_grad_()
    q, saved = x.new_tensor([0, 0.3, 0.3, 0.77]), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
        values = ft.quantile(x, q, dim)
    assert sum(saved) == 4 * values.numel()
    rows = x.flatten() if dim is None else x.movedim(dim, 0)
    ordered, position = rows.sort(dim=0, stable=True).values, q * (len(rows) - 1)
    weight = position.frac().view(-1, *[1] * (rows.ndim - 1))
    want = ordered[position.floor().long()].lerp(ordered[position.ceil().long()], weight)
    assert_close(*(torch.autograd.grad(each.sum(), x)[0] for each in (values, want)))
