"""Embeds and clusters single-cell data in scanpy, maps new cells, and saves a plot."""

import argparse
import contextlib
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import scanpy as sc
import scipy.stats
from matplotlib import rc_context
from matplotlib.figure import Figure

import jaxops as jo

COMPONENTS = 50
NEIGHBORS = 15


@contextlib.contextmanager
def stage(name: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    print(f"{name:<12}{time.perf_counter() - started:8.2f} s", flush=True)


def embed(cells: Any, new: Any, seed: int) -> None:
    """Sets ``obsm["X_umap"]`` on both data sets. The new cells do not move the fitted ones."""
    with stage("PCA"):
        sc.pp.pca(cells, n_comps=min(COMPONENTS, min(cells.shape) - 1), random_state=seed)
    with stage("Neighbours"):
        jo.scanpy.neighbors(cells, NEIGHBORS, use_rep="X_pca")
    with stage("UMAP"):
        jo.scanpy.umap(cells, random_state=seed)
    with stage("Mapping"):
        # Centre after the projection, so that a sparse matrix stays sparse.
        axes = cells.varm["PCs"]
        new.obsm["X_pca"] = new.X @ axes - np.asarray(cells.X.mean(axis=0)) @ axes
        placed = jo.umap_transform(
            *(new.obsm["X_pca"], cells.obsm["X_pca"], cells.obsm["X_umap"], jax.random.key(seed)),
            n_neighbors=NEIGHBORS,
            a=cells.uns["umap"]["params"]["a"],
            b=cells.uns["umap"]["params"]["b"],
        )
        new.obsm["X_umap"] = np.array(placed)


def cluster(cells: Any, new: Any, resolution: float, seed: int) -> None:
    """Sets ``obs["leiden"]`` on both data sets. A new cell joins most of its fitted neighbours."""
    with stage("Leiden"):
        jo.scanpy.leiden(cells, resolution, random_state=seed)
    with stage("Labelling"):
        clusters = cells.obs["leiden"].array
        nearest = jo.knn(cells.obsm["X_pca"], NEIGHBORS, queries=new.obsm["X_pca"]).indices
        votes = scipy.stats.mode(clusters.codes[np.asarray(nearest)], axis=1).mode
        new.obs["leiden"] = clusters.from_codes(votes, dtype=clusters.dtype)


@rc_context({"text.parse_math": False})  # Labels may contain dollar signs.
def plot(cells: Any, new: Any, color: str, path: Path) -> None:
    parts = {
        name: sc.AnnData(obs=part.obs, obsm={"X_umap": part.obsm["X_umap"]})
        for name, part in [("fitted", cells), ("new", new)]
    }
    both = sc.concat(parts, join="outer", label="_part", index_unique="-")
    # scanpy blanks the other part's cells with NaN, which bools and integers cannot hold.
    column = both.obs[color]
    if all(x.obs[color].dtype.kind in "iuf" for x in parts.values() if color in x.obs):
        both.obs[color] = column.astype(float)
    elif column.dtype != "category":
        both.obs[color] = column.astype(str).where(column.notna()).astype("category")
    figure = Figure(figsize=(14, 6), layout="tight")
    for axes, (name, part) in zip(figure.subplots(1, 2), parts.items(), strict=True):
        sc.pl.umap(
            both,
            color=color if color in part.obs else "_part",
            mask_obs=np.asarray(both.obs["_part"] == name),
            title=f"{part.n_obs:,} {name} cells",
            size=np.clip(40_000 / both.n_obs, 0.6, 60),
            legend_loc="on data" if color == "leiden" else "right margin",
            na_in_legend=False,
            frameon=False,
            ax=axes,
            show=False,
        )
    figure.savefig(path, dpi=130)


def read(path: Path) -> Any:
    try:
        cells = sc.read_h5ad(path)
    except (KeyError, OSError, TypeError) as error:
        raise ValueError(f"Cannot read {path} as an .h5ad file: {error}") from error
    if cells.X is None:
        raise ValueError(f"{path} has no matrix X. Copy the layer that you want into it.")
    return cells


def load(options: argparse.Namespace) -> tuple[Any, Any]:
    """Returns the cells to fit and the new cells, with the same genes in the same order."""
    cells = read(options.cells) if options.cells else sc.datasets.pbmc68k_reduced()
    if options.new:
        new = read(options.new)
    else:
        held_out = np.random.default_rng(options.seed).permutation(cells.n_obs) % 5 == 0
        cells, new = cells[~held_out].copy(), cells[held_out].copy()
    if cells.n_obs <= NEIGHBORS:
        raise ValueError(f"There are {cells.n_obs} cells to fit. Give more than {NEIGHBORS}.")
    if not new.var_names.equals(cells.var_names):
        if len(missing := cells.var_names.difference(new.var_names)):
            raise ValueError(
                f"The new cells lack {len(missing):,} of the genes, such as {missing[0]}. "
                "Cut both files down to the genes that they share."
            )
        if not (cells.var_names.is_unique and new.var_names.is_unique):
            raise ValueError("Gene names repeat, so they cannot be matched. Make them unique.")
        new = new[:, cells.var_names].copy()
    if options.counts:
        for part in (cells, new):
            if part.X.min() < 0:
                raise ValueError("X has negative values, so it is not counts. Leave out --counts.")
            sc.pp.normalize_total(part, target_sum=1e4)
            sc.pp.log1p(part)
    return cells, new


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cells", nargs="?", type=Path, help="an .h5ad file (default: scanpy's pbmc68k_reduced)"
    )
    parser.add_argument(
        "--new", type=Path, help="an .h5ad file of cells to map (default: a fifth is held out)"
    )
    parser.add_argument(
        "--counts", action="store_true", help="normalise and log-transform raw counts"
    )
    parser.add_argument("--color", default="leiden", help="a column of obs (default: the clusters)")
    parser.add_argument("--resolution", type=float, default=1.0, help="more gives more clusters")
    parser.add_argument(
        "--out", type=Path, default="cells.png", help="the plot's file (default: %(default)s)"
    )
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args(arguments)


def run(options: argparse.Namespace) -> None:
    if options.out.suffix[1:].lower() not in Figure().canvas.get_supported_filetypes():
        raise ValueError(f"{options.out} is not the name of a picture. End it in .png or .pdf.")
    cells, new = load(options)
    if (color := options.color) not in [*cells.obs, "leiden"]:
        raise ValueError(f"The cells have no column {color!r}. They have {list(cells.obs)}.")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    embed(cells, new, options.seed)
    cluster(cells, new, options.resolution, options.seed)
    with stage("Plot"):
        plot(cells, new, color, options.out)
    sizes = cells.obs["leiden"].value_counts()
    print(f"Found {len(sizes):,} clusters of {sizes.min():,} to {sizes.max():,} cells")
    print(f"Embedded {cells.n_obs:,} cells, mapped {new.n_obs:,} more, and wrote {options.out}")


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        run(parse_arguments(arguments))
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
