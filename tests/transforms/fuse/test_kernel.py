"""What fused kernels compute. On a CPU these tests run the rewritten program, op by op."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops as jo
from examples import llama
from jaxops._core import native
from tests.support.attention_checks import copies_of
from tests.support.compare import assert_close, assert_same_bits
from tests.support.fuse_graphs import (
    RandomGraph,
    assert_as_unfused,
    quantizing,
    quantizing_operands,
)
from tests.support.fuse_simulator import unfused
from tests.support.llama_models import (
    BIASED_AND_TIED,
    PLAIN,
    PROMPTS,
    oracle,
    random_model,
    replies_to,
    state_of,
)
from tests.support.traces import parse

FUSED = PLAIN._replace(fuse=True)
DTYPES = "bfloat16", "float32", "float16"
SEEDS = {"cpu": 6, "gpu": 36, "gpu-sm_80": 9}
on_a_gpu = pytest.mark.parametrize("device", ["gpu"], indirect=True)


@pytest.mark.parametrize(
    ("any_gpu", "seed"),
    [(gpu, 100 + i) for gpu, count in SEEDS.items() for i in range(count)],
    indirect=["any_gpu"],
)
def test_random_graphs_match_their_unfused_results(any_gpu, seed):
    dtype = DTYPES[seed % 3]
    function = RandomGraph(seed, dtype)
    compiled = jax.jit(jo.fuse(function)).lower(function.arrays).compile()
    assert (native.JIT_TARGET in compiled.as_text()) == (any_gpu.platform == "gpu")
    found = compiled(function.arrays)
    assert_as_unfused(found, unfused(function, [function.arrays]), dtype)
    assert_same_bits(compiled(function.arrays), found)


@pytest.mark.parametrize(
    ("rows", "columns", "depth"),
    [(1, 1, 64), (8, 40_003, 24), (5, 7, 100_008), (4, 1700, 4104), (2, 9, 1)],
    ids=["one_column", "several_tiles_a_block", "many_panels", "a_short_panel", "depth_one"],
)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_gemvs_of_integers_are_exact(any_gpu, rows, columns, depth, dtype):
    rng = np.random.default_rng(0)
    x, weight = (rng.integers(-2, 3, (n, depth)).astype(jnp.dtype(dtype)) for n in (rows, columns))
    expected = (2 * np.float64(x) @ np.float64(weight).T).astype(x.dtype)
    assert_close(jo.fuse(lambda x, weight: jo.linear(x + x, weight))(x, weight), expected)


@pytest.mark.parametrize(("rows", "inner", "gate"), [(1, 1101, 0), (2, 6, 1), (7, 9000, 1)])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_gemv_with_a_swiglu_epilogue(device, rows, inner, gate, dtype):
    def function(x, weight, bias):
        halves = jnp.split(jo.linear(x, weight, bias), 2, -1)
        return jo.swiglu(halves[gate], halves[1 - gate], implementation="native")

    # These sums are exact in any order.
    rng, shapes = np.random.default_rng(0), [(rows, 2056), (2 * inner, 2056), (2 * inner,)]
    operands = [(rng.integers(-1, 2, shape) / 4).astype(dtype) for shape in shapes]
    assert "linear + swiglu" in jo.explain(function, *operands)
    assert_same_bits(jo.fuse(function)(*operands), function(*operands))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_message_may_hold_any_bits(any_gpu, dtype):
    def function(x, weight, residual):
        normed, total = jo.add_rms_norm(jo.linear(x, weight), residual)
        return jo.add_rms_norm(jo.linear(normed, weight), total)

    ones = np.ones((2, 64), jnp.dtype(dtype))
    # Words of all zeros or all ones could be mistaken for an empty mailbox.
    residual = np.zeros_like(ones)
    residual[1].view(np.uint8)[:] = 0xFF
    operands = 0 * ones, np.ones((64, 64), ones.dtype), residual
    assert_close(
        jo.fuse(function)(*operands), [np.array([[0] * 64, [np.nan] * 64], ones.dtype)] * 2
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_quantize_gives_the_same_bits_fused(any_gpu, dtype):
    operands = quantizing_operands(dtype)
    compiled = jax.jit(jo.fuse(quantizing)).lower(*operands).compile()
    assert ('"jaxops_quantize"' in compiled.as_text()) == (any_gpu.platform == "cpu")
    assert_same_bits(compiled(*operands), unfused(quantizing, operands))


def test_weights_and_caches_may_be_used_twice(device):
    def function(x, cache):
        heads = jo.linear(x, jnp.broadcast_to(x[0], (64, 64)))[:, None, None] * 0.125
        first, second = (jo.cached_attention(heads, y, y, cache) for y in (heads, heads + heads))
        again = jo.cached_attention(heads, heads, first[0], first[1])
        return jo.linear(x, x), first, second, again, jo.rms_norm(cache.keys)

    x = np.random.default_rng(0).standard_normal((2, 64), "f")
    operands = x, jo.KVCache.create(2, 8, 1, 64, "float32")
    assert_as_unfused(jo.fuse(function)(*operands), function(*operands), "float32")


@pytest.mark.parametrize(
    ("config", "dtype"),
    [(PLAIN, "float32"), (BIASED_AND_TIED, "bfloat16"), (PLAIN, "float16")],
    ids=["plain", "biased_and_tied", "float16"],
)
def test_logits_at_every_length_from_one_program(any_gpu, config, dtype):
    (weights, tensors), tokens = random_model(config, dtype), PROMPTS[2]
    caches, live = llama.Caches.create(config, 1, len(tokens), dtype), np.int32([1])
    step = jax.jit(jo.fuse(llama.forward), static_argnums=0, donate_argnums=3)
    step = step.lower(config, weights, np.int32([[0]]), caches, live).compile()
    found = []
    for token in tokens:
        logits, caches = step(weights, np.int32([[token]]), caches, live)
        found.append(logits[0])
    # The same tolerance as for the unfused model.
    tolerance = float(jnp.finfo(dtype).eps) * (100 if dtype == "float32" else 10)
    assert_close(np.stack(found), oracle(config, tensors, tokens), tolerance)


@pytest.mark.parametrize("sampling", [(19,), (30, 5.0, 3)], ids=["greedy", "sampled"])
def test_the_example_gives_the_same_tokens(device, sampling):
    weights, _ = random_model(PLAIN)
    fused, plain = (replies_to(x, weights, PROMPTS, *sampling) for x in (FUSED, PLAIN))
    assert fused == plain


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_full_cache_gives_nan_as_it_does_unfused(any_gpu, dtype):
    def step(x, cache):
        return jo.cached_attention(*[jo.rms_norm(x)] * 3, cache)

    x = np.random.default_rng(0).standard_normal((3, 1, 2, 64)).astype(jnp.dtype(dtype))
    cache = jo.KVCache.create(3, 5, 2, 64, dtype)._replace(lengths=np.int32([5, 4, -1]))
    found = jo.fuse(step)(x, cache)
    assert np.isnan(np.float32(found[0])).all((1, 2, 3)).tolist() == [True, False, True]
    assert_as_unfused(found, step(x, cache), dtype)


def test_a_cache_that_is_not_donated_is_kept(device):
    def step(x, cache):
        return cache.keys, *jo.cached_attention(*[jo.rms_norm(x)] * 3, cache)

    cache = jo.KVCache.create(1, 5, 2, 64, "bfloat16")
    before, _, after = jo.fuse(step)(jnp.ones((1, 1, 2, 64), "bfloat16"), cache)
    assert [int(x.sum()) for x in (cache.keys, before, after.keys)] == [0, 0, 128]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_caches_stay_in_place(device, dtype):
    config = BIASED_AND_TIED._replace(vocab_size=2**19, fuse=True)
    weights = jax.eval_shape(lambda: llama.build_weights(config, lambda _, x: jnp.zeros(x, dtype)))
    state = jax.eval_shape(lambda: state_of(config, jnp.zeros((2, 2**19), dtype), [9, 9], 2**19))
    stored = jax.tree.leaves(state.caches.layers)
    size = stored[0].size * stored[0].dtype.itemsize
    compiled = llama.decode.lower(config, weights, state, llama.Sampling(), 8).compile()
    memory = compiled.memory_analysis()
    assert not copies_of(stored[0], compiled)
    assert memory.alias_size_in_bytes >= size * len(stored)
    assert memory.temp_size_in_bytes < size / 2


@on_a_gpu
def test_a_step_is_one_kernel_in_one_cuda_graph(device, tmp_path):
    weights, _ = random_model(PLAIN, "bfloat16")
    state = state_of(PLAIN, jnp.zeros((2, PLAIN.vocab_size), "bfloat16"), [9, 9], 9)
    lowered = llama.decode.lower(FUSED, weights, state, llama.Sampling(9), 8)
    text = lowered.compile({"xla_dump_to": str(tmp_path)}).as_text()
    targets = re.findall(r'custom_call_target="(\w+)"', text)
    assert [x for x in targets if "top_k" not in x] == [native.JIT_TARGET]
    (dump,) = tmp_path.glob("*thunk_sequence_after_thunk_passes.txt")
    body = dump.read_text().split("body:\n")[1]
    assert re.findall(r"^ {4}\d+: (\w+)", body, re.MULTILINE) == ["kCommandBuffer"], body


@on_a_gpu
def test_ten_thousand_steps_finish_and_are_deterministic(device):
    (weights, _), steps = random_model(PLAIN, "bfloat16"), 10_000

    def run():
        logits = jnp.eye(2, PLAIN.vocab_size, dtype="bfloat16")
        state = state_of(PLAIN, logits, [steps, steps], steps)
        state, tokens = llama.decode(FUSED, weights, state, llama.Sampling(steps, 2.0), steps)
        return state.caches, tokens

    caches, tokens = run()
    assert caches.lengths.tolist() == [steps, steps]
    assert tokens.min() >= 0
    assert_same_bits(run(), (caches, tokens))
    # The caches must match those of a single prefill of all the tokens.
    empty = llama.Caches.create(PLAIN, 2, steps, "bfloat16")
    _, expected = llama.forward(PLAIN, weights, tokens.T, empty, jnp.int32([steps, steps]))
    assert_as_unfused(caches, expected, "bfloat16")


@on_a_gpu
def test_a_trace_shows_every_tile_after_its_producers(device, tmp_path):
    weights, _ = random_model(PLAIN, "bfloat16")

    def step():
        caches = llama.Caches.create(PLAIN, 1, 9, "bfloat16")
        return jo.fuse(llama.forward)(PLAIN, weights, np.int32([[3]]), caches, np.int32([1]))

    with jo.trace(tmp_path / "step.pftrace") as recorded:
        found = step()
    assert_same_bits(found, step())
    (call,) = recorded.calls
    gemvs = [x.tiles for x in call.steps if "linear" in x.name]
    assert len(gemvs) == 4 * PLAIN.num_hidden_layers + 1
    for before, after in itertools.pairwise(gemvs):
        assert call.start <= before["work_start"].max() <= after["work_start"].min() <= call.end
    tracks = parse(recorded.path.read_bytes())
    on_sms = [x for path, slices in tracks.items() if path[-1].startswith("SM ") for x in slices]
    assert sum(x.name != "wait" for x in on_sms) == sum(len(x.tiles) for x in call.steps)
