"""The three primitives of attention: the forward pass, its ``Derivative``, and the backward pass.

The last two take the inputs followed by ``out`` and ``normalizers``, which save the backward kernel
from repeating the forward pass. Their references ignore those two and recompute from the inputs,
so that a higher derivative counts each path only once.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jaxops._core import native
from jaxops._core.checkpointing import Product
from jaxops._core.derivative import Derivative
from jaxops._core.floats import compute_dtype
from jaxops._core.primitive import from_operands, tangents_of
from jaxops._ops.attention.kernels import AttentionOp
from jaxops._ops.attention.reference import Inputs, attend

CHECKPOINT_NAME = "jaxops_attention"
INPUT_AXES = "btnh,bskh,bskv,bnts,bnts,b,b,b,bt,bs,2,n,bn2"
FLOATS = ("query", "key", "value", "bias", "sinks")
"""The inputs that have derivatives."""

_INPUTS = len(Inputs._fields)
_SAVED = _INPUTS + 2


def _tangents(inputs: Any, results: Any, tangents: Any, **keywords: Any) -> Sequence[Array]:
    out, _, normalizers = results
    of_floats = (getattr(Inputs(*tangents), name) for name in FLOATS)
    return _derivative(*inputs, out, normalizers, *of_floats, **keywords)


def _gradients(saved: Any, cotangents: Any, wanted: Any, **keywords: Any) -> Sequence[Any]:
    with_bias = wanted[FLOATS.index("bias")] is not None
    d_query, d_key, d_value, *rest = _backward(*saved, *cotangents, with_bias=with_bias, **keywords)
    d_sinks = None if wanted[FLOATS.index("sinks")] is None else rest[-1].sum((-3, -2))
    return [d_query, d_key, d_value, rest[0] if with_bias else None, d_sinks]


def _forward_results(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> list[Any]:
    heads, compute = query.shape[:3], compute_dtype(query.dtype)
    return [
        ShapeDtypeStruct((*heads, value.shape[3]), query.dtype),
        ShapeDtypeStruct(heads, compute),
        ShapeDtypeStruct((*heads, 2), compute),
    ]


def _backward_results(*operands: Any, with_bias: bool, **_: Any) -> list[Any]:
    """The gradients. That of the sinks is left as one term for each query."""
    inputs = Inputs(*operands[:_INPUTS])
    shapes = [inputs.bias.shape] if with_bias and inputs.bias is not None else []
    shapes += [] if inputs.sinks is None else [inputs.query.shape[:3]]
    compute = compute_dtype(inputs.query.dtype)
    return [*inputs[:3], *(ShapeDtypeStruct(shape, compute) for shape in shapes)]


def _backward_axes(*_: Any, with_bias: bool, **__: Any) -> str:
    return f"{INPUT_AXES},btnv,btn2,btnv,btn->btnh,bskh,bskv{',bnts' * with_bias},btn"


def _forward_reference(*operands: Any, **static: Any) -> list[Array]:
    out, log_sum_exp = attend(Inputs(*operands), **static)
    return [out, log_sum_exp, jnp.zeros((*log_sum_exp.shape, 2), log_sum_exp.dtype)]


def _tangent_reference(*operands: Any, **static: Any) -> Sequence[Array]:
    tangents = Inputs(**dict(zip(FLOATS, operands[_SAVED:], strict=True)))
    return tangents_of(lambda *xs: attend(Inputs(*xs), **static), operands[:_INPUTS], tangents)


def _backward_reference(*operands: Any, with_bias: bool, **static: Any) -> Sequence[Array]:
    inputs = Inputs(*operands[:_INPUTS])
    compute = compute_dtype(inputs.query.dtype)
    floats = {"query": inputs.query, "key": inputs.key, "value": inputs.value}
    if with_bias and inputs.bias is not None:
        floats["bias"] = inputs.bias.astype(compute)
    if inputs.sinks is not None:
        floats["sinks"] = jnp.broadcast_to(inputs.sinks.astype(compute), inputs.query.shape[:3])
    cotangents = tuple(x for x in operands[_SAVED:] if x is not None)

    def forward(*differentiated: Array) -> tuple[Array, ...]:
        replaced = inputs._replace(**dict(zip(floats, differentiated, strict=True)))
        return attend(replaced, **static)[: len(cotangents)]

    return jax.vjp(forward, *floats.values())[1](cotangents)


def _xla_is_faster(platform: str, query: Any, key: Any, *_: Any, **__: Any) -> bool:
    """XLA is faster on many short sequences, which leave the GPU kernels' tiles nearly empty.

    Both passes must make the same choice, because only the forward kernel computes ``normalizers``.
    This therefore ignores the axes of ``vmap``, which may map only one of the passes.
    """
    (rows, queries, heads), keys = query.shape[-4:-1], key.shape[-3]
    return platform == "cuda" and max(queries, keys) <= 16 and rows * heads >= 1024


forward = AttentionOp(
    "attention",
    trace_name="dot_product_attention",
    results=_forward_results,
    reference=_forward_reference,
    tangents=_tangents,
    product=Product.BATCHED,
    checkpoint_name=CHECKPOINT_NAME,
    xla_is_faster=_xla_is_faster,
    axes=lambda *_, **__: f"{INPUT_AXES}->btnv,btn,btn2",
    pads_heads=True,
)
_derivative = Derivative(
    "attention_tangent",
    results=lambda *operands, **_: _forward_results(*operands)[:2],
    reference=_tangent_reference,
    saved=_SAVED,
    gradients=_gradients,
)
_backward = AttentionOp(
    "attention_backward",
    trace_name="dot_product_attention_backward",
    results=_backward_results,
    reference=_backward_reference,
    recompute=from_operands(_backward_reference),
    xla_is_faster=_xla_is_faster,
    axes=_backward_axes,
    max_gpu_head_dims=native.CONSTANTS["attention"]["max_gpu_backward_head_dims"],
    pads_heads=True,
)
