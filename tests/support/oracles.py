"""Reference results, computed independently in NumPy and SciPy with float64."""

import itertools

import numpy as np
import scipy.optimize
from scipy.spatial.distance import cdist

METRICS = ("euclidean", "sqeuclidean", "cosine", "manhattan", "dot")
OTHER_METRICS = ("correlation", "hellinger", "haversine", "chebyshev", "hamming", "jaccard")


def top_k(x, k, axis=-1, largest=True):
    x = np.asarray(x)
    comparable = x if x.dtype.kind in "iu" else x.astype(np.float64)
    ranks = np.unique(comparable, return_inverse=True)[1].reshape(x.shape)
    order = np.argsort(-ranks if largest else ranks, axis=axis, kind="stable")
    indices = np.take(order, np.arange(k), axis=axis)
    return np.take_along_axis(x, indices, axis), indices


def distances(x, y, metric):
    x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
    with np.errstate(all="ignore"):
        if metric in OTHER_METRICS:
            finite = np.isfinite(x).all(axis=1)[:, None] & np.isfinite(y).all(axis=1)
            return np.where(finite, _other_distances(x, y, metric), np.nan)
        if metric == "dot":
            return -np.einsum("id,jd->ij", x, y)
        if metric != "cosine":
            return cdist(x, y, "cityblock" if metric == "manhattan" else metric)
        x, y = _near_one(x), _near_one(y)
        # Half the squared chord, since 1 - cos loses nearly parallel rows even in float64.
        norms = [np.linalg.norm(rows, axis=1, keepdims=True) for rows in (x, y)]
        units = [rows / np.where(n == 0, 1, n) for rows, n in zip((x, y), norms, strict=True)]
        chords = cdist(*units, "sqeuclidean") / 2
        chords[chords < 1e-30] = 0  # Parallel, except for the rounding of `units`.
        return np.where(((norms[0] == 0) != (norms[1] == 0).T) & ~np.isnan(chords), 1, chords)


def distance_gradients(x, y, cotangent, metric):
    """The gradients of euclidean or sqeuclidean distances, from direct differences."""
    differences = np.float64(x)[:, None] - np.float64(y)[None]
    lengths = np.linalg.norm(differences, axis=2)
    slopes = 2.0 if metric == "sqeuclidean" else 1 / np.where(lengths == 0, np.inf, lengths)
    terms = (cotangent * slopes)[..., None] * differences
    return terms.sum(axis=1), -terms.sum(axis=0)


def _other_distances(x, y, metric):
    if metric == "correlation":
        centred = (
            np.longdouble(rows) - np.longdouble(rows).mean(axis=1)[:, None] for rows in (x, y)
        )
        return distances(*centred, "cosine")
    if metric == "hellinger":
        return np.sqrt(distances(np.sqrt(x), np.sqrt(y), "cosine"))
    if metric == "haversine":
        sines = np.sin((x[:, None] - y) / 2) ** 2
        shares = sines[..., 0] + np.cos(x[:, :1]) * np.cos(y[:, 0]) * sines[..., 1]
        return 2 * np.arcsin(np.sqrt(np.clip(shares, 0, 1)))
    return cdist(x != 0, y != 0, metric) if metric == "jaccard" else cdist(x, y, metric)


def _near_one(rows):
    """Scaled by powers of two, so that their squares neither overflow nor underflow."""
    return np.ldexp(rows, -np.frexp(abs(rows).max(axis=1, keepdims=True, initial=0))[1])


def periodic_distances(x, y, metric, box):
    """The least distance over all the images that could be the nearest."""
    x, y, box = (np.asarray(a, np.float64) for a in (x, y, box))
    with np.errstate(all="ignore"):
        if box.ndim == 1:
            gaps = np.fmod(abs(np.fmod(x, box)[:, None] - np.fmod(y, box)), box)
            gaps = np.minimum(gaps, box - gaps)
            if metric in ("manhattan", "chebyshev"):
                return gaps.sum(axis=2) if metric == "manhattan" else gaps.max(axis=2, initial=0)
            squares = np.square(gaps).sum(axis=2)
        else:
            inverse, gaps = np.linalg.inv(box), x[:, None] - y
            gaps -= np.round(gaps @ inverse) @ box
            squares = np.square(gaps).sum(axis=2)
            # An image that is n cells away is at least n - 1/2 of the cell's heights away.
            longest = np.sqrt(squares.max(initial=0, where=np.isfinite(squares)))
            reach = np.int64(longest * np.linalg.norm(inverse, axis=0) + 0.5)
            for cells in itertools.product(*(range(-n, n + 1) for n in reach)):
                image = gaps + np.array(cells) @ box
                squares = np.minimum(squares, np.einsum("ijd,ijd->ij", image, image))
        return squares if metric == "sqeuclidean" else np.sqrt(squares)


