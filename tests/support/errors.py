"""The table of bad calls, which test_ops.py runs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxops as jo

X = np.zeros((6, 3), np.float32)
MASK = X > 0
BYTES = X.astype(np.uint8)
KEY = np.zeros(2, np.uint32)
KEYS = jax.random.split(jax.random.key(0))
NEIGHBORS = jo.Neighbors(X, X.astype(np.int32))
Q, KV = np.zeros((2, 5, 4, 3), np.float32), np.zeros((2, 5, 2, 3), np.float32)
IDS = np.zeros((2, 5), np.int32)
CACHE = jo.KVCache(KV, KV, IDS[:, 0])


def traced(function, **values):
    return lambda: jax.jit(function)(**values)


def shaped(function, *shape, dtype=np.float32):
    return lambda: jax.eval_shape(function, jax.ShapeDtypeStruct(shape, dtype))


def within(radius=1.0, data=X, size=2, **options):
    return lambda: jo.radius_neighbors(data, radius, size=size, **options)


def transform(new=X, x=X, embedding=X, key=KEY, **options):
    return lambda: jo.umap_transform(new, x, embedding, key, **options)


def attend(query=Q, key=KV, value=KV, **options):
    return lambda: jo.dot_product_attention(query, key, value, **options)


def step(query=Q, key=KV, value=KV, cache=CACHE, **options):
    return lambda: jo.cached_attention(query, key, value, cache, **options)


def step_on(**parts):
    return step(cache=CACHE._replace(**parts))


def create(*arguments, **options):
    return functools.partial(jo.KVCache.create, *arguments, **options)


def for_flax(query=Q, key=KV, **options):
    return functools.partial(jo.flax.attention_fn, query, key, key, **options)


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
    (
        lambda: jo.pairwise_distances(X, metric="haversine"),
        ValueError,
        r"2 columns.*\(6, 3\).*radians",
    ),
    (lambda: jo.knn(-np.eye(3), 1, metric="hellinger"), ValueError, "knn.*negative.*data holds -1"),
    (
        shaped(lambda x: jo.knn(x, 1, metric="jaccard"), 2, 2**24 + 1),
        ValueError,
        "most 16777216 columns",
    ),
    (lambda: jo.knn(X, 1, metric=np.correlate), TypeError, "knn: JAX cannot trace.*jax.numpy"),
    (lambda: jo.knn(X, 1, metric=lambda q, x: q - x), TypeError, r"knn.*one real number.*\(3,\)"),
    (lambda: jo.knn("data", 1), TypeError, "knn: data.*got str.*convert"),
    (lambda: jo.knn(X[None], 1), ValueError, r"knn: data.*\(1, 6, 3\).*vmap"),
    (lambda: jo.knn(X, 1, recall_target=99), ValueError, "knn: recall_target.*at most 1.*0.99"),
    (lambda: jo.knn(X, 1, recall_target=0), ValueError, "knn: recall_target.*above 0"),
    (lambda: jo.knn(X, 1, recall_target=None), TypeError, "knn: recall_target.*number"),
    (within(size=-1), ValueError, "radius_neighbors: size.*at least 0, got -1"),
    (within(-0.5), ValueError, "radius_neighbors: radius.*at least 0, got -0.5"),
    (within(np.nan, metric="dot"), ValueError, "radius must be a number, got nan"),
    (within(X[0]), ValueError, r"radius must have shape \(\) or \(6,\), got \(3,\)"),
    (within(None), TypeError, "radius_neighbors: radius.*NoneType"),
    (within(queries=X, include_self=True), ValueError, "radius_neighbors: include_self.*queries"),
    (within(box=2.0), ValueError, r"box must have shape \(3,\) or \(3, 3\).*got \(\)"),
    (within(box=[1, 0, 1]), ValueError, "side lengths of box must be above 0, got 0.0.*inf"),
    (within(box=np.ones((3, 3))), ValueError, "rows of box must be finite and linearly indep"),
    (within(data=X.T, box=np.eye(6)), ValueError, r"box of shape \(6, 6\).*at most 3 dim"),
    (within(box=[1] * 3, metric="cosine"), ValueError, "box.*cannot go with metric='cosine'"),
    (within(box=np.eye(3), metric="manhattan"), ValueError, r"\(3, 3\) cannot go with.*manh"),
    (shaped(lambda x: within(data=x)(), 2**31, 1), ValueError, "neighbors: data has 2147483648"),
    (lambda: jo.knn(X, 1, box=X[0] + 1, metric=jnp.dot), ValueError, "knn: a box.*a function"),
    (shaped(lambda x: jo.knn(x, 1, box=[1]), 2**30 + 1, 1), ValueError, "a box takes at most"),
    (
        lambda: jo.knn(X, 1, box=[1] * 3, mesh=jax.make_mesh((1,), ("x",))),
        ValueError,
        "knn: box cannot go with mesh",
    ),
    (lambda: jo.farthest_points(Q, 1), ValueError, r"farthest_points: data.*\(2, 5, 4, 3\)"),
    (lambda: jo.farthest_points(X, -1), ValueError, "farthest_points: count.*at least 0, got -1"),
    (lambda: jo.farthest_points(X, 1, start=6), ValueError, "points: start.*at most 5, got 6"),
    (lambda: jo.farthest_points(X, 1, start=0.0), TypeError, "points: start.*integer.*float32"),
    (lambda: jo.farthest_points(X, 1, start=IDS[0]), ValueError, r"start.*\(5,\).*vmap"),
    (lambda: jo.farthest_points([[1e200]], 1), ValueError, "points: data.*too large.*rescale"),
    (shaped(lambda x: jo.farthest_points(x, 1), 2**31, 1), ValueError, "data has 2147483648 rows"),
    (lambda: jo.estimate_recall(X, X), TypeError, "estimate_recall: neighbors.*got ndarray.*knn"),
    (lambda: jo.estimate_recall(X, jo.knn(X[:4], 1)), ValueError, r"recall:.*\(4, 1\).*6 queries"),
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
    (lambda: jo.umap(X, KEY, min_dist=0, spread=1e-30), ValueError, "umap: spread=1e-30.*float32"),
    (lambda: jo.umap(X, KEY, spread=1e300), ValueError, r"umap: spread=1e\+300.*nearer to 1"),
    (lambda: jo.umap(X, KEY, a=1e39, b=1), ValueError, r"umap: a is 1e\+39, too large.*float32"),
    (lambda: jo.umap(X, KEY, learning_rate=1e39), ValueError, "umap: learning_rate.*for float32"),
    (lambda: jo.umap(X, KEY, learning_rate=1e30), ValueError, "umap: learning_rate.*at most 9"),
    (lambda: jo.umap(X, KEY, repulsion_strength=1e36), ValueError, "umap: repulsion_str.*at most"),
    (traced(jo.umap, x=X, key=KEY, min_dist=0.1), TypeError, "umap: min_dist.*static"),
    (lambda: jo.umap(X, KEY, init="tsne"), ValueError, "umap: init.*'spectral'.*got 'tsne'"),
    (lambda: jo.umap(X, KEY, init="pca", n_components=4), ValueError, "umap: init='pca'.*most 3"),
    (lambda: jo.umap(X[:3], KEY, init="pca", metric="precomputed"), ValueError, "umap.*needs rows"),
    (lambda: jo.umap(X, KEY, init=X), ValueError, r"umap: init.*\(6, 2\), got \(6, 3\)"),
    (lambda: jo.umap(X, KEY, neighbors=NEIGHBORS), ValueError, "umap: n_neighbors=5.*larger k"),
    (lambda: jo.umap(X[:4], KEY, n_neighbors=3, neighbors=NEIGHBORS), ValueError, "6 rows.*has 4"),
    (lambda: jo.umap(X, KEY, a=1), ValueError, "umap: a and b.*a=1 and b=None.*both"),
    (lambda: jo.umap(X, KEY, a=1, b=0), ValueError, "umap: b.*above 0, got 0"),
    (lambda: jo.umap(X, KEY, labels=X[:, 0]), TypeError, "umap: labels.*got float32.*number"),
    (lambda: jo.umap(X, KEY, labels=IDS[0]), ValueError, r"umap: labels.*\(6,\), got \(5,\)"),
    (lambda: jo.fuzzy_graph(NEIGHBORS, target_weight=2), ValueError, "target_weight.*1, got 2"),
    (transform(new=X.T), ValueError, r"umap_transform: new.*\(3, 6\).*x.*columns"),
    (transform(embedding=X[:5]), ValueError, "umap_transform: embedding has 5 rows.*x has 6"),
    (transform(embedding=X[0]), ValueError, r"umap_transform: embedding.*\(3,\)"),
    (transform(key=0), TypeError, "umap_transform: key.*got 0"),
    (transform(metric="dot"), ValueError, "umap_transform: metric.*got 'dot'"),
    (transform(metric="precomputed"), ValueError, r"umap_transform.*\(6, 3\).*x has 6 rows"),
    (transform(n_neighbors=1), ValueError, "umap_transform: n_neighbors.*2, got 1"),
    (transform(n_epochs=-1), ValueError, "umap_transform: n_epochs.*got -1"),
    (transform(neighbors=NEIGHBORS), ValueError, "umap_transform: n_neighbors.*3 columns"),
    (transform(X[:2], n_neighbors=3, neighbors=NEIGHBORS), ValueError, "6 rows and new has 2"),
    (shaped(lambda x: jo.umap(x, KEY), 2**31, 2), ValueError, "umap.*at most.*fewer rows"),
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
    (lambda: jo.masked_fill(KEYS, True, 0), TypeError, "masked_fill: x.*key_data"),
    (lambda: jo.take(KEYS, 0, fill_value=KEYS[0]), TypeError, "take: fill_value.*numbers"),
    (lambda: jo.take(KEYS, 0, axis=None), TypeError, "take.*PRNG keys.*axis=0"),
    (lambda: jo.take({"a": X, "b": X.T}, 0), ValueError, r"take.*one length.*'a'.*6.*'b'.*3"),
    (lambda: jo.take({"a": X, "step": 1}, 0), ValueError, r"take.*shape \(\) of x\['step'\]"),
    (lambda: jo.take((X, BYTES), 0, fill_value=-1), ValueError, r"fill_value for x\[1\] is -1"),
    (lambda: jo.take((X, X), 0, fill_value=[0, 1]), ValueError, "take: fill_value.*structure"),
    (lambda: jo.masked_select((X, X), MASK), TypeError, "masked_select: a pytree.*axis=0"),
    (lambda: jo.masked_select([X, X.T], MASK[0], axis=1), ValueError, r"x\[1\].*\(3, 6\)"),
    (lambda: jo.masked_select(X, MASK.T, axis=(1, 0)), ValueError, r"adjacent.*\(1, 0\)"),
    (lambda: jo.masked_select(X, MASK, axis=()), ValueError, r"masked_select.*adjacent.*\(\)"),
    (lambda: jo.masked_scatter((X, X), MASK, X, axis=(0, 1)), ValueError, "source.*structure"),
    (lambda: jo.masked_scatter(KEYS, [1, 0], KEY[None], axis=0), TypeError, "kind of PRNG keys"),
    (lambda: jo.nonzero(X), TypeError, "nonzero: mask.*float32"),
    (lambda: jo.nonzero(MASK, size=-1), ValueError, "jaxops.nonzero: size.*at least 0, got -1"),
    (attend(X), ValueError, r"dot_product_attention: query.*\(6, 3\).*reshape"),
    (attend(Q.astype(int)), TypeError, "dot_product_attention: query.*floats, got int32"),
    (attend(key=KV.astype("f2")), TypeError, "attention: key.*float32, got float16.*astype"),
    (attend(value=KV.astype("f2")), TypeError, "attention: value.*float32, got float16"),
    (attend(key=KV[:1]), ValueError, r"attention: key.*\(1, 5, 2, 3\).*\(2, any, any, 3\)"),
    (attend(value=KV[:, :4]), ValueError, r"attention: value.*\(2, 4, 2, 3\).*\(2, 5, 2, any\)"),
    (attend(Q[:, :, :3]), ValueError, "attention: query has 3 heads and key has 2.*multiple"),
    (attend(mask=MASK), ValueError, r"attention: mask.*\(6, 3\).*\(2, 4, 5, 5\)"),
    (attend(mask=X[:5, :1]), TypeError, "attention: mask.*got float32.*comparison"),
    (attend(bias=Q), ValueError, r"attention: bias.*\(2, 5, 4, 3\).*\(2, 4, 5, 5\)"),
    (attend(bias=True), TypeError, "attention: bias.*got bool"),
    (attend(scale=X[0]), ValueError, r"attention: scale.*scalar.*\(3,\).*multiply"),
    (attend(scale=np.inf), ValueError, "attention: scale.*finite, got inf"),
    (attend(softcap=0), ValueError, "attention: softcap.*above 0, got 0"),
    (attend(softcap=1e300), ValueError, "attention: softcap.*too large for float32"),
    (attend(scale=-1e39), ValueError, "attention: scale.*too large for float32"),
    (attend(is_causal="yes"), TypeError, "attention: is_causal.*got 'yes'"),
    (attend(query_seq_lengths=IDS), ValueError, r"query_seq_lengths.*\(2,\), got \(2, 5\)"),
    (attend(key_value_seq_lengths=[1.0, 2]), TypeError, "key_value_seq_lengths.*got float32"),
    (attend(query_offset=2**40), ValueError, "query_offset.*too large, got 1099511627776"),
    (attend(local_window_size=(3, -1)), ValueError, "local_window_size.*at least 0, got -1"),
    (attend(local_window_size=(1, 2, 3)), ValueError, r"window_size.*\(1, 2, 3\).*\(left, right\)"),
    (attend(segment_ids=IDS.T), ValueError, r"attention: segment_ids.*\(5, 2\).*\(2, 5\)"),
    (attend(Q[:, :3], segment_ids=IDS), ValueError, "segment_ids.*3 queries and 5 keys.*tuple"),
    (attend(segment_ids=(IDS,) * 3), ValueError, "attention: segment_ids is a tuple of 3"),
    (attend(segment_ids=(IDS, IDS.astype("u4"))), TypeError, r"segment_ids\[1\].*got uint32"),
    (attend(implementation="cudnn"), ValueError, "attention: implementation.*got 'cudnn'"),
    (
        traced(jo.dot_product_attention, query=Q, key=KV, value=KV, local_window_size=2),
        TypeError,
        "attention: local_window_size.*static",
    ),
    (
        shaped(lambda x: jo.dot_product_attention(x, x, x), 1, 2**29 + 1, 1, 1),
        ValueError,
        "attention: query has 536870913 tokens.*536870912",
    ),
    (step(Q[0]), ValueError, r"cached_attention: query.*four dimensions.*\(5, 4, 3\)"),
    (step(Q[:, :1]), ValueError, r"cached_attention: key.*\(2, 5, 2, 3\).*\(2, 1, any, any\)"),
    (step(cache=(KV, KV)), TypeError, "cached_attention: cache.*got tuple.*KVCache.create"),
    (step(new_lengths=IDS[0]), ValueError, r"cached_attention: new_lengths.*\(2,\), got \(5,\)"),
    (step_on(keys=Q), ValueError, r"cache.keys.*\(2, 5, 4, 3\).*\(2, any, 2, 3\)"),
    (step_on(values=KV[:, :4]), ValueError, r"cache.values.*\(2, 4, 2, 3\).*\(2, 5, 2, 3\)"),
    (step_on(values=KV.astype("f2")), TypeError, "cache.values.*float32, got float16"),
    (step_on(lengths=np.int32([0])), ValueError, r"cache.lengths has shape \(1,\).*\(2,\)"),
    (step_on(page_table=IDS.T), ValueError, r"cache.page_table.*\(5, 2\).*\(2, any\)"),
    (
        shaped(lambda x: step_on(page_table=x)(), 2, 2**27, dtype=np.int32),
        ValueError,
        "cached_attention: cache has 671088640 tokens",
    ),
    (create(1, 2**29 + 1, 1, 1), ValueError, "KVCache.create: capacity.*got 536870913"),
    (create(1, 8, 1, 1, jnp.int8), TypeError, "KVCache.create: dtype.*got int8"),
    (create(1, 8, 1, 1, jnp.float4_e2m1fn), TypeError, "KVCache.create: dtype.*8 bits"),
    (create(1, 8, 1, 1, page_size=0), ValueError, "KVCache.create: page_size.*got 0"),
    (create(1, 8, 1, 1, num_pages=4), ValueError, "KVCache.create: num_pages=4.*page_size"),
    (for_flax(dropout_rate=0.1), ValueError, "attention_fn: dropout.*0.1.*deterministic=True"),
    (for_flax(module=object()), ValueError, "attention_fn.*module, got object.*sow_weights"),
    (for_flax(einsum_dot_general=max), ValueError, "attention_fn: einsum_dot_general.*max"),
    (for_flax(Q[None]), ValueError, r"attention_fn.*\(1, 2, 5, 4, 3\).*same batch dimensions"),
    (lambda: jo.rms_norm(BYTES), TypeError, "rms_norm: x.*floats, got uint8.*astype"),
    (lambda: jo.rms_norm(1.0), ValueError, r"rms_norm: x.*shape \(\).*reshape"),
    (lambda: jo.rms_norm(X, X), ValueError, r"rms_norm: weight.*\(3,\).*got \(6, 3\).*vmap"),
    (lambda: jo.rms_norm(X, BYTES[0]), TypeError, "rms_norm: weight.*got uint8"),
    (lambda: jo.rms_norm(X, eps=-1), ValueError, "rms_norm: eps.*at least 0, got -1"),
    (lambda: jo.rms_norm(X, eps=jnp.finfo("bfloat16").eps), TypeError, "of type bfloat16; pass a"),
    (traced(jo.rms_norm, x=X, eps=0.1), TypeError, "rms_norm: eps.*static"),
    (lambda: jo.rms_norm(X, implementation="cuda"), ValueError, "rms_norm: implementation.*'cuda'"),
    (lambda: jo.add_rms_norm(X, X[0]), ValueError, r"add_rms_norm: residual.*\(6, 3\), got \(3,\)"),
    (lambda: jo.add_rms_norm(X, X * 1j), TypeError, "add_rms_norm: residual.*got complex64"),
    (lambda: jo.add_rms_norm(X, None), TypeError, "add_rms_norm: residual.*got NoneType"),
    (lambda: jo.add_rms_norm(X, X, X[:, 0]), ValueError, r"add_rms_norm: weight.*got \(6,\)"),
    (lambda: jo.swiglu(X, X.T), ValueError, r"swiglu: up.*gate, \(6, 3\), got \(3, 6\).*reshape"),
    (lambda: jo.swiglu(MASK, X), TypeError, "swiglu: gate.*got bool.*astype"),
    (lambda: jo.swiglu(X, X, implementation=True), ValueError, "swiglu: implementation.*True"),
    (lambda: jo.rope(X, IDS), ValueError, r"rope: x.*got \(6, 3\).*x\[..., None, :\]"),
    (lambda: jo.rope(Q, IDS), ValueError, r"rope: x.*even size.*\(2, 5, 4, 3\).*frequencies"),
    (lambda: jo.rope(Q, IDS.T), ValueError, r"rope: positions.*\(2, 5\) or \(5,\).*got \(5, 2\)"),
    (lambda: jo.rope(Q, IDS[:, :1]), ValueError, r"rope: positions.*got \(2, 1\).*each token"),
    (lambda: jo.rope(Q[0], IDS), ValueError, r"rope: positions.*\(5, 4, 3\), got \(2, 5\)"),
    (lambda: jo.rope(Q, IDS > 0), TypeError, "rope: positions.*got bool"),
    (lambda: jo.rope(Q, IDS, base=0), ValueError, "rope: base.*above 0, got 0"),
    (traced(jo.rope, x=Q, positions=IDS, base=1e4), TypeError, "rope: base.*static"),
    (lambda: jo.rope(Q, IDS, interleaved=1), TypeError, "rope: interleaved.*got 1"),
    (lambda: jo.rope(Q, IDS, frequencies=X[0]), ValueError, r"frequencies.*at most 1.*\(3,\)"),
    (lambda: jo.rope(Q, IDS, frequencies=1.0), ValueError, r"rope: frequencies.*vector.*\(\)"),
    (lambda: jo.rope(Q, IDS, frequencies=[1]), TypeError, "rope: frequencies.*got int32"),
    (lambda: jo.linear(X, X.T), ValueError, r"linear: weight.*\(out, 3\).*\(3, 6\).*weight.T"),
    (lambda: jo.linear(X, X[0]), ValueError, r"linear: weight.*got \(3,\).*each output"),
    (lambda: jo.linear(X, BYTES), TypeError, "linear: weight.*got uint8.*astype"),
    (lambda: jo.linear(X, X, X[0]), ValueError, r"linear: bias.*\(6,\).*got \(3,\)"),
    (lambda: jo.linear(1.0, X), ValueError, r"linear: x.*shape \(\).*reshape"),
]
