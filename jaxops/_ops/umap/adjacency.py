"""Checks an adjacency matrix on the host, before it becomes a ``FuzzyGraph``."""

from typing import Any

import numpy as np
import scipy.sparse

from jaxops._core.checks import Checks

# Relative to the largest weight. Kernels of float32 distances differ by less in the two directions.
ROUNDING = 1e-4


def check_weights(check: Checks, name: str, matrix: Any) -> scipy.sparse.csr_matrix:
    """A copy in CSR format with float weights, sorted indices, and no repeats or zeros."""
    is_matrix = scipy.sparse.issparse(matrix) or isinstance(matrix, np.ndarray)
    if not is_matrix or matrix.dtype.kind not in "biuf":
        got = f"{type(matrix).__name__} {getattr(matrix, 'dtype', '')}".strip()
        raise check.type_error(
            f"{name} must be a sparse matrix of real numbers, got {got}; "
            "convert it with scipy.sparse.csr_array"
        )
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise check.value_error(
            f"{name} must be square, got shape {matrix.shape}; give each vertex a row and a column"
        )
    dtype = np.float64 if matrix.dtype == np.float64 else np.float32
    weights = scipy.sparse.csr_matrix(matrix, dtype=dtype, copy=True)
    weights.sum_duplicates()
    weights.eliminate_zeros()
    if (wrong := weights.data[~(np.isfinite(weights.data) & (weights.data > 0))]).size:
        raise check.value_error(
            f"{name} holds the weight {wrong[0]}; give only finite weights that are not negative"
        )
    return weights


def check_symmetric(check: Checks, name: str, weights: Any) -> scipy.sparse.csr_matrix:
    """Makes the result of ``check_weights`` bitwise symmetric, if it is so up to rounding."""
    reverse = weights.T.tocsr()
    difference = (weights - reverse).tocoo()
    if not difference.nnz:
        return weights
    worst = difference.data.argmax()
    if difference.data[worst] > ROUNDING * weights.data.max():
        i, j = difference.row[worst], difference.col[worst]
        raise check.value_error(
            f"{name} must be symmetric, and has {weights[i, j]:.6g} at [{i}, {j}] but "
            f"{weights[j, i]:.6g} at [{j}, {i}]; pass {name}.maximum({name}.T), for instance"
        )
    return weights.maximum(reverse)
