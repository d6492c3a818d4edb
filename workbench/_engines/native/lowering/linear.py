"""The layers with weights."""

import math
from functools import partial

from workbench._engines.native.dense_matrix import DenseMatrix
from workbench._engines.native.fusion import FEWEST_COLUMNS, MOST_TERMS, is_large_dense_before_relu
from workbench._engines.native.lowering.after_relu import emit_relu_backward, emit_relu_forward
from workbench._engines.native.lowering.depthwise import depthwise_backward, emit_depthwise, is_depthwise
from workbench._engines.native.lowering.matmul import (
    banded_reads,
    forward_cycles,
    goes_by_tiles,
    indirection_table,
    matmul_arguments,
    matmul_call,
    shard_count,
    sparse_input_call,
)
from workbench._engines.native.lowering.slots import emit_slot_gradient
from workbench._engines.native.lowering.sparse_backward import emit_sparse_backward
from workbench._engines.native.lowering.winograd import emit_winograd, emit_winograd_backward
from workbench._engines.native.packed import Matrix
from workbench._engines.native.plan import NATIVE, BatchPlan, Lowered, is_normed
from workbench._engines.native.shortcuts import (
    suits_relu_backward,
    suits_relu_forward,
    suits_slot_gradient,
    winograd_cost,
)
from workbench._engines.native.sparse_matrix import SparseMatrix
from workbench._engines.native.stages import Stage, fewest_shards
from workbench._engines.native.tiles import Tiles
from workbench._graph.graph import Graph
from workbench._graph.node import Node
from workbench._graph.store import Buffer, Floats
from workbench._kernels.matmul import relu_gradient
from workbench._kernels.matmul.arguments import WeightGradient
from workbench._kernels.runtime.buffers import Scratch, zeros
from workbench._kernels.runtime.processor import LANES
from workbench._kernels.runtime.program import KernelCall, task_count
from workbench._kernels.runtime.threads import thread_count
from workbench._ops.linear import ConvTranspose, Dense, Weighted

_FEWEST_BANDED_SHARDS = 8
_RELU_GRADIENT_FROM = 0.9
"""The relative cost of a matrix from which it is quicker to skip a gradient's zeros than a mask's."""


def _has_many_shards(plan: BatchPlan, matrix: Matrix) -> bool:
    """Whether a layer is a convolution that threads can share by sites alone, each with its own gradient."""
    positions = min(matrix.geometry.input_positions, matrix.geometry.output_positions)
    return positions > 1 and shard_count(matrix, plan.tiles * positions) >= _FEWEST_BANDED_SHARDS


def _is_dense_in_bands(plan: BatchPlan, matrix: Matrix) -> bool:
    return isinstance(matrix, DenseMatrix) and _has_many_shards(plan, matrix)


def _weight_gradient(plan: BatchPlan, node: Node, matrix: Matrix, x: Scratch, grad: Tiles) -> KernelCall:
    geometry = matrix.geometry
    indirection = indirection_table(plan, x, geometry.forward, matrix)
    sites, taps = indirection.offsets.shape
    chunk = min(sites, matrix.chunk)
    shards = shard_count(matrix, sites, chunk)
    cycles = forward_cycles(plan, matrix)
    fields = plan.gradient_fields(node, grad, shards) | matrix.gradient()
    fields["is_normed"] = is_normed(node, grad)
    arguments = WeightGradient(indirection, taps, grad.buffer, sites, geometry.rows, 1, chunk, **fields)
    if _has_many_shards(plan, matrix) or (shards == sites and goes_by_tiles(plan, sites)):
        return Stage(
            *(matrix.weight_gradient, arguments, cycles),
            reads=banded_reads(matrix, "dy"),
            shards=shards,
            site_multiple=chunk,
            prefetches=matrix.gradient_prefetches(),
        )
    blocks = math.ceil(task_count(cycles, shards * math.ceil(geometry.rows / 3)) / shards)
    return KernelCall(matrix.weight_gradient, arguments._replace(blocks=blocks), shards * blocks, cycles)


def _emit_bias_gradient(plan: BatchPlan, node: Node, grad: Tiles) -> None:
    """Emit the bias's gradient alone, as that of a matrix with no columns."""
    sites = plan.tiles * node.positions
    shards = fewest_shards(sites)
    fields = plan.bias_fields(node, grad, shards) | dict.fromkeys(("grads", "shard_bytes", "tap_of", "offset_of"), 0)
    if fields["bias_grads"] is not None:
        arguments = WeightGradient(None, 0, grad.buffer, sites, node.output_shape[-1], 1, DenseMatrix.chunk, **fields)
        plan.emit(Stage(DenseMatrix.weight_gradient, arguments, grad.buffer.size / 8, reads=("dy",), shards=shards))


def _skips_zero_gradients(plan: BatchPlan, node: Node, matrix: Matrix) -> bool:
    is_trained = plan.training and plan.trains(node) and not plan.inspect
    return is_trained and matrix.relative_cost >= _RELU_GRADIENT_FROM and is_large_dense_before_relu(plan.graph, node)


