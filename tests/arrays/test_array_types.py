"""An array whose type means more than its bytes is refused, with advice that gives the right number."""

import collections
import re

import ferrostat.numpy as fs
import numpy as np
import pytest

FRAMES = [np.ma.array([1, 2, 3, 4], mask=[0, 0, 0, 1]), np.ma.array([8, 7, 6, 5])]


class Dispatching:
    """Like pint's quantities, it is no ndarray, and NumPy hands it its functions."""

    def __array__(self, dtype=None, copy=None):
        return np.arange(4.0)

    def __array_function__(self, *arguments):
        return NotImplemented


class Variable:
    """Like a netCDF variable, it is masked once it is read."""

    def __array__(self, dtype=None, copy=None):
        return FRAMES[0]


def follow_advice(error, masked):
    (advice,) = re.findall(r"nanmedian.* its (\S+),", str(error.value))
    return eval(f"masked{advice}", {"numpy": np, "masked": masked})


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (FRAMES[0], "a is a masked array .numpy.ma.*MaskedArray"),
        (FRAMES, r"a\[0\] is a masked array"),
        (([np.arange(4), FRAMES[0]],), r"a\[0\]\[1\] is a masked array"),
        (collections.deque(FRAMES), "masked array"),
        ([1.0, np.ma.masked], r"a\[1\] .*MaskedConstant"),
        (Variable(), "MaskedArray"),
        ([Variable()], "MaskedArray"),
        (np.eye(2).view(np.matrix), "numpy.matrix"),
        (Dispatching(), "Dispatching.*numpy.asarray"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_inputs_are_refused_by_name(value, words):
    for call in (fs.median, fs.nanmedian, lambda a: fs.percentile(a, 50), lambda a: fs.topk(a, 1)):
        with pytest.raises(TypeError, match=words):
            call(value)


def test_so_is_every_other_argument():
    x, masked = np.ones((4, 4)), FRAMES[0] / 4
    calls = {
        "q": lambda: fs.quantile(x, masked),
        "out": lambda: fs.median(x, 0, out=masked),
        "lengths": lambda: fs.topk(x, 1, lengths=FRAMES[0]),
        "x": lambda: fs.batch_norm(np.ma.stack(FRAMES) / 2, training=True),
        "weight": lambda: fs.batch_norm(x, weight=masked, training=True),
        "residual": lambda: fs.batch_norm(x, residual=masked, training=True),
        "mask": lambda: fs.batch_norm(x, mask=masked > 0, training=True),
        "running_mean": lambda: fs.batch_norm(x, masked, np.ones(4), training=True),
    }
    for name, call in calls.items():
        with pytest.raises(TypeError, match=f"^{name} is a masked array"):
            call()


def test_the_advice_gives_the_right_median():
    with pytest.raises(TypeError) as error:
        fs.median(FRAMES, axis=0)
    assert fs.nanmedian([follow_advice(error, each) for each in FRAMES], 0).tolist() == [4.5, 4.5, 4.5, 5]


def test_astropy():
    units, masking = (pytest.importorskip(f"astropy.{name}") for name in ("units", "utils.masked"))
    masked = masking.Masked([1, 2, 3, 90, 91], mask=[0, 0, 0, 1, 1])
    with pytest.raises(TypeError, match="MaskedNDArray") as error:
        fs.median(masked)
    assert fs.nanmedian(follow_advice(error, masked)) == 2
    for value in ([1, 2] * units.m, [1 * units.m, 2 * units.km]):
        with pytest.raises(TypeError, match="Quantity"):
            fs.median(value)
    with pytest.raises(TypeError, match=r"q is a .*Quantity"):
        fs.quantile([1, 2], 0.5 * units.percent)


def test_plain_containers_are_taken(tmp_path):
    mapped = np.memmap(tmp_path / "values", np.float32, "w+", shape=(2, 3))
    mapped[:] = [[1, 2, 6], [3, 4, 5]]
    for value in (mapped, list(mapped), [[1, 2, np.int8(6)], np.array([3, 4, 5])], memoryview(mapped)):
        result = fs.median(value, 1)
        assert type(result) is np.ndarray and result.tolist() == [2, 4]
    assert fs.median([[7, 8, 9]], 0, out=mapped[0]).tolist() == mapped[0].tolist() == [7, 8, 9]
