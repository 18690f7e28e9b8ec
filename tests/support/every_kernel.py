"""Launches every CUDA kernel on small, ragged shapes, and checks its results."""

import argparse
import functools
import itertools
import os

import jax
import jax.numpy as jnp
import numpy as np

import jaxops as jo
from benchmarks import plain_llama
from jaxops._ops.umap.shuffle import Shuffle
from tests.support import attention_checks as checks
from tests.support import (
    attention_oracles,
    awkward_buffers,
    cache_checks,
    communities,
    hard_data,
    llama_models,
    oracles,
    own_kernels,
    rewriting,
    transformer_oracles,
)
from tests.support import random_arrays as random
from tests.support import transformer_checks as rows
from tests.support.approximate import check_approximate, manifold
from tests.support.compare import assert_as_numpy, assert_close, assert_exact, assert_exact_within
from tests.support.fuse_graphs import RandomGraph, assert_as_unfused
from tests.support.gpu_isa import gpu_isa
from tests.support.searching import sample, search
from tests.support.spanning_trees import check_spanning_tree
from tests.support.sparse_rows import sparse
from tests.support.umap_kernels import umap_options


def top_k(rng):
    for dtype in ("uint8", "float16", "float32", "float64"):
        for shape, k in [
            ((2100, 37), 9),
            ((5, 700), 9),
            ((2100, 67), 1),
            ((3, 70_001), 1),
            ((1, 70_001), 40),
            ((2, 5100), 1100),
            ((2, 9001), 9000),
            ((2, 20_001), 8200),
        ]:
            x = (200 * rng.random(shape)).astype(dtype)
            assert_close(jo.top_k(x, k), oracles.top_k(x, k))


def knn(rng):
    for dtype, dims, isa in [("float32", 37, ""), ("float32", 200, "sm_80"), ("float64", 200, "")]:
        data = rng.normal(size=(1401, dims)).astype(dtype)
        data[:200], data[300] = data[0], np.nan
        where = rng.random(1401) < 0.95
        for k, options in [
            (3, {"include_self": True, "where": where}),
            (3, {"queries": data[400:401], "metric": "cosine"}),
            (3, {"queries": data[400:403]}),
            (3, {"queries": data[400:531], "metric": "dot"}),
            (3, {"queries": data[400:411], "metric": "manhattan"}),
            (1025, {"queries": data[400:411]}),
        ]:
            with gpu_isa(isa):
                assert_exact(search(data, k, **options)[0], oracles.knn(data, k, **options))
    times = 1_700_000_000 + rng.integers(99, size=(70, 3), dtype=np.int32)
    assert_close(jo.pairwise_distances(times), oracles.distances(times, times, "euclidean"), 1e-6)
    long = rng.normal(size=(9001, 20)).astype("float32")
    for k, queries in [(80, long[:50]), (3, long[:1]), (3, long[:7]), (3, long[:40])]:
        assert_exact(jo.knn(long, k, queries=queries), oracles.knn(long, k, queries))


def screens(rng):
    for dtype, dims in [("float32", 36), ("bfloat16", 72), ("float16", 50), ("int8", 37)]:
        data = (30 * rng.normal(size=(1401, dims))).clip(-127, 127).astype(jnp.dtype(dtype))
        data[:200], wide = data[0], np.float32
        for count, k, asked, options in [
            (1401, 1, data[300:301], {}),
            (1401, 3, data[300:350], {"metric": "cosine", "where": rng.random(1401) < 0.9}),
            (1401, 2, data[300:440], {"metric": "dot"}),
            (601, 45, None, {"include_self": True}),
        ]:
            found = search(data[:count], k, asked, prefers_screen=True, **options)[0]
            queries = None if asked is None else wide(asked)
            assert_exact(found, oracles.knn(wide(data[:count]), k, queries, **options))
        data[700] = 0
        found = search(data, 3, metric="cosine")[0]
        assert_exact(found, oracles.knn(wide(data), 3, metric="cosine"))
    for dtype, dims in [("bfloat16", 520), ("int8", 1040), ("uint8", 1168)]:
        long_rows = rng.integers(128, size=(1403, dims)).astype(jnp.dtype(dtype))
        found = search(long_rows[2:], 3, long_rows[:2], prefers_screen=True)[0]
        assert_exact(found, oracles.knn(wide(long_rows[2:]), 3, wide(long_rows[:2])))


