"""`checkify` with all of its checks reports no error in any op."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jaxops as jo
from jaxops._core import batches
from tests.support import oracles
from tests.support.cases import CASES, normal, over
from tests.support.compare import assert_close

(X,) = normal((40, 4))(np.random.default_rng(0))
LABELS, KEPT = np.arange(40, dtype=np.int32) % 3 - 1, np.arange(40) % 5 > 0
KEY, SHORT = np.uint32([0, 1]), {"n_neighbors": 6, "n_epochs": 6}


def checked(function, *operands):
    error, result = jax.jit(checkify.checkify(function, checkify.all_checks))(*operands)
    assert error.get() is None
    return result


def with_gradient(function):
    """The first result, and its gradients in all floating operands, which come first."""

    def run(*operands):
        floats = [x for x in operands if x.dtype == np.float32]
        others = operands[len(floats) :]
        first, pull_back = jax.vjp(lambda *xs: jax.tree.leaves(function(*xs, *others))[0], *floats)
        return first, *pull_back(jnp.ones_like(first))

    return run


@over(CASES)
def test_each_op_and_its_gradient(case, device):
    function = with_gradient(case.bound(None)) if case.differentiable else case.bound(None)
    result = jax.tree.leaves(checked(function, *case.operands()))[0]
    if case.expect:
        assert_close(result, jax.tree.leaves(case.expect(*case.operands()))[0], case.tolerance)


def test_the_gradient_of_a_search_in_several_steps(device, monkeypatch):
    # No other test has this k, so the steps are traced anew.
    search = with_gradient(functools.partial(jo.knn, k=7))
    monkeypatch.setattr(batches, "_STEP_ELEMENTS", 6 * 7 * X.shape[1])
    indices = oracles.knn(X, 7)[1]
    expected = jax.grad(lambda x: jnp.linalg.norm(x[:, None] - x[indices], axis=2).sum())
    assert_close(checked(search, X)[1], jax.jit(expected)(X), 1e-5)


def test_a_bad_index_is_reported_from_any_step(monkeypatch):
    def rows_at(indices):
        return batches.map_rows(lambda i: jnp.asarray(X)[i], indices, row_elements=1)

    monkeypatch.setattr(batches, "_STEP_ELEMENTS", 2)
    error, _ = jax.jit(checkify.checkify(rows_at, checkify.all_checks))(np.int32([0, 1, 2, 40, 3]))
    assert "out-of-bounds" in error.get()


def test_the_graph_of_a_search(device):
    graph = checked(lambda x: jo.fuzzy_graph(jo.knn(x, 5)), X)
    assert_close(graph.to_scipy().toarray(), oracles.fuzzy_graph(*oracles.knn(X, 5)), 1e-5)


def test_umap_with_labels_and_rows_left_out(device):
    def embed(x):
        neighbors = jo.knn(x, 5, where=KEPT)
        embedding = jo.umap(x, KEY, labels=LABELS, where=KEPT, neighbors=neighbors, **SHORT)
        return embedding, jo.umap_transform(x, x, embedding, KEY, **SHORT)

    embedding, placed = checked(embed, X)
    assert np.isfinite(embedding).all(axis=1).tolist() == KEPT.tolist()
    assert np.isfinite(placed).all()


def padded_step(x):
    tokens = x.reshape(2, 5, 2, 8)
    cache = jo.KVCache.create(2, 16, 2, 8, x.dtype, page_size=4, num_pages=3)
    cache = cache._replace(page_table=jnp.int32([[2, 0, -1, -1], [1, -1, -1, -1]]))
    return jo.cached_attention(tokens, tokens, tokens, cache, new_lengths=jnp.int32([5, 2]))


WITH_PADDING = {
    "few rows": functools.partial(jo.knn, k=50, metric="cosine"),
    "few columns": functools.partial(jo.knn, k=5, metric="precomputed", include_self=True),
    "equal rows": jo.pairwise_distances,
    "take": lambda x: jo.take(x, jo.flatnonzero(KEPT).values),
    "overrun": lambda x: jo.slice_assign(x, x[:9], jnp.int32(35)),
    "cache": padded_step,
}


@pytest.mark.parametrize("name", WITH_PADDING)
def test_padding_is_not_an_error(name, device):
    _, gradient = checked(with_gradient(WITH_PADDING[name]), X)
    assert np.isfinite(gradient).all()
    assert np.any(gradient)
