"""New row counts and settings reuse the estimators' programs, and give the functions' results."""

import itertools

import jax
import numpy as np
import pytest

import jaxops as jo
from jaxops._core import native
from jaxops._core.cancellation import COMPILER_OPTIONS
from jaxops._core.padding import capacity_for
from jaxops._ops.distances.metrics import Metric
from jaxops._ops.knn.local import RowCounts, Search, Self
from jaxops._ops.umap.layout import LayoutSettings, Schedule, Tuning, optimize_layout
from jaxops._ops.umap.placement import FixedPoints, place
from jaxops.sklearn import UMAP, NearestNeighbors, _device_rows, _programs
from tests.support.compare import assert_close, assert_same_bits

KEY = jax.random.key(3)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def test_padding_is_bounded_and_row_counts_share_few_sizes():
    counts = np.unique(np.geomspace(1, 2e9, 20_000).astype(int))
    capacities = np.array([capacity_for(int(rows)) for rows in counts])
    assert (capacities >= counts).all()
    assert (capacities < np.maximum(2 * counts, 33)).all()
    assert (capacities <= 1.25 * counts)[counts > 8192].all()
    assert len(set(capacities[counts <= 10**6])) < 40


def test_new_settings_and_row_counts_compile_nothing(device, compilations):
    x, labels = normal(500, 7), np.arange(500) % 3

    def use(rows, **settings):
        model = UMAP(**{"n_epochs": 6} | settings).fit(x[:rows], labels[:rows])
        return model.graph_.shape, model.transform(x[: rows // 20] + 1).shape

    use(500)
    assert compilations
    compilations.clear()
    assert use(499, min_dist=0.4, spread=2, n_epochs=9, random_state=5) == ((499, 499), (24, 2))
    use(257, learning_rate=0.5, negative_sample_rate=2, repulsion_strength=2, target_weight=0.9)
    use(300, a=1, b=1, n_epochs=0)
    assert not compilations


@pytest.mark.parametrize("method", ["transform", "kneighbors"])
def test_all_batch_sizes_up_to_1000_compile_few_programs(device, compilations, method):
    x = normal(1000, 3)
    fitted = (UMAP(n_epochs=3) if method == "transform" else NearestNeighbors()).fit(x[:100])
    compilations.clear()
    whole = getattr(fitted, method)(x)
    for rows in [*range(1, 40), *range(40, 1000, 37)]:
        expected = jax.tree.map(lambda part, rows=rows: part[:rows], whole)
        assert_same_bits(getattr(fitted, method)(x[:rows]), expected)
    assert 1 <= len(compilations) <= 7


def test_a_default_fit_leaves_xla_no_code_to_generate(device, monkeypatch):
    programs, measure = [], _programs._host_bytes
    monkeypatch.setattr(
        _programs, "_host_bytes", lambda *xs: programs.append(xs[0]) or measure(*xs)
    )
    _programs._program.cache_clear()
    UMAP(n_epochs=3).fit(normal(700, 20), np.arange(700) % 3)
    assert len(programs) == 2
    assert not any(" fusion(" in program.as_text() for program in programs)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((21, 3), {}),
        ((129, 40), {"metric": "cosine", "n_components": 3}),
        ((1100, 20), {"init": "pca"}),
        ((70, 5), {"init": "spectral"}),
        ((70, 5), {"init": "random", "n_components": 1}),
        ((20_001, 24), {"recall_target": 0.8}),
    ],
)
def test_padding_does_not_change_an_embedding(device, shape, options):
    is_approximate = "recall_target" in options
    x = normal(650_001, 48) if is_approximate and device.platform == "gpu" else normal(*shape)
    if is_approximate:
        x = np.sin(x[:, :5] @ normal(5, x.shape[1]) / 3)
        assert jo.estimate_recall(x, jo.knn(x, 14, **options)) < 1
    model = UMAP(n_epochs=7, random_state=3, **options).fit(x)
    assert model._rows.values.shape[0] > len(x)
    assert_same_bits(model.embedding_, jo.umap(x, KEY, n_epochs=7, **options))


