"""pairwise_distances and its gradient, on shapes for which they use float64 products."""

import functools

import jax
import numpy as np
import pytest

import jaxops as jo
from tests.support import hard_data, oracles
from tests.support.compare import assert_close, assert_same_bits

EVERY_METRIC = ["euclidean", "sqeuclidean", "cosine", "dot", "correlation", "hellinger"]


def two_tight_clusters(rng, rows, dims):
    return rng.normal(size=(2, dims))[rng.integers(2, size=rows)] + rng.normal(
        0, 1e-6, (rows, dims)
    )


def nearly_equal(rng, rows, dims):
    """Many rows differ only in a column that is far smaller than the others."""
    x = 1e4 * rng.normal(size=(9, dims))[rng.integers(9, size=rows)]
    x[:, 0] = 1e-12 * rng.integers(5, size=rows)
    return x


KINDS = [*hard_data.ALL, two_tight_clusters, nearly_equal]


def make(kind, rows, dims):
    """Some kinds come in groups of 40 rows."""
    return hard_data.make(kind, rows + -rows % 40, dims)[:rows]


def side(device):
    """A GPU uses products only for matrices that can fill it."""
    return 730 if device.platform == "gpu" else 250


def assert_rounded(found, exact):
    """Each distance is ``exact`` rounded, up to the order of a float64 sum."""
    with np.errstate(over="ignore"):
        low, high = (np.float32(exact * (1 + sign * 1e-14)) for sign in (-1, 1))
    found = np.asarray(found)
    assert ((found == low) | (found == high) | (np.isnan(found) & np.isnan(exact))).all()


@functools.partial(jax.jit, static_argnums=(3, 4))
def gradients(x, y, cotangent, metric, implementation="native"):
    distances = functools.partial(
        jo.pairwise_distances, metric=metric, implementation=implementation
    )
    return jax.vjp(distances, x, y)[1](cotangent)


def test_these_shapes_use_the_products(device):
    def compiled(metric):
        x = np.zeros((side(device), 21), "f")
        return jax.jit(functools.partial(jo.pairwise_distances, metric=metric)).lower(x).compile()

    # Only the products keep terms for each row.
    scratch = [compiled(m).memory_analysis().temp_size_in_bytes for m in ("euclidean", "manhattan")]
    assert scratch[0] >= scratch[1] + 16 * side(device)


@pytest.mark.each_instruction_set
@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
def test_every_kind_of_data_is_rounded_correctly(device, metric):
    for kind in KINDS:
        x, y = np.split(make(kind, 2 * side(device) + 7, 21), [side(device)])
        found = jax.jit(jo.pairwise_distances, static_argnames="metric")(x, y, metric=metric)
        assert_rounded(found, oracles.distances(x, y, metric))


@pytest.mark.parametrize("metric", EVERY_METRIC)
def test_products_give_the_bits_of_direct_differences(device, metric):
    """Blocks of 10 rows are too small for products."""
    whole = jax.jit(functools.partial(jo.pairwise_distances, metric=metric))
    in_blocks = jax.jit(jax.vmap(whole, (0, None)))
    for kind in KINDS if metric != "dot" else [hard_data.lattice, hard_data.with_bad_rows]:
        x = make(kind, side(device), 21)
        x = np.abs(x) if metric == "hellinger" else x
        found = np.asarray(whole(x))
        expected = np.reshape(in_blocks(x.reshape(-1, 10, 21), x), found.shape)
        # The two sum in different orders, so a sum on the edge between two roundings may differ.
        np.testing.assert_allclose(found, expected, rtol=1.2e-7)
        assert np.count_nonzero((found != expected) & ~np.isnan(expected)) <= 2
        np.testing.assert_array_equal(found, found.T)


@pytest.mark.each_instruction_set
@pytest.mark.parametrize("dtype", ["uint8", "int32"])
def test_sums_that_lie_halfway_between_two_floats(device, dtype):
    x = np.random.default_rng(0).choice([0, 254, 255], size=(side(device), 700)).astype(dtype)
    exact = oracles.distances(x, x, "sqeuclidean")
    assert np.mean((exact > 2**24) & (exact % 2 == 1)) > 0.3
    assert_same_bits(jo.pairwise_distances(x, metric="sqeuclidean"), np.float32(exact))


