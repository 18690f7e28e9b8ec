"""top_k, pairwise_distances, knn, farthest_points and radius_neighbors."""

import functools
import math

import jax.numpy as jnp
import numpy as np

import jaxops as jo
from tests.support import hard_data, oracles, random_arrays
from tests.support.hostile.draws import NOT_FINITE, double, flushed, is_float
from tests.support.hostile.problems import Problem, assert_near, assert_none

RANKED = [*["float32"] * 6, "float16", "bfloat16", "float64", "float8_e4m3fn", "float8_e5m2"]
POINTS = [*["float32"] * 8, *["float64"] * 6, "float16", "bfloat16", "uint8", "int32"]


def flushes(draw, implementation):
    """Whether subnormal inputs are read as zero."""
    return implementation == "xla" and not draw.on_gpu


def _ranked(draw, shape, dtype):
    if draw.chance(0.25):
        return random_arrays.bits(draw.rng, shape, dtype)
    ties = draw.pick([1, 3, 100, 10**6])
    x = draw.rng.integers(-ties, ties, shape)
    if draw.chance(0.3):
        x = np.sort(x, draw.axis(shape)) * draw.pick([1, -1])
    if is_float(dtype):
        return draw.with_special_values((x / ties).astype(dtype), 0.5)
    return draw.sprinkled(x.astype(dtype), [np.iinfo(dtype).min, np.iinfo(dtype).max])


def top_k(draw):
    shape, dtype = draw.shape(100_000, 1), draw.dtype(RANKED + random_arrays.INTEGERS)
    axis = draw.pick([draw.axis(shape), int(np.argmax(shape))])
    k = draw.pick([shape[axis], *(draw.extent(shape[axis]) for _ in range(4))])
    options = {"k": k, "axis": axis, "largest": draw.chance(0.5)}

    def make_check(x):
        exact = oracles.top_k(x, **options)[1]

        def check(results, implementation):
            (values, indices), wanted = results, exact
            assert (values.dtype, indices.dtype, indices.shape) == (dtype, np.int32, wanted.shape)
            if flushes(draw, implementation) and (flushed(x) != x)[x == x].any():
                wanted = oracles.top_k(flushed(x), **options)[1]
            assert_none(indices != wanted, "wrong indices", got=indices, wanted=wanted)
            chosen = np.take_along_axis(x, indices, axis)
            signs = np.signbit(double(values)) == np.signbit(double(chosen))
            same = ((values == chosen) & signs) | ((values != values) & (chosen != chosen))
            assert_none(~same, "wrong values", got=double(values), wanted=double(chosen))

        return check

    return Problem(jo.top_k, {"x": lambda _: _ranked(draw, shape, dtype)}, options, make_check)


def points(draw, rows, dims, dtype):
    if not is_float(dtype):
        return draw.integers((rows, dims), dtype, 0, draw.pick([1, 255]))
    if draw.chance(0.2):
        return draw.floats((rows, dims), dtype, 0.5)
    # Some kinds need whole groups of rows.
    x = draw.pick(hard_data.ALL)(draw.rng, rows + 40 - rows % 40, max(dims, 1))[:rows, :dims]
    return draw.with_special_values(x.astype(dtype), 0.15)


def queries_near(draw, data, count):
    """Some are rows of the data, or close to them."""
    queries = points(draw, count, data.shape[1], data.dtype)
    if len(data) and draw.chance(0.7):
        near = double(data[draw.rng.integers(len(data), size=count)])
        near *= 1 + draw.normal(near.shape, float, draw.pick([0, 1e-6, 0.1]))
        queries = np.where(draw.rng.random((count, 1)) < 0.8, near.astype(data.dtype), queries)
    return queries


def distance_matrix(draw, shape, dtype):
    if not is_float(dtype):
        return draw.integers(shape, dtype, 0, 50)
    x = draw.floats(shape, dtype) if draw.chance(0.5) else draw.rng.integers(50, size=shape)
    x = (x if draw.chance(0.2) else abs(x)).astype(dtype)
    if len(x) and draw.chance(0.3):
        x[draw.between(0, len(x) - 1)] = np.array(draw.pick(NOT_FINITE)).astype(dtype)
    return x


def as_read(x):
    """In the dtype in which a search reads and ranks these rows."""
    return x.astype(np.float64 if x.dtype in (np.float64, np.int32) else np.float32)


