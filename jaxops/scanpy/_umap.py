"""``umap``: the arguments and the fields of ``scanpy.tl.umap``."""

from typing import Any

import numpy as np
import scipy.sparse

from jaxops._core.checks import Checks
from jaxops._ops.umap.adjacency import check_weights
from jaxops._ops.umap.arguments import DEFAULT_EPOCHS, check_layout
from jaxops.scanpy._fields import check_adata, stored_graph
from jaxops.scanpy._layout import lay_out
from jaxops.scanpy._seed import draw_seed
from jaxops.scanpy._start import read_start
from jaxops.sklearn._background import interruptibly


def umap(
    adata: Any,
    *,
    min_dist: float = 0.5,
    spread: float = 1.0,
    n_components: int = 2,
    maxiter: int | None = None,
    alpha: float = 1.0,
    gamma: float = 1.0,
    negative_sample_rate: int = 5,
    init_pos: Any = "auto",
    random_state: Any = 0,
    rng: Any = None,
    a: float | None = None,
    b: float | None = None,
    method: str = "umap",
    key_added: str | None = None,
    neighbors_key: str | None = "neighbors",
    copy: bool = False,
) -> Any:
    """Embeds the stored neighbour graph of the cells, like ``scanpy.tl.umap``.

    It reads ``obsp["connectivities"]``, and sets ``obsm["X_umap"]`` and ``uns["umap"]``.

    Args:
        maxiter: ``n_epochs`` of ``jaxops.umap``.
        alpha: its ``learning_rate``.
        gamma: its ``repulsion_strength``.
        init_pos: ``"auto"``, ``"spectral"`` or ``"random"`` as in ``jaxops.umap``, ``"paga"``,
            a key of ``obsm``, or an ``(n, n_components)`` array.
        random_state: an integer, a NumPy ``RandomState`` or ``Generator``, or None.
        rng: anything that ``numpy.random.default_rng`` takes. It replaces ``random_state``.
        key_added: the key of the results, in both ``obsm`` and ``uns``.
        neighbors_key: the ``key_added`` with which the graph was stored.
        copy: returns a changed copy of ``adata``, instead of changing it and returning None.
    """
    check = Checks("scanpy.umap")
    check_adata(check, adata)
    check.integer("the number of cells", adata.n_obs, 1)
    check.choice("method", method, ("umap",))
    copy, dims = check.flag("copy", copy), check.integer("n_components", n_components, 1)
    settings = check_layout(
        check,
        np.float32,
        n_epochs=DEFAULT_EPOCHS if maxiter is None else check.integer("maxiter", maxiter, 0),
        min_dist=min_dist,
        spread=spread,
        a=a,
        b=b,
        learning_rate=check.real("alpha", alpha, positive=True),
        negative_sample_rate=negative_sample_rate,
        repulsion_strength=check.real("gamma", gamma),
    )
    seed = draw_seed(check, random_state, rng)
    name, params = stored_graph(check, adata, neighbors_key or "neighbors")
    start = read_start(check, adata, init_pos, params, dims, seed)
    weights = interruptibly(lambda: _undirected(check, f"obsp[{name!r}]", adata.obsp[name]))
    # With its reverse edges, a cell has about one and a half edges for each neighbour.
    n_neighbors = params.get("n_neighbors", 1 + round(weights.nnz / adata.n_obs / 1.5))
    embedding = lay_out(weights, max(int(n_neighbors), 2), start, dims, seed, settings)

    adata = adata.copy() if copy else adata
    recorded = {"a": settings.a, "b": settings.b}
    if rng is None and random_state != 0:
        recorded["random_state"] = random_state
    adata.obsm["X_umap" if key_added is None else key_added] = embedding
    adata.uns["umap" if key_added is None else key_added] = {"params": recorded}
    return adata if copy else None


def _undirected(check: Checks, name: str, matrix: Any) -> scipy.sparse.csr_matrix:
    """The symmetric float32 weights between different cells, scaled to at most 1."""
    weights = check_weights(check, name, matrix)
    if (loops := weights.diagonal()).any():
        weights -= scipy.sparse.diags(loops)
    weights.data /= weights.data.max(initial=0)
    weights.data = (weights.data / 2).astype(np.float32, copy=False)
    # An edge pulls on both of its ends, so a directed graph acts as this one does.
    return weights + weights.T
