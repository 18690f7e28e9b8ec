"""Benchmarks UMAP's fit and transform with umap-learn's defaults, on data in device memory."""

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

# Trustworthiness, recall, accuracy and order: how far each may fall below umap-learn's.
ALLOWED_LOSS = (0.003, 0.01, 0.01, 0.0)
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


def workload(x: Array, labels: Any, umap_learn: tuple[float, ...] | None) -> Workload:
    """``umap_learn`` is that library's trustworthiness, recall, accuracy and order, if known."""

    def judge(embedding: Any) -> tuple[bool, str]:
        scores = quality.measure(x, embedding.tolist(), np.asarray(labels))
        right = scores.farthest <= FARTHEST
        if umap_learn:
            right &= bool((np.array(scores[:4]) + ALLOWED_LOSS >= umap_learn).all())
        return right, str(scores)

    return Workload(_contenders(x), judge)


def transform_workload(
    x: Array, labels: Any, fitted: int, umap_learn: tuple[float, float]
) -> Workload:
    """Each library embeds the first ``fitted`` rows, and is timed on transforming the rest.

    ``umap_learn`` is that library's recall and accuracy on the transformed rows.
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
        return bool((np.add(scores, ALLOWED_LOSS[1:3]) >= umap_learn).all()), str(scores)

    return Workload(contenders(), judge)
