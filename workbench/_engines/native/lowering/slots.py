"""A convolution's output gradient as slots, and the weights' gradient that is computed from them."""

import numpy as np
from numpy.typing import NDArray

from workbench._engines.native.geometry import ConvGeometry
from workbench._engines.native.lowering.fused_reads import read_through_norm_gradient
from workbench._engines.native.lowering.matmul import (
    banded_reads,
    forward_cycles,
    indirection_table,
    reordered_gradient,
    shard_count,
)
from workbench._engines.native.packed import Matrix
from workbench._engines.native.plan import BatchPlan
from workbench._engines.native.stages import Stage
from workbench._engines.native.tiles import Tiles
from workbench._graph.node import Node
from workbench._graph.shapes import round_up
from workbench._kernels.matmul.slots import COLUMNS, SLOT, SlotGradient, Slots, slot_weight_gradient, transpose_slots
from workbench._kernels.runtime.buffers import Scratch


def slot_places(geometry: ConvGeometry) -> tuple[int, NDArray[np.int32]]:
    """The output channels in whole slots, and each weight's place in the order of the kernels that read slots."""
    width = round_up(geometry.rows, SLOT)
    row, tap, channel = np.indices((geometry.rows, geometry.taps, geometry.channels), np.int32, sparse=True)
    return width, np.ascontiguousarray((channel * geometry.taps + tap) * width + row)


def emit_slots(plan: BatchPlan, node: Node, grad: Tiles, shards: int) -> Scratch:
    """Emit the transposition of a layer's gradient, which also sums the bias's."""
    rows = node.output_shape[-1]
    slots = plan.buffer((node.positions, round_up(rows, SLOT)))
    fields = read_through_norm_gradient(grad, node.output_shape) | plan.bias_fields(node, grad, shards)
    arguments = Slots(rows, slots, sites=plan.tiles * node.positions, **fields)
    plan.emit(Stage(transpose_slots, arguments, slots.size / 4, reads=("y", "grad"), writes="out", shards=shards))
    return slots


def emit_slot_gradient(plan: BatchPlan, node: Node, matrix: Matrix, x: Tiles, grad: Tiles) -> None:
    geometry = matrix.geometry
    sites = plan.tiles * node.positions
    shards = shard_count(matrix, sites)
    dy = emit_slots(plan, node, grad, shards)
    width, index_of = slot_places(geometry)
    grads = reordered_gradient(plan, node, index_of, (geometry.columns + 1) * width, shards)
    table = indirection_table(plan, x.buffer, geometry.forward)
    arguments = SlotGradient(
        table, table.outside, geometry.taps, geometry.channels, dy, width // SLOT, grads, grads[0].nbytes, sites=sites
    )
    prefetches = max(1, geometry.columns // COLUMNS) * width // SLOT
    reads = banded_reads(matrix, "dy")
    cycles = forward_cycles(plan, matrix)
    plan.emit(Stage(slot_weight_gradient, arguments, cycles, reads=reads, shards=shards, prefetches=prefetches))
