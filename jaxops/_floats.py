"""Floating dtypes: those that kernels take, and the precision that they are computed in."""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

_COVERED = {
    "cpu": ("float16", "bfloat16", "float32", "float64"),
    "cuda": ("float16", "bfloat16", "float32"),
}


def wide_dtype(*dtypes: Any) -> np.dtype[Any]:
    """What operands of these dtypes are computed in."""
    return np.dtype(np.float64 if np.float64 in dtypes else np.float32)


def converted(x: Array, dtype: DTypeLike) -> Array:
    """``astype``, for floats beside a product or a normalization.

    On a GPU, XLA would fuse a rounding to 8 bits into those, and there clamp what overflows. The
    transpose of a widening is such a rounding.
    """
    if x.dtype == dtype:
        return x
    if jnp.dtype(dtype).itemsize == 1:
        return lax.optimization_barrier(x).astype(dtype)
    return lax.optimization_barrier(x.astype(dtype)) if x.dtype.itemsize == 1 else x.astype(dtype)


def uncovered(platform: str, arrays: Iterable[Any]) -> str | None:
    """Why the platform's kernels do not take these arrays, if they do not."""
    for x in arrays:
        if x.dtype.name not in _COVERED[platform]:
            covered = ", ".join(_COVERED[platform])
            return f"{platform.upper()} kernels for {covered} only, got {x.dtype}"
    return None


def is_narrow_float(dtype: np.dtype[Any]) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def full_precision(dtype: np.dtype[Any]) -> lax.Precision | None:
    """For a product. By default a GPU cuts float32 to TF32, and a TPU float16 to bfloat16."""
    return None if dtype == jnp.bfloat16 else lax.Precision.HIGHEST
