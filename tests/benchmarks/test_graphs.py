"""The benchmark of neighbour graphs must score them rightly, and keep what it has measured."""

import json
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist

from benchmarks.graphs import measure, plot, results, scores, sets, source_lines
from benchmarks.graphs.__main__ import main
from benchmarks.graphs.entries import Call, Entry
from benchmarks.graphs.scores import K

# A grid has many ties and some repeated rows, and the offset defeats float32's products.
X = np.random.default_rng(0).integers(6, size=(300, 4)).astype(np.float32) + 10_000
PAIRS = cdist(X, X) + np.diag(np.full(len(X), np.inf))
RANKED = np.argsort(PAIRS, axis=1, kind="stable")
NEAREST = RANKED[:, :K]
DISTANCES = np.take_along_axis(PAIRS, NEAREST, axis=1).astype(np.float32)
TRUTH = scores.Truth(X, np.arange(len(X)), np.sort(PAIRS)[:, K - 1])


@pytest.fixture
def tiny(monkeypatch):
    def blocks(sources, rows):
        return (jnp.asarray(X[:rows][at : at + 50]) for at in range(0, rows, 50))

    for home in ("file", "map", "device"):
        monkeypatch.setitem(sets.RECIPES, home, sets.Recipe(blocks, len(X), home))


@pytest.mark.parametrize("place", [np.asarray, jnp.asarray])
def test_the_truth_is_that_of_all_pairs_when_blocks_overlap(place, monkeypatch):
    monkeypatch.setattr(scores, "BLOCK_ROWS", 128)
    monkeypatch.setattr(scores, "GROUP_ROWS", 4)
    np.testing.assert_array_equal(scores.truth(place(X)).radii, TRUTH.radii)


def test_recall_accepts_ties_and_skips_the_row_itself():
    other_ties = len(X) - 1 - np.argsort(PAIRS[:, ::-1], axis=1, kind="stable")[:, :K]
    assert (np.sort(other_ties) != np.sort(NEAREST)).any()
    assert TRUTH.recall(other_ties) == 1
    assert TRUTH.recall(np.column_stack([TRUTH.sample, RANKED[:, : 2 * K]])) == 1


@pytest.mark.parametrize(
    "last", [RANKED[:, -2], RANKED[:, 0], TRUTH.sample, np.full(len(X), -1)], ids=range(4)
)
def test_a_far_repeated_own_or_missing_row_is_not_found(last):
    indices = np.column_stack([NEAREST[:, :-1], last])
    assert TRUTH.recall(indices) == pytest.approx(1 - 1 / K)
    assert TRUTH.fault(indices, DISTANCES)


def test_distances_must_be_true_and_sorted():
    assert TRUTH.fault(NEAREST, DISTANCES) is None
    assert "true" in TRUTH.fault(NEAREST, DISTANCES * 1.00001)
    assert "sorted" in TRUTH.fault(NEAREST[:, ::-1], DISTANCES[:, ::-1])


def test_a_missed_target_and_an_error_are_recorded(monkeypatch):
    monkeypatch.setattr(measure, "SLOW_SECONDS", 0)
    far = RANKED[:, K : 2 * K]
    graph = np.take_along_axis(PAIRS, far, axis=1), far
    for run, error in [(lambda: graph, "below its target"), (lambda: 1 / 0, "ZeroDivisionError")]:
        entry = Entry("jaxops", "graph", "", lambda x, run=run: Call(run), 0.9)
        assert error in measure.measure(entry, "grid", X, lambda: TRUTH).error


@pytest.mark.parametrize("home", ["file", "map", "device"])
def test_a_set_is_its_blocks_in_order(home, tiny, tmp_path):
    x = sets.Store(tmp_path, None).load(home)
    np.testing.assert_array_equal(x, X)
    assert isinstance(x, np.memmap) == (home == "map")
    assert [file.name for file in tmp_path.iterdir()] == [f"{home}.npy"] * (home != "device")


def test_lines_are_distinct_and_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(source_lines, "FILES_IN_TASK", 1)
    monkeypatch.setattr(source_lines, "TASKS_AHEAD", 2)
    for i in range(5):
        (tmp_path / f"{i}.py").write_text(f"import everything\n  pass\n  the_number = {i}\n")
    with ThreadPoolExecutor(2) as pool:
        lines = list(source_lines.distinct(pool, tmp_path))
    assert lines == ["import everything", *(f"the_number = {i}" for i in range(5))]


def test_runs_add_to_one_file_that_can_be_drawn(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(measure, "SLOW_SECONDS", 0)
    file = tmp_path / "results.json"
    options = ["--libraries", "jaxops", "--tasks", "graph", "--folder", str(tmp_path)]
    for targets in (["1"], ["0.9", "1"]):
        main(["file", *options, "--json", str(file), "--targets", *targets])
    records = json.loads(file.read_text())
    assert [record["setting"] for record in records] == ["recall_target=0.9", "exact"]
    assert records[1]["scores"]["recall"] == 1
    [panel] = plot.draw(results.read(file)).axes
    assert [line.get_label() for line in panel.lines] == ["jaxops", "jaxops, exact"]
