"""Checks and times ferrostat on the GPU, and writes each part's figures as JSON, for bench.draw."""

import argparse
import faulthandler
import importlib
import json
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PARTS = (
    "workloads",
    "topk",
    "median",
    "batchnorm",
    "batchnorm_rows",
    "busy_stream",
    "random_calls",
    "filters",
    "cpu_filters",
)
FILTER_PARTS = {"filters": ("filters", "on_gpu"), "cpu_filters": ("filters", "on_cpu")}
CPU_PEERS = {"SciPy": "scipy", "OpenCV": "cv2", "bottleneck": "bottleneck"}
# Far longer than any cell, torch.compile included. After that a kernel has hung, and the run ends.
PATIENCE_SECONDS = 120


def _workloads(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    from bench.clock import device_us
    from bench.device import eager_us, measure
    from bench.trial import Setup
    from bench.workloads import WORKLOADS

    names = [name for name in WORKLOADS if re.search(options.only, name)]
    if not names:
        sys.exit(f"no workload's name matches {options.only!r}")
    for number, name in enumerate(names, 1):
        trial = WORKLOADS[name].trial(Setup(options.peers, options.compile))
        row = {"name": name} | measure(trial, eager_us if name.startswith("call/") else device_us)
        del trial
        peers = ", ".join(
            f"{peer} {us:.1f}" for peer, us in sorted(row["peers"].items(), key=lambda p: p[1])[:2]
        )
        ours = row.get("failed") or f"{row['ours']:8.1f} us {row['ours'] / row['floor']:6.2f}x floor"
        print(f"{number:2}/{len(names)} {name:28} {ours}   {peers}", flush=True)
        yield row


def _sweep(part: str) -> Iterator[dict[str, Any]]:
    module, function = FILTER_PARTS.get(part, ("sweeps", part))
    panels = set()
    for cell in getattr(importlib.import_module(f"bench.{module}"), function)():
        if cell["panel"] not in panels:
            panels.add(cell["panel"])
            print(f"{part}: {cell['panel']}", flush=True)
        if "failed" in cell:
            print(f"  {cell}", flush=True)
        yield cell


def processor_model() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return model[1] if model else "the CPU"


def _processor() -> dict[str, str]:
    peers = {name: importlib.import_module(module).__version__ for name, module in CPU_PEERS.items()}
    return {"card": f"one thread of {processor_model()}"} | peers


def _machine() -> dict[str, str]:
    """Ends the run unless there is a GPU. The modules that measure need one as they are imported."""
    try:
        import cupy
        import torch
    except ImportError as error:
        sys.exit(f"This benchmark needs a GPU, PyTorch and CuPy: {error}. bench/cpu.py is for the CPU.")
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU, and PyTorch finds none. bench/cpu.py is for the CPU.")
    driver = cupy.cuda.runtime.driverGetVersion()
    return {
        "card": torch.cuda.get_device_name(),
        "driver": f"CUDA {driver // 1000}.{driver % 1000 // 10}",
        "PyTorch": torch.__version__,
        "CuPy": cupy.__version__,
    }


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.measure", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="by default, all")
    parser.add_argument("--only", default="", help="a regular expression on the workloads' names")
    parser.add_argument("--peers", type=Path, help="add the top-k libraries that bench/peers/build put here")
    parser.add_argument("--compile", action="store_true", help="add torch.compile to the batchnorm workloads")
    parser.add_argument("--output", type=Path, default=Path("build/bench"), help="the folder for the figures")
    options = parser.parse_args()
    machines = {part: _processor() if part == "cpu_filters" else _machine() for part in options.parts}
    for line in dict.fromkeys(", ".join(map(" ".join, machine.items())) for machine in machines.values()):
        print(line, flush=True)
    options.output.mkdir(parents=True, exist_ok=True)
    failures = 0
    for part, machine in machines.items():
        start, rows = time.perf_counter(), []
        try:
            for row in _workloads(options) if part == "workloads" else _sweep(part):
                faulthandler.dump_traceback_later(PATIENCE_SECONDS, exit=True)
                rows.append(row)
        finally:
            # What was measured before an error is kept.
            if rows:
                figures = json.dumps({"machine": machine, "rows": rows}, indent=1)
                (options.output / f"{part}.json").write_text(figures + "\n")
        wrong = sum("failed" in row for row in rows)
        failures += wrong
        print(
            f"{part}: {len(rows)} measured in {time.perf_counter() - start:.1f} s, {wrong} wrong", flush=True
        )
    faulthandler.cancel_dump_traceback_later()
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
