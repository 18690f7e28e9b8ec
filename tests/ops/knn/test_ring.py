"""kNN of rows that are sharded across eight simulated devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, Mesh
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads

import jaxops as jo
from jaxops._ops.distances.metrics import Metric
from jaxops._ops.distances.row_sharding import RowSharding
from jaxops._ops.knn.local import Search, Self
from jaxops._ops.knn.ring import search_blocks
from tests.support import hard_data, oracles
from tests.support.compare import assert_close, assert_exact, assert_same_bits
from tests.support.meshes import both_axis_types, mesh_of, put, received, shapes_in


@pytest.fixture(autouse=True)
def on_the_cpu():
    """Single-device results then come from the CPU, like the mesh's, even if there is a GPU."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def points(rows, dims=5, make=hard_data.normal, dtype=np.float32):
    return make(np.random.default_rng(rows), rows, dims).astype(dtype)


def is_sharded(x, parts=8):
    return {len(shard.data) for shard in x.addressable_shards} == {len(x) // parts}


@pytest.mark.parametrize("make", hard_data.ALL)
def test_the_result_equals_that_of_one_device(make):
    data, mesh = points(4000, 18, make), mesh_of()
    for metric in ("euclidean", "dot"):
        options = {"metric": metric, "include_self": metric == "dot"}
        assert_same_bits(jo.knn(data, 7, mesh=mesh, **options), jo.knn(data, 7, **options))


@pytest.mark.parametrize("seed", range(24))
def test_random_searches(seed):
    rng = np.random.default_rng(seed)
    rows, dims, k = rng.choice([3, 8, 61, 200]), rng.integers(1, 20), int(rng.choice([1, 6, 30]))
    make = rng.choice([hard_data.normal, hard_data.with_zero_rows, hard_data.shifted])
    data = make(rng, rows, dims).astype(np.float32)
    data[rng.integers(rows, size=rows // 3)], data[rng.integers(rows), 0] = data[0], np.nan
    options = {"metric": rng.choice(oracles.METRICS)}
    if seed % 2:
        options["queries"] = make(rng, rng.choice([1, 16, 99]), dims).astype(np.float32)
    else:
        options["include_self"] = bool(rng.integers(2))
    if rng.integers(2):
        options["where"] = rng.random(rows) < 0.7
    mesh = mesh_of(rng.choice([AxisType.Auto, AxisType.Explicit]), rows=rng.choice([1, 2, 3, 8]))
    search = functools.partial(jo.knn, k=k, mesh=mesh, **options)
    found = (jax.jit(search) if rng.integers(2) else search)(data)
    assert_exact(found, oracles.knn(data, k, **options))


@pytest.mark.parametrize("rows", [37, 40])
@pytest.mark.parametrize("queries", [None, 5, 8, 320])
@both_axis_types
def test_precomputed_distances(rows, queries, axis_type):
    rng = np.random.default_rng(0)
    matrix = rng.integers(9, size=(queries or rows, rows)).astype(np.float32)
    options = {"metric": "precomputed", "include_self": bool(queries)}
    options["where"] = rng.random(rows) < 0.8
    found = jo.knn(matrix, 4, mesh=mesh_of(axis_type), **options)
    assert_exact(found, oracles.knn(matrix, 4, **options))


def test_float64(x64):
    data = points(203, 7, dtype=np.float64)
    assert_exact(jo.knn(data, 5, mesh=mesh_of()), oracles.knn(data, 5))


def test_the_reference_uses_the_ring_too():
    data = points(203)
    found = jo.knn(data, 5, mesh=mesh_of(), implementation="xla")
    assert_close(found, oracles.knn(data, 5), 1e-6)


@pytest.mark.parametrize(
    ("shape", "k", "queries"),
    [
        *(((0, 3), 2, queries) for queries in (None, 4)),
        *(((9, 0), 2, queries) for queries in (None, 4)),
        ((16, 3), 0, None),
        ((64, 3), 2, 0),
    ],
)
@both_axis_types
def test_nothing_to_search(shape, k, queries, axis_type):
    data = np.ones(shape, np.float32)
    queries = None if queries is None else np.ones((queries, shape[1]), np.float32)
    expected = jo.knn(data, k, queries=queries)
    assert_same_bits(jo.knn(data, k, queries=queries, mesh=mesh_of(axis_type)), expected)


@pytest.mark.parametrize("current", [False, True], ids=["no current mesh", "current mesh"])
@pytest.mark.parametrize(
    ("data_spec", "query_spec"),
    [
        (("a",), None),
        ((("b", "a"),), None),
        (("a", "b"), None),
        ((None, "a"), None),
        (("a",), ()),
        (("a",), ("a",)),
        (("a",), ("b",)),
        ((), ("b",)),
    ],
    ids=str,
)
def test_an_explicit_sharding_needs_no_arguments(data_spec, query_spec, current):
    mesh, data, where = mesh_of(AxisType.Explicit, a=4, b=2), points(64, 4), np.arange(64) % 5 > 0
    queries = None if query_spec is None else points(24, 4)
    expected = oracles.knn(data, 3, queries, where=where)
    data = put(data, mesh, *data_spec)
    if query_spec is not None:
        queries = put(queries, mesh, *query_spec)

    def search(data, queries):
        return jo.knn(data, 3, queries=queries, where=where)

    with jax.set_mesh(mesh if current else None):
        for found in (search(data, queries), jax.jit(search)(data, queries)):
            assert_exact(found, expected)
            # JAX would refuse to index or sort lists that are explicitly sharded.
            assert found.indices.sharding.is_fully_replicated


@both_axis_types
@pytest.mark.parametrize("axis_name", ["b", ("b", "a"), None], ids=str)
def test_named_axes_of_a_larger_mesh(axis_type, axis_name):
    mesh, data = mesh_of(axis_type, a=2, b=4), points(64)
    found = jo.knn(data, 3, mesh=mesh, axis_name=axis_name)
    assert_exact(found, oracles.knn(data, 3))
    few = points(8)
    assert_exact(
        jo.knn(data, 3, queries=few, mesh=mesh, axis_name=axis_name), oracles.knn(data, 3, few)
    )
    assert is_sharded(found.indices, 4 if axis_name == "b" else 8)
    with jax.set_mesh(mesh):
        search = functools.partial(jo.knn, k=3, axis_name=axis_name or ("a", "b"))
        assert_same_bits([search(data), jax.jit(search)(data)], [found, found])


def test_devices_in_another_order():
    data, mesh = points(60), Mesh(np.array(jax.devices("cpu"))[[5, 0, 3]], "rows")
    assert_exact(jo.knn(data, 3, mesh=mesh), oracles.knn(data, 3))


@pytest.mark.parametrize("queries", [None, 8, 64])
def test_inside_a_shard_map(queries):
    data, queries = points(96), queries and points(queries)
    search = jax.shard_map(
        lambda data, queries: jo.knn(data, 13, queries=queries, axis_name="rows"),
        mesh=mesh_of(),
        in_specs=P("rows"),
        out_specs=P("rows"),
    )
    assert_exact(jax.jit(search)(data, queries), oracles.knn(data, 13, queries))


@pytest.mark.parametrize("self_rule", Self)
def test_the_ring_with_the_kernels_of_each_platform(device, self_rule):
    """A ``vmap`` axis on one device simulates the ring."""
    data = points(6000, 40, hard_data.near_tied)
    queries = data[::2] * 1.01 if self_rule == Self.COMPETES else None
    search = Search(9, Metric.EUCLIDEAN, self_rule, "native")
    sharding = RowSharding(AbstractMesh((4,), ("rows",)), ("rows",), True)
    ring = jax.vmap(functools.partial(search_blocks, search, sharding), axis_name="rows")
    found = ring(*jax.tree.map(lambda x: x.reshape(4, -1, 40), (data, queries)), None)
    expected = jo.knn(data, 9, queries=queries, include_self=self_rule == Self.FIRST)
    assert_same_bits([part.reshape(-1, 9) for part in found], expected)


@both_axis_types
def test_vmap(axis_type):
    batch, mesh = points(120).reshape(3, 40, 5), mesh_of(axis_type)
    found = jax.jit(jax.vmap(lambda x: jo.knn(x, 3, mesh=mesh)))(batch)
    assert_same_bits(found, jax.vmap(lambda x: jo.knn(x, 3))(batch))


KEYS = jax.random.key_data(jax.random.split(jax.random.key(0), 4))


def quick_umap(x, key=KEYS[0], **options):
    return jo.umap(x, key, n_neighbors=4, n_epochs=0, init="random", **options)


def initial_embedding(new, x):
    return jo.umap_transform(new, x, points(16, 2), KEYS[0], n_epochs=0)


@pytest.mark.parametrize(
    ("function", "batch", "batch_spec", "row_axis"),
    [
        (lambda x, _: jo.knn(x, 3), points(64).reshape(4, 16, 5), ("a", "b"), None),
        (lambda x, _: quick_umap(x), points(64).reshape(4, 16, 5), ("a", "b"), None),
        (lambda q, x: jo.knn(x, 3, queries=q[None]), points(4), ("a",), "a"),
        (lambda q, x: jo.knn(x, 3, queries=q[None]), points(4), ("a",), "b"),
        (lambda key, x: quick_umap(x, key), KEYS, ("a",), "a"),
        (lambda q, x: initial_embedding(q[None], x), points(4), ("a",), None),
        (lambda q, x: initial_embedding(q[None], x), points(4), ("a",), "b"),
        (
            lambda x, _: jo.fuzzy_graph(jo.knn(x, 3), labels=np.arange(16) % 3 - 1),
            points(64).reshape(4, 16, 5),
            ("a",),
            None,
        ),
    ],
)
def test_vmap_along_an_explicit_axis(function, batch, batch_spec, row_axis):
    def mapped(batch, x):
        return jax.vmap(lambda element: function(element, x))(batch)

    mesh, expected = mesh_of(AxisType.Explicit, a=2, b=2), mapped(batch, points(16))
    operands = put(batch, mesh, *batch_spec), put(points(16), mesh, row_axis)
    assert_close(mapped(*operands), expected, 1e-5)
    with jax.set_mesh(mesh):
        assert_close(jax.jit(mapped)(*operands), expected, 1e-5)


def test_the_axis_of_a_batch_cannot_be_named_for_the_rows():
    mesh = mesh_of(AxisType.Explicit)
    with pytest.raises(ValueError, match=r"knn: .*\('rows',\), since vmap's batch is"):
        jax.vmap(lambda x: jo.knn(x, 1, mesh=mesh))(put(points(64).reshape(8, 8, 5), mesh, "rows"))


@both_axis_types
def test_operands_that_are_committed_to_another_device_follow_the_rows(axis_type):
    def calls(x, where, labels, embedding, key, **sharding):
        return (
            jo.knn(x, 3, where=where, **sharding),
            quick_umap(x, key, where=where, labels=labels, **sharding),
            jo.umap_transform(x + 1, x, embedding, key, n_epochs=3, **sharding),
        )

    operands = points(24), np.arange(24) > 2, np.arange(24) % 2, points(24, 2), KEYS[0]
    operands = jax.device_put(operands, jax.devices("cpu")[7])
    assert_same_bits(calls(*operands, mesh=mesh_of(axis_type, rows=4)), calls(*operands))


@both_axis_types
@pytest.mark.parametrize("queries", [None, 3, 40])
def test_gradients_equal_those_of_one_device(axis_type, queries):
    data, queries = points(67), queries and points(queries)
    data[5], data[9] = np.nan, data[60]

    def gradients(**sharding):
        def loss(data, queries):
            distances, indices = jo.knn(data, 4, queries=queries, **sharding)
            return jnp.sin(jnp.where(indices < 0, 0, distances)).sum()

        return jax.jit(jax.grad(loss, (0, 1)))(data, queries)

    expected = gradients()
    with jax.set_mesh(mesh := mesh_of(axis_type)):
        assert_close(gradients(mesh=mesh), expected, 1e-5)


def test_two_derivatives_match_finite_differences(x64):
    mesh = mesh_of(rows=3)
    function = jax.jit(lambda x: jo.knn(x, 2, metric="cosine", mesh=mesh).distances)
    check_grads(function, [points(12, dtype=np.float64)], order=2, eps=1e-7, atol=1e-5, rtol=1e-5)


# No other array has so many columns, so these shapes identify the data.
ROWS, DIMS = 1600, 37
SHARD = (ROWS // 8, DIMS)


def compiled_text(function, axis_type, *more):
    mesh = mesh_of(axis_type)
    named = {"mesh": mesh} if axis_type == AxisType.Auto else {}
    with jax.set_mesh(mesh):
        data = put(points(ROWS, DIMS), mesh, "rows")
        return jax.jit(functools.partial(function, **named)).lower(data, *more).compile().as_text()


def max_rows_held(text):
    return max(np.prod(shape[:-1]) for shape in shapes_in(text) if shape[-1:] == (DIMS,))


@both_axis_types
def test_shards_are_permuted_and_the_data_is_not_gathered(axis_type):
    text = compiled_text(functools.partial(jo.knn, k=5), axis_type)
    assert 'custom_call_target="jaxops_knn"' in text
    lists = {"all-gather": {(ROWS, 5)}} if axis_type == AxisType.Explicit else {}
    assert received(text) == {"collective-permute": {SHARD, ()}} | lists
    assert max_rows_held(text) == ROWS // 8


@both_axis_types
def test_a_gradient_gathers_no_data(axis_type):
    def loss(data, **named):
        return jo.knn(data, 5, **named).distances.sum()

    text = compiled_text(jax.grad(loss), axis_type)
    assert SHARD in received(text)["collective-permute"]
    assert max_rows_held(text) < ROWS


@both_axis_types
def test_few_queries_are_sent_instead_of_the_data(axis_type):
    def search(data, queries, **named):
        return jo.knn(data, 5, queries=queries, **named)

    text = compiled_text(search, axis_type, points(16, DIMS))
    assert not any(SHARD in shapes for shapes in received(text).values())
    assert max_rows_held(text) == ROWS // 8


@both_axis_types
@pytest.mark.parametrize("op", ["umap", "umap_transform"])
def test_umap_gathers_the_neighbours_and_not_the_rows(op, axis_type):
    def call(data, key, **named):
        if op == "umap":
            return jo.umap(data, key, **named)
        return jo.umap_transform(data + 1, data, np.zeros((ROWS, 2), np.float32), key, **named)

    text = compiled_text(call, axis_type, jax.random.key(0))
    assert SHARD in received(text)["collective-permute"]
    assert (ROWS, 14) in received(text)["all-gather"]
    # The default initialization takes its principal axes from a sample of a fixed size.
    assert max_rows_held(text) == (1024 if op == "umap" else ROWS // 8)


def test_an_auto_sharding_alone_is_gathered():
    """This also shows that the tests above can see a gather."""
    data, search = points(ROWS, DIMS), jax.jit(functools.partial(jo.knn, k=5))
    sharded = put(data, mesh_of(), "rows")
    text = search.lower(sharded).compile().as_text()
    assert (ROWS, DIMS) in received(text)["all-gather"]
    assert max_rows_held(text) == ROWS
    assert_same_bits(search(sharded), search(data))


@both_axis_types
@pytest.mark.parametrize("rows", [160, 163])
@pytest.mark.parametrize("metric", ["cosine", "precomputed"])
def test_umap_equals_one_device_bit_for_bit(axis_type, rows, metric):
    x, new, key = points(rows), points(21), jax.random.key(3)
    x[7] = np.nan
    if metric == "precomputed":
        x, new = (oracles.distances(y, x, "euclidean").astype(np.float32) for y in (x, new))

    def embed(x, **sharding):
        options = {"metric": metric, "n_epochs": 12, **sharding}
        where, labels = np.arange(rows) != 9, np.arange(rows) % 3
        embedding = jo.umap(x, key, where=where, labels=labels, **options)
        return embedding, jo.umap_transform(new, x, embedding, key, **options)

    expected, mesh = embed(x), mesh_of(axis_type)
    assert_same_bits(embed(x, mesh=mesh), expected)
    if axis_type == AxisType.Explicit and rows % 8 == 0:
        assert_same_bits(jax.jit(embed)(put(x, mesh, "rows")), expected)


@pytest.mark.parametrize(
    ("options", "error", "pattern"),
    [
        (lambda: {"mesh": "rows"}, TypeError, "mesh must be a Mesh.*'rows'.*make_mesh"),
        (lambda: {"axis_name": "rows"}, ValueError, "'rows' needs a mesh.*set_mesh"),
        (lambda: {"mesh": mesh_of(), "axis_name": "x"}, ValueError, r"\('rows',\).*got 'x'"),
        (lambda: {"mesh": mesh_of(), "axis_name": ("rows",) * 2}, ValueError, "each once"),
        (lambda: {"mesh": mesh_of(), "axis_name": ()}, ValueError, "one or more"),
        (
            lambda: {"mesh": AbstractMesh((2, 2), ("a", "b"), (AxisType.Auto, AxisType.Explicit))},
            ValueError,
            "mixes types",
        ),
    ],
)
def test_a_bad_sharding_is_refused(options, error, pattern):
    with pytest.raises(error, match=f"knn: .*{pattern}"):
        jo.knn(points(16), 2, **options())


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        (lambda x: jo.knn(x, 1, metric="precomputed", axis_name="rows"), "knn.*whole matrix"),
        (lambda x: jo.umap(x, jax.random.key(0), axis_name="rows"), "umap.*outside"),
    ],
)
def test_what_needs_all_rows_is_refused_inside_a_shard_map(call, pattern):
    with pytest.raises(ValueError, match=pattern):
        jax.shard_map(call, mesh=mesh_of(), in_specs=P("rows"), out_specs=P("rows"))(points(8, 8))
