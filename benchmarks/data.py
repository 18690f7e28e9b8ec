"""Generates the benchmarks' inputs on the device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.ndimage import map_coordinates
from jax.typing import DTypeLike

from examples import datasets

load = functools.cache(datasets.load)


def normal(*shape: int) -> Array:
    return jax.random.normal(jax.random.key(shape[0]), shape)


@functools.partial(jax.jit, static_argnums=(1, 2))
def independent_normal(seed: int, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Samples in float32 and then casts, because sampling in bfloat16 gives only 128 values."""
    return jax.random.normal(jax.random.key(seed), shape).astype(dtype)


def clusters(rows: int, dims: int) -> tuple[Array, Array]:
    """Returns points and labels for 100 unit Gaussians, whose centres have standard deviation 3."""
    labels = jax.random.randint(jax.random.key(1), (rows,), 0, 100)
    return 3 * normal(100, dims)[labels] + normal(rows, dims), labels


def warp(image: Array, amounts: Array) -> Array:
    """Turns, scales and shifts a 28 x 28 image by four amounts from -1 to 1, and flattens it."""
    turn, scale, down, right = amounts
    offsets = jnp.mgrid[:28, :28].reshape(2, -1) - 13.5
    grid = offsets[0] + 1j * offsets[1]
    at = grid * jnp.exp(0.26j * turn) * (1 + scale / 10) + 2 * (down + 1j * right)
    return map_coordinates(image, [at.real + 13.5, at.imag + 13.5], order=1)


def warped_components(source: str, rows: int) -> tuple[Array, Array]:
    """Returns points and labels for Fashion-MNIST's images, each turned, scaled and shifted.

    The points are their 50 principal components, which resemble single-cell data.
    """
    _, pixels, names = load(source)
    assert names is not None
    images = jnp.asarray(pixels, jnp.float32).reshape(-1, 28, 28)
    axes = jnp.linalg.eigh(jnp.cov(images.reshape(len(images), -1).T))[1][:, -50:]

    def project(drawn: tuple[Array, Array]) -> Array:
        return jnp.dot(warp(images[drawn[0]], drawn[1]), axes, precision="highest")

    chosen = jax.random.randint(jax.random.key(1), (rows,), 0, len(images))
    drawn = chosen, jax.random.uniform(jax.random.key(2), (rows, 4), minval=-1)
    points = jax.lax.map(project, drawn, batch_size=50_000)
    return points, jnp.asarray(np.unique(names, return_inverse=True)[1])[chosen]


def plane(rows: int) -> Array:
    """Points on a tilted plane in three dimensions."""
    return jnp.dot(normal(rows, 2), normal(2, 3), precision="highest")


def sorted_clusters(rows: int, dims: int) -> Array:
    x, labels = clusters(rows, dims)
    return x[jnp.argsort(labels)]
