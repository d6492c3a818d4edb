"""Training a 3 x 3 convolution by Winograd's method. Predictions never use it, since it rounds a little more."""

import math

import numpy as np
from numpy.typing import NDArray

from workbench._engines.native.geometry import TapTable
from workbench._engines.native.lowering.matmul import indirection_table, reordered_gradient, reordered_weights
from workbench._engines.native.packed import Matrix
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


def _patch_table(
    plan: BatchPlan, array: Scratch, shape: Shape, grid: Shape, befores: list[int], side: int
) -> AddressTable:
    """The address of each pixel of each patch. The patches cover `grid`, and begin `befores` ahead of it."""
    rows, columns = (
        np.add.outer(np.arange(0, size, SIDE) - before, np.arange(side))
        for size, before in zip(grid[:2], befores, strict=True)
    )
    rows = rows[:, None, :, None]
    columns = columns[None, :, None, :]
    is_inside = (rows >= 0) & (rows < shape[0]) & (columns >= 0) & (columns < shape[1])
    positions = np.where(is_inside, rows * shape[1] + columns, OUTSIDE).reshape(-1, side * side)
    return indirection_table(plan, array, TapTable(positions, np.zeros(side * side, np.int64), shape[-1]))


def _index_of(
    target: NDArray[np.int32], tap: NDArray[np.int32], source: NDArray[np.int32], block: int, size: int
) -> NDArray[np.int32]:
    """Each weight's place in an array of (block of target channels, tap, source channel, block)."""
    return np.ascontiguousarray((target // block * 9 + tap) * size + source * block + target % block)


def _emit(
    plan: BatchPlan, node: Node, source: Scratch, *, backward: bool, **fields: object
) -> tuple[KernelCall, Scratch]:
    matrix = plan.parameters.matrices[node.name]
    row, tap, channel = np.indices((matrix.geometry.rows, 9, matrix.geometry.channels), np.int32, sparse=True)
    source_shape, target_shape = (node.input_shape, node.output_shape)[:: -1 if backward else 1]
    befores = [2 - axis.before if backward else axis.before for axis in node.axes]
    blocks = math.ceil(target_shape[-1] / BLOCK)
    size = round_up(source_shape[-1] * BLOCK, WIDTH)
    index_of = _index_of(channel, 8 - tap, row, BLOCK, size) if backward else _index_of(row, tap, channel, BLOCK, size)
    filters = Scratch(blocks * POINTS * size)
    transforming = winograd.Filters(reordered_weights(plan, matrix, index_of, blocks * 9 * size), filters, blocks, size)
    plan.phases[1].append(
        KernelCall.split(winograd.transform_filters, transforming, cycles=filters.size / 2, most=blocks)
    )

    target = plan.buffer(target_shape)
    sources = _patch_table(plan, source, source_shape, target_shape, befores, SIDE + 2)
    targets = _patch_table(plan, target, target_shape, target_shape, [0, 0], SIDE)
    patches = len(sources.offsets)
    cycles = patches * STRIPS * filters.size * (1 + backward)
    shards = fields.pop("shards", patches * STRIPS)
    tasks = task_count(cycles, min(shards, 2 * thread_count()))  # Each has its own scratch, which should stay cached.
    scratch_bytes = winograd.scratch_bytes(source_shape[-1])
    arguments = winograd.Winograd(
        *(patches, shards, sources, source_shape[-1], targets, targets.outside, target_shape[-1], filters, 4 * size),
        *(Scratch(tasks * scratch_bytes // 4), scratch_bytes),
        **fields,
    )
    call = KernelCall(winograd.winograd, arguments, tasks, cycles)
    plan.emit(call)
    return call, target


def emit_winograd(plan: BatchPlan, node: Node, x: Tiles, bias: Floats | None) -> Tiles:
    call, y = _emit(plan, node, x.buffer, backward=False, bias=bias)
    return Tiles(y, fuse_relu=lambda: call.set(fuse_relu=True))


def emit_winograd_backward(plan: BatchPlan, node: Node, matrix: Matrix, x: Tiles, grad: Tiles) -> Tiles:
    """Emit the gradients of the weights and of the input, and return the input's."""
    geometry = matrix.geometry
    inputs = _patch_table(plan, x.buffer, node.input_shape, node.input_shape, [0, 0], SIDE)
    units = len(inputs.offsets) * STRIPS
    groups = math.ceil(geometry.channels / WIDTH)
    size = round_up(geometry.rows, BLOCK) * WIDTH
    affordable = max(_FEWEST_SHARDS, _MOST_SHARDED_FLOATS // (groups * POINTS * size))
    shards = 1 << max(min(MOST_SHARDS, affordable, units), units // MOST_SITES_PER_SHARD).bit_length() - 1
    grads = Scratch(shards * groups * POINTS * size)
    _, dx = _emit(
        plan,
        node,
        grad.buffer,
        backward=True,
        shards=shards,
        inputs=inputs,
        grads=grads,
        shard_bytes=4 * grads.size // shards,
    )
    row, tap, channel = np.indices((geometry.rows, 9, geometry.channels), np.int32, sparse=True)
    taps = reordered_gradient(plan, node, _index_of(channel, 8 - tap, row, WIDTH, size), groups * 9 * size, 1)
    transforming = winograd.Filters(taps, grads, groups, size, shards)
    plan.emit(KernelCall.split(winograd.transform_gradients, transforming, cycles=grads.size / 2, most=groups))
    return Tiles(dx)
