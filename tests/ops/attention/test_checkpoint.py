"""What the policies of jax.checkpoint save of attention."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import checkpoint_policies as policies
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import jaxops as jo
from tests.support.attention_checks import Shape, random_operands
from tests.support.compare import assert_close

OURS = policies.save_only_these_names("jaxops_attention")
THEIRS = policies.save_only_these_names("heads")
X = random_operands(Shape(2, 9, 9, 2, 2, 4), "float32")["query"]


def layer(x):
    attend = jax.jit(lambda x: jo.dot_product_attention(x, x, x, return_residual=True))
    out, residual = attend(jnp.tanh(x))
    out = checkpoint_name(out.reshape(2, 9, 8), "heads")
    return jnp.sin(out).reshape(x.shape) + jnp.cos(residual)[..., None]


def in_a_scan(layer):
    return lambda x: lax.scan(lambda x, _: (layer(x), None), x, length=3)[0]


def around_a_scan_and_vmap(layer):
    return in_a_scan(lambda x: jax.vmap(layer)(jnp.stack([x, -x])).prod(0))


def gradient_and_forward_calls(function):
    """The passes are compiled apart, because XLA on a CPU merges repeated calls."""
    out, pull_back = jax.jit(lambda x: jax.vjp(function, x))(X)
    backward = jax.jit(lambda pull_back, out: pull_back(out)).lower(pull_back, out).compile()
    assert backward.as_text().count('custom_call_target="jaxops_attention_backward"') == 1
    calls = 1 + backward.as_text().count('custom_call_target="jaxops_attention"')
    return backward(pull_back, out), calls


@functools.cache
def without_checkpoint(repeat):
    return jax.device_get(gradient_and_forward_calls(repeat(layer))[0])


@pytest.mark.parametrize(
    ("policy", "calls"),
    [
        pytest.param(None, 2, id="nothing"),
        pytest.param(OURS, 1, id="our_name"),
        pytest.param(THEIRS, 1, id="the_callers_name"),
        pytest.param(policies.save_only_these_names("other"), 2, id="another_name"),
        pytest.param(policies.dots_saveable, 1, id="dots"),
        pytest.param(policies.dots_with_no_batch_dims_saveable, 2, id="unbatched_dots"),
        pytest.param(
            policies.save_from_both_policies(policies.dots_with_no_batch_dims_saveable, THEIRS),
            1,
            id="both",
        ),
        pytest.param(policies.everything_saveable, 1, id="everything"),
    ],
)
def test_a_policy_decides_whether_the_forward_kernel_runs_again(policy, calls):
    gradient, counted = gradient_and_forward_calls(in_a_scan(jax.checkpoint(layer, policy=policy)))
    assert counted == calls
    assert_close(gradient, without_checkpoint(in_a_scan), 1e-5)


@pytest.mark.parametrize("policy", [OURS, THEIRS, policies.dots_saveable], ids=range(3))
def test_a_policy_reaches_into_loops_and_vmap(policy):
    function = jax.checkpoint(around_a_scan_and_vmap(layer), policy=policy)
    gradient, calls = gradient_and_forward_calls(function)
    assert calls == 1
    assert_close(gradient, without_checkpoint(around_a_scan_and_vmap), 1e-5)


@pytest.mark.parametrize("policy", [None, policies.dots_with_no_batch_dims_saveable], ids=range(2))
def test_a_policy_without_names_saves_no_output_unasked(policy):
    attend = jax.checkpoint(lambda x: jo.dot_product_attention(x, x, x), policy=policy)
    assert gradient_and_forward_calls(attend)[1] == 2


def test_second_derivatives_through_saved_results():
    def curvature(function):
        return jax.jit(jax.grad(lambda x: (jax.grad(lambda x: function(x).sum())(x) ** 2).sum()))(X)

    assert_close(curvature(jax.checkpoint(layer, policy=THEIRS)), curvature(layer), 1e-5)
