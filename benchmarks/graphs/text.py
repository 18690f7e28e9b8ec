"""Embeds distinct lines of source code, which stand for the documents of topic modelling."""

import itertools
import multiprocessing
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from jax import Array

from benchmarks import harness
from benchmarks.graphs import minilm, source_lines
from examples.datasets import DataError


def embedded_lines(model: str, root: Path, rows: int) -> Iterator[Array]:
    """Reading, tokenising, compiling and encoding all overlap."""
    folder = minilm.locate(model)
    size = min(rows, 4000 if harness.on_gpu() else 250)
    # A fork of a process in which JAX runs can deadlock.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(harness.cores(), context) as pool, ThreadPoolExecutor(1) as thread:
        encoder = thread.submit(minilm.encoder, folder, (size, source_lines.TOKENS))
        lines = source_lines.distinct(pool, root)
        pending: deque[Future[Any]] = deque()

        def encode_next() -> Array:
            ids = pending.popleft().result()
            return encoder.result()(np.resize(ids, (size, source_lines.TOKENS)))[: len(ids)]

        for start in range(0, rows, size):
            block = list(itertools.islice(lines, min(size, rows - start)))
            if len(block) < min(size, rows - start):
                pool.shutdown(cancel_futures=True)
                raise DataError(
                    f"{root} has only {start + len(block):,} distinct lines of Python, not "
                    f"{rows:,}. Install more packages, or pass --code or --rows."
                )
            pending.append(pool.submit(source_lines.tokenize, folder / "tokenizer.json", block))
            # One block at a time, so that the pool never runs out of work.
            if encoder.done() and pending[0].done():
                yield encode_next()
        while pending:
            yield encode_next()
