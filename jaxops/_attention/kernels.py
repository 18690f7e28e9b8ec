"""Which calls the attention kernels cover, and how a call is fitted to them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.interpreters import mlir

from jaxops._primitive import Op

_DTYPES = {
    "cpu": ("float16", "bfloat16", "float32", "float64"),
    "cuda": ("float16", "bfloat16", "float32"),
}
_LARGEST_GPU_HEAD = 256
_GPU_ACCESS_BYTES = 16


class AttentionOp(Op):
    """An op whose first operands are a query, a key and a value.

    Args:
        operand_axes, result_axes: a word for each array, with a letter for each of its dimensions.
            The letters are those of the package's docstring, in lower case.
        pads_heads: whether heads are padded to the sizes that the fast GPU kernels take.
    """

    def __init__(
        self, name: str, *, operand_axes: str, result_axes: str, pads_heads: bool, **op: Any
    ) -> None:
        super().__init__(name, **op)
        self._operand_axes, self._result_axes = operand_axes.split(), result_axes.split()
        self._pads_heads = pads_heads

    def _missing_kernel(self, platform: str | None, avals: Sequence[Any]) -> str | None:
        if platform is None:
            return super()._missing_kernel(platform, avals)
        for x in avals[:3]:
            if x.dtype.name not in _DTYPES[platform]:
                covered = ", ".join(_DTYPES[platform])
                return f"{platform.upper()} kernels for {covered} only, got {x.dtype}"
            if platform == "cuda" and x.shape[-1] > _LARGEST_GPU_HEAD:
                return f"CUDA kernels for head sizes up to {_LARGEST_GPU_HEAD}, got {x.shape[-1]}"
        return None

    def _lower_kernel(
        self, platform: str, ctx: Any, *operands: Any, **params: Any
    ) -> Sequence[Any]:
        """Each adaptation binds the primitive again, on operands that no longer need it."""
        call = functools.partial(self._primitive.bind, **params)
        axes = [x for x, there in zip(self._operand_axes, params["present"], strict=True) if there]
        if platform == "cuda" and self._pads_heads and any(map(_padding, ctx.avals_in[:3])):
            adapted = functools.partial(_with_padded_heads, call, axes, ctx.avals_out)
        else:
            return super()._lower_kernel(platform, ctx, *operands, **params)
        return mlir.lower_fun(adapted, multiple_results=True)(ctx, *operands)


def _padding(x: Any) -> int:
    return -x.shape[-1] % (_GPU_ACCESS_BYTES // x.dtype.itemsize)


def _with_padded_heads(
    call: Callable[..., Sequence[Array]],
    axes: Sequence[str],
    results: Sequence[Any],
    *operands: Array,
) -> list[Array]:
    """Zeros at the end of each head change no score."""
    padded = [
        jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, _padding(x))]) if letters[-1] in "hv" else x
        for x, letters in zip(operands, axes, strict=True)
    ]
    return [x[..., : aval.shape[-1]] for x, aval in zip(call(*padded), results, strict=True)]
