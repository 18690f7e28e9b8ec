"""Arithmetic on sizes, and the dtypes of indices and counts."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

INT32_MAX = np.iinfo(np.int32).max
INT64_MAX = np.iinfo(np.int64).max


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def index_dtype(count: int) -> np.dtype[Any]:
    """The smaller of int32 and int64 that can index ``count`` entries."""
    return np.dtype(np.int32 if count - 1 <= INT32_MAX else np.int64)


def count_dtype(count: int) -> np.dtype[Any]:
    """The smaller of int32 and int64 that can hold ``count`` itself."""
    return index_dtype(count + 1)


def saturated(x: Array, dtype: DTypeLike = np.int32) -> Array:
    """A saturating cast of ``x`` to a signed ``dtype``."""
    if not np.can_cast(x.dtype, dtype):
        source, target = jnp.iinfo(x.dtype), jnp.iinfo(dtype)
        x = jnp.clip(
            x, np.array(max(source.min, target.min), x.dtype), np.array(target.max, x.dtype)
        )
    return x.astype(dtype)


def scramble(x: Any) -> Any:
    """MurmurHash3's 32-bit finalizer, as Scramble in cuda/common/basics.h."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
