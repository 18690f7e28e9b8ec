"""Flax's attention layers, with ours plugged in."""

import functools
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jaxops as jo
from jaxops.flax import attention_fn, make_attention_fn
from tests.support import attention_oracles
from tests.support.attention_checks import normal
from tests.support.compare import assert_close, assert_same_bits

X = normal(np.random.default_rng(0), (4, 12, 16), "float32")


@pytest.fixture(autouse=True)
def full_precision():
    with jax.default_matmul_precision("highest"):
        yield


def linen_layer(**options):
    layer = linen.MultiHeadDotProductAttention(num_heads=2, **options)
    mask = linen.make_causal_mask(X[..., 0])
    return lambda weights: layer.apply(weights, X, mask=mask), lambda: layer.init(
        jax.random.key(0), X
    )


def nnx_layer(**options):
    def make():
        return nnx.MultiHeadAttention(
            4, 16, num_kv_heads=2, decode=False, rngs=nnx.Rngs(0), **options
        )

    graph = nnx.graphdef(nnx.eval_shape(make))
    return lambda weights: nnx.merge(graph, weights)(X, is_causal=True), lambda: nnx.state(make())


@pytest.mark.parametrize("layer", [linen_layer, nnx_layer])
def test_a_layer_trains_as_with_flaxs_attention(layer):
    def losses(apply, weights):
        def descend(weights, _):
            loss, gradients = jax.value_and_grad(lambda w: jnp.mean((apply(w) - X) ** 2))(weights)
            return jax.tree.map(lambda w, gradient: w - 0.5 * gradient, weights, gradients), loss

        return jax.lax.scan(descend, weights, length=30)[1]

    (theirs, initialize), (ours, _) = layer(), layer(attention_fn=attention_fn)
    weights, train = jax.jit(initialize)(), jax.jit(functools.partial(losses, ours))
    assert "@jaxops_attention_backward(" in train.lower(weights).as_text()
    history = train(weights)
    assert history[-1] < history[0] / 2
    assert_close(history, jax.jit(functools.partial(losses, theirs))(weights), 1e-4)


@pytest.mark.parametrize(
    ("batch", "bias_batch", "mask_batch"),
    [((), (), ()), ((2, 3), (1, 3), (2, 1)), ((2, 1, 3), (3,), (2, 1, 3))],
    ids=str,
)
def test_batch_dimensions_and_float_masks(batch, bias_batch, mask_batch):
    rng = np.random.default_rng(0)
    heads = [normal(rng, (*batch, tokens, 2, 8), "float32") for tokens in (5, 7, 7)]
    bias = normal(rng, (*bias_batch, 2, 5, 7), "float32")
    mask = np.float32(rng.random((*mask_batch, 1, 5, 7)) < 0.7)
    mask[..., 0] = 0.5
    ours, theirs = (
        jax.jit(f)(*heads, bias, mask) for f in (attention_fn, linen.dot_product_attention)
    )
    assert_close(ours, theirs, 1e-5)


def test_dtypes_and_options():
    x = X.reshape(4, 12, 2, 8)
    half = x.astype(jnp.bfloat16)
    assert jax.eval_shape(attention_fn, half, x, half).dtype == jnp.float32
    ours = attention_fn(x, x, x, dtype=jnp.bfloat16, softcap=1.0)
    assert_same_bits(ours, jo.dot_product_attention(half, half, half, softcap=1.0))


def test_sowing_raises():
    layer = linen.MultiHeadDotProductAttention(2, attention_fn=attention_fn)
    with pytest.raises(ValueError, match="sow_weights=False"):
        jax.eval_shape(functools.partial(layer.init, sow_weights=True), jax.random.key(0), X)


def weights_in(kind, attend, **options):
    """The weights that a layer's call of `attend` gives to equal scores, times the key count."""
    found = []

    @functools.wraps(attention_fn)
    def spy(query, key, value, **given):
        one_hot = jnp.broadcast_to(jnp.eye(12)[:, None], (2, 3, 12, 2, 12))
        found.append(12 * attend(0 * query, key, one_hot, **given))
        return value

    def run(x):
        if kind == "linen":
            layer = linen.MultiHeadDotProductAttention(2, attention_fn=spy, **options)
            layer.init({"params": jax.random.key(0), "dropout": jax.random.key(1)}, x)
        else:
            more = {"decode": False, "attention_fn": spy, "rngs": nnx.Rngs(0)}
            nnx.MultiHeadAttention(2, 16, **more, **options)(x)
        return found[0].swapaxes(2, 3).reshape(12, 144)

    return np.asarray(jax.jit(run)(jnp.ones((2, 3, 12, 16)))).round(4)


@pytest.mark.parametrize("kind", ["linen", "nnx"])
@pytest.mark.parametrize(("broadcast", "masks"), [(True, 1), (False, 12)])
def test_a_layers_dropout(kind, broadcast, masks):
    options = {"dropout_rate": 0.2, "broadcast_dropout": broadcast, "deterministic": False}
    weights = weights_in(kind, attention_fn, **options)
    assert set(weights.flat) == {0, 1.25}
    assert len(np.unique(weights, axis=0)) == masks
    assert abs((weights == 0).mean() - 0.2) < 4 * 0.4 / np.sqrt(144 * masks)


def test_a_bound_rate_wins_but_a_layer_with_dropout_can_be_deterministic():
    attend = make_attention_fn(dropout_rate=0.5)
    assert set(weights_in("linen", attend, dropout_rate=0.2, deterministic=False).flat) == {0, 2}
    assert set(weights_in("linen", attend, dropout_rate=0.2, deterministic=True).flat) == {1}
    with pytest.raises(ValueError, match="needs a dropout_rng; give the layer a dropout_rate"):
        weights_in("linen", attend)
    attend = make_attention_fn(dropout_rate=0.5, dropout_key=jax.random.key(0))
    assert set(weights_in("linen", attend).flat) == {0, 2}


