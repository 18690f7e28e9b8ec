"""Every op on random shapes, dtypes and values, against NumPy.

JAXOPS_SWEEP_SEEDS is the number of seeds for each op, or a range such as 100:200.
"""

import os

import jax
import pytest

from tests.support.hostile import (
    aimed,
    attention,
    caches,
    clusters,
    embeddings,
    graphs,
    masks,
    neighbors,
    rows,
)
from tests.support.hostile.draws import Draw
from tests.support.hostile.problems import run

pytestmark = pytest.mark.optimized

SEEDS = range(*map(int, os.environ.get("JAXOPS_SWEEP_SEEDS", "2").split(":")))
# The instruction set does not affect XLA, so a run that selects one checks only the kernels.
WITH_XLA = "JAXOPS_CPU_ISA" not in os.environ
WITH_HOPPER_KERNELS = [
    neighbors.knn,
    attention.dot_product_attention,
    caches.cached_attention,
    caches.paged_attention,
    caches.cache_options,
]
OTHERS = [
    *[neighbors.top_k, neighbors.pairwise_distances, neighbors.farthest_points],
    *[neighbors.radius_neighbors, neighbors.knn_in_a_box],
    *[embeddings.fuzzy_graph, embeddings.umap_transform, graphs.leiden, clusters.kmeans],
    *[masks.masked_fill, masks.masked_count, masks.masked_prefix_sum, masks.masked_select],
    *[masks.masked_scatter, masks.flatnonzero, masks.nonzero, masks.slice_assign, masks.take],
    *[rows.rms_norm, rows.add_rms_norm, rows.swiglu, rows.rope, rows.linear, rows.quantize],
]


@pytest.fixture(autouse=True)
def _limit_compiled_programs(seed):
    """A long sweep would otherwise keep more programs than a process can map."""
    if seed % 8 == 6:
        jax.clear_caches()


def sweep(op, seed, device):
    run(op, Draw(op.__name__, seed, device.platform), with_xla=WITH_XLA)


@pytest.mark.each_instruction_set
@pytest.mark.parametrize("op", WITH_HOPPER_KERNELS)
@pytest.mark.parametrize("seed", SEEDS)
def test_on_each_gpu_architecture(any_gpu, op, seed):
    sweep(op, seed, any_gpu)


@pytest.mark.each_instruction_set
@pytest.mark.parametrize("op", OTHERS)
@pytest.mark.parametrize("seed", SEEDS)
def test_on_each_device(device, op, seed):
    sweep(op, seed, device)


# It takes as long to compile as all the others together.
@pytest.mark.each_instruction_set
@pytest.mark.parametrize("seed", [seed for seed in SEEDS if seed % 4 == 0])
def test_umap(device, seed):
    sweep(embeddings.umap, seed, device)


@pytest.mark.each_instruction_set
@pytest.mark.parametrize("name", aimed.PROBLEMS)
@pytest.mark.parametrize("seed", [seed for seed in SEEDS if seed % 2 == 0])
def test_aimed_problems(any_gpu, name, seed):
    problem, draw = aimed.PROBLEMS[name], Draw(name, seed, any_gpu.platform)
    if draw.on_gpu and problem.dtype == "float64" and name.startswith("attention"):
        pytest.skip("attention has no GPU kernels for float64")
    # A drawn vmap could change the method of a search.
    draw.x64, draw.batch = draw.x64 or problem.dtype == "float64", problem.batch
    # The GPU has other paths, so there only the results are checked.
    run(problem.make, draw, set() if draw.on_gpu else problem.paths, with_xla=False)
