"""Helpers for the batch dimensions of an op's operands, and for explicit sharding.

A *spec* is a ``PartitionSpec`` as a plain sequence: the mesh axes that shard each dimension.
"""

import contextlib
import functools
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

_STEP_ELEMENTS = 1 << 24
"""The most elements that one step of ``map_rows`` may hold."""


def replicated(x: Array, batch_rank: int = 0) -> Array:
    """Replicates ``x`` along all but the batch dimensions, if it is explicitly sharded."""
    aval = jax.typeof(x)
    if not any(aval.sharding.spec[batch_rank:]):
        return x
    return jax.sharding.reshard(x, batch_sharding(aval, batch_rank, x.ndim - batch_rank))


def in_mesh_of(*operands: Any) -> contextlib.AbstractContextManager[Any]:
    """Makes the operands' explicit mesh current, unless a mesh is current already.

    Without one, JAX cannot ``vmap`` newly created arrays along an explicitly sharded axis.
    """
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(operands))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None or not jax.sharding.get_abstract_mesh().empty:
        return contextlib.nullcontext()
    return jax.sharding.use_abstract_mesh(mesh)


def look_up(table: Array, indices: Array) -> Array:
    """``table[indices]``, even if only the indices are mapped along an explicit mesh axis."""
    sharding = jax.typeof(indices).sharding
    return table.at[indices].get(out_sharding=sharding if sharding.mesh.explicit_axes else None)


def spec_of(x: Array) -> tuple[Any, ...]:
    """The spec of ``x``, with one entry for each dimension."""
    spec = tuple(jax.typeof(x).sharding.spec)
    return spec + (None,) * (x.ndim - len(spec))


def unless_used(axes: Any, used: Any) -> Any:
    """The spec entry ``axes``, or None if any of its mesh axes also occurs in ``used``."""
    return axes if set(jax.tree.leaves(axes)).isdisjoint(jax.tree.leaves(used)) else None


def call_sharded(spec: Sequence[Any], function: Callable[..., Array], *operands: Any) -> Array:
    """Calls ``function`` under XLA's SPMD partitioner, and shards its result by ``spec``.

    If no operand is explicitly sharded, this is a plain call.
    """
    return call_sharded_many([spec], lambda *xs: [function(*xs)], *operands)[0]


def call_sharded_many(
    specs: Sequence[Sequence[Any]], function: Callable[..., Sequence[Array]], *operands: Any
) -> Sequence[Array]:
    """Like ``call_sharded``, for a function with several results."""
    sharding = _first_sharded(jax.typeof(x).sharding for x in jax.tree.leaves(operands))
    if sharding is None:
        return function(*operands)
    wanted = [sharding.update(spec=PartitionSpec(*spec)) for spec in specs]
    if sharding.mesh.manual_axes:
        # JAX cannot differentiate auto_axes inside shard_map, so the operands are gathered.
        return jax.sharding.reshard(list(function(*jax.tree.map(replicated, operands))), wanted)
    return _partitioned_by_xla(lambda *xs: list(function(*xs)), wanted)(*operands)


def _first_sharded(shardings: Iterable[Any]) -> Any:
    return next((sharding for sharding in shardings if any(sharding.spec)), None)


def _partitioned_by_xla(function: Callable[..., Any], shardings: Any) -> Callable[..., Any]:
    axes = jax.tree.leaves(shardings)[0].mesh.explicit_axes
    return jax.sharding.auto_axes(function, axes=axes, out_sharding=shardings)


def batch_sharding(aval: Any, batch_rank: int, core_rank: int) -> Any:
    """Shards the batch dimensions as ``aval`` does, and replicates ``core_rank`` further ones."""
    spec = PartitionSpec(*aval.sharding.spec[:batch_rank], *[None] * core_rank)
    return aval.sharding.update(spec=spec)


def batch_shape(arrays: Sequence[Any], rank: int) -> tuple[int, ...]:
    return jnp.broadcast_shapes(*(x.shape[:rank] for x in arrays))


def broadcast_batch(operands: Sequence[Array], rank: int, aliases: Container[int]) -> list[Array]:
    """Gives each operand the whole batch, with one sharding, unless the batch can share it.

    A shared operand has size 1 in every batch dimension. That excludes operands that nested
    ``vmap`` calls map only in part, and those in ``aliases``, which are updated in place.
    """
    batch, sharding = batch_shape(operands, rank), _explicit_batch_sharding(operands, rank)

    def broadcast(x: Array, shareable: bool) -> Array:
        if x.shape[:rank] != batch:
            if shareable and x.shape[:rank] == (1,) * rank:
                return x
            x = jnp.broadcast_to(x, batch + x.shape[rank:])
        if sharding is None or spec_of(x)[:rank] == tuple(sharding.spec):
            return x
        return jax.sharding.reshard(x, sharding)

    return [broadcast(x, i not in aliases) for i, x in enumerate(operands)]


def _explicit_batch_sharding(arrays: Sequence[Array], rank: int) -> Any:
    """The sharding of the batch dimensions, if they are explicitly sharded."""
    return _first_sharded(batch_sharding(jax.typeof(x), rank, 0) for x in arrays)


def match_varying_axes(operands: Sequence[Array]) -> list[Array]:
    """Under ``shard_map``, makes each operand vary over every mesh axis that any does."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in operands]
    union = frozenset().union(*varying)
    return [
        lax.pcast(x, tuple(union - axes), to="varying") if axes != union else x
        for x, axes in zip(operands, varying, strict=True)
    ]


def over_batch(function: Callable[..., Any], rank: int) -> Callable[..., Any]:
    """Applies ``vmap`` over ``rank`` batch dimensions, and keeps their sharding."""

    def mapped(depth: int, *arrays: Array) -> Any:
        if depth == 0:
            return function(*arrays)
        (size,) = batch_shape(arrays, 1)
        axes = [0 if len(x) == size else None for x in arrays]
        inputs = [x if axis == 0 else x[0] for x, axis in zip(arrays, axes, strict=True)]
        return jax.vmap(functools.partial(mapped, depth - 1), axes)(*inputs)

    def call(*arrays: Array) -> Any:
        sharding = _explicit_batch_sharding(arrays, rank)
        if sharding is None:
            return mapped(rank, *arrays)
        # With explicit axes, every gather in a reference would have to state its output sharding.
        return _partitioned_by_xla(functools.partial(mapped, rank), sharding)(*arrays)

    return call


def map_rows(function: Callable[..., Any], *arrays: Any, row_elements: int) -> Any:
    """``vmap`` over blocks of rows, so that memory stays bounded, including in derivatives."""
    rows = len(jax.tree.leaves(arrays)[0])
    step = max(_STEP_ELEMENTS // max(row_elements, 1), 1)
    if rows <= step:
        return jax.vmap(function)(*arrays)
    # checkify's test of a gather adds constants, which a jit can hold and a checkpoint cannot.
    for_row = jax.checkpoint(jax.jit(lambda row: function(*row)))
    return lax.map(for_row, arrays, batch_size=step)
