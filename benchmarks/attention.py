"""Benchmarks dot_product_attention.

A sample of the queries that share the last KV head is checked against float64 in NumPy.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike
from numpy.typing import NDArray

import jaxops as jo
from benchmarks import flash_attention
from benchmarks.data import independent_normal
from benchmarks.harness import Contender, Workload, flops_per_second, gpu_torch, jitted, on_gpu

HEADS, KEY_HEADS = 32, 8
GROUP = HEADS // KEY_HEADS
CHECKED_TOKENS = 48
MAX_XLA_TOKENS = 8192
"""XLA stores all the scores, and more of them would not fit in memory."""
# The allowed RMS error, relative to the RMS of the exact values.
TOLERANCES = {"bfloat16": 1e-2, "float32": 1e-4}

Backend = Literal["cudnn", "xla"]
Floats = NDArray[np.float64]


class Case(NamedTuple):
    rows: int = 4
    tokens: int = 4096
    dims: int = 128
    dtype: DTypeLike = jnp.bfloat16
    causal: bool = True
    window: int | None = None
    """How many earlier keys a query sees."""
    segments: int | None = None
    """How many sequences are packed into a row."""
    softcap: float | None = None
    mask: bool = False
    """Whether to pass a (B, 1, T, S) mask that hides a random tenth of the pairs."""
    bias: bool = False
    """Whether to pass a (1, N, T, S) bias."""
    sinks: bool = False
    dropout: float = 0.0
    backward: bool = False


class Inputs(NamedTuple):
    query: Array
    key: Array
    value: Array
    bias: Array | None
    mask: Array | None
    segment_ids: Array | None
    sinks: Array | None


def checked_tokens(tokens: int) -> NDArray[np.int32]:
    return np.unique(np.linspace(0, tokens - 1, CHECKED_TOKENS).round().astype(np.int32))


def last_group(queries: Array) -> Array:
    """Selects the checked queries from (B, T, N, H), as (B, group, checked tokens, H)."""
    return queries[:, checked_tokens(queries.shape[1]), -GROUP:].swapaxes(1, 2)


def last_head(keys: Array) -> Array:
    """Selects the last KV head from (B, S, K, H), as (B, 1, S, H)."""
    return keys[:, None, :, -1]


def in_float64(tree: Any) -> Any:
    return jax.tree.map(lambda x: np.asarray(x).astype(np.float64), tree)


def softmax(scores: Floats, visible: NDArray[np.bool_], sinks: Floats | float = -np.inf) -> Floats:
    scores = np.where(visible, scores, -np.inf)
    peaks = scores.max(axis=-1, keepdims=True)
    weights = np.exp(scores - peaks)
    return weights / (weights.sum(axis=-1, keepdims=True) + np.exp(sinks - peaks))


def verdict(found: Sequence[Array], exact: Sequence[Floats]) -> tuple[bool, str]:
    errors = [
        float(np.linalg.norm(x - y) / np.linalg.norm(y))
        for x, y in zip(in_float64(found), exact, strict=True)
    ]
    right = all(error <= TOLERANCES[found[0].dtype.name] for error in errors)
    return right, "error " + ", ".join(f"{error:.1e}" for error in errors)


def _segment_ids(case: Case) -> NDArray[np.int32]:
    starts = np.random.default_rng(0).integers(case.tokens, size=(case.segments or 1) - 1)
    return (np.arange(case.tokens)[:, None] >= starts).sum(axis=1, dtype=np.int32)


def _visible(case: Case, queries: NDArray[np.int32]) -> NDArray[np.bool_]:
    """Which keys these queries attend to, ignoring the random mask."""
    keys, ids = np.arange(case.tokens), _segment_ids(case)
    visible = ids[queries, None] == ids
    if case.causal:
        visible &= keys <= queries[:, None]
    if case.window is not None:
        visible &= keys >= queries[:, None] - case.window
    return visible


@partial(jax.jit, static_argnums=(0, 1))
def _random_mask(rows: int, tokens: int) -> Array:
    kept = jax.random.bernoulli(jax.random.key(0), 0.9, (rows, 1, tokens, tokens))
    return kept | jnp.eye(tokens, dtype=bool)


def _inputs(case: Case) -> Inputs:
    rows, tokens = case.rows, case.tokens
    return Inputs(
        independent_normal(0, (rows, tokens, HEADS, case.dims), case.dtype),
        independent_normal(1, (rows, tokens, KEY_HEADS, case.dims), case.dtype),
        independent_normal(2, (rows, tokens, KEY_HEADS, case.dims), case.dtype),
        independent_normal(3, (1, HEADS, tokens, tokens), case.dtype) if case.bias else None,
        _random_mask(rows, tokens) if case.mask else None,
        jnp.asarray(np.tile(_segment_ids(case), (rows, 1))) if case.segments else None,
        # These are large enough to take a good share of the weight.
        jnp.linspace(3.0, 7.0, HEADS) if case.sinks else None,
    )


def _cotangent(query: Array) -> Array:
    """A cotangent that is zero for the last group's unchecked queries, to keep the check cheap."""
    kept = np.ones((query.shape[1], HEADS, 1), bool)
    kept[:, -GROUP:] = False
    kept[checked_tokens(query.shape[1])] = True
    return jnp.where(kept, independent_normal(4, query.shape, query.dtype), 0)


