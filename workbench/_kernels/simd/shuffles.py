"""Operations across the lanes of vectors: reductions, permutations and transposes."""

from llvmlite import ir
from numba import types

from workbench._kernels.runtime.codegen import FLOAT, INT32, INT64, Code, call_llvm, intrinsic, load_from, shuffle
from workbench._kernels.runtime.processor import HAS_AVX2, REGISTER
from workbench._kernels.simd.vectors import VectorType


def _fold(builder: Code, value: Code, width: int) -> Code:
    """Add a vector's halves together until `width` lanes are left."""
    while value.type.count > width:
        half = value.type.count // 2
        low, high = (shuffle(builder, value, value, range(start, start + half)) for start in (0, half))
        value = (builder.fadd if value.type.element == FLOAT else builder.add)(low, high)
    return value


def _mix(builder: Code, a: Code, b: Code, pattern: tuple[int, ...]) -> Code:
    """Shuffle each group of four lanes alike, from 0-3 of a and 4-7 of b: one instruction on every processor."""
    width = a.type.count
    picks = [group + pick % 4 + pick // 4 * width for group in range(0, width, 4) for pick in pattern]
    return shuffle(builder, a, b, picks)


_INTERLEAVE = (0, 4, 1, 5), (2, 6, 3, 7)
_HALVES = (0, 1, 4, 5), (2, 3, 6, 7)


def _sum_fours(builder: Code, values: list[Code]) -> Code:
    """Of four vectors, one whose lane j of each group of four is the sum of that group in vector j."""

    def merge(first: Code, second: Code, patterns: Code) -> Code:
        return builder.fadd(*(_mix(builder, first, second, pattern) for pattern in patterns))

    return merge(merge(values[0], values[1], _INTERLEAVE), merge(values[2], values[3], _INTERLEAVE), _HALVES)


@intrinsic
def reduce_sum(typing: Code, value: Code) -> Code:
    """The sum of the lanes."""

    def emit(context: Code, builder: Code, signature: Code, args: Code) -> Code:
        return builder.extract_element(_fold(builder, args[0], 1), INT32(0))

    return (types.float32 if value.kind == "float" else types.int32)(value), emit


@intrinsic
def folded(typing: Code, value: Code) -> Code:
    """Reduce a vector to at most one register, whose lanes have the same sum."""
    vector = VectorType(value.kind, min(value.width, REGISTER))
    return vector(value), lambda _, builder, __, args: _fold(builder, args[0], vector.width)


@intrinsic
def folded_to_half(typing: Code, value: Code) -> Code:
    """Like `folded`, to half a register."""
    vector = VectorType(value.kind, REGISTER // 2)
    return vector(value), lambda _, builder, __, args: _fold(builder, args[0], vector.width)


@intrinsic
def computed_here(typing: Code, value: Code) -> Code:
    """The same vector. On AVX2, LLVM may not put off computing it, which would tie up scarce registers."""

    def emit(context: Code, builder: Code, signature: Code, args: Code) -> Code:
        for lane in range(0, value.width if HAS_AVX2 and REGISTER == 8 else 0, 8):
            part = shuffle(builder, args[0], args[0], range(lane, lane + 8))
            builder.asm(ir.FunctionType(ir.VoidType(), [part.type]), "", "x,~{memory}", [part], side_effect=True)
        return args[0]

    return value(value), emit


@intrinsic
def any_lane(typing: Code, mask: Code) -> Code:
    def emit(context: Code, builder: Code, signature: Code, args: Code) -> Code:
        return call_llvm(builder, f"llvm.vector.reduce.or.v{mask.width}i1", ir.IntType(1), args)

    return types.boolean(mask), emit


@intrinsic
def lane_bits(typing: Code, mask: Code) -> Code:
    """A mask as an integer, whose lowest bit is the first lane."""

    def emit(context: Code, builder: Code, signature: Code, args: Code) -> Code:
        return builder.zext(builder.bitcast(args[0], ir.IntType(mask.width)), INT64)

    return types.int64(mask), emit


@intrinsic
def count_bits(typing: Code, bits: Code) -> Code:
    return types.int64(types.int64), lambda _, builder, __, args: builder.ctpop(args[0])


@intrinsic
def lowest_bit(typing: Code, bits: Code) -> Code:
    """The position of the lowest set bit. It is 64 if there is none."""
    return types.int64(types.int64), lambda _, builder, __, args: builder.cttz(args[0], ir.IntType(1)(0))


def _lane_by_lane(builder: Code, value: Code, order: Code) -> Code:
    result = ir.Constant(value.type, ir.Undefined)
    for lane in map(INT32, range(value.type.count)):
        picked = builder.extract_element(value, builder.extract_element(order, lane))
        result = builder.insert_element(result, picked, lane)
    return result


@intrinsic
def permuted(typing: Code, value: Code, order: Code) -> Code:
    """The vector whose lane j is lane `order[j]` of `value`."""

    def emit(context: Code, builder: Code, signature: Code, args: Code) -> Code:
        if HAS_AVX2 and value.width == 8:
            return call_llvm(builder, f"llvm.x86.avx2.perm{'ps' if value.kind == 'float' else 'd'}", value.llvm, args)
        return _lane_by_lane(builder, *args)

    return value(value, order), emit


@intrinsic
def load_each(typing: Code, address: Code, table: Code, width: Code) -> Code:
    """Gather the floats at the indices in a table of int32. On many processors, single loads beat a gather opcode."""
    vector = VectorType("float", width.literal_value)

    def emit(context: Code, builder: Code, signature: Code, args: Code) -> Code:
        result = ir.Constant(vector.llvm, ir.Undefined)
        for lane in range(vector.width):
            index = builder.zext(load_from(builder, builder.add(args[1], INT64(4 * lane)), INT32), INT64)
            value = load_from(builder, builder.add(args[0], builder.shl(index, INT64(2))), FLOAT)
            result = builder.insert_element(result, value, INT32(lane))
        return result

    return vector(types.int64, types.int64, width), emit


@intrinsic
def dot_products(typing: Code, value: Code, addresses: Code) -> Code:
    """A register for each address, whose lanes sum to the dot product of `value` with the floats there.

    The chains of multiply-adds are interleaved, and so hide each other's latency.
    """
    vector = VectorType("float", REGISTER)
    count = len(addresses)

    def emit(context: Code, builder: Code, signature: Code, args: Code) -> Code:
        starts = [builder.extract_value(args[1], index) for index in range(count)]
        sums = list[Code]()
        for lane in range(0, value.width, REGISTER):
            own = shuffle(builder, args[0], args[0], range(lane, lane + REGISTER))
            for start in starts:
                other = load_from(builder, builder.add(start, INT64(4 * lane)), vector.llvm)
                if lane:
                    operands = [own, other, sums[-count]]
                    sums.append(call_llvm(builder, f"llvm.fmuladd.v{REGISTER}f32", vector.llvm, operands))
                else:
                    sums.append(builder.fmul(own, other))
        return context.make_tuple(builder, signature.return_type, sums[-count:])

    return types.UniTuple(vector, count)(value, addresses), emit


@intrinsic
def reduce_sum_four(typing: Code, a: Code, b: Code, c: Code, d: Code) -> Code:
    """The sums of four vectors as one vector, in less than half the instructions of four calls of `reduce_sum`."""

    def emit(context: Code, builder: Code, signature: Code, args: Code) -> Code:
        return _fold(builder, _sum_fours(builder, [_fold(builder, value, REGISTER) for value in args]), 4)

    return VectorType("float", 4)(a, b, c, d), emit


@intrinsic
def sums_of_fours(typing: Code, address: Code, stride: Code) -> Code:
    """Of four registers, `stride` bytes apart, one whose lane 4 * i + j sums the ith four floats of the jth."""

    def emit(context: Code, builder: Code, signature: Code, args: Code) -> Code:
        addresses = [builder.add(args[0], builder.mul(args[1], INT64(index))) for index in range(4)]
        return _sum_fours(builder, [load_from(builder, at, ir.VectorType(FLOAT, REGISTER)) for at in addresses])

    return VectorType("float", REGISTER)(types.int64, types.int64), emit


def _transposed(builder: Code, addresses: list[Code]) -> list[Code]:
    def joined(parts: list[Code]) -> Code:
        if len(parts) == 1:
            return load_from(builder, parts[0], ir.VectorType(INT32, 4))
        low = joined(parts[: len(parts) // 2])
        high = joined(parts[len(parts) // 2 :])
        return shuffle(builder, low, high, range(2 * low.type.count))

    a, b, c, d = (joined(addresses[first::4]) for first in range(4))
    return [
        _mix(builder, _mix(builder, a, b, pairs), _mix(builder, c, d, pairs), halves)
        for pairs in _INTERLEAVE
        for halves in _HALVES
    ]


@intrinsic
def load_transposed(typing: Code, table: Code, offset: Code) -> Code:
    """Read 16 bytes at `offset` from each of a register's worth of addresses in a table, and transpose them.

    Vector j of the four holds the jth 32-bit word read from every address.
    """

    def emit(context: Code, builder: Code, signature: Code, args: Code) -> Code:
        rows = [load_from(builder, builder.add(args[0], INT64(8 * index)), INT64) for index in range(REGISTER)]
        columns = _transposed(builder, [builder.add(row, args[1]) for row in rows])
        return context.make_tuple(builder, signature.return_type, columns)

    return types.UniTuple(VectorType("int", REGISTER), 4)(types.int64, types.int64), emit


@intrinsic
def load_transposed_strided(typing: Code, address: Code, stride: Code) -> Code:
    """Like `load_transposed`, for addresses that are `stride` bytes apart."""

    def emit(context: Code, builder: Code, signature: Code, args: Code) -> Code:
        rows = [builder.add(args[0], builder.mul(args[1], INT64(index))) for index in range(REGISTER)]
        return context.make_tuple(builder, signature.return_type, _transposed(builder, rows))

    return types.UniTuple(VectorType("int", REGISTER), 4)(types.int64, types.int64), emit
