"""Shards the operands of ring attention, and runs it under ``shard_map``."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jaxops._core.batches import call_sharded_many, spec_of, unless_used
from jaxops._core.primitive import Implementation
from jaxops._ops.attention.chunks import Ring
from jaxops._ops.attention.primitives import INPUT_AXES
from jaxops._ops.attention.reference import NO_LIMIT, Inputs
from jaxops._ops.attention.ring import Plan, attend_in_ring
from jaxops._ops.attention.sharding import used_kv_heads
from jaxops._ops.distances.row_sharding import RowSharding, free_axes

_AXES = INPUT_AXES.split(",")
_PAIRS = _AXES[Inputs._fields.index("bias")]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def attend_split(
    sharding: RowSharding,
    implementation: Implementation,
    options: tuple[tuple[str, Any], ...],
    inputs: Inputs,
) -> Sequence[Array]:
    """Returns the output and the log-sum-exp. They stay split if the queries divide evenly."""
    mesh = sharding.mesh
    # XLA shards along the remaining Auto axes. The sharding along all others is known here.
    auto = {axis for axis in mesh.auto_axes if mesh.shape[axis] > 1} - {*sharding.axes}
    is_even = dict(options)["right"] == NO_LIMIT and inputs.window is None and inputs.mask is None
    ring = Ring(sharding.axes, mesh.shape_tuple, chunks=1 if is_even else 2)
    run: Callable[[Inputs], Sequence[Array]] = functools.partial(
        attend_in_ring, Plan(ring, options, implementation, bool(auto))
    )
    if sharding.is_manual:
        spec = spec_of(inputs.query)
        return call_sharded_many([(*spec[:3], None), spec[:3]], run, inputs)

    rows, _, heads, _ = (unless_used(x, sharding.axes) for x in spec_of(inputs.query))
    along = {"b": rows, "n": heads, "k": heads, "t": sharding.axes, "s": sharding.axes}
    queries = inputs.query.shape[1]
    sharing, key_heads = tuple(jax.tree.leaves(heads)), inputs.key.shape[2]
    if key_heads % math.prod(mesh.shape[axis] for axis in sharing):
        along["k"], group = None, inputs.query.shape[2] // key_heads
        run = functools.partial(_with_used_kv_heads, run, sharing, group)
    inputs = _with_divisible_tokens(sharding, inputs)
    specs = jax.tree.map(functools.partial(_spec, along), inputs, _present_axes(inputs))
    inputs = jax.tree.map(functools.partial(_resharded, sharding), inputs, specs)
    out_spec, manual = PartitionSpec(rows, sharding.axes, heads), free_axes(mesh) - auto
    results = jax.shard_map(
        run, mesh=mesh, in_specs=(specs,), out_specs=out_spec, axis_names=manual
    )(inputs)
    if inputs.query.shape[1] == queries:
        return results
    return [_gathered(sharding, x, 1)[:, :queries] for x in results]


def _present_axes(inputs: Inputs) -> Any:
    return Inputs._make(None if x is None else axes for x, axes in zip(inputs, _AXES, strict=True))


def _spec(along: dict[str, Any], x: Array, letters: str) -> PartitionSpec:
    if letters != _PAIRS:
        return PartitionSpec(*map(along.get, letters))
    return PartitionSpec(
        *(along[a] if n > 1 else None for a, n in zip("bnt", x.shape, strict=False))
    )


def _resharded(sharding: RowSharding, x: Array, spec: Sequence[Any]) -> Array:
    """Applies the Explicit axes of ``spec``. ``shard_map`` applies the Auto ones."""
    explicit = sharding.mesh.explicit_axes
    if not explicit:
        return x
    kept = [tuple(axis for axis in jax.tree.leaves(axes) if axis in explicit) for axes in spec]
    return jax.sharding.reshard(x, NamedSharding(sharding.mesh, PartitionSpec(*kept)))


def _gathered(sharding: RowSharding, x: Array, axis: int) -> Array:
    return _resharded(sharding, x, [None if i == axis else a for i, a in enumerate(spec_of(x))])


def _with_used_kv_heads(
    run: Callable[[Inputs], Sequence[Array]], sharing: tuple[str, ...], group: int, inputs: Inputs
) -> Sequence[Array]:
    """For KV heads that are replicated, as the devices along ``sharing`` do not divide them."""
    used = used_kv_heads(sharing, inputs.query.shape[2], group)
    return run(inputs._replace(key=inputs.key[:, :, used], value=inputs.value[:, :, used]))


def _with_divisible_tokens(sharding: RowSharding, inputs: Inputs) -> Inputs:
    """Pads the tokens to a multiple of the devices, and ends the rows before the padding."""
    counts = {"t": inputs.query.shape[1], "s": inputs.key.shape[1]}
    missing = {letter: sharding.global_rows(n) - n for letter, n in counts.items()}

    def padded(x: Array, letters: str) -> Array:
        for axis, letter in enumerate(letters):
            if missing.get(letter) and (x.shape[axis] > 1 or letters != _PAIRS):
                widths = [(0, missing[letter] * (i == axis)) for i in range(x.ndim)]
                x = jnp.pad(_gathered(sharding, x, axis), widths)
        return x

    def ended(lengths: Array | None, letter: str) -> Array | None:
        if not missing[letter]:
            return lengths
        if lengths is None:
            return jnp.full(len(inputs.query), counts[letter], jnp.int32)
        return jnp.minimum(lengths, counts[letter])

    return jax.tree.map(padded, inputs, _present_axes(inputs))._replace(
        query_lengths=ended(inputs.query_lengths, "t"), key_lengths=ended(inputs.key_lengths, "s")
    )
