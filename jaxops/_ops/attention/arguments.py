"""The argument checks that ``dot_product_attention`` and ``cached_attention`` share."""

import math
import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core import native
from jaxops._core.checks import Checks
from jaxops._core.floats import compute_dtype, converted
from jaxops._core.integers import saturated
from jaxops._ops.attention.dropout import SharedMask
from jaxops._ops.attention.reference import NO_LIMIT, zero_past

MAX_TOKENS: int = native.CONSTANTS["attention"]["max_tokens"]
"""The limit per row, so that the sum of two positions fits an int32."""


class Window(NamedTuple):
    """The sliding window. ``traced`` is a (2,) int32 array that replaces the static sides."""

    left: int
    right: int
    traced: Array | None


class AttentionChecks(Checks):
    def heads(self, name: str, value: Any, layout: str = "batch, tokens, heads, dims") -> Array:
        x = self.floats(name, value)
        if x.ndim != 4:
            raise self.value_error(
                f"{name} must have four dimensions, got shape {x.shape}; reshape it to ({layout})"
            )
        self.tokens(name, x.shape[1])
        return x

    def tokens(self, name: str, count: int) -> None:
        if count > MAX_TOKENS:
            raise self.value_error(
                f"{name} has {count} tokens in a row, above the limit of {MAX_TOKENS}; "
                "use shorter rows"
            )

    def shaped(self, name: str, x: Array, wanted: tuple[int | None, ...], like: str) -> None:
        """Checks a shape. None matches any extent, and ``like`` names the source of the others."""
        if x.ndim != len(wanted) or any(
            n not in (extent, None) for extent, n in zip(x.shape, wanted, strict=True)
        ):
            shape = str(wanted).replace("None", "any")
            raise self.value_error(
                f"{name} has shape {x.shape}; to match {like}, give it the shape {shape}"
            )

    def heads_match(self, query: Array, key: Array, value: Array) -> None:
        rows, _, heads, dims = query.shape
        self.shaped("key", key, (rows, None, None, dims), f"query of shape {query.shape}")
        self.shaped("value", value, (*key.shape[:3], None), f"key of shape {key.shape}")
        key_heads = key.shape[2]
        if heads % key_heads if key_heads else heads:
            raise self.value_error(
                f"query has {heads} heads and key has {key_heads}; give query a multiple of "
                "key's heads, in the layout (batch, tokens, heads, dims)"
            )

    def per_row(self, name: str, value: Any, rows: int) -> Array | None:
        """Returns an int32 for each row. A scalar applies to all rows."""
        if value is None:
            return None
        x = self.indices(name, value)
        if x.ndim:
            self.has_shape(name, x, (rows,), "give one integer for each row")
        return jnp.broadcast_to(saturated(x), (rows,))

    def scale(self, value: Any, query: Array) -> tuple[float, Array | None]:
        """Returns the kernels' static scale, and a factor for the query if given a JAX array."""
        if value is None:
            return 1 / math.sqrt(max(query.shape[-1], 1)), None
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            x = self.numbers("scale", value)
            if x.ndim:
                raise self.value_error(
                    f"scale must be a scalar, got shape {x.shape}; multiply query by it instead"
                )
            if isinstance(value, jax.Array):
                return 1.0, x
        if not math.isfinite(value):
            raise self.value_error(f"scale must be finite, got {value}")
        return self.fits("scale", float(value), compute_dtype(query.dtype)), None

    def softcap(self, value: Any, query: Array) -> float:
        """Returns the softcap for the kernels, which take 0 to mean none."""
        if value is None:
            return 0.0
        cap = self.real("softcap", value, positive=True)
        return self.fits("softcap", cap, compute_dtype(query.dtype))

    def float_dtype(self, value: Any, remedy: str = "use bfloat16") -> np.dtype[Any]:
        dtype = self.dtype("dtype", value)
        if not jnp.issubdtype(dtype, jnp.floating):
            raise self.type_error(f"dtype must be floating, got {dtype}; {remedy}")
        if jnp.finfo(dtype).bits < 8:
            raise self.type_error(f"dtype must have 8 bits or more, got {dtype}; {remedy}")
        return dtype

    def window(self, value: Any, is_causal: bool = False) -> Window:
        """The sides are static unless one is a JAX array."""
        if value is None:
            return Window(NO_LIMIT, 0 if is_causal else NO_LIMIT, None)
        left, right = self._window_sides(value)
        if isinstance(left, int) and isinstance(right, int):
            return Window(left, 0 if is_causal else right, None)
        traced = jnp.stack(
            [jnp.int32(left), jnp.int32(jnp.minimum(right, 0) if is_causal else right)]
        )
        return Window(NO_LIMIT, 0 if is_causal else NO_LIMIT, traced)

    def cache_window(self, value: Any) -> Window:
        """Keeps only the left side. The kernels find a cache's new tokens by a right side of 0."""
        return self.window(None if value is None else (self._window_sides(value)[0], 0), True)

    def _window_sides(self, value: Any) -> list[int | Array]:
        sides = value if isinstance(value, tuple | list) or np.ndim(value) else (value, value)
        if len(sides) != 2:
            raise self.value_error(
                f"local_window_size must be an int or a pair, got {value!r}; pass (left, right)"
            )
        return list(map(self._window_side, sides))

    def _window_side(self, value: Any) -> int | Array:
        if not isinstance(value, jax.Array):
            remedy = "for no limit on a side, pass 2**31 - 1"
            if value is None:
                raise self.type_error(f"local_window_size must hold integers, got None; {remedy}")
            if isinstance(value, numbers.Integral) and value < 0:
                raise self.value_error(
                    f"local_window_size must be at least 0, got {value}; {remedy}"
                )
            return self.integer("local_window_size", value, 0)
        side = self.indices("local_window_size", value)
        self.has_shape(
            "a side of local_window_size", side, (), "use jax.vmap for a window for each row"
        )
        return saturated(side)

    def sinks(self, value: Any, query: Array) -> Array | None:
        if value is None:
            return None
        x = self.numbers("sinks", value)
        self.has_shape("sinks", x, query.shape[-2:-1], "give one logit for each query head")
        return sinks_for(query, x)

    def dropout_rate(self, value: Any) -> float:
        rate = self.real("dropout_rate", value)
        if rate >= 1:
            raise self.value_error(
                f"dropout_rate must be below 1, got {value}; pass the share of weights to drop"
            )
        return rate

    def dropout_key(self, value: Any, rate: float) -> Array | SharedMask | None:
        """Returns one typed key, or None if the rate is 0."""
        if isinstance(value, SharedMask):
            key: Any = self.dropout_key(value.key, rate)
            return None if key is None else SharedMask(key)
        if value is None:
            if rate:
                raise self.value_error(
                    f"dropout_rate={rate} needs a dropout_key; pass a new jax.random.key at each "
                    "step, or set the rate to 0"
                )
            return None
        key = self.random_key("dropout_key", value)
        return key if rate else None


def scaled(query: Array, lengths: Array | None, factor: Array | None) -> Array:
    """Multiplies the query by a traced scale, if there is one."""
    if factor is None:
        return query
    compute = compute_dtype(query.dtype)
    # The padding is zeroed first, because a NaN there would reach the factor's gradient.
    product = converted(zero_past(lengths, query), compute) * converted(factor, compute)
    return converted(product, query.dtype)


def sinks_for(query: Array, sinks: Array) -> Array:
    """The kernels read sinks in the query's dtype or in the compute dtype."""
    return sinks if sinks.dtype == query.dtype else converted(sinks, compute_dtype(query.dtype))
