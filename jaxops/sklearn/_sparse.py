"""SciPy sparse matrices as precomputed distances, and as results."""

from typing import Any

import numpy as np
import scipy.sparse
import sklearn

from jaxops._core.checks import Checks

NumPyArray = np.ndarray[Any, Any]


def nearest_stored(
    check: Checks, matrix: Any, k: int, *, exclude_self: bool, setting: str = "n_neighbors"
) -> tuple[Any, Any]:
    """The ``k`` smallest stored distances in each row of a CSR matrix, and their columns."""
    rows = np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
    kept = rows != matrix.indices if exclude_self else slice(None)
    rows, columns, distances = rows[kept], matrix.indices[kept], matrix.data[kept]
    counts = np.bincount(rows, minlength=matrix.shape[0])
    if counts.min() < k:
        raise check.value_error(
            f"each row of the sparse precomputed X must store {k} neighbors"
            f"{' besides itself' if exclude_self else ''}, and row {counts.argmin()} has "
            f"{counts.min()}; store more, or lower {setting}"
        )
    order = np.lexsort((columns, distances, rows))
    chosen = order[(np.cumsum(counts) - counts)[:, None] + np.arange(k)]
    return distances[chosen], columns[chosen]


def to_csr_graph(values: NumPyArray, indices: NumPyArray, columns: int) -> Any:
    """Keeps explicit zeros and the order within each row, as scikit-learn's estimators expect."""
    rows, k = indices.shape
    return csr_graph(values.ravel(), indices.ravel(), np.arange(rows + 1) * k, columns)


def csr_graph(values: NumPyArray, indices: NumPyArray, offsets: NumPyArray, columns: int) -> Any:
    """A matrix or an array, as scikit-learn is configured."""
    wants_array = sklearn.get_config().get("sparse_interface") == "sparray"
    make = scipy.sparse.csr_array if wants_array else scipy.sparse.csr_matrix
    return make((values, indices, offsets), (len(offsets) - 1, columns))
