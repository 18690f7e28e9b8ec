"""What each library offers to the benchmark."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

Task = Literal["graph", "umap"]


class Call(NamedTuple):
    """A call that is compiled or warmed up, with its data in place."""

    run: Callable[[], Any]
    read: Callable[[Any], Any] = lambda result: result
    """Takes the indices or the embedding from the result. It is not timed."""
    scratch_bytes: int | None = None


class Entry(NamedTuple):
    library: str
    task: Task
    setting: str
    prepare: Callable[[Any], Call]
    recall_target: float | None = None
    """What jaxops promises of a graph. Its distances are then checked too."""