def differences(rng):
    far = np.float32(np.float16(rng.normal(size=(1441, 37)) + 500))
    found = search(np.float16(far[40:]), 3, far[:40], "cosine", prefers_screen=True)[0]
    assert_exact(found, oracles.knn(far[40:], 3, far[:40], "cosine"))
    tight = np.float32(1e4 * rng.normal(size=(2, 37))[rng.integers(2, size=1401)])
    tight += rng.normal(size=tight.shape)
    for data in (tight, np.float32(rng.random((1401, 40)) < 0.05)):
        for metric in ("euclidean", "manhattan"):
            assert_exact(search(data, 3, metric=metric)[0], oracles.knn(data, 3, metric=metric))


def approximate(rng):
    for dtype, dims, options in [
        ("float32", 37, {"include_self": True, "where": rng.random(5001) < 0.95}),
        ("float64", 72, {"metric": "cosine"}),
        ("float32", 64, {"metric": "dot"}),
    ]:
        data = manifold(rng, 5001, dims).astype(dtype)
        data[:900], data[1000] = data[0], np.nan
        check_approximate(data, 5, 0.97, leaf_rows=30, **options)
    sheet = np.float32(manifold(rng, 7001, 20, 2))
    for k in (30, 60):  # The longer lists do not fit in shared memory.
        check_approximate(sheet[701:], k, 0.8, leaf_rows=150, queries=sheet[:701])


def lean_filter(rng):
    # No sample can confirm this target, so the searches give up.
    for dims, isa in [(37, ""), (200, ""), (200, "sm_80")]:
        data = rng.normal(size=(3001, dims)).astype("float32")
        with gpu_isa(isa):
            found = search(data, 3, recall_target=0.999, leaf_rows=40)[0]
        assert_exact(found, oracles.knn(data, 3))
    bits = np.float32(rng.integers(2, size=(3001, 40)))
    assert_exact(search(bits, 9, recall_target=0.999, leaf_rows=40)[0], oracles.knn(bits, 9))


def pruning(rng):
    centres = 9 * rng.normal(size=(9, 17))
    data = (centres[rng.integers(9, size=177_001)] + rng.normal(size=(177_001, 17))).astype(
        "float32"
    )
    neighbors = jax.tree.map(lambda x: x[:20], jo.knn(data, 3, include_self=True))
    assert_exact(neighbors, oracles.knn(data, 3, data[:20]))


def tree(rng):
    for dtype in ("float32", "float64"):
        data = rng.normal(size=(2101, 3)).astype(dtype)
        for options in [{}, {"metric": "cosine"}, {"queries": data[:301], "metric": "manhattan"}]:
            assert_exact(jo.knn(data, 5, **options), oracles.knn(data, 5, **options))


def farthest(rng):
    for dtype, count, dims, method in [
        ("float32", 2101, 3, "tree"),
        ("float64", 301, 5, "tree"),
        ("float32", 130_001, 2, "tree"),
        ("float32", 2101, 3, "scan"),
        ("float64", 2101, 37, "scan"),
        ("float32", 2101, 37, "scan"),
        ("float32", 2101, 200, "scan"),
    ]:
        data, where = rng.normal(size=(count, dims)).astype(dtype), rng.random(count) < 0.9
        found = sample(data, 9, 5, where, method)
        assert_close(found, oracles.farthest_points(data, 9, 5, where))
    # The narrow ones stay in the registers of a block or a cluster, and the last gets int8 codes.
    for count, dims in [(301, 3), (2101, 5), (4201, 2), (9001, 8), (301, 70)]:
        data = rng.normal(size=(count, dims)).astype("float32")
        assert_close(jo.farthest_points(data, 32), oracles.farthest_points(data, 32))


def pairwise(rng):
    # The copies leave a list of pairs unsettled in some tiles, and most pairs in others.
    x = rng.normal(size=(790, 37)).astype("float32")
    x[:150], x[300] = x[700], x[301] * (1 + 2.0**-22)
    for metric, y in [("euclidean", x), ("dot", x[:701]), ("correlation", x[:701])]:
        expected = oracles.distances(x, y, metric)
        assert_close(jo.pairwise_distances(x, None if y is x else y, metric=metric), expected, 1e-7)
    x, y, cotangent = x[200:333], x[:601], rng.normal(size=(133, 601)).astype("float32")
    found = jax.vjp(jo.pairwise_distances, x, y)[1](cotangent)
    assert_close(found, oracles.distance_gradients(x, y, cotangent, "euclidean"), 1e-5)


