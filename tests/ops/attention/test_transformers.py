"""Attention against that of transformers' gpt-oss, Gemma 2 and DeepSeek-V3, with random weights.

A whole model runs in PyTorch, so that the masks are its own. Each of its attention modules is then
rebuilt from jaxops, and given the same input.
"""

import functools
import os
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops as jo

require = __import__ if os.environ.get("CI") else pytest.importorskip
torch, transformers = map(require, ("torch", "transformers"))

ROWS, TOKENS, PROMPT, WINDOW, WIDTH = 2, 70, 45, 20, 32
# The RMS error, relative to the RMS of the result. Only attention runs in bfloat16.
TOLERANCES = {"float32": 1e-5, "bfloat16": 1.5e-2}
# The CPU kernels compute in float32 whatever the dtype.
USUAL = [("cpu", "float32"), ("gpu", "bfloat16")]
usual_dtypes = pytest.mark.parametrize(("device", "dtype"), USUAL, indirect=["device"])
each_dtype = pytest.mark.parametrize(
    ("device", "dtype"), [*USUAL, ("gpu", "float32")], indirect=["device"]
)

COMMON = {
    "vocab_size": 64,
    "hidden_size": WIDTH,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
}
GEMMA = {"sliding_window": WINDOW, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 144}
MODELS = {
    "gpt_oss": {
        "head_dim": 64,
        "sliding_window": WINDOW,
        "num_local_experts": 2,
        "num_experts_per_tok": 1,
    },
    "gemma2": GEMMA,
    "deepseek_v3": {"num_hidden_layers": 1, "num_key_value_heads": 4, "q_lora_rank": None},
}


class Layer(NamedTuple):
    """What an attention module got and gave. ``gradients`` are those of the weights and ``x``."""

    weights: dict
    x: np.ndarray
    d_out: np.ndarray
    out: np.ndarray
    gradients: tuple


