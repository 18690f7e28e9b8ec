import jax
import pytest

from jaxops.sklearn import _programs, _searching
from jaxops.sklearn._umap import placing, stages


@pytest.fixture
def recall_targets(monkeypatch):
    """The recall target of each program that the estimators run to search."""
    targets = []

    def run(function, *operands, **static):
        if "search" in static:
            targets.append(static["search"].recall_target)
        elif function.__name__ == "find_neighbors":
            targets.append(static["request"].search.recall_target)
        return _programs.run(function, *operands, **static)

    for module in (_searching, placing, stages):
        monkeypatch.setattr(module, "run", run)
    return targets


@pytest.fixture
def compilations():
    """Grows by one for each program that XLA compiles."""
    events = []

    def listen(event, *_, **__):
        events.extend([event] * event.endswith("backend_compile_duration"))

    _programs._program.cache_clear()
    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)
