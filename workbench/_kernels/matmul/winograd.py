"""3 x 3 convolutions by Winograd's F(4 x 4, 3 x 3), which needs 36 multiplies for 16 outputs instead of 144.

A *patch* is 4 x 4 outputs and the 6 x 6 inputs that they read. The inputs and the filters are transformed to 36
*points*, at each of which the layer is a plain matrix product, and the products are transformed back. The input's
gradient is the same, with the filters flipped. See Lavin and Gray, "Fast algorithms for convolutional neural networks".
"""

import math
from typing import NamedTuple

from workbench._kernels.layers.rows import clear
from workbench._kernels.runtime.jit import Kernel, Pointer, inlined
from workbench._kernels.runtime.memory import Address, floats, int64s, opaque, prefetch, split_range, stack_space
from workbench._kernels.runtime.processor import LANES, REGISTER, ROW_BYTES
from workbench._kernels.simd.functions import clamp_min, relu_floor
from workbench._kernels.simd.shuffles import load_transposed
from workbench._kernels.simd.vectors import Vector, full, load, multiply_add, store

SIDE = 4
POINTS = 36
WIDTH = 16
"""The floats of a vector: the lanes that are transformed at once, or for the weights' gradient, the channels."""
BLOCK = REGISTER // 2
"""The rows of a product that are summed in registers."""
_BYTES = 4 * WIDTH
STRIPS = LANES // WIDTH
_TEMPORARY_SPACE = (POINTS * _BYTES + 64) // 8
_PRODUCTS_STEP = (BLOCK + 1) * _BYTES
_TILE_STEP = (WIDTH + 1) * _BYTES

# The polynomials are evaluated at 0, +-A, +-B and infinity. These lose a few times less precision than 1 and 2 do.
_A = math.sqrt(0.5)
_B = math.sqrt(2)
_AT_A = 1 / (2 * _A**2 * (_A**2 - _B**2))
_AT_B = 1 / (2 * _B**2 * (_B**2 - _A**2))
_INPUT, _OUTPUT, _OUTPUT_ADJOINT, _FILTER, _FILTER_ADJOINT = range(5)
_Line = tuple[Vector, Vector, Vector, Vector, Vector, Vector]


@inlined
def _lengths(kind: int) -> tuple[int, int]:
    """The lengths of a line before and after a transform."""
    before = SIDE if kind == _OUTPUT_ADJOINT else 3 if kind == _FILTER else 6
    return before, SIDE if kind == _OUTPUT else 3 if kind == _FILTER_ADJOINT else 6


@inlined
def _transformed(kind: int, line: _Line) -> _Line:
    """One line's transform. Values past a line's length mean nothing."""
    x0, x1, x2, x3, x4, x5 = line
    if kind == _INPUT:
        even_a = multiply_add(x2, -2.0, x4)
        odd_a = multiply_add(x1, -2.0, x3)
        even_b = multiply_add(x2, -0.5, x4)
        odd_b = multiply_add(x1, -0.5, x3)
        first = multiply_add(x2, -2.5, x0 + x4)
        last = multiply_add(x3, -2.5, x1 + x5)
    elif kind == _OUTPUT_ADJOINT:
        even_a = multiply_add(x2, 0.5, x0)
        odd_a = multiply_add(x3, 0.5, x1)
        even_b = multiply_add(x2, 2.0, x0)
        odd_b = multiply_add(x3, 2.0, x1)
        first = x0
        last = x3
    elif kind == _FILTER:
        even_a = multiply_add(x2, 0.5, x0) * _AT_A
        odd_a = x1 * _AT_A
        even_b = multiply_add(x2, 2.0, x0) * _AT_B
        odd_b = x1 * _AT_B
        first = x0
        last = x2
    else:
        factor_a = _AT_A if kind == _FILTER_ADJOINT else 1.0
        factor_b = _AT_B if kind == _FILTER_ADJOINT else 1.0
        even_a = (x1 + x2) * factor_a
        odd_a = (x1 - x2) * (_A * factor_a)
        even_b = (x3 + x4) * factor_b
        odd_b = (x3 - x4) * (_B * factor_b)
        square = multiply_add(even_a, 0.5, even_b + even_b)
        cube = multiply_add(odd_a, 0.5, multiply_add(odd_b, 2.0, x5))
        return x0 + even_a + even_b, odd_a + odd_b, square + x5 if kind == _FILTER_ADJOINT else square, cube, x0, x0
    at_a = multiply_add(odd_a, _A, even_a), multiply_add(odd_a, -_A, even_a)
    return first, at_a[0], at_a[1], multiply_add(odd_b, _B, even_b), multiply_add(odd_b, -_B, even_b), last


