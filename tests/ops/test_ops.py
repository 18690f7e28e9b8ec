"""Properties that every op must have, tested on each case in cases.py."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.test_util import check_grads

from tests.support import cuda_graphs
from tests.support.cases import CASES, DEFAULTS, differentiable, gradient, over
from tests.support.compare import assert_close, assert_same_bits
from tests.support.errors import ERRORS


def stacked(results):
    return jax.tree.map(lambda *parts: np.stack(parts), *results)


def calls(function, *operands, target):
    return jax.jit(function).lower(*operands).as_text().count(f"custom_call @jaxops_{target}(")


def floating_part(case, implementation):
    """The first result as a function of the floating operands, and those operands."""
    operands = case.operands()
    floats = tuple(x.astype(np.float64) for x in operands if x.dtype == np.float32)
    rest = operands[len(floats) :]
    return lambda *xs: jax.tree.leaves(case.bound(implementation)(*xs, *rest))[0], floats


@pytest.mark.optimized
@over([case for case in CASES if case.expect])
def test_values_match_the_oracle(case, device, implementation):
    operands = case.operands()
    result, expected = case.bound(implementation)(*operands), case.expect(*operands)
    dtypes = [jax.dtypes.canonicalize_dtype(x.dtype) for x in jax.tree.leaves(expected)]
    assert_close(result, expected, case.tolerance, dtype=dtypes)
    assert all(part.devices() == {device} for part in jax.tree.leaves(result))


@over(CASES)
def test_implementations_agree_under_jit(case, device):
    native, xla = (jax.jit(case.bound(name))(*case.operands()) for name in ("native", "xla"))
    assert_close(native, xla, case.tolerance)


@over(CASES)
def test_each_implementation_runs_what_it_names(case, device):
    for target in case.targets:
        by_default = calls(case.bound(None), *case.operands(), target=target)
        assert (by_default > 0) == (case.default == "native")
        assert calls(case.bound("native"), *case.operands(), target=target) > 0
        assert calls(case.bound("xla"), *case.operands(), target=target) == 0


@over(CASES)
def test_same_inputs_give_the_same_bits(case, device, implementation):
    function = jax.jit(case.bound(implementation))
    assert_same_bits(function(*case.operands()), function(*case.operands()))


@over(DEFAULTS)
def test_nothing_goes_through_the_host(case, device):
    function, operands = jax.jit(case.bound(None)), jax.device_put(case.operands())
    assert "callback" not in function.lower(*operands).as_text()
    with jax.transfer_guard_device_to_host("disallow"):
        jax.block_until_ready(function(*operands))


@over(CASES)
def test_vmap_equals_a_loop(case, device, implementation):
    function = jax.jit(case.bound(implementation))
    looped = stacked([function(*case.operands(seed)) for seed in range(3)])
    last = [np.moveaxis(x, 0, -1) for x in case.batch(3)]
    assert_close(jax.vmap(function, -1)(*last), looped, case.tolerance)


@over(CASES)
def test_transforms_narrow_64_bit_numpy_arrays_outside_jit_too(case, device):
    def widened(x):
        return x.astype({"float32": "f8", "int32": "i8"}.get(x.dtype.name, x.dtype))

    function, batch = case.bound("native"), case.batch(3)
    mapped = jax.vmap(function)
    assert_same_bits(mapped(*map(widened, batch)), mapped(*batch))
    if case.differentiable:
        first, *rest = case.operands()

        def derivatives(convert):
            def first_result(x):
                return jax.tree.leaves(function(x, *rest))[0]

            result, tangent = jax.jvp(first_result, [convert(first)], [convert(first)])
            pull_back = jax.vjp(first_result, convert(first))[1]
            return result, tangent, pull_back(convert(np.asarray(tangent)))

        wide, narrow = derivatives(widened), derivatives(np.asarray)
        assert_same_bits(wide[:2], narrow[:2])
        # On a GPU, XLA adds the parts of a gradient in no fixed order.
        assert_close(wide[2], narrow[2], case.tolerance * (device.platform == "gpu"))


@over(CASES)
def test_vmap_is_one_call(case):
    function, target = case.bound("native"), case.targets[0]
    assert (
        calls(jax.vmap(jax.vmap(function)), *(x[None] for x in case.batch(3)), target=target) == 1
    )


@over([case for case in DEFAULTS if len(case.operands()) > 1])
def test_vmap_over_some_operands(case, device):
    function, batch = jax.jit(case.bound(None)), case.batch(3)
    first, *others = batch
    over_others = jax.vmap(function, (None, *[0] * len(others)))
    nested = jax.vmap(over_others, (0, *[None] * len(others)))(first[:2], *others)
    looped = [[function(x, *rest) for rest in zip(*others, strict=True)] for x in first[:2]]
    assert_close(nested, stacked(map(stacked, looped)), case.tolerance)
    for index in range(len(batch)):
        axes = [0 if i == index else None for i in range(len(batch))]
        mixed = [x if axis == 0 else x[0] for x, axis in zip(batch, axes, strict=True)]
        looped = [function(*mixed[:index], x, *mixed[index + 1 :]) for x in batch[index]]
        assert_close(jax.vmap(function, axes)(*mixed), stacked(looped), case.tolerance)


@over(DEFAULTS)
def test_an_empty_batch(case, device):
    result = jax.vmap(case.bound(None))(*(x[:0] for x in case.batch(1)))
    shapes = jax.eval_shape(case.bound(None), *case.operands())
    assert_close(result, jax.tree.map(lambda x: np.zeros((0, *x.shape), x.dtype), shapes))


@over(DEFAULTS)
def test_control_flow(case, device):
    function = jax.jit(case.bound(None))

    @jax.jit
    def program(batch, count):
        def at(i):
            return function(*(x[i] for x in batch))

        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(at, 0))
        return (
            lax.scan(lambda _, xs: (None, function(*xs)), None, batch)[1],
            lax.while_loop(lambda s: s[0] < count, lambda s: (s[0] + 1, at(s[0])), (0, zeros))[1],
            lax.cond(count > 0, lambda: at(1), lambda: zeros),
            jax.checkpoint(at)(0),
        )

    looped = [function(*case.operands(seed)) for seed in range(3)]
    assert_close(program(case.batch(3), 3), (stacked(looped), *looped[::-1]), case.tolerance)


@over(CASES)
def test_cuda_graphs_replay_on_new_inputs(case, device):
    if device.platform != "gpu":
        pytest.skip("CUDA graphs need a GPU")
    function, inputs = case.bound("native"), [case.operands(seed) for seed in range(4)]
    expected = [function(*operands) for operands in inputs]
    assert_close(cuda_graphs.replayed(function, inputs), expected, case.tolerance)


def test_the_check_for_cuda_graphs_fails_without_them(device):
    case, options = CASES[0], cuda_graphs.WITHOUT_GRAPHS
    function, inputs = case.bound("native"), [case.operands(seed) for seed in range(4)]
    results, calls = cuda_graphs.run_in_a_loop(function, inputs, options)
    assert calls == {f"jaxops_{case.targets[0]}": cuda_graphs.ITERATIONS}
    assert_same_bits(results, [function(*operands) for operands in inputs])
    with pytest.raises(AssertionError, match="no graph was replayed"):
        cuda_graphs.replayed(function, inputs, options)


@over(differentiable(CASES))
def test_two_derivatives_match_finite_differences(case, device, implementation, x64):
    function, operands = floating_part(case, implementation)
    if (device.platform, implementation) == ("gpu", "native") and not case.gpu_has_float64:
        with pytest.raises(NotImplementedError, match="got float64"):
            jax.jit(function)(*operands)
        function, _ = floating_part(case, None)
    check_grads(jax.jit(function), operands, order=2, eps=1e-7, atol=1e-5, rtol=1e-5)


@over(differentiable(DEFAULTS))
def test_gradients_compose_with_vmap_and_checkpoint(case, device):
    function, operands = floating_part(case, None)

    def loss(x):
        return jnp.sin(function(x, *operands[1:])).sum()

    batch = case.batch(2)[0]
    looped = np.stack([jax.jit(jax.grad(loss))(x) for x in batch])
    assert_close(jax.jit(jax.vmap(jax.grad(jax.checkpoint(loss))))(batch), looped, 1e-4)
    assert_close(jax.jit(jax.grad(lambda xs: jax.vmap(loss)(xs).sum()))(batch), looped, 1e-4)


@over([case for case in CASES if case.differentiable is False])
def test_a_missing_derivative_raises(case):
    first, *rest = case.operands()
    with pytest.raises(TypeError, match=r"no derivative.*stop_gradient"):
        jax.grad(lambda x: jax.tree.leaves(case.bound(None)(x, *rest))[-1].sum())(first)


@over(CASES)
def test_strict_promotion(case, implementation):
    function = jax.jit(case.bound(implementation))
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert function.lower(*case.operands()).as_text()
        if case.differentiable:
            operands = case.operands()
            assert jax.eval_shape(gradient(function), *operands).shape == operands[0].shape


@over(CASES)
def test_other_backends_get_the_reference(case):
    def for_tpu(implementation):
        traced = jax.jit(case.bound(implementation)).trace(*case.operands())
        return traced.lower(lowering_platforms=("tpu",)).as_text()

    assert "custom_call @jaxops_" not in for_tpu(None)
    with pytest.raises(NotImplementedError, match="CPU and CUDA only"):
        for_tpu("native")


@pytest.mark.parametrize(("call", "error", "pattern"), ERRORS, ids=[row[2] for row in ERRORS])
def test_bad_arguments_raise(call, error, pattern):
    with pytest.raises(error, match=pattern):
        call()
