"""The three primitives of cached attention, which differ in the arrays that they update in place.

The results of each are the output, those arrays, and then the residual if it is wanted.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxops._core import native
from jaxops._core.batches import broadcast_batch, over_batch
from jaxops._core.floats import compute_dtype
from jaxops._core.primitive import Implementation, from_operands
from jaxops._ops.attention.cache_reference import POOLS, Step, append_and_attend
from jaxops._ops.attention.kernels import AttentionOp
from jaxops._ops.attention.reference import positions

_BYTE_TYPES: Sequence[str] = native.CONSTANTS["attention"]["byte_types"]

_LAST_OPERANDS = "lengths", "page_table", "new_lengths", "starts", "mask", "window", "sinks"
_AXES = {
    "query": "btnh",
    "key": "btkh",
    "value": "btkv",
    "key_scale": "btk1",
    "value_scale": "btk1",
    "keys": "bskh",
    "values": "bskv",
    "key_scales": "bsk1",
    "value_scales": "bsk1",
    "lengths": "b",
    "page_table": "bp",
    "new_lengths": "b",
    "starts": "b",
    "mask": "b1tt",
    "window": "2",
    "sinks": "n",
}


def byte_type(dtype: np.dtype[Any]) -> int:
    """The kernels' ``ByteType`` of a dtype, which is 0 unless they read it as 8 bits."""
    return _BYTE_TYPES.index(dtype.name) if dtype.name in _BYTE_TYPES else 0


def run_step(step: Step, implementation: Implementation, **static: Any) -> Sequence[Array]:
    static["byte_type"] = byte_type(step.keys.dtype)
    if not all(x.size for x in step if x is not None):
        return append_and_attend(step, **static)
    op = _read_only if step.key is None else _unscaled if step.key_scales is None else _scaled
    operands = (getattr(step, name) for name in op.operand_names)
    return op(*operands, implementation=implementation, **static)


def step_of(primitive: str, operands: Sequence[Any]) -> Step:
    """Names the operands of a primitive that appends, which include the absent ones."""
    return (_scaled if primitive.endswith("_scaled") else _unscaled).step_of(operands)


class _CacheOp(AttentionOp):
    """An op whose operands are the fields of ``Step`` that it names, and ``_LAST_OPERANDS``."""

    def __init__(self, name: str, *first: str) -> None:
        self.operand_names = names = (*first, *_LAST_OPERANDS)
        self._updated = [pool for pool, new in POOLS.items() if new in names]

        def on_step(function: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *operands, **static: function(self.step_of(operands), **static)

        super().__init__(
            name,
            results=on_step(_results),
            reference=on_step(append_and_attend),
            recompute=from_operands(on_step(append_and_attend)),
            aliases={names.index(pool): i for i, pool in enumerate(self._updated, 1)},
            may_overlap=(0, 1, 2) if self._updated else (),
            moved_bytes=self._count_bytes,
            axes=on_step(self._axes_of),
            pads_heads=False,
        )

    def step_of(self, operands: Sequence[Any]) -> Step:
        """Names the operands, which include the absent ones."""
        return Step(**dict(zip(self.operand_names, operands, strict=True)))

    def _passed(self, params: Any) -> list[str]:
        return list(itertools.compress(self.operand_names, params["present"]))

    def _axes_of(self, step: Step, **_: Any) -> str:
        axes = _AXES
        if step.page_table is not None:
            axes = axes | {name: axes[name].replace("b", "p") for name in POOLS}
        results = ["btnv", *(axes[name] for name in self._updated), "btn"]
        return f"{','.join(axes[name] for name in self.operand_names)}->{','.join(results)}"

    def _count_bytes(self, operands: Sequence[int], results: Sequence[int]) -> list[int]:
        """Counts a read of the whole cache, but a write of only the new tokens."""
        written = [operands[self.operand_names.index(POOLS[name])] for name in self._updated]
        return [*operands, results[0], *written, *results[1 + len(written) :]]

    def _bind(self, operands: Sequence[Array], **params: Any) -> Sequence[Array]:
        """The kernels index a cache's arrays alike, so ``vmap`` must map all of them or none."""
        if params["batch_rank"] and not self._updated:
            end = 1 + sum(name in POOLS for name in self._passed(params))
            pools = broadcast_batch(operands[1:end], params["batch_rank"], range(end))
            operands = [operands[0], *pools, *operands[end:]]
        return super()._bind(operands, **params)

    def _missing_kernel(self, platform: str, avals: Sequence[Any]) -> str | None:
        as_read = [x.update(dtype=np.dtype(np.float16)) if byte_type(x.dtype) else x for x in avals]
        return super()._missing_kernel(platform, as_read)

    def _cache_operand(self) -> int:
        return self.operand_names.index("keys")

    def _on_shards(self, call: Callable[..., Any], ctx: Any, params: Any) -> Callable[..., Any]:
        names = self._passed(params)
        if "starts" not in names:
            return call
        rows = ctx.avals_in[names.index("starts")].shape[-1]
        return functools.partial(_on_some_packed_rows, call, names, rows, params["batch_rank"])


def _results(step: Step, *, with_residual: bool, **_: Any) -> list[Any]:
    heads, dtype = step.query.shape[:3], step.query.dtype
    residual = [ShapeDtypeStruct(heads, compute_dtype(dtype))] if with_residual else []
    out = ShapeDtypeStruct((*heads, step.values.shape[3]), dtype)
    return [out, *step.updated().values(), *residual]


def _on_some_packed_rows(
    call: Callable[..., Sequence[Array]],
    names: Sequence[str],
    rows: int,
    batch_rank: int,
    *operands: Array,
) -> Sequence[Array]:
    """Runs on a device that has all the packed tokens, but may have only some of the rows.

    The devices' outputs and residuals are summed, so both are 0 outside its own rows.
    """
    step = Step(**dict(zip(names, operands, strict=True)))
    if (starts := step.starts) is None or starts.shape[-1] == rows:
        return call(*operands)
    start = starts[..., 0]
    roll = over_batch(lambda x, shift: jnp.roll(x, shift, 1), batch_rank)
    # The kernels need the first row to start at the first token.
    moved = {name: roll(x, -start) for name, x in step.given("query", *POOLS.values()).items()}
    step = step._replace(starts=starts - start[..., None], **moved)
    out, *others = call(*(getattr(step, name) for name in names))
    pools, residuals = others[: len(step.updated())], others[len(step.updated()) :]
    total = step.given("new_lengths")["new_lengths"].sum(-1)[..., None, None, None]
    is_owned = positions(out.shape[-3])[..., None] < total
    residuals = [roll(jnp.where(is_owned, x, 0), start) for x in residuals]
    return [roll(out, start), *pools, *residuals]


_APPENDING = "query", "key", "value", "keys", "values"
_unscaled = _CacheOp("cached_attention", *_APPENDING)
_scaled = _CacheOp(
    "cached_attention_scaled", *_APPENDING, "key_scale", "value_scale", "key_scales", "value_scales"
)
_read_only = _CacheOp("cached_attention_read_only", "query", *POOLS)
