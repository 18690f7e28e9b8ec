"""k-means on odd rows, against what the manual promises."""

import jax
import numpy as np

import jaxops as jo
from tests.support.hostile.draws import double
from tests.support.hostile.neighbors import POINTS, points
from tests.support.hostile.problems import Problem, assert_none


def kmeans(draw):
    dims, dtype = draw.pick([0, 1, 2, 3, 7, 33, 130]), draw.dtype(POINTS)
    rows, k = draw.extents(draw.budget(2_000_000) // max(dims, 1), 3000, 500)
    options = {"k": k + 1, "init": draw.pick(["k-means++", "random"]), "max_iter": draw.extent(30)}
    operands = {
        "x": lambda _: points(draw, rows, dims, dtype),
        "where": lambda _: draw.rng.random(rows) < draw.pick([0, 0.01, 0.5, 1, 1, 1]),
        "weights": lambda _: np.float32(draw.rng.choice([1] * 9 + [0, 1e-9, 7, -1, np.nan], rows)),
        "seed": lambda _: draw.rng.integers(2**32, dtype=np.uint32),
    }

    def call(seed, **others):
        return jo.kmeans(key=jax.random.key(seed), **others)

    def make_check(x, where, weights, **_):
        x = double(x)
        takes_part = where & np.isfinite(x).all(1) & (weights >= 0)
        counts = takes_part & (weights > 0)

        def check(result, _):
            centers, labels = double(result.centers), result.labels
            assert_none((labels >= 0) != (takes_part & counts.any()), "the wrong rows are labelled")
            # Centers that were rounded, and squares beyond float64, say nothing about the labels.
            sizes = abs(x[takes_part & counts.any()])
            if (dtype == np.int32 and not draw.x64) or (
                (sizes > 1e140) | (sizes < 1e-140) & (sizes > 0)
            ).any():
                return
            if not counts.any():
                return
            squares = np.square(x[takes_part, None] - centers).sum(2)
            own = np.take_along_axis(squares, labels[takes_part, None], 1)[:, 0]
            assert_none(own > squares.min(1) * (1 + 1e-14), "a center is nearer")
            assert len(set(labels[counts])) == min(k + 1, len(set(map(tuple, x[counts]))))

        return check

    return Problem(call, operands, options, make_check, ("native",))
