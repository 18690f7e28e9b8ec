"""Embeds data of known shapes with jaxops and with umap-learn, and scores and draws the results."""

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks import harness
from benchmarks.shapes import SHAPES
from examples import quality
from jaxops.sklearn import UMAP

ROWS = 4000
SEEDS = 3


def _estimators() -> dict[str, Callable[..., Any]]:
    estimators: dict[str, Callable[..., Any]] = {"jaxops": UMAP}
    if harness.installed("umap"):
        from umap import umap_

        # It warns that a seed limits it to one thread, and about each disconnected graph.
        warnings.filterwarnings("ignore", module="umap")
        estimators["umap-learn"] = umap_.UMAP
        estimators["umap-learn, newer layout"] = partial(umap_.UMAP, compatibility_layout=False)
    return estimators


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gallery.png"))
    out, estimators = parser.parse_args().out, _estimators()
    figure = Figure(figsize=(2 * len(SHAPES), 2 * len(estimators)), layout="tight")
    panels = figure.subplots(len(estimators), len(SHAPES), squeeze=False)
    print(f"| Order, recall | {' | '.join(estimators)} |\n|---|{'--:|' * len(estimators)}")
    for column, (shape, make) in enumerate(SHAPES.items()):
        samples, cells = [make(np.random.default_rng(seed), ROWS) for seed in range(SEEDS)], []
        for axes, (name, estimator) in zip(panels[:, column], estimators.items(), strict=True):
            runs = [(x, estimator(random_state=0).fit_transform(x)) for x, _ in samples]
            scores = [quality.measure(x, embedding, None) for x, embedding in runs]
            order, recall = np.mean([(score.order, score.recall) for score in scores], axis=0)
            cells.append(f"{order:.2f}, {recall:.2f}")
            axes.scatter(*runs[0][1].T, c=samples[0][1], s=3, cmap="turbo", linewidths=0)
            axes.set_aspect("equal", "datalim")
            axes.set(xticks=[], yticks=[], ylabel=name if column == 0 else None)
        panels[0, column].set_title(shape)
        print(f"| {shape} | {' | '.join(cells)} |", flush=True)
    figure.savefig(out, dpi=100)


if __name__ == "__main__":
    main()
