"""Vectors that hold a few narrow pixels, and so any number of floats.

LLVM takes a vector of an odd size apart lane by lane, so these are padded to a power of two. The padding never touches
memory.
"""

from collections.abc import Iterator

from llvmlite import ir
from numba import types

from workbench._kernels.runtime.codegen import FLOAT, INT64, Code, intrinsic, load_from, shuffle, store_to
from workbench._kernels.simd.vectors import VectorType


def padded(count: int) -> int:
    """The width of a vector for `count` floats.

    It is at least four, since LLVM makes a choice between single floats a branch, which random data mispredicts.
    """
    return max(4, 1 << (count - 1).bit_length())


def _pieces(count: int) -> Iterator[range]:
    """The runs of lanes, each a power of two long, that make up the first `count` lanes."""
    start = 0
    while start < count:
        stop = start + (1 << (count - start).bit_length() - 1)
        yield range(start, stop)
        start = stop


@intrinsic
def load_first(typing: Code, address: Code, count: Code) -> Code:
    """Load a constant number of floats into a vector's first lanes, and zeros into the rest."""
    vector = VectorType("float", padded(count.literal_value))

    def emit(context: Code, builder: Code, signature: Code, args: Code) -> Code:
        value = vector.llvm(None)
        lanes = range(vector.width)
        for piece in _pieces(count.literal_value):
            part = load_from(builder, builder.add(args[0], INT64(4 * piece.start)), ir.VectorType(FLOAT, len(piece)))
            part = shuffle(builder, part, part, [lane % len(piece) for lane in lanes])
            value = shuffle(builder, value, part, [lane + vector.width * (lane in piece) for lane in lanes])
        return value

    return vector(types.int64, count), emit


@intrinsic
def store_first(typing: Code, address: Code, value: Code, count: Code) -> Code:
    def emit(context: Code, builder: Code, signature: Code, args: Code) -> None:
        for piece in _pieces(count.literal_value):
            store_to(builder, builder.add(args[0], INT64(4 * piece.start)), shuffle(builder, args[1], args[1], piece))

    return types.none(types.int64, value, count), emit


@intrinsic
def pick_pixels(typing: Code, value: Code, lanes: Code, count: Code, stride: Code, repeat: Code) -> Code:
    """Shuffle out `count` pixels of `lanes` lanes each. The jth is the vector's pixel `j // repeat * stride`."""
    size, pixels, step, times = (argument.literal_value for argument in (lanes, count, stride, repeat))
    picks = [j // times * step * size + lane for j in range(pixels) for lane in range(size)]
    picks += [value.width] * (padded(len(picks)) - len(picks))

    def emit(context: Code, builder: Code, signature: Code, args: Code) -> Code:
        return shuffle(builder, args[0], value.llvm(None), picks)

    return VectorType(value.kind, len(picks))(value, lanes, count, stride, repeat), emit