def result_dtype(x):
    return np.float64 if x.dtype == np.float64 else np.float32


def measure(draw, x, y, metric, implementation):
    """The distances, the error that their sums may have, and where those may overflow."""
    x, y = as_read(x), as_read(y)
    sums = np.finfo(x.dtype if implementation == "xla" else np.float64)
    x, y = (double(flushed(z) if flushes(draw, implementation) else z) for z in (x, y))
    exact, terms = oracles.distances(x, y, metric), x.shape[1] + 8
    size, relative_error, underflow = abs(exact), terms * float(sums.eps), terms * float(sums.tiny)
    finite = np.isfinite(x).all(1)[:, None] & np.isfinite(y).all(1)
    exempt = np.zeros(exact.shape, bool)
    if metric == "dot":
        size = abs(x) @ abs(y).T
        exact, exempt = np.where(finite, exact, np.nan), finite & (size > sums.max)
    elif metric == "cosine":
        # The error of a unit vector enters the squared chord times the chord.
        size = 2 * (size + np.sqrt(size) + relative_error)
    elif metric == "euclidean":
        # The reference scales the differences first, which float64 brute force does not.
        underflow += math.sqrt(terms * np.finfo(np.float64).tiny)
        exempt = finite & np.isinf(exact) & (implementation == "xla")
    return exact, relative_error * size + underflow, exempt


def pairwise_distances(draw):
    rows, others, dims = draw.extents(draw.budget(3_000_000), 3000, 3000, 1100)
    dtype, metric = draw.dtype(POINTS), draw.pick(oracles.METRICS)
    operands = {"x": lambda _: points(draw, rows, dims, dtype)}
    if rows > 4 * others or draw.chance(0.7):
        operands["y"] = lambda drawn: queries_near(draw, drawn["x"], others)

    def make_check(x, y=None):
        def check(result, implementation):
            assert result.dtype == result_dtype(x)
            exact, error, exempt = measure(draw, x, x if y is None else y, metric, implementation)
            own = np.finfo(result.dtype)
            error += float(own.eps) / 2 * abs(exact) + float(own.smallest_subnormal) / 2
            assert_near("distance", result, exact, error, exempt)

        return check

    return Problem(jo.pairwise_distances, operands, {"metric": metric}, make_check)


def distance_ranges(draw, queries, data, metric, implementation):
    """Lower and upper bounds on each pair's distance. +inf marks a pair that is not returned."""
    if metric == "precomputed":
        x = as_read(queries)
        x = np.where(np.isnan(x), np.inf, x)
        return x, x
    exact, error, exempt = measure(draw, queries, data, metric, implementation)
    ends = (
        np.where(exempt, sign * np.inf, np.where(np.isfinite(exact), exact + sign * error, np.inf))
        for sign in (-1, 1)
    )
    return tuple(end.astype(as_read(data).dtype) for end in ends)


def _assert_nearest(distances, indices, low, high, own):
    """Where `low` equals `high`, only one result passes. `own` rows must come first."""
    rows, found = low.shape[1], indices >= 0
    assert_none((indices < -1) | (indices >= rows), "indices out of range", got=indices)
    assert_none(found != (distances < np.inf), "half empty", index=indices, distance=distances)
    assert_none(~found & (distances != np.inf), "empty, but not at +inf", distance=distances)
    low, high = (np.pad(x, ((0, 0), (0, 1)), constant_values=np.inf) for x in (low, high))
    lower, upper = (np.take_along_axis(x, indices, 1) for x in (low, high))
    shown = {"index": indices, "got": distances, "lower": lower, "upper": upper}
    outside = (distances < lower.astype(distances.dtype)) | (
        distances > upper.astype(distances.dtype)
    )
    assert_none(outside, "wrong distances", **shown)
    # The order is that of the distances at the precision of the rows, which a result may not show.
    if distances.dtype == low.dtype:
        lower = upper = distances
    ordered = np.sort(indices, 1)
    assert_none((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0), "repeated indices")
    if not indices.size:
        return
    is_own = np.zeros(indices.shape, bool)
    if own is not None:
        is_own = indices == own[:, None]
        must = high[np.arange(len(own)), own] < np.inf
        assert_none((must | is_own.any(1)) & ~is_own[:, 0], "self is not first", row=own)

    def before(distance, index, other_distance, other_index):
        return (distance < other_distance) | ((distance == other_distance) & (index < other_index))

    swapped = before(upper[:, 1:], indices[:, 1:], lower[:, :-1], indices[:, :-1])
    swapped |= distances[:, 1:] < distances[:, :-1]
    assert_none(swapped & ~is_own[:, :-1], "out of order", index=indices[:, 1:])
    np.put_along_axis(high, indices, np.inf, 1)
    missed = before(high, np.arange(rows + 1), lower[:, -1:], indices[:, -1:]) & ~is_own[:, -1:]
    assert_none(missed, "nearer rows were missed", at_most=high, last=distances[:, -1:])


