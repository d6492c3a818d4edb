"""The product of compressed lists of nonzeros with a panel, whose vectors they weight and add up.

Of a product's two factors, the one that is mostly zeros is compressed into lists, and the other is transposed into
panels.
"""

from typing import NamedTuple

from workbench._kernels.runtime.jit import inlined
from workbench._kernels.runtime.memory import Address, floats, int64s, opaque, prefetch, stack_space, uint8s
from workbench._kernels.runtime.processor import LANES, REGISTER
from workbench._kernels.simd.compress import BYTE_PERMUTATIONS, COMPRESS_LANES
from workbench._kernels.simd.shuffles import count_bits, lane_bits, load_transposed_strided, permuted, permuted_bytes
from workbench._kernels.simd.vectors import full, load, load_bytes, load_ints, multiply_add, store

PART = 16
"""The floats in one part of a panel's width, which has an accumulator of its own."""
_HALF = 8
_MOST_PARTS = 5
"""The most parts that AVX2's registers hold. A panel has at least three, to hide the latency of a multiply-add."""
PITCH = 4 * PART * _MOST_PARTS
"""The bytes from one of a panel's vectors to the next."""
TILES = 2
DEPTH = TILES * LANES
"""The most vectors in a panel, and so entries in a list."""
_PANEL_SPACE = (DEPTH * PITCH + 64) // 8
RUN = 32
"""The number of values that `append` compresses in one call."""
_EACH_BYTE = 0x0101010101010101


class Lists(NamedTuple):
    """`size` lists of nonzeros, one after another, as in a CSR matrix."""

    size: int
    starts: Address  # int64: the first entry of each list, and the end of the last
    values: Address
    indices: Address  # uint8: the index of each value's vector in a panel


