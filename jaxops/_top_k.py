"""The k largest or smallest entries along an axis."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._checks import Checks
from jaxops._integers import index_dtype
from jaxops._primitive import Implementation, Op


class TopK(NamedTuple):
    """The chosen entries, best first, and their places along the axis."""

    values: Array
    indices: Array


def top_k(
    x: ArrayLike,
    k: int,
    *,
    axis: int = -1,
    largest: bool = True,
    implementation: Implementation = None,
) -> TopK:
    """Finds the ``k`` largest entries along ``axis``, or the smallest, sorted.

    Ties go to the lower index. As in ``jnp.sort``, NaN is greatest and the two zeros are equal.
    The values are differentiable.

    Args:
        x: floats or integers.
        k: from 0 up to the length of the axis.
    """
    check = Checks("top_k")
    check.implementation(implementation)
    x = check.numbers("x", x)
    check.has_axis("x", x)
    axis = check.axis(axis, x.shape)
    length = x.shape[axis]
    k = check.integer(f"k, for an axis of length {length},", k, 0, length)
    check.indexable("the axis", length)
    rows = jnp.moveaxis(x, axis, -1)
    if x.dtype.itemsize == 1 and jnp.issubdtype(x.dtype, jnp.floating):
        # Each 8-bit float spells NaN its own way, and float32 holds them all.
        rows = rows.astype(jnp.float32)
    values, indices = _top_k(
        rows,
        k=k,
        largest=check.flag("largest", largest),
        batch_rank=x.ndim - 1,
        implementation=implementation,
    )
    return TopK(jnp.moveaxis(values.astype(x.dtype), -1, axis), jnp.moveaxis(indices, -1, axis))


def _results(x: jax.ShapeDtypeStruct, *, k: int, largest: bool) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct((k,), dtype) for dtype in (x.dtype, index_dtype(x.shape[0]))]


def leading(x: Array, count: int) -> Array:
    """``x[:count]``, as a gather.

    A slice would inherit a split of ``x`` among devices. Where that leaves uneven parts, XLA
    scatters their padding into the gradient of whatever the slice indexes.
    """
    return x.at[jnp.arange(count)].get(mode="promise_in_bounds") if count else x[:0]


def _best(x: Array, largest: bool) -> Array:
    """The first place of a stable sort. ``jnp.argmax`` ranks NaN otherwise."""

    def better(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        high, low = (a[0], b[0]) if largest else (b[0], a[0])
        high_is_nan, low_is_nan = high != high, low != low
        ties = (high == low) | (high_is_nan & low_is_nan)
        wins = jnp.where(ties, a[1] < b[1], (high > low) | high_is_nan)
        return lax.select(wins, a[0], b[0]), lax.select(wins, a[1], b[1])

    if jnp.issubdtype(x.dtype, jnp.floating):
        worst = -np.inf if largest else np.nan
    else:
        worst = jnp.iinfo(x.dtype).min if largest else jnp.iinfo(x.dtype).max
    places = jnp.arange(len(x), dtype=index_dtype(len(x)))
    start = np.array(worst, x.dtype), np.array(jnp.iinfo(places.dtype).max, places.dtype)
    return lax.reduce((x, places), start, better, [0])[1]


def _reference(x: Array, *, k: int, largest: bool) -> list[Array]:
    if k == 1:
        order = _best(x, largest)[None]
    else:
        dtype = index_dtype(len(x))
        order = leading(jnp.argsort(x, stable=True, descending=largest, dtype=dtype), k)
    return [x[order], order]


def _xla_is_faster(platform: str, x: Any, *, k: int, **_: Any) -> bool:
    """A plain reduction needs no lists. XLA spreads it badly over short rows."""
    return platform == "cuda" and k == 1 and x.shape[-1] >= 128 and x.size >= 2**20


def _recompute(results: Sequence[Array], x: Array, **_: int) -> list[Array]:
    return [x.at[results[1]].get(unique_indices=True, mode="promise_in_bounds")]


_top_k = Op(
    "top_k",
    results=_results,
    reference=_reference,
    recompute=_recompute,
    xla_is_faster=_xla_is_faster,
)
