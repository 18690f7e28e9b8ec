"""cached_attention, with the checks of attention.py."""

import functools

import jax.numpy as jnp
import numpy as np

import jaxops as jo
from tests.support import attention_oracles as oracles
from tests.support import cache_checks
from tests.support.hostile import attention
from tests.support.hostile.draws import INT32, double
from tests.support.hostile.problems import Problem, assert_near, kernels_or_default

# The thresholds of the CPU's decode kernel: queries per key head, and keys per split.
MAX_DECODE_QUERIES, DECODE_SPLIT_KEYS = 12, 128


def _step(*, keys, values, lengths, page_table=None, **arguments):
    return jo.cached_attention(cache=jo.KVCache(keys, values, lengths, page_table), **arguments)


def _cache(keys, values, lengths, page_table=None, **_):
    table = None if page_table is None else attention.saturated(page_table)
    return jo.KVCache(keys, values, attention.saturated(lengths), table)


def _page_table(draw, shape, pages, dtype):
    """No page appears twice, since two rows must not write to the same slot."""
    table = draw.rng.permutation(pages)[: shape[0] * shape[1]].reshape(shape).astype(dtype)
    outside = [-1, pages, pages + 1, INT32.max, INT32.min, *[2**32, -(2**32)] * (dtype == np.int64)]
    return draw.sprinkled(table, outside) if draw.chance(0.4) else table


def _random_problem(draw, is_paged):
    shape = attention.draw_shape(draw, draw.pick([1, 1, 17, 300]))
    dtype = draw.dtype(attention.DTYPES)
    stored = draw.dtype(attention.DTYPES) if draw.chance(0.15) else dtype
    return problem(draw, shape, dtype, stored, is_paged)