def test_bound_sinks_and_a_traced_window():
    x, sinks = X.reshape(4, 12, 2, 8), np.float32([1, 2])
    ours = jax.jit(lambda n: make_attention_fn(sinks=sinks, local_window_size=n)(x, x, x))(3)
    assert_close(
        ours, attention_oracles.attention(x, x, x, sinks=sinks, local_window_size=3)[0], 1e-5
    )


def test_the_adapter_does_not_import_flax():
    program = "import sys, jaxops.flax; sys.exit('flax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


CAUSAL = np.tri(12, dtype=bool)
NOT_THE_THIRD = (np.arange(12) != 2)[None, None, None]


def apply_linen(attend, **call):
    layer = linen.MultiHeadDotProductAttention(
        2, attention_fn=attend or linen.dot_product_attention
    )
    return jax.jit(lambda: layer.init_with_output(jax.random.key(0), X, **call)[0])()


def apply_nnx(attend, **call):
    options = {"decode": False, "attention_fn": attend or nnx.dot_product_attention}
    return nnx.MultiHeadAttention(2, 16, rngs=nnx.Rngs(0), **options)(X, **call)


@pytest.mark.parametrize(
    ("apply", "options", "call", "seen"),
    [
        (apply_nnx, {"is_causal": True}, {}, CAUSAL),
        (apply_nnx, {"is_causal": False}, {"is_causal": True}, CAUSAL),
        (apply_nnx, {"mask": CAUSAL}, {}, CAUSAL),
        (apply_nnx, {"mask": CAUSAL}, {"mask": NOT_THE_THIRD}, CAUSAL & NOT_THE_THIRD),
        (apply_linen, {"is_causal": True}, {"mask": NOT_THE_THIRD}, CAUSAL & NOT_THE_THIRD),
    ],
)
def test_the_masks_of_the_options_and_the_layer_combine(apply, options, call, seen):
    attend = pickle.loads(pickle.dumps(make_attention_fn(**options)))
    expected = apply(None, mask=np.broadcast_to(seen, (1, 1, 12, 12)))
    assert_close(apply(attend, **call), expected, 1e-5)


def test_biases_add_up_and_a_bound_dtype_wins():
    x, rng = X.reshape(4, 12, 2, 8), np.random.default_rng(1)
    bound, given = normal(rng, (12, 12), "float32"), normal(rng, (4, 2, 1, 12), "float32")
    ours = make_attention_fn(bias=bound, dtype=jnp.float32)(x, x, x, given, dtype=jnp.bfloat16)
    assert_close(ours, linen.dot_product_attention(x, x, x, bound + given), 1e-5)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"causal": True}, TypeError, "causal is not an option; choose among .*is_causal"),
        ({"deterministic": True}, TypeError, "deterministic is not an option.*to the layer"),
        ({"dropout_rate": 1.0}, ValueError, "dropout_rate must be below 1"),
        ({"dropout_key": 0}, TypeError, "dropout_key must be one random key"),
        ({"return_residual": True}, TypeError, "return_residual is not an option"),
        ({"is_causal": "no"}, TypeError, "is_causal must be True or False"),
        ({"dtype": jnp.int32}, TypeError, "dtype must be floating"),
        ({"softcap": -1.0}, ValueError, "softcap must be finite and above 0"),
        ({"scale": np.inf}, ValueError, "scale must be finite"),
        ({"local_window_size": (1, 2, 3)}, ValueError, "local_window_size must be an int or a"),
        ({"implementation": "cudnn"}, ValueError, "implementation must be one of"),
    ],
)
def test_a_bad_option_raises_at_once(options, error, message):
    with pytest.raises(error, match=f"make_attention_fn: {message}"):
        make_attention_fn(**options)


def test_a_causal_function_also_decodes():
    attend = make_attention_fn(is_causal=True)
    layer = nnx.MultiHeadAttention(2, 16, decode=True, attention_fn=attend, rngs=nnx.Rngs(0))
    layer.init_cache(X.shape)
    steps = jnp.concatenate([layer(X[:, i : i + 1]) for i in range(3)], axis=1)
    assert_close(steps, apply_nnx(None, mask=CAUSAL[None, None])[:, :3], 1e-5)


@pytest.mark.parametrize(
    "bound",
    [functools.partial(attention_fn, is_causal=True), make_attention_fn(local_window_size=(2, 0))],
)
def test_a_decoding_layer_refuses_what_needs_its_position(bound):
    layer = linen.MultiHeadDotProductAttention(num_heads=2, decode=True, attention_fn=bound)
    variables = layer.init(jax.random.key(0), X)
    with pytest.raises(ValueError, match="one query for 12 keys; pass a mask"):
        layer.apply(variables, X[:, :1], mutable=["cache"])


def test_batch_dimensions_that_an_explicit_mesh_splits_in_the_query_alone():
    x = normal(np.random.default_rng(0), (2, 3, 5, 4, 8), "float32")
    mask = linen.make_causal_mask(x[..., 0, 0])
    explicit = (jax.sharding.AxisType.Explicit,)
    with jax.set_mesh(jax.make_mesh((2,), ("a",), explicit, devices=jax.devices("cpu")[:2])):
        split, whole = (jax.device_put(x, jax.P(*spec)) for spec in (["a"], []))
        result = jax.jit(attention_fn)(split, whole, whole, mask=np.asarray(mask))
    assert_close(result, linen.dot_product_attention(x, x, x, mask=mask), 1e-5)
