"""MiniLM's sentence encoder in plain JAX, which starts much sooner than PyTorch's."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks import harness
from examples.datasets import DataError

HUB_NAME = "sentence-transformers/all-MiniLM-L6-v2"
FILES = ("config.json", "model.safetensors", "tokenizer.json")
Weights = dict[str, Array]


def locate(model: str) -> Path:
    """The folder of ``model``, which is a folder itself or a name on the Hugging Face hub."""
    folder = Path(model).expanduser()
    if not folder.is_dir():
        from huggingface_hub import snapshot_download

        try:
            folder = Path(snapshot_download(model, allow_patterns=list(FILES)))
        except (OSError, ValueError) as error:
            raise DataError(
                f"{model} is no folder, and the hub did not give it: {error}"
            ) from error
    if missing := [name for name in FILES if not (folder / name).is_file()]:
        raise DataError(f"{folder} lacks {' and '.join(missing)}.")
    return folder


def _dense(weights: Weights, name: str, x: Array) -> Array:
    return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]


def _norm(weights: Weights, name: str, x: Array) -> Array:
    standard = jax.nn.standardize(x.astype(jnp.float32), epsilon=1e-12).astype(x.dtype)
    return standard * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]


def _encode(heads: int, tables: Weights, layers: Weights, ids: Array) -> Array:
    present = ids > 0

    def layer(x: Array, weights: Weights) -> tuple[Array, None]:
        query, key, value = (
            _dense(weights, f"attention.self.{name}", x).reshape(*ids.shape, heads, -1)
            for name in ("query", "key", "value")
        )
        scores = jnp.einsum("bqhd,bkhd->bhqk", query * query.shape[-1] ** -0.5, key)
        shares = jax.nn.softmax(jnp.where(present[:, None, None], scores, -jnp.inf))
        mixed = jnp.einsum("bhqk,bkhd->bqhd", shares, value).reshape(x.shape)
        x = _norm(weights, "attention.output", x + _dense(weights, "attention.output.dense", mixed))
        wide = jax.nn.gelu(_dense(weights, "intermediate.dense", x), approximate=False)
        return _norm(weights, "output", x + _dense(weights, "output.dense", wide)), None

    x = (
        tables["embeddings.word_embeddings.weight"][ids]
        + tables["embeddings.position_embeddings.weight"][: ids.shape[1]]
        + tables["embeddings.token_type_embeddings.weight"][0]
    )
    x = jax.lax.scan(layer, _norm(tables, "embeddings", x), layers)[0]
    total = jnp.where(present[..., None], x, 0).sum(axis=1, dtype=jnp.float32)
    return total / jnp.linalg.norm(total, axis=1, keepdims=True)


def encoder(folder: Path, shape: tuple[int, int]) -> Callable[[Any], Array]:
    """Compiles a function from token ids of this shape to a unit vector for each row."""
    from safetensors.numpy import load_file

    config = json.loads((folder / "config.json").read_text())
    dtype = np.float16 if harness.on_gpu() else np.float32
    stored = {name: x.astype(dtype) for name, x in load_file(folder / "model.safetensors").items()}
    tables = {name: x for name, x in stored.items() if name.startswith("embeddings.")}
    first, depth = "encoder.layer.0.", config["num_hidden_layers"]
    layers = {
        name: np.stack([stored[f"encoder.layer.{i}.{name}"] for i in range(depth)])
        for name in (name.removeprefix(first) for name in stored if name.startswith(first))
    }
    weights = jax.device_put((tables, layers))
    encode = jax.jit(functools.partial(_encode, config["num_attention_heads"]))
    compiled = encode.lower(*weights, jax.ShapeDtypeStruct(shape, np.int32)).compile()
    return functools.partial(compiled, *weights)
