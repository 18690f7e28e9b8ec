"""``init="auto"``: lays out a hierarchy of coarse graphs, each from the one above it."""

from jax import Array

from jaxops._core.primitive import Implementation
from jaxops._ops.umap.coarsening import coarsen
from jaxops._ops.umap.graph import FuzzyGraph
from jaxops._ops.umap.layout import LayoutSettings, optimize_layout, repulsion_scale, steps_in_epoch
from jaxops._ops.umap.mds import mds

# Enough to trace the shape of the data, and few enough to handle all their pairs.
_COARSEST_VERTICES = 128
# The coarse layouts work in a unit in which a is 1, with the default b. Their steps are short, so
# that they mend a level's detail and keep the arrangement that it was given.
_SETTINGS = LayoutSettings(
    epochs=100, negative_samples=5, a=1.0, b=0.9, learning_rate=0.4, repulsion=1.0
)
_STEPS = 7
# A coarse graph lacks the edges inside its aggregates, so each one that is left pulls too hard.
_REPULSION_SCALE = 3.0
_MIN_RADIUS = 7.4
_CURVE_SCALE = 0.3


def multilevel_init(
    graph: FuzzyGraph,
    features: Array,
    count: Array,
    seed: Array,
    n_neighbors: int,
    dims: int,
    implementation: Implementation,
) -> Array:
    """Float32 positions, in units of ``LayoutSettings.length``."""
    levels, graph, features = coarsen(graph, features, count, _COARSEST_VERTICES, implementation)
    (positions,) = mds(
        *(*graph, features, count, seed),
        dims=dims,
        mean_degree=float(steps_in_epoch(n_neighbors)),
        min_radius=_MIN_RADIUS,
        curve_scale=_CURVE_SCALE,
        implementation=implementation,
    )
    scale = _REPULSION_SCALE * repulsion_scale(count)
    for level in reversed(levels):
        # An aggregate without edges is a whole component, and must make room like any other.
        positions = optimize_layout(
            graph,
            positions,
            count,
            scale,
            seed,
            _STEPS,
            _SETTINGS,
            implementation,
            moves_isolated=True,
        )
        positions, graph = level.interpolate(positions, seed, implementation), level.graph
    return positions
