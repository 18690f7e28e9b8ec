"""The table of ops. A new op adds its rows here, and gets the tests of test_ops.py."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops as jo
from tests import oracles


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    targets: tuple[str, ...]
    call: Callable  # (*operands, implementation) -> arrays
    make: Callable  # (rng) -> operands
    expect: Callable | None  # (*operands) -> the same arrays, from an oracle
    differentiable: bool = True
    tolerance: float = 1e-5

    def operands(self, seed=0):
        return self.make(np.random.default_rng(seed))

    def batch(self, size):
        return tuple(map(np.stack, zip(*map(self.operands, range(size)), strict=True)))

    def bound(self, implementation):
        return functools.partial(self.call, implementation=implementation)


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


def dense_graph(distances, indices, implementation):
    indptr, tails, weights = jo.fuzzy_graph(
        jo.Neighbors(distances, indices), implementation=implementation
    )
    edges, rows = jnp.arange(len(tails)), jnp.arange(len(indices))
    owned = (indptr[:-1, None] <= edges[None]) & (edges[None] < indptr[1:, None])
    chosen = owned[:, None] & (tails[None] == rows[:, None])[None]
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
    knn_case("knn_precomputed", make=normal((16, 16)), k=3, metric="precomputed"),
    Case(
        "knn_queries_where",
        ("knn",),
        masked_search(jo.knn),
        make_masked_search,
        masked_search(oracles.knn),
    ),
    Case("fuzzy_graph", ("memberships",), dense_graph, make_neighbors, oracles.fuzzy_graph, False),
    Case(
        "umap",
        ("knn", "memberships", "components", "smooth", "layout"),
        short_umap,
        make_umap,
        expect=None,
        differentiable=False,
        tolerance=2e-3,
    ),
]

DIFFERENTIABLE = [case for case in CASES if case.differentiable]


def over(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def gradient(function):
    """Of the sum of the first result, in the first operand."""
    return jax.jit(jax.grad(lambda *operands: jax.tree.leaves(function(*operands))[0].sum()))


X = np.zeros((6, 3), np.float32)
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
]