def _relu_weight_gradient(plan: BatchPlan, node: Node, matrix: Matrix, x: Scratch, dy: Scratch) -> KernelCall:
    rows = matrix.geometry.rows
    columns = matrix.geometry.columns
    cycles = forward_cycles(plan, matrix)
    bias = plan.allocate_gradient(node.name, Buffer.BIAS) if Buffer.BIAS in node.parameter_shapes else None
    # Each task transposes all of x, which takes as long as some thirty rows.
    tasks = task_count(cycles, max(min(thread_count(), rows // 16), rows // 256))
    arguments = relu_gradient.ReluWeightGradient(
        x=x,
        dy=dy,
        tiles=plan.tiles,
        rows=rows,
        columns=columns,
        zeros=zeros(relu_gradient.WIDTH),
        bits=Scratch(2 * plan.tiles * rows),
        bias_grads=bias,
        sample_table=plan.loader.sample_table_of(x),
        **matrix.full_gradient(plan.allocate_gradient(node.name, Buffer.WEIGHTS)),
    )
    return KernelCall(relu_gradient.relu_weight_gradient, arguments, tasks, cycles)


def _is_only_reader_of_input(graph: Graph, node: Node) -> bool:
    """Whether the network's input reaches a node by a path with no other readers."""
    while node.inputs and len(graph.readers[node.inputs[0].name]) == 1:
        node = node.inputs[0]
    return node is graph.input


def emit_matmul(plan: BatchPlan, node: Node, matrix: Matrix, x: Tiles, bias: Floats | None) -> Tiles:
    """Emit a layer's forward product."""
    if is_depthwise(matrix.geometry):
        return emit_depthwise(plan, node, matrix, x, bias)
    if plan.training and not plan.inspect:
        if winograd_cost(node, backward=False) < matrix.relative_cost:
            return emit_winograd(plan, node, x, bias)
        if _is_dense_in_bands(plan, matrix) and suits_relu_forward(node):
            return emit_relu_forward(plan, node, matrix, x, bias)
    indirection = indirection_table(plan, x.buffer, matrix.geometry.forward, matrix)
    y = plan.buffer(node.output_shape)
    matmul = matmul_arguments(plan, matrix, indirection, y, matrix.geometry.rows, matrix.forward() | {"bias": bias})
    skips_zero_gradients = _skips_zero_gradients(plan, node, matrix)
    # Where there are more weights than inputs, a core does best to keep the rows whose gradient and update it has.
    by_rows = skips_zero_gradients and matmul.rows > plan.tiles * LANES
    if by_rows:
        plan.updated_by_rows[node.name, Buffer.WEIGHTS] = matrix.row_partition()
    is_dense = isinstance(node.op, Dense) and node.positions == 1 and isinstance(matrix, DenseMatrix)
    if is_dense and FEWEST_COLUMNS <= matrix.geometry.columns <= MOST_TERMS and not plan.inspect:
        reads_input = x.buffer is plan.loader.tiles.buffer
        may_skip_packing = skips_zero_gradients and reads_input and _is_only_reader_of_input(plan.graph, node)
        call = sparse_input_call(plan, matrix, matmul, by_rows, may_skip_packing=may_skip_packing)
    else:
        call = matmul_call(plan, matrix, matmul, by_rows)
    plan.emit(call)
    return Tiles.written_by(call, y)


def weighted_backward(plan: BatchPlan, node: Node, x: Tiles, grad: Tiles, needs_input_grad: bool) -> list[Tiles]:
    """Emit the gradients of a layer's weights and, if it is needed, of its input."""
    matrix = plan.parameters.matrices[node.name]
    if is_depthwise(matrix.geometry):
        return depthwise_backward(plan, node, x, grad, needs_input_grad)
    may_take_shortcuts = plan.trains(node) and not plan.inspect
    if needs_input_grad and may_take_shortcuts:
        if winograd_cost(node, backward=True) < matrix.relative_cost:
            matrix.prepare_backward()
            _emit_bias_gradient(plan, node, grad)
            return [emit_winograd_backward(plan, node, x, grad)]
        if _is_dense_in_bands(plan, matrix) and suits_relu_backward(node):
            return [emit_relu_backward(plan, node, matrix, x, grad)]
        if isinstance(matrix, SparseMatrix) and _has_many_shards(plan, matrix):
            _emit_bias_gradient(plan, node, grad)
            return [emit_sparse_backward(plan, node, matrix, x, grad)]
    reads_slots = may_take_shortcuts and not needs_input_grad and is_normed(node, grad) and suits_slot_gradient(node)
    weight_calls = []
    if _skips_zero_gradients(plan, node, matrix):
        weight_calls = [_relu_weight_gradient(plan, node, matrix, x.buffer, grad.buffer)]
    elif reads_slots and _is_dense_in_bands(plan, matrix):
        emit_slot_gradient(plan, node, matrix, x, grad)
    elif plan.trains(node):
        weight_calls = [_weight_gradient(plan, node, matrix, x.buffer, grad)]
    if not needs_input_grad:
        plan.emit(*weight_calls)
        return []
    plan.phases[0].extend(matrix.before_backward())
    backward_table = indirection_table(plan, grad.buffer, matrix.geometry.backward, matrix)
    dx = plan.buffer(node.input_shape)
    matmul = matmul_arguments(plan, matrix, backward_table, dx, matrix.geometry.channels, matrix.backward())
    input_gradient = matmul_call(plan, matrix, matmul)
    plan.emit(*weight_calls, input_gradient)
    return [Tiles.written_by(input_gradient, dx)]


@NATIVE.register(Dense, ConvTranspose)
def weighted(op: Weighted, node: Node, plan: BatchPlan, x: Tiles) -> Lowered:
    bias = plan.parameters.vector(node.name, Buffer.BIAS)
    y = emit_matmul(plan, node, plan.parameters.matrices[node.name], x, bias)
    return y, partial(weighted_backward, plan, node, x)
