"""Copies between a layer's packed order and the order in which one kernel wants its weights."""

from typing import NamedTuple

from workbench._kernels.layers.rows import clear
from workbench._kernels.runtime.jit import Kernel, Pointer
from workbench._kernels.runtime.memory import Address, floats, int32s, int64s, split_range
from workbench._kernels.runtime.processor import REGISTER
from workbench._kernels.simd.vectors import load, store


class Reorder(NamedTuple):
    """The arguments of both directions."""

    packed: Address
    counts: Address
    flat: Address
    index_of: Address  # int32 for each weight, by its flat index: its place in `reordered`
    reordered: Address
    size: int  # the floats in one shard of that, which are whole registers
    shards: int = 1


@Kernel
def reorder_weights(arguments: Pointer[Reorder], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    clear(op.reordered, 4 * op.size)
    for k in range(int64s(op.counts)[0]):
        index = int32s(op.flat)[k]
        if index >= 0:
            floats(op.reordered)[int32s(op.index_of)[index]] = floats(op.packed)[k]


@Kernel
def add_shards(arguments: Pointer[Reorder], task: int, tasks: int, step: int) -> None:
    """Add the other shards to the first, in order."""
    op = arguments[0]
    first, last = split_range(op.size // REGISTER, task, tasks)
    for shard in range(1, op.shards):
        for at in range(op.reordered + 4 * REGISTER * first, op.reordered + 4 * REGISTER * last, 4 * REGISTER):
            store(at, load(at, REGISTER) + load(at + 4 * shard * op.size, REGISTER))


@Kernel
def pack_gradients(arguments: Pointer[Reorder], task: int, tasks: int, step: int) -> None:
    op = arguments[0]
    for k in range(*split_range(int64s(op.counts)[0], task, tasks)):
        index = int32s(op.flat)[k]
        floats(op.packed)[k] = floats(op.reordered)[int32s(op.index_of)[index]] if index >= 0 else 0.0
