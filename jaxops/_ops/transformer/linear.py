"""The linear layer: a matmul of rows with a weight matrix, plus a bias."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.interpreters import mlir
from jax.typing import ArrayLike

from jaxops._core.batches import batch_shape, call_sharded, spec_of, unless_used
from jaxops._core.checkpointing import Product
from jaxops._core.checks import Checks
from jaxops._core.derivative import Derivative
from jaxops._core.floats import compute_dtype, converted, full_precision
from jaxops._core.lowering import device_count
from jaxops._core.native import CONSTANTS
from jaxops._core.partitioner import Axes
from jaxops._core.primitive import Default, Implementation, from_operands
from jaxops._ops.transformer.row_op import RowOp

MAX_GEMV_ROWS: int = CONSTANTS["transformer"]["max_gemv_rows"]
TILES: Sequence[tuple[int, int]] = tuple(CONSTANTS["transformer"]["gemv_tiles"])
"""The (rows, columns) of the GPU's GEMV tiles. The ``tile`` keyword numbers them from 1."""


def linear(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    implementation: Implementation = None,
) -> Array:
    """Computes the linear layer ``x @ weight.T + bias``, with shape (..., out).

    The sums are accumulated in float32, or in float64 if an operand is float64, and rounded once to
    the dtype of ``x``. float32 operands are never reduced to TF32. A weight with a smaller dtype
    than ``x`` is read as it is stored, without a converted copy.

    Args:
        x: the input, of shape (..., in).
        weight: of shape (out, in), which is how checkpoints store it.
        bias: of shape (out,), or None.
    """
    check = Checks("linear")
    check.implementation(implementation)
    x, weight = check.rows("x", x), check.floats("weight", weight)
    if weight.ndim != 2 or weight.shape[1] != x.shape[-1]:
        is_transposed = weight.ndim == 2 and len(weight) == x.shape[-1]
        remedy = "pass weight.T" if is_transposed else "give a row for each output"
        raise check.value_error(
            f"weight must have shape (out, {x.shape[-1]}) for x of shape {x.shape}, "
            f"got {weight.shape}; {remedy}"
        )
    bias = check.vector("bias", bias, len(weight), f"weight of shape {weight.shape}")
    return call_sharded(
        _split_of_result(x, weight),
        lambda x, *rest: converted(product(x, *rest, implementation=implementation), x.dtype),
        x,
        weight,
        bias,
    )


def product(x: Array, weight: Array, bias: Array | None = None, **keywords: Any) -> Array:
    """Converts ``x`` and the bias to dtypes that the kernels accept with this weight, and runs."""
    compute = compute_dtype(*(each.dtype for each in (x, weight, bias) if each is not None))
    dtype = x.dtype if x.dtype == weight.dtype and compute == compute_dtype(x.dtype) else compute
    if bias is not None and bias.dtype != dtype:
        bias = converted(bias, compute)
    return _linear(converted(x, dtype), weight, bias, **keywords)[0]


def _split_of_result(x: Array, weight: Array) -> tuple[Any, ...]:
    leading, columns = spec_of(x)[:-1], spec_of(weight)[0]
    return (*leading, unless_used(columns, leading))


def _contract(subscripts: str, left: Array, right: Array, *, rounded: bool) -> Array:
    if left.dtype.itemsize == 1:
        # A GPU's 8-bit matmul accumulates in less than float32, and clamps on overflow.
        left, right = (converted(y, jnp.bfloat16) for y in (left, right))
        return _contract(subscripts, left, right, rounded=False)
    return jnp.einsum(
        subscripts,
        left,
        converted(right, left.dtype),
        precision=full_precision(left.dtype),
        preferred_element_type=left.dtype if rounded else compute_dtype(left.dtype),
    )


def _reference(
    x: Array, weight: Array, bias: Array | None, xla_rounds: bool = False
) -> list[Array]:
    sums = _contract("...k,nk->...n", x, weight, rounded=xla_rounds and bias is None)
    if bias is not None:
        sums += jnp.broadcast_to(converted(bias, sums.dtype), sums.shape)
    return [converted(sums, x.dtype)]


