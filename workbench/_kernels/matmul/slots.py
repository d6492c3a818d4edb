"""A convolution's output gradient with the vector along its channels, and the weights' gradient from that.

The gradient is transposed into *slots*, each of which is (lane, SLOT) for SLOT channels of one site. The kernels that
read slots have the weights and their gradients as (input channel, tap, slot, SLOT).
"""

from typing import NamedTuple

from workbench._kernels.layers.norm import gradient_terms, norm_gradient_row, samples_at
from workbench._kernels.layers.rows import Pair, clear, sites_of
from workbench._kernels.runtime.bands import prefetch_ahead
from workbench._kernels.runtime.jit import Kernel, Pointer, inlined
from workbench._kernels.runtime.memory import Address, floats, int64s, opaque, stack_space
from workbench._kernels.runtime.processor import HAS_AVX512, LANES, REGISTER, ROW_BYTES
from workbench._kernels.simd.shuffles import load_transposed_strided
from workbench._kernels.simd.vectors import Vector, bits_as_floats, full, load, multiply_add, store

SLOT = 16
LANE_BYTES = 4 * SLOT
SLOT_BYTES = LANES * LANE_BYTES
_ROWS_SPACE = (REGISTER * ROW_BYTES + 64) // 8
COLUMNS = 6
_LIST_SPACE = 2 * COLUMNS


class Slots(NamedTuple):
    """The arguments of `transpose_slots`."""

    rows: int
    out: Address
    grad: Address  # With y, it is read as in `norm_gradient`.
    y: Address = None
    gains: Address = None
    means: Address = None
    slopes: Address = None
    offsets: Address = None
    whole_sites: int = 0
    last_lanes: int = 0
    bias_grads: Address = None  # padded to whole slots
    bias_shard_bytes: int = 0
    # The band
    first_site: int = 0
    sites: int = 1
    shard: int = 0
    continues: int = False  # an earlier band has begun this shard's sums


@Kernel
def transpose_slots(arguments: Pointer[Slots], task: int, tasks: int, step: int) -> None:
    """Transpose the output's gradient, and sum the bias's."""
    op = arguments[0]
    rows = (stack_space(_ROWS_SPACE) + 63) & -64
    width = op.rows + -op.rows % SLOT
    for site in sites_of(op):
        for first in range(0, width, REGISTER):
            for row in range(first, first + REGISTER):
                source = (site * op.rows + row) * ROW_BYTES
                dy = opaque(rows + (row - first) * ROW_BYTES)
                if row >= op.rows:
                    store(dy, full(0.0, LANES))
                elif op.y:
                    norm_gradient_row(
                        gradient_terms(op, row), samples_at(op, site), (op.y + source, op.grad + source, dy)
                    )
                else:
                    store(dy, load(op.grad + source, LANES))
            out = op.out + site * width * ROW_BYTES + first // SLOT * SLOT_BYTES + 4 * (first % SLOT)
            sums = full(0.0, REGISTER)
            at = 0
            while at != ROW_BYTES:
                a, b, c, d = load_transposed_strided(rows + at, ROW_BYTES)
                store(out, a)
                store(out + LANE_BYTES, b)
                store(out + 2 * LANE_BYTES, c)
                store(out + 3 * LANE_BYTES, d)
                sums = sums + ((bits_as_floats(a) + bits_as_floats(b)) + (bits_as_floats(c) + bits_as_floats(d)))
                out += 4 * LANE_BYTES
                at = opaque(at + 16)
            if op.bias_grads:
                bias_grads = op.bias_grads + op.shard * op.bias_shard_bytes + 4 * first
                store(bias_grads, sums + load(bias_grads, REGISTER) if op.continues or site > op.first_site else sums)


