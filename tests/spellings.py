"""Plain JAX that ``optimize`` must find, and near misses that it must not take for the same op.

Each entry is a function and its operands. Equal extents let a wrong axis pass every shape check.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from jax import lax

from benchmarks import plain_llama
from tests.rewriting import normals

MATCHES, NEAR_MISSES = {}, {}


def table(op, operands, matches, near_misses):
    for target, entries in [(MATCHES, matches), (NEAR_MISSES, near_misses)]:
        for name, entry in entries.items():
            target[op, name] = entry if isinstance(entry, tuple) else (entry, operands)


def halved(function):
    return lambda *xs: function(*(x.astype("bfloat16") for x in xs))


def squared(q, x):
    return jnp.sum((q[:, None] - x[None]) ** 2, -1)


def expanded(q, x, factor=2):
    return (q**2).sum(1)[:, None] + (x * x).sum(1) - factor * q @ x.T


def nearest(distances):
    return lax.top_k(-distances, 3)


def sorted_and_taken(distances, shown=None):
    indices = jnp.argsort(distances, axis=1)[:, 1:4]
    return indices, jnp.take_along_axis(distances if shown is None else shown, indices, 1)


POINTS, EYE = normals((20, 20), (20, 20)), np.eye(20, dtype=bool)
table(
    "knn",
    POINTS,
    {
        "differences": lambda q, x: nearest(squared(q, x)),
        "swapped": lambda q, x: nearest(jnp.square(x - q[:, None]).sum(2)),
        "norm": lambda q, x: jnp.argsort(jnp.linalg.norm(q[:, None] - x, axis=-1))[:, :3],
        "mean": lambda q, x: nearest(((q[:, None] - x) ** 2).mean(-1)),
        "vmap": jax.vmap(lambda q, x: nearest(jnp.sqrt(((x - q) ** 2).sum(1) + 0.1)), (0, None)),
        "by_columns": lambda q, x: jnp.sort(squared(x, q), axis=0)[:3],
        "expanded": lambda q, x: nearest(expanded(q, x)),
        "clamped": lambda q, x: sorted_and_taken(jnp.sqrt(jnp.maximum(expanded(q, x), 0))),
        "negated": lambda q, x: lax.top_k(
            2 * jnp.einsum("qd,xd->qx", q, x)
            - jnp.linalg.norm(x, axis=1) ** 2
            - jnp.einsum("qd,qd->q", q, q)[:, None],
            3,
        ),
        "no_own_square": lambda q, x: nearest(0.5 * (x**2).sum(1) - q @ x.T),
        "absolute": lambda q, x: nearest((jnp.abs(q[:, None] - x) ** 2).sum(-1)),
        "tiny_floor": lambda q, x: nearest(jnp.sqrt(jnp.maximum(expanded(q, x), 1e-12))),
        "high_floor": lambda q, x: nearest(jnp.maximum(expanded(q, x), 30)),
        "cosine": lambda q, x: nearest(1 - q @ x.T),
        "manhattan": lambda q, x: nearest(jnp.abs(q[:, None] - x).sum(-1)),
        "dot": lambda q, x: sorted_and_taken(-(similar := q @ x.T / 3), similar),
        "descending": lambda q, x: jnp.argsort(q @ x.T, descending=True)[:, :3],
        "eye": lambda _, x: nearest(jnp.where(jnp.eye(20, dtype=bool), jnp.inf, squared(x, x))),
        "added_eye": lambda _, x: nearest(squared(x, x) + 1e9 * jnp.eye(20)),
        "diagonal": lambda _, x: nearest(jnp.fill_diagonal(expanded(x, x), jnp.inf, inplace=False)),
        "small_far": lambda _, x: nearest(jnp.where(~EYE, squared(x, x), 25.0)),
        "batched": (jax.vmap(lambda q, x: nearest(squared(q, x))), normals((2, 5, 4), (2, 9, 4))),
        "images": (
            lambda q, x: nearest(((q[:, None] - x) ** 2).sum((2, 3))),
            normals((5, 3, 4), (9, 3, 4)),
        ),
        "used_elsewhere": lambda q, x: (nearest(d := squared(q, x)), d.mean(0)),
    },
    {
        "farthest": lambda q, x: lax.top_k(squared(q, x), 3),
        "sorted_from_the_far_end": lambda q, x: jnp.argsort(-squared(q, x))[:, :3],
        "reversed_ties": lambda q, x: jnp.argsort(q @ x.T)[:, ::-1][:, :3],
        "least_product": lambda q, x: nearest(q @ x.T),
        "summed_over_rows": lambda q, x: nearest(jnp.sum((q[:, None] - x) ** 2, 1)),
        "sum_for_difference": lambda q, x: nearest(jnp.sum((q[:, None] + x) ** 2, -1)),
        "cubes": lambda q, x: nearest(jnp.sum((q[:, None] - x) ** 3, -1)),
        "another_factor": lambda q, x: nearest(expanded(q, x, 3)),
        "squares_swapped": lambda q, x: nearest(
            (q**2).sum(1) + (x**2).sum(1)[:, None] - 2 * q @ x.T
        ),
        "not_transposed": lambda q, x: nearest((q**2).sum(1)[:, None] + (x**2).sum(1) - 2 * q @ x),
        "ceiling": lambda q, x: nearest(jnp.minimum(expanded(q, x), 30)),
        "floor_of_each": lambda q, x: nearest(jnp.maximum(expanded(q, x), 30 * x)),
        "plus_the_product": lambda q, x: nearest(1 + q @ x.T),
        "root_of_each": lambda q, x: nearest((jnp.abs(q[:, None] - x) ** 0.5).sum(-1)),
        "greatest": lambda q, x: nearest(jnp.abs(q[:, None] - x).max(-1)),
        "weighted": lambda q, x: nearest(jnp.sum((q[:, None] - x) ** 2 * x[0], -1)),
        "rounded": lambda q, x: nearest(squared(q, x).astype("bfloat16").astype("float32")),
        "stopped": lambda q, x: nearest(lax.stop_gradient(squared(q, x))),
        "eye_of_two_sets": lambda q, x: nearest(jnp.where(EYE, jnp.inf, squared(q, x))),
        "shifted_eye": lambda _, x: nearest(squared(x, x) + 1e9 * jnp.eye(20, k=1)),
        "self_first": lambda _, x: nearest(jnp.where(EYE, -jnp.inf, squared(x, x))),
        "one_entry_set": lambda _, x: nearest(squared(x, x).at[0, 0].set(jnp.inf)),
        "a_distance_for_each_pair": lambda q, x: nearest(((q[:, None] * x - x) ** 2).sum(-1)),
    },
)

table(
    "top_k",
    normals((20, 20)),
    {
        "last_axis": lambda x: lax.top_k(x, 5),
        "first_axis": lambda x: lax.top_k(x, 5, axis=0),
        "half": (lambda x: lax.top_k(x, 5), normals((20, 20), dtype="bfloat16")),
        "integers": lambda x: lax.top_k((3 * x).astype("int32"), 5),
        "argsort": lambda x: jnp.argsort(x)[:, 1:7:2],
        "descending": lambda x: jnp.argsort(x, axis=0, descending=True)[:4],
        "sort": lambda x: jnp.sort(x)[:, :4],
    },
    {
        "whole": jnp.argsort,
        "the_end": lambda x: jnp.argsort(x)[:, -3:],
        "sliced_across": lambda x: jnp.argsort(x)[:3],
        "two_keys": lambda x: jnp.lexsort([x[0], x[1]])[:3],
        "another_payload": lambda x: lax.sort_key_val(x, x.T)[1][:, :3],
        "counted_across": lambda x: lax.sort_key_val(x, lax.broadcasted_iota("int32", x.shape, 0))[
            1
        ][:, :3],
        "flags": lambda x: jnp.argsort(x > 0)[:, :3],
    },
)


def attend(q, k, v, change=lambda s: s, normalize=jax.nn.softmax, out="bnts,bsnh->btnh"):
    return jnp.einsum(out, normalize(change(jnp.einsum("btnh,bsnh->bnts", q, k) / 8**0.5)), v)


def with_scores(change):
    return lambda q, k, v: attend(q, k, v, change)


def with_softmax(normalize):
    return lambda q, k, v: attend(q, k, v, normalize=normalize)


def unnormalized(s, axis=-1):
    return jnp.exp(s - s.max(axis, keepdims=True))


def not_shifted(s):
    return jnp.exp(s) / jnp.exp(s).sum(-1, keepdims=True)


def heads_first(q, k, v):
    q, k, v = (x.swapaxes(1, 2) for x in (q * 0.3, k, v))
    weights = unnormalized(q @ k.mT)
    return weights @ v / weights.sum(-1, keepdims=True)


def in_float32(q, k, v):
    scores = jnp.einsum("btnh,bsnh->bnts", q, k, preferred_element_type="float32")
    return jnp.einsum("bnts,bsnh->btnh", jax.nn.softmax(scores * 0.2).astype(v.dtype), v)


def padded(q, k, v):
    """The first row sees nothing."""
    return (jnp.arange(8) < jnp.arange(8)[:, None] + (q[0, 0, 0, 0] > 99))[:, None, None]


def total_without_the_mask(s):
    top = s.max(-1, keepdims=True)
    return jnp.exp(jnp.where(CAUSAL, s, -1e9) - top) / jnp.exp(s - top).sum(-1, keepdims=True)


HEADS, CAUSAL = normals(*[(8, 8, 8, 8)] * 3), np.tri(8, dtype=bool)
GROUPED = normals((2, 5, 6, 8), (2, 7, 2, 8), (2, 7, 2, 8))
LONGER = normals((2, 9, 2, 8), (2, 7, 2, 8), (2, 7, 2, 8))
KEY = jax.random.key(0)
FLAX_ATTENTION = nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0))
EQUINOX_ATTENTION = eqx.nn.MultiheadAttention(2, 8, key=KEY)
table(
    "attention",
    HEADS,
    {
        "plain": attend,
        "heads_first": heads_first,
        "casts": halved(in_float32),
        "causal": with_scores(lambda s: jnp.where(jnp.tril(jnp.ones((8, 8), bool)), s, -jnp.inf)),
        "hidden": with_scores(lambda s: jnp.where(jnp.arange(8) > jnp.arange(8)[:, None], -1e9, s)),
        "added_mask": with_scores(lambda s: s + np.where(CAUSAL, 0, -1e9).astype("f")),
        "window": with_scores(lambda s: jnp.where(np.triu(np.tri(8, k=1), -2) > 0, s, -1e9)),
        "strictly_before": with_scores(lambda s: jnp.where(np.tri(8, k=-1) > 0, s, -1e9)),
        "no_band": with_scores(lambda s: jnp.where(CAUSAL[::-1], s, -1e9)),
        "padded": lambda *xs: attend(*xs, lambda s: jnp.where(padded(*xs) & CAUSAL, s, -1e30)),
        "padded_by_inf": lambda *xs: attend(*xs, lambda s: jnp.where(padded(*xs), s, -jnp.inf)),
        "padded_by_bias": lambda *xs: attend(*xs, lambda s: s + jnp.where(padded(*xs), 0, -1e30)),
        "bias": lambda q, k, v: attend(q, k, v, lambda s: jnp.where(CAUSAL, v[0] + s, -1e9)),
        "from_the_diagonal": (
            with_scores(lambda s: jnp.where(np.tri(7, 9).T > 0, s, -1e9)),
            LONGER,
        ),
        "blocks": lambda *xs: attend(
            *xs, lambda s: jnp.where((xs[0][0, 0, :, :2] > 0).repeat(4, 1) & CAUSAL, s, -1e9)
        ),
        "two_masks": lambda *xs: attend(
            *xs, lambda s: jnp.where(~CAUSAL, -1e9, jnp.where(padded(*xs), s, -1e9))
        ),
        "subtracted": lambda *xs: attend(*xs, lambda s: s - 1e9 * (1.0 - padded(*xs))),
        "scaled_late": lambda q, k, v: attend(
            q, k, v, lambda s: jnp.where(CAUSAL, s + v[0], -1e9) / 3
        ),
        "two_biases": lambda q, k, v: attend(
            q, k, v, lambda s: s + v[0] + np.float32(1e9) * (CAUSAL - 1.0)
        ),
        "not_shifted": lambda *xs: attend(
            *xs, lambda s: jnp.where(padded(*xs), s, -1e9), not_shifted
        ),
        "softcap": with_scores(lambda s: 2 * jnp.tanh(s / 2)),
        "repeated": (lambda q, k, v: attend(q, k.repeat(3, 2), v.repeat(3, 2)), GROUPED),
        "tiled": (lambda q, *kv: attend(q, *(jnp.tile(x, (1, 1, 3, 1)) for x in kv)), GROUPED),
        "jax": (halved(lambda *xs: jax.nn.dot_product_attention(*xs, is_causal=True)), GROUPED),
        "jax_with_lengths": (
            lambda *xs: jax.nn.dot_product_attention(
                *xs, key_value_seq_lengths=jnp.int32([0, 4]) + (xs[0][0, 0, 0, 0] > 99)
            ),
            GROUPED,
        ),
        "linen": lambda *xs: linen.dot_product_attention(*xs, mask=padded(*xs)),
        "nnx": (
            lambda x: FLAX_ATTENTION(x, mask=nnx.make_causal_mask(x[..., 0])),
            normals((2, 5, 8)),
        ),
        "equinox": (lambda x: EQUINOX_ATTENTION(x, x, x, CAUSAL), normals((8, 8))),
        "used_elsewhere": lambda q, k, v: (
            jnp.einsum(
                "bnts,bsnh->btnh", w := jax.nn.softmax(jnp.einsum("btnh,bsnh->bnts", q, k)), v
            ),
            w[0],
        ),
    },
    {
        "softmax_of_queries": with_softmax(lambda s: jax.nn.softmax(s, axis=2)),
        "softmax_of_heads": with_softmax(lambda s: jax.nn.softmax(s, axis=1)),
        "softmax_of_two_axes": with_softmax(lambda s: jax.nn.softmax(s, axis=(2, 3))),
        "total_of_queries": with_softmax(
            lambda s: (w := unnormalized(s)) / w.sum(2, keepdims=True)
        ),
        "total_transposed": with_softmax(lambda s: (w := unnormalized(s)) / w.sum(3)[:, :, None]),
        "top_of_queries": with_softmax(lambda s: (w := unnormalized(s, 2)) / w.sum(3)[..., None]),
        "one_more": with_softmax(lambda s: (w := unnormalized(s)) / (1 + w.sum(3)[..., None])),
        "mean": with_softmax(lambda s: (w := unnormalized(s)) / w.mean(3)[..., None]),
        "total_without_the_mask": with_softmax(total_without_the_mask),
        "not_normalized": with_softmax(unnormalized),
        "sigmoid": with_softmax(jax.nn.sigmoid),
        "squared_weights": with_softmax(lambda s: jax.nn.softmax(s) ** 2),
        "masked_afterwards": with_softmax(lambda s: jnp.where(CAUSAL, jax.nn.softmax(s), 0)),
        "stopped_weights": with_softmax(lambda s: lax.stop_gradient(jax.nn.softmax(s))),
        "weights_transposed": lambda *xs: attend(*xs, out="bnst,bsnh->btnh"),
        "values_of_all_heads": lambda *xs: attend(*xs, out="bnts,bsmh->btnmh"),
        "mild_fill": with_scores(lambda s: jnp.where(CAUSAL, s, -3.0)),
        "fill_scaled_down": with_scores(lambda s: jnp.where(CAUSAL, s, -1e4) / 4096),
        "fill_negated": with_scores(lambda s: -jnp.where(CAUSAL, -s, -1e9)),
        "biased_and_not_shifted": lambda *xs: attend(*xs, lambda s: s + xs[2][0], not_shifted),
        "subtracted_from_the_bias": lambda *xs: attend(*xs, lambda s: xs[2][0] - s),
        "shifted_by_the_mean": with_softmax(
            lambda s: not_shifted(s - s.mean(2, keepdims=True) * s)
        ),
        "scaled_by_each_key": lambda *xs: attend(*xs, lambda s: s * xs[2][0, 0, 0]),
        "two_fills": lambda *xs: attend(
            *xs, lambda s: jnp.where(CAUSAL, jnp.where(padded(*xs), s, -1e9), -1e30)
        ),
        "zero_fill": with_scores(lambda s: jnp.where(CAUSAL, s, 0)),
        "multiplied_mask": with_scores(lambda s: s * CAUSAL),
        "absolute_scores": with_scores(jnp.abs),
        "negated_scores": with_scores(jnp.negative),
        "scores_in_8_bits": with_scores(lambda s: s.astype("float8_e4m3fn").astype("float32")),
    },
)


def decode(write, fill=-1e30, hide=lambda at: jnp.arange(9) > at.reshape(-1, 1, 1, 1)):
    def step(q, k, v, keys, values, at):
        keys, values = write(keys, k, at), write(values, v, at)
        repeated = (x.repeat(2, axis=2) for x in (keys, values))
        return attend(q, *repeated, lambda s: jnp.where(hide(at), fill, s)), keys, values

    return step


def updated(cache, token, at):
    return lax.dynamic_update_slice(cache, token, (0, at, 0, 0))


def set_by_rows(rows):
    return lambda cache, token, at: cache.at[rows, at].set(token[:, 0])


def two_slots(q, k, v, keys, values, at):
    keys, values = updated(keys, k, at), updated(values, v, at - 1)
    return jax.nn.dot_product_attention(q, keys, values), keys, values


STEP = normals((2, 1, 4, 8), *[(2, 1, 2, 8)] * 2, *[(2, 9, 2, 8)] * 2, dtype="bfloat16")
RAGGED = [*STEP, np.int32([5, 2])]
table(
    "cached attention",
    [*STEP, np.int32(5)],
    {
        "update_slice": decode(updated),
        "by_inf": decode(updated, -jnp.inf),
        "set": decode(lambda cache, token, at: cache.at[:, at].set(token[:, 0])),
        "ring": decode(
            lambda c, x, at: updated(c, x, at % 9), hide=lambda at: jnp.arange(9) % 3 == at % 3
        ),
        "ragged": (decode(set_by_rows(jnp.arange(2))), RAGGED),
        "vmap": (
            decode(jax.vmap(lambda c, x, at: lax.dynamic_update_slice(c, x, (at, 0, 0)))),
            RAGGED,
        ),
    },
    {
        "added": decode(lambda cache, token, at: cache.at[:, at].add(token[:, 0])),
        "one_row": decode(lambda cache, token, at: updated(cache, token[:1], at)),
        "one_head": decode(lambda cache, token, at: cache.at[:, at, 0].set(token[:, 0, 0])),
        "two_tokens": decode(lambda cache, token, at: updated(cache, token.repeat(2, 1), at)),
        "two_slots": two_slots,
        "rows_swapped": (decode(set_by_rows(np.int32([1, 0]))), RAGGED),
        "mild_fill": decode(updated, -1e4),
    },
)


def squares(x, axis=-1):
    return jnp.mean(x**2, axis, keepdims=True)


ROWS = normals((8, 8), (8,))
FLAX_NORM = nnx.RMSNorm(8, scale_init=nnx.initializers.normal(1), rngs=nnx.Rngs(0))
table(
    "rms_norm",
    ROWS,
    {
        "rsqrt": lambda x, w: x * lax.rsqrt(squares(x) + 1e-5) * w,
        "division": lambda x, w: w * (x / jnp.sqrt(0.5 + (x * x).sum(1, keepdims=True) / 8)),
        "power": lambda x, w: (1 + w) * squares(x) ** -0.5 * x,
        "einsum": lambda x, _: x / jnp.sqrt(jnp.einsum("rd,rd->r", x, x) / 8 + 1e-3)[:, None],
        "first_axis": lambda x, w: x * lax.rsqrt(squares(x, 0) + 1e-5) * w[:, None],
        "weight_of_rows": lambda x, w: x * lax.rsqrt(squares(x) + 1e-5) * w[:, None],
        "casts": halved(plain_llama.rms_norm),
        "cast_before_the_weight": halved(lambda x, w: w * plain_llama.rms_norm(x, 1.0)),
        "nnx": lambda x, _: FLAX_NORM(x),
        "linen": lambda x, w: linen.RMSNorm().apply({"params": {"scale": w}}, x),
        "equinox": lambda x, _: jax.vmap(eqx.nn.RMSNorm(8))(x),
    },
    {
        "not_kept": lambda x, _: x * lax.rsqrt(jnp.mean(x**2, 1) + 1e-5),
        "sum": lambda x, _: x * lax.rsqrt(jnp.sum(x**2, 1, keepdims=True) + 1e-5),
        "unbiased": lambda x, _: x * lax.rsqrt(jnp.sum(x**2, 1, keepdims=True) / 7),
        "eps_outside": lambda x, _: x / (jnp.sqrt(squares(x)) + 0.1),
        "negative_eps": lambda x, _: x * lax.rsqrt(squares(x) - 0.1),
        "no_root": lambda x, _: x / (squares(x) + 1e-5),
        "multiplied": lambda x, _: x * jnp.sqrt(squares(x) + 1e-5),
        "of_another": lambda x, w: x * lax.rsqrt(squares(x + w) + 1e-5),
        "transposed": lambda x, _: x.T * lax.rsqrt(squares(x) + 1e-5),
        "of_all": lambda x, _: x * lax.rsqrt(jnp.mean(x**2) + 1e-5),
        "stopped": lambda x, _: x * lax.rsqrt(lax.stop_gradient(squares(x)) + 1e-5),
    },
)
table(
    "add_rms_norm",
    ROWS,
    {
        "both_results": lambda x, w: plain_llama.add_rms_norm(x, x.T, w),
        "sum_read_first": lambda x, w: (jnp.sin(y := x + w), plain_llama.rms_norm(y, w)),
    },
    {
        "difference": lambda x, w: plain_llama.rms_norm(x - x.T, w),
        "weight_from_the_sum": lambda x, _: plain_llama.rms_norm(y := x + x.T, y[0]),
    },
)
table(
    "swiglu",
    normals((8, 8), (8, 8)),
    {
        "silu": lambda g, u: jax.nn.silu(g) * u,
        "sigmoid": lambda g, u: u * g * jax.nn.sigmoid(g),
        "exp": lambda g, u: g / (1 + jnp.exp(-g)) * u.T,
        "casts": halved(plain_llama.swiglu),
    },
    {
        "gelu": lambda g, u: jax.nn.gelu(g) * u,
        "no_up": lambda g, _: jax.nn.silu(g),
        "sharper": lambda g, u: g * jax.nn.sigmoid(1.7 * g) * u,
        "gate_transposed": lambda g, u: g.T * jax.nn.sigmoid(g) * u,
        "not_negated": lambda g, u: g / (1 + jnp.exp(g)) * u,
        "doubled": lambda g, u: g / (2 + jnp.exp(-g)) * u,
    },
)

RATES = np.float32(100.0 ** -np.arange(0, 1, 1 / 4))


def waves(at, both=(jnp.cos, jnp.sin)):
    return (f(at[:, None, None] * RATES) for f in both)


def turned(first, second, cos, sin):
    return [first * cos - second * sin, first * sin + second * cos]


def by_halves(x, at, order=1, both=(jnp.cos, jnp.sin)):
    return jnp.concatenate(turned(x[..., :4], x[..., 4:], *waves(at, both))[::order], -1)


def as_a_whole(x, at, whole=None, sign=-1):
    angles = jnp.concatenate([jnp.outer(at, RATES)] * 2, -1)[:, None]
    half_turned = jnp.concatenate([sign * x[..., 4:], x[..., :4]], -1)
    return (x if whole is None else whole) * jnp.cos(angles) + half_turned * jnp.sin(angles)


def in_pairs(x, at):
    pairs = x.reshape(8, 8, 4, 2)
    return jnp.stack(turned(pairs[..., 0], pairs[..., 1], *waves(at)), -1).reshape(x.shape)


def every_other(x, at):
    cos, sin = (wave.repeat(2, -1) for wave in waves(at))
    return x * cos + jnp.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape) * sin


def by_periods(x, at):
    angles = at[:, None, None] / 100.0 ** jnp.linspace(0, 1, 2)
    return jnp.concatenate(turned(x[..., :2], x[..., 2:4], jnp.cos(angles), jnp.sin(angles)), -1)


def by_tables(cos, sin):
    return lambda x, _: jnp.concatenate(turned(x[..., :4], x[..., 4:], cos, sin), -1)


def by_wide_tables(x, pick, pick_sin=None, second=1):
    """Position 60 is beyond them."""
    angles = np.arange(40, dtype="f")[:, None] * np.concatenate([RATES, second * RATES])
    cos, sin = pick(jnp.asarray(np.cos(angles))), (pick_sin or pick)(jnp.asarray(np.sin(angles)))
    return x * cos[:, None] + jnp.concatenate([-x[..., 4:], x[..., :4]], -1) * sin[:, None]


ANGLES = np.arange(8, dtype="f")[:, None, None] * RATES
table(
    "rope",
    [*normals((8, 8, 8)), np.int32([3, 1, 4, 1, 5, 9, 2, 60])],
    {
        "by_halves": by_halves,
        "split": lambda x, at: plain_llama.rope(x.astype("bfloat16"), at, RATES),
        "as_a_whole": as_a_whole,
        "in_pairs": in_pairs,
        "strided": lambda x, at: jnp.stack(turned(x[..., ::2], x[..., 1::2], *waves(at)), -1),
        "every_other": every_other,
        "a_part_by_periods": by_periods,
        "tables": by_tables(np.cos(ANGLES), np.sin(ANGLES)),
        "wide_tables": lambda x, _: by_wide_tables(x, lambda table: table[:8]),
        "indexed_tables": lambda x, at: by_wide_tables(x, lambda table: table[at]),
        "taken_tables": lambda x, at: by_wide_tables(x, lambda table: table.take(at, 0)),
        "sliced_tables": lambda x, at: by_wide_tables(
            x, lambda table: lax.dynamic_slice_in_dim(table, at[7], 8)
        ),
        "equinox": lambda x, _: jax.vmap(eqx.nn.RotaryPositionalEmbedding(8))(x),
    },
    {
        "halves_swapped": lambda x, at: by_halves(x, at, order=-1),
        "waves_swapped": lambda x, at: by_halves(x, at, both=(jnp.sin, jnp.cos)),
        "two_speeds": lambda x, at: by_halves(x, at, both=(jnp.cos, lambda a: jnp.sin(2 * a))),
        "not_negated": lambda x, at: as_a_whole(x, at, sign=1),
        "another_whole": lambda x, at: as_a_whole(x, at, whole=x.swapaxes(0, 1)),
        "overlapping": lambda x, at: jnp.concatenate(
            turned(x[..., :4], x[..., 3:7], *waves(at)), -1
        ),
        "half_angles": lambda x, at: plain_llama.rope(x, at, RATES.astype(jnp.bfloat16)),
        "unequal_halves": lambda x, at: by_wide_tables(x, lambda table: table[at], second=2),
        "other_rows": lambda x, at: by_wide_tables(x, lambda cos: cos[at], lambda sin: sin[at + 1]),
        "filled_rows": lambda x, at: by_wide_tables(
            x, lambda table: table.take(at, 0, fill_value=0)
        ),
        "rows_transposed": lambda x, at: by_wide_tables(x, lambda table: table[at].T),
        "longer_tables": by_tables(1.1 * np.cos(ANGLES), 1.1 * np.sin(ANGLES)),
        "shifted_tables": by_tables(np.cos(ANGLES + 1), np.sin(ANGLES + 1)),
        "traced_tables": lambda x, at: by_tables(x[0, :, None, :4], x[1, :, None, :4])(x, at),
    },
)

FLAX_LINEAR, EQUINOX_LINEAR = nnx.Linear(24, 24, rngs=nnx.Rngs(0)), eqx.nn.Linear(24, 24, key=KEY)
THIN = normals((3, 24), (24, 24))
table(
    "linear",
    THIN,
    {
        "matmul": lambda x, w: x @ w.T,
        "weight_first": lambda x, w: w @ x.T,
        "vector": lambda x, w: w @ x[0] + x[1],
        "einsum": (
            lambda x, w: jnp.einsum("od,rd->ro", w, x, preferred_element_type="float32"),
            normals((3, 24), (24, 24), dtype="bfloat16"),
        ),
        "by_hand": lambda x, w: (x[:, None] * w).sum(-1),
        "heads": lambda x, w: jnp.einsum("rnh,onh->ro", x.reshape(3, 4, 6), w.reshape(24, 4, 6)),
        "equinox": lambda x, _: jax.vmap(EQUINOX_LINEAR)(x),
    },
    {
        "many_rows": lambda _, w: w[:17] @ w.T,
        "a_weight_for_each_row": lambda x, w: jnp.einsum("rd,rod->ro", x, w.reshape(3, 8, 24)),
        "integers": lambda x, w: x.astype("int32") @ w.astype("int32").T,
        "complex": lambda x, w: (x * 1j) @ w.T,
        "outer": lambda x, w: jnp.outer(x[0, :3], w[0]),
        "greatest": lambda x, w: (x[:, None] * w).max(-1),
        "one_number": lambda x, w: x[0] @ w[0],
    },
)
table("linear, transposed", THIN, {"matmul": jnp.matmul, "nnx": lambda x, _: FLAX_LINEAR(x)}, {})


def compacted(x, mask, order=None, fill=0.0, start=0):
    order = jnp.argsort(mask, descending=True) if order is None else order
    return jnp.where(mask, x, fill)[order][start : start + 9]


table(
    "masked_select",
    normals((20, 20)),
    {
        "compress": lambda x: jnp.compress(x[1] > 0, x[0], size=15),
        "too_small": lambda x: jnp.compress(x[1] > 0, x[0], size=3),
        "columns": lambda x: jnp.compress(x[1] > 0, x, axis=1, size=15, fill_value=x[2, 2]),
        "extract": lambda x: jnp.extract(x > 0, x.T, size=400, fill_value=-1),
    },
    {
        "unset_first": lambda x: compacted(x[0], x[1] > 0, jnp.argsort(x[1] > 0)),
        "another_mask": lambda x: compacted(x[0], x[1] > 0, jnp.argsort(x[2] > 0, descending=True)),
        "reversed": lambda x: compacted(x[0], x[1] > 0, jnp.argsort(x[1] > 0)[::-1]),
        "many_fills": lambda x: compacted(x[0], x[1] > 0, fill=x[2]),
    },
)
table(
    "flatnonzero",
    normals((20, 20)),
    {
        "flat": lambda x: jnp.flatnonzero(x > 0, size=300),
        "too_small": lambda x: jnp.nonzero(x > 0, size=7),
        "by_hand": lambda x: jnp.bincount(jnp.int32(x > 0).T.ravel().cumsum(), length=9).cumsum(),
        "filled": lambda x: jnp.argwhere(jnp.round(x), size=300, fill_value=-1),
    },
    {
        "of_counts": lambda x: jnp.bincount(jnp.int32(2 * abs(x[0])).cumsum(), length=9).cumsum(),
        "weighted": lambda x: jnp.bincount((x[0] > 0).cumsum(), np.full(20, 2), length=9).cumsum(),
        "backwards": lambda x: lax.cumsum(
            jnp.bincount((x[0] > 0).cumsum(), length=9), reverse=True
        ),
    },
)
