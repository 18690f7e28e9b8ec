"""Attention and its cache, split by rows and by heads on four simulated devices."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops as jo
from tests.support import attention_oracles as oracles
from tests.support.attention_checks import (
    Shape,
    assert_within,
    both_passes,
    copies_of,
    decode,
    filled_cache,
    new_tokens,
    normal,
    random_operands,
)
from tests.support.compare import assert_close, assert_same_bits
from tests.support.meshes import (
    assert_split_as,
    both_axis_types,
    collectives,
    make_mesh,
    two_by_two,
)
from tests.support.meshes import strictly_on_the_cpu as strictly_on_the_cpu

SHAPE = Shape(rows=4, queries=10, keys=14, heads=8, key_heads=4, dims=8)
BOTH = ("a", "b")
# The mesh axes that split the rows, the query heads and the key heads.
SPLITS = {
    "rows": (BOTH, None, None),
    "heads": (None, BOTH, BOTH),
    "rows_and_heads": ("b", "a", "a"),
    "heads_on_one_axis": (None, "b", "b"),
}


def problem(shape, rows, heads, key_heads):
    """Operands and options, and the specs of both. The bias and the mask are broadcast."""
    rng = np.random.default_rng(1)
    operands = random_operands(shape, "float32")
    operands["bias"] = normal(rng, (1, *shape.pairs[1:]), "float32")
    options = {
        "mask": rng.random((shape.rows, 1, *shape.pairs[2:])) < 0.8,
        "key_value_seq_lengths": rng.integers(5, 15, shape.rows, np.int32),
    }
    queries, keys = P(rows, None, heads), P(rows, None, key_heads)
    specs = {"query": queries, "d_out": queries, "key": keys, "value": keys, "bias": P(None, heads)}
    return (operands, options), (specs, dict.fromkeys(options, P(rows)))


def passes(operands, options, implementation=None, **static):
    return both_passes(operands, **options, **static, implementation=implementation)


def check_split(mesh, arguments, specs, function=passes, **static):
    """Returns the results and the collectives of the program. It needs no current mesh."""
    placed = jax.device_put(arguments, jax.tree.map(functools.partial(NamedSharding, mesh), specs))
    compiled = jax.jit(functools.partial(function, **static)).lower(*placed).compile()
    results = compiled(*placed)
    assert_within(results, oracles.expect(arguments[0], **arguments[1], **static))
    return results, collectives(compiled)


@both_axis_types
@pytest.mark.parametrize("split", SPLITS)
def test_rows_and_heads_stay_split(split, axis_type):
    arguments, specs = problem(SHAPE, *SPLITS[split])
    with jax.set_mesh(mesh := two_by_two(axis_type)):
        results, used = check_split(mesh, arguments, specs)
    # Only the bias, which the rows share, has a gradient to sum.
    assert used == ({"all-reduce"} if SPLITS[split][0] else set())
    for name in ("out", "residual"):
        assert_split_as(results[name], mesh, specs[0]["query"])
    for name in ("query", "key", "value", "bias"):
        assert_split_as(results[f"d_{name}"], mesh, specs[0][name])


@both_axis_types
@pytest.mark.parametrize("key_heads", [4, 1])
def test_sinks_dropout_and_a_traced_window_follow_the_split(axis_type, key_heads):
    shape = SHAPE._replace(key_heads=key_heads)
    arguments, specs = problem(shape, "b", "a", "a" if key_heads > 1 else None)
    arguments[0]["sinks"], specs[0]["sinks"] = np.linspace(-1, 3, 8, dtype=np.float32), P("a")
    traced = {"dropout_key": np.uint32([1, 2]), "local_window_size": np.int32([4, 6])}
    arguments[1].update(traced)
    specs[1].update(dict.fromkeys(traced, P()))
    results, used = check_split(mesh := two_by_two(axis_type), arguments, specs, dropout_rate=0.3)
    assert used == {"all-reduce"}
    assert_split_as(results["d_sinks"], mesh, P("a"))


@both_axis_types
def test_the_reference_on_a_mesh(axis_type):
    arguments, specs = problem(SHAPE, *SPLITS["rows_and_heads"])
    reference = functools.partial(passes, implementation="xla")
    assert check_split(two_by_two(axis_type), arguments, specs, reference)[1] == {"all-reduce"}


@both_axis_types
@pytest.mark.parametrize(
    ("heads", "key_heads", "key_split"), [(8, 1, None), (8, 2, None), (8, 2, "a"), (12, 3, None)]
)
def test_fewer_key_heads_than_devices(axis_type, heads, key_heads, key_split):
    shape = SHAPE._replace(heads=heads, key_heads=key_heads)
    arguments, specs = problem(shape, None, BOTH, key_split)
    results, used = check_split(mesh := two_by_two(axis_type), arguments, specs)
    assert used == {"all-reduce"}
    assert_split_as(results["out"], mesh, specs[0]["query"])


def test_a_bias_that_the_heads_share_is_not_copied_for_each():
    shape = Shape(1, 256, 256, 32, 32, 1)
    arguments, specs = problem(shape, None, "devices", "devices")
    arguments[0]["bias"], specs[0]["bias"] = arguments[0]["bias"][:, :1], P()
    with jax.set_mesh(mesh := make_mesh(AxisType.Auto)):
        assert check_split(mesh, arguments, specs)[1] == {"all-reduce"}
        compiled = jax.jit(passes).lower(*jax.device_put(arguments, specs)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * arguments[0]["bias"].nbytes


@both_axis_types
def test_split_tokens_are_gathered(axis_type):
    arguments, specs = problem(SHAPE, None, "b", "b")
    specs[0].update(dict.fromkeys(["query", "key", "value", "d_out"], P(None, "a", "b")))
    assert "all-gather" in check_split(two_by_two(axis_type), arguments, specs)[1]


def test_heads_that_do_not_split_evenly():
    mesh = make_mesh(AxisType.Auto)

    def constrained(operands, options):
        uneven = NamedSharding(mesh, P(None, None, "devices"))
        query = jax.lax.with_sharding_constraint(operands["query"], uneven)
        return passes(operands | {"query": query}, options)

    check_split(mesh, *problem(SHAPE._replace(heads=6, key_heads=2), *[None] * 3), constrained)


def test_float64_gradients_are_summed_in_float64(x64):
    arguments, specs = problem(SHAPE._replace(key_heads=2), None, "devices", None)
    operands = {name: np.float64(x) for name, x in arguments[0].items()}
    check_split(make_mesh(AxisType.Auto), (operands, arguments[1]), specs)


def test_three_devices_in_reverse():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[3:0:-1], ("a",))
    arguments, specs = problem(SHAPE._replace(heads=6, key_heads=3), None, "a", "a")
    assert not check_split(mesh, arguments, specs)[1]


@both_axis_types
def test_vmap_over_one_axis_and_heads_on_another(axis_type):
    operands = random_operands(SHAPE, "float32")
    queries, key, value = operands["query"][:, None], operands["key"][:1], operands["value"][:1]

    @jax.jit
    @functools.partial(jax.value_and_grad, argnums=(0, 1, 2))
    def loss(*heads):
        return jnp.sin(jax.vmap(jo.dot_product_attention, (0, None, None))(*heads)).sum()

    expected = loss(queries, key, value)
    with jax.set_mesh(two_by_two(axis_type)):
        specs = P("a", None, None, "b"), P(None, None, "b"), P(None, None, "b")
        placed = jax.device_put((queries, key, value), specs)
        compiled = loss.lower(*placed).compile()
        assert_close(compiled(*placed), expected, 1e-5)
    assert collectives(compiled) == {"all-reduce"}


@both_axis_types
def test_a_traced_scale_and_a_second_derivative(axis_type):
    query, key, value = new_tokens(SHAPE, "float32")

    @jax.jit
    @jax.grad
    @jax.grad
    def curvature(scale, *heads):
        return jnp.sin(jo.dot_product_attention(*heads, scale=scale)).mean()

    expected = curvature(0.5, query, key, value)
    with jax.set_mesh(two_by_two(axis_type)):
        result = curvature(0.5, *jax.device_put((query, key, value), P("a", None, "b")))
    assert_close(result, expected, 1e-5)


@both_axis_types
@pytest.mark.parametrize("manual", [BOTH, ("a",)], ids=["whole", "partial"])
def test_shard_map(axis_type, manual):
    heads = "b" if "b" in manual else None
    arguments, specs = problem(SHAPE, "a", "b", "b")
    inside = problem(SHAPE, "a", heads, heads)[1]
    out_specs = {f"d_{name}": inside[0][name] for name in ("query", "key", "value", "bias")}
    out_specs |= dict.fromkeys(["out", "residual"], inside[0]["query"])
    with jax.set_mesh(mesh := two_by_two(axis_type)):
        mapped = jax.shard_map(passes, in_specs=inside, out_specs=out_specs, axis_names=set(manual))
        _, used = check_split(mesh, arguments, specs, mapped)
    assert used == ({"all-reduce"} if heads else {"all-reduce", "all-gather"})


def test_an_exported_program_for_several_devices():
    sharding = NamedSharding(make_mesh(AxisType.Auto), P("devices"))
    heads = new_tokens(SHAPE, "float32")
    checks = [jax.export.DisabledSafetyCheck.custom_call("jaxops_attention")]
    export = jax.export.export(
        jax.jit(jo.dot_product_attention), platforms=["cpu"], disabled_checks=checks
    )
    placed = jax.device_put(heads, sharding)
    assert_same_bits(export(*placed).call(*placed), jo.dot_product_attention(*heads))


CACHES = {
    "rows": (None, *SPLITS["rows"]),
    "heads": (None, *SPLITS["heads"]),
    "rows_and_heads": (None, *SPLITS["rows_and_heads"]),
    "paged_heads": (16, *SPLITS["heads"]),
}


def cache_problem(page_size, rows, heads, key_heads, capacity=32):
    shape = SHAPE._replace(queries=3, keys=capacity)
    cache = filled_cache(shape, "float32", [0, 5, 30, 17], page_size)
    pool = P(None if page_size else rows, None, key_heads)
    specs = jo.KVCache(pool, pool, P(rows), P(rows) if page_size else None)
    new = P(rows, None, key_heads)
    return (cache, *new_tokens(shape, "float32")), (specs, P(rows, None, heads), new, new)


def check_decoding(loop, arguments, specs):
    """Checks the results, and returns the compiled loop."""
    placed = jax.device_put(arguments, specs)
    compiled = jax.jit(loop, donate_argnums=0).lower(*placed).compile()
    out, after = compiled(*placed)
    expected, expected_cache = oracles.cached(*arguments[1:], arguments[0])
    assert_within({"out": out}, {"out": expected})
    assert_close(after, expected_cache)
    assert_split_as(after.keys, jax.sharding.get_mesh(), specs[0].keys)
    return compiled


@both_axis_types
@pytest.mark.parametrize("split", CACHES)
def test_a_cache_stays_split(split, axis_type, implementation):
    step = functools.partial(jo.cached_attention, implementation=implementation)
    with jax.set_mesh(two_by_two(axis_type)):
        compiled = check_decoding(functools.partial(decode, step), *cache_problem(*CACHES[split]))
    assert implementation == "xla" or not collectives(compiled)


@both_axis_types
@pytest.mark.parametrize(
    "split", [(16, "a", "b", "b"), (None, None, BOTH, "a")], ids=["paged_rows", "few_key_heads"]
)
def test_new_tokens_are_gathered_where_the_cache_is_split_less(split, axis_type):
    arguments, specs = cache_problem(*split, capacity=256)
    with jax.set_mesh(two_by_two(axis_type)):
        compiled = check_decoding(functools.partial(decode, jo.cached_attention), arguments, specs)
    gathered = re.findall(r"\[([\d,]+)\]\S* all-gather", compiled.as_text())
    sizes = [np.prod(np.int64(shape.split(","))) for shape in gathered]
    assert 0 < max(sizes) <= arguments[1].size


def test_the_reference_stores_heads_that_are_split_unlike_the_cache():
    (cache, *tokens), (cache_specs, *token_specs) = cache_problem(16, None, "b", "b")
    cache = cache._replace(keys=cache.keys[:8], values=cache.values[:8])
    specs = (
        cache_specs._replace(values=P("a", None, "b")),
        *token_specs[:2],
        P(None, None, BOTH[::-1]),
    )
    step = jax.jit(functools.partial(jo.cached_attention, implementation="xla"))
    expected = step(*tokens, cache)
    with jax.set_mesh(two_by_two(AxisType.Explicit)):
        cache, *tokens = jax.device_put((cache, *tokens), specs)
        assert_close(step(*tokens, cache), expected, 1e-5)


@pytest.mark.parametrize(
    ("page_size", "new", "pool", "shardy"),
    [
        (4, P("a", "b"), P(None, "a", "b"), True),
        (4, P("a", "b"), P(None, "a", "b"), False),
        (None, P(None, BOTH[::-1]), P(None, None, "a"), True),
    ],
    ids=["paged", "paged_without_shardy", "contiguous"],
)
def test_splits_of_an_8_bit_cache_on_which_a_scatter_aborts(page_size, new, pool, shardy, request):
    shape = Shape(rows=2, queries=4, keys=16, heads=2, key_heads=2, dims=8)
    cache = filled_cache(shape, "float8_e4m3fn", [3, 9], page_size)
    specs = jo.KVCache(pool, pool, P("a"), P() if page_size else None), new, new, new
    arguments = cache, *new_tokens(shape, "float8_e4m3fn")
    flag = "jax_use_shardy_partitioner"
    request.addfinalizer(functools.partial(jax.config.update, flag, jax.config.values[flag]))
    jax.config.update(flag, shardy)
    with jax.set_mesh(two_by_two(AxisType.Auto)):
        placed_cache, *tokens = jax.device_put(arguments, specs)
        out, after = jax.jit(jo.cached_attention)(*tokens, placed_cache)
    expected, expected_cache = oracles.cached(*arguments[1:], cache)
    # One rounding to three bits.
    np.testing.assert_allclose(np.float64(out), expected.value, rtol=2**-4, atol=2**-10)
    assert_same_bits(after, expected_cache)


def test_gradients_of_a_cache_that_is_split_by_tokens():
    shape = Shape(rows=4, queries=4, keys=16, heads=4, key_heads=4, dims=8)
    rng = np.random.default_rng(0)
    floats = *new_tokens(shape, "float32"), *normal(rng, (2, 4, 16, 4, 8), "float32")

    @jax.jit
    @jax.grad
    def gradients(floats, lengths):
        cache = jo.KVCache(*floats[3:], lengths)
        out, cache = jo.cached_attention(*floats[:3], cache, implementation="xla")
        return sum(jnp.sin(x).sum() for x in (out, cache.keys, cache.values))

    arguments = floats, np.int32([0, 5, 8, 3])
    specs = P(None, None, None, "a"), P(None, BOTH[::-1]), P(), P(None, "a", None, "b"), P("a")
    expected = gradients(*arguments)
    with jax.set_mesh(two_by_two(AxisType.Auto)):
        assert_close(gradients(*jax.device_put(arguments, (specs, P(BOTH)))), expected, 1e-5)


@pytest.mark.parametrize("split", CACHES)
def test_a_cache_under_shard_map_stays_in_place(split):
    arguments, specs = cache_problem(*CACHES[split], capacity=16_384)
    with jax.set_mesh(two_by_two(AxisType.Auto)):
        loop = functools.partial(decode, jo.cached_attention)
        mapped = jax.shard_map(loop, in_specs=specs, out_specs=(specs[1], specs[0]))
        compiled = check_decoding(mapped, arguments, specs)
        shard = jax.device_put(arguments[0].keys, specs[0].keys).addressable_shards[0].data
    assert not collectives(compiled)
    assert not copies_of(shard, compiled)
    assert compiled.memory_analysis().alias_size_in_bytes >= 2 * shard.nbytes
    assert compiled.memory_analysis().temp_size_in_bytes < shard.nbytes / 2
