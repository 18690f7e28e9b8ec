"""Attention's accepted arguments, higher derivatives, and compiled programs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jaxops as jo
from tests.support import attention_oracles as oracles
from tests.support.attention_checks import (
    Shape,
    assert_within,
    filled_cache,
    new_tokens,
    normal,
    random_operands,
    run_attention,
)
from tests.support.compare import assert_close, assert_same_bits

SHAPE = Shape(rows=2, queries=9, keys=11, heads=4, key_heads=2, dims=8)
RNG = np.random.default_rng(0)
BIAS = normal(RNG, SHAPE.pairs, "float32")
# jax.nn averages the values for a query that sees no key, so each sees the first.
MASK = (RNG.random(SHAPE.pairs) < 0.7) | (np.arange(SHAPE.keys) == 0)


def heads(shape=SHAPE, dtype="float32"):
    operands = random_operands(shape, dtype)
    return operands["query"], operands["key"], operands["value"]


def with_gradients(attend, *operands, **options):
    def loss(*floats):
        results = attend(*floats, **options)
        return jnp.sin(jax.tree.leaves(results)[0]).sum(), results

    return jax.jit(jax.grad(loss, tuple(range(len(operands))), has_aux=True))(*operands)


AS_JAX_NN = {
    "plain": {},
    "scale_and_residual": {"scale": np.float32(0.7), "return_residual": True},
    "causal_window": {"is_causal": True, "local_window_size": (2, 5)},
    "one_window": {"local_window_size": 3},
    "lengths": {"query_seq_lengths": [9, 4], "key_value_seq_lengths": np.int32([3, 11])},
    "bias_and_mask": {"bias": BIAS, "mask": MASK, "is_causal": True},
    "lower_ranks": {"bias": BIAS[0], "mask": MASK[0, 0]},
    "lowest_ranks": {"bias": 2.0, "mask": MASK[0, 0, 0]},
    "integer_bias": {"bias": np.int8(3 * BIAS[:, :1])},
    "half_bias": {"bias": np.float16(BIAS[0, 0])},
}


@pytest.mark.parametrize("name", AS_JAX_NN)
def test_it_equals_jax_nn(name):
    with jax.default_device(jax.devices("cpu")[0]):
        ours, theirs = (
            with_gradients(module.dot_product_attention, *heads(), **AS_JAX_NN[name])
            for module in (jo, jax.nn)
        )
    assert jax.tree.map(jax.typeof, ours) == jax.tree.map(jax.typeof, theirs)
    assert_close(ours, theirs, 1e-5)


def test_the_batch_axis_is_optional():
    row = [x[0] for x in (*heads(), BIAS)]
    options = {"return_residual": True, "key_value_seq_lengths": np.int32([7])}
    with jax.default_device(jax.devices("cpu")[0]):
        theirs = with_gradients(jax.nn.dot_product_attention, *row, **options)
        assert_close(with_gradients(jo.dot_product_attention, *row, **options), theirs, 1e-5)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64", "float8_e4m3fn"])
def test_result_dtypes(dtype, x64):
    attend = functools.partial(jo.dot_product_attention, return_residual=True)
    out, residual = jax.eval_shape(attend, *heads(dtype=dtype), np.float64(BIAS))
    assert (out.dtype, residual.dtype) == (dtype, "float64" if dtype == "float64" else "float32")


@pytest.mark.parametrize("dtype", ["uint8", "uint32", "int64", "uint64"])
def test_lengths_and_offsets_of_any_width_do_not_wrap(device, x64, dtype):
    limits = np.iinfo(dtype)
    given = np.array([limits.max - 2, 3 if limits.min == 0 else limits.min + 5], dtype)
    meant = np.int32([100, 3 if limits.min == 0 else -100])
    for name in ("query_seq_lengths", "key_value_seq_lengths", "query_offset"):
        results = [
            jo.dot_product_attention(*heads(), is_causal=True, **{name: x}) for x in (given, meant)
        ]
        assert_same_bits(*results)


def test_a_cache_with_int64_indices_does_not_wrap(device, x64):
    shape = SHAPE._replace(queries=1, rows=3)
    cache = filled_cache(shape, "float32", [2, 2, 2], page_size=4)
    int64_cache = cache._replace(
        lengths=np.int64([2**32 + 2, 2, 2]),
        page_table=cache.page_table + np.int64([[0], [2**32], [0]]),
    )
    out, after = jo.cached_attention(*new_tokens(shape, "float32"), int64_cache)
    assert np.isnan(out).all((1, 2, 3)).tolist() == [True, True, False]
    assert after.lengths.tolist() == [2**31 - 1, 3, 3]


def test_segment_ids_stay_distinct(x64):
    tokens, ids = new_tokens(SHAPE, "float32"), np.int32(RNG.integers(2, size=(2, 9)))
    attend = functools.partial(jo.dot_product_attention, *tokens)
    assert_same_bits(attend(segment_ids=np.uint32(ids) + 2**31), attend(segment_ids=ids))
    with pytest.raises(TypeError, match=r"segment_ids.*32 bits, got int64.*astype"):
        attend(segment_ids=np.int64(ids))


def test_a_traced_scale_has_a_gradient(device):
    operands, lengths = random_operands(SHAPE, "float32"), np.int32([9, 4])
    expected = oracles.expect(operands, scale=0.5, query_seq_lengths=lengths)
    d_scale = (expected["d_query"].value * operands["query"]).sum() / 0.5
    operands["query"][1, 4:] = np.nan
    operands["scale"] = np.float32(0.5)
    results = run_attention(None, operands, query_seq_lengths=lengths)
    assert_close(results.pop("d_scale"), d_scale, 1e-5)
    assert_within(results, expected)


def test_a_traced_scale_does_not_overflow_a_float16_query(device):
    query, key, value = np.random.default_rng(0).normal(size=(3, 2, 5, 2, 8))
    query, key, value = np.float16([query * 2**10, key * 2**-18, value])
    cache = jo.KVCache.create(2, 8, 2, 8, np.float16)
    scores = 256 * np.einsum("btnh,bsnh->bnts", np.float64(query), np.float64(key))
    weights = np.exp(scores) * np.tri(5)
    expected = np.einsum("bnts,bsnv->btnv", weights / weights.sum(-1, keepdims=True), value)
    scale = jnp.float32(256)
    assert_close(
        jo.dot_product_attention(query, key, value, scale=scale, is_causal=True), expected, 4e-3
    )
    assert_close(jo.cached_attention(query, key, value, cache, scale=scale)[0], expected, 4e-3)


@pytest.mark.parametrize(
    "empty",
    [{"rows": 0}, {"queries": 0}, {"keys": 0}, {"heads": 0}, {"heads": 0, "key_heads": 0}],
    ids=lambda extents: "-".join(extents),
)
def test_empty_problems(empty):
    operands = random_operands(SHAPE._replace(**empty), "float32")
    results = run_attention("native", operands, is_causal=True)
    assert np.isneginf(results.pop("residual")).all()
    for name, x in results.items():
        like = operands["d_out" if name == "out" else name.removeprefix("d_")]
        assert_same_bits(abs(x), np.zeros_like(like))


def test_heads_without_dimensions():
    query, key, value = heads()
    out = jo.dot_product_attention(query[..., :0], key[..., :0], value)
    assert_close(out, value.mean(1, keepdims=True).repeat(2, 2).repeat(9, 1), 1e-6)
    out, residual = jo.dot_product_attention(query, key, value[..., :0], return_residual=True)
    assert out.shape == (2, 9, 4, 0)
    assert_close(residual, oracles.attention(query, key, value)[1], 1e-6)


@pytest.mark.parametrize(
    ("tokens", "capacity", "pages"),
    [(0, 4, {}), (2, 0, {}), (2, 0, {"page_size": 2}), (2, 4, {"page_size": 2, "num_pages": 0})],
)
def test_empty_steps_and_caches(tokens, capacity, pages):
    cache = jo.KVCache.create(2, capacity, 2, 8, **pages)
    new = new_tokens(SHAPE._replace(queries=tokens), "float32")
    out, after = jax.jit(jo.cached_attention)(*new, cache)
    assert_close(out, np.full_like(new[0], np.nan))
    assert_same_bits(after, cache._replace(lengths=np.int32([tokens, tokens])))


def test_two_derivatives_of_both_results(x64):
    def attend(*floats):
        options = {"softcap": 2.0, "query_seq_lengths": [9, 4], "return_residual": True}
        out, residual = jo.dot_product_attention(*floats, MASK, **options)
        return out, jnp.where(jnp.isfinite(residual), residual, 0)

    with jax.default_device(jax.devices("cpu")[0]):
        operands = (*heads(dtype="float64"), np.float64(BIAS[:1]))
        check_grads(jax.jit(attend), operands, order=2, eps=1e-6, atol=1e-6, rtol=1e-6)


def test_a_jacobian_is_one_backward_call(device):
    query, key, value = heads(Shape(1, 3, 5, 2, 1, 8))
    attend = functools.partial(jo.dot_product_attention, query, value=value)
    backward = jax.jit(jax.jacrev(attend))
    assert backward.lower(key).as_text().count("@jaxops_attention_backward(") == 1
    assert_close(backward(key), jax.jit(jax.jacfwd(attend))(key), 1e-5)


def test_gradients_under_vmap_of_shared_operands(device):
    operands = random_operands(SHAPE._replace(rows=6), "float32") | {"bias": BIAS[:1]}
    operands["key"], operands["value"] = (
        np.tile(operands[x][:2], (3, 1, 1, 1)) for x in ("key", "value")
    )
    expected = {name: x.value for name, x in oracles.expect(operands).items()}
    query, d_out = (operands[x].reshape(3, 2, 9, 4, 8) for x in ("query", "d_out"))
    shared = operands["key"][:2], operands["value"][:2], operands["bias"]
    attend = jax.vmap(jo.dot_product_attention, (0, None, None, None))
    gradients = jax.jit(lambda *xs: jax.vjp(attend, *xs)[1](d_out))(query, *shared)
    summed = [expected[x].reshape(3, 2, 11, 2, 8).sum(0) for x in ("d_key", "d_value")]
    wanted = expected["d_query"].reshape(query.shape), *summed, expected["d_bias"]
    assert_close(gradients, wanted, 1e-5)


def test_the_gradients_of_a_step_ignore_what_the_cache_does_not_hold(device):
    tokens = new_tokens(SHAPE._replace(queries=2), "float32")
    cache = filled_cache(SHAPE, "float32", [0, 0], page_size=4)
    step = with_gradients(lambda *xs: jo.cached_attention(*xs, cache)[0], *tokens)
    assert_close(step, with_gradients(jo.dot_product_attention, *tokens, is_causal=True), 1e-5)


def test_a_fully_masked_query_makes_no_intermediate_nan(implementation):
    options = {"query_offset": -3, "is_causal": True, "implementation": implementation}
    query, key, value = heads()
    with jax.debug_nans():
        gradient = jax.grad(lambda x: jo.dot_product_attention(x, key, value, **options).sum())(
            query
        )
    assert not gradient[:, :3].any()


def test_a_bias_gets_a_gradient_only_on_request():
    def loss(query, bias):
        return jo.dot_product_attention(query, *heads()[1:], bias).sum()

    for argnum in (0, 1):
        text = jax.jit(jax.grad(loss, argnum)).lower(heads()[0], BIAS).as_text()
        assert f"with_bias = {argnum}" in text


@pytest.mark.parametrize("gradient", [False, True], ids=["forward", "gradient"])
def test_memory_is_linear_in_the_length(device, gradient):
    def loss(query, key, value, mask, ids):
        options = {"mask": mask, "segment_ids": ids, "is_causal": True, "softcap": 30.0}
        return jo.dot_product_attention(query, key, value, **options).sum()

    def temporary_bytes(tokens):
        x = jax.ShapeDtypeStruct((1, tokens, 2, 64), jnp.bfloat16)
        mask, ids = np.ones(tokens, bool), np.zeros((1, tokens), np.int32)
        function = jax.jit(jax.grad(loss, (0, 1, 2)) if gradient else loss)
        return function.lower(x, x, x, mask, ids).compile().memory_analysis().temp_size_in_bytes

    short, long = temporary_bytes(2**14), temporary_bytes(2**16)
    assert long <= 4.2 * short
    assert long < 2**32 / 16


@pytest.mark.parametrize(
    ("platform", "dtype", "dims", "reason"),
    [
        ("cuda", "float64", 8, "CUDA kernels for float16, bfloat16, float32 only, got float64"),
        ("cuda", "bfloat16", 577, "CUDA kernels for head sizes up to 576, got 577"),
        ("cuda", "float8_e5m2fnuz", 8, "CUDA kernels for .* only, got float8_e5m2fnuz"),
        ("cpu", "float8_e4m3fnuz", 8, "CPU kernels for .* only, got float8_e4m3fnuz"),
    ],
)
def test_unsupported_calls_run_the_reference(x64, platform, dtype, dims, reason):
    def attend(x, implementation):
        return jax.vjp(
            lambda x: jo.dot_product_attention(x, x, x, implementation=implementation), x
        )[1](x)

    def step(x, implementation):
        cache = jo.KVCache(x, x, np.int32([0]))
        return jo.cached_attention(x, x, x, cache, implementation=implementation)

    def lower(function, implementation):
        x = jax.ShapeDtypeStruct((1, 4, 1, dims), dtype)
        traced = jax.jit(function, static_argnums=1).trace(x, implementation)
        return traced.lower(lowering_platforms=(platform,)).as_text()

    for function in (attend, step):
        assert "@jaxops_" not in lower(function, None)
        with pytest.raises(NotImplementedError, match=f'{reason}.*pass "xla"'):
            lower(function, "native")


def test_a_cache_of_8_bit_floats(device):
    shape = SHAPE._replace(queries=2)
    cache, tokens = filled_cache(shape, "float8_e4m3fn", [3, 7]), new_tokens(shape, "float32")
    out, after = jax.jit(jo.cached_attention)(*tokens, cache)
    expected, expected_cache = oracles.cached(*tokens, cache)
    assert_within({"out": out}, {"out": expected})
    assert_close(after, expected_cache)
