"""Leiden on odd graphs, against what the manual promises."""

import jax
import numpy as np
import scipy.sparse

import jaxops as jo
from tests.support import communities
from tests.support.hostile.draws import double
from tests.support.hostile.problems import Problem


def leiden(draw):
    vertices, pairs = draw.extent(draw.budget(3000), 1), draw.extent(draw.budget(6000))
    real, padding = draw.dtype(["float32", "float32", "float64", "bfloat16"]), draw.extent(9)
    # Repeated edges and loops are left in, and a high power makes hubs.
    sources = np.int32(vertices * draw.rng.random(pairs) ** draw.pick([1, 4, 30]))
    targets = np.int32(sources + draw.rng.integers(draw.pick([4, vertices]), size=pairs))
    ends = np.array([sources, targets % vertices])
    order = np.argsort(ends.ravel(), stable=True)
    indptr = np.int32(np.searchsorted(ends.ravel()[order], np.arange(vertices + 1)))
    indices = np.pad(ends[::-1].ravel()[order], (0, padding), constant_values=-1)

    def weights(_):
        drawn = np.ones(pairs, real) if draw.chance(0.3) else abs(draw.floats((pairs,), real, 0.2))
        return np.pad(np.tile(drawn, 2)[order], (0, padding))

    def call(weights, seed, **options):
        return jo.leiden(jo.FuzzyGraph(indptr, indices, weights), jax.random.key(seed), **options)

    def make_check(weights, resolution, **_):
        data = double(weights[: 2 * pairs])
        results = []

        def check(labels, _):
            results.append(labels)
            np.testing.assert_array_equal(labels, results[0], "the implementations differ")
            if not (np.isfinite(data).all() and 0 <= resolution < np.inf):
                assert (labels == -1).all()
                return
            parts = indices[: 2 * pairs], indptr
            edges = scipy.sparse.csr_matrix((data, *parts), (vertices, vertices))
            communities.assert_connected_and_ranked(edges, labels)
            if data.any():
                edges.data = data / data.max()
                found, alone = (
                    communities.modularity(edges, x, resolution)
                    for x in (labels, np.arange(vertices))
                )
                assert found >= alone - 1e-9 * max(abs(alone), 1)

        return check

    resolutions = [1, 1, 1, 1, 0, 0.01, 3, 100, 1e30, -1, np.nan, np.inf]
    operands = {
        "weights": weights,
        "seed": lambda _: np.uint32(draw.between(0, 2**32 - 1)),
        "resolution": lambda _: np.float32(draw.pick(resolutions)),
    }
    return Problem(call, operands, {}, make_check)
