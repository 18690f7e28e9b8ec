"""A drop-in replacement for scikit-learn's ``KMeans``."""

import dataclasses
import warnings
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array
from sklearn.base import ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from jaxops._core.batches import replicated
from jaxops._core.integers import INT32_MAX
from jaxops._core.narrowing import HostArray
from jaxops._ops.distances.metrics import Metric
from jaxops._ops.distances.pairwise import pairwise_distances
from jaxops._ops.distances.points import check_float64_holds, is_64_bit_integer
from jaxops._ops.kmeans.fit import MAX_CLUSTERS, check_init, check_weights
from jaxops._ops.kmeans.primitives import Fit, Settings, first_centers, lloyd
from jaxops._ops.knn import local
from jaxops.sklearn._background import to_host
from jaxops.sklearn._device_rows import DeviceRows, pad_to
from jaxops.sklearn._estimator import Estimator, ignored, one_of
from jaxops.sklearn._inputs import dense_copy, read_rows, to_numpy
from jaxops.sklearn._programs import run
from jaxops.sklearn._streaming.host_rows import HostRows

_SEARCH = local.Search(1, Metric.EUCLIDEAN, local.Self.COMPETES, None)
_LABELLING = Settings(max_iter=0, tol=0.0, fills_empty_clusters=False)
_RANDOM_STARTS = 10


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class KMeans(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, Estimator):  # type: ignore[misc]
    """k-means clustering, with the parameters and attributes of scikit-learn's class of this name.

    It runs ``jaxops.kmeans``. The rows must fit the device as a dense array, and are not kept.
    """

    n_clusters: int = dataclasses.field(default=8, kw_only=False)
    init: Any = "k-means++"
    n_init: int | str = "auto"
    max_iter: int = 300
    tol: float = 1e-4
    verbose: int = 0
    random_state: Any = None
    copy_x: bool = ignored(True, lambda check, name, value: check.flag(name, value))
    algorithm: str = ignored("lloyd", one_of("lloyd", "elkan"))

    _rows = None

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        check = self._check
        self._check_restricted_and_ignored()
        k = check.integer("n_clusters", self.n_clusters, 1, MAX_CLUSTERS)
        max_iter = check.integer("max_iter", self.max_iter, 1, INT32_MAX)
        settings, starts = Settings(max_iter, check.real("tol", self.tol)), self._count_starts()
        random = check_random_state(self.random_state)
        with self._fitting():
            rows, dtype = self._read(X, fitting=True)
            if rows.rows < k:
                raise check.value_error(
                    f"n_samples={rows.rows} should be >= n_clusters={k}; ask for fewer clusters"
                )
            weights = self._read_weights(sample_weight, rows, dtype)
            if weights is not None and not weights.any():
                raise check.value_error("sample_weight is zero for all rows; give some a weight")
            best = None
            for _ in range(starts):
                init, seed = self._start(rows, random), random.randint(2**32, dtype=np.uint32)
                method, centers = (init, None) if isinstance(init, str) else (None, init)
                operands = rows.values, np.int64(rows.rows), weights, centers, seed
                fit = run(_fit, *operands, k=k, method=method, settings=settings, dtype=dtype)
                if self.verbose:
                    print(f"Inertia {float(fit.inertia):.6g} after {fit.iterations} iterations.")
                best = fit if best is None or float(fit.inertia) < float(best.inertia) else best
            assert best is not None
            self.cluster_centers_ = to_host(best.centers)
            self.labels_ = to_host(best.labels)[: rows.rows]
            self.inertia_, self.n_iter_ = float(best.inertia), int(best.iterations)
            if (found := np.count_nonzero(np.bincount(self.labels_))) < k:
                message = (
                    f"Number of distinct clusters ({found}) found smaller than n_clusters ({k})"
                )
                warnings.warn(f"{message}, since X has duplicate rows.", ConvergenceWarning, 2)
        return self

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> HostArray:
        return self.fit(X, sample_weight=sample_weight).labels_

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        return self.fit(X, sample_weight=sample_weight).transform(X)

    def predict(self, X: Any) -> HostArray:
        """The index of each row's nearest center."""
        fit, count = self._label(X, None)
        return to_host(fit.labels)[:count]

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Minus the inertia of ``X``."""
        return -float(self._label(X, sample_weight)[0].inertia)

    def transform(self, X: Any) -> HostArray:
        """The distance of each row from each center."""
        rows, dtype = self._read(X, fitting=False)
        distances = run(_distances, rows.values, self.cluster_centers_, dtype=dtype)
        return to_host(distances)[: rows.rows]

    @property
    def _n_features_out(self) -> int:
        return len(self.cluster_centers_)

    def _count_starts(self) -> int:
        if isinstance(self.n_init, str):
            self._check.choice("n_init, unless it is a number,", self.n_init, ("auto",))
            is_random = callable(self.init) or (
                isinstance(self.init, str) and self.init == "random"
            )
            return _RANDOM_STARTS if is_random else 1
        starts = self._check.integer("n_init", self.n_init, 1)
        return starts if callable(self.init) or isinstance(self.init, str) else 1

    def _start(self, rows: DeviceRows, random: np.random.RandomState) -> Any:
        init = self.init
        if callable(init):
            init = init(to_host(rows.values)[: rows.rows], self.n_clusters, random_state=random)
        if not isinstance(init, str | None):
            init = init.toarray() if scipy.sparse.issparse(init) else init
            init = to_numpy(self._check, "init", init).astype(np.float64)
        check_init(self._check, init, self.n_clusters, rows.shape[1])
        return init

    def _read(self, X: Any, *, fitting: bool) -> tuple[DeviceRows, np.dtype[Any]]:
        """The rows, and the dtype in which they are compared with the centers."""
        if not fitting:
            check_is_fitted(self)
        if scipy.sparse.issparse(X):
            X = dense_copy(X)
        x, dtype = read_rows(self, X, _SEARCH, fitting=fitting, fits=lambda _: True)
        if isinstance(x, HostRows):
            raise MemoryError("jaxops: out of memory. KMeans needs a copy of X; pass fewer rows.")
        if not isinstance(x, DeviceRows):
            x = DeviceRows.unpadded(x) if isinstance(x, Array) else DeviceRows.copy_of(x, 1)
        if is_64_bit_integer(x.dtype):
            check_float64_holds(self._check, to_host(x.values))
        return x, dtype if fitting else np.promote_types(dtype, self.cluster_centers_.dtype)

    def _read_weights(self, weights: Any, rows: DeviceRows, dtype: Any) -> HostArray | None:
        if weights is None:
            return None
        weights = to_numpy(self._check, "sample_weight", weights)
        weights = weights if weights.ndim else np.full(rows.rows, weights)
        weights = check_weights(self._check, "sample_weight", weights, rows.rows)
        return pad_to(len(rows.values), weights.astype(dtype))

    def _label(self, X: Any, sample_weight: Any) -> tuple[Fit, int]:
        rows, dtype = self._read(X, fitting=False)
        weights, centers = self._read_weights(sample_weight, rows, dtype), self.cluster_centers_
        operands = rows.values, np.int64(rows.rows), weights, centers, np.uint32(0)
        fit = run(_fit, *operands, k=len(centers), method=None, settings=_LABELLING, dtype=dtype)
        return fit, rows.rows


def _fit(
    x: Array,
    count: Array,
    weights: Array | None,
    centers: Array | None,
    seed: Array,
    *,
    k: int,
    method: str | None,
    settings: Settings,
    dtype: np.dtype[Any],
) -> Fit:
    x, where = replicated(x).astype(dtype), jnp.arange(len(x)) < count
    start = first_centers(method or centers, x, weights, where, seed, k)
    return lloyd(settings, x, weights, start, where, seed)


def _distances(x: Array, centers: Array, *, dtype: np.dtype[Any]) -> Array:
    return pairwise_distances(x.astype(dtype), centers.astype(dtype))
