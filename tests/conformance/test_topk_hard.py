"""Inputs on which other libraries' top-k goes wrong."""

import numpy as np
import pytest

from .selection import TopK


@pytest.mark.parametrize(
    "case",
    [
        TopK((64, 262_144), 2048),
        *(TopK((4, 262_144), 2048, data=distribution) for distribution in ("clustered", "low_bits")),
        TopK((255_616,), 129, dtype="f16", data="masked_high", smallest=True),
        *(TopK((3, n), 40, dtype="f16", layout="padded") for n in (41, 1023, 4099, 70_001)),
        *(TopK((3, 5000), k) for k in (2049, 2500, 4999, 5000)),
        pytest.param(TopK((122_880, 1024), 32, index_dtype="i32"), marks=pytest.mark.slow),
    ],
)
def test_hard_case(backend, case):
    case.run(backend)


@pytest.mark.parametrize("capacity", [32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16_384])
def test_counts_around_a_buffer_size(backend, capacity):
    """Both k and the number of ties at the threshold are one below, at and one above a power of two."""
    n = 70_001
    places = np.random.default_rng(capacity).permutation(n)
    for count in (capacity - 1, capacity, capacity + 1):
        TopK((n,), count).run(backend)
        values = np.linspace(-2, -1, n)
        values[places[:count]] = 1
        TopK((n,), 20, values=values, seed=count).run(backend)


@pytest.mark.parametrize("rows", [107, 108, 109, 131, 132, 133, 147, 148, 149, 263, 264, 265])
def test_row_counts_around_the_multiprocessors(backend, rows):
    TopK((rows, 9001), 50, dtype="f16").run(backend)


@pytest.mark.parametrize("unsorted", [False, True])
def test_winners_that_crowd_some_stretches(backend, unsorted):
    """As a few layers' gradients do. Their tiles have from no survivors to more than there is room for."""
    n = 4_400_001
    values = np.random.default_rng(0).standard_normal(n, np.float32) * (1 + np.sin(np.arange(n) / 9e4) ** 40)
    TopK((n,), 44_000, values=values.round(2), unsorted=unsorted, layout="offset").run(backend)


@pytest.mark.parametrize(("n", "k"), [(250, 7), (1000, 15), (2048, 20), (2048, 32), (3000, 32), (4096, 45)])
def test_bound_from_the_threads_best_keys(backend, n, k):
    """Each row's best values crowd a shorter stretch, so the bound lets pass from about k to nearly all."""
    rng = np.random.default_rng(n + k)
    values = rng.standard_normal((200, n)).round(2)
    values += 9 * (np.arange(n) < np.geomspace(n, k, 200)[:, None])
    TopK(values.shape, k, values=values).run(backend)


@pytest.mark.parametrize("dtype", ["u8", "f16", "f32", "i64"])
@pytest.mark.parametrize(("n", "k"), [(2048, 150), (8190, 900), (16_384, 2048)])
def test_a_likely_bound_that_fails(backend, dtype, n, k):
    """Every thread has a few of the best values, and those are equal in some rows, so too few are within it."""
    rng = np.random.default_rng(n)
    values = rng.integers(0, 100, (20, n))
    values[:, ::16] = 120 + rng.integers(0, 1 + np.arange(20)[:, None] % 5, values[:, ::16].shape)
    TopK(values.shape, k, dtype=dtype, values=values, unsorted=True).run(backend)


