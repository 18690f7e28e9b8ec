"""Draws time against recall from the JSON files of benchmarks.graphs."""

import argparse
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from benchmarks.graphs import results
from benchmarks.graphs.results import Result

COLUMNS = 3
# The axis is logarithmic in the share that is missed, so it must end short of a recall of 1.
LEAST_MISSED = 1e-4
TICKS = {0.5: "0.5", 0.1: "0.9", 0.01: "0.99", 0.001: "0.999", LEAST_MISSED: "≥ 0.9999"}


def _draw_panel(axes: Axes, graphs: list[Result], colors: dict[str, str]) -> None:
    for library, color in colors.items():
        for exact, style in [(False, "o-"), (True, "*")]:
            points = sorted(
                (max(1 - graph.scores["recall"], LEAST_MISSED), graph.seconds)
                for graph in graphs
                if graph.library == library and (graph.setting == "exact") == exact
            )
            if points:
                label, size = (f"{library}, exact", 11) if exact else (library, 4)
                axes.loglog(*zip(*points, strict=True), style, color=color, label=label, ms=size)
    axes.set_xticks(list(TICKS), list(TICKS.values()))
    axes.set_xticks([], minor=True)
    axes.set(xlim=(1, LEAST_MISSED / 2), xlabel="recall", ylabel="time, s")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set_yticks([], minor=True)
    axes.grid(alpha=0.3)
    axes.legend(frameon=False, fontsize="small")


def draw(graphs: list[Result]) -> Figure:
    """Draws a panel for each set on each device."""
    devices = list(dict.fromkeys(graph.device for graph in graphs))
    panels = sorted(dict.fromkeys(graph[:2] for graph in graphs), key=lambda p: devices.index(p[0]))
    libraries = dict.fromkeys(["jaxops", *(graph.library for graph in graphs)])
    colors = {library: f"C{i}" for i, library in enumerate(libraries)}
    rows, columns = -(-len(panels) // COLUMNS), min(len(panels), COLUMNS)
    figure = Figure(figsize=(4 * columns, 3.3 * rows), layout="constrained")
    for number, (device, data) in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, number, title=f"{data}: {device}")
        _draw_panel(axes, [graph for graph in graphs if graph[:2] == (device, data)], colors)
    return figure


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.graphs.plot", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="a later file overrides an earlier one")
    parser.add_argument("--out", type=Path, default=Path("docs/recall.png"))
    options = parser.parse_args(arguments)
    latest = {result.key: result for file in options.files for result in results.read(file)}
    graphs = [result for result in latest.values() if "recall" in result.scores]
    if not graphs:
        parser.error("the files hold no result for a graph")
    draw(graphs).savefig(options.out, dpi=90)


if __name__ == "__main__":
    main()
