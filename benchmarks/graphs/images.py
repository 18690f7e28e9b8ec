"""Makes any number of rows from Fashion-MNIST, block by block on the device.

A smaller set is the start of a larger one, once both fill a block.
"""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks import data

BLOCK_ROWS = 50_000
COMPONENTS = 50


def originals(source: str, rows: int) -> Iterator[Array]:
    """The images themselves, with pixels from 0 to 1."""
    yield jax.device_put(data.load(source).points[:rows] / 255)


@jax.jit(static_argnums=2)
def _warped_block(images: Array, number: int, rows: int) -> Array:
    choice, amount = jax.random.split(jax.random.key(number))
    chosen = images[jax.random.randint(choice, (rows,), 0, len(images))].reshape(rows, 28, 28)
    return jax.vmap(data.warp)(chosen, jax.random.uniform(amount, (rows, 4), minval=-1))


def warped(source: str, rows: int) -> Iterator[Array]:
    """Images that are drawn, turned, scaled and shifted at random."""
    images = jax.device_put(data.load(source).points / 255)
    for number, start in enumerate(range(0, rows, BLOCK_ROWS)):
        yield _warped_block(images, number, min(rows, BLOCK_ROWS))[: rows - start]


@jax.jit
def _project(block: Array, mean: Array, axes: Array) -> Array:
    return jnp.dot(block - mean, axes, precision="highest")


def components(source: str, rows: int) -> Iterator[Array]:
    """The principal components of warped images, which resemble single-cell data."""
    basis = None
    for block in warped(source, rows):
        if basis is None:
            # NumPy is done before the device's solver would have loaded.
            first = np.asarray(block)
            axes = np.linalg.eigh(np.cov(first.T, dtype=np.float32))[1][:, ::-1][:, :COMPONENTS]
            basis = jax.device_put((first.mean(axis=0), axes))
        yield _project(block, *basis)