def radius(rng):
    cell = np.eye(3) + rng.uniform(-0.2, 0.2, (3, 3))
    for dtype, count, dims, size, reach, options in [
        ("f4", 2101, 3, 45, 0.17, {"box": [1, 1, np.inf]}),
        ("f8", 301, 3, 45, 0.6, {"box": cell}),
        ("f4", 301, 2, 9, 0.1, {"box": [1, 2]}),
        ("f8", 301, 5, 9, 0.7, {"box": [1] * 5, "metric": "manhattan"}),
        ("f8", 5301, 2, 5200, 9, {}),  # These lists do not fit a GPU's shared memory.
        ("f4", 301, 37, 9, 2.2, {}),
        ("f8", 301, 37, 9, 0.5, {"metric": "correlation"}),
        ("f4", 301, 2, 9, 0.2, {"metric": "haversine"}),
    ]:
        data, where = rng.random((count, dims)).astype(dtype), rng.random(count) < 0.99
        options |= {"where": where, "queries": data[: 70 if size < 100 else 33] + 0.01}
        found = jo.radius_neighbors(data, reach, size=size, **options)
        assert_exact_within(found, oracles.radius_neighbors(data, reach, size=size, **options))
    data = np.float32(rng.random((301, 2)))
    assert_exact(jo.knn(data, 5, box=[1, 1]), oracles.knn(data, 5, box=[1, 1]))


def metrics(rng):
    for metric, dtype, levels in itertools.product(oracles.OTHER_METRICS, ("f4", "f8"), (2, 3)):
        data = hard_data.tied(rng, metric, 331, 300, levels).astype(dtype)
        data[7] = np.nan
        expected = oracles.distances(data[:70], data, metric)
        assert_close(jo.pairwise_distances(data[:70], data, metric=metric), expected, 1e-7)
        found, expected = (module.knn(data, 3, metric=metric) for module in (jo, oracles))
        if dtype == "f4":
            assert_exact(found, expected)
        assert_close(found.distances, expected[0], 1e-7)


def umap(rng):
    # Two neighbours leave components without a landmark.
    for n_components, init, count, n_neighbors in [
        (5, "auto", 1100, 2),
        (2, "auto", 140, 15),
        (2, "spectral", 61, 15),
        (3, "spectral", 61, 15),
    ]:
        x = rng.normal(size=(count, 19)).astype("float32")
        options = {"n_components": n_components, "init": init, "n_neighbors": n_neighbors}
        embedding = jo.umap(x, jax.random.key(0), n_epochs=3, **options)
        assert np.isfinite(embedding).all()
        new = np.vstack([x[:36] + 1, x[:1], x[:1] * np.nan]).astype("float32")
        placed = jo.umap_transform(new, x, embedding, jax.random.key(0), n_epochs=9)
        assert np.isfinite(placed[:-1]).all()
    for n_components in (12, 257):
        options = {"n_components": n_components, "n_epochs": 3, "init": "random"}
        assert np.isfinite(jo.umap(x, jax.random.key(0), **options)).all()
    # Equal rows make hubs.
    graph = jo.fuzzy_graph(jo.knn(np.ones((150, 2), "float32"), 3), labels=np.arange(150) % 3 - 1)
    assert np.isfinite(graph.weights).all()
    assert Shuffle.of(np.arange(150) % 3 > 0, np.uint32(0), "native").included == 100


def run(name, *operands, mapped=None, **options):
    assert_as_numpy(name, "native", *operands, mapped=mapped, **options)


def masks(rng):
    for dtype, mask_dtype in zip(
        random.WIDTHS, ["bool", "int64", "bool", "int16", "int32"], strict=True
    ):
        for shape in [(3, 20_011), (150, 67)]:
            x, flags = random.bits(rng, shape, dtype), random.mask(rng, shape, 0.6, mask_dtype)
            run("masked_select", x, flags, size=shape[1] - 9, mapped=(0, 0))
            run("masked_scatter", x, flags[0], x[:, :-30], mapped=(0, None, 0))
            run("masked_fill", x, flags, x[0, 0] if shape[0] == 3 else x[:, :1])
            run("masked_select", x, flags[:, 0], axis=0, size=shape[0] + 1)
            for name in ("flatnonzero", "masked_prefix_sum", "masked_count"):
                run(name, flags, mapped=(0,))
            run("masked_count", flags, axis=0)
            run("masked_count", flags[:, :48], axis=1)


