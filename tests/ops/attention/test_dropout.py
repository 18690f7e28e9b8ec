"""Dropout of the attention weights: its results, and the statistics of its mask."""

import functools

import jax
import numpy as np
import pytest

import jaxops as jo
from tests.support import attention_oracles as oracles
from tests.support.attention_checks import (
    CPU_FLOAT32,
    CPU_OTHERS,
    GPU,
    Shape,
    assert_within,
    both_passes,
    check_attention,
    every_argument,
    on,
    on_kernels,
    on_kernels_and_reference,
    random_operands,
)
from tests.support.compare import assert_same_bits

KEY = np.uint32([0, 7])


@functools.partial(jax.jit, static_argnums=(0, 1), static_argnames=("implementation", "dtype"))
def mask_of(pairs, rate, key, dtype="float32", **options):
    """Reads the (B, N, T, S) mask off the output, with equal scores and one-hot values."""
    rows, heads, queries, keys = pairs
    zeros = [np.zeros((rows, *shape, 8), dtype) for shape in ((queries, heads), (keys, 1))]
    value = jax.numpy.broadcast_to(np.eye(keys, dtype=dtype)[:, None], (rows, keys, 1, keys))
    out = jo.dot_product_attention(*zeros, value, dropout_rate=rate, dropout_key=key, **options)
    return out.swapaxes(1, 2) > 0


@on(*CPU_FLOAT32, CPU_OTHERS[0], CPU_OTHERS[2], *GPU)
def test_dropout_with_every_other_argument(variant):
    operands, options = every_argument(Shape(2, 130, 300), variant.dtype)
    operands["sinks"] = np.array([4, -np.inf, 0.5, 2], operands["d_residual"].dtype)
    check_attention(variant, operands, **options, dropout_rate=0.25, dropout_key=KEY)


@on_kernels
def test_split_keys_get_the_same_mask(variant):
    check_attention(variant, Shape(2, 3, 2100, 4, 1, 64), dropout_rate=0.5, dropout_key=KEY)


@on_kernels_and_reference
def test_the_mask_depends_only_on_the_key_and_the_positions(variant):
    mask = functools.partial(mask_of, implementation=variant.implementation, dtype=variant.dtype)
    whole = np.asarray(mask((3, 6, 150, 200), 0.4, KEY))
    np.testing.assert_array_equal(whole, oracles.kept(whole.shape, 0.4, KEY))
    part = mask((2, 5, 7, 72), 0.4, jax.random.key(7), query_offset=np.int32([130, 1]))
    np.testing.assert_array_equal(part, [whole[0, :5, 130:137, :72], whole[1, :5, 1:8, :72]])


@pytest.mark.parametrize("maps_key", [False, True])
@on_kernels
def test_vmap_gives_each_element_the_mask_of_its_key(variant, maps_key):
    elements = [random_operands(Shape(2, 20, 30), variant.dtype, seed) for seed in range(2)]
    keys = np.stack([KEY, KEY + maps_key])

    def run(operands, key):
        return both_passes(operands, dropout_rate=0.5, dropout_key=key, implementation="native")

    stacked = jax.tree.map(lambda *xs: np.stack(xs), *elements)
    results = jax.jit(jax.vmap(run, (0, 0 if maps_key else None)))(
        stacked, keys if maps_key else KEY
    )
    for i, operands in enumerate(elements):
        expected = oracles.expect(operands, dropout_rate=0.5, dropout_key=keys[i])
        assert_within({name: x[i] for name, x in results.items()}, expected)


def test_a_rate_of_zero_ignores_the_key_and_the_residual_ignores_dropout(device):
    operands = random_operands(Shape(1, 9, 9), "float32")

    def run(**options):
        return jax.jit(functools.partial(both_passes, **options))(operands)

    plain = run()
    assert_same_bits(run(dropout_key=KEY), plain)
    assert_within(
        {"residual": run(dropout_rate=0.9, dropout_key=KEY)["residual"]}, oracles.expect(operands)
    )


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_the_mask_is_as_random_as_independent_coins(rate):
    """Each statistic is scaled to a standard normal, and must be within five deviations."""
    keys = jax.vmap(jax.random.key)(np.arange(3))
    masks = np.asarray(jax.vmap(lambda key: mask_of((3, 4, 256, 256), rate, key))(keys))
    z = (masks - (1 - rate)) / np.sqrt(rate * (1 - rate))

    def assert_centred(x):
        assert abs(x.sum()) < 5 * np.sqrt(x.size)

    def assert_standard(x):
        assert_centred(x)
        assert_centred((x**2 - 1) / np.sqrt(2))

    assert_centred(z)
    for axis in range(z.ndim):  # Keys, rows, heads, queries and the attended keys.
        along = np.moveaxis(z, axis, 0)
        for lag in (1, 2):
            assert_centred(along[lag:] * along[:-lag])
    assert_standard(z.sum(-1) / 16)
    assert_standard(z.sum(-2) / 16)
    above = np.triu_indices(256, 1)
    assert_centred((z * z.mT)[..., *above])
    for matrices in (z, z.mT):  # The correlations of all pairs of queries, and of keys.
        correlations = (matrices @ matrices.mT)[..., *above] / 16
        assert_centred(correlations)
        assert abs(correlations.std() - 1) < 0.01

    corners = np.stack([masks[..., i::2, j::2].ravel() for i in (0, 1) for j in (0, 1)])
    counts = np.bincount(2 ** np.arange(4) @ corners, minlength=16)
    kept = np.bitwise_count(np.arange(16))
    expected = corners.shape[1] * (1 - rate) ** kept * rate ** (4 - kept)
    assert (abs(counts - expected) < 5 * np.sqrt(expected)).all()
