"""Drop-in replacements for scikit-learn's ``NearestNeighbors`` and ``KNeighborsTransformer``."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import scipy.sparse
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from jaxops._ops.distances.metrics import Metric
from jaxops._ops.knn import local
from jaxops._ops.knn.local import Search, check_recall_target
from jaxops._ops.knn.radius import check_radius
from jaxops.sklearn._background import interruptibly
from jaxops.sklearn._device_rows import DeviceRows
from jaxops.sklearn._estimator import (
    Estimator,
    check_n_jobs,
    ignored,
    integer_at_least,
    one_of,
)
from jaxops.sklearn._inputs import read_rows, to_numpy
from jaxops.sklearn._memory import can_serve, fits, largest_block
from jaxops.sklearn._metrics import WITH_P, describe, metric_of
from jaxops.sklearn._searching import neighbors_of
from jaxops.sklearn._sparse import NumPyArray, csr_graph, nearest_stored, to_csr_graph
from jaxops.sklearn._streaming.blocks import scan
from jaxops.sklearn._streaming.host_rows import HostRows
from jaxops.sklearn._within_radius import Lists, within_radius

_MODES = ("connectivity", "distance")


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class _NeighborsBase(Estimator):
    n_neighbors: int = 5
    algorithm: str = ignored("auto", one_of("auto", "ball_tree", "kd_tree", "brute"))
    leaf_size: int = ignored(30, integer_at_least(1))
    metric: str | Callable[..., Any] = "minkowski"
    p: float = 2
    metric_params: dict[str, Any] | None = None
    n_jobs: int | None = ignored(None, check_n_jobs)
    recall_target: float = 1.0

    def fit(self, X: Any, y: Any = None) -> Self:
        """Copies ``X`` to the device, if it fits. No index is built, and ``y`` is ignored."""
        check = self._check
        self._check_restricted_and_ignored()
        k = check.integer("n_neighbors", self.n_neighbors, 1)
        recall = check_recall_target(check, self.recall_target)
        metric, keywords = describe(check, self.metric, self.p, self.metric_params, "metric_params")
        agrees = self.p == 1 and metric == "manhattan"
        if self.metric not in WITH_P and self.p not in (2, None) and not agrees:
            raise check.value_error(f"p={self.p!r} goes with metric='minkowski' only; leave it out")
        search = Search(k, metric_of(metric, keywords), local.Self.COMPETES, None, recall)

        def is_held(x: Any) -> bool:
            return can_serve(search._replace(k=min(k, x.shape[0])), x)

        with self._fitting():
            self._rows, _ = read_rows(self, X, search, fitting=True, fits=is_held)
            if isinstance(self._rows, HostRows):
                scan(self._rows, largest_block(k, self._rows))
            self.effective_metric_ = metric
            self.effective_metric_params_ = keywords
            self.n_samples_fit_ = self._rows.shape[0]
        return self

    def kneighbors(
        self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> tuple[NumPyArray, NumPyArray] | NumPyArray:
        """Returns the distances and indices of each row's neighbours, by distance and then index.

        If ``X`` is omitted, it returns the neighbours of each training row, excluding the row
        itself.
        """
        return_distance = self._check.flag("return_distance", return_distance)
        distances, indices = self._search(X, n_neighbors)
        return (distances, indices) if return_distance else indices

    def kneighbors_graph(
        self, X: Any = None, n_neighbors: int | None = None, mode: str = "connectivity"
    ) -> Any:
        """``kneighbors`` as a CSR matrix of ones, or of distances with ``mode="distance"``."""
        return self._graph(X, n_neighbors, mode)

    def _graph(self, X: Any, k: int | None, mode: str, include_self: bool = False) -> Any:
        self._check.choice("mode", mode, _MODES)
        distances, indices = self._search(X, k, include_self)
        values = distances if mode == "distance" else np.ones_like(distances)
        return to_csr_graph(values, indices, self.n_samples_fit_)

    def _search(
        self, X: Any, k: int | None, include_self: bool = False
    ) -> tuple[NumPyArray, NumPyArray]:
        check_is_fitted(self, "n_samples_fit_")
        check, metric = (
            self._check,
            metric_of(self.effective_metric_, self.effective_metric_params_),
        )
        excludes_self = X is None and not include_self
        k = check.integer("n_neighbors", self.n_neighbors if k is None else k, 1)
        recall = check_recall_target(check, self.recall_target)
        if k > self.n_samples_fit_ - excludes_self:
            raise check.value_error(
                f"each row needs {k} neighbors{' besides itself' if excludes_self else ''}, and "
                f"n_samples_fit = {self.n_samples_fit_}; lower n_neighbors"
            )
        is_first = X is None and metric != Metric.PRECOMPUTED
        rule = local.Self.FIRST if is_first else local.Self.COMPETES
        search = Search(k, metric, local.Self.LEFT_OUT if excludes_self else rule, None, recall)
        data, queries = self._operands(X, search)
        if scipy.sparse.issparse(data):
            distances, indices = interruptibly(
                lambda: nearest_stored(check, data, k, exclude_self=excludes_self)
            )
            return distances, indices.astype(np.intp)
        distances, indices = neighbors_of(search, data, queries)
        if indices[:, -1].min() < 0:
            raise check.value_error(
                f"distances from row {indices[:, -1].argmin()} overflow {distances.dtype} or "
                "are NaN; scale X down, or check that the metric is defined for it"
            )
        return distances, indices

    def _operands(self, X: Any, search: Search) -> tuple[Any, Any]:
        """The data and the queries. Precomputed distances to the training rows are the data."""
        if X is None:
            return self._fitted_rows(search), None
        read = functools.partial(read_rows, self, X, search, fitting=False)
        if search.metric == Metric.PRECOMPUTED:
            return read(fits=lambda x: fits(search, x))[0], None
        data = self._fitted_rows(search)
        return data, read(
            fits=lambda x: isinstance(data, DeviceRows) and fits(search, data.values, x)
        )[0]


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class NearestNeighbors(_NeighborsBase):
    """Nearest neighbours, with the parameters of scikit-learn's ``NearestNeighbors``.

    The metric is one of SciPy's or umap-learn's names, or a JAX function. ``fit`` raises an
    error for unsupported parameter values. ``kneighbors`` is exact unless ``recall_target`` is
    below 1, as in ``jaxops.knn``. ``radius_neighbors`` is always exact.

    Attributes:
        effective_metric_: the canonical name of the metric, or the function.
        n_samples_fit_: the number of training rows.
    """

    radius: float | None = 1.0

    def fit(self, X: Any, y: Any = None) -> Self:
        """Copies ``X`` to the device, if it fits. No index is built, and ``y`` is ignored."""
        if self.radius is not None and self.radius != np.inf:
            self._check.real("radius", self.radius)
        return super().fit(X, y)

    def radius_neighbors(
        self,
        X: Any = None,
        radius: Any = None,
        return_distance: bool = True,
        sort_results: bool = False,
    ) -> tuple[NumPyArray, NumPyArray] | NumPyArray:
        """Returns object arrays with the distances and indices of all rows within the radius.

        Rows at exactly the radius are included. Each list is sorted by distance and then by index,
        whatever ``sort_results`` says. If ``X`` is omitted, it returns the neighbours of each
        training row, excluding the row itself.
        """
        return_distance = self._check.flag("return_distance", return_distance)
        if self._check.flag("sort_results", sort_results) and not return_distance:
            raise self._check.value_error("return_distance must be True if sort_results is True")
        lists = self._within(X, radius)
        indices = lists.ragged(lists.indices)
        return (lists.ragged(lists.distances), indices) if return_distance else indices

    def radius_neighbors_graph(
        self,
        X: Any = None,
        radius: Any = None,
        mode: str = "connectivity",
        sort_results: bool = False,
    ) -> Any:
        """``radius_neighbors`` as a CSR matrix of ones, or of distances with that ``mode``."""
        self._check.choice("mode", mode, _MODES)
        self._check.flag("sort_results", sort_results)
        lists = self._within(X, radius)
        values = lists.distances if mode == "distance" else np.ones_like(lists.distances)
        return csr_graph(values, lists.indices, lists.offsets, self.n_samples_fit_)

    def _within(self, X: Any, radius: Any) -> Lists:
        check_is_fitted(self, "n_samples_fit_")
        check, radius = self._check, self.radius if radius is None else radius
        if radius is None:
            raise check.value_error("radius is None; pass it to the method or to the constructor")
        metric = metric_of(self.effective_metric_, self.effective_metric_params_)
        data, queries = self._operands(X, Search(1, metric, local.Self.COMPETES, None))
        count = (data if queries is None else queries).shape[0]
        radius = radius if np.isscalar(radius) else to_numpy(check, "radius", radius)
        radii = np.asarray(check_radius(check, radius, Metric.EUCLIDEAN, count), np.float64)
        return within_radius(check, metric, data, queries, radii, skips_self=X is None)


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class KNeighborsTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, _NeighborsBase):  # type: ignore[misc]
    """Turns data into its neighbour graph, like scikit-learn's ``KNeighborsTransformer``.

    Use it as the ``transformer`` of ``scanpy.pp.neighbors``, or before an estimator that takes
    ``metric="precomputed"``. A training row is its own neighbour. With ``mode="distance"``, that
    neighbour is not counted, so each row of the graph has ``n_neighbors + 1`` entries. The search
    is exact unless ``recall_target`` is below 1, as in ``jaxops.knn``.
    """

    mode: str = "distance"

    def fit(self, X: Any, y: Any = None) -> Self:
        self._check.choice("mode", self.mode, _MODES)
        return super().fit(X, y)

    def transform(self, X: Any) -> Any:
        """Returns a CSR matrix with a row for each row of ``X``, and a column per training row."""
        if X is None:
            raise self._check.type_error("X is None; for the fitted rows, call fit_transform")
        return self._graph(X, self._entries_per_row(), self.mode)

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        """Faster than ``fit`` and then ``transform``. Each row is listed before its duplicates."""
        with self._fitting():
            self.fit(X, y)
            return self._graph(None, self._entries_per_row(), self.mode, include_self=True)

    def _entries_per_row(self) -> int:
        return self._check.integer("n_neighbors", self.n_neighbors, 1) + (self.mode == "distance")

    @property
    def _n_features_out(self) -> int:
        return self.n_samples_fit_
