"""UMAP with umap-learn's defaults, from data in device memory to the embedding or new places."""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from jax import Array

import jaxops as jo
from benchmarks import harness
from benchmarks.harness import Contender, Workload
from examples import quality

# Trustworthiness, recall and accuracy: how far each may fall below umap-learn's.
ALLOWED_LOSS = (0.003, 0.01, 0.01)
FARTHEST = 3


def _contenders(x: Array) -> Iterator[Contender]:
    yield Contender("jaxops", partial(jax.jit(jo.umap), x, jax.random.key(0)))
    torch = harness.gpu_torch()
    if torch and harness.installed("flashlib"):
        from flashlib import flash_umap

        yield Contender("FlashLib bfloat16", partial(flash_umap, torch.from_dlpack(x), tol=1e-3))
    if not harness.on_gpu() and harness.installed("umap"):
        from umap.umap_ import UMAP

        yield Contender("umap-learn", lambda: UMAP().fit_transform(np.asarray(x)))


def workload(x: Array, labels: Any, umap_learn: tuple[float, float, float] | None) -> Workload:
    """``umap_learn`` is its trustworthiness, recall and accuracy on this data, where known."""

    def judge(embedding: Any) -> tuple[bool, str]:
        scores = quality.measure(x, embedding.tolist(), np.asarray(labels))
        right = scores.farthest <= FARTHEST
        if umap_learn:
            right &= bool((np.array(scores[:3]) + ALLOWED_LOSS >= umap_learn).all())
        return right, str(scores)

    return Workload(_contenders(x), judge)


def placing(x: Array, labels: Any, fitted: int, umap_learn: tuple[float, float]) -> Workload:
    """Places the rows after the first ``fitted``, each library in its own embedding of those.

    ``umap_learn`` is its recall and accuracy on them.
    """
    old, new, key = x[:fitted], x[fitted:], jax.random.key(0)

    def contenders() -> Iterator[Contender]:
        embedding, transform = jo.umap(old, key), jax.jit(jo.umap_transform)
        yield Contender("jaxops", lambda: (embedding, transform(new, old, embedding, key)))
        if not harness.on_gpu() and harness.installed("umap"):
            from umap.umap_ import UMAP

            model = cache(lambda: UMAP().fit(np.asarray(old)))
            yield Contender(
                "umap-learn", lambda: (model().embedding_, model().transform(np.asarray(new)))
            )

    def judge(result: Any) -> tuple[bool, str]:
        embedding, placed = result
        scores = quality.of_placed(old, embedding, labels[:fitted], new, placed, labels[fitted:])
        return bool((np.add(scores, ALLOWED_LOSS[1:]) >= umap_learn).all()), str(scores)

    return Workload(contenders(), judge)
