"""kNN with the diagnostics that show which method answered each query."""

import jax.numpy as jnp

import jaxops as jo
from jaxops._core.checks import Checks
from jaxops._ops.distances.metrics import Metric
from jaxops._ops.distances.points import as_stored, check_points
from jaxops._ops.knn.farthest import sample_farthest
from jaxops._ops.knn.local import Self, search_locally, storages


def search_in_detail(
    data, k, queries=None, metric="euclidean", include_self=False, where=None, **static
):
    """The neighbours, each query's candidate count, and the fraction of the pairs skipped."""
    check = Checks("knn")
    data, self_rule = (
        check_points(check, "data", jnp.asarray(data)),
        Self.FIRST if include_self else Self.LEFT_OUT,
    )
    if queries is not None:
        queries, self_rule = check_points(check, "queries", jnp.asarray(queries)), Self.COMPETES
    data, queries = as_stored(check, Metric.DOT, data, queries)
    *neighbors, candidates, pruned = search_locally(
        data,
        queries,
        None if where is None else jnp.asarray(where),
        k=k,
        metric=Metric[metric.upper()],
        self_rule=self_rule,
        implementation="native",
        **storages(data, queries),
        **({} if "prefers_screen" in static else {"prefers_filter": True}),
        **static,
    )
    return jo.Neighbors(*neighbors), candidates, pruned


def search(*args, **options):
    """The neighbours, and each query's candidate count."""
    return search_in_detail(*args, **options)[:2]


def sample(data, count, start=0, where=None, prefers_tree=True):
    """``farthest_points`` by the tree or by the scan, whatever the cost model says."""
    operands = [x if x is None else jnp.asarray(x) for x in (data, start, where)]
    operands[1] = operands[1].astype(jnp.int32)
    options = {"count": count, "prefers_tree": prefers_tree, "implementation": "native"}
    return sample_farthest(*operands, **options)[0]
