"""The table of bad calls, which test_ops.py runs."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxops as jo

X = np.zeros((6, 3), np.float32)
MASK = X > 0
BYTES = X.astype(np.uint8)
KEY = np.zeros(2, np.uint32)
NEIGHBORS = jo.Neighbors(X, X.astype(np.int32))


def traced(function, **values):
    return lambda: jax.jit(function)(**values)


def shaped(function, *shape, dtype=np.float32):
    return lambda: jax.eval_shape(function, jax.ShapeDtypeStruct(shape, dtype))


# A call, its error, and a pattern for its message: the op, the argument, the value, the remedy.
ERRORS = [
    (lambda: jo.top_k(X, 4), ValueError, "top_k: k.*length 3.*at most 3, got 4"),
    (lambda: jo.top_k(X, -1), ValueError, "top_k: k.*at least 0, got -1"),
    (lambda: jo.top_k(X, 1.0), TypeError, "top_k: k.*integer, got 1.0"),
    (lambda: jo.top_k(X, True), TypeError, "top_k: k.*integer, got True"),
    (traced(jo.top_k, x=X, k=1), TypeError, "top_k: k.*static.*static_argnames"),
    (lambda: jo.top_k(X, 1, axis=2), ValueError, "top_k: axis.*at most 1, got 2"),
    (lambda: jo.top_k(X, 1, largest="no"), TypeError, "top_k: largest.*got 'no'"),
    (lambda: jo.top_k(1.0, 1), ValueError, r"top_k: x.*shape \(\).*reshape"),
    (lambda: jo.top_k(X > 0, 1), TypeError, "top_k: x.*got bool.*astype"),
    (lambda: jo.top_k(X * 1j, 1), TypeError, "top_k: x.*got complex64"),
    (lambda: jo.top_k(X.astype(jnp.int4), 1), TypeError, "top_k: x.*got int4"),
    (lambda: jo.top_k(X, 1, implementation="cuda"), ValueError, "top_k: implementation.*'cuda'"),
    (shaped(lambda x: jo.top_k(x, 1), 2**31 + 1), ValueError, "top_k.*2147483649.*jax_enable_x64"),
    (
        shaped(jo.pairwise_distances, *jax.export.symbolic_shape("n, 3")),
        TypeError,
        r"pairwise_distances: x.*symbolic shape \(n, 3\)",
    ),
    (lambda: jo.pairwise_distances(X[0]), ValueError, r"pairwise_distances: x.*\(3,\).*reshape"),
    (lambda: jo.pairwise_distances(X, X.T), ValueError, r"pairwise_distances: x.*y.*\(3, 6\)"),
    (lambda: jo.pairwise_distances(X, metric="precomputed"), ValueError, "metric.*'precomputed'"),
    (lambda: jo.knn("data", 1), TypeError, "knn: data.*got str.*convert"),
    (lambda: jo.knn(X[None], 1), ValueError, r"knn: data.*\(1, 6, 3\).*vmap"),
    (lambda: jo.knn(X, -2), ValueError, "knn: k.*at least 0, got -2"),
    (lambda: jo.knn(X, 1, metric="l2"), ValueError, "knn: metric.*'euclidean'.*got 'l2'"),
    (lambda: jo.knn(X, 1, queries=X.T), ValueError, r"knn: data.*queries.*\(3, 6\).*columns"),
    (lambda: jo.knn(X, 1, queries=X, include_self=True), ValueError, "knn: include_self.*queries"),
    (lambda: jo.knn(X, 1, where=np.ones(6)), TypeError, "knn: where.*bool, got float32"),
    (lambda: jo.knn(X, 1, where=np.ones(5, bool)), ValueError, r"knn: where.*\(6,\), got \(5,\)"),
    (lambda: jo.knn(X, 1, metric="precomputed"), ValueError, r"knn.*\(6, 3\).*include_self=True"),
    (lambda: jo.knn(X, 1, queries=X, metric="precomputed"), ValueError, "knn: queries.*as data"),
    (shaped(lambda x: jo.knn(x, 1), 2**31 + 1, 1), ValueError, "knn: data.*jax_enable_x64"),
    (lambda: jo.fuzzy_graph(X), TypeError, "fuzzy_graph: neighbors.*got ndarray.*knn"),
    (lambda: jo.fuzzy_graph(NEIGHBORS[::-1]), TypeError, "fuzzy_graph: neighbors.indices.*order"),
    (lambda: jo.fuzzy_graph((X[:2], NEIGHBORS[1])), ValueError, r"fuzzy_graph.*\(2, 3\).*\(6, 3\)"),
    (lambda: jo.fuzzy_graph(NEIGHBORS, n_neighbors=5), ValueError, "n_neighbors=5.*3 columns"),
    (lambda: jo.fuzzy_graph(NEIGHBORS, n_neighbors=1), ValueError, "n_neighbors.*2, got 1"),
    (lambda: jo.umap(X, 0), TypeError, r"umap: key.*got 0.*jax.random.key"),
    (lambda: jo.umap(X, np.stack([KEY, KEY])), TypeError, r"umap: key.*\(2, 2\)"),
    (lambda: jo.umap(X, KEY, metric="dot"), ValueError, "umap: metric.*got 'dot'"),
    (lambda: jo.umap(X, KEY, metric="precomputed"), ValueError, r"umap.*square.*\(6, 3\)"),
    (lambda: jo.umap(X, KEY, n_components=0), ValueError, "umap: n_components.*got 0"),
    (lambda: jo.umap(X, KEY, n_epochs=-1), ValueError, "umap: n_epochs.*got -1"),
    (lambda: jo.umap(X, KEY, min_dist=2), ValueError, "umap: min_dist.*spread=1.0, got 2"),
    (lambda: jo.umap(X, KEY, spread=np.nan), ValueError, "umap: spread.*finite.*got nan"),
    (traced(jo.umap, x=X, key=KEY, min_dist=0.1), TypeError, "umap: min_dist.*static"),
    (lambda: jo.umap(X, KEY, init="pca"), ValueError, "umap: init.*'spectral'.*got 'pca'"),
    (lambda: jo.umap(X, KEY, init=X), ValueError, r"umap: init.*\(6, 2\), got \(6, 3\)"),
    (lambda: jo.umap(X, KEY, neighbors=NEIGHBORS), ValueError, "umap: n_neighbors=15.*larger k"),
    (lambda: jo.umap(X[:4], KEY, n_neighbors=3, neighbors=NEIGHBORS), ValueError, "6 rows.*has 4"),
    (shaped(lambda x: jo.umap(x, KEY), 10**8, 2), ValueError, "umap.*edges.*fewer rows"),
    (lambda: jo.masked_fill(X, MASK.T, 0), ValueError, r"masked_fill: mask.*\(3, 6\).*\(6, 3\)"),
    (lambda: jo.masked_fill(X[0], MASK, 0), ValueError, r"masked_fill: mask.*\(6, 3\).*to \(3,\)"),
    (lambda: jo.masked_fill(X, MASK[:, 0], 0), ValueError, r"masked_fill.*rows.*mask\[:, None\]"),
    (lambda: jo.masked_fill(X, X, 0), TypeError, "masked_fill: mask.*got float32.*comparison"),
    (lambda: jo.masked_fill(X, MASK, X.T), ValueError, r"masked_fill: value.*\(3, 6\).*\(6, 3\)"),
    (lambda: jo.masked_fill(X, MASK, "0"), TypeError, "masked_fill: value.*number, got '0'"),
    (lambda: jo.masked_fill(X, MASK, None), TypeError, "masked_fill: value.*number, got None"),
    (lambda: jo.masked_fill(BYTES, MASK, 256), ValueError, "masked_fill: value is 256.*uint8"),
    (traced(jo.masked_fill, x=BYTES, mask=MASK, value=0.5), TypeError, "value.*float32.*uint8"),
    (lambda: jo.masked_fill(BYTES, MASK, jnp.int32(1)), TypeError, "value.*int32.*uint8.*astype"),
    (lambda: jo.masked_fill(X.astype(jnp.int4), MASK, 0), TypeError, "masked_fill: x.*got int4"),
    (lambda: jo.masked_fill(X, MASK.astype(jnp.uint4), 0), TypeError, "masked_fill: mask.*uint4"),
    (lambda: jo.masked_count(MASK, axis=2), ValueError, r"masked_count: axis.*\(6, 3\).*got 2"),
    (lambda: jo.masked_count(MASK, axis=(1, -1)), ValueError, r"masked_count.*\(1, -1\).*once"),
    (lambda: jo.masked_count(MASK, shape=(6, 4)), ValueError, r"masked_count.*\(6, 3\).*\(6, 4\)"),
    (lambda: jo.masked_count(True, shape=(2, -1)), ValueError, "masked_count.*shape.*got -1"),
    (lambda: jo.masked_count(True, shape=2**31), ValueError, "count.*2147483648.*jax_enable_x64"),
    (lambda: jo.masked_prefix_sum(MASK, shape=3), ValueError, r"prefix_sum.*\(6, 3\).*\(3,\)"),
    (shaped(jo.masked_prefix_sum, 2**31 + 1, dtype=bool), ValueError, "prefix_sum.*enable_x64"),
    (shaped(jo.flatnonzero, 2**31, dtype=bool), ValueError, "flatnonzero.*2147483648.*enable_x64"),
    (lambda: jo.flatnonzero(MASK, size=-1), ValueError, "flatnonzero: size.*at least 0, got -1"),
    (lambda: jo.flatnonzero(MASK, fill_value=2**31), ValueError, "fill_value is 2147483648.*int32"),
    (lambda: jo.masked_select(X, MASK[:, 0]), ValueError, r"masked_select.*\(6,\).*rows.*axis=0"),
    (lambda: jo.masked_select(X, MASK, axis=0), ValueError, r"masked_select.*\(6, 3\).*\(6,\)"),
    (lambda: jo.masked_select(X, MASK[0], axis=0), ValueError, r"masked_select.*\(3,\).*\(6,\)"),
    (lambda: jo.masked_select(1.0, [True], axis=0), ValueError, r"masked_select: axis=0.*\(\)"),
    (traced(jo.masked_select, x=X, mask=MASK, size=2), TypeError, "masked_select: size.*static"),
    (lambda: jo.masked_select(X, MASK, fill_value=X), ValueError, r"fill_value.*scalar.*\(6, 3\)"),
    (shaped(lambda x: jo.masked_select(x, True), 2**31), ValueError, "select: x.*jax_enable_x64"),
    (lambda: jo.masked_scatter(X, MASK, BYTES), TypeError, "scatter: source.*float32, got uint8"),
    (lambda: jo.masked_scatter(X, MASK, 1.0), ValueError, r"scatter: source.*\(\).*masked_fill"),
    (lambda: jo.masked_scatter(X, MASK[0], X.T, axis=1), ValueError, r"\(3, 6\).*\(6, any\)"),
    (lambda: jo.slice_assign(X, X[:2], 5), ValueError, "assign.*length 2.*start=5.*length 6"),
    (lambda: jo.slice_assign(X, X[:2], np.int8(-1)), ValueError, "assign.*start=-1 overruns"),
    (lambda: jo.slice_assign(X, X[:2], np.array(-7)), ValueError, "assign.*start=-7 overruns"),
    (lambda: jo.slice_assign(X[:2], X, 0), ValueError, "assign.*length 6.*start=0.*length 2"),
    (lambda: jo.slice_assign(X, X, 0.0), TypeError, "slice_assign: start.*integer, got 0.0"),
    (lambda: jo.slice_assign(X, X, jnp.zeros(())), TypeError, "assign: start.*got float32"),
    (lambda: jo.slice_assign(X, X, KEY), ValueError, r"slice_assign: start.*\(2,\).*vmap"),
    (lambda: jo.slice_assign(X, X[0], 0), ValueError, r"slice_assign: src.*\(3,\).*\(any, 3\)"),
    (lambda: jo.slice_assign(X, BYTES, 0), TypeError, "slice_assign: src.*float32, got uint8"),
    (lambda: jo.slice_assign(X, X, 0, axis=-3), ValueError, "slice_assign: axis.*-2, got -3"),
    (lambda: jo.slice_assign(X, X, [0, [0]]), ValueError, "assign: start.*sequence of 2.*vmap"),
    (lambda: jo.masked_fill(X, MASK, [0, [0]]), TypeError, "masked_fill: value.*number"),
    (lambda: jax.linear_transpose(lambda x: jo.take(x, 0), KEY)(KEY[0]), TypeError, "on integers"),
    (lambda: jo.take(X, MASK), TypeError, "take: indices.*got bool.*masked_select"),
    (lambda: jo.take(X, 2**40), ValueError, "take: indices.*too large, got 1099511627776"),
    (lambda: jo.take(X, 0, wrap_negative=1), TypeError, "take: wrap_negative.*got 1"),
    (lambda: jo.take(BYTES, 0, fill_value=-1), ValueError, "take: fill_value is -1.*uint8"),
    (lambda: jo.take(jax.random.split(jax.random.key(0)), 0), TypeError, "take: x.*key_data"),
]
