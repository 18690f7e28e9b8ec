"""scikit-learn estimators for UMAP, neighbours and clusters. They need the ``sklearn`` extra."""

from importlib.util import find_spec as _find_spec

for _needed in ("sklearn", "tqdm"):
    if _find_spec(_needed) is None:
        raise ModuleNotFoundError(
            f'jaxops.sklearn needs {_needed}. Install it with pip install "jaxops[sklearn]".',
            name=_needed,
        )

from jaxops.sklearn._hdbscan.estimator import HDBSCAN  # noqa: E402
from jaxops.sklearn._kmeans import KMeans  # noqa: E402
from jaxops.sklearn._neighbors import KNeighborsTransformer, NearestNeighbors  # noqa: E402
from jaxops.sklearn._predictors import KNeighborsClassifier, KNeighborsRegressor  # noqa: E402
from jaxops.sklearn._umap.estimator import UMAP  # noqa: E402

__all__ = [
    "HDBSCAN",
    "UMAP",
    "KMeans",
    "KNeighborsClassifier",
    "KNeighborsRegressor",
    "KNeighborsTransformer",
    "NearestNeighbors",
]

# Pickles then refer to this public module, so the private modules are free to move.
for _name in __all__:
    globals()[_name].__module__ = __name__
