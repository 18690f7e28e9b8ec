"""A drop-in replacement for scikit-learn's ``HDBSCAN``."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import scipy.sparse
from sklearn.base import ClusterMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from jaxops._core.checks import Checks
from jaxops._core.integers import INT32_MAX
from jaxops._core.narrowing import HostArray
from jaxops._ops.distances.metrics import AnyMetric, Metric
from jaxops._ops.hdbscan.clusters import Selection, extract_clusters
from jaxops._ops.hdbscan.spanning_tree import SpanningTree
from jaxops._ops.knn import local
from jaxops._ops.knn.local import Search
from jaxops.sklearn._background import interruptibly, interruptibly_if_large
from jaxops.sklearn._csr.rows import SparseRows
from jaxops.sklearn._device_rows import DeviceRows
from jaxops.sklearn._estimator import Estimator, check_n_jobs, ignored, integer_at_least, one_of
from jaxops.sklearn._hdbscan import centers, trees
from jaxops.sklearn._inputs import dense_copy, read_rows, to_numpy
from jaxops.sklearn._memory import fits
from jaxops.sklearn._metrics import describe, metric_of
from jaxops.sklearn._searching import neighbors_of
from jaxops.sklearn._sparse import nearest_stored
from jaxops.sklearn._streaming.host_rows import HostRows

NOISE, INFINITE, MISSING = -1, -2, -3
"""scikit-learn's labels for a row in no cluster, a row with inf, and a row with NaN."""


def _check_copy(check: Checks, name: str, value: Any) -> None:
    if not (isinstance(value, str) and value == "warn"):
        check.flag(name, value)


