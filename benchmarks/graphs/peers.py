"""The entries of other libraries. Each search has four settings, from the fastest to the best."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks.graphs.entries import Call, Entry, Task
from benchmarks.graphs.scores import K

# Each is above the size at which a library turns from brute force to the search that is timed.
CPU_WARM_UP_ROWS = 5000
GPU_WARM_UP_ROWS = 51_000
# umap-learn compiles further kernels at 32,768 rows, and again at this many.
UMAP_LEARN_WARM_UP_ROWS = 500_000


def _warmed(function: Callable[[Any], Any], x: Any, rows: int = CPU_WARM_UP_ROWS) -> Call:
    # Some of the libraries refuse an array that they may not write to.
    x = np.require(x, requirements=["C", "W", "E"])
    function(x[:rows])
    return Call(partial(function, x))


def _pynndescent(x: Any, **setting: Any) -> Call:
    from pynndescent import NNDescent

    return _warmed(lambda x: NNDescent(x, **setting).neighbor_graph[0], x)


def _rinnd(x: Any, **setting: Any) -> Call:
    from rinnd import RINND

    return _warmed(lambda x: RINND(x, graph_only=True, **setting).neighbor_graph[0], x)


def _pipnn(x: Any, **setting: Any) -> Call:
    from pipnn import self_knn_graph

    return _warmed(lambda x: self_knn_graph(x, K, **setting)[0], x)


def _umap_learn(x: Any, **setting: Any) -> Call:
    from umap.umap_ import UMAP

    return _warmed(
        lambda x: UMAP(n_neighbors=K, **setting).fit_transform(x), x, UMAP_LEARN_WARM_UP_ROWS
    )


def _cuvs(x: Any, **setting: Any) -> Call:
    import cupy
    from cuvs.neighbors import nn_descent

    parameters = nn_descent.IndexParams(metric="sqeuclidean", **setting)
    rows = cupy.asarray(np.asarray(x))
    cupy.cuda.Device().synchronize()
    nn_descent.build(parameters, rows[:GPU_WARM_UP_ROWS])
    return Call(partial(nn_descent.build, parameters, rows), lambda index: index.graph)


def _cuml(x: Any) -> Call:
    from cuml.manifold import UMAP

    # Its NN-descent reads the rows from the host, and a seed would turn it to brute force.
    return _warmed(lambda x: UMAP(n_neighbors=K).fit_transform(x), x, GPU_WARM_UP_ROWS)


class Peer(NamedTuple):
    module: str
    on_gpu: bool
    task: Task
    prepare: Callable[..., Call]
    settings: Sequence[dict[str, Any]]


PEERS = {
    "cuvs": Peer(
        "cuvs",
        True,
        "graph",
        _cuvs,
        [
            {"graph_degree": 20, "intermediate_graph_degree": 32, "max_iterations": 10},
            {"graph_degree": 20, "intermediate_graph_degree": 32},
            {"graph_degree": 32, "intermediate_graph_degree": 64},
            {"graph_degree": 64, "intermediate_graph_degree": 128},
        ],
    ),
    "cuml": Peer("cuml", True, "umap", _cuml, [{}]),
    # Its lists hold the row itself, and rinnd's do not.
    "pynndescent": Peer(
        "pynndescent",
        False,
        "graph",
        _pynndescent,
        [
            {"n_neighbors": K + 1, "n_trees": 4, "n_iters": 2},
            {"n_neighbors": K + 1},
            {"n_neighbors": 24},
            {"n_neighbors": 40},
        ],
    ),
    "rinnd": Peer(
        "rinnd",
        False,
        "graph",
        _rinnd,
        [
            {"n_neighbors": K, "n_trees": 4, "n_iters": 2},
            {"n_neighbors": K},
            {"n_neighbors": 24},
            {"n_neighbors": 40},
        ],
    ),
    "pipnn": Peer(
        "pipnn",
        False,
        "graph",
        _pipnn,
        [{"c_min": 64, "c_max": 512, "beam_L": 16}, {"beam_L": 24}, {}, {"runs": 2, "beam_L": 128}],
    ),
    "umap-learn": Peer("umap", False, "umap", _umap_learn, [{"compatibility_layout": False}]),
}
LEVELS = (1, 2, 3, 4)


def entries(name: str, levels: Sequence[int]) -> Iterator[Entry]:
    peer = PEERS[name]
    for level, setting in enumerate(peer.settings, 1):
        if level in levels or len(peer.settings) == 1:
            label = ", ".join(f"{key}={value}" for key, value in setting.items()) or "default"
            yield Entry(name, peer.task, label, partial(peer.prepare, **setting))
