"""The floating dtypes that kernels compute on."""

from collections.abc import Iterable
from typing import Any

import numpy as np

_COVERED = {
    "cpu": ("float16", "bfloat16", "float32", "float64"),
    "cuda": ("float16", "bfloat16", "float32"),
}


def wide_dtype(*dtypes: Any) -> np.dtype[Any]:
    """What operands of these dtypes are computed in."""
    return np.dtype(np.float64 if np.float64 in dtypes else np.float32)


def uncovered(platform: str, arrays: Iterable[Any]) -> str | None:
    """Why the platform's kernels do not take these arrays, if they do not."""
    for x in arrays:
        if x.dtype.name not in _COVERED[platform]:
            covered = ", ".join(_COVERED[platform])
            return f"{platform.upper()} kernels for {covered} only, got {x.dtype}"
    return None