def check_knn(
    draw,
    sample,
    results,
    implementation,
    *,
    k,
    metric,
    include_self,
    data,
    queries=None,
    where=None,
):
    """Checks the neighbours of the queries whose indices are in `sample`."""
    all_queries = data if queries is None else queries
    count, rows = len(all_queries), data.shape[1 if metric == "precomputed" else 0]
    hidden = np.zeros((len(sample), rows), bool)
    if where is not None:
        hidden |= ~where
        if queries is None and count == rows:
            hidden |= ~where[sample, None]
    if queries is None and not include_self:
        hidden[np.arange(len(sample)), sample] = True
    own = sample if include_self and metric != "precomputed" else None
    distances, indices = results
    assert (distances.dtype, indices.dtype) == (result_dtype(data), jnp.int32)
    assert distances.shape == indices.shape == (count, k)
    ranges = distance_ranges(draw, all_queries[sample], data, metric, implementation)
    ranges = (np.where(hidden, np.inf, end) for end in ranges)
    _assert_nearest(distances[sample], indices[sample], *ranges, own)


def _clusters(draw, rows, dims, dtype):
    """Pruning needs clusters. Many extreme rows would leave billions of pairs to the scan."""
    x = hard_data.clustered(draw.rng, rows, dims).astype(dtype)
    x[:40] = points(draw, 40, dims, dtype)
    return draw.rng.permutation(x)