def slices(rng):
    for dtype in random.WIDTHS:
        for width in (7, 80):
            x = random.bits(rng, (9, width), dtype)
            run("take", x, np.int32([8, -1, 0, 9, 8]), fill_value=x[0, 0])
            for start in (1, -width - 2, width - 2):
                run("slice_assign", x, x[:, :5], np.int32(start), axis=1)
                run("slice_assign", x, x[:, :45], np.int32(start), axis=1)


SINKS = {"sinks": np.float32([3, -np.inf, 0, 1])}
DROPOUT = {"dropout_rate": 0.2, "dropout_key": np.uint32([1, 2])}


def with_traced_window(options):
    return options | {"local_window_size": np.int32(options["local_window_size"])}


def wide_attention(rng):
    """Heads above 256 have only forward kernels, and for float32 not on every GPU."""
    for variant, dims in itertools.product(checks.GPU, (320, 512, 576)):
        variant = variant._replace(implementation=None if variant.dtype == "float32" else "native")
        shape = checks.Shape(2, 131, 149, 4, 2, dims, min(dims, 512))
        few_queries = checks.random_operands(shape._replace(queries=3, keys=1100), variant.dtype)
        operands, options = checks.every_argument(shape, variant.dtype)
        del few_queries["d_out"], operands["d_out"], operands["d_residual"]
        with gpu_isa(variant.gpu_isa):
            checks.check_attention(variant, few_queries | SINKS)
            checks.check_attention(
                variant, operands | SINKS, **with_traced_window(options), **DROPOUT
            )
            del operands["bias"]
            checks.check_attention(variant, operands, is_causal=True)


def attention(dims, rng):
    for variant in checks.GPU:
        with gpu_isa(variant.gpu_isa):
            shape = checks.Shape(2, 131, 149, 4, 2, dims)
            checks.check_attention(variant, shape, is_causal=True, query_offset=9)
            # A short sequence gets blocks with fewer warps.
            checks.check_attention(variant, checks.Shape(2, 19, 13, 4, 2, dims))
            operands, options = checks.every_argument(shape, variant.dtype)
            checks.check_attention(variant, operands, **options)
            checks.check_attention(
                variant, operands | SINKS, **with_traced_window(options), **DROPOUT
            )
            checks.check_attention(variant, shape, **DROPOUT)
            few_queries = checks.random_operands(
                checks.Shape(2, 3, 1100, 4, 2, dims), variant.dtype
            )
            checks.check_attention(variant, few_queries | SINKS, **DROPOUT)
            for tokens in (1, 3, 70):
                cache_steps(variant, checks.Shape(4, tokens, 700, 4, 2, dims))


def single_pass(rng):
    shape = checks.Shape(1, 1003, 1025, 4, 1, 120)
    plain = checks.random_operands(shape, "bfloat16")
    plain["query"] *= 4
    lengths = {"query_seq_lengths": np.int32([70]), "key_value_seq_lengths": np.int32([300])}
    for operands, options in [
        (plain, lengths),
        (checks.random_operands(shape, "float16") | SINKS, lengths | DROPOUT),
        (plain, {"is_causal": True, "query_offset": -800}),
    ]:
        found = checks.run_in_a_batch(operands, **options)
        checks.assert_within(found, attention_oracles.expect(operands, **options))
    # Values that are nearly equal make it compute dK and dV again.
    offset = checks.random_operands(shape, "float16")
    offset["value"] += 32
    found = checks.run_in_a_batch(offset, **lengths)
    recomputed = {name: found[name] for name in ("d_key", "d_value")}
    checks.assert_within(recomputed, attention_oracles.expect(offset, **lengths))


def cache_steps(variant, shape):
    cache = checks.filled_cache(shape, variant.dtype, [698, -2, 2**31 - 1, 63])
    checks.check_step(variant, shape, cache)
    cache = checks.filled_cache(
        shape, variant.dtype, [702, 36, 300, 0], page_size=37 + 3 * (shape.dims > 64)
    )
    cache.page_table[1, 1], cache.page_table[2, 7] = len(cache.keys), -1
    counts = np.int32([99, 3, shape.queries, -1])
    checks.check_step(variant, shape, cache, new_lengths=counts, local_window_size=50)
    if variant.dtype != "float32":
        checks.check_step(variant, checks.new_tokens(shape, "float32"), cache)


