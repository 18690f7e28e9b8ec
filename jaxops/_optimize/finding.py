"""Finds the sites of a jaxpr and of those within it, and puts chosen ways in their place."""

import collections
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import Var

from jaxops import _jaxprs, _top_k_rules
from jaxops._attention import cache_rules
from jaxops._attention import rules as attention_rules
from jaxops._knn import rules as knn_rules
from jaxops._masks import rules as mask_rules
from jaxops._optimize.place import Place
from jaxops._patterns.graph import VIEWS, Graph, merged
from jaxops._patterns.rules import Function, Site
from jaxops._patterns.terms import Term
from jaxops._transformer import rotary_rules
from jaxops._transformer import rules as row_rules

RULES = (
    knn_rules.search,
    _top_k_rules.selection,
    cache_rules.decode,
    attention_rules.attention,
    row_rules.norm,
    row_rules.gate,
    rotary_rules.rotation,
    row_rules.product,
    mask_rules.compress,
    mask_rules.compress_all,
    mask_rules.nonzero,
)
"""Where several match one expression, the first that is chosen counts."""

_SELECTIONS = frozenset({"approx_top_k", "argmax", "argmin", "jaxops_top_k", "sort", "top_k"})

Replace = Callable[[Place], Function | None]
"""Gives what computes a place's results from its variables, or None to leave it."""


class Scope:
    """A jaxpr, and the places in it. Its constants become equations."""

    def __init__(self, jaxpr: Any, within: tuple[str, ...] = ()) -> None:
        self._jaxpr = _jaxprs.holding_constants(jaxpr)
        self._eqns, self._results = merged(*_jaxprs.flattened(self._jaxpr))
        graph = Graph(self._eqns, _jaxprs.opened(jaxpr).debug_info)
        self._places: dict[int, list[Place]] = collections.defaultdict(list)
        self._inner: dict[int, Scope] = {}
        self.selects = False
        """Whether it ranks values outside a place that has a referee."""
        live, claimed = set(_jaxprs.variables(self._results)), set[Any]()
        for i, eqn in reversed(list(enumerate(self._eqns))):
            if not (eqn.effects or live.intersection(eqn.outvars)):
                continue
            if eqn.primitive.name in _jaxprs.RETRACED:
                for inner in _jaxprs.within(eqn):
                    self._inner[id(inner)] = Scope(inner, (*within, eqn.primitive.name))
                    self.selects |= self._inner[id(inner)].selects
            elif claimed.isdisjoint(eqn.outvars):
                places = (Place(site, within) for site in _sites(graph, eqn))
                self._places[i] = [x for x in places if _can_stand(x, claimed)]
            op = self._places[i][0].site.op if self._places[i] else eqn.primitive.name
            self.selects |= op in _SELECTIONS
            for place in self._places[i]:
                live.update(place.operands)
            claimed.update(x for place in self._places[i] for x in place.results)
            # What only a match reads is a part of it, and not to be matched again.
            if not self._places[i] and claimed.isdisjoint(eqn.outvars):
                live.update(_jaxprs.variables(eqn.invars))

    def places(self) -> Iterator[Place]:
        for i in sorted(self._places):
            yield from self._places[i]
        for scope in reversed(self._inner.values()):
            yield from scope.places()

    def rewritten(self, replace: Replace) -> Any:
        def inner(jaxpr: Any) -> Any:
            return self._inner[id(jaxpr)].rewritten(replace) if id(jaxpr) in self._inner else jaxpr

        eqns, replaced = [], set[Any]()
        for i, eqn in reversed(list(enumerate(self._eqns))):
            chosen = ((x, function) for x in self._places[i] if (function := replace(x)))
            if found := next(chosen, None):
                eqn = _splice(*found, eqn)
                replaced.update(eqn.outvars)
            elif replaced.intersection(eqn.outvars):
                eqn = eqn.replace(
                    outvars=[Var(x.aval) if x in replaced else x for x in eqn.outvars]
                )
            eqns.append(eqn if found else _jaxprs.with_inner(eqn, inner))
        return _jaxprs.with_flat_body(self._jaxpr, _in_order(eqns[::-1]), self._results)


def _sites(graph: Graph, eqn: Any) -> Iterator[Site]:
    if eqn.effects or eqn.primitive.name in VIEWS or not eqn.outvars:
        return
    root = eqn.outvars[0]
    if not _is_plain(root) or root.aval.weak_type or graph.is_constant(root):
        return
    for rule in RULES:
        try:
            site = rule.apply(Term.whole(graph, root))
        # A later JAX may give a primitive other parameters, and the program should still run.
        except Exception as error:
            message = f"jaxops.optimize skips a place, as its rule {rule.site.__name__} failed"
            warnings.warn(f"{message}: {error!r}", stacklevel=1)
        else:
            yield from [site] if site else []


def _can_stand(place: Place, claimed: set[Any]) -> bool:
    variables = [*place.operands, *place.results]
    if not all(map(_is_plain, variables)) or not claimed.isdisjoint(place.results):
        return False
    return len(place.results) == 1 or not place.graph.needs(place.operands, place.results)


def _is_plain(x: Any) -> bool:
    """A match is reshaped freely, which an array that is split by its type does not allow."""
    is_array = type(x.aval) is jax.core.ShapedArray
    return (
        is_array
        and all(isinstance(n, int) and n for n in x.aval.shape)
        and not any(x.aval.sharding.spec)
    )


def _splice(place: Place, function: Function, eqn: Any) -> Any:
    with eqn.ctx.manager:
        jaxpr = jax.make_jaxpr(function)(*(x.aval for x in place.operands))
    return _jaxprs.spliced(jaxpr, place.operands, place.results)


def _in_order(eqns: Sequence[Any]) -> list[Any]:
    """A place may make a variable later than its readers stand, so they are moved behind it."""
    waiting: dict[Any, list[Any]] = {x: [] for eqn in eqns for x in eqn.outvars}
    last_effect, ordered = None, []
    for eqn in eqns:
        needed = _jaxprs.variables(eqn.invars)
        made = list(eqn.outvars)
        if eqn.effects:
            needed, last_effect = [*needed, last_effect], object()
            waiting[last_effect] = []
            made.append(last_effect)
        pending = [(eqn, needed, made)]
        while pending:
            item = pending.pop()
            if missing := [x for x in item[1] if x in waiting]:
                waiting[missing[0]].append(item)
            else:
                ordered.append(item[0])
                pending += [later for x in item[2] for later in waiting.pop(x)][::-1]
    assert len(ordered) == len(eqns), "jaxops: two rewrites wait for each other"
    return ordered
