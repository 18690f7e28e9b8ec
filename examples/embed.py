"""Embeds a data set with kNN and UMAP, reports times and quality, and saves the result."""

import argparse
import re
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke

import jaxops as jo

# Run as a script, this file's folder is on the path and the one above it is not.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from examples import datasets, quality

MAX_LABELLED_CLASSES = 20


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data",
        nargs="?",
        default="digits",
        help="digits (the default), fashion-mnist, a folder of Fashion-MNIST's files, or a .npy, "
        ".npz or .csv file with one row for each point",
    )
    parser.add_argument("--labels", type=Path, help="a .npy, .npz or .csv file of row labels")
    parser.add_argument(
        "--out",
        default="embedding",
        help="write OUT.npy and OUT.png; OUT may include either suffix (default: %(default)s)",
    )
    parser.add_argument("--n-neighbors", type=int, default=15)
    parser.add_argument("--min-dist", type=float, default=0.1)
    parser.add_argument(
        "--metric", default="euclidean", choices=["euclidean", "cosine", "manhattan"]
    )
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args(arguments)


def timed(name: str, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    started = time.perf_counter()
    compiled = jax.jit(function).lower(*arguments, **keywords).compile()
    compiled_at = time.perf_counter()
    # Warm up a GPU: the first call loads the kernels, and the second records a CUDA graph.
    for _ in range(0 if jax.default_backend() == "cpu" else 2):
        jax.block_until_ready(compiled(*arguments, **keywords))
    ready = time.perf_counter()
    result = jax.block_until_ready(compiled(*arguments, **keywords))
    seconds = time.perf_counter() - ready
    print(f"  {name:<28}{seconds * 1e3:>10.1f} ms   (compiled in {compiled_at - started:.1f} s)")
    return result


def embed(points: Any, options: argparse.Namespace) -> Any:
    x, key = jax.device_put(points), jax.random.key(options.seed)
    umap = partial(
        jo.umap, n_neighbors=options.n_neighbors, min_dist=options.min_dist, metric=options.metric
    )
    # This one call is all that you need. The stages below run only to show where the time goes.
    embedding = timed("umap, in one jitted call", umap, x, key)

    # This is the target that umap uses. Small data is searched exactly all the same.
    search = partial(jo.knn, k=options.n_neighbors - 1, metric=options.metric, recall_target=0.97)
    neighbors = timed("  neighbours", search, x)
    timed("  graph", jo.fuzzy_graph, neighbors)
    initial = timed(
        "  graph and initialization", partial(umap, n_epochs=0), x, key, neighbors=neighbors
    )
    timed("  graph and layout", umap, x, key, neighbors=neighbors, init=initial)
    return np.asarray(embedding, np.float32)


@rc_context({"text.parse_math": False})  # Labels may contain dollar signs.
def plot(title: str, embedding: Any, labels: Any, path: Path) -> None:
    figure = Figure(figsize=(7, 7), layout="tight")
    axes = figure.subplots()
    names, classes = np.unique(
        np.zeros(len(embedding)) if labels is None else labels, return_inverse=True
    )
    colours = "tab10" if len(names) <= 10 else "turbo"
    size = np.clip(20_000 / len(embedding), 0.6, 20)
    axes.scatter(embedding[:, 0], embedding[:, 1], c=classes, s=size, cmap=colours, linewidths=0)
    if labels is not None and len(names) <= MAX_LABELLED_CLASSES:
        outline = [withStroke(linewidth=3, foreground="white")]
        for number, name in enumerate(names):
            left, bottom = np.median(embedding[classes == number], axis=0)
            axes.text(left, bottom, str(name), ha="center", weight="bold", path_effects=outline)
    axes.set(title=title, aspect="equal")
    axes.axis("off")
    figure.savefig(path, dpi=130)


def run(options: argparse.Namespace) -> None:
    name, points, labels = datasets.load(options.data)
    if options.labels:
        labels = datasets.load_labels(options.labels, len(points))
    stem = re.sub(r"\.(npy|png)$", "", options.out, flags=re.IGNORECASE)
    array_path, plot_path = (Path(f"{stem}.{suffix}") for suffix in ("npy", "png"))
    for given in filter(None, (Path(options.data).expanduser(), options.labels)):
        if given.resolve() == array_path.resolve():
            raise datasets.DataError(f"The result would replace {given}. Choose another --out.")
    usable = np.isfinite(points).all(axis=1)
    if not usable.any():
        raise datasets.DataError(f"Every row of {options.data} holds NaN or inf.")
    array_path.parent.mkdir(parents=True, exist_ok=True)

    title = f"{name}: {len(points):,} rows of {points.shape[1]:,}"
    print(f"{title}, on {jax.devices()[0].device_kind}")
    # Without x64, JAX would round the points to float32, merging those with a large common offset.
    with jax.enable_x64(points.dtype == np.float64):
        embedding = embed(points, options)
    np.save(array_path, embedding)
    if not usable.all():
        print(f"{(~usable).sum():,} of the rows hold NaN or inf, and are NaN in the embedding.")
    points, embedding = points[usable], embedding[usable]
    labels = None if labels is None else labels[usable]
    plot(title, embedding, labels, plot_path)
    if len(points) >= quality.MIN_ROWS:
        print(f"Quality: {quality.measure(points, embedding, labels, options.metric)}")
    print(f"Wrote {array_path} and {plot_path}")


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        run(parse_arguments(arguments))
    except (datasets.DataError, MemoryError, OSError, OverflowError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