def caches(rng):
    lengths, counts = [260, 0, 2**31 - 1, 63], [1, 0, 3, 66]
    calls = [
        (64, 64, "int8", None, "sinks ragged"),
        (20, 20, "scaled_float8", 4, "mask window"),
        (128, 128, "float8_e4m3fn", 24, "read softcap"),
        (256, 256, "float8_e5m2", None, "rolling mask"),
        (64, 64, None, 16, "rolling window sinks"),
        (128, 128, None, None, "read ragged"),
        (512, 512, None, None, "mask"),
        (576, 512, "int8", 16, ""),
    ]
    for i, (*dims, kind, page_size, features) in enumerate(calls):
        for j, (tokens, is_packed) in enumerate([(1, False), (70, False), (73, True)]):
            variant = checks.GPU[(i + j) % len(checks.GPU)]
            arguments = cache_checks.make_call(
                checks.Shape(4, tokens, 336, 4, 2, *dims),
                variant.dtype,
                kind,
                lengths,
                features + " packed" * is_packed,
                page_size,
                **{"new_lengths": counts} if is_packed else {},
            )
            with gpu_isa(variant.gpu_isa):
                cache_checks.check_call("native", arguments)


def short_decoding(rng):
    for shape, lengths in [
        (checks.Shape(4, 1, 700, 16, 2, 64), [699, 700, -2, 63]),
        (checks.Shape(3, 1, 2000, 3, 1, 72, 128), [1999, 0, 1000]),
        (checks.Shape(2, 1, 40, 2, 2, 8), [39, 16]),
    ]:
        cache = checks.filled_cache(shape, checks.GPU[0].dtype, lengths)
        for window in (None, 30):
            checks.check_step(checks.GPU[0], shape, cache, local_window_size=window)


def transformer(rng):
    for dtype in rows.FLOATS:
        for shape in [
            (301, 7),
            (9401, 7),
            (701, 101),
            (67, 72),
            (131, 24),
            (9, 576),
            (9, 515),
            (5, 2049),
            (3, 8200),
            (2, 40_000),
            (2, 40_001),
        ]:
            x, residual, weight = rows.normals([shape, shape, shape[1:]], [dtype, "float32", dtype])
            rows.check("rms_norm", "native", x, weight)
            rows.check("add_rms_norm", "native", x, residual, weight)
        for size in (7, 1000, 100_003):
            rows.check("swiglu", "native", *rows.normals([(size,)] * 2, dtype))
        for shape, pairs in [
            ((1, 9, 64), 32),
            ((1201, 3, 40), 6),
            ((5, 2, 21), 7),
            ((2, 1, 5000), 2500),
        ]:
            x, frequencies = rows.normals([shape, (pairs,)], [dtype, "float32"])
            positions = rng.integers(5000, size=len(x), dtype=np.int32)
            for interleaved in (False, True):
                rows.check("rope", "native", x, positions, frequencies, interleaved=interleaved)
        for count, columns, depth in [
            (1, 3001, 264),
            (1, 5, 4104),
            (7, 9, 4104),
            (11, 21, 72),
            (9, 19, 37),
            (17, 130, 264),
        ]:
            for x_dtype in {dtype, "float32"}:
                shapes = [(count, depth), (columns, depth), (columns,)]
                rows.check("linear", "native", *rows.normals(shapes, [x_dtype, dtype, dtype]))
        for shape in [(301, 7), (67, 72), (9, 101), (3, 2049), (8, 40_000), (8, 40_001)]:
            x = rows.normal(shape, dtype)
            for narrow in ("int8", "float8_e4m3fn"):
                found = jo.quantize(x, narrow, implementation="native")
                assert_close(found, transformer_oracles.quantize(x, narrow))


