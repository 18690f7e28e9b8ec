"""``leiden``: the arguments and the fields of ``scanpy.tl.leiden``."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
from natsort import natsorted

from jaxops._core.checks import Checks
from jaxops._core.integers import INT32_MAX
from jaxops._core.narrowing import HostArray
from jaxops._core.padding import capacity_for
from jaxops._ops.leiden.communities import UNTIL_CONVERGED, find_communities
from jaxops._ops.umap.adjacency import ROUNDING, check_weights
from jaxops._ops.umap.edges import edge_dtype, needs_int64
from jaxops._ops.umap.graph import FuzzyGraph
from jaxops._ops.umap.noise import seed_of_integer
from jaxops.scanpy._fields import check_adata, stored_graph
from jaxops.scanpy._seed import draw_seed
from jaxops.sklearn._background import interruptibly, to_host
from jaxops.sklearn._device_rows import pad_to
from jaxops.sklearn._programs import run

_MIN_EDGES_PER_CELL = 28
"""The most that the default of 15 neighbours can give, so such graphs share their programs."""


def leiden(
    adata: Any,
    resolution: float | None = 1,
    *,
    restrict_to: tuple[str, Sequence[str]] | None = None,
    random_state: Any = 0,
    rng: Any = None,
    key_added: str = "leiden",
    adjacency: Any = None,
    directed: bool | None = None,
    use_weights: bool = True,
    n_iterations: int = -1,
    partition_type: type | None = None,
    neighbors_key: str | None = None,
    obsp: str | None = None,
    copy: bool = False,
    flavor: str | None = "leidenalg",
    **clustering_args: Any,
) -> Any:
    """Clusters the stored neighbour graph of the cells, like ``scanpy.tl.leiden``.

    It reads ``obsp["connectivities"]``, and sets ``obs["leiden"]`` and ``uns["leiden"]``.

    Args:
        resolution: a higher one gives more clusters.
        restrict_to: a column of ``obs`` and some of its categories. Only their cells are clustered.
        random_state: an integer, a NumPy ``RandomState`` or ``Generator``, or None.
        rng: anything that ``numpy.random.default_rng`` takes. It replaces ``random_state``.
        key_added: the key of the results, in both ``obs`` and ``uns``.
        adjacency: a matrix to cluster instead of the stored graph.
        directed: False averages a directed graph with its transpose. So does ``flavor="igraph"``.
        use_weights: False gives every edge the same weight.
        n_iterations: a negative number iterates while modularity rises, like ``jaxops.leiden``.
        neighbors_key: the ``key_added`` with which the graph was stored.
        obsp: the key of the graph in ``obsp``.
        copy: returns a changed copy of ``adata``, instead of changing it and returning None.
    """
    check = Checks("scanpy.leiden")
    check_adata(check, adata)
    check.choice("flavor", flavor, ("leidenalg", "igraph", None))
    _check_objective(check, partition_type, clustering_args)
    copy, use_weights = check.flag("copy", copy), check.flag("use_weights", use_weights)
    is_directed = flavor != "igraph" if directed is None else check.flag("directed", directed)
    gamma = check.real("resolution", 1 if resolution is None else resolution)
    settings = (
        seed_of_integer(np.uint32(draw_seed(check, random_state, rng))),
        np.float32(check.fits("resolution", gamma, np.float32)),
        np.int32(_check_iterations(check, n_iterations)),
    )
    name, matrix = _choose_graph(check, adata, adjacency, obsp, neighbors_key)
    chosen = None if restrict_to is None else _choose_cells(check, adata, *restrict_to)

    def prepare() -> FuzzyGraph:
        weights = check_weights(check, name, matrix)
        check.has_shape(name, weights, (adata.n_obs,) * 2, "give each cell a row and a column")
        weights = weights if chosen is None else weights[chosen][:, chosen]
        if not use_weights:
            weights.data[:] = 1
        return _padded(_undirected(check, name, weights, is_directed))

    labels = to_host(run(find_communities, interruptibly(prepare), *settings))

    adata = adata.copy() if copy else adata
    if restrict_to is None or chosen is None:
        labels = labels[: adata.n_obs]
        names = np.arange(labels.max(initial=-1) + 1).astype(str)
        column = pd.Categorical.from_codes(labels, names.tolist())
    else:
        key_added = "leiden_R" if key_added == "leiden" else key_added
        column = _subclusters(adata.obs[restrict_to[0]], restrict_to[1], chosen, labels)
    adata.obs[key_added] = column
    recorded = {"resolution": resolution, "n_iterations": n_iterations}
    recorded |= {"random_state": random_state} if rng is None else {}
    adata.uns[key_added] = {"params": recorded}
    return adata if copy else None


def _check_objective(check: Checks, partition_type: Any, others: dict[str, Any]) -> None:
    remedy = "only modularity with a resolution is supported, so use scanpy.tl.leiden"
    is_default = getattr(partition_type, "__name__", "") == "RBConfigurationVertexPartition"
    if partition_type is not None and not is_default:
        raise check.value_error(f"got partition_type={partition_type!r}; {remedy}")
    if (objective := others.pop("objective_function", "modularity")) != "modularity":
        raise check.value_error(f"got objective_function={objective!r}; {remedy}")
    if others:
        raise check.type_error(
            f"the arguments {sorted(others)} are not supported; "
            "leave them out, or use scanpy.tl.leiden"
        )


def _check_iterations(check: Checks, value: Any) -> int:
    if (iterations := check.integer("n_iterations", value, -INT32_MAX)) == 0:
        raise check.value_error("n_iterations is 0; pass at least 1, or -1 to run to convergence")
    return max(iterations, UNTIL_CONVERGED)


def _choose_graph(
    check: Checks, adata: Any, adjacency: Any, obsp: str | None, neighbors_key: str | None
) -> tuple[str, Any]:
    """The matrix, after its name for messages."""
    if adjacency is not None:
        return "adjacency", adjacency
    if obsp is None:
        obsp, _ = stored_graph(check, adata, neighbors_key or "neighbors")
    elif neighbors_key is not None:
        raise check.value_error("obsp and neighbors_key both name a graph; give only one")
    elif obsp not in adata.obsp:
        raise check.value_error(f"adata has no obsp[{obsp!r}]; it has {list(adata.obsp)}")
    return f"obsp[{obsp!r}]", adata.obsp[obsp]


def _choose_cells(check: Checks, adata: Any, key: str, categories: Sequence[str]) -> HostArray:
    if key not in adata.obs or adata.obs[key].dtype != "category":
        raise check.value_error(f"restrict_to needs a categorical column of obs, got {key!r}")
    known = [x for x in adata.obs[key].cat.categories if isinstance(x, str)]
    if not len(categories) or not set(categories) <= set(known):
        raise check.value_error(
            f"restrict_to needs a list of strings that are categories of obs[{key!r}], got "
            f"{categories!r}; choose from {known}"
        )
    return np.asarray(adata.obs[key].isin(list(categories)))


def _undirected(check: Checks, name: str, weights: Any, is_directed: bool) -> Any:
    halves = weights / 2
    reverse = halves.T.tocsr()
    largest = halves.data.max(initial=0)
    if is_directed and (halves - reverse).data.max(initial=0) > ROUNDING * largest:
        raise check.value_error(
            f"{name} is not symmetric, and directed modularity is not supported; "
            "pass directed=False to average it with its transpose"
        )
    return halves + reverse


def _padded(weights: scipy.sparse.csr_matrix) -> FuzzyGraph:
    """The further vertices are isolated, so they get the last labels and change no others."""
    vertices = capacity_for(weights.shape[0])
    edges = max(_MIN_EDGES_PER_CELL * vertices, capacity_for(weights.nnz))
    return FuzzyGraph(
        pad_to(vertices + 1, weights.indptr.astype(edge_dtype(needs_int64(edges))), weights.nnz),
        pad_to(edges, weights.indices.astype(np.int32, copy=False), -1),
        pad_to(edges, weights.data),
    )


def _subclusters(
    column: Any, categories: Sequence[str], chosen: HostArray, labels: HostArray
) -> Any:
    """The chosen cells get names such as "3-5,0", and the others keep theirs."""
    names = np.array(column.astype(str), object)
    names[chosen] = [f"{'-'.join(categories)},{label}" for label in labels[: chosen.sum()]]
    return pd.Categorical(names, natsorted(pd.Series(names).dropna().unique()))
