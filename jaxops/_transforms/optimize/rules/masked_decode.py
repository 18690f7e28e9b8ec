"""A decoding step with plain JAX's semantics: write one token to a cache, attend under a mask.

Unlike ``cached_attention``, it reads every slot, so a NaN in a masked slot reaches the result. It
has a native implementation only inside a fused kernel.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core.primitive import Default, Op, from_operands


def _results(query: Any, key: Any, value: Any, keys: Any, values: Any, *_: Any, **__: Any) -> Any:
    return [jax.ShapeDtypeStruct((*query.shape[:3], value.shape[3]), query.dtype), keys, values]


def _reference(
    query: Array,
    key: Array,
    value: Array,
    keys: Array,
    values: Array,
    slots: Array,
    score_overrides: Array,
    *,
    scale: float,
) -> list[Array]:
    rows, _, key_heads, dims = keys.shape
    keys, values = (
        cache.at[jnp.arange(rows), slots].set(new[:, 0], mode="drop", wrap_negative_indices=False)
        for cache, new in [(keys, key), (values, value)]
    )
    grouped = query.reshape(rows, key_heads, -1, dims)
    scores = scale * jnp.einsum("bkgh,bskh->bkgs", grouped, keys, preferred_element_type="float32")
    overrides = score_overrides[:, None, None]
    weights = jax.nn.softmax(jnp.where(jnp.isnan(overrides), scores, scale * overrides))
    out = jnp.einsum("bkgs,bskv->bkgv", weights.astype(values.dtype), values)
    return [out.reshape(*query.shape[:3], -1), keys, values]


masked_decode = Op(
    "masked_decode",
    results=_results,
    reference=_reference,
    recompute=from_operands(_reference),
    default=Default.XLA,
)
"""Takes half-precision arrays as ``cached_attention`` does, followed by two more.

``slots``, of shape (B,), holds the slot of each new token, or -1 to drop it. ``score_overrides``,
of shape (B, capacity), holds NaN to keep a score, or else the value that replaces the dot product
of the query and the key.
"""
