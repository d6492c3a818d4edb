"""The layers with weights."""

import math
from functools import partial

import numpy as np

from workbench._engines.native.dense_matrix import DenseMatrix
from workbench._engines.native.packed import Fields, Matrix
from workbench._engines.native.plan import MOST_SHARDS, NATIVE, Lowered, Plan
from workbench._engines.native.shortcuts import FEWEST_COLUMNS, MOST_TERMS, is_gated
from workbench._engines.native.tiles import Tiles
from workbench._engines.native.wiring import Reads
from workbench._graph.node import Node
from workbench._graph.shapes import OUTSIDE
from workbench._graph.store import Buffer, Floats
from workbench._kernels import gated, sifted
from workbench._kernels.buffers import AddressTable, Scratch, zeros
from workbench._kernels.linear import Product, WeightGradient
from workbench._kernels.listed import ORDERS, PITCH, list_floats
from workbench._kernels.processor import HAS_AVX512, LANES, REGISTER, ROW_BYTES
from workbench._kernels.program import Call, task_count
from workbench._kernels.threads import thread_count
from workbench._ops.linear import ConvTranspose, Dense, Weighted

_MOST_ROWS = 512
"""Output rows of a task: every panel adds to them, so they should stay in the second-level cache."""
_FEWEST_SIFTED_ROWS = 64
_SIFTED_PERCENT = 35 if HAS_AVX512 else 80
"""Of x: so many nonzeros, each with its own loads, take as long as all of it."""
_ROWS_A_LISTING = 22
"""Listing x takes as long as the products of so many full rows."""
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


def _product(plan: Plan, matrix: Matrix, sources: AddressTable, y: Scratch, rows: int, fields: Fields) -> Product:
    subtotals = Scratch(y.size) if matrix.mask.size // rows > MOST_TERMS else None
    fields = fields | {"skips_zeros": plan.training and not plan.inspect and subtotals is None and rows >= 32}
    sites, taps = sources.offsets.shape
    return Product(sources, taps, y, sites, rows, 1, padding=sources.outside, subtotals=subtotals, **fields)


def _shared_out(product: Product, tasks: int, by_rows: bool) -> tuple[int, int]:
    """Into how many ranges to cut the sites, and the rows. Few sites cannot be shared out evenly, so their rows are."""
    parts = 1 if by_rows else tasks if product.sites >= 4 * tasks else math.gcd(product.sites, tasks)
    blocks = tasks // parts
    return parts, min(product.rows, blocks * math.ceil(product.rows / blocks / _MOST_ROWS))


def _product_call(plan: Plan, matrix: Matrix, product: Product, by_rows: bool = False) -> Call:
    cycles = forward_cycles(plan, matrix)
    parts, blocks = _shared_out(product, task_count(cycles, product.sites * math.ceil(product.rows / 6)), by_rows)
    return Call(matrix.product, product._replace(blocks=blocks), parts * blocks, cycles)


def _sifted_call(plan: Plan, matrix: Matrix, product: Product, by_rows: bool) -> Call:
    """Each task lists x for itself. So there is one for each thread, and it must have rows enough to repay that."""
    cycles = forward_cycles(plan, matrix)
    tasks = task_count(cycles, thread_count())
    parts, blocks = _shared_out(product, tasks, by_rows and product.rows >= tasks * _FEWEST_SIFTED_ROWS)
    if product.rows < blocks * _FEWEST_SIFTED_ROWS:
        return _product_call(plan, matrix, product, by_rows)
    own = sifted.scratch_floats(math.ceil(product.rows / blocks))
    product = product._replace(
        blocks=blocks,
        in_full=matrix.product.address,
        most_percent=int(_SIFTED_PERCENT * (0.9 - _ROWS_A_LISTING * blocks / product.rows)),
        origins=plan.feed.origins_of(product.sources.scratch),
        orders=ORDERS,
        scratch=Scratch(own * parts * blocks),
        scratch_bytes=4 * own,
    )
    return Call(sifted.sifted_product, product, parts * blocks, cycles)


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


