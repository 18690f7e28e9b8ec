"""The backward pass that long sequences take on Hopper, whose blocks add to the same sums."""

import functools
import pathlib
import shutil
import subprocess

import jax
import numpy as np
import pytest

from tests.support import attention_oracles as oracles
from tests.support.attention_checks import (
    GPU,
    Shape,
    assert_within,
    both_passes,
    on,
    random_operands,
    run_attention,
    run_in_a_batch,
    with_bias,
)
from tests.support.compare import assert_same_bits
from tests.support.cuda_graphs import WITHOUT_GRAPHS, replayed

on_hopper_kernels = on(GPU[0], GPU[2])
LONG = Shape(1, 1003, 1101, 8, 1, 128)


def check(operands, **options):
    assert_within(run_in_a_batch(operands, **options), oracles.expect(operands, **options))


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
def test_ptxas_keeps_its_matmuls_asynchronous(tmp_path):
    """The kernel has few registers to spare. Without them, ptxas only prints a remark."""
    cuda = pathlib.Path(__file__).parents[3] / "cuda"
    options = ["-std=c++20", "--extended-lambda", "-gencode=arch=compute_90a,code=sm_90a", "-cubin"]
    source = cuda / "ops/attention/prefill/hopper_single_pass.cu"
    command = ["nvcc", *options, f"-I{cuda}", source, "-o", tmp_path / "kernel.cubin"]
    said = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=True)
    assert b"serialized" not in said.stdout


@on(GPU[0])
def test_only_long_sequences_in_a_batch_reserve_its_sums(variant):
    def scratch_per_query_byte(**changes):
        operands = random_operands(LONG._replace(**changes), variant.dtype)
        memory = jax.jit(both_passes).lower(operands).compile().memory_analysis()
        return memory.temp_size_in_bytes / operands["query"].nbytes

    assert scratch_per_query_byte() < 1
    assert scratch_per_query_byte(rows=64, keys=384) < 1
    assert scratch_per_query_byte(rows=24, queries=130, heads=16) < 1
    assert 2 < scratch_per_query_byte(rows=24) < 3


@on_hopper_kernels
@pytest.mark.parametrize("offset", [None, 0, 98, -200, 700, -2000])
def test_each_band(variant, offset):
    band = {} if offset is None else {"is_causal": True, "query_offset": offset}
    check(random_operands(LONG, variant.dtype), **band)


@on_hopper_kernels
@pytest.mark.parametrize(
    "shape",
    [
        Shape(1, 4100, 1024, 1, 1, 72),
        Shape(1, 256, 2048, 8, 2, 128, 40),
        Shape(1, 257, 3001, 7, 1, 8, 96),
        Shape(2, 1024, 1024, 4, 1, 128),
    ],
    ids=str,
)
def test_shapes(variant, shape):
    check(random_operands(shape, variant.dtype))


@on_hopper_kernels
@pytest.mark.parametrize(
    ("queries", "keys"), [([1003, 70], [1, 1101]), ([5, 0], [700, 900]), ([640, 129], [0, 128])]
)
def test_nan_in_the_padding_affects_nothing(variant, queries, keys):
    operands = random_operands(LONG._replace(rows=2, heads=4), variant.dtype)
    for row in range(2):
        operands["query"][row, queries[row] :] = operands["d_out"][row, queries[row] :] = np.nan
        operands["key"][row, keys[row] :] = operands["value"][row, keys[row] :] = np.nan
    check(operands, query_seq_lengths=np.int32(queries), key_value_seq_lengths=np.int32(keys))


@on_hopper_kernels
@pytest.mark.parametrize("rate", [0.0, 0.2])
def test_all_options_that_it_takes(variant, rate):
    operands = with_bias(LONG._replace(heads=4), variant.dtype)
    operands["bias"][..., 500] += 12
    operands["sinks"] = np.float32([-np.inf, 0, 8, 14])
    operands["d_residual"] = np.ones(operands["query"].shape[:3], np.float32)
    dropout = {"dropout_rate": rate, "dropout_key": jax.random.key(0)} if rate else {}
    check(operands, is_causal=True, query_offset=98, **dropout)