def list_floats(count: int) -> int:
    """The floats of scratch memory that `count` lists need, in whole cache lines."""
    return (count + 1) * (DEPTH + DEPTH // 4 + 16)


@inlined
def lists_in(scratch: int, count: int) -> Lists:
    """Lay out `count` empty lists in scratch memory."""
    starts = scratch + 5 * DEPTH * (count + 1)
    int64s(starts)[0] = 0
    return Lists(count, starts, scratch, scratch + 4 * DEPTH * (count + 1))


@inlined
def _append_indices(compress_table: int, lists: Lists, end: int, bits: int, first_index: int) -> int:
    int64s(lists.indices + end)[0] = int64s(compress_table + BYTE_PERMUTATIONS)[bits] + first_index * _EACH_BYTE
    return end + int(count_bits(bits))


@inlined
def append(compress_table: int, lists: Lists, end: int, address: int, first_index: int) -> int:
    """Append the nonzeros among RUN floats at entry `end`, and return the new end."""
    found = lane_bits(load(address, RUN) != 0.0)
    for index in range(0, RUN, COMPRESS_LANES):
        bits = found >> index & 255
        numbers = load(address + 4 * index, COMPRESS_LANES)
        order = load_ints(compress_table + 4 * COMPRESS_LANES * bits, COMPRESS_LANES)
        store(lists.values + 4 * end, permuted(numbers, order))
        end = _append_indices(compress_table, lists, end, bits, first_index + index)
    return end


@inlined
def append_bytes(compress_table: int, lists: Lists, end: int, address: int, first_index: int, out: int) -> int:
    """Like `append`, for bytes. Their values go to `out`, and are yet to be converted to floats."""
    found = lane_bits(load_bytes(address, RUN) != 0)
    for index in range(0, RUN, COMPRESS_LANES):
        bits = found >> index & 255
        word = int64s(address + index)[0]
        int64s(out + end)[0] = permuted_bytes(word, int64s(compress_table + BYTE_PERMUTATIONS)[bits])
        end = _append_indices(compress_table, lists, end, bits, first_index + index)
    return end


@inlined
def transpose_rows(source: int, stride: int, rows: int, length: int, out: int, pitch: int) -> None:
    """Transpose at least PART rows, whose `length` is rounded up to 4."""
    for first in range(0, rows, PART):
        row = min(first, rows - PART)
        at = source + row * stride
        to = out + 4 * row
        end = source + row * stride + 4 * length
        while at < end:
            for index in range(0, PART, REGISTER):
                values = load_transposed_strided(opaque(at + index * stride), stride)
                store(to + 4 * index, values[0])
                store(to + 4 * index + pitch, values[1])
                store(to + 4 * index + 2 * pitch, values[2])
                store(to + 4 * index + 3 * pitch, values[3])
            at = opaque(at + 16)
            to = opaque(to + 4 * pitch)


@inlined
def empty_panel() -> int:
    """A panel of zeros on the stack. Lanes past a matrix's edge are multiplied too, and subnormals would be slow."""
    panel = (stack_space(_PANEL_SPACE) + 63) & -64
    for at in range(panel, panel + DEPTH * PITCH, 4 * PART):
        store(at, full(0.0, PART))
    return int(panel)


@inlined
def next_width(left: int) -> int:
    """The width of the next panel, when `left` lanes remain: whole parts, shared evenly among the panels."""
    parts = (left + PART - 1) // PART
    panels = (parts + _MOST_PARTS - 1) // _MOST_PARTS
    return min(left, (parts + panels - 1) // panels * PART)


@inlined
def _microkernel(lists: Lists, panel: int, out: int, stride: int, initial: int, width: int) -> None:
    """The microkernel for one constant width. As in `sparse_matmul`, addresses are computed two entries ahead."""
    k = 0
    size = 4 * PART
    indices = uint8s(lists.indices)
    near = panel + indices[0] * PITCH
    far = panel + indices[1] * PITCH
    d = full(0.0, PART)
    e = full(0.0, _HALF)
    f = full(0.0, _HALF)
    for index in range(lists.size):
        start = initial or out
        end = int64s(lists.starts)[index + 1]
        for at in range(0, 4 * width, size):
            prefetch(out + stride + at)
        a = load(start, PART)
        b = load(start + size, PART)
        c = load(start + 2 * size, PART)
        d = load(start + 3 * size, PART) if width > 3 * PART else d
        e = load(start + 4 * size, _HALF) if width > 4 * PART else e
        f = load(start + 4 * size + 4 * _HALF, _HALF) if width == 5 * PART else f
        while k != end:
            value = floats(lists.values)[k]
            x = near
            near = far
            far = opaque(panel + indices[k + 2] * PITCH)
            k = opaque(k + 1)
            a = multiply_add(value, load(x, PART), a)
            b = multiply_add(value, load(x + size, PART), b)
            c = multiply_add(value, load(x + 2 * size, PART), c)
            d = multiply_add(value, load(x + 3 * size, PART), d) if width > 3 * PART else d
            e = multiply_add(value, load(x + 4 * size, _HALF), e) if width > 4 * PART else e
            f = multiply_add(value, load(x + 4 * size + 4 * _HALF, _HALF), f) if width == 5 * PART else f
        store(out, a)
        store(out + size, b)
        store(out + 2 * size, c)
        if width > 3 * PART:
            store(out + 3 * size, d)
        if width > 4 * PART:
            store(out + 4 * size, e)
        if width == 5 * PART:
            store(out + 4 * size + 4 * _HALF, f)
        out += stride


@inlined
def add_lists(lists: Lists, panel: int, out: int, stride: int, initial: int, width: int) -> None:
    """Add each list's product with the panel to its row of `out`. With `initial`, start from the floats there."""
    if width > 4 * PART + _HALF:
        _microkernel(lists, panel, out, stride, initial, 5 * PART)
    elif width > 4 * PART:
        _microkernel(lists, panel, out, stride, initial, 4 * PART + _HALF)
    elif width > 3 * PART:
        _microkernel(lists, panel, out, stride, initial, 4 * PART)
    else:
        _microkernel(lists, panel, out, stride, initial, 3 * PART)
