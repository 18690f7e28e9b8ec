"""8-bit and rolling caches, packed tokens, masks, sinks and reading, against float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jaxops as jo
from tests.support import attention_oracles as oracles
from tests.support.attention_checks import (
    CPU_FLOAT32,
    Shape,
    assert_within,
    copies_of,
    decode,
    new_tokens,
    on,
)
from tests.support.cache_checks import BYTES, check_call, function_of, make_call, make_check
from tests.support.compare import assert_close, assert_same_bits

INT32 = np.iinfo(np.int32)
decode_and_prefill = pytest.mark.parametrize("tokens", [2, 40])
paged_or_not = pytest.mark.parametrize("page_size", [None, 4], ids=["contiguous", "paged"])


def check_both(arguments):
    """Checks the kernels and the reference, and returns the kernels' results."""
    check_call("xla", arguments)
    return check_call("native", arguments)


@pytest.mark.parametrize("huge", [0, 300, 601], ids=["first", "middle", "hidden"])
def test_a_huge_value_with_no_weight_costs_the_others_nothing(device, huge):
    key, value = np.zeros((2, 1, 602, 1, 16), jnp.bfloat16)
    value[:], value[0, huge], key[0, huge] = 1, 1e13, -50
    cache = jo.KVCache(*(jo.quantize(x, jnp.int8) for x in (key, value)), jnp.array([600]))
    query = np.ones((1, 2, 1, 16), jnp.bfloat16)
    out, _ = jo.cached_attention(
        query, key[:, 600:], value[:, 600:], cache, implementation="native"
    )
    np.testing.assert_array_equal(out, query)


@pytest.mark.each_instruction_set
@pytest.mark.parametrize("kind", BYTES)
@pytest.mark.parametrize(("tokens", "dtype"), [(2, "bfloat16"), (40, "float32")])
def test_8_bit_caches(device, kind, tokens, dtype):
    shape = Shape(3, tokens, 300, 4, 2, 37, 64)
    check_call("native", make_call(shape, dtype, kind, [0, 133, 260], "ragged", 4))


@pytest.mark.each_instruction_set
@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn", "float8_e5m2"])
def test_every_byte_is_read_exactly(device, dtype):
    """Each row holds one token, whose value is its output. The last elements fill no vector."""
    values = np.arange(256, dtype=np.uint8).repeat(19).reshape(256, 1, 1, 19).view(jnp.dtype(dtype))
    pools = np.zeros_like(values), values
    if dtype == "int8":
        pools = [jo.Quantized(x, np.ones((256, 1, 1, 1), np.float32)) for x in pools]
    query, cache = np.zeros(values.shape, np.float32), jo.KVCache(*pools, np.ones(256, np.int32))
    out, _ = jo.cached_attention(query, None, None, cache, implementation="native")
    is_finite = np.isfinite(np.float32(values))
    np.testing.assert_array_equal(np.isfinite(out), is_finite)
    np.testing.assert_array_equal(np.asarray(out)[is_finite], np.float32(values)[is_finite])


@decode_and_prefill
def test_a_float64_query_reads_a_scaled_cache_in_float64(x64, tokens):
    with jax.default_device(jax.devices("cpu")[0]):
        check_call("native", make_call(Shape(2, tokens, 90), "float64", "int8", [50, 3], "sinks"))


@pytest.mark.parametrize("kind", ["int8", "float8_e5m2"])
def test_the_query_is_not_widened_for_an_8_bit_cache(kind):
    function, traced = function_of(make_call(Shape(2, 1, 8), "bfloat16", kind, [1, 2]), None)
    (eqn,) = (x for x in jax.make_jaxpr(function)(traced).eqns if "cached" in x.primitive.name)
    assert eqn.invars[0].aval.dtype == jnp.bfloat16
    assert eqn.invars[3].aval.dtype.itemsize == 1


def test_a_traced_scale_does_not_overflow_a_float16_query(device):
    arguments = make_call(Shape(2, 3, 20), "float16", "int8", [0, 0], "packed", new_lengths=[2, 0])
    arguments["query"] *= 300
    arguments["key"] /= 30_000
    check, _ = make_check(arguments | {"scale": 256.0})
    check(jo.cached_attention(**arguments, scale=jnp.float32(256), implementation="native"))


