"""``knn`` with a recall target. Most tests use small leaves, so that few rows are enough."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops as jo
from jaxops._ops.knn.local import APPROXIMATED, SCANNED
from tests.support import cuda_graphs, hard_data, oracles
from tests.support.approximate import check_approximate, manifold, recall_of
from tests.support.compare import assert_close, assert_exact, assert_same_bits
from tests.support.gpu_isa import gpu_isa
from tests.support.meshes import mesh_of
from tests.support.searching import search_in_detail

pytestmark = pytest.mark.usefixtures("device")

ROWS, DIMS, K = 12_000, 27, 10


def surface(rows=ROWS, dims=DIMS, seed=0, **options):
    return manifold(np.random.default_rng(seed), rows, dims, **options).astype(np.float32)


def min_rows(device):
    """About the smallest number of rows that the device searches approximately."""
    return 600_000 if device.platform == "gpu" else 16_000


@pytest.mark.each_instruction_set
@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cosine", "dot"])
def test_the_target_is_met(metric):
    data = surface()
    check_approximate(data, K, metric=metric)
    check_approximate(data[:9001], K, metric=metric, queries=data[9001:])


def test_a_high_target_is_not_given_up_after_the_first_probe():
    check_approximate(surface(40_000), K, 0.999, max_share=0.1)


def test_a_higher_target_takes_more_work():
    data, recalls, shares = surface(intrinsic=8), [], []
    for target in (0.6, 0.85, 0.97):
        found, _, unvisited = search_in_detail(data, K, recall_target=target, leaf_rows=48)
        recalls.append(recall_of(found, data, K))
        shares.append(1 - unvisited)
        assert recalls[-1] >= target
    assert recalls[0] < recalls[1] < recalls[2]
    assert shares[0] < shares[1] < shares[2] < 0.2


def sorted_rows(rng, x):
    return x[np.argsort(x[:, 0])]


def a_third_equal(rng, x):
    return np.where(rng.random((len(x), 1)) < 1 / 3, 0, x)


def each_row_repeated(rng, x):
    return x[rng.integers(len(x) // 6, size=len(x))]


def each_row_many_times(rng, x):
    return x[rng.integers(len(x) // 150, size=len(x))]


def hubs(rng, x):
    """The few rows without noise are among the neighbours of very many."""
    return x + rng.normal(size=x.shape) * 0.12 * (rng.random((len(x), 1)) > 0.03)


def uneven_clusters(rng, x):
    labels = np.minimum(rng.geometric(0.3, len(x)), 19)
    return rng.normal(size=(20, DIMS))[labels] + x * np.geomspace(0.3, 1e-3, 20)[labels, None]


def tight_clusters(rng, x):
    return rng.normal(size=(20, DIMS))[rng.integers(20, size=len(x))] + x / 5000


def far_from_the_origin(rng, x):
    return x + 1e4


def huge(rng, x):
    return x * 1e30


def tiny(rng, x):
    return x * 1e-30


def outliers(rng, x):
    x[:6, 0] = 1e4, 1e9, -1e9, 1e15, 1e25, 3e38
    return x


def bad_rows(rng, x):
    x[::7, 3], x[5::31, 0] = np.nan, np.inf
    return x


@pytest.mark.parametrize(
    "change",
    [
        *(sorted_rows, a_third_equal, each_row_repeated, each_row_many_times, hubs),
        *(uneven_clusters, tight_clusters, far_from_the_origin, huge, tiny, outliers, bad_rows),
    ],
)
def test_awkward_data_takes_few_pairs(change):
    data = change(np.random.default_rng(1), surface()).astype(np.float32)
    check_approximate(data, K, max_share=0.1)


def test_a_sparse_mask_leaves_the_sample_fair():
    data = surface(20_000, 64, intrinsic=12)
    check_approximate(data, K, 0.5, 100, where=np.random.default_rng(1).random(len(data)) < 0.15)


def test_rows_of_nan_leave_the_sample_large_enough():
    data = surface(intrinsic=4)
    data[np.random.default_rng(1).random(ROWS) < 0.8, -1] = np.nan
    check_approximate(data, 1, 0.99)


def test_rows_with_a_fill_value_are_scanned_alone():
    data = surface()
    data[::100, 3] = 1e30
    found, methods, _ = search_in_detail(data, K, recall_target=0.95, leaf_rows=48)
    np.testing.assert_array_equal(methods == SCANNED, data[:, 3] > 1)
    assert recall_of(found, data, K) >= 0.95


def test_dot_products_that_overflow():
    data = surface(3001) * np.float32(1e19)
    found = search_in_detail(data, K, metric="dot", recall_target=0.9, leaf_rows=48)[0]
    assert_exact(found, oracles.knn(data, K, metric="dot"))


def test_one_huge_leaf_is_not_probed():
    rng = np.random.default_rng(1)
    data = np.float32(rng.normal(size=(6000, 200)) * np.exp(rng.normal(size=(6000, 1)) / 2))
    methods = search_in_detail(data, K, recall_target=0.9, leaf_rows=100)[1]
    assert not (methods == APPROXIMATED).any()


def test_zero_rows_under_cosine():
    check_approximate(a_third_equal(np.random.default_rng(1), surface()), K, metric="cosine")


@pytest.mark.parametrize("make", hard_data.ALL)
def test_the_target_is_met_on_any_data(make):
    data = hard_data.make(make, ROWS, DIMS)
    found = search_in_detail(data, K, recall_target=0.95, leaf_rows=48)[0]
    assert recall_of(found, data, K) >= 0.95


@pytest.mark.parametrize("seed", range(12))
def test_random_searches(seed):
    rng = np.random.default_rng(seed)
    rows, dims = rng.integers(5000, 9000), rng.choice([1, 3, 16, 33, 64, 131])
    data = manifold(rng, rows, dims, 4).astype(np.float32)
    k, options = int(rng.choice([2, 5, 15, 27, 60])), {}
    if dims > 3:
        options["metric"] = rng.choice(["euclidean", "cosine", "dot"])
    if seed % 3 == 0:
        data, options["queries"] = np.split(data, [rng.integers(2000, 4000)])
    else:
        options["include_self"] = bool(rng.integers(2))
    if rng.integers(2):
        options["where"] = rng.random(len(data)) < 0.7
    check_approximate(data, k, 0.9, leaf_rows=int(rng.choice([40, 150])), max_share=0.6, **options)


def test_float64_keeps_its_precision():
    with jax.enable_x64():
        check_approximate(surface().astype(np.float64) + 1e9, K)
        check_approximate(surface().astype(np.float64) * 1e-60, K, metric="cosine")


@pytest.mark.parametrize(
    ("dims", "isa", "options"),
    [
        (40, "", {"include_self": True}),
        (260, "", {}),
        (40, "sm_80", {"metric": "dot", "where": np.arange(3001) % 9 > 0}),
        (100, "", {"metric": "cosine", "queries": hard_data.make(hard_data.normal, 700, 100)}),
    ],
)
def test_a_target_that_the_sample_cannot_confirm_is_met_exactly(dims, isa, options):
    data = hard_data.make(hard_data.normal, 3001, dims)
    with gpu_isa(isa):
        found, methods, _ = search_in_detail(data, K, recall_target=0.9999, leaf_rows=48, **options)
    assert_exact(found, oracles.knn(data, K, **options))
    assert not (methods == APPROXIMATED).any()
    assert np.mean(methods == SCANNED) < 0.01


def test_many_ties_do_not_overflow_the_exact_search():
    data = np.float32(np.random.default_rng(0).integers(2, size=(3001, 48)))
    found, methods, _ = search_in_detail(data, K, recall_target=0.999, leaf_rows=48)
    assert_exact(found, oracles.knn(data, K))
    assert (methods >= K).all()


@pytest.mark.parametrize(("clusters", "dims"), [(1, 64), (1, 32), (10, 50)])
def test_gaussian_clusters_are_searched_exactly(device, clusters, dims):
    # Probes and joins would reach the target, but later than the exact search.
    rng, rows = np.random.default_rng(0), max(min_rows(device), 200_000 * (clusters > 1))
    centres = 3 * rng.normal(size=(clusters, dims))
    data = np.float32(centres[rng.integers(clusters, size=rows)] + rng.normal(size=(rows, dims)))
    assert not (search_in_detail(data, K, recall_target=0.98)[1] == APPROXIMATED).any()


@pytest.mark.parametrize("case", ["plain", "queries", "many ties"])
def test_the_exact_search_prunes_after_giving_up(device, case):
    rng, rows = np.random.default_rng(0), 180_000 if device.platform == "gpu" else 66_000
    noise = (
        rng.integers(2, size=(rows, 64)) * 2 if case == "many ties" else rng.normal(size=(rows, 64))
    )
    data = np.float32(rng.integers(-6, 7, (8, 64))[rng.integers(8, size=rows)] + noise)
    queries = np.float32(data + rng.normal(size=data.shape) / 4) if case == "queries" else None
    # One leaf holds all the rows, so the search gives up before its first probe.
    found, methods, pruned = search_in_detail(data, K, queries, recall_target=0.9, leaf_rows=rows)
    assert recall_of(found, data, K, queries) == 1
    assert not (methods == APPROXIMATED).any()
    assert np.mean(methods == SCANNED) < 0.01
    assert pruned > 0.5


@pytest.mark.parametrize("active", [0, 1, 7, 40])
def test_few_active_rows(active):
    data, where = surface(3001), np.arange(3001) % 70 == 0
    where[70 * active :] = False
    found = search_in_detail(data, K, where=where, recall_target=0.999, leaf_rows=48)[0]
    assert_exact(found, oracles.knn(data, K, where=where))


def test_a_large_search_is_approximate_and_repeatable(device):
    data = surface(min_rows(device))
    found, methods, unvisited = search_in_detail(data, K, recall_target=0.97)
    assert (methods == APPROXIMATED).all()
    assert unvisited > 0.9
    assert 0.97 <= recall_of(found, data, K) < 1
    assert_same_bits(jax.jit(lambda x: jo.knn(x, K, recall_target=0.97))(data), found)


@pytest.mark.parametrize("options", [{}, {"metric": "manhattan"}, {"implementation": "xla"}])
def test_other_searches_stay_exact(options):
    data = surface(900)
    assert_same_bits(jo.knn(data, K, recall_target=0.5, **options), jo.knn(data, K, **options))


def small_leaves(data, queries=None):
    return search_in_detail(data, K, queries, recall_target=0.9, leaf_rows=48)[0]


def test_each_search_of_a_batch_decides_for_itself():
    batch = np.stack(
        [surface(4000), hard_data.make(hard_data.normal, 4000, DIMS), surface(4000, seed=1)]
    )
    expected = jax.tree.map(lambda *x: jnp.stack(x), *map(small_leaves, batch))
    assert_same_bits(jax.vmap(small_leaves)(batch), expected)


def test_each_set_of_queries_in_a_batch_meets_the_target():
    data = surface()
    batch = np.stack([data[:2000] + 0.01] * 3 + [hard_data.make(hard_data.normal, 2000, DIMS)])
    found = jax.vmap(small_leaves, (None, 0))(data, batch)
    for queries, *lists in zip(batch[2:], *(part[2:] for part in found), strict=True):
        assert recall_of(lists, data, K, queries) >= 0.9


def test_the_distances_are_differentiable():
    data = surface(4000)
    indices = small_leaves(data).indices
    expected = jax.grad(lambda x: jnp.linalg.norm(x[:, None] - x[indices], axis=-1).sum())(data)
    assert_close(jax.grad(lambda x: small_leaves(x).distances.sum())(data), expected, 1e-4)


def test_a_cuda_graph_decides_anew_on_each_replay(device):
    if device.platform != "gpu":
        pytest.skip("needs a GPU")
    inputs = [(surface(4000),), (hard_data.make(hard_data.normal, 4000, DIMS),)]
    for found, (data,) in zip(cuda_graphs.replayed(small_leaves, inputs), inputs, strict=True):
        assert_same_bits(found, small_leaves(data))


@pytest.mark.parametrize("change", [lambda _, x: x, sorted_rows])
def test_the_target_is_met_across_devices(change):
    data = change(None, surface(2 * 20_000, intrinsic=4))
    with jax.default_device(jax.devices("cpu")[0]):
        found = jo.knn(data, K, recall_target=0.9, mesh=mesh_of(rows=2))
    assert 0.9 <= recall_of(found, data, K) < 1


def test_scratch_is_half_the_input_and_600_bytes_a_row(device):
    rows, dims = 10_000_000, 50
    search = jax.jit(lambda x: jo.knn(x, 15, recall_target=0.99))
    compiled = search.lower(jax.ShapeDtypeStruct((rows, dims), jnp.float32)).compile()
    # A CPU's exact search, which may be needed, has a float32 copy of the rows.
    copy = dims * (2 if device.platform == "gpu" else 4)
    assert compiled.memory_analysis().temp_size_in_bytes <= rows * (copy + 600)
