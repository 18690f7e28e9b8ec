"""Replacements for scanpy's neighbour graph, UMAP and Leiden. They need the ``cells`` extra."""

from importlib.util import find_spec as _find_spec

if _find_spec("scanpy") is None:
    raise ModuleNotFoundError(
        'jaxops.scanpy needs scanpy. Install it with pip install "jaxops[cells]".', name="scanpy"
    )

from jaxops.scanpy._leiden import leiden
from jaxops.scanpy._neighbors import neighbors
from jaxops.scanpy._umap import umap

__all__ = ["leiden", "neighbors", "umap"]