@pytest.mark.parametrize(
    ("tokens", "kind", "page_size", "features"),
    [
        (2, None, None, "mask sinks window softcap ragged"),
        (70, "scaled_float8", 4, "mask sinks window softcap ragged"),
        (3, "int8", 4, "rolling mask sinks ragged"),
        (70, None, None, "rolling window mask"),
        (2, "int8", 4, "read sinks ragged"),
        (40, "float8_e5m2", None, "read softcap ragged"),
    ],
)
def test_options_together(device, tokens, kind, page_size, features):
    lengths = [0, 130, 77, 1000 if "rolling" in features else 5]
    check_both(make_call(Shape(4, tokens, 200), "float32", kind, lengths, features, page_size))


@pytest.mark.parametrize(
    ("kind", "page_size", "features"),
    [
        (None, None, "mask sinks"),
        ("int8", 4, "window mask"),
        ("int8", None, "rolling"),
        (None, 4, "read sinks"),
    ],
)
def test_packed_tokens(device, kind, page_size, features):
    counts, lengths = [0, 1, 70, 0, 6, 7, -3, 1], [9, 599, 530, 0, 0, 31, 4, 140]
    shape, features = Shape(8, 90, 600), f"packed {features}"
    arguments = make_call(shape, "float32", kind, lengths, features, page_size, new_lengths=counts)
    (out, residual), _ = check_both(arguments)
    assert np.isfinite(out[:85]).all()
    assert not out[85:].any()
    assert np.isneginf(residual[85:]).all()


def test_packed_rows_get_only_the_tokens_that_remain(device):
    counts = [2, INT32.min, 3, INT32.max, INT32.max, 5]
    arguments = make_call(Shape(6, 9, 16), "float32", None, [1] * 6, "packed", new_lengths=counts)
    assert check_both(arguments)[1].lengths.tolist() == [3, 1, 4, 5, 1, 1]


@on(CPU_FLOAT32[0])
def test_packed_rows_cost_no_more_than_their_tokens(variant):
    """The counts sum to 2^32, and work in proportion to rows x tokens would not end."""
    size = 2**16
    x = np.arange(size, dtype=np.float32).reshape(size, 1, 1)
    cache = jo.KVCache.create(size, 1, 1, 1, jnp.float32)
    step = jax.jit(functools.partial(jo.cached_attention, local_window_size=0, rolling=True))
    for counts, lengths in [(1, np.ones(size)), (size, size * (np.arange(size) == 0))]:
        out, after = step(0 * x, x, x, cache, new_lengths=counts)
        np.testing.assert_array_equal(out, x)
        np.testing.assert_array_equal(after.lengths, lengths)


def test_packed_decodes_have_the_bits_of_a_decoding_step():
    """Only the decode kernel sums in that order."""
    with jax.default_device(jax.devices("cpu")[0]):
        arguments = make_call(
            Shape(3, 42, 300), "float32", None, [290, 7, 200], "packed", new_lengths=[1, 40, 1]
        )
        packed, _ = jo.cached_attention(**arguments)
        tokens = (arguments[name][[0, 1, 41], None] for name in ("query", "key", "value"))
        alone, _ = jo.cached_attention(*tokens, arguments["cache"])
    assert_same_bits(np.asarray(packed)[[0, 41]], np.asarray(alone)[[0, 2], 0])


@paged_or_not
def test_a_rolling_cache_equals_one_pass_with_a_window(device, page_size):
    step = functools.partial(jo.cached_attention, local_window_size=8, rolling=True)

    @jax.jit
    def generate(*tokens):
        cache = jo.KVCache.create(2, 8, 2, 32, jnp.float32, page_size=page_size)
        first, cache = step(*(x[:, :30] for x in tokens), cache)
        rest, cache = decode(step, cache, *(x[:, 30:] for x in tokens))
        return jnp.concatenate([first, rest], 1), cache

    tokens = new_tokens(Shape(queries=43), "float32")
    out, cache = generate(*tokens)
    operands = dict(zip(("query", "key", "value"), tokens, strict=True))
    assert_within({"out": out}, oracles.expect(operands, is_causal=True, local_window_size=8))
    assert_same_bits(
        cache.keys.reshape(2, 8, 2, 32), tokens[1][:, [40, 41, 42, 35, 36, 37, 38, 39]]
    )
    assert cache.lengths.tolist() == [43, 43]


@decode_and_prefill
def test_the_right_side_of_a_traced_window_has_no_effect(device, tokens):
    window = np.int32([4, -1])
    check_both(make_call(Shape(2, tokens, 50), "float32", None, [0, 7], local_window_size=window))


