"""The table of ops. A new op adds its rows here, and gets the tests of test_ops.py."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import jaxops as jo
from tests.support import (
    attention_oracles,
    cache_oracle,
    communities,
    mask_oracles,
    oracles,
    transformer_oracles,
)


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    targets: tuple[str, ...]
    call: Callable  # (*operands, implementation) -> arrays
    make: Callable  # (rng) -> operands
    expect: Callable | None  # (*operands) -> the same arrays, from an oracle
    differentiable: bool | None = True  # None if no result is floating.
    tolerance: float = 1e-5
    default: str = "native"  # What implementation=None runs on one device.
    instead_of_default: str | None = None
    gpu_has_float64: bool = True

    def operands(self, seed=0):
        return self.make(np.random.default_rng(seed))

    def batch(self, size):
        return tuple(map(np.stack, zip(*map(self.operands, range(size)), strict=True)))

    def bound(self, implementation):
        return functools.partial(
            self.call, implementation=implementation or self.instead_of_default
        )


def normal(*shapes):
    return lambda rng: tuple(rng.normal(size=shape).astype(np.float32) for shape in shapes)


def with_options(name, target, function, oracle, make, **options):
    call, expect = (functools.partial(f, **options) for f in (function, oracle))
    return Case(name, (target,), call, make, expect)


def masked_search(search):
    return lambda data, queries, where, **more: search(
        data, 3, queries=queries, where=where, metric="cosine", **more
    )


def make_masked_search(rng):
    return *normal((32, 5), (12, 5))(rng), rng.random(32) < 0.6


def masked_sampling(sample):
    return lambda data, start, where, **more: sample(data, 8, start=start, where=where, **more)


def make_masked_sampling(rng):
    return *with_indices((), 0, 32, (32, 3))(rng), rng.random(32) < 0.6


def radius_case(name, targets, make, radius, **options):
    """The operands are the data, and perhaps a box. The empty slots, at +inf, are replaced."""

    def bound(search):
        def call(data, box=None, **more):
            found = search(data, radius, size=6, box=box, **options, **more)
            where = np.where if search is oracles.radius_neighbors else jnp.where
            return where(found[1] >= 0, found[0], radius), *found[1:]

        return call

    return Case(name, targets, bound(jo.radius_neighbors), make, bound(oracles.radius_neighbors))


def make_box(rng):
    return *normal((32, 2))(rng), np.float32(rng.uniform(1.5, 2.5, 2))


def dense_graph(distances, indices, implementation):
    indptr, targets, weights = jo.fuzzy_graph(
        jo.Neighbors(distances, indices), implementation=implementation
    )
    edges, rows = jnp.arange(len(targets)), jnp.arange(len(indices))
    is_in_row = (indptr[:-1, None] <= edges[None]) & (edges[None] < indptr[1:, None])
    chosen = is_in_row[:, None] & (targets[None] == rows[:, None])[None]
    return jnp.sum(jnp.where(chosen, weights[None, None], 0), axis=-1)


def make_neighbors(rng):
    distances, indices = oracles.knn(*normal((24, 4))(rng), 5)
    return distances, indices.astype(np.int32)


def short_umap(x, key, implementation):
    # The layout is chaotic, so only a short, slow one can be compared across implementations.
    return jo.umap(
        x, key, n_neighbors=6, n_epochs=2, learning_rate=0.01, implementation=implementation
    )


def make_umap(rng):
    (x,) = normal((40, 3))(rng)
    return x * np.float32([4, 2, 1]), rng.integers(2**32, size=2, dtype=np.uint32)


def short_transform(new, x, embedding, key, implementation):
    options = {"n_neighbors": 6, "n_epochs": 6, "learning_rate": 0.01}
    return jo.umap_transform(new, x, embedding, key, implementation=implementation, **options)


def make_transform(rng):
    x, key = make_umap(rng)
    return *normal((12, 3))(rng), x, x[:, :2], key


def kmeans(x, key, implementation):
    """Each row gets its center, since the implementations number the clusters differently.

    Derivatives are tested on the first result, so that includes the inertia too.
    """
    centers, labels, inertia = jo.kmeans(x, 3, key, implementation=implementation)
    return centers[labels] + 0.01 * inertia, inertia


def make_blobs(rng):
    x = rng.normal(size=(12, 2)) / 64 + np.tile([[0, 0], [0, 3], [3, 0]], (4, 1))
    return np.float32(x), rng.integers(2**32, size=2, dtype=np.uint32)


def blob_centers(x, _):
    centers = np.tile(np.float64(x).reshape(4, 3, 2).mean(0), (4, 1))
    inertia = np.square(x - centers).sum()
    return centers + 0.01 * inertia, inertia


def leiden(weights, indptr, indices, key, implementation):
    return jo.leiden(jo.FuzzyGraph(indptr, indices, weights), key, implementation=implementation)


def make_cliques(rng):
    """All draws have the same edges, since vmap mixes their operands. Some weights are 0."""
    edges = scipy.sparse.csr_matrix(np.ones((16, 16)))
    groups = rng.permutation(np.repeat(np.arange(4), [3, 4, 4, 5]))
    weights = np.float32(groups[:, None] == groups).ravel()
    return weights, edges.indptr, edges.indices, rng.integers(2**32, size=2, dtype=np.uint32)


def data_movement_case(name, target, make, default="native", call=None, **options):
    """A masked op or slice op, with the oracle of the same name. `call` reorders the operands."""
    ours, oracle = (
        functools.partial(getattr(module, target), **options) for module in (jo, mask_oracles)
    )
    if call:
        ours, oracle = functools.partial(call, ours), functools.partial(call, oracle)
    floats = make(np.random.default_rng(0))[0].dtype == np.float32
    return Case(name, (target,), ours, make, oracle, floats or None, tolerance=0, default=default)


def with_mask(mask_shape, *shapes):
    return lambda rng: (*normal(*shapes)(rng), rng.random(mask_shape) < 0.6)


def with_indices(index_shape, low, high, *shapes):
    return lambda rng: (*normal(*shapes)(rng), np.int32(rng.integers(low, high, index_shape)))


def mask_second(op, x, value, mask, **more):
    return op(x, mask, value, **more)


def select_tree(x, y, mask, implementation):
    return jo.masked_select((x, y), mask, axis=(0, 1), size=20, implementation=implementation)


def expected_selected_tree(x, y, mask):
    parts = (a.reshape(mask.size, *a.shape[2:]) for a in (x, y))
    values, counts = zip(
        *(mask_oracles.masked_select(a, mask.ravel(), 0, 20) for a in parts), strict=True
    )
    return values, counts[0]


def scatter_tree(x, y, new_x, new_y, mask, implementation):
    sources = new_x, new_y
    return jo.masked_scatter((x, y), mask, sources, axis=(0, 1), implementation=implementation)


def expected_scattered_tree(x, y, new_x, new_y, mask):
    rows = mask_oracles.masked_scatter(x.reshape(mask.size, -1), mask.ravel(), new_x, 0)
    return rows.reshape(x.shape), mask_oracles.masked_scatter(y, mask, new_y)


def traced_start(op, dst, src, start, **more):
    return op(dst, src, jnp.asarray(start), **more)


def fill_second(op, x, fill, selector, **more):
    return op(x, selector, fill_value=fill, **more)


def padded_attention(attend, query, key, value, bias, lengths, mask, **more):
    options = {"key_value_seq_lengths": lengths, "is_causal": True, "query_offset": 2}
    return attend(query, key, value, bias, mask=mask, **options, **more)


def make_attention(rng):
    floats = normal((4, 5, 4, 3), (4, 7, 2, 3), (4, 7, 2, 2), (4, 5, 7))(rng)
    return *floats, rng.integers(2, 8, 4, np.int32), rng.random((4, 1, 1, 7)) < 0.8


def cache_step(query, key, value, keys, values, *integers, implementation):
    cache = jo.KVCache(keys, values, *integers)
    out, cache = jo.cached_attention(query, key, value, cache, implementation=implementation)
    return out, *cache[:3]


def expected_cache_step(query, key, value, *cache):
    out, cache = attention_oracles.cached(query, key, value, jo.KVCache(*cache))
    return out.value, *cache[:3]


def make_cache_step(rng):
    floats = normal((4, 2, 4, 3), (4, 2, 2, 3), (4, 2, 2, 2), (8, 3, 2, 3), (8, 3, 2, 2))(rng)
    return (
        *floats,
        rng.integers(5, size=4, dtype=np.int32),
        np.int32(rng.permutation(8)).reshape(4, 2),
    )


def packed_step_and_read(step, query, new, keys, values, lengths, counts, **implementation):
    """The new tokens are integers, because quantizing them has no derivative."""
    pools = (jo.Quantized(x, x[..., :1].astype(np.float32) / 8192) for x in (keys, values))
    new, options = new.astype(np.float32) / 64, {"local_window_size": 2, "rolling": True}
    cache = jo.KVCache(*pools, lengths)
    out, cache = step(query, new, new, cache, new_lengths=counts, **options, **implementation)
    cache = cache._replace(lengths=cache.lengths % 4)
    return out, step(query, None, None, cache, new_lengths=counts, **implementation)[0]


def expected_step(*operands, **options):
    out, _, cache = cache_oracle.step(*operands, **options)
    return out.value, cache


def make_packed_step(rng):
    shapes = (8, 2, 3), (4, 3, 2, 3), (4, 3, 2, 3)
    integers = (rng.integers(-127, 128, shape, np.int8) for shape in shapes)
    lengths, counts = (rng.integers(end, size=4, dtype=np.int32) for end in (4, 3))
    return *normal((8, 4, 3))(rng), *integers, lengths, counts


def transformer_case(name, make, default="native"):
    def expect(*operands):
        return [result.value for result in getattr(transformer_oracles, name)(*operands)]

    function = getattr(jo, name)
    return Case(name, (name,), function, make, expect, default=default, gpu_has_float64=False)


top_k_case = functools.partial(
    with_options, target="top_k", function=jo.top_k, oracle=oracles.top_k
)
knn_case = functools.partial(with_options, target="knn", function=jo.knn, oracle=oracles.knn)

CASES = [
    top_k_case("top_k", make=normal((6, 40)), k=5),
    top_k_case("bottom_k_axis_0", make=normal((12, 4)), k=3, axis=0, largest=False),
    with_options(
        "pairwise",
        "pairwise_distances",
        jo.pairwise_distances,
        oracles.distances,
        normal((12, 5), (8, 5)),
        metric="euclidean",
    ),
    knn_case("knn", make=normal((32, 5)), k=4),
    knn_case("knn_filtered", make=normal((800, 6)), k=3, metric="sqeuclidean", include_self=True),
    knn_case("knn_mapped", make=normal((32, 2)), k=4, metric="haversine"),
    knn_case("knn_direct", make=normal((32, 5)), k=4, metric="chebyshev"),
    knn_case("knn_precomputed", make=normal((16, 16)), k=3, metric="precomputed"),
    Case(
        "knn_queries_where",
        ("knn",),
        masked_search(jo.knn),
        make_masked_search,
        masked_search(oracles.knn),
    ),
    radius_case("radius_in_a_box", ("radius_search",), make_box, 0.5),
    radius_case("radius_by_knn", ("radius_count", "knn"), normal((32, 9)), 3.3),
    Case(
        "farthest_points",
        ("farthest_points",),
        masked_sampling(jo.farthest_points),
        make_masked_sampling,
        masked_sampling(oracles.farthest_points),
        None,
        tolerance=0,
    ),
    Case(
        "fuzzy_graph",
        ("memberships", "edges_by_row"),
        dense_graph,
        make_neighbors,
        oracles.fuzzy_graph,
        False,
    ),
    Case(
        "umap",
        ("knn", "shuffle", "memberships", "edges_by_row", "pca", "mds", "partners", "layout"),
        short_umap,
        make_umap,
        expect=None,
        differentiable=False,
        tolerance=2e-3,
    ),
    Case(
        "umap_transform",
        ("knn", "placement"),
        short_transform,
        make_transform,
        expect=None,
        differentiable=False,
        tolerance=2e-3,
    ),
    Case("kmeans", ("kmeans_seeding", "kmeans_iterations"), kmeans, make_blobs, blob_centers),
    Case(
        "leiden",
        ("leiden",),
        leiden,
        make_cliques,
        lambda weights, *_: communities.ranked(weights.reshape(16, 16).argmax(1)),
        differentiable=None,
        tolerance=0,
    ),
    data_movement_case("fill", "masked_fill", with_mask((8, 1), (8, 5), ()), "xla", mask_second),
    data_movement_case("count", "masked_count", with_mask((8, 5))),
    data_movement_case(
        "count_columns", "masked_count", with_mask((8, 1, 4)), shape=(8, 3, 4), axis=(0, 1)
    ),
    data_movement_case("prefix_sum", "masked_prefix_sum", with_mask((8, 1)), shape=(8, 3)),
    data_movement_case("flatnonzero", "flatnonzero", with_mask((8, 5)), size=24),
    data_movement_case(
        "select", "masked_select", with_mask((8, 5), (8, 5), ()), call=fill_second, size=24
    ),
    data_movement_case("select_columns", "masked_select", with_mask((8,), (4, 8)), axis=1),
    data_movement_case(
        "scatter", "masked_scatter", with_mask((5,), (8, 5), (20,)), call=mask_second
    ),
    data_movement_case(
        "scatter_rows", "masked_scatter", with_mask((8,), (8, 3), (4, 3)), call=mask_second, axis=0
    ),
    dataclasses.replace(
        data_movement_case("nonzero", "nonzero", with_mask((8, 5)), size=24),
        targets=("flatnonzero",),
    ),
    Case(
        "select_tree",
        ("flatnonzero",),
        select_tree,
        with_mask((8, 4), (8, 4, 3), (8, 4)),
        expected_selected_tree,
        tolerance=0,
    ),
    Case(
        "scatter_tree",
        ("masked_prefix_sum",),
        scatter_tree,
        with_mask((8, 4), (8, 4, 3), (8, 4), (12, 3), (24,)),
        expected_scattered_tree,
        tolerance=0,
    ),
    data_movement_case(
        "slice_assign",
        "slice_assign",
        with_indices((), -9, 9, (4, 8), (4, 3)),
        call=traced_start,
        axis=1,
    ),
    data_movement_case(
        "take", "take", with_indices((4, 3), -2, 10, (8, 5), ()), "xla", fill_second
    ),
    Case(
        "attention",
        ("attention",),
        functools.partial(padded_attention, jo.dot_product_attention, return_residual=True),
        make_attention,
        functools.partial(padded_attention, attention_oracles.attention),
        gpu_has_float64=False,
    ),
    Case(
        "cache_step",
        ("cached_attention",),
        cache_step,
        make_cache_step,
        expected_cache_step,
        gpu_has_float64=False,
    ),
    Case(
        "packed_step_and_read",
        ("cached_attention_scaled", "cached_attention_read_only"),
        functools.partial(packed_step_and_read, jo.cached_attention),
        make_packed_step,
        functools.partial(packed_step_and_read, expected_step),
        gpu_has_float64=False,
    ),
    transformer_case("rms_norm", normal((8, 12), (12,))),
    transformer_case("add_rms_norm", normal((4, 2, 12), (4, 2, 12), (12,))),
    transformer_case("swiglu", normal((8, 5), (8, 5)), "xla"),
    transformer_case("rope", with_indices((4, 3), 0, 5000, (4, 3, 2, 6))),
    transformer_case("linear", normal((4, 12), (8, 12), (8,))),
    Case(
        "quantize",
        ("quantize",),
        functools.partial(jo.quantize, dtype=jnp.int8, group_size=6),
        normal((8, 12)),
        functools.partial(transformer_oracles.quantize, dtype=jnp.int8, group_size=6),
        differentiable=False,
        tolerance=0,
    ),
]

# Where the default may choose XLA, the tests of the default also run with the kernels.
DEFAULTS = CASES + [
    dataclasses.replace(case, name=f"{case.name}_native", instead_of_default="native")
    for case in CASES
    if case.default == "xla" or case.targets[0] in ("masked_count", "slice_assign", "linear")
]


def differentiable(cases):
    return [case for case in cases if case.differentiable]


def over(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def gradient(function):
    """The gradient of the sum of the first result, with respect to the first operand."""
    return jax.jit(jax.grad(lambda *operands: jax.tree.leaves(function(*operands))[0].sum()))