@pytest.mark.parametrize("order", "CF")
@pytest.mark.each_instruction_set
def test_a_large_array_is_padded_as_it_is_copied(device, monkeypatch, order):
    monkeypatch.setattr(_device_rows, "SMALL_BYTES", 0)
    x = np.asarray(normal(9001, 130), order=order)
    padded = _device_rows.padded_copy(x)
    assert padded.devices() == {device}
    assert_same_bits(padded, np.pad(x, ((0, 10_240 - 9001), (0, 0))))


@pytest.mark.parametrize("platform", native.PLATFORMS)
def test_a_padded_search_has_the_scratch_of_every_size_that_it_serves(platform):
    if ("jaxops_knn", platform) not in native.TARGETS:
        pytest.skip("needs the CUDA build")

    def scratch(rows, queries, dims, k, recall, **padded):
        count = queries or rows
        operands = [("f", 4, (rows, dims)), ("f", 4, (queries, dims)) if queries else None, None]
        results = [("f", 4, (count, k)), ("i", 4, (count, k)), ("i", 4, (count,)), ("f", 4, ())]
        search = {"metric": 0, "self_rule": int(not queries), "recall_target": recall}
        return native.TARGETS["jaxops_knn", platform].scratch_bytes(
            operands, results, {"batch_rank": 0} | search | padded
        )

    rng = np.random.default_rng(0)
    for dims, k, recall in itertools.product((3, 12, 50, 784), (1, 14, 100), (1.0, 0.97, 0.999)):
        for rows, queries in np.exp(rng.uniform(3, 17, (12, 2))).astype(int).tolist():
            for asking, padded in ((0, {}), (queries, {"query_rows": 0})):
                sizes = capacity_for(rows), asking and capacity_for(asking)
                reserved = scratch(*sizes, dims, k, recall, data_rows=0, **padded)
                assert reserved >= scratch(rows, asking, dims, k, recall), (rows, asking, dims, k)


def with_deferred(function, *operands):
    with jax.enable_x64():
        operands = _programs.deferred(operands)
        return jax.jit(function).lower(*operands).compile(COMPILER_OPTIONS)(*operands)


@pytest.mark.parametrize("queries", [None, 9])
def test_a_search_skips_padding(device, implementation, queries):
    x, new = normal(64, 5), queries and normal(32, 5)
    search = Search(
        3, Metric.EUCLIDEAN, Self.COMPETES if queries else Self.LEFT_OUT, implementation
    )
    found = with_deferred(
        lambda x, new, counts: search.locally(x, new, None, counts=counts),
        *(x, new, RowCounts(40, queries)),
    )
    count, unpadded = queries or 40, queries and new[:queries]
    expected = jo.knn(x[:40], 3, queries=unpadded, implementation=implementation)
    assert_same_bits(found.indices[:count], expected.indices)
    assert (np.asarray(found.indices[count:]) == -1).all()
    assert np.isposinf(found.distances[count:]).all()


def test_the_references_take_deferred_settings(device):
    x, settings = normal(60, 2), LayoutSettings(3, 2, 1.5, 0.9, 1e-3, 1.0)
    neighbors, count, seed = jo.knn(x, 5), np.int32(60), np.uint32(0)
    graph = jo.fuzzy_graph(neighbors)

    def moves(implementation):
        def run(schedule, settings):
            fitted = optimize_layout(graph, x, x, count, seed, schedule, 4, implementation)
            placed = place(
                neighbors, 6, FixedPoints(x, None, count), seed, settings, implementation
            )
            return fitted - x, placed

        return with_deferred(run, Schedule.of(settings, Tuning(0.5, 0.3), 60), settings)

    assert_close(moves("xla"), moves("native"), 1e-3)
