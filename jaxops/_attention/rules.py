"""How ``optimize`` finds softmax attention in plain JAX."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxops._attention.textbook import Band, Textbook
from jaxops._patterns.algebra import (
    Call,
    Found,
    Greatest,
    Number,
    OneOf,
    Operand,
    Sum,
    scaled,
    where,
)
from jaxops._patterns.blocks import Values, by_rows
from jaxops._patterns.indices import Group, atoms, shared, size_of, without
from jaxops._patterns.rules import Guard, Needs, Site, Way, rule, widest
from jaxops._patterns.terms import FLOATS, Layout, Term

_MILDEST_FILL = -9000.0
"""A milder one leaves a hidden key some weight, unless the scores are tiny."""

_PRODUCTS = Sum("dims", scaled("scale", Operand("query") * Operand("key")))
_CAPPED = OneOf("capped", no=_PRODUCTS, yes=scaled("softcap", Call("tanh", _PRODUCTS)))
_BIASED = OneOf("biased", no=_CAPPED, yes=_CAPPED + Operand("bias"))
_MASK, _FILL = Operand("mask"), Number("fill")
_SCORES = OneOf(
    "masked", no=_BIASED, shows=where(_MASK, _BIASED, _FILL), hides=where(_MASK, _FILL, _BIASED)
)
_TOP = Greatest("keys", _SCORES) | Call("max", Number(-math.inf), Greatest("keys", _SCORES))
_WEIGHTS = Call("exp", _SCORES - (_TOP | Call("stop_gradient", _TOP)))
_TOTAL, _VALUE = Sum("keys", _WEIGHTS), Operand("value")
ATTENTION = Sum("keys", _WEIGHTS / _TOTAL * _VALUE) | Sum("keys", _WEIGHTS * _VALUE) / _TOTAL


class Roles(NamedTuple):
    """What each index of a match is for."""

    batch: Group
    """In the key's order. They become rows or key heads."""
    askers: Group
    """Of the query alone. They become tokens or the heads of a group."""
    keys: Group
    dims: Group
    value_dims: Group

    @classmethod
    def of(cls, root: Term, found: Found) -> "Roles | None":
        query, key, value = found["query"], found["key"], found["value"]
        keys, dims = atoms(found["keys"]), shared(key.indices, found["dims"])
        batch = without(key.indices, keys, dims)
        askers = without(query.indices, batch, dims)
        value_dims = without(value.indices, batch, keys)
        pairs = [found[name].indices for name in ("bias", "mask") if name in found]
        is_right = (
            all(x.dtype.name in FLOATS for x in (query, key, value))
            and keys
            and not without(found["dims"], shared(dims, query.indices))
            and not without(keys, shared(key.indices, value.indices))
            and not without(batch, shared(query.indices, value.indices))
            and not shared(askers, atoms(keys, value_dims))
            and set(root.indices) == {*batch, *askers, *value_dims}
            and not without(atoms(*pairs), batch, askers, keys)
            and found.get("fill", -math.inf) <= _MILDEST_FILL
            and found["scale"] > 0 < found.get("softcap", 1)
        )
        return cls(batch, askers, keys, dims, value_dims) if is_right else None

    def rows_as_stored(self, key: Term) -> Group:
        return shared(key.indices[: key.indices.index(self.keys[0])], self.batch)


def conditions(found: Found) -> list[Term]:
    """The parts of the mask, each with as few indices as it has."""
    joins = {"shows": "and", "hides": "or"}.get(found["masked"])

    def parts(term: Term) -> Iterator[Term]:
        if term.primitive == joins:
            for x in term.operands():
                yield from parts(x.source())
        elif term.number != (joins == "and"):
            yield term

    return list(parts(found["mask"])) if joins else []


