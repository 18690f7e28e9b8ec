"""Describes the split-KV attention ops of cuda/fuse/attention.cuh, and chooses the splits."""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxops._core import native
from jaxops._core.integers import ceil_div, round_up
from jaxops._jit.gpus import GpuSpec
from jaxops._ops.attention import cache_primitives
from jaxops._ops.attention.kernels import is_short
from jaxops._ops.attention.reference import NO_LIMIT
from jaxops._transforms.fuse.op import (
    WARPS,
    Builder,
    CppType,
    FusedOp,
    cpp_axes,
    cpp_type,
    tile_count,
)
from jaxops._transforms.fuse.views import View

_SPLIT, _MERGE = "cached_attention", "cached_attention_merge"
_KEYS_PER_STEP: int = native.CONSTANTS["attention"]["decode_step_keys"]
_QUERY_TILE: int = native.CONSTANTS["attention"]["decode_query_tile"]
_STAGES: int = native.CONSTANTS["attention"]["decode_stages"]
_BYTE_KEYS_PER_STEP: int = native.CONSTANTS["attention"]["decode_byte_step_keys"]
_STATS_FLOATS: int = native.CONSTANTS["attention"]["softmax_stats_floats"]
_MAX_SHORT_PARTS = 16
_MAX_PROLOGUE_BYTES = 16 << 10
_MERGE_PACK = 2
"""When the merge is a step of its own, it is fastest with one thread for each 32-bit word."""


class _Operands(NamedTuple):
    """In the order of the primitives and, but for the last, of ``DecodeOperands``."""

    query: View
    key: View
    value: View
    keys: View
    values: View
    key_scale: View | None
    value_scale: View | None
    key_scales: View | None
    value_scales: View | None
    lengths: View
    page_table: View | None = None
    new_lengths: View | None = None
    window: View | None = None
    sinks: View | None = None
    score_overrides: View | None = None


def masked_decode(builder: Builder, eqn: Any, *arrays: Any) -> None:
    score_overrides = builder.contiguous_unless(arrays[6], arrays[6].is_contiguous(1))
    query, key, value, keys, values, lengths = arrays[:6]
    operands = _Operands(query, key, value, keys, values, None, None, None, None, lengths)
    _attention(builder, eqn, operands._replace(score_overrides=score_overrides), arrays[7])


def cached_attention(builder: Builder, eqn: Any, *arrays: Any) -> None:
    count = len(eqn.params["present"])
    step = cache_primitives.step_of(eqn.primitive.name, arrays[:count])
    operands = _Operands(*(getattr(step, name) for name in _Operands._fields[:-1]))
    _attention(builder, eqn, operands, arrays[count])


def leaves_enough_blocks(tiles: int, gpu: GpuSpec) -> bool:
    """Whether the blocks without one of these tiles can saturate the memory bandwidth."""
    return 3 * tiles <= gpu.multiprocessors


def _attention(builder: Builder, eqn: Any, operands: _Operands, out: View) -> None:
    static = {"left": NO_LIMIT, "softcap": 0, "rolls": False, "byte_type": 0} | dict(
        eqn.params["static"]
    )
    (rows, tokens, _, key_dims), (*_, key_heads, value_dims) = (
        operands.query.shape,
        operands.value.shape,
    )
    capacity = operands.keys.shape[1] * (operands.page_table.shape[1] if operands.page_table else 1)
    # As in cuda/ops/attention: no window is one that exceeds any length plus any position.
    left = 1 << 33 if static["left"] == NO_LIMIT else min(static["left"], 1 << 33)
    constants: dict[str, Any] = {
        "T": cpp_type(out),
        "kRows": rows,
        "kCapacity": capacity,
        "kKeyHeads": key_heads,
        "kKeyDims": key_dims,
        "kValueDims": value_dims,
        # A swizzled row has at least 128 bytes.
        "kDims": max(
            128 if static["byte_type"] else 64, _next_power_of_two(max(key_dims, value_dims))
        ),
        "kLeft": left,
    }
    options = operands.page_table, operands.window, operands.sinks
    short = not any([*options, static["softcap"], static["rolls"], static["byte_type"]])
    short &= is_short(operands.query, operands.keys, operands.values, static["scale"])
    max_keys = min(left + tokens, capacity + static["rolls"] * tokens)
    moved_bytes = (
        rows * max_keys * key_heads * (key_dims + value_dims) * operands.keys.dtype.itemsize
    )
    (_short_decode if short else _general_decode)(
        builder, eqn, operands, out, constants, max_keys, moved_bytes
    )


