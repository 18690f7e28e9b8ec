"""Runs scanpy with the estimators on its bundled cells, and tests examples/single_cell.py."""

import re

import matplotlib.image
import numpy as np
import pytest
import scipy.sparse

from examples import quality
from jaxops.sklearn import UMAP, KNeighborsTransformer
from tests.support import oracles
from tests.support.compare import assert_close

sc = pytest.importorskip("scanpy")
single_cell = pytest.importorskip("examples.single_cell")


@pytest.fixture
def cells():
    return sc.datasets.pbmc68k_reduced()


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_scanpys_graphs_are_those_of_an_exact_search(device, cells, metric):
    sc.pp.neighbors(cells, transformer=KNeighborsTransformer(n_neighbors=15, metric=metric))
    distances, indices = oracles.knn(cells.obsm["X_pca"], 15, metric=metric)
    found = cells.obsp["distances"].toarray()
    assert_close(np.take_along_axis(found, indices, axis=1), distances, 2.0**-23)
    assert np.count_nonzero(found) == distances.size
    # scanpy counts a cell among its own 15.
    expected = oracles.fuzzy_graph(distances[:, :14], indices[:, :14])
    assert_close(cells.obsp["connectivities"].toarray(), expected, 1e-4)


def test_umap_of_the_stored_distances_lays_out_the_graph_that_leiden_uses(cells):
    sc.pp.neighbors(cells, transformer=KNeighborsTransformer(n_neighbors=50))
    model = UMAP(50, metric="precomputed").fit(cells.obsp["distances"])
    assert_close(model.graph_.toarray(), cells.obsp["connectivities"].toarray(), 1e-4)


def test_scanpy_diffmap_works_on_our_neighbours(cells):
    sc.pp.neighbors(cells, transformer=KNeighborsTransformer(n_neighbors=15))
    sc.tl.diffmap(cells)
    kind = cells.obs["bulk_labels"].to_numpy()
    nearest = oracles.knn(cells.obsm["X_diffmap"], 5)[1]
    assert np.mean(kind[nearest] == kind[:, None]) > 0.65


@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
def test_the_example_maps_new_cells_near_cells_of_their_type(device, cells, sparse):
    cells.X = (scipy.sparse.csr_matrix if sparse else np.asarray)(cells.raw.X.toarray())
    del cells.var["highly_variable"]
    fitted, new = cells[np.arange(700) % 4 > 0].copy(), cells[::4].copy()
    duplicates = fitted[:9].copy()
    single_cell.embed(fitted, new, 0)
    ours = quality.of_placed(
        *(fitted.obsm["X_pca"], fitted.obsm["X_umap"], fitted.obs["bulk_labels"]),
        *(new.obsm["X_pca"], new.obsm["X_umap"], new.obs["bulk_labels"]),
    )
    assert ours.accuracy > 0.7
    assert ours.recall > 0.35
    single_cell.embed(fitted, duplicates, 0)
    assert_close(duplicates.obsm["X_pca"], fitted.obsm["X_pca"][:9], 1e-4)


def test_the_example_runs_without_arguments(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    single_cell.main([])
    printed = capsys.readouterr().out
    assert "560 cells, mapped 140 more" in printed
    assert re.search(r"(?s)UMAP +[\d.]+ s.*Leiden +[\d.]+ s.*Found \d+ clusters", printed)
    picture = matplotlib.image.imread("cells.png")
    for half in np.array_split(picture, 2, axis=1):
        assert (np.ptp(half[..., :3], axis=2) > 0.3).sum() > 2000, "few coloured pixels"


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Counts of two kinds of cell, and new cells with their genes in reverse and no labels."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    kinds = np.arange(100) % 2
    counts = rng.poisson(rng.gamma(1, 3, size=(2, 30))[kinds]).astype(np.float32)
    cells = sc.AnnData(scipy.sparse.csr_matrix(counts), obs={"kind": kinds.astype(str)})
    cells[:80].copy().write("cells.h5ad")
    sc.AnnData(cells.X[80:, ::-1], var=cells.var[::-1]).write("new.h5ad")
    cells[:, 3:].copy().write("fewer_genes.h5ad")
    cells[:9].copy().write("few.h5ad")
    sc.AnnData(obs=cells.obs).write("bare.h5ad")
    (tmp_path / "text.h5ad").write_text("cells")
    return kinds


def test_the_example_matches_genes_by_name(files, tmp_path):
    arguments = ["cells.h5ad", "--new", "new.h5ad", "--counts", "--color", "kind"]
    cells, new = single_cell.load(single_cell.parse_arguments(arguments))
    single_cell.embed(cells, new, 0)
    nearest = oracles.knn(cells.obsm["X_umap"], 1, new.obsm["X_umap"])[1][:, 0]
    assert files[nearest].tolist() == files[80:].tolist()
    single_cell.cluster(cells, new, 0.5, 0)
    clusters = [*cells.obs["leiden"], *new.obs["leiden"]]
    assert clusters == files.astype(str).tolist()
    single_cell.main([*arguments, "--out", "plots/kinds.pdf"])
    assert (tmp_path / "plots/kinds.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize(
    ("values", "dtype", "new_has_it"),
    [
        ([False, True], "bool", False),
        ([False, True], "boolean", True),
        ([3, 7], "int64", True),
        (["$a^$", "b"], "category", True),
    ],
)
@pytest.mark.filterwarnings("ignore:Adding colorbar")
def test_the_example_colours_by_any_column(values, dtype, new_has_it, monkeypatch):
    figures, kinds = [], np.arange(10) % 2
    monkeypatch.setattr(single_cell.Figure, "savefig", lambda x, *_, **__: figures.append(x))
    cells = sc.AnnData(obs={"kind": np.array(values)[kinds]}, obsm={"X_umap": np.c_[kinds, kinds]})
    cells.obs = cells.obs.astype(dtype)
    new = cells if new_has_it else sc.AnnData(obs=cells.obs[[]], obsm=dict(cells.obsm))
    single_cell.plot(cells, new, "kind", None)
    figures[0].draw_without_rendering()
    dots = figures[0].axes[0].collections[0]
    # The new cells are drawn first, in grey.
    drawn = np.c_[dots.get_offsets(), dots.get_facecolors()][-10:]
    assert len(np.unique(drawn, axis=0)) == len(np.unique(drawn[:, 2:], axis=0)) == 2


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ("absent.h5ad", "absent.h5ad"),
        ("text.h5ad", "text.h5ad"),
        ("bare.h5ad", "no matrix X"),
        ("few.h5ad", "7 cells to fit"),
        ("cells.h5ad --new fewer_genes.h5ad", "lack 3 of the genes"),
        ("cells.h5ad --color type", r"no column 'type'.*\['kind'\]"),
        ("cells.h5ad --out cells.h5ad", "not the name of a picture"),
        ("--counts", "negative values"),
    ],
)
def test_the_example_explains_bad_input(files, arguments, pattern):
    with pytest.raises(SystemExit, match=f"error: .*{pattern}"):
        single_cell.main(arguments.split())
