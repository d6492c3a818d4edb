"""The stages between an array and one pixel for each sample, of which gates and global averages are made."""

import math

from workbench._engines.native.plan import BatchPlan
from workbench._engines.native.tiles import Tiles
from workbench._graph.shapes import Shape
from workbench._kernels.layers.elementwise import Pooled, spread, sum_positions
from workbench._kernels.runtime.processor import ROW_BYTES


def is_pixel_of(pixel: Shape, shape: Shape) -> bool:
    """Whether one shape is a single pixel with the channels of the other, which has several."""
    return math.prod(pixel) == pixel[-1] == shape[-1] < math.prod(shape)


def emit_spread(plan: BatchPlan, shape: Shape, pixel: Tiles, x: Tiles | None = None, *, divisor: int = 1) -> Tiles:
    """Repeat a pixel at every position, perhaps times x."""
    out = plan.buffer(shape)
    arguments = Pooled(
        pixel.buffer, math.prod(shape[:-1]), divisor, x and x.buffer, out=out, pooled_pitch=shape[-1] * ROW_BYTES
    )
    plan.emit_rows(spread, arguments, shape, reads=("x",), writes="out", lazy=True)
    return Tiles(out)


def emit_position_sum(plan: BatchPlan, shape: Shape, x: Tiles, y: Tiles | None = None, *, divisor: int = 1) -> Tiles:
    """Sum x over the positions, perhaps times y."""
    pixel = plan.buffer(shape[-1:])
    arguments = Pooled(pixel, math.prod(shape[:-1]), divisor, x.buffer, y and y.buffer)
    plan.emit_rows(sum_positions, arguments, shape, reads=("x", "y"), writes="pooled", whole_tiles=True)
    return Tiles(pixel)