def _short_decode(
    builder: Builder,
    eqn: Any,
    operands: _Operands,
    out: View,
    constants: dict[str, Any],
    max_keys: int,
    moved_bytes: int,
) -> None:
    rows, _, heads, _ = out.shape
    key_heads, dims = constants["kKeyHeads"], constants["kDims"]
    max_parts = min(max(builder.gpu.multiprocessors // (rows * key_heads), 1), _MAX_SHORT_PARTS)
    # With a full cache each warp gets one step of keys, or two if one would take too many blocks.
    parts = ceil_div(max_keys, WARPS * _KEYS_PER_STEP)
    parts = min(
        parts
        if leaves_enough_blocks(rows * key_heads * parts, builder.gpu)
        else ceil_div(parts, 2),
        max_parts,
    )
    query, key, value = (builder.contiguous_unless(x, x.is_pack_aligned(1)) for x in operands[:3])
    constants |= {
        "kLeft": max_keys - 1,
        "kGroup": heads // key_heads,
        "kQueries": rows * heads,
        "kSplits": parts,
        "kResultsBytes": _partial_bytes(parts, dims),
        "kWarpResultsBytes": _partial_bytes(WARPS, dims),
        "kIsMasked": operands.score_overrides is not None,
        "kSends": False,
        "kSoftmaxScaleLog2": dict(eqn.params["static"])["scale"] * math.log2(math.e),
    }
    layouts = {
        "Query": cpp_axes(query, 1),
        "NewKey": cpp_axes(key, 1),
        "NewValue": cpp_axes(value, 1),
        "Lengths": cpp_axes(operands.lengths),
        "NewLengths": cpp_axes(operands.new_lengths),
        "ScoreOverrides": cpp_axes(operands.score_overrides, 1),
    }
    results = View.new([rows * heads * _partial_bytes(parts, dims) // 4], np.float32)
    is_small = results.storage.bytes <= _MAX_PROLOGUE_BYTES
    builder.ops += [
        FusedOp(
            _SPLIT,
            "ShortDecodeSplit",
            constants | layouts,
            [
                query,
                key,
                value,
                operands.keys,
                operands.values,
                operands.lengths,
                operands.new_lengths,
                operands.score_overrides,
            ],
            [results],
            rows * key_heads * parts,
            eqn,
            shared_bytes=heads // key_heads * _partial_bytes(WARPS, dims),
            moved_bytes=moved_bytes,
            prologue_inputs=[0, 1, 2],
            message_inputs=[0, 1, 2],
            can_send=True,
        ),
        FusedOp(
            _MERGE,
            "ShortDecodeMerge",
            constants | {"kPolls": False, "kPack": _MERGE_PACK},
            [results],
            [out],
            tile_count(out.size // _MERGE_PACK, builder.gpu),
            eqn,
            prologue_constants={"kPack": 8} if is_small else None,
            message_inputs=[0],
            can_send=True,
        ),
    ]


def _general_decode(
    builder: Builder,
    eqn: Any,
    operands: _Operands,
    out: View,
    constants: dict[str, Any],
    max_keys: int,
    moved_bytes: int,
) -> None:
    (rows, tokens, heads, value_dims), static = out.shape, dict(eqn.params["static"])
    reads = [x and builder.contiguous_unless(x, x.is_contiguous()) for x in operands[:-1]]
    has_bytes, dims = bool(static["byte_type"]), constants["kDims"]
    # An 8-bit head has a float32 scale.
    step_bytes = (
        _BYTE_KEYS_PER_STEP * (dims + 4)
        if has_bytes
        else _KEYS_PER_STEP * dims * operands.keys.dtype.itemsize
    )
    warp_bytes = _QUERY_TILE * dims * out.dtype.itemsize + 2 * _STAGES * step_bytes
    warps = min(max(builder.gpu.shared_bytes * 2 // 5 // warp_bytes, 1), WARPS)
    query_tiles = constants["kKeyHeads"] * ceil_div(
        tokens * heads // constants["kKeyHeads"], _QUERY_TILE
    )
    useful_parts = rows * ceil_div(max_keys, 2 * _KEYS_PER_STEP)
    parts = max(min(builder.gpu.multiprocessors * warps // query_tiles, useful_parts), rows)
    sum_dims = max(_next_power_of_two(value_dims), 4)
    constants |= {
        "Stored": CppType("Fp16") if has_bytes else cpp_type(operands.keys),
        "Sink": cpp_type(operands.sinks),
        "kByteType": static["byte_type"],
        "kRolls": static["rolls"],
        "kTokens": tokens,
        "kHeads": heads,
        "kPools": operands.keys.shape[0],
        "kPoolTokens": operands.keys.shape[1],
        "kScale": float(static["scale"]),
        "kSoftcap": float(static["softcap"]),
        "kSplits": parts,
        "kSumDims": sum_dims,
        "kWarps": warps,
        "kWarpBytes": warp_bytes,
    }
    results = View.new([parts * tokens * heads * (sum_dims + _STATS_FLOATS)], np.float32)
    tiles = min(parts * query_tiles, builder.gpu.multiprocessors)
    merges = tile_count(rows * tokens * heads * ceil_div(sum_dims, 32), builder.gpu, WARPS)
    memory = warps * warp_bytes
    builder.ops += [
        FusedOp(
            _SPLIT,
            "DecodeSplit",
            constants,
            reads,
            [results],
            tiles,
            eqn,
            memory,
            moved_bytes=moved_bytes,
        ),
        FusedOp(
            _MERGE,
            "DecodeMerge",
            constants,
            [*reads, results],
            [out],
            merges,
            eqn,
            moved_bytes=results.storage.bytes + out.storage.bytes,
        ),
    ]


def _partial_bytes(count: int, dims: int) -> int:
    """The size of ``PartialResults<count, dims>``, which the kernel checks."""
    return count * dims * 4 + round_up(count * _STATS_FLOATS * 4, 16) + 16


def _next_power_of_two(minimum: int) -> int:
    return 1 << (minimum - 1).bit_length()
