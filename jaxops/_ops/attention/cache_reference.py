"""A step of cached attention in plain JAX. It defines what the kernels compute.

A length may be any int32, so positions here count from the row's first new token. Those of the
tokens that the cache held before are negative.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.floats import compute_dtype, converted
from jaxops._core.integers import INT32_MAX
from jaxops._ops.attention.pool import read, write
from jaxops._ops.attention.reference import NO_LIMIT, Inputs, attend, positions

# Clipping a length to this keeps it outside every cache, and keeps sums of positions within int32.
_MAX_POSITION = 2**30

POOLS = {"keys": "key", "values": "value", "key_scales": "key_scale", "value_scales": "value_scale"}
"""For each array that a cache stores tokens in, the operand that has its new tokens."""


class Step(NamedTuple):
    """The operands of a step. cuda/ops/attention/cached.h has their shapes."""

    query: Array
    keys: Array
    values: Array
    lengths: Array
    key: Array | None = None
    value: Array | None = None
    key_scale: Array | None = None
    value_scale: Array | None = None
    key_scales: Array | None = None
    value_scales: Array | None = None
    page_table: Array | None = None
    new_lengths: Array | None = None
    starts: Array | None = None
    mask: Array | None = None
    window: Array | None = None
    sinks: Array | None = None

    def given(self, *names: str) -> dict[str, Array]:
        return {name: x for name in names if (x := getattr(self, name)) is not None}

    def updated(self) -> dict[str, Array]:
        """The arrays that the step appends to."""
        return {} if self.key is None else self.given(*POOLS)

    @property
    def capacity(self) -> int:
        return self.keys.shape[1] * (1 if self.page_table is None else self.page_table.shape[1])

    def counts(self) -> Array:
        """The number of queries of each row."""
        tokens = self.query.shape[1]
        if self.new_lengths is None:
            return jnp.full_like(self.lengths, tokens)
        return self.new_lengths.clip(0, tokens)


def append_and_attend(
    step: Step, *, rolls: bool, with_residual: bool, byte_type: int, **static: Any
) -> list[Array]:
    """Returns the output, the arrays of ``step.updated()``, and the residual if it is wanted."""
    pools = _appended(step, rolls)
    # A rolling cache is read first, since new tokens may overwrite some that the queries see.
    read_step = step if rolls else step._replace(**pools)
    attend_rows: Any = functools.partial(_attend_rows, rolls=rolls, **static)
    out, residual = (
        attend_rows(read_step) if step.starts is None else _attend_packed(attend_rows, read_step)
    )
    return [out, *pools.values(), *([residual] if with_residual else [])]


def _appended(step: Step, rolls: bool) -> dict[str, Array]:
    pools, capacity, tokens = step.updated(), step.capacity, step.query.shape[1]
    if not (pools and capacity and tokens and step.lengths.size):
        return pools
    if step.starts is None:
        rows, token = None, positions(tokens)
        lengths, counts = step.lengths[:, None], step.counts()[:, None]
    else:
        rows = (step.starts[:, None] <= positions(tokens)).sum(0, jnp.int32)[None] - 1
        starts, lengths, counts = (
            read(x, rows[..., None]) for x in (step.starts, step.lengths, step.counts())
        )
        token = positions(tokens) - starts
    fits = (token < counts) & (lengths >= -token)
    if rolls:
        slots = (lengths % capacity + token) % capacity
        fits &= token >= counts - capacity
    else:
        slots = jnp.minimum(lengths, capacity) + token
        fits &= slots < capacity

    index = [slots] if rows is None else [rows, slots]
    if step.page_table is not None:
        index[-1], in_page = jnp.divmod(slots, step.keys.shape[1])
        index = [read(step.page_table, jnp.stack(index, -1), batch_rank=2 - len(index)), in_page]
    where = jnp.where(fits[..., None], jnp.stack(index, -1), -1)
    return {
        name: write(x, where, getattr(step, POOLS[name]), 2 - len(index)) if x.size else x
        for name, x in pools.items()
    }


def _attend_packed(attend_rows: Any, step: Step) -> tuple[Array, Array]:
    """Takes the rows in turn, so that memory does not grow with their number."""
    by_row = step.given("lengths", "new_lengths", "starts", "page_table")
    if step.page_table is None:
        by_row |= step.given(*POOLS)
    if step.mask is not None and len(step.mask) != 1:
        by_row["mask"] = step.mask

    def add_row(results: tuple[Array, Array], row: dict[str, Array]) -> Any:
        start, slots = row["starts"], positions(step.query.shape[1])
        tokens = step.given("query", *POOLS.values())
        out, residual = attend_rows(
            step._replace(
                **{name: x[None] for name, x in row.items()},
                **{name: jnp.roll(x, -start, 1) for name, x in tokens.items()},
            )
        )
        owned = ((start <= slots) & (slots < start + row["new_lengths"]))[..., None]
        return (
            jnp.where(owned[..., None], jnp.roll(out, start, 1), results[0]),
            jnp.where(owned, jnp.roll(residual, start, 1), results[1]),
        ), None

    heads, compute = step.query.shape[:3], compute_dtype(step.query.dtype)
    unowned = (
        jnp.zeros_like(step.query, shape=(*heads, step.values.shape[3])),
        jnp.full_like(step.query, -jnp.inf, compute, shape=heads),
    )
    # checkify's test of a gather adds constants, which a jit can hold and a checkpoint cannot.
    return lax.scan(jax.checkpoint(jax.jit(add_row)), unowned, by_row)[0]


def _attend_rows(
    step: Step, *, rolls: bool, scale: float, softcap: float, left: int
) -> tuple[Array, Array]:
    token, counts, lengths = positions(step.query.shape[1]), step.counts(), step.lengths[:, None]
    # Each query sees the positions from `first` to `last`.
    appends = step.key is not None
    last = token if appends else jnp.full_like(token, -1)
    first = jnp.broadcast_to(-jnp.maximum(lengths, 0), (len(lengths), token.size))
    if step.window is not None:
        first = jnp.maximum(first, last - jnp.maximum(step.window[0], -1))
    elif left != NO_LIMIT:
        first = jnp.maximum(first, last - left)

    position = _key_positions(step, rolls)
    is_used = (first[:, :1] <= position) if token.size else jnp.zeros_like(position, bool)
    is_used &= position < (counts[:, None] if appends else 0)
    visible = (first[..., None] <= position[:, None]) & (position[:, None] <= last[..., None])
    if step.mask is not None and position.size and token.size:
        visible &= ~_hidden_by(step.mask, position, token.size)

    def stored(name: str) -> Array:
        x = _rows(getattr(step, name), step.page_table)
        x = jnp.concatenate([x, getattr(step, POOLS[name])], 1) if rolls else x
        return converted(jnp.where(is_used[..., None, None], x, 0), compute_dtype(step.query.dtype))

    keys, values = stored("keys"), stored("values")
    if step.key_scales is not None:
        keys, values = keys * stored("key_scales"), values * stored("value_scales")
    inputs = Inputs(
        step.query, keys, values, mask=visible[:, None], query_lengths=counts, sinks=step.sinks
    )
    out, residual = attend(inputs, scale=scale, softcap=softcap, left=NO_LIMIT, right=NO_LIMIT)
    is_lost = ((token < counts[:, None]) & _sees_lost_token(step, rolls, first, last))[..., None]
    return jnp.where(is_lost[..., None], jnp.nan, out), jnp.where(is_lost, jnp.nan, residual)


def _key_positions(step: Step, rolls: bool) -> Array:
    """The position of each slot of each row. In a rolling cache, those of the new tokens follow."""
    slots, lengths = positions(step.capacity), step.lengths[:, None]
    if not rolls:
        return slots - jnp.clip(lengths, -_MAX_POSITION, _MAX_POSITION)
    capacity, tokens = max(step.capacity, 1), step.query.shape[1]
    new = jnp.broadcast_to(positions(tokens), (len(lengths), tokens))
    return jnp.concatenate([(slots - lengths % capacity) % capacity - capacity, new], 1)


def _hidden_by(mask: Array, position: Array, tokens: int) -> Array:
    """The (B, T, keys) pairs that a mask of the first new tokens hides."""
    hides = ~mask[:, :, :tokens]
    hides = jnp.pad(hides, [(0, 0), (0, 0), (0, tokens - hides.shape[2]), (0, 0)])
    by_key = jnp.broadcast_to(jnp.moveaxis(hides, 3, 1), (len(position), mask.shape[3], 1, tokens))
    return read(by_key, position[..., None], batch_rank=1)[:, :, 0].swapaxes(1, 2)


def _rows(pool: Array, page_table: Array | None) -> Array:
    """Gathers each row's slots in order. A page outside the pool reads as zeros."""
    if page_table is None:
        return pool
    _, page_size, heads, dims = pool.shape
    shape = len(page_table), page_table.shape[1] * page_size, heads, dims
    if not pool.size:
        return jnp.zeros(shape, pool.dtype)
    return read(pool, page_table[..., None]).reshape(shape)


def _sees_lost_token(step: Step, rolls: bool, first: Array, last: Array) -> Array:
    """For each query, whether the cache lacks a token in [first, last]."""
    lengths, table = step.lengths[:, None], step.page_table
    # A rolling cache cannot place a token once its length has saturated.
    newest = (INT32_MAX if rolls else step.capacity) - 1
    is_lost = (lengths < -first) | (lengths > newest - last) | (first < -step.capacity)
    if table is not None and table.size:
        pages, page_size = step.keys.shape[:2]
        begin, end = ((lengths + x)[..., None] // page_size for x in (first, last))
        spanned = (positions(table.shape[1])[None] - begin) % table.shape[1] <= end - begin
        is_lost |= jnp.any(spanned & ((table < 0) | (table >= pages))[:, None], axis=-1)
    return is_lost & (first <= last)
