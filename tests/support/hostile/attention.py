"""Attention and its gradients. caches.py shares the checks.

The oracle sees zeros in place of NaN and inf. Where those lie past a length, that must change
nothing. Within the lengths, a NaN must propagate to the queries that attend to it, and may
propagate to the other queries of their heads.
"""

import math

import jax.numpy as jnp
import numpy as np

from tests.support import attention_oracles as oracles
from tests.support.attention_checks import Shape, both_passes, packed_ids
from tests.support.hostile.draws import INT32, NOT_FINITE, double
from tests.support.hostile.problems import Problem, assert_near, kernels_or_default

DTYPES = [*["bfloat16", "float16", "float32"] * 2, "float64", "float64"]
PER_ROW = ("query_seq_lengths", "key_value_seq_lengths", "query_offset")
INTEGERS = (*PER_ROW, "local_window_size")
NOT_MASKS = ("scale", "softcap", "dropout_rate", "dropout_key")
ENOUGH_SAMPLES = 64
MIN_VALUE_TO_BOUND = 20
# The tile sizes and thresholds of the kernels in cuda/ops/attention/cpu.
TILE_QUERIES, TILE_KEYS, BLOCK_KEYS, MIN_SPLIT_KEYS, TASKS_PER_ROW = 96, 64, 256, 512, 64


def draw_shape(draw, max_queries):
    dims = [draw.pick([draw.extent(264), 8 * draw.extent(32, 1), 64, 128]) for _ in "kv"]
    dims = dims if draw.chance(0.4) else dims[:1] * 2
    budget = min(draw.budget(200_000), 3_000_000)
    queries, keys = draw.extents(budget, max_queries, 9000)
    # The oracle repeats the keys for each query head.
    budget //= max(queries * keys, (queries + keys) * max(dims) // 4, 1)
    rows, key_heads, group = (max(n, draw.chance(0.8)) for n in draw.extents(budget, 140, 8, 17))
    return Shape(int(rows), queries, keys, int(key_heads * group), int(key_heads), *dims)


def implementations_for(draw, shape, *dtypes):
    is_covered = max(shape.dims, shape.value_dims) <= 256 and np.float64 not in dtypes
    return kernels_or_default(is_covered or not draw.on_gpu)


def draw_options(draw):
    sides = [draw.pick([draw.extent(300), draw.extent(300), INT32.max]) for _ in "lr"]
    return draw.some(
        0.3,
        local_window_size=draw.pick([sides[0], tuple(sides)]),
        softcap=draw.pick([2.0, 50.0]),
        scale=draw.pick([0.0, -0.3, 0.1, 1.0]),
    )


def draw_magnitudes(draw, *dtypes):
    """The scales of queries, keys and values: far from 1, but nothing overflows."""
    if np.float16 in dtypes:
        imbalance, sharpness, value = (
            draw.pick([1, 1, 4, 1 / 4]),
            draw.pick([1, 1, 8]),
            draw.pick([1, 8]),
        )
    else:
        imbalance, value = (draw.pick([1, 1, 1, 1e12, 1e-12]) for _ in "tv")
        sharpness = draw.pick([1, 1, 1, 1, 1e-9, 8, 30, 1e9])
    return imbalance * sharpness, 1 / imbalance, value


def draw_tokens(draw, shape, dtype, scale=1.0, padding=None):
    """`padding` is a mask over the leading axes. Those tokens may be filled with garbage."""
    x = draw.normal(shape, dtype, scale)
    for values, probability in [([0.0, -0.0], 0.2), (NOT_FINITE, 0.08)]:
        x = draw.sprinkled(x, values) if draw.chance(probability) else x
    if padding is not None and draw.chance(0.8):
        garbage = draw.pick([*NOT_FINITE, float(jnp.finfo(dtype).max)])
        x[padding] = np.array(garbage).astype(dtype)
    return x


def draw_sinks(draw, heads, dtype):
    x = draw.normal((heads,), dtype, draw.pick([1, 5, 100]))
    return draw.sprinkled(x, [-np.inf]) if draw.chance(0.3) else x


def saturated(x):
    return np.clip(double(x), INT32.min, INT32.max).astype(np.int64)


def is_past(lengths, rows, tokens):
    limits = np.broadcast_to(tokens if lengths is None else saturated(lengths), rows)
    return np.arange(tokens) >= limits[:, None]


def _is_garbage(x):
    """NaN, inf, or the end of the range, where a sum may overflow."""
    return ~(abs(double(x)) < min(0.9 * float(jnp.finfo(x.dtype).max), 1e38))


def cleaned(x):
    return np.where(_is_garbage(x), np.zeros_like(x), x)


