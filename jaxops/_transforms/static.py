"""Splits a call's arguments into arrays and static values, for ``fuse`` and ``optimize``."""

import functools
from collections.abc import Callable, Container
from typing import Any

import jax
import numpy as np

from jaxops._core.checks import Checks
from jaxops._core.narrowing import in_native_order

_ARRAYS = jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct


class Static(tuple[Any, ...]):
    """The static part of a call's arguments, usable as a cache key.

    It holds the pytree structure and then one entry per leaf: None for an array, and otherwise the
    leaf's type and value.
    """

    @classmethod
    def split(
        cls, caller: str, *arguments: Any, traced: Container[int] = ()
    ) -> tuple["Static", list[Any]]:
        """Returns the static part and the arrays. Leaves at the indices ``traced`` are arrays."""
        leaves, structure = jax.tree.flatten(arguments)
        # A fast path: this runs on every call, and most calls pass only JAX arrays.
        if all(map(_is_jax_array_type, map(type, leaves))):
            return cls((structure, *[None] * len(leaves))), leaves
        # Once jit has compiled for a dtype, it silently misreads it in the other byte order.
        leaves = [in_native_order(x) if isinstance(x, np.ndarray) else x for x in leaves]
        static = [
            None if isinstance(x, _ARRAYS) or i in traced else (type(x), x)
            for i, x in enumerate(leaves)
        ]
        try:
            hash(tuple(static))
        except TypeError as error:
            raise Checks(caller).type_error(
                f"a non-array argument must be hashable, got {error}; "
                "bind it with functools.partial"
            ) from error
        return cls((structure, *static)), [
            x for x, entry in zip(leaves, static, strict=True) if entry is None
        ]

    def number_indices(self) -> tuple[int, ...]:
        """Returns the indices of the leaves that are Python numbers."""
        return tuple(i for i, x in enumerate(self[1:]) if x and x[0] in (bool, int, float, complex))

    def bind(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """Returns ``fn`` as a function of the arrays alone."""

        # This name appears in the jaxpr, and so in the keys of optimize's stored choices.
        def of_arrays(*arrays: Any) -> Any:
            (structure, *static), rest = self, iter(arrays)
            args, kwargs = structure.unflatten(next(rest) if x is None else x[1] for x in static)
            return fn(*args, **kwargs)

        return of_arrays


@functools.cache
def _is_jax_array_type(cls: type) -> bool:
    return issubclass(cls, jax.Array)
