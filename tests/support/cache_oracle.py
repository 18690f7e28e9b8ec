"""A float64 oracle for every option of cached_attention. It takes one row and token at a time."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxops as jo
from tests.support import attention_oracles as oracles
from tests.support.hostile import attention
from tests.support.hostile.draws import INT32, double


class Wanted(NamedTuple):
    value: np.ndarray
    bound: np.ndarray
    exempt: np.ndarray  # Where a NaN that the query does not see may reach it.


def quantized(x, dtype):
    """Follows the arithmetic that `quantize` documents, for finite values that are not tiny."""
    x, largest = x.astype(np.float32), np.float32(127 if dtype == "int8" else 448)
    peaks = abs(x).max(-1, keepdims=True, initial=0)
    is_finite = np.isfinite(peaks)
    scales = np.maximum(np.where(is_finite, peaks, 0) / largest, np.float32(2.0**-116))
    values = np.where(is_finite, x, 0) * (1 / scales)
    values = (np.rint(values) if dtype == "int8" else values).astype(jnp.dtype(dtype))
    return jo.Quantized(values, np.where(is_finite, scales, np.float32(np.nan)))


def _as_stored(x, pool):
    return quantized(x, pool.values.dtype) if isinstance(pool, tuple) else x.astype(pool.dtype)


def _numbers(pool, index):
    """The tokens of a pool in float64."""
    parts = [double(x[index]) for x in jax.tree.leaves(pool)]
    return parts[0] if len(parts) == 1 else parts[0] * parts[1]


def _spans(query, rows, new_lengths):
    """The index of each row's new tokens in the operands."""
    tokens, start = query.shape[-3], 0
    wanted = np.broadcast_to(tokens if new_lengths is None else new_lengths, rows)
    for row in range(rows):
        count = min(max(int(wanted[row]), 0), tokens - start)
        yield np.s_[start : start + count,] if query.ndim == 3 else np.s_[row, :count]
        start += count * (query.ndim == 3)


def step(
    query,
    key,
    value,
    cache,
    new_lengths=None,
    local_window_size=None,
    mask=None,
    rolling=False,
    **options,
):
    """Returns a `Wanted` for the output and one for the residual, and the cache after the step."""
    lengths, after = attention.saturated(cache.lengths), jax.tree.map(np.array, cache)
    unscaled = cache._replace(keys=jax.tree.leaves(cache.keys)[0])
    left = None if local_window_size is None else int(np.ravel(local_window_size)[0])
    shapes = (*query.shape[:-1], jax.tree.leaves(cache.values)[0].shape[3]), query.shape[:-1]
    results = [
        Wanted(np.full(shape, fill), np.zeros(shape), np.zeros(shape, bool))
        for shape, fill in zip(shapes, (0.0, -np.inf), strict=True)
    ]
    for row, span in enumerate(_spans(query, len(lengths), new_lengths)):
        pages, offsets = oracles.slots(unscaled, row)
        length, count, capacity = int(lengths[row]), len(query[span]), len(pages)

        def slot_of(position, pages=pages, capacity=capacity):
            slot = position % capacity if rolling and capacity and position >= 0 else position
            return slot if 0 <= slot < capacity and pages[slot] >= 0 else None

        oldest = max(length - capacity, 0) if rolling else 0
        held = range(oldest, length if rolling else min(length, capacity))
        held = [position for position in held if slot_of(position) is not None]
        index = tuple(x[list(map(slot_of, held))] for x in (pages, offsets))
        tokens = [_numbers(pool, index) for pool in cache[:2]]
        last, first = np.full(count, length - 1), np.zeros(count, int)
        if key is not None:
            new = _as_stored(key[span], cache.keys), _as_stored(value[span], cache.values)
            last = length + np.arange(count)
            first = np.maximum(min(length, 0), last - (2**40 if left is None else left))
            slots = list(map(slot_of, last.tolist()))
            for pool, x in zip(*map(jax.tree.leaves, (after[:2], new)), strict=True):
                for token, slot in enumerate(slots):
                    if slot is not None:
                        pool[pages[slot], offsets[slot]] = x[token]
            # A rolling cache without slots still sees its new tokens.
            kept = np.array([x is not None for x in slots], bool) | (rolling and not capacity)
            kept &= (last >= 0) & (last < INT32.max)
            held += last[kept].tolist()
            tokens = [
                np.concatenate([x, _numbers(y, kept)]) for x, y in zip(tokens, new, strict=True)
            ]
            lengths[row] = min(length + count, INT32.max)
        if not count:
            continue

        held = np.int64(held)
        seen = (first[:, None] <= held) & (held <= last[:, None])
        is_lost = seen.sum(1) < last - first + 1
        if mask is not None:
            size = mask.shape[-1] if query.ndim == 3 else query.shape[1]
            allowed = np.broadcast_to(mask, (len(lengths), size, size))[row, :count] != 0
            is_covered = (length <= held) & (held < length + size)
            seen[:size, is_covered] &= allowed[:, held[is_covered] - length]
        for result, part in zip(
            results, _attend(query[span], *tokens, seen, **options), strict=True
        ):
            part.value[is_lost], part.exempt[is_lost] = np.nan, False
            for whole, x in zip(result, part, strict=True):
                whole[span] = x
    return *results, after._replace(lengths=lengths)


def _attend(query, keys, values, seen, sinks=None, **options):
    """One row. The heads of a GQA group become tokens, so that no key is repeated."""
    (tokens, heads, _), key_heads = query.shape, keys.shape[1]
    group = heads // key_heads

    def folded(x):
        return (
            x.reshape(tokens, key_heads, group, -1)
            .swapaxes(1, 2)
            .reshape(1, tokens * group, key_heads, -1)
        )

    def unfolded(x, shape):
        x = np.broadcast_to(x, shape).reshape(tokens, group, key_heads, *shape[3:])
        return x.swapaxes(1, 2).reshape(tokens, heads, *shape[3:]).copy()

    floats, seen = (
        {"query": folded(query), "key": keys[None], "value": values[None]},
        seen.repeat(group, 0),
    )
    by_head = np.broadcast_to(seen, (1, key_heads, *seen.shape))
    nans = attention.nan_propagation(*floats.values(), by_head, np.zeros((1, len(keys)), bool))
    nan_residuals, nan_outputs, may_be_nan = nans
    floats = {name: attention.cleaned(x) for name, x in floats.items()}
    if sinks is not None:
        # A sink is one more key, of zeros, whose bias is its logit.
        for name in ("key", "value"):
            floats[name] = np.pad(floats[name], [(0, 0), (0, 1), (0, 0), (0, 0)])
        seen = np.pad(seen, [(0, 0), (0, 1)], constant_values=True)
        floats["bias"] = np.zeros((1, key_heads, *seen.shape))
        floats["bias"][0, :, :, -1] = np.tile(double(sinks).reshape(key_heads, group), tokens)
    by_head = np.broadcast_to(seen, (1, key_heads, *seen.shape))
    expected = attention.expect(floats, by_head, mask=seen, **options)
    for name, must, may in [
        ("out", nan_outputs, may_be_nan[..., None]),
        ("residual", nan_residuals, may_be_nan),
    ]:
        value, bound = expected[name]
        parts = np.where(must, np.nan, value), bound, may & ~must
        yield Wanted(*(unfolded(x, value.shape) for x in parts))
