"""Ring attention, inside a ``shard_map`` that splits the tokens among devices.

Each device keeps its queries, while the keys and values travel around a ring. Every pair of a chunk
of queries and a chunk of keys is an ordinary call of attention, a *block*, and the blocks' outputs
are merged by their log-sum-exps.

Differentiating that loop would save every device's keys on every device. So the backward pass is a
second trip around the ring, on which the gradients of the keys and values travel behind them. It
repeats each block's forward pass, because the backward kernels need the block's own results.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from jaxops._core.batches import match_varying_axes, over_batch
from jaxops._core.checkpointing import Product
from jaxops._core.derivative import Derivative
from jaxops._core.floats import compute_dtype, converted, row_sums
from jaxops._core.integers import INT32_MAX
from jaxops._core.primitive import Implementation, Op, tangents_of
from jaxops._ops.attention import dropout
from jaxops._ops.attention.chunks import Chunks, Ring
from jaxops._ops.attention.primitives import CHECKPOINT_NAME, FLOATS, forward
from jaxops._ops.attention.reference import Inputs

_INPUTS = len(Inputs._fields)
_SAVED = _INPUTS + 3


class Plan(NamedTuple):
    """The static arguments of a call."""

    ring: Ring
    options: tuple[tuple[str, Any], ...]
    """Those of each block."""
    implementation: Implementation
    has_auto_axes: bool
    """Whether XLA may shard the rows and the heads along further mesh axes."""


class _Softmax(NamedTuple):
    """The running result of each query. The weights are exp(score - shift)."""

    weighted: Array
    total: Array
    shift: Array


class _Keys(NamedTuple):
    """What travels around the ring. The first axis counts chunks."""

    key: Array
    value: Array
    segments: Array | None
    starts: Array
    ends: Array


def attend_in_ring(plan: Plan, inputs: Inputs) -> list[Array]:
    """Returns the output and the log-sum-exp of this device's queries.

    The lengths and the offset count the tokens of all devices. The bias and the mask have this
    device's queries, and all keys.
    """
    out, log_total, shift = _ring(*inputs, plan=plan, implementation=None)
    return [converted(out, inputs.query.dtype), shift + log_total]


class _Blocks:
    """This device's blocks. Arrays of queries have a first axis that counts chunks."""

    def __init__(self, plan: Plan, inputs: Inputs) -> None:
        self._plan, self._inputs = plan, inputs
        self.queries, self.keys = (Chunks(plan.ring, x.shape[1]) for x in inputs[:2])
        self._query = self.queries.deal(inputs.query)
        self._segments = self.queries.deal(inputs.query_segments)
        self.bias, self._mask = map(self.deal_pairs, (inputs.bias, inputs.mask))
        key, value, segments = map(self.keys.deal, (inputs.key, inputs.value, inputs.key_segments))
        self.own_keys = _Keys(key, value, segments, *self.keys.bounds())

    def deal_pairs(self, x: Any) -> Any:
        """Deals the queries of a bias or mask. One that has none gets a single chunk."""
        if x is None:
            return None
        if x.shape[3] > 1 and self.keys.padding:
            x = jnp.pad(x, [(0, 0)] * 3 + [(0, self.keys.padding)])
        return self.queries.deal(x, axis=2) if self.has_queries(x) else x[None]

    def has_queries(self, pairs: Array) -> bool:
        return pairs.shape[-2] == self.queries.tokens

    def columns(self, pairs: Any, start: Array) -> Any:
        if pairs is None or pairs.shape[-1] == 1:
            return pairs
        return lax.dynamic_slice_in_dim(pairs, start, self.keys.size, axis=-1)

    def floats(self, keys: _Keys, is_first: Array | bool) -> dict[str, Array]:
        """The differentiable operands for one chunk of keys. Only the first has the sinks."""
        sinks = self._inputs.sinks
        if sinks is not None:
            sinks = jnp.where(is_first, converted(sinks, compute_dtype(keys.key.dtype)), -jnp.inf)
        arrays = self._query, keys.key, keys.value, self.columns(self.bias, keys.starts), sinks
        return {name: x for name, x in zip(FLOATS, arrays, strict=True) if x is not None}

    def attend(self, keys: _Keys, floats: dict[str, Array]) -> tuple[Array, Array]:
        """Runs the blocks of one chunk of keys, in a single call."""
        inputs = self._inputs

        def block(
            bounds: tuple[Array, Array], segments: Any, query: Any, bias: Any, mask: Any
        ) -> Any:
            start, end = bounds
            seeds = inputs.dropout_seeds
            operands = Inputs(
                query,
                floats["key"],
                floats["value"],
                bias,
                mask,
                _lengths_within(inputs.query_lengths, len(query), start, end),
                _lengths_within(inputs.key_lengths, len(query), keys.starts, keys.ends),
                _moved(inputs.query_offset, len(query), start - keys.starts),
                segments,
                keys.segments,
                inputs.window,
                floats.get("sinks"),
                None if seeds is None else dropout.advanced(seeds, start, keys.starts),
            )
            return (_by_row_and_head if self._plan.has_auto_axes else _block)(self._plan, operands)

        pairs = [floats.get("bias"), self.columns(self._mask, keys.starts)]
        axes = [0 if x is not None and len(x) > 1 else None for x in pairs]
        pairs = [x[0] if x is not None and len(x) == 1 else x for x in pairs]
        out, log_sum_exp = jax.vmap(block, (0, 0, 0, *axes))(
            self.queries.bounds(), self._segments, floats["query"], *pairs
        )
        return converted(out, log_sum_exp.dtype), log_sum_exp[..., None]

    def each_chunk(self, keys: _Keys, step: Array) -> list[tuple[_Keys, dict[str, Array]]]:
        count = self._plan.ring.chunks
        chunks = [jax.tree.map(lambda x, i=i: x[i], keys) for i in range(count)]
        return [(x, self.floats(x, i == 0 and step == 0)) for i, x in enumerate(chunks)]

    def zeros(self, *last: int) -> Array:
        """One array of this shape for each query, in the compute dtype."""
        shape = (*self._query.shape[:-1], *last)
        return jnp.zeros_like(self._query, compute_dtype(self._query.dtype), shape)