@decode_and_prefill
def test_lost_tokens_of_a_rolling_cache(device, tokens):
    lengths = [16, 17, 100, -1, -70, INT32.max - 1, INT32.max, INT32.min, 2**30 + 5, 21, 3]
    shape = Shape(len(lengths), tokens, 16)
    arguments = make_call(shape, "float32", None, lengths, "rolling window", 4)
    arguments["cache"].page_table[-2:, 3] = -1
    function, traced = function_of(arguments, "native")
    steps = [jax.jit(function), jax.jit(function_of(arguments, "xla")[0])]
    for left in [-1, INT32.min, 0, 5, 16, INT32.max, 17]:
        window = {"local_window_size": np.array(left, np.int32)}
        check, wanted = make_check(arguments | window)
        for step in steps:
            check(step(traced | window))
    assert np.isnan(wanted.value[:3, :2, 0, 0]).tolist() == [[0, 0], [1, 0], [1, 0]]


@decode_and_prefill
def test_reading_what_a_cache_lacks(device, tokens):
    arguments = make_call(Shape(6, tokens, 16), "float32", None, [16, 17, 0, -4, 9, 8], "read", 4)
    arguments["cache"].page_table[-2:, 2] = -1
    (out, residual), _ = check_both(arguments)
    assert np.isnan(out).all((1, 2, 3)).tolist() == [0, 1, 0, 0, 1, 0]
    assert np.isneginf(residual[2:4]).all()


def test_reading_neither_copies_nor_aliases_the_cache(device):
    cache = jo.KVCache.create(2, 16_384, 2, 32, jnp.int8)._replace(lengths=jnp.array([5, 9]))
    query = jnp.ones((3, 2, 1, 4, 32))
    assert jo.cached_attention(query[0], None, None, cache)[1] is cache
    read = jax.vmap(
        lambda query, cache: jo.cached_attention(query, None, None, cache)[0], (0, None)
    )
    memory = jax.jit(read).lower(query, cache).compile().memory_analysis()
    assert memory.temp_size_in_bytes < cache.keys.values.nbytes / 2
    assert memory.alias_size_in_bytes == 0


@pytest.mark.parametrize(
    "mask", [np.eye(3, dtype=int), np.array([1, 0, 1], bool), np.zeros((2, 1, 1), bool)]
)
def test_a_mask_broadcasts(mask):
    check_call("native", make_call(Shape(2, 3, 8), "float32", None, [0, 4], mask=mask))


@pytest.mark.parametrize("size", [0, 12])
def test_a_packed_mask_may_have_any_size(size):
    mask = np.eye(size, dtype=bool)
    shape = Shape(2, 9, 16)
    check_both(make_call(shape, "float32", None, [0, 4], "packed", mask=mask, new_lengths=[2, 7]))


@decode_and_prefill
def test_wide_heads_with_narrower_values(device, tokens):
    check_call(
        "native", make_call(Shape(2, tokens, 200, 4, 1, 576, 512), "bfloat16", None, [150, 3])
    )


@pytest.mark.parametrize(
    ("features", "page_size", "mapped"),
    [
        ("packed mask sinks window", 4, ("query", "new_lengths", "sinks", "local_window_size")),
        ("packed rolling mask", None, ("key", "mask")),
        ("read ragged", 4, ("query",)),
        ("read", 4, ("cache",)),
    ],
)
def test_vmap(device, features, page_size, mapped):
    each = [
        make_call(
            Shape(3, 12, 40), "float32", "int8", [20, 0, 28], features, page_size, seed, **more
        )
        for seed, more in enumerate([{"new_lengths": [1, 8, 3]}, {"new_lengths": [9, 2, 1]}])
    ]
    each[1]["local_window_size"] = np.array(3, np.int32)
    each[1] = each[0] | {name: each[1][name] for name in mapped}
    function, traced = function_of(each[0], "native")
    stacked = jax.tree.map(lambda *xs: np.stack(xs), *({k: x[k] for k in mapped} for x in each))
    results = jax.jit(jax.vmap(lambda part: function(traced | part)))(stacked)
    for i, arguments in enumerate(each):
        make_check(arguments)[0](jax.tree.map(lambda x, i=i: np.asarray(x)[i], results))


