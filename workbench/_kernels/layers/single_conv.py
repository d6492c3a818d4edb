"""Convolutions of one sample, laid out and summed as in `single.py`."""

from typing import NamedTuple

from workbench._kernels.runtime.jit import Kernel, Pointer, inlined
from workbench._kernels.runtime.memory import Address, floats, int32s, int64s, opaque
from workbench._kernels.runtime.processor import REGISTER
from workbench._kernels.simd.compress import COMPRESS_LANES, lanes_where
from workbench._kernels.simd.functions import clamp_min, relu_floor
from workbench._kernels.simd.vectors import FourVectors, Vector, load, load_ints, multiply_add, store

PIXELS = 8
PAIR = 2 * REGISTER
_BYTES = 4 * REGISTER


class Convolution(NamedTuple):
    """The arguments of `convolve`, for a padded input.

    A block is `width` filters, and has an entry wherever any of them has a weight.
    """

    positions: int
    rows: int
    origins: Address  # int64: the byte at which each position's window begins, padded with the last
    starts: Address  # int64: where each block's entries begin
    offsets: Address  # int64 for each entry: bytes into the window
    width: int  # REGISTER, or PAIR for filters that have few zeros to skip
    weights: Address  # (entry, width)
    bias: Address
    depthwise: int  # each filter reads its own channel
    x: Address
    out: Address
    fuse_relu: int = False
    # If every block has every entry, and those come in runs of COMPRESS_LANES channels, x's zeros can be skipped
    compress_table: Address = None
    scratch: Address = None  # space for two lists of a block's entries


@inlined
def _windows(op: Convolution, position: int) -> tuple[int, int, int, int]:
    at = int64s(op.origins + 8 * position)
    return opaque(op.x + at[0]), opaque(op.x + at[1]), opaque(op.x + at[2]), opaque(op.x + at[3])


@inlined
def _add_four(sums: FourVectors, weights: Vector, windows: tuple[int, int, int, int], offset: int) -> FourVectors:
    return (
        multiply_add(weights, floats(windows[0] + offset)[0], sums[0]),
        multiply_add(weights, floats(windows[1] + offset)[0], sums[1]),
        multiply_add(weights, floats(windows[2] + offset)[0], sums[2]),
        multiply_add(weights, floats(windows[3] + offset)[0], sums[3]),
    )


@inlined
def _add_four_by_lane(
    sums: FourVectors, weights: Vector, windows: tuple[int, int, int, int], offset: int
) -> FourVectors:
    return (
        multiply_add(weights, load(windows[0] + offset, REGISTER), sums[0]),
        multiply_add(weights, load(windows[1] + offset, REGISTER), sums[1]),
        multiply_add(weights, load(windows[2] + offset, REGISTER), sums[2]),
        multiply_add(weights, load(windows[3] + offset, REGISTER), sums[3]),
    )


@inlined
def _store_four(out: int, pixel: int, sums: FourVectors, floor: float) -> None:
    store(out, clamp_min(sums[0], floor))
    store(out + pixel, clamp_min(sums[1], floor))
    store(out + 2 * pixel, clamp_min(sums[2], floor))
    store(out + 3 * pixel, clamp_min(sums[3], floor))


@inlined
def _filter_block(op: Convolution, block: int, floor: float, depthwise: bool) -> None:
    """Compute one register of filters, for eight pixels at a time."""
    bias = load(op.bias + block * _BYTES, REGISTER)
    pixel = 4 * op.rows
    start = int64s(op.starts)[block]
    end = int64s(op.starts)[block + 1]
    for position in range(0, op.positions, PIXELS):
        near = _windows(op, position)
        far = _windows(op, position + 4)
        k = start
        first = second = (bias, bias, bias, bias)
        while k != end:
            weights = load(op.weights + k * _BYTES, REGISTER)
            offset = int64s(op.offsets)[k]
            if depthwise:
                first = _add_four_by_lane(first, weights, near, offset)
                second = _add_four_by_lane(second, weights, far, offset)
            else:
                first = _add_four(first, weights, near, offset)
                second = _add_four(second, weights, far, offset)
            k = opaque(k + 1)
        out = op.out + position * pixel + block * _BYTES
        _store_four(out, pixel, first, floor)
        _store_four(out + 4 * pixel, pixel, second, floor)


@inlined
def _wide_block(op: Convolution, block: int, floor: float) -> None:
    """Compute two registers of filters, for four pixels at a time, which needs half the loads of x."""
    bias = load(op.bias + 4 * PAIR * block, PAIR)
    start = int64s(op.starts)[block]
    end = int64s(op.starts)[block + 1]
    for position in range(0, op.positions, 4):
        windows = _windows(op, position)
        sums = (bias, bias, bias, bias)
        k = start
        while k != end:
            sums = _add_four(sums, load(op.weights + 4 * PAIR * k, PAIR), windows, int64s(op.offsets)[k])
            k = opaque(k + 1)
        _store_four(op.out + 4 * (position * op.rows + block * PAIR), 4 * op.rows, sums, floor)


@inlined
def _list_entries(op: Convolution, windows: tuple[int, int, int, int], entries: int, gap: int) -> int:
    """List the entries under which any window has a nonzero, as offsets in a window and in a block's weights."""
    end = op.scratch
    for k in range(0, entries, COMPRESS_LANES):
        at = int64s(op.offsets)[k]
        bits = load_ints(windows[0] + at, COMPRESS_LANES) | load_ints(windows[1] + at, COMPRESS_LANES)
        bits = bits | load_ints(windows[2] + at, COMPRESS_LANES) | load_ints(windows[3] + at, COMPRESS_LANES)
        lanes, count = lanes_where(op.compress_table, bits != 0)
        store(end, lanes * 4 + at)
        store(end + gap, (lanes + k) * (4 * PAIR))
        end += 4 * count
    return int(end)


@inlined
def _sparse_input_blocks(op: Convolution, floor: float) -> None:
    """Compute all the blocks from the nonzeros of x alone."""
    entries = int64s(op.starts)[1]
    gap = 4 * (entries + COMPRESS_LANES)
    for position in range(0, op.positions, 4):
        windows = _windows(op, position)
        end = _list_entries(op, windows, entries, gap)
        for block in range((op.rows - 1) // PAIR, -1, -1):
            bias = load(op.bias + 4 * PAIR * block, PAIR)
            weights = op.weights + 4 * PAIR * block * entries
            k = op.scratch
            sums = (bias, bias, bias, bias)
            ahead = (int32s(k)[0], int32s(k + gap)[0])
            while k != end:
                offset, at = ahead
                ahead = (int32s(k)[1], int32s(k + gap)[1])
                sums = _add_four(sums, load(weights + opaque(at), PAIR), windows, opaque(offset))
                k = opaque(k + 4)
            _store_four(op.out + 4 * (position * op.rows + block * PAIR), 4 * op.rows, sums, floor)


@Kernel
def convolve(arguments: Pointer[Convolution], task: int, tasks: int, step: int) -> None:
    """Convolve one sample. The last block goes first, as it may spill into the next pixel; `out` has PIXELS spare."""
    op = arguments[0]
    floor = relu_floor(op.fuse_relu != 0)
    if op.scratch:
        _sparse_input_blocks(op, floor)
        return
    for block in range((op.rows - 1) // op.width, -1, -1):
        if op.width == PAIR:
            _wide_block(op, block, floor)
        elif op.depthwise:
            _filter_block(op, block, floor, True)
        else:
            _filter_block(op, block, floor, False)