def _block(plan: Plan, inputs: Inputs) -> Sequence[Array]:
    return forward(*inputs, implementation=plan.implementation, **dict(plan.options))[:2]


def _by_row_and_head(plan: Plan, inputs: Inputs) -> Sequence[Array]:
    """Makes the rows and KV heads batch dimensions: in a ``shard_map``, XLA shards no others."""
    rows, _, key_heads, _ = inputs.key.shape

    def as_batch(x: Any, heads_axis: int | None) -> Any:
        if x is None:
            return None
        x = x[:, None]
        if heads_axis is None or x.shape[heads_axis + 1] == 1:
            return x[:, None]
        before, after = x.shape[: heads_axis + 1], x.shape[heads_axis + 2 :]
        return jnp.moveaxis(x.reshape(*before, key_heads, -1, *after), heads_axis + 1, 1)

    heads_axes = 2, 2, 2, 1, 1, None, None, None, None, None
    batched = Inputs(*map(as_batch, inputs, heads_axes))._replace(
        window=None if inputs.window is None else inputs.window[None, None],
        sinks=None if inputs.sinks is None else inputs.sinks.reshape(1, key_heads, -1),
        dropout_seeds=as_batch(inputs.dropout_seeds, 1),
    )
    options: dict[str, Any] = dict(plan.options, implementation=plan.implementation, batch_rank=2)
    results = (jnp.moveaxis(x[:, :, 0], 1, 2) for x in forward(*batched, **options)[:2])
    return [x.reshape(rows, *inputs.query.shape[1:3], *x.shape[4:]) for x in results]


def _lengths_within(lengths: Array | None, rows: int, start: Array, end: Array) -> Array:
    return jnp.broadcast_to((end if lengths is None else lengths.clip(start, end)) - start, rows)


