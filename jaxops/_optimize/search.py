"""Times a program's candidates: all rewrites at once, and then one change to the best at a time."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from jax import Array

from jaxops._jaxprs import equations
from jaxops._optimize.agreement import disagreement
from jaxops._optimize.place import Place
from jaxops._optimize.precision import at_highest_precision
from jaxops._optimize.program import ORIGINAL, TILINGS, Choice, Program
from jaxops._optimize.timing import Runnable

_NOISE = 0.03
"""A candidate must be faster by this share to take the lead."""


class Trial(NamedTuple):
    choice: Choice
    seconds: float | None
    fault: str | None = None
    """Why it cannot win."""


class Outcome(NamedTuple):
    trials: list[Trial]
    winner: int
    is_complete: bool
    """Otherwise the time ran out."""

    @property
    def choice(self) -> Choice:
        return self.trials[self.winner].choice


class Search:
    def __init__(self, program: Program, arrays: Sequence[Any]) -> None:
        self._program, self._arrays = program, arrays
        self._trials: list[Trial] = []
        self._winner = 0
        self._original: Runnable | None = None
        self._references: dict[frozenset[str], tuple[list[Array], list[Array]]] = {}

    def run(self, seconds: float, on_trial: Callable[[Trial], None]) -> Outcome:
        """Starts no candidate after that time."""
        deadline, is_complete = time.monotonic() + seconds, True
        for choice in self._candidates():
            if self._has_tried(choice):
                continue
            if time.monotonic() >= deadline and self._trials:
                is_complete = False
                break
            if trial := self._try(choice):
                self._trials.append(trial)
                on_trial(trial)
                if not trial.fault and self._leads(trial.seconds):
                    self._winner = len(self._trials) - 1
        self._confirm()
        return Outcome(self._trials, self._winner, is_complete)

    def _candidates(self) -> Iterator[Choice]:
        program = self._program
        yield ORIGINAL
        yield program.all_at_once(fused=False)
        for tiling in TILINGS if self._can_fuse() else ():
            yield program.all_at_once(fused=True)._replace(tiling=tiling)
            if self._best.choice.tiling is None:
                break
        for kind in program.kinds:
            for name in [*program.ways(kind, fused=bool(self._best.choice.tiling)), None]:
                ways = {**self._best.choice.ways, kind: name}
                yield self._best.choice._replace(ways={key: x for key, x in ways.items() if x})

    def _can_fuse(self) -> bool:
        """To find out takes a rewrite. If that fails, the trial will say why."""
        try:
            return self._program.can_fuse
        except Exception:
            return True

    @property
    def _best(self) -> Trial:
        return self._trials[self._winner]

    def _has_tried(self, choice: Choice) -> bool:
        return any(x.choice == choice for x in self._trials)

    def _leads(self, seconds: float | None) -> bool:
        best = self._best.seconds if self._trials else None
        return seconds is not None and seconds < (1 - _NOISE) * (best or math.inf)

    def _try(self, choice: Choice) -> Trial | None:
        """None if it comes to the same as an earlier one."""
        seconds = None
        try:
            jaxpr, places = self._program.rewritten(choice)
            used = {x.kind for x in places}
            choice = choice._replace(ways={k: x for k, x in choice.ways.items() if k in used})
            if self._has_tried(choice):
                return None
            runnable = Runnable(jaxpr, self._arrays, self._program.donated)
            runnable.results()
            seconds = runnable.seconds()
            if choice == ORIGINAL:
                self._original = runnable
            elif self._leads(seconds):
                return Trial(choice, seconds, self._check(runnable, jaxpr, places, choice))
            return Trial(choice, seconds)
        # Running out of memory, and each library's refusal, has an error type of its own.
        except Exception as error:
            return Trial(choice, seconds, _reason(error))

    def _check(
        self, runnable: Runnable, jaxpr: Any, places: Sequence[Place], choice: Choice
    ) -> str | None:
        in_blocks = self._original is None
        kinds = frozenset(x.kind for x in places if in_blocks or x.site.referee)
        if kinds not in self._references:
            self._references = {kinds: self._reference_and_original(kinds, in_blocks)}
        rounded = [x for x in places if not x.site.is_exact]
        dtypes = [y.term.dtype for x in rounded for y in (*x.site.operands, *x.site.results) if y]
        if choice.tiling:
            ours = (x for x in equations(jaxpr) if x.primitive.name.startswith("jaxops_"))
            dtypes += [y.aval.dtype for x in ours for y in x.outvars]
        return disagreement(
            runnable.results(),
            *self._references[kinds],
            dtypes=dtypes,
            may_swap=self._program.selects and bool(rounded or choice.tiling),
        )

    def _reference_and_original(
        self, kinds: frozenset[str], in_blocks: bool
    ) -> tuple[list[Array], list[Array]]:
        """They differ only in their precision outside those kinds of places."""
        jaxpr = self._program.refereed(kinds, in_blocks=in_blocks)
        precise = at_highest_precision(jaxpr)
        usual = Runnable(jaxpr, self._arrays, ()) if kinds or not self._original else self._original
        original = usual.results()
        is_same = str(precise) == str(jaxpr)
        return original if is_same else Runnable(precise, self._arrays, ()).results(), original

    def _confirm(self) -> None:
        """The original was timed first, perhaps before the device had reached its full speed."""
        first, best = self._trials[0], self._best.seconds
        if self._winner and self._original and first.seconds and best and first.seconds < 2 * best:
            again = min(first.seconds, self._original.seconds())
            self._trials[0] = first._replace(seconds=again)
            if best >= (1 - _NOISE) * again:
                self._winner = 0


def _reason(error: Exception) -> str:
    text = str(error).strip() or type(error).__name__
    is_full = "RESOURCE_EXHAUSTED" in text or "out of memory" in text.lower()
    return "out of memory" if is_full else f"failed: {text.splitlines()[0][:200]}"