def _skips_zero_gradients(plan: Plan, node: Node, matrix: Matrix) -> bool:
    is_trained = plan.training and plan.trains(node) and not plan.inspect
    return is_trained and matrix.effort >= _GATED_FROM and is_gated(plan.graph, node)


def _gated_weight_gradient(plan: Plan, node: Node, matrix: Matrix, x: Scratch, dy: Scratch) -> Call:
    rows, columns, cycles = matrix.wiring.rows, matrix.wiring.columns, forward_cycles(plan, matrix)
    bias = plan.gradient_of(node.name, Buffer.BIAS) if Buffer.BIAS in node.parameter_shapes else None
    # Each task turns all of x, which takes as long as some thirty rows.
    tasks = task_count(cycles, max(min(thread_count(), rows // 16), rows // 256))
    own = list_floats(math.ceil(rows / tasks))
    arguments = gated.GatedGradient(
        *(x, dy, plan.tiles, rows, columns, ORDERS, zeros(PITCH // 4), Scratch(tasks * own), 4 * own),
        bias_grads=bias,
        origins=plan.feed.origins_of(x),
        **matrix.full_gradient(plan.gradient_of(node.name, Buffer.WEIGHTS)),
    )
    return Call(gated.gated_weight_gradient, arguments, tasks, cycles)


def multiplied(plan: Plan, node: Node, matrix: Matrix, x: Tiles, bias: Floats | None) -> tuple[Tiles, AddressTable]:
    sources, y = sources_of(plan, matrix, x.buffer, matrix.wiring.forward), plan.buffer(node.output_shape)
    rows, is_plain = matrix.wiring.rows, isinstance(node.op, Dense) and node.positions == 1
    product = _product(plan, matrix, sources, y, rows, matrix.forward() | {"bias": bias})
    # Where there are more weights than inputs, a core does best to keep the rows whose gradient and update it has.
    by_rows = _skips_zero_gradients(plan, node, matrix) and rows > plan.tiles * LANES
    if by_rows:
        plan.updated_by_rows[node.name, Buffer.WEIGHTS] = matrix.places_of_rows()
    is_long = FEWEST_COLUMNS <= matrix.wiring.columns <= MOST_TERMS
    sifts = is_plain and is_long and isinstance(matrix, DenseMatrix) and not plan.inspect
    plan.emit(call := (_sifted_call if sifts else _product_call)(plan, matrix, product, by_rows))
    return Tiles.written_by(call, y), sources


def weighted_backward(
    plan: Plan, node: Node, x: Tiles, sources: AddressTable, grad: Tiles, wanted: bool
) -> list[Tiles]:
    matrix, own = plan.parameters.matrices[node.name], []
    if _skips_zero_gradients(plan, node, matrix):
        own = [_gated_weight_gradient(plan, node, matrix, x.buffer, grad.buffer)]
    elif plan.trains(node):
        own = [_weight_gradient(plan, node, matrix, sources, grad.buffer)]
    if not wanted:
        plan.emit(*own)
        return []
    plan.phases[0].extend(matrix.before_backward())
    readers, dx = sources_of(plan, matrix, grad.buffer, matrix.wiring.backward), plan.buffer(node.input_shape)
    product = _product(plan, matrix, readers, dx, matrix.wiring.channels, matrix.backward())
    input_gradient = _product_call(plan, matrix, product)
    plan.emit(input_gradient, *own)
    return [Tiles.written_by(input_gradient, dx)]


@NATIVE.register(Dense, ConvTranspose)
def weighted(op: Weighted, node: Node, plan: Plan, x: Tiles) -> Lowered:
    bias = plan.parameters.vector(node.name, Buffer.BIAS)
    y, sources = multiplied(plan, node, plan.parameters.matrices[node.name], x, bias)
    return y, partial(weighted_backward, plan, node, x, sources)