@inlined
def _load_line(at: int, step: int, length: int) -> _Line:
    fourth = load(at + (3 * step if length > 3 else 0), WIDTH)
    last_two = at + (4 * step if length > 4 else 0)
    first_three = load(at, WIDTH), load(at + step, WIDTH), load(at + 2 * step, WIDTH)
    return (*first_three, fourth, load(last_two, WIDTH), load(last_two + step, WIDTH))


@inlined
def _store_line(at: int, step: int, length: int, line: _Line) -> None:
    store(at, line[0])
    store(at + step, line[1])
    store(at + 2 * step, line[2])
    if length > 3:
        store(at + 3 * step, line[3])
    if length > 4:
        store(at + 4 * step, line[4])
        store(at + 5 * step, line[5])


@inlined
def _transform_columns(kind: int, source: int, step: int, temporary: int) -> None:
    before, after = _lengths(kind)
    for column in range(before):
        line = _load_line(opaque(source + column * step), before * step, before)
        _store_line(temporary + column * _BYTES, 6 * _BYTES, after, _transformed(kind, line))


@inlined
def _transform_rows(kind: int, temporary: int, out: int, step: int) -> None:
    before, after = _lengths(kind)
    for row in range(after):
        line = _load_line(temporary + 6 * row * _BYTES, _BYTES, before)
        _store_line(opaque(out + row * after * step), step, after, _transformed(kind, line))


@inlined
def _transform(kind: int, source: int, source_step: int, out: int, out_step: int, temporary: int) -> None:
    """Transform a square of vectors. A step is the bytes from one of them to the next."""
    _transform_columns(kind, source, source_step, temporary)
    _transform_rows(kind, temporary, out, out_step)


class Filters(NamedTuple):
    """The arguments of `transform_filters`, which goes from taps to points, and of `transform_gradients`."""

    taps: Address  # (group, 9, size)
    points: Address  # (shard, group, POINTS, size)
    groups: int
    size: int  # in floats, which are whole vectors
    shards: int = 1