def _weight_gradient_reference(d_out: Array, x: Array, xla_rounds: bool = False) -> list[Array]:
    return [converted(_contract("...n,...k->nk", d_out, x, rounded=xla_rounds), d_out.dtype)]


def _tangents(operands: Any, results: Any, tangents: Any, **keywords: Any) -> list[Array]:
    """One term per tangent, so that ``x`` and the weight are saved only if they are needed."""
    (x, weight, _), (d_x, d_weight, d_bias), (out,) = operands, tangents, results
    keywords.pop("tile", None)
    terms: list[Array] = []
    if d_x is not None:
        terms += _tangent_of_x(weight, d_x, **keywords)
    if d_weight is not None:
        terms += _tangent_of_weight(x, d_weight, **keywords)
    if d_bias is not None:
        terms.append(jnp.expand_dims(d_bias, range(keywords["batch_rank"], out.ndim - 1)))
    first, *others = (_broadcast_like(out, term) for term in terms)
    return [sum(others, first)]


def _broadcast_like(out: Array, term: Array) -> Array:
    """Broadcasts in the compute dtype, because the transpose of a broadcast is a sum."""
    if term.shape != out.shape:
        sharding = jax.typeof(out).sharding if any(spec_of(out)) else None
        term = converted(term, compute_dtype(out.dtype))
        term = jnp.broadcast_to(term, out.shape, out_sharding=sharding)
    return converted(term, out.dtype)


def _x_gradient(saved: Any, cotangents: Any, wanted: Any, **keywords: Any) -> list[Array]:
    return [product(cotangents[0], saved[0].mT, **_for_gradients(keywords))]


def _weight_gradient(saved: Any, cotangents: Any, wanted: Any, **keywords: Any) -> list[Array]:
    (x,), (d_out,), (weight,) = saved, cotangents, wanted
    rank, keywords = keywords["batch_rank"], _for_gradients(keywords)
    if math.prod(weight.shape[:rank]) == 1 and x.shape[:rank] == d_out.shape[:rank]:
        # If the batch shares the weight, all of its rows go into one matmul.
        keywords["batch_rank"] = rank = 0

    def run(x: Array, d_out: Array) -> Array:
        (d_weight,) = _weight_gradient_op(d_out, x, **keywords)
        return d_weight if rank else d_weight.reshape(weight.shape)

    return [call_sharded((*spec_of(d_out)[:rank], *[None] * (weight.ndim - rank)), run, x, d_out)]


def _for_gradients(keywords: dict[str, Any]) -> dict[str, Any]:
    """Gradients default to XLA, whose matmul needs no transposed copy of an operand."""
    return keywords | {"implementation": keywords["implementation"] or "xla"}


def _results(x: Any, weight: Any, *_: Any, **__: Any) -> list[ShapeDtypeStruct]:
    return [ShapeDtypeStruct((*x.shape[:-1], weight.shape[0]), x.dtype)]


class _MatmulOp(RowOp):
    """A matmul whose result is rounded only once.

    The reference lets XLA produce the result's dtype directly only for a matrix on one device. For
    a vector XLA would round each term, and on several devices it would round each partial sum.
    """

    def _lower_reference(
        self, platform: str | None, ctx: Any, *operands: Any, **params: Any
    ) -> Sequence[Any]:
        *rows, columns = ctx.avals_out[0].shape[params["batch_rank"] :]
        is_matrix = min(math.prod(rows), columns) > 1
        params["static"] = (("xla_rounds", is_matrix and device_count(ctx) == 1),)
        return super()._lower_reference(platform, ctx, *operands, **params)

    def _run_part(
        self, call: Callable[..., Sequence[Array]], summed: Sequence[Axes], *operands: Array
    ) -> Sequence[Array]:
        (left, right, *bias), (axes,) = operands, summed
        if not axes:
            return call(*operands)
        compute = compute_dtype(left.dtype)
        bias_once = [jnp.where(lax.axis_index(axes) == 0, each.astype(compute), 0) for each in bias]
        (sums,) = call(left.astype(compute), right, *bias_once)
        return [converted(lax.psum(sums, axes), left.dtype)]


