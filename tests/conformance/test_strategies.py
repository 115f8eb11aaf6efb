"""Each strategy, forced by name on whatever it can serve, and so also where the plans would prefer another."""

import os
from concurrent.futures import ThreadPoolExecutor

from ferrostat import _abi

from . import emulated, isolated
from .batchnorm import BatchNorm
from .filters import MovingMedian, RankFilter
from .job import Job
from .selection import KthValue, Median, Quantile, TopK
from .weighted import WeightedQuantile

OPERATIONS = [
    [
        TopK((33, 4), 3, dtype="f16"),
        TopK((300, 61), 5, data="few"),
        TopK((700, 5), 40, axis=0, dtype="f64", smallest=True),
        TopK((2, 9001), 7, dtype="i8"),
        TopK((2, 20_001), 6000, data="nan", layout="offset"),
        TopK((90_001,), 300, dtype="bf16", data="masked", unsorted=True),
    ],
    [
        KthValue((33, 7), 3, axes=(1,), dtype="f16"),
        Median((300, 61), axes=(1,), data="few", index_dtype="i64"),
        Quantile((700, 5), 3, axes=(0,), dtype="f64", data="nan", skip_nan=True),
        Median((2, 9001), axes=(1,), dtype="u8", mean=True),
        Median((20_001, 3), axes=(0,), data="any_bits", skip_nan=True, index_dtype="i32"),
        Quantile((90_001,), 3, dtype="bf16", data="half_zero", layout="offset"),
    ],
    [
        BatchNorm((5, 3), dtype="f64"),
        BatchNorm((300, 64), dtype="bf16", relu=True, residual="dense"),
        BatchNorm((9, 10, 7, 7), mask="dense"),
        BatchNorm((3, 6, 1024), dtype="f16", training=False),
        BatchNorm((5000, 8), data="far"),
        BatchNorm((9, 16, 301), dtype="f16"),
    ],
    [
        RankFilter((20, 30), (3, 3), dtype="f16", data="nan"),
        RankFilter((5, 70), (1, 12), border="constant", indices=True),
        RankFilter((9, 11), (4, 6), footprint=0.6, dtype="f64", data="nan", skip_nan=True),
        MovingMedian((90, 3), 8, axis=0, dtype="i16"),
    ],
    [
        WeightedQuantile((9, 200), 3, data="nan", skip_nan=True),
        WeightedQuantile((300, 3), 40, axes=(0,), dtype="f64", weighing="counts", weight_dtype="u8"),
    ],
]


def refusal(job):
    """Makes the job's calls, up to one that the forced strategy cannot serve."""
    for call in job.calls:
        if status := call.status(job.backend.stream):
            assert status == _abi.ERROR_UNSUPPORTED, f"{job.case}: {_abi.last_error()}"
            return _abi.last_error()
    return None


def print_names(backend):
    for cases in OPERATIONS:
        print(refusal(Job(backend, cases[0])).partition("strategies are: ")[2])


def serve(backend):
    """Prints the operations that list the forced strategy, and have no case that it serves."""
    # One process plays all emulated cards, as its start costs more than the cases.
    cards = [emulated.Emulated(name) for name in emulated.CHOSEN] or [backend]
    for number in os.environ["OPERATIONS"].split():
        jobs = [Job(card, case) for card in cards for case in OPERATIONS[int(number)]]
        if not [job.verify() for job in jobs if not refusal(job)]:
            print(type(jobs[0].case).__name__)


def test_each_strategy(gpu_backend):
    # The library lists an operation's strategies when it is asked for one that it lacks.
    listed = isolated.run(print_names, gpu_backend, FERROSTAT_STRATEGY="unknown")
    tables = [line.split() for line in listed.splitlines()]
    assert all(tables)

    def left_by(name):
        numbers = " ".join(str(number) for number, table in enumerate(tables) if name in table)
        # With a first bracket that misses, every card runs both attempts.
        settings = {"FERROSTAT_STRATEGY": name, "FERROSTAT_FORCE_FALLBACK": "1", "OPERATIONS": numbers}
        return name, isolated.run(serve, gpu_backend, **settings).split()

    # Where the driver must compile PTX, each process takes tens of seconds.
    with ThreadPoolExecutor(min(os.cpu_count(), 8)) as pool:
        unserved = {name: left for name, left in pool.map(left_by, sorted(set(listed.split()))) if left}
    # Other cards, and the portable plan, lack what some strategies need.
    assert unserved == {} or "H100" not in emulated.CHOSEN
