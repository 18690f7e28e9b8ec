import jax
import numpy as np


def assert_close(actual, expected, tolerance=0):
    """Integer leaves must be equal, and floating ones within the tolerance."""
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        got, wanted = np.asarray(got), np.asarray(wanted)
        assert got.shape == wanted.shape
        if got.dtype.kind in "iub":
            np.testing.assert_array_equal(got, wanted)
        else:
            got, wanted = got.astype(np.float64), wanted.astype(np.float64)
            np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance)


def assert_exact(neighbors, expected):
    """Equal indices, and distances that differ only by the order of a float64 sum."""
    distances, indices = expected
    np.testing.assert_array_equal(neighbors.indices, indices)
    assert neighbors.distances.dtype == distances.dtype
    tolerance = 1e-12 if distances.dtype == np.float64 else 2.0**-23
    np.testing.assert_allclose(neighbors.distances, distances, rtol=tolerance)
