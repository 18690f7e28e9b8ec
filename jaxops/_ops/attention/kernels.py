"""Decides which calls the attention kernels support, and adapts calls to them."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import mlir

from jaxops._core import native, partitioner
from jaxops._core.floats import why_unsupported
from jaxops._core.integers import ceil_div
from jaxops._core.primitive import Op, with_params
from jaxops._ops.attention import sharding

_LIMITS = native.CONSTANTS["attention"]
_MAX_SMALL_GPU_FLOAT32_DIMS: int = _LIMITS["max_small_gpu_float32_dims"]
_GPU_TILE_LIMIT: int = _LIMITS["gpu_tile_limit"]
_TILE_TOKENS: int = _LIMITS["mask_block"]
_HEAD_ALIGNMENT: int = _LIMITS["head_alignment"]


class AttentionOp(Op):
    """An op whose first operands are a query, a key and a value.

    Args:
        axes: a function of the operands that names the axes of the operands and results, in the
            notation of ``jnp.einsum``. It uses this package's letters in lower case, and p for
            pages.
        pads_heads: whether to pad heads to the alignment that the fast GPU kernels need.
    """

    def __init__(
        self,
        name: str,
        *,
        axes: Callable[..., str],
        pads_heads: bool,
        max_gpu_head_dims: int = _LIMITS["max_gpu_head_dims"],
        **op: Any,
    ) -> None:
        super().__init__(name, **op)
        self._axes, self._pads_heads = axes, pads_heads
        self._max_head_dims = {"cpu": _LIMITS["max_cpu_head_dims"], "cuda": max_gpu_head_dims}

    def _missing_kernel(self, platform: str, avals: Sequence[Any]) -> str | None:
        head_dims = max(x.shape[-1] for x in avals[:3])
        if head_dims > (limit := self._max_head_dims[platform]):
            return f"{platform.upper()} kernels for head sizes up to {limit}, got {head_dims}"
        is_wide = avals[0].dtype == jnp.float32 and head_dims > _MAX_SMALL_GPU_FLOAT32_DIMS
        if platform == "cuda" and is_wide and not _has_large_shared_memory():
            return (
                f"CUDA kernels for float32 head sizes above {_MAX_SMALL_GPU_FLOAT32_DIMS} only on "
                f"GPUs of compute capability 8.0, 9.0 or 10.x, got {head_dims}"
            )
        if platform == "cuda" and (tiles := max(map(_tiles, avals[:2]))) >= _GPU_TILE_LIMIT:
            return (
                f"CUDA kernels for under {_GPU_TILE_LIMIT} tiles of {_TILE_TOKENS} tokens, "
                f"got {tiles}"
            )
        return why_unsupported(platform, avals[:3])

    def _cache_operand(self) -> int | None:
        """The index of a KV cache's keys, whose sharding the other arrays follow."""
        return None

    def _on_shards(self, call: Callable[..., Any], ctx: Any, params: Any) -> Callable[..., Any]:
        """A hook to adapt the call that each device makes."""
        return call

    def _lower_kernel(
        self, platform: str, ctx: Any, *operands: Any, **params: Any
    ) -> Sequence[Any]:
        """Sharding and padding each bind the primitive again, on the adapted operands."""
        call = functools.partial(self._primitive.bind, **params)
        inputs, outputs = with_params(self._axes, **params)(*ctx.avals_in).split("->")
        axes = list(itertools.compress(inputs.split(","), params["present"]))
        if partitioner.can_partition(ctx):
            return sharding.lower(
                ctx,
                operands,
                self._on_shards(call, ctx, params),
                label=f"{self._name} {params}",
                axes=[*axes, *outputs.split(",")[: len(ctx.avals_out)]],
                cache=self._cache_operand(),
            )
        if platform == "cuda" and self._pads_heads and any(map(_padding, ctx.avals_in[:3])):
            padded = functools.partial(_with_padded_heads, call, axes, ctx.avals_out)
            return mlir.lower_fun(padded, multiple_results=True)(ctx, *operands)
        return super()._lower_kernel(platform, ctx, *operands, **params)


def is_short(query: Any, keys: Any, values: Any, scale: float) -> bool:
    """Whether decode/short_decode.cuh supports a call that has no pages and no softcap."""
    (rows, tokens, heads, key_dims), (*_, key_heads, value_dims) = query.shape, values.shape
    return bool(
        query.dtype.itemsize == 2
        and tokens == 1
        and heads <= _LIMITS["max_short_decode_group"] * key_heads
        and max(key_dims, value_dims) <= _LIMITS["max_short_decode_dims"]
        and math.gcd(key_dims, value_dims) * query.dtype.itemsize % _HEAD_ALIGNMENT == 0
        and max(keys.size, values.size) < rows << 31
        and _LIMITS["min_folded_scale"] < scale < _LIMITS["max_folded_scale"]
    )


def _has_large_shared_memory() -> bool:
    """Whether there are GPUs, and each has more than 99 KB of shared memory for a block."""
    found = {getattr(device, "compute_capability", "") for device in jax.local_devices()}
    are_large = (x in ("8.0", "9.0") or x.startswith("10.") for x in found)
    return all(are_large) and not native.acts_as_oldest_gpu()


def _tiles(x: Any) -> int:
    *rows, tokens, heads, _ = x.shape
    return math.prod(rows) * heads * ceil_div(tokens, _TILE_TOKENS)


def _padding(x: Any) -> int:
    return -x.shape[-1] % (_HEAD_ALIGNMENT // x.dtype.itemsize)


def _with_padded_heads(
    call: Callable[..., Sequence[Array]],
    axes: Sequence[str],
    results: Sequence[Any],
    *operands: Array,
) -> list[Array]:
    """Pads each head with zeros, which change no score, and slices the results back."""
    padded = [
        jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, _padding(x))]) if letters[-1] in "hv" else x
        for x, letters in zip(operands, axes, strict=True)
    ]
    return [x[..., : aval.shape[-1]] for x, aval in zip(call(*padded), results, strict=True)]
