"""``estimate_recall`` of lists whose faults are known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jaxops as jo
from tests.support import oracles

pytestmark = pytest.mark.usefixtures("device")

ROWS, K = 200, 8
DATA = np.random.default_rng(0).normal(size=(ROWS, 6)).astype(np.float32)


def lists(indices):
    return jo.Neighbors(np.zeros(indices.shape, np.float32), indices.astype(np.int32))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"metric": "dot"},
        {"metric": "cosine", "queries": DATA[:50] + 0.1},
        {"metric": "manhattan", "where": np.arange(ROWS) % 3 > 0},
        {"metric": "precomputed", "where": np.arange(ROWS) % 3 > 0},
    ],
)
@pytest.mark.parametrize("implementation", ["native", "xla"])
def test_farther_rows_are_misses(options, implementation):
    is_precomputed = options.get("metric") == "precomputed"
    data = oracles.distances(DATA, DATA, "euclidean").astype("f") if is_precomputed else DATA
    indices = oracles.knn(data, K + 2, **options)[1]
    for skipped in (0, 2):
        given = lists(indices[:, skipped : K + skipped])
        recall = jo.estimate_recall(data, given, implementation=implementation, **options)
        assert recall.dtype == jnp.float32
        assert recall == 1 - skipped / K


@pytest.mark.parametrize("fault", [-1, ROWS, "repeat", "excluded", "not finite"])
def test_unusable_entries_are_misses(fault):
    data, where = DATA.copy(), np.arange(ROWS) != 0
    data[1] = np.nan
    indices = oracles.knn(data, K, where=where)[1]
    indices[:, -1] = {"repeat": indices[:, 0], "excluded": 0, "not finite": 1}.get(fault, fault)
    assert jo.estimate_recall(data, lists(indices), where=where) == 1 - 1 / K


def test_a_list_may_hold_its_own_row():
    indices = oracles.knn(DATA, K + 1, include_self=True)[1]
    assert jo.estimate_recall(DATA, lists(indices[:, :K])) == 1
    assert jo.estimate_recall(DATA, lists(np.delete(indices, 1, axis=1))) == 1 - 1 / K


def test_a_row_that_ties_with_the_last_is_found():
    data = np.repeat(DATA[:10], 20, axis=0)
    copies = oracles.knn(data, 19)[1]
    assert jo.estimate_recall(data, lists(copies[:, -K:])) == 1


def test_rows_keep_their_precision():
    seconds = np.array([[0], [50], [3], [52]]) + 1_700_000_000
    assert jo.estimate_recall(seconds, lists(np.array([[2], [3], [1], [0]]))) == 0.5


def test_the_sample_is_spread_over_the_queries():
    data = np.random.default_rng(1).normal(size=(4000, 3)).astype(np.float32)
    indices = np.array(jo.knn(data, 4).indices)
    indices[3000:] = -1
    assert abs(jo.estimate_recall(data, lists(indices), samples=400) - 0.75) < 3 * 0.022


def test_nothing_to_find():
    assert jo.estimate_recall(DATA[:0], jo.knn(DATA[:0], 3)) == 1
    assert jo.estimate_recall(DATA[:3], jo.knn(DATA[:3], 5)) == 1


def test_under_jit_and_vmap():
    batch = DATA.reshape(2, -1, 6)
    found = jax.vmap(lambda x: jo.knn(x, K))(batch)
    found = found._replace(indices=found.indices.at[1, :, :2].set(-1))
    np.testing.assert_array_equal(jax.jit(jax.vmap(jo.estimate_recall))(batch, found), [1, 0.75])


@pytest.mark.parametrize("x64", [False, True])
def test_strict_promotion(x64):
    given = lists(oracles.knn(DATA, K)[1])
    with jax.enable_x64(x64), jax.numpy_dtype_promotion("strict"):
        assert jax.eval_shape(jo.estimate_recall, DATA, given).dtype == jnp.float32


def test_a_large_sample_is_measured_in_steps(monkeypatch):
    data, indices = (jax.ShapeDtypeStruct((20_000, n), t) for n, t in [(768, "f"), (100, "i")])
    estimate = jax.jit(lambda x, i: jo.estimate_recall(x, jo.Neighbors(i, i), samples=20_000))
    # All the listed rows at once would take 12 GB.
    assert estimate.lower(data, indices).compile().memory_analysis().temp_size_in_bytes < 2e9
    monkeypatch.setattr("jaxops._core.batches._STEP_ELEMENTS", 1000)
    checked = checkify.checkify(lambda *x: jo.estimate_recall(*x, samples=77), checkify.all_checks)
    error, recall = checked(DATA, lists(oracles.knn(DATA, K + 2)[1][:, 2:]))
    assert (error.get(), recall) == (None, 0.75)
