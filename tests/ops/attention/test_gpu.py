"""GPU-only behavior of attention: dependent launches, scratch sizes and JAXOPS_GPU_ISA."""

import functools

import jax
import numpy as np
import pytest

import jaxops as jo
from jaxops._core import native
from tests.support import attention_oracles as oracles
from tests.support.attention_checks import (
    GPU,
    Shape,
    assert_within,
    both_passes,
    filled_cache,
    new_tokens,
    on,
    random_operands,
    with_bias,
)
from tests.support.compare import assert_same_bits
from tests.support.cuda_graphs import WITHOUT_GRAPHS, replayed
from tests.support.gpu_isa import gpu_isa


@on(GPU[0])
def test_each_graph_replay_resets_the_tile_counter(variant):
    function = functools.partial(both_passes, is_causal=True)
    plain, shape = jax.jit(function, compiler_options=WITHOUT_GRAPHS), Shape(20, 300, 300, 8, 8)
    inputs = [(random_operands(shape, variant.dtype, seed),) for seed in range(4)]
    assert_same_bits(replayed(function, inputs), [plain(*operands) for operands in inputs])


@on(GPU[0])
def test_each_graph_replay_merges_its_own_splits(variant):
    shape = Shape(3, 1, 3000, 8, 2, 128)
    plain = jax.jit(jo.cached_attention, compiler_options=WITHOUT_GRAPHS)
    cache = filled_cache(shape, variant.dtype, [2900, 0, 700])
    inputs, expected = [], []
    for seed in range(4):
        inputs.append((*new_tokens(shape, variant.dtype, seed), cache))
        out, cache = jax.device_get(plain(*inputs[-1]))
        expected.append((out, cache))
    assert_same_bits(replayed(jo.cached_attention, inputs), expected)


@pytest.mark.parametrize(
    ("batch", "shape", "bias"),
    [
        (16, Shape(1, 32, 1024, 8, 8, 16), None),
        (96, Shape(1, 1, 600, 16, 4, 128), None),
        (16, Shape(1, 512, 512, 8, 8, 8), (1, 1, 512, 512)),
    ],
    ids=["tiled_when_whole", "decode", "bias_gradient"],
)
@on(GPU[0])
def test_a_shard_runs_in_the_scratch_of_the_whole_batch(variant, batch, shape, bias, monkeypatch):
    """This happens when XLA shards an exported program across devices."""
    operands = (
        with_bias(shape, variant.dtype, bias) if bias else random_operands(shape, variant.dtype)
    )
    for key, target in native.TARGETS.items():

        def for_whole(*described, size=target.scratch_bytes):
            *arrays, attributes = described
            grown = ([x and (*x[:2], (batch, *x[2][1:])) for x in xs] for xs in arrays)
            return size(*grown, attributes)

        monkeypatch.setitem(native.TARGETS, key, target._replace(scratch_bytes=for_whole))
    shard = jax.tree.map(lambda x: np.stack([x] * (batch // 4)), operands)
    results = jax.jit(jax.vmap(lambda xs: both_passes(xs)))(shard)
    assert_within({name: x[-1] for name, x in results.items()}, oracles.expect(operands))


@on(GPU[0])
def test_an_unknown_gpu_instruction_set_is_refused(variant):
    x = np.ones((1, 77, 1, 8), np.float16)
    with gpu_isa("sm_20"), pytest.raises(ValueError, match="JAXOPS_GPU_ISA is 'sm_20'"):
        jo.dot_product_attention(x, x, x).block_until_ready()
