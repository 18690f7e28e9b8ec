"""Fused attention as a baseline: FlashAttention-3, and PyTorch's kernels, which have dropout."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.harness import gpu_torch, installed, on_gpu

TORCH_BACKENDS = {"cuDNN in PyTorch": "CUDNN_ATTENTION", "FA2 in PyTorch": "FLASH_ATTENTION"}


def has_version_3() -> bool:
    """Its wheels have kernels only for Hopper GPUs, and for half-precision heads of 128."""
    is_hopper = on_gpu() and jax.devices()[0].compute_capability == "9.0"
    return is_hopper and installed("flash_attn3_jax")


def version_3(query: Array, key: Array, value: Array, *, causal: bool) -> Array:
    """Its backward pass adds to the query's gradient atomically, so it is not repeatable."""
    from flash_attn3_jax import flash_mha

    return flash_mha(query, key, value, is_causal=causal)


def deterministic_version_3(
    query: Array, key: Array, value: Array, d_out: Array, *, causal: bool
) -> list[Array]:
    """The output and the gradients. Only the interface for packed sequences has this option."""
    from flash_attn3_jax.varlen_bwd import flash_mha_varlen_bwd
    from flash_attn3_jax.varlen_fwd import flash_mha_varlen_fwd

    rows, tokens = query.shape[:2]
    d_packed, *packed = (x.reshape(rows * tokens, *x.shape[2:]) for x in (d_out, query, key, value))
    starts = [tokens * jnp.arange(rows + 1, dtype=jnp.int32)] * 2
    options = {"max_seqlen_q": tokens, "max_seqlen_k": tokens, "is_causal": causal}
    out, residual = flash_mha_varlen_fwd(*packed, *starts, **options)
    gradients = flash_mha_varlen_bwd(
        d_packed, *packed, out, residual, *starts, deterministic=True, **options
    )
    return [x.reshape(rows, tokens, *x.shape[1:]) for x in (out, *gradients)]


def to_torch(arrays: Sequence[Array]) -> list[Any]:
    """Views of (B, T, N, H) arrays with the axes that PyTorch expects."""
    return [gpu_torch().from_dlpack(x).transpose(1, 2) for x in jax.block_until_ready(arrays)]


def in_torch(
    backend: str, tensors: Sequence[Any], *, causal: bool, dropout: float, backward: bool
) -> list[Any]:
    """Takes the query, key, value and cotangent."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    operands = [x.detach().requires_grad_(backward) for x in tensors[:3]]
    with sdpa_kernel(getattr(SDPBackend, backend)):
        out = torch.nn.functional.scaled_dot_product_attention(
            *operands, dropout_p=dropout, is_causal=causal, enable_gqa=True
        )
    return [out, *torch.autograd.grad(out, operands, tensors[3])] if backward else [out]