def knn(data, k, queries=None, metric="euclidean", include_self=False, where=None, box=None):
    data = np.asarray(data)
    result_type = np.float64 if data.dtype == np.float64 else np.float32
    data = data.astype(result_type)
    query_rows = data if queries is None else np.asarray(queries)
    precomputed = metric == "precomputed"
    with np.errstate(over="ignore"):
        if box is not None:
            matrix = periodic_distances(query_rows, data, metric, box).astype(result_type)
        else:
            matrix = data if precomputed else distances(query_rows, data, metric)
            matrix = matrix.astype(result_type)
    if not precomputed:
        matrix[:, ~np.isfinite(data).all(axis=1)] = np.inf
        matrix[~np.isfinite(query_rows).all(axis=1)] = np.inf
    if where is not None:
        matrix[:, ~np.asarray(where)] = np.inf
        if queries is None and len(matrix) == len(where):
            matrix[~np.asarray(where)] = np.inf
    matrix[np.isnan(matrix)] = np.inf
    if queries is None and not include_self:
        np.fill_diagonal(matrix, np.inf)
    matrix = np.pad(matrix, ((0, 0), (0, max(k - matrix.shape[1], 0))), constant_values=np.inf)
    is_not_self = np.ones(matrix.shape, bool)
    if include_self and not precomputed:
        np.fill_diagonal(is_not_self, matrix.diagonal() == np.inf)
    indices = np.lexsort((matrix, is_not_self), axis=1)[:, :k]
    nearest = np.take_along_axis(matrix, indices, axis=1)
    return nearest, np.where(nearest == np.inf, -1, indices)


def radius_neighbors(data, radius, *, size, **options):
    nearest, indices = knn(data, max(np.shape(data)[0], np.shape(data)[1], size), **options)
    within = (nearest <= np.asarray(radius, nearest.dtype).reshape(-1, 1)) & (indices >= 0)
    order = np.argsort(~within, axis=1, kind="stable")[:, :size]
    lists = np.where(within, nearest, np.inf), np.where(within, indices, -1)
    return *(np.take_along_axis(x, order, axis=1) for x in lists), within.sum(axis=1)


def farthest_points(data, count, start=0, where=None):
    data, chosen = np.asarray(data, np.float64), np.full(count, -1)
    left = np.flatnonzero(np.isfinite(data).all(axis=1) & (True if where is None else where))
    if not 0 <= start < len(data):
        return chosen
    nearest = np.full(len(left), np.inf)
    for step in range(min(count, len(left))):
        at = (left == start if step == 0 else nearest).argmax()
        chosen[step], left, nearest = left[at], np.delete(left, at), np.delete(nearest, at)
        with np.errstate(over="ignore"):
            squares = (data[left] - data[chosen[step]]) ** 2
            nearest = np.minimum(nearest, squares.sum(axis=1))
    return chosen


def strengths(distances):
    """UMAP's membership strengths of each row's neighbours, which exclude the row itself."""
    k = distances.shape[1]
    result = np.zeros(distances.shape)
    for row, row_distances in enumerate(np.asarray(distances, np.float64)):
        gaps = np.maximum(row_distances - row_distances[row_distances > 0].min(), 0)

        def excess(sigma, gaps=gaps):
            return np.exp(-gaps / sigma).sum() - np.log2(k + 1)

        floor = 1e-3 * row_distances.sum() / (k + 1)
        sigma = floor if excess(floor) > 0 else scipy.optimize.brentq(excess, floor, 1e9 * floor)
        result[row] = np.exp(-gaps / sigma)
    return result


def fuzzy_graph(distances, indices):
    """The dense graph, for neighbours without the row itself or empty slots."""
    directed = np.zeros((len(indices), len(indices)))
    np.put_along_axis(directed, indices, strengths(distances), axis=1)
    return directed + directed.T - directed * directed.T
