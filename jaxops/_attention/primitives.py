"""The three primitives of attention.

The forward one has a kernel. Its derivative is the tangent one, which is linear and runs the
reference. The transpose of that is the backward one, which has a kernel again. So ``grad`` runs
only kernels, and every other derivative is the reference's.

The tangent and backward primitives take the inputs, and then ``out`` and ``normalizers``, which
spare the backward kernel a forward pass. Their references ignore those two and start from the
inputs, so a higher derivative counts each path once.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.interpreters import ad

from jaxops._attention.kernels import AttentionOp
from jaxops._attention.reference import Inputs, attend, wide_dtype
from jaxops._primitive import Op, with_params

_INPUT_AXES = "btnh,bskh,bskv,bnts,bnts,b,b,b,bt,bs"
_INPUTS = len(Inputs._fields)
_SAVED = _INPUTS + 2
_FLOATS = Inputs._fields[:4]


class _Forward(AttentionOp):
    def _jvp(
        self, operands: Sequence[Array], tangents: Sequence[Any], batch_rank: int, **params: Any
    ) -> tuple[Sequence[Array], list[Any]]:
        params["batch_rank"] = batch_rank
        results = out, _, normalizers = self._primitive.bind(*operands, **params)
        moving = map(_unless_zero, _in_places(tangents, params)[: len(_FLOATS)])
        inputs = _in_places(operands, params)
        moved = _tangent(*inputs, out, normalizers, *moving, **_arguments(**params))
        return results, [*moved, ad.Zero(jax.typeof(normalizers).to_tangent_aval())]


class _Tangent(Op):
    """It has no kernel. Its ``implementation`` is that of its transpose."""

    def __init__(self, name: str, **op: Any) -> None:
        super().__init__(name, **op)
        ad.primitive_transposes[self._primitive] = self._transpose

    def _lower(
        self, platform: str | None, ctx: Any, *operands: Any, **params: Any
    ) -> Sequence[Any]:
        return self._lower_reference(platform, ctx, *operands, **params)

    def _transpose(self, cotangents: Sequence[Any], *operands: Any, **params: Any) -> list[Any]:
        placed = _in_places(operands, params)
        saved, tangents = placed[:_SAVED], placed[_SAVED:]
        gradients = _backward(
            *saved,
            ad.instantiate_zeros(cotangents[0]),
            _unless_zero(cotangents[1]),
            with_bias=ad.is_undefined_primal(tangents[-1]),
            **_arguments(**params),
        )
        wanted = [
            _sum_to(x.aval, gradients[i]) if ad.is_undefined_primal(x) else None
            for i, x in enumerate(tangents)
            if x is not None
        ]
        return [None] * (len(operands) - len(wanted)) + wanted


def _in_places(given: Sequence[Any], params: dict[str, Any]) -> tuple[Any, ...]:
    """With None for each absent operand."""
    return with_params(lambda *operands, **_: operands, **params)(*given)


def _arguments(*, static: Any, present: Any, **others: Any) -> dict[str, Any]:
    """The keywords that call another op as this one was called."""
    return dict(static, **others)


def _unless_zero(x: Any) -> Any:
    return None if isinstance(x, ad.Zero) else x


def _sum_to(aval: Any, gradient: Array) -> Array:
    """An operand that the batch shares gets the sum of its gradients."""
    shared = tuple(i for i, n in enumerate(aval.shape) if n != gradient.shape[i])
    if shared:
        gradient = gradient.sum(shared, wide_dtype(gradient.dtype), keepdims=True)
    return gradient.astype(aval.dtype)


def _forward_results(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> list[Any]:
    heads, wide = query.shape[:3], wide_dtype(query.dtype)
    return [
        ShapeDtypeStruct((*heads, value.shape[3]), query.dtype),
        ShapeDtypeStruct(heads, wide),
        ShapeDtypeStruct((*heads, 2), wide),
    ]


def _backward_results(*operands: Any, with_bias: bool, **_: Any) -> list[Any]:
    query, key, value, bias = operands[:4]
    d_bias = [ShapeDtypeStruct(bias.shape, wide_dtype(query.dtype))] if with_bias else []
    return [query, key, value, *d_bias]


def _forward_reference(*operands: Any, **static: Any) -> list[Array]:
    out, log_sum_exp = attend(Inputs(*operands), **static)
    return [out, log_sum_exp, jnp.zeros((*log_sum_exp.shape, 2), log_sum_exp.dtype)]


def _tangent_reference(*operands: Any, **static: Any) -> Sequence[Array]:
    inputs, tangents = Inputs(*operands[:_INPUTS]), operands[_SAVED:]
    moving = {name: x for name, x in zip(_FLOATS, tangents, strict=True) if x is not None}
    return jax.jvp(
        lambda moved: attend(inputs._replace(**moved), **static),
        [{name: getattr(inputs, name) for name in moving}],
        [moving],
    )[1]


def _backward_reference(*operands: Any, with_bias: bool, **static: Any) -> Sequence[Array]:
    query, key, value, bias = operands[:4]
    floats = [query, key, value, *([bias.astype(wide_dtype(query.dtype))] if with_bias else [])]
    cotangents = tuple(x for x in operands[_SAVED:] if x is not None)

    def forward(*moved: Array) -> tuple[Array, ...]:
        return attend(Inputs(*moved, *operands[len(moved) : _INPUTS]), **static)[: len(cotangents)]

    return jax.vjp(forward, *floats)[1](cotangents)


def from_operands(reference: Callable[..., Any]) -> Callable[..., Any]:
    """The ``recompute`` of an op that has no integer results to hold fixed."""
    return lambda _, *operands, **static: reference(*operands, **static)


forward = _Forward(
    "attention",
    results=_forward_results,
    reference=_forward_reference,
    axes=lambda *_, **__: f"{_INPUT_AXES}->btnv,btn,btn2",
    pads_heads=True,
)
_tangent = _Tangent(
    "attention_tangent",
    results=lambda *operands, **_: _forward_results(*operands)[:2],
    reference=_tangent_reference,
    recompute=from_operands(_tangent_reference),
)
_backward = AttentionOp(
    "attention_backward",
    results=_backward_results,
    reference=_backward_reference,
    recompute=from_operands(_backward_reference),
    axes=lambda *_, **__: f"{_INPUT_AXES},btnv,btn2,btnv,btn->btnh,bskh,bskv,bnts",
    pads_heads=True,
)
