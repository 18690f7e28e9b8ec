"""``fuse``, and the primitive that replaces each region."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
from jax import Array
from jax.extend.core import Primitive, jaxpr_as_fun, new_jaxpr_eqn, no_effects
from jax.interpreters import ad, batching, mlir, xla

from jaxops._core.checks import Checks
from jaxops._jit import gpus
from jaxops._transforms import jaxprs
from jaxops._transforms.fuse import lowering
from jaxops._transforms.fuse.op import DEFAULT_TILING, Tiling
from jaxops._transforms.fuse.regions import Partition, Region, partition
from jaxops._transforms.static import Static
from jaxops._transforms.transformed import Transformed

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Observer = Callable[[tuple[str, ...], Partition], None]
"""Called with the names of the primitives that enclose a jaxpr, and with its partition."""


def fuse(fn: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Returns ``fn`` with each region of fusible ops compiled into one megakernel on a GPU.

    The fusible ops are ``linear``, ``cached_attention``, ``rms_norm``, ``add_rms_norm``, ``rope``,
    ``swiglu``, ``quantize`` and ``take``. JAX's add, multiply, iota, casts between floats,
    reshapes, slices, transposes and broadcasts are fused too where they are next to one of these.
    XLA runs everything else, and ``explain`` reports what was not fused and why. The ops run
    unfused on a CPU, on several devices outside ``shard_map``, and in derivatives.

    Arguments that are not arrays are static. To update a KV cache in place, call the result inside
    a ``jax.jit`` that donates the cache, or inside a loop that carries it.
    """
    Checks("fuse").function("fn", fn)
    return Fused(fn)


class Fused(Transformed):
    def __init__(self, fn: Callable[..., Any]) -> None:
        super().__init__(fn)

        @functools.partial(jax.jit, static_argnums=0)
        def run(static: Static, arrays: list[Array]) -> Any:
            return _call_fused(static.bind(fn), arrays)

        self._run = run

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(*Static.split("fuse", args, kwargs))


def _call_fused(fn: Callable[..., Any], arrays: Sequence[Array]) -> Any:
    jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(*arrays)
    return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(rewrite(jaxpr))(*arrays))


def rewrite(
    jaxpr: Any,
    observe: Observer | None = None,
    within: tuple[str, ...] = (),
    tiling: Tiling = DEFAULT_TILING,
) -> Any:
    """Replaces each region of the jaxpr with a primitive, also inside loops and branches."""
    eqns, results = jaxprs.flatten(jaxpr)
    partitioned = partition(eqns, results, jaxprs.unwrap(jaxpr).debug_info)
    if observe:
        observe(within, partitioned)

    def equation(item: Any) -> Any:
        if isinstance(item, Region):
            ctx = jaxprs.unwrap(item.ops).eqns[-1].ctx
            params = {"ops": item.ops, "tiling": tiling, **gpus.device_request()}
            return new_jaxpr_eqn(item.operands, item.results, _fused, params, no_effects, ctx=ctx)
        if item.primitive.name not in jaxprs.REWRITABLE:
            return item
        inner = (*within, item.primitive.name)
        return jaxprs.map_sub_jaxprs(item, lambda x: rewrite(x, observe, inner, tiling))

    return jaxprs.with_body(
        jaxpr, jaxprs.live_equations(list(map(equation, partitioned.order)), results), results
    )


def _jvp(
    operands: Sequence[Array], tangents: Sequence[Any], *, ops: Any, **_: Any
) -> tuple[Any, Any]:
    nonzero = {i: x for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)}
    results, result_tangents = jax.jvp(
        lambda varied: jaxpr_as_fun(ops)(*(varied.get(i, x) for i, x in enumerate(operands))),
        [{i: operands[i] for i in nonzero}],
        [nonzero],
    )
    # A later op may have no derivative, so a zero tangent must stay a symbolic zero.
    inner = jaxprs.unwrap(ops)
    perturbed = {inner.invars[i] for i in nonzero}
    for eqn in inner.eqns:
        if not perturbed.isdisjoint(eqn.invars):
            perturbed.update(eqn.outvars)
    return results, [
        tangent
        if x in perturbed and tangent.dtype != jax.float0
        else ad.Zero(x.aval.to_tangent_aval())
        for x, tangent in zip(inner.outvars, result_tangents, strict=True)
    ]


def _transpose(cotangents: Sequence[Any], *operands: Any, ops: Any, **_: Any) -> list[Array | None]:
    linear = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}
    wanted = {i: x for i, x in enumerate(cotangents) if not isinstance(x, ad.Zero)}

    def of_linear(given: dict[int, Array]) -> dict[int, Array]:
        results = jaxpr_as_fun(ops)(*(given.get(i, x) for i, x in enumerate(operands)))
        return {i: results[i] for i in wanted}

    (found,) = jax.linear_transpose(of_linear, linear)(wanted)
    return [found.get(i) for i in range(len(operands))]


def _batch(
    operands: Sequence[Array], axes: Sequence[int | None], *, ops: Any, **_: Any
) -> tuple[Any, Any]:
    results = _call_fused(jax.vmap(jaxpr_as_fun(ops), tuple(axes)), operands)
    return results, [0] * len(results)


_fused = Primitive(jaxprs.FUSED_PRIMITIVE)
_fused.multiple_results = True
_fused.def_impl(functools.partial(xla.apply_primitive, _fused))
_fused.def_abstract_eval(lambda *_, ops, **__: ops.out_avals)
ad.primitive_jvps[_fused] = _jvp
ad.primitive_transposes[_fused] = _transpose
batching.primitive_batchers[_fused] = _batch
mlir.register_lowering(_fused, lowering.unfused)
mlir.register_lowering(_fused, lowering.as_kernel, "cuda")
