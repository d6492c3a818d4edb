"""The layers with weights."""

import math
from functools import partial

from workbench._engines.native.dense_matrix import DenseMatrix
from workbench._engines.native.lowering.products import (
    forward_cycles,
    product_call,
    product_of,
    sifted_call,
    sources_of,
)
from workbench._engines.native.packed import Matrix
from workbench._engines.native.plan import MOST_SHARDS, NATIVE, Lowered, Plan
from workbench._engines.native.shortcuts import FEWEST_COLUMNS, MOST_TERMS, is_gated
from workbench._engines.native.tiles import Tiles
from workbench._graph.graph import Graph
from workbench._graph.node import Node
from workbench._graph.store import Buffer, Floats
from workbench._kernels.matmul import relu_gradient
from workbench._kernels.matmul.linear import WeightGradient
from workbench._kernels.matmul.nonzero_lists import PITCH, list_floats
from workbench._kernels.runtime.buffers import AddressTable, Scratch, zeros
from workbench._kernels.runtime.processor import LANES
from workbench._kernels.runtime.program import Call, task_count
from workbench._kernels.runtime.threads import thread_count
from workbench._kernels.simd.nonzeros import SIFTINGS
from workbench._ops.linear import ConvTranspose, Dense, Weighted

_MOST_SHARDED_WEIGHTS = 2**19
"""The most weights in all the shards of a gradient. A shard keeps a tile's activations in one core's cache, which saves
a third of a small sparse step, but it costs a copy of the gradient."""
_MOST_SITES_A_SHARD = 1024
_GATED_FROM = 0.9
"""The relative cost of a matrix from which it is quicker to skip a gradient's zeros than a mask's."""


def _shards(matrix: Matrix, sites: int, chunk: int) -> int:
    """The number of shards of a weight gradient, which is a power of two."""
    most = max(1, min(MOST_SHARDS, sites // chunk, _MOST_SHARDED_WEIGHTS // matrix.mask.size))
    if sites > most * _MOST_SITES_A_SHARD:
        # As many shards as sites in each, but in no more memory than the output's gradient takes.
        most = max(most, min(math.isqrt(sites), sites * LANES // matrix.wiring.columns))
    return 1 << most.bit_length() - 1


def _weight_gradient(plan: Plan, node: Node, matrix: Matrix, sources: AddressTable, dy: Scratch) -> Call:
    sites, taps = sources.offsets.shape
    chunk = min(sites, matrix.chunk)
    shards = _shards(matrix, sites, chunk)
    cycles = forward_cycles(plan, matrix)
    blocks = math.ceil(task_count(cycles, shards * math.ceil(matrix.wiring.rows / 3)) / shards)
    grads = plan.gradient_of(node.name, Buffer.WEIGHTS, shards)
    bias = plan.gradient_of(node.name, Buffer.BIAS, shards) if Buffer.BIAS in node.parameter_shapes else None
    arguments = WeightGradient(
        *(sources, taps, dy, sites, matrix.wiring.rows, blocks, chunk),
        *(grads, grads[0].nbytes, bias, 0 if bias is None else bias[0].nbytes),
        **matrix.gradient(),
    )
    return Call(matrix.weight_gradient, arguments, shards * blocks, cycles)


def _skips_zero_gradients(plan: Plan, node: Node, matrix: Matrix) -> bool:
    is_trained = plan.training and plan.trains(node) and not plan.inspect
    return is_trained and matrix.effort >= _GATED_FROM and is_gated(plan.graph, node)


def _gated_weight_gradient(plan: Plan, node: Node, matrix: Matrix, x: Scratch, dy: Scratch) -> Call:
    rows = matrix.wiring.rows
    columns = matrix.wiring.columns
    cycles = forward_cycles(plan, matrix)
    bias = plan.gradient_of(node.name, Buffer.BIAS) if Buffer.BIAS in node.parameter_shapes else None
    # Each task transposes all of x, which takes as long as some thirty rows.
    tasks = task_count(cycles, max(min(thread_count(), rows // 16), rows // 256))
    own = list_floats(math.ceil(rows / tasks))
    arguments = relu_gradient.GatedGradient(
        *(x, dy, plan.tiles, rows, columns, SIFTINGS, zeros(PITCH // 4), Scratch(tasks * own), 4 * own),
        bias_grads=bias,
        origins=plan.feed.origins_of(x),
        **matrix.full_gradient(plan.gradient_of(node.name, Buffer.WEIGHTS)),
    )
    return Call(relu_gradient.gated_weight_gradient, arguments, tasks, cycles)


def _alone_reads_input(graph: Graph, node: Node) -> bool:
    """Whether the network's input reaches a node by a path with no other readers."""
    while node.inputs and len(graph.readers[node.inputs[0].name]) == 1:
        node = node.inputs[0]
    return node is graph.input


def multiplied(plan: Plan, node: Node, matrix: Matrix, x: Tiles, bias: Floats | None) -> tuple[Tiles, AddressTable]:
    """Emit a layer's forward product, and return its output and its indirection table."""
    sources = sources_of(plan, matrix, x.buffer, matrix.wiring.forward)
    y = plan.buffer(node.output_shape)
    product = product_of(plan, matrix, sources, y, matrix.wiring.rows, matrix.forward() | {"bias": bias})
    gates = _skips_zero_gradients(plan, node, matrix)
    # Where there are more weights than inputs, a core does best to keep the rows whose gradient and update it has.
    by_rows = gates and product.rows > plan.tiles * LANES
    if by_rows:
        plan.updated_by_rows[node.name, Buffer.WEIGHTS] = matrix.places_of_rows()
    is_full = isinstance(node.op, Dense) and node.positions == 1 and isinstance(matrix, DenseMatrix)
    if is_full and FEWEST_COLUMNS <= matrix.wiring.columns <= MOST_TERMS and not plan.inspect:
        spares_input = gates and x.buffer is plan.feed.tiles.buffer and _alone_reads_input(plan.graph, node)
        call = sifted_call(plan, matrix, product, by_rows, spares_input=spares_input)
    else:
        call = product_call(plan, matrix, product, by_rows)
    plan.emit(call)
    return Tiles.written_by(call, y), sources


def weighted_backward(
    plan: Plan, node: Node, x: Tiles, sources: AddressTable, grad: Tiles, wanted: bool
) -> list[Tiles]:
    """Emit the gradients of a layer's weights and, if it is needed, of its input."""
    matrix = plan.parameters.matrices[node.name]
    own = []
    if _skips_zero_gradients(plan, node, matrix):
        own = [_gated_weight_gradient(plan, node, matrix, x.buffer, grad.buffer)]
    elif plan.trains(node):
        own = [_weight_gradient(plan, node, matrix, sources, grad.buffer)]
    if not wanted:
        plan.emit(*own)
        return []
    plan.phases[0].extend(matrix.before_backward())
    readers = sources_of(plan, matrix, grad.buffer, matrix.wiring.backward)
    dx = plan.buffer(node.input_shape)
    product = product_of(plan, matrix, readers, dx, matrix.wiring.channels, matrix.backward())
    input_gradient = product_call(plan, matrix, product)
    plan.emit(input_gradient, *own)
    return [Tiles.written_by(input_gradient, dx)]


@NATIVE.register(Dense, ConvTranspose)
def weighted(op: Weighted, node: Node, plan: Plan, x: Tiles) -> Lowered:
    bias = plan.parameters.vector(node.name, Buffer.BIAS)
    y, sources = multiplied(plan, node, plan.parameters.matrices[node.name], x, bias)
    return y, partial(weighted_backward, plan, node, x, sources)
