"""Attention as a program spelled it, by our kernels or cuDNN's."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._attention.dot_product import dot_product_attention
from jaxops._floats import wide_dtype
from jaxops._patterns.rules import peak


class Band(NamedTuple):
    """A constant mask: a query sees the keys whose place less its own is within these."""

    least: int | None
    most: int


class Textbook(NamedTuple):
    """Its functions take a query, a key, a value, a bias or None, and any masks.

    A mask is true where a key is seen, or with ``hides`` where it is not.
    """

    dtype: Any
    scale: float
    softcap: float | None
    band: Band | None
    fill: float
    """The score of a hidden key."""
    hides: bool
    may_be_blind: bool
    """Whether a query may see no key."""

    def is_safe(
        self, query: Array, key: Array, value: Array, bias: Array | None, *masks: Array
    ) -> Array:
        """Whether all is finite, and a hidden key's weight is zero."""
        limit = min(-self.fill / 4, 1e30)
        safe = peak(query) * peak(key) * (query.shape[-1] * abs(self.scale)) < limit
        if bias is not None and (self.band or masks):
            safe &= jnp.min(bias) > self.fill / 4
        return safe & jnp.isfinite(peak(value))

    def by_kernel(
        self, query: Array, key: Array, value: Array, bias: Array | None, *masks: Array
    ) -> Sequence[Array]:
        query, key, value = (x.astype(self.dtype) for x in (query, key, value))
        options: dict[str, Any] = {"scale": self.scale, "softcap": self.softcap}
        if self.band:
            least, most = self.band
            window = None if least is None else (most - least, 0)
            options |= {"is_causal": True, "query_offset": most, "local_window_size": window}
        seen = [~x if self.hides else x for x in masks]
        out, log_sum_exp = dot_product_attention(
            query,
            key,
            value,
            bias,
            functools.reduce(jnp.logical_and, seen) if seen else None,
            return_residual=True,
            implementation="native",
            **options,
        )
        if not self.may_be_blind:
            return [out]
        # Equal scores weigh all values alike, and infinite ones give NaN.
        mean = jnp.mean(value, axis=1, keepdims=True, dtype=wide_dtype(self.dtype))
        mean = jnp.repeat(mean, query.shape[2] // key.shape[2], axis=2).astype(self.dtype)
        blind = mean if math.isfinite(self.fill) else jnp.nan
        return [jnp.where(jnp.isneginf(log_sum_exp)[..., None], blind, out)]

    def by_cudnn(self, query: Array, key: Array, value: Array, bias: None) -> Sequence[Array]:
        """cuDNN lacks forward mode, most of ``vmap`` and a CPU, so our kernel serves for those."""

        def ours(*operands: Array) -> Array:
            return self.by_kernel(*operands, None)[0]  # type: ignore[arg-type]

        theirs = functools.partial(
            jax.nn.dot_product_attention,
            scale=self.scale,
            is_causal=bool(self.band),
            implementation="cudnn",
        )
        mapped = jax.custom_batching.custom_vmap(
            lambda *operands: lax.platform_dependent(*operands, cuda=theirs, default=ours)
        )
        mapped.def_vmap(
            lambda _, is_mapped, *xs: (
                jax.vmap(ours, [0 if x else None for x in is_mapped])(*xs),
                True,
            )
        )
        run = jax.custom_jvp(lambda *operands: mapped(*operands))
        run.defjvp(lambda operands, tangents: jax.jvp(ours, operands, tangents))
        return [run(*(x.astype(self.dtype) for x in (query, key, value)))]
