"""The calls between an array and one pixel for each sample, of which gates and global averages are made."""

import math

from workbench._engines.native.lowering.activations import read_through_activation
from workbench._engines.native.plan import BatchPlan
from workbench._engines.native.tiles import Tiles
from workbench._graph.shapes import Shape
from workbench._kernels.layers.elementwise import PositionSum, Spread, spread, sum_positions
from workbench._kernels.runtime.program import KernelCall, task_count
from workbench._kernels.runtime.threads import thread_count


def is_pixel_of(pixel: Shape, shape: Shape) -> bool:
    """Whether one shape is a single pixel with the channels of the other, which has several."""
    return math.prod(pixel) == pixel[-1] == shape[-1] < math.prod(shape)


def emit_spread(plan: BatchPlan, shape: Shape, pixel: Tiles, x: Tiles | None = None) -> Tiles:
    """Multiply x by a pixel. Without x, share the pixel out among the positions."""
    out = plan.buffer(shape)
    arguments = Spread(pixel.buffer, x and x.buffer, out, math.prod(shape[:-1]))
    plan.emit_rows(spread, arguments, shape, reads=("x",), writes="out", lazy=True)
    return Tiles(out)


def emit_position_sum(plan: BatchPlan, shape: Shape, x: Tiles, y: Tiles | None = None) -> Tiles:
    """Sum x times y over the positions. Without y, take the mean."""
    pixel = plan.buffer(shape[-1:])
    cycles = x.buffer.size / 3
    blocks = -(-task_count(cycles, min(thread_count(), plan.tiles * shape[-1])) // plan.tiles)
    fields = read_through_activation(x, shape)
    arguments = PositionSum(pixel, y and y.buffer, math.prod(shape[:-1]), shape[-1], blocks, **fields)
    plan.emit(KernelCall(sum_positions, arguments, plan.tiles * blocks, cycles))
    return Tiles(pixel)
