"""The layers with weights."""

import math
from functools import partial

import numpy as np

from workbench._engines.native.packed import Fields, Matrix
from workbench._engines.native.plan import MOST_SHARDS, NATIVE, Lowered, Plan
from workbench._engines.native.shortcuts import MOST_TERMS, is_gated
from workbench._engines.native.tiles import Tiles
from workbench._engines.native.wiring import Reads
from workbench._graph.node import Node
from workbench._graph.shapes import OUTSIDE
from workbench._graph.store import Buffer, Floats
from workbench._kernels import gated
from workbench._kernels.buffers import AddressTable, Scratch, zeros
from workbench._kernels.linear import Product, WeightGradient
from workbench._kernels.nonzeros import SIFTINGS
from workbench._kernels.processor import LANES, REGISTER, ROW_BYTES
from workbench._kernels.program import Call, task_count
from workbench._kernels.threads import thread_count
from workbench._ops.linear import Conv, ConvTranspose, Dense, Weighted

_MOST_ROWS = 512
"""Output rows of a task: every panel adds to them, so they should stay in the second-level cache."""


_MOST_SHARDED_WEIGHTS = 2**19
"""A shard keeps a tile's activations in one core's cache, which saves a third of a small sparse step, but costs a copy
of the gradient."""
_MOST_SITES_A_SHARD = 1024
_GATED_FROM = 0.9
"""The effort from which it is quicker to skip a gradient's zeros than a mask's."""


def sources_of(plan: Plan, matrix: Matrix, buffer: Scratch, reads: Reads) -> AddressTable:
    """For each site and tap, the address of the pixel that it reads in its own tile."""
    inside = np.tile(reads.positions != OUTSIDE, (plan.tiles, 1))
    tile_starts = np.arange(plan.tiles, dtype=np.int64) * (4 * buffer.size // plan.tiles)
    offsets = np.add.outer(tile_starts, reads.positions * (reads.channels * ROW_BYTES)).reshape(inside.shape)
    return AddressTable(buffer, offsets * inside - matrix.shifts(reads), inside, zeros(reads.channels, LANES))


def forward_cycles(plan: Plan, matrix: Matrix) -> float:
    return plan.tiles * matrix.wiring.output_positions * (matrix.entries + 4 * matrix.wiring.rows) * 40 / REGISTER


def _product(plan: Plan, matrix: Matrix, sources: AddressTable, y: Scratch, rows: int, fields: Fields) -> Call:
    sites, taps = sources.offsets.shape
    cycles = forward_cycles(plan, matrix)
    wanted = task_count(cycles, sites * math.ceil(rows / 6))
    # Few sites cannot be shared out evenly, so their rows are.
    parts, blocks = (wanted, 1) if sites >= 4 * wanted else (common := math.gcd(sites, wanted), wanted // common)
    blocks = min(rows, blocks * math.ceil(rows / blocks / _MOST_ROWS))
    subtotals = Scratch(y.size) if matrix.mask.size // rows > MOST_TERMS else None
    fields = fields | {"skips_zeros": plan.training and not plan.inspect and subtotals is None and rows >= 32}
    arguments = Product(sources, taps, y, sites, rows, blocks, padding=sources.outside, subtotals=subtotals, **fields)
    return Call(matrix.product, arguments, parts * blocks, cycles)


def _shards(matrix: Matrix, sites: int, chunk: int) -> int:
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


def _gated_weight_gradient(plan: Plan, node: Node, matrix: Matrix, x: Scratch, dy: Scratch) -> Call:
    rows, columns, cycles = matrix.wiring.rows, matrix.wiring.columns, forward_cycles(plan, matrix)
    bias = plan.gradient_of(node.name, Buffer.BIAS) if Buffer.BIAS in node.parameter_shapes else None
    arguments = gated.GatedGradient(
        *(x, dy, plan.tiles, rows, columns, SIFTINGS, Scratch(rows * gated.LIST_FLOATS), np.empty(rows, np.int64)),
        bias_grads=bias,
        **matrix.full_gradient(plan.gradient_of(node.name, Buffer.WEIGHTS)),
    )
    # Each task turns all of x, which takes as long as some thirty rows.
    tasks = task_count(cycles, max(min(thread_count(), rows // 16), rows // 256))
    return Call(gated.gated_weight_gradient, arguments, tasks, cycles)


def multiplied(plan: Plan, node: Node, matrix: Matrix, x: Tiles, bias: Floats | None) -> tuple[Tiles, AddressTable]:
    sources, y = sources_of(plan, matrix, x.buffer, matrix.wiring.forward), plan.buffer(node.output_shape)
    plan.emit(call := _product(plan, matrix, sources, y, matrix.wiring.rows, matrix.forward() | {"bias": bias}))
    return Tiles.written_by(call, y), sources


def weighted_backward(
    plan: Plan, node: Node, x: Tiles, sources: AddressTable, grad: Tiles, wanted: bool
) -> list[Tiles]:
    matrix, own = plan.parameters.matrices[node.name], []
    if plan.trains(node) and matrix.effort >= _GATED_FROM and not plan.inspect and is_gated(plan.graph, node):
        own = [_gated_weight_gradient(plan, node, matrix, x.buffer, grad.buffer)]
    elif plan.trains(node):
        own = [_weight_gradient(plan, node, matrix, sources, grad.buffer)]
    if not wanted:
        plan.emit(*own)
        return []
    plan.phases[0].extend(matrix.before_backward())
    readers, dx = sources_of(plan, matrix, grad.buffer, matrix.wiring.backward), plan.buffer(node.input_shape)
    input_gradient = _product(plan, matrix, readers, dx, matrix.wiring.channels, matrix.backward())
    plan.emit(input_gradient, *own)
    return [Tiles.written_by(input_gradient, dx)]


@NATIVE.register(Dense, Conv, ConvTranspose)
def _weighted(op: Weighted, node: Node, plan: Plan, x: Tiles) -> Lowered:
    bias = plan.parameters.vector(node.name, Buffer.BIAS)
    y, sources = multiplied(plan, node, plan.parameters.matrices[node.name], x, bias)
    return y, partial(weighted_backward, plan, node, x, sources)
