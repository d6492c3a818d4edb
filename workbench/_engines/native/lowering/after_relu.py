"""A convolution that reads a ReLU, and in training visits only the inputs that are not 0."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._engines.native.lowering.fused_reads import (
    gradient_of_read,
    read_through_activation,
)
from workbench._engines.native.lowering.matmul import (
    banded_reads,
    forward_cycles,
    indirection_table,
    reordered_gradient,
    reordered_weights,
    shard_count,
)
from workbench._engines.native.lowering.slots import emit_slots, slot_places
from workbench._engines.native.packed import Matrix
from workbench._engines.native.plan import BatchPlan
from workbench._engines.native.stages import Stage
from workbench._engines.native.tiles import Tiles
from workbench._graph.node import Node
from workbench._graph.shapes import round_up
from workbench._graph.store import Floats
from workbench._kernels.matmul import relu_backward, relu_forward
from workbench._kernels.matmul.slots import SLOT
from workbench._kernels.runtime.buffers import Scratch
from workbench._kernels.runtime.processor import LANES


def emit_relu_forward(plan: BatchPlan, node: Node, matrix: Matrix, x: Tiles, bias: Floats | None) -> Tiles:
    rows = matrix.geometry.rows
    channels = matrix.geometry.channels
    width = relu_forward.OUTPUTS
    row, channel = np.indices((rows, channels), np.int32, sparse=True)
    index_of = (row // width * channels + channel) * width + row % width
    weights = reordered_weights(plan, matrix, index_of, round_up(rows, width) * channels)
    y = plan.buffer(node.output_shape)
    arguments = relu_forward.ReluForward(
        y,
        rows,
        channels,
        weights,
        bias,
        moments=Scratch(-(-rows // width) * relu_forward.MOMENT_FLOATS),
        sites=plan.tiles * node.positions,
        **plan.idle_lanes(node.positions),
        **read_through_activation(x, node.input_shape),
    )
    cycles = forward_cycles(plan, matrix)
    prefetches = LANES * -(-rows // relu_forward.OUTPUTS)
    stage = Stage(
        relu_forward.relu_forward,
        arguments,
        cycles,
        reads=("x",),
        writes="y",
        private=("moments",),
        prefetches=prefetches,
    )
    plan.emit(stage)

    def fuse_sums(**arrays: NDArray[Any]) -> None:
        stage.set(**arrays)
        stage.shards = len(arrays["sums"])

    return Tiles(y, fuse_relu=lambda: stage.set(fuse_relu=True), fuse_sums=fuse_sums)


def emit_relu_backward(plan: BatchPlan, node: Node, matrix: Matrix, x: Tiles, grad: Tiles) -> Tiles:
    """Emit both gradients, and return the input's."""
    geometry = matrix.geometry
    sites = plan.tiles * geometry.input_positions
    shards = shard_count(matrix, sites)
    dy = emit_slots(plan, node, grad, shards)
    width, index_of = slot_places(geometry)
    weights = reordered_weights(plan, matrix, index_of, geometry.columns * width)
    grads = reordered_gradient(plan, node, index_of, weights.size, shards)

    table = indirection_table(plan, dy, geometry.backward._replace(channels=width))
    dx = plan.buffer(node.input_shape)
    arguments = relu_backward.ReluBackward(
        *(dx, table, table.outside, geometry.taps, width // SLOT, geometry.channels),
        *(weights, grads, grads[0].nbytes),
        sites=sites,
        **read_through_activation(x, node.input_shape),
    )
    reads = banded_reads(matrix, "x")
    cycles = forward_cycles(plan, matrix)
    stage = Stage(
        relu_backward.relu_backward,
        arguments,
        cycles,
        reads=reads,
        writes="dx",
        shards=shards,
        prefetches=geometry.channels,
    )
    plan.emit(stage)
    return gradient_of_read(stage, x, dx)
