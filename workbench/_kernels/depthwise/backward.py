"""The gradients of a depthwise convolution's weights, bias and input."""

from workbench._kernels.depthwise.products import BLOCK, Ahead, convolve, correlate, prefetch_rows
from workbench._kernels.depthwise.turns import (
    BIAS_SUMS,
    LATER,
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
from workbench._kernels.layers.activations import activate_row, differentiate_row, no_sums, terms_of
from workbench._kernels.layers.norm import gradient_terms, norm_gradient_row, samples_at
from workbench._kernels.layers.rows import add_to, add_to_pair, clear
from workbench._kernels.runtime.jit import Kernel, Pointer, inlined
from workbench._kernels.runtime.memory import opaque, prefetch_row, stack_space
from workbench._kernels.runtime.processor import LANES, ROW_BYTES, STRIP
from workbench._kernels.simd.vectors import full, load, store

_ROWS_SPACE = (BLOCK * ROW_BYTES + 64) // 8


@inlined
def _take_gradients(op: Depthwise, turn: Turn, block: Block) -> Ahead:
    """Put the new rows of the output's gradient into the ring: through a batch norm, or else summed for the bias.

    Returns the rows of y that are left to prefetch.
    """
    position, end = block.new_rows
    row = row_offset(op, turn, op.output_positions, position)
    pitch = op.channels * ROW_BYTES
    ahead = to_later_turn(op, turn, SOON, end - position)
    next_y = Ahead(op.y + row + ahead, pitch, end - position if op.y and is_live(turn, SOON) else 0)
    if op.y:
        terms = gradient_terms(op, turn.channel)
        samples = samples_at(op, turn.tile * op.output_positions)
        while position < end:
            prefetch_row(opaque(op.grad + row + ahead))
            if is_live(turn, 0):
                rows = opaque(op.y + row), opaque(op.grad + row), opaque(ring_row(op, turn, position))
                norm_gradient_row(terms, samples, rows)
            row += pitch
            position = opaque(position + 1)
    else:
        while position < end:
            prefetch_row(opaque(op.grad + row + ahead))
            dy = load(op.grad + row, LANES)
            store(ring_row(op, turn, position), dy)
            add_to(turn.space + BIAS_SUMS, dy)
            row += pitch
            position = opaque(position + 1)
    return next_y


@inlined
def _multiply(op: Depthwise, turn: Turn, block: Block, x: int, pitch: int, rows: int, next_y: Ahead) -> None:
    """Add to the weights' gradients, and leave in `rows` the gradients of the block's activated inputs."""
    terms = terms_of(op, turn.channel)
    member = 0
    while member < block.size:
        activate_row(op.kind, terms, opaque(x + member * pitch), opaque(rows + member * ROW_BYTES))
        member = opaque(member + 1)
    clear(rows + block.size * ROW_BYTES, (BLOCK - 1 - block.size) * ROW_BYTES)
    correlate(turn.space, block.links, block.size, rows, next_y)
    next_x = x + to_later_turn(op, turn, SOON, block.size)
    at = 0
    while at != ROW_BYTES:
        ahead = Ahead(next_x + at, pitch, block.size if is_live(turn, SOON) else 0)
        grads = convolve(turn.space, at, block.links, block.size, 0.0, ahead)
        for member in range(BLOCK):
            store(rows + member * ROW_BYTES + at, grads[member])
        at = opaque(at + 4 * STRIP)


@inlined
def _take_turn(op: Depthwise, turn: Turn, block: Block) -> None:
    """The forward pass wrote x so long ago that it is prefetched twice, the first time from main memory."""
    next_y = _take_gradients(op, turn, block)
    row = row_offset(op, turn, op.input_positions, block.first)
    pitch = op.spacing * op.channels * ROW_BYTES
    rows = (stack_space(_ROWS_SPACE) + 63) & -64
    if is_live(turn, 0):
        _multiply(op, turn, block, op.x + row, pitch, rows, next_y)
    else:
        prefetch_rows(next_y, 0, next_y.size, ROW_BYTES)
    ahead = to_later_turn(op, turn, LATER, block.size)
    terms = terms_of(op, turn.channel)
    sums = no_sums()
    member = 0
    while member < block.size and op.out:
        x = opaque(op.x + row + member * pitch)
        out = opaque(op.out + row + member * pitch)
        if is_live(turn, LATER):
            prefetch_row(x + ahead)
        if op.out != op.grad:
            prefetch_row(out + ahead)
        if is_live(turn, 0):
            sums = differentiate_row(op.gradient_kind, terms, (x, opaque(rows + member * ROW_BYTES), out), sums)
        else:
            store(out, full(0.0, LANES))
        member = opaque(member + 1)
    add_to_pair(turn.space + PAIR, *sums)


_run_task = task_of(_take_turn)


@Kernel
def depthwise_gradient(arguments: Pointer[Depthwise], task: int, tasks: int, step: int) -> None:
    _run_task(arguments[0], task, tasks)
