"""``jax.checkpoint`` saves the result of ``linear`` exactly where it would save a matmul's."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import checkpoint_policies as policies
from jax import lax
from jax.ad_checkpoint import print_saved_residuals

import jaxops as jo
from tests.support.compare import assert_close
from tests.support.transformer_checks import normals

POLICIES = {
    "dots": policies.dots_saveable,
    "unbatched_dots": policies.dots_with_no_batch_dims_saveable,
    "both": policies.save_from_both_policies(
        policies.checkpoint_dots, policies.save_only_these_names("other")
    ),
    "nothing": None,
    "names": policies.save_only_these_names("other"),
}
# Each takes a layer, three inputs and three weights.
PROGRAMS = {
    "plain": lambda layer, x, w: layer(x[0], w[0]),
    "scan": lambda layer, x, w: lax.scan(lambda x, w: (layer(x, w), None), x[0], w)[0],
    "vmap_of_x": lambda layer, x, w: jax.vmap(layer, (0, None))(x, w[0]),
    "vmap_of_weight": lambda layer, x, w: jax.vmap(layer, (None, 0))(x[0], w),
    "vmap_of_both": lambda layer, x, w: jax.vmap(layer)(x, w),
}


def matmul(x, weight):
    return jnp.dot(x, weight.T, precision="highest")


def loss_of(product, program, policy):
    layer = jax.checkpoint(lambda x, w: jnp.sin(product(jnp.sin(x), w)), policy=POLICIES[policy])
    return lambda x, w: PROGRAMS[program](layer, x, w).sum()


def gradients_and_products(program, policy, *operands):
    """Also returns how many products the program has, and how many of them are kernels."""
    function = jax.jit(jax.value_and_grad(loss_of(jo.linear, program, policy), (0, 1)))
    lowered = function.lower(*operands)
    compiled = lowered.compile()
    kernels = compiled.as_text().count('custom_call_target="jaxops_linear"')
    products = len(re.findall(r"stablehlo.dot_general|@jaxops_linear\(", lowered.as_text()))
    return compiled(*operands), products, kernels


@pytest.mark.parametrize("rows", [2, 40])
@pytest.mark.parametrize(
    ("program", "policy"),
    [("plain", "unbatched_dots"), ("scan", "dots"), ("vmap_of_x", "unbatched_dots")],
)
def test_the_product_runs_once(program, policy, rows, device):
    x, w = normals([(3, rows, 8), (3, 8, 8)], "float32")
    found, *counts = gradients_and_products(program, policy, x, w)
    # One product is the layer's, and two are its gradients.
    assert counts == [3, rows == 2]
    _, products, kernels = gradients_and_products(program, "nothing", x, w)
    assert products == 4
    # Outside a loop, XLA may merge the two calls on a CPU.
    assert program != "scan" or kernels == 2 * (rows == 2)
    expected = jax.jit(jax.value_and_grad(loss_of(matmul, program, policy), (0, 1)))(x, w)
    assert_close(found, expected, 1e-4)


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("policy", POLICIES)
def test_a_policy_saves_what_it_would_of_a_matmul(program, policy, capsys):
    def saved(product):
        operands = normals([(3, 5, 8), (3, 8, 8)], "float32")
        print_saved_residuals(loss_of(product, program, policy), *operands)
        # The dimensions are sorted, since vmap may put a matmul's batch anywhere.
        return sorted(sorted(x.split()[0]) for x in capsys.readouterr().out.splitlines())

    assert saved(jo.linear) == saved(matmul)


def test_a_policy_may_name_the_primitive():
    def layer(x, w):
        return jnp.sin(jo.linear(x, w)).sum()

    saving = jax.checkpoint(layer, policy=lambda op, *_, **__: op.name == "jaxops_linear")
    text = str(jax.make_jaxpr(jax.grad(saving))(*normals([(2, 8), (8, 8)], "float32")))
    assert text.count("jaxops_linear[") == 2
