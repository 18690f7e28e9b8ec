"""A stand-in for umap-learn's ``UMAP``."""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.decomposition import PCA
from sklearn.utils.validation import check_is_fitted, check_random_state

from jaxops._knn import Neighbors
from jaxops._knn.lists import nearest
from jaxops._knn.search import knn
from jaxops._umap.arguments import check_layout
from jaxops._umap.embed import umap
from jaxops._umap.graph import check_edges, fuzzy_graph
from jaxops._umap.transform import umap_transform
from jaxops._umap.weights import check_classes
from jaxops.sklearn._estimator import resolve_metric
from jaxops.sklearn._inputs import read_labels, read_rows, to_numpy
from jaxops.sklearn._progress import stages
from jaxops.sklearn._sparse import nearest_stored
from jaxops.sklearn._umap_parameters import UmapParameters

_LAYOUT = (
    *("n_epochs", "min_dist", "spread", "a", "b"),
    *("learning_rate", "negative_sample_rate", "repulsion_strength"),
)
_SEEDS = 2**32
_ROUNDING = 1e-5  # Other libraries' cosine distances fall this far below 0.
_RandomState = np.random.RandomState | np.random.Generator | None


class UMAP(ClassNamePrefixFeaturesOutMixin, TransformerMixin, UmapParameters):  # type: ignore[misc]
    """UMAP on exact neighbours, with the parameters of umap-learn's class of this name.

    A value that is not supported raises in ``fit``; docs/sklearn.md lists them. With an integer
    ``random_state``, the embedding is that of ``jaxops.umap`` on the float32 rows with
    ``jax.random.key(random_state)``.

    Attributes:
        embedding_: ``(n, n_components)`` float32, the places of the fitted rows.
        graph_: ``(n, n)`` CSR, the weights that were laid out.
    """

    def fit(self, X: Any, y: Any = None, ensure_all_finite: bool | str = True) -> Self:
        """Embeds the rows of ``X``.

        Args:
            y: a class for each row, or -1 for an unknown one. It makes the embedding supervised.
            ensure_all_finite: if False, rows with NaN or inf come out as NaN rather than raise.
        """
        self._fit(X, y, ensure_all_finite)
        return self

    def fit_transform(self, X: Any, y: Any = None, ensure_all_finite: bool | str = True) -> Any:
        """``fit``, and a copy of ``embedding_``."""
        dtype = self._fit(X, y, ensure_all_finite)
        return self.embedding_.astype(dtype)

    def transform(self, X: Any, ensure_all_finite: bool | str = True) -> Any:
        """Places each row in the embedding, whichever rows come with it."""
        check_is_fitted(self, "embedding_")
        settings, key = self._settings, jax.random.key(self._seed("transform_seed"))
        options: Any = {"fitting": False, "narrow": True, "finite": ensure_all_finite}
        new, dtype = read_rows(self, X, settings["metric"], **options)
        x = self._fitted_rows()
        if scipy.sparse.issparse(new):
            others = min(settings["n_neighbors"] - 1, len(x))
            found = Neighbors(*nearest_stored(self._check, new, others, leave_self_out=False))
            new, settings = _bare(new), settings | {"metric": "euclidean", "neighbors": found}
        with stages(1, self.verbose, self.tqdm_kwds) as stage:
            placed = stage(
                "placing", lambda: umap_transform(new, x, self.embedding_, key, **settings)
            )
        return np.array(placed, dtype)

    @functools.cached_property
    def graph_(self) -> Any:
        # Only on demand: to copy and sort a large graph takes longer than the fit.
        check_is_fitted(self, "embedding_")
        graph: Any = self.__dict__.get("_graph")
        if "graph_" not in self.__dict__:  # Another thread may have been quicker.
            self.__dict__["graph_"] = graph.to_scipy()
        self.__dict__.pop("_graph", None)
        return self.__dict__["graph_"]

    @property
    def _n_features_out(self) -> int:
        return self.embedding_.shape[1]

    def __getstate__(self) -> dict[str, Any]:
        if "_graph" in self.__dict__:
            _ = self.graph_
        return super().__getstate__()

    def _fit(self, X: Any, y: Any, finite: bool | str) -> np.dtype[Any]:
        check, settings, seed = self._check, self._checked_settings(), self._seed("random_state")
        metric, n_neighbors = settings["metric"], settings["n_neighbors"]
        with self._fitting():
            x, dtype = read_rows(self, X, metric, fitting=True, narrow=True, finite=finite)
            rows = x.shape[0]
            check_edges(check, rows, n_neighbors - 1)
            labels = None if y is None else read_labels(check, y, rows)
            shared: Any = {"labels": labels, "target_weight": self.target_weight}
            start = self._start(x, metric, seed)
            with stages(3, self.verbose, self.tqdm_kwds) as stage:
                found = stage("neighbours", lambda: self._neighbors(x, metric, n_neighbors - 1))
                graph = stage(
                    "graph", lambda: fuzzy_graph(found, n_neighbors=n_neighbors, **shared)
                )
                shared |= settings | {"neighbors": found, "n_components": self.n_components}
                if scipy.sparse.issparse(x):
                    x, shared["metric"] = _bare(x), "euclidean"
                embedding = stage(
                    "layout", lambda: umap(x, jax.random.key(seed), init=start, **shared)
                )
            self.embedding_ = np.array(embedding)
        self.__dict__.pop("graph_", None)
        self._graph, self._settings = graph, settings
        self._rows = _bare(x) if metric == "precomputed" else x
        return dtype

    def _checked_settings(self) -> dict[str, Any]:
        """Those that ``umap`` and ``umap_transform`` share. Nothing slow runs before this."""
        check = self._check
        self._refuse_unsupported()
        check.integer("n_components", self.n_components, 1)
        if not isinstance(self.verbose, bool | np.bool_):
            check.integer("verbose", self.verbose, 0)
        check_classes(check, None, self.target_weight, 0)
        layout = {name: getattr(self, name) for name in _LAYOUT}
        epochs = 0 if self.n_epochs is None else self.n_epochs
        check_layout(check, np.float64, **layout | {"n_epochs": epochs})
        for name in ("metric_kwds", "tqdm_kwds"):
            if not isinstance(given := getattr(self, name), dict | None):
                raise check.type_error(f"{name} must be a dict or None, got {given!r}")
        if not isinstance(self.transform_seed, _RandomState):
            self._seed("transform_seed")
        more = self.metric_kwds or {}
        metric = resolve_metric(check, self.metric, more.get("p", 2))
        if set(more) - ({"p"} if self.metric == "minkowski" else set()):
            raise check.value_error(
                f"metric_kwds={more!r} is not supported with metric={self.metric!r}; leave it out"
            )
        n_neighbors = check.integer("n_neighbors", self.n_neighbors, 2)
        return layout | {"metric": metric, "n_neighbors": n_neighbors}

    def _seed(self, name: str) -> np.uint32:
        source = getattr(self, name)
        if source is None or isinstance(source, np.random.RandomState):
            # None stands for NumPy's global state, as everywhere in scikit-learn.
            return check_random_state(source).randint(_SEEDS, dtype=np.uint32)
        if isinstance(source, np.random.Generator):
            return source.integers(_SEEDS, dtype=np.uint32)
        return np.uint32(self._check.integer(name, source, 0, _SEEDS - 1))

    def _start(self, x: Any, metric: str, seed: np.uint32) -> Any:
        check = self._check
        if not isinstance(self.init, str):
            start = to_numpy(check, self.init)
            shape = (x.shape[0], self.n_components)
            if start.shape != shape or start.dtype.kind not in "fiu":
                raise check.value_error(
                    f"init must be a name or {shape} numbers, got {start.dtype} of shape "
                    f"{start.shape}; give n_components for each row"
                )
            if not np.isfinite(start).all():
                raise check.value_error("init contains NaN or infinity; give each row a place")
            return start
        check.choice(
            "init, unless it is an array,", self.init, ("auto", "spectral", "random", "pca")
        )
        if self.init != "pca":
            return "spectral" if self.init == "auto" else self.init
        if metric == "precomputed":
            raise check.value_error(
                "init='pca' needs rows, not precomputed distances; leave it out"
            )
        points = to_numpy(check, x)
        finite = np.isfinite(points).all(axis=1)
        if self.n_components > (most := min(finite.sum(), points.shape[1])):
            raise check.value_error(
                f"init='pca' gives at most {most} components of this X, and n_components is "
                f"{self.n_components}; choose another init"
            )
        start = np.zeros((len(points), self.n_components), np.float32)
        start[finite] = PCA(self.n_components, random_state=int(seed)).fit_transform(points[finite])
        return start

    def _neighbors(self, x: Any, metric: str, others: int) -> Neighbors:
        check, given = self._check, self.precomputed_knn
        if given is not None and (not isinstance(given, tuple | list) or len(given) not in (2, 3)):
            raise check.type_error(
                f"precomputed_knn must be (indices, distances), got {type(given).__name__}; "
                "pass that, or the Neighbors that jaxops.knn returns"
            )
        if given is not None and (given[0] is not None or given[1] is not None):
            return self._given_neighbors(x.shape[0], others)
        if scipy.sparse.issparse(x):
            return Neighbors(*nearest_stored(check, x, others, leave_self_out=True))
        return knn(x, others, metric=metric)

    def _given_neighbors(self, rows: int, others: int) -> Neighbors:
        check, given = self._check, self.precomputed_knn
        pair = given[::-1] if isinstance(given, Neighbors) else given[:2]
        indices, distances = (to_numpy(check, part) for part in pair)
        if indices.dtype.kind not in "iu" or distances.dtype.kind not in "fiu":
            raise check.type_error(
                f"precomputed_knn holds {indices.dtype} and {distances.dtype}; "
                "pass integer indices first, and then the distances"
            )
        if indices.shape != distances.shape or indices.shape[:-1] != (rows,):
            raise check.value_error(
                f"precomputed_knn has shapes {indices.shape} and {distances.shape}; "
                f"give both the shape ({rows}, k)"
            )
        columns = indices.shape[1] - (indices == np.arange(rows)[:, None]).any()
        if columns < others:
            raise check.value_error(
                f"n_neighbors={others + 1} needs {others} other neighbors for each row, and "
                f"precomputed_knn has {columns}; search with a larger k, or lower n_neighbors"
            )
        if indices.min() < -1 or indices.max() >= rows:
            raise check.value_error(
                f"precomputed_knn has indices from {indices.min()} to {indices.max()}, and X has "
                f"{rows} rows; pass the neighbors of X"
            )
        distances = np.where(indices < 0, np.inf, distances).astype(np.float32)
        if not (least := distances.min()) >= -_ROUNDING:
            raise check.value_error(
                f"precomputed_knn has a distance of {least}; mark an empty place with the index -1"
            )
        return nearest(
            Neighbors(jnp.asarray(distances), jnp.asarray(indices, np.int32)), indices.shape[1]
        )


def _bare(matrix: Any) -> Array:
    """Rows without columns. They stand in for a matrix of which only the neighbours matter."""
    return jnp.zeros((matrix.shape[0], 0), np.float32)
