"""Shards the rows of a matrix across devices. Each device holds a range of rows, its *shard*."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxops._core.batches import look_up, replicated, spec_of
from jaxops._core.checks import Checks
from jaxops._core.integers import index_dtype, round_up

AxisName = str | tuple[str, ...]


class RowSharding(NamedTuple):
    """The mesh axes along which rows are sharded."""

    mesh: Mesh | AbstractMesh
    axes: tuple[str, ...]
    is_named: bool
    """Whether the caller named the mesh or the axes. If not, an operand's sharding gave them."""

    @property
    def size(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    @property
    def is_manual(self) -> bool:
        """Whether the caller's ``shard_map`` has already sharded the rows."""
        return self.axes[0] in self.mesh.manual_axes

    @property
    def spec(self) -> PartitionSpec:
        return PartitionSpec(self.axes)

    def global_rows(self, rows: int) -> int:
        """The row count of all shards together, with padding, for an operand of ``rows`` rows."""
        return rows * self.size if self.is_manual else round_up(rows, self.size)

    def shard(self, x: Any) -> Array:
        """Pads ``x`` with NaN or False so that it divides evenly, and shards it."""
        if missing := self.global_rows(len(x)) - len(x):
            widths = [(0, missing)] + [(0, 0)] * (x.ndim - 1)
            fill = False if x.dtype == np.bool_ else np.nan
            if isinstance(x, np.ndarray):
                x = np.pad(x, widths, constant_values=fill)
            else:
                x = jnp.pad(replicated(x), widths, constant_values=fill)
        return self._reshard(x, self.spec)

    def shard_before_jit(self, x: Any) -> Any:
        """Shards ``x`` before ``jit``, which would replicate an unevenly divided array.

        An ``AbstractMesh`` has no devices to send to, so ``x`` is then returned as it is.
        """
        return self.shard(x) if isinstance(self.mesh, Mesh) else x

    def move_to_mesh(self, operands: Any) -> Any:
        """Replicates on the mesh any array committed to other devices, as ``jit`` would raise."""

        def move(x: Any) -> Any:
            is_concrete = isinstance(x, Array) and not isinstance(x, jax.core.Tracer)
            if not (is_concrete and x.committed and isinstance(self.mesh, Mesh)):
                return x
            is_on_mesh = x.devices() == {*self.mesh.devices.flat}
            return x if is_on_mesh else self._reshard(x, PartitionSpec())

        return jax.tree.map(move, operands)

    def unshard(self, x: Array, rows: int) -> Array:
        """The inverse of ``shard``: all-gathers ``x`` and removes its padding."""
        return self._reshard(x, PartitionSpec())[:rows]

    def map(self, body: Any, operands: Sequence[Array | None], are_sharded: Sequence[bool]) -> Any:
        """Runs ``body`` under ``shard_map``. Each operand is sharded by rows, or replicated."""
        specs = tuple(self.spec if is_sharded else PartitionSpec() for is_sharded in are_sharded)
        sharded = [
            x if x is None else self.shard(x) if is_sharded else self._reshard(x, PartitionSpec())
            for x, is_sharded in zip(operands, are_sharded, strict=True)
        ]

        # jax 0.11.2 crashes on an empty operand of shard_map, so each device makes its own.
        def run(*shards: Array | None) -> Any:
            return body(*map(or_empty, shards, sharded, are_sharded))

        def or_empty(shard: Array | None, x: Array | None, is_sharded: bool) -> Array | None:
            if x is None or x.size:
                return shard
            return jnp.zeros((len(x) // (self.size if is_sharded else 1), *x.shape[1:]), x.dtype)

        return jax.shard_map(
            run,
            mesh=self.mesh,
            in_specs=specs,
            out_specs=self.spec,
            axis_names=free_axes(self.mesh),
        )(*jax.tree.map(lambda x: x if x.size else None, sharded))

    def first_row(self, shard_rows: int) -> Array:
        """Inside ``map``: the global index of this device's first row."""
        dtype = index_dtype(self.size * shard_rows)
        return lax.axis_index(self.axes).astype(dtype) * shard_rows

    def gather(self, shard: Array, wanted: Array) -> Array:
        """Inside ``map``: the rows at the global indices ``wanted``, which every device passes."""
        offsets = wanted - self.first_row(len(shard))
        is_here = ((offsets >= 0) & (offsets < len(shard)))[:, None]
        rows = look_up(shard, jnp.clip(offsets, 0, len(shard) - 1))
        return lax.psum(jnp.where(is_here, rows, 0), self.axes)

    def _reshard(self, x: Any, spec: PartitionSpec) -> Array:
        sharding = NamedSharding(self.mesh, spec)
        if isinstance(self.mesh, Mesh) and not isinstance(x, jax.core.Tracer):
            return _put(x, sharding)
        is_explicit = self.axes[0] in self.mesh.explicit_axes
        return (jax.sharding.reshard if is_explicit else lax.with_sharding_constraint)(x, sharding)


def _put(x: Any, sharding: NamedSharding) -> Array:
    is_local = isinstance(x, np.ndarray) or x.is_fully_addressable
    if sharding.is_fully_addressable or not is_local or isinstance(jnp.zeros(()), jax.core.Tracer):
        return jax.device_put(x, sharding)
    # device_put would gather every process's copy to compare them, and fail on a NaN.
    return jax.make_array_from_callback(x.shape, sharding, np.asarray(x).__getitem__)


def row_axes(x: Any) -> tuple[str, ...]:
    """The explicit mesh axes that shard the rows of ``x``."""
    return tuple(jax.tree.leaves(spec_of(x)[:1])) if isinstance(x, Array) else ()


def free_axes(mesh: Mesh | AbstractMesh) -> set[str]:
    """The mesh axes that no enclosing ``shard_map`` or ``vmap`` uses."""

    def is_free(axis: str) -> bool:
        # JAX has no query for vmap's axes, but shard_map refuses them.
        try:
            probe = jax.shard_map(
                lambda: (), mesh=mesh, in_specs=(), out_specs=(), axis_names={axis}
            )
            jax.eval_shape(probe)
        except ValueError:
            return False
        return True

    return {*mesh.auto_axes, *filter(is_free, mesh.explicit_axes)}


def find_row_sharding(
    check: Checks, mesh: Any, axis_name: Any, *operands: Any
) -> RowSharding | None:
    """The sharding that the caller names, or else that of the first operand with sharded rows."""
    if mesh is None and axis_name is None:
        if (x := next(filter(row_axes, operands), None)) is None:
            return None
        sharding = RowSharding(jax.typeof(x).sharding.mesh, row_axes(x), is_named=False)
        return sharding if free_axes(sharding.mesh) >= set(sharding.axes) else None
    current = jax.sharding.get_abstract_mesh()
    if mesh is not None and (not isinstance(mesh, Mesh | AbstractMesh) or mesh.empty):
        raise check.type_error(f"mesh must be a Mesh with axes, got {mesh!r}; use jax.make_mesh")
    if mesh is None and current.empty:
        raise check.value_error(
            f"axis_name={axis_name!r} needs a mesh; pass mesh, or use jax.set_mesh"
        )
    mesh = current if mesh is None else mesh
    named = mesh.axis_names if axis_name is None else axis_name
    axes = tuple(named) if isinstance(named, tuple | list) else (named,)
    if not axes or not all(axis in mesh.axis_names and axes.count(axis) == 1 for axis in axes):
        raise check.value_error(
            f"axis_name must be one or more of the mesh's axes {mesh.axis_names}, each once, "
            f"got {axis_name!r}"
        )
    # Inside shard_map, only the current mesh knows which axes are manual.
    if current.manual_axes and current.shape_tuple == mesh.shape_tuple:
        mesh = current
    if len({mesh.axis_types[mesh.axis_names.index(axis)] for axis in axes}) > 1:
        raise check.value_error(
            f"axis_name={axes} mixes types of axes in {mesh}; name axes of one AxisType"
        )
    sharding = RowSharding(mesh, axes, is_named=True)
    if not sharding.is_manual and not free_axes(mesh) >= set(axes):
        raise check.value_error(
            f"the rows cannot be sharded along {axes}, since vmap's batch is; name another axis"
        )
    return sharding
