"""Describes the ops of cuda/fuse/elementwise.cuh and cuda/fuse/rowwise.cuh."""

import dataclasses
import math
from typing import Any

from jaxops._core import native
from jaxops._core.integers import ceil_div
from jaxops._transforms.fuse import coverage, views
from jaxops._transforms.fuse.op import (
    WARP_SIZE,
    WORKERS,
    Builder,
    FusedOp,
    cpp_axes,
    cpp_type,
    tile_count,
)
from jaxops._transforms.fuse.views import PACK_BYTES, View

_MAX_PROLOGUE_ELEMENTS = 1 << 14
"""At this size, one block takes about as long as synchronizing through a counter does."""
NORM_SHARED_BYTES: int = native.CONSTANTS["fuse"]["norm_shared_bytes"]
_MAX_ROPE_HEADS = 8


def arithmetic(builder: Builder, eqn: Any, left: View, right: View, out: View) -> None:
    left, right = left.broadcast(out.shape), right.broadcast(out.shape)
    name = eqn.primitive.name
    constants = {"Left": cpp_axes(left), "Right": cpp_axes(right), "kMultiplies": name == "mul"}
    builder.elementwise(name, "Arithmetic", constants, [left, right], out, eqn)


def convert(builder: Builder, eqn: Any, x: View, out: View) -> None:
    builder.copy(x, out, eqn)


def reshape(builder: Builder, eqn: Any, x: View, out: View) -> None:
    builder.copy(views.before_reshape(eqn, x), out)


def iota(builder: Builder, eqn: Any, out: View) -> None:
    is_counted = [axis == eqn.params["dimension"] for axis in range(len(out.shape))]
    builder.elementwise(
        "iota", "Iota", {"Count": cpp_axes(out.with_strides(out.shape, is_counted))}, [], out, eqn
    )


def take(builder: Builder, eqn: Any, x: View, indices: View, fill: View, out: View) -> None:
    static = dict(eqn.params["static"])
    axis, index_rank = static["axis"], len(indices.shape)
    first = x.with_strides(
        out.shape, (*x.strides[:axis], *[0] * index_rank, *x.strides[axis + 1 :])
    )
    constants = {
        "X": cpp_axes(first),
        "Indices": cpp_axes(indices.broadcast(out.shape, range(axis, axis + index_rank))),
        "Fill": cpp_axes(fill.broadcast(out.shape, range(-len(fill.shape), 0))),
        "kLength": x.shape[axis],
        "kStride": x.strides[axis],
        "kWrapsNegative": bool(static["wrap_negative"]),
    }
    builder.elementwise(
        "take", "Take", constants, [x, indices, fill], out, eqn, 2 * out.storage.bytes
    )


