"""scanpy's two ways to give a seed."""

from typing import Any

import numpy as np

from jaxops._core.checks import Checks

_SEEDS = 2**32


def draw_seed(check: Checks, random_state: Any, rng: Any) -> int:
    source = random_state if rng is None else np.random.default_rng(rng)
    if isinstance(source, np.random.Generator):
        return int(source.integers(_SEEDS))
    if source is None or isinstance(source, np.random.RandomState):
        return int((source or np.random).randint(_SEEDS, dtype=np.uint32))
    return check.integer("random_state", source, 0, _SEEDS - 1)