@jax.jit
def _checked_part(*arrays: Array | None) -> list[Array]:
    """Selects the checked part of the output and ``Inputs``, or of the output and the gradients."""

    def of_pairs(pairs: Array) -> Array:
        return pairs[:, -GROUP:, checked_tokens(pairs.shape[2])]

    def of_sinks(sinks: Array) -> Array:
        return sinks[-GROUP:, None, None]

    parts = [last_group, last_group, last_head, last_head, of_pairs, of_pairs, None, of_sinks]
    return [part(x) for part, x in zip(parts, arrays, strict=False) if part and x is not None]


@partial(jax.jit, static_argnums=0)
def _kept_weights(case: Case, inputs: Inputs) -> Array:
    """Finds which checked weights jaxops keeps, by giving one block of keys one-hot values."""

    def of_block(first: Array) -> Array:
        one_hot = jnp.arange(case.tokens)[:, None, None] == first + jnp.arange(case.dims)
        value = jnp.broadcast_to(one_hot, inputs.value.shape).astype(case.dtype)
        return last_group(_ours(case, inputs._replace(value=value))) > 0

    blocks = lax.map(of_block, jnp.arange(0, case.tokens, case.dims))
    return jnp.moveaxis(blocks, 0, 3).reshape(*blocks.shape[1:4], -1)[..., : case.tokens]


def _dropout_factors(case: Case, inputs: Inputs, visible: NDArray[np.bool_]) -> Floats:
    kept = np.asarray(_kept_weights(case, inputs))
    share = 1 - kept.mean(where=visible)
    assert abs(share - case.dropout) < 0.01, f"jaxops drops {share:.1%} of the weights"
    return kept / np.float64(1 - case.dropout)


def _exact(case: Case, inputs: Inputs, d_out: Array) -> list[Floats]:
    d_outs, query, key, value, *others = in_float64(_checked_part(d_out, *inputs))
    sinks = others.pop() if case.sinks else -np.inf
    visible = _visible(case, checked_tokens(case.tokens)) & (others[-1] != 0 if case.mask else True)
    scale = case.dims**-0.5
    scores, slopes = scale * query @ key.swapaxes(2, 3), scale
    if case.softcap:
        tanh = np.tanh(scores / case.softcap)
        scores, slopes = case.softcap * tanh, scale * (1 - tanh**2)
    weights = softmax(scores + others[0] if case.bias else scores, visible, sinks)
    kept = weights * _dropout_factors(case, inputs, visible) if case.dropout else weights
    out = kept @ value
    if not case.backward:
        return [out]
    deltas = (d_outs * out).sum(-1, keepdims=True)
    d_scores = kept * (d_outs @ value.swapaxes(2, 3)) - weights * deltas
    d_products = d_scores * slopes
    d_key = (d_products.swapaxes(2, 3) @ query).sum(axis=1, keepdims=True)
    d_value = (kept.swapaxes(2, 3) @ d_outs).sum(axis=1, keepdims=True)
    d_bias = [d_scores.sum(axis=0, keepdims=True)] if case.bias else []
    d_sinks = ((weights.sum(-1, keepdims=True) - 1) * deltas).sum(0).sum(1, keepdims=True)
    return [out, d_products @ key, d_key, d_value, *d_bias, *[d_sinks] * case.sinks]


def _options(case: Case) -> dict[str, Any]:
    window = None if case.window is None else (case.window, case.tokens * (not case.causal))
    return {"is_causal": case.causal, "local_window_size": window}


def _ours(case: Case, inputs: Inputs) -> Array:
    return jo.dot_product_attention(
        *inputs[:5],
        softcap=case.softcap,
        segment_ids=inputs.segment_ids,
        sinks=inputs.sinks,
        dropout_rate=case.dropout,
        dropout_key=jax.random.key(0) if case.dropout else None,
        **_options(case),
    )


def _jax_nn(case: Case, backend: Backend, precision: str | None, inputs: Inputs) -> Array:
    if (ids := inputs.segment_ids) is not None:
        together = ids[:, None, :, None] == ids[:, None, None, :]
        inputs = inputs._replace(mask=together if inputs.mask is None else together & inputs.mask)
    with jax.default_matmul_precision(precision):
        return jax.nn.dot_product_attention(*inputs[:5], implementation=backend, **_options(case))


