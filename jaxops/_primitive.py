"""Turns a reference, an FFI target and a derivative rule into an op that every transform accepts.

An op is described for one problem. Its primitive takes any number of leading batch dimensions, the
same number on each operand. An operand has either all of the batch, or size 1 throughout and is
then shared. ``vmap`` adds a batch dimension, and only batch dimensions are split among devices.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla
from jax.sharding import PartitionSpec

from jaxops import _lowering, _native

Implementation = Literal["native", "xla"] | None


class Op:
    """A primitive whose kernel is the FFI target ``jaxops_<name>``.

    Each function takes the operands of one problem, None for an absent one, and the static
    arguments by keyword.

    Args:
        results: gives a ``ShapeDtypeStruct`` for each result, from those of the operands.
        reference: computes the results in plain JAX.
        recompute: takes the results before the operands, and computes the leading, floating results
            again in plain JAX with the integer ones held fixed. Every derivative of the op is a
            derivative of this. Without it, differentiating raises.
    """

    def __init__(
        self,
        name: str,
        *,
        results: Callable[..., Sequence[jax.ShapeDtypeStruct]],
        reference: Callable[..., Sequence[Array]],
        recompute: Callable[..., Sequence[Array]] | None = None,
    ) -> None:
        self._name = name
        self._results, self._reference, self._recompute = results, reference, recompute
        self._primitive = primitive = Primitive(f"jaxops_{name}")
        primitive.multiple_results = True
        primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
        primitive.def_abstract_eval(self._abstract_eval)
        batching.primitive_batchers[primitive] = self._batch
        ad.primitive_jvps[primitive] = self._jvp
        for platform in (None, *_native.PLATFORMS):
            mlir.register_lowering(primitive, functools.partial(self._lower, platform), platform)

    def __call__(
        self,
        *operands: Array | None,
        implementation: Implementation,
        batch_rank: int = 0,
        **static: int | float,
    ) -> Sequence[Array]:
        return self._bind(
            [x for x in operands if x is not None],
            present=tuple(x is not None for x in operands),
            batch_rank=batch_rank,
            implementation=implementation,
            static=tuple(static.items()),
        )

    def _bind(self, operands: Sequence[Array], **params: Any) -> Sequence[Array]:
        rank = params["batch_rank"]
        operands = _vary_alike(_spread_batch([whole(x, rank) for x in operands], rank))
        return self._primitive.bind(*operands, **params)

    def _abstract_eval(self, *avals: Any, batch_rank: int, **params: Any) -> list[Any]:
        problem = [jax.ShapeDtypeStruct(x.shape[batch_rank:], x.dtype) for x in avals]
        batch = _batch_shape(avals, batch_rank)
        model = next(x for x in avals if x.shape[:batch_rank] == batch)
        return [
            model.update(
                shape=batch + result.shape,
                dtype=result.dtype,
                weak_type=False,
                sharding=_batch_sharding(model, batch_rank, result.ndim),
            )
            for result in _with_params(self._results, **params)(*problem)
        ]

    def _batch(
        self, operands: Sequence[Array], axes: Sequence[int | None], batch_rank: int, **params: Any
    ) -> tuple[Sequence[Array], list[int]]:
        leading = [
            x[None] if axis is None else jnp.moveaxis(x, axis, 0)
            for x, axis in zip(operands, axes, strict=True)
        ]
        results = self._bind(leading, batch_rank=batch_rank + 1, **params)
        return results, [0] * len(results)

    def _jvp(
        self, operands: Sequence[Array], tangents: Sequence[Any], batch_rank: int, **params: Any
    ) -> tuple[Sequence[Array], list[Any]]:
        if self._recompute is None:
            raise TypeError(
                f"jaxops: {self._name} has no derivative. Pass the inputs of umap and fuzzy_graph "
                "through jax.lax.stop_gradient."
            )
        results = self._primitive.bind(*operands, batch_rank=batch_rank, **params)
        moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}

        def recompute(moved: dict[int, Array]) -> Sequence[Array]:
            def one(*arrays: Array) -> Sequence[Array]:
                assert self._recompute is not None
                given = functools.partial(self._recompute, arrays[: len(results)])
                return _with_params(given, **params)(*arrays[len(results) :])

            current = [moved.get(i, x) for i, x in enumerate(operands)]
            return _over_batch(one, batch_rank)(*lax.stop_gradient(results), *current)

        _, floating = jax.jvp(recompute, [{i: operands[i] for i in moving}], [moving])
        fixed = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results[len(floating) :]]
        return results, [*floating, *fixed]

    def _lower(
        self, platform: str | None, ctx: Any, *operands: Any, batch_rank: int, **params: Any
    ) -> Sequence[Any]:
        implementation = params["implementation"]
        if implementation == "xla" or (implementation is None and platform is None):
            reference = _over_batch(_with_params(self._reference, **params), batch_rank)
            return mlir.lower_fun(reference, multiple_results=True)(ctx, *operands)
        if platform is None:
            raise NotImplementedError(
                f"jaxops: {self._name} has native kernels for the CPU and CUDA only. "
                'Leave implementation out, or pass "xla".'
            )
        if (self._primitive.name, platform) not in _native.TARGETS:
            raise RuntimeError(f"jaxops: {self._name} is on a GPU, but {_native.NO_CUDA_KERNELS}.")
        return _lowering.custom_call(
            ctx,
            operands,
            name=self._primitive.name,
            platform=platform,
            present=params["present"],
            batch_rank=batch_rank,
            static=dict(params["static"]),
        )


def whole(x: Array, batch_rank: int = 0) -> Array:
    """Gathers all but the batch dimensions, where the type of ``x`` says that they are split."""
    aval = jax.typeof(x)
    if not any(aval.sharding.spec[batch_rank:]):
        return x
    return jax.sharding.reshard(x, _batch_sharding(aval, batch_rank, x.ndim - batch_rank))


def in_mesh_of(*operands: Any) -> contextlib.AbstractContextManager[Any]:
    """Without a current mesh, JAX cannot ``vmap`` new arrays along an explicitly split axis."""
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(operands))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None or not jax.sharding.get_abstract_mesh().empty:
        return contextlib.nullcontext()
    return jax.sharding.use_abstract_mesh(mesh)


def _batch_sharding(aval: Any, batch_rank: int, core_rank: int) -> Any:
    spec = PartitionSpec(*aval.sharding.spec[:batch_rank], *[None] * core_rank)
    return aval.sharding.update(spec=spec)


def _batch_shape(arrays: Sequence[Any], rank: int) -> tuple[int, ...]:
    return jnp.broadcast_shapes(*(x.shape[:rank] for x in arrays))


def _spread_batch(operands: Sequence[Array], rank: int) -> list[Array]:
    """Copies an operand only where nested ``vmap``s leave it with a part of the batch."""
    batch = _batch_shape(operands, rank)
    return [
        x if x.shape[:rank] in (batch, (1,) * rank) else jnp.broadcast_to(x, batch + x.shape[rank:])
        for x in operands
    ]


def _vary_alike(operands: Sequence[Array]) -> list[Array]:
    """Under ``shard_map``, makes each operand vary over every mesh axis that any does."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in operands]
    union = frozenset().union(*varying)
    return [
        lax.pcast(x, tuple(union - own), to="varying") if own != union else x
        for x, own in zip(operands, varying, strict=True)
    ]


