"""The parameters of ``umap.UMAP``, in its order and with its defaults."""

import dataclasses
from typing import Any

from jaxops.sklearn._estimator import Estimator, only


@dataclasses.dataclass(eq=False, repr=False)
class UmapParameters(Estimator):
    n_neighbors: int = 15
    n_components: int = 2
    metric: str = "euclidean"
    metric_kwds: dict[str, Any] | None = None
    output_metric: str = only("euclidean")
    output_metric_kwds: dict[str, Any] | None = only(None, {})
    n_epochs: int | None = None
    learning_rate: float = 1.0
    init: Any = "auto"
    min_dist: float = 0.1
    spread: float = 1.0
    low_memory: bool = only(True)
    n_jobs: int | None = only(-1, None)
    set_op_mix_ratio: float = only(1.0)
    local_connectivity: float = only(1.0)
    repulsion_strength: float = 1.0
    negative_sample_rate: int = 5
    transform_queue_size: float = only(4.0)
    a: float | None = None
    b: float | None = None
    random_state: Any = None
    angular_rp_forest: bool = only(False)
    target_n_neighbors: int = only(-1)
    target_metric: str = only("categorical")
    target_metric_kwds: dict[str, Any] | None = only(None, {})
    target_weight: float = 0.5
    transform_seed: Any = 42
    transform_mode: str = only("embedding")
    force_approximation_algorithm: bool = only(False)
    verbose: bool = False
    tqdm_kwds: dict[str, Any] | None = None
    unique: bool = only(False)
    densmap: bool = only(False)
    dens_lambda: float = only(2.0)
    dens_frac: float = only(0.3)
    dens_var_shift: float = only(0.1)
    output_dens: bool = only(False)
    disconnection_distance: float | None = only(None)
    precomputed_knn: Any = (None, None, None)
    compatibility_layout: bool | None = only(None)
    optimizer: str | None = only(None)
    negative_selection_range: Any = only("auto")
    negative_sample_scale: float | None = only(None)
    exclude_graph_neighbors: bool = only(False)
    negative_sample_scale_adaptation_samples: int = only(128)
    recursive_coarsening_ratio: int = only(4)
    nearest_neighbor_backend: str = only("auto")
    coarse_layout_weights: str = only("transition")
    coarsen_on_layout_weights: bool = only(True)
    init_rescale: str = only("balance")
    init_scale_factor: float = only(1.0)
    recursive_init_kwds: dict[str, Any] | None = only(None, {})
    umato: bool = only(False)
    umato_n_hubs: int | None = only(None)
    umato_global_epochs: int | None = only(None)
