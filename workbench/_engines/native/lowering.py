"""The native back end: the kernel calls that each op adds to a plan."""

import math
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from workbench._engines.native.packed import Fields, Matrix
from workbench._engines.native.plan import NATIVE, Lowered, Plan
from workbench._engines.native.tiles import Tiles
from workbench._engines.native.wiring import Reads
from workbench._graph.node import Node, Op
from workbench._graph.shapes import OUTSIDE, Shape
from workbench._graph.store import Buffer
from workbench._kernels import elementwise, norm, pool
from workbench._kernels.buffers import AddressTable, Scratch, zeros
from workbench._kernels.linear import Product, WeightGradient
from workbench._kernels.processor import LANES, REGISTER, ROW_BYTES
from workbench._kernels.program import Call, task_count
from workbench._ops import activations
from workbench._ops.dropout import Dropout
from workbench._ops.linear import Conv, Dense, Weighted
from workbench._ops.merge import Add
from workbench._ops.norm import BatchNorm
from workbench._ops.pool import AdaptiveAvgPool, Averaging, AvgPool, MaxPool, tables_of
from workbench._ops.reshape import Flatten
from workbench._pooling.calls import Links, pooling_calls, tile_form
from workbench._values import stock_class

_MOST_ROWS = 512
"""Output rows of a task: every panel adds to them, so they should stay in the second-level cache."""
_MOST_SHARDS = 16
_MOST_SHARDED_WEIGHTS = 2**19
"""A shard keeps a tile's activations in one core's cache, which saves a third of a small sparse step, but costs a copy
of the gradient."""
# Equal terms all round the same way, so a float32 sum of n of them drifts by about n * 1e-8.
_MOST_TERMS = 8192
_MOST_SITES_A_SHARD = 1024
_NORM_BUFFERS = (Buffer.WEIGHTS, Buffer.BIAS, Buffer.RUNNING_MEAN, Buffer.RUNNING_VAR)