def _by_head(flags, heads):
    """From (B, S, K, ...) to (B, N, S, ...)."""
    return flags.swapaxes(1, 2).repeat(heads // max(flags.shape[2], 1), 1)


def nan_propagation(query, key, value, seen, past_keys, bias=0.0):
    """The (B, T, N) queries whose scores must be NaN, the outputs that must, and those that may."""
    bad_keys = (_is_garbage(key).any(3) | _is_garbage(value).any(3)) & ~past_keys[..., None]
    bad_queries = _is_garbage(query).any(3) & seen.any(3).swapaxes(1, 2)
    query, key, value, heads = double(query), double(key), double(value), query.shape[2]
    nan_scores = np.isnan(query).any(3).swapaxes(1, 2)[..., None] | np.isnan(bias)
    nan_scores = nan_scores | _by_head(np.isnan(key).any(3), heads)[:, :, None]
    nan_residuals = (seen & nan_scores).any(3).swapaxes(1, 2)
    nan_values = np.float32(seen) @ np.float32(_by_head(np.isnan(value), heads)) > 0
    bad_queries |= (seen & np.logical_not(bias < np.inf)).any(3).swapaxes(1, 2)
    may_be_nan = bad_queries | _by_head(bad_keys, heads).any(2)[:, None]
    return nan_residuals, nan_residuals[..., None] | nan_values.swapaxes(1, 2), may_be_nan


def expect(operands, seen, **options):
    """The value and the bound of each result.

    The oracle measures a plain implementation's error. With few samples that error can be small by
    chance, so the bound then also allows one rounding of each term.
    """
    expected, dtype = oracles.expect(operands, **options), operands["query"].dtype
    samples = (seen.sum(3) > 1).sum()
    few = [name for name, x in expected.items() if min(x.value.size, samples) < ENOUGH_SAMPLES]
    bounds = {name: x.bound for name, x in expected.items()}
    if few:
        results, sizes = oracles.passes(operands, np.float64, **options)
        score = abs(np.nan_to_num(results["residual"], neginf=0)).max(initial=0)
        compute_dtype = np.finfo(np.float64 if dtype == np.float64 else np.float32)
        relative_error = float(jnp.finfo(dtype).eps) / 2 + float(compute_dtype.eps) * score
        # The sizes count each term at least four times.
        bounds |= {x: bounds[x] + relative_error * sizes[x] / 4 for x in few if x != "residual"}
    # Each term of a sum may be flushed to zero.
    underflow = seen.shape[1] * max(seen.shape[2:]) * float(np.finfo(np.float32).tiny)
    underflow += float(jnp.finfo(dtype).smallest_subnormal) / 2
    return {name: (x.value, bounds[name] + underflow) for name, x in expected.items()}


def _pairs_operands(draw, shape, dtype, choose, broadcast_axes):
    """The bias, the mask and the segment ids."""
    rows, _, queries, keys = shape.pairs
    of_bias, of_mask = (
        tuple(draw.pick([1, n, n]) for n in shape.pairs)[draw.pick([0, 0, 1, 2]) :] for _ in "bm"
    )
    if broadcast_axes:
        of_bias, of_mask = (
            tuple(1 if axis in axes else n for axis, n in zip("BNTS", shape.pairs, strict=True))
            for axes in broadcast_axes
        )
    bias_dtype = draw.pick([dtype, np.promote_types(dtype, np.float32)])
    ids = draw.dtype(["int32", "int32", "uint32", "int8"])

    def bias(drawn):
        x = draw.normal(of_bias, bias_dtype, draw.pick([1, 1, 30]))
        lowest = max(float(jnp.finfo(bias_dtype).min), float(np.finfo(np.float32).min))
        for values, probability in [([-np.inf], 0.4), ([lowest], 0.2), (NOT_FINITE, 0.1)]:
            x = draw.sprinkled(x, values) if draw.chance(probability) else x
        if of_bias == shape.pairs:
            past_queries = is_past(drawn.get(PER_ROW[0]), rows, queries)[:, None, :, None]
            past = past_queries | is_past(drawn.get(PER_ROW[1]), rows, keys)[:, None, None]
            x[np.broadcast_to(past, x.shape)] = np.nan
        return x

    def mask(_):
        block = draw.pick([1, 1, 48, 64, 128])
        coarse = (*of_mask[:-2], *(n // block + 1 for n in of_mask[-2:]))
        flags = draw.rng.random(coarse) < draw.pick([0, 0.05, 0.5, 0.9, 0.9, 1])
        flags = flags[
            ..., np.arange(of_mask[-2])[:, None] // block, np.arange(of_mask[-1]) // block
        ]
        return draw.sprinkled(flags, [False, True]) if draw.chance(0.3) else flags

    def segments(tokens):
        names = np.array([np.iinfo(ids).max, 0, np.iinfo(ids).min + 1], ids)
        order = draw.pick([np.sort, lambda x: draw.rng.permuted(x, axis=1)])
        return lambda _: names[order(packed_ids(draw.rng, rows, tokens, draw.between(1, 3)))]

    segmented = {"query_ids": segments(queries), "key_ids": segments(keys)}
    return choose(0.35, bias=bias, mask=mask) | choose(0.25, segments=segmented).get("segments", {})


def _split(arguments):
    """The floating operands, and the other arguments as attention takes them."""
    floats = ("query", "key", "value", "bias", "sinks", "d_out", "d_residual")
    others = {name: x for name, x in arguments.items() if name not in floats}
    if "key_ids" in others:
        others["segment_ids"] = others.pop("query_ids"), others.pop("key_ids")
    return {name: arguments[name] for name in floats if name in arguments}, others


def dot_product_attention(draw):
    shape, dtype = draw_shape(draw, draw.pick([17, 1100, 1100])), draw.dtype(DTYPES)
    options = draw_options(draw) | draw.some(0.4, is_causal=True)
    options |= draw.some(0.3, dropout_rate=draw.pick([1e-12, 0.1, 0.5, 0.9]))
    return problem(draw, shape, dtype, options, draw.some)


def problem(draw, shape, dtype, options, choose, magnitudes=None, broadcast_axes=None):
    """`choose` selects among the optional operands, with the signature of `Draw.some`.

    `broadcast_axes` are two strings of the letters BNTS, for the bias and the mask. They and the
    magnitudes are drawn unless they are given.
    """
    (rows, heads, queries, keys), integer = shape.pairs, draw.integer_dtype()
    ranges = dict(zip(PER_ROW, [(0, queries), (0, keys), (-queries // 2, keys)], strict=True))
    operands = {
        name: lambda _, ends=ends: draw.integers((rows,), integer, *ends)
        for name, ends in choose(0.4, **ranges).items()
    }

    def tokens(lengths, extents, scale=1.0, dtype=dtype):
        return lambda drawn: draw_tokens(
            draw, (rows, *extents), dtype, scale, is_past(drawn.get(lengths), rows, extents[0])
        )

    scales, compute_dtype = (
        magnitudes or draw_magnitudes(draw, dtype),
        np.promote_types(dtype, np.float32),
    )
    sinks_dtype = dtype if heads % 2 else compute_dtype
    operands |= {
        "query": tokens(PER_ROW[0], (queries, heads, shape.dims), scales[0]),
        "key": tokens(PER_ROW[1], (keys, shape.key_heads, shape.dims), scales[1]),
        "value": tokens(PER_ROW[1], (keys, shape.key_heads, shape.value_dims), scales[2]),
        "d_out": tokens(PER_ROW[0], (queries, heads, shape.value_dims)),
        **choose(0.3, d_residual=tokens(PER_ROW[0], (queries, heads), dtype=compute_dtype)),
        **_pairs_operands(draw, shape, dtype, choose, broadcast_axes),
        **choose(0.3, sinks=lambda _: draw_sinks(draw, heads, sinks_dtype)),
    }
    if "dropout_rate" in options:
        operands["dropout_key"] = lambda _: draw.rng.integers(2**32, size=2, dtype=np.uint32)
    if "local_window_size" not in options:
        operands |= choose(0.2, local_window_size=lambda _: draw.integers((2,), integer, 0, keys))

    def function(**arguments):
        floats, others = _split(arguments)
        return both_passes(floats, **others)

    implementations = implementations_for(draw, shape, dtype)
    return Problem(
        function, operands, options, lambda **x: _make_check(shape, x, options), implementations
    )


def _make_check(shape, arrays, options):
    (rows, heads, queries, keys), (floats, others) = shape.pairs, _split(arrays | options)
    others |= {name: saturated(others[name]) for name in INTEGERS if name in others}
    masks = {name: x for name, x in others.items() if name not in NOT_MASKS}
    bias = double(floats.get("bias", 0))
    seen = oracles.visible(shape.pairs, **masks) & (bias != -np.inf)
    qkv = [floats[name] for name in ("query", "key", "value")]
    nan_residuals, nan_outputs, may_be_nan = nan_propagation(
        *qkv, seen, is_past(others.get(PER_ROW[1]), rows, keys), bias
    )
    clean = {name: x if name == "sinks" else cleaned(x) for name, x in floats.items()}
    if "bias" in clean:
        clean["bias"] = np.where(bias < 0, floats["bias"], clean["bias"])
    expected = expect(clean, seen, **others)
    expected["out"][0][nan_outputs] = expected["residual"][0][nan_residuals] = np.nan

    # A gradient's sums run over masked pairs too, with factors of zero.
    past = is_past(others.get(PER_ROW[0]), rows, queries)[..., None]
    bad_cotangents = _is_garbage(floats["d_out"]).any(3) | _is_garbage(
        floats.get("d_residual", np.float32(0))
    )
    bad = may_be_nan | (bad_cotangents & seen.any(3).swapaxes(1, 2))
    bad |= _is_garbage(floats["query"]).any(3) & ~past
    bad_heads = bad.any(1).reshape(rows, 1, shape.key_heads, heads // max(shape.key_heads, 1))
    bad_pairs = np.broadcast_to(bad.swapaxes(1, 2)[..., None], shape.pairs)
    past_keys = is_past(others.get(PER_ROW[1]), rows, keys)[..., None]
    exempt = {
        "out": (may_be_nan & ~past)[..., None] & ~nan_outputs,
        "residual": may_be_nan & ~past & ~nan_residuals,
        "d_query": (bad & ~past)[..., None],
        "d_key": (bad_heads.any(3) & ~past_keys)[..., None],
        "d_value": (bad_heads.any(3) & ~past_keys)[..., None],
        "d_bias": oracles.sum_to(bias.shape, bad_pairs) > 0,
        "d_sinks": ((bad | _is_garbage(floats.get("d_residual", np.float32(0)))) & ~past).any(
            (0, 1)
        ),
    }

    def check(results, _):
        assert results.keys() == expected.keys()
        for name in expected:
            assert_near(name, results[name], *expected[name], exempt[name])
        verified = {name: is_verified(*expected[name], exempt[name]) for name in expected}
        return tiled_paths(shape, seen, verified["out"]) | _backward_paths(seen, verified)

    return check


def is_verified(value, bound, exempt):
    """Where a check has force: the value is finite, not exempt, and far larger than its bound."""
    return np.isfinite(value) & ~exempt & (abs(value) > MIN_VALUE_TO_BOUND * bound)


def key_span(seen, verified_out):
    """The longest range of keys that a query with a verified output attends to."""
    seen = seen[verified_out.any(3).swapaxes(1, 2)]
    if not seen.size:
        return 0
    return (seen.shape[1] - seen[:, ::-1].argmax(1) - seen.argmax(1)).max()


def window_start(seen, verified_out):
    """The latest key at which a query with a verified output starts to attend."""
    seen = seen[verified_out.any(3).swapaxes(1, 2)]
    return seen.argmax(1).max() if seen.size else 0


def tiled_paths(shape, seen, verified_out):
    """The paths of the CPU's tiled forward kernel that a verified output went through."""
    _, tokens, heads = np.nonzero(verified_out.any(3))
    if not tokens.size:
        return set()
    group, span = shape.heads // shape.key_heads, key_span(seen, verified_out)
    tile_heads = min(group, TILE_QUERIES)
    tile_tokens = TILE_QUERIES // tile_heads
    tiles = shape.key_heads * math.ceil(shape.queries / tile_tokens) * math.ceil(group / tile_heads)
    is_split = span > MIN_SPLIT_KEYS and 2 * tiles <= TASKS_PER_ROW
    reached = {
        "online softmax": span > 2 * TILE_KEYS,
        "query tiles": tokens.max() >= tile_tokens,
        "head tiles": (heads % group).max() >= tile_heads,
        "GQA": group > 1 and heads.max() >= group,
        "split-KV": is_split,
        "split-KV in a window": is_split and window_start(seen, verified_out) > MIN_SPLIT_KEYS,
    }
    return {name for name, is_reached in reached.items() if is_reached}


def _reaches_second_tile(verified_d_bias):
    """A bias that is broadcast over the keys has only one column, which sums all tiles."""
    return verified_d_bias[..., TILE_KEYS if verified_d_bias.shape[-1] > 1 else 0 :].any()


def _backward_paths(seen, verified):
    d_keys = verified["d_key"].any(3) & verified["d_value"].any(3)
    reached = {
        "backward": key_span(seen, verified["d_query"]) > TILE_KEYS and d_keys[:, TILE_KEYS:].any(),
        "key blocks": d_keys[:, BLOCK_KEYS:].any(),
        "bias gradient": "d_bias" in verified and _reaches_second_tile(verified["d_bias"]),
    }
    return {name for name, is_reached in reached.items() if is_reached}
