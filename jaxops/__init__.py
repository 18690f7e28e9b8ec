"""Exact nearest neighbours and UMAP for JAX, as CUDA and CPU kernels inside ``jax.jit``."""

from jaxops._distances import pairwise_distances
from jaxops._info import Device, Info, info
from jaxops._knn import Neighbors, knn
from jaxops._native import VERSION as __version__
from jaxops._top_k import TopK, top_k
from jaxops._umap.embed import umap
from jaxops._umap.graph import FuzzyGraph, fuzzy_graph

__all__ = [
    "Device",
    "FuzzyGraph",
    "Info",
    "Neighbors",
    "TopK",
    "__version__",
    "fuzzy_graph",
    "info",
    "knn",
    "pairwise_distances",
    "top_k",
    "umap",
]
