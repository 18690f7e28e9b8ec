"""The program that searches one block of the rows."""

from jax import Array

from jaxops._core.checks import Checks
from jaxops._ops.distances.points import as_floats
from jaxops._ops.knn.local import Search, Self
from jaxops._ops.knn.neighbors import Neighbors


def search_block(
    data: Array,
    queries: Array | None,
    where: Array | None,
    horizons: Array | None = None,
    *,
    search: Search,
) -> Neighbors:
    """Without ``queries``, each row is a query and is left out of its own list."""
    data, queries = as_floats(Checks("knn"), search.metric, None, data, queries)
    rule = Self.LEFT_OUT if queries is None else Self.COMPETES
    return search._replace(self_rule=rule).locally(data, queries, where, horizons)
