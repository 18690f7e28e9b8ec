"""Reads and tokenises distinct lines of Python source on all cores.

Each worker process imports this module, so it must not import JAX.
"""

import functools
import itertools
import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from pathlib import Path
from typing import Any

import numpy as np

TOKENS = 24
LENGTHS = range(13, 120)
FILES_IN_TASK = 64
TASKS_AHEAD = 32


def _files(root: Path) -> Iterator[str]:
    for folder, folders, names in os.walk(root):
        folders[:] = sorted(name for name in folders if name != "__pycache__")
        yield from (os.path.join(folder, name) for name in sorted(names) if name.endswith(".py"))


def _read(paths: list[str]) -> list[str]:
    text = "\n".join(Path(path).read_text("utf-8", "ignore") for path in paths)
    return [
        line for line in dict.fromkeys(map(str.strip, text.split("\n"))) if len(line) in LENGTHS
    ]


def distinct(pool: Executor, root: Path) -> Iterator[str]:
    """The lines under ``root`` in a fixed order. It reads only a little ahead of the caller."""
    files = _files(root)
    batches = iter(lambda: list(itertools.islice(files, FILES_IN_TASK)), [])
    tasks = (pool.submit(_read, batch) for batch in batches)
    pending: deque[Future[list[str]]] = deque(itertools.islice(tasks, TASKS_AHEAD))
    seen: set[str] = set()
    while pending:
        pending.extend(itertools.islice(tasks, 1))
        fresh = [line for line in pending.popleft().result() if line not in seen]
        seen.update(fresh)
        yield from fresh


@functools.cache
def _tokenizer(file: Path) -> Any:
    # The pool already has a process for each core.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(file))
    tokenizer.enable_truncation(TOKENS)
    tokenizer.enable_padding(length=TOKENS)
    return tokenizer


def tokenize(file: Path, lines: list[str]) -> np.ndarray[Any, Any]:
    """Returns ``TOKENS`` ids for each line, padded with zeros."""
    return np.array([line.ids for line in _tokenizer(file).encode_batch_fast(lines)], np.int32)
