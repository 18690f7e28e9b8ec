import pytest

from jaxops.sklearn import _neighbors, _programs, _umap, _umap_placing


@pytest.fixture
def recall_targets(monkeypatch):
    """The recall target of each program that the estimators run to search."""
    targets = []

    def run(function, *operands, **static):
        if "recall_target" in static:
            targets.append(static["recall_target"])
        elif function.__name__ == "find_neighbors":
            targets.append(static["request"].search.recall_target)
        return _programs.run(function, *operands, **static)

    for module in (_neighbors, _umap, _umap_placing):
        monkeypatch.setattr(module, "run", run)
    return targets
