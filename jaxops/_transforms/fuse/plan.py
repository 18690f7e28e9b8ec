"""Plans a region's megakernel: its steps, their dependencies, and the memory of every array."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

from jaxops._core.integers import round_up
from jaxops._core.primitive import with_absent_operands
from jaxops._jit.gpus import GpuSpec
from jaxops._transforms.fuse import attention, coverage, linear, messages, small_ops, views
from jaxops._transforms.fuse.op import DEFAULT_TILING, Builder, FusedOp, Tiling
from jaxops._transforms.fuse.step import ALIGNMENT, Step
from jaxops._transforms.fuse.views import Storage, View

_DESCRIBE: dict[str, Callable[..., None]] = {
    "add": small_ops.arithmetic,
    "add_rms_norm": small_ops.norm,
    "cached_attention": attention.cached_attention,
    "cached_attention_scaled": attention.cached_attention,
    "convert_element_type": small_ops.convert,
    "iota": small_ops.iota,
    "linear": linear.linear,
    "masked_decode": attention.masked_decode,
    "mul": small_ops.arithmetic,
    "quantize": small_ops.quantize,
    "reshape": small_ops.reshape,
    "rms_norm": small_ops.norm,
    "rope": small_ops.rope,
    "swiglu": small_ops.swiglu,
    "take": small_ops.take,
}


class Plan(NamedTuple):
    steps: list[Step]
    buffers: dict[Storage, int]
    """The buffer index of each of the kernel's operands and results. The operands come first."""
    aliases: dict[int, int]
    """For each operand that is updated in place, the result that reuses its buffer."""
    mailboxes: dict[Storage, int]
    """The offset of each message's mailbox."""
    mailbox_bytes: int
    workspace: dict[Storage, int]
    """The offset of every other intermediate array."""
    workspace_bytes: int
    tiling: Tiling


def plan(jaxpr: Any, gpu: GpuSpec, tiling: Tiling = DEFAULT_TILING) -> Plan:
    known = {x: View.new(x.aval.shape, x.aval.dtype) for x in jaxpr.invars}
    builder = Builder(gpu, tiling)
    aliases = _describe(jaxpr, known, builder)
    # A cache is both an operand and a result, and gets the result's index.
    buffers = {known[x].storage: i for i, x in enumerate([*jaxpr.invars, *jaxpr.outvars])}
    ops = linear.with_swiglu_epilogues(builder.ops, buffers, builder)
    steps = _with_prologues(ops, buffers, gpu)
    _reserve_blocks_for_attention(steps, builder)
    mailboxes, mailbox_bytes = messages.assign_mailboxes(steps, buffers, gpu)
    _set_waits(steps, mailboxes)
    workspace, workspace_bytes = _allocate_workspace(steps, _ancestors(steps), buffers | mailboxes)
    return Plan(
        steps, buffers, aliases, mailboxes, mailbox_bytes, workspace, workspace_bytes, tiling
    )


def _describe(jaxpr: Any, known: dict[Any, View], builder: Builder) -> dict[int, int]:
    """Adds each equation's ops to the builder and its results to ``known``. Returns the aliases."""
    aliases = {}
    for eqn in jaxpr.eqns:
        operands: Sequence[Any] = [known[x] for x in eqn.invars]
        results = views.result_views(eqn, operands[0]) if coverage.is_view(eqn) else None
        if results is None:
            results = [View.new(x.aval.shape, x.aval.dtype) for x in eqn.outvars]
            for i, j in coverage.aliased_operands(eqn).items():
                results[j] = operands[i]
                aliases[jaxpr.invars.index(eqn.invars[i])] = jaxpr.outvars.index(eqn.outvars[j])
            if eqn.primitive.name in coverage.MAIN:
                operands = with_absent_operands(operands, eqn.params)
            _DESCRIBE[coverage.op_name(eqn)](builder, eqn, *operands, *results)
        known.update(zip(eqn.outvars, results, strict=True))
    return aliases


