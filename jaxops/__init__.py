"""Exact neighbours, UMAP, transformer ops, masks and slices, as CUDA and CPU kernels in ``jit``."""

import importlib as _importlib
from types import ModuleType as _ModuleType

# First, so that too old a JAX gets an explanation and not a missing name.
from jaxops._native import VERSION as __version__

# isort: split
from jaxops import flax as flax
from jaxops._attention.cache import KVCache, cached_attention
from jaxops._attention.dot_product import dot_product_attention
from jaxops._distances import pairwise_distances
from jaxops._explain import explain
from jaxops._fuse.transform import fuse
from jaxops._info import Device, Info, info
from jaxops._knn import Neighbors
from jaxops._knn.search import knn
from jaxops._masks.count import masked_count, masked_prefix_sum
from jaxops._masks.fill import masked_fill
from jaxops._masks.select import Selection, flatnonzero, masked_scatter, masked_select
from jaxops._optimize.transform import optimize
from jaxops._run_time.buffer import Buffer
from jaxops._run_time.launch import Launch
from jaxops._run_time.user_kernel import kernel
from jaxops._slices import slice_assign, take
from jaxops._top_k import TopK, top_k
from jaxops._trace.recording import Trace, trace
from jaxops._transformer.dense import linear
from jaxops._transformer.gate import swiglu
from jaxops._transformer.norm import Normed, add_rms_norm, rms_norm
from jaxops._transformer.rotary import rope
from jaxops._umap.embed import umap
from jaxops._umap.graph import FuzzyGraph, fuzzy_graph
from jaxops._umap.transform import umap_transform

__all__ = [
    "Buffer",
    "Device",
    "FuzzyGraph",
    "Info",
    "KVCache",
    "Launch",
    "Neighbors",
    "Normed",
    "Selection",
    "TopK",
    "Trace",
    "__version__",
    "add_rms_norm",
    "cached_attention",
    "dot_product_attention",
    "explain",
    "flatnonzero",
    "fuse",
    "fuzzy_graph",
    "info",
    "kernel",
    "knn",
    "linear",
    "masked_count",
    "masked_fill",
    "masked_prefix_sum",
    "masked_scatter",
    "masked_select",
    "optimize",
    "pairwise_distances",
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
    """Imports ``jaxops.sklearn`` on first use, since scikit-learn is optional and slow to load."""
    if name == "sklearn":
        return _importlib.import_module("jaxops.sklearn")
    raise AttributeError(f"module 'jaxops' has no attribute {name!r}")
