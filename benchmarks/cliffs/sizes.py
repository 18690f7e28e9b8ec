"""The sweep's sizes, and each op's plain-JAX baselines. A CPU gets fewer rows, in float32."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxops as jo
from benchmarks import decoding, harness, pairwise
from benchmarks import plain_llama as plain
from benchmarks.cliffs.race import Function, Operand, Race
from benchmarks.masks import select_by_scatter
from benchmarks.radius import by_all_pairs
from benchmarks.rows import pulled_back
from benchmarks.sampling import by_loop
from benchmarks.search_kinds import KINDS
from benchmarks.selection import HAS_UNSTABLE_TOP_K, fastest_lax_top_k

GPU = harness.on_gpu()
ELEMENTS = 1 << (26 if GPU else 22)
HALF = jnp.bfloat16 if GPU else jnp.float32
ROUNDING = 0.02


def _named(op: str, shape: tuple[int, ...], dtype: Any = jnp.float32, **facts: Any) -> str:
    words = [op, "x".join(map(str, shape)), jnp.dtype(dtype).name]
    return " ".join(words + [f"{key}={x}" for key, x in facts.items()])


def _flags(*shape: int) -> Operand:
    return Operand(shape, bool, lambda normal: normal > 0)


def _constant(value: int, *shape: int) -> Operand:
    return Operand(shape, jnp.int32, lambda normal: jnp.full(normal.shape, value))


def _without_indices(function: Function) -> Function:
    """Ties may be broken differently, so the indices are computed but not compared."""

    def run(*operands: Array) -> tuple[Array, Array]:
        values, indices = lax.optimization_barrier(function(*operands))
        return values, indices.ravel()[0] >= 0

    return run


def _top_k(shape: tuple[int, int], k: int, dtype: Any = jnp.float32) -> Race:
    peers: dict[str, Function] = {"stable": partial(lax.top_k, k=k)}
    if HAS_UNSTABLE_TOP_K and GPU:
        peers["unstable"] = partial(fastest_lax_top_k, k=k)
    if k == 1:
        peers["argmax"] = lambda x: (x.max(1, keepdims=True), x.argmax(1, keepdims=True))
    peers = {name: _without_indices(peer) for name, peer in peers.items()}
    ours = _without_indices(partial(jo.top_k, k=k))
    return Race(_named("top_k", shape, dtype, k=k), ours, peers, [Operand(shape, dtype)])


def top_k() -> Iterator[Race]:
    for length, k in itertools.product((8, 33, 128, 257, 1000, 4097, 20_000, 2**20), (1, 4, 100)):
        if k < length:
            yield _top_k((ELEMENTS // length, length), k)
    for length, k in [(8, 8), (128, 128), (1000, 1000), (4097, 1025), (20_000, 10_000)]:
        yield _top_k((ELEMENTS // 4 // length, length), k)
    for rows, k in itertools.product((1, 16), (1, 50, 2000)):
        yield _top_k((rows, 128_256), k)
    for length, k in [(64, 8), (4097, 1), (20_000, 15), (128_256, 50)]:
        yield _top_k((ELEMENTS // length, length), k, jnp.bfloat16)
    yield from (_top_k((256, 256), 8), _top_k((1, ELEMENTS), 1), _top_k((1, 2**20), 2**16))


def _knn(
    rows: int,
    dims: int,
    queries: int,
    k: int,
    *,
    dtype: Any = jnp.float32,
    batch: int | None = None,
    kind: str = "normal",
) -> Race:
    def by_matmul(data: Array, queries: Array) -> tuple[Array, Array]:
        products = jnp.dot(queries, data.T, precision="highest", preferred_element_type="float32")
        data, queries = data.astype(jnp.float32), queries.astype(jnp.float32)
        best, indices = fastest_lax_top_k(2 * products - jnp.sum(data * data, 1), k)
        return jnp.sum(queries * queries, 1, keepdims=True) - best, indices

    def by_knn(data: Array, queries: Array) -> Any:
        return jo.knn(data, k, queries=queries, metric="sqeuclidean")

    def contender(search: Function) -> Function:
        return jax.vmap(_without_indices(search)) if batch else _without_indices(search)

    def make(normal: Array) -> Array:
        return KINDS[kind](normal) * (30 if dtype == jnp.int8 else 1)

    leading = (batch,) if batch else ()
    facts = {} if kind == "normal" else {"data": kind}
    return Race(
        _named("knn", (*leading, rows, dims), dtype, queries=queries, k=k, **facts),
        contender(by_knn),
        {"matmul": contender(by_matmul)},
        [Operand((*leading, count, dims), dtype, make) for count in (rows, queries)],
        tolerance=ROUNDING,
    )


def _jaccard(rows: int, dims: int, queries: int) -> Race:
    def by_matmul(data: Array, queries: Array) -> tuple[Array, Array]:
        both = jnp.dot(queries.astype(HALF), data.astype(HALF).T, preferred_element_type="float32")
        either = queries.sum(1, keepdims=True) + data.sum(1)[None] - both
        best, indices = fastest_lax_top_k((both - either) / jnp.maximum(either, 1), 15)
        return -best, indices

    return Race(
        _named("knn", (rows, dims), bool, queries=queries, metric="jaccard"),
        _without_indices(lambda x, q: jo.knn(x, 15, queries=q, metric="jaccard")),
        {"matmul": _without_indices(by_matmul)},
        [_flags(rows, dims), _flags(queries, dims)],
        tolerance=ROUNDING,
    )


def knn() -> Iterator[Race]:
    many = 20_000 if GPU else 5000
    for rows, dims in itertools.product((500, 3000, many), (3, 16, 128, 784)):
        yield _knn(rows, dims, rows, 15)
    for queries, dims in itertools.product((1, 4, 16, 64, 1000), (8, 128, 784)):
        yield _knn(many * 5, dims, queries, 15)
    for k in (1, 100, 1000, 2000):
        yield from (_knn(many, 128, many // 4, k), _knn(many * 10, 128, 32, k))
    for dtype, queries, dims in itertools.product((jnp.bfloat16, jnp.int8), (1, 100), (100, 768)):
        yield _knn(many * 10, dims, queries, 10, dtype=dtype)
    for batch, rows, dims, k in [(500, 64, 32, 5), (16, 1024, 64, 20), (4, 2048, 128, 40)]:
        yield _knn(rows, dims, rows, k, batch=batch)
    yield from (_knn(many, 256, many, 15, kind=kind) for kind in KINDS if kind != "normal")
    yield from (
        _knn(256, 128, many * 10, 1, dtype=jnp.bfloat16),
        _knn(64, 128, many * 10, 1),
        _knn(1024, 128, many * 5, 1),
        _knn(many, 4096, 100, 15),
        _jaccard(many, 256, many),
        _jaccard(many, 2048, many // 4),
    )


def pairwise_distances() -> Iterator[Race]:
    many = 10_000 if GPU else 2000
    shapes = [(many, many, dims) for dims in (3, 16, 128)]
    for n, m, dims in [*shapes, (many // 4, many // 4, 784), (64, 10 * many, 128), (256, 256, 64)]:
        name, rows = (
            _named("pairwise_distances", (n, m, dims)),
            [Operand((n, dims)), Operand((m, dims))],
        )
        functions = jo.pairwise_distances, pairwise.by_matmul
        yield Race(name, functions[0], {"matmul": functions[1]}, rows, tolerance=ROUNDING)
        ours, peer = map(pairwise.with_gradients, functions)
        operands = [*rows, Operand((n, m))]
        yield Race(f"{name} gradient", ours, {"matmul": peer}, operands, tolerance=ROUNDING)


def farthest_points() -> Iterator[Race]:
    def race(batch: int, rows: int, dims: int, count: int) -> Race:
        ours, peer = (jax.vmap(partial(f, count=count)) for f in (jo.farthest_points, by_loop))
        # On a grid, float32 is exact too, so both choose the same rows.
        operand = Operand((batch, rows, dims), make=lambda x: jnp.round(x * 400 / dims**0.5))
        return Race(
            _named("farthest_points", operand.shape, count=count), ours, {"loop": peer}, [operand]
        )

    many = 1_000_000 if GPU else 50_000
    for (batch, dims), count in itertools.product([(1, 3), (1, 6), (32, 3), (1000, 3)], (8, 200)):
        yield race(batch, max(many // batch, 200), dims, count)
    yield from (race(1, many // 10, 20, 50), race(1, many // 10, 384, 50), race(16, 1024, 64, 128))
    yield from (race(4, 4096, 6, 200), race(4, 4097, 3, 200), race(1, many // 10, 67, 50))


def radius_neighbors() -> Iterator[Race]:
    def race(batch: int, rows: int, dims: int, kind: str, radius: float, size: int) -> Race:
        def search(function: Function, data: Array) -> tuple[Array, Array]:
            box = jnp.full(dims, 64.0) if kind == "periodic" else None
            distances, indices, counts = function(data, radius, size=size, box=box)
            return jnp.where(indices >= 0, distances, 0), counts

        def make(normal: Array) -> Array:
            # On a grid, float32 is exact too, so both find the same rows.
            if kind == "clustered":
                return jnp.round(4 * normal) + 100 * (jnp.arange(rows) % 5)[:, None]
            return jnp.round(normal * {"periodic": 64, "normal": 16, "copies": 0.4}[kind])

        ours, peer = (jax.vmap(partial(search, f)) for f in (jo.radius_neighbors, by_all_pairs))
        operand = Operand((batch, rows, dims), make=make)
        name = _named("radius_neighbors", operand.shape, data=kind, radius=radius, size=size)
        return Race(name, ours, {"all pairs": peer}, [operand], tolerance=1e-6)

    many = 20_000 if GPU else 4000
    for batch, rows in [(1, 200), (1, many), (many // 4, 20), (many // 100, 300)]:
        yield race(batch, rows, 3, "periodic", int(64 * (3 / rows) ** (1 / 3)) + 0.5, 16)
    yield from (
        race(1, many, 3, "periodic", 40.5, 16),
        race(1, many, 3, "periodic", 12.5, 1000),
        race(1, many // 2, 20, "periodic", 55.5, 32),
        race(1, many, 3, "clustered", 2.5, 64),
        race(1, many, 3, "copies", 0.5, 16),
        race(1, many, 8, "normal", 22.5, 32),
        race(1, many, 128, "normal", 200.5, 32),
        race(1, many, 128, "normal", 240.5, 32),
        race(32, 1024, 64, "normal", 140.5, 32),
    )


def masks() -> Iterator[Race]:
    def select(shape: tuple[int, int], dtype: Any = jnp.float32) -> Race:
        peers = {"scatter": jax.vmap(partial(select_by_scatter, size=shape[1]))}
        operands = [Operand(shape, dtype), _flags(*shape)]
        return Race(
            _named("masked_select", shape, dtype), jax.vmap(jo.masked_select), peers, operands
        )

    def scatter(x: Array, mask: Array, source: Array) -> Array:
        return jnp.where(mask, source[jnp.cumsum(mask, dtype=jnp.int32) - 1], x)

    def prefix_sum(mask: Array) -> Array:
        return jnp.cumsum(mask, dtype=jnp.int32) - mask

    def gather(x: Array, mask: Array) -> tuple[Array, Array]:
        indices, count = select_by_scatter(jnp.arange(len(x)), mask, len(x))
        return jnp.where(jnp.arange(len(x))[:, None] < count, x[indices], 0), count

    shapes = [(1, n) for n in (1000, 2**16 + 1, 2**20, ELEMENTS - 1)]
    for shape in shapes + [(ELEMENTS // n, n) for n in (2, 31, 1000, 40_000)]:
        x, mask = Operand(shape), _flags(*shape)
        yield select(shape)
        ours: Function = jax.vmap(jo.masked_scatter)
        peer: Function = jax.vmap(scatter)
        yield Race(_named("masked_scatter", shape), ours, {"gather": peer}, [x, mask, x])
        ours, peer = jax.vmap(jo.masked_prefix_sum), jax.vmap(prefix_sum)
        yield Race(_named("masked_prefix_sum", shape, bool), ours, {"cumsum": peer}, [mask])
        for axis in (0, 1) if shape[0] > 1 else (1,):
            name = _named("masked_count", shape, bool, axis=axis)
            ours, peer = (partial(f, axis=axis) for f in (jo.masked_count, jnp.count_nonzero))
            yield Race(name, ours, {"count_nonzero": peer}, [mask])
    yield from (select((1, ELEMENTS), dtype) for dtype in (jnp.int8, jnp.bfloat16))
    for width in (2, 7, 64, 1001, 2**18):
        shape = (ELEMENTS // width, width)
        ours, operands = partial(jo.masked_select, axis=0), [Operand(shape), _flags(shape[0])]
        yield Race(_named("masked_select", shape, axis=0), ours, {"gather": gather}, operands)


def slices() -> Iterator[Race]:
    for width, axis, share in itertools.product((3, 128, 1001), (0, 1), (2, 100)):
        shape = (ELEMENTS // width, width)
        part = tuple(max(n // share, 1) if i == axis else n for i, n in enumerate(shape))
        yield Race(
            _named("slice_assign", shape, axis=axis, length=part[axis], share=share),
            partial(jo.slice_assign, axis=axis),
            {"update": partial(lax.dynamic_update_slice_in_dim, axis=axis)},
            [Operand(shape), Operand(part), _constant(1)],
            updated=1,
        )


def _both_passes(
    name: str, ours: Function, peers: dict[str, Function], operands: list[Operand]
) -> Iterator[Race]:
    """Yields races without and with gradients. The result must have the first operand's shape."""

    def with_gradients(function: Function, cotangent: Array, *operands: Array) -> Any:
        return function(*operands), pulled_back(function, cotangent, *operands)

    yield Race(name, ours, peers, operands, tolerance=ROUNDING)
    peers = {key: partial(with_gradients, peer) for key, peer in peers.items()}
    ours, operands = partial(with_gradients, ours), [operands[0], *operands]
    yield Race(f"{name} both", ours, peers, operands, tolerance=ROUNDING)