def norm(
    builder: Builder,
    eqn: Any,
    x: View,
    residual: View | None,
    weight: View | None,
    normed: View,
    total: View | None = None,
) -> None:
    rank, width = len(normed.shape) - 1, normed.shape[-1]
    rows = normed.size // width
    reads = [
        _with_contiguous_rows(builder, each, normed.shape[:rank]) for each in (x, residual, weight)
    ]
    is_aligned = all(each.is_pack_aligned(rank) for each in (*reads, normed) if each)
    constants: dict[str, Any] = {
        "T": cpp_type(normed),
        "Sum": cpp_type(total or normed),
        "Weight": cpp_type(weight),
        "X": cpp_axes(reads[0], rank),
        "Residual": cpp_axes(reads[1], rank),
        "Weights": cpp_axes(reads[2], rank),
        "kAdds": residual is not None,
        "kRows": rows,
        "kWidth": width,
        "kEps": float(dict(eqn.params["static"])["eps"]),
        "kPack": PACK_BYTES // normed.dtype.itemsize if is_aligned else 1,
    }
    team = constants["kGroupSize"] = (
        WORKERS if width > WARP_SIZE * constants["kPack"] else WARP_SIZE
    )
    tiles = tile_count(rows, builder.gpu, WORKERS // team)
    op = FusedOp(
        coverage.op_name(eqn),
        "Norm",
        constants,
        reads,
        [normed, total],
        tiles,
        eqn,
        NORM_SHARED_BYTES,
    )
    _add_rowwise(
        builder, op, {"kGroupSize": team if rows <= 2 else WARP_SIZE}, message_inputs=[0, 1]
    )


def swiglu(builder: Builder, eqn: Any, gate: View, up: View, out: View) -> None:
    gate, up = gate.broadcast(out.shape), up.broadcast(out.shape)
    is_aligned = all(each.is_pack_aligned(len(out.shape) - 1) for each in (gate, up, out))
    pack = PACK_BYTES // out.dtype.itemsize if is_aligned else 1
    constants: dict[str, Any] = {
        "T": cpp_type(out),
        "Gates": cpp_axes(gate),
        "Ups": cpp_axes(up),
        "kSize": out.size,
        "kPack": pack,
        "kUnroll": 1,
    }
    op = FusedOp(
        "swiglu",
        "Swiglu",
        constants,
        [gate, up],
        [out],
        tile_count(out.size // pack, builder.gpu),
        eqn,
    )
    _add_rowwise(
        builder, op, {"kUnroll": min(ceil_div(out.size, pack * WORKERS), 4)}, message_inputs=[0, 1]
    )


def rope(
    builder: Builder,
    eqn: Any,
    x: View,
    positions: View,
    frequencies: View,
    residues: View | None,
    out: View,
) -> None:
    static, (*batch, heads, dims) = dict(eqn.params["static"]), out.shape
    rank, tokens, pairs = len(batch), math.prod(batch), frequencies.shape[-1]
    reads = [
        _with_contiguous_rows(builder, each, tuple(batch))
        for each in (x, positions, frequencies, residues)
    ]
    tasks = tokens * (dims - pairs)
    layouts = zip(("X", "Positions", "Frequencies", "Residues"), reads, strict=True)
    constants: dict[str, Any] = {
        "T": cpp_type(out),
        "Position": cpp_type(positions),
        **{name: cpp_axes(view, rank) for name, view in layouts},
        "kTokens": tokens,
        "kHeads": heads,
        "kDims": dims,
        "kPairs": pairs,
        "kGroups": heads,
        "kInterleaved": bool(static["interleaved"]),
        "kInverse": bool(static["inverse"]),
    }
    op = FusedOp(
        "rope", "Rope", constants, reads, [out], tile_count(tasks * heads, builder.gpu), eqn
    )
    _add_rowwise(
        builder,
        op,
        {"kGroups": max(min(WORKERS // tasks, heads), ceil_div(heads, _MAX_ROPE_HEADS))},
        message_inputs=[0],
    )


def quantize(builder: Builder, eqn: Any, x: View, values: View, scales: View) -> None:
    """It has two results that one op reads, so it cannot be a prologue. It may have one."""
    rank, width = len(x.shape) - 1, x.size // scales.size
    x = builder.contiguous_unless(x, x.is_contiguous(rank))
    groups = x.with_strides((*scales.shape, width), (*x.strides[:rank], width, 1))
    pack = PACK_BYTES // x.dtype.itemsize if groups.is_pack_aligned(rank + 1) else 1
    threads = WORKERS if width > 4 * WARP_SIZE * pack else WARP_SIZE
    constants: dict[str, Any] = {
        "T": cpp_type(x),
        "X": cpp_axes(groups, rank + 1),
        "kGroups": scales.size,
        "kWidth": width,
        "kLargest": dict(eqn.params["static"])["largest"],
        "kPack": pack,
        "kThreads": threads,
    }
    tiles = tile_count(scales.size, builder.gpu, WORKERS // threads)
    op = FusedOp(
        "quantize", "Quantize", constants, [x], [values, scales], tiles, eqn, NORM_SHARED_BYTES
    )
    builder.ops.append(dataclasses.replace(op, prologue_inputs=[0], message_inputs=[0]))


def _with_contiguous_rows(builder: Builder, x: View | None, batch: tuple[int, ...]) -> View | None:
    """``x`` broadcast to the batch shape, with its remaining axes contiguous."""
    if x is None:
        return None
    return builder.contiguous_unless(x, x.is_contiguous(len(batch))).broadcast(
        batch + x.shape[len(batch) :]
    )


def _add_rowwise(
    builder: Builder, op: FusedOp, prologue_constants: dict[str, Any], message_inputs: list[int]
) -> None:
    """Adds the op. Only a small one may become a prologue or receive messages."""
    is_small = op.eqn.outvars[0].aval.size <= _MAX_PROLOGUE_ELEMENTS
    small = dataclasses.replace(
        op, prologue_constants=prologue_constants, message_inputs=message_inputs
    )
    builder.ops.append(small if is_small else op)
