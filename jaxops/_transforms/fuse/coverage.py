"""Decides which equations a megakernel can run, and gives the reason for each that it cannot."""

import math
from typing import Any

import jax

from jaxops._core import native
from jaxops._core.primitive import with_absent_operands
from jaxops._ops.attention import cache_primitives
from jaxops._transforms.fuse import views

MAX_ROWS: int = native.CONSTANTS["fuse"]["max_rows"]
"""The limit on a GEMV's rows and on an attention's new tokens."""
MAX_ELEMENTS = 1 << 18
"""Above this size a launch costs little next to the work, and the standalone ops are faster."""
_AXIS_LIMIT = 1 << 30

_MAIN_NAMES = (
    "add_rms_norm",
    "cached_attention",
    "linear",
    "quantize",
    "rms_norm",
    "rope",
    "swiglu",
    "take",
)
_SCALED = "jaxops_cached_attention_scaled"
_CACHED = "jaxops_cached_attention", _SCALED
_DECODE = *_CACHED, "jaxops_masked_decode"
MAIN = frozenset({*(f"jaxops_{name}" for name in _MAIN_NAMES), *_DECODE})
"""The jaxops primitives that can be fused. Every region has at least one."""
ELEMENTWISE = frozenset({"add", "convert_element_type", "iota", "mul"})
"""XLA can fuse these itself, so they join a region only if connected to an op of ``MAIN``."""

FLOATS = frozenset(native.CONSTANTS["float_dtypes"]["cuda"])
DTYPES = FLOATS | {"int32"}
BYTES = frozenset(filter(None, native.CONSTANTS["attention"]["byte_types"]))
"""Only the primitives of ``_TAKE_BYTES`` accept these dtypes."""
_TAKE_BYTES = views.PRIMITIVES | {"jaxops_quantize", *_CACHED}
NOT_FUSIBLE = "not a fusible op"


def op_name(eqn: Any) -> str:
    return str(eqn.primitive.name).removeprefix("jaxops_")


def is_view(eqn: Any) -> bool:
    if eqn.primitive.name not in views.PRIMITIVES or len(eqn.invars) != 1:
        return False
    dtypes = DTYPES | BYTES
    return all(x.dtype.name in dtypes and _has_static_shape(x) and x.size for x in _avals(eqn))


def kernel_inputs(eqn: Any) -> tuple[int, ...]:
    """The operands that must exist before the kernel starts: prefetched weights, and caches."""
    return (1,) if eqn.primitive.name == "jaxops_linear" else tuple(aliased_operands(eqn))


def aliased_operands(eqn: Any) -> dict[int, int]:
    """For each operand that is updated in place, the result that reuses its buffer."""
    if eqn.primitive.name == _SCALED:
        return {3: 1, 4: 2, 7: 3, 8: 4}
    return {3: 1, 4: 2} if eqn.primitive.name in _DECODE else {}


def why_not_fusible(eqn: Any) -> str | None:
    name, avals = eqn.primitive.name, _avals(eqn)
    if option := _unfusible_cache_option(eqn):
        return f"fused kernels do not support {option}"
    if name not in MAIN | ELEMENTWISE | views.PRIMITIVES:
        return NOT_FUSIBLE
    dtypes = DTYPES | BYTES if name in _TAKE_BYTES else DTYPES
    if others := sorted({x.dtype.name for x in avals} - dtypes):
        return f"fused kernels do not support {others[0]}"
    if not all(map(_has_static_shape, avals)):
        return "a shape is symbolic"
    if not all(x.size for x in avals):
        return "an array is empty"
    if any(extent >= _AXIS_LIMIT for x in avals for extent in x.shape):
        return f"an axis has {_AXIS_LIMIT:,} elements or more"
    if any(any(x.sharding.spec) for x in avals):
        return "an array is sharded across devices"
    if name in MAIN and (reason := _why_not_main_op(eqn)):
        return reason
    if name not in MAIN and len({x.dtype.name in FLOATS for x in avals}) > 1:
        return "it converts between integers and floats"
    if name in ("add", "mul") and len({x.dtype for x in avals}) > 1:
        return "its result has another dtype"
    if not kernel_inputs(eqn) and avals[len(eqn.invars)].size > MAX_ELEMENTS:
        return f"more than {MAX_ELEMENTS:,} elements"
    return None


def _unfusible_cache_option(eqn: Any) -> str | None:
    if (name := eqn.primitive.name) not in _CACHED:
        return "a cache that is only read" if name == "jaxops_cached_attention_read_only" else None
    operands = with_absent_operands([x.aval for x in eqn.invars], eqn.params)
    step, static = cache_primitives.step_of(name, operands), dict(eqn.params["static"])
    options = {
        "packed tokens": step.starts is not None,
        "a mask among the new tokens": step.mask is not None,
        "return_residual": static["with_residual"],
    }
    return next((option for option, is_used in options.items() if is_used), None)


def _why_not_main_op(eqn: Any) -> str | None:
    name, params = op_name(eqn), eqn.params
    if params["implementation"] == "xla":
        return 'implementation="xla"'
    if params["batch_rank"] and (name == "take" or kernel_inputs(eqn)):
        return "vmap makes it a batch of separate problems"
    x, *rest = with_absent_operands([x.aval for x in eqn.invars], params)
    if name == "linear" and math.prod(x.shape[:-1]) > MAX_ROWS:
        return f"more than {MAX_ROWS} rows"
    if eqn.primitive.name in _DECODE:
        if math.prod(x.shape[:2]) > MAX_ROWS:
            return f"more than {MAX_ROWS} new tokens"
        # A warp's key tiles must fit in shared memory next to the ring buffer, on every GPU.
        max_head_size = 512 // x.dtype.itemsize
        if max(x.shape[3], rest[1].shape[3]) > max_head_size:
            return f"{x.dtype} heads larger than {max_head_size}"
    return None


def _avals(eqn: Any) -> list[Any]:
    return [x.aval for x in (*eqn.invars, *eqn.outvars)]


def _has_static_shape(aval: Any) -> bool:
    return not any(map(jax.export.is_symbolic_dim, aval.shape))
