"""The two screens against brute force in float64, and rows of fewer than 32 bits in all methods."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops as jo
from jaxops._ops.distances.points import STORAGES
from jaxops._ops.knn.local import SCANNED
from tests.support import hard_data, oracles
from tests.support.compare import assert_close, assert_exact
from tests.support.hard_data import make
from tests.support.searching import search

METRICS = ["euclidean", "sqeuclidean", "cosine", "dot"]
NARROW = [name for name in STORAGES if name != "float32"]


def stored(dtype, rows, dims):
    """Random rows that use much of the dtype's range."""
    x = make(hard_data.normal, rows, dims)
    if "int" in dtype:
        x = np.clip(40 * x, -128, 127) + 128 * (dtype == "uint8")
    return x.astype(jnp.dtype(dtype))


def widened(x):
    return None if x is None else np.asarray(x, np.float32)


def check(data, k, queries=None, *, static=(("prefers_screen", True),), **options):
    """Returns each query's candidate count."""
    neighbors, candidates = search(data, k, queries, **options, **dict(static))
    assert_exact(neighbors, oracles.knn(widened(data), k, widened(queries), **options))
    return np.asarray(candidates)


def screen(data, k, queries=None, **options):
    """Returns the mean number of rows that a screen ranked for a query."""
    candidates = check(data, k, queries, **options)
    assert (candidates >= 0).all()
    return candidates.mean()


@pytest.mark.parametrize("kind", hard_data.ALL)
@pytest.mark.parametrize("metric", METRICS)
def test_few_rows_of_hard_data(any_gpu, kind, metric):
    data = make(kind, 920, 36)
    nearest = screen(data[:320], 1, data[320:], metric=metric)
    several = screen(data, 12, metric=metric)
    if kind in (hard_data.normal, hard_data.sorted_line, hard_data.with_bad_rows):
        assert nearest < 2 or kind is hard_data.sorted_line
        assert several < 20 or (kind is hard_data.sorted_line and metric in ("cosine", "dot"))


@pytest.mark.parametrize(
    ("rows", "k"), [(1, 1), (129, 1), (5000, 1), (12, 2), (250, 40), (600, 41), (9000, 128)]
)
def test_any_k_in_few_rows(any_gpu, rows, k):
    data = make(hard_data.normal, rows + 150, 21)
    assert screen(data[150:], k, data[:150]) < 1.8 * k


@pytest.mark.parametrize("dims", [1, 3, 32, 64, 90, 100, 257, 800])
def test_any_number_of_dimensions_in_few_rows(any_gpu, dims):
    assert screen(make(hard_data.normal, 300, dims), 5) < 8


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("k", [1, 6])
def test_self_comes_first_in_few_rows(device, metric, k):
    data = make(hard_data.with_bad_rows, 400, 17)
    data[200:] = data[:200]
    screen(data, k, metric=metric, include_self=True, where=np.arange(400) % 7 > 0)


@pytest.mark.parametrize("metric", METRICS)
def test_queries_that_are_extreme_or_not_finite(device, metric):
    queries = make(hard_data.unequal_rows, 40, 18)
    queries[:4, 0], queries[4], queries[5] = [np.nan, np.inf, 3e38, 1e30], 0, 1e-42
    data = stored("bfloat16", 2000, 18)
    data[:6] = np.array([0, 1e-30, 1e30, 3e38, np.inf, np.nan])[:, None]
    data[1500] = 0
    for k in (1, 5):
        screen(data, k, queries, metric=metric)
        screen(widened(data), k, queries, metric=metric)


@pytest.mark.parametrize("k", [1, 7])
@pytest.mark.parametrize("shared", ["nothing", "data", "queries"])
def test_a_batch_of_padded_problems(any_gpu, shared, k):
    rng = np.random.default_rng(0)
    scales = np.float32([1, 1e-9, 1e9])[:, None, None]
    data, queries = (rng.normal(size=(3, n, 24)).astype("f4") * scales for n in (520, 140))
    data[0, 200:] = 0
    where = np.arange(520) < np.array([[520], [3], [400]])
    if shared != "nothing":
        {"data": data, "queries": queries}[shared][1:] = {"data": data, "queries": queries}[shared][
            0
        ]
    found, candidates = jax.vmap(
        lambda x, q, w: search(x, k, q, where=w, prefers_screen=True),
        (None if shared == "data" else 0, None if shared == "queries" else 0, 0),
    )(data[0] if shared == "data" else data, queries[0] if shared == "queries" else queries, where)
    assert (candidates >= 0).all()
    for i in range(3):
        one = jax.tree.map(lambda y, i=i: y[i], found)
        assert_exact(one, oracles.knn(data[i], k, queries[i], where=where[i]))


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "dot"])
def test_each_dtype_in_each_method(device, dtype, metric):
    x = stored(dtype, 2100, 48)
    data, queries = x[100:], x[:100]
    assert screen(data, 3, queries, metric=metric) < 12
    assert screen(data, 3, widened(queries) * 1.001, metric=metric) < 12
    assert screen(data[:200], 3, queries, metric=metric) < 6
    assert (check(data, 3, static=(), metric=metric) >= 0).all()


