"""The record of one measurement, and the JSON files that hold such records."""

import json
from pathlib import Path
from typing import NamedTuple


class Result(NamedTuple):
    device: str
    data: str
    task: str
    library: str
    setting: str
    seconds: float | None
    scores: dict[str, float]
    error: str | None = None

    @property
    def key(self) -> tuple[str, ...]:
        return self[:5]

    def __str__(self) -> str:
        taken = "" if self.seconds is None else f"{self.seconds:.3f} s"
        remarks = [f"{name} {round(value, 4):g}" for name, value in self.scores.items()]
        remarks += [f"FAILED: {self.error}"] if self.error else []
        return (
            f"{self.data:<10} {self.task:<6}{self.library:<12}{taken:>10}  "
            f"{', '.join(remarks)}  ({self.setting})"
        )


def read(path: Path) -> list[Result]:
    return [Result(**record) for record in json.loads(path.read_text())]


def add(path: Path, result: Result) -> None:
    """Keeps the file's other results, so that several runs can fill it."""
    kept = [old for old in (read(path) if path.exists() else []) if old.key != result.key]
    lines = ",\n".join(json.dumps(each._asdict()) for each in [*kept, result])
    partial = path.with_suffix(".partial")
    partial.write_text(f"[\n{lines}\n]\n")
    partial.replace(path)
