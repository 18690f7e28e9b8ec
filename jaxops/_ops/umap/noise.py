"""Random numbers that are hashes of an index, as in cuda/ops/umap/noise.h."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.integers import scramble


@jax.jit
def seed_of(key: Array) -> Array:
    """The seed of all of a fit's random numbers."""
    return _mix(jax.random.key_data(key))[0]


def seed_of_integer(number: np.uint32) -> np.uint32:
    """``seed_of(jax.random.key(number))``, without compiling a program."""
    return _mix(np.array([0, number], np.uint32))[0]


def _mix(words: Any) -> Any:
    return scramble(scramble(~words[:1]) + words[-1:])


def noise(seed: Array, shape: tuple[int, ...]) -> Array:
    """A float32 matrix that is uniform in [-1, 1)."""
    rows, columns = (lax.broadcasted_iota(jnp.uint32, shape, axis) for axis in (0, 1))
    return (scramble(scramble(seed + columns) + rows) >> 8).astype(jnp.float32) / 2**23 - 1


def below(count: Array | int, bits: Array) -> Array:
    """Maps uniform 32-bit numbers to uniform indices below ``count``."""
    # The upper half of a 64-bit product. lax.mulhi fails to compile for several devices.
    a, b = bits, jnp.asarray(count).astype(jnp.uint32)
    a_high, a_low, b_high, b_low = a >> 16, a & 0xFFFF, b >> 16, b & 0xFFFF
    middle = a_high * b_low + (a_low * b_low >> 16)
    carry = (middle & 0xFFFF) + a_low * b_high >> 16
    return (a_high * b_high + (middle >> 16) + carry).astype(jnp.int32)
