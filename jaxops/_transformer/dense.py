"""The product of rows with a weight matrix."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.typing import ArrayLike

from jaxops._batches import split_as, split_of
from jaxops._checks import Checks
from jaxops._derivative import Derivative
from jaxops._floats import wide_dtype
from jaxops._primitive import Default, Implementation
from jaxops._transformer.kernels import RowOp, rows, vector

_FEW_ROWS = 16


def linear(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    implementation: Implementation = None,
) -> Array:
    """``x @ weight.T + bias``, summed in float32 or wider and rounded to the dtype of ``x``.

    A weight that is narrower than ``x`` is read as it is. float32 is never cut to TF32.

    Args:
        x: (..., in).
        weight: (out, in), as checkpoints store it.
        bias: (out,).
    """
    check = Checks("linear")
    check.implementation(implementation)
    x, weight = rows(check, "x", x), check.floats("weight", weight)
    if weight.ndim != 2 or weight.shape[1] != x.shape[-1]:
        is_transposed = weight.ndim == 2 and len(weight) == x.shape[-1]
        remedy = "pass weight.T" if is_transposed else "give a row for each output"
        raise check.value_error(
            f"weight must have shape (out, {x.shape[-1]}) for x of shape {x.shape}, "
            f"got {weight.shape}; {remedy}"
        )
    bias = vector(check, "bias", bias, len(weight), f"weight of shape {weight.shape}")
    return split_as(
        _split_of_product(x, weight),
        lambda x, *rest: _product(x, *rest, implementation=implementation).astype(x.dtype),
        x,
        weight,
        bias,
    )


def _product(x: Array, weight: Array, bias: Array | None = None, **keywords: Any) -> Array:
    """Widens ``x`` until the kernels take the others as they are."""
    wide = wide_dtype(*(each.dtype for each in (x, weight, bias) if each is not None))
    dtype = x.dtype if x.dtype == weight.dtype and wide == wide_dtype(x.dtype) else wide
    if bias is not None and bias.dtype != dtype:
        bias = bias.astype(wide)
    return _linear(x.astype(dtype), weight, bias, **keywords)[0]


def _split_of_product(x: Array, weight: Array) -> tuple[Any, ...]:
    leading, columns = split_of(x)[:-1], split_of(weight)[0]
    used = {axis for entry in leading for axis in _axes(entry)}
    return (*leading, None if used.intersection(_axes(columns)) else columns)


def _axes(entry: Any) -> tuple[Any, ...]:
    return entry if isinstance(entry, tuple) else () if entry is None else (entry,)


def _reference(x: Array, weight: Array, bias: Array | None) -> list[Array]:
    sums = jnp.einsum(
        "...k,nk->...n",
        x,
        weight.astype(x.dtype),
        # By default a GPU cuts float32 to TF32, and a TPU float16 to bfloat16.
        precision=None if x.dtype == jnp.bfloat16 else lax.Precision.HIGHEST,
        preferred_element_type=x.dtype if bias is None else wide_dtype(x.dtype),
    )
    if bias is not None:
        sums += jnp.broadcast_to(bias.astype(sums.dtype), sums.shape)
    return [sums.astype(x.dtype)]


def _tangents(operands: Any, results: Any, tangents: Any, **keywords: Any) -> list[Array]:
    """Each factor is kept only if the other one moves."""
    (x, weight, _), (d_x, d_weight, d_bias), (out,) = operands, tangents, results
    terms: list[Array] = []
    if d_x is not None:
        terms += _along_x(weight, d_x, **keywords)
    if d_weight is not None:
        terms += _along_weight(x, d_weight, **keywords)
    if d_bias is not None:
        rank = keywords["batch_rank"]
        column = jnp.expand_dims(d_bias, range(rank, out.ndim - 1)).astype(wide_dtype(out.dtype))
        terms.append((jnp.zeros_like(out, column.dtype) + column).astype(out.dtype))
    return [sum(terms[1:], terms[0])]


def _x_gradient(saved: Any, cotangents: Any, wanted: Any, **keywords: Any) -> list[Array]:
    return [_product(cotangents[0], saved[0].mT, **_for_gradients(keywords))]


def _weight_gradient(saved: Any, cotangents: Any, wanted: Any, **keywords: Any) -> list[Array]:
    (x,), (d_out,), (weight,) = saved, cotangents, wanted
    rank, keywords = keywords["batch_rank"], _for_gradients(keywords)
    if math.prod(weight.shape[:rank]) == 1 and x.shape[:rank] == d_out.shape[:rank]:
        # The rows of a batch that shares the weight make one product.
        keywords["batch_rank"] = rank = 0

    def run(x: Array, d_out: Array) -> Array:
        def as_columns(y: Array) -> Array:
            return y.reshape(*y.shape[:rank], math.prod(y.shape[rank:-1]), y.shape[-1]).mT

        d_weight = _product(as_columns(d_out), as_columns(x), **keywords)
        return d_weight if rank else d_weight.reshape(weight.shape)

    return [split_as((*split_of(d_out)[:rank], *[None] * (weight.ndim - rank)), run, x, d_out)]


def _for_gradients(keywords: dict[str, Any]) -> dict[str, Any]:
    """The kernels would need a transposed copy, which XLA's product does without."""
    return keywords | {"implementation": keywords["implementation"] or "xla"}


def _results(x: Any, weight: Any, *_: Any) -> list[ShapeDtypeStruct]:
    return [ShapeDtypeStruct((*x.shape[:-1], weight.shape[0]), x.dtype)]


class _Linear(RowOp):
    def _defaults_to_native(self, platform: str | None, ctx: Any) -> bool:
        (_, weight, *_), (out,) = ctx.avals_in, ctx.avals_out
        columns = math.prod(weight.shape[:-1])
        return super()._defaults_to_native(platform, ctx) and out.size <= _FEW_ROWS * columns


_linear = _Linear(
    "linear",
    results=_results,
    reference=_reference,
    tangents=_tangents,
    default=Default.NATIVE_ON_ONE_DEVICE,
    floats=2,
    axes="...k,Nk,N->...N",
)
_along_x = Derivative(
    "linear_tangent_of_x",
    results=lambda weight, d_x: _results(d_x, weight),
    reference=lambda weight, d_x: _reference(d_x, weight, None),
    saved=1,
    gradients=_x_gradient,
)
_along_weight = Derivative(
    "linear_tangent_of_weight",
    results=_results,
    reference=lambda x, d_weight: _reference(x, d_weight, None),
    saved=1,
    gradients=_weight_gradient,
)
