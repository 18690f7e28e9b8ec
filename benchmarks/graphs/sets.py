"""Names the large real-derived sets, and keeps them as .npy files."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.graphs import images, text

MILLION = 1_000_000
BLOCKS_AHEAD = 4


class Sources(NamedTuple):
    fashion: str
    model: str
    code: Path


class Recipe(NamedTuple):
    blocks: Callable[[Sources, int], Iterator[Array]]
    rows: int
    home: Literal["file", "map", "device"] = "file"
    """A file is read into memory, a map is not, and a set on the device is never saved."""


def _from_images(
    make: Callable[[str, int], Iterator[Array]],
) -> Callable[[Sources, int], Iterator[Array]]:
    return lambda sources, rows: make(sources.fashion, rows)


def _from_text(sources: Sources, rows: int) -> Iterator[Array]:
    return text.embedded_lines(sources.model, sources.code, rows)


RECIPES = {
    "fashion": Recipe(_from_images(images.originals), 70_000),
    "warped1M": Recipe(_from_images(images.warped), MILLION),
    "warped5M": Recipe(_from_images(images.warped), 5 * MILLION, "map"),
    "pca1M": Recipe(_from_images(images.components), MILLION),
    "pca10M": Recipe(_from_images(images.components), 10 * MILLION),
    "pca100M": Recipe(_from_images(images.components), 100 * MILLION, "device"),
    "text300k": Recipe(_from_text, 300_000),
    "text2M": Recipe(_from_text, 2 * MILLION),
}


def _save(path: Path, blocks: Iterator[Array], rows: int) -> None:
    first = next(blocks)
    header = {"descr": first.dtype.str, "fortran_order": False, "shape": (rows, first.shape[1])}
    # The rename keeps an interrupted run from leaving a file that looks complete.
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        pending: deque[Array] = deque()
        for block in itertools.chain([first], blocks):
            block.copy_to_host_async()
            pending.append(block)
            if len(pending) > BLOCKS_AHEAD:
                np.asarray(pending.popleft()).tofile(file)
        for block in pending:
            np.asarray(block).tofile(file)
    partial.replace(path)


@jax.jit(donate_argnums=0)
def _put(whole: Array, block: Array, start: int) -> Array:
    return jax.lax.dynamic_update_slice_in_dim(whole, block, start, 0)


def _join(blocks: Iterator[Array], rows: int) -> Array:
    """Unlike a concatenation, this never holds the rows twice."""
    first = next(blocks)
    whole, start = jnp.zeros((rows, first.shape[1]), first.dtype), 0
    for block in itertools.chain([first], blocks):
        # Without the wait, blocks that are queued would pile up in memory.
        whole = _put(whole, block, start).block_until_ready()
        start += len(block)
    return whole


class Store(NamedTuple):
    folder: Path
    sources: Sources
    max_rows: int | None = None

    def rows(self, name: str) -> int:
        return min(RECIPES[name].rows, self.max_rows or RECIPES[name].rows)

    def label(self, name: str) -> str:
        """Tells a shortened set from the whole one."""
        return name if self.rows(name) == RECIPES[name].rows else f"{name}-{self.rows(name)}"

    def truth_file(self, name: str) -> Path | None:
        saved = RECIPES[name].home != "device"
        return self.folder / f"{self.label(name)}.truth.npy" if saved else None

    def make(self, name: str) -> Path | None:
        """Returns the file of a set that has one, and first writes it if it is missing."""
        path, truth = self.folder / f"{self.label(name)}.npy", self.truth_file(name)
        if truth is None:
            return None
        if not path.exists():
            started, rows = time.perf_counter(), self.rows(name)
            self.folder.mkdir(parents=True, exist_ok=True)
            truth.unlink(missing_ok=True)
            _save(path, RECIPES[name].blocks(self.sources, rows), rows)
            print(f"Made {path} in {time.perf_counter() - started:.1f} s", flush=True)
        return path

    def load(self, name: str) -> Any:
        if path := self.make(name):
            return np.load(path, mmap_mode="r" if RECIPES[name].home == "map" else None)
        return _join(RECIPES[name].blocks(self.sources, self.rows(name)), self.rows(name))
