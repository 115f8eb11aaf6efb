"""The selections of ferrostat/aten.hpp, against ATen's."""

import pytest

torch = pytest.importorskip("torch")
aten = torch.ops.aten
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("bindings")]
METHODS = ("linear", "lower", "higher", "nearest", "midpoint")


def quantile(name, q, *options):
    def call(ops, x):
        overload = getattr(getattr(ops, name), "scalar" if isinstance(q, float) else "default")
        fractions = q if isinstance(q, float) else torch.tensor(q, dtype=x.dtype).to(x.device)
        if ops is aten:
            return overload(x, fractions, *options[:2], interpolation=options[2])
        return overload(x, fractions, *options)

    return call


CALLS = {
    "topk": lambda ops, x: ops.topk(x, 3, -1, True, True),
    "smallest": lambda ops, x: ops.topk(x, 2, 0, False, True),
    "kthvalue": lambda ops, x: ops.kthvalue(x, 2, -1, False),
    "kthvalue-keepdim": lambda ops, x: ops.kthvalue(x, 1, 0, True),
    "median": lambda ops, x: ops.median.default(x),
    "nanmedian": lambda ops, x: ops.nanmedian.default(x),
    "median-dim": lambda ops, x: ops.median.dim(x, -1, True),
    "nanmedian-dim": lambda ops, x: ops.nanmedian.dim(x, 0, False),
    "quantile-all": quantile("quantile", 0.3, None, True, "linear"),
    "quantile-tensor": quantile("quantile", [0.1, 0.15, 1], 0, True, "linear"),
    "nanquantile-scalar": quantile("nanquantile", 0.6, -1, False, "linear"),
    **{method: quantile("nanquantile", [0.1, 0.7], -1, False, method) for method in METHODS},
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def distinct(device, shape=(3, 2, 5), dtype=torch.float64):
    count = torch.Size(shape).numel()
    return torch.randperm(count, generator=torch.Generator().manual_seed(0)).view(shape).to(device, dtype)


def values_of(result):
    return result[0] if isinstance(result, tuple) else result


def results_of(result):
    return result if isinstance(result, tuple) else (result,)


@each_call
def test_results(bound, device, call):
    x = distinct(device, dtype=torch.float32)
    deep = distinct(device, (2, 1, 2, 1, 2, 1, 2, 1, 2, 3))
    for view in (x, x.permute(2, 1, 0), x[:, :, 1:], deep, deep.transpose(2, 4), torch._neg_view(x)):
        got, want = call(bound, view), call(aten, view)
        torch.testing.assert_close(got, want)
        assert all(each.is_contiguous() for each in results_of(got))
    x[1, 0, 2] = torch.nan
    torch.testing.assert_close(call(bound, x), call(aten, x), equal_nan=True)


@each_call
def test_the_library_does_the_work(bound, device, call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call(bound, distinct(device).requires_grad_())
    names = " ".join(event.name for event in profile.events() if event.name.startswith("aten::"))
    assert names and not any(word in names for word in ("topk", "median", "kthvalue", "quantile", "sort"))


@each_call
def test_derivatives_of_every_order_and_mode(bound, device, call):
    def function(x):
        return values_of(call(bound, x)).sin()

    x = distinct(device, (3, 4)).requires_grad_()
    assert torch.autograd.gradcheck(function, x, check_forward_ad=True, nondet_tol=1e-12)
    assert torch.autograd.gradgradcheck(function, x, check_fwd_over_rev=True, nondet_tol=1e-12)


@each_call
def test_gradients_with_nans_and_after_a_write(bound, device, call):
    """Only the median of all values depends on its input, as in ATen."""

    def gradient(ops):
        x = distinct(device).requires_grad_()
        hidden = x * 2
        hidden.detach()[1, 0, 2] = torch.nan
        values = values_of(call(ops, hidden))
        if call not in (CALLS["median"], CALLS["nanmedian"]):
            hidden -= 1
            values *= 3
        return torch.autograd.grad(values, x, distinct(device, values.shape) + 1)

    torch.testing.assert_close(gradient(bound), gradient(aten))


def test_the_gradient_of_q_and_of_ties(bound, device):
    x, q = distinct(device), torch.tensor([0.1, 0.6], dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda q: bound.quantile(x, q, 2, False, "linear"), q, check_forward_ad=True
    )
    ties = torch.ones(70_000, dtype=torch.float16, device=device, requires_grad=True)
    (gradient,) = torch.autograd.grad(bound.median(ties) * 1000, ties)
    torch.testing.assert_close(gradient, torch.full_like(ties, 1 / 70))
    assert bound.topk(ties, 3, 0, True, True)[1].tolist() == [0, 1, 2]


def test_a_quantile_is_the_same_with_a_gradient(bound, device):
    for requires_grad in (False, True):
        x = torch.tensor([0, torch.inf], device=device, requires_grad=requires_grad)
        assert bound.quantile.scalar(x, 0.6, None, False, "linear") == torch.inf
    long = torch.arange(3.0, device=device).expand(6_000_000, 3)
    assert bound.quantile.scalar(long, 0.5, None, False, "linear") == 1


def test_a_row_of_nan_stays_out_of_the_gradient_by_q(bound, device):
    x = torch.tensor([[torch.nan] * 4, [1, 2, 4, 8]], device=device)
    for function in (bound.quantile.default, bound.nanquantile.default):
        q = x.new_tensor(0.7).requires_grad_()
        function(x, q, 1, False, "linear")[1].backward()
        assert q.grad == 12


def test_out_forms(bound, device):
    x = distinct(device)
    q, values, indices = x.new_tensor([0.2, 0.9]), x.new_empty(0), x.new_empty(0, dtype=torch.int64)
    x[1, 0, 2] = torch.nan
    want = [*x.topk(2), *x.kthvalue(2), *x.median(-1), *x.nanmedian(-1), x.median(), x.nanmedian()]
    want += [function(each, -1) for function in (x.quantile, x.nanquantile) for each in (q, 0.3)]
    torch.testing.assert_close(bound.out_forms(x, q, values, indices), want, equal_nan=True)
    with pytest.raises(RuntimeError, match="dtype Long"):
        bound.out_forms(x, q, values, indices.int())
    with pytest.raises(RuntimeError, match="automatic differentiation"):
        bound.out_forms(x.requires_grad_(), q, values, indices)


def test_functorch(bound, device):
    x = torch.tensor([0.0, 1, 3], device=device)
    second = torch.func.jacfwd(torch.func.jacfwd(lambda t: bound.median((x + t) ** 3)))
    assert second(x[0]) == 6
    rows = distinct(device)
    torch.testing.assert_close(torch.vmap(lambda row: CALLS["topk"](bound, row))(rows), rows.topk(3)[:])


@each_call
def test_meta_and_fake_tensors(bound, call):
    def described(x):
        results = results_of(call(bound, x.requires_grad_()))
        (gradient,) = torch.autograd.grad(results[0].sum(), x)
        return [
            (each.shape, each.stride(), each.dtype, each.requires_grad) for each in results
        ], gradient.shape

    want = described(distinct("cpu"))
    assert described(distinct("meta")) == want
    # Not on the CPU, where ATen's quantile reads its q.
    with torch._subclasses.FakeTensorMode():
        assert described(torch.empty(3, 2, 5, dtype=torch.float64, device="meta")) == want


@each_call
def test_autocast(bound, device, call):
    def outcome(ops):
        with torch.autocast(device, torch.bfloat16):
            try:
                return call(ops, distinct(device, dtype=torch.bfloat16))
            except RuntimeError as error:
                return error.args == ("quantile() input tensor must be either float or double dtype",)

    assert outcome(bound) is not False
    torch.testing.assert_close(outcome(bound), outcome(aten))


@each_call
def test_odd_inputs_give_atens_result_or_exception(bound, device, call):
    x = distinct(device)
    for odd in (x[0, 0, 0], x[:0], x[..., :0], x[..., :1], x.int(), x.to(torch.complex64), x.to_sparse()):
        try:
            want = call(aten, odd)
        except (RuntimeError, IndexError) as error:
            with pytest.raises(type(error)) as caught:
                call(bound, odd)
            assert caught.type is type(error)
        else:
            torch.testing.assert_close(call(bound, odd), want, equal_nan=True)


def test_bad_arguments(bound, device):
    x = distinct(device)
    freed = x.clone()
    freed.untyped_storage().resize_(0)
    for exception, words, call in [
        (IndexError, "Dimension out of range", lambda: bound.topk(x, 1, 3, True, True)),
        (IndexError, "Dimension out of range", lambda: bound.quantile.scalar(x, 0.5, -4, False, "linear")),
        (RuntimeError, "out of range", lambda: bound.kthvalue(x, 0, 0, False)),
        (RuntimeError, "range", lambda: bound.quantile.scalar(x, 1.5, None, False, "linear")),
        (RuntimeError, "range", lambda: bound.quantile(x.cpu(), x.cpu()[0, 0], None, False, "linear")),
        (RuntimeError, "same dtype", lambda: bound.quantile(x, x.float()[0, 0], None, False, "linear")),
        (RuntimeError, "interpolation", lambda: bound.quantile.scalar(x, 0.5, None, False, "cubic")),
        (RuntimeError, "input is empty", lambda: bound.median(x.int()[:0])),
        (RuntimeError, "input is empty", lambda: bound.nanmedian(x.int()[:0])),
        (RuntimeError, "beyond its storage", lambda: bound.median(freed)),
    ]:
        with pytest.raises(exception, match=words):
            call()


@pytest.mark.filterwarnings("ignore:Named tensors")
def test_named_tensors_keep_their_names(bound):
    assert bound.names_left(distinct("cpu", (2, 3))) == ["row"] * 4