@functools.cache
def recorded(name, **options):
    """The model's first attention module, and a ``Layer`` for each."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **COMMON | MODELS[name] | options)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    modules, calls, layers = [layer.self_attn for layer in model.layers], {}, []
    with torch.no_grad():
        for module in modules:
            for weight in module.parameters():
                weight.normal_(0, weight.shape[1] ** -0.5 if weight.ndim == 2 else 1)
            module.register_forward_pre_hook(
                lambda module, _, keywords: calls.update({module: keywords}), with_kwargs=True
            )
        model(torch.randint(64, (ROWS, TOKENS)), use_cache=False)
    for module in modules:
        x, d_out = calls[module]["hidden_states"].requires_grad_(), torch.randn(ROWS, TOKENS, WIDTH)
        out, weights = module(**calls[module])[0], dict(module.named_parameters())
        out.backward(d_out)
        gradients = {name: weight.grad for name, weight in weights.items()}, x.grad
        layer = Layer(weights, x, d_out, out, gradients)
        layers.append(jax.tree.map(lambda x: x.detach().numpy(), layer))
    return modules[0], layers


def compiled_with(target, function, *operands):
    compiled = jax.jit(function).lower(*operands).compile()
    assert f'"jaxops_{target}"' in compiled.as_text()
    return compiled(*operands)


def assert_near(found, expected, dtype):
    def check(path, x, y):
        assert x.shape == y.shape
        error = np.linalg.norm(np.float64(x) - y) / np.linalg.norm(y)
        assert error < TOLERANCES[dtype], jax.tree_util.keystr(path)

    jax.tree.map_with_path(check, found, expected)


def check_training(function, layer, dtype):
    def both_passes(weights, x, d_out):
        out, pull_back = jax.vjp(function, weights, x)
        return out, pull_back(d_out)

    assert_near(compiled_with("attention_backward", both_passes, *layer[:3]), layer[3:], dtype)


def project(weights, name, x, heads=None):
    y = jo.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))
    return y if heads is None else y.reshape(*y.shape[:2], heads, -1)


def output_of(weights, heads):
    return project(weights, "o_proj", jnp.float32(heads).reshape(*heads.shape[:2], -1))


def query_key_value(weights, x, dtype):
    query, key = (project(weights, *each) for each in [("q_proj", x, 4), ("k_proj", x, 2)])
    query, key = (jo.rope(y, jnp.arange(TOKENS)) for y in (query, key))
    return [y.astype(dtype) for y in (query, key, project(weights, "v_proj", x, 2))]


def generated(heads, cache, **options):
    """The outputs of a prefill, and then of one step for each remaining token."""

    def step(cache, token):
        out, cache = jo.cached_attention(*(x[:, None] for x in token), cache, **options)
        return cache, out[:, 0]

    first, cache = jo.cached_attention(*(x[:, :PROMPT] for x in heads), cache, **options)
    _, rest = lax.scan(step, cache, [x[:, PROMPT:].swapaxes(0, 1) for x in heads])
    return jnp.concatenate([first, rest.swapaxes(0, 1)], 1)


@each_dtype
def test_gpt_oss_trains_with_one_scan_over_its_layers(dtype, device):
    def layer(_, operands):
        weights, x, window = operands
        options = {"is_causal": True, "local_window_size": window, "sinks": weights["sinks"]}
        heads = jo.dot_product_attention(*query_key_value(weights, x, dtype), **options)
        return None, output_of(weights, heads)

    # The first layer slides, and its window counts the query's own token.
    windows = jnp.array([WINDOW - 1, TOKENS])
    stacked = jax.tree.map(lambda *x: np.stack(x), *recorded("gpt_oss")[1])
    check_training(lambda *operands: lax.scan(layer, None, (*operands, windows))[1], stacked, dtype)


@each_dtype
def test_gpt_oss_generates(dtype, device):
    def generate(weights, x):
        cache = jo.KVCache.create(ROWS, TOKENS, 2, 64, dtype, page_size=16)
        options = {"local_window_size": WINDOW - 1, "sinks": weights["sinks"]}
        return output_of(weights, generated(query_key_value(weights, x, dtype), cache, **options))

    layer = recorded("gpt_oss")[1][0]
    assert_near(compiled_with("cached_attention", generate, *layer[:2]), layer.out, dtype)


def gemma_options(module):
    window, softcap = module.sliding_window - 1, module.attn_logit_softcapping
    return {"scale": module.scaling, "softcap": softcap, "local_window_size": window}


@each_dtype
def test_gemma_trains(dtype, device):
    module, (layer, _) = recorded("gemma2", head_dim=256)

    def function(weights, x):
        heads, options = query_key_value(weights, x, dtype), gemma_options(module)
        return output_of(weights, jo.dot_product_attention(*heads, is_causal=True, **options))

    check_training(function, layer, dtype)


@usual_dtypes
@pytest.mark.parametrize("dims", [256, 512])
def test_gemma_generates_with_a_cache_shorter_than_its_prompt(dtype, dims, device):
    module, (layer, _) = recorded("gemma2", head_dim=dims)

    def generate(weights, x):
        heads, cache = (
            query_key_value(weights, x, dtype),
            jo.KVCache.create(ROWS, WINDOW, 2, dims, dtype),
        )
        return output_of(weights, generated(heads, cache, rolling=True, **gemma_options(module)))

    assert_near(compiled_with("cached_attention", generate, *layer[:2]), layer.out, dtype)


def latent_parts(weights, x):
    """The query's 128 plain and 64 rotated dimensions, the latent of 512, and the rotated key."""
    plain, query = jnp.split(project(weights, "q_proj", x, 4), [128], -1)
    latent, key = jnp.split(project(weights, "kv_a_proj_with_mqa", x, 1), [512], -1)
    query, key = (jo.rope(y, jnp.arange(TOKENS), interleaved=True) for y in (query, key))
    return plain, query, jo.rms_norm(latent, weights["kv_a_layernorm.weight"]), key


@each_dtype
def test_deepseek_trains_with_keys_of_192_and_values_of_128(dtype, device):
    def function(weights, x):
        plain, query, latent, key = latent_parts(weights, x)
        expanded, value = jnp.split(project(weights, "kv_b_proj", latent[:, :, 0], 4), [128], -1)
        query = jnp.concatenate([plain, query], -1)
        key = jnp.concatenate([expanded, key.repeat(4, 2)], -1)
        heads = (y.astype(dtype) for y in (query, key, value))
        return output_of(weights, jo.dot_product_attention(*heads, is_causal=True))

    check_training(function, recorded("deepseek_v3")[1][0], dtype)


@usual_dtypes
def test_deepseek_generates_from_its_latents_with_keys_of_576_and_values_of_512(dtype, device):
    module, (layer,) = recorded("deepseek_v3")
    einsum = functools.partial(jnp.einsum, precision="highest")

    def generate(weights, x):
        plain, query, latent, key = latent_parts(weights, x)
        to_keys, to_values = jnp.split(weights["kv_b_proj.weight"].reshape(4, 256, 512), 2, 1)
        query = jnp.concatenate([einsum("btnh,nhl->btnl", plain, to_keys), query], -1)
        heads = [y.astype(dtype) for y in (query, jnp.concatenate([latent, key], -1), latent)]
        cache = jo.KVCache.create(ROWS, TOKENS, 1, 576, dtype, value_dim=512)
        mixed = jnp.float32(generated(heads, cache, scale=module.scaling))
        return output_of(weights, einsum("btnl,nvl->btnv", mixed, to_values))

    assert_near(compiled_with("cached_attention", generate, *layer[:2]), layer.out, dtype)
