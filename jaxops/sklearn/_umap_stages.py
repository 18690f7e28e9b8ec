"""The stages of ``jaxops.umap`` as separate programs, for the UMAP estimator."""

import functools
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxops._core.checks import Checks
from jaxops._ops.distances.metrics import Metric
from jaxops._ops.knn.lists import k_nearest
from jaxops._ops.knn.neighbors import Neighbors
from jaxops._ops.umap.arguments import check_sharding
from jaxops._ops.umap.embed import lay_out
from jaxops._ops.umap.graph import FuzzyGraph, build_graph, check_neighbors, in_proportion
from jaxops._ops.umap.layout import LayoutSettings
from jaxops._ops.umap.prepare import Prepared, Request, prepare
from jaxops._ops.umap.transform import umap_transform
from jaxops._ops.umap.weights import check_classes
from jaxops.sklearn._background import interruptibly
from jaxops.sklearn._memory import compiled_sizes


def placeholder_rows(rows: int) -> Any:
    """A matrix with no columns, which replaces the data when only its neighbours are needed."""
    return np.zeros((rows, 0), np.float32)


def find_neighbors(
    x: Array,
    given_init: Array | None,
    given: Neighbors | None,
    where: Array | None,
    seed: Array,
    *,
    request: Request,
) -> Prepared:
    check = Checks("umap")
    given = None if given is None else sort_given(given)
    request = request._replace(sharding=check_sharding(check, None, None, x))
    return prepare(check, x, given_init, given, where, jax.random.key(seed), request)


def sort_given(given: Neighbors) -> Neighbors:
    given = check_neighbors(Checks("umap"), k_nearest(given, given.indices.shape[1]), None)
    return in_proportion(given, np.float32)


def find_graph(
    prepared: Prepared, labels: Array | None, *, n_neighbors: int, target_weight: float
) -> FuzzyGraph:
    classes = check_classes(Checks("umap"), labels, target_weight, len(prepared.shuffle.rows))
    return build_graph(prepared.neighbors, classes, prepared.shuffle.included, n_neighbors, None)


def compute_layout(
    prepared: Prepared,
    labels: Array | None,
    *,
    request: Request,
    settings: LayoutSettings,
    target_weight: float,
) -> Array:
    classes = check_classes(Checks("umap"), labels, target_weight, request.shape[0])
    return lay_out(prepared, classes, request, settings)


@functools.lru_cache(64)
def layout_bytes(
    request: Request, settings: LayoutSettings, width: int, has_labels: bool, device: Any
) -> int:
    """The peak of the stages after the search, with their operands, as the kernels report it.

    It compiles them, so it takes a few seconds. ``device``, the default one, keys the cache.
    """
    rows, shaped = request.shape[0], jax.ShapeDtypeStruct
    # These stages do not depend on the metric, and take PCA's result as they take any array.
    init = None if request.init == "pca" else request.init
    request = request._replace(init=init, search=request.search._replace(metric=Metric.EUCLIDEAN))
    given_init = None if init else shaped(request.shape, np.float32)
    operands = shaped((rows, width), np.float32), given_init, None, None, shaped((), np.uint32)
    find = functools.partial(find_neighbors, request=request)
    prepared = interruptibly(lambda: jax.eval_shape(find, *operands))
    held = prepared, shaped((rows,), np.int32) if has_labels else None
    stages = (
        functools.partial(compute_layout, request=request, settings=settings, target_weight=0.5),
        functools.partial(find_graph, n_neighbors=request.search.k + 1, target_weight=0.5),
    )
    sizes = (compiled_sizes(stage, *held) for stage in stages)
    peak = max(size.temp_size_in_bytes + size.output_size_in_bytes for size in sizes)
    return peak + sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(held))


def embed_new_rows(
    new: Array,
    x: Array,
    embedding: Array,
    neighbors: Neighbors | None,
    seed: Array,
    *,
    round_to_float32: bool,
    **settings: Any,
) -> Array:
    new = new.astype(np.float32) if round_to_float32 else new
    return umap_transform(new, x, embedding, jax.random.key(seed), neighbors=neighbors, **settings)