@rule(ATTENTION)
def attention(root: Term, found: Found) -> Site | None:
    if (roles := Roles.of(root, found)) is None:
        return None
    query, key, value, bias = found["query"], found["key"], found["value"], found.get("bias")
    masks, hides, fill = conditions(found), found["masked"] == "hides", found.get("fill", -math.inf)
    band, tokens, adds_fill = None, None, bias is not None and not masks
    for term in [bias] if adds_fill else masks:
        if term is not None and (known := _as_band(term, roles, hides)):
            band, tokens, fill = known[0], known[1], fill if known[2] is None else known[2]
            masks, bias = [x for x in masks if x is not term], None if adds_fill else bias
            break
    if not (masks or band):
        fill = -math.inf
    if tokens is None:
        widest_axis = max((shared(x, roles.askers) for x in query.axes), key=size_of)
        tokens = shared(roles.askers, widest_axis)
    # A mask that differed within a part of the rows or heads would have to be repeated.
    varying = [x for x in (*masks, bias) if x and shared(x.indices, roles.batch)]
    rows = shared(roles.batch, varying[0].indices) if varying else roles.rows_as_stored(key)
    key_heads, keys = without(roles.batch, rows), roles.keys
    heads = key_heads + without(roles.askers, tokens)
    dtype, softcap = widest(root, query, key, value), found.get("softcap")
    is_blind = band and (
        band.most < 0 or size_of(tokens) + (band.least or -math.inf) > size_of(keys)
    )
    if adds_fill and is_blind:
        return None
    scale, may_be_blind = found["scale"] * (softcap or 1), bool(masks or bias or is_blind)
    textbook = Textbook(dtype, scale, softcap, band, fill, hides, may_be_blind)
    operands: list[Layout | None] = [
        query.by(rows, tokens, heads, roles.dims),
        key.by(rows, keys, key_heads, roles.dims),
        value.by(rows, keys, key_heads, roles.value_dims),
        bias.broadcasting(rows, heads, tokens, keys) if bias else None,
        *(x.broadcasting(rows, heads, tokens, keys) for x in masks),
    ]
    ways = {"native": Way(textbook.by_kernel)}
    is_plain = not (may_be_blind or softcap) and band in (None, Band(None, 0))
    if is_plain and dtype.itemsize == 2 and size_of(roles.dims) == size_of(roles.value_dims):
        ways["cuDNN"] = Way(textbook.by_cudnn, Needs.GPU)

    def in_blocks(values: Values, count: int | None) -> Sequence[Array]:
        layout, size = root.by(rows, heads, roles.value_dims), size_of(rows + heads + keys)
        return [
            by_rows(layout, tokens, values, jnp.asarray, row_elements=size, count=count).swapaxes(
                0, 1
            )
        ]

    results = [root.by(rows, tokens, heads, roles.value_dims)]
    return Site(
        "attention",
        operands,
        results,
        ways,
        guard=Guard(textbook.is_safe, in_blocks, 1, size_of(rows + heads + tokens + keys)),
    )


def _as_band(term: Term, roles: Roles, hides: bool) -> tuple[Band, Group, float | None] | None:
    """For a constant mask or bias: its band, its tokens, and the fill that a bias adds."""
    tokens = shared(term.indices, roles.askers)
    if not (term.is_constant and tokens and set(term.indices) == {*tokens, *roles.keys}):
        return None

    def summary(x: Array) -> Sequence[Array]:
        is_bias = x.dtype != bool
        seen = x == 0 if is_bias else x != hides
        ahead = jnp.arange(x.shape[1], dtype="int32") - jnp.arange(len(x), dtype="int32")[:, None]
        least = jnp.min(ahead, where=seen, initial=x.shape[1])
        most = jnp.max(ahead, where=seen, initial=-len(x))
        is_band = (seen == (least <= ahead) & (ahead <= most)) & (
            seen | (x == x.min()) | (not is_bias)
        )
        return is_band.all() & seen.any(), least, most, x.min()

    is_band, least, most, fill = term.by(tokens, roles.keys).evaluate(summary)
    fill = None if term.dtype == bool else float(fill)
    if not is_band or (fill is not None and fill > _MILDEST_FILL):
        return None
    return Band(None if least == 1 - size_of(tokens) else int(least), int(most)), tokens, fill
