"""A brute-force search as a program spelled it, by ``knn``."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxops._batches import map_rows
from jaxops._knn.search import knn
from jaxops._metrics import Metric, distance
from jaxops._patterns.rules import peak
from jaxops._top_k_rules import Ranking

_EPS = 2.0**-23


class Textbook(NamedTuple):
    metric: Metric
    form: str
    """differences, expanded, clamped or shifted. The last lacks the query's own square."""
    factors: tuple[float, float, float, float, float]
    """A table holds ``inner * root(unit * sum + eps)``. It is ranked times ``outer``, and its best
    entries are shown times ``shown``. These are unit, eps, inner, outer and shown."""
    floor: float
    """What a clamped sum is at least."""
    far: float | None
    """What stands for a row's own entry of the table, unless that competes."""
    ranking: Ranking

    def is_safe(self, queries: Array, data: Array) -> Array:
        """Whether all entries are finite and better than ``far``, and ``knn`` ranks them alike."""
        unit, eps, inner, outer, _ = map(abs, self.factors)
        reach = peak(queries) + peak(data)
        most = (
            data.shape[-1] * unit * (reach if self.metric == Metric.MANHATTAN else reach**2) + eps
        )
        entry = inner * (jnp.sqrt(most) if self.metric == Metric.EUCLIDEAN else most)
        limit = min(abs(self.far or jnp.inf) / 2, 1e37 / max(outer, 1))
        # A floor or an offset must make no ties but those that rounding makes anyway.
        blur = max(self.floor / _EPS, eps / 16 * (self.metric == Metric.DOT))
        return (most < 1e37) & (entry < limit) & (most - eps >= blur)

    def by_knn(self, queries: Array, data: Array) -> Sequence[Array]:
        unit, eps, inner, _, shown = self.factors
        is_root = self.metric == Metric.EUCLIDEAN
        found, indices = knn(
            data,
            self.ranking.kept.stop,
            queries=queries if self.far is None else None,
            metric=self.metric.name.lower(),
            implementation="native",
        )
        if self.form == "shifted":
            found -= jnp.sum(queries**2, axis=1, keepdims=True)
        if is_root and (eps or self.floor > 0):
            found = jnp.sqrt(jnp.maximum(unit * found**2, self.floor) + eps)
        elif is_root:
            found *= unit**0.5
        elif self.metric == Metric.DOT:
            found = eps - unit * found
        else:
            found = jnp.maximum(unit * found, self.floor) if self.floor > 0 else unit * found
        return self.ranking.cut(inner * shown * found, indices)

    def referee(
        self, theirs: Sequence[Array], ours: Sequence[Array], queries: Array, data: Array
    ) -> Sequence[Array]:
        """Takes each of our entries that is within the rounding of the original's formula."""
        unit, _, inner, _, shown = map(abs, self.factors)
        metric = Metric.SQEUCLIDEAN if self.metric == Metric.EUCLIDEAN else self.metric
        share = 4 * (data.shape[1] + 8) ** 0.5 * float(jnp.finfo(data.dtype).eps)
        cancels = self.form != "differences" or metric == Metric.DOT
        greatest = jnp.max(jnp.sum(data**2, axis=1))

        def judge(query: Array, theirs: Sequence[Array], ours: Sequence[Array]) -> Sequence[Array]:
            slack = share * (jnp.sum(query**2) + greatest) if cancels else 0.0
            judged = []
            for a, b in zip(theirs, ours, strict=True):
                if jnp.issubdtype(a.dtype, jnp.integer):
                    of_a, of_b = (distance(metric, query[None], data[x]) for x in (a, b))
                    is_near = abs(of_a - of_b) <= slack + share * abs(of_a)
                else:
                    power = 0.5 if self.metric == Metric.EUCLIDEAN else 1
                    is_near = abs(a - b) <= inner * shown * (unit * slack) ** power
                judged.append(jnp.where(is_near, b.astype(a.dtype), a))
            return judged

        return map_rows(judge, queries, theirs, ours, row_elements=ours[0].shape[1] * data.shape[1])
