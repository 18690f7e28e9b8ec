"""Times neighbour graphs and whole UMAP fits of large real-derived sets on JAX's default device."""

import argparse
import functools
import os
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

# The peers need some of the GPU's memory too. JAX reads this when it first uses a device.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

from benchmarks import harness
from benchmarks.graphs import measure, minilm, peers, results, scores, sets
from benchmarks.graphs.entries import Entry
from examples.datasets import DataError

GPU_SETS = ("warped1M", "text2M", "pca10M")
CPU_SETS = ("fashion", "text300k", "pca1M")
TARGETS = (0.9, 0.95, 0.98, 0.99)
# An exact search of more rows takes many minutes, so it runs only on request.
MAX_EXACT_ROWS = 10_000_000
MIN_ROWS = 100


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.graphs", description=__doc__)
    add = parser.add_argument
    add("sets", nargs="*", help=f"any of {', '.join(sets.RECIPES)}; by default three of them")
    add("--make", action="store_true", help="only make the sets' files")
    add("--tasks", nargs="+", choices=["graph", "umap"], default=["graph", "umap"])
    add(
        "--libraries",
        nargs="+",
        choices=["jaxops", *peers.PEERS],
        help="by default jaxops, and the peers that are installed for the device",
    )
    add("--targets", nargs="+", type=float, help="jaxops's recall targets; 1 adds an exact UMAP")
    add(
        "--levels",
        nargs="+",
        type=int,
        choices=peers.LEVELS,
        default=peers.LEVELS,
        help="the settings of the peers' searches, of which 1 is the fastest",
    )
    add("--rows", type=int, help="shorten each set to this many rows")
    add("--json", type=Path, help="a file to add each result to")
    add(
        "--folder",
        type=Path,
        default=os.environ.get("JAXOPS_BENCHMARK_SETS", "build/sets"),
        help="where the sets are kept; by default $JAXOPS_BENCHMARK_SETS, or build/sets",
    )
    add("--fashion", default="fashion-mnist", help="Fashion-MNIST's folder")
    add("--model", default=minilm.HUB_NAME, help="MiniLM's folder, or its name on the hub")
    add(
        "--code",
        type=Path,
        default=sysconfig.get_path("purelib"),
        help="the folder of Python source for the text sets; by default the installed packages",
    )
    return parser


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = _parser()
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.sets if name not in sets.RECIPES]:
        parser.error(f"there is no set {unknown[0]}. There are: {', '.join(sets.RECIPES)}")
    if options.rows is not None and options.rows < MIN_ROWS:
        parser.error(f"--rows must be at least {MIN_ROWS}")
    if not all(0 < target <= 1 for target in options.targets or []):
        parser.error("each of --targets must be above 0 and at most 1")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"{options.json.parent} is not a folder")
    usable = ["jaxops"] + [
        name
        for name, peer in peers.PEERS.items()
        if peer.on_gpu == harness.on_gpu() and harness.installed(peer.module)
    ]
    if unusable := [name for name in options.libraries or [] if name not in usable]:
        parser.error(f"{unusable[0]} is not installed, or does not run on JAX's default device")
    options.libraries = options.libraries or usable
    options.sets = options.sets or (GPU_SETS if harness.on_gpu() else CPU_SETS)
    return options


def _entries(options: argparse.Namespace, rows: int) -> Iterator[Entry]:
    for library in options.libraries:
        if library == "jaxops":
            # Making the sets and timing the peers need no build of jaxops.
            from benchmarks.graphs import ours

            exact = [1.0] if rows <= MAX_EXACT_ROWS else []
            yield from ours.entries(options.targets or [*TARGETS, *exact])
        else:
            yield from peers.entries(library, options.levels)


def _run(options: argparse.Namespace, store: sets.Store, name: str) -> Iterator[results.Result]:
    x = store.load(name)
    truth = functools.cache(lambda: scores.truth(x, store.truth_file(name)))
    for entry in _entries(options, len(x)):
        if entry.task in options.tasks:
            yield measure.measure(entry, store.label(name), x, truth)


def main(arguments: list[str] | None = None) -> None:
    options = _parse(arguments)
    sources = sets.Sources(options.fashion, options.model, options.code)
    store, failed = sets.Store(options.folder, sources, options.rows), False
    print(f"{measure.device_name()}, k = {scores.K}", flush=True)
    try:
        for name in options.sets:
            if options.make:
                store.make(name)
                continue
            for result in _run(options, store, name):
                print(result, flush=True)
                if options.json:
                    results.add(options.json, result)
                failed |= result.library == "jaxops" and result.error is not None
    except DataError as error:
        sys.exit(f"error: {error}")
    if failed:
        sys.exit("jaxops failed")


if __name__ == "__main__":
    main()