@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0)], ids=str)
def test_batches_of_random_shapes(device, axes):
    rng = np.random.default_rng([axis is None for axis in axes])
    n, m, dims = *rng.integers(side(device) // 4, 2 * side(device), 2), rng.integers(12, 40)
    batches = [np.float32(rng.normal(size=(3, rows, dims)) + 99) for rows in (n, m)]
    operands = [x if axis == 0 else x[0] for x, axis in zip(batches, axes, strict=True)]
    cotangents = np.float32(rng.normal(size=(3, n, m)))
    found = jax.vmap(jo.pairwise_distances, axes)(*operands)
    pulled = jax.vmap(lambda *xs: gradients(*xs, "euclidean"), (*axes, 0))(*operands, cotangents)
    for i, cotangent in enumerate(cotangents):
        x, y = (x[i if axis == 0 else 0] for x, axis in zip(batches, axes, strict=True))
        assert_rounded(found[i], oracles.distances(x, y, "euclidean"))
        expected = oracles.distance_gradients(x, y, cotangent, "euclidean")
        assert_close([part[i] for part in pulled], list(expected), 1e-5)


@pytest.mark.each_instruction_set
@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
@pytest.mark.parametrize(("n", "m", "dims"), [(131, 530, 3), (70, 19, 390)])
def test_gradients_are_accurate_on_every_kind_of_data(device, metric, n, m, dims):
    rng = np.random.default_rng(0)
    for kind in KINDS:
        if kind in (hard_data.with_bad_rows, hard_data.subnormal):
            continue
        x, y = np.split(make(kind, n + m, dims), [n])
        lengths = oracles.distances(x, y, "euclidean")
        # The second has only each row's nearest pair, whose term no larger one can hide.
        nearest = lengths == np.where(lengths > 0, lengths, np.inf).min(axis=1, keepdims=True)
        for cotangent in np.float32([rng.normal(size=(n, m)), nearest]):
            terms = np.abs(cotangent) * (2 * lengths if metric == "sqeuclidean" else lengths > 0)
            expected = oracles.distance_gradients(x, y, cotangent, metric)
            for axis, found in enumerate(gradients(x, y, cotangent, metric)):
                errors = np.linalg.norm(found - expected[axis], axis=1)
                assert (errors <= 3e-7 * terms.sum(axis=1 - axis)).all(), kind.__name__


@pytest.mark.parametrize("metric", EVERY_METRIC)
def test_derivatives_match_those_of_the_float64_reference(device, x64, metric):
    rng = np.random.default_rng(0)
    x, y, cotangent = (np.float32(rng.random(shape)) for shape in [(9, 5), (7, 5), (9, 7)])
    y[0], y[1] = x[0], 0

    @functools.partial(jax.jit, static_argnums=3)
    def derivatives(x, y, cotangent, implementation):
        def pull(x):
            return gradients(x, y, cotangent, metric, implementation)

        def distances(x):
            return jo.pairwise_distances(x, y, metric=metric, implementation=implementation)

        return jax.jvp(distances, [x], [x * x])[1], jax.jvp(pull, [x], [x * x])

    expected = derivatives(*map(np.float64, (x, y, cotangent)), "xla")
    assert_close(derivatives(x, y, cotangent, "native"), expected, 2e-5, dtype="f4")
    text = derivatives.lower(x, y, cotangent, "native").as_text()
    assert ("jaxops_pairwise_distances_backward(" in text) == (metric != "dot")


def test_the_gradient_of_a_gradient(device, x64):
    x = np.random.default_rng(0).normal(size=(6, 3)).astype("f4")

    def penalty(x):
        return (jax.grad(lambda x: (jo.pairwise_distances(x) ** 3).sum())(x) ** 2).sum()

    second = jax.jit(jax.grad(penalty))
    assert_close(second(x), second(np.float64(x)), 1e-4, dtype="f4")


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cosine", "dot"])
def test_a_bad_row_leaves_the_gradient_of_the_rows_beaxisit(device, metric):
    x, y = np.float32(np.random.default_rng(0).normal(size=(2, 20, 4)))
    cotangent = np.ones((20, 20), "f")
    clean = gradients(x, y, cotangent, metric)[0]
    x[0], x[2, 1] = np.nan, np.inf
    assert_close(gradients(x, y, cotangent, metric)[0][3:], clean[3:], 1e-6)


@pytest.mark.parametrize(("n", "m", "dims"), [(0, 3, 2), (3, 0, 2), (3, 2, 0)])
def test_the_gradient_of_nothing(device, n, m, dims):
    x, y = np.ones((n, dims), "f"), np.ones((m, dims), "f")
    assert_close(gradients(x, y, np.ones((n, m), "f"), "euclidean"), (0 * x, 0 * y))