def _capped_and_causal(case: Case, inputs: Inputs) -> Array:
    """What ``jax.nn`` would do, if it had a softcap."""
    assert case.softcap is not None
    query = inputs.query.reshape(case.rows, case.tokens, KEY_HEADS, GROUP, case.dims)
    scores = jnp.einsum("btkgh,bskh->bkgts", query, inputs.key, preferred_element_type=jnp.float32)
    scores = case.softcap * jnp.tanh(scores * (case.dims**-0.5 / case.softcap))
    weights = jax.nn.softmax(jnp.where(jnp.tri(case.tokens, dtype=bool), scores, -jnp.inf))
    out = jnp.einsum("bkgts,bskh->btkgh", weights.astype(case.dtype), inputs.value)
    return out.reshape(inputs.query.shape)


def _passes(case: Case, attend: Callable[[Inputs], Array], inputs: Inputs, d_out: Array) -> Any:
    """The output, and with ``case.backward`` the gradient of each floating input."""
    if not case.backward:
        return (attend(inputs),)
    integers = {"mask": inputs.mask, "segment_ids": inputs.segment_ids}
    floats = inputs._replace(mask=None, segment_ids=None)
    out, pull_back = jax.vjp(lambda floats: attend(floats._replace(**integers)), floats)
    return (out, *pull_back(d_out)[0])


def _contender(
    name: str, case: Case, attend: Callable[[Inputs], Array], inputs: Inputs, d_out: Array
) -> Contender:
    return jitted(name, partial(_passes, case, attend), inputs, d_out)


def _judge(case: Case, inputs: Inputs, d_out: Array) -> Callable[[Any], tuple[bool, str]]:
    exact = _exact(case, inputs, d_out)
    return lambda result: verdict(_checked_part(*result), exact)


def _flash_attention_3(case: Case, inputs: Inputs, d_out: Array) -> Iterator[Contender]:
    is_plain = case._replace(rows=0, tokens=0, causal=True, backward=False) == Case(0, 0)
    if not (is_plain and flash_attention.has_version_3()):
        return

    def attend(inputs: Inputs) -> Array:
        return flash_attention.version_3(*inputs[:3], causal=case.causal)

    yield _contender("FA3", case, attend, inputs, d_out)
    if case.backward:
        both = partial(flash_attention.deterministic_version_3, causal=case.causal)
        yield jitted("FA3 deterministic", both, *inputs[:3], d_out)


def _with_dropout(case: Case, inputs: Inputs, d_out: Array) -> Iterator[Contender]:
    """``jax.nn`` has no dropout, so the peers come from PyTorch."""
    if gpu_torch():
        options: Any = {"causal": case.causal, "dropout": case.dropout, "backward": case.backward}
        tensors = cache(partial(flash_attention.to_torch, [*inputs[:3], d_out]))

        def run(backend: str) -> list[Any]:
            return flash_attention.in_torch(backend, tensors(), **options)

        for name, backend in flash_attention.TORCH_BACKENDS.items():
            yield Contender(name, partial(run, backend))


def _contenders(case: Case, inputs: Inputs, d_out: Array) -> Iterator[Contender]:
    def contender(name: str, attend: Callable[..., Array], *options: Any) -> Contender:
        return _contender(name, case, partial(attend, case, *options), inputs, d_out)

    yield contender("jaxops", _ours)
    if case.sinks or case.dropout:
        plain, inputs = case._replace(sinks=False, dropout=0.0), inputs._replace(sinks=None)
        without = _contender("jaxops without", plain, partial(_ours, plain), inputs, d_out)
        yield without._replace(judge=_judge(plain, inputs, d_out))
        for peer in _with_dropout(case, inputs, d_out) if case.dropout else ():
            yield peer._replace(judge=lambda _: (True, "not checked, since it has another mask"))
    elif case.softcap:
        yield contender("XLA", _capped_and_causal)
    else:
        if on_gpu():
            yield contender("cuDNN", _jax_nn, "cudnn", None)
        yield from _flash_attention_3(case, inputs, d_out)
        if case.tokens <= MAX_XLA_TOKENS:
            yield contender("XLA", _jax_nn, "xla", None)
        if on_gpu() and case.dtype == jnp.float32:
            yield contender("XLA highest", _jax_nn, "xla", "highest")


def workload(case: Case) -> Workload:
    inputs = _inputs(case)
    d_out = _cotangent(inputs.query) if case.backward else inputs.query
    visible = _visible(case, np.arange(case.tokens, dtype=np.int32))
    pairs = case.rows * HEADS * int(np.count_nonzero(visible))
    matmuls = 7 if case.backward else 2
    return Workload(
        _contenders(case, inputs, d_out),
        _judge(case, inputs, d_out),
        2 * matmuls * pairs * case.dims / flops_per_second(),
        "errors are of the output, then of each gradient" if case.backward else "",
    )
