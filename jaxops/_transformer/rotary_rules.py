"""How ``optimize`` finds ``rope`` in plain JAX."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._patterns.algebra import Call, Found, OneOf, Operand, Pattern
from jaxops._patterns.indexing import Halves, Part
from jaxops._patterns.indices import Group, atoms, shared, size_of, without
from jaxops._patterns.rules import Site, Way, rule, widest
from jaxops._patterns.terms import Layout, Term
from jaxops._transformer.rotary import rope

Angles = tuple[Group, Sequence[Layout], Callable[..., tuple[Any, Any]]]
"""The tokens, some operands, and what makes positions and frequencies of those."""

_FIRST, _SECOND = (Part(x, Operand("x"), to="part", over="dims") for x in ("first", "second"))
_POSITIONS, _RATES = Operand("positions"), Operand("rates")
_ANGLES = OneOf("rate", frequency=_POSITIONS * _RATES, period=_POSITIONS / _RATES)


def _twice(pattern: Pattern) -> Pattern:
    return Halves("side", pattern, pattern) | pattern


_COS, _SIN = (
    OneOf("angles", computed=_twice(Call(x, _twice(_ANGLES))), stored=_twice(Operand(x)))
    for x in ("cos", "sin")
)
_BY_HALVES = Halves("side", _FIRST * _COS - _SECOND * _SIN, _SECOND * _COS + _FIRST * _SIN)
_AS_A_WHOLE = Halves("side", -_SECOND, _FIRST) * _SIN + Operand("whole") * _COS


@rule(_BY_HALVES | _AS_A_WHOLE)
def rotation(root: Term, found: Found) -> Site | None:
    x, side, dims = found["x"], atoms(found["side"]), atoms(found["dims"])
    if (pairing := _pairing(x, found)) is None:
        return None
    pairs, interleaved = pairing
    head = atoms(pairs, side) if interleaved else atoms(side, pairs)
    source = dims if found["part"] else shared(x.indices, atoms(pairs, dims))
    angles = (_computed if found["angles"] == "computed" else _stored)(found, pairs)
    if angles is None or shared(angles[0], head) or shared(x.indices, side):
        return None
    tokens, operands, get_angles = angles
    heads = without(root.indices, tokens, head)
    if without(x.indices, tokens, heads, source) or without(atoms(tokens, heads), x.indices):
        return None
    if whole := found.get("whole"):
        at = x.indices.index(source[0])
        renamed = *x.indices[:at], *head, *x.indices[at + len(source) :]
        if whole.var is not x.var or whole.indices != renamed:
            return None
    dtype = widest(root, x)

    def run(x: Array, *operands: Array) -> Sequence[Array]:
        (positions, frequencies), x = get_angles(*operands), x[..., : size_of(head)].astype(dtype)
        options: Any = {"interleaved": interleaved, "implementation": "native"}
        return [rope(x, positions, frequencies=frequencies, **options)]

    operands = [x.by(tokens, heads, source), *operands]
    return Site("rope", operands, [root.by(tokens, heads, head)], {"native": Way(run)})


def _pairing(x: Term, found: Found) -> tuple[Group, bool] | None:
    """The indices of the pairs, and whether the two of a pair are neighbours."""
    parts, count = (found["first"], found["second"]), len(found["first"])
    if count > 1:
        interleaved = parts == (range(0, 2 * count, 2), range(1, 2 * count, 2))
        halved = parts == (range(count), range(count, 2 * count))
        return (atoms(found["part"]), interleaved) if interleaved or halved else None
    # The head was reshaped, and has an axis of two.
    if parts != (range(1), range(1, 2)) or size_of(found["dims"]) != 2:
        return None
    last = x.indices[-2:]
    pairs = without(last, found["dims"])
    return (pairs, pairs == last[:1]) if len(pairs) == 1 and len(last) == 2 else None


def _computed(found: Found, pairs: Group) -> Angles | None:
    positions, rates = found["positions"], found["rates"]
    if rates.indices != pairs:
        return None
    layouts = positions.by(positions.indices), rates.by(pairs)
    is_period = found["rate"] == "period"
    return positions.indices, layouts, lambda at, rates: (at, 1 / rates if is_period else rates)


def _stored(found: Found, pairs: Group) -> Angles | None:
    """Constant tables, if they are those of the positions 0, 1, 2 and so on."""
    tables, tokens = (found["cos"], found["sin"]), without(found["cos"].indices, pairs)
    if not tokens or any(not x.is_constant or without(x.indices, tokens, pairs) for x in tables):
        return None
    cos, sin = (x.by(tokens, pairs).evaluate(jnp.asarray).astype(float) for x in tables)
    positions = np.arange(len(cos), dtype=np.int32)
    frequencies = np.unwrap(np.arctan2(sin, cos), axis=0)[-1] / positions[-1]
    angles = positions[:, None] * frequencies
    error = np.hypot(cos - np.cos(angles), sin - np.sin(angles))
    # A table was rounded, and so were its angles.
    slack = 2 * jnp.finfo(tables[0].dtype).eps + 4 * np.finfo(np.float32).eps * abs(angles)
    return (tokens, [], lambda: (positions, frequencies)) if np.all(error <= slack) else None
