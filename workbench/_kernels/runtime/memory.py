"""Raw memory for kernels. Addresses are int64, in bytes, and nothing is checked."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from workbench._kernels.runtime.codegen import BYTE, INT32, INT64, Code, call_llvm, intrinsic
from workbench._kernels.runtime.jit import inlined
from workbench._kernels.runtime.processor import IS_ARM64, IS_X86, ROW_BYTES

Address = Any
"""An integer in a kernel. Python passes the array itself, or None for 0, so that the call can keep it alive."""


def _pointer_to(item: Code) -> Callable[..., Any]:
    def pointer(typing: Code, address: Code) -> Code:
        def emit(context: Code, builder: Code, signature: Code, args: Code) -> Code:
            return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

        return types.CPointer(item)(types.int64), emit

    return intrinsic(pointer)


floats = _pointer_to(types.float32)
doubles = _pointer_to(types.float64)
uint8s = _pointer_to(types.uint8)
int32s = _pointer_to(types.int32)
int64s = _pointer_to(types.int64)


@intrinsic
def address_in(typing: Code, pointer: Code) -> Code:
    return types.int64(pointer), lambda _, builder, __, args: builder.ptrtoint(args[0], INT64)


@intrinsic
def stack_space(typing: Code, count: Code) -> Code:
    """Allocate a constant number of int64 in the calling kernel's stack frame, and return their address."""

    def emit(context: Code, builder: Code, signature: Code, args: Code) -> Code:
        return builder.ptrtoint(cgutils.alloca_once(builder, INT64, size=count.literal_value), INT64)

    return types.int64(count), emit


@intrinsic
def prefetch(typing: Code, address: Code) -> Code:
    """Fetch a line into the first-level cache. Any address is safe."""

    def emit(context: Code, builder: Code, signature: Code, args: Code) -> None:
        pointer = builder.inttoptr(args[0], BYTE.as_pointer())
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), [pointer, INT32(0), INT32(3), INT32(1)])

    return types.none(types.int64), emit


@inlined
def prefetch_row(row: int) -> None:
    for line in range(0, ROW_BYTES, 64):
        prefetch(row + line)


@intrinsic
def opaque(typing: Code, value: Code) -> Code:
    """Hide an integer's value from LLVM, which then cannot unroll a loop that counts with it."""

    def emit(context: Code, builder: Code, signature: Code, args: Code) -> Code:
        return builder.asm(ir.FunctionType(INT64, [INT64]), "", "=r,0", args, side_effect=False)

    return types.int64(types.int64), emit


def _atomic(operation: str) -> Callable[..., Any]:
    def update(typing: Code, address: Code, value: Code) -> Code:
        def emit(context: Code, builder: Code, signature: Code, args: Code) -> Code:
            return builder.atomic_rmw(operation, builder.inttoptr(args[0], INT64.as_pointer()), args[1], "seq_cst")

        return types.int64(types.int64, types.int64), emit

    return intrinsic(update)


# Each returns the value that was there before.
atomic_add = _atomic("add")
atomic_max = _atomic("max")


@intrinsic
def atomic_replace(typing: Code, address: Code, old: Code, new: Code) -> Code:
    """Compare and swap: write `new` if `old` is there, and return whether it was."""

    def emit(context: Code, builder: Code, signature: Code, args: Code) -> Code:
        return builder.extract_value(
            builder.cmpxchg(builder.inttoptr(args[0], INT64.as_pointer()), *args[1:], "seq_cst"), 1
        )

    return types.boolean(*[types.int64] * 3), emit


@intrinsic
def atomic_read(typing: Code, address: Code) -> Code:
    def emit(context: Code, builder: Code, signature: Code, args: Code) -> Code:
        return builder.load_atomic(builder.inttoptr(args[0], INT64.as_pointer()), "seq_cst", 8, typ=INT64)

    return types.int64(types.int64), emit


@intrinsic
def call_address(typing: Code, function: Code, arguments: Code, task: Code, tasks: Code, step: Code) -> Code:
    """Call the compiled kernel at an address."""

    def emit(context: Code, builder: Code, signature: Code, args: Code) -> None:
        builder.call(builder.inttoptr(args[0], ir.FunctionType(ir.VoidType(), [INT64] * 4).as_pointer()), args[1:])

    return types.none(*[types.int64] * 5), emit


@intrinsic
def call_without_arguments(typing: Code, function: Code) -> Code:
    def emit(context: Code, builder: Code, signature: Code, args: Code) -> None:
        builder.call(builder.inttoptr(args[0], ir.FunctionType(INT32, []).as_pointer()), [])

    return types.none(types.int64), emit


def emit_pause(builder: Code) -> None:
    if IS_X86:
        call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType(), [])
    elif IS_ARM64:
        # Most Arm cores ignore YIELD. A full barrier, ISB SY, stalls about as long as x86's PAUSE.
        call_llvm(builder, "llvm.aarch64.isb", ir.VoidType(), [INT32(15)])


@intrinsic
def pause(typing: Code) -> Code:
    """Tell the processor that this loop only waits."""
    return types.none(), lambda _, builder, __, ___: emit_pause(builder)


@inlined
def split_range(count: int, part: int, parts: int) -> tuple[int, int]:
    """The bounds of one of `parts` nearly equal ranges that cover `count`."""
    return count * part // parts, count * (part + 1) // parts
