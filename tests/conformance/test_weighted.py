"""Weighted quantiles over every class of shape, type, layout, weight and option."""

import numpy as np
import pytest
from ferrostat import _abi

from . import data, emulated
from .job import Job
from .weighted import WEIGHINGS, WeightedQuantile

CLASSES = [
    WeightedQuantile((41, 7), 5),  # A thread for each row.
    WeightedQuantile((50, 19), 5, axes=(0,)),  # A few lanes.
    WeightedQuantile((3, 301), 5),  # A warp.
    WeightedQuantile((2, 1900), 1),  # A block.
    WeightedQuantile((2, 21_001), 1),  # A launch for each step.
    WeightedQuantile((20_003, 2), 5, axes=(0,)),
]
BAD_WEIGHTS = [-1, -5e-324, -np.inf, np.inf, np.nan, -np.nan]


@pytest.mark.parametrize("case", CLASSES)
class TestEachClass:
    def test_types(self, backend, case):
        names = list(data.DTYPES)
        for i, dtype in enumerate(names):
            options = {"data": ("any_bits", "extremes")[i % 2], "skip_nan": True, "elements": i % 3 == 0}
            case.but(dtype=dtype, weight_dtype=names[(5 * i + 3) % 12], **options).run(backend)

    def test_distributions(self, backend, case):
        for i, name in enumerate(data.DISTRIBUTIONS):
            case.but(data=name, dtype=("f32", "f64")[i % 2], skip_nan=True).run(backend)
        case.but(data="nan").run(backend)

    def test_weights(self, backend, case):
        for i, name in enumerate(WEIGHINGS):
            options = {"q_dtype": ("f64", "f32")[i % 2], "q_on_device": i % 3 == 0}
            case.but(q=(0, 1e-12, 0.1, 0.5, 0.7, 1), weighing=name, weight_dtype="f64", **options).run(
                backend
            )
        case.but(weighing="subnormal").run(backend)

    def test_layouts(self, backend, case):
        for layout, weight_layout in zip(data.LAYOUTS[1:], data.DISJOINT_LAYOUTS[::-1], strict=False):
            case.but(layout=layout, weight_layout=weight_layout).run(backend)
        case.but(shares_weights=True, layout="windows").run(backend)

    def test_many_q(self, backend, case):
        case.but(q=300, dtype="f16").run(backend)
        case.but(q=40, dtype="i64", q_on_device=True, weighing="counts").run(backend)

    def test_a_skipped_value_may_have_any_weight_that_is_not_negative(self, backend, case):
        values = np.random.default_rng(0).random(case.shape)
        weights = np.ones(case.shape)
        values[0, :2] = values[1, 0] = np.nan
        weights[0, :2], weights[1, 0] = (1e300, -np.nan), np.inf
        results = case.but(values=values, weights=weights, weight_dtype="f64", skip_nan=True).run(backend)
        assert not np.isnan(results["values"]).any()

    def test_bad_weights(self, backend, case):
        """The host refuses them, and writes nothing. A GPU gives their row NaN, and the others their result."""
        last = (slice(None), -1) if case.axes == (0,) else -1
        for i, bad in enumerate([0, *BAD_WEIGHTS]):
            weights = np.ones(case.shape)
            weights[last if bad == 0 else (-1, -1)] = bad
            options = {"dtype": "i32", "elements": True} if i % 2 else {"skip_nan": True}
            job = Job(backend, case.but(weights=weights, weight_dtype="f64", **options))
            if backend.memory == _abi.MEMORY_HOST:
                assert job.calls[0].status(None) == _abi.ERROR_INVALID_ARGUMENT
                assert "input_weights" in _abi.last_error()
                job.collect(written=False)
            else:
                job.launch()
                results = job.verify()["values"]
                assert (~(results < 2**31 - 1)).sum() == len(results)


@pytest.mark.parametrize("n", [1, 2, 8, 9, 16, 17, 33, 128, 129, 256, 257, 513, 2600, 8000, 16_384, 70_001])
def test_lengths(backend, n):
    WeightedQuantile((3, n), 4, dtype="f64", weighing="counts", weight_dtype="u8").run(backend)


@pytest.mark.parametrize("shape", [(3, 4, 5), (20, 3, 30), (150, 2, 140)], ids=str)
def test_several_axes(backend, shape):
    WeightedQuantile(shape, 3, axes=(0, 2), layout="transposed", weight_layout="cropped").run(backend)
    WeightedQuantile(shape, 3, axes=(0, 2), shares_weights=True).run(backend)
    WeightedQuantile(shape, 3, axes=(0, 1, 2), layout="reversed").run(backend)


@pytest.mark.parametrize("n", [10, 100, 1000, 20_000])
@pytest.mark.parametrize("q_dtype", ["f32", "f64"])
def test_ties_are_numpys(backend, n, q_dtype):
    """Counts give what NumPy gives. Equal weights give what ones give, whatever their sums round to."""
    rng = np.random.default_rng(0)
    values, q = rng.random(n), (np.arange(21) / 20).astype(data.DTYPES[q_dtype])
    case = WeightedQuantile((n,), tuple(q), dtype="f64", q_dtype=q_dtype, weight_dtype="f64", values=values)
    for weights, theirs in [
        (counts := rng.multinomial(2 * n, np.ones(n) / n), counts),
        (np.full(n, 0.1), np.ones(n)),
    ]:
        want = np.quantile(values, q, method="inverted_cdf", weights=theirs)
        np.testing.assert_array_equal(case.but(weights=weights).run(backend)["values"], want)


@pytest.mark.parametrize("n", [7, 301, 20_001])
def test_a_bad_q_on_the_gpu_gives_nan(gpu_backend, n):
    WeightedQuantile((2, n), (0.5, -0.1, np.nan, 1.5, -0.0), q_on_device=True).run(gpu_backend)


def test_rows_and_q_go_in_groups_that_fit_the_workspace(gpu_backend):
    if gpu_backend.name in emulated.CHOSEN:
        pytest.skip("tens of thousands of blocks take the emulation too long")
    WeightedQuantile((5, 17_000), 3000, q_on_device=True).run(gpu_backend)
    WeightedQuantile((17_000,), 70_000, dtype="f64").run(gpu_backend)


def test_threads_share_a_long_row(backend):
    WeightedQuantile((300_001,), 7, data="nan", skip_nan=True, weighing="one_heavy").run(backend)


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [
        (
            "interpolation",
            _abi.INTERPOLATION_HAZEN,
            "input_weights need FERROSTAT_INTERPOLATION_INVERTED_CDF",
        ),
        ("input_weights", None, "input_weights is null"),
        ("input_weights", 2, "input_weights (0x2) is misaligned"),
        ("input_weight_dtype", 0, "input_weight_dtype is 0"),
        ("reserved", 1, "reserved is 1"),
    ],
)
def test_bad_descriptors(backend, field, value, words):
    job = Job(backend, CLASSES[0])
    setattr(job.calls[0].desc, field, value)
    assert job.calls[0].status(backend.stream) != _abi.OK
    assert words in _abi.last_error()
    job.collect(written=False)
