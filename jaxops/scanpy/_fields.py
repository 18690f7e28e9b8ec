"""Where scanpy keeps a graph and the representation behind it."""

from typing import Any

import numpy as np
import scanpy

from jaxops._core.checks import Checks


def check_adata(check: Checks, adata: Any) -> None:
    # MuData and the like serve as well as AnnData.
    if not all(hasattr(adata, name) for name in ("obsm", "obsp", "uns")):
        raise check.type_error(
            f"adata must be an AnnData, got {type(adata).__name__}; wrap it in scanpy.AnnData"
        )


def graph_keys(key_added: str | None) -> dict[str, str]:
    """The entries of ``uns[key_added]`` that name the graph's matrices in ``obsp``."""
    prefix = "" if key_added is None else f"{key_added}_"
    return {f"{name}_key": prefix + name for name in ("connectivities", "distances")}


def stored_graph(check: Checks, adata: Any, key: str) -> tuple[str, dict[str, Any]]:
    """The key of the weights in ``obsp``, and the parameters of their search."""
    if key not in adata.uns:
        raise check.value_error(f"adata has no uns[{key!r}]; run jaxops.scanpy.neighbors first")
    entry = graph_keys(None if key == "neighbors" else key) | dict(adata.uns[key])
    if (name := entry["connectivities_key"]) not in adata.obsp:
        raise check.value_error(f"adata has no obsp[{name!r}]; run jaxops.scanpy.neighbors again")
    # Old files hold each parameter as an array of one element.
    return name, {
        parameter: x.item() if isinstance(x, np.ndarray) and x.size == 1 else x
        for parameter, x in adata.uns[key].get("params", {}).items()
    }


def representation_key(adata: Any, use_rep: str | None, n_pcs: int | None) -> str | None:
    """The key of ``obsm`` that scanpy would search, which may be absent, or None for ``X``."""
    if use_rep is not None or n_pcs == 0:
        key = "X" if use_rep is None else use_rep
        return None if key == "X" and key not in adata.obsm else key
    if adata.n_vars <= scanpy.settings.N_PCS:
        return None
    # scanpy 2 drops the prefix.
    return "pca" if "pca" in adata.obsm and "X_pca" not in adata.obsm else "X_pca"


def read_representation(adata: Any, key: str | None, n_pcs: int | None) -> Any:
    """All of ``X``, up to ``n_pcs`` columns of ``obsm[key]``, or None if there is no such array."""
    if key in adata.obsm:
        rows = adata.obsm[key]
        return getattr(rows, "iloc", rows)[:, :n_pcs]
    if key is not None:
        return None
    rows = adata.X
    return rows.to_memory() if hasattr(rows, "to_memory") else rows
