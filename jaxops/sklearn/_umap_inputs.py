"""Reads the UMAP estimator's ``precomputed_knn``, and finds the repeated rows for ``unique``."""

from typing import Any

import numpy as np

from jaxops._core.checks import Checks
from jaxops._core.narrowing import HostArray
from jaxops._ops.distances.points import float32_if_lossless
from jaxops._ops.knn.neighbors import Neighbors
from jaxops.sklearn._background import in_slices, interruptibly
from jaxops.sklearn._inputs import to_numpy
from jaxops.sklearn._streaming.host_rows import HostRows

_NEGATIVE_TOLERANCE = 1e-5  # Rounding takes other libraries' cosine distances this far below 0.
_SLICE_BYTES = 1 << 20


def has_precomputed_knn(check: Checks, given: Any) -> bool:
    if given is not None and (not isinstance(given, tuple | list) or len(given) not in (2, 3)):
        raise check.type_error(
            f"precomputed_knn must be (indices, distances), got {type(given).__name__}; "
            "pass that, or the Neighbors that jaxops.knn returns"
        )
    return given is not None and (given[0] is not None or given[1] is not None)


def read_precomputed_knn(check: Checks, given: Any, rows: int, others: int) -> Neighbors:
    pair = given[::-1] if isinstance(given, Neighbors) else given[:2]
    indices, distances = (to_numpy(check, "precomputed_knn", part) for part in pair)
    if indices.dtype.kind not in "iu" or distances.dtype.kind not in "fiu":
        raise check.type_error(
            f"precomputed_knn holds {indices.dtype} and {distances.dtype}; "
            "pass integer indices first, and then the distances"
        )
    if indices.shape != distances.shape or indices.shape[:-1] != (rows,):
        raise check.value_error(
            f"precomputed_knn has shapes {indices.shape} and {distances.shape}; "
            f"give both the shape ({rows}, k)"
        )
    columns = indices.shape[1] - (indices == np.arange(rows)[:, None]).any()
    if columns < others:
        raise check.value_error(
            f"n_neighbors={others + 1} needs {others} other neighbors for each row, and "
            f"precomputed_knn has {columns}; search with a larger k, or lower n_neighbors"
        )
    if indices.min() < -1 or indices.max() >= rows:
        raise check.value_error(
            f"precomputed_knn has indices from {indices.min()} to {indices.max()}, and X has "
            f"{rows} rows; pass the neighbors of X"
        )
    distances = np.where(indices < 0, np.inf, distances)
    if not (smallest := distances.min()) >= -_NEGATIVE_TOLERANCE:
        raise check.value_error(
            f"precomputed_knn has a distance of {smallest}; mark an empty slot with the index -1"
        )
    return Neighbors(float32_if_lossless(distances), indices.astype(np.int32))  # type: ignore[arg-type]


def first_copies(x: HostArray) -> HostArray:
    """The index of the first row that equals each row. It may turn each -0 in ``x`` into 0."""
    return _first_equal(_packed(x))


def first_streamed_copies(x: HostRows) -> HostArray:
    """``first_copies`` by the fingerprints of the rows, which must all have been seen."""
    first = interruptibly(lambda: _first_equal(x.fingerprints))
    repeats = np.flatnonzero(first != np.arange(len(first)))
    collides = np.zeros(len(repeats), bool)

    def compare(part: slice) -> None:
        collides[part] = _packed(x.read(repeats[part])) != _packed(x.read(first[repeats[part]]))

    in_slices(compare, len(repeats), x.step)
    others = repeats[collides]
    first[others] = others[first_copies(x.read(others))]
    return first


def _packed(x: HostArray) -> HostArray:
    # Comparing rows as bytes is much faster than by axis. Adding 0 turns -0 into 0.
    x = np.ascontiguousarray(x)
    x += 0
    return x.view(f"V{x.shape[1] * x.itemsize}")[:, 0]


def _first_equal(keys: HostArray) -> HostArray:
    # np.unique would make three copies of the keys, which may be whole rows.
    order, step = np.argsort(keys, kind="stable"), max(_SLICE_BYTES // keys.itemsize, 1)
    is_first = np.ones(len(keys), bool)
    for start in range(0, len(keys), step):
        ordered = keys[order[start : start + step + 1]]
        is_first[start + 1 : start + step + 1] = ordered[1:] != ordered[:-1]
    first = np.empty_like(order)
    first[order] = order[is_first][np.cumsum(is_first) - 1]
    return first