def kmeans(rng):
    """Tight clusters leave rows open, with and without marks, and the copies empty a cluster."""
    for count, dims, k, dtype in [(7001, 3, 700, "f4"), (300, 131, 9, "f8")]:
        x = rng.normal(size=(2, count, dims)).astype(dtype)
        x[:, : count // 2] = 1e-4 * x[:, : count // 2] + 5
        x[:, 1], x[1, -1, 0] = x[:, 0], np.nan
        for init, weights in [("k-means++", None), (x[0, :k], rng.uniform(size=count))]:
            options = {"k": k, "key": jax.random.key(0), "init": init, "weights": weights}
            found = jax.vmap(functools.partial(jo.kmeans, max_iter=2, **options))(x)
            for one, centers, labels in zip(x, *jax.device_get(found[:2]), strict=True):
                squares = np.square(np.float64(one[:-1, None]) - centers).sum(2)
                np.testing.assert_array_equal(labels[:-1], squares.argmin(1))


def hdbscan(rng):
    """Far-apart clusters make rows search: in the tree, in the screen, and in the exact scan."""
    for count, dims, dtype, metric in [
        (1100, 3, np.float32, "euclidean"),
        (300, 5, np.float32, "cosine"),
        (300, 2, np.float64, "manhattan"),
        (2100, 16, np.float32, "euclidean"),
        (300, 70, np.float64, "cosine"),
        (300, 20, np.float32, "manhattan"),
    ]:
        x = 9 * rng.normal(size=(7, dims))[rng.integers(7, size=count)] + rng.normal(
            size=(count, dims)
        )
        x[1, 0] = np.nan
        check_spanning_tree(x.astype(dtype), 4, metric)
    check_spanning_tree(oracles.distances(x[2:], x[2:], "euclidean"), 4, "precomputed")


def leiden(rng):
    # The hubs' tables are a warp's and a block's, each in shared and in global memory.
    for matrix in (communities.with_hubs(rng, 7001, [7000, 1500, 300]), communities.chain(37)):
        found = communities.cluster(matrix)
        with jax.default_device(jax.devices("cpu")[0]):
            np.testing.assert_array_equal(found, communities.cluster(matrix))


def own(rng):
    for function, operands, expected in own_kernels.examples(rng).values():
        assert_close(function(*operands), expected)
        mapped = jax.vmap(function, axis_size=2)(*(np.stack([x, x]) for x in operands))
        assert_close(mapped, jax.tree.map(lambda x: np.stack([x, x]), expected))


def fuse(rng):
    def mlp(arrays):
        halves = jnp.split(jo.linear(arrays[0], arrays[1]), 2, -1)
        return jo.linear(jo.swiglu(*halves), arrays[2])

    # Its weights wrap around the ring buffer more than once. These graphs have every kind of tile.
    shapes = (1, 2048), (8192, 2048), (2048, 4096)
    mlp.arrays = [(rng.standard_normal(x, "f") / 16).astype(np.float16) for x in shapes]
    graphs = [RandomGraph(*x) for x in [(1, "float32"), (3, "bfloat16"), (9, "bfloat16")]]
    # No tile takes 64-bit numbers.
    with jax.enable_x64(False):
        for function in (mlp, *graphs):
            found = jo.fuse(function)(function.arrays)
            # Outside jit, initcheck reports XLA's copies of its own constants.
            expected = rows.strict_jit(function)(function.arrays)
            assert_as_unfused(found, expected, jax.tree.leaves(found)[0].dtype)
        # The short caches fit in registers, and the long ones do not.
        weights = jax.device_get(llama_models.random_model(llama_models.PLAIN, "bfloat16")[0])
        step = functools.partial(plain_llama.step, llama_models.PLAIN, "xla")
        for capacity in (40, 9000):
            layers = [tuple(rewriting.normals(*[(2, capacity, 2, 32)] * 2, dtype="bfloat16"))] * 2
            caches = plain_llama.Caches(layers, np.int32([capacity] * 2))
            operands = weights, np.int32([3, 7]), caches
            fused = rewriting.rewritten(step, operands, tiling="usual tiles")
            found = jax.device_get(fused(*operands))
            with jax.default_device(jax.devices("cpu")[0]):
                assert_close(found, jax.jit(step)(*operands), 0.08)


# The slowest come first, which helps when several run in parallel.
FAMILIES = {
    family.__name__: family
    for group in [
        (fuse, transformer, wide_attention, short_decoding, caches, own, sparse, umap_options),
        (approximate, lean_filter, umap, pruning, tree, farthest, radius, knn, metrics),
        (single_pass, pairwise, screens, differences, top_k, masks, slices),
        (kmeans, hdbscan, leiden),
    ]
    for family in group
} | {f"attention_{dims}": functools.partial(attention, dims) for dims in (20, 64, 128, 256)}


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.support.every_kernel", description=__doc__
    )
    parser.add_argument("families", nargs="*", help=f"by default all: {', '.join(FAMILIES)}")
    parser.add_argument("--awkward-buffers", action="store_true", help="unaligned, with garbage")
    options = parser.parse_args()
    if options.awkward_buffers:
        awkward_buffers.in_effect().start()
    # Gives each array an allocation of its own, so that a sanitizer sees an out-of-bounds access.
    os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"
    jax.config.update("jax_default_device", jax.devices("gpu")[0])
    with jax.enable_x64():
        for name in options.families or FAMILIES:
            FAMILIES[name](np.random.default_rng(0))
            print(f"{name} done", flush=True)


if __name__ == "__main__":
    main()
