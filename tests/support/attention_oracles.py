"""NumPy oracles for attention, its gradients and its KV cache, with error bounds."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Expected(NamedTuple):
    value: np.ndarray  # In float64.
    plain_error: np.ndarray  # The error of a plain implementation in the operands' dtype.
    bound: float | np.ndarray


def visible(
    shape,
    mask=None,
    is_causal=False,
    query_seq_lengths=None,
    key_value_seq_lengths=None,
    local_window_size=None,
    query_offset=0,
    segment_ids=None,
):
    """Which keys each query sees, for a shape (B, N, T, S)."""
    query, key = np.arange(shape[2])[:, None], np.arange(shape[3])
    seen = np.ones((1, 1, 1, 1), bool) if mask is None else np.asarray(mask) != 0
    ahead = key - query - np.int64(query_offset).reshape(-1, 1, 1, 1)
    if is_causal:
        seen = seen & (ahead <= 0)
    if local_window_size is not None:
        left, right = np.broadcast_to(np.int64(local_window_size), 2)
        seen = seen & (-left <= ahead) & (ahead <= right)
    for index, lengths in ((query, query_seq_lengths), (key, key_value_seq_lengths)):
        if lengths is not None:
            seen = seen & (index < np.reshape(lengths, (-1, 1, 1, 1)))
    if segment_ids is not None:
        ours, theirs = segment_ids if isinstance(segment_ids, tuple) else (segment_ids,) * 2
        seen = seen & (ours[:, None, :, None] == theirs[:, None, None, :])
    return np.broadcast_to(seen, shape)


def kept(shape, rate, key, query_offset=0):
    """Which weights dropout keeps, for a shape (B, N, T, S). It works in uint64, modulo 2^32."""

    def hashed(x):
        x = x % 2**32
        x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
        x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
        return x ^ x >> 16

    words = np.uint64(jax.random.bits(key, (2,), np.uint32))
    row, head, query, key = (np.uint64(x) for x in np.ix_(*map(np.arange, shape)))
    query = query + np.uint64(np.int64(query_offset) % 2**32).reshape(-1, 1, 1, 1)
    of_query, of_key = (
        hashed(hashed((hashed(ours + row) ^ other) + head) + position) | 1
        for ours, other, position in [(*words, query), (*words[::-1], key)]
    )
    return of_query * of_key % 2**32 >= int(rate * 2**32)


def passes(
    operands, dtype, scale=None, softcap=None, sinks=None, dropout_rate=0, dropout_key=None, **masks
):
    """Returns the results by name, and the error of each one's sums in units of roundoff.

    It sums in at least float32, and rounds to `dtype` where `jax.nn` does. `operands` has query,
    key and value, and may have bias, sinks, d_out and d_residual. If it has d_out, the results
    include the gradients.
    """
    compute = np.float64 if dtype == np.float64 else np.float32
    arrays = {name: np.asarray(x).astype(compute) for name, x in operands.items()}
    query, key, value = (arrays[name].swapaxes(1, 2) for name in ("query", "key", "value"))
    (rows, heads, queries, dims), key_heads = query.shape, key.shape[1]
    group, bias = heads // max(key_heads, 1), arrays.get("bias", compute(0))
    scale = compute(max(dims, 1) ** -0.5 if scale is None else scale)
    seen = visible((rows, heads, queries, key.shape[2]), **masks) & (bias != -np.inf)
    sees, is_seen = seen.any(3, keepdims=True), seen.any(2)[..., None]
    query = np.where(sees, query, 0)
    key, value = (np.where(is_seen, x.repeat(group, 1), 0) for x in (key, value))

    def rounded(x):
        return x.astype(dtype).astype(compute)

    def by_token(x):
        return rounded(x).swapaxes(1, 2)

    def by_key_head(x):
        return x.reshape(rows, key_heads, group, *x.shape[2:]).sum(2)

    scores, slope = scale * (query @ key.mT), scale
    if softcap:
        capped = np.tanh(scores / compute(softcap))
        scores, slope = compute(softcap) * capped, scale * (1 - capped**2)
    scores = np.where(seen, scores + bias, -np.inf)
    sinks = np.asarray(arrays.get("sinks", -np.inf if sinks is None else sinks)).astype(compute)
    is_real = visible((rows, heads, queries, 1), query_seq_lengths=masks.get("query_seq_lengths"))
    sinks = np.where(is_real, sinks.reshape(-1, 1, 1), -np.inf)
    has_terms = sees | (sinks != -np.inf)
    row_max = np.maximum(scores.max(3, keepdims=True, initial=-np.inf), sinks)
    row_max = np.where(has_terms, row_max, 0)
    with np.errstate(over="ignore"):
        weights, sink_weights = np.exp(scores - row_max), np.exp(sinks - row_max)
    total = np.where(has_terms, weights.sum(3, keepdims=True) + sink_weights, 1)
    weights, sink_weights, keep = weights / total, sink_weights / total, compute(1)
    if dropout_rate:
        keep = kept(seen.shape, dropout_rate, dropout_key, masks.get("query_offset", 0))
        keep = keep / compute(1 - dropout_rate)
    results = {
        "out": by_token(rounded(weights * keep) @ value),
        "residual": np.where(has_terms, row_max + np.log(total), -np.inf)[..., 0].swapaxes(1, 2),
    }
    # A weight's relative error is its score's absolute error, plus a few more roundings.
    roundings = 4 + (abs(scale * query) * (weights @ abs(key))).sum(3, keepdims=True)
    weight_errors = weights * roundings
    sizes = {"out": weight_errors * keep @ abs(value), "residual": 2 * roundings}
    if "d_out" in arrays:
        d_out = np.where(sees, arrays["d_out"].swapaxes(1, 2), 0)
        d_residual = arrays.get("d_residual", np.zeros((1, 1, 1), compute)).swapaxes(1, 2)
        d_weights = rounded(d_out @ value.mT) * keep
        delta = (weights * d_weights).sum(3, keepdims=True) - np.where(
            has_terms, d_residual[..., None], 0
        )
        d_scores = weights * (d_weights - delta)
        d_products = rounded(d_scores * slope)
        d_weight_errors = 2 * weights * keep * (abs(d_out) @ abs(value).mT)
        terms = weight_errors * abs(d_weights - delta) + d_weight_errors
        results["d_query"] = by_token(d_products @ key)
        results["d_key"] = by_token(by_key_head(d_products.mT @ query))
        results["d_value"] = by_token(by_key_head(rounded(weights * keep).mT @ d_out))
        sizes["d_query"] = abs(scale) * (terms @ abs(key))
        sizes["d_key"] = abs(scale) * by_key_head(terms.mT @ abs(query))
        sizes["d_value"] = by_key_head((weight_errors * keep).mT @ abs(d_out))
        if "bias" in arrays:
            d_bias = sum_to(bias.shape, d_scores)
            results["d_bias"] = rounded(d_bias) if operands["bias"].dtype == dtype else d_bias
            sizes["d_bias"] = sum_to(bias.shape, terms)
        if "sinks" in arrays:
            d_sinks = -(sink_weights * delta).sum((0, 2, 3))
            results["d_sinks"] = rounded(d_sinks) if operands["sinks"].dtype == dtype else d_sinks
            of_delta = roundings * abs(delta) + d_weight_errors.sum(3, keepdims=True)
            sizes["d_sinks"] = (sink_weights * of_delta).sum((0, 2, 3))
    return results, {name: float(x.max(initial=0)) for name, x in sizes.items()}


def sum_to(shape, x):
    padded = (1,) * (x.ndim - len(shape)) + shape
    return x.sum(tuple(i for i, n in enumerate(padded) if n == 1)).reshape(shape)


def expect(operands, **options):
    """Returns each result's float64 value and its bound, twice a plain implementation's error.

    That error is measured. It depends on the order of the sums and can be 0 by luck, so it has a
    floor: one rounding of the result, plus the float32 roundings of the terms that it sums.
    """
    dtype = operands["query"].dtype
    plain_dtype = np.dtype(np.float32) if dtype == np.float64 else dtype
    exact, sizes = passes(operands, np.float64, **options)
    plain, _ = passes(operands, plain_dtype, **options)
    # float64 has 29 more bits than float32, but this oracle's own error is then as large as ours.
    shrink = 2.0**-28 if dtype == np.float64 else 1
    expected = {}
    for name, value in exact.items():
        finite = np.isfinite(value)
        error = np.where(finite, plain[name], 0) - np.where(finite, value, 0)
        magnitude, of_sums = np.where(finite, abs(value), 0), 2.0**-24 * sizes[name]
        if name == "residual":  # Bounded per element, so one huge row cannot hide others.
            plain_error = np.maximum(abs(error), 2.0**-22 * magnitude + of_sums)
        else:
            roundoff = float(jnp.finfo(plain_dtype).eps) / 2
            plain_error = max(
                abs(error).max(initial=0), roundoff * magnitude.max(initial=0) + of_sums
            )
        expected[name] = Expected(value, error, 2 * shrink * plain_error)
    return expected


def attention(query, key, value, bias=None, **options):
    operands = {"query": query, "key": key, "value": value}
    results, _ = passes(operands | ({} if bias is None else {"bias": bias}), np.float64, **options)
    return results["out"], results["residual"]


def slots(cache, row):
    """Returns the two cache indices of each position of a row. The first is -1 for a lost page."""
    pages, size = cache.keys.shape[:2]
    if cache.page_table is None:
        return np.full(size, row), np.arange(size)
    table = np.asarray(cache.page_table[row])
    in_pool = np.where((table >= 0) & (table < pages), table, -1)
    return in_pool.repeat(size), np.tile(np.arange(size), len(table))


def appended(key, value, cache, counts, local_window_size=None):
    """Returns the cache with `counts` more tokens per row, and which queries see a lost token."""
    lengths, pools = np.int64(cache.lengths), [np.array(cache.keys), np.array(cache.values)]
    left = None if local_window_size is None else int(np.ravel(local_window_size)[0])
    lost = np.zeros(key.shape[:2], bool)
    for row, count in enumerate(counts):
        pages, offsets = slots(cache, row)
        for token in range(count):
            last = lengths[row] + token
            if 0 <= last < len(pages) and pages[last] >= 0:
                for pool, new in zip(pools, (key, value), strict=True):
                    pool[pages[last], offsets[last]] = new[row, token].astype(pool.dtype)
            first = min(lengths[row], 0) if left is None else max(min(lengths[row], 0), last - left)
            lost[row, token] = first < 0 or last >= len(pages) or pages[first : last + 1].min() < 0
    lengths = np.minimum(lengths + counts, 2**31 - 1).astype(np.int32)
    return cache._replace(keys=pools[0], values=pools[1], lengths=lengths), lost


def rows_of(cache):
    """Returns each row's keys and values in order, and which positions have a page."""
    if cache.page_table is None:
        return cache.keys, cache.values, np.ones(cache.keys.shape[:2], bool)
    (count, size), table = cache.keys.shape[:2], np.asarray(cache.page_table)
    pages = np.where((table >= 0) & (table < count), table, -1).repeat(size, 1)
    index = pages, np.arange(pages.shape[1]) % size
    return cache.keys[index], cache.values[index], pages >= 0


def cached(query, key, value, cache, new_lengths=None, local_window_size=None, **options):
    """Returns the output's `Expected`, and the cache after the step."""
    rows, tokens = query.shape[:2]
    counts = np.clip(
        np.broadcast_to(tokens if new_lengths is None else new_lengths, rows), 0, tokens
    )
    after, lost = appended(key, value, cache, counts, local_window_size)
    keys, values, _ = rows_of(after)
    expected = expect(
        {"query": query, "key": keys, "value": values},
        mask=~lost[:, None, :, None],
        is_causal=True,
        query_seq_lengths=counts,
        query_offset=np.int64(cache.lengths),
        local_window_size=local_window_size,
        **options,
    )["out"]
    expected.value[lost] = np.nan
    return expected, after
