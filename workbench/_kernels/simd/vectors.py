"""Fixed-width vectors as values that Numba keeps in registers, with Python's operators.

LLVM splits a wide vector into whatever the processor has. A scalar beside a vector is repeated in every lane.
No fast-math flag is ever set, so NaN and infinity behave, and sums keep the order in which they are written.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types

from workbench._kernels.runtime.codegen import (
    BYTE,
    FLOAT,
    INT32,
    INT64,
    Code,
    call_llvm,
    intrinsic,
    load_from,
    shuffle,
    store_to,
)

Vector = Any
ThreeVectors = tuple[Vector, Vector, Vector]
FourVectors = tuple[Vector, Vector, Vector, Vector]

_ELEMENTS = {"float": FLOAT, "int": INT32, "bool": ir.IntType(1)}


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, kind: str, width: int) -> None:
        self.kind = kind
        self.width = width
        super().__init__(f"Vector({kind}, {width})")

    @property
    def llvm(self) -> Code:
        return ir.VectorType(_ELEMENTS[self.kind], self.width)


extending.register_model(VectorType)(
    lambda manager, vector: extending.models.PrimitiveModel(manager, vector, vector.llvm)
)


def _broadcast(context: Code, builder: Code, value: Code, given: Code, wanted: VectorType) -> Code:
    if isinstance(given, VectorType):
        return value
    scalar = context.cast(builder, value, given, types.float32 if wanted.kind == "float" else types.int32)
    first = builder.insert_element(ir.Constant(wanted.llvm, ir.Undefined), scalar, INT32(0))
    return shuffle(builder, first, first, [0] * wanted.width)


def _broadcast_all(context: Code, builder: Code, values: Code, given: Code) -> list[Code]:
    wanted = next(kind for kind in given if isinstance(kind, VectorType))
    return [_broadcast(context, builder, value, kind, wanted) for value, kind in zip(values, given, strict=True)]


def _define_operator(function: Callable[..., Any], on_floats: str, on_ints: str) -> None:
    compares = not on_ints.rstrip("_").isalpha()

    def typer(left: Code, right: Code) -> VectorType | None:
        vector = left if isinstance(left, VectorType) else right
        if not isinstance(vector, VectorType):
            return None
        return VectorType("bool", vector.width) if compares else vector

    def emit(context: Code, builder: Code, signature: Code, args: Code) -> Code:
        left, right = _broadcast_all(context, builder, args, signature.args)
        is_float = left.type.element == FLOAT
        if not compares:
            return getattr(builder, on_floats if is_float else on_ints)(left, right)
        if not is_float:
            return builder.icmp_signed(on_ints, left, right)
        return (builder.fcmp_unordered if on_floats == "!=" else builder.fcmp_ordered)(on_floats, left, right)

    extending.type_callable(function)(lambda context: typer)
    for operands in ((VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)):
        extending.lower_builtin(function, *operands)(emit)


for _definition in (
    (operator.add, "fadd", "add"),
    (operator.sub, "fsub", "sub"),
    (operator.mul, "fmul", "mul"),
    (operator.truediv, "fdiv", "sdiv"),
    (operator.and_, "", "and_"),
    (operator.or_, "", "or_"),
    (operator.xor, "", "xor"),
    (operator.lshift, "", "shl"),
    (operator.rshift, "", "lshr"),  # Shifts zeros in.
    (operator.lt, "<", "<"),
    (operator.gt, ">", ">"),
    (operator.eq, "==", "=="),
    (operator.ne, "!=", "!="),
):
    _define_operator(*_definition)


def _loader(kind: str) -> Callable[..., Any]:
    def load(typing: Code, address: Code, width: Code) -> Code:
        vector = VectorType(kind, width.literal_value)
        return vector(types.int64, width), lambda _, builder, __, args: load_from(builder, args[0], vector.llvm)

    return intrinsic(load)


def _filler(kind: str) -> Callable[..., Any]:
    def fill(typing: Code, value: Code, width: Code) -> Code:
        vector = VectorType(kind, width.literal_value)

        def emit(context: Code, builder: Code, signature: Code, args: Code) -> Code:
            return _broadcast(context, builder, args[0], value, vector)

        return vector(value, width), emit

    return intrinsic(fill)


def _converter(kind: str, instruction: str) -> Callable[..., Any]:
    def convert(typing: Code, value: Code) -> Code:
        vector = VectorType(kind, value.width)
        return vector(value), lambda _, builder, __, args: getattr(builder, instruction)(args[0], vector.llvm)

    return intrinsic(convert)


def _lanewise(name: str) -> Callable[..., Any]:
    def apply(typing: Code, value: Code) -> Code:
        function = f"llvm.{name}.v{value.width}f32"
        return value(value), lambda _, builder, __, args: call_llvm(builder, function, value.llvm, args)

    return intrinsic(apply)


load = _loader("float")
load_ints = _loader("int")
full = _filler("float")
full_ints = _filler("int")
to_floats = _converter("float", "sitofp")
to_ints = _converter("int", "fptosi")
bits_as_floats = _converter("float", "bitcast")
bits_as_ints = _converter("int", "bitcast")
sqrt = _lanewise("sqrt")
absolute = _lanewise("fabs")


@intrinsic
def load_bytes(typing: Code, address: Code, width: Code) -> Code:
    """Load unsigned bytes, widened to int32."""
    vector = VectorType("int", width.literal_value)

    def emit(context: Code, builder: Code, signature: Code, args: Code) -> Code:
        return builder.zext(load_from(builder, args[0], ir.VectorType(BYTE, vector.width)), vector.llvm)

    return vector(types.int64, width), emit


@intrinsic
def store(typing: Code, address: Code, value: Code) -> Code:
    def emit(context: Code, builder: Code, signature: Code, args: Code) -> None:
        store_to(builder, *args)

    return types.none(types.int64, value), emit


@intrinsic
def lane_indices(typing: Code, width: Code) -> Code:
    vector = VectorType("int", width.literal_value)
    return vector(width), lambda *_: ir.Constant(vector.llvm, list(range(vector.width)))


@intrinsic
def first_lanes(typing: Code, value: Code, count: Code) -> Code:
    """The vector with zeros after its first `count` lanes. The count may be negative."""
    indices = VectorType("int", value.width)

    def emit(context: Code, builder: Code, signature: Code, args: Code) -> Code:
        limit = _broadcast(context, builder, args[1], count, indices)
        is_kept = builder.icmp_signed("<", indices.llvm(list(range(value.width))), limit)
        return builder.select(is_kept, args[0], value.llvm(None))

    return value(value, count), emit


@intrinsic
def load_where(typing: Code, address: Code, mask: Code) -> Code:
    """Load floats into the lanes set in `mask`. The other lanes get 0, and their memory is not touched."""
    vector = VectorType("float", mask.width)

    def emit(context: Code, builder: Code, signature: Code, args: Code) -> Code:
        operands = [builder.inttoptr(args[0], vector.llvm.as_pointer()), INT32(1), args[1], vector.llvm(None)]
        return call_llvm(builder, f"llvm.masked.load.v{mask.width}f32.p0", vector.llvm, operands)

    return vector(types.int64, mask), emit


@intrinsic
def load_expanded(typing: Code, address: Code, bits: Code, width: Code) -> Code:
    """Load consecutive floats into the lanes whose bits are set. The other lanes get 0."""
    vector = VectorType("float", width.literal_value)

    def emit(context: Code, builder: Code, signature: Code, args: Code) -> Code:
        mask = builder.bitcast(builder.trunc(args[1], ir.IntType(vector.width)), VectorType("bool", vector.width).llvm)
        operands = [builder.inttoptr(args[0], FLOAT.as_pointer()), mask, vector.llvm(None)]
        return call_llvm(builder, f"llvm.masked.expandload.v{vector.width}f32", vector.llvm, operands)

    return vector(types.int64, types.int64, width), emit


@intrinsic
def store_where(typing: Code, address: Code, value: Code, mask: Code) -> Code:
    def emit(context: Code, builder: Code, signature: Code, args: Code) -> None:
        operands = [args[1], builder.inttoptr(args[0], value.llvm.as_pointer()), INT32(1), args[2]]
        call_llvm(builder, f"llvm.masked.store.v{mask.width}f32.p0", ir.VoidType(), operands)

    return types.none(types.int64, value, mask), emit


@intrinsic
def multiply_add(typing: Code, a: Code, b: Code, c: Code) -> Code:
    """a * b + c."""
    vector = next(kind for kind in (a, b, c) if isinstance(kind, VectorType))

    def emit(context: Code, builder: Code, signature: Code, args: Code) -> Code:
        operands = _broadcast_all(context, builder, args, signature.args)
        return call_llvm(builder, f"llvm.fmuladd.v{vector.width}f32", vector.llvm, operands)

    return vector(a, b, c), emit


@intrinsic
def where(typing: Code, mask: Code, chosen: Code, other: Code) -> Code:
    def emit(context: Code, builder: Code, signature: Code, args: Code) -> Code:
        return builder.select(args[0], *_broadcast_all(context, builder, args[1:], signature.args[1:]))

    return (chosen if isinstance(chosen, VectorType) else other)(mask, chosen, other), emit


@intrinsic
def high_product(typing: Code, a: Code, b: Code) -> Code:
    """The upper 32 bits of the product of signed integers."""

    def emit(context: Code, builder: Code, signature: Code, args: Code) -> Code:
        wide = ir.VectorType(INT64, a.width)
        operands = _broadcast_all(context, builder, args, signature.args)
        left, right = (builder.sext(operand, wide) for operand in operands)
        return builder.trunc(builder.ashr(builder.mul(left, right), ir.Constant(wide, [32] * a.width)), a.llvm)

    return a(a, b), emit