def test_padding_is_not_data(backend):
    results = TopK((5,), 3, values=[0.5, *[-np.inf] * 4]).run(backend)
    assert results["indices"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("smallest", [False, True])
def test_zeros_keep_their_order_and_signs(backend, smallest):
    results = TopK((5,), 3, smallest=smallest, values=[-0.0, 0.0, -0.0, 0.0, 0.0]).run(backend)
    assert results["indices"].tolist() == [0, 1, 2]
    assert np.signbit(results["values"]).tolist() == [True, False, True]


def test_nan_of_either_sign_ranks_above_infinity(backend):
    results = TopK((4,), 3, values=[np.inf, -np.nan, 1, np.nan]).run(backend)
    assert results["indices"].tolist() == [1, 3, 0]


def test_the_lowest_integer_has_the_largest_magnitude(backend):
    results = TopK((4,), 3, dtype="i8", by_magnitude=True, values=[-127, 127, -128, 0]).run(backend)
    assert results["values"].tolist() == [-128, -127, 127]


@pytest.mark.parametrize("dtype", ["i8", "bf16", "f32", "f64"])
@pytest.mark.parametrize(("n", "k"), [(20_001, 40), (70_001, 1)])
def test_winners_at_the_edges_of_unaligned_chunks(gpu_backend, dtype, n, k):
    """Rows of odd length start at every alignment. A winner must count for its own chunk, not for a neighbour."""
    rng, values = np.random.default_rng(n), np.zeros((8, n), np.float32)
    for row in values:
        edges = rng.choice(np.arange(1024, n - 1024, 256), k + 1, replace=False)
        row[edges + rng.integers(-3, 4, k + 1)] = rng.permutation(k + 1) + 1
    TopK(values.shape, k, dtype=dtype, values=values).run(gpu_backend)


@pytest.mark.parametrize(
    ("dtype", "chunk"),
    [
        ("i8", 16),
        ("i8", 32),
        ("bf16", 32),
        ("bf16", 64),
        ("f32", 64),
        ("f32", 128),
        ("f64", 128),
        ("f64", 256),
    ],
)
def test_chunks_of_1_to_128_packets(gpu_backend, dtype, chunk):
    """A chunk is about the root of n / k long, and each length has other lanes that share it and store its key."""
    rng, k = np.random.default_rng(chunk), max(3, 20_000 // chunk**2)
    values = np.zeros((2, k * chunk**2 - 5), np.float32)
    for row in values:
        row[rng.choice(len(row), k, replace=False)] = rng.permutation(k) + 1
    TopK(values.shape, k, dtype=dtype, values=values).run(gpu_backend)


@pytest.mark.parametrize("dtype", ["bf16", "f32", "f64"])
def test_many_long_columns(gpu_backend, dtype):
    """With so many chunks, a thread writes the keys of several at once."""
    TopK((40_001, 1700), 100, axis=0, dtype=dtype, lengths="i32").run(gpu_backend)


@pytest.mark.parametrize("dtype", ["f32", "f64", "i32"])
@pytest.mark.parametrize("count", [2, 7, 32, 33])
def test_k_cuts_through_a_few_close_values(backend, dtype, count):
    """Some of them are equal, and they lie in different blocks of a cluster, or all in one thread."""
    n, better = 70_001, 2000
    rng = np.random.default_rng(count)
    steps = rng.integers(0, 4, count)
    close = {"f32": 1 + steps * 2.0**-23, "f64": 1 + steps * 2.0**-52, "i32": 2**24 + steps}[dtype]
    for places in (rng.permutation(n)[:count], np.arange(count), n - 1 - np.arange(count)):
        values = np.zeros(n)
        values[rng.choice(np.setdiff1d(np.arange(n), places), better, replace=False)] = 2**30
        values[places] = close
        for taken in {1, count // 2, count - 1}:
            TopK((n,), better + taken, dtype=dtype, values=values, unsorted=True).run(backend)


@pytest.mark.parametrize("dtype", ["f16", "f32", "f64"])
@pytest.mark.parametrize("n", [70_014, 70_016])
def test_k_cuts_through_a_few_nans_at_the_end_of_the_order(backend, dtype, n):
    """They have the same key as the padding of a thread's run."""
    values = np.random.default_rng(n).standard_normal(n)
    values[[3, 9000, 9001, 50_000, n - 1]] = np.nan
    TopK((n,), n - 2, dtype=dtype, values=values, smallest=True, unsorted=True).run(backend)
