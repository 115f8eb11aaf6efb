"""SyncBatchNorm and selection across ranks. The checks are in torch_ranks.py, and each group runs them once."""

import json
import os
import subprocess
import sys

import pytest
import torch_ranks

LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
    "OMP_NUM_THREADS": "1",
}


def group(backend, device, ranks):
    name = f"{backend}-{device}"
    marks = [pytest.mark.slow, pytest.mark.xdist_group(name), *[pytest.mark.gpu] * (device == "cuda")]
    return pytest.param((backend, device, ranks), id=name, marks=marks)


@pytest.fixture(
    scope="module", params=[group("gloo", "cpu", 3), group("gloo", "cuda", 3), group("nccl", "cuda", 1)]
)
def outcomes(request, tmp_path_factory):
    """For each rank, what became of each check, and what it printed."""
    folder, ranks = tmp_path_factory.mktemp("ranks"), range(request.param[2])
    processes = []
    try:
        for rank in ranks:
            command = [sys.executable, torch_ranks.__file__, *map(str, (*request.param, rank, folder))]
            (folder / f"{rank}.json").write_text("{}")
            with (folder / f"{rank}.log").open("w") as log:
                processes.append(subprocess.Popen(command, env=os.environ | LOOPBACK, stdout=log, stderr=log))
        for process in processes:
            process.wait(300)
    finally:
        for process in processes:
            process.kill()
    return [
        (json.loads((folder / f"{rank}.json").read_text()), (folder / f"{rank}.log").read_text())
        for rank in ranks
    ]


@pytest.mark.parametrize("name", torch_ranks.CHECKS)
def test_across_ranks(outcomes, name):
    reports = [results.get(name, f"did not run\n{log[-2000:]}") for results, log in outcomes]
    assert set(reports) == {"passed"}, "\n".join(
        f"rank {rank}: {report}" for rank, report in enumerate(reports)
    )
