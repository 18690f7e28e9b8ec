"""Aggregates a trace's calls by op, and formats the summary table."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxops._trace.calls import Call, StepRun

_NANOSECOND = 1e-9
_HAS_UPPER_BOUND_BYTES = {f"cached_attention{kind}" for kind in ("", "_scaled", "_read_only")}
"""Their bytes count the whole cache, because only the device knows the sequence lengths."""


class OpSummary(NamedTuple):
    """All calls of one op on one device."""

    name: str
    device: str
    calls: int
    seconds: float
    bytes: int
    waiting: float | None = None
    """For a fused kernel or step, the fraction of its tiles' time spent waiting for inputs."""
    steps: tuple["OpSummary", ...] = ()
    """The ops within a fused kernel. They overlap, so their times need not sum to the kernel's."""

    @property
    def bandwidth(self) -> float | None:
        """Bytes per second, or None if the calls were too short for the device's clock."""
        return self.bytes / self.seconds if self.seconds else None


def summarize(calls: Iterable[Call]) -> tuple[OpSummary, ...]:
    groups = defaultdict(list)
    for call in calls:
        groups[call.name, call.device].append(call)
    return _longest_first(_of_calls(*key, group) for key, group in groups.items())


def _of_calls(name: str, device: str, calls: Sequence[Call]) -> OpSummary:
    steps = [step for call in calls for step in call.steps]
    groups = defaultdict(list)
    for step in steps:
        groups[step.name].append(step)
    within = (_total(key, device, group, group) for key, group in groups.items())
    return _total(name, device, calls, steps)._replace(steps=_longest_first(within))


def _total(
    name: str, device: str, runs: Sequence[Call | StepRun], steps: Sequence[StepRun]
) -> OpSummary:
    seconds = sum(run.end - run.start for run in runs) * _NANOSECOND
    waited, occupied = (
        sum(int((step.tiles[until] - step.tiles["wait_start"]).sum()) for step in steps)
        for until in ("work_start", "end")
    )
    size = sum(run.bytes for run in runs)
    return OpSummary(
        name, device, len(runs), seconds, size, waited / occupied if occupied else None
    )


def _longest_first(ops: Iterable[OpSummary]) -> tuple[OpSummary, ...]:
    return tuple(sorted(ops, key=lambda op: -op.seconds))


def table(ops: Sequence[OpSummary]) -> str:
    rows = [("op", "device", "calls", "total ms", "us a call", "GB/s", "waiting")]
    for op in ops:
        rows += [_row(op, ""), *(_row(step, "  ") for step in op.steps)]
    if not any(op.steps for op in ops):
        rows = [(*row[:-1], "") for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join(
            cell.ljust(width) if i < 2 else cell.rjust(width)
            for i, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    )
    return "\n".join(line.rstrip() for line in lines)


def _row(op: OpSummary, indent: str) -> tuple[str, str, str, str, str, str, str]:
    bound = "<=" if any(part.name in _HAS_UPPER_BOUND_BYTES for part in (op, *op.steps)) else ""
    return (
        indent + op.name,
        op.device,
        str(op.calls),
        f"{op.seconds * 1e3:.3f}",
        f"{op.seconds * 1e6 / op.calls:.1f}",
        "-" if op.bandwidth is None else f"{bound}{op.bandwidth / 1e9:.2f}",
        "" if op.waiting is None else f"{op.waiting:.0%}",
    )
