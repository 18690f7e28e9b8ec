"""Lets the standard policies of ``jax.checkpoint`` save the results of an op.

JAX splits a checkpointed function into a *known* part, which the forward pass runs, and a *staged*
part, which the backward pass runs. It asks the policy about one equation at a time. The results of
a saved equation are passed from the one part to the other, and any other equation is put in both.
Dead code is then removed from the staged part.
"""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.ad_checkpoint import Saveable, checkpoint_name
from jax.extend.core import JaxprEqn, Primitive, Var, primitives
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

Policy = Callable[..., Any]
Split = tuple[JaxprEqn | None, JaxprEqn | None, list[bool], list[bool], list[Any]]
"""The known and the staged equation, whether each result is unknown, whether the staged part
computes it, and the variables to save."""


class Product(enum.Enum):
    """The kind of matrix product that an op counts as, for policies such as ``dots_saveable``."""

    UNBATCHED = enum.auto()
    """It becomes batched under a ``vmap`` of both factors, which are the first two operands."""
    BATCHED = enum.auto()


def save_as_product(primitive: Primitive, product: Product) -> None:
    """Makes a policy save the results of ``primitive`` if it would save such a product."""
    pe.partial_eval_jaxpr_custom_rules[primitive] = functools.partial(_split_product, product)


def named(name: str, results: Sequence[Array]) -> tuple[list[Array], list[Array]]:
    """Names the results of an op whose derivative needs them. For use in its JVP rule.

    Returns the results for the caller, and those for the derivative.

    A name that the caller gives to the first result applies only to the caller's copy, so the op
    would run again for its derivative. To prevent that, all results are saved if the policy goes by
    names and the backward pass does not recompute the caller's copy.
    """
    first, *copies = _fork.bind(*(checkpoint_name(x, name) for x in results))
    return [first, *copies[1:]], copies


def _split_product(
    product: Product, policy: Policy, unknown: Sequence[bool], staged: Sequence[bool], eqn: JaxprEqn
) -> Split:
    avals: list[Any] = [x.aval for x in eqn.invars]
    mapped = zip(*(x.shape[: eqn.params["batch_rank"]] for x in avals[:2]), strict=True)
    batch = (0,) if product is Product.BATCHED or any(min(x) > 1 for x in mapped) else ()
    matrix = jax.core.ShapedArray((1,) * (2 + len(batch)), avals[0].dtype)
    is_saved = not any(unknown) and (
        _saves(policy(eqn.primitive, *avals, **eqn.params))
        or _saves(policy(primitives.dot_general_p, matrix, matrix, **_dot_params(batch)))
    )
    return _saved(eqn) if is_saved else _recomputed(unknown, staged, eqn)


def _dot_params(batch: tuple[int, ...]) -> dict[str, Any]:
    numbers = ((len(batch) + 1,), (len(batch),)), (batch, batch)
    unset = dict.fromkeys(("precision", "preferred_element_type", "out_sharding"))
    return {"dimension_numbers": numbers, **unset}


def _saves(answer: Any) -> bool:
    return answer is True or answer is Saveable


def _saved(eqn: JaxprEqn) -> Split:
    return eqn, None, [False] * len(eqn.outvars), [False] * len(eqn.outvars), []


def _recomputed(unknown: Sequence[bool], staged: Sequence[bool], eqn: JaxprEqn) -> Split:
    needed = [x for x, is_staged in zip(eqn.invars, staged, strict=True) if not is_staged]
    count = len(eqn.outvars)
    return None if any(unknown) else eqn, eqn, [any(unknown)] * count, [True] * count, needed


def _goes_by_names(policy: Policy, aval: Any) -> bool:
    """Whether the policy reads names. One that offloads does not count: it wants memory freed."""
    try:
        policy(primitives.name_p, aval)
    except (KeyError, TypeError):
        return isinstance(policy(primitives.name_p, aval, name=""), bool)
    return False


def _split_fork(
    policy: Policy, unknown: Sequence[bool], staged: Sequence[bool], eqn: JaxprEqn
) -> Split:
    if not any(staged):
        return _saved(eqn)
    if any(unknown) or not all(staged) or not _goes_by_names(policy, eqn.invars[0].aval):
        return _recomputed(unknown, staged, eqn)
    # The staged part gets both the recomputed and the saved results, until _choose drops one set.
    saved = [Var(x.aval) for x in eqn.invars]
    known = eqn.replace(primitive=_fork_and_copy, outvars=[*eqn.outvars, *saved])
    either = eqn.replace(primitive=_either, invars=[*eqn.invars, *saved])
    return known, either, [False] * len(eqn.outvars), [True] * len(eqn.outvars), saved


def _choose(used: Sequence[bool], *arguments: Any) -> tuple[list[bool], JaxprEqn | None]:
    """The rule for removing dead code. Its last argument is the equation."""
    eqn = arguments[-1]
    count = len(eqn.invars) // 2
    if not any(used):
        return [False] * 2 * count, None
    chosen = eqn.invars[:count] if used[0] else eqn.invars[count:]
    return [used[0]] * count + [not used[0]] * count, eqn.replace(primitive=_fork, invars=chosen)


def _rearranging(name: str, arrange: Callable[..., list[Any]]) -> Primitive:
    """A primitive whose results are its operands, as ``arrange`` lists them."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(arrange)
    primitive.def_abstract_eval(arrange)
    mlir.register_lowering(primitive, lambda _, *xs: arrange(*xs))
    batching.primitive_batchers[primitive] = lambda xs, axes: (primitive.bind(*xs), arrange(*axes))
    ad.primitive_jvps[primitive] = lambda xs, tangents: (primitive.bind(*xs), arrange(*tangents))
    return primitive


_fork = _rearranging("fork_results", lambda *xs: [xs[0], *xs])
_fork_and_copy = _rearranging("fork_and_copy_results", lambda *xs: [xs[0], *xs, *xs])
_either = _rearranging("recomputed_or_saved_results", lambda *xs: [xs[0], *xs[: len(xs) // 2]])
pe.partial_eval_jaxpr_custom_rules[_fork] = _split_fork
pe.dce_rules[_either] = _choose
