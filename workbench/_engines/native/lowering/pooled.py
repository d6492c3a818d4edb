"""The calls between an array and one pixel for each sample, of which gates and global averages are made."""

import math

from workbench._engines.native.lowering.fused_reads import read_through_activation
from workbench._engines.native.plan import BatchPlan
from workbench._engines.native.tiles import Tiles
from workbench._graph.shapes import Shape
from workbench._kernels.layers.elementwise import PositionSum, sum_positions
from workbench._kernels.runtime.program import KernelCall, task_count
from workbench._kernels.runtime.threads import thread_count


def is_pixel_of(pixel: Shape, shape: Shape) -> bool:
    """Whether one shape is a single pixel with the channels of the other, which has several."""
    return math.prod(pixel) == pixel[-1] == shape[-1] < math.prod(shape)


def emit_gating(plan: BatchPlan, shape: Shape, x: Tiles, gate: Tiles) -> Tiles:
    fields = read_through_activation(x, shape)
    return plan.spread(shape, gate=gate.buffer, **({"x": x.buffer} if fields["x"] is x.buffer else fields))


def emit_position_sum(plan: BatchPlan, shape: Shape, x: Tiles, y: Tiles | None = None) -> Tiles:
    """Sum x times y over the positions. Without y, take the mean."""
    pixel = plan.buffer(shape[-1:])
    cycles = x.buffer.size / 3
    blocks = -(-task_count(cycles, min(thread_count(), plan.tiles * shape[-1])) // plan.tiles)
    fields = read_through_activation(x, shape)
    arguments = PositionSum(pixel, y and y.buffer, math.prod(shape[:-1]), shape[-1], blocks, **fields)
    plan.emit(KernelCall(sum_positions, arguments, plan.tiles * blocks, cycles))
    return Tiles(pixel)
