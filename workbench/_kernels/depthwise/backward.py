"""The gradients of a depthwise convolution's weights, bias and input."""

from workbench._kernels.depthwise.products import BLOCK, convolve, correlate
from workbench._kernels.depthwise.turns import (
    BIAS_SUMS,
    PAIR,
    Block,
    Depthwise,
    Turn,
    ring_row,
    row_offset,
    task_of,
    to_next_turn,
)
from workbench._kernels.layers.activations import activate_row, differentiate_row, no_sums, terms_of
from workbench._kernels.layers.norm import gradient_terms, norm_gradient_row, samples_at
from workbench._kernels.layers.rows import add_to, add_to_pair, clear, prefetch_strips
from workbench._kernels.runtime.jit import Kernel, Pointer, inlined
from workbench._kernels.runtime.memory import opaque, prefetch_row, stack_space
from workbench._kernels.runtime.processor import LANES, ROW_BYTES, STRIP
from workbench._kernels.simd.vectors import full, load, store

_ROWS_SPACE = (BLOCK * ROW_BYTES + 64) // 8


@inlined
def _take_gradients(op: Depthwise, turn: Turn, block: Block) -> None:
    """Put the new rows of the output's gradient into the ring: through a batch norm, or else summed for the bias."""
    position, end = block.new_rows
    row = row_offset(op, turn, op.output_positions, position)
    if op.y:
        terms = gradient_terms(op, turn.channel)
        samples = samples_at(op, turn.tile * op.output_positions)
        while position < end and turn.is_live:
            rows = opaque(op.y + row), opaque(op.grad + row), opaque(ring_row(op, turn, position))
            norm_gradient_row(terms, samples, rows)
            row += op.channels * ROW_BYTES
            position = opaque(position + 1)
    else:
        while position < end:
            dy = load(op.grad + row, LANES)
            store(ring_row(op, turn, position), dy)
            add_to(turn.space + BIAS_SUMS, dy)
            row += op.channels * ROW_BYTES
            position = opaque(position + 1)


@inlined
def _multiply(op: Depthwise, turn: Turn, block: Block, x: int, pitch: int, rows: int) -> None:
    """Add to the weights' gradients, and leave in `rows` the gradients of the block's activated inputs.

    The next turn's rows are prefetched a few at a time, since a burst would hold up the loads of this one.
    """
    position, end = block.new_rows
    next_row = row_offset(op, turn, op.output_positions, position) + to_next_turn(op, turn, end - position)
    terms = terms_of(op, turn.channel)
    member = 0
    while member < block.size:
        if op.y and position + member < end:
            prefetch_row(opaque(op.y + next_row + member * op.channels * ROW_BYTES))
        activate_row(op.kind, terms, opaque(x + member * pitch), opaque(rows + member * ROW_BYTES))
        member = opaque(member + 1)
    clear(rows + block.size * ROW_BYTES, (BLOCK - 1 - block.size) * ROW_BYTES)
    correlate(turn.space, block.links, block.size, rows)
    next_x = x + to_next_turn(op, turn, block.size)
    at = 0
    while at != ROW_BYTES:
        prefetch_strips(opaque(next_x + at), pitch, BLOCK)
        if position < end:
            prefetch_strips(opaque(op.grad + next_row + at), op.channels * ROW_BYTES, BLOCK)
        grads = convolve(turn.space, at, block.links, block.size, 0.0)
        for member in range(BLOCK):
            store(rows + member * ROW_BYTES + at, grads[member])
        at = opaque(at + 4 * STRIP)


@inlined
def _take_turn(op: Depthwise, turn: Turn, block: Block) -> None:
    _take_gradients(op, turn, block)
    row = row_offset(op, turn, op.input_positions, block.first)
    pitch = op.spacing * op.channels * ROW_BYTES
    rows = (stack_space(_ROWS_SPACE) + 63) & -64
    if turn.is_live:
        _multiply(op, turn, block, op.x + row, pitch, rows)
    ahead = to_next_turn(op, turn, block.size)
    terms = terms_of(op, turn.channel)
    sums = no_sums()
    member = 0
    while member < block.size and op.out:
        x = opaque(op.x + row + member * pitch)
        out = opaque(op.out + row + member * pitch)
        if op.out != op.grad:
            prefetch_row(out + ahead)
        if turn.is_live:
            sums = differentiate_row(op.gradient_kind, terms, (x, opaque(rows + member * ROW_BYTES), out), sums)
        else:
            prefetch_row(x + ahead)
            store(out, full(0.0, LANES))
        member = opaque(member + 1)
    add_to_pair(turn.space + PAIR, *sums)


_run_task = task_of(_take_turn)


@Kernel
def depthwise_gradient(arguments: Pointer[Depthwise], task: int, tasks: int, step: int) -> None:
    _run_task(arguments[0], task, tasks)
