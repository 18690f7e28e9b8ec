"""``fuse`` and ``explain``, and how they compose with JAX's transforms."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops as jo
from jaxops._core import native
from tests.support.attention_checks import Shape
from tests.support.cache_checks import function_of, make_call
from tests.support.compare import assert_close
from tests.support.own_kernels import lowered_for_cuda

RNG = np.random.default_rng(0)
X, UP, DOWN = (
    RNG.standard_normal(shape, "f") * scale
    for shape, scale in [((2, 64), 1), ((160, 64), 1 / 8), ((64, 80), 1 / 9)]
)
TOLERANCE = 1e-5


def mlp(x, up=UP, down=DOWN):
    return x + jo.linear(jo.swiglu(*jnp.split(jo.linear(jo.rms_norm(x), up), 2, -1)), down)


def mlp_in_numpy(x):
    x = np.float64(x)
    gate, up = np.split(x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 1e-6) @ UP.T, 2, -1)
    return x + gate / (1 + np.exp(-gate)) * up @ DOWN.T


def custom_calls(function, *operands):
    """The number of custom calls that are fused kernels, and the number that are separate ops."""
    text = lowered_for_cuda(function, *operands).as_text()
    fused = text.count(f"custom_call @{native.JIT_TARGET}")
    return fused, text.count("custom_call @jaxops") - fused


NESTINGS = {
    "plain": mlp,
    "jit": jax.jit(jax.jit(mlp)),
    "scan": lambda x: lax.scan(lambda x, _: (mlp(x), x), x, length=3),
    "while": lambda x: lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, mlp(s[1])), (0, x)),
    "cond": lambda x: lax.cond(x[0, 0] > -9, mlp, jnp.negative, x),
    "checkpoint": jax.checkpoint(mlp),
    "vmap": jax.vmap(mlp),
}


def test_an_mlp_matches_numpy(device):
    assert_close(jo.fuse(mlp)(X), mlp_in_numpy(X), TOLERANCE)


@pytest.mark.parametrize("name", NESTINGS)
def test_regions_inside_transforms_and_control_flow(device, name):
    assert_close(jo.fuse(NESTINGS[name])(X), NESTINGS[name](X), TOLERANCE)


@pytest.mark.parametrize("name", NESTINGS)
def test_all_fusible_ops_become_one_custom_call(lowers_for_cuda, name):
    assert custom_calls(jo.fuse(NESTINGS[name]), X) == (1, 0)


def test_an_unfusible_op_splits_the_region(device, lowers_for_cuda):
    function = jo.fuse(lambda x: mlp(jnp.sin(mlp(x))))
    assert custom_calls(function, X) == (2, 0)
    assert_close(function(X), mlp_in_numpy(np.sin(mlp_in_numpy(X))), TOLERANCE)


def test_vmap_of_the_fused_function_is_fused_again(device, lowers_for_cuda):
    mapped, x = jax.vmap(jo.fuse(mlp), 1, 1), np.stack([X, -X, 2 * X], 1)
    assert custom_calls(mapped, x) == (1, 0)
    assert_close(mapped(x), mlp_in_numpy(x), TOLERANCE)
    weights = np.stack([UP, -UP])
    assert_close(*(jax.vmap(f, (None, 0))(X, weights) for f in (jo.fuse(mlp), mlp)), TOLERANCE)


def test_derivatives(device):
    def derivatives(function):
        def loss(*operands):
            return jnp.sum(function(*operands) ** 2)

        return (
            jax.grad(loss, (0, 1, 2))(X, UP, DOWN),
            jax.jvp(function, [X], [X[::-1]]),
            jax.grad(lambda x: jax.grad(loss)(x)[0, 0])(X),
        )

    assert_close(*(jax.jit(derivatives, static_argnums=0)(f) for f in (jo.fuse(mlp), mlp)), 1e-4)


def test_a_linear_region_is_transposed(device):
    def function(x):
        picked = jo.take(x, np.int32([1, 1, 0]))
        return picked * UP[0], picked + picked

    assert jo.explain(function, X).startswith("3 ops in 1 fused kernel")
    cotangent = UP[1:4]
    (found,) = jax.linear_transpose(lambda x: jo.fuse(function)(x)[0], X)(cotangent)
    assert_close(found, np.stack([cotangent[2], cotangent[0] + cotangent[1]]) * UP[0], TOLERANCE)


def test_a_region_may_mix_ops_with_and_without_derivatives(device):
    def function(x, y):
        cache = jo.KVCache.create(2, 4, 1, 64, np.float32)
        heads = mlp(y)[:, None, None]
        return jnp.sum(mlp(x) * jo.cached_attention(heads, heads, heads, cache)[0][:, 0, 0])

    assert_close(jax.grad(jo.fuse(function))(X, -X), jax.grad(function)(X, -X), 1e-4)


def test_effects_keep_their_order(device):
    seen = []

    def function(x):
        jax.debug.callback(lambda _: seen.append("late"), mlp(x), ordered=True)
        jax.debug.callback(lambda _: seen.append("early"), x, ordered=True)

    assert jo.fuse(function)(X) is None
    jax.effects_barrier()
    assert seen == ["late", "early"]


def test_non_array_arguments_are_static_and_traced_once(device):
    traced = []

    @jo.fuse
    def repeated(inputs, *, times):
        """Kept."""
        traced.append(times)
        return {"out": functools.reduce(lambda x, _: mlp(x), range(times), inputs["x"]), "n": 7}

    for times in (1, 2, 1):
        found = repeated({"x": X, "name": "first"}, times=times)
    assert traced == [1, 2]
    assert (repeated.__name__, repeated.__doc__) == ("repeated", "Kept.")
    assert_close(found, {"out": mlp_in_numpy(X), "n": 7}, TOLERANCE)


def test_values_of_an_outer_trace_may_be_closed_over(device):
    function = jax.jit(lambda x, up: jo.fuse(lambda x: mlp(x, up))(x))
    assert_close(function(X, UP), mlp_in_numpy(X), TOLERANCE)


def test_fusing_twice_changes_nothing(lowers_for_cuda):
    assert custom_calls(jo.fuse(jo.fuse(mlp)), X) == (1, 0)


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Manual"])
def test_sharded_rows(kind):
    types = (getattr(jax.sharding.AxisType, "Auto" if kind == "Manual" else kind),)
    mesh = jax.make_mesh((2,), ("rows",), types, devices=jax.devices("cpu")[:2])
    function = mlp
    if kind == "Manual":
        function = jax.shard_map(mlp, mesh=mesh, in_specs=P("rows"), out_specs=P("rows"))
    with jax.set_mesh(mesh):
        x = jax.device_put(X, NamedSharding(mesh, P("rows")))
        found = jo.fuse(function)(x)
    assert found.sharding.is_equivalent_to(x.sharding, 2)
    assert_close(found, mlp_in_numpy(X), TOLERANCE)


@pytest.mark.parametrize("caller", [lambda *x: jo.fuse(x[0])(*x[1:]), jo.explain])
def test_bad_arguments(caller):
    with pytest.raises(TypeError, match=r"fn must be a function, got ndarray.*without calling"):
        caller(X, X)
    with pytest.raises(TypeError, match=r"must be hashable.*set.*functools.partial"):
        caller(lambda x, _: x, X, {1})
    with pytest.raises(ValueError, match=r"jaxops.linear.*weight"):
        caller(mlp, X, DOWN)


def test_explain_names_what_is_fused():
    shape = jax.ShapeDtypeStruct(X.shape, X.dtype)
    for function in (mlp, jo.fuse(mlp)):
        report = jo.explain(function, shape)
        assert repr(report) == report
        assert report.startswith("5 ops in 1 fused kernel, and 0 ops not fused.")
        assert "rms_norm, 2 x linear, swiglu, add" in report
        assert "rms_norm + linear + swiglu, linear, add" in report
    assert "Kernel 1, in scan" in jo.explain(NESTINGS["scan"], X)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: jnp.sin(mlp(x)), "not a fusible op\n  sin"),
        (lambda x: mlp(jnp.tile(x, (5, 1))), "more than 8 rows\n  linear of f32[10,64]"),
        (lambda x: jo.rms_norm(mlp(x), implementation="xla"), 'implementation="xla"\n  rms_norm'),
        (lambda x: jo.rms_norm(jnp.zeros((600, 512))), "more than 262,144 elements"),
        (lambda x: jo.rms_norm(x), "no fusible op next to it"),
        (lambda x: x * x + x, "no fusible jaxops op next to it\n  mul, add"),
        (lambda x: mlp(x).astype(int), "it converts between integers and floats"),
        (lambda x: jo.take(x > 0, np.int32([1])), "fused kernels do not support bool"),
    ],
)
def test_explain_says_why_an_op_is_not_fused(function, reason):
    assert f"Not fused: {reason}" in jo.explain(function, X)


@pytest.mark.parametrize(
    ("kind", "features", "options", "reason"),
    [
        ("int8", "read", {}, "a cache that is only read"),
        (None, "packed", {"new_lengths": [1, 1]}, "packed tokens"),
        (None, "mask", {}, "a mask among the new tokens"),
        (None, "", {"return_residual": True}, "return_residual"),
    ],
)
def test_explain_names_the_option_that_keeps_a_cache_unfused(kind, features, options, reason):
    options = {"return_residual": False} | options
    arguments = make_call(Shape(2, 2, 16), "float32", kind, [3, 4], features, **options)
    report = jo.explain(*function_of(arguments, None))
    assert f"Not fused: fused kernels do not support {reason}\n" in report
    assert "cached_attention" in report.split(f"support {reason}\n")[1].split("Not fused")[0]
