"""Measures the quality of an embedding with scikit-learn, independently of jaxops."""

from typing import Any, NamedTuple

import numpy as np
from scipy.stats import spearmanr
from sklearn.manifold import trustworthiness
from sklearn.metrics.pairwise import paired_distances
from sklearn.model_selection import KFold, cross_val_score
from sklearn.neighbors import KNeighborsClassifier, NearestNeighbors
from sklearn.preprocessing import normalize

NEIGHBORS = 15
SAMPLE = 5000
PAIRS = 20_000
MIN_ROWS = 2 * NEIGHBORS + 1


class Quality(NamedTuple):
    trustworthiness: float
    """The degree to which neighbours in the embedding are close in the data, on sampled rows."""
    recall: float
    """The fraction of a sampled row's 15 neighbours, among all rows, that the embedding keeps."""
    accuracy: float | None
    """The accuracy of a 10-NN classifier on the embedding, over 5 shuffled folds."""
    order: float
    """The rank correlation of the distances of random pairs, which scores the overall shape."""
    farthest: float
    """The largest distance from the embedding's mean, divided by the median distance."""

    def __str__(self) -> str:
        accuracy = "" if self.accuracy is None else f"10-NN accuracy {self.accuracy:.3f}, "
        return (
            f"trustworthiness {self.trustworthiness:.4f}, 15-NN recall {self.recall:.3f}, "
            f"{accuracy}global order {self.order:.3f}, "
            f"farthest point at {self.farthest:.1f}x the median"
        )


class PlacedQuality(NamedTuple):
    recall: float
    """The fraction of a new row's 15 nearest fitted rows that remain so in the embedding."""
    accuracy: float
    """The accuracy on the new rows of a 10-NN classifier trained on the fitted embedding."""

    def __str__(self) -> str:
        return f"15-NN recall {self.recall:.3f}, 10-NN accuracy {self.accuracy:.3f}"


def of_placed(
    x: Any, embedding: Any, labels: Any, new: Any, placed: Any, new_labels: Any
) -> PlacedQuality:
    """Scores ``placed``, the result of transforming the ``new`` rows into ``x``'s embedding."""

    def neighbors(fitted: Any, queries: Any) -> Any:
        index = NearestNeighbors(n_neighbors=NEIGHBORS).fit(np.asarray(fitted, np.float64))
        return index.kneighbors(np.asarray(queries, np.float64), return_distance=False)

    kept = neighbors(x, new)[:, :, None] == neighbors(embedding, placed)[:, None, :]
    vote = KNeighborsClassifier(10).fit(embedding, labels)
    return PlacedQuality(kept.any(axis=2).mean(), vote.score(placed, new_labels))


def order(x: Any, embedding: Any, metric: str = "euclidean") -> float:
    pairs = np.random.default_rng(0).integers(len(x), size=(2, PAIRS))
    first, second = pairs[:, pairs[0] != pairs[1]]
    before = paired_distances(x[first], x[second], metric=metric)
    return float(spearmanr(before, paired_distances(embedding[first], embedding[second]))[0])


def measure(x: Any, embedding: Any, labels: Any, metric: str = "euclidean") -> Quality:
    x, embedding = np.asarray(x, np.float64), np.asarray(embedding, np.float64)
    sample = np.random.default_rng(0).permutation(len(x))[:SAMPLE]
    if metric == "cosine":
        x, metric = _directions(x), "euclidean"
    if metric in ("euclidean", "manhattan"):
        # Centre the data: scikit-learn expands |x - y|², which cancels badly with a large offset.
        x = _scaled_to_one(x - np.median(x[sample], axis=0))

    def neighbors(points: Any, metric: str) -> Any:
        index = NearestNeighbors(n_neighbors=NEIGHBORS + 1, metric=metric).fit(points)
        return index.kneighbors(points[sample], return_distance=False)[:, 1:]

    kept = neighbors(x, metric)[:, :, None] == neighbors(embedding, "euclidean")[:, None, :]
    accuracy = None
    if labels is not None:
        folds = KFold(5, shuffle=True, random_state=0)
        classes = np.unique(labels, return_inverse=True)[1]
        accuracy = cross_val_score(KNeighborsClassifier(10), embedding, classes, cv=folds).mean()
    radii = np.linalg.norm(embedding - embedding.mean(axis=0), axis=1)
    return Quality(
        trustworthiness(x[sample], embedding[sample], n_neighbors=NEIGHBORS, metric=metric),
        kept.any(axis=2).mean(),
        accuracy,
        order(x, embedding, metric),
        radii.max() / np.median(radii),
    )


def _scaled_to_one(x: Any, axis: int | None = None) -> Any:
    """Scales by a power of two, which preserves ties and keeps the squares in range."""
    return np.ldexp(x, -np.frexp(np.abs(x).max(axis, keepdims=True))[1])


def _directions(x: Any) -> Any:
    """Normalizes the rows, so that Euclidean distance ranks them as cosine distance does."""
    # The extra column makes a row of zeros orthogonal to all nonzero rows.
    return normalize(np.column_stack([_scaled_to_one(x, axis=1), ~x.any(axis=1)]))