@pytest.mark.parametrize("dtype", NARROW)
def test_every_bit_pattern_is_read_as_its_value(device, dtype):
    bits = 8 * jnp.dtype(dtype).itemsize
    values = np.arange(1 << bits, dtype=f"uint{bits}").view(jnp.dtype(dtype))
    data = np.resize(values, (max(len(values), 1024), 1))
    with np.errstate(invalid="ignore"):
        screen(data, 8, data[:: len(values) // 64][:64], metric="dot")
        screen(data, 8, data[:: len(values) // 64][:64])
        # A scan that returns every row reads the widened copy.
        check(values[:, None], len(values), np.float32([[1]]), static=(), metric="dot")


@pytest.mark.parametrize("kind", hard_data.ALL)
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "dot"])
def test_streaming_hard_data(device, kind, metric):
    data = make(kind, 2040, 40)
    screen(data[40:].astype(jnp.bfloat16), 5, data[:40], metric=metric)


@pytest.mark.parametrize(
    ("dtype", "dims", "queries"),
    [
        ("bfloat16", 7, 1),
        ("bfloat16", 50, 33),
        ("float16", 200, 129),
        ("float16", 4000, 65),
        ("int8", 13, 300),
        ("int8", 100, 32),
        ("uint8", 272, 64),
        # Few queries read long rows several lines at a time.
        ("bfloat16", 520, 3),
        ("int8", 1040, 32),
        ("uint8", 1168, 1),
    ],
)
def test_streaming_any_alignment_and_number_of_queries(any_gpu, dtype, dims, queries):
    x = stored(dtype, 1001 + queries, dims)
    where = np.arange(1001) % 5 > 0
    assert screen(x[queries:], 2, x[:queries], where=where) < 20


@pytest.mark.parametrize(("k", "queries"), [(4, 3), (1000, 2)])
def test_streaming_many_sorted_rows(device, k, queries):
    data = np.sort(stored("float16", 300_000, 4), axis=0) + stored("float16", 300_000, 4) / 4
    assert screen(data, k, data[:: 300_000 // queries][:queries]) < 3 * k + 40


def test_streaming_rows_of_very_different_norms(device):
    norms = np.exp(np.random.default_rng(0).normal(size=(3010, 1)))
    x = (make(hard_data.normal, 3010, 500) * norms).astype(jnp.bfloat16)
    assert screen(x[10:], 5, x[:10]) < 50


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_streaming_far_from_the_origin_ranks_few_rows(device, metric):
    x = make(hard_data.normal, 3040, 70)
    x[:, 3], x[0], x[1, 0], x[50] = 4096, 0, np.nan, 0
    x = x.astype(jnp.bfloat16)
    assert np.median(check(x[40:], 5, x[:40], metric=metric, where=np.arange(3000) % 7 > 0)) < 10


def test_streaming_in_several_passes(device):
    x = stored("int8", 8900, 8)
    assert screen(x[:600], 2, x[600:]) < 20
    far = np.float16(np.hstack([x / 64, np.full((8900, 1), 2000)]))
    assert screen(far[:600], 2, far[600:]) < 20


@pytest.mark.parametrize("metric", ["cosine", "dot"])
def test_a_zero_query_is_not_compared_with_every_row(device, metric):
    data = stored("bfloat16", 40_000, 16)
    data[[5, 30_000]], data[1] = 0, np.nan
    assert screen(data, 4, np.zeros((1, 16), "f4"), metric=metric) < 4000


def test_narrow_rows_that_fall_back_to_the_scan(device):
    data = stored("bfloat16", 2000, 40)
    data[7] = 0
    assert check(data, 5, static=(), metric="cosine")[7] == SCANNED


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "correlation", "hamming"])
@pytest.mark.parametrize("implementation", ["native", "xla"])
def test_narrow_rows_give_what_their_float32_copy_gives(device, implementation, metric):
    data = stored("bfloat16", 60, 3)

    def total(x):
        found = jo.knn(x, 4, queries=x[:9] * 2, metric=metric, implementation=implementation)
        return found.distances.sum(), found

    (_, found), gradient = jax.value_and_grad(total, has_aux=True)(jnp.asarray(data))
    (_, expected), wide_gradient = jax.value_and_grad(total, has_aux=True)(widened(data))
    assert_close(found, expected)
    assert gradient.dtype == jnp.bfloat16
    # The gradients of the rows and of the queries are each rounded to bfloat16.
    np.testing.assert_allclose(widened(gradient), wide_gradient, atol=2**-7 * 16)


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.parametrize("queries", [1, 1024])
@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_queries_in_narrow_rows_take_no_copy(platform, dtype, queries):
    if platform == "cuda" and not jo.info().cuda_version:
        pytest.skip("this build has no CUDA kernels")
    shapes = [jax.ShapeDtypeStruct((n, 768), dtype) for n in (1_000_000, queries)]
    traced = jax.jit(lambda x, q: jo.knn(x, 10, queries=q, metric="cosine")).trace(*shapes)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "1000000x768xf32" not in text
    assert int(text.split("xui8>")[0].rsplit("<", 1)[1]) < 1_000_000 * 768 / 5


@pytest.mark.each_instruction_set
@pytest.mark.parametrize("seed", range(12))
def test_random_screened_searches(device, seed):
    rng = np.random.default_rng(seed)
    rows, dims = 40 * rng.integers(20, 50), int(rng.integers(2, 90))
    data = make(rng.choice(hard_data.ALL), rows, dims)
    queries = make(hard_data.normal, int(rng.integers(1, 200)), dims) * data[5]
    with np.errstate(over="ignore"):
        data = data.astype(jnp.dtype(["float32", "bfloat16", "float16"][seed % 3]))
    where = rng.random(rows) < rng.random() if seed % 2 else None
    screen(data, int(rng.integers(1, 7)), queries, metric=str(rng.choice(METRICS)), where=where)