def _with_prologues(
    ops: Sequence[FusedOp], buffers: dict[Storage, int], gpu: GpuSpec
) -> list[Step]:
    """Makes the steps. A small op becomes a prologue of all its readers, if all accept it."""
    readers: dict[Storage, list[tuple[int, int]]] = collections.defaultdict(list)
    for i, op in enumerate(ops):
        for index, x in enumerate(op.reads):
            if x:
                readers[x.storage].append((i, index))
    steps, max_shared_bytes = {i: Step(op) for i, op in enumerate(ops)}, gpu.shared_bytes // 4
    for i, op in enumerate(ops):
        result, *others = op.writes
        if op.prologue_constants is None or result is None or result.storage in buffers:
            continue
        uses = readers[result.storage]
        consumers = [steps[j] for j in sorted({j for j, _ in uses})]
        if (
            not uses
            or any(index not in ops[j].prologue_inputs for j, index in uses)
            or any(
                x.next_shared_offset + result.storage.bytes > max_shared_bytes for x in consumers
            )
            # The first consumer writes the op's other results, so only later steps may read them.
            or any(j <= uses[0][0] for x in others if x for j, _ in readers[x.storage])
        ):
            continue
        for consumer in consumers:
            writes = op.writes if consumer is consumers[0] else [result, *[None] * len(others)]
            consumer.shared_offsets[result.storage] = consumer.next_shared_offset
            constants = op.constants | op.prologue_constants
            consumer.prologue.append(dataclasses.replace(op, constants=constants, writes=writes))
        del steps[i]
    return list(steps.values())


def _reserve_blocks_for_attention(steps: Sequence[Step], builder: Builder) -> None:
    """Lets the blocks of a short decode skip the preceding GEMV and prefetch their keys."""
    for before, step in itertools.pairwise(steps):
        is_short_decode = step.main.template == "ShortDecodeSplit"
        if is_short_decode and attention.leaves_enough_blocks(step.main.tiles, builder.gpu):
            changed = linear.on_fewer_blocks(before.main, step.main.tiles, builder)
            shift = round_up(max(changed.shared_bytes - before.main.shared_bytes, 0), ALIGNMENT)
            before.main = changed
            before.shared_offsets = {x: old + shift for x, old in before.shared_offsets.items()}


def _set_waits(steps: Sequence[Step], messages: Container[Storage]) -> None:
    """Sets the counters that each step waits for.

    A finished counter implies the counters that its step waited for. A message implies nothing but
    its own arrival.
    """
    writers = {x: i for i, step in enumerate(steps) for x in step.writes() if x not in messages}
    finished: list[set[int]] = []
    for step in steps:
        producers = {writers[storage] for storage in step.reads() if storage in writers}
        implied = set[int]().union(*(finished[i] for i in producers))
        step.waits = sorted(producers - implied)
        finished.append(producers | implied)


def _ancestors(steps: Sequence[Step]) -> list[set[int]]:
    """For each step, the steps that have finished reading before it writes.

    A complete message proves this of its sender just as a counter does, since the message is
    computed from what was read.
    """
    writers = {x.storage: i for i, step in enumerate(steps) for x in step.main.writes if x}
    known: list[set[int]] = []
    before = []
    for step in steps:
        producers = {*step.waits, *(writers[x] for x in step.reads() if x in writers)}
        known.append(producers.union(*(known[i] for i in producers)))
        # A tile that polls sees only its own part of the message, which proves nothing.
        before.append(set() if step.main.constants.get("kPolls") else known[-1])
    return before


def _allocate_workspace(
    steps: Sequence[Step], finished: Sequence[set[int]], allocated: Container[Storage]
) -> tuple[dict[Storage, int], int]:
    """Allocates by first fit. A step reuses memory only if it already waits for all its users."""
    users: dict[Storage, set[int]] = collections.defaultdict(set)
    for i, step in enumerate(steps):
        for storage in (*step.reads(), *step.writes()):
            users[storage].add(i)
    offsets: dict[Storage, int] = {}
    for step, before in zip(steps, finished, strict=True):
        for storage in (x for x in step.writes() if x not in allocated):
            taken = [
                (offset, offset + x.bytes)
                for x, offset in offsets.items()
                if not users[x] <= before
            ]
            first_free = 0
            for start, end in sorted(taken):
                if first_free + storage.bytes > start:
                    first_free = max(first_free, round_up(end, ALIGNMENT))
            offsets[storage] = first_free
    return offsets, max((offset + storage.bytes for storage, offset in offsets.items()), default=0)
