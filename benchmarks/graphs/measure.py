"""Times one entry on one set, and judges its result."""

import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks import harness
from benchmarks.graphs import scores
from benchmarks.graphs.entries import Entry
from benchmarks.graphs.results import Result

# A call that takes longer runs only once. What is left to warm up is a small part of it.
SLOW_SECONDS = 3
# The recall of the sampled rows may differ from that of all rows by about this much.
SAMPLING_ERROR = 0.005

Verdict = tuple[dict[str, float], str | None]


def device_name() -> str:
    return jax.devices()[0].device_kind if harness.on_gpu() else f"CPU, {harness.cores()} cores"


def _judge_graph(truth: scores.Truth, graph: Any, target: float | None) -> Verdict:
    if target is None:
        return {"recall": truth.recall(graph[truth.sample])}, None
    distances, indices = (np.asarray(part[truth.sample]) for part in graph)
    recall, fault = truth.recall(indices), truth.fault(indices, distances)
    if recall < (1 if target == 1 else target - SAMPLING_ERROR):
        fault = fault or "the recall is below its target"
    return {"recall": recall}, fault


def _judge_embedding(x: Any, embedding: Any) -> Verdict:
    if not np.isfinite(embedding).all():
        return {}, "the embedding is not finite"
    return scores.of_embedding(x, embedding), None


def _run(entry: Entry, x: Any, truth: Callable[[], scores.Truth]) -> tuple[float, Verdict]:
    call = entry.prepare(x)
    started = time.perf_counter()
    result = harness.finish(call.run())
    seconds = time.perf_counter() - started
    if entry.task == "graph":
        found, fault = _judge_graph(truth(), call.read(result), entry.recall_target)
    else:
        found, fault = _judge_embedding(x, np.asarray(call.read(result)))
    del result
    if call.scratch_bytes is not None:
        found["scratch_bytes_a_row"] = round(call.scratch_bytes / len(x))
    return harness.seconds(call.run) if seconds < SLOW_SECONDS else seconds, (found, fault)


def measure(entry: Entry, name: str, x: Any, truth: Callable[[], scores.Truth]) -> Result:
    key = device_name(), name, entry.task, entry.library, entry.setting
    try:
        seconds, verdict = _run(entry, x, truth)
    # Libraries raise all kinds of errors, and none should cost the rest of a long run.
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        return Result(*key, None, {}, f"{type(error).__name__}: {first_line}")
    return Result(*key, seconds, *verdict)
