"""Masks, neighbours and slices in one jitted loop over a stream of points.

Each step drops a batch's faulty readings, scores the rest by the distance to their k-th
neighbour, and appends the scores to a ring buffer. How many points remain differs from step to
step, and only the device ever knows it.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxops as jo


class Ring(NamedTuple):
    records: Array
    """(capacity, 2): a point's number in the stream, and its score."""
    written: Array
    """How many records were ever appended. The next goes to ``written % capacity``."""


def append(ring: Ring, records: Array, count: Array) -> Ring:
    """Appends the first ``count`` records. All of them together must fit in the ring."""
    capacity, places = len(ring.records), jnp.arange(len(records))
    head = ring.written % capacity
    # The padding after the records must not erase anything, so it repeats what is there.
    old = jo.take(ring.records, (head + places) % capacity)
    records = jo.masked_fill(records, (places >= count)[:, None], old)
    # This write drops what runs over the end. The second starts one lap earlier, counted from the
    # end, so all that it keeps is that part.
    stored = jo.slice_assign(ring.records, records, head)
    stored = jo.slice_assign(stored, records, head - 2 * capacity)
    return Ring(stored, ring.written + count)


@partial(jax.jit, static_argnames="k", donate_argnames="ring")
def score_stream(ring: Ring, batches: Array, sound: Array, k: int) -> Ring:
    """``batches`` is (steps, points, dimensions), and ``sound`` says which points to keep."""
    steps, size = sound.shape

    def step(ring: Ring, inputs: tuple[Array, Array, Array]) -> tuple[Ring, None]:
        batch, keep, numbers = inputs
        points, count = jo.masked_select(batch, keep, axis=0)
        scores = jo.knn(points, k, where=jnp.arange(size) < count).distances[:, -1]
        records = jnp.stack([jo.masked_select(numbers, keep).values, scores], axis=1)
        return append(ring, records, count), None

    numbers = jnp.arange(steps * size, dtype=jnp.float32).reshape(steps, size)
    return lax.scan(step, ring, (batches, sound, numbers))[0]


def main() -> None:
    steps, size, capacity = 20, 500, 2000
    rng = np.random.default_rng(0)
    batches, sound = (
        rng.normal(size=(steps, size, 8)).astype(np.float32),
        rng.random((steps, size)) < 0.9,
    )
    # Two points lie far out, and the farther one is known to be faulty.
    batches[18, 7], sound[18, 7] = 6, True
    batches[19, 3], sound[19, 3] = 50, False

    empty = Ring(jnp.full((capacity, 2), jnp.nan), jnp.int32(0))
    ring = score_stream(empty, jnp.asarray(batches), jnp.asarray(sound), k=5)
    print(
        f"Scored {ring.written:,} of {sound.size:,} points. The loneliest of the last {capacity:,}:"
    )
    for number, score in jo.take(ring.records, jo.top_k(ring.records[:, 1], 3).indices).tolist():
        print(f"  point {number:.0f}, at {score:.2f} from its 5th neighbour")


if __name__ == "__main__":
    main()
