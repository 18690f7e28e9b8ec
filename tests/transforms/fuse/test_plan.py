"""The planning of fused kernels, which needs no GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops as jo
from examples import llama
from jaxops._jit import compiler, gpus
from jaxops._transforms import jaxprs
from jaxops._transforms.fuse import program, views
from jaxops._transforms.fuse.plan import plan
from tests.support.compare import assert_same_bits
from tests.support.fuse_graphs import RandomGraph, quantizing, quantizing_operands
from tests.support.fuse_simulator import decode, regions_of, simulated, unfused
from tests.support.llama_models import PLAIN, random_model

HOPPER = gpus.GpuSpec(90, 132, 227 * 1024, True)
SMALL = HOPPER._replace(multiprocessors=5)
DTYPES = "bfloat16", "float32", "float16"


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def llama_step(config, rows, dtype="bfloat16"):
    """The function and the shapes of its arguments."""
    weights = jax.eval_shape(lambda: llama.build_weights(config, lambda _, x: jnp.zeros(x, dtype)))
    caches = jax.eval_shape(lambda: llama.Caches.create(config, rows, 1088, dtype))
    arguments = weights, np.zeros((rows, 1), np.int32), caches, np.ones(rows, np.int32)
    return lambda *each: llama.forward(config, *each), *arguments


def large(layers):
    frequencies = llama.rope_frequencies(64, {"rope_theta": 5e5})
    return llama.Config(128_256, 2048, 8192, layers, 32, 8, 64, 8192, frequencies)


def planned(function, *arguments, gpu=HOPPER):
    return [plan(jaxprs.unwrap(x.ops), gpu) for x in regions_of(function, *arguments)]


@pytest.mark.parametrize("seed", range(18))
def test_tiles_in_any_legal_order_give_the_unfused_results(seed):
    function = RandomGraph(seed, DTYPES[seed % 3])
    arguments, rng = [function.arrays], np.random.default_rng(seed)
    assert regions_of(function, *arguments)
    gpu = SMALL if seed % 2 else gpus.ANY_GPU._replace(multiprocessors=7)
    assert_same_bits(simulated(function, arguments, gpu, rng), unfused(function, arguments))


def test_quantize_joins_the_kernel():
    operands, rng = quantizing_operands("bfloat16"), np.random.default_rng(0)
    (kernel,) = planned(quantizing, *operands)
    steps = [step for step in kernel.steps if step.main.name == "quantize"]
    assert [[op.template for op in step.prologue] for step in steps[:2]] == [
        ["Arithmetic"],
        ["Receive"],
    ]
    assert len(steps) == 4
    assert_same_bits(simulated(quantizing, operands, SMALL, rng), unfused(quantizing, operands))


def forget_waits(kernel):
    for step in kernel.steps:
        step.waits = []


def overlap_the_workspace(kernel):
    kernel.workspace.update(dict.fromkeys(kernel.workspace, 0))


def overlap_the_mailboxes(kernel):
    kernel.mailboxes.update(dict.fromkeys(kernel.mailboxes, 0))


def wait_for_the_last(kernel):
    kernel.steps[0].waits = [len(kernel.steps) - 1]


@pytest.mark.parametrize(
    ("inject_fault", "fault"),
    [
        (None, None),
        (forget_waits, "wrong operand"),
        (overlap_the_workspace, "wrong operand"),
        (overlap_the_mailboxes, "wrong operand"),
        (wait_for_the_last, "deadlock"),
    ],
)
def test_the_simulator_passes_a_llama_and_finds_faults(inject_fault, fault):
    function, (weights, _) = llama_step(PLAIN, 2)[0], random_model(PLAIN)
    caches = llama.Caches.create(PLAIN, 2, 9, "float32")
    arguments = weights, np.int32([[3], [5]]), caches, np.int32([1, 1])
    run = lambda: simulated(function, arguments, SMALL, np.random.default_rng(0), inject_fault)  # noqa: E731
    if fault:
        with pytest.raises(AssertionError, match=fault):
            run()
    else:
        assert_same_bits(run(), unfused(function, arguments))


def test_a_llama_is_one_kernel_of_six_steps_a_layer():
    (few,), (many,) = (planned(*llama_step(large(n), 1)) for n in (4, 16))
    assert len(many.steps) - len(few.steps) == 6 * 12
    assert len(many.aliases) == 2 * 16
    assert many.workspace_bytes == few.workspace_bytes
    # All other results are small enough to be messages.
    awaited = {many.steps[i].main.name for step in many.steps[9:] for i in step.waits}
    assert awaited == {"add", "linear + swiglu"}
    # The layers share their code.
    sources = [program.write(x, HOPPER, len(x.buffers), traces=False).source for x in (few, many)]
    assert sources[0].count("using Step") == sources[1].count("using Step")


@pytest.mark.parametrize("gpu", [HOPPER, gpus.ANY_GPU], ids=["hopper", "oldest"])
@pytest.mark.parametrize(("rows", "dtype"), [(1, "bfloat16"), (8, "bfloat16"), (8, "float32")])
def test_a_deep_model_is_cut_into_kernels_that_fit(gpu, rows, dtype):
    regions = regions_of(*llama_step(large(80), rows, dtype))
    assert 1 < len(regions) <= 6
    for ops, operands, results in regions:
        buffers = len(operands) + len(results)
        assert 8 * (buffers + 2) <= 4096
        generated = program.write(plan(jaxprs.unwrap(ops), gpu), gpu, buffers, traces=False)
        assert generated.shared_bytes <= gpu.shared_bytes


def test_a_norm_is_the_prologue_of_each_of_its_readers():
    def function(x, residual, weights):
        normed, total = jo.add_rms_norm(x, residual)
        return [jo.linear(normed, weight) for weight in weights], total

    x, weights = jnp.ones((1, 64)), [jnp.ones((32, 64))] * 3
    (kernel,) = planned(function, x, x, weights)
    assert [[op.name for op in step.ops] for step in kernel.steps] == [
        ["add_rms_norm", "linear"]
    ] * 3
    assert [len(step.writes()) for step in kernel.steps] == [2, 1, 1]
    assert [step.waits for step in kernel.steps] == [[]] * 3


@pytest.mark.parametrize(
    ("function", "is_epilogue"),
    [
        (lambda y: jo.swiglu(y[:, :8], y[:, 8:]), True),
        (lambda y: jo.swiglu(y[:, None, 8:], y[:, None, :8]), True),
        (lambda y: jo.swiglu(y[:, :8], y[:, :8]), False),
        (lambda y: jo.swiglu(y[:, :7], y[:, 8:15]), False),
        (lambda y: jo.swiglu(y[0], y[1]), False),
        (lambda y: jo.swiglu(y[:, :8].T, y[:, 8:].T), False),
        (lambda y: (jo.swiglu(y[:, :8], y[:, 8:]), y), False),
        (lambda y: (jo.swiglu(y[:, :8], y[:, 8:]), jo.rms_norm(y)), False),
    ],
)
def test_swiglu_of_a_gemvs_halves_becomes_its_epilogue(function, is_epilogue):
    def program(x, weight):
        return function(jo.linear(x, weight))

    rng = np.random.default_rng(0)
    arguments = rng.standard_normal((2, 32), "f"), rng.standard_normal((16, 32), "f")
    (kernel,) = planned(program, *arguments)
    assert (len(kernel.steps) == 1) == is_epilogue
    assert_same_bits(simulated(program, arguments, SMALL, rng), unfused(program, arguments))


def test_prefetching_pauses_before_a_signal_except_between_two_large_weights():
    (kernel,) = planned(*llama_step(large(2), 8))
    words = decode(program.write(kernel, HOPPER, len(kernel.buffers), traces=False).words)
    signaling = [
        (x, descriptor)
        for x, descriptor in zip(kernel.steps, words, strict=True)
        if descriptor.signals
    ]
    unpaused = [x.main.name for x, descriptor in signaling if not descriptor.pauses_prefetch]
    # The last layer's down projection is followed by the LM head.
    assert unpaused == ["linear + swiglu", "linear + swiglu", "linear"]


def random_view(rng, shape):
    axis = rng.integers(len(shape))
    size = int(np.prod(shape))
    part = rng.choice([n for n in range(1, size + 1) if size % n == 0])
    start, stride = rng.integers(shape[axis]), rng.integers(1, 4)
    order = tuple(rng.permutation(len(shape)).tolist())
    return [
        lambda x: jax.lax.slice_in_dim(x, start, shape[axis], stride, axis),
        lambda x: jnp.split(x, [start], axis)[1],
        lambda x: x.transpose(order),
        lambda x: x.reshape(part, 1, -1),
        lambda x: jax.lax.reshape(x, (part, size // part), order),
        lambda x: jnp.broadcast_to(x, (2, *(n if n > 1 else 3 for n in shape))),
    ][rng.integers(6)]


def test_views_address_what_jax_computes():
    rng, copies = np.random.default_rng(0), 0
    for _ in range(40):
        memory = x = np.arange(288, dtype=np.int32).reshape(4, 6, 12)
        view = views.View.new(x.shape, x.dtype)
        for _ in range(4):
            function = random_view(rng, x.shape)
            for eqn in jax.make_jaxpr(function)(x).eqns:
                view = view and (views.result_views(eqn, view) or [None])[-1]
            x = np.asarray(function(x))
            if view is None:
                copies += 1
                break
            numbers, offsets = np.arange(x.size), view.offset
            for extent, stride in view.axes():
                numbers, offsets = numbers // extent, offsets + numbers % extent * stride
            assert view.shape == x.shape
            assert_same_bits(memory.ravel()[offsets + 0 * numbers], x.ravel())
    assert 0 < copies < 30


@pytest.mark.parametrize(
    ("seed", "gpu"), [(0, HOPPER), (1, gpus.ANY_GPU), (4, HOPPER), (8, gpus.ANY_GPU)]
)
def test_programs_compile_without_warnings(lowers_for_cuda, seed, gpu):
    function = RandomGraph(seed, DTYPES[seed % 3], 8)
    for kernel in planned(function, function.arrays, gpu=gpu):
        source = program.write(kernel, gpu, len(kernel.buffers), traces=seed > 1).source
        assert not compiler.compile_kernel(source, program.KERNEL, gpu=gpu).log


@pytest.mark.parametrize(("gpu", "dtype"), [(HOPPER, "bfloat16"), (gpus.ANY_GPU, "float32")])
def test_quantize_compiles_without_a_warning(lowers_for_cuda, gpu, dtype):
    (kernel,) = planned(quantizing, *quantizing_operands(dtype), gpu=gpu)
    source = program.write(kernel, gpu, len(kernel.buffers), traces=False).source
    assert not compiler.compile_kernel(source, program.KERNEL, gpu=gpu).log
