"""Data whose overall shape is known, to show whether an embedding keeps it.

Each function returns the rows, and a number for each that says where in the shape it lies.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

Sample = tuple[Any, Any]
Generator = np.random.Generator


def _in_space(rng: Generator, points: Any, dims: int, noise: float) -> Any:
    """Turns the points into a random subspace of ``dims`` dimensions, and adds noise."""
    axes, _ = np.linalg.qr(rng.normal(size=(dims, points.shape[1])))
    return (points @ axes.T + noise * rng.normal(size=(len(points), dims))).astype(np.float32)


def spring(rng: Generator, rows: int) -> Sample:
    """A curve that winds one and a half times around its axis."""
    along = rng.permutation(rows) / rows
    turn = 3 * np.pi * along
    return _in_space(rng, np.c_[np.cos(turn), np.sin(turn), 8 * along], 8, 0), along


def cycle(rng: Generator, rows: int) -> Sample:
    """A noisy closed curve, such as the phases of dividing cells make."""
    phase = rng.uniform(0, 2 * np.pi, rows)
    loop = np.c_[np.cos(phase), np.sin(phase), np.cos(2 * phase) / 3]
    return _in_space(rng, loop, 20, 0.03), phase


def folded_sheet(rng: Generator, rows: int) -> Sample:
    """A rectangle that is bent into an S."""
    along, across = rng.uniform(-1.5 * np.pi, 1.5 * np.pi, rows), rng.uniform(0, 4, rows)
    sheet = np.c_[np.sin(along), across, np.sign(along) * (np.cos(along) - 1)]
    return _in_space(rng, sheet, 8, 0), along


def tree(rng: Generator, rows: int) -> Sample:
    """Nine noisy paths, each of which starts at the end of an earlier one."""
    starts, directions = np.zeros((9, 9)), np.eye(9)
    for path in range(1, 9):
        parent = (path - 1) // 2
        starts[path] = starts[parent] + directions[parent]
    paths = rng.integers(9, size=rows)
    return _in_space(
        rng, starts[paths] + rng.random((rows, 1)) * directions[paths], 25, 0.02
    ), paths


def lattice(rng: Generator, rows: int) -> Sample:
    """Separate clusters on a grid of 6 by 4."""
    cells = rng.integers(24, size=rows)
    return _in_space(rng, np.c_[cells // 4, cells % 4], 15, 0.03), cells


def nested_clusters(rng: Generator, rows: int) -> Sample:
    """Four far families of six separate clusters each."""
    centres = 40 * rng.normal(size=(4, 12)).repeat(6, axis=0) + 8 * rng.normal(size=(24, 12))
    clusters = rng.integers(24, size=rows)
    return _in_space(rng, centres[clusters], 12, 1), clusters // 6


SHAPES: dict[str, Callable[[Generator, int], Sample]] = {
    make.__name__.replace("_", " "): make
    for make in (spring, cycle, folded_sheet, tree, lattice, nested_clusters)
}
