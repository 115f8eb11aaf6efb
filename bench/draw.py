"""Turns the figures of bench.measure into charts and results.md. It needs no GPU."""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib import ticker
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from bench import tables
from bench.measure import FILTER_PARTS, PARTS
from bench.tables import HEADLINES, Row, best_peer, microseconds

OURS, PYTORCH, PEER, FLOOR = "#c8501e", "#4a6fa5", "#8fa9cc", "#9a9a9a"
# Each heat map's title, and the names of its axes.
HEAT_MAPS = {
    "topk": ("Top-k", "length of a row", "rows"),
    "median": ("The median family", "length of a row", "rows"),
    "batchnorm": ("Batchnorm in training", "channels", "rows"),
}


def _short(count: int) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if count >= size:
            return f"{count / size:.0f}{suffix}"
    return str(count)


def _panels(cells: list[Row]) -> dict[str, list[Row]]:
    return {cell["panel"]: [other for other in cells if other["panel"] == cell["panel"]] for cell in cells}


def headline(rows: list[Row]) -> Figure:
    figure = Figure(figsize=(10, 0.6 + 1.7 * ((len(rows) + 1) // 2)), layout="constrained")
    for place, row in enumerate(rows, 1):
        bars = {"PyTorch": (row["peers"].get("torch", np.nan), PYTORCH)}
        if (peer := best_peer(row))[0] != "torch":
            bars[f"best peer: {peer[0]}"] = (peer[1], PEER)
        bars |= {"ferrostat": (row["ours"], OURS), "memory floor": (row["floor"], FLOOR)}
        times, colours = zip(*bars.values(), strict=True)
        axes = figure.add_subplot((len(rows) + 1) // 2, 2, place)
        axes.bar_label(axes.barh(list(bars), times, color=colours), list(map(microseconds, times)), padding=3)
        axes.set_title(HEADLINES[row["name"]], loc="left", fontsize=11)
        axes.invert_yaxis()
        axes.margins(x=0.18)
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    return figure


def workloads(rows: list[Row]) -> Figure:
    figure = Figure(figsize=(9, 1.5 + 0.19 * len(rows)), layout="constrained")
    axes = figure.add_subplot()
    for label, colour, marker, times in (
        ("best peer", PEER, "o", [best_peer(row)[1] for row in rows]),
        ("PyTorch", PYTORCH, "s", [row["peers"].get("torch", np.nan) for row in rows]),
        ("ferrostat", OURS, "o", [row["ours"] for row in rows]),
    ):
        multiples = np.divide(times, [row["floor"] for row in rows])
        axes.scatter(multiples, [row["name"] for row in rows], 22, colour, marker=marker, label=label)
    axes.axvline(1, color=FLOOR)
    axes.set(xscale="log", xlabel="time over the floor", ylim=(len(rows), -1))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.tick_params(axis="y", labelsize=8)
    axes.grid(alpha=0.25)
    axes.legend(loc="lower right")
    return figure


def heat_map(cells: list[Row], x_name: str, y_name: str) -> Figure:
    panels = _panels(cells)
    height = (len(panels) + 1) // 2
    figure = Figure(figsize=(12, 0.6 + 3.2 * height), layout="constrained")
    for place, (title, panel) in enumerate(panels.items(), 1):
        xs, ys = (sorted({cell[key] for cell in panel}) for key in "xy")
        multiples = np.full((len(ys), len(xs)), np.nan)
        axes = figure.add_subplot(height, 2, place)
        for cell in panel:
            x, y = xs.index(cell["x"]), ys.index(cell["y"])
            multiples[y, x] = multiple = cell["ours"] / cell["floor"] if "ours" in cell else np.nan
            text = cell.get("failed", "").replace(" ", "\n") or f"{multiple:.{int(multiple < 10)}f}"
            axes.text(
                x, y, text, ha="center", va="center", color="white" if multiple > 8 else "black", size=9
            )
        image = axes.imshow(multiples, "YlOrRd", LogNorm(1, 20), aspect="auto", origin="lower")
        axes.set(title=title, xlabel=x_name, ylabel=y_name)
        axes.set_xticks(range(len(xs)), map(_short, xs))
        axes.set_yticks(range(len(ys)), map(_short, ys))
    bar = figure.colorbar(image, ax=figure.axes, ticks=[1, 2, 5, 10, 20], format="{x:g}x", shrink=1 / height)
    bar.ax.yaxis.set_minor_formatter(ticker.NullFormatter())
    return figure


def against_rows(cells: list[Row]) -> Figure:
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    for place, (title, panel) in enumerate(_panels(cells).items(), 1):
        axes = figure.add_subplot(1, 2, place)
        for key, label, colour in (
            ("torch", "PyTorch", PYTORCH),
            ("ours", "ferrostat", OURS),
            ("floor", "floor", FLOOR),
        ):
            times = [cell.get(key, np.nan) for cell in panel]
            axes.loglog([cell["x"] for cell in panel], times, ".-", color=colour, label=label)
        axes.set(title=f"{title}, {panel[0]['y']} channels", xlabel="rows", ylabel="microseconds")
        axes.grid(alpha=0.25)
        axes.legend()
    return figure


def against_window(cells: list[Row]) -> Figure:
    panels = _panels(cells)
    height = (len(panels) + 2) // 3
    figure = Figure(figsize=(13, 0.4 + 3.8 * height), layout="constrained")
    for place, (title, panel) in enumerate(panels.items(), 1):
        axes, sizes = figure.add_subplot(height, 3, place), [cell["x"] for cell in panel]
        lines = {"ferrostat": ([cell.get("ours", np.nan) for cell in panel], OURS)}
        peers = dict.fromkeys(peer for cell in panel for peer in cell["peers"])
        for peer, colour in zip(peers, (PYTORCH, PEER), strict=False):
            lines[peer] = ([cell["peers"].get(peer, np.nan) for cell in panel], colour)
        if "floor" in panel[0]:
            lines["floor"] = ([panel[0]["floor"]] * len(panel), FLOOR)
        for label, (times, colour) in lines.items():
            rates = np.divide(panel[0]["outputs"], times)
            is_timed = ~np.isnan(rates)
            axes.loglog(np.array(sizes)[is_timed], rates[is_timed], ".-", color=colour, label=label)
        axes.set(
            xlabel="window's length" if "line" in title else "window's side",
            ylabel="million outputs a second",
        )
        axes.set_title(title, fontsize=11)
        axes.set_xticks(sizes, map(_short, sizes), fontsize=8)
        axes.xaxis.set_minor_locator(ticker.NullLocator())
        axes.grid(alpha=0.25)
        axes.legend()
    return figure


def charts(part: str, rows: list[Row]) -> dict[str, tuple[str, Figure]]:
    """A part's charts with their titles, by the names of their files."""
    if part in HEAT_MAPS:
        title, *names = HEAT_MAPS[part]
        return {part: (f"{title}: time over the floor", heat_map(rows, *names))}
    if part == "batchnorm_rows":
        return {part: ("Batchnorm in training", against_rows(rows))}
    if part in FILTER_PARTS:
        return {part: ("Median filters", against_window(rows))}
    made = {}
    timed = [
        row for row in rows if part == "workloads" and "ours" in row and not row["name"].startswith("call/")
    ]
    if headlines := [row for row in timed if row["name"] in HEADLINES]:
        made["headline"] = ("Microseconds for one call", headline(headlines))
    return made | ({part: ("Every workload", workloads(timed))} if timed else {})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.draw", description=__doc__)
    parser.add_argument("figures", type=Path, help="the folder that bench.measure wrote")
    parser.add_argument("--output", type=Path, help="the folder for the results; by default the same")
    options = parser.parse_args()
    output = options.output or options.figures
    files = [path for part in PARTS if (path := options.figures / f"{part}.json").is_file()]
    if not files:
        parser.error(f"{options.figures} holds no figures; run bench.measure first")
    output.mkdir(parents=True, exist_ok=True)
    text, machine = ["# Results\n", "Written by `python -m bench.draw`. Times are in microseconds.\n"], None
    for file in files:
        figures = json.loads(file.read_text())
        if figures["machine"] != machine:
            machine = figures["machine"]
            text.append(
                "Measured with: " + ", ".join(f"{key} {value}" for key, value in machine.items()) + ".\n"
            )
        if table := tables.OF_PARTS.get(file.stem):
            text.append(table(figures["rows"]))
        for name, (title, figure) in charts(file.stem, figures["rows"]).items():
            figure.suptitle(f"{title} ({machine['card']})")
            figure.savefig(output / f"{name}.png", dpi=100)
            text.append(f"![{title}]({name}.png)\n")
            print(output / f"{name}.png")
    (output / "results.md").write_text("\n".join(text))
    print(output / "results.md")


if __name__ == "__main__":
    main()
