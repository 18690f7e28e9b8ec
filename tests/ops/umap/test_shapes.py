"""Embeddings of data whose overall shape is known. Most have one size, and share a program."""

import jax
import numpy as np
import pytest
from scipy.stats import spearmanr
from sklearn.datasets import load_digits

import jaxops as jo
from benchmarks import shapes
from examples import quality
from tests.support import oracles

KEY = np.uint32([0, 11])
ROWS, WIDTH = 1500, 25
DIGITS, LABELS = load_digits(return_X_y=True)


def padded(x):
    return np.pad(np.float32(x), ((0, 0), (0, WIDTH - x.shape[1])))


def sample(name, rows=ROWS):
    x, position = shapes.SHAPES[name](np.random.default_rng(5), rows)
    return padded(x), position


def embed(x, **options):
    return np.asarray(jo.umap(x, KEY, **options))


def nearest(x, k):
    return np.asarray(jo.knn(x, k).indices)


def torn(x, embedding):
    """The share of the rows' 5 nearest that are not among their 100 nearest in the embedding."""
    return 1 - (nearest(x, 5)[:, :, None] == nearest(embedding, 100)[:, None]).any(axis=2).mean()


@pytest.mark.parametrize(
    ("name", "order"),
    [
        ("spring", 0.95),
        ("cycle", 0.93),
        ("folded sheet", 0.8),
        ("tree", 0.85),
        ("lattice", 0.95),
        ("nested clusters", 0.85),
    ],
)
def test_the_shape_is_kept_in_one_piece(device, name, order):
    x, _ = sample(name)
    embedding = embed(x)
    assert quality.order(x, embedding) > order
    assert torn(x, embedding) < 0.003


@pytest.mark.parametrize(
    "options",
    [
        {"n_neighbors": 5, "min_dist": 0.0, "n_components": 3},
        {"n_neighbors": 60, "min_dist": 4.0, "spread": 5.0},
        {"n_epochs": 10},
        {"n_components": 1},
    ],
    ids=str,
)
def test_other_settings_keep_the_shape(device, options):
    x, _ = sample("spring")
    embedding = embed(x, **options)
    assert quality.order(x, embedding) > 0.95
    assert torn(x, embedding) == 0


def test_branches_do_not_mix_on_a_line(device):
    x, paths = sample("tree")
    assert np.mean(paths[nearest(embed(x, n_components=1), 10)] == paths[:, None]) > 0.85


def test_the_graph_alone_gives_the_shape(device):
    for name, order in [("spring", 0.95), ("cycle", 0.9)]:
        x, _ = sample(name)
        assert quality.order(x, embed(np.zeros_like(x), neighbors=jo.knn(x, 14))) > order


def test_precomputed_distances_place_the_components(device):
    x, _ = sample("lattice", 600)
    assert quality.order(x, embed(jo.pairwise_distances(x), metric="precomputed")) > 0.9


def test_cosine_places_the_components_by_direction(device):
    x, _ = sample("lattice")
    x[:, -1] = 10
    lengths = np.float32(10) ** np.random.default_rng(0).uniform(-20, 20, (ROWS, 1)).astype("f")
    assert quality.order(x, embed(x * lengths, metric="cosine")) > 0.9


def test_hundreds_of_components_are_placed_by_their_rows(device):
    centres = np.random.default_rng(0).random((ROWS // 3, 2))
    x = padded(centres.repeat(3, axis=0))
    assert quality.order(x, embed(x, n_neighbors=3)) > 0.9


@pytest.mark.each_instruction_set
def test_far_outliers_do_not_squeeze_the_rest(device):
    x, _ = sample("cycle")
    spoiled = x.copy()
    spoiled[:4] *= 1e9
    spoiled[4:30] += 1e4
    embedding = embed(spoiled)
    assert quality.order(x[30:], embedding[30:]) > 0.9
    radii = np.linalg.norm(embedding - np.median(embedding, axis=0), axis=1)
    assert radii.max() < 8 * np.median(radii)


def test_the_order_of_the_rows_does_not_show(device):
    rng = np.random.default_rng(0)
    # In noise, rows that are close in the array are no more often close in the picture.
    apart = nearest(embed(rng.normal(size=(ROWS, WIDTH)).astype("f")), 5) - np.arange(ROWS)[:, None]
    assert np.mean(abs(apart) < 32) < 1.3 * 62 / ROWS
    # Among equal rows, only the random numbers decide which end up closest.
    bits = rng.integers(2, size=(ROWS, 6))
    apart = nearest(embed(padded(bits)), 1) - np.arange(ROWS)[:, None]
    assert np.mean(abs(apart) < 32) < 2 * 62 / ROWS


def embed_few(x, count):
    """Embeds the first `count` rows of each matrix."""
    where = np.arange(x.shape[1]) < count
    return np.asarray(jax.vmap(lambda x: jo.umap(x, KEY, where=where))(x))[:, :count]


@pytest.mark.parametrize("count", [3, 6, 14, 30])
def test_a_few_rows_keep_their_order(device, count):
    x = np.float32(DIGITS[:600].reshape(20, 30, -1))
    pairs = np.triu_indices(count, 1)

    def distances(points):
        return oracles.distances(points, points, "euclidean")[pairs]

    embeddings = embed_few(x, count)
    orders = [
        spearmanr(distances(rows[:count]), distances(embedding))[0]
        for rows, embedding in zip(x, embeddings, strict=True)
    ]
    assert np.mean(orders) > 0.6


def test_far_groups_of_four_rows_stay_apart(device):
    rng, groups = np.random.default_rng(0), np.arange(30) // 4
    x = np.float32(rng.normal(size=(20, 30, 64)) + 20 * rng.normal(size=(20, 8, 64))[:, groups])
    found = np.stack([oracles.knn(embedding, 3)[1] for embedding in embed_few(x, 12)])
    assert np.mean(groups[found] == groups[:12, None]) > 0.98


def test_a_good_initialization_is_kept(device):
    x, cells = sample("lattice")
    assert quality.order(x, embed(x, init=np.c_[cells // 4, cells % 4])) > 0.85
