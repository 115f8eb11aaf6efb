"""What sorts or counts digits: many q, a quantile's neighbours, and sorted top-k with a large k."""

import pytest
from ferrostat import _abi

from . import data
from .job import Job
from .selection import INTERPOLATIONS, Quantile, TopK

CLASSES = [
    ((2900, 2), 1),  # Many rows in a block.
    ((33, 401), 0),
    ((3, 2500), 1),  # A block for each.
    ((70_001,), 0),  # Histograms.
    ((66_000, 3), 0),
]


@pytest.mark.parametrize(("shape", "axis"), CLASSES, ids=[f"{shape}-axis{axis}" for shape, axis in CLASSES])
class TestNeighbours:
    @pytest.mark.parametrize(
        "distribution", ["constant", "half_zero", "low_bits", "sorted", "nan", "all_nan"]
    )
    def test_distribution(self, backend, shape, axis, distribution):
        case = Quantile(shape, 12, axes=(axis,), data=distribution, neighbours=True)
        case.run(backend)
        if "nan" in distribution:
            case.but(skip_nan=True, q=1).run(backend)

    @pytest.mark.parametrize("dtype", ["u8", "f16", "i32", "f64"])
    def test_type(self, backend, shape, axis, dtype):
        interpolation = INTERPOLATIONS[data.DTYPES[dtype].itemsize % 5]
        options = {"dtype": dtype, "data": "any_bits", "skip_nan": True, "q_on_device": True}
        Quantile(shape, 40, interpolation, axes=(axis,), neighbours=True, **options).run(backend)


@pytest.mark.parametrize("layout", data.LAYOUTS[1:])
@pytest.mark.parametrize("shape", [(5, 3, 7), (300, 2, 230)])
def test_neighbours_count_in_row_major_order(backend, shape, layout):
    Quantile(shape, 3, axes=(0, 2), layout=layout, data="few", neighbours=True).run(backend)


@pytest.mark.parametrize("dtype", ["i8", "u64", "i64", "f32"])
@pytest.mark.parametrize(("n", "q"), [(7, 3), (301, 3), (301, 40), (70_001, 2), (70_001, 40)])
def test_elements_keep_every_bit(backend, dtype, n, q):
    options = {"dtype": dtype, "data": "any_bits", "skip_nan": True, "elements": True}
    Quantile((3, n), q, INTERPOLATIONS[1 + (n + q) % 3], axes=(1,), **options).run(backend)


@pytest.mark.parametrize(
    "case",
    [
        Quantile((5000,), 66_000),
        Quantile((66_001,), 66_000, dtype="bf16"),
        Quantile((66_001,), 30_000, dtype="bf16", q_on_device=True),
        # The workspace holds only some of these rows at a time.
        Quantile((7, 66_001), 2000, axes=(1,), dtype="f16", neighbours=True),
    ],
)
def test_more_q_than_the_workspace_holds(backend, case):
    case.run(backend)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("weights", None, "neighbours and weights"),
        ("flags", _abi.QUANTILE_ELEMENTS, "lower, higher, nearest"),
    ],
)
def test_options_that_do_not_go_together(backend, field, value, message):
    (call,) = Job(backend, Quantile((9,), 2, neighbours=True)).calls
    setattr(call.desc, field, value)
    assert call.status(backend.stream) == _abi.ERROR_INVALID_ARGUMENT
    assert message in _abi.last_error()


@pytest.mark.parametrize("dtype", ["i8", "bf16", "f32", "f64"])
@pytest.mark.parametrize(
    "case",
    [
        TopK((290, 300), 299, data="nan", lengths="i32"),
        TopK((300, 150), 280, axis=0, data="few", smallest=True),
        TopK((2, 70_001), 3000, data="any_bits", lengths="i64"),
        TopK((2, 70_001), 30_000, data="half_zero", lengths="i64", index_dtype="i32"),
        TopK((70_001, 2), 66_000, axis=0, by_magnitude=True),
    ],
)
def test_sorted_top_k(backend, case, dtype):
    case.but(dtype=dtype).run(backend)
