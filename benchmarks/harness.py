"""Checks, times and reports the contenders for one workload.

A contender is one implementation: jaxops, or a baseline (a "peer") to compare it with.
"""

import functools
import importlib.util
import os
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

TIMING_SECONDS = 0.5
MAX_SAMPLES = 9
# A sample queues calls for this fraction of the time budget, to amortize the synchronization.
SAMPLE_FRACTION = 0.08


class Contender(NamedTuple):
    name: str
    run: Callable[[], Any]
    share: float = 1.0
    """The fraction or multiple of the workload that ``run`` does. Its time is divided by this."""
    judge: Callable[[Any], tuple[bool, str]] | None = None
    """Replaces the workload's, for a baseline that computes something else."""


class Workload(NamedTuple):
    contenders: Iterable[Contender]
    """jaxops comes first."""
    judge: Callable[[Any], tuple[bool, str]]
    """Returns whether a result is correct, and a description of it."""
    floor: float | None = None
    """A roofline estimate of the best possible time, in seconds."""
    note: str = ""


def jitted(name: str, function: Callable[..., Any], *operands: Any) -> Contender:
    return Contender(name, functools.partial(jax.jit(function), *operands))


def moving(contenders: Iterable[Contender], expected: ArrayLike, min_bytes: float) -> Workload:
    """A workload that only moves data. The first array of a result must equal ``expected``."""

    def judge(result: Any) -> tuple[bool, str]:
        first = jax.tree.leaves(result)[0]
        first = first.cpu() if _is_torch(first) else first
        right = np.array_equal(np.ravel(first), np.ravel(expected))
        return right, "as NumPy" if right else "not as NumPy"

    return Workload(contenders, judge, min_bytes / bytes_per_second())


@jax.jit
def _relative_error(found: Array, exact: Array) -> Array:
    return jnp.linalg.vector_norm(found - exact) / jnp.linalg.vector_norm(exact)


def relative_errors(
    found: Iterable[Array], exact: Iterable[Array], tolerance: float
) -> tuple[bool, str]:
    """Compares arrays on the device, for results that are too large to compare on the host."""
    worst = np.max([_relative_error(x, y) for x, y in zip(found, exact, strict=True)])
    return bool(worst <= tolerance), f"error {worst:.1e}"


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def cores() -> int:
    """The number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def gpu_torch() -> Any:
    """PyTorch, if it is installed and shares the GPU with JAX."""
    if not (on_gpu() and installed("torch")):
        return None
    import torch

    return torch if torch.cuda.is_available() else None


def _is_torch(array: Any) -> bool:
    return type(array).__module__ == "torch"


def finish(result: Any) -> Any:
    if any(map(_is_torch, jax.tree.leaves(result))):
        gpu_torch().cuda.synchronize()
    return jax.block_until_ready(result)


def seconds(run: Callable[[], Any], budget: float = TIMING_SECONDS) -> float:
    """The median time of a warm call, from about ``budget`` seconds of calls."""

    def sample(calls: int) -> float:
        started = time.perf_counter()
        for _ in range(calls - 1):
            run()
        finish(run())
        return (time.perf_counter() - started) / calls

    once = sample(1)
    if once > budget:
        return once
    # A single call is dominated by synchronization or deferred clean-up, so measure again.
    calls, each = 1, sample(1)
    while calls * each < SAMPLE_FRACTION * budget:
        calls *= 2
        each = sample(calls)
    samples = min(max(int(budget / (each * calls)), 1), MAX_SAMPLES)
    return statistics.median(sample(calls) for _ in range(samples))


def _warm_seconds(function: Callable[..., Any], x: Any) -> float:
    run = jitted("", function, x).run
    finish(run())
    return seconds(run)


@functools.cache
def bytes_per_second() -> float:
    x = jnp.ones(1 << (28 if on_gpu() else 26), jnp.float32)
    # On a CPU, time a read: a copy would mostly measure the page faults of its result.
    if not on_gpu():
        return x.nbytes / _warm_seconds(lambda x: x.reshape(-1, 1024) @ x[:1024], x)
    return 2 * x.nbytes / _warm_seconds(lambda x: x + 1, x)


@functools.cache
def flops_per_second() -> float:
    """The throughput of XLA's matmul, in float16 on a GPU, and in float32 on a CPU."""
    size, dtype = (8192, jnp.float16) if on_gpu() else (2048, jnp.float32)
    x = jax.random.normal(jax.random.key(0), (size, size), dtype)
    return 2 * size**3 / _warm_seconds(lambda x: x @ x.T, x)


def report(name: str, workload: Workload, skipped: Iterable[str]) -> bool:
    """Prints a line for each contender. Stops and returns False if jaxops is wrong."""
    print(f"\n{name}" + (f"  ({workload.note})" if workload.note else ""))
    ours = None
    for contender in workload.contenders:
        if ours is not None and any(word in contender.name.lower() for word in skipped):
            continue
        started = time.perf_counter()
        try:
            result = finish(contender.run())
        except Exception as error:
            if ours is None:
                raise
            print(f"  {contender.name:<20} failed: {(str(error) or repr(error)).splitlines()[0]}")
            continue
        first_call = time.perf_counter() - started
        right, verdict = (contender.judge or workload.judge)(result)
        if ours is None and not right:
            print(f"  {contender.name}: WRONG, {verdict}")
            return False
        taken = seconds(contender.run) / contender.share
        ours = ours or taken
        if contender.share < 1:
            verdict += f"; scaled from {contender.share:.1%} of the queries"
        _print_line(contender.name, taken, ours, f"{verdict}; first call {first_call:.1f} s")
    if workload.floor is not None and ours is not None:
        _print_line("floor", workload.floor, ours, "")
    return True


def _print_line(name: str, taken: float, ours: float, remark: str) -> None:
    print(
        f"  {name:<20}{taken * 1e3:>12.4f} ms{taken / ours:>8.2f}x  {remark}".rstrip(), flush=True
    )
