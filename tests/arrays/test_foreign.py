"""Other libraries' arrays in host memory, lazy ones, and copies of those that the machine cannot address."""

import re
import tracemalloc

import ferrostat
import ferrostat.numpy as fs
import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided, sliding_window_view

from .calls import CALLS, OnlyDLPack, matrix


def with_peak(call):
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_every_operation_has_a_call():
    operations = {name for name in fs.__all__ if name.islower() and not name.endswith("threads")}
    assert operations == set(CALLS)


@pytest.mark.parametrize("name", CALLS)
def test_every_operation_takes_dlpack_and_any_byte_order(name):
    x = matrix(name)[::-1]
    for given in (OnlyDLPack(x), x.astype(">f4")):
        np.testing.assert_allclose(CALLS[name](fs, given), CALLS[name](fs, x), 1e-5, 1e-5)


def test_dlpack_copies_nothing():
    class AlsoDispatching(OnlyDLPack):
        def __array_function__(self, *arguments):
            return NotImplemented

        def __array__(self, dtype=None, copy=None):
            return self.array.copy()

    x = np.arange(1e6)[::2]
    x.flags.writeable = np.lib.NumpyVersion(np.__version__) < "2.1.0"
    for kind in (OnlyDLPack, AlsoDispatching):
        result, peak = with_peak(lambda kind=kind: fs.quantile(kind(x), kind(np.array([0.5]))))
        assert result == [np.median(x)] and peak < x.nbytes / 20


def test_only_numpys_own_arrays_are_written():
    with pytest.raises(TypeError, match=r"out must be .* pass numpy\.from_dlpack"):
        fs.median(np.eye(3), 0, OnlyDLPack(np.empty(3)))


def test_pytorch_tensors():
    torch = pytest.importorskip("torch")
    halves = torch.tensor([[1, 8, 2, 4], [3, 3, 9, 5]], dtype=torch.bfloat16).T
    result = fs.median(halves, 0)
    assert result.dtype == ml_dtypes.bfloat16 and result.tolist() == [3, 4]
    with pytest.raises(TypeError, match="resolve_neg"):
        fs.median(torch.full((3,), 2j).conj().imag)
    with pytest.raises(RuntimeError, match="detach"):
        fs.median(torch.ones(3, requires_grad=True))
    with pytest.warns(UserWarning, match="prototype"):
        masked = torch.masked.masked_tensor(torch.ones(4), torch.ones(4, dtype=torch.bool))
    with pytest.raises(TypeError, match="MaskedTensor, which only its own operators can read"):
        fs.median(masked)
    for without_memory in (torch.ones(3, device="meta"), torch.eye(3).to_sparse()):
        with pytest.raises(TypeError, match=r"meta|Sparse"):
            fs.median(without_memory)


@pytest.mark.parametrize("name", CALLS)
def test_a_gpu_array_is_not_fetched(name):
    class Fetching:
        def __array__(self, dtype=None, copy=None):
            pytest.fail("it was fetched")

    protocols = {"__dlpack_device__": lambda self: (2, 0), "__cuda_array_interface__": {}}
    for protocol, answer in protocols.items():
        with pytest.raises(TypeError, match=r"on a GPU; give it to ferrostat\.cupy"):
            CALLS[name](fs, type("OnGpu", (Fetching,), {protocol: answer})())


def test_lazy_arrays_are_refused_unloaded():
    dask, xarray = pytest.importorskip("dask.array"), pytest.importorskip("xarray")
    lazy = dask.zeros((6, 500)).map_blocks(lambda block: pytest.fail("it was loaded"), meta=np.empty((0, 0)))
    for given in (lazy, xarray.DataArray(lazy), xarray.Variable(("i", "j"), lazy), [lazy]):
        for call in CALLS.values():
            with pytest.raises(TypeError, match=r"is a lazy array .*map_blocks"):
                call(fs, given)
    with pytest.raises(TypeError, match=r"^q is a lazy array"):
        fs.quantile([1], lazy)


def test_the_recipe_for_a_lazy_array_works():
    dask, xarray = pytest.importorskip("dask.array"), pytest.importorskip("xarray")
    x = matrix("median")
    lazy = dask.from_array(x, (2, 100))
    for a, axis in ((lazy, 0), (xarray.DataArray(lazy), 1)):
        with pytest.raises(TypeError) as error:
            fs.median(a, axis)
        (recipe,) = re.findall("`(.*)`", str(error.value))
        result = eval(recipe, {"a": a, "axis": axis, "ferrostat": ferrostat})
        assert result.dtype == x.dtype
        np.testing.assert_array_equal(result.compute(), np.median(x, axis))
    assert fs.median(xarray.DataArray(x)) == np.median(x)


VIEWS = {
    "windows": lambda a: sliding_window_view(a, (9, 9)),
    "stepped and dilated windows": lambda a: sliding_window_view(a, (25, 25))[::2, ::2, ::3, ::3],
    "windows of a flipped crop": lambda a: sliding_window_view(a[::-1, 5:60].T, (9, 9)),
    "broadcast": lambda a: np.broadcast_to(a[:, None, ::-1, None], (120, 9, 150, 9)),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(
    "layout", [[("value", ">f8")], [("tag", "u1"), ("value", "f8")]], ids=["big", "packed"]
)
def test_no_more_is_copied_than_lies_under_a_view(view, layout):
    values, image = np.random.default_rng(0).random((120, 150)), np.zeros((120, 150), layout)["value"]
    image[...] = values
    result, peak = with_peak(lambda: fs.median(VIEWS[view](image), (1, 2, 3)))
    np.testing.assert_array_equal(result, np.median(VIEWS[view](values), (1, 2, 3)))
    assert peak < (values[:, 5:60] if "crop" in view else values).nbytes + 20_000


def test_windows_over_times_are_not_expanded():
    times = np.random.default_rng(0).integers(0, 1 << 40, 3000).astype(">m8[s]")
    windows = sliding_window_view(times[::-1], 500)
    result, peak = with_peak(lambda: fs.median(windows, 1))
    np.testing.assert_array_equal(result, np.median(windows.astype("m8[s]"), 1))
    assert peak < windows.nbytes / 10


def test_any_strides_are_copied_rightly():
    random = np.random.default_rng(0)
    middle = random.integers(0, 256, 1 << 14, np.uint8).view(">u4")[1 << 11 :]
    for _ in range(300):
        shape = random.integers(0 if random.random() < 0.1 else 1, 6, random.integers(5))
        x = as_strided(middle, shape, random.integers(-12, 13, len(shape)) * random.choice([1, 4, 20]))
        np.testing.assert_array_equal(fs.rank_filter(x[None], 0, 1), x[None])


def test_a_saved_mask_is_not_expanded():
    x = np.zeros((500, 1, 500), np.float16)
    mask = np.broadcast_to(np.arange(500) < 400, (500, 500))
    out = np.empty_like(x)
    assert (
        with_peak(lambda: fs.batch_norm(x, training=True, mask=mask, out=out, return_saved=True))[1] < 50_000
    )
