"""``jaxops.scanpy.leiden``, against ``scanpy.tl.leiden``."""

import inspect

import numpy as np
import pytest
import scipy.sparse

import jaxops as jo
from jaxops.sklearn import _programs
from tests.support import communities

sc = pytest.importorskip("scanpy")


@pytest.fixture
def cells():
    """Five cliques, of which the first two are joined by light edges."""
    graph = communities.cliques([7, 6, 5, 4, 3]).toarray()
    graph[:7, 7:13] = graph[7:13, :7] = 0.01
    adata = sc.AnnData(obsp={"connectivities": scipy.sparse.csr_matrix(graph)}, shape=(25, 0))
    adata.uns["neighbors"] = {"connectivities_key": "connectivities", "distances_key": "distances"}
    adata.obs["kind"] = np.repeat(["10", "9", "b"], [13, 9, 3])
    adata.obs["kind"] = adata.obs["kind"].astype("category")
    return adata


def codes(adata, *arguments, **options):
    return jo.scanpy.leiden(adata, *arguments, copy=True, **options).obs["leiden"].array.codes


def test_the_arguments_are_scanpys():
    own, wanted = (inspect.signature(x.leiden).parameters for x in (jo.scanpy, sc.tl))
    for name, parameter in wanted.items():
        assert own[name].kind == parameter.kind
        assert name == "flavor" or own[name].default == parameter.default


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"resolution": 0.001, "key_added": "coarse", "random_state": 3, "n_iterations": 2},
        {"use_weights": False, "obsp": "connectivities", "objective_function": "modularity"},
        {"restrict_to": ("kind", ["10"])},
        {"restrict_to": ("kind", ["9", "b"]), "key_added": "finer", "resolution": None},
        {"adjacency": scipy.sparse.triu(communities.cliques([15, 10])).tocsr()},
    ],
)
def test_the_fields_are_scanpys(device, cells, options):
    pytest.importorskip("igraph")
    theirs = sc.tl.leiden(cells, flavor="igraph", copy=True, **options)
    assert jo.scanpy.leiden(cells, flavor="igraph", **options) is None
    assert cells.obs.equals(theirs.obs)
    added = cells.obs.columns[-1]
    assert list(cells.obs[added].cat.categories) == list(theirs.obs[added].cat.categories)
    assert cells.uns == theirs.uns


def test_the_labels_are_those_of_the_op_and_can_be_saved(device, tmp_path):
    cells = sc.datasets.pbmc68k_reduced()
    expected = communities.cluster(cells.obsp["connectivities"].astype("f"), 5, resolution=4)
    cells.obsp["k_connectivities"] = cells.obsp.pop("connectivities").astype("f")
    cells.uns["k"] = {}
    np.testing.assert_array_equal(codes(cells, 4, random_state=5, neighbors_key="k"), expected)
    assert "leiden" not in cells.obs
    jo.scanpy.leiden(cells, 4, rng=5, neighbors_key="k")
    cells.write(tmp_path / "cells.h5ad")
    assert sc.read_h5ad(tmp_path / "cells.h5ad").obs["leiden"].equals(cells.obs["leiden"])


def test_sizes_and_settings_share_a_program(cells):
    codes(cells)
    compiled = _programs._program.cache_info().misses
    assert codes(cells[:18], 0.5, n_iterations=1, random_state=1).max() == 2
    assert len(codes(cells[:0])) == 0
    assert _programs._program.cache_info().misses == compiled


@pytest.mark.parametrize(
    ("options", "error", "pattern"),
    [
        ({"resolution": -1}, ValueError, "resolution.*at least 0"),
        ({"n_iterations": 0}, ValueError, "n_iterations is 0"),
        ({"flavor": "rapids"}, ValueError, "flavor.*got 'rapids'"),
        ({"partition_type": dict}, ValueError, "partition_type.*only modularity"),
        ({"objective_function": "CPM"}, ValueError, "'CPM'.*only modularity"),
        ({"beta": 0.1}, TypeError, r"\['beta'\] are not supported"),
        ({"obsp": "absent"}, ValueError, r"no obsp\['absent'\].*connectivities"),
        ({"neighbors_key": "absent"}, ValueError, r"no uns\['absent'\]"),
        ({"obsp": "a", "neighbors_key": "b"}, ValueError, "only one"),
        ({"adjacency": np.eye(3)}, ValueError, r"adjacency.*\(25, 25\), got \(3, 3\)"),
        ({"adjacency": -np.eye(25)}, ValueError, "adjacency holds the weight -1"),
        ({"adjacency": np.tri(25)}, ValueError, "not symmetric.*directed=False"),
        ({"restrict_to": ("absent", ["9"])}, ValueError, "categorical column.*'absent'"),
        ({"restrict_to": ("kind", [9])}, ValueError, r"strings.*got \[9\]"),
    ],
)
def test_what_cannot_be_honoured_is_explained(cells, options, error, pattern):
    with pytest.raises(error, match=f"jaxops.scanpy.leiden: .*{pattern}"):
        jo.scanpy.leiden(cells, **options)
