"""The product of lists of nonzeros with a panel, whose vectors they weight and add up.

Of a product's two factors, the one that is mostly zeros becomes lists, and the other is transposed into panels. A list
is one or more rows of LANES values, each with a word that has a bit for every value that is not 0. Unlike a table of
indices, those bits cost no load.
"""

from typing import NamedTuple

from workbench._kernels.runtime.jit import inlined
from workbench._kernels.runtime.memory import Address, floats, int64s, opaque, stack_space
from workbench._kernels.runtime.processor import LANES, REGISTER, ROW_BYTES
from workbench._kernels.simd.shuffles import load_transposed_strided, lowest_bit
from workbench._kernels.simd.vectors import Vector, full, load, multiply_add, store

PART = 16
"""A panel's width is a multiple of this. It has at least three parts, to hide the latency of a multiply-add."""
WIDEST = 10 * REGISTER
"""The widest panel whose sums the registers hold."""
_PANEL_BYTES = 40 * 2**10
_PANEL_SPACE = (_PANEL_BYTES + 64) // 8
_Pieces = tuple[Vector, Vector, Vector, Vector, Vector]


class Lists(NamedTuple):
    size: int
    rows: int  # in each list
    bits: Address  # int64 (row, list)
    values: Address  # the first row of each list, one after another
    row_stride: int  # the bytes from there to its next row
    pitch: int  # a constant: the bytes from one of the panel's vectors to the next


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
def new_panel(first_width: int, pitch: int) -> int:
    """A panel on the stack. Lanes past a matrix's edge are multiplied too, where stray subnormals would be slow.

    No panel is wider than the first, so only the last part of that one needs zeros.
    """
    panel = (stack_space(_PANEL_SPACE) + 63) & -64
    for at in range(panel + 4 * (first_width - 1 & -PART), panel + _PANEL_BYTES // pitch * pitch, pitch):
        store(at, full(0.0, PART))
    return int(panel)


@inlined
def next_width(left: int, widest: int) -> int:
    """The width of the next panel, when `left` lanes remain: whole parts, shared evenly among the panels."""
    parts = (left + PART - 1) // PART
    panels = (left + widest - 1) // widest
    return min(left, (parts + panels - 1) // panels * PART)


@inlined
def _load_pieces(address: int, width: int) -> _Pieces:
    """A constant number of floats, as one vector for each binary digit of it. The other vectors are compiled away."""
    return (
        load(address, 128) if width & 128 else full(0.0, 128),
        load(address + 4 * (width & -128), 64) if width & 64 else full(0.0, 64),
        load(address + 4 * (width & -64), 32) if width & 32 else full(0.0, 32),
        load(address + 4 * (width & -32), 16) if width & 16 else full(0.0, 16),
        load(address + 4 * (width & -16), 8) if width & 8 else full(0.0, 8),
    )


@inlined
def _store_pieces(address: int, width: int, pieces: _Pieces) -> None:
    if width & 128:
        store(address, pieces[0])
    if width & 64:
        store(address + 4 * (width & -128), pieces[1])
    if width & 32:
        store(address + 4 * (width & -64), pieces[2])
    if width & 16:
        store(address + 4 * (width & -32), pieces[3])
    if width & 8:
        store(address + 4 * (width & -16), pieces[4])


@inlined
def _microkernel(lists: Lists, panel: int, out: int, stride: int, initial: int, width: int) -> None:
    """The microkernel for one constant width."""
    for index in range(lists.size):
        if lists.rows == 1 and not initial and not int64s(lists.bits)[index]:
            out += stride
            continue
        a, b, c, d, e = _load_pieces(initial or out, width)
        for row in range(lists.rows):
            bits = int64s(lists.bits)[row * lists.size + index]
            values = floats(opaque(lists.values + index * ROW_BYTES + row * lists.row_stride))
            vectors = opaque(panel + row * LANES * lists.pitch)
            while bits:
                lane = lowest_bit(bits)
                bits = opaque(bits & (bits - 1))
                value = values[lane]
                x = _load_pieces(opaque(vectors + lane * lists.pitch), width)
                a, b, c = multiply_add(value, x[0], a), multiply_add(value, x[1], b), multiply_add(value, x[2], c)
                d, e = multiply_add(value, x[3], d), multiply_add(value, x[4], e)
        _store_pieces(out, width, (a, b, c, d, e))
        out += stride


@inlined
def add_lists(lists: Lists, panel: int, out: int, stride: int, initial: int, width: int) -> None:
    """Add each list's product with the panel to its row of `out`. With `initial`, start from the floats there."""
    width = min(width, lists.pitch // 4)  # It lets LLVM drop the wider loops.
    if width > 144:
        _microkernel(lists, panel, out, stride, initial, 160)
    elif width > 128:
        _microkernel(lists, panel, out, stride, initial, 144)
    elif width > 112:
        _microkernel(lists, panel, out, stride, initial, 128)
    elif width > 96:
        _microkernel(lists, panel, out, stride, initial, 112)
    elif width > 80:
        _microkernel(lists, panel, out, stride, initial, 96)
    elif width > (72 if REGISTER == 8 else 64):
        _microkernel(lists, panel, out, stride, initial, 80)
    elif width > 64:
        _microkernel(lists, panel, out, stride, initial, 72)
    elif width > 48:
        _microkernel(lists, panel, out, stride, initial, 64)
    else:
        _microkernel(lists, panel, out, stride, initial, 48)
