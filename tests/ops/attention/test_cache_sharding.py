"""The options of cached attention, split by rows and by heads on four simulated devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxops as jo
from tests.support.attention_checks import Shape
from tests.support.cache_checks import function_of, make_call, make_check
from tests.support.compare import assert_close
from tests.support.meshes import assert_split_as, both_axis_types, received, two_by_two
from tests.support.meshes import strictly_on_the_cpu as strictly_on_the_cpu

SHAPE = Shape(rows=4, queries=12, keys=64, heads=8, key_heads=4, dims=8)


def call_and_specs(features, kind, page_size, rows):
    """The heads are split along the mesh axis b."""
    lengths, counts = [0, 5, 50, 17], [2, 1, 7, 1]
    arguments = make_call(SHAPE, "float32", kind, lengths, features, page_size, new_lengths=counts)
    pool, new = P(rows, None, "b"), P(None, "b") if "packed" in features else P(rows, None, "b")
    pools = (jax.tree.map(lambda _: pool, x) for x in arguments["cache"][:2])
    cache = jo.KVCache(*pools, P(rows), P(rows) if page_size else None)
    specs = dict.fromkeys(("query", "key", "value"), new) | {"cache": cache, "sinks": P("b")}
    return arguments, specs | {"mask": P(rows), "new_lengths": P(rows), "local_window_size": P()}


@both_axis_types
@pytest.mark.parametrize(
    ("features", "kind", "page_size", "rows", "implementation"),
    [
        ("rolling window mask sinks", "int8", None, "a", "native"),
        ("read sinks", "int8", None, "a", "native"),
        ("packed mask sinks", "scaled_float8", 4, None, "native"),
        ("packed mask sinks", "int8", None, "a", "native"),
        ("packed read", None, None, "a", "native"),
        ("packed rolling mask sinks", "int8", None, "a", "xla"),
    ],
)
def test_the_cache_does_not_move(axis_type, features, kind, page_size, rows, implementation):
    arguments, specs = call_and_specs(features, kind, page_size, rows)
    function, traced = function_of(arguments, implementation)
    with jax.set_mesh(two_by_two(axis_type)):
        placed = jax.device_put(traced, {name: specs[name] for name in traced})
        compiled = jax.jit(function).lower(placed).compile()
        results = compiled(placed)
    make_check(arguments)[0](results)
    if implementation == "xla":
        return
    for x, spec in zip(*map(jax.tree.leaves, (results[1][:2], specs["cache"][:2])), strict=True):
        assert_split_as(x, two_by_two(axis_type), spec)
    moved = [shape for shapes in received(compiled.as_text()).values() for shape in shapes]
    assert bool(moved) == ("packed" in features and rows is not None)
    assert not any(SHAPE.keys in shape for shape in moved)


def test_gradients_of_packed_tokens_under_shard_map():
    arguments, specs = call_and_specs("packed rolling sinks", None, None, None)
    function, traced = function_of(arguments, None)

    def gradient(traced):
        return jax.grad(lambda x: jnp.sin(function(traced | {"key": x})[0][0]).sum())(traced["key"])

    expected = jax.jit(gradient)(traced)
    assert np.asarray(expected).any()
    specs = {name: specs[name] for name in traced}
    with jax.set_mesh(two_by_two(AxisType.Auto)):
        mapped = jax.shard_map(gradient, in_specs=(specs,), out_specs=specs["key"])
        assert_close(jax.jit(mapped)(jax.device_put(traced, specs)), expected, 1e-5)
