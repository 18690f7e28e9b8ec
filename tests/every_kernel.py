"""Launches every kernel on small, ragged shapes, for compute-sanitizer: ``make sanitize``."""

import os

# Gives each array an allocation of its own, so that a step beyond it is seen.
os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"

import jax
import numpy as np

import jaxops as jo
from tests import oracles
from tests.compare import assert_close, assert_exact


def main():
    jax.config.update("jax_default_device", jax.devices("gpu")[0])
    rng = np.random.default_rng(0)
    for dtype in ("uint8", "float16", "float32", "float64"):
        for shape, k in [((5, 700), 9), ((1, 70_001), 40), ((2, 5100), 1100), ((2, 4100), 2100)]:
            x = (200 * rng.random(shape)).astype(dtype)
            assert_close(jo.top_k(x, k), oracles.top_k(x, k))
    print("top_k done", flush=True)
    for dtype, dims in [("float32", 37), ("float32", 64), ("float64", 3)]:
        data = rng.normal(size=(701, dims)).astype(dtype)
        data[:200], data[300] = data[0], np.nan
        where = rng.random(701) < 0.95
        for options in [
            {"include_self": True, "where": where},
            {"queries": data[400:403], "metric": "cosine"},
            {"queries": data[400:531], "metric": "dot"},
            {"queries": data[400:411], "metric": "manhattan"},
        ]:
            assert_exact(jo.knn(data, 3, **options), oracles.knn(data, 3, **options))
    print("knn done", flush=True)
    for n_components in (2, 3, 5):
        x = rng.normal(size=(61, 4)).astype("float32")
        embedding = jo.umap(x, jax.random.key(0), n_components=n_components, n_epochs=3)
        assert np.isfinite(embedding).all()
    print("umap done", flush=True)


if __name__ == "__main__":
    with jax.enable_x64():
        main()
