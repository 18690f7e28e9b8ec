"""The stages of ``jaxops.umap`` as separate programs, for the UMAP estimator."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxops._core.checks import Checks
from jaxops._ops.knn.lists import k_nearest
from jaxops._ops.knn.neighbors import Neighbors
from jaxops._ops.umap.arguments import check_sharding
from jaxops._ops.umap.embed import lay_out
from jaxops._ops.umap.graph import FuzzyGraph, build_graph, check_neighbors, in_proportion
from jaxops._ops.umap.layout import LayoutSettings
from jaxops._ops.umap.prepare import Prepared, Request, prepare
from jaxops._ops.umap.transform import umap_transform
from jaxops._ops.umap.weights import check_classes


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
