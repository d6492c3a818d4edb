"""The ops that move values, and those that merge several inputs."""

import math
from typing import Any

import numpy as np

from workbench._engines.native.lowering.pooled import emit_gating, emit_position_sum, is_pixel_of
from workbench._engines.native.plan import NATIVE, BatchPlan, Lowered, identity
from workbench._engines.native.tiles import Tiles
from workbench._graph.node import Node
from workbench._graph.shapes import OUTSIDE, Shape
from workbench._graph.store import Ints
from workbench._kernels.layers.row_sums import RowSums, sum_rows
from workbench._kernels.runtime.buffers import Scratch
from workbench._kernels.runtime.processor import LANES
from workbench._kernels.runtime.program import KernelCall
from workbench._ops.merge import Add, BroadcastAdd, Broadcasting, Join, Multiply
from workbench._ops.reshape import Flatten, Move, Rearrange, keeps_order, sources_of


def _rows(shape: Shape) -> Ints:
    return np.arange(math.prod(shape)).reshape(shape)


def _row_sums_call(
    plan: BatchPlan,
    out: Scratch,
    targets: Ints,
    counts: Ints | int,
    terms: list[tuple[Tiles, Ints]],
    *,
    adds: bool = False,
) -> KernelCall:
    """A call in which each of the rows `targets` of `out` sums its count of terms.

    A term is a row of one array, or the product of rows of two arrays, or with `adds` their sum.
    """
    starts = np.zeros(targets.size + 1, np.int64)
    np.cumsum(np.broadcast_to(counts, targets.size), out=starts[1:])
    row_floats = plan.tiles * LANES
    operands: list[Any] = []
    for tiles, rows in terms:
        operands += [tiles.buffer, tiles.buffer.size // row_floats, rows.astype(np.int32).ravel()]
    written = targets.astype(np.int32).ravel()
    arguments = RowSums(plan.tiles, targets.size, starts, written, out, out.size // row_floats, *operands)
    cycles = 16 * plan.tiles * (int(starts[-1]) + targets.size)
    return KernelCall.split(sum_rows, arguments._replace(adds=adds), cycles=cycles, most=plan.tiles * targets.size)


def _emit_row_sums(
    plan: BatchPlan, shape: Shape, counts: Ints | int, terms: list[tuple[Tiles, Ints]], *, adds: bool = False
) -> Tiles:
    """Emit the sums for all the rows of a new buffer of that shape."""
    out = plan.buffer(shape)
    call = _row_sums_call(plan, out, _rows(shape), counts, terms, adds=adds)
    plan.emit(call)
    return Tiles.written_by(call, out)


def _input_gradient(plan: BatchPlan, shape: Shape, sources: Ints, grad: Tiles, *factors: tuple[Tiles, Ints]) -> Tiles:
    """The gradient of an input of that shape, which each output read at `sources`, perhaps times a factor."""
    sources = sources.ravel()
    readers = np.argsort(sources, kind="stable")[np.count_nonzero(sources == OUTSIDE) :]
    counts = np.bincount(sources[readers], minlength=math.prod(shape))
    factor_terms = [(tiles, rows.ravel()[readers]) for tiles, rows in factors]
    return _emit_row_sums(plan, shape, counts, [(grad, readers), *factor_terms])


def broadcast_to(plan: BatchPlan, x: Tiles, shape: Shape, target_shape: Shape) -> Tiles:
    if shape == target_shape:
        return x
    return _emit_row_sums(plan, target_shape, 1, [(x, np.broadcast_to(_rows(shape), target_shape))])


@NATIVE.register(Flatten, Rearrange)
def _move(op: Move, node: Node, plan: BatchPlan, x: Tiles) -> Lowered:
    if keeps_order(node):
        return identity(x)
    sources = sources_of(node).ravel()
    is_inside = sources != OUTSIDE
    y = _emit_row_sums(plan, node.output_shape, is_inside.astype(np.int64), [(x, sources[is_inside])])
    return y, lambda grad, needs_input_grad: [_input_gradient(plan, node.input_shape, sources, grad)]


@NATIVE.register(Add)
def _add(op: Add, node: Node, plan: BatchPlan, first: Tiles, second: Tiles) -> Lowered:
    return plan.sum(node.output_shape, first, second), lambda grad, needs_input_grad: [grad.shared(), grad.shared()]


def _gated(plan: BatchPlan, shape: Shape, inputs: tuple[Tiles, ...], gate_index: int) -> Lowered:
    """Multiply one of two inputs by the other, which is a single pixel."""
    gate = inputs[gate_index]
    x = inputs[1 - gate_index]

    def backward(grad: Tiles, needs_input_grad: bool) -> list[Tiles]:
        grads = [emit_gating(plan, shape, grad, gate)]
        grads.insert(gate_index, emit_position_sum(plan, shape, x, grad))
        return grads

    return emit_gating(plan, shape, x, gate), backward


@NATIVE.register(BroadcastAdd, Multiply)
def _broadcast(op: Broadcasting, node: Node, plan: BatchPlan, *inputs: Tiles) -> Lowered:
    shapes = [earlier.output_shape for earlier in node.inputs]
    adds = isinstance(op, BroadcastAdd)
    for index, shape in enumerate(shapes):
        if not adds and is_pixel_of(shape, shapes[1 - index]):
            return _gated(plan, node.output_shape, inputs, index)
    reads = [(x, np.broadcast_to(_rows(shape), node.output_shape)) for x, shape in zip(inputs, shapes, strict=True)]

    def backward(grad: Tiles, needs_input_grad: bool) -> list[Tiles]:
        return [
            _input_gradient(plan, shape, rows, grad, *([] if adds else [other]))
            for shape, (_, rows), other in zip(shapes, reads, reads[::-1], strict=True)
        ]

    return _emit_row_sums(plan, node.output_shape, 1, reads, adds=adds), backward


@NATIVE.register(Join)
def _join(op: Join, node: Node, plan: BatchPlan, *inputs: Tiles) -> Lowered:
    shapes = [earlier.output_shape for earlier in node.inputs]
    y = plan.buffer(node.output_shape)
    parts = np.split(_rows(node.output_shape), np.cumsum([shape[-1] for shape in shapes[:-1]], dtype=int), axis=-1)
    calls = [_row_sums_call(plan, y, part, 1, [(x, _rows(part.shape))]) for x, part in zip(inputs, parts, strict=True)]
    plan.emit(*calls)

    def fuse_relu() -> None:
        for call in calls:
            call.set(fuse_relu=True)

    def backward(grad: Tiles, needs_input_grad: bool) -> list[Tiles]:
        return [_emit_row_sums(plan, part.shape, 1, [(grad, part)]) for part in parts]

    return Tiles(y, fuse_relu), backward