@Kernel
def transform_filters(arguments: Pointer[Filters], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    temporary = (stack_space(_TEMPORARY_SPACE) + 63) & -64
    size = 4 * op.size
    for group in range(*split_range(op.groups, task, tasks)):
        for at in range(0, size, _BYTES):
            _transform(
                _FILTER, op.taps + 9 * group * size + at, size, op.points + POINTS * group * size + at, size, temporary
            )


@Kernel
def transform_gradients(arguments: Pointer[Filters], task: int, tasks: int, step: int) -> None:
    """Add up the shards, and transform the sum back."""
    op = arguments[0]
    temporary = (stack_space(_TEMPORARY_SPACE) + 63) & -64
    size = 4 * op.size
    for group in range(*split_range(op.groups, task, tasks)):
        points = op.points + POINTS * group * size
        for shard in range(1, op.shards):
            for at in range(points, points + POINTS * size, _BYTES):
                store(at, load(at, WIDTH) + load(at + shard * op.groups * POINTS * size, WIDTH))
        for at in range(0, size, _BYTES):
            _transform(_FILTER_ADJOINT, points + at, size, op.taps + 9 * group * size + at, size, temporary)


class Winograd(NamedTuple):
    """The arguments of `winograd`. A task is a range of shards, and a shard is a range of the patches' strips.

    Backward, the source is the output's gradient, and the target is the input's.
    """

    patches: int
    shards: int
    sources: Address  # int64 (patch, POINTS): the address of each pixel, or of zeros
    source_channels: int
    targets: Address  # int64 (patch, SIDE * SIDE): likewise, or `nowhere`
    nowhere: Address
    target_channels: int
    filters: Address  # (block, POINTS, source channel, BLOCK)
    filter_bytes: int  # of one point of one block
    scratch: Address
    scratch_bytes: int  # for each task
    bias: Address = None
    fuse_relu: int = False
    # For the weights' gradient
    inputs: Address = None  # like `targets`
    grads: Address = None  # (shard, group of WIDTH target channels, POINTS, source channel in whole blocks, WIDTH)
    shard_bytes: int = 0


def scratch_bytes(source_channels: int) -> int:
    return POINTS * (_points_step(source_channels) + _TILE_STEP) + SIDE * SIDE * _TILE_STEP


@inlined
def _points_step(channels: int) -> int:
    """The bytes of one point of the source. An odd number of cache lines spreads the points over the cache's sets."""
    return (channels + -channels % BLOCK + 1) * _BYTES


@inlined
def _multiply(numbers: int, steps: tuple[int, int], vectors: int, count: int, out: int, adds: bool) -> None:
    """A block of rows of a matrix product. `steps` are the bytes between the numbers of a column, and of a row."""
    down, along = steps
    s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = full(0.0, WIDTH)
    for k in range(count):
        x = load(vectors + k * _BYTES, WIDTH)
        column = numbers + k * along
        s0 = multiply_add(floats(column)[0], x, s0)
        s1 = multiply_add(floats(column + down)[0], x, s1)
        s2 = multiply_add(floats(column + 2 * down)[0], x, s2)
        s3 = multiply_add(floats(column + 3 * down)[0], x, s3)
        if BLOCK > 4:
            s4 = multiply_add(floats(column + 4 * down)[0], x, s4)
            s5 = multiply_add(floats(column + 5 * down)[0], x, s5)
            s6 = multiply_add(floats(column + 6 * down)[0], x, s6)
            s7 = multiply_add(floats(column + 7 * down)[0], x, s7)
    sums = s0, s1, s2, s3, s4, s5, s6, s7
    for row in range(BLOCK):
        store(out + row * _BYTES, sums[row] + load(out + row * _BYTES, WIDTH) if adds else sums[row])


@inlined
def _transform_source(op: Winograd, patch: int, strip: int, points: int, temporary: int) -> None:
    for channel in range(op.source_channels):
        at = channel * ROW_BYTES + strip
        for column in range(6):
            pixels = int64s(opaque(op.sources + 8 * (POINTS * patch + column)))
            upper = load(pixels[0] + at, WIDTH), load(pixels[6] + at, WIDTH), load(pixels[12] + at, WIDTH)
            lower = load(pixels[18] + at, WIDTH), load(pixels[24] + at, WIDTH), load(pixels[30] + at, WIDTH)
            _store_line(temporary + column * _BYTES, 6 * _BYTES, 6, _transformed(_INPUT, upper + lower))
        _transform_rows(_INPUT, temporary, points + channel * _BYTES, _points_step(op.source_channels))


@inlined
def _prefetch_part(pixel: int, channels: int, part: int, parts: int) -> None:
    """Prefetch one part of a pixel. A strip reads every fourth line of many pixels, which no processor foresees."""
    lines = (4 * channels + parts - 1) // parts
    line = pixel + 64 * lines * part
    end = min(line + 64 * lines, pixel + channels * ROW_BYTES)
    while line < end:
        prefetch(line)
        line = opaque(line + 64)


@inlined
def _write_target(op: Winograd, patch: int, strip: int, points: int, products: int, temporary: int) -> None:
    """Multiply one strip's points, and meanwhile prefetch a share of the next patch."""
    floor = relu_floor(op.fuse_relu != 0)
    step = _points_step(op.source_channels)
    filters = op.filters
    following = min(patch + 1, op.patches - 1)
    blocks = (op.target_channels + BLOCK - 1) // BLOCK
    parts = STRIPS * blocks
    for first in range(0, op.target_channels, BLOCK):
        part = strip // _BYTES * blocks + first // BLOCK
        for point in range(POINTS):
            out = products + point * _PRODUCTS_STEP
            _multiply(filters, (4, 4 * BLOCK), points + point * step, op.source_channels, out, False)
            filters = opaque(filters + op.filter_bytes)
            _prefetch_part(int64s(op.sources)[following * POINTS + point], op.source_channels, part, parts)
            table = op.inputs if point & 1 else op.targets
            if table and point < 2 * SIDE * SIDE:
                _prefetch_part(int64s(table)[following * SIDE * SIDE + point // 2], op.target_channels, part, parts)
        for channel in range(first, min(first + BLOCK, op.target_channels)):
            _transform_columns(_OUTPUT, products + (channel - first) * _BYTES, _PRODUCTS_STEP, temporary)
            bias = floats(op.bias)[channel] if op.bias else 0.0
            for row in range(SIDE):
                line = _transformed(_OUTPUT, _load_line(opaque(temporary + 6 * row * _BYTES), _BYTES, 6))
                for column in range(SIDE):
                    pixel = int64s(op.targets)[(patch * SIDE + row) * SIDE + column]
                    if pixel != op.nowhere:
                        store(pixel + channel * ROW_BYTES + strip, clamp_min(line[column] + bias, floor))


@inlined
def _add_gradient(op: Winograd, patch: int, strip: int, points: int, tile: int, grads: int, temporary: int) -> None:
    """The sum is over the lanes, so the inputs are transposed, and the vector runs along their channels."""
    step = _points_step(op.source_channels)
    transposed = tile + POINTS * _TILE_STEP
    rows = stack_space(WIDTH)
    for first in range(0, op.target_channels, WIDTH):
        for index in range(WIDTH):
            int64s(rows)[index] = min(first + index, op.target_channels - 1) * ROW_BYTES + strip
        for index in range(SIDE * SIDE):
            pixel = int64s(op.inputs)[patch * SIDE * SIDE + index]
            for part in range(0, WIDTH, REGISTER):
                for lane in range(0, WIDTH, 4):
                    values = load_transposed(rows + 8 * part, opaque(pixel + 4 * lane))
                    for offset in range(4):
                        store(transposed + index * _TILE_STEP + (lane + offset) * _BYTES + 4 * part, values[offset])
        for lane in range(0, WIDTH * _BYTES, _BYTES):
            _transform(_OUTPUT_ADJOINT, opaque(transposed + lane), _TILE_STEP, tile + lane, _TILE_STEP, temporary)
        for point in range(POINTS):
            for row in range(0, op.source_channels, BLOCK):
                _multiply(
                    points + point * step + row * _BYTES, (_BYTES, 4), tile + point * _TILE_STEP, WIDTH, grads, True
                )
                grads = opaque(grads + BLOCK * _BYTES)


@Kernel
def winograd(arguments: Pointer[Winograd], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    temporary = (stack_space(_TEMPORARY_SPACE) + 63) & -64
    points = op.scratch + task * op.scratch_bytes
    tile = points + POINTS * _points_step(op.source_channels)
    clear(points, tile - points)  # The rows that fill the last block are multiplied too, and could be slow subnormals.
    for shard in range(*split_range(op.shards, task, tasks)):
        grads = op.grads + shard * op.shard_bytes
        clear(grads, op.shard_bytes)
        for unit in range(*split_range(op.patches * STRIPS, shard, op.shards)):
            patch = unit // STRIPS
            strip = unit % STRIPS * _BYTES
            _transform_source(op, patch, strip, points, temporary)
            _write_target(op, patch, strip, points, tile, temporary)
            if op.grads:
                _add_gradient(op, patch, strip, points, tile, grads, temporary)