def _search_shape(draw, method):
    """The rows, queries, dimensions and k that usually lead to this method."""
    max_rows = 100_000 if draw.on_gpu else 3000
    if method == "tree":
        rows = max(draw.extent(max_rows) for _ in range(4))
        return rows, draw.extent(max_rows, 400), draw.between(1, 5), draw.extent(130)
    if method == "filter":
        k = draw.extent(draw.pick([40, 40, max_rows // 90]))
        rows = 20 * k + 596 + draw.pick([-1, 0, draw.extent(max_rows // 4)])
        return rows, 47 + draw.extent(max_rows // 20), draw.extent(draw.pick([70, 300]), 17), k
    if method == "long":
        return (
            draw.between(max_rows, 10 * max_rows),
            draw.extent(50),
            draw.extent(40),
            draw.extent(1100),
        )
    if method == "pruned":
        rows = draw.between(0, 3000) + (180_000 if draw.on_gpu else 65_536)
        return rows, rows, draw.between(17, 24), draw.extent(21, 1)
    rows, queries, dims = draw.extents(draw.budget(3_000_000), 5000, 2000, 1100)
    return rows, queries, dims, draw.extent(min(rows + 3, 1100))


def knn(draw):
    methods = ["any"] * 8 + ["tree", "filter"] * 5 + ["long"] * 3 + ["pruned"] * (not draw.batch)
    method = draw.pick(methods)
    rows, count, dims, k = _search_shape(draw, method)
    dtype, metric = draw.dtype(POINTS), draw.pick([*oracles.METRICS, "euclidean", "precomputed"])
    make, has_queries = points, draw.chance(0.5) or method == "long"
    if method == "pruned":
        make, has_queries = _clusters, False
        dtype, metric = draw.dtype(["float32", "float64"]), draw.pick(oracles.METRICS[:3])
    if metric == "precomputed":
        rows = min(rows, 1_000_000 // max(count, 1) if has_queries else 1000)
    count = count if has_queries else rows
    include_self = draw.chance(0.5) and not has_queries
    if metric == "precomputed":
        operands = {"data": lambda _: distance_matrix(draw, (count, rows), dtype)}
        include_self |= has_queries
    else:
        operands = {"data": lambda _: make(draw, rows, dims, dtype)}
        if has_queries:
            operands["queries"] = lambda drawn: queries_near(draw, drawn["data"], count)
    if draw.chance(0.4):
        operands["where"] = lambda _: draw.rng.random(rows) < draw.pick([0, 0.01, 0.5, 0.9, 1])

    options = {"k": k, "metric": metric, "include_self": include_self}

    def make_check(**arrays):
        sample_size = max(min(30_000_000 // max(rows * dims, 1), 500_000 // max(rows, 1)), 8)
        sample = np.sort(draw.rng.permutation(count)[:sample_size])
        return functools.partial(check_knn, draw, sample, **arrays, **options)

    # The reference sorts all distances of each query.
    is_sortable = rows * count * (draw.batch or 1) <= (10**8 if draw.on_gpu else 10**6)
    return Problem(jo.knn, operands, options, make_check, ("native", "xla")[: 1 + is_sortable])


def farthest_points(draw):
    # Below 8 columns, NumPy adds in the same order, so even rounded ties fall the same way.
    dims, dtype = draw.pick([0, 1, 2, 3, 3, 3, 4, 7]), draw.dtype(POINTS)
    rows, count = draw.extents(draw.budget(1_000_000), 100_000, 1000)
    operands = {
        "data": lambda _: points(draw, rows, dims, dtype),
        "start": lambda _: draw.integers((), np.int32, 0, rows - 1),
    }
    if draw.chance(0.4):
        operands["where"] = lambda _: draw.rng.random(rows) < draw.pick([0, 0.01, 0.5, 0.9, 1])

    def make_check(**arrays):
        wanted = oracles.farthest_points(count=count, **arrays)
        return lambda got, _: assert_none(got != wanted, "wrong indices", got=got, wanted=wanted)

    return Problem(jo.farthest_points, operands, {"count": count}, make_check, ("native",))


def _float32_search(draw, dims, is_periodic):
    """The operands and the number of queries. Float32 hides the order of a float64 sum."""
    rows, count = draw.extents(draw.budget(1_000_000) // max(dims, 1), 1000, 1000)
    operands = {"data": lambda _: points(draw, rows, dims, np.dtype("f"))}
    if draw.chance(0.5) or rows**2 * dims > draw.budget(1_000_000):
        operands["queries"] = lambda drawn: queries_near(draw, drawn["data"], count)
    if draw.chance(0.4):
        operands["where"] = lambda _: draw.rng.random(rows) < draw.pick([0, 0.01, 0.5, 0.9, 1])
    if is_periodic:
        operands["box"] = lambda _: np.float32(draw.rng.choice([0.3, 1, 7, 1e9, np.inf], dims))
    return operands, count if "queries" in operands else rows


def _assert_same_lists(got, wanted):
    for name, x, y in zip(("distances", "indices", "counts"), got, wanted, strict=False):
        assert_none(x != y, f"wrong {name}", got=x, wanted=y)


def radius_neighbors(draw):
    dims = draw.pick([0, 1, 2, 3, 3, 3, 5, 8, 9, 20])
    operands, count = _float32_search(draw, dims, draw.chance(0.5))
    shape, radii = draw.pick([(), (count,)]), [0, 1e-30, 0.1, 0.3, 1, 5, 1e4, np.inf, np.nan, -1]
    operands["radius"] = lambda _: np.asarray(draw.rng.choice(radii, shape), np.float32)
    options = {
        "size": draw.extent(300),
        "metric": draw.pick(["euclidean", "euclidean", "sqeuclidean", "manhattan", "chebyshev"]),
        "include_self": "queries" not in operands and draw.chance(0.5),
    }
    if dims == 0:
        options["metric"] = "euclidean"  # SciPy has no maximum of no columns.

    def make_check(**arrays):
        wanted = oracles.radius_neighbors(**arrays, **options)
        return lambda got, _: _assert_same_lists(got, wanted)

    return Problem(jo.radius_neighbors, operands, options, make_check, ("native",))


def knn_in_a_box(draw):
    operands, _ = _float32_search(draw, draw.pick([1, 2, 3, 3, 3, 6, 20]), True)
    options = {
        "k": draw.extent(300),
        "include_self": "queries" not in operands and draw.chance(0.5),
    }

    def make_check(**arrays):
        wanted = oracles.knn(**arrays, **options)
        return lambda got, _: _assert_same_lists(got, wanted)

    return Problem(jo.knn, operands, options, make_check, ("native",))