def _sources(plan: Plan, matrix: Matrix, buffer: Scratch, reads: Reads) -> AddressTable:
    """For each site and tap, the address of the pixel that it reads in its own tile."""
    inside = np.tile(reads.positions != OUTSIDE, (plan.tiles, 1))
    tile_starts = np.arange(plan.tiles, dtype=np.int64) * (4 * buffer.size // plan.tiles)
    offsets = np.add.outer(tile_starts, reads.positions * (reads.channels * ROW_BYTES)).reshape(inside.shape)
    return AddressTable(buffer, offsets * inside - matrix.shifts(reads), inside, zeros(reads.channels, LANES))


def _cycles(plan: Plan, matrix: Matrix) -> float:
    return plan.tiles * matrix.wiring.output_positions * (matrix.entries + 4 * matrix.wiring.rows) * 40 / REGISTER


def _product(plan: Plan, matrix: Matrix, sources: AddressTable, y: Scratch, rows: int, fields: Fields) -> Call:
    sites, taps = sources.offsets.shape
    cycles = _cycles(plan, matrix)
    wanted = task_count(cycles, sites * math.ceil(rows / 6))
    # Few sites cannot be shared out evenly, so their rows are.
    parts, blocks = (wanted, 1) if sites >= 4 * wanted else (common := math.gcd(sites, wanted), wanted // common)
    blocks = min(rows, blocks * math.ceil(rows / blocks / _MOST_ROWS))
    subtotals = Scratch(y.size) if matrix.mask.size // rows > _MOST_TERMS else None
    arguments = Product(sources, taps, y, sites, rows, blocks, padding=sources.outside, subtotals=subtotals, **fields)
    return Call(matrix.product, arguments, parts * blocks, cycles)


def _shards(matrix: Matrix, sites: int, chunk: int) -> int:
    most = max(1, min(_MOST_SHARDS, sites // chunk, _MOST_SHARDED_WEIGHTS // matrix.mask.size))
    if sites > most * _MOST_SITES_A_SHARD:
        # As many shards as sites in each, but in no more memory than the output's gradient takes.
        most = max(most, min(math.isqrt(sites), sites * LANES // matrix.wiring.columns))
    return 1 << most.bit_length() - 1


def _weight_gradient(plan: Plan, node: Node, matrix: Matrix, sources: AddressTable, dy: Scratch) -> Call:
    sites, taps = sources.offsets.shape
    chunk = min(sites, matrix.chunk)
    shards = _shards(matrix, sites, chunk)
    cycles = _cycles(plan, matrix)
    blocks = math.ceil(task_count(cycles, shards * math.ceil(matrix.wiring.rows / 3)) / shards)
    grads = plan.gradient_of(node.name, Buffer.WEIGHTS, shards)
    bias = plan.gradient_of(node.name, Buffer.BIAS, shards) if Buffer.BIAS in node.parameter_shapes else None
    arguments = WeightGradient(
        *(sources, taps, dy, sites, matrix.wiring.rows, blocks, chunk),
        *(grads, grads[0].nbytes, bias, 0 if bias is None else bias[0].nbytes),
        **matrix.gradient(),
    )
    return Call(matrix.weight_gradient, arguments, shards * blocks, cycles)


@NATIVE.register(Dense, Conv)
def _weighted(op: Weighted, node: Node, plan: Plan, x: Tiles) -> Lowered:
    matrix = plan.parameters.matrices[node.name]
    wiring = matrix.wiring
    sources, y = _sources(plan, matrix, x.buffer, wiring.forward), plan.buffer(node.output_shape)
    fields = matrix.forward() | {"bias": plan.parameters.vector(node.name, Buffer.BIAS)}
    plan.emit(forward := _product(plan, matrix, sources, y, wiring.rows, fields))

    def backward(grad: Tiles, wanted: bool) -> list[Tiles]:
        weight_gradient = _weight_gradient(plan, node, matrix, sources, grad.buffer)
        if not wanted:
            plan.emit(weight_gradient)
            return []
        plan.phases[0].extend(matrix.before_backward())
        readers, dx = _sources(plan, matrix, grad.buffer, wiring.backward), plan.buffer(node.input_shape)
        input_gradient = _product(plan, matrix, readers, dx, wiring.channels, matrix.backward())
        plan.emit(input_gradient, weight_gradient)
        return [Tiles.written_by(input_gradient, dx)]

    return Tiles.written_by(forward, y), backward


@NATIVE.register(BatchNorm)
def _batch_norm(op: BatchNorm, node: Node, plan: Plan, x: Tiles) -> Lowered:
    channels, sites = node.input_shape[-1], plan.tiles * node.positions
    count = plan.batch * node.positions if plan.training else 0
    if count == 1:
        raise ValueError(
            f"layer {node.name!r} needs more than one value a channel in training: use a batch of 2 or more"
        )
    shards, cycles = min(sites, _MOST_SHARDS), 20 * sites * channels
    sums, terms = zeros(shards, channels, 2, dtype=np.float64), zeros(channels, norm.TERMS)
    scale, shift, mean, variance = (plan.parameters.vector(node.name, key) for key in _NORM_BUFFERS)
    settings, inverse_deviations = np.array([op.momentum, op.eps]), np.zeros(channels)
    settling = norm.Settle(
        channels, count, sums, shards, x.buffer, scale, shift, mean, variance, settings, terms, inverse_deviations
    )
    passes = norm.Normalize(x.buffer, sites, math.prod(node.input_shape[:-1]), channels, plan.batch, terms, sums=sums)

    y = plan.buffer(node.output_shape)
    if plan.training:
        plan.emit(Call(norm.channel_sums, passes, shards, cycles))
        plan.emit(Call(norm.settle, settling))
    else:
        plan.phases[0].append(Call(norm.settle, settling._replace(x=None)))
    plan.emit(forward := Call.split(norm.apply_terms, passes._replace(out=y), cycles=cycles, most=sites))

    def backward(grad: Tiles, wanted: bool) -> list[Tiles]:
        scale_grads, shift_grads = (plan.gradient_of(node.name, key) for key in (Buffer.WEIGHTS, Buffer.BIAS))
        plan.emit(Call(norm.channel_sums, passes._replace(grad=grad.buffer), shards, cycles))
        plan.emit(Call(norm.settle, settling._replace(scale_grads=scale_grads, shift_grads=shift_grads)))
        if not wanted:
            return []
        dx = plan.buffer(node.input_shape)
        plan.emit(Call.split(norm.apply_terms, passes._replace(grad=grad.buffer, out=dx), cycles=cycles, most=sites))
        return [Tiles(dx)]

    return Tiles(y, rectify=lambda: forward.set(rectify=True)), backward


def _pooled(
    plan: Plan, work: int, links: Links, x: Tiles, shapes: tuple[Shape, Shape], **fields: Any
) -> tuple[Call, Scratch]:
    """A tile is a channels-last array with 64 times the channels."""
    (*axes, channels), out = shapes[0], plan.buffer(shapes[1])
    fields |= {"x": x.buffer, "x_positions": math.prod(axes), "out": out}
    form = tile_form(work)
    for call in pooling_calls(work, links, plan.tiles, channels * LANES, lambda stage: (stage, form), **fields):
        plan.emit(call)
    return call, out


@NATIVE.register(AvgPool, AdaptiveAvgPool)
def _average(op: Averaging, node: Node, plan: Plan, x: Tiles) -> Lowered:
    tables = tables_of(op, node.input_shape)
    _, y = _pooled(plan, pool.SUMS, tables.windows, x, (node.input_shape, node.output_shape))

    def backward(grad: Tiles, wanted: bool) -> list[Tiles]:
        return [Tiles(_pooled(plan, pool.SUMS, tables.readers, grad, (node.output_shape, node.input_shape))[1])]

    return Tiles(y), backward


@NATIVE.register(MaxPool)
def _maximum(op: MaxPool, node: Node, plan: Plan, x: Tiles) -> Lowered:
    tables = tables_of(op, node.input_shape)
    indices = plan.buffer(node.output_shape) if plan.training else None
    work = pool.MAXIMA_AND_INDICES if plan.training else pool.MAXIMA
    _, y = _pooled(plan, work, tables.windows, x, (node.input_shape, node.output_shape), indices=indices)

    def backward(grad: Tiles, wanted: bool) -> list[Tiles]:
        shapes = node.output_shape, node.input_shape
        call, dx = _pooled(plan, pool.ROUTES, tables.readers, grad, shapes, indices=indices)
        # The winner is positive exactly where the pool's output is, and that is the smaller array to read.
        return [Tiles(dx, gate=lambda rectified: call.set(gate=y))]

    return Tiles(y), backward


class _Function(NamedTuple):
    """An activation as the kernels know it."""

    kind: int
    setting: Callable[[Any], float] = lambda op: 0.0
    """The one number that they take from the op."""
    gradient_reads_input: bool = False
    """Otherwise it is given the output."""


_FUNCTIONS: dict[type, _Function] = {
    activations.ReLU: _Function(elementwise.RELU),
    activations.LeakyReLU: _Function(elementwise.LEAKY_RELU, lambda op: op.slope, gradient_reads_input=True),
    activations.Sigmoid: _Function(elementwise.SIGMOID),
    activations.Tanh: _Function(elementwise.TANH),
}


@NATIVE.register(*_FUNCTIONS)
def _activation(op: activations.Activation, node: Node, plan: Plan, x: Tiles) -> Lowered:
    kind, setting_of, gradient_reads_input = _FUNCTIONS[stock_class(op)]
    setting = np.array([setting_of(op)], np.float32)
    if kind == elementwise.RELU and x.rectify:
        x.rectify()
        y = x.buffer
    else:
        y = plan.buffer(node.output_shape)
        plan.emit_by_value(elementwise.activate, elementwise.Activation(kind, setting, y.size, x.buffer, y))

    def backward(grad: Tiles, wanted: bool) -> list[Tiles]:
        if kind == elementwise.RELU and grad.gate:
            grad.gate(y)
            return [grad.shared()]
        seen, dx = x.buffer if gradient_reads_input else y, plan.buffer(node.input_shape)
        arguments = elementwise.Activation(kind, setting, y.size, seen, dx, grad.buffer)
        plan.emit_by_value(elementwise.activation_gradient, arguments)
        return [Tiles(dx)]

    return Tiles(y), backward


@NATIVE.register(Flatten)
def _unchanged(op: Op, node: Node, plan: Plan, x: Tiles) -> Lowered:
    return x, lambda grad, wanted: [grad]


@NATIVE.register(Dropout)
def _dropout(op: Dropout, node: Node, plan: Plan, x: Tiles) -> Lowered:
    if not plan.training or op.rate == 0:
        return _unchanged(op, node, plan, x)
    salt = zlib.crc32(str(plan.graph.nodes.index(node)).encode())
    threshold = round(op.rate * 2**elementwise.RANDOM_BITS)
    scale = np.array([1 / (1 - op.rate) if op.rate < 1 else 0], np.float32)

    def dropped(values: Tiles) -> Tiles:
        out = plan.buffer(node.output_shape)
        arguments = elementwise.Drop(out.size, values.buffer, out, plan.feed.keys, salt, threshold, scale)
        plan.emit_by_value(elementwise.drop, arguments)
        return Tiles(out)

    return dropped(x), lambda grad, wanted: [dropped(grad)]


@NATIVE.register(Add)
def _add(op: Add, node: Node, plan: Plan, first: Tiles, second: Tiles) -> Lowered:
    return plan.sum(node.output_shape, first, second), lambda grad, wanted: [grad.shared(), grad.shared()]
