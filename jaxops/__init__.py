"""Neighbours, UMAP, transformer ops, masks and slices, as CUDA and CPU kernels in ``jit``."""

import importlib as _importlib
from types import ModuleType as _ModuleType

# First, so that too old a JAX gets an explanation and not a missing name.
from jaxops._core.native import VERSION as __version__

# isort: split
from jaxops import flax as flax
from jaxops._info import Device, Info, info
from jaxops._jit.buffer import Buffer
from jaxops._jit.launch import Launch
from jaxops._jit.user_kernel import kernel
from jaxops._ops.attention.cache import KVCache
from jaxops._ops.attention.cached import cached_attention
from jaxops._ops.attention.dot_product import dot_product_attention
from jaxops._ops.distances.pairwise import pairwise_distances
from jaxops._ops.kmeans.fit import KMeansResult, kmeans
from jaxops._ops.knn.farthest import farthest_points
from jaxops._ops.knn.neighbors import Neighbors, RadiusNeighbors
from jaxops._ops.knn.radius import radius_neighbors
from jaxops._ops.knn.recall import estimate_recall
from jaxops._ops.knn.search import knn
from jaxops._ops.leiden.communities import leiden
from jaxops._ops.masks.count import masked_count, masked_prefix_sum
from jaxops._ops.masks.fill import masked_fill
from jaxops._ops.masks.select import Selection, flatnonzero, masked_scatter, masked_select, nonzero
from jaxops._ops.slices import slice_assign, take
from jaxops._ops.top_k import TopK, top_k
from jaxops._ops.transformer.linear import linear
from jaxops._ops.transformer.norm import Normed, add_rms_norm, rms_norm
from jaxops._ops.transformer.quantize import Quantized, quantize
from jaxops._ops.transformer.rope import rope
from jaxops._ops.transformer.swiglu import swiglu
from jaxops._ops.umap.embed import umap
from jaxops._ops.umap.graph import FuzzyGraph, fuzzy_graph
from jaxops._ops.umap.transform import umap_transform
from jaxops._trace.recording import Trace, trace
from jaxops._transforms.explain import explain
from jaxops._transforms.fuse.transform import fuse
from jaxops._transforms.optimize.transform import optimize

__all__ = [
    "Buffer",
    "Device",
    "FuzzyGraph",
    "Info",
    "KMeansResult",
    "KVCache",
    "Launch",
    "Neighbors",
    "Normed",
    "Quantized",
    "RadiusNeighbors",
    "Selection",
    "TopK",
    "Trace",
    "__version__",
    "add_rms_norm",
    "cached_attention",
    "dot_product_attention",
    "estimate_recall",
    "explain",
    "farthest_points",
    "flatnonzero",
    "fuse",
    "fuzzy_graph",
    "info",
    "kernel",
    "kmeans",
    "knn",
    "leiden",
    "linear",
    "masked_count",
    "masked_fill",
    "masked_prefix_sum",
    "masked_scatter",
    "masked_select",
    "nonzero",
    "optimize",
    "pairwise_distances",
    "quantize",
    "radius_neighbors",
    "rms_norm",
    "rope",
    "slice_assign",
    "swiglu",
    "take",
    "top_k",
    "trace",
    "umap",
    "umap_transform",
]


def __getattr__(name: str) -> _ModuleType:
    """Imports an integration on first use, since its library is optional and slow to load."""
    if name in ("scanpy", "sklearn"):
        return _importlib.import_module(f"jaxops.{name}")
    raise AttributeError(f"module 'jaxops' has no attribute {name!r}")
