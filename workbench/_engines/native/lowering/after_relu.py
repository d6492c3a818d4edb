"""A convolution that reads a ReLU, and in training visits only the inputs that are not 0."""

import numpy as np

from workbench._engines.native.lowering.fused_reads import (
    gradient_of_read,
    read_through_activation,
    read_through_norm_gradient,
)
from workbench._engines.native.lowering.matmul import (
    banded_reads,
    forward_cycles,
    indirection_table,
    reordered_gradient,
    reordered_weights,
    shard_count,
)
from workbench._engines.native.packed import Matrix
from workbench._engines.native.plan import BatchPlan
from workbench._engines.native.stages import Stage
from workbench._engines.native.tiles import Tiles
from workbench._graph.node import Node
from workbench._graph.shapes import round_up
from workbench._graph.store import Floats
from workbench._kernels.matmul import relu_backward, relu_forward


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
        sites=plan.tiles * node.positions,
        **read_through_activation(x, node.input_shape),
    )
    stage = Stage(relu_forward.relu_forward, arguments, forward_cycles(plan, matrix), reads=("x",), writes="y")
    plan.emit(stage)
    return Tiles(y, fuse_relu=lambda: stage.set(fuse_relu=True))


def emit_relu_backward(plan: BatchPlan, node: Node, matrix: Matrix, x: Tiles, grad: Tiles) -> Tiles:
    """Emit both gradients, and return the input's."""
    geometry = matrix.geometry
    width = round_up(geometry.rows, relu_backward.SLOT)
    slots = plan.buffer((geometry.output_positions, width))
    sites = plan.tiles * geometry.input_positions
    shards = shard_count(matrix, sites)
    fields = read_through_norm_gradient(grad, node.output_shape) | plan.bias_fields(node, grad, shards)
    transposing = relu_backward.Slots(geometry.rows, slots, sites=plan.tiles * node.positions, **fields)
    kernel = relu_backward.transpose_slots
    plan.emit(Stage(kernel, transposing, slots.size / 4, reads=("y", "grad"), writes="out", shards=shards))

    row, tap, channel = np.indices((geometry.rows, geometry.taps, geometry.channels), np.int32, sparse=True)
    index_of = np.ascontiguousarray((channel * geometry.taps + tap) * width + row)
    weights = reordered_weights(plan, matrix, index_of, geometry.columns * width)
    grads = reordered_gradient(plan, node, index_of, weights.size, shards)

    table = indirection_table(plan, slots, geometry.backward._replace(channels=width))
    dx = plan.buffer(node.input_shape)
    arguments = relu_backward.ReluBackward(
        *(dx, table, table.outside, geometry.taps, width // relu_backward.SLOT, geometry.channels),
        *(weights, grads, grads[0].nbytes),
        sites=sites,
        **read_through_activation(x, node.input_shape),
    )
    reads = banded_reads(matrix, "x")
    cycles = forward_cycles(plan, matrix)
    stage = Stage(relu_backward.relu_backward, arguments, cycles, reads=reads, writes="dx", shards=shards)
    plan.emit(stage)
    return gradient_of_read(stage, x, dx)
