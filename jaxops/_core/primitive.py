"""Builds a JAX primitive from a reference implementation, an FFI target and a JVP rule.

An op is defined for one unbatched *problem*. Its primitive accepts any number of leading batch
dimensions, the same number on every operand. An operand either has the whole batch, or has size 1
in every batch dimension and is then *shared*. The batching rule adds a batch dimension, and only
batch dimensions are sharded across devices.
"""

import enum
import functools
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jaxops._core import checkpointing, lowering, native, trace_labels
from jaxops._core.batches import (
    batch_shape,
    batch_sharding,
    broadcast_batch,
    match_varying_axes,
    over_batch,
    replicated,
)
from jaxops._core.narrowing import as_jax_sees_it, x64_for

Implementation = Literal["native", "xla"] | None
StaticValue = Hashable
"""A static argument. Numeric ones reach the kernel as attributes of the custom call."""

_OTHER_PLATFORM = "native kernels for the CPU and CUDA only"


class Default(enum.Enum):
    """What ``implementation=None`` runs on a platform that has kernels."""

    NATIVE = enum.auto()
    NATIVE_ON_ONE_DEVICE = enum.auto()
    """XLA can shard the reference along any axis, but must all-gather a kernel's operands."""
    XLA = enum.auto()


class Op:
    """A primitive whose kernel is the FFI target ``jaxops_<name>``.

    Unless stated otherwise, each function below takes the operands of one problem, with None for an
    absent one, and the static arguments by keyword.

    Args:
        results: the abstract evaluation. Maps the operands' ``ShapeDtypeStruct`` to the results'.
        reference: computes the results in plain JAX.
        recompute: defines the JVP, and through it all derivatives. It takes the results and then
            the operands, and recomputes the leading, floating-point results in plain JAX, with the
            integer results held fixed.
        tangents: an explicit JVP rule, used instead of ``recompute`` by ops with backward kernels.
            It usually calls a ``Derivative``. It works on the whole batch, and takes three
            sequences (the operands, the results, and the operands' tangents with None for zero) and
            then the call's keywords. It returns the tangents of the leading results.
            Differentiating an op that has neither raises an error.
        default: what ``implementation=None`` selects.
        xla_is_faster: overrides ``default`` for calls on which the reference is faster in the
            benchmarks. It takes the platform, the operands' avals including batch dimensions, and
            ``batch_rank`` along with the static arguments.
        aliases: input/output aliasing. Maps the index of each operand that is updated in place to
            the index of the result that reuses its buffer. No earlier operand may be absent.
        may_overlap: for an op with aliasing, the operands that XLA may pass as pointers into larger
            arrays if they are small, which saves a launch each. The handler copies any that
            overlaps a result.
        trace_name: the kernel's name in a trace, if it differs from ``name``.
        moved_bytes: the bytes that a trace reports, for a kernel that touches only part of an
            array. ``trace_labels.MovedBytes`` describes its arguments.
        product: makes the policies of ``jax.checkpoint`` treat the op as a matrix product.
        checkpoint_name: the name under which a policy can save the results, if ``tangents`` needs
            them. ``checkpointing.named`` has the details.
    """

    def __init__(
        self,
        name: str,
        *,
        results: Callable[..., Sequence[jax.ShapeDtypeStruct]],
        reference: Callable[..., Sequence[Array]],
        recompute: Callable[..., Sequence[Array]] | None = None,
        tangents: Callable[..., Sequence[Array]] | None = None,
        default: Default = Default.NATIVE,
        xla_is_faster: Callable[..., bool] = lambda *_, **__: False,
        aliases: Mapping[int, int] | None = None,
        may_overlap: Container[int] = (),
        trace_name: str | None = None,
        moved_bytes: trace_labels.MovedBytes | None = None,
        product: checkpointing.Product | None = None,
        checkpoint_name: str | None = None,
    ) -> None:
        self._name, self._default, self._aliases = name, default, aliases or {}
        self._results, self._reference, self._may_overlap = results, reference, may_overlap
        self._recompute, self._tangents, self._xla_is_faster = recompute, tangents, xla_is_faster
        self._trace_name, self._moved_bytes = trace_name or name, moved_bytes
        self._checkpoint_name = checkpoint_name
        self._primitive = primitive = Primitive(f"jaxops_{name}")
        primitive.multiple_results = True
        primitive.def_impl(self._apply)
        primitive.def_abstract_eval(self._abstract_eval)
        batching.primitive_batchers[primitive] = _with_x64_if_needed(self._batch)
        ad.primitive_jvps[primitive] = _with_x64_if_needed(self._jvp)
        if product:
            checkpointing.save_as_product(primitive, product)
        for platform in (None, *native.PLATFORMS):
            mlir.register_lowering(primitive, functools.partial(self._lower, platform), platform)

    def __call__(
        self,
        *operands: Array | None,
        implementation: Implementation,
        batch_rank: int = 0,
        **static: StaticValue | Array,
    ) -> Sequence[Array]:
        """A static argument that is a traced scalar is *deferred*: see ``lowering.Deferred``."""
        given = [x for x in operands if x is not None]
        for name, value in static.items():
            if isinstance(value, Array):
                static[name] = lowering.Deferred(len(given))
                given.append(value)
        return self._bind(
            given,
            present=tuple(x is not None for x in operands),
            batch_rank=batch_rank,
            implementation=implementation,
            static=tuple(static.items()),
        )

    def _bind(self, operands: Sequence[Array], **params: Any) -> Sequence[Array]:
        # A transpose rule passes on its caller's cotangent, which may be a NumPy array.
        rank, operands = params["batch_rank"], list(map(as_jax_sees_it, operands))
        with x64_for(*operands):
            operands = broadcast_batch([replicated(x, rank) for x in operands], rank, self._aliases)
            return self._primitive.bind(*match_varying_axes(operands), **params)

    def _apply(self, *operands: Array, **params: Any) -> Sequence[Array]:
        with x64_for(*operands):
            return xla.apply_primitive(self._primitive, *operands, **params)

    def _abstract_eval(self, *avals: Any, batch_rank: int, **params: Any) -> list[Any]:
        problem = [jax.ShapeDtypeStruct(x.shape[batch_rank:], x.dtype) for x in avals]
        batch = batch_shape(avals, batch_rank)
        template = next(x for x in avals if x.shape[:batch_rank] == batch)
        return [
            template.update(
                shape=batch + result.shape,
                dtype=result.dtype,
                weak_type=False,
                sharding=batch_sharding(template, batch_rank, result.ndim),
            )
            for result in with_params(self._results, **params)(*problem)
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
        self, operands: Sequence[Array], tangents: Sequence[Any], **params: Any
    ) -> tuple[Sequence[Array], list[Any]]:
        results = saved = self._primitive.bind(*operands, **params)
        if self._checkpoint_name:
            results, saved = checkpointing.named(self._checkpoint_name, results)
        nonzero = list(map(none_if_zero, tangents))
        if self._tangents:
            floating = self._tangents(
                with_absent_operands(operands, params),
                saved,
                with_absent_operands(nonzero, params),
                **keywords(params),
            )
        else:
            floating = self._recomputed_tangents(operands, results, nonzero, **params)
        zeros = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results[len(floating) :]]
        return results, [*floating, *zeros]

    def _recomputed_tangents(
        self,
        operands: Sequence[Array],
        results: Sequence[Array],
        tangents: Sequence[Array | None],
        batch_rank: int,
        **params: Any,
    ) -> Sequence[Array]:
        if (recompute := self._recompute) is None:
            raise TypeError(
                f"jaxops: {self._name} has no derivative. Pass the inputs of the jaxops function "
                "that uses it through jax.lax.stop_gradient."
            )

        def unbatched(*arrays: Array) -> Sequence[Array]:
            given = functools.partial(recompute, arrays[: len(results)])
            return with_params(given, **params)(*arrays[len(results) :])

        batched = functools.partial(over_batch(unbatched, batch_rank), *lax.stop_gradient(results))
        # A constant may be a NumPy array, which traced indices could not index.
        return tangents_of(batched, [*map(jnp.asarray, operands)], tangents)

    def _defaults_to_native(self, platform: str | None, ctx: Any, params: Any) -> bool:
        rule = functools.partial(self._xla_is_faster, platform, batch_rank=params["batch_rank"])
        if with_params(rule, **params)(*ctx.avals_in):
            return False
        if self._default is Default.NATIVE_ON_ONE_DEVICE:
            return lowering.device_count(ctx) == 1
        return self._default is Default.NATIVE

    def _as_lowered(
        self, reference: Callable[..., Any], platform: str | None, devices: int
    ) -> Callable[..., Any]:
        """A hook to adapt the reference for lowering. Derivatives use the unchanged reference."""
        return reference

    def _missing_kernel(self, platform: str, avals: Sequence[Any]) -> str | None:
        """Why no kernel supports this call, or None if one does."""
        return None

    def _lower(
        self, platform: str | None, ctx: Any, *operands: Any, **params: Any
    ) -> Sequence[Any]:
        implementation = params["implementation"]
        missing = self._missing_kernel(platform, ctx.avals_in) if platform else _OTHER_PLATFORM
        if implementation is None:
            is_native = not missing and self._defaults_to_native(platform, ctx, params)
            implementation = "native" if is_native else "xla"
        if implementation == "xla":
            with x64_for(*ctx.avals_in):
                return self._lower_reference(platform, ctx, *operands, **params)
        if missing or platform is None:
            raise NotImplementedError(
                f'jaxops: {self._name} has {missing}. Leave implementation out, or pass "xla".'
            )
        if platform == "cuda":
            native.require_cuda(self._name)
        with x64_for(*ctx.avals_in):
            return self._lower_kernel(platform, ctx, *operands, **params)

    def _lower_reference(
        self, platform: str | None, ctx: Any, *operands: Any, batch_rank: int, **params: Any
    ) -> Sequence[Any]:
        reference = over_batch(with_params(self._reference, **params), batch_rank)
        reference = self._as_lowered(reference, platform, lowering.device_count(ctx))
        return mlir.lower_fun(reference, multiple_results=True)(ctx, *operands)

    def _lower_kernel(
        self, platform: str, ctx: Any, *operands: Any, batch_rank: int, **params: Any
    ) -> Sequence[Any]:
        return lowering.custom_call(
            ctx,
            operands,
            name=self._primitive.name,
            platform=platform,
            present=params["present"],
            batch_rank=batch_rank,
            # Tuples are shapes, which the kernel reads from its results instead.
            static={key: x for key, x in params["static"] if not isinstance(x, tuple)},
            aliases=self._aliases,
            may_overlap=self._may_overlap,
            trace_attributes=trace_labels.of_call(
                self._trace_name, ctx, batch_rank, self._moved_bytes
            ),
        )