class _WeightGradientOp(_MatmulOp):
    """The weight's gradient, a sum of outer products of rows, computed by ``linear``'s kernel.

    The kernel needs all rows along one axis. They are reshaped only after XLA has partitioned the
    program, because an earlier reshape would make it gather a sharded sequence.
    """

    def _lower(
        self, platform: str | None, ctx: Any, *operands: Any, **params: Any
    ) -> Sequence[Any]:
        if platform and params["implementation"] == "native":
            return self._lower_kernel(platform, ctx, *operands, **params)
        return self._lower_reference(platform, ctx, *operands, **params)

    def _lower_whole(
        self, platform: str, ctx: Any, *operands: Any, batch_rank: int, **_: Any
    ) -> Sequence[Any]:
        def multiply(*factors: Array) -> Sequence[Array]:
            columns = (y.reshape(*y.shape[:batch_rank], -1, y.shape[-1]).mT for y in factors)
            return _linear(*columns, None, batch_rank=batch_rank, implementation="native")

        return mlir.lower_fun(multiply, multiple_results=True)(ctx, *operands)


class _LinearOp(_MatmulOp):
    def _batch(
        self, operands: Sequence[Array], axes: Sequence[int | None], batch_rank: int, **params: Any
    ) -> tuple[Sequence[Array], list[int]]:
        """If only ``x`` is mapped, adds rows to it, so that an outer ``vmap`` copies no weight."""
        (x, *rest), (axis, *others) = operands, axes
        if axis is None or any(each is not None for each in others) or any(spec_of(x)):
            return super()._batch(operands, axes, batch_rank, **params)
        x = jnp.moveaxis(x, axis, batch_rank)
        return self._bind([x, *rest], batch_rank=batch_rank, **params), [batch_rank]


def _xla_is_faster(
    platform: str, x: Any, weight: Any, *rest: Any, batch_rank: int, **_: Any
) -> bool:
    columns, depth = math.prod(weight.shape[:-1]), weight.shape[-1]
    batch = batch_shape([each for each in (x, weight, *rest) if each is not None], batch_rank)
    outputs = math.prod((*batch, *x.shape[batch_rank:-1], weight.shape[-2]))
    # A GPU block computes a few whole columns, so it would get far too much or too little work.
    is_lopsided = min(columns, depth) < 512 and max(columns, depth) > 2**14
    # 3xTF32 takes three tensor core matmuls, which is not worth it for a single row.
    is_large_float32_gemv = (
        outputs == columns and weight.dtype == jnp.float32 and weight.size >= 2**24
    )
    return outputs > MAX_GEMV_ROWS * columns or (
        platform == "cuda" and (is_lopsided or is_large_float32_gemv)
    )


_linear = _LinearOp(
    "linear",
    results=_results,
    reference=_reference,
    tangents=_tangents,
    default=Default.NATIVE_ON_ONE_DEVICE,
    xla_is_faster=_xla_is_faster,
    product=Product.UNBATCHED,
    floats=2,
    axes="...K,NK,N->...N",
)
_weight_gradient_op = _WeightGradientOp(
    "linear_weight_gradient",
    results=lambda d_out, x: [ShapeDtypeStruct((d_out.shape[-1], x.shape[-1]), d_out.dtype)],
    reference=_weight_gradient_reference,
    recompute=from_operands(_weight_gradient_reference),
    axes="...N,...K->NK",
)
_tangent_of_x = Derivative(
    "linear_tangent_of_x",
    results=lambda weight, d_x: _results(d_x, weight),
    reference=lambda weight, d_x: _reference(d_x, weight, None),
    saved=1,
    gradients=_x_gradient,
)
_tangent_of_weight = Derivative(
    "linear_tangent_of_weight",
    results=_results,
    reference=lambda x, d_weight: _reference(x, d_weight, None),
    saved=1,
    gradients=_weight_gradient,
)