def _moved(offset: Array | None, rows: int, distance: Array) -> Array:
    """Returns ``offset + distance``, which saturates."""
    if offset is None:
        return jnp.broadcast_to(distance, rows)
    lowest, highest = (
        -INT32_MAX - 1 - jnp.minimum(distance, 0),
        INT32_MAX - jnp.maximum(distance, 0),
    )
    return offset.clip(lowest, highest) + distance


def _forward(*operands: Any, plan: Plan) -> list[Array]:
    """Returns the output in the compute dtype, and the two terms of the log-sum-exp."""
    inputs = Inputs(*operands)
    blocks = _Blocks(plan, inputs)

    def ring_step(state: tuple[_Keys, _Softmax], step: Array) -> Any:
        keys, softmax = state
        # Nothing in this step waits for these, so they travel while it computes.
        arriving = plan.ring.pass_on(keys)
        for chunk, floats in blocks.each_chunk(keys, step):
            softmax = _merged(softmax, *blocks.attend(chunk, floats))
        return (arriving, softmax), None

    zeros = blocks.zeros(1)
    empty = _Softmax(blocks.zeros(inputs.value.shape[3]), zeros, zeros + jnp.finfo(zeros.dtype).min)
    _, (weighted, total, shift) = _around(plan.ring, ring_step, (blocks.own_keys, empty))
    divisor = jnp.where(total == 0, 1, total)
    log_total = jnp.where(total == 0, -jnp.inf, jnp.log(divisor))
    results = weighted / divisor, log_total[..., 0], shift[..., 0]
    return list(map(blocks.queries.collect, results))


def _around(ring: Ring, ring_step: Any, state: Any) -> Any:
    leaves, tree = jax.tree.flatten(state)
    state = jax.tree.unflatten(tree, match_varying_axes(leaves))
    return lax.scan(ring_step, state, jnp.arange(ring.size, dtype=jnp.int32))[0]


def _merged(softmax: _Softmax, out: Array, log_sum_exp: Array) -> _Softmax:
    shift = jnp.maximum(softmax.shift, lax.stop_gradient(log_sum_exp))
    old, new = jnp.exp(softmax.shift - shift), jnp.exp(log_sum_exp - shift)
    return _Softmax(softmax.weighted * old + out * new, softmax.total * old + new, shift)


def _backward(plan: Plan, with_bias: bool, *operands: Any) -> dict[str, Array]:
    """Takes the inputs, the results and two cotangents. Returns gradients in the compute dtype."""
    inputs, ring = Inputs(*operands[:_INPUTS]), plan.ring
    blocks = _Blocks(plan, inputs)
    out, log_total, shift, d_out, d_log_total = (
        blocks.queries.deal(x if x.ndim == 4 else x[..., None]) for x in operands[_INPUTS:]
    )
    # The cotangents of padding may be NaN.
    is_empty = jnp.isneginf(log_total)
    log_total, d_out, d_log_total = (
        jnp.where(is_empty, 0, x) for x in (log_total, d_out, d_log_total)
    )

    def gradients_of_block(keys: _Keys, floats: dict[str, Array]) -> dict[str, Array]:
        fixed = {} if with_bias or "bias" not in floats else {"bias": floats.pop("bias")}
        (part, log_sum_exp), pull_back = jax.vjp(lambda x: blocks.attend(keys, x | fixed), floats)
        share = jnp.exp(log_sum_exp - shift - log_total)
        d_log_sum_exp = share * (row_sums(d_out * (part - out)) + d_log_total)
        (gradients,) = pull_back((share * d_out, d_log_sum_exp))
        return {name: converted(x, out.dtype) for name, x in gradients.items()}

    def ring_step(state: tuple[_Keys, list[Array], dict[str, Array]], step: Array) -> Any:
        keys, d_previous_keys, sums = state
        # The gradients travel one step behind their keys, so neither has to wait for this step.
        arriving, d_keys = ring.pass_on((keys, d_previous_keys))
        for i, (chunk, floats) in enumerate(blocks.each_chunk(keys, step)):
            terms = gradients_of_block(chunk, floats)
            d_keys = [
                x.at[i].add(terms.pop(name)) for x, name in zip(d_keys, FLOATS[1:3], strict=True)
            ]
            sums = {name: _added(sums[name], x, chunk.starts) for name, x in terms.items()}
        return (arriving, d_keys, sums), None

    staying = {"query": blocks.zeros(inputs.query.shape[3])}
    if with_bias:
        staying["bias"] = jnp.zeros_like(blocks.bias, out.dtype)
    if inputs.sinks is not None:
        staying["sinks"] = jnp.zeros_like(inputs.sinks, out.dtype)
    d_keys = [jnp.zeros_like(x, out.dtype) for x in blocks.own_keys[:2]]
    _, d_keys, sums = _around(ring, ring_step, (blocks.own_keys, d_keys, staying))
    sums["key"], sums["value"] = map(blocks.keys.collect, ring.pass_on(d_keys))
    sums["query"] = blocks.queries.collect(sums["query"])
    if with_bias and inputs.bias is not None:
        d_bias = sums["bias"][..., : inputs.bias.shape[3]]
        is_dealt = blocks.has_queries(inputs.bias)
        sums["bias"] = blocks.queries.collect(d_bias, axis=2) if is_dealt else d_bias[0]
    return sums


