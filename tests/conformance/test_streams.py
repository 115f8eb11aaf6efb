"""The library as a guest: on the caller's streams and threads, and inside its graphs."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
from ferrostat import _abi

from . import isolated
from .batchnorm import BatchNorm
from .filters import MovingMedian, RankFilter
from .job import Job
from .segments import SegmentMedian, SegmentQuantile, SegmentTopK
from .selection import KthValue, Median, Quantile, TopK

# Cases whose plans keep state in the workspace, and one of each kind that does not.
CASES = [
    TopK((2, 200_000), 100),
    TopK((200_000,), 20_000),
    TopK((64, 500), 8, lengths="i32"),
    Median((400_000,), index_dtype="i64"),
    Median((9, 3000), axes=(0,), mean=True),
    KthValue((3, 70_000), 9, axes=(1,)),
    Quantile((300_000,), 3, skip_nan=True),
    Quantile((4, 5000), 5, axes=(1,), q_on_device=True),
    SegmentTopK((400_000,), (9, 300_000, 0, 20_000, 700), k=600),
    SegmentMedian((400_000,), (70_000, 1, 200_000, 3000), index_dtype="i64"),
    SegmentQuantile((30_000, 3), (5, 0, 20_000, 900, 64), q=3),
    RankFilter((60, 70), (9, 9)),
    MovingMedian((3000,), 100),
    BatchNorm((1500, 64), momentum=None),
    BatchNorm((8, 6, 784), relu=True, residual="dense"),
    BatchNorm((900, 10), cuts=(300,)),
]


@pytest.mark.parametrize("case", CASES)
def test_a_graph_replays_on_other_data(gpu_backend, case):
    job = Job(gpu_backend, case)
    graph = gpu_backend.capture(job.launch)
    job.collect(written=False)
    others = ("constant", "far") if isinstance(case, BatchNorm) else ("constant", "clustered", "all_nan")
    for seed, distribution in enumerate(("random", *others, "random")):
        job = Job(gpu_backend, case.but(data=distribution, seed=seed), reuse=job)
        graph.launch(gpu_backend.queue)
        job.verify()


@pytest.mark.parametrize("case", [SegmentTopK((300_000,), k=5), SegmentMedian((300_000,), index_dtype="i64")])
def test_a_graph_replays_on_other_segments(gpu_backend, case):
    job = Job(gpu_backend, case.but(lengths=(0,) * 4))
    graph = gpu_backend.capture(job.launch)
    for lengths in [(1, 2, 3, 4), (0, 299_000, 0, 1000), (70_000,) * 4, (30_000, 5000, 600, 0), (0,) * 4]:
        job = Job(gpu_backend, case.but(lengths=lengths), reuse=job)
        graph.launch(gpu_backend.queue)
        job.verify()


def test_a_footprint_is_read_before_the_call_returns(gpu_backend):
    job = Job(gpu_backend, RankFilter((60, 70), (9, 9), footprint=0.7, indices=True))
    graph = gpu_backend.capture(job.launch)
    job.members[...] = False
    graph.launch(gpu_backend.queue)
    job.verify()


def test_host_q_are_read_before_the_call_returns(gpu_backend):
    job = Job(gpu_backend, Quantile((3, 5000), 40, axes=(1,)))
    graph = gpu_backend.capture(job.launch)
    q = job.host_q.copy()
    job.host_q[:] = 0
    graph.launch(gpu_backend.queue)
    gpu_backend.synchronize()
    job.host_q[:] = q
    job.verify()


def capture_first(backend):
    for case in CASES:
        job = Job(backend, case)
        graph = backend.capture(job.launch)
        graph.launch(backend.queue)
        job.verify()


def test_a_first_call_can_be_captured(gpu_backend):
    isolated.run(capture_first, gpu_backend)


def test_calls_from_several_threads_at_once(backend):
    jobs = [Job(backend.fork(), case) for case in CASES]
    with ThreadPoolExecutor(len(jobs)) as pool:
        list(pool.map(Job.launch, jobs))
    for job in jobs:
        job.verify()


def test_a_busy_card(gpu_backend):
    busy = Job(gpu_backend.fork(), TopK((40, 200_000), 100))
    jobs = [Job(gpu_backend.fork(), case) for case in [*CASES, BatchNorm((1500, 64), max_sms=16)]]
    for job in jobs:
        for _ in range(10):
            busy.launch()
        job.launch()
    for job in [*jobs, busy]:
        job.verify()


def current_context():
    context = ctypes.c_void_p()
    assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)) == 0
    return context.value


@pytest.mark.parametrize("stream", ["own", 0, 1, 2], ids=["own", "null", "legacy", "per-thread"])
def test_a_thread_with_no_context(gpu_backend, stream):
    jobs = [Job(gpu_backend, case) for case in (TopK((5, 3000), 9), Median((5000,)), BatchNorm((300, 64)))]
    gpu_backend.synchronize()

    def launch():
        contexts = [current_context()]
        for call in (call for job in jobs for call in job.calls):
            assert call.status(gpu_backend.stream if stream == "own" else stream) == 0, _abi.last_error()
            contexts.append(current_context())
        return set(contexts)

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(launch).result() == {None}
        gpu_backend.runtime.deviceSynchronize()
    for job in jobs:
        job.verify()


def test_preload_leaves_the_context_alone(gpu_backend):
    gpu_backend.synchronize()
    context = current_context()
    assert _abi.library.ferrostat_preload(gpu_backend.stream) == _abi.OK, _abi.last_error()
    assert current_context() == context
    CASES[0].run(gpu_backend)
