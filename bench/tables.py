"""The figures of bench.measure as Markdown."""

import statistics
from collections.abc import Iterable
from typing import Any

Row = dict[str, Any]
HEADLINES = {
    "topk/headline": "top-k, 512 x 2,000,000, k = 100",
    "median/headline-10000": "median, 10,000 x 10,000",
    "bn/headline-140k/forward": "batchnorm forward, 140,000 x 256",
    "bn/headline-140k/backward": "batchnorm backward, 140,000 x 256",
}


def microseconds(value: float) -> str:
    return f"{value:,.1f}" if value < 100 else f"{value:,.0f}"


def best_peer(row: Row) -> tuple[str, float]:
    return min(row["peers"].items(), key=lambda peer: peer[1], default=("none", float("nan")))


def _table(header: list[str], lines: Iterable[list[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (header, ["---"] * len(header), *lines))


def _workload(row: Row) -> list[str]:
    peers = [f"{peer} {microseconds(us)}" for peer, us in sorted(row["peers"].items(), key=lambda p: p[1])]
    peers += [f"{peer} failed" for peer in row["peers_failed"]]
    if "failed" in row:
        return [row["name"], row["failed"], microseconds(row["floor"]), "", "", ", ".join(peers)]
    lead = best_peer(row)[1] / row["ours"]
    return [
        row["name"],
        microseconds(row["ours"]),
        microseconds(row["floor"]),
        # The floor is a time on the GPU, and says nothing about one on the wall clock.
        "" if row["name"].startswith("call/") else f"{row['ours'] / row['floor']:.2f}",
        f"**{lead:.2f}**" if lead < 1 else f"{lead:.2f}",
        ", ".join(peers),
    ]


def workloads(rows: list[Row]) -> str:
    header = ["workload", "ferrostat", "floor", "over floor", "lead over the best peer", "peers"]
    lost = [row["name"] for row in rows if "ours" in row and best_peer(row)[1] < row["ours"]]
    summary = f"A peer is faster on {len(lost)} of {len(rows)}" + (f": {', '.join(lost)}." if lost else ".")
    return f"{_table(header, map(_workload, rows))}\n{summary}\n"


def busy_stream(rows: list[Row]) -> str:
    header = ["workload", "alone", f"while {rows[0]['panel']}", "PyTorch meanwhile"]
    keys = ("ours", "beside", "torch")
    return _table(header, ([r["name"], *(r.get("failed") or microseconds(r[k]) for k in keys)] for r in rows))


def _filter(row: Row) -> list[str]:
    if "failed" in row:
        return [row["panel"], f"{row['x']:,}", row["failed"], ""]
    peers = []
    for peer, us in row["peers"].items():
        is_missed = row["ours"] > us * row.get("bars", {}).get(peer, 1)
        peers.append(f"{peer} {microseconds(us)}{' (target missed)' if is_missed else ''}")
    return [row["panel"], f"{row['x']:,}", microseconds(row["ours"]), ", ".join(peers)]


def filters(rows: list[Row]) -> str:
    return _table(["median filter", "window", "ferrostat", "peers"], map(_filter, rows))


def random_calls(rows: list[Row]) -> str:
    timed = sorted((row for row in rows if "ours" in row), key=lambda row: row["torch"] / row["ours"])
    slower = [row for row in timed if row["ours"] > 1.1 * row["torch"] + 2]
    lead = statistics.geometric_mean(row["torch"] / row["ours"] for row in timed)
    summary = (
        f"Of {len(rows)} random calls, {len(rows) - len(timed)} are wrong, and {len(slower)} take longer than 1.1 "
        f"times PyTorch's time plus 2. In the geometric mean, PyTorch takes {lead:.1f} times as long. The worst:"
    )
    worst = ([row["name"], microseconds(row["ours"]), microseconds(row["torch"])] for row in timed[:5])
    return f"{summary}\n\n{_table(['case', 'ferrostat', 'PyTorch'], worst)}"


OF_PARTS = {
    "workloads": workloads,
    "busy_stream": busy_stream,
    "random_calls": random_calls,
    "filters": filters,
    "cpu_filters": filters,
}