def _added(total: Array, term: Array, start: Array) -> Array:
    """Adds a term that may cover only the columns from ``start`` on."""
    if term.shape == total.shape:
        return total + term
    columns = lax.dynamic_slice_in_dim(total, start, term.shape[-1], axis=-1)
    return lax.dynamic_update_slice_in_dim(total, columns + term, start, axis=-1)


def _results(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> list[ShapeDtypeStruct]:
    shapes = (*query.shape[:3], value.shape[3]), query.shape[:3], query.shape[:3]
    return [ShapeDtypeStruct(shape, compute_dtype(query.dtype)) for shape in shapes]


def _tangents(inputs: Any, results: Any, tangents: Any, **keywords: Any) -> Sequence[Array]:
    """The shift counts as a constant, so the other term has the log-sum-exp's whole derivative."""
    of_floats = (getattr(Inputs(*tangents), name) for name in FLOATS)
    return _derivative(*inputs, *results, *of_floats, **keywords)


def _tangent_reference(*operands: Any, plan: Plan) -> Sequence[Array]:
    tangents = Inputs(**dict(zip(FLOATS, operands[_SAVED:], strict=True)))
    return tangents_of(functools.partial(_forward, plan=plan), operands[:_INPUTS], tangents)[:2]


def _gradients(
    saved: Any, cotangents: Any, wanted: Any, *, plan: Plan, batch_rank: int, **_: Any
) -> Sequence[Any]:
    d_out, d_log_total = cotangents
    operands = *saved, d_out, jnp.zeros_like(saved[-1]) if d_log_total is None else d_log_total
    leaves, tree = jax.tree.flatten(operands)
    with_bias = wanted[FLOATS.index("bias")] is not None

    def unbatched(*leaves: Array) -> dict[str, Array]:
        return _backward(plan, with_bias, *jax.tree.unflatten(tree, leaves))

    gradients = over_batch(unbatched, batch_rank)(*leaves)
    return [gradients.get(name) for name in FLOATS]


class _RingOp(Op):
    """It has no kernel of its own. Its blocks choose theirs."""

    def _lower(
        self, platform: str | None, ctx: Any, *operands: Any, **params: Any
    ) -> Sequence[Any]:
        return self._lower_reference(platform, ctx, *operands, **params)


_ring = _RingOp(
    "ring_attention",
    results=_results,
    reference=_forward,
    tangents=_tangents,
    product=Product.BATCHED,
    checkpoint_name=CHECKPOINT_NAME,
)
_derivative = Derivative(
    "ring_attention_tangent",
    results=lambda *operands, **_: _results(*operands)[:2],
    reference=_tangent_reference,
    saved=_SAVED,
    gradients=_gradients,
)
