"""A progress bar over the stages of UMAP, which run on the device."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
from tqdm.auto import tqdm

_REFRESH_SECONDS = 0.05
_FORMAT = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}{postfix}]"

Stage = Callable[[str, Callable[[], Any]], Any]


@contextlib.contextmanager
def stages(count: int, shown: bool, options: dict[str, Any] | None) -> Iterator[Stage]:
    """Gives a function that runs one stage, by name. A kernel cannot report from inside."""
    if not shown:
        yield lambda _, run: run()
        return
    with tqdm(**{"total": count, "desc": "UMAP", "bar_format": _FORMAT} | (options or {})) as bar:

        def stage(name: str, run: Callable[[], Any]) -> Any:
            bar.set_postfix_str(name)
            result = run()
            pending: list[Any] = [x for x in jax.tree.leaves(result) if isinstance(x, jax.Array)]
            while not all(x.is_ready() for x in pending):
                time.sleep(_REFRESH_SECONDS)
                bar.update(0)
            bar.update()
            return result

        yield stage