@on_hopper_kernels
@pytest.mark.parametrize("dominant", ["first", "random"])
def test_one_key_has_nearly_all_the_weight(variant, dominant):
    """The rounding of the output would then dominate the gradients' error."""
    operands = random_operands(LONG, variant.dtype)
    query, key = operands["query"], operands["key"]
    if dominant == "first":
        query[..., -1], key[:, 0, :, -1] = 4, 40
    else:
        query[:] = 1.5 * key[:, np.random.default_rng(1).integers(1101, size=query.shape[1:3]), 0]
    gradients = {name: x for name, x in run_in_a_batch(operands).items() if name.startswith("d_")}
    assert_within(gradients, oracles.expect(operands))


def with_equal_values(dtype, kind):
    """In the second of three KV heads, the keys that have the weight have nearly equal values."""
    operands = random_operands(LONG._replace(heads=6, key_heads=3), dtype)
    query, key, value = operands["query"][:, :, 2:4], operands["key"], operands["value"]
    if kind == "offset":
        value[:, :, 1] += 32
    else:
        query[..., -1], key[:, 0, 1, -1] = 4, 48
        key[:, :kind, 1], value[:, :kind, 1] = key[:, :1, 1], value[:, :1, 1]
    return operands


@on_hopper_kernels
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("kind", [2, 3, 200, "offset"])
def test_the_key_gradient_when_its_terms_nearly_cancel(variant, kind, is_causal):
    """One call alone takes two passes, which correct delta for every key."""
    operands = with_equal_values(variant.dtype, kind)
    exact = oracles.expect(operands, is_causal=is_causal)["d_key"].value
    in_batch = run_in_a_batch(operands, is_causal=is_causal)["d_key"]
    alone = run_attention("native", operands, is_causal=is_causal)["d_key"]
    single, two = (np.linalg.norm(np.float64(x) - exact, axis=(1, 3)) for x in (in_batch, alone))
    np.testing.assert_array_less(single, 2 * two)


@on(GPU[0])
def test_only_the_heads_that_need_it_are_computed_again(variant):
    """The second kernel is that of the two passes, and sums dV in another order."""
    if jax.devices("gpu")[0].compute_capability != "9.0":
        pytest.skip("only Hopper takes the single pass")
    operands = with_equal_values(variant.dtype, "offset")
    same = run_in_a_batch(operands)["d_value"] == run_attention("native", operands)["d_value"]
    assert same.all((0, 1, 3)).tolist() == [False, True, False]


@on_hopper_kernels
def test_the_gradient_of_a_bias_when_copies_of_a_token_share_the_weight(variant):
    operands = with_bias(LONG._replace(heads=2), variant.dtype)
    operands["bias"][..., :2], operands["value"][:, 1] = 14, operands["value"][:, 0]
    assert_within({"d_bias": run_in_a_batch(operands)["d_bias"]}, oracles.expect(operands))


@on(GPU[0])
@pytest.mark.parametrize("is_causal", [False, True])
def test_many_waves_of_blocks_repeat_their_bits(variant, is_causal):
    operands = random_operands(Shape(3, 4000, 4000, 16, 8, 128), variant.dtype)
    operands["query"] *= 4
    first, *others = (run_attention("native", operands, is_causal=is_causal) for _ in range(3))
    last_row = {name: x[-1:] for name, x in operands.items()}
    others.append(run_attention("native", last_row, is_causal=is_causal))
    for other in others:
        assert_same_bits(other, {name: x[-len(other[name]) :] for name, x in first.items()})


@on(GPU[0])
def test_each_graph_replay_starts_its_own_sums(variant):
    function = functools.partial(both_passes, scale=0.5)
    plain, shape = jax.jit(function, compiler_options=WITHOUT_GRAPHS), LONG._replace(rows=24)
    inputs = [(random_operands(shape, variant.dtype, seed),) for seed in range(3)]
    assert_same_bits(replayed(function, inputs), [plain(*operands) for operands in inputs])