def _with_x64_if_needed(rule: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a rule, which a transform calls after the ``x64_for`` around ``bind`` has ended."""

    def call(operands: Sequence[Array], others: Sequence[Any], **params: Any) -> Any:
        operands, others = (list(map(as_jax_sees_it, given)) for given in (operands, others))
        with x64_for(*operands):
            return rule(operands, others, **params)

    return call


def with_params(
    function: Callable[..., Any], *, present: Sequence[bool], static: Any, **_: Any
) -> Callable[..., Any]:
    """Wraps ``function`` to get None for each absent operand, and the static arguments."""

    def call(*given: Any) -> Any:
        rest = iter(given)
        options = {
            name: given[x.operand] if isinstance(x, lowering.Deferred) else x for name, x in static
        }
        return function(*(next(rest) if there else None for there in present), **options)

    return call


def with_absent_operands(given: Sequence[Any], params: Mapping[str, Any]) -> tuple[Any, ...]:
    """The operands of a bound primitive, with None inserted for each absent one."""
    return with_params(lambda *operands, **_: operands, **params)(*given)


def keywords(params: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords with which to call another op the way that this one was called."""
    return dict(params["static"], **{key: params[key] for key in ("implementation", "batch_rank")})


def none_if_zero(x: Any) -> Any:
    return None if isinstance(x, ad.Zero) else x


def tangents_of(
    function: Callable[..., Any], operands: Sequence[Any], tangents: Sequence[Array | None]
) -> Any:
    """The JVP of ``function``, with respect to the operands whose tangent is not None."""
    nonzero = {i: x for i, x in enumerate(tangents) if x is not None}
    return jax.jvp(
        lambda primals: function(*(primals.get(i, x) for i, x in enumerate(operands))),
        [{i: operands[i] for i in nonzero}],
        [nonzero],
    )[1]


def from_operands(reference: Callable[..., Any]) -> Callable[..., Any]:
    """The ``recompute`` of an op that has no integer results to hold fixed."""
    return lambda _, *operands, **static: reference(*operands, **static)