def _with_params(
    function: Callable[..., Any], *, present: Sequence[bool], static: Any, **_: Any
) -> Callable[..., Any]:
    """Restores the absent operands and the static arguments."""

    def call(*given: Any) -> Any:
        rest = iter(given)
        return function(*(next(rest) if there else None for there in present), **dict(static))

    return call


def _over_batch(function: Callable[..., Any], rank: int) -> Callable[..., Any]:
    """Maps a function of one problem over the batch dimensions, split as they are."""

    def mapped(depth: int, *arrays: Array) -> Any:
        if depth == 0:
            return function(*arrays)
        (size,) = _batch_shape(arrays, 1)
        axes = [0 if len(x) == size else None for x in arrays]
        inputs = [x if axis == 0 else x[0] for x, axis in zip(arrays, axes, strict=True)]
        return jax.vmap(functools.partial(mapped, depth - 1), axes)(*inputs)

    def call(*arrays: Array) -> Any:
        shardings = (_batch_sharding(jax.typeof(x), rank, 0) for x in arrays)
        split = next((sharding for sharding in shardings if any(sharding.spec)), None)
        if split is None:
            return mapped(rank, *arrays)
        # Explicit axes would ask each gather in a reference to spell out its sharding.
        run = functools.partial(mapped, rank)
        return jax.sharding.auto_axes(run, axes=split.mesh.explicit_axes, out_sharding=split)(
            *arrays
        )

    return call
