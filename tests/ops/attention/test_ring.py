"""Ring attention, on simulated devices."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P, lax
from jax.extend.core import jaxprs_in_params
from jax.sharding import AxisType

import jaxops as jo
from jaxops._ops.attention import ring
from tests.support import attention_oracles as oracles
from tests.support.attention_checks import (
    Shape,
    assert_within,
    both_passes,
    every_argument,
    jit_arrays,
    random_operands,
    with_bias,
)
from tests.support.compare import assert_close
from tests.support.meshes import strictly_on_the_cpu as strictly_on_the_cpu

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
DROPOUT = {"dropout_rate": 0.3, "dropout_key": np.uint32([1, 2])}


def make_mesh(kind, **shape):
    kinds = kind if isinstance(kind, tuple) else (kind,) * len(shape)
    return jax.make_mesh(tuple(shape.values()), tuple(shape), kinds, devices=jax.devices("cpu"))


def check(operands, mesh, axis_name=None, implementation="native", **options):
    more = {"mesh": mesh, "axis_name": axis_name, "implementation": implementation}

    def run(operands, **options):
        # On an explicit mesh, a cotangent needs the sharding of its result.
        floats = {name: x for name, x in operands.items() if not name.startswith("d_")}

        def loss(floats):
            out, residual = jo.dot_product_attention(**floats, **options, return_residual=True)
            terms = (
                jnp.sum(out * operands["d_out"]),
                jnp.sum(residual * operands.get("d_residual", 0)),
            )
            return terms[0].astype("f4") + (terms[1] if "d_residual" in operands else 0), (
                out,
                residual,
            )

        gradients, (out, residual) = jax.grad(loss, has_aux=True)(floats)
        return {"out": out, "residual": residual} | {f"d_{k}": x for k, x in gradients.items()}

    traced = jit_arrays(run, options | more)
    with jax.set_mesh(mesh):
        compiled = traced.func.lower(operands, **traced.keywords).compile()
        results = compiled(operands, **traced.keywords)
    assert_within(results, oracles.expect(jax.device_get(operands), **options))
    assert ('"jaxops_attention_backward"' in compiled.as_text()) == (implementation == "native")
    return results, compiled.as_text()


@pytest.mark.parametrize(
    ("kind", "devices", "dtype"), [(AUTO, 4, "float32"), (EXPLICIT, 3, "bfloat16")]
)
def test_every_argument_with_tokens_that_do_not_divide(kind, devices, dtype):
    operands, options = every_argument(Shape(2, 131, 169, dims=16), dtype)
    operands["sinks"] = np.float32([3, -np.inf, 0, 1])
    for name in ("query", "d_out", "d_residual"):
        operands[name][1, 70:] = np.nan
    operands["key"][0, 150:] = operands["value"][0, 150:] = np.nan
    options["local_window_size"] = np.int32([100, 30])
    check(operands, make_mesh(kind, tokens=devices), **options, **DROPOUT)


@pytest.mark.parametrize(
    ("shape", "bias", "options"),
    [
        (Shape(2, 24, 24), None, {"implementation": "xla"}),
        (
            Shape(2, 1, 20),
            (2, 1, 1, 20),
            {"is_causal": True, "query_offset": np.int32([9, 2**31 - 1])},
        ),
        (Shape(2, 12, 3), (4, 1, 3), {"local_window_size": (5, 1), "scale": np.array(0.5, "f4")}),
    ],
    ids=["unmasked", "one_query", "few_keys"],
)
def test_other_shapes_on_two_axes_in_reverse_order(shape, bias, options):
    operands = with_bias(shape, "float32", bias) if bias else random_operands(shape, "float32")
    check(operands, make_mesh(AUTO, a=2, b=2), ("b", "a"), **options)


@pytest.mark.parametrize(
    ("kind", "key_heads"),
    [(AUTO, 2), (EXPLICIT, 1), ((AUTO, EXPLICIT, EXPLICIT), 2)],
    ids=str,
)
def test_nothing_is_gathered_while_other_axes_shard_rows_and_heads(kind, key_heads):
    mesh = make_mesh(kind, rows=2, tokens=2, heads=2)
    operands = random_operands(Shape(4, 22, 22, 4, key_heads, 8), "float32")
    for name, x in operands.items():
        spec = P("rows", "tokens", "heads" if x.shape[2] > 1 else None)
        operands[name] = jax.device_put(x, NamedSharding(mesh, spec))
    operands["sinks"] = np.float32([1, 2, 0, -1])
    results, text = check(operands, mesh, "tokens", is_causal=True, **DROPOUT)
    assert not re.findall(r"all-gather|all-to-all", text)
    for name in ("out", "d_query"):
        assert results[name].sharding.shard_shape(results[name].shape) == (2, 11, 2, 8)


def test_inside_shard_map_each_device_passes_its_own_tokens():
    operands = with_bias(Shape(2, 20, 20), "float32")
    specs = {name: P(None, None, "t") if name == "bias" else P(None, "t") for name in operands}
    options = {"is_causal": True, "key_value_seq_lengths": np.int32([20, 13]), **DROPOUT}
    expected = oracles.expect(operands, **options)
    results = jax.shard_map(
        functools.partial(both_passes, axis_name="t", **options),
        mesh=make_mesh(AUTO, t=4),
        in_specs=(specs,),
        out_specs={name: specs.get(name[2:], P(None, "t")) for name in expected},
    )
    assert_within(jax.jit(results)(operands), expected)


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_an_eager_call_without_a_current_mesh(kind):
    *qkv, _ = random_operands(Shape(1, 8, 8), "float32").values()
    committed = [jax.device_put(x[0], jax.devices("cpu")[7]) for x in qkv]
    out = jo.dot_product_attention(*committed, mesh=make_mesh(kind, t=2))
    assert out.sharding.shard_shape(out.shape)[0] == 4
    assert_close(out, oracles.attention(*qkv)[0][0], 1e-5)


def test_vmap_forward_mode_and_second_derivatives():
    operands = random_operands(Shape(1, 8, 8, 2, 1, 4), "float32")
    operands |= {"sinks": np.float32([0, 1]), "d_residual": operands["query"][..., 0]}
    queries = np.stack([operands["query"], operands["d_out"]])

    def derivatives(**options):
        def run(query):
            return both_passes(operands | {"query": query}, is_causal=True, **options)

        return jax.jit(lambda: jax.jvp(jax.vmap(run), [queries], [queries[::-1]]))()

    expected = derivatives(implementation="xla")
    assert_close(derivatives(mesh=make_mesh(AUTO, t=2)), expected, 1e-5)


def test_every_device_has_the_same_work_in_every_step_of_a_causal_call(monkeypatch):
    """Counts the visible pairs of the blocks that really run."""
    pairs, block = [[] for _ in range(4)], ring._block

    def count(device, queries, keys, offset):
        shape = 1, 1, int(queries[0]), int(keys[0])
        pairs[device].append(oracles.visible(shape, is_causal=True, query_offset=offset).sum())

    def counted(plan, inputs):
        jax.debug.callback(count, lax.axis_index("t"), *inputs[5:8])
        return block(plan, inputs)

    monkeypatch.setattr(ring, "_block", counted)
    x = np.ones((1, 64, 1, 3), np.float32)
    jo.dot_product_attention(x, x, x, is_causal=True, mesh=make_mesh(AUTO, t=4)).block_until_ready()
    jax.effects_barrier()
    by_step = np.reshape(pairs, (4, 4, -1)).sum(2)
    assert by_step.sum() == 64 * 65 // 2
    assert (by_step == by_step[0]).all()


def training_step(devices, policy=None):
    mesh = make_mesh(AUTO, t=devices)
    x = jax.ShapeDtypeStruct(
        (1, 512 * devices, 2, 64), "f4", sharding=NamedSharding(mesh, P(None, "t"))
    )

    def loss(*qkv):
        return jnp.sin(jo.dot_product_attention(*qkv, is_causal=True, mesh=mesh)).sum()

    step = jax.value_and_grad(jax.checkpoint(loss, policy=policy) if policy else loss, (0, 1, 2))
    return jax.jit(step).trace(x, x, x)


def test_memory_does_not_grow_with_the_number_of_devices():
    few, many = (training_step(n).lower().compile().memory_analysis() for n in (3, 8))
    assert many.temp_size_in_bytes < 1.05 * few.temp_size_in_bytes


def loop_bodies(jaxpr):
    for eqn in jaxpr.eqns:
        for inner in jaxprs_in_params(eqn.params):
            yield from [inner] if eqn.primitive.name == "scan" else loop_bodies(inner)


def test_in_both_passes_blocks_and_transfers_do_not_wait_for_each_other(monkeypatch):
    def inlined(*operands, plan, implementation):
        return ring._forward(*operands, plan=plan)

    (backward,) = loop_bodies(training_step(2).jaxpr.jaxpr)
    monkeypatch.setattr(ring, "_ring", inlined)
    attend = functools.partial(jo.dot_product_attention, mesh=make_mesh(AUTO, inlined=2))
    (forward,) = loop_bodies(jax.make_jaxpr(attend)(*[np.ones((4, 1, 8), "f4")] * 3).jaxpr)
    for body in (forward, backward):
        sources = {}
        for eqn in body.eqns:
            earlier = set().union(*(sources.get(id(x), ()) for x in eqn.invars))
            sources |= {id(x): earlier | {eqn.primitive.name} for x in eqn.outvars}
            if eqn.primitive.name == "ppermute" or eqn.primitive.name.startswith("jaxops"):
                assert "ppermute" not in earlier
                assert eqn.primitive.name != "ppermute" or "jaxops_attention" not in earlier
        assert {"ppermute", "jaxops_attention"} <= set().union(*sources.values())


def test_a_policy_can_save_the_whole_ring():
    def rings(*names):
        traced = training_step(2, jax.checkpoint_policies.save_only_these_names(*names))
        return str(traced.jaxpr).count("jaxops_ring_attention[")

    assert (rings("jaxops_attention"), rings("other")) == (1, 2)


def test_empty_operands():
    mesh, x = make_mesh(AUTO, t=2), np.ones((1, 4, 1, 2), np.float32)
    assert not jo.dot_product_attention(x, x[:, :0], x[:, :0], mesh=mesh).any()

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=P(None, "t"), out_specs=P(None, "t"))
    def without_dims(x):
        return jo.dot_product_attention(x[..., :0], x[..., :0], x, axis_name="t")

    with pytest.raises(ValueError, match="axis_name needs operands that are not empty"):
        jax.eval_shape(without_dims, x)