def problem(draw, shape, dtype, stored, is_paged, options=None, magnitudes=None):
    """`stored` is the cache's dtype. Options and magnitudes are drawn unless they are given."""
    rows, heads, tokens, capacity = shape.pairs
    signed, integer, slots = draw.dtype(["int32", "int64"]), draw.integer_dtype(), (rows, capacity)
    operands = {"lengths": lambda _: draw.integers((rows,), signed, 0, capacity - tokens)}
    operands |= draw.some(0.4, new_lengths=lambda _: draw.integers((rows,), integer, 0, tokens))
    if is_paged:
        page_size = draw.pick([draw.extent(400, 1), 8 * draw.extent(16, 1), 16])
        per_row = -(-capacity // page_size)
        slots, capacity = (rows * per_row + draw.between(1, 3), page_size), per_row * page_size
        operands["page_table"] = lambda _: _page_table(draw, (rows, per_row), slots[0], signed)

    def pool(dims, scale):
        def make(drawn):
            unused = np.ones(slots, bool)
            cache = _cache(**drawn | {"keys": np.empty(slots), "values": None})
            for row, length in enumerate(cache.lengths):
                pages, offsets = (x[: max(length, 0)] for x in oracles.slots(cache, row))
                unused[pages[pages >= 0], offsets[pages >= 0]] = False
            return attention.draw_tokens(
                draw, (*slots, shape.key_heads, dims), stored, scale, unused
            )

        return make

    def new(heads, dims, scale):
        def make(drawn):
            padding = attention.is_past(drawn.get("new_lengths"), rows, tokens)
            return attention.draw_tokens(draw, (rows, tokens, heads, dims), dtype, scale, padding)

        return make

    scales = magnitudes or attention.draw_magnitudes(draw, dtype, stored)
    options = attention.draw_options(draw) if options is None else options
    operands |= {
        "keys": pool(shape.dims, scales[1]),
        "values": pool(shape.value_dims, scales[2]),
        "query": new(heads, shape.dims, scales[0]),
        "key": new(shape.key_heads, shape.dims, scales[1]),
        "value": new(shape.key_heads, shape.value_dims, scales[2]),
    }
    implementations = attention.implementations_for(draw, shape, dtype, stored)
    make_check = functools.partial(_make_check, shape, options)
    return Problem(_step, operands, options, make_check, implementations)


def _make_check(shape, options, query, key, value, new_lengths=None, **parts):
    (rows, tokens, heads, _), cache = query.shape, _cache(**parts)
    counts = (~attention.is_past(new_lengths, rows, tokens)).sum(1)
    window = options.get("local_window_size")
    after, lost = oracles.appended(key, value, cache, counts, window)
    keys, values, has_page = oracles.rows_of(after)
    masks = {
        "mask": ~lost[:, None, :, None],
        "is_causal": True,
        "query_seq_lengths": counts,
        "query_offset": cache.lengths,
    }
    seen = oracles.visible((rows, heads, tokens, keys.shape[1]), local_window_size=window, **masks)
    unused = attention.is_past(after.lengths, *has_page.shape) | ~has_page
    _, must_be_nan, may_be_nan = attention.nan_propagation(query, keys, values, seen, unused)
    floats = {"query": query, "key": keys, "value": values}
    clean = {name: attention.cleaned(x) for name, x in floats.items()}
    out, bound = attention.expect(clean, seen, **masks, **options)["out"]
    must_be_nan |= lost[..., None, None]
    out[must_be_nan] = np.nan
    is_new = np.arange(tokens) < counts[:, None]
    exempt = (may_be_nan & is_new[..., None])[..., None] & ~must_be_nan

    def check(results, _):
        got, cache = results
        assert got.dtype == query.dtype
        assert_near("out", got, out, bound, exempt)
        for name in ("keys", "values"):
            assert_near(
                name, getattr(cache, name), double(getattr(after, name)), 0, same_infinity=True
            )
        np.testing.assert_array_equal(cache.lengths, after.lengths)
        np.testing.assert_array_equal(cache.page_table, parts.get("page_table"))
        page_size = cache.keys.shape[1] if "page_table" in parts else None
        return _paths(shape, seen, attention.is_verified(out, bound, exempt), page_size)

    return check


def _paths(shape, seen, verified, page_size):
    """The paths of the CPU's kernels that a verified output went through."""
    if not verified.any():
        return set()
    span, group = attention.key_span(seen, verified), shape.heads // shape.key_heads
    is_decode = shape.queries * group <= MAX_DECODE_QUERIES
    reached = {
        "decode": is_decode and span > 2 * DECODE_SPLIT_KEYS,
        # Each new token's window starts one key later than that of the token before it.
        "decode in a window": is_decode and attention.window_start(seen[:, :, 1:], verified[:, 1:]),
        "GQA": group > 1 and verified[:, :, group:].any(),
        "pages": page_size and span > page_size,
    }
    paths = set() if is_decode else attention.tiled_paths(shape, seen, verified)
    return paths | {name for name, is_reached in reached.items() if is_reached}


def cached_attention(draw):
    return _random_problem(draw, is_paged=False)


def paged_attention(draw):
    return _random_problem(draw, is_paged=True)


def _arguments(keys, values, lengths, key_scales=None, value_scales=None, page_table=None, **rest):
    if key_scales is not None:
        keys, values = jo.Quantized(keys, key_scales), jo.Quantized(values, value_scales)
    return {
        "key": None,
        "value": None,
        "cache": jo.KVCache(keys, values, lengths, page_table),
    } | rest


def _cache_operands(draw, shape, kind, dtype, magnitudes, page_size, max_length):
    """`shape.keys` is a whole number of pages."""
    rows, slots = shape.rows, (shape.rows, shape.keys)
    operands = {"lengths": lambda _: draw.integers((rows,), np.int32, 0, max_length)}
    if page_size:
        per_row = shape.keys // page_size
        slots = rows * per_row + draw.between(1, 3), page_size
        operands["page_table"] = lambda _: _page_table(draw, (rows, per_row), slots[0], np.int32)
    stored = jnp.dtype(cache_checks.SCALED.get(kind, kind or dtype))

    def unused(drawn):
        flags = np.ones(slots, bool)
        cache = jo.KVCache(flags, None, drawn["lengths"], drawn.get("page_table"))
        for row, length in enumerate(cache.lengths):
            pages, offsets = (x[: max(length, 0)] for x in oracles.slots(cache, row))
            flags[pages[pages >= 0], offsets[pages >= 0]] = False
        return flags

    def pool(dims, dtype, size):
        extents = *slots, shape.key_heads, dims
        if dtype == np.int8:
            return lambda _: draw.rng.integers(-128, 128, extents, np.int8)

        def make(drawn):
            x = attention.draw_tokens(draw, extents, dtype, size)
            x[unused(drawn)] = draw.pick([np.nan, size])
            return x

        return make

    for name, dims, size in zip(("key", "value"), shape[5:], magnitudes[1:], strict=True):
        is_scaled = kind in cache_checks.SCALED
        operands[f"{name}s"] = pool(dims, stored, 64 if is_scaled else size)
        if is_scaled:
            operands[f"{name}_scales"] = pool(1, np.float32, size / 64)
    return operands


def cache_options(draw):
    """Any kind of cache, with any of the options that `cached_attention` above leaves out."""
    shape = attention.draw_shape(draw, draw.pick([1, 4, 17, 300]))
    shape = type(shape)(*(max(n, 1) for n in shape))
    shape = shape._replace(heads=max(shape.heads // shape.key_heads, 1) * shape.key_heads)
    if draw.chance(0.1):
        shape = shape._replace(keys=min(shape.keys, 300), dims=576, value_dims=draw.pick([8, 512]))
    page_size = draw.pick([None, None, draw.extent(100, 1), 16])
    shape = shape._replace(keys=shape.keys + -shape.keys % (page_size or 1))
    rows, heads, tokens, capacity = shape.pairs
    dtype, kind = draw.dtype(attention.DTYPES), draw.pick([None, None, *cache_checks.BYTES])
    use, is_packed = draw.pick(["appends", "rolls", "rolls", "reads"]), draw.chance(0.4)
    # A cache of 8-bit floats without scales has no more range than float16.
    is_narrow = kind is not None and kind not in cache_checks.SCALED
    magnitudes = attention.draw_magnitudes(draw, np.float16 if is_narrow else dtype)
    max_length = {"appends": capacity - tokens, "rolls": 3 * capacity, "reads": capacity}[use]
    operands = _cache_operands(draw, shape, kind, dtype, magnitudes, page_size, max_length)

    options = attention.draw_options(draw) | draw.some(0.6, return_residual=True)
    options.pop("local_window_size", None)
    if is_packed or draw.chance(0.4):
        most = 2 * tokens // rows + 1 if is_packed else tokens
        operands["new_lengths"] = lambda _: draw.integers((rows,), np.int32, 0, most)
    operands |= draw.some(
        0.4, sinks=lambda _: draw.sprinkled(draw.normal(heads, dtype, 3), [-np.inf, 0])
    )
    if use != "reads":
        size = draw.extent(tokens + 2) if is_packed else tokens
        of_mask = draw.pick([1, rows]), size, size
        operands |= draw.some(0.4, mask=lambda _: draw.rng.random(of_mask) < draw.pick([0.1, 0.7]))
        options["rolling"] = use == "rolls"
        if draw.chance(0.4):
            operands["local_window_size"] = lambda _: draw.integers((), np.int32, 0, capacity)
        elif use == "rolls":
            options["local_window_size"] = draw.pick([capacity, draw.extent(capacity)])

    def new(heads, dims, size):
        def make(drawn):
            counts = drawn.get("new_lengths")
            counts = np.int64(counts).clip(0).sum() if is_packed else counts
            padding = attention.is_past(counts, 1 if is_packed else rows, tokens)
            x = attention.draw_tokens(draw, (*padding.shape, heads, dims), dtype, size)
            x[padding] = np.nan
            return x[0] if is_packed else x

        return make

    operands["query"] = new(heads, shape.dims, magnitudes[0])
    if use != "reads":
        operands["key"] = new(shape.key_heads, shape.dims, magnitudes[1])
        operands["value"] = new(shape.key_heads, shape.value_dims, magnitudes[2])

    def make_check(**arrays):
        check, _ = cache_checks.make_check(_arguments(**arrays, **options))
        return lambda results, _: check(results)

    # Not every GPU has room for wide heads in float32.
    max_itemsize = 2 if max(shape[5:]) > 256 else 4
    return Problem(
        lambda **x: jo.cached_attention(**_arguments(**x)),
        operands,
        options,
        make_check,
        kernels_or_default(dtype.itemsize <= max_itemsize or not draw.on_gpu),
    )