def _attention(
    queries: int, keys: int, dims: int, dtype: Any = HALF, bias: bool = False
) -> Iterator[Race]:
    rows = max((8192 if GPU else 256) // max(queries, keys), 1)
    operands = [
        Operand((rows, n, heads, dims), dtype) for n, heads in [(queries, 32), *[(keys, 8)] * 2]
    ]
    operands += [Operand((1, 32, queries, keys), dtype)] * bias
    causal = queries == keys

    def peer(backend: Any, *operands: Any) -> Array:
        # jaxops never reduces float32 to TF32, so neither may the baseline.
        with jax.default_matmul_precision("highest" if dtype == jnp.float32 else None):
            return jax.nn.dot_product_attention(*operands, is_causal=causal, implementation=backend)

    backends = ["cudnn"] * (GPU and dtype == HALF) + ["xla"] * (
        min(queries, keys) <= 512 or dtype == jnp.float32
    )
    name = _named("attention", (rows, queries, keys, dims), dtype, bias=bias)
    ours = partial(jo.dot_product_attention, is_causal=causal)
    yield from _both_passes(name, ours, {x: partial(peer, x) for x in backends}, operands)


def attention() -> Iterator[Race]:
    for tokens in (16, 64, 130, 512, 2048, 8192) if GPU else (16, 64, 512):
        yield from itertools.chain(*(_attention(tokens, tokens, dims) for dims in (64, 128)))
    for queries, keys, dims in [(2, 1024, 128), (64, 1024, 128), (1024, 64, 64), (512, 512, 32)]:
        yield from _attention(queries, keys, dims)
    yield from _attention(512, 512, 64, bias=True)
    if GPU:
        yield from itertools.chain(*(_attention(n, n, 64, jnp.float32) for n in (64, 1024)))


def _beside_reference(name: str, op: Function, operands: list[Operand], **race: Any) -> Race:
    """For options that ``jax.nn`` lacks. ``op`` takes ``implementation``."""
    return Race(name, op, {"reference": partial(op, implementation="xla")}, operands, **race)


def attention_options() -> Iterator[Race]:
    def attend(kind: str, *operands: Array, implementation: Any = None) -> Array:
        options: Any = {
            "sinks": {"sinks": jnp.linspace(-1.0, 3.0, 32)},
            "dropout": {"dropout_rate": 0.1, "dropout_key": jax.random.key(0)},
            "traced window": {"local_window_size": lax.optimization_barrier(jnp.int32(100))},
        }[kind]
        return jo.dot_product_attention(
            *operands, is_causal=True, implementation=implementation, **options
        )

    for kind, tokens in itertools.product(("sinks", "dropout", "traced window"), (64, 512)):
        shape = (max((8192 if GPU else 256) // tokens, 1), tokens)
        operands = [Operand((*shape, heads, 64), HALF) for heads in (32, 8, 8)]
        peers: dict[str, Function] = {"reference": partial(attend, kind, implementation="xla")}
        name = _named(f"attention with {kind}", (*shape, 64), HALF)
        yield from _both_passes(name, partial(attend, kind), peers, operands)


def _cache_kind(kind: str, rows: int, tokens: int, length: int) -> Race:
    heads, dims, value_dims = {"wide": (2, 512, 512), "latent": (1, 576, 512)}.get(
        kind, (8, 128, 128)
    )
    stored = {"int8": jnp.int8, "float8": jnp.float8_e4m3fn}.get(kind, HALF)
    make: Function = (lambda x: jnp.clip(30 * x, -127, 127)) if kind == "int8" else jnp.asarray
    pools = [Operand((rows, length, heads, n), stored, make) for n in (dims, value_dims)]
    if kind == "int8":
        pools += [Operand((rows, length, heads, 1), make=lambda x: 0.02 + abs(x) / 100)] * 2
    leading = (rows * tokens,) if kind == "packed" else (rows, tokens)
    new = [Operand((*leading, *x), HALF) for x in [(32, dims), (heads, dims), (heads, value_dims)]]
    lengths = _constant(3 * length if kind == "rolling" else length - tokens, rows)
    options: Any = {"rolling": True, "local_window_size": length - 1} if kind == "rolling" else {}

    def step(*operands: Array, implementation: Any = None) -> list[Array]:
        keys, values, *scales, lengths, counts, query, key, value = operands
        cache = jo.KVCache(keys, values, lengths)
        if scales:
            cache = jo.KVCache(
                jo.Quantized(keys, scales[0]), jo.Quantized(values, scales[1]), lengths
            )
        out, cache = jo.cached_attention(
            query, key, value, cache, new_lengths=counts, implementation=implementation, **options
        )
        arrays = jax.tree.leaves(cache[:2])
        return [*arrays[::2], *arrays[1::2], out]

    name = _named(f"cache {kind}", (rows, tokens, length), HALF)
    operands = [*pools, lengths, _constant(tokens, rows), *new]
    return _beside_reference(name, step, operands, updated=len(pools), tolerance=ROUNDING)


def cache_kinds() -> Iterator[Race]:
    """A size is the rows, the new tokens in each, and their length afterwards."""
    sizes = [(1, 1, 128), (1, 1, 16_384), (64, 1, 2048), (8, 5, 2048), (2, 512, 1024)]
    for kind in ("int8", "float8", "rolling", "packed", "wide", "latent"):
        for rows, tokens, length in sizes:
            if rows * length <= ELEMENTS // 256:
                yield _cache_kind(kind, rows, tokens, length)


def quantize() -> Iterator[Race]:
    shapes = [(ELEMENTS // width, width) for width in (7, 32, 100, 128, 4096, 16_385, 2**17)]
    for shape in [*shapes, (8, 128), (512, 4096), (8, 2**17), (32, ELEMENTS // 32), (1, ELEMENTS)]:
        for dtype in ("int8", "float8_e4m3fn"):
            op = partial(jo.quantize, dtype=dtype)
            yield _beside_reference(_named("quantize", shape, dtype), op, [Operand(shape, HALF)])


def decode() -> Iterator[Race]:
    def step(attend: Function, *operands: Array) -> tuple[Array, ...]:
        keys, values, lengths, *new = operands
        out, cache = attend(*new, jo.KVCache(keys, values, lengths))
        return cache.keys, cache.values, out

    backend: Any = "cudnn" if GPU else "xla"
    peers: dict[str, Function] = {
        backend: partial(step, partial(decoding.plain_step, backend, appends=True))
    }
    for rows, length, dims in itertools.product((1, 8, 128), (128, 2048, 16_384), (64, 128)):
        if rows * length <= ELEMENTS // 256:
            cache = Operand((rows, length, 8, dims), HALF)
            new = [Operand((rows, 1, heads, dims), HALF) for heads in (32, 8, 8)]
            operands = [cache, cache, _constant(length - 1, rows), *new]
            name, ours = _named("decode", cache.shape, HALF), partial(step, jo.cached_attention)
            yield Race(name, ours, dict(peers), operands, updated=2, tolerance=ROUNDING)


def rows() -> Iterator[Race]:
    widths = (7, 64, 100, 768, 2049, 4096, 12_288, 16_385, 32_768, 2**17)
    shapes = [(ELEMENTS // width, width) for width in widths] + [(8, 4096), (512, 4096)]
    for shape in shapes:
        x, weight = Operand(shape, HALF), Operand(shape[1:], HALF)
        name = _named("rms_norm", shape, HALF)
        yield from _both_passes(name, jo.rms_norm, {"JAX": plain.rms_norm}, [x, weight])
        peers: dict[str, Function] = {"JAX": plain.add_rms_norm}
        yield Race(f"add_{name}", jo.add_rms_norm, peers, [x, x, weight], tolerance=ROUNDING)
    for heads, dims in [(1, 64), (2, 128), (8, 64), (32, 128), (12, 80), (5, 18), (128, 256)]:
        frequencies = jnp.asarray(1e4 ** -(np.arange(0, dims, 2) / dims), jnp.float32)
        ours, peer = (partial(f, frequencies=frequencies) for f in (jo.rope, plain.rope))
        for tokens in (64, ELEMENTS // (heads * dims)):
            operands = [Operand((tokens, heads, dims), HALF), _constant(9, tokens)]
            name = _named("rope", operands[0].shape, HALF)
            yield Race(name, ours, {"JAX": peer}, operands, tolerance=ROUNDING)


def linear() -> Iterator[Race]:
    def exact(x: Array, weight: Array) -> Array:
        return jnp.dot(x, weight.T, precision="highest" if x.dtype == jnp.float32 else None)

    weights = [
        (512, 512),
        (2048, 2048),
        (4096, 14_336),
        (14_336, 4096),
        (128_256, 512),
        (600, 8192),
    ]
    sizes = [*itertools.product((1, 4, 16), weights, [HALF])]
    sizes += itertools.product((1, 4, 16), [(1024, 1024), (8192, 8192)], [jnp.float32] * GPU)
    for count, weight, dtype in sizes:
        operands = [Operand((count, weight[1]), dtype), Operand(weight, dtype)]
        name = _named("linear", weight, dtype, rows=count)
        yield Race(name, jo.linear, {"JAX": exact}, operands, tolerance=ROUNDING)


def races() -> Iterator[Race]:
    searches = top_k, knn, pairwise_distances, farthest_points, radius_neighbors
    attentions = attention, attention_options, decode, cache_kinds
    for family in (*searches, masks, slices, *attentions, rows, quantize, linear):
        yield from family()
