"""Training a 3 x 3 convolution by Winograd's method. Predictions never use it, since it rounds a little more."""

import math

import numpy as np
from numpy.typing import NDArray

from workbench._engines.native.geometry import TapTable
from workbench._engines.native.lowering.matmul import indirection_table, reordered_gradient, reordered_weights
from workbench._engines.native.plan import BatchPlan
from workbench._engines.native.stages import MOST_SHARDS, MOST_SITES_PER_SHARD
from workbench._engines.native.tiles import Tiles
from workbench._graph.node import Node
from workbench._graph.shapes import OUTSIDE, Shape, round_up
from workbench._graph.store import Floats
from workbench._kernels.matmul import winograd
from workbench._kernels.matmul.winograd import BLOCK, POINTS, SIDE, STRIPS, WIDTH
from workbench._kernels.runtime.buffers import AddressTable, Scratch
from workbench._kernels.runtime.program import KernelCall, task_count
from workbench._kernels.runtime.threads import thread_count

_MOST_SHARDED_FLOATS = 2**20
_FEWEST_SHARDS = 4


def _patch_table(plan: BatchPlan, array: Scratch, shape: Shape, grid: Shape, margins: Shape, side: int) -> AddressTable:
    """The address of each pixel of each patch. The patches cover `grid`, and begin `margins` above and left of it."""
    rows, columns = (
        np.add.outer(np.arange(0, size, SIDE) - margin, np.arange(side))
        for size, margin in zip(grid[:2], margins, strict=True)
    )
    rows = rows[:, None, :, None]
    columns = columns[None, :, None, :]
    is_inside = (rows >= 0) & (rows < shape[0]) & (columns >= 0) & (columns < shape[1])
    positions = np.where(is_inside, rows * shape[1] + columns, OUTSIDE).reshape(-1, side * side)
    return indirection_table(plan, array, TapTable(positions, np.zeros(side * side, np.int64), shape[-1]))


def _places(node: Node, block: int, size: int, *, backward: bool) -> NDArray[np.int32]:
    """Each weight's place in an array of (block of target channels, tap, `size`). Backward, the filters are flipped."""
    row, tap, channel = np.indices((node.output_shape[-1], 9, node.input_shape[-1]), np.int32, sparse=True)
    target, tap, source = (channel, 8 - tap, row) if backward else (row, tap, channel)
    return np.ascontiguousarray((target // block * 9 + tap) * size + source * block + target % block)


def _call(plan: BatchPlan, node: Node, source: Scratch, target: Scratch, shards: int, *, backward: bool) -> KernelCall:
    source_shape, target_shape = (node.input_shape, node.output_shape)[:: -1 if backward else 1]
    blocks = math.ceil(target_shape[-1] / BLOCK)
    size = round_up(source_shape[-1] * BLOCK, WIDTH)
    places = _places(node, BLOCK, size, backward=backward)
    taps = reordered_weights(plan, plan.parameters.matrices[node.name], places, blocks * 9 * size)
    filters = Scratch(blocks * POINTS * size)
    transforming = winograd.Filters(taps, filters, blocks, size)
    plan.phases[1].append(KernelCall.split(winograd.transform_filters, transforming, cycles=filters.size, most=blocks))

    margins = tuple(2 - axis.before if backward else axis.before for axis in node.axes)
    sources = _patch_table(plan, source, source_shape, target_shape, margins, SIDE + 2)
    targets = _patch_table(plan, target, target_shape, target_shape, (0, 0), SIDE)
    patches = len(sources.offsets)
    cycles = patches * STRIPS * filters.size * (1 + backward)
    tasks = task_count(cycles, min(shards, 2 * thread_count()))  # Each has its own scratch, which should stay cached.
    scratch_bytes = winograd.scratch_bytes(source_shape[-1])
    arguments = winograd.Winograd(
        *(patches, shards, sources, source_shape[-1], targets, targets.outside, target_shape[-1], filters, 4 * size),
        *(Scratch(tasks * scratch_bytes // 4), scratch_bytes),
    )
    return KernelCall(winograd.winograd, arguments, tasks, cycles)


def _strip_count(plan: BatchPlan, shape: Shape) -> int:
    return plan.tiles * math.ceil(shape[0] / SIDE) * math.ceil(shape[1] / SIDE) * STRIPS


def emit_winograd(plan: BatchPlan, node: Node, x: Tiles, bias: Floats | None) -> Tiles:
    y = plan.buffer(node.output_shape)
    call = _call(plan, node, x.buffer, y, _strip_count(plan, node.output_shape), backward=False)
    call.set(bias=bias)
    plan.emit(call)
    return Tiles(y, fuse_relu=lambda: call.set(fuse_relu=True))


def emit_winograd_backward(plan: BatchPlan, node: Node, x: Tiles, grad: Tiles) -> Tiles:
    """Emit the gradients of the weights and of the input, and return the input's."""
    shape = node.input_shape
    strips = _strip_count(plan, shape)
    groups = math.ceil(shape[-1] / WIDTH)
    size = round_up(node.output_shape[-1], BLOCK) * WIDTH
    shard_floats = groups * POINTS * size
    affordable = min(MOST_SHARDS, strips, max(_FEWEST_SHARDS, _MOST_SHARDED_FLOATS // shard_floats))
    shards = 1 << max(affordable, strips // MOST_SITES_PER_SHARD).bit_length() - 1
    grads = Scratch(shards * shard_floats)
    dx = plan.buffer(shape)
    call = _call(plan, node, grad.buffer, dx, shards, backward=True)
    call.set(inputs=_patch_table(plan, x.buffer, shape, shape, (0, 0), SIDE), grads=grads, shard_bytes=4 * shard_floats)
    plan.emit(call)
    taps = reordered_gradient(plan, node, _places(node, WIDTH, size, backward=True), groups * 9 * size, 1)
    transforming = winograd.Filters(taps, grads, groups, size, shards)
    plan.emit(KernelCall.split(winograd.transform_gradients, transforming, cycles=grads.size / 2, most=groups))
    return Tiles(dx)
