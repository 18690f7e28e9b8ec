"""Benchmarks the transformer ops, alone and in a layer. Plain JAX in float32 checks the results."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

import jaxops as jo
from benchmarks import plain_llama as plain
from benchmarks.data import independent_normal
from benchmarks.harness import (
    Contender,
    Workload,
    bytes_per_second,
    flops_per_second,
    jitted,
    relative_errors,
)
from benchmarks.llama import LLAMA_1B, TOLERANCE, random_weights

Function = Callable[..., Any]


def _draw(dtype: DTypeLike, *shapes: tuple[int, ...]) -> list[Array]:
    return [independent_normal(seed, shape, dtype) for seed, shape in enumerate(shapes)]


def _judge(function: Function, operands: Any, tolerance: float) -> Function:
    def judge(found: Any) -> tuple[bool, str]:
        in_float32 = jax.tree.map(jnp.float32, operands)
        with jax.default_matmul_precision("highest"):
            exact = jax.jit(function)(*in_float32)
        return relative_errors(jax.tree.leaves(found), jax.tree.leaves(exact), tolerance)

    return judge


def _tolerance(dtype: DTypeLike, roundings: int = 1) -> float:
    """The tolerance has a minimum, because in float32 the check is no more accurate than jaxops."""
    return max(float(jnp.finfo(dtype).eps), 2e-6) * roundings**0.5


def _bound_by_memory(ours: Function, peer: Function, operands: Sequence[Array]) -> Workload:
    arrays = jax.tree.leaves((operands, jax.eval_shape(peer, *operands)))
    return Workload(
        [jitted("jaxops", ours, *operands), jitted("JAX", peer, *operands)],
        _judge(peer, operands, _tolerance(operands[0].dtype)),
        sum(x.size * x.dtype.itemsize for x in arrays) / bytes_per_second(),
    )


def pulled_back(function: Function, cotangent: Array, *operands: Array) -> Any:
    return jax.vjp(function, *operands)[1](cotangent)


def _compare(
    ours: Function, peer: Function, dtype: DTypeLike, backward: bool, *shapes: tuple[int, ...]
) -> Workload:
    if not backward:
        return _bound_by_memory(ours, peer, _draw(dtype, *shapes))
    operands = _draw(dtype, shapes[0], *shapes)
    return _bound_by_memory(partial(pulled_back, ours), partial(pulled_back, peer), operands)


def rms_norm(rows: int, width: int, dtype: DTypeLike, backward: bool = False) -> Workload:
    return _compare(jo.rms_norm, plain.rms_norm, dtype, backward, (rows, width), (width,))


def add_rms_norm(rows: int, width: int, dtype: DTypeLike) -> Workload:
    ours, shape = partial(jo.add_rms_norm, implementation="native"), (rows, width)
    return _compare(ours, plain.add_rms_norm, dtype, False, shape, shape, (width,))


def swiglu(rows: int, width: int, dtype: DTypeLike, backward: bool = False) -> Workload:
    ours = partial(jo.swiglu, implementation="native")
    return _compare(ours, plain.swiglu, dtype, backward, (rows, width), (rows, width))


def rope(tokens: int, heads: int, dims: int, dtype: DTypeLike) -> Workload:
    """Uses small positions, because the baseline computes its angles in float32."""
    frequencies = jnp.asarray(1e4 ** -(np.arange(0, dims, 2) / dims), jnp.float32)
    ours = partial(jo.rope, frequencies=frequencies, implementation="native")
    operands = [*_draw(dtype, (tokens, heads, dims)), jnp.arange(tokens) % 64]
    return _bound_by_memory(ours, partial(plain.rope, frequencies=frequencies), operands)


def quantize(rows: int, width: int, dtype: DTypeLike, group_size: int | None = None) -> Workload:
    """Quantizes bfloat16. The baseline is the usual formula, whose ties may fall the other way."""
    (x,), is_integer = _draw(jnp.bfloat16, (rows, width)), jnp.issubdtype(dtype, jnp.integer)
    largest = float(jnp.iinfo(dtype).max if is_integer else jnp.finfo(dtype).max)

    def peer(x: Array) -> jo.Quantized:
        groups = jnp.float32(x).reshape(rows, -1, group_size or width)
        scales = abs(groups).max(-1) / largest
        scaled = (groups / scales[..., None]).reshape(x.shape)
        return jo.Quantized((jnp.round(scaled) if is_integer else scaled).astype(dtype), scales)

    @jax.jit
    def error(found: jo.Quantized, x: Array) -> Array:
        return jnp.linalg.vector_norm(found.dequantize() - x)

    def judge(found: jo.Quantized) -> tuple[bool, str]:
        ratio = float(error(found, x) / error(jax.jit(peer)(x), x))
        return ratio < 1.001, f"{ratio:.4f} of the formula's error"

    ours = partial(jo.quantize, dtype=dtype, group_size=group_size)
    moved = x.size * (2 + jax.dtypes.itemsize_bits(dtype) / 8 + 4 / (group_size or width))
    contenders = [jitted("jaxops", ours, x), jitted("JAX", peer, x)]
    return Workload(contenders, judge, moved / bytes_per_second())


def linear(rows: int, outputs: int, inputs: int, dtype: DTypeLike, **options: Any) -> Workload:
    """Chains matmuls from inputs to outputs and back. Each has its own weight, to miss caches."""
    weight_bytes = outputs * inputs * jnp.dtype(dtype).itemsize
    pairs = int(np.clip(2**29 // weight_bytes, 1, 16))
    x, *weights = _draw(dtype, (rows, inputs), *[(outputs, inputs), (inputs, outputs)] * pairs)
    weights = [weight * weight.shape[1] ** -0.5 for weight in weights]

    def chain(matmul: Function, x: Array, weights: list[Array]) -> Array:
        for weight in weights:
            x = matmul(x, weight)
        return x

    matmuls: dict[str, Function] = {"jaxops": partial(jo.linear, **options), "JAX": plain.linear}
    return Workload(
        [
            jitted(name, partial(chain, matmul), x, weights)._replace(share=len(weights))
            for name, matmul in matmuls.items()
        ],
        _judge(partial(chain, plain.linear), (x, weights), _tolerance(dtype, len(weights))),
        max(weight_bytes / bytes_per_second(), 2 * rows * outputs * inputs / flops_per_second()),
        f"one of {len(weights)} matmuls",
    )


def in_layer(rows: int, tokens: int, backward: bool) -> Workload:
    """A layer of Llama-3.2-1B with the defaults, then with each op forced to native or XLA."""
    config = LLAMA_1B._replace(num_hidden_layers=1, vocab_size=1)
    (layer,) = random_weights(config).layers
    streams = _draw(jnp.bfloat16, *[(rows, tokens, config.hidden_size)] * 3)
    attend = partial(jo.dot_product_attention, is_causal=True)

    def program(ops: plain.Ops, layer: Any, x: Array, residual: Array, cotangent: Array) -> Any:
        def run(layer: Any, *streams: Array) -> tuple[Array, Array]:
            return plain.run_layer(config, ops, attend, layer, jnp.arange(tokens), *streams)

        if not backward:
            return run(layer, x, residual)
        return jax.vjp(run, layer, x, residual)[1]((cotangent, cotangent))

    def contender(name: str, ops: plain.Ops) -> Contender:
        return jitted(name, partial(program, ops), layer, *streams)

    ours = plain.Ops(*(getattr(jo, op) for op in plain.Ops._fields))
    forced = [
        contender(
            f"{op} {how}", ours._replace(**{op: partial(getattr(jo, op), implementation=how)})
        )
        for op in ("add_rms_norm", "swiglu", "rope")
        for how in ("native", "xla")
    ]
    contenders = [contender("jaxops", ours), *forced, contender("JAX", plain.Ops())]
    return Workload(contenders, _judge(partial(program, plain.Ops()), (layer, *streams), TOLERANCE))