@dataclasses.dataclass(eq=False, repr=False)
class HDBSCAN(ClusterMixin, Estimator):  # type: ignore[misc]
    """Density-based clustering, with the parameters of scikit-learn's ``HDBSCAN``.

    The spanning tree is exact, so the results are scikit-learn's up to ties. The metric is one of
    SciPy's or umap-learn's names, or a JAX function.

    Attributes:
        labels_: each row's cluster. It is -1 for noise, -2 for a row with inf, and -3 with NaN.
        probabilities_: how strongly each row belongs to its cluster, from 0 to 1.
        centroids_: with ``store_centers``, each cluster's mean, weighted by the probabilities.
        medoids_: with ``store_centers``, each cluster's row with the least weighted distance to
            the others.
    """

    min_cluster_size: int = 5
    min_samples: int | None = None
    cluster_selection_epsilon: float = 0.0
    max_cluster_size: int | None = None
    metric: str | Callable[..., Any] = "euclidean"
    metric_params: dict[str, Any] | None = None
    alpha: float = 1.0
    algorithm: str = ignored("auto", one_of("auto", "ball_tree", "kd_tree", "brute"))
    leaf_size: int = ignored(40, integer_at_least(1))
    n_jobs: int | None = ignored(None, check_n_jobs)
    cluster_selection_method: str = "eom"
    allow_single_cluster: bool = False
    store_centers: str | None = None
    copy: bool | str = ignored("warn", _check_copy)

    def fit(self, X: Any, y: Any = None) -> Self:
        """Clusters the rows of ``X``. ``y`` is ignored."""
        check = self._check
        self._check_restricted_and_ignored()
        selection = self._selection()
        min_samples = selection.min_cluster_size if self.min_samples is None else self.min_samples
        min_samples = check.integer("min_samples", min_samples, 1)
        alpha = check.real("alpha", self.alpha, positive=True)
        description = describe(check, self.metric, 2, self.metric_params, "metric_params")
        metric = metric_of(*description)
        check.choice("store_centers", self.store_centers, (None, "centroid", "medoid", "both"))
        if self.store_centers and metric == Metric.PRECOMPUTED:
            raise check.value_error("Cannot store centers with precomputed distances; pass rows")

        with self._fitting():
            self._description, self._min_samples, self._alpha = description, min_samples, alpha
            rows = self._training_rows(X, metric)
            tree, unusable = self._tree(rows, metric)
            clusters = interruptibly(lambda: extract_clusters(tree, selection))
            self.labels_, self.probabilities_, self._lifetimes = clusters
            _mark(self.labels_, self.probabilities_, unusable)
            self._cores, self._weights, self._ends = tree
            self._rows = None if metric == Metric.PRECOMPUTED else rows
            self._store_centers(metric)
        return self

    def predict(self, X: Any) -> HostArray:
        """The labels of ``approximate_predict``."""
        return self.approximate_predict(X)[0]

    def approximate_predict(self, X: Any) -> tuple[HostArray, HostArray]:
        """Returns the labels and probabilities of new rows, which do not change the clusters.

        A row joins the cluster of its nearest training row by mutual reachability, if that cluster
        exists at their distance. Otherwise it is noise.
        """
        check_is_fitted(self, "labels_")
        queries, distances, indices = self._neighbors(X)
        labels, probabilities = interruptibly_if_large(
            indices, lambda: self._attach(distances, indices)
        )
        if self._rows is not None:
            _mark(labels, probabilities, _unusable(self._check, queries, indices[:, 0] < 0))
        return labels, probabilities

    def dbscan_clustering(self, cut_distance: float, min_cluster_size: int = 5) -> HostArray:
        """The labels of DBSCAN without border points, for a radius just below ``cut_distance``."""
        check_is_fitted(self, "labels_")
        cut = (
            np.inf
            if np.array_equal(cut_distance, np.inf)
            else self._check.real("cut_distance", cut_distance)
        )
        min_cluster_size = self._check.integer("min_cluster_size", min_cluster_size, 1)

        def labels_at_cut() -> HostArray:
            numbers = trees.components(
                len(self._cores), self._ends[self._weights < np.float64(cut)]
            )
            is_usable = self.labels_ >= NOISE
            is_cluster = np.bincount(numbers, is_usable) >= min_cluster_size
            labels = np.where(is_cluster, np.cumsum(is_cluster) - 1, NOISE)[numbers]
            return np.where(is_usable, labels, self.labels_)

        return interruptibly_if_large(self._ends, labels_at_cut)

    def _selection(self) -> Selection:
        check = self._check
        check.choice("cluster_selection_method", self.cluster_selection_method, ("eom", "leaf"))
        largest = INT32_MAX if self.max_cluster_size is None else self.max_cluster_size
        return Selection(
            check.integer("min_cluster_size", self.min_cluster_size, 2),
            check.integer("max_cluster_size", largest, 1),
            check.real("cluster_selection_epsilon", self.cluster_selection_epsilon),
            self.cluster_selection_method == "leaf",
            check.flag("allow_single_cluster", self.allow_single_cluster),
        )

    def _training_rows(self, X: Any, metric: AnyMetric) -> Any:
        """``DeviceRows``, or a CSR matrix of precomputed distances."""
        search = Search(self._min_samples, metric, local.Self.COMPETES, None)
        rows, _ = read_rows(self, X, search, fitting=True, fits=lambda _: True, finite=False)
        self._require_rows(rows.shape[0], "")
        if isinstance(rows, HostRows):
            raise MemoryError("jaxops: out of memory. HDBSCAN needs a copy of X; pass fewer rows.")
        if isinstance(rows, SparseRows):
            return DeviceRows.copy_of(dense_copy(rows.matrix), search.k)
        return rows

    def _require_rows(self, count: int, which: str) -> None:
        if count < 2:
            raise self._check.value_error(
                f"X has n_samples={count}{which}, and HDBSCAN needs more than one sample"
            )
        if count < self._min_samples:
            raise self._check.value_error(
                f"min_samples ({self._min_samples}) must be at most the number of samples in X "
                f"({count}{which}); lower it. Its default is min_cluster_size"
            )

    def _tree(self, rows: Any, metric: AnyMetric) -> tuple[SpanningTree, HostArray]:
        """The tree, which spans the finite rows, and the labels of ``_unusable``."""
        check, settings = self._check, (self._min_samples, self._alpha)
        if scipy.sparse.issparse(rows):
            tree = interruptibly(lambda: trees.tree_of_graph(check, rows, *settings))
        else:
            tree = trees.tree_of_rows(check, rows, metric, *settings)
        if metric == Metric.PRECOMPUTED:
            return interruptibly(lambda: trees.joined(tree)), np.zeros(rows.shape[0], np.int8)
        unusable = _unusable(check, rows.values, tree.cores == np.inf)
        self._require_rows(finite := int((unusable == 0).sum()), " without NaN or inf")
        if len(tree.weights) < finite - 1:
            raise check.value_error(
                f"distances between the rows of X overflow {tree.cores.dtype} or are NaN; scale X "
                "down, or check that the metric is defined for it"
            )
        return tree, unusable

    def _store_centers(self, metric: AnyMetric) -> None:
        for name in ("centroids_", "medoids_"):
            self.__dict__.pop(name, None)
        if not self.store_centers:
            return
        x = to_numpy(self._check, "X", self._rows.values)[: self._rows.rows]
        weights = centers.memberships(self.labels_, self.probabilities_)
        if self.store_centers != "medoid":
            self.centroids_ = interruptibly(lambda: centers.centroids(x, weights))
        if self.store_centers != "centroid":
            self.medoids_ = centers.medoids(x, weights, metric)

    def _neighbors(self, X: Any) -> tuple[Any, HostArray, HostArray]:
        """The new rows, and their nearest training rows: twice ``min_samples``, as in hdbscan."""
        metric, k = metric_of(*self._description), min(2 * self._min_samples, len(self._cores))
        search = Search(k, metric, local.Self.COMPETES, None)
        data = self._fitted_rows(search)

        def is_held(x: Any) -> bool:
            if data is None:
                return fits(search, x)
            return isinstance(data, DeviceRows) and fits(search, data.values, x)

        queries, _ = read_rows(self, X, search, fitting=False, fits=is_held, finite=False)
        if scipy.sparse.issparse(queries):
            k = int(np.clip(np.diff(queries.indptr).min(), self._min_samples, k))
            found = nearest_stored(
                self._check, queries, k, exclude_self=False, setting="min_samples"
            )
            return queries, *found
        operands = (queries, None) if data is None else (data, queries)
        return queries, *neighbors_of(search, *operands)

    def _attach(self, distances: HostArray, indices: HostArray) -> tuple[HostArray, HostArray]:
        cores = np.maximum(self._cores[indices], distances[:, self._min_samples - 1, None])
        weights = np.maximum(distances / self._alpha, cores)
        nearest = np.arange(len(indices)), weights.argmin(axis=1)
        labels = np.maximum(self.labels_[indices[nearest]], NOISE)
        # Noise indexes the last lifetime, which no density is within.
        births, deaths = np.vstack([self._lifetimes, [np.nan, np.nan]])[labels].T
        with np.errstate(divide="ignore", invalid="ignore"):
            densities = 1 / np.abs(weights[nearest], dtype=np.float64)
            probabilities = np.where(densities >= deaths, 1, densities / deaths)
        is_member = (densities >= births) & (densities > 0)
        return np.where(is_member, labels, NOISE), np.where(is_member, probabilities, 0)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = not tags.input_tags.pairwise
        return tags


def _unusable(check: Checks, rows: Any, is_isolated: HostArray) -> HostArray:
    """``MISSING``, ``INFINITE`` or 0 for each row. Only rows without neighbours are read."""
    labels, (suspects,) = np.zeros(len(is_isolated), np.int8), np.nonzero(is_isolated)
    if len(suspects) == 0:
        return labels
    if isinstance(rows, SparseRows):
        values = rows.matrix[suspects].toarray()
    else:
        is_streamed = isinstance(rows, HostRows)
        values = rows.read(suspects) if is_streamed else to_numpy(check, "X", rows)[suspects]
    has_nan, has_inf = np.isnan(values).any(axis=1), np.isinf(values).any(axis=1)
    labels[suspects] = np.select([has_nan, has_inf], [MISSING, INFINITE])
    return labels


def _mark(labels: HostArray, probabilities: HostArray, unusable: HostArray) -> None:
    np.copyto(labels, unusable, where=unusable != 0)
    probabilities[unusable == MISSING] = np.nan