def test_vmap_over_only_the_scales_of_a_cache_that_is_read(device):
    arguments = make_call(Shape(2, 1, 8), "float32", "int8", [8, 3], "read")
    cache = arguments["cache"]

    def read(scales):
        scaled = cache._replace(values=cache.values._replace(scales=scales))
        return jo.cached_attention(**arguments | {"cache": scaled})[0]

    out = jax.jit(jax.vmap(read))(np.stack([cache.values.scales, 2 * cache.values.scales]))
    assert_same_bits(2 * out[0], out[1])
    make_check(arguments)[0]((out[0], cache))


@pytest.mark.parametrize(
    ("dtype", "page_size", "options"),
    [
        ("int8", None, {"rolling": True, "local_window_size": 9}),
        ("int8", 16, {}),
        ("float8_e5m2", 16, {}),
    ],
)
def test_a_decode_loop_updates_an_8_bit_cache_in_place(device, dtype, page_size, options):
    cache = jo.KVCache.create(2, 16_384, 2, 64, dtype, page_size=page_size)
    tokens, pools = new_tokens(Shape(queries=5, dims=64), "bfloat16"), jax.tree.leaves(cache[:2])
    step = functools.partial(jo.cached_attention, **options)
    loop = jax.jit(functools.partial(decode, step), donate_argnums=0)
    compiled = loop.lower(cache, *tokens).compile()
    assert not any(copies_of(x, compiled) for x in pools)
    assert compiled.memory_analysis().alias_size_in_bytes >= sum(x.nbytes for x in pools)
    assert compiled.memory_analysis().temp_size_in_bytes < pools[0].nbytes / 2


@pytest.mark.parametrize(
    ("kind", "features", "name"),
    [
        (None, "packed rolling mask sinks", "key"),
        ("int8", "sinks", "query"),
        ("scaled_float8", "read sinks", "sinks"),
    ],
)
def test_gradients_match_finite_differences(x64, kind, features, name):
    shape = Shape(2, 5, 12, dims=4)
    arguments = make_call(shape, "float64", kind, [7, 2], features, 4, new_lengths=[3, 1])
    function, traced = function_of(arguments, None)
    x = np.float64(traced[name])

    def loss(x):
        (out, residual), _ = function(traced | {name: x})
        return jnp.sin(out).sum() + jnp.where(jnp.isneginf(residual), 0, residual).sum()

    step = 1e-6 * np.random.default_rng(0).normal(size=x.shape)
    evaluate = jax.jit(jax.value_and_grad(loss))
    difference = (evaluate(x + step)[0] - evaluate(x - step)[0]) / 2
    np.testing.assert_allclose(np.vdot(evaluate(x)[1], step), difference, rtol=1e-6)


def test_checkify_finds_nothing_in_a_packed_step():
    arguments = make_call(
        Shape(2, 5, 12), "float32", None, [7, 2], "packed mask", new_lengths=[3, 2]
    )
    function, traced = function_of(arguments, None)
    gradient = jax.grad(lambda x: function(traced | {"query": x})[0][0].sum())
    checked = checkify.checkify(gradient, checkify.index_checks)
    assert jax.jit(checked)(traced["query"])[0].get() is None


@pytest.mark.parametrize(
    ("shape", "features", "counts"),
    [
        (Shape(2, 0, 8), "packed mask", [1, 0]),
        (Shape(0, 3, 8), "packed", []),
        (Shape(2, 3, 0), "rolling", [3, 1]),
        (Shape(2, 3, 0), "read sinks", [3, 1]),
    ],
)
def test_empty_operands(shape, features, counts):
    lengths = [0] * shape.rows
    arguments = make_call(shape, "float32", "int8", lengths, features, new_lengths=counts)
    function, traced = function_of(arguments, None)
    make_check(arguments)[0](jax.jit(function)(traced))


def test_create_a_scaled_cache():
    cache = jo.KVCache.create(2, 10, 3, 8, jnp.int8, value_dim=5, page_size=4)
    assert isinstance(cache.keys, jo.Quantized)
    shapes = [(x.shape[3], x.dtype) for x in jax.tree.leaves(cache[:2])]
    assert shapes == [(8, "int8"), (1, "float32"), (5, "int8"), (1, "float32")]
    assert_close(cache.values.dequantize(), np.zeros((6, 4, 3, 5)))
    scaled = jo.KVCache.create(2, 10, 3, 8, jnp.float8_e4m3fn, scaled=True)
    assert (scaled.keys.values.dtype, scaled.keys.scales.shape) == ("float8_e4m3fn", (2, 10, 3, 1))
