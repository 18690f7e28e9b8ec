"""The description of an op within a megakernel, which instantiates a template of cuda/fuse."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxops._core import native
from jaxops._core.integers import ceil_div
from jaxops._jit.gpus import GpuSpec
from jaxops._transforms.fuse.coverage import BYTES
from jaxops._transforms.fuse.views import View

WORKERS: int = native.CONSTANTS["fuse"]["workers"]
"""The threads of a block that compute."""
WARPS: int = native.CONSTANTS["fuse"]["worker_warps"]
WARP_SIZE = WORKERS // WARPS


class Tiling(NamedTuple):
    """How each SM streams weights through its ring buffer. All sizes are in bytes."""

    stage: int = 16 << 10
    """The target size of one stage of the ring."""
    in_flight: int = 80 << 10
    """How much may be in flight for the running step."""
    ahead: int = 32 << 10
    """How much may be in flight for later steps."""


DEFAULT_TILING = Tiling()


@dataclasses.dataclass(frozen=True)
class CppType:
    """A C++ type."""

    text: str


@dataclasses.dataclass(frozen=True, eq=False)
class FusedOp:
    """One instantiation of an op template, with its arrays and what the planner may do with it."""

    name: str
    """The name in reports and traces. It is empty for an op that only moves a message."""
    template: str
    constants: dict[str, CppType | bool | int | float]
    """The members of the generated ``Spec`` struct, which is the template's argument."""
    reads: Sequence[View | None]
    writes: Sequence[View | None]
    """``reads`` and then ``writes`` initialize the template's pointers, in order."""
    tiles: int
    eqn: Any
    """The equation that the op computes, wholly or in part. It is None for an inserted copy."""
    shared_bytes: int = 0
    """The shared memory that a tile uses while it runs."""
    stage_bytes: int = 0
    """The size of the ring stages in which it gets weights, or 0 if it streams none."""
    moved_bytes: int | None = None
    """The memory traffic that a trace reports, if that is not the size of its arrays."""
    prologue_constants: dict[str, CppType | bool | int | float] | None = None
    """The constants that change if it runs as a prologue, or None if it is too large for that."""
    prologue_inputs: Sequence[int] = ()
    """The indices of the reads that a prologue may provide in shared memory."""
    message_inputs: Sequence[int] = ()
    """The indices of the reads that may be messages.

    An op with the constant ``kPolls`` polls the mailbox itself. Any other gets the message in
    shared memory.
    """
    can_send: bool = False
    """Whether setting the constant ``kSends`` makes it post its result as a message."""


def tile_count(items: int, gpu: GpuSpec, per_tile: int = WORKERS) -> int:
    return min(ceil_div(items, per_tile), gpu.multiprocessors)


def cpp_type(view: View | None) -> CppType:
    names = {"bfloat16": "Bf16", "float16": "Fp16", "float32": "float", "int32": "int32_t"}
    names |= dict.fromkeys(BYTES, "uint8_t")
    return CppType(names[view.dtype.name] if view else "float")


def cpp_axes(view: View | None, stop: int | None = None) -> CppType:
    """The ``Axes`` type that gives an element's offset, or with ``stop`` a row's offset."""
    axes = view.axes(0, stop) if view else []
    return CppType(f"Axes<{', '.join(f'Axis<{extent}, {stride}>' for extent, stride in axes)}>")


class Builder:
    """Collects the ops of a region."""

    def __init__(self, gpu: GpuSpec, tiling: Tiling) -> None:
        self.gpu, self.tiling = gpu, tiling
        self.ops: list[FusedOp] = []

    def copy(self, x: View, out: View, eqn: Any = None) -> View:
        converts = x.dtype != out.dtype
        constants: dict[str, Any] = {"From": cpp_type(x), "X": cpp_axes(x), "kConverts": converts}
        self.elementwise("convert" if converts else "copy", "Copy", constants, [x], out, eqn)
        return out

    def contiguous_unless(self, x: View, is_usable: bool) -> View:
        """Returns ``x`` if it is usable as it is, and otherwise adds a contiguous copy."""
        return x if is_usable else self.copy(x, View.new(x.shape, x.dtype))

    def elementwise(
        self,
        name: str,
        template: str,
        constants: dict[str, Any],
        reads: Sequence[View],
        out: View,
        eqn: Any,
        moved_bytes: int | None = None,
    ) -> None:
        """Adds an op of cuda/fuse/elementwise.cuh."""
        constants = {"T": cpp_type(out), "kSize": out.size, **constants}
        tiles = tile_count(out.size, self.gpu)
        prologue_constants: dict[str, Any] | None = {} if out.size <= 2 * WORKERS else None
        op = FusedOp(name, template, constants, reads, [out], tiles, eqn, moved_bytes=moved_bytes)
        self.ops.append(dataclasses.replace(op, prologue_constants=prologue_constants))