class SlotGradient(NamedTuple):
    """The arguments of `slot_weight_gradient`."""

    indirection: Address  # int64 (site, tap): the pixel of the input under that tap, or `padding`
    padding: Address
    taps: int
    channels: int
    dy: Address
    slots: int  # of one site
    grads: Address
    shard_bytes: int
    # The band
    first_site: int = 0
    sites: int = 1
    shard: int = 0
    continues: int = False  # an earlier band has begun this shard's sums
    ahead: Address = None  # as in `prefetch_ahead`


@inlined
def add_gradient(address: int, grad: Vector) -> None:
    """Add to the gradients of one slot's weights."""
    store(address, load(address, SLOT) + grad)


@inlined
def _add_products(sums: Pair, x: int, dy: Pair) -> Pair:
    return multiply_add(floats(x)[0], dy[0], sums[0]), multiply_add(floats(x)[0], dy[1], sums[1])


@inlined
def _microkernel(op: SlotGradient, site: int, slot: int, listed: int, six: bool, two: bool) -> None:
    """Multiply four or six columns by one or two slots. Both flags are constants, so unused sums are compiled away."""
    columns = int64s(listed)
    at = op.dy + (site * op.slots + slot) * SLOT_BYTES
    zeros = full(0.0, SLOT), full(0.0, SLOT)
    a = b = c = d = e = f = zeros
    lane = 0
    while lane != ROW_BYTES:
        dy = load(at + SLOT * lane, SLOT), load(at + SLOT * lane + two * SLOT_BYTES, SLOT)
        a, b = _add_products(a, columns[0] + lane, dy), _add_products(b, columns[2] + lane, dy)
        c, d = _add_products(c, columns[4] + lane, dy), _add_products(d, columns[6] + lane, dy)
        e, f = _add_products(e, columns[8] + lane, dy), _add_products(f, columns[10] + lane, dy)
        lane = opaque(lane + 4)
    sums = a, b, c, d, e, f
    for column in range(COLUMNS if six else 4):
        grads = columns[2 * column + 1] + slot * LANE_BYTES
        add_gradient(grads, sums[column][0])
        if two:
            add_gradient(grads + LANE_BYTES, sums[column][1])


@inlined
def _add_columns(op: SlotGradient, site: int, listed: int, six: bool) -> None:
    """Add to the gradients of four or six listed columns. Each is the address of its inputs, and of its gradients.

    With AVX-512 one slot's sums are too few to hide the latency of a multiply-add.
    """
    paired = op.slots & -2 if HAS_AVX512 else 0
    for slot in range(op.slots):
        prefetch_ahead(op.ahead)
        if slot >= paired:
            _microkernel(op, site, slot, listed, six, False)
        elif slot & 1:
            _microkernel(op, site, slot - 1, listed, six, True)


@Kernel
def slot_weight_gradient(arguments: Pointer[SlotGradient], task: int, tasks: int, step: int) -> None:
    """Unlike dot products along the lanes, these products need no sums across a vector, and can skip any tap."""
    op = arguments[0]
    listed = stack_space(_LIST_SPACE)
    columns = int64s(listed)
    grads = op.grads + op.shard * op.shard_bytes
    column_bytes = op.slots * LANE_BYTES
    spare = grads + op.channels * op.taps * column_bytes
    if not op.continues:
        clear(grads, op.shard_bytes)
    for site in sites_of(op):
        count = 0
        for tap in range(op.taps):
            pixel = int64s(op.indirection)[site * op.taps + tap]
            for channel in range(op.channels if pixel != op.padding else 0):
                columns[2 * count] = pixel + channel * ROW_BYTES
                columns[2 * count + 1] = grads + (channel * op.taps + tap) * column_bytes
                count += 1
                if count == COLUMNS:
                    _add_columns(op, site, listed, True)
                    count = 0
        for unused in range(count, COLUMNS):
            columns[2 * unused] = op.padding
            columns[2 * unused + 1] = spare
        if count > 4:
            _add_columns(op, site, listed, True)
        elif count:
            _add_columns(op, site, listed, False)
