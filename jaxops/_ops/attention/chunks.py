"""Moves chunks of tokens among the devices of a ring, inside ``shard_map``.

Under a causal mask, late queries have more work than early ones. So each of the P devices' shards
is cut into two chunks, and device i is dealt chunks i and 2P - 1 - i (zigzag order). Every device
then has the same work in every step. One of its chunks has an even number and the other an odd one,
so dealing takes two permutations.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.integers import ceil_div


class Ring(NamedTuple):
    """The devices that split the tokens. They are numbered in the order of their tokens."""

    axes: tuple[str, ...]
    """The mesh axes, from major to minor."""
    mesh_shape: tuple[tuple[str, int], ...]
    chunks: int
    """The number on each device: 2 in zigzag order, or 1 if tokens stay where they are."""

    @property
    def size(self) -> int:
        return math.prod(n for axis, n in self.mesh_shape if axis in self.axes)

    def send(self, x: Any, targets: Sequence[int]) -> Any:
        """Device i sends ``x`` to device ``targets[i]``."""
        # ppermute numbers the devices with the axes in the mesh's order.
        shape = {axis: n for axis, n in self.mesh_shape if axis in self.axes}
        order = [list(shape).index(axis) for axis in self.axes]
        numbers = np.arange(self.size).reshape(list(shape.values())).transpose(order).ravel()
        pairs = [(int(numbers[i]), int(numbers[j])) for i, j in enumerate(targets)]
        return lax.ppermute(x, tuple(shape), pairs)

    def pass_on(self, x: Any) -> Any:
        return self.send(x, [(i + 1) % self.size for i in range(self.size)])


class Chunks(NamedTuple):
    """The chunks of the queries, or of the keys."""

    ring: Ring
    tokens: int
    """The number in each device's shard."""

    @property
    def size(self) -> int:
        return ceil_div(self.tokens, self.ring.chunks)

    @property
    def padding(self) -> int:
        return self.size * self.ring.chunks - self.tokens

    def bounds(self) -> tuple[Array, Array]:
        """The positions at which this device's chunks start, and end without their padding."""
        shards = np.stack([np.argsort(self._holders(i)) for i in range(self.ring.chunks)], axis=1)
        starts = shards * self.tokens + np.arange(self.ring.chunks) * self.size
        ends = np.minimum(starts + self.size, (shards + 1) * self.tokens)
        device = lax.axis_index(self.ring.axes)
        return jnp.asarray(starts, jnp.int32)[device], jnp.asarray(ends, jnp.int32)[device]

    def deal(self, shard: Any, axis: int = 1) -> Any:
        """Trades a shard for this device's chunks, which are stacked on a new first axis."""
        if shard is None:
            return None
        if self.ring.chunks == 1:
            return shard[None]
        widths = [(0, self.padding * (i == axis)) for i in range(shard.ndim)]
        halves = jnp.split(jnp.pad(shard, widths), 2, axis)
        return jnp.stack([self.ring.send(x, self._holders(i)) for i, x in enumerate(halves)])

    def collect(self, chunks: Array, axis: int = 1) -> Array:
        """The inverse of ``deal``."""
        if self.ring.chunks == 1:
            return chunks[0]
        halves = [self.ring.send(chunks[i], np.argsort(self._holders(i)).tolist()) for i in (0, 1)]
        return lax.slice_in_dim(jnp.concatenate(halves, axis), 0, self.tokens, axis=axis)

    def _holders(self, index: int) -> list[int]:
        """For each shard, the device that is dealt its chunk ``index``."""
        count = self.ring.chunks * self.ring.size
        numbers = range(index, count, self.ring.chunks)
        return [min(i, 2 * self.ring.size - 1 - i) for i in numbers]
