"""What only ferrostat.numpy does."""

import pickle
import subprocess
import sys
import tracemalloc

import ferrostat.numpy as fs
import ml_dtypes
import numpy as np
import pytest

VALUES = np.random.default_rng(0).standard_normal((7, 10))


def test_array_likes_and_scalar_results():
    result = fs.median([[1, 5], [2, 4]])
    assert type(result) is np.float64 and result == 3
    assert fs.topk(range(5), 2).values.tolist() == [4, 3]


def test_foreign_byte_order_and_alignment():
    packed = np.zeros(VALUES.shape, [("tag", "u1"), ("value", "f8")])
    packed["value"] = VALUES
    for array in (VALUES.astype(">f8"), packed["value"]):
        np.testing.assert_array_equal(fs.median(array, 0), np.median(VALUES, 0))
        np.testing.assert_array_equal(fs.median(VALUES[None], 0, out=array), VALUES)
        with pytest.raises(ValueError, match="aligned"):
            fs.batch_norm(VALUES, training=True, out=array)


def test_bfloat16():
    values = np.array([1, 8, 2, 4], ml_dtypes.bfloat16)
    assert fs.nanmedian(values) == 3 and fs.median(values).dtype == values.dtype
    assert fs.quantile(values, [0, 1]).tolist() == [1, 8]


def test_read_only_and_strided_buffers_are_refused():
    frozen = np.broadcast_to(np.zeros(10), 10)
    with pytest.raises(ValueError, match="out is read-only"):
        fs.median(VALUES, 0, out=frozen)
    with pytest.raises(ValueError, match="running_mean is read-only"):
        fs.batch_norm(VALUES, frozen, np.ones(10), training=True)
    with pytest.raises(ValueError, match="contiguous"):
        fs.batch_norm(VALUES, np.zeros(20)[::2], np.ones(10), training=True)


@pytest.mark.parametrize("name", ["x", "residual"])
def test_backward_notices_a_reused_buffer(name):
    arrays = {"x": VALUES.copy(), "residual": VALUES.copy()}
    y, saved = fs.batch_norm(**arrays, training=True, activation="silu", return_saved=True)
    arrays[name] += 1
    with pytest.raises(ValueError, match=f"^{name} has changed"):
        fs.batch_norm_backward(y, saved)


def test_lengths_of_any_integer_type_broadcast():
    assert fs.topk(VALUES, 2, lengths=np.uint8(1)).indices.tolist() == [[0, -1]] * 7
    assert np.array_equal(fs.topk(VALUES, 2, lengths=np.uint64(2**64 - 1)), fs.topk(VALUES, 2))


def test_numpys_warnings_point_at_the_caller():
    for words, call in [("All-NaN", lambda: fs.nanquantile([np.nan], 0.5)), ("empty", lambda: fs.median([]))]:
        with pytest.warns(RuntimeWarning, match=words) as caught:
            assert np.isnan(call())
        assert caught[0].filename == __file__


def test_sliding_windows_are_not_copied():
    windows = np.lib.stride_tricks.sliding_window_view(np.random.default_rng(0).random((100, 100)), (7, 7))
    tracemalloc.start()
    result = fs.median(windows, (2, 3))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(result, np.median(windows, (2, 3)))
    assert peak < 2 * result.nbytes


def test_thread_count():
    before = fs.get_num_threads()
    fs.set_num_threads(1)
    try:
        assert fs.get_num_threads() == 1 and fs.median(VALUES) == np.median(VALUES)
        with pytest.raises(ValueError, match="threads is -1"):
            fs.set_num_threads(-1)
    finally:
        fs.set_num_threads(before)


def test_functions_can_be_sent_to_other_processes():
    assert pickle.loads(pickle.dumps(fs.median))([1, 2]) == 1.5


def test_only_the_stated_names_are_public():
    assert sorted(name for name in vars(fs) if not name.startswith("_")) == fs.__all__


def test_it_imports_no_other_framework():
    program = "import sys, ferrostat.numpy; sys.exit(bool({'torch', 'cupy'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
