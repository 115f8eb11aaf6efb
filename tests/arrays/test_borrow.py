"""Other libraries' arrays on a GPU."""

import importlib
import os
import threading
import time
import weakref

import ferrostat.numpy
import numpy as np
import pytest

from .calls import CALLS, OnlyDLPack, matrix

pytestmark = pytest.mark.gpu
# Some tens of milliseconds.
SPIN = 100_000_000


@pytest.fixture
def cupy():
    module = importlib.import_module("cupy")
    with module.cuda.Stream(non_blocking=True):
        yield module


@pytest.fixture
def fs():
    return importlib.import_module("ferrostat.cupy")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def jnp():
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if pytest.importorskip("jax").default_backend() != "gpu":
        pytest.skip("this JAX has no GPU")
    return importlib.import_module("jax.numpy")


def keep_busy(cupy, torch):
    with torch.cuda.stream(torch.cuda.ExternalStream(cupy.cuda.get_current_stream().ptr)):
        torch.cuda._sleep(SPIN)


@pytest.mark.parametrize("name", CALLS)
def test_every_operation_takes_dlpack(cupy, fs, name):
    got = CALLS[name](fs, OnlyDLPack(cupy.asarray(matrix(name))[::-1]))
    np.testing.assert_allclose(got.get(), CALLS[name](ferrostat.numpy, matrix(name)[::-1]), 1e-3, 1e-3)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_jax_arrays_are_read_in_place(cupy, fs, jnp, dtype):
    values = (np.random.default_rng(0).integers(-100, 100, (4, 1_000_001))).astype(jnp.dtype(dtype))
    x, pool = jnp.asarray(values), cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        got = fs.quantile(x, jnp.asarray(np.float32([0.5])), 1)
    assert got.get().tolist() == [np.median(values.astype(float), 1).tolist()]
    assert pool.total_bytes() < values.nbytes
    with pytest.raises(TypeError, match="out must be a cupy"):
        fs.median(x, 1, x)
    with pytest.raises(TypeError, match="on a GPU"):
        ferrostat.numpy.median(x)


def test_each_module_refuses_the_others_memory(cupy, fs, torch):
    for on_gpu in (cupy.empty(3), torch.ones(3, device="cuda")):
        with pytest.raises(TypeError, match=r"on a GPU; give it to ferrostat\.cupy"):
            ferrostat.numpy.median(on_gpu)
    for on_host in (OnlyDLPack(np.ones(3)), torch.ones(3).pin_memory()):
        with pytest.raises(TypeError, match="not a CUDA array"):
            fs.median(on_host)
        assert ferrostat.numpy.median(on_host) == 1


def test_a_tensor_on_the_default_stream(fs, torch):
    x = torch.arange(6, dtype=torch.bfloat16, device="cuda")
    assert fs.median(x[1:]).get() == 3
    with pytest.raises(TypeError, match="detach"):
        fs.median(x.requires_grad_())


def test_a_call_waits_for_the_owners_stream(cupy, fs, torch):
    x = torch.zeros(1000, dtype=torch.bfloat16, device="cuda")
    fs.median(x.fill_(1)).get()
    torch.cuda._sleep(SPIN)
    assert fs.median(x.fill_(3)).get() == 3


def test_the_owner_cannot_reuse_what_is_still_to_be_read(cupy, fs, torch):
    fs.median(torch.full((1000,), 1.0, device="cuda")).get()
    keep_busy(cupy, torch)
    result = fs.median(torch.full((1000,), 3.0, device="cuda"))
    others = [torch.full((1000,), 7.0, device="cuda") for _ in range(4)]
    assert result.get() == 3 and len(others) == 4


def test_temporaries_neither_pile_up_nor_stay(cupy, fs, torch):
    before, alive = torch.cuda.memory_allocated(), weakref.WeakSet()
    torch.cuda.reset_peak_memory_stats()
    keep_busy(cupy, torch)
    for _ in range(50):
        alive.add(x := torch.ones(1 << 20, dtype=torch.uint8, device="cuda"))
        fs.median(x)
    del x
    assert torch.cuda.max_memory_allocated() - before < 8 << 20
    for _ in range(3000):
        if not alive and torch.cuda.memory_allocated() <= before:
            return
        time.sleep(0.01)
    pytest.fail("they were never given back")


def unpooled(cupy):
    """An array whose owner calls cudaFree, which a capture in any thread forbids, and an event for that call."""
    runtime, freed = cupy.cuda.runtime, threading.Event()

    def free(address, _device):
        try:
            runtime.free(address)
        finally:
            freed.set()

    allocator = cupy.cuda.PythonFunctionAllocator(lambda size, _device: runtime.malloc(size), free)
    with cupy.cuda.using_allocator(allocator.malloc):
        return OnlyDLPack(cupy.asarray(np.arange(5.0))), freed


def test_giving_back_spares_a_capture(cupy, fs, torch):
    (foreign, freed), own, second = unpooled(cupy), cupy.asarray(np.ones(5)), cupy.empty(())
    fs.median(own).get()
    keep_busy(cupy, torch)
    first = fs.median(foreign)
    del foreign
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        try:
            assert freed.wait(60)
            fs.median(own, out=second)
        finally:
            graph = stream.end_capture()
    graph.launch()
    assert first.get() == 2 and second.get() == 1


def test_dropping_what_a_graph_kept_spares_the_next_capture(cupy, fs):
    (foreign, freed), own = unpooled(cupy), cupy.asarray(np.ones(5))
    stream, out = cupy.cuda.get_current_stream(), cupy.empty(())
    stream.begin_capture()
    try:
        fs.median(foreign, out=out)
    finally:
        graph = stream.end_capture()
    del foreign, graph
    stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
    try:
        for _ in range(3000):
            fs.median(own, out=out)
            if freed.wait(0.01):
                break
    finally:
        graph = stream.end_capture()
    graph.launch()
    assert freed.is_set() and out.get() == 1


def test_foreign_and_host_arguments_are_captured(cupy, fs, torch, jnp):
    values, stream = matrix("topk"), cupy.cuda.get_current_stream()
    tensor, lengths = torch.from_numpy(values).cuda(), [100, 200, 300, 400, 500, 9]
    stream.begin_capture(cupy.cuda.runtime.streamCaptureModeRelaxed)
    try:
        results = [fs.topk(x, 3, lengths=lengths).indices for x in (tensor, jnp.asarray(values))]
    finally:
        graph = stream.end_capture()
    torch.cuda.synchronize()
    for _ in range(8):
        cupy.asarray(np.ones(6, int))
    graph.launch()
    for result in results:
        np.testing.assert_array_equal(result.get(), ferrostat.numpy.topk(values, 3, lengths=lengths).indices)


def test_misaligned_windows_are_copied_once(cupy, fs):
    values, pool = np.random.default_rng(0).random(100_000), cupy.cuda.MemoryPool()
    packed = cupy.asarray(np.frombuffer(b"\0" + values.tobytes(), np.uint8))
    windows = cupy.ndarray((99_970, 31), float, packed.data + 1, (8, 8))[::-1]
    with cupy.cuda.using_allocator(pool.malloc):
        got = fs.median(windows, 1).get()
    np.testing.assert_array_equal(got, ferrostat.numpy.move_median(values, 31)[:29:-1])
    assert pool.total_bytes() < 8 * values.nbytes
