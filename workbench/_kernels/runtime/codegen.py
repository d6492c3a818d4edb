"""The little of Numba's and LLVM's extension interfaces that the intrinsics share."""

from collections.abc import Callable, Sequence
from typing import Any

import numba.extending
from llvmlite import ir
from numba.core import cgutils

Code = Any
"""An LLVM value, type or builder, or a Numba type. Neither library is annotated."""

BYTE = ir.IntType(8)
INT32 = ir.IntType(32)
INT64 = ir.IntType(64)
FLOAT = ir.FloatType()


def intrinsic(define: Callable[..., Any]) -> Callable[..., Any]:
    """Make a Numba intrinsic of `define(typing, *argument types)`, which returns a signature and a code emitter."""
    function: Callable[..., Any] = numba.extending.intrinsic(prefer_literal=True)(define)
    return function


def call_llvm(builder: Code, name: str, returns: Code, arguments: Sequence[Code]) -> Code:
    signature = ir.FunctionType(returns, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def shuffle(builder: Code, first: Code, second: Code, indices: Sequence[int]) -> Code:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(INT32, len(indices)), list(indices)))


def load_from(builder: Code, address: Code, kind: Code) -> Code:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1, typ=kind)


def store_to(builder: Code, address: Code, value: Code) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)
