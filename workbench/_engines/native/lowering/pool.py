"""Pools and interpolation."""

import math
from typing import Any

from workbench._engines.native.lowering.pooled import emit_position_sum, is_pixel_of
from workbench._engines.native.plan import NATIVE, BatchPlan, Lowered
from workbench._engines.native.tiles import Tiles
from workbench._graph.node import Node
from workbench._graph.shapes import Shape
from workbench._kernels.pooling import pool
from workbench._kernels.runtime.buffers import Scratch
from workbench._kernels.runtime.processor import LANES
from workbench._kernels.runtime.program import KernelCall
from workbench._ops.pool import (
    AdaptiveAvgPool,
    AdaptiveMaxPool,
    Averaging,
    AvgPool,
    Interpolate,
    Maximizing,
    MaxPool,
    tables_of,
)
from workbench._pooling.calls import Part, WindowTable, pooling_calls
from workbench._pooling.variants import tile_variant


def emit_pool(
    plan: BatchPlan, operation: int, links: WindowTable, x: Tiles, shapes: tuple[Shape, Shape], **fields: Any
) -> tuple[KernelCall, Scratch]:
    """Emit a pool, and return its last call and its output. A tile is pooled as an array with 64 times the channels."""
    *axes, channels = shapes[0]
    out = plan.buffer(shapes[1])
    fields |= {"x": x.buffer, "x_positions": math.prod(axes), "out": out}
    variant = tile_variant(operation)
    phases = pooling_calls(
        operation, links, plan.tiles, channels * LANES, lambda stage: [Part(stage, variant)], **fields
    )
    for (call,) in phases:
        plan.emit(call)
    return call, out


@NATIVE.register(AvgPool, AdaptiveAvgPool, Interpolate)
def _average(op: Averaging, node: Node, plan: BatchPlan, x: Tiles) -> Lowered:
    shape = node.input_shape
    # A prediction keeps the pool's own order of additions, which the kernels for one sample share.
    if plan.training and isinstance(op, AdaptiveAvgPool) and is_pixel_of(node.output_shape, shape):
        average = emit_position_sum(plan, shape, x)
        return average, lambda grad, needs_input_grad: [plan.spread(shape, shared=grad.buffer)]
    tables = tables_of(op, node.input_shape)
    _, y = emit_pool(plan, pool.SUMS, tables.windows, x, (node.input_shape, node.output_shape))

    def backward(grad: Tiles, needs_input_grad: bool) -> list[Tiles]:
        _, dx = emit_pool(plan, pool.SUMS, tables.readers, grad, (node.output_shape, node.input_shape))
        return [Tiles(dx)]

    return Tiles(y), backward


def emit_max_pool_gradient(
    plan: BatchPlan, node: Node, grad: Tiles, indices: Scratch | None
) -> tuple[KernelCall, Scratch]:
    """Emit the gradient of a max pool, and return its call and its output."""
    assert isinstance(node.op, Maximizing)
    readers = tables_of(node.op, node.input_shape).readers
    shapes = (node.output_shape, node.input_shape)
    return emit_pool(plan, pool.MAX_GRADIENT, readers, grad, shapes, indices=indices)


@NATIVE.register(MaxPool, AdaptiveMaxPool)
def _maximum(op: Maximizing, node: Node, plan: BatchPlan, x: Tiles) -> Lowered:
    tables = tables_of(op, node.input_shape)
    indices = plan.buffer(node.output_shape) if plan.training else None
    operation = pool.MAXIMA_AND_INDICES if plan.training else pool.MAXIMA
    _, y = emit_pool(plan, operation, tables.windows, x, (node.input_shape, node.output_shape), indices=indices)

    def backward(grad: Tiles, needs_input_grad: bool) -> list[Tiles]:
        call, dx = emit_max_pool_gradient(plan, node, grad, indices)
        # The input at an argmax is positive exactly where the pool's output is, and that is the smaller array to read.
        return [Tiles(dx, fuse_relu_gradient=lambda relu_output: call.set(relu_output=y))]

    return Tiles(y), backward
