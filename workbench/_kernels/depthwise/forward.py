"""A depthwise convolution's output, and its moments for a batch norm."""

from workbench._kernels.depthwise.products import BLOCK, Ahead, BlockSums, convolve
from workbench._kernels.depthwise.turns import (
    PAIR,
    SOON,
    Block,
    Depthwise,
    Turn,
    is_live,
    ring_row,
    row_offset,
    task_of,
    to_later_turn,
)
from workbench._kernels.layers.activations import activate_row, terms_of
from workbench._kernels.layers.norm import add_moments, count_of, samples_at, with_moments
from workbench._kernels.runtime.jit import Kernel, Pointer, inlined
from workbench._kernels.runtime.memory import floats, opaque, prefetch_row, split_range
from workbench._kernels.runtime.processor import LANES, ROW_BYTES, STRIP
from workbench._kernels.simd.functions import clamp_min, relu_floor
from workbench._kernels.simd.vectors import full, store


@inlined
def _take_inputs(op: Depthwise, turn: Turn, block: Block) -> None:
    position, end = block.new_rows
    x = op.x + row_offset(op, turn, op.input_positions, position)
    ahead = to_later_turn(op, turn, SOON, end - position)
    terms = terms_of(op, turn.channel)
    while position < end:
        if is_live(turn, SOON):
            prefetch_row(x + ahead)
        if is_live(turn, 0):
            activate_row(op.kind, terms, opaque(x), opaque(ring_row(op, turn, position)))
        x += op.channels * ROW_BYTES
        position = opaque(position + 1)


@inlined
def _store_outputs(outputs: BlockSums, size: int, strip: int, pitch: int, fuse_relu: bool) -> None:
    """`fuse_relu` is a constant: with so few multiplies, clamping every output would cost more than a branch."""
    for member in range(BLOCK):
        if member < size:
            y = outputs[member]
            store(strip + member * pitch, clamp_min(y, relu_floor(True)) if fuse_relu else y)


@inlined
def _gather_moments(op: Depthwise, turn: Turn, outputs: BlockSums, size: int, strip: int, at: int) -> None:
    centre = floats(op.shard_centres + 4 * (turn.shard * op.channels + turn.channel))
    if turn.begins_shard and at == 0:
        centre[0] = floats(strip)[0]
    sums = full(-0.0, STRIP), full(-0.0, STRIP)
    for member in range(BLOCK):
        if member < size:
            sums = with_moments(sums, outputs[member], centre[0])
    add_moments(turn.space + PAIR, sums, at // 4, samples_at(op, turn.tile * op.output_positions))


@inlined
def _take_turn(op: Depthwise, turn: Turn, block: Block) -> None:
    _take_inputs(op, turn, block)
    y = op.out + row_offset(op, turn, op.output_positions, block.first)
    pitch = op.spacing * op.channels * ROW_BYTES
    next_y = y + to_later_turn(op, turn, SOON, block.size)
    bias = floats(op.bias)[turn.channel] if op.bias else 0.0
    at = 0
    while at != ROW_BYTES:
        outputs = convolve(turn.space, at, block.links, block.size, bias, Ahead(next_y + at, pitch, block.size))
        if op.fuse_relu:
            _store_outputs(outputs, block.size, opaque(y + at), pitch, True)
        else:
            _store_outputs(outputs, block.size, opaque(y + at), pitch, False)
        if op.sums:
            _gather_moments(op, turn, outputs, block.size, y + at, at)
        at = opaque(at + 4 * STRIP)


_run_task = task_of(_take_turn)


@Kernel
def depthwise(arguments: Pointer[Depthwise], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    _run_task(op, task, tasks)
    if op.counts and task % op.parts == 0:
        first_tile, last_tile = split_range(op.tiles, task // op.parts, tasks // op.parts)
        samples = (last_tile - 1 - first_tile) * LANES + samples_at(op, (last_tile - 1) * op.output_positions)
        count_of(op, task // op.parts)[0] = samples * op.output_positions
