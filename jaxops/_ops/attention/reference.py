"""Attention in plain JAX. It defines what the kernels compute."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.floats import compute_dtype, converted, full_precision, row_sums
from jaxops._ops.attention import dropout

NO_LIMIT = -1
"""Means that one side of the sliding window is unlimited."""


class Inputs(NamedTuple):
    """The operands of attention, in the kernels' order."""

    query: Array
    key: Array
    value: Array
    bias: Array | None = None
    mask: Array | None = None
    query_lengths: Array | None = None
    key_lengths: Array | None = None
    query_offset: Array | None = None
    query_segments: Array | None = None
    key_segments: Array | None = None
    window: Array | None = None
    """A traced (left, right), which replaces the static sides."""
    sinks: Array | None = None
    """(N,). The reference also takes (B, T, N), to give each query's term of their gradient."""
    dropout_seeds: Array | None = None


def attend(
    inputs: Inputs,
    *,
    scale: float,
    softcap: float,
    left: int,
    right: int,
    dropout_rate: float = 0.0,
) -> tuple[Array, Array]:
    """Returns the output and the log-sum-exp of each query's scores."""
    rows, queries, heads, dims = inputs.query.shape
    _, keys, key_heads, value_dims = inputs.value.shape
    group = heads // max(key_heads, 1)
    dtype, compute = inputs.query.dtype, compute_dtype(inputs.query.dtype)
    precision = full_precision(dtype)
    query = converted(zero_past(inputs.query_lengths, inputs.query), compute)
    key, value = (
        converted(zero_past(inputs.key_lengths, x), compute) for x in (inputs.key, inputs.value)
    )

    query = query.reshape(rows, queries, key_heads, group, dims)
    scores = scale * jnp.einsum("btkgh,bskh->bkgts", query, key, precision=precision)
    scores = scores.reshape(rows, heads, queries, keys)
    if softcap:
        scores = softcap * jnp.tanh(scores / softcap)
    if inputs.bias is not None:
        scores += converted(inputs.bias, compute)
    scores = jnp.where(_visible(inputs, left, right), scores, -jnp.inf)
    weights, log_sum_exp, sees_none = _softmax(scores, _sink_scores(inputs))
    if inputs.dropout_seeds is not None:
        kept = dropout.keeps(inputs.dropout_seeds, dropout_rate, queries, keys)
        weights *= kept.astype(compute) * (1 / (1 - dropout_rate))

    weights = weights.reshape(rows, key_heads, group, queries, keys)
    out = jnp.einsum("bkgts,bskv->btkgv", weights, value, precision=precision)
    out, log_sum_exp = out.reshape(rows, queries, heads, value_dims), log_sum_exp.swapaxes(1, 2)
    # Zero weights alone would let a NaN through, from a value or from a cotangent.
    return converted(jnp.where(sees_none.swapaxes(1, 2), 0, out), dtype), log_sum_exp


def zero_past(lengths: Array | None, x: Array) -> Array:
    """Zeroes the tokens of ``x`` that lie past each row's length."""
    if lengths is None:
        return x
    return jnp.where(positions(x.shape[1])[..., None, None] < _per_row(lengths), x, 0)


def positions(count: int) -> Array:
    """Returns 0 to count - 1, with shape (1, count)."""
    return jnp.arange(count, dtype=jnp.int32)[None]


def _per_row(x: Array) -> Array:
    return x[:, None, None, None]


def _visible(inputs: Inputs, left: int, right: int) -> Array:
    """Returns the mask of the keys that each query sees, which broadcasts to (B, N, T, S)."""
    query = positions(inputs.query.shape[1])[:, None, :, None]
    key = positions(inputs.key.shape[1])[:, None, None, :]
    offset = jnp.int32(0) if inputs.query_offset is None else _per_row(inputs.query_offset)
    visible = jnp.asarray(True) if inputs.mask is None else inputs.mask
    if inputs.bias is not None:
        # A bias of -inf must hide the key even if the score is NaN or inf.
        visible &= ~jnp.isneginf(inputs.bias)
    if inputs.query_lengths is not None:
        visible &= query < _per_row(inputs.query_lengths)
    if inputs.key_lengths is not None:
        visible &= key < _per_row(inputs.key_lengths)
    sides = jnp.array([left, right], jnp.int32) if inputs.window is None else inputs.window
    if inputs.window is not None or left != NO_LIMIT:
        visible &= key - query >= shifted(offset, sides[0], -1)
    if inputs.window is not None or right != NO_LIMIT:
        visible &= key - query <= shifted(offset, sides[1], 1)
    if inputs.query_segments is not None and inputs.key_segments is not None:
        visible &= inputs.query_segments[:, None, :, None] == inputs.key_segments[:, None, None, :]
    return visible


def shifted(position: Array, distance: Array, sign: int) -> Array:
    """Returns ``position + sign * distance`` for any int32s. It saturates near 2^30."""
    halves = jnp.clip((position >> 1) + sign * (distance >> 1), -(2**29), 2**29)
    return 2 * halves + (position & 1) + sign * (distance & 1)


def _sink_scores(inputs: Inputs) -> Array | None:
    """Returns each query's sink, with shape (B, N, T, 1). Padding has none."""
    if inputs.sinks is None:
        return None
    sinks = converted(inputs.sinks, compute_dtype(inputs.query.dtype))
    sinks = jnp.broadcast_to(sinks, inputs.query.shape[:3])
    absent = jnp.isneginf(sinks)
    if inputs.query_lengths is not None:
        absent |= (positions(sinks.shape[1]) >= inputs.query_lengths[:, None])[..., None]
    return jnp.where(absent, -jnp.inf, sinks).swapaxes(1, 2)[..., None]


def _softmax(scores: Array, sinks: Array | None) -> tuple[Array, Array, Array]:
    """Returns the weights, the log-sum-exp, and whether all of a query's scores are -inf."""
    key_max = lax.stop_gradient(scores).max(-1, keepdims=True, initial=-jnp.inf)
    row_max = key_max if sinks is None else jnp.fmax(key_max, lax.stop_gradient(sinks))
    shift = jnp.where(jnp.isneginf(row_max), 0, row_max)
    weights = jnp.exp(scores - shift)
    # On a CPU, XLA's max may skip a NaN. Only the sum tells a row of NaNs from a masked row.
    total = row_sums(weights)
    sees_none = jnp.isneginf(key_max) & (total == 0)
    if sinks is not None:
        total += jnp.exp(sinks - shift)
    total = jnp.where(total == 0, 1, total)
    return weights / total, (row_max + jnp.log(total))[..., 0], sees_none
